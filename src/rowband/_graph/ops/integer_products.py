"""Convolutions and matrix products of 8-bit integers. Every sum is exact.

An integer kernel rounds its sums to float32 as it writes them. Where they are wanted as they are,
the terms are taken in chunks whose sums float32 holds, and those are added as int32.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rowband._graph.ops.elementwise import add, cast, multiply
from rowband._graph.ops.integers import SPAN, Dequantise, as_floats, centred, exactly, fenced
from rowband._graph.ops.movement import Span, reshape, sliced, take
from rowband._graph.ops.products import product
from rowband._graph.ops.windows import has_integer_kernel, on_integers, windowed
from rowband._graph.values import FLOAT32, INT64, Array, Value, constant, known, scalar
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Window, ceil_div
from rowband.planner.kernels.specs import Integers
from rowband.planner.ops.convolution import Conv

_INT32 = np.dtype(np.int32)
_EXACT_BITS = 24
_MOST_EXACT = 2**_EXACT_BITS


def _largest_sums(rows: Array) -> Array:
    """Of products with any inputs. Those differ by at most the span, and 0 is among them."""
    total = np.int32 if rows.shape[1] < 1 << 22 else INT64
    twice = np.abs(rows, dtype=np.int16).sum(1, total) + abs(rows.sum(1, total))
    return np.asarray(twice * (SPAN / 2))


def _facts(steps: Value, weight: Array, sum_bits: int = _EXACT_BITS) -> Integers:
    fits = weight.dtype == np.int8 or (weight.min() >= -128 and weight.max() <= 127)
    return Integers(sum_bits, steps.zero_point if fits else None)


def _chunks(weight: Array, room: int) -> list[tuple[range, Array]]:
    """Runs of a centred weight's second axis, with their parts of it. No sum of any of one part's
    products leaves the room."""
    rows, taps = weight.reshape(len(weight), -1), math.prod(weight.shape[2:])
    depth, count = rows.shape[1], 1
    while depth * SPAN * (128 if weight.dtype == np.int8 else SPAN) > room:
        step = ceil_div(depth, count)
        step = ceil_div(step, taps) * taps if count <= weight.shape[1] else step
        starts = range(0, depth, step)
        parts = (rows[:, start : start + step] for start in starts)
        if (most := int(max(_largest_sums(part).max() for part in parts))) <= room:
            break
        count = max(count + 1, count * most // room)
    if count == 1:
        return [(range(weight.shape[1]), weight)]
    chunks = []
    for start in starts:
        run = range(start // taps, ceil_div(min(start + step, depth), taps))
        part = np.array(rows[:, run.start * taps : run.stop * taps])
        part[:, : start % taps] = part[:, start % taps + step :] = 0
        chunks.append((run, part.reshape(len(weight), len(run), *weight.shape[2:])))
    return chunks


def _exact_sums(weight: Array, room: int, chunk_sums: Callable[[range, Array], Value]) -> Value:
    """The integer product. Each chunk's sums are exact in float32, and are added as int32."""
    parts = (exactly(fenced(chunk_sums(*chunk)), _INT32) for chunk in _chunks(weight, room))
    return functools.reduce(add, parts)


def _check_bytes(*operands: Value) -> None:
    if any(each.dtype.char not in "bB" for each in operands):
        raise GeometryError(f"it takes 8-bit integers, not {[str(x.dtype) for x in operands]}")


def _centred_weight(weight: Value, zero: Value) -> Array:
    data, zeros = known(weight), known(zero)
    is_centred = data.dtype == np.int8 and not zeros.any()
    return data if is_centred else np.subtract(data, zeros, dtype=np.int16)


class IntegerConv(NamedTuple):
    """Its input and its weights are distances from their zero points, so padding holds zeros."""

    steps: Value
    weight: Array
    bias: Array | None  # of integers
    windows: tuple[Window, ...]
    groups: int

    def _conv(self, depth: int) -> Conv:
        return Conv(depth * self.groups, len(self.weight), self.groups, self.windows)

    @property
    def _bias_sizes(self) -> Array:
        return np.zeros(1) if self.bias is None else abs(self.bias.astype(float))

    @property
    def _filters(self) -> Array:
        return self.weight[:, :, None] if self.weight.ndim == 3 else self.weight

    def sums(self) -> Value:
        """In int32. A small bias goes into the first chunk."""
        (outputs, depth), largest = self.weight.shape[:2], int(self._bias_sizes.max())
        is_inner = self.bias is not None and largest <= _MOST_EXACT // 4
        shifts = [np.asarray(self.bias, FLOAT32)] * is_inner

        def chunk(run: range, part: Array) -> Value:
            channels = np.add.outer(np.arange(self.groups) * depth, run).ravel()
            source = self.steps if len(run) == depth else take(self.steps, channels, 1)
            parameters = Parameters(part, shifts.pop() if shifts else None)
            op = on_integers(self._conv(len(run)), _facts(self.steps, part))
            return windowed(op, source, parameters)

        sums = _exact_sums(self._filters, _MOST_EXACT - largest * is_inner, chunk)
        if is_inner or self.bias is None:
            return sums
        return add(sums, constant(self.bias.reshape(outputs, *(1,) * (sums.rank - 2)), _INT32))

    def floats(self) -> Value:
        """The float32 that is nearest to each sum."""
        op, weight = self._conv(self.weight.shape[1]), self.weight
        largest = _largest_sums(weight.reshape(len(weight), -1))
        if not has_integer_kernel(op) or (largest + self._bias_sizes).max() >= 2**31:
            return as_floats(self.sums())
        op = on_integers(op, _facts(self.steps, weight, int(largest.max()).bit_length()))
        return windowed(op, self.steps, Parameters(self._filters, self.bias))


def integer_convolution(
    x: Value,
    x_zero: Value,
    weight: Value,
    zero: Value,
    bias: Value | None,
    windows: tuple[Window, ...],
    groups: int,
) -> IntegerConv:
    _check_bytes(x, weight)
    outputs, depth = weight.shape[:2]
    if x.shape[1] != depth * groups or outputs % groups or (bias and bias.shape != (outputs,)):
        raise GeometryError(
            f"a weight of {weight.shape} in {groups} groups does not suit {x.shape}"
        )
    shifts = known(bias) if bias else None
    return IntegerConv(centred(x, x_zero), _centred_weight(weight, zero), shifts, windows, groups)


def _times_matrix(steps: Value, matrix: Array) -> Value:
    def chunk(run: range, part: Array) -> Value:
        left = sliced(steps, {steps.rank - 1: Span(run.start, len(run))})
        return product(left, constant(part.T), _facts(steps, part))

    return _exact_sums(matrix.T, _MOST_EXACT, chunk)


def integer_product(a: Value, a_zero: Value, b: Value, b_zero: Value) -> Value:
    """Of matrices or their stacks, in int32."""
    _check_bytes(a, b)
    left, inner = centred(a, a_zero), max(b.rank - 2, 0)
    if not a.rank or not b.rank or a.shape[-1] != b.shape[inner]:
        raise GeometryError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    if b.is_empty:
        return cast(product(left, as_floats(b)), _INT32)
    if b.rank == 2 and b.data is not None and b_zero.is_fixed:
        return _times_matrix(left, _centred_weight(b, b_zero))
    right = centred(b, b_zero)

    def chunk(run: range, _: Array) -> Value:
        span = Span(run.start, len(run))
        factors = sliced(left, {a.rank - 1: span}), sliced(right, {inner: span})
        return product(*factors, Integers(_EXACT_BITS))

    return _exact_sums(np.full((1, int(b.shape[inner])), SPAN, np.int16), _MOST_EXACT, chunk)


def _factors(x: Value, weight: Value, axis: int) -> Array | None:
    """For the sums of two dequantised tensors of bytes, if only the weight's axis has scales."""
    if type(x.op) is not Dequantise or weight.grid is None or weight.grid[0].dtype != np.int16:
        return None
    scale, scales = scalar(x.inputs[1]), weight.grid[1]
    own = scales.size == 1 or scales.shape == (weight.shape[axis], *[1] * (weight.rank - 1 - axis))
    if scale is None or not own or weight.is_empty or x.dtype != FLOAT32:
        return None
    return np.asarray(np.float32(scale) * scales.ravel(), FLOAT32)


def dequantised_convolution(
    x: Value, weight: Value, bias: Value | None, windows: tuple[Window, ...], groups: int
) -> Value | None:
    """With exact sums, if both were dequantised from bytes. Their shapes have been checked."""
    factors = _factors(x, weight, 0)
    if factors is None or weight.grid is None:
        return None
    shifts = bias.grid if bias else None
    if shifts and not np.allclose(shifts[1].ravel(), factors, 2e-7, 0):
        shifts = None
    conv = IntegerConv(x.inputs[0], weight.grid[0], shifts and shifts[0], windows, groups)
    along = -1, *(1,) * (x.rank - 2)
    y = multiply(conv.floats(), constant(factors.reshape(along)))
    return add(y, reshape(bias, (bias.size, *along[1:]))) if bias and not shifts else y


def dequantised_product(a: Value, b: Value, flipped: bool = False) -> Value | None:
    """The same for a product with a constant matrix, or with that `flipped`."""
    factors = _factors(a, b, 1 - flipped) if b.rank == 2 and a.rank else None
    if factors is None or b.grid is None or a.shape[-1] != b.shape[flipped]:
        return None
    matrix = b.grid[0]
    sums = _times_matrix(a.inputs[0], matrix.T if flipped else matrix)
    return multiply(as_floats(sums), constant(factors))
