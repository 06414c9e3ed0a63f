"""What RNN, LSTM and GRU share: their weights, and how they are called and planned."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from rowband._calls.arguments import real, whole
from rowband._calls.arrays import as_array, is_dask
from rowband._calls.pickles import check_pickle_version, pickled
from rowband._calls.requests import conditions, limits_key
from rowband._recurrent import flat
from rowband._recurrent.batches import Form, Ragged, sequence_form, step_form
from rowband._recurrent.passes import Pass, Reserve
from rowband._recurrent.state_dicts import Raw, infer_network, read_keys, read_weights
from rowband.engine.recurrent_weights import RecurrentWeights
from rowband.engine.weights import Floats
from rowband.machine.caching import LRU
from rowband.machine.documents import FilePath
from rowband.machine.errors import GeometryError, UnsupportedError
from rowband.machine.limits import Machine
from rowband.planner.costs import Costs
from rowband.planner.recurrent import Recurrence, RecurrentPlan, RecurrentRequest, plan_recurrence
from rowband.planner.recurrent.meshes import recurrent_on_mesh
from rowband.planner.requests import Conditions

_EVEN = Ragged()

_MOST_PASSES = 32


class Recurrent:
    """x is (steps, batch, features), or batch-first, or (steps, features) for one sequence.

    States are (layers * directions, batch, size), without the batch axis for one sequence.
    """

    _cell: str  # of the class; an RNN's nonlinearity changes no weight's shape

    def _define(
        self,
        weights: Mapping[str, Any],
        batch_first: bool,
        cell: str,
        prefix: str | None,
        clip: float | None,
        **switches: bool,
    ) -> None:
        self._label = label = type(self).__name__
        clip = None if clip is None else real(clip, f"{label}: clip")
        if clip is not None and clip <= 0:
            raise GeometryError(f"{label}: clip={clip} must be positive, or None")
        self._keys = read_keys(label, weights, prefix)
        traits = {"clip": clip, **{name: bool(value) for name, value in switches.items()}}
        self._net = infer_network(label, weights, self._keys, cell, **traits)
        if self._net.reverse and self._net.bidirectional:
            raise GeometryError(f"{label}: reverse=True, but the weights are bidirectional")
        raw = read_weights(label, weights, self._keys, self._net)
        self._weights = RecurrentWeights(self._net, raw)
        self._batch_first, self._options = bool(batch_first), traits
        self._passes = LRU[Hashable, Pass](_MOST_PASSES)

    @classmethod
    def from_state_dict(
        cls, weights: Mapping[str, Any], batch_first: bool = False, **options: Any
    ) -> Self:
        """From torch's names and gate order; the sizes are inferred. `options` are the class's."""
        return cls(weights, batch_first, **options)  # type: ignore[call-arg]

    @classmethod
    def from_flat(
        cls,
        weights: Any,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        layout: str,
        bidirectional: bool = False,
        bias: bool = True,
        skip_input: bool = False,
        **options: Any,
    ) -> Self:
        """From one buffer in the "megengine" or "miopen" layout."""
        label = cls.__name__
        given = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        inputs, hidden, layers = (whole(size, f"{label}: {name}") for name, size in given.items())
        if skip_input and inputs != hidden:
            raise GeometryError(
                f"{label}: skip_input needs input_size={inputs} to equal hidden_size={hidden}"
            )
        net = Recurrence(
            cls._cell, inputs, hidden, layers, bool(bidirectional), bool(bias), bool(skip_input)
        )
        state_dict = flat.unflatten(label, net, weights, layout)
        return cls.from_state_dict(state_dict, skip_input=skip_input, **options)

    @property
    def input_size(self) -> int:
        return self._net.input_size

    @property
    def hidden_size(self) -> int:
        return self._net.hidden_size

    @property
    def proj_size(self) -> int:
        return self._net.proj_size

    @property
    def num_layers(self) -> int:
        return self._net.num_layers

    @property
    def bidirectional(self) -> bool:
        return self._net.bidirectional

    @property
    def batch_first(self) -> bool:
        return self._batch_first

    def state_dict(self) -> dict[str, Floats]:
        """Copies of the weights, under the keys that they came with."""
        held = self._keys.keyed(self._net, self._weights.raw)
        return {key: weight.copy() for key, weight in held.items()}

    def to_flat(self, layout: str) -> Floats:
        flat.check_layout(self._label, self._net, layout)
        return flat.flatten(self._net, self._weights.raw, layout)

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Take new weights of the same shapes, and keep the plans. Calls under way keep the old."""
        keys = read_keys(self._label, weights, self._keys.prefix or None)
        raw = read_weights(self._label, weights, keys, self._net)
        self._weights = RecurrentWeights(self._net, raw)

    def load_flat(self, weights: Any, layout: str) -> None:
        """As `load_state_dict`, from one buffer."""
        named = flat.unflatten(self._label, self._net, weights, layout)
        self.load_state_dict({self._keys.prefix + key: value for key, value in named.items()})

    def _plan(self, form: Form, training: bool, under: Conditions) -> RecurrentPlan:
        precision = "float32" if training else under.precision
        request = RecurrentRequest(form.shape, form.batch, training, *under[:4], precision)
        return plan_recurrence(self._net, request)

    def _form(self, shape: Any, lengths: Any, batch_sizes: Any) -> tuple[Form, Ragged]:
        return sequence_form(self._label, self._net, shape, self._batch_first, lengths, batch_sizes)

    def _pass(
        self, kind: str, given: Any, threads: Any, memory_limit: Any, precision: Any = None
    ) -> Pass:
        """`given` is a Form, or the shape of an input whose sequences are all as long."""
        key: Any = kind, given, limits_key(threads, memory_limit, precision)
        try:
            if known := self._passes.find(key):
                return known
        except TypeError:
            pass
        if isinstance(given, Form):
            form = given
        elif kind == "step":
            form = step_form(self._label, self._net, given)
        else:
            form, _ = self._form(given, None, None)
        under = conditions(threads, memory_limit, precision=precision)
        plan = self._plan(form, kind == "train", under)
        return self._passes.keep(key, Pass(self._label, form, plan))

    def plan(
        self,
        shape: Sequence[int],
        threads: int | None = None,
        memory_limit: int | str | None = None,
        machine: Machine | FilePath | None = None,
        costs: Costs | FilePath | None = None,
        *,
        training: bool = False,
        lengths: Any = None,
        batch_sizes: Any = None,
        mesh: int | Sequence[int] | None = None,
        precision: str | None = None,
    ) -> RecurrentPlan:
        """A dry run from the shape of x. With `training` it covers forward and backward."""
        form, _ = self._form(shape, lengths, batch_sizes)
        under = conditions(threads, memory_limit, machine, costs, precision=precision)
        if training and precision == "fast":
            raise UnsupportedError(f"{self._label}: training is in float32 only")
        plan = self._plan(form, bool(training), under)
        if mesh is None:
            return plan
        counts = None if lengths is None else as_array(lengths, "lengths").reshape(-1).tolist()
        return recurrent_on_mesh(plan, mesh, self._batch_first, counts)

    def __call__(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        threads: int | None = None,
        *,
        batch_sizes: Any = None,
        memory_limit: int | str | None = None,
        precision: str | None = None,
    ) -> tuple[Floats, Any]:
        """y and the last state. A missing state is zeros.

        `lengths` has each sequence's steps, in any order; y is zero beyond them. With
        `batch_sizes`, one for each step, x and y are packed as (rows, features). A Dask array
        gives lazy results, split by batch.
        """
        if type(x) is not np.ndarray or x.dtype.kind != "f":
            if is_dask(x):
                from rowband._dask.sequences import lazy_sequences

                limits = threads, memory_limit, precision
                return lazy_sequences(self, x, state, lengths, batch_sizes, *limits)
            x = as_array(x, f"{self._label}: x")
        given, ragged = x.shape, _EVEN
        if lengths is not None or batch_sizes is not None:
            given, ragged = self._form(given, lengths, batch_sizes)
        planned = self._pass("infer", given, threads, memory_limit, precision)
        return planned.infer(self._weights, x, state, ragged)

    def step(
        self, x: Any, state: Any = None, threads: int | None = None, *, precision: str | None = None
    ) -> tuple[Floats, Any]:
        """One step of a stream: x is (batch, features) or (features,), and y alike."""
        if type(x) is not np.ndarray or x.dtype.kind != "f":
            x = as_array(x, f"{self._label}: x")
        planned = self._pass("step", x.shape, threads, None, precision)
        return planned.infer(self._weights, x, state, _EVEN)

    def forward_training(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        threads: int | None = None,
        *,
        batch_sizes: Any = None,
        memory_limit: int | str | None = None,
    ) -> tuple[Floats, Any, Reserve]:
        """As a call, with the same bits, and also the reserve that `backward` needs."""
        x = as_array(x, f"{self._label}: x")
        form, ragged = self._form(x.shape, lengths, batch_sizes)
        planned = self._pass("train", form, threads, memory_limit)
        return planned.train(self._weights, x, state, ragged)

    def _backward_pass(self, reserve: Reserve, threads: Any, layout: Any = None) -> Pass:
        if not isinstance(reserve, Reserve):
            raise TypeError(
                f"{self._label}: reserve must come from forward_training(), not be "
                f"{type(reserve).__name__}"
            )
        if reserve._weights is not self._weights:
            raise GeometryError(
                f"{self._label}: the reserve is from another network, or from before these weights "
                "were loaded; call this one's forward_training()"
            )
        if layout is not None:
            flat.check_layout(self._label, self._net, layout)
        forward = reserve._made_by
        return self._pass("train", forward.form, threads, forward.plan._request.memory_limit)

    def _shown(self, gradients: Raw, layout: str | None) -> Any:
        if layout is None:
            return self._keys.keyed(self._net, gradients)
        return flat.flatten(self._net, gradients, layout)

    def backward(
        self,
        reserve: Reserve,
        dy: Any,
        dstate: Any = None,
        threads: int | None = None,
        *,
        layout: str | None = None,
    ) -> tuple[Floats, Any, Any]:
        """The gradients of x, of the initial state and of the weights, from those of the results.

        The weights' are keyed as the state dict, or are one buffer in `layout`. None is zeros.
        """
        planned = self._backward_pass(reserve, threads, layout)
        dx, dfirst, gradients = planned.backward_data(reserve, dy, dstate)
        return dx, dfirst, self._shown(planned.backward_weights(reserve, gradients), layout)

    def backward_data(
        self, reserve: Reserve, dy: Any, dstate: Any = None, threads: int | None = None
    ) -> tuple[Floats, Any]:
        """The first half of `backward`. It leaves in the reserve what the second half needs."""
        planned = self._backward_pass(reserve, threads)
        dx, dfirst, reserve._gradients = planned.backward_data(reserve, dy, dstate)
        return dx, dfirst

    def backward_weights(
        self, reserve: Reserve, threads: int | None = None, *, layout: str | None = None
    ) -> Any:
        """The weights' gradients for the last `backward_data` on this reserve."""
        planned = self._backward_pass(reserve, threads, layout)
        if reserve._gradients is None:
            raise GeometryError(f"{self._label}: call backward_data() on this reserve first")
        return self._shown(planned.backward_weights(reserve, reserve._gradients), layout)

    def __getstate__(self) -> dict[str, Any]:
        weights = self._keys.keyed(self._net, self._weights.raw)
        settings = {"batch_first": self._batch_first, "cell": self._net.cell, **self._options}
        return pickled(weights=weights, settings=settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        self._define(state["weights"], prefix=None, **state["settings"])

    def __repr__(self) -> str:
        return f"<{self._net}{', batch first' * self._batch_first}>"
