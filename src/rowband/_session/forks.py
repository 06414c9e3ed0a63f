"""Where a shape, a branch or a kernel's weights depend on data.

A trace ends there, in a fork. On each call the fork's probe computes that data, and with it what
the rest of the graph reads of the probe's work. The next trace goes on from the same place, and
from the same slots. Integers become further slots, so one trace serves all their values.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.ops.movement import Item
from rowband._graph.ops.random import Unrepeatable
from rowband._graph.passes.folding import Builder, Frame
from rowband._graph.passes.partition import Partition
from rowband._graph.values import (
    INPUT,
    Array,
    UnknownValueError,
    Value,
    constant,
    in_order,
    sizes_constant,
)
from rowband._graph.weights import Store
from rowband.planner.sizes import Slots, Trace, Traces, active_trace, example, size_in

MOST_TRACES = 32

# What depends only on the caller's integer inputs, of at most this size, is told apart by them.
_MOST_KEY_ELEMENTS = 64
_MOST_STEERING_SIZES = 256

# A larger array is computed again after the fork, where it may never be whole. What follows sizes
# that come from data is seldom on bands, so there the bound is high.
_MOST_CARRIED_BYTES = {"sizes": 256 << 20, "values": 1 << 20}


class Leg(Partition):
    """The graph before, between or after forks. Its account has the arrays that cross them."""

    crossing: Sequence[Value] = ()

    def held_bytes(self, slots: Slots, *options: Any, **named: Any) -> list[int]:
        extra = sum([self.size_bytes(value, slots) for value in self.crossing])
        return [held + extra for held in super().held_bytes(slots, *options, **named)]


def leg(
    inputs: Sequence[Value],
    names: Sequence[str],
    outputs: Mapping[str, Value],
    store: Store,
    last: bool,
) -> Leg:
    """`names` are those of the caller's inputs, which come first. The others are carried."""
    carried = inputs[len(names) :]
    keys = *names, *(f"\0{place}" for place in range(len(carried)))
    made = Leg(dict(zip(keys, inputs, strict=True)), outputs, store, last)
    made.crossing = carried
    return made


def _sources(value: Value) -> Sequence[Value]:
    return value.inputs


class Fork:
    """It is made under the trace that it ends."""

    unbatched = False  # whether the caller's images were given a batch axis

    def __init__(
        self,
        unknown: UnknownValueError,
        inputs: Sequence[Value],
        names: Sequence[str],
        builder: Builder,
        store: Store,
    ) -> None:
        needed = self.needed = unknown.value
        self.is_condition = unknown.is_condition
        self.frames, self.callers = builder.frames, inputs[: len(names)]
        self.traces = Traces[Partition | Fork](MOST_TRACES)  # those that go on from here
        trace = active_trace()
        self._operands = trace.operands
        self._earlier, self._tape = builder.earlier, trace.tape
        computed = set(in_order([needed], _sources))
        # The numbers of the inputs that the data depends on.
        self.reads = [place for place, x in enumerate(inputs) if x in computed]
        self.gives_sizes = (
            needed.dtype.kind == "i"
            and needed.rank < 2
            and example(needed.size) <= _MOST_STEERING_SIZES
        )
        # The sizes come last, since a decision on one narrows the sizes that the trace serves.
        self.is_by_inputs = needed.op is INPUT or (
            not any(isinstance(value.op, Unrepeatable) for value in computed)
            and all(i < len(names) and inputs[i].dtype.kind != "f" for i in self.reads)
            and all(inputs[i].size <= _MOST_KEY_ELEMENTS for i in self.reads)
        )
        self._carriable = set() if self.is_by_inputs else computed
        # Several results of one operator are carried one by one.
        self._tuples = {value.inputs[0] for value in computed if isinstance(value.op, Item)}
        live = (value for frame in self.frames.values() for value in frame.scope.values())
        order = in_order(live, lambda value: () if self._is_ready(value) else value.inputs)
        self._rest = [value for value in order if not self._is_ready(value)]
        self.carried = [v for v in order if self._is_ready(v) and self._is_computed(v)]
        wanted = set(inputs if self.is_by_inputs else (*self.callers, *order))
        # The numbers of the inputs that the next leg has too, before the probe's results.
        self.kept = [place for place, x in enumerate(inputs) if x in wanted]
        self._inputs = [inputs[place] for place in self.kept] + self.carried
        self.probe: Leg | None = None
        if needed.op is not INPUT:
            outputs = {f"\0{place}": value for place, value in enumerate(self.carried)}
            self.probe = leg(inputs, names, {needed.name: needed} | outputs, store, False)
            self.probe.crossing = [*self.probe.crossing, *self.probe.outputs.values()]

    def _is_computed(self, value: Value) -> bool:
        return not (value.is_fixed or value.op is INPUT or value is self.needed)

    def _is_ready(self, value: Value) -> bool:
        """Whether the next leg is given it."""
        if not self._is_computed(value):
            return True
        maker = value.inputs[0] if isinstance(value.op, Item) else value
        if maker not in self._carriable or maker.op is INPUT or maker is self.needed:
            return False
        bound = _MOST_CARRIED_BYTES["sizes" if self.gives_sizes else "values"]
        return value not in self._tuples and (
            isinstance(maker.op, Unrepeatable) or value.size_bytes <= bound
        )

    def numbers(self, data: Array) -> list[int]:
        """The slots that the data adds."""
        return data.ravel().tolist() if self.gives_sizes else []

    def key(self, data: Array) -> Hashable:
        """What a trace cannot hold as a symbol: -1, 0 and 1 change the graph itself."""
        if not self.gives_sizes:
            return data.shape, data.tobytes()
        return data.shape, *(n if abs(n) < 2 else None for n in self.numbers(data))

    def new_trace(self, slots: Slots, data: Array) -> Trace:
        trace = Trace([*slots, *self.numbers(data)])
        trace.operands[: len(slots)] = self._operands
        return trace

    def resumed(self, data: Array) -> tuple[list[Value], Builder]:
        """Under `new_trace`: the inputs of the next leg, and a builder that stands at the fork."""
        first, numbers = len(self._operands), self.numbers(data)
        found = constant(data, self.needed.dtype)
        if self.gives_sizes:
            sizes = [n if abs(n) < 2 else size_in(slot) for slot, n in enumerate(numbers, first)]
            found = sizes_constant(np.array(sizes, object).reshape(data.shape), found.dtype)
        found.name = self.needed.name
        inputs = [Value(INPUT, (), x.shape, x.dtype, name=x.name) for x in self._inputs]
        new = dict(zip(self._inputs, inputs, strict=True)) | {self.needed: found}
        given = [None] * (first - len(self._earlier) - len(self._tape))
        builder = Builder(earlier=[*self._earlier, *given, *self._tape])
        for value in self._rest:
            sources = tuple([new.get(each, each) for each in value.inputs])
            new[value] = copy = dataclasses.replace(value, inputs=sources)
            if all(each.is_fixed for each in sources):
                copy.name = ""
                builder.settle([copy], value.name)
        for path, (position, scope, state) in self.frames.items():
            scope = {name: new.get(value, value) for name, value in scope.items()}
            builder.frames[path] = Frame(position, scope, state)
        return inputs, builder


class Turn(NamedTuple):
    """A fork that a call has passed: the slots up to it, and the data that it found."""

    fork: Fork
    slots: Slots
    data: Array
