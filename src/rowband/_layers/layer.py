"""The base of layers: one operator with its parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rowband._calls.pickles import check_pickle_version, pickled
from rowband._graph.values import Value
from rowband._layers.graphs import TensorGraph
from rowband._layers.model import Fitted
from rowband._layers.operator import Operator
from rowband._layers.tensors import Composite, Input, Tensor
from rowband._session.compiler import Compiler
from rowband._session.session import Session
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.ops.base import BandOp

_SHARED_COMPILERS = 64
_ANY_PARAMETERS = Parameters()


def _compiler(name: str, op: BandOp | Composite, spatial_axes: int | None) -> Compiler:
    source = Input()
    result = Tensor(name, op, [source], _ANY_PARAMETERS)
    result._spatial_axes = spatial_axes
    return Compiler(TensorGraph({"input": source}, {"output": result}))


# So a layer that is made anew for each call, as by conv2d(), is not planned anew.
shared_compiler = functools.lru_cache(_SHARED_COMPILERS)(_compiler)


class Layer(Operator):
    """Called on an array it computes; called on a graph's tensor it extends the graph."""

    _kind = "layer"
    _spatial_axes: int | None = None  # 2 if it takes only pictures, and 3 if only volumes

    def _label(self, name: str | None) -> str:
        """What errors call the layer."""
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be text, not {name!r}")
        return name or self._kind

    def _define(
        self, op: BandOp | Composite, parameters: Parameters, name: str | None, **arguments: Any
    ) -> None:
        """`arguments` and `name` must build the same layer again: they are what is pickled."""
        self.name = self._label(name)
        self._op, self._parameters = op, parameters
        if isinstance(op, BandOp) and op.spatial_axes:
            self._spatial_axes = op.spatial_axes
        self._arguments = {**arguments, "name": name}

    def _compose(
        self,
        build: Callable[[Value], Value],
        name: str | None,
        channels: Callable[[Sequence[int]], int] = lambda inputs: inputs[0],
        /,
        **arguments: Any,
    ) -> None:
        """Define it by what it makes of a value of the graph."""

        def results(inputs: Sequence[Value], *_: Any) -> list[Value]:
            if inputs[0].rank not in (4, 5):
                raise GeometryError(f"its input has shape {inputs[0].shape}; it must be NCHW")
            return [build(inputs[0])]

        self._define(Composite(results, channels), Parameters(), name, **arguments)

    def _new_session(self) -> Session:
        key = self.name, self._op, self._spatial_axes
        if isinstance(self._op, Composite):
            return Session(_compiler(*key))
        return Session(shared_compiler(*key), {_ANY_PARAMETERS: self._parameters})

    def _new_fitted(self, mode: str) -> Operator:
        return Fitted(self, mode)

    def _outputs_for(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [Tensor(self.name, self._op, inputs, self._parameters, self)]

    def __getstate__(self) -> dict[str, Any]:
        return pickled(arguments=self._arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state)
        type(self).__init__(self, **state["arguments"])

    def __repr__(self) -> str:
        shown = (
            f"{key}=<{'x'.join(map(str, value.shape))}>"
            if hasattr(value, "shape")
            else f"{key}={value!r}"
            for key, value in self._arguments.items()
            if value is not None
        )
        return f"{type(self).__name__}({', '.join(shown)})"
