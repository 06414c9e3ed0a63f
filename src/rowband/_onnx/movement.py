"""The primitives that only move values. One that would change nothing returns its input."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rowband._onnx.arithmetic import broadcast, cast
from rowband._onnx.nodes import Array
from rowband._onnx.values import Sizes, Value, constant
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Pair

VIEWS = ("reshape", "transpose", "layout", "slice", "expand", "item")


def reshape(x: Value, sizes: Iterable[int]) -> Value:
    shape = tuple(sizes)
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        raise GeometryError(f"the shape {x.shape} cannot be reshaped to {shape}")
    if x.op == "reshape":
        x = x.inputs[0]
    if shape == x.shape:
        return x
    return Value("reshape", (x,), shape, x.dtype, operator.methodcaller("reshape", shape))


def squeeze(x: Value, axes: Iterable[int]) -> Value:
    dropped = set(map(x.axis, axes))
    return reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in sorted(x.axis(axis, len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def transpose(x: Value, axes: Iterable[int]) -> Value:
    order = tuple(map(x.axis, axes))
    if sorted(order) != list(range(x.rank)):
        raise GeometryError(f"{order} is not an order for the axes of {x.shape}")
    if x.op == "transpose":
        x, order = x.inputs[0], tuple(x.details[axis] for axis in order)
    if order == tuple(range(x.rank)):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    return Value(
        "transpose", (x,), shape, x.dtype, operator.methodcaller("transpose", order), order
    )


def layout(x: Value, order: Sizes) -> Value:
    """The transpose between the caller's channels_last and the model's own order.

    It merges with no other, and has no say in what runs on bands, so it changes no bit.
    """
    shape = tuple(x.shape[axis] for axis in order)
    return Value("layout", (x,), shape, x.dtype, operator.methodcaller("transpose", order), order)


def sliced(x: Value, kept: Mapping[int, range]) -> Value:
    ranges = tuple(kept.get(axis, range(size)) for axis, size in enumerate(x.shape))
    if ranges == tuple(map(range, x.shape)):
        return x
    key = tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)
    return Value("slice", (x,), tuple(map(len, ranges)), x.dtype, operator.itemgetter(key), ranges)


def take(x: Value, places: Array, axis: int) -> Value:
    """`places` has one axis, and none is negative."""
    steps = np.diff(places)
    if places.size and (steps == steps[:1]).all() and (steps[:1] > 0).all():
        step = int(steps[0]) if steps.size else 1
        return sliced(x, {axis: range(int(places[0]), int(places[-1]) + 1, step)})
    shape = x.resized({axis: places.size})
    function = operator.methodcaller("take", places, axis)
    return Value("take", (x,), shape, x.dtype, function, (places, axis), x.size_bytes)


def expand(x: Value, sizes: Sizes) -> Value:
    shape = broadcast([x.shape, sizes])
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    return Value("expand", (x,), shape, x.dtype, lambda x: np.broadcast_to(x, shape))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    axis, dtype = parts[0].axis(axis), parts[0].dtype
    if len({part.rank for part in parts}) == 1:
        # As in ONNX Runtime, the other sizes of a part that adds nothing do not matter.
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len({part.resized({axis: 0}) for part in parts}) > 1:
        shapes = " and ".join(str(part.shape) for part in parts)
        raise GeometryError(f"the shapes {shapes} must be equal except on axis {axis}")
    parts = [cast(part, dtype) for part in parts]
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].resized({axis: sum(part.shape[axis] for part in parts)})
    return Value("concat", tuple(parts), shape, dtype, lambda *x: np.concatenate(x, axis), axis)


def pad(x: Value, amounts: Sequence[Pair], mode: str, fill: Any = 0) -> Value:
    """Negative amounts crop. The modes are NumPy's."""
    pairs = list(zip(x.shape, amounts, strict=True))
    shape = tuple(size + sum(pair) for size, pair in pairs)
    if any(size + min(before, 0) + min(after, 0) <= 0 for size, (before, after) in pairs):
        if min(shape) == 0 or (min(shape) > 0 and mode == "constant"):
            return expand(constant(fill, x.dtype), shape)
        raise GeometryError(f"the pads {list(amounts)} leave nothing of {x.shape}")
    kept = (range(max(-before, 0), size + min(after, 0)) for size, (before, after) in pairs)
    x = sliced(x, dict(enumerate(kept)))
    amounts = [(max(before, 0), max(after, 0)) for before, after in amounts]
    if shape == x.shape:
        return x
    options: Any = {"mode": mode, "constant_values": fill} if mode == "constant" else {"mode": mode}
    details = amounts, mode, fill
    return Value("pad", (x,), shape, x.dtype, lambda x: np.pad(x, amounts, **options), details)
