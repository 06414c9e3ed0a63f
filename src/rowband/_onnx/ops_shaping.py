"""Operators that make constants, or that reshape, cut and join tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._allocation import FLOAT32
from rowband._onnx import movement
from rowband._onnx.movement import expand, reshape, sliced, transpose
from rowband._onnx.nodes import Array, Body
from rowband._onnx.registry import operator
from rowband._onnx.values import (
    INT64,
    Sizes,
    UnknownValueError,
    Value,
    constant,
    integers,
    known,
    whole,
)
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import ceil_div


@operator("If")
def _branch(condition: Value, *, then_branch: Body, else_branch: Body) -> Body:
    if condition.data is None:
        raise UnknownValueError(condition, is_condition=True)
    return then_branch if condition.data.item() else else_branch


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
    if min(sizes := integers(given), default=0) < 0:
        raise GeometryError(f"the sizes {sizes} must not be negative")
    return sizes


@operator("ConstantOfShape")
def _filled(shape: Value, *, value: Array | None = None) -> Value:
    return expand(constant(np.float32(0) if value is None else value.reshape(())), _sizes(shape))


@operator("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (known(each).item() for each in (start, limit, delta))
    count, dtype = max(int(-((first - last) // step)), 0), start.dtype
    if dtype.kind == "f":
        count = max(math.ceil(float(dtype.type(last - first)) / step), 0)
    return whole(
        "range", lambda: (first + np.arange(count) * step).astype(dtype), (), [count], dtype
    )


@operator("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return constant(x.shape[start:end], INT64)


@operator("Size")
def _size(x: Value) -> Value:
    return constant(x.size, INT64)


@operator("Reshape")
def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = [n if n or allowzero else x.shape[axis] for axis, n in enumerate(integers(shape))]
    if sizes.count(-1) == 1:
        # An empty batch leaves the free size to the other axes.
        given, rest = (math.prod(filter(None, each)) for each in (x.shape, sizes))
        free = given // -rest if x.size or 0 in sizes else 0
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
    counts = _sizes(repeats)
    shape = tuple(size * count for size, count in zip(x.shape, counts, strict=True))
    if all(1 in pair for pair in zip(x.shape, counts, strict=True)):
        return expand(x, shape)
    return whole("tile", lambda x: np.tile(x, counts), [x], shape, x.dtype)


@operator("Concat")
def _concat(*inputs: Value, axis: int) -> Value:
    return movement.concatenate(inputs, axis)


@operator("Slice")
def _slice(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts, kept = integers(starts), {}
    places = map(x.axis, integers(axes) or range(len(firsts)))
    strides = integers(steps) or (1,) * len(firsts)
    for axis, start, end, step in zip(places, firsts, integers(ends), strides, strict=True):
        # Going backwards, a start before the first element is the first element.
        kept[axis] = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
    return sliced(x, kept)


@operator("Split")
def _split(
    x: Value, split: Any = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Value, ...]:
    axis = x.axis(axis)
    size, share = x.shape[axis], ceil_div(x.shape[axis], outputs)
    sizes = integers(split) or [min(share, max(size - i * share, 0)) for i in range(outputs)]
    if sum(sizes) != size or len(sizes) != outputs or min(sizes) < 0:
        raise GeometryError(f"{size} cannot be split into {outputs} parts of {tuple(sizes)}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(sliced(x, {axis: range(*pair)}) for pair in edges)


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
