"""Reductions, and the functions of all the values along an axis."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from rowband._graph import images
from rowband._graph.axes import SPATIAL, Axes, C, H, N, Sizes, holds_channels, with_channels
from rowband._graph.layouts import (
    Layout,
    along,
    last_in_channels,
    layout_of,
    size_of,
    window_of,
    windowed,
)
from rowband._graph.ops.elementwise import activate, add, divide, subtract
from rowband._graph.ops.movement import Span, sliced
from rowband._graph.ops.same_rank import SameRank
from rowband._graph.rearranging import selected
from rowband._graph.values import FLOAT32, INT64, Array, Bands, Op, Placed, Value, constant
from rowband.machine.records import record
from rowband.planner.geometry import Window
from rowband.planner.ops import channels
from rowband.planner.ops.base import BandOp
from rowband.planner.ops.elementwise import Normalise
from rowband.planner.ops.pooling import GlobalPool, Moments, Pool

# So many doubles fit in the slack of the memory promise.
_BLOCK_ELEMENTS = 1 << 16

# A pixel's channels are never split over bands.
_MOST_CHANNELS_ACROSS = 1 << 16

# Set while a model is built for a picture with missing pixels. It gives the reductions that must
# leave those out, and None for the others.
MASKING = ContextVar[Callable[[Value, str, Sizes], Value | None] | None]("masking", default=None)


def _reduce_into(y: Array, x: Array, mode: str, axes: Sizes) -> None:
    """A sum, mean or product of floats, in float64 since an axis may be long.

    NumPy takes terms in their order in memory. So it is given contiguous blocks, which the shape
    alone chooses.
    """
    if x.size > _BLOCK_ELEMENTS and y.size > 1:
        axis = _first_long_axis(y)
        for halves in zip(np.array_split(y, 2, axis), np.array_split(x, 2, axis), strict=True):
            _reduce_into(*halves, mode, axes)
        return
    combine = np.multiply if mode == "prod" else np.add

    def total(part: Array) -> Any:
        if part.size <= _BLOCK_ELEMENTS:
            return combine.reduce(np.asarray(part, float, "C"), axes, keepdims=True)
        return combine(*map(total, np.array_split(part, 2, _first_long_axis(part))))

    y[...] = total(x) / (x.size // y.size) if mode == "mean" else total(x)


def _first_long_axis(x: Array) -> int:
    return next(axis for axis, size in enumerate(x.shape) if size > 1)


@record
class Reduce(SameRank):
    mode: str
    axes: Sizes

    @property
    def label(self) -> str:
        return self.mode

    def compute(self, *arrays: Any) -> Any:
        (x,), mode = arrays, self.mode
        if x.dtype.kind == "f" and mode not in ("max", "min"):
            y = np.empty([1 if i in self.axes else n for i, n in enumerate(x.shape)], x.dtype)
            _reduce_into(y, x, mode, self.axes)
            return y
        y = getattr(x, mode)(self.axes, keepdims=True).astype(x.dtype, copy=False)
        # Which of 0 and -0 is the greater depends on the order too. Adding 0 makes both 0.
        return np.add(y, 0, y) if x.dtype.kind == "f" else y

    def on_sizes(self, *arrays: Array) -> Any:
        return self.compute(*arrays) if self.mode in ("sum", "prod") else None

    def scratch_bytes(self, value: Value) -> int:
        return 8 * value.size

    def adjusted(self, value: Value, layout: Layout) -> Layout:
        """A flat batch goes back to being images, if it is their pixels that are reduced."""
        pixels = [f for axis in self.axes for f in layout[axis] if f.axis in SPATIAL]
        if pixels and value.batch_axes and len(layout[0]) == 1 and not along(layout, N):
            layout = (layout[0][0]._replace(axis=N),), *layout[1:]
        found = list(windowed(layout, self.axes))
        for place in self.axes:
            last = (
                f._replace(rank=(math.inf, *f.rank)) if f.axis == C else f for f in found[place]
            )
            found[place] = tuple(last)
        return tuple(found)

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        reduced, name = tuple(layout[axis] for axis in self.axes), value.name
        if along(reduced, N) or self.mode == "prod":
            return None
        is_strict = self.mode == "mean" and value in bands.strict
        has_pixels = any(along(reduced, axis) for axis in SPATIAL)
        if is_strict and has_pixels and not value.inputs[0].is_large:
            return None  # on bands the mean of many pixels is a product with a reciprocal
        x, largest = bands.image(value.inputs[0], layout), self.mode in ("max", "min")
        factor = -1.0 if self.mode == "min" else 1.0
        x = images.scaled(name, x, factor, -0.0, False)
        if has_pixels:
            windows = tuple(
                Window(n, n) for n in window_of(layout, self.axes, SPATIAL[: x.rank - H])
            )
            mode = "max" if largest else self.mode
            op: BandOp = Pool("mean_of_pixels" if mode == "mean" else mode, windows)
            if all(len(along(reduced, axis)) == len(along(layout, axis)) for axis in SPATIAL):
                op = GlobalPool(mode)
            x = images.applied(op, x, name=name)
        if own := along(reduced, C):
            groups = int(size_of(along(layout, C)[: -len(own)]))
            op = channels.Across("maximum" if largest else "sum", groups=groups)
            x = images.applied(op, x, name=name)
            if is_strict:
                return images.activated(name, x, "quotient", slope=int(size_of(own)))
            factor /= size_of(own) if self.mode == "mean" else 1
        return images.scaled(name, x, factor, -0.0, False)


def reduce(x: Value, mode: str, axes: Iterable[int]) -> Value:
    """The axes are kept, with size 1. `mode` is NumPy's sum, mean, max, min or prod."""
    axes, masking = tuple(map(x.axis, axes)), MASKING.get()
    masked = masking(x, mode, axes) if masking and not x.is_empty else None
    return masked or reduce_all(x, mode, axes)


def reduce_all(x: Value, mode: str, axes: Iterable[int]) -> Value:
    """With any missing pixels too."""
    axes = tuple(sorted({x.axis(axis) for axis in axes if x.shape[x.axis(axis)] != 1}))
    if not axes:
        return x
    shape, dtype = x.resized(dict.fromkeys(axes, 1)), x.dtype
    if x.is_empty:
        empty = {"sum": 0, "prod": 1, "mean": math.nan, "max": -math.inf, "min": math.inf}[mode]
        if dtype.kind != "f" and not math.isfinite(empty):
            limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            empty = limits[empty > 0]
        return constant(np.broadcast_to(np.array(empty, dtype), shape))
    return Value(Reduce(mode, axes), (x,), shape, dtype)


class OnChannels(Op):
    """One that needs an axis of its first input to be the channels of an image."""

    def channel_axis(self, value: Value) -> int | None:
        raise NotImplementedError

    def image(self, value: Value, x: Value, groups: int, bands: Bands) -> Value | None:
        """The axis is the inner factor of the channels. It must take a single group."""
        raise NotImplementedError

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        if (place := self.channel_axis(value)) is None:
            return ()
        x, keeps = value.inputs[0], own is not None and own[place] == C
        axes = own if keeps else with_channels(x.shape, place, x.batch_axes)
        return () if axes is None else [(value.inputs[0], axes)]

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        if (place := self.channel_axis(value)) is None:
            return None
        return self._staying(value, place, bands) or self._entering(value, place, bands)

    def _staying(self, value: Value, place: int, bands: Bands) -> Placed | None:
        x = value.inputs[0]
        if x not in bands.placed:
            return None
        layout = last_in_channels(bands.placed[x].layout, place, x.shape[place])
        if (image := bands.moved(x, layout)) is None:
            return None
        image = self.image(value, image, int(size_of(along(layout, C)[:-1])), bands)
        return None if image is None else Placed(image, layout)

    def _entering(self, value: Value, place: int, bands: Bands) -> Placed | None:
        x = value.inputs[0]
        axes = bands.wanted.get(x)
        if axes is None or not holds_channels(axes, place):
            axes = with_channels(x.shape, place, x.batch_axes)
        if axes is None:
            return None
        layout = last_in_channels(layout_of(axes, x.shape), place, x.shape[place])
        image = self.image(value, bands.image(x, layout), 1, bands)
        return None if image is None else Placed(image, layout)


@record
class Across(OnChannels):
    """Softmax, its logarithm, or standardisation, along one axis."""

    mode: str
    axis: int
    epsilon: float = 0.0

    @property
    def label(self) -> str:
        return self.mode

    def compute(self, *arrays: Any) -> Any:
        y, axis, softmax = np.array(arrays[0], order="C"), self.axis, self.mode == "softmax"
        if self.mode == "standardise":
            y -= y.mean(axis, float, keepdims=True).astype(y.dtype)
            variance = np.square(y).mean(axis, float, keepdims=True)
            y /= np.sqrt(variance + self.epsilon).astype(y.dtype)
            return y
        y -= y.max(axis, keepdims=True)
        total = np.exp(y, y if softmax else None).sum(axis, float, keepdims=True).astype(y.dtype)
        return np.divide(y, total, y) if softmax else np.subtract(y, np.log(total), y)

    def scratch_bytes(self, value: Value) -> int:
        return 3 * value.size_bytes

    def channel_axis(self, value: Value) -> int | None:
        return self.axis if value.shape[self.axis] <= _MOST_CHANNELS_ACROSS else None

    def image(self, value: Value, x: Value, groups: int, bands: Bands) -> Value:
        return images.applied(channels.Across(self.mode, self.epsilon, groups), x, name=value.name)

    def _spelled_out(self, x: Value) -> Value:
        if self.mode == "standardise":
            return standardise(x, [self.axis], self.epsilon)[0]
        y = subtract(x, reduce(x, "max", [self.axis]))
        total = reduce(powers := activate(y, "exp"), "sum", [self.axis])
        return (
            divide(powers, total) if self.mode == "softmax" else subtract(y, activate(total, "log"))
        )

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        """Along the rows or the columns of a large image, it is made of reductions."""
        (x,) = value.inputs
        placed = self._staying(value, self.axis, bands)
        if placed is None and x in bands.placed and x.is_large:
            placed = bands.like(value, self._spelled_out(x))
        return placed or super().on_bands(value, bands)


def across(x: Value, mode: str, axis: int, epsilon: float = 0.0) -> Value:
    return Value(Across(mode, x.axis(axis), epsilon), (x,), x.shape, x.dtype)


def standardise_image(
    x: Value, epsilon: float, pooled: Callable[[Value], Value] | None = None
) -> tuple[Value, Value, Value]:
    """Over its pixels, as `standardise`, but in one pass fewer."""
    if x.rank not in (4, 5) or x.dtype != FLOAT32 or x.is_empty or x.is_fixed or MASKING.get():
        return standardise(x, range(H, x.rank), epsilon, pooled or (lambda x: x))
    both, count = images.applied(Moments(), x), x.shape[C]
    mean, variance = (sliced(both, {C: Span(first, count)}) for first in (0, count))
    if pooled:
        own, mean = mean, pooled(mean)
        variance = pooled(add(variance, activate(subtract(own, mean), "square")))
    deviation = activate(add(variance, epsilon), "sqrt")
    statistics = images.applied(channels.Concat(), mean, activate(deviation, "reciprocal"))
    return images.applied(Normalise(), x, statistics), mean, deviation


def standardise(
    x: Value, axes: Sequence[int], epsilon: float, pooled: Callable[[Value], Value] = lambda x: x
) -> tuple[Value, Value, Value]:
    """With the mean and the deviation. `pooled` may average each statistic further."""
    mean = pooled(reduce(x, "mean", axes))
    centred = subtract(x, mean)
    variance = pooled(reduce(activate(centred, "square"), "mean", axes))
    deviation = activate(add(variance, epsilon), "sqrt")
    return divide(centred, deviation), mean, deviation


@record
class PlaceOfExtreme(OnChannels):
    mode: str
    axis: int
    last: bool
    is_exact = is_quiet = True

    @property
    def label(self) -> str:
        return self.mode

    def compute(self, *arrays: Any) -> Any:
        (x,), axis = arrays, self.axis
        if not self.last:
            return getattr(x, self.mode)(axis, keepdims=True)
        return x.shape[axis] - 1 - getattr(np.flip(x, axis), self.mode)(axis, keepdims=True)

    def scratch_bytes(self, value: Value) -> int:
        return value.inputs[0].size_bytes + value.size_bytes

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        return self._staying(value, self.axis, bands)

    def image(self, value: Value, x: Value, groups: int, bands: Bands) -> Value | None:
        name, length = value.name, value.inputs[0].shape[self.axis]
        if length > _MOST_CHANNELS_ACROSS:
            return None
        if self.last:
            x = selected(
                name, x, np.arange(groups * int(length)).reshape(groups, -1)[:, ::-1].ravel()
            )
        x = images.scaled(name, x, -1.0 if self.mode == "argmin" else 1.0, -0.0, False)
        x = images.applied(channels.Across("argmax", groups=groups), x, name=name)
        return images.scaled(name, x, -1.0, int(length) - 1.0, False) if self.last else x


def place_of_extreme(x: Value, mode: str, axis: int, last: bool) -> Value:
    """`mode` is "argmax" or "argmin". Of equal values it takes the first, or the `last`."""
    op = PlaceOfExtreme(mode, x.axis(axis), last)
    return Value(op, (x,), x.resized({op.axis: 1}), INT64)
