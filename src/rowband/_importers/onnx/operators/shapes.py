"""Operators that make constants, or that reshape, cut and join tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops import movement
from rowband._graph.ops.movement import Span, expand, reshape, sliced, transpose
from rowband._graph.values import (
    FLOAT32,
    INT64,
    Array,
    UnknownValueError,
    Value,
    computed_by,
    constant,
    integers,
    known,
    sizes_constant,
)
from rowband._importers.onnx.nodes import ELEMENTS, Subgraph
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import ceil_div
from rowband.planner.sizes import derived


@operator("If")
def _branch(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Subgraph:
    if not condition.is_fixed:
        raise UnknownValueError(condition, is_condition=True)
    return then_branch if known(condition).item() else else_branch


@operator("Constant")
def _constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    forms = (value, value_float, value_floats, value_int, value_ints)
    for form, dtype in zip(forms, (None, FLOAT32, FLOAT32, INT64, INT64), strict=True):
        if form is not None:
            return constant(form, dtype)
    raise GeometryError("it has no value")


def _sizes(given: Value) -> Sizes:
    sizes = integers(given)
    if any(size < 0 for size in sizes):
        raise GeometryError(f"the sizes {sizes} must not be negative")
    return sizes


@operator("ConstantOfShape")
def _filled(shape: Value, *, value: Array | None = None) -> Value:
    return expand(constant(np.float32(0) if value is None else value.reshape(())), _sizes(shape))


def _count(first: Any, last: Any, step: Any) -> int:
    first, last, delta, dtype = first.item(), last.item(), step.item(), first.dtype
    if dtype.kind == "f":
        return max(math.ceil(float(dtype.type(last - first)) / delta), 0)
    return max(int(-((first - last) // delta)), 0)


def _numbers(first: Array, step: Array, count: int) -> Any:
    return (first.item() + np.arange(count) * step.item()).astype(first.dtype)


@operator("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    for unknown in (each for each in (start, limit, delta) if not each.is_fixed):
        raise UnknownValueError(unknown)
    if start.dtype.kind == "i" and delta.data is not None and (step := int(delta.data.item())) > 0:
        # As a formula, its length is seen to equal the size that it was made from.
        (first,), (last,) = integers(start), integers(limit)
        count = ceil_div(last - first, step) if last > first else 0
    else:
        count = derived(_count, start.contents, limit.contents, delta.contents)
    return computed_by("range", _numbers, (start, delta), [count], start.dtype, arguments=(count,))


@operator("EyeLike", dtype=ELEMENTS)
def _eye(x: Value, *, k: int, dtype: int = 0) -> Value:
    (rows, columns), kind = x.shape, ELEMENTS[dtype][1] if dtype else x.dtype
    arguments = rows, columns, k, kind
    return computed_by("eye", np.eye, (), x.shape, kind, arguments=arguments, temporaries=0)


@operator("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return sizes_constant(x.shape[start:end])


@operator("Size")
def _size(x: Value) -> Value:
    return sizes_constant(x.size)


@operator("Reshape")
def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = integers(shape)
    if not allowzero and 0 in wanted[x.rank :]:
        raise GeometryError(f"it takes {len(wanted)} axes, but its input has shape {x.shape}")
    sizes = [n if n or allowzero else x.shape[axis] for axis, n in enumerate(wanted)]
    if sizes.count(-1) == 1:
        # An empty batch leaves the free size to the other axes.
        given, rest = (math.prod(filter(None, each)) for each in (x.shape, sizes))
        free = given // -rest if not x.is_empty or 0 in sizes else 0
        sizes[sizes.index(-1)] = free if free * -rest in (given, 0) else -1
    return reshape(x, sizes)


@operator("Flatten")
def _flatten(x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.rank else x.axis(axis)
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(x: Value, axes: Any = None) -> Value:
    return movement.squeeze(x, integers(axes) or [i for i, n in enumerate(x.shape) if n == 1])


@operator("Unsqueeze")
def _unsqueeze(x: Value, axes: Any) -> Value:
    return movement.unsqueeze(x, integers(axes))


@operator("Transpose")
def _transpose(x: Value, *, perm: Sizes = ()) -> Value:
    return transpose(x, perm or reversed(range(x.rank)))


@operator("Expand")
def _expand(x: Value, shape: Value) -> Value:
    return expand(x, _sizes(shape))


@operator("Tile")
def _tile(x: Value, repeats: Value) -> Value:
    return movement.tile(x, _sizes(repeats))


@operator("Concat")
def _concat(*inputs: Value, axis: int) -> Value:
    return movement.concatenate(inputs, axis)


def _clamped(place: int, size: int, least: int, most: int) -> int:
    place = place + size if place < 0 else place
    return least if place < least else most if place > most else place


def _span(size: int, start: int, end: int, step: int) -> Span:
    if not step:
        raise GeometryError("a step must not be 0")
    if step > 0:
        start, end = _clamped(start, size, 0, size), _clamped(end, size, 0, size)
        length = ceil_div(end - start, step)
    else:
        start, end = _clamped(start, size, 0, size - 1), _clamped(end, size, -1, size - 1)
        length = ceil_div(start - end, -step)
    return Span(start, length, step) if size and length > 0 else Span(0, 0)


@operator("Slice")
def _slice(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts, kept = integers(starts), {}
    places = map(x.axis, integers(axes) or range(len(firsts)))
    strides = integers(steps) or (1,) * len(firsts)
    for axis, start, end, step in zip(places, firsts, integers(ends), strides, strict=True):
        kept[axis] = _span(x.shape[axis], start, end, int(step))
    return sliced(x, kept)


@operator("Split")
def _split(
    x: Value, split: Any = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Value, ...]:
    axis = x.axis(axis)
    size, share = x.shape[axis], ceil_div(x.shape[axis], outputs)
    sizes = integers(split) or [min(share, max(size - i * share, 0)) for i in range(outputs)]
    if sum(sizes) != size or len(sizes) != outputs or any(each < 0 for each in sizes):
        raise GeometryError(f"{size} cannot be split into {outputs} parts of {tuple(sizes)}")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(sliced(x, {axis: Span(*pair)}) for pair in zip(starts, sizes, strict=False))


@operator("Pad", mode=("constant", "reflect", "edge", "wrap"))
def _pad(
    x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str
) -> Value:
    sizes, places = integers(pads), [x.axis(axis) for axis in integers(axes) or range(x.rank)]
    if not sizes and axes is not None and not axes.size:
        return x
    pairs = zip(sizes[: len(places)], sizes[len(places) :], strict=True)
    given = dict(zip(places, pairs, strict=True))
    amounts = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    return movement.pad(x, amounts, mode, known(fill).item() if fill and fill.size else 0)


@operator("DepthToSpace", mode=("DCR", "CRD"))
def _depth_to_space(x: Value, *, blocksize: int, mode: str) -> Value:
    (images, channels, height, width), r = x.shape, blocksize
    made = channels // r**2
    blocks, order = (
        ((made, r, r), (1, 4, 2, 5, 3)) if mode == "CRD" else ((r, r, made), (3, 4, 1, 5, 2))
    )
    x = transpose(reshape(x, (images, *blocks, height, width)), (0, *order))
    return reshape(x, (images, made, height * r, width * r))


@operator("SpaceToDepth", mode=("DCR", "CRD"))
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (images, channels, height, width), r = x.shape, blocksize
    x = reshape(x, (images, channels, height // r, r, width // r, r))
    x = transpose(x, (0, 1, 3, 5, 2, 4) if mode == "CRD" else (0, 3, 5, 1, 2, 4))
    return reshape(x, (images, channels * r * r, height // r, width // r))
