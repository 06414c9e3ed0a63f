"""From a model's body and its inputs' shapes to its parts and their plan.

A body is traced once for all the sizes that its guards allow. Where a shape, a branch or a kernel's
weights depend on data, the trace ends in a fork instead, from which other traces go on.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.bodies import Body, FixedSizeError, Port, as_declared
from rowband._graph.ops.movement import reorder_channels, squeeze, unsqueeze
from rowband._graph.passes.folding import Builder
from rowband._graph.passes.partition import Partition
from rowband._graph.values import INPUT, UnknownValueError, Value
from rowband._graph.weights import Store
from rowband._session.forks import MOST_TRACES, Fork, Turn, leg
from rowband.machine.caching import LRU
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import AXIS_NAMES
from rowband.planner.plan import Plan
from rowband.planner.sizes import Slots, Trace, Traces, size_in

_MOST_PLANS = 32

_SUGGESTED_MULTIPLES = (2, 4, 8, 16, 32, 64)


class Signature(NamedTuple):
    shapes: tuple[Sizes, ...]
    dtypes: tuple[np.dtype[Any], ...]
    channels_last: bool
    turns: tuple[Turn, ...] = ()


def _inputs(body: Body, signature: Signature) -> list[Value]:
    inputs, slot = [], 0
    for port, shape, dtype in zip(body.inputs, *signature[:2], strict=True):
        # Sizes of 0 and 1 change the graph itself.
        sizes = tuple(size if size < 2 else size_in(i) for i, size in enumerate(shape, slot))
        inputs.append(Value(INPUT, (), sizes, dtype, name=port.name or "input"))
        slot += len(shape)
    return inputs


class _Tracing(NamedTuple):
    """One attempt to build a body's graph, between the caller's arrays."""

    body: Body
    inputs: list[Value]
    builder: Builder
    last: bool
    unbatched: bool
    image_rank: int

    def _entering(self, x: Value, port: Port) -> Value:
        rank = self.image_rank
        bare = self.unbatched and x.rank + 1 == rank == len(port.shape)
        if self.last and x.rank + bare == rank:
            x = reorder_channels(x, (*range(not bare), x.rank - 1, *range(not bare, x.rank - 1)))
        x = as_declared(x, port)
        x = unsqueeze(x, [0]) if bare else x
        self.builder.settle([x], port.name)
        return x

    def _leaving(self, y: Value, name: str) -> Value:
        is_image = y.rank == self.image_rank
        y = squeeze(y, [0]) if self.unbatched and y.shape[:1] == (1,) else y
        if self.last and is_image:
            first = int(y.rank == self.image_rank)
            y = reorder_channels(y, (*range(first), *range(first + 1, y.rank), first))
        self.builder.settle([y], name)
        return y

    def outputs(self) -> dict[str, Value]:
        inputs = list(map(self._entering, self.inputs, self.body.inputs))
        made = zip(self.body.output_names, self.body.build(inputs, self.builder), strict=True)
        return {name: self._leaving(y, name) for name, y in made}

    def result(self, store: Store) -> Partition | Fork:
        names = [port.name for port in self.body.inputs]
        try:
            outputs = self.outputs()
        except UnknownValueError as unknown:
            fork = Fork(unknown, self.inputs, names, self.builder, store)
            fork.unbatched = self.unbatched
            return fork
        return leg(self.inputs, names, outputs, store, self.last)

    def is_complete(self) -> bool:
        try:
            return bool(self.outputs())
        except UnknownValueError:
            return False


class Compiler:
    """It keeps a body's last few traces and plans. Any number of threads may use it at once."""

    def __init__(self, body: Body) -> None:
        self.body, self.plans = body, LRU[Hashable, Plan](_MOST_PLANS)
        self.traces = Traces[Partition | Fork](MOST_TRACES)
        self._weights: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def _attempt(self, signature: Signature, unbatched: bool, parted: bool) -> Any:
        inputs = _inputs(self.body, signature)
        layout = signature.channels_last, unbatched, self.body.image_rank(signature.shapes)
        tracing = _Tracing(self.body, inputs, Builder(), *layout)
        return tracing.result(Store(self._weights)) if parted else tracing.is_complete()

    def _trace(self, signature: Signature, parted: bool = True) -> tuple[Any, Trace]:
        """An image may come without its batch axis, unless the declared rank is what is wrong."""
        pairs = zip(self.body.inputs, signature.shapes, strict=True)
        rank = self.body.image_rank(signature.shapes)
        unbatched = {len(shape) for port, shape in pairs if len(port.shape) == rank} == {rank - 1}
        with Trace([size for shape in signature.shapes for size in shape]) as trace:
            try:
                return self._attempt(signature, unbatched, parted), trace
            except GeometryError as error:
                if not unbatched or isinstance(error, FixedSizeError):
                    raise
                try:
                    return self._attempt(signature, False, parted), trace
                except GeometryError:
                    raise error from None

    def _advice(self, signature: Signature) -> str:
        """A size near the first input's that the model takes."""
        first, *others = signature.shapes or [()]
        axes = self.body.image_rank(signature.shapes) - 2
        start, declared = len(first) - axes - signature.channels_last, self.body.inputs[:1]
        if len(first) - axes not in (1, 2) or len(declared[0].shape) not in (4, axes + 2):
            return ""
        images = [shape[start : start + axes] for shape in signature.shapes]
        if (advice := self.body.nearest_sizes(images)) is not None:
            return advice
        rounded = (tuple(-(-size // n) * n for size in images[0]) for n in _SUGGESTED_MULTIPLES)
        for sizes in dict.fromkeys([*rounded, tuple(declared[0].shape[2:])]):
            if sizes == images[0] or not all(isinstance(size, int) for size in sizes):
                continue
            shape: Any = *first[:start], *sizes, *first[start + axes :]
            try:
                if self._trace(signature._replace(shapes=(shape, *others)), False)[0]:
                    *named, last = map("{} {}".format, AXIS_NAMES[-axes:], sizes)
                    return f". An input of {', '.join(named)} and {last} works"
            except GeometryError:
                continue
        return ""

    def _first_trace(self, signature: Signature) -> tuple[Any, Trace]:
        try:
            return self._trace(signature)
        except GeometryError as error:
            advice = "" if isinstance(error, FixedSizeError) else self._advice(signature)
            raise GeometryError(f"{error}{advice}") from None

    def at(self, signature: Signature) -> tuple[Partition | Fork, Slots]:
        """From the inputs to the outputs, or to the first fork."""
        self.body.check(signature.shapes, signature.channels_last)
        sizes = [size for shape in signature.shapes for size in shape]
        forms = [[min(size, 2) for size in shape] for shape in signature.shapes]
        return self.traces.find(
            (forms, signature[1:3]), sizes, lambda: self._first_trace(signature)
        )

    def after(self, signature: Signature) -> tuple[Partition | Fork, Slots]:
        """From the last of its turns to the outputs, or to the next fork."""
        fork, slots, data = signature.turns[-1]

        def trace_on() -> tuple[Any, Trace]:
            with fork.new_trace(slots, data) as trace:
                rank = self.body.image_rank(signature.shapes)
                layout = signature.channels_last, fork.unbatched, rank
                inputs, builder = fork.resumed(data)
                tracing = _Tracing(self.body, inputs, builder, *layout)
                return tracing.result(Store(self._weights)), trace

        return fork.traces.find(fork.key(data), [*slots, *fork.numbers(data)], trace_on)
