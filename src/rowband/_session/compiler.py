"""From a model's body and its inputs' shapes to its parts and their plan.

A body is traced once for all the sizes that its guards allow. Where a shape, a branch or a kernel's
weights depend on data, the trace ends in a fork instead: that data is found on each call, and given
to another trace.
"""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.bodies import Body, FixedSizeError, Port, as_declared
from rowband._graph.ops.movement import reorder_channels, squeeze, unsqueeze
from rowband._graph.passes.folding import Builder
from rowband._graph.passes.partition import Partition
from rowband._graph.values import INPUT, Array, UnknownValueError, Value, in_order
from rowband._graph.weights import Store
from rowband.machine.caching import LRU
from rowband.machine.errors import GeometryError
from rowband.planner.plan import Plan
from rowband.planner.sizes import Formulas, Slots, Trace, size_in

_MOST_TRACES = 32
_MOST_PLANS = 32

# What depends only on integer inputs of at most this size is told apart by those inputs.
_MOST_KEY_ELEMENTS = 64

_SUGGESTED_MULTIPLES = (2, 4, 8, 16, 32, 64)


class Signature(NamedTuple):
    shapes: tuple[Sizes, ...]
    dtypes: tuple[np.dtype[Any], ...]
    channels_last: bool


class Fork(NamedTuple):
    """It depends on the inputs numbered in `reads`: directly, or through the output of `probe`."""

    reads: tuple[int, ...]
    probe: Partition | None
    needed: Value
    is_condition: bool
    keys: tuple[str, ...]  # of the values to give the next trace


class _Tracing:
    """One attempt to build a body's graph, between the caller's arrays."""

    def __init__(
        self, body: Body, signature: Signature, given: Mapping[str, Array], unbatched: bool
    ) -> None:
        self.body, self.builder, self.unbatched = body, Builder(given), unbatched
        self.last, self.inputs, slot = signature.channels_last, dict[str, Value](), 0
        for port, shape, dtype in zip(body.inputs, *signature[:2], strict=True):
            # Sizes of 0 and 1 change the graph itself.
            sizes = tuple(size if size < 2 else size_in(i) for i, size in enumerate(shape, slot))
            name, slot = port.name or "input", slot + len(shape)
            self.inputs[port.name] = Value(INPUT, (), sizes, dtype, name=name, key=f"\0{port.name}")

    def _entering(self, x: Value, port: Port) -> Value:
        if x.key in self.builder.given:
            x = Value(INPUT, (), self.builder.given[x.key].shape, x.dtype, name=x.name, key=x.key)
            self.builder.identify(x, x.key)
        bare = self.unbatched and x.rank == 3 and len(port.shape) == 4
        if self.last and x.rank + bare == 4:
            x = reorder_channels(x, (2, 0, 1) if bare else (0, 3, 1, 2))
        x = as_declared(x, port)
        x = unsqueeze(x, [0]) if bare else x
        self.builder.settle([x], port.name)
        return x

    def _leaving(self, y: Value, name: str) -> Value:
        is_image = y.rank == 4
        y = squeeze(y, [0]) if self.unbatched and y.shape[:1] == (1,) else y
        if self.last and is_image:
            y = reorder_channels(y, (1, 2, 0) if y.rank == 3 else (0, 2, 3, 1))
        self.builder.settle([y], name)
        return y

    def outputs(self) -> dict[str, Value]:
        inputs = list(map(self._entering, self.inputs.values(), self.body.inputs))
        made = zip(self.body.output_names, self.body.build(inputs, self.builder), strict=True)
        return {name: self._leaving(y, name) for name, y in made}

    def fork(self, unknown: UnknownValueError, store: Store) -> Fork:
        needed, probe = unknown.value, None
        sources = [v for v in in_order([needed], lambda v: v.inputs) if v.op is INPUT]
        reads = tuple(map(list(self.inputs.values()).index, sources))
        small = (
            v is needed or (v.dtype.kind != "f" and v.size <= _MOST_KEY_ELEMENTS) for v in sources
        )
        if not sources or not all(small):
            sources, probe = [needed], Partition(self.inputs, {needed.name: needed}, store, False)
        return Fork(reads, probe, needed, unknown.is_condition, tuple(v.key for v in sources))


class _Traced(NamedTuple):
    key: Hashable
    formulas: Formulas
    result: Partition | Fork


class Compiler:
    """It keeps a body's last few traces and plans. Any number of threads may use it at once."""

    def __init__(self, body: Body) -> None:
        self.body, self.plans = body, LRU[Hashable, Plan](_MOST_PLANS)
        self._traces: list[_Traced] = []
        self._weights: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def _attempt(
        self, signature: Signature, given: Mapping[str, Array], unbatched: bool, parted: bool
    ) -> Any:
        tracing, store = _Tracing(self.body, signature, given, unbatched), Store(self._weights)
        try:
            outputs = tracing.outputs()
        except UnknownValueError as unknown:
            return parted and tracing.fork(unknown, store)
        return not parted or Partition(tracing.inputs, outputs, store, signature.channels_last)

    def _trace(
        self, signature: Signature, given: Mapping[str, Array], parted: bool = True
    ) -> tuple[Any, Trace]:
        """An image may come without its batch axis, unless the declared rank is what is wrong."""
        pairs = zip(self.body.inputs, signature.shapes, strict=True)
        unbatched = {len(shape) for port, shape in pairs if len(port.shape) == 4} == {3}
        with Trace([size for shape in signature.shapes for size in shape]) as trace:
            try:
                return self._attempt(signature, given, unbatched, parted), trace
            except GeometryError as error:
                if not unbatched or isinstance(error, FixedSizeError):
                    raise
                try:
                    return self._attempt(signature, given, False, parted), trace
                except GeometryError:
                    raise error from None

    def _advice(self, signature: Signature, given: Mapping[str, Array]) -> str:
        """A size near the first input's that the model takes."""
        first, *others = signature.shapes or [()]
        start = len(first) - 2 - signature.channels_last
        if len(first) not in (3, 4) or len(declared := self.body.inputs[0].shape) != 4:
            return ""
        images = [shape[start : start + 2] for shape in signature.shapes]
        if (advice := self.body.nearest_sizes(images)) is not None:
            return advice
        rounded = (tuple(-(-size // n) * n for size in images[0]) for n in _SUGGESTED_MULTIPLES)
        for sizes in dict.fromkeys([*rounded, tuple(declared[2:])]):
            if sizes == images[0] or not all(isinstance(size, int) for size in sizes):
                continue
            shape: Any = *first[:start], *sizes, *first[start + 2 :]
            try:
                if self._trace(signature._replace(shapes=(shape, *others)), given, False)[0]:
                    return f". An input of height {sizes[0]} and width {sizes[1]} works"
            except GeometryError:
                continue
        return ""

    def at(
        self, signature: Signature, given: Mapping[str, Array]
    ) -> tuple[Partition | Fork, Slots]:
        """`given` has the data that earlier forks asked for."""
        self.body.check(signature.shapes, signature.channels_last)
        sizes = [size for shape in signature.shapes for size in shape]
        forms = [[min(size, 2) for size in shape] for shape in signature.shapes]
        data = [(name, array.shape, array.tobytes()) for name, array in given.items()]
        key: Any = forms, signature[1:], data
        for traced in self._traces:
            if traced.key == key and (slots := traced.formulas.evaluate(sizes)) is not None:
                break
        else:
            try:
                result, trace = self._trace(signature, given)
            except GeometryError as error:
                advice = "" if isinstance(error, FixedSizeError) else self._advice(signature, given)
                raise GeometryError(f"{error}{advice}") from None
            traced, slots = _Traced(key, trace.formulas, result), trace.slots
        others = [each for each in self._traces if each is not traced]
        self._traces = [traced, *others[: _MOST_TRACES - 1]]
        return traced.result, slots
