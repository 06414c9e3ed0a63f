"""Settling new values as a graph is built: each is named, folded if it is constant, and fused."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.passes.fusions import fused
from rowband._graph.values import (
    CONSTANT,
    Array,
    Op,
    Value,
    constant,
    empty_constant,
    in_order,
    known,
    sizes_constant,
)
from rowband.planner.sizes import Formula, Symbol, always_equal, derived, slots_in

# A constant that outgrows its inputs and this is not kept: each call makes it, in its workspace.
MOST_GROWN_BYTES = 16 << 20
MOST_FOLDED_BYTES = 1 << 30
# The same for one with several axes that is made anew for each size, as masks and grids are.
_MOST_SIZED_BYTES = 512 << 10

# Arrays of up to so many integers or truths are taken to be shapes, and tests of shapes.
_LONGEST_SHAPE = 64


def _computed(op: Op, dtype: np.dtype[Any], *arrays: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(op.compute(*arrays), dtype)


def _is_short(value: Value) -> bool:
    return not slots_in(value.shape) and value.size <= _LONGEST_SHAPE


def _outgrows(value: Value) -> bool:
    size, inputs = value.size_bytes, [each.size_bytes for each in value.inputs]
    if type(size) is int or sum([not always_equal(n, 1) for n in value.shape]) <= 1:
        return size > MOST_GROWN_BYTES and size > 2 * sum(inputs)
    # Each input on its own, since a mask's indices are joined from broadcasts that hold nothing.
    return size > _MOST_SIZED_BYTES and all(size > 2 * each for each in inputs)


def _as_sizes(value: Value) -> Value | None:
    """Shape arithmetic is done on the formulas, so that equal sizes are seen to be equal."""
    arrays: Any = [each.formula if each.data is None else each.data for each in value.inputs]
    if value.dtype.kind != "i" or value.dtype.itemsize < 4 or slots_in((value.op, arrays)):
        return None
    if not _is_short(value) or any(each.dtype.kind not in "Oib" for each in arrays):
        return None
    sizes = value.op.on_sizes(*(each.astype(object) for each in arrays))
    return None if sizes is None else sizes_constant(sizes, value.dtype)


class Frame(NamedTuple):
    """How far a body has been built, and the values that the rest of it reads."""

    position: int
    scope: dict[str, Value]
    state: Any = None  # the body's own


class Builder:
    only_shapes = False  # the graph will not be run

    def __init__(self, earlier: Sequence[Formula | None] = ()) -> None:
        """After a fork, `earlier` has the formula of each slot that the trace goes on from."""
        self.earlier, self._folded_bytes = earlier, 0
        # By path. A body that meets unknown data leaves them, and the next trace is given them.
        self.frames: dict[str, Frame] = {}

    def _fold(self, value: Value) -> Value | None:
        inputs = value.inputs
        if value.is_empty and all(each.is_fixed or not each.is_empty for each in inputs):
            return empty_constant(value.shape, value.dtype)
        if not value.op.in_numpy or not all(each.is_fixed for each in inputs):
            return None
        if any(each.data is None for each in inputs) and (sizes := _as_sizes(value)):
            return sizes
        if _outgrows(value):
            return None
        size = value.size_bytes
        if not value.op.is_view:
            if self._folded_bytes + size > MOST_FOLDED_BYTES:
                return None
            self._folded_bytes += size
        found: Any = derived(_computed, value.op, value.dtype, *(each.contents for each in inputs))
        if not isinstance(found, Symbol):
            return constant(found)
        folded = Value(CONSTANT, (), value.shape, value.dtype, formula=found)
        return constant(known(folded)) if value.dtype.kind == "b" and _is_short(value) else folded

    def settle(self, values: Iterable[Value], name: str) -> None:
        """Those that are new, and the new ones that they are made from."""
        for value in in_order(values, lambda value: () if value.name else value.inputs):
            if value.name:
                continue
            value.name = name or "unnamed"
            if value.is_fixed:
                continue
            if (better := self._fold(value)) is None and (better := fused(value)) is not None:
                self.settle(better.inputs, name)
            if better is not None:
                value.become(better)
