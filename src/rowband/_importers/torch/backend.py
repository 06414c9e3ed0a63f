"""The backend of `torch.compile`.

Dynamo gives a graph with no Python decisions left in it, whose arguments are the inputs, the
weights and some sizes. It is exported with the weights that a call brings, and an export is used
only once it has agreed with torch. Whatever does not runs in torch.
"""

import functools
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rowband._calls.requests import Options
from rowband._importers.onnx.protos import read_onnx
from rowband._importers.torch import exports, hazards
from rowband._importers.torch.hoisting import example_of, is_weight, split
from rowband._importers.torch.samples import Axis, Sample, Survey, as_array, torch_package
from rowband._session.compiler import Compiler
from rowband._session.session import Session
from rowband.machine.caching import LRU
from rowband.machine.errors import RowbandError, UnsupportedError

_MOST_WEIGHT_SETS = 5  # as many as an ensemble has folds
_MOST_FIXED_SIZES = 8
_CHECKED_SIZES = 3  # of each open axis, after which an export is trusted at the others
_CHECKSUM_WORDS = 509
_TYPES = "float32", "int64", "int32", "int16", "int8", "uint8", "bool"


@functools.cache
def _say_once(reason: str) -> None:
    warnings.warn(f"rowband leaves a graph to torch: {reason}", stacklevel=2)


def _is_taken(x: Any) -> bool:
    is_plain = x.layout == torch_package().strided and x.device.type == "cpu"
    return is_plain and str(x.dtype).removeprefix("torch.") in _TYPES


def _checksum(tensor: Any) -> Hashable:
    """Of all its values, since a change through `.data` leaves no other mark."""
    data = tensor.detach().numpy().ravel().view(np.uint8)
    whole = len(data) - len(data) % (8 * _CHECKSUM_WORDS)
    rows = data[:whole].view(np.uint64).reshape(-1, _CHECKSUM_WORDS)
    # One column beside the sums shows the order of the rows.
    parts = (rows.sum(0), rows[:, 0], data[whole:]) if whole else (data,)
    return tensor.shape, hash(b"".join([part.tobytes() for part in parts]))


def _noise(inputs: Sequence[Any]) -> list[Any]:
    """Tracing may have kept the first values, and a warm-up's are often zeros."""
    torch = torch_package()
    random = torch.Generator().manual_seed(0)
    return [
        torch.empty_like(x).uniform_(generator=random) if x.is_floating_point() else x
        for x in inputs
    ]


def _with_plain_sizes(graph: Any) -> Any:
    """Tracing makes tensors of sizes, which some of dynamo's arithmetic on them does not take."""
    torch = torch_package()
    interpreter = torch.fx.Interpreter(graph)
    interpreter.extra_traceback, run_node = False, interpreter.run_node

    def run_plainly(node: Any) -> Any:
        value = run_node(node)
        return int(value) if isinstance(example_of(node), torch.SymInt) else value

    interpreter.run_node = run_plainly
    return interpreter.run


class _Export:
    """`axes` are those that it leaves open, with the sizes at which each has agreed with torch."""

    def __init__(self, session: Session, axes: Sequence[Axis]) -> None:
        self._session, self._axes = session, {axis: set[int]() for axis in axes}

    def is_trusted(self, inputs: Sequence[Any], enough_sizes: float) -> bool:
        return all(
            len(sizes) >= enough_sizes or inputs[place].shape[axis] in sizes
            for (place, axis), sizes in self._axes.items()
        )

    def check(self, sample: Sample) -> None:
        wrong, refused = exports.faults(self._session, [sample])
        if wrong or refused:
            raise UnsupportedError((wrong + refused)[0])
        for (place, axis), sizes in self._axes.items():
            sizes.add(sample.inputs[place].shape[axis])

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        torch = torch_package()
        feed = exports.feed_of(self._session, inputs)
        results = self._session.call(feed, Options(torch.get_num_threads()))
        return list(map(torch.from_numpy, results))


class _Exports:
    """Those of one set of weights: one with open axes if there can be one, and else one for each
    size. A size that maps to None stays in torch."""

    def __init__(self, may_open: bool) -> None:
        self.may_open, self.calls = may_open, 0
        self.open: _Export | None = None
        self.fixed = LRU[Hashable, tuple[_Export | None]](_MOST_FIXED_SIZES)
        self.met = LRU[Hashable, bool](_MOST_FIXED_SIZES)


class _Compiled:
    """A graph whose arguments stand for `nodes`. Those that are not inputs or their sizes are held
    fixed in an export."""

    def __init__(self, graph: Any, nodes: Sequence[Any]) -> None:
        torch, self._graph = torch_package(), graph
        examples = list(map(example_of, nodes))
        tensors = [place for place, x in enumerate(examples) if torch.is_tensor(x)]
        self._inputs = [
            i for i in tensors if nodes[i].op == "placeholder" and not is_weight(nodes[i])
        ]
        self._weights = [place for place in tensors if place not in self._inputs]
        self._open = {
            (number, axis): str(size)
            for number, place in enumerate(self._inputs)
            for axis, size in enumerate(examples[place].shape)
            if not str(size).isdigit()
        }
        axes = {symbol: axis for axis, symbol in self._open.items()}
        others = [place for place in range(len(nodes)) if place not in tensors]
        self._sizes = {i: axes[str(examples[i])] for i in others if str(examples[i]) in axes}
        self._numbers = [place for place in others if place not in self._sizes]
        self._sets = LRU[Hashable, _Exports](_MOST_WEIGHT_SETS)
        self._last: _Exports | None = None
        # For each result, the argument that it is, or else the order of its axes in memory.
        self._forms: list[int | tuple[int, ...]] = []
        self._is_refused = not self._inputs or not self._weights
        self._has_exported = False
        self._enough_sizes = math.inf if hazards.rounds_by_size(graph) else _CHECKED_SIZES

    def _arguments(self, held: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._inputs, inputs, strict=True))
        given |= {place: inputs[i].size(axis) for place, (i, axis) in self._sizes.items()}
        return [given.get(place, each) for place, each in enumerate(held)]

    def _sample(self, held: Sequence[Any], inputs: Sequence[Any]) -> Sample:
        """Torch's results, if making them is all that the graph does."""
        torch = torch_package()
        arguments = self._arguments(held, [x.detach().clone() for x in inputs])
        tensors = list(filter(torch.is_tensor, arguments))

        def state() -> list[Any]:
            # A batch norm's statistics change with no new version.
            return [(x._version, _checksum(x)) for x in tensors]

        before = state()
        with hazards.no_random_numbers():
            results = hazards.run_without_lost_writes(self._graph.forward, arguments, tensors)
        if before != state():
            raise UnsupportedError("it changes its inputs or weights; is the module in eval mode?")
        places = {id(x): place for place, x in enumerate(arguments) if torch.is_tensor(x)}
        made = [y for y in results if id(y) not in places]
        if not made or not all(torch.is_tensor(y) and _is_taken(y) for y in made):
            raise UnsupportedError("it gives something other than float32 or integer tensors")
        owners = [x.untyped_storage().data_ptr() for x in (*tensors, *made) if x.numel()]
        if len(set(owners)) < len(owners):
            raise UnsupportedError("a result shares its memory with an input or another result")
        self._forms = [places[id(y)] if id(y) in places else y.dim_order() for y in results]
        return Sample(tuple(x.detach().clone() for x in inputs), list(map(as_array, made)))

    def _exported(self, held: Sequence[Any], sample: Sample, axes: dict[Axis, str]) -> _Export:
        torch = torch_package()

        run = self._graph.forward if axes else _with_plain_sizes(self._graph)

        def forward(*inputs: Any) -> Any:
            results = zip(run(*self._arguments(held, inputs)), self._forms, strict=True)
            return tuple(y for y, form in results if isinstance(form, tuple))

        module = torch.nn.Module()
        module.forward = forward
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            # The norms there look at sizes only to raise an error.
            warnings.filterwarnings("ignore", module="torch.nn.functional")
            model = exports.export_at(module, sample, Survey(axes, [], [], {}), False)
        if axes and any(each.category is torch.jit.TracerWarning for each in said):
            raise UnsupportedError("tracing has fixed a size")
        session = Session(Compiler(read_onnx(exports.held_to_sizes(model, sample.inputs))))
        export = _Export(session, list(axes))
        export.check(sample)
        export.check(self._sample(held, _noise(sample.inputs)))
        return export

    def _checked(
        self, own: _Exports, arguments: Sequence[Any], inputs: Sequence[Any], shapes: Hashable
    ) -> _Export:
        """An export that agrees with torch on these arguments."""
        held = [x.detach().clone() if i in self._weights else x for i, x in enumerate(arguments)]
        sample = self._sample(held, _noise(inputs) if own.open else inputs)
        if own.may_open:
            try:
                if own.open:
                    own.open.check(sample)
                own.open = own.open or self._exported(held, sample, self._open)
                return own.open
            except Exception:  # the exporters raise errors of many kinds
                own.may_open, own.open = False, None
        own.fixed.keep(shapes, (export := self._exported(held, sample, {}),))
        return export

    def _export_for(self, arguments: Sequence[Any], inputs: Sequence[Any]) -> _Export | None:
        key = tuple([_checksum(arguments[i]) for i in self._weights])
        key += tuple([arguments[i] for i in self._numbers])
        own = self._sets.find(key) or self._sets.keep(key, _Exports(bool(self._open)))
        last, self._last, own.calls = self._last, own, own.calls + 1
        if own.calls == 1 and last is not None and last.calls == 1:
            return None  # weights that change at every call would never repay an export
        if own.open and own.open.is_trusted(inputs, self._enough_sizes):
            return own.open
        if fixed := own.fixed.find(shapes := tuple([x.shape for x in inputs])):
            return fixed[0]
        if self._open and not own.may_open and not own.met.find(shapes):
            own.met.keep(shapes, True)
            return None  # nor would a size that comes only once
        try:
            with exports.exporting():
                export = self._checked(own, arguments, inputs, shapes)
        except Exception as error:
            self._is_refused = not self._has_exported
            own.fixed.keep(shapes, (None,))
            _say_once(" ".join(str(error).split())[:300])
            return None
        self._has_exported = True
        return export

    def __call__(self, arguments: Sequence[Any]) -> Any:
        inputs = [arguments[place] for place in self._inputs]
        if self._is_refused or not (export := self._export_for(arguments, inputs)):
            return self._graph.forward(*arguments)
        try:
            made = iter(export(inputs))
        except RowbandError as error:  # torch then takes the size, or has its own words for it
            _say_once(f"at some sizes, {exports.first_line(error).partition(':')[0]} fails")
            return self._graph.forward(*arguments)
        return tuple(
            arguments[form] if isinstance(form, int) else _in_order(next(made), form)
            for form in self._forms
        )


def _in_order(y: Any, order: tuple[int, ...]) -> Any:
    """Callers' views rely on the order that torch would have given."""
    if y.permute(order).is_contiguous():
        return y
    return torch_package().empty_permuted(y.shape, order, dtype=y.dtype).copy_(y)


def _obstacle(graph: Any) -> str:
    torch, (*nodes, end) = torch_package(), graph.graph.nodes
    for node in (each for each in nodes if torch.is_tensor(example_of(each))):
        x, is_given = example_of(node), node.op == "placeholder"
        # An argument that is no leaf may have been written to.
        is_seen = end in node.users or (is_given and not x.is_leaf and torch.is_grad_enabled())
        if is_seen and x.requires_grad:
            return "its results need gradients; call it under torch.no_grad()"
        if not _is_taken(x) and (x.dtype != torch.float64 or (is_given and x.ndim)):
            return "it has tensors other than float32 or integers on the CPU"
    return ""


def backend(graph: Any, examples: Sequence[Any], **_: Any) -> Any:
    """A graph without weights is left to torch in silence, since there is little to gain."""
    if not any(map(is_weight, graph.graph.find_nodes(op="placeholder"))):
        return graph.forward
    if obstacle := _obstacle(graph):
        _say_once(obstacle)
        return graph.forward
    first, handed, second = split(graph)
    if hazards.reads_values(second):
        _say_once("Python reads or asserts a tensor's values")
        return graph.forward
    compiled, torch = _Compiled(second, handed), torch_package()

    def run(*arguments: Any) -> Any:
        with torch.no_grad():
            return compiled(first.forward(*arguments))

    return run
