"""Reductions over a whole picture that leave out its missing pixels."""

import math

import numpy as np

from rowband._graph.axes import C, H, N, Sizes, W
from rowband._graph.ops.elementwise import add, binary, divide, mapped, multiply, where
from rowband._graph.ops.movement import Reshape, Transpose, reshape, transpose
from rowband._graph.ops.reductions import Reduce, reduce_all
from rowband._graph.ops.resizing import Sampling, Target, resize
from rowband._graph.values import FLOAT32, Value, constant

_NEAREST = Sampling("nearest", rounding="round_prefer_floor", by_sizes=True)
# The weight of a missing pixel in a mean. It counts only where a small image has no other.
_NEXT_TO_NOTHING = 2.0**-60
_LARGEST = float(np.finfo(FLOAT32).max)
_LAST_TO_FIRST = N, W, C, H


def _long_axes(x: Value) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size != 1]


def _before_reshape(x: Value, axes: Sizes) -> Sizes | None:
    """The axes of its source that these hold, unless the reshape splits an axis."""
    source, found = x.inputs[0], list[int]()
    left = _long_axes(source)
    for axis in _long_axes(x):
        own = list[int]()
        while left and math.prod(source.shape[each] for each in own) < x.shape[axis]:
            own.append(left.pop(0))
        if math.prod(source.shape[each] for each in own) != x.shape[axis]:
            return None
        found += own * (axis in axes)
    return tuple(found)


def at_size_of(mask: Value, image: Value) -> Value:
    return resize(mask, _NEAREST, {axis: Target(image.shape[axis]) for axis in (H, W)})


class Masking:
    """`mask` is N1HW, with 1 for data. A smaller or larger image takes its nearest pixels."""

    def __init__(self, mask: Value, channels_last: bool) -> None:
        self._mask, self._channels_last = mask, channels_last
        self._resized: list[Value] = []

    def _mask_for(self, x: Value) -> Value:
        for mask in self._resized:
            if mask.shape[H:] == x.shape[H:]:
                return mask
        self._resized.append(mask := at_size_of(self._mask, x))
        return mask

    def _over_pixels(self, x: Value, mode: str) -> Value:
        mask = self._mask_for(x)
        if mode == "sum":
            return reduce_all(multiply(x, mask), mode, (H, W))
        if mode == "mean":
            weights = add(mask, _NEXT_TO_NOTHING)
            total = reduce_all(multiply(x, weights), "sum", (H, W))
            return divide(total, reduce_all(weights, "sum", (H, W)))
        worst = -_LARGEST if mode == "max" else _LARGEST
        bounds = multiply(add(multiply(mask, -2), 1), worst)
        best = reduce_all(
            binary("minimum" if mode == "max" else "maximum", x, bounds), mode, (H, W)
        )
        is_empty = mapped("mask", np.equal, best, constant(worst, FLOAT32), dtype=bool)
        return where(is_empty, reduce_all(x, mode, (H, W)), best)

    def __call__(self, x: Value, mode: str, axes: Sizes) -> Value | None:
        """None unless the axes hold all the pixels of an image."""
        op = x.op
        if x.dtype != FLOAT32 or mode == "prod" or x.is_fixed:
            return None
        if isinstance(op, Transpose):
            y = self(x.inputs[0], mode, tuple(op.order[axis] for axis in axes))
            if y:
                return transpose(y, op.order)
        own = _before_reshape(x, axes) if isinstance(op, Reshape) else None
        if own and (y := self(x.inputs[0], mode, own)):
            return reshape(y, x.resized(dict.fromkeys(axes, 1)))
        if isinstance(op, Reduce) and op.mode == mode:  # the rows, and then the columns
            return self(x.inputs[0], mode, (*op.axes, *axes))
        if x.rank != 4 or N in axes or x.shape[N] != self._mask.shape[N]:
            return None
        if {1, 2} <= set(axes) and (3 not in axes or self._channels_last):
            y = self._over_pixels(transpose(x, _LAST_TO_FIRST), mode)
            return reduce_all(transpose(y, (N, H, W, C)), mode, axes)
        return reduce_all(self._over_pixels(x, mode), mode, axes) if {H, W} <= set(axes) else None
