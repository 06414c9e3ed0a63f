"""Reductions, and the functions of all the values along an axis."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rowband._graph import images
from rowband._graph.axes import Axes, C, H, N, Sizes, W, holds_channels, with_channels
from rowband._graph.ops.elementwise import activate, add, divide, subtract
from rowband._graph.ops.same_rank import SameRank
from rowband._graph.values import INT64, Array, Op, Placed, Value, computed_by, constant
from rowband.planner.geometry import Window
from rowband.planner.ops import channels
from rowband.planner.ops.base import BandOp
from rowband.planner.ops.pooling import GlobalPool, Pool

if TYPE_CHECKING:
    from rowband._graph.passes.banding import Banding

# So many doubles fit in the slack of the memory promise.
_BLOCK_ELEMENTS = 1 << 16

# A pixel's channels are never split over bands.
_MOST_CHANNELS_ACROSS = 1 << 16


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


@dataclass(frozen=True, eq=False)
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

    def image(self, value: Value, axes: Axes, bands: "Banding") -> Value | None:
        reduced, name = [axes[axis] for axis in self.axes], value.name
        if N in reduced or self.mode not in ("sum", "mean", "max"):
            return None
        x, largest, factor = bands.image(value.inputs[0], axes), self.mode == "max", 1.0
        if C in reduced:
            factor /= x.shape[C] if self.mode == "mean" else 1
            x = images.applied(channels.Across("maximum" if largest else "sum"), x, name=name)
        rows, columns = (x.shape[axis] if axis in reduced else 1 for axis in (H, W))
        factor *= rows * columns if self.mode == "sum" else 1
        if H in reduced or W in reduced:
            windows = Window(rows, rows), Window(columns, columns)
            op: BandOp = Pool("max" if largest else "mean_of_pixels", windows)
            if (rows, columns) == x.shape[H:]:
                op = GlobalPool("max" if largest else "mean")
            x = images.applied(op, x, name=name)
        return images.scaled(name, x, factor, -0.0, False)


def reduce(x: Value, mode: str, axes: Iterable[int]) -> Value:
    """The axes are kept, with size 1. `mode` is NumPy's sum, mean, max, min or prod."""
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

    def image(self, value: Value, x: Value, bands: "Banding") -> Value:
        raise NotImplementedError

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        if (place := self.channel_axis(value)) is None:
            return ()
        keeps = own is not None and own[place] == C
        axes = own if keeps else with_channels(value.inputs[0].shape, place)
        return () if axes is None else [(value.inputs[0], axes)]

    def on_bands(self, value: Value, bands: "Banding") -> Placed | None:
        if (place := self.channel_axis(value)) is None:
            return None
        x = value.inputs[0]
        held = bands.placed[x].axes if x in bands.placed else None, bands.wanted.get(x)
        fitting = (axes for axes in held if axes is not None and holds_channels(axes, place))
        if (axes := next(fitting, with_channels(x.shape, place))) is None:
            return None
        image = self.image(value, bands.image(x, axes), bands)
        return Placed(image, (*axes[:place], C, *axes[place + 1 :]))


@dataclass(frozen=True, eq=False)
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

    def image(self, value: Value, x: Value, bands: "Banding") -> Value:
        return images.applied(channels.Across(self.mode, self.epsilon), x, name=value.name)


def across(x: Value, mode: str, axis: int, epsilon: float = 0.0) -> Value:
    return Value(Across(mode, x.axis(axis), epsilon), (x,), x.shape, x.dtype)


def standardise(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """With the mean and the deviation."""
    mean = reduce(x, "mean", axes)
    centred = subtract(x, mean)
    deviation = activate(add(reduce(activate(centred, "square"), "mean", axes), epsilon), "sqrt")
    return divide(centred, deviation), mean, deviation


def place_of_extreme(x: Value, mode: str, axis: int, last: bool) -> Value:
    """`mode` is "argmax" or "argmin". Of equal values it takes the first, or the `last`."""
    axis = x.axis(axis)

    def function(x: Array) -> Any:
        if not last:
            return getattr(x, mode)(axis, keepdims=True)
        return x.shape[axis] - 1 - getattr(np.flip(x, axis), mode)(axis, keepdims=True)

    return computed_by(mode, function, [x], x.resized({axis: 1}), INT64)
