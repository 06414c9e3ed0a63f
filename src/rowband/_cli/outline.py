"""How a result lies over the image that it was made from: its axes, and the part that it covers.

A model does not say either, so they are read from its shapes.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

from rowband._graph.image_ports import sides_of
from rowband._io.arrays import Box
from rowband._layers.fitting import is_scaled
from rowband.machine.caching import CachedProperty

Shape: TypeAlias = tuple[int, ...]

# The result's shape for an image that is larger by so much along each side, if the model takes it.
Probe: TypeAlias = Callable[[int], Shape | None]

# By the number of axes beside the sides.
_ORDERS = {0: ("{}",), 1: ("N{}", "C{}", "{}C"), 2: ("NC{}", "N{}C")}

# A multiple of the usual strides, so that a model which takes one size takes the other too.
_GROWTH = 192


def _size(shape: Shape, axes: str) -> Shape:
    return tuple(shape[axes.index(side)] for side in sides_of(axes))


def _result_axes(shape: Shape, image: Shape, model_axes: str, probe: Probe) -> str | None:
    """`image` is the input's NCHW or NCDHW shape. None if the result is not an image."""
    (images, _, *before), sides = image, sides_of(model_axes)
    is_full = len(shape) == len(image)

    def distortion(axes: str) -> float:
        gains = [max(a, 1) / b for a, b in zip(_size(shape, axes), before, strict=True)]
        return math.log(max(gains) / min(gains))

    every = (form.format(sides) for form in _ORDERS.get(len(shape) - len(sides), ()))
    orders = [
        axes
        for axes in sorted(every, key=lambda axes: axes != model_axes)
        if is_full or images == (shape[0] if "N" in axes else 1)
    ]
    # Fewer axes could as well be a table of scores or boxes.
    similar = [a for a in orders if not distortion(a) and (is_full or min(_size(shape, a)) > 1)]
    if len(similar) == 1 or not orders:
        return similar[0] if similar else None
    if larger := probe(_GROWTH):
        growing = [before != after for before, after in zip(shape, larger, strict=False)]
        for axes in orders:
            if growing == [axis in sides for axis in axes]:
                return axes
    if similar or not is_full:
        return similar[0] if similar else None
    # The channels are far fewer than the pixels of a side, so the wrong order is far out of shape.
    return min(orders, key=lambda axes: distortion(axes) + (axes != model_axes))


def _covered_box(before: Shape, after: Shape, axes: str, probe: Probe) -> Box | None:
    """The middle of the input that is left if a model loses a border, or None if it loses none.

    `before` is the input's sides, and `after` the result's shape in `axes`.
    """
    size = _size(after, axes)
    if is_scaled(before, size):
        return None
    if larger := probe(_GROWTH):
        scales = [(b - a) / _GROWTH for a, b in zip(size, _size(larger, axes), strict=True)]
    else:
        # A model of one size: it is taken to lose a border if that is the same on every side.
        scale = math.ceil(size[0] / before[0])
        lost = {scale * b - a for a, b in zip(size, before, strict=True)}
        scales = [scale if len(lost) == 1 and not min(lost) % 2 else 0] * len(size)
    if not all(scales):
        return None
    lengths = [count / scale for count, scale in zip(size, scales, strict=True)]
    margins = [(side - length) / 2 for side, length in zip(before, lengths, strict=True)]
    # Less than one pixel of the result is only the rounding of a size.
    if all(abs(2 * margin * scale) < 1 for margin, scale in zip(margins, scales, strict=True)):
        return None
    return *margins, *lengths


@dataclasses.dataclass
class Outline:
    """Each is worked out only if it is asked for, since a probe may cost a trace."""

    shape: Shape
    image: Shape | None  # the input's NCHW or NCDHW shape, if it is an image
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
