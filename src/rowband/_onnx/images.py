"""The graph of band operators, and the arithmetic of its images.

Whole arrays enter it and leave it. An image's level counts how often that has happened before it:
the images of one level and batch size make one pipeline.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rowband._allocation import FLOAT32
from rowband._onnx.axes import Axes, C, H, N, W
from rowband._onnx.nodes import Array
from rowband._onnx.ops_resizing import Table
from rowband._onnx.values import Sizes, Value
from rowband._tensors import affine_op
from rowband.engine.weights import Parameters
from rowband.planner import ops
from rowband.planner.geometry import AXES, Pair, Reach, Window


class Door(NamedTuple):
    """A whole array that enters or leaves."""

    value: Value
    axes: Axes


@dataclass(eq=False, repr=False)
class Image:
    name: str
    shape: Sizes  # NCHW
    level: int
    op: ops.Op
    inputs: Sequence["Image"] = ()
    parameters: Parameters = field(default_factory=Parameters)
    entry: Door | None = None

    def then(self, name: str, op: ops.Op, parameters: Parameters | None = None) -> "Image":
        return joined(name, op, [self], parameters)


def joined(
    name: str, op: ops.Op, inputs: Sequence[Image], parameters: Parameters | None = None
) -> Image:
    images, channels, *extents = zip(*(image.shape for image in inputs), strict=True)
    shape = images[0], op.channels(channels), *(op.extent(axis, extents[axis]) for axis in AXES)
    level = max(image.level for image in inputs)
    return Image(name, shape, level, op, inputs, parameters or Parameters())


def activated(name: str, x: Image, kind: str, **scalars: float) -> Image:
    return x.then(name, ops.Activate(ops.Activation(kind, kind)._replace(**scalars)))  # type: ignore[arg-type]


def scaled(name: str, x: Image, scale: Array | float, shift: Array | float, merge: bool) -> Image:
    """With `merge`, it takes the place of a scale and shift just before it."""
    pair = [np.atleast_1d(each).astype(np.float64) for each in (scale, shift)]
    if merge and isinstance(x.op, ops.Affine):
        assert x.parameters.weight is not None and x.parameters.bias is not None
        both = [pair[0] * x.parameters.weight, pair[0] * x.parameters.bias + pair[1]]
        if all((abs(each) < 1e30).all() for each in both) and (abs(both[0]) > 1e-30).all():
            x, pair = x.inputs[0], both
    weight, bias = (each.astype(FLOAT32) for each in pair)
    if (weight == 1).all() and not bias.any():
        return x
    return x.then(name, affine_op(weight, bias), Parameters(weight, bias))


def selected(name: str, x: Image, places: Array | range) -> Image:
    table = np.array(places, np.int32)
    if np.array_equal(table, np.arange(x.shape[C])):
        return x
    return x.then(name, ops.Select(x.shape[C], len(table)), Parameters(places=table))


def spread(name: str, x: Image, shape: Sizes) -> Image:
    """Broadcast, except along the batch."""
    if x.shape[C] != shape[C]:
        x = selected(name, x, np.zeros(shape[C]))
    scale = shape[H] // x.shape[H], shape[W] // x.shape[W]
    return x if scale == (1, 1) else x.then(name, ops.Upsample(scale, "nearest"))


def cut(name: str, x: Image, kept: Mapping[int | None, range]) -> Image | None:
    images, channels, rows, columns = (kept.get(i, range(size)) for i, size in enumerate(x.shape))
    if images != range(x.shape[N]) or rows[0] > rows[-1] or columns[0] > columns[-1]:
        return None
    amounts = (-rows[0], rows[-1] + 1 - x.shape[H]), (-columns[0], columns[-1] + 1 - x.shape[W])
    if any(map(any, amounts)):
        x = x.then(name, ops.Pad(amounts, "constant"))
    if x.shape[H:] != (len(rows), len(columns)):
        down, across = (Window(stride=r.step if len(r) > 1 else 1) for r in (rows, columns))
        x = x.then(name, ops.Pool("max", (down, across), False, False))
    return selected(name, x, channels)


def padded(
    name: str, x: Image, amounts: Mapping[int | None, Pair], mode: str, fill: float
) -> Image | None:
    sides = [amounts.get(axis, (0, 0)) for axis in (N, C, H, W)]
    too_far = mode == "reflect" and any(max(sides[axis]) >= x.shape[axis] for axis in (H, W))
    if any(sides[N] + sides[C]) or mode == "wrap" or too_far:
        return None
    mode = "replicate" if mode == "edge" else mode
    return x.then(name, ops.Pad((sides[H], sides[W]), mode, float(fill)))


def reduced(name: str, x: Image, mode: str, axes: Sequence[int | None]) -> Image | None:
    if N in axes or mode not in ("sum", "mean", "max"):
        return None
    largest, factor = mode == "max", 1.0
    if C in axes:
        factor /= x.shape[C] if mode == "mean" else 1
        x = x.then(name, ops.Across("maximum" if largest else "sum"))
    rows, columns = (x.shape[axis] if axis in axes else 1 for axis in (H, W))
    factor *= rows * columns if mode == "sum" else 1
    if rows * columns > 1:
        windows = Window(rows, rows), Window(columns, columns)
        op: ops.Op = ops.Pool("max" if largest else "mean_of_pixels", windows, False, False)
        if (rows, columns) == x.shape[H:]:
            op = ops.GlobalMax() if largest else ops.GlobalMean()
        x = x.then(name, op)
    return scaled(name, x, factor, -0.0, False)


def _reach(places: Array, given: int) -> Reach:
    """The narrowest that covers a table."""
    common = math.gcd(given, len(places))
    num, den = given // common, len(places) // common
    line = np.arange(len(places)) * num
    high = int((places.max(1) * den - line).max())
    return Reach(num, den, min(int((places.min(1) * den + den - 1 - line).min()), high), high)


def resampled(name: str, x: Image, tables: Mapping[int | None, Table]) -> Image | None:
    if N in tables or C in tables:
        return None
    given = height, width = x.shape[H], x.shape[W]
    pair = rows, columns = [tables.get(i) or Table.repeating(x.shape[i]) for i in (H, W)]
    made = len(rows.places), len(columns.places)
    scale = made[0] // height, made[1] // width
    if all(scale) and all(map(Table.equals, pair, map(Table.repeating, given, scale))):
        return x.then(name, ops.Upsample(scale, "nearest"))
    taps = rows.places.shape[1], columns.places.shape[1]
    op = ops.Resample(
        given, made, taps, (_reach(rows.places, height), _reach(columns.places, width))
    )
    places, factors = (np.concatenate(each, None) for each in zip(rows, columns, strict=True))
    return x.then(name, op, Parameters(factors, places=places.astype(np.int32)))
