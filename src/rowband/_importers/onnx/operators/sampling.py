"""Operators that sample a signal: at computed places, or in frames for a Fourier transform."""

from typing import Any

import numpy as np

from rowband._graph.ops.elementwise import add, multiply
from rowband._graph.ops.movement import Span, reshape, sliced, transpose
from rowband._graph.ops.sampling import GridSample, grid_sample
from rowband._graph.ops.windows import convolved
from rowband._graph.values import Array, Value, computed_by, integers, known
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import CapacityError, GeometryError
from rowband.planner.geometry import Window

_GRID_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_LONGEST_FRAME = 8192


@operator("GridSample", mode=_GRID_TAPS, padding_mode=("zeros", "border", "reflection"))
def _grid_sample(
    x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str
) -> Value:
    return grid_sample(x, grid, GridSample(_GRID_TAPS[mode], padding_mode, align_corners))


def _coordinates(size: int, align_corners: int, dtype: Any) -> Array:
    """From -1 to 1. A single pixel lies in the middle, as in torch."""
    steps = 2 * np.arange(size) - (size - 1)
    return (steps / max(size - bool(align_corners), 1)).astype(dtype)


@operator("AffineGrid")
def _affine_grid(theta: Value, size: Value, *, align_corners: int) -> Value:
    """The standard's own definition squeezes every axis of size 1, and so fails on them."""
    images, _, *extents = integers(size)
    rank = len(extents)
    if theta.shape != (images, rank, rank + 1) or any(extent < 0 for extent in extents):
        raise GeometryError(f"theta of shape {theta.shape} does not suit {integers(size)}")
    *slopes, grid = (
        reshape(sliced(theta, {2: Span(column, 1)}), (images, *(1,) * rank, rank))
        for column in range(rank + 1)
    )
    for axis, extent in enumerate(extents):
        fields = {"arguments": (extent, align_corners, theta.dtype), "extra_bytes": 24 * extent}
        line = computed_by("range", _coordinates, (), [extent], theta.dtype, **fields)
        line = reshape(line, (extent, *(1,) * (rank - axis)))
        grid = add(grid, multiply(slopes[~axis], line))
    return grid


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
