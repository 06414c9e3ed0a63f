"""The Fourier transform, and the mel scale."""

from typing import Any

import numpy as np

from rowband._graph.values import Array, Value, computed_by, constant, integers, known
from rowband._importers.onnx.nodes import ELEMENTS
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import GeometryError

# By whether it is inverse, and whether it is one-sided.
_TRANSFORMS = {(0, 0): "fft", (0, 1): "fft", (1, 0): "ifft", (1, 1): "irfft"}

# NumPy sees no signal during a transform, so many signals are taken in pieces of this size.
_PIECE_ELEMENTS = 1 << 20


def _transform_into(y: Array, x: Array, name: str, length: int) -> None:
    """Along the last axis before the real and imaginary parts."""
    if x.ndim > 2 and max(x.size, y.size) > _PIECE_ELEMENTS:
        halves = zip(np.array_split(y, 2), np.array_split(x, 2), strict=True)
        for target, source in halves if len(x) > 1 else [(y[0], x[0])]:
            _transform_into(target, source, name, length)
        return
    signal = x[..., 0].astype(complex)
    signal.imag = x[..., 1] if x.shape[-1] == 2 else 0
    result = getattr(np.fft, name)(signal, length)[..., : y.shape[-2]]
    y[..., 0] = result.real
    if y.shape[-1] == 2:
        y[..., 1] = result.imag


def _transformed(x: Array, name: str, length: int, axis: int, *shape: int) -> Array:
    y = np.empty(shape, x.dtype)
    _transform_into(np.moveaxis(y, axis, -2), np.moveaxis(x, axis, -2), name, length)
    return y


@operator("DFT", inverse=(0, 1), onesided=(0, 1))
def _fourier(
    x: Value, given: Value | None = None, axis: Any = -2, *, inverse: int, onesided: int
) -> Value:
    axis = x.axis(integers(axis)[0] if isinstance(axis, Value) else -2 if axis is None else axis)
    size, is_real = x.shape[axis], inverse and onesided
    (length,) = integers(given) or [2 * (size - 1) if is_real else size]
    parts = (1, 2) if not onesided else (2,) if inverse else (1,)
    if axis == x.rank - 1 or x.shape[-1] not in parts or length < 1:
        raise GeometryError(f"axis {axis} of {x.shape} has no such transform of length {length}")
    bins = length // 2 + 1 if onesided and not inverse else length
    shape = x.resized({axis: bins, x.rank - 1: 1 if is_real else 2})
    arguments = _TRANSFORMS[inverse, onesided], length, axis, *shape
    scratch = {"temporaries": 12, "extra_bytes": 128 * length}
    return computed_by("fft", _transformed, [x], shape, x.dtype, arguments=arguments, **scratch)


def _triangles(edges: Array, bins: int, dtype: np.dtype[Any]) -> Array:
    y = np.zeros((bins, len(edges) - 2), dtype)
    for column, left, centre, right in zip(y.T, edges, edges[1:], edges[2:], strict=False):
        column[left:centre] = np.arange(centre - left) / (centre - left)
        column[centre:right] = np.arange(right - centre, 0, -1) / (right - centre)
        column[centre] = 1
    return y


@operator("MelWeightMatrix", output_datatype=ELEMENTS)
def _mel_weights(*inputs: Value, output_datatype: int) -> Value:
    bands, length, rate, low, high = (known(each).item() for each in inputs)
    if not (0 < bands < 1 << 16 and length > 0 and rate > 0 and 0 <= low <= high <= rate / 2):
        raise GeometryError(f"{bands} bands from {low} to {high} Hz do not suit a rate of {rate}")
    first, last = np.log1p(np.array([low, high]) / 700)
    hertz = 700 * np.expm1(first + np.arange(bands + 2) * (last - first) / (bands + 2))
    edges = constant((length + 1) * hertz // rate, np.int64)
    bins, dtype = length // 2 + 1, ELEMENTS[output_datatype][1]
    return computed_by("mel", _triangles, [edges], (bins, bands), dtype, arguments=(bins, dtype))
