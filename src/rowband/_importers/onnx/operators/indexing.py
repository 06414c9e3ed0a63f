"""Operators that look values up, sort them or scatter them."""

from typing import Any

import numpy as np

from rowband._graph.ops.indexing import SCATTERS, gather, scatter
from rowband._graph.ops.movement import expand, reshape, squeeze
from rowband._graph.ops.reductions import place_of_extreme
from rowband._graph.values import INT64, Array, Value, computed_by, constant, integers, known
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import GeometryError


@operator("Gather")
def _gather(x: Value, indices: Value, *, axis: int) -> Value:
    return gather(x, indices, axis)


@operator("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    axis = x.axis(axis)

    def function(x: Array, indices: Array) -> Array:
        key = tuple(slice(None if i == axis else size) for i, size in enumerate(indices.shape))
        return np.take_along_axis(x[key], indices, axis)

    return computed_by("gather", function, (x, indices), indices.shape, x.dtype)


@operator("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    def function(x: Array, indices: Array) -> Any:
        batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
        return x[(*batches, *np.moveaxis(indices, -1, 0))]

    if not indices.shape[-1]:  # then each takes all
        ones = (1,) * (indices.rank - 1 - batch_dims)
        x = reshape(x, (*x.shape[:batch_dims], *ones, *x.shape[batch_dims:]))
        return expand(x, (*indices.shape[:-1], *x.shape[indices.rank - 1 :]))
    shape = *indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :]
    return computed_by("gather", function, (x, indices), shape, x.dtype)


@operator("ScatterND", reduction=(*SCATTERS, "mean"))
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return scatter(x, indices, updates, reduction)


def _place_of(name: str) -> Any:
    def place(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        y = place_of_extreme(x, name, axis, bool(select_last_index))
        return y if keepdims else squeeze(y, [axis])

    return place


operator("ArgMax")(_place_of("argmax"))
operator("ArgMin")(_place_of("argmin"))


@operator("TopK")
def _top(x: Value, k: Value, *, axis: int, largest: int, sorted: int) -> tuple[Value, Value]:
    axis, (count,) = x.axis(axis), integers(k)
    if not 0 <= count <= x.shape[axis]:
        raise GeometryError(f"{count} values cannot be taken from axis {axis} of {x.shape}")

    def function(x: Array, count: int) -> Any:
        # NumPy sorts NaN as the largest. Of equal values, the first comes first either way.
        if not largest:
            return np.argsort(x, axis, kind="stable").take(np.arange(count), axis)
        order = np.argsort(np.flip(x, axis), axis, kind="stable")
        return x.shape[axis] - 1 - order.take(-1 - np.arange(count), axis)

    shape, extra = x.resized({axis: count}), 8 * x.size
    places = computed_by("sort", function, [x], shape, INT64, arguments=(count,), extra_bytes=extra)
    return _gather_elements(x, places, axis=axis), places


@operator("NonZero")
def _non_zero(x: Value) -> Value:
    return constant(np.argwhere(known(x)).T, INT64)


@operator("CumSum")
def _running_sum(x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    (along,), step = map(x.axis, integers(axis)), -1 if reverse else 1

    def function(x: Array) -> Array:
        y = np.zeros_like(x)
        terms, sums = (np.moveaxis(each, along, 0)[::step] for each in (x, y))
        np.cumsum(terms[: len(terms) - exclusive], 0, x.dtype, sums[exclusive:])
        return y

    return computed_by("cumsum", function, [x], x.shape, x.dtype)


@operator("Trilu")
def _triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    (diagonal,), function = integers(k) or (0,), np.triu if upper else np.tril
    diagonal = min(max(diagonal, -x.shape[-2]), x.shape[-1])
    return computed_by("triangle", function, [x], x.shape, x.dtype, arguments=(diagonal,))
