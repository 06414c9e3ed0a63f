"""Matrix products. One with a constant matrix is a convolution of single pixels."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rowband._graph import images
from rowband._graph.axes import C, H, N, Sizes, W
from rowband._graph.layouts import (
    Layout,
    along,
    last_in_channels,
    lies_in,
    size_of,
    window_of,
    windowed,
)
from rowband._graph.matrices import matmul, numpy_matmul
from rowband._graph.ops.attention import attention, own_layout
from rowband._graph.ops.elementwise import broadcast, cast
from rowband._graph.ops.grids import grid_image
from rowband._graph.ops.movement import squeeze, transpose, unsqueeze
from rowband._graph.ops.reductions import OnChannels
from rowband._graph.ops.windows import on_integers
from rowband._graph.values import FLOAT32, Array, Bands, Placed, Value, computed_by, known
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import Window, ceil_div
from rowband.planner.kernels.specs import Integers
from rowband.planner.ops.convolution import Conv
from rowband.planner.ops.products import Gram, Mix
from rowband.planner.requests import Conditions
from rowband.planner.wholes import WholePlan

_MOST_REPEATED_WEIGHTS = 1 << 22


@record
class Product(OnChannels):
    # With a constant matrix, its sums are then rounded once; with any other, float32 holds them.
    # A grid is its third input.
    integers: Integers | None = None
    factors: Array | None = None  # of its columns, if it takes the grid's scale
    is_quiet, in_numpy = True, False

    def scratch_bytes(self, value: Value) -> int:
        widened = 0 if self._is_plain else value.inputs[0].size_bytes + 3 * value.size_bytes
        return value.inputs[0].size_bytes + 8 * value.inputs[1].size + widened

    def plan(self, plan: WholePlan, shapes: Sequence[Sizes], under: Conditions) -> WholePlan:
        vectors = math.prod(plan.shape[:-1]) * ceil_div(plan.shape[-1], under.machine.vectors.lanes)
        seconds = plan.predicted_seconds + vectors * shapes[0][-1] * under.costs.fma
        return plan._replace(algorithm="matrix product kernel", predicted_seconds=seconds)

    def function(self, plan: WholePlan, threads: int) -> Callable[..., Any]:
        return functools.partial(matmul, threads=threads) if self._is_plain else self.compute

    @property
    def _is_plain(self) -> bool:
        return self.integers is None or (
            self.integers.sum_bits <= 24 and not self.integers.has_grid
        )

    def compute(self, *arrays: Any) -> Any:
        sums = numpy_matmul(arrays[0].astype(float), arrays[1].astype(float)).astype(FLOAT32)
        return sums if self.factors is None else sums * (arrays[2][0] * self.factors)

    def channel_axis(self, value: Value) -> int | None:
        matrix = value.inputs[1]
        return value.rank - 1 if matrix.rank == 2 and matrix.is_fixed else None

    def image(self, value: Value, x: Value, groups: int, bands: Bands) -> Value | None:
        matrix = known(value.inputs[1])
        depth, columns = matrix.shape
        if groups > 1 and groups * matrix.size > _MOST_REPEATED_WEIGHTS:
            return None
        axes = x.rank - H
        weight = matrix.T[:, :, *[None] * axes]
        if groups > 1:
            weight = bands.store.made_from(
                [matrix], (groups, axes), lambda: np.vstack([weight] * groups)
            )
        op = Conv(groups * depth, groups * columns, groups, (Window(),) * axes, is_product=True)
        op = on_integers(op, self.integers) if self.integers else op
        op = op.as_written() if value in bands.strict else op
        op = replace(op, may_round=False) if value.inputs[0] in bands.data else op
        grids = [grid_image(grid, x.shape[N], bands) for grid in value.inputs[2:]]
        own = Parameters(
            weight, factors=1.0 if self.factors is None else np.tile(self.factors, groups)
        )
        return images.applied(op, *bands.on_one_level([x, *grids]), parameters=own, name=value.name)

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        if self.channel_axis(value) is not None:
            return super().on_bands(value, bands)
        a, b = value.inputs
        placed = attention(value, bands) or _over_pixels(value, bands)
        if placed := placed or _by_matrices(value, a, b, bands):
            return placed
        if b not in bands.placed:
            return None
        a, b = _flipped(a), _flipped(b)
        bands.like(value, a)
        placed = bands.like(value, b) and _by_matrices(value, b, a, bands)
        return placed and Placed(placed.image, _swapped(placed.layout))


def _flipped(x: Value) -> Value:
    return transpose(x, (*range(x.rank - 2), -1, -2))


def _swapped(layout: Layout) -> Layout:
    return *layout[:-2], layout[-1], layout[-2]


def _in_channels(batch: Layout, rows: int, columns: int) -> Layout:
    """Of matrices that lie in the channels of a pixel."""
    layout = last_in_channels((*batch, (), ()), len(batch), rows)
    return last_in_channels(layout, len(batch) + 1, columns)


def _over_pixels(value: Value, bands: Bands) -> Placed | None:
    """If the terms are the pixels of a window, or of the image."""
    a, b = value.inputs
    left, right = (own_layout(x, value, bands) for x in (a, b))
    if left is None or right is None or not left[-1] or not lies_in(left[-1] + right[-2], H, W):
        return None
    if not lies_in(left[-2] + right[-1], C):
        return None
    *batch, _, terms = windowed(left, [value.rank - 1])
    layout = *_, rows, columns = _in_channels(tuple(batch), *value.shape[-2:])
    pair = [bands.moved(a, (*batch, rows, terms)), bands.moved(b, (*batch, terms, columns))]
    if pair[0] is None or pair[1] is None:
        return None
    op = Gram(int(size_of(along(tuple(batch), C))), window_of((terms,), [0]))
    inputs = bands.on_one_level([pair[0], pair[1]])
    return Placed(images.applied(op, *inputs, name=value.name), layout)


def _by_matrices(value: Value, a: Value, b: Value, bands: Bands) -> Placed | None:
    """If the rows of `a` are the pixels of a window or the image, and its terms are channels."""
    own = own_layout(a, value, bands)
    if own is None or not own[-2] or not lies_in(own[-2], H, W) or not lies_in(own[-1], C):
        return None
    *batch, rows, _ = windowed(own, [value.rank - 2])
    layout = *_, terms, columns = _in_channels(tuple(batch), *b.shape[-2:])
    x = bands.moved(a, (*batch, rows, terms))
    if x is None or not bands.moved(b, layout):
        # For a small image, whole arrays are quicker than matrices that must enter the bands.
        if x is None or not (value.is_large or a.is_large):
            return None
        bands.moved(b, layout, anywhere=True)
    inputs = bands.on_one_level([x, bands.operand(b, value.name, layout, keep_pixel=True)])
    op = Mix(int(size_of(along(tuple(batch), C))), window_of((rows,), [0]))
    return Placed(images.applied(op, *inputs, name=value.name), (*batch, rows, columns))


def _in_numpy(a: Array, b: Array) -> Any:
    """The order of NumPy's sums follows the layout."""
    return numpy_matmul(np.asarray(a, order="C"), np.asarray(b, order="C"))


def _is_constant(x: Value) -> bool:
    """A view that was just made has yet to be folded."""
    while x.op.is_view:
        x = x.inputs[0]
    return x.is_fixed


def product(a: Value, b: Value, integers: Integers | None = None, *grid: Value) -> Value:
    if not a.rank or not b.rank or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise GeometryError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    if b.rank == 1:
        return squeeze(product(a, unsqueeze(b, [1]), integers), [-1])
    if a.rank == 1:
        return squeeze(product(unsqueeze(a, [0]), b, integers, *grid), [-2])
    shape = *broadcast([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]
    if a.dtype != FLOAT32 or a.is_empty or (_is_constant(a) and _is_constant(b)):
        return computed_by("matmul", _in_numpy, (a, cast(b, a.dtype)), shape, a.dtype)
    is_weight = integers and b.data is not None  # then it stays in its narrow type
    return Value(
        Product(integers), (a, b if is_weight else cast(b, FLOAT32), *grid), shape, FLOAT32
    )
