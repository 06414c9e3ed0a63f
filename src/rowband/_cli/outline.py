"""How a result lies over the image that it was made from: its axes, and the part that it covers.

A model does not say either, so they are read from its shapes.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

from rowband._io.arrays import Box
from rowband._layers.fitting import is_scaled
from rowband.machine.caching import CachedProperty

Shape: TypeAlias = tuple[int, ...]

# The result's shape for an image that is larger by so many rows and columns, if the model takes it.
Probe: TypeAlias = Callable[[int, int], Shape | None]

_ORDERS = {2: ("HW",), 3: ("NHW", "CHW", "HWC"), 4: ("NCHW", "NHWC")}

# A multiple of the usual strides, so that a model which takes one size takes the other too.
_GROWTH = 192


def _size(shape: Shape, axes: str) -> tuple[int, int]:
    return shape[axes.index("H")], shape[axes.index("W")]


def _result_axes(shape: Shape, image: Shape, model_axes: str, probe: Probe) -> str | None:
    """`image` is the input's NCHW shape. None if the result is not an image."""
    images, _, height, width = image

    def distortion(axes: str) -> float:
        rows, columns = _size(shape, axes)
        return abs(math.log(max(rows, 1) * width / (max(columns, 1) * height)))

    orders = [
        axes
        for axes in sorted(_ORDERS.get(len(shape), ()), key=lambda axes: axes != model_axes)
        if len(axes) == 4 or images == (shape[0] if "N" in axes else 1)
    ]
    # Fewer than four axes could as well be a table of scores or boxes.
    similar = [a for a in orders if not distortion(a) and (len(a) == 4 or min(_size(shape, a)) > 1)]
    if len(similar) == 1 or not orders:
        return similar[0] if similar else None
    if larger := probe(_GROWTH, _GROWTH):
        growing = [before != after for before, after in zip(shape, larger, strict=False)]
        for axes in orders:
            if growing == [axis in "HW" for axis in axes]:
                return axes
    if similar or len(shape) < 4:
        return similar[0] if similar else None
    # The channels are far fewer than the pixels of a side, so the wrong order is far out of shape.
    return min(orders, key=lambda axes: distortion(axes) + (axes != model_axes))


def _covered_box(before: Shape, after: Shape, axes: str, probe: Probe) -> Box | None:
    """The middle of the input that is left if a model loses a border, or None if it loses none.

    `before` is the input's rows and columns, and `after` the result's shape in `axes`.
    """
    size = _size(after, axes)
    if is_scaled(before, size):
        return None
    if larger := probe(_GROWTH, _GROWTH):
        scales = [(b - a) / _GROWTH for a, b in zip(size, _size(larger, axes), strict=True)]
    else:
        # A model of one size: it is taken to lose a border if that is the same on every side.
        scale = math.ceil(size[0] / before[0])
        lost = {scale * b - a for a, b in zip(size, before, strict=True)}
        scales = [scale if len(lost) == 1 and not min(lost) % 2 else 0] * 2
    if not all(scales):
        return None
    height, width = (count / scale for count, scale in zip(size, scales, strict=True))
    margins = (before[0] - height) / 2, (before[1] - width) / 2
    # Less than one pixel of the result is only the rounding of a size.
    if all(abs(2 * margin * scale) < 1 for margin, scale in zip(margins, scales, strict=True)):
        return None
    return *margins, height, width


@dataclasses.dataclass
class Outline:
    """Each is worked out only if it is asked for, since a probe may cost a trace."""

    shape: Shape
    image: Shape | None  # the input's NCHW shape, if it is an image
    model_axes: str
    probe: Probe

    @CachedProperty
    def axes(self) -> str | None:
        if self.image is None:
            return "NCHW" if len(self.shape) == 4 else None
        return _result_axes(self.shape, self.image, self.model_axes, self.probe)

    @CachedProperty
    def box(self) -> Box | None:
        if self.image is None or self.axes is None or 0 in self.shape:
            return None
        return _covered_box(self.image[2:], self.shape, self.axes, self.probe)
