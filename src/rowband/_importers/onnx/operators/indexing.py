"""Operators that look values up, sort them or scatter them."""

import math
from typing import Any

import numpy as np

from rowband._graph.ops.elementwise import add, cast, mapped, where
from rowband._graph.ops.indexing import SCATTERS, gather, scatter
from rowband._graph.ops.movement import expand, reshape, squeeze, unsqueeze
from rowband._graph.ops.reductions import place_of_extreme
from rowband._graph.values import (
    INT64,
    Array,
    Value,
    computed_by,
    constant,
    integers,
    sizes_constant,
)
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

    return computed_by("gather", function, (x, indices), indices.shape, x.dtype, picks=True)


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
    return computed_by("gather", function, (x, indices), shape, x.dtype, picks=True)


@operator("ScatterND", reduction=(*SCATTERS, "mean"))
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return scatter(x, indices, updates, reduction)


@operator("ScatterElements", reduction=(*SCATTERS, "mean"))
def _scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    axis, combine = x.axis(axis), SCATTERS.get(reduction)
    if indices.shape != updates.shape or indices.rank != x.rank:
        raise GeometryError(f"indices {indices.shape} and updates {updates.shape} miss {x.shape}")

    def in_full(indices: Array) -> Array:
        places = np.indices(indices.shape)
        places[axis] = indices
        return np.moveaxis(places, 0, -1)

    if reduction == "mean":
        places = computed_by("places", in_full, [indices], (*indices.shape, x.rank), INT64)
        return scatter(x, places, updates, reduction)

    def function(x: Array, indices: Array, updates: Array) -> Array:
        y = np.array(x)
        key: list[Array] = list(np.indices(indices.shape, sparse=True))
        key[axis] = indices
        if combine is None:
            y[tuple(key)] = updates
        else:
            combine.at(y, tuple(key), updates)
        return y

    return computed_by("scatter", function, (x, indices, updates), x.shape, x.dtype)


@operator("TensorScatter", mode=("linear", "circular"))
def _write_cache(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis, starts = cache.axis(axis), starts or expand(constant(0), cache.shape[:1])
    fits = update.resized({axis: 0}) == cache.resized({axis: 0}) and starts.shape == cache.shape[:1]
    if not axis or not fits or update.shape[axis] > cache.shape[axis]:
        raise GeometryError(f"an update of {update.shape} misses axis {axis} of {cache.shape}")

    def function(cache: Array, update: Array, starts: Array) -> Array:
        y, steps = np.array(cache), np.arange(update.shape[axis])
        if starts.min() < 0:
            raise ValueError("write_indices must not be negative")
        for made, given, start in zip(y, update, starts, strict=True):
            places = (start + steps) % cache.shape[axis] if mode == "circular" else start + steps
            made.swapaxes(0, axis - 1)[places] = given.swapaxes(0, axis - 1)
        return y

    return computed_by("scatter", function, (cache, update, starts), cache.shape, cache.dtype)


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


def _running(name: str, function: np.ufunc) -> Any:
    def apply(x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
        (along,), step = map(x.axis, integers(axis)), -1 if reverse else 1

        def accumulate(x: Array) -> Array:
            y = np.full_like(x, function.identity)
            terms, totals = (np.moveaxis(each, along, 0)[::step] for each in (x, y))
            function.accumulate(terms[: len(terms) - exclusive], 0, x.dtype, totals[exclusive:])
            return y

        return computed_by(name, accumulate, [x], x.shape, x.dtype)

    return apply


operator("CumSum")(_running("cumsum", np.add))
operator("CumProd")(_running("cumprod", np.multiply))


def _positions(count: int, dtype: Any, axis: int, rank: int) -> Value:
    """0, 1, 2 and so on, along one axis."""
    numbers = computed_by("range", np.arange, (), [count], dtype, arguments=(0, count, 1, dtype))
    return reshape(numbers, (count, *(1,) * (rank - axis - 1)))


@operator("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int, opset: int) -> Value:
    axis, (count,) = indices.axis(axis, 1), integers(depth)
    if count < 1 or values.size != 2:
        raise GeometryError(f"depth={count} must be positive, and there must be two values")
    places = unsqueeze(cast(indices, INT64), [axis])
    if opset >= 11:
        negative = mapped("less", np.less, places, constant(0), dtype=bool)
        places = where(negative, add(places, sizes_constant(count)), places)
    hot = mapped("equal", np.equal, places, _positions(count, INT64, axis, places.rank), dtype=bool)
    off, on = (gather(reshape(values, [2]), constant(place), 0) for place in range(2))
    return where(hot, on, off)


@operator("Hardmax")
def _hard_max(x: Value, *, axis: int, opset: int) -> Value:
    axis = x.axis(axis)
    if x.is_empty:
        return x
    rows = x if opset >= 13 else reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    places = place_of_extreme(rows, "argmax", axis, False)
    numbers = _positions(rows.shape[axis], INT64, axis, rows.rank)
    return reshape(cast(mapped("equal", np.equal, places, numbers, dtype=bool), x.dtype), x.shape)


@operator("ReverseSequence", batch_axis=(0, 1), time_axis=(0, 1))
def _reverse_sequences(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    if batch_axis == time_axis or x.rank < 2 or lengths.shape != (x.shape[batch_axis],):
        raise GeometryError(f"lengths of shape {lengths.shape} do not suit {x.shape}")

    def function(x: Array, lengths: Array) -> Array:
        if lengths.min() < 0 or lengths.max() > x.shape[time_axis]:
            raise ValueError(f"the lengths must be from 0 to {x.shape[time_axis]}")
        y = np.array(x)
        rows = (each.swapaxes(0, batch_axis) for each in (x, y))
        for given, made, length in zip(*rows, lengths, strict=True):
            made[:length] = given[:length][::-1]
        return y

    return computed_by("reverse", function, (x, lengths), x.shape, x.dtype, temporaries=0)


@operator("Det")
def _determinant(x: Value) -> Value:
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise GeometryError(f"matrices of shape {x.shape} are not square")
    return computed_by("determinant", np.linalg.det, [x], x.shape[:-2], x.dtype, temporaries=3)


@operator("Trilu")
def _triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    (diagonal,), function = integers(k) or (0,), np.triu if upper else np.tril
    diagonal = min(max(diagonal, -x.shape[-2]), x.shape[-1])
    return computed_by("triangle", function, [x], x.shape, x.dtype, arguments=(diagonal,))
