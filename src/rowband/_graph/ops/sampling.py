"""Sampling an image at the places that another tensor gives."""

import itertools
import math
from typing import Any

import numpy as np

from rowband._graph import images
from rowband._graph.axes import Axes, C, H, N, Sizes, W
from rowband._graph.layouts import Layout, last_in_channels, layout_of, lies_in
from rowband._graph.values import FLOAT32, Array, Bands, Op, Placed, Value
from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.ops import lookup

_PADDINGS = {"zeros": "constant", "border": "replicate", "reflection": "reflect"}


def _cubic_factors(gap: Array) -> Any:
    near, far = (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (((gap - 5) * gap + 8) * gap - 4)
    return np.where(gap <= 1, near, far * (gap < 2))


def _mirrored(places: Array, size: int, align_corners: int) -> Any:
    edge = 0 if align_corners else 0.5
    span = size - 1 + 2 * edge
    return span - edge - abs((places + edge) % (2 * span) - span) if span else 0 * places


def _grid_taps(
    grid: Array, size: int, taps: int, padding: str, align_corners: int
) -> list[tuple[Array, Array]]:
    """Along one axis: for each tap, its positions and its factors."""
    # The grid's own precision says whether a point lies halfway between two pixels.
    share = (grid.astype(grid.dtype if taps == 1 else np.float64) + 1) / 2
    centres = share * (size - 1) if align_corners else share * size - 0.5
    if taps == 1:
        centres = np.rint(centres)
    if padding == "reflection":
        centres = _mirrored(centres, size, align_corners)
    if padding != "zeros" and taps < 4:
        centres = centres.clip(0, size - 1)
    first, found = centres if taps == 1 else np.floor(centres) + 1 - taps // 2, []
    for tap in range(taps):
        places = first + tap
        gap = abs(places - centres) * (taps > 1)
        factors = _cubic_factors(gap) if taps == 4 else 1 - gap
        if padding == "zeros":
            factors *= (places >= 0) & (places < size)
        elif padding == "reflection":
            places = _mirrored(places, size, align_corners)
        found.append((np.nan_to_num(places).clip(0, size - 1).astype(np.intp), factors))
    return found


@record
class GridSample(Op):
    taps: int  # along each axis: 1, 2 or 4
    padding: str  # "zeros", "border" or "reflection"
    align_corners: int

    @property
    def label(self) -> str:
        return "grid sample"

    def compute(self, *arrays: Any) -> Any:
        x, grid = arrays
        y = np.zeros((*x.shape[:2], *grid.shape[1:-1]))
        for image, points, total in zip(x, grid, y, strict=True):
            axes = (
                _grid_taps(points[..., -axis], size, self.taps, self.padding, self.align_corners)
                for axis, size in enumerate(image.shape[1:], 1)
            )
            for corner in itertools.product(*axes):
                places, factors = zip(*corner, strict=True)
                total += image[(slice(None), *places)] * math.prod(factors)
        return y.astype(x.dtype)

    def scratch_bytes(self, value: Value) -> int:
        return 24 * value.size + (16 * self.taps + 48) * value.inputs[1].size

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        """Groups of channels that were folded into the batch stay channels."""
        x, grid = value.inputs
        if x.rank != 4 or x.is_empty or grid.dtype != FLOAT32:
            return None
        batch = layout_of((N,), x.shape[:1])[0]
        if x in bands.placed and lies_in(own := bands.placed[x].layout[0], N, C):
            batch = own

        def layout(axes: Axes, shape: Sizes) -> Layout:
            others = layout_of(axes, shape[1:])
            return last_in_channels((batch, *others), place := axes.index(C) + 1, shape[place])

        pair = [bands.image(x, layout((C, H, W), x.shape))]
        pair.append(bands.image(grid, layout((H, W, C), grid.shape)))
        op = lookup.GridSample(self.taps, _PADDINGS[self.padding], bool(self.align_corners))
        image = images.applied(op, *bands.on_one_level(pair), name=value.name)
        return Placed(image, layout((C, H, W), value.shape))


def grid_sample(x: Value, grid: Value, op: GridSample) -> Value:
    if x.rank < 3 or (grid.rank, *grid.shape[:: x.rank - 1]) != (x.rank, x.shape[0], x.rank - 2):
        raise GeometryError(f"a grid of shape {grid.shape} does not suit {x.shape}")
    return Value(op, (x, grid), (*x.shape[:2], *grid.shape[1:-1]), x.dtype)
