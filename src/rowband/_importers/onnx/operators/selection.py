"""Operators whose results are as long as their data makes them.

The length is found first, so the memory account sees the result before it is made.
"""

import functools
from typing import Any

import numpy as np

from rowband._graph.ops.indexing import gather
from rowband._graph.ops.movement import Item, reshape
from rowband._graph.values import INT64, Array, Value, computed_by, integers
from rowband._importers.onnx.registry import Deferred, operator


def _count_of(x: Value) -> Value:
    return computed_by("count", np.count_nonzero, [x], (), INT64, temporaries=0)


def _places(x: Array, count: int) -> Any:
    places = np.array(np.nonzero(x) if x.ndim else (), INT64)
    return places.reshape(x.ndim, count)


def _non_zero_places(x: Value, count: Value) -> Value:
    (length,) = integers(count)
    scratch = {"temporaries": 0, "extra_bytes": 8 * x.rank * length + x.size}
    shape = x.rank, length
    return computed_by("nonzero", _places, [x], shape, INT64, arguments=(length,), **scratch)


@operator("NonZero")
def _non_zero(x: Value) -> Deferred:
    return Deferred(_non_zero_places, (x, _count_of(x)))


def _compressed(axis: int, x: Value, condition: Value, count: Value) -> Value:
    places = _non_zero_places(condition, count)
    return gather(x, reshape(places, places.shape[1:]), axis)


@operator("Compress")
def _compress(x: Value, condition: Value, *, axis: int | None = None) -> Deferred:
    x, condition = reshape(x, [x.size]) if axis is None else x, reshape(condition, [condition.size])
    finish = functools.partial(_compressed, x.axis(axis or 0))
    return Deferred(finish, (x, condition, _count_of(condition)))


def _distinct(x: Array, axis: int, in_order: int) -> tuple[Array, ...]:
    """The places of the first of each kind, the kind of each, and how many each kind has."""
    _, firsts, kinds, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(firsts)) if in_order else firsts.argsort()
    return firsts[order], order.argsort()[kinds.ravel()], counts[order]


def _sorting_bytes(x: Value) -> int:
    return 4 * x.size_bytes + 64 * x.size


def _unique_values(axis: int, in_order: int, x: Value, count: Value) -> list[Value]:
    (length,), size = integers(count), x.shape[axis]
    fields = {"arguments": (axis, in_order), "extra_bytes": _sorting_bytes(x), "temporaries": 0}
    found = computed_by("unique", _distinct, [x], [2 * length + size], INT64, **fields)
    sizes = enumerate((length, size, length))
    firsts, *others = (Value(Item(place), (found,), (n,), INT64) for place, n in sizes)
    return [gather(x, firsts, axis), firsts, *others]


@operator("Unique")
def _unique(x: Value, *, sorted: int, axis: int | None = None) -> Deferred:
    x = reshape(x, [x.size]) if axis is None else x
    along = x.axis(axis or 0)

    def count_kinds(x: Array) -> Any:
        return np.int64(len(_distinct(x, along, 1)[0]))

    count = computed_by("count", count_kinds, [x], (), INT64, extra_bytes=_sorting_bytes(x))
    return Deferred(functools.partial(_unique_values, along, sorted), (x, count))
