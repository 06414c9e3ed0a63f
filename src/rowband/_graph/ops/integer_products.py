"""Convolutions and matrix products of 8-bit integers. Every sum is exact.

An integer kernel rounds its sums to float32 as it writes them. Where they are wanted as they are,
the terms are taken in chunks whose sums float32 holds, and those are added as int32.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rowband._graph.ops.elementwise import add, cast
from rowband._graph.ops.grids import grid_of, is_scale_of
from rowband._graph.ops.integers import (
    SPAN,
    Dequantise,
    as_floats,
    centred,
    exactly,
    fenced,
    rescaled,
)
from rowband._graph.ops.movement import Span, expand, reshape, sliced, take
from rowband._graph.ops.products import Product, product
from rowband._graph.ops.windows import has_integer_kernel, on_integers, windowed
from rowband._graph.values import FLOAT32, INT64, Array, Value, constant, known, scalar
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Window, ceil_div
from rowband.planner.kernels.specs import MOST_INTEGER_TERMS, Integers
from rowband.planner.ops.convolution import Conv, ConvTranspose, Filter

_INT32 = np.dtype(np.int32)
_EXACT_BITS = 24
_MOST_EXACT = 2**_EXACT_BITS
_MOST_INNER_BIAS = _MOST_EXACT // 4  # that goes into a float32 sum


def _largest_sums(rows: Array) -> Array:
    """Of products with any inputs. Those differ by at most the span, and 0 is among them."""
    total = np.int32 if rows.shape[1] < 1 << 22 else INT64
    twice = np.abs(rows, dtype=np.int16).sum(1, total) + abs(rows.sum(1, total))
    return np.asarray(twice * (SPAN / 2))


def _magnitudes(bias: Array | None) -> Array:
    return np.zeros(1) if bias is None else abs(bias.astype(float))


def _facts(steps: Value, sum_bits: int = _EXACT_BITS) -> Integers:
    return Integers(sum_bits, steps.zero_point, grid_of(steps) is not None)


def _grids(steps: Value, op: Filter) -> list[Value]:
    """The one that its kernel looks up, if any."""
    grid = grid_of(steps)
    return [grid] if grid and has_integer_kernel(op) else []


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
    parts = [chunk_sums(*chunk) for chunk in _chunks(weight, room)]
    return functools.reduce(add, [exactly(fenced(part), _INT32) for part in parts])


def _check_bytes(*operands: Value) -> None:
    if any(each.dtype.char not in "bB" for each in operands):
        raise GeometryError(f"it takes 8-bit integers, not {[str(x.dtype) for x in operands]}")


def _centred_weight(weight: Value, zero: Value) -> Array:
    data, zeros = known(weight), known(zero)
    is_centred = data.dtype == np.int8 and not zeros.any()
    return data if is_centred else np.subtract(data, zeros, dtype=np.int16)


class IntegerConv:
    """Its input and its weights are distances from their zero points, so padding holds zeros."""

    def __init__(self, op: Filter, steps: Value, weight: Array, bias: Array | None) -> None:
        """The bias is of integers. A transposed one has a single group, and an integer kernel."""
        self.op, self.steps, self.bias = op, steps, bias
        self.weight = weight[:, :, None] if weight.ndim == 3 else weight
        filters = weight.swapaxes(0, 1) if isinstance(op, ConvTranspose) else weight
        self._largest = _largest_sums(filters.reshape(len(filters), -1))

    def holds(self, bias: Array) -> bool:
        """Whether its sums can take this bias at no cost, and with no overflow."""
        if has_integer_kernel(self.op):
            return bool((self._largest + _magnitudes(bias)).max() < 2**31)
        return bool(_magnitudes(bias).max() <= _MOST_INNER_BIAS)

    def _applied(self, op: Filter, x: Value, own: Parameters, sum_bits: int = _EXACT_BITS) -> Value:
        pixels = (
            expand(reshape(grid, (1, 2, 1, 1)), (x.shape[0], 2, 1, 1))
            for grid in _grids(self.steps, op)
        )
        return windowed(on_integers(op, _facts(self.steps, sum_bits)), x, own, *pixels)

    def _at_once(self) -> Value | None:
        """The float32 that is nearest to each sum, if one kernel can give it."""
        bound = (self._largest + _magnitudes(self.bias)).max()
        if not has_integer_kernel(self.op) and bound > _MOST_EXACT:
            return None
        own, bits = Parameters(self.weight, self.bias), int(self._largest.max()).bit_length()
        return self._applied(self.op, self.steps, own, bits)

    def sums(self) -> Value:
        """In int32. A small bias goes into the first chunk."""
        (outputs, depth), groups = self.weight.shape[:2], self.op.groups
        largest = int(_magnitudes(self.bias).max())
        is_inner = self.bias is not None and largest <= _MOST_INNER_BIAS
        shifts = [np.asarray(self.bias, FLOAT32)] * is_inner

        def chunk(run: range, part: Array) -> Value:
            channels = np.add.outer(np.arange(groups) * depth, run).ravel()
            source = self.steps if len(run) == depth else take(self.steps, channels, 1)
            op = replace(self.op, in_channels=len(run) * groups)
            return self._applied(op, source, Parameters(part, shifts.pop() if shifts else None))

        sums = _exact_sums(self.weight, _MOST_EXACT - largest * is_inner, chunk)
        if not is_inner and self.bias is not None:
            sums = add(sums, constant(self.bias.reshape(outputs, *(1,) * (sums.rank - 2)), _INT32))
        sums.nearest = self._at_once()
        return sums

    def floats(self) -> Value:
        return self._at_once() or as_floats(self.sums())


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
    op = Conv(int(depth) * groups, int(outputs), groups, windows)
    shifts = known(bias) if bias else None
    return IntegerConv(op, centred(x, x_zero), _centred_weight(weight, zero), shifts)


def _times_matrix(steps: Value, matrix: Array) -> Value:
    def times(left: Value, part: Array, sum_bits: int = _EXACT_BITS) -> Value:
        grids = _grids(steps, Conv(len(part), 1, 1, ()))
        facts = _facts(steps, sum_bits)._replace(has_grid=bool(grids))
        return product(left, constant(part), facts, *grids)

    def chunk(run: range, part: Array) -> Value:
        return times(sliced(steps, {steps.rank - 1: Span(run.start, len(run))}), part.T)

    sums = _exact_sums(matrix.T, _MOST_EXACT, chunk)
    if len(matrix) <= MOST_INTEGER_TERMS and not steps.is_empty:
        sums.nearest = times(steps, matrix, (len(matrix) * SPAN * SPAN).bit_length())
    return sums


def scaled_product(value: Value) -> Value | None:
    """Of a tensor that was quantised to fit, times its scale times the matrix's: in one step."""
    for sums, scales in (value.inputs, value.inputs[::-1]):
        op = sums.op
        if type(op) is not Product or not sums.inputs[2:] or op.factors is not None:
            continue
        if scales.op.label != "multiply" or sums.shape != value.shape or op.integers is None:
            continue
        for scale, own in (scales.inputs, scales.inputs[::-1]):
            is_row = own.data is not None and own.size == math.prod(own.shape[-1:])
            if is_row and is_scale_of(scale, sums.inputs[2]):
                factors = np.full(sums.shape[-1], known(own).ravel(), FLOAT32)
                scaled = Product(op.integers._replace(takes_scale=True), factors)
                return Value(scaled, sums.inputs, sums.shape, FLOAT32)
    return None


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


def _has_plain_phases(op: Filter) -> bool:
    is_dense = all(w.size >= w.stride and w.dilation == 1 for w in op.windows)
    return is_dense and op.groups == 1 and has_integer_kernel(op)


def dequantised_convolution(
    x: Value, weight: Value, bias: Value | None, op: Filter
) -> Value | None:
    """With exact sums, if both were dequantised from bytes. Their shapes have been checked."""
    is_transposed = isinstance(op, ConvTranspose)
    factors = _factors(x, weight, int(is_transposed))
    if factors is None or weight.grid is None or (is_transposed and not _has_plain_phases(op)):
        return None
    conv, along = IntegerConv(op, x.inputs[0], weight.grid[0], None), (-1, *(1,) * (x.rank - 2))
    if bias and bias.grid and np.allclose(bias.grid[1].ravel(), factors, 2e-7, 0):
        conv.bias = bias.grid[0] if conv.holds(bias.grid[0]) else None
    y = rescaled(conv.floats(), factors.reshape(along))
    return add(y, constant(known(bias).reshape(along))) if bias and conv.bias is None else y


def dequantised_product(a: Value, b: Value, flipped: bool = False) -> Value | None:
    """The same for a product with a constant matrix, or with that `flipped`."""
    factors = _factors(a, b, 1 - flipped) if b.rank == 2 and a.rank else None
    if factors is None or b.grid is None or a.shape[-1] != b.shape[flipped]:
        return None
    matrix = b.grid[0]
    sums = _times_matrix(a.inputs[0], matrix.T if flipped else matrix)
    return rescaled(as_floats(sums), factors)
