"""Operators that sample a signal: at computed places, or in frames for a Fourier transform."""

import itertools
import math
from typing import Any

import numpy as np

from rowband._graph.ops.movement import reshape, transpose
from rowband._graph.ops.tables import cubic_factors
from rowband._graph.ops.windows import convolved
from rowband._graph.values import Array, Value, computed_by, integers, known
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import CapacityError, GeometryError
from rowband.planner.geometry import Window

_GRID_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_LONGEST_FRAME = 8192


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
        factors = cubic_factors(gap, -0.75) if taps == 4 else 1 - gap
        if padding == "zeros":
            factors *= (places >= 0) & (places < size)
        elif padding == "reflection":
            places = _mirrored(places, size, align_corners)
        found.append((np.nan_to_num(places).clip(0, size - 1).astype(np.intp), factors))
    return found


@operator("GridSample", mode=_GRID_TAPS, padding_mode=("zeros", "border", "reflection"))
def _grid_sample(
    x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str
) -> Value:
    if x.rank < 3 or (grid.rank, *grid.shape[:: x.rank - 1]) != (x.rank, x.shape[0], x.rank - 2):
        raise GeometryError(f"a grid of shape {grid.shape} does not suit {x.shape}")
    taps = _GRID_TAPS[mode]

    def function(x: Array, grid: Array) -> Array:
        y = np.zeros((*x.shape[:2], *grid.shape[1:-1]))
        for image, points, total in zip(x, grid, y, strict=True):
            axes = (
                _grid_taps(points[..., -axis], size, taps, padding_mode, align_corners)
                for axis, size in enumerate(image.shape[1:], 1)
            )
            for corner in itertools.product(*axes):
                places, factors = zip(*corner, strict=True)
                total += image[(slice(None), *places)] * math.prod(factors)
        return y.astype(x.dtype)

    shape = *x.shape[:2], *grid.shape[1:-1]
    extra = 24 * math.prod(shape) + (16 * taps + 48) * grid.size
    return computed_by(
        "grid sample", function, (x, grid), shape, x.dtype, temporaries=0, extra_bytes=extra
    )


@operator("STFT")
def _short_time_fourier(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    """As a strided convolution, which keeps it on bands."""
    (step,), (size,) = (
        integers(frame_step),
        integers(frame_length) if window is None else window.shape,
    )
    step, size = int(step), int(size)
    if size > _LONGEST_FRAME:
        raise CapacityError(f"a frame of {size} samples is over the limit, {_LONGEST_FRAME}")
    if min(size, step) < 1:
        raise GeometryError(f"frame_length={size} and frame_step={step} must be positive")
    # torch leaves out the last axis of a real signal.
    images, samples, parts = (*signal.shape, 1)[:3]
    parts, bins = int(parts), size // 2 + 1 if onesided else size
    turns = np.exp(-2j * np.pi * np.arange(size) / size).astype(np.complex64)
    basis = turns[np.outer(np.arange(bins), np.arange(size)) % size]
    basis *= 1 if window is None else known(window)
    terms = np.stack([basis, 1j * basis][:parts], 1)
    weight = np.stack([terms.real, terms.imag], 1).reshape(2 * bins, parts, 1, size)
    x = transpose(reshape(signal, (images, samples, parts)), (0, 2, 1))
    y = convolved(x, weight, (Window(), Window(size, step)))
    return transpose(reshape(y, (images, bins, 2, y.shape[2])), (0, 3, 1, 2))
