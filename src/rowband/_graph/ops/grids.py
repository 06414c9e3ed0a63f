"""Dynamic quantisation: to the 256 steps that span a tensor's values and 0."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rowband._graph import images
from rowband._graph.axes import Axes, C, N
from rowband._graph.layouts import Layout, along, fitted, layout_of
from rowband._graph.ops.elementwise import add, cast
from rowband._graph.ops.integers import SPAN, exactly
from rowband._graph.ops.movement import Span, reshape, sliced
from rowband._graph.values import FLOAT32, Bands, Op, Placed, Value
from rowband.planner.ops.quantising import FindGrid, ToGrid


def _layout(x: Value, bands: Bands) -> Layout | None:
    if x in bands.placed:
        return bands.placed[x].layout
    axes = bands.wanted.get(x)
    return None if axes is None else fitted(layout_of(axes, x.shape), x.shape)


def grid_image(grid: Value, batch: int, bands: Bands) -> Value:
    return bands.image(grid, fitted(layout_of((N, C), (batch, 2)), (batch, 2)))


class _Grid(Op):
    """The scale and the zero point. As in ONNX Runtime, a tensor of zeros has the scale 1."""

    label = "find grid"

    def compute(self, *arrays: Any) -> Any:
        low, high = (each.reduce(arrays[0], None, initial=0) for each in (np.fmin, np.fmax))
        scale = np.float32(high - low) / np.float32(SPAN) if high != low else np.float32(1)
        return np.array([scale, np.rint(np.fmin(np.fmax(abs(low) / scale, 0), SPAN))], FLOAT32)

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        """Unless it spans several images."""
        (x,) = value.inputs
        if (layout := _layout(x, bands)) is None or along(layout, N):
            return None
        image = images.applied(FindGrid(), bands.image(x, layout), name=value.name)
        return Placed(image, layout_of((C,), (2,)))


class _OnGrid(Op):
    """A tensor's distances from the zero point of a grid."""

    label = "quantise"

    def compute(self, *arrays: Any) -> Any:
        x, (scale, zero) = arrays
        steps = np.divide(x, scale, np.empty(x.shape, FLOAT32))
        return np.rint(np.fmin(np.fmax(steps, -zero, steps), SPAN - zero, steps), steps)

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        return () if own is None else [(value.inputs[0], own)]

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        x, grid = value.inputs
        if (layout := _layout(x, bands)) is None:
            return None
        image = bands.image(x, layout)
        inputs = bands.on_one_level([image, grid_image(grid, image.shape[N], bands)])
        return Placed(images.applied(ToGrid(), *inputs, name=value.name), layout)


def _number(grid: Value, place: int) -> Value:
    return reshape(sliced(grid, {0: Span(place, 1)}), ())


def grid_of(steps: Value) -> Value | None:
    return steps.inputs[1] if type(steps.op) is _OnGrid else None


def _is_alike(a: Op, b: Op) -> bool:
    return type(a) is type(b) and vars(a) == vars(b)


def is_scale_of(x: Value, grid: Value) -> bool:
    scale = _number(grid, 0)
    while x is not grid and scale is not grid and _is_alike(x.op, scale.op):
        x, scale = x.inputs[0], scale.inputs[0]
    return x is scale


def quantised_to_fit(x: Value) -> tuple[Value, Value, Value]:
    """To uint8, with its scale and zero point."""
    x, uint8 = cast(x, FLOAT32), np.dtype(np.uint8)
    grid = Value(_Grid(), (x,), (2,), FLOAT32)
    steps, zero = Value(_OnGrid(), (x, grid), x.shape, FLOAT32), _number(grid, 1)
    return exactly(add(steps, zero), uint8), _number(grid, 0), exactly(zero, uint8)
