"""Quantised arithmetic, exactly, on the float32 kernels.

Whole numbers up to 2**24 are exact in float32, and so are their sums while they stay in that range.
So an integer tensor is a cast of floats that hold its values, and whatever reads it here takes
those floats and stays on bands.

A scale or shift is merged with the one before it, or into a convolution's weights, which rounds.
A clip between them prevents that, and costs nothing, since it is done by the step before it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rowband._graph.ops.elementwise import (
    Binary,
    Cast,
    activate,
    add,
    cast,
    divide,
    subtract,
)
from rowband._graph.ops.movement import (
    Concat,
    Item,
    Reshape,
    Slice,
    Span,
    Transpose,
    sliced,
    take,
)
from rowband._graph.ops.products import product
from rowband._graph.ops.windows import windowed
from rowband._graph.values import FLOAT32, Array, Op, Value, computed_by, constant, known, scalar
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Window, ceil_div
from rowband.planner.ops.convolution import Conv

_INT32, _UINT8 = np.dtype(np.int32), np.dtype(np.uint8)
_MOST_EXACT = 2**24

# The most by which an 8-bit integer differs from its zero point.
_SPAN = 255

# Up to this size a second whole array costs less than the steps that would save it.
_MOST_QUANTISED_WHOLE = 1 << 20

# Adding this and taking it off again rounds to the nearest integer, and a tie to the even one.
_ROUNDER = 1.5 * 2**23


class _Exact(Cast):
    """Of whole numbers that the type can hold."""

    @property
    def label(self) -> str:
        return "cast"


class _Unfolded(Op):
    """A constant that is not known as one."""

    is_view, is_quiet, in_numpy = True, True, False

    @property
    def label(self) -> str:
        return "constant"

    def compute(self, *arrays: Any) -> Any:
        return arrays[0]


def exactly(floats: Value, dtype: np.dtype[Any]) -> Value:
    return Value(_Exact(dtype), (floats,), floats.shape, dtype)


def _fenced(x: Value, low: float = -(2.0**60), high: float = 2.0**60) -> Value:
    return activate(x, "clip", low=float(low), high=float(high))


def _nearest(x: Value, step: int = 1) -> Value:
    """The nearest multiple of a power of two, for values under 2**22 steps."""
    return _fenced(add(_fenced(add(x, step * _ROUNDER)), -step * _ROUNDER))


def _held_in_floats(x: Value) -> Value | None:
    """If it was made from floats, and has only been moved since."""
    if isinstance(x.op, _Exact):
        return x.inputs[0]
    if not isinstance(x.op, Reshape | Transpose | Slice | Concat):
        return None
    inputs: list[Any] = [_held_in_floats(each) for each in x.inputs]
    if not all(inputs):
        return None
    return dataclasses.replace(x, inputs=tuple(inputs), dtype=FLOAT32, name="")


def _terms(x: Value) -> Iterator[Value | None]:
    """Of a sum of integers, each in floats; None for one that floats may not hold."""
    source = x.inputs[0] if isinstance(x.op, Reshape) else x
    if (floats := _held_in_floats(x)) is not None:
        yield floats
    elif isinstance(x.op, Binary) and x.op.mode == "add":
        for each in x.inputs:
            yield from _terms(each) if each.inputs or each.is_fixed else [None]
    elif x.data is not None:
        low = x.data & 0xFFF
        small = np.array_equal(x.data.astype(FLOAT32), x.data)
        yield from (
            constant(each, FLOAT32) for each in ([x.data] if small else [x.data - low, low])
        )
    else:
        from_floats = isinstance(source.op, Cast) and source.inputs[0].dtype == FLOAT32
        yield cast(x, FLOAT32) if from_floats else None


def _has_product(x: Value, depth: int = 64) -> bool:
    """Whether it is an integer product, with only sums after it."""
    for _ in range(depth):
        if not isinstance(x.op, Binary) or x.op.mode != "add":
            break
        x = x.inputs[0]
    return _held_in_floats(x) is not None


def as_floats(x: Value) -> Value:
    """A cast to float32, which passes through no integers where it need not."""
    if x.dtype.kind not in "iu":
        return cast(x, FLOAT32)
    if (floats := _held_in_floats(x)) is not None:
        return floats
    terms: list[Any] = list(_terms(x)) if x.dtype == _INT32 and _has_product(x) else [None]
    if not all(terms):
        return cast(x, FLOAT32)
    if len(terms) > 2:
        # The sums of the high and of the low parts are exact, so that only the last one rounds.
        highs = [_nearest(term, 1 << 12) for term in terms]
        lows = list(map(subtract, terms, highs))
        terms = [functools.reduce(lambda a, b: _fenced(add(a, b)), each) for each in (highs, lows)]
    return _fenced(add(*terms))


def quotient(x: Value, scale: Value) -> Value:
    """By a true division. On bands, one by a constant would be a product with its reciprocal."""
    is_power_of_two = scale.is_fixed and math.frexp(scalar(scale) or 0)[0] == 0.5
    if not x.is_fixed and not is_power_of_two:
        scale = Value(_Unfolded(), (scale,), scale.shape, scale.dtype)
    return divide(x, scale)


def quantised(steps: Value, zero: Value) -> Value:
    """Rounded, with ties to even; moved by the zero point; and saturated to that one's type."""
    low, high = np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max
    if (shift := scalar(zero)) is None:
        y = _nearest(_fenced(steps, low - high, high - low))
        return exactly(_fenced(add(y, as_floats(zero)), low, high), zero.dtype)
    y = _nearest(_fenced(steps, low - shift, high - shift))
    return exactly(add(y, shift) if shift else y, zero.dtype)


def fitting_grid(x: Array) -> Array:
    """The scale and zero point of the 256 steps that span its values and 0. As in ONNX Runtime,
    a tensor of zeros has the scale 1."""
    low, high = np.minimum.reduce(x, None, initial=0), np.maximum.reduce(x, None, initial=0)
    scale = (high - low) / np.float32(_SPAN) if high != low else np.float32(1)
    return np.array([scale, np.rint(min(-low / scale, _SPAN))], FLOAT32)


def steps_on(x: Array, grid: Array) -> Any:
    """Quantised to the grid that fits it, less the zero point."""
    y = np.divide(x, grid[0], np.empty_like(x))
    return np.minimum(np.rint(y, y), _SPAN - grid[1], out=y)


def quantised_to_fit(x: Value) -> tuple[Value, Value, Value]:
    """To uint8, with its scale and zero point. The whole of `x` is needed for those."""
    x = cast(x, FLOAT32)
    grid = computed_by("range of values", fitting_grid, [x], [2], FLOAT32, temporaries=0)
    scale, shift = (Value(Item(place), (grid,), (), FLOAT32) for place in range(2))
    zero = exactly(shift, _UINT8)
    if x.size > _MOST_QUANTISED_WHOLE:
        return quantised(divide(x, scale), zero), scale, zero
    steps = computed_by("quantise", steps_on, (x, grid), x.shape, FLOAT32, temporaries=0)
    return exactly(add(steps, shift), _UINT8), scale, zero


def centred(x: Value, zero: Value) -> Value:
    """Its distance from the zero point, in floats."""
    floats, shift = as_floats(x), scalar(zero)
    if shift == 0:
        return floats
    is_sum = isinstance(floats.op, Binary) and floats.op.mode == "add"
    other = as_floats(zero)
    if is_sum and (floats.inputs[1] is other or (shift and scalar(floats.inputs[1]) == shift)):
        return floats.inputs[0]
    return _fenced(subtract(floats, other))


def _chunks(weight: Array, room: int) -> list[tuple[range, Array]]:
    """Runs of a centred weight's second axis, with their parts of it. Whatever the input, no sum
    of any of one part's products leaves the room, since inputs differ by at most the span."""
    rows, taps = weight.reshape(len(weight), -1), math.prod(weight.shape[2:])
    depth, count = rows.shape[1], 1
    while True:
        step = ceil_div(depth, count)
        step = ceil_div(step, taps) * taps if count <= weight.shape[1] else step
        starts = range(0, depth, step)
        parts = (rows[:, start : start + step] for start in starts)
        # Twice the greater of the positive weights' sum and the negative ones'.
        most = max((abs(p).sum(1, float) + abs(p.sum(1, float))).max() for p in parts)
        if most * _SPAN <= 2 * room:
            break
        count = max(count + 1, int(count * most * _SPAN / (2 * room)))
    if count == 1:
        return [(range(weight.shape[1]), weight)]
    chunks = []
    for start in starts:
        run = range(start // taps, ceil_div(min(start + step, depth), taps))
        part = np.array(rows[:, run.start * taps : run.stop * taps])
        part[:, : start % taps] = part[:, start % taps + step :] = 0
        chunks.append((run, part.reshape(len(weight), len(run), *weight.shape[2:])))
    return chunks


def _exact_sums(weight: Array, room: int, multiply: Callable[[range, Array], Value]) -> Value:
    """The integer product. Each chunk's sums are exact in float32, and are added as int32."""
    parts = (exactly(_fenced(multiply(*chunk)), _INT32) for chunk in _chunks(weight, room))
    return functools.reduce(add, parts)


def _check_bytes(*operands: Value) -> None:
    if any(each.dtype.char not in "bB" for each in operands):
        raise GeometryError(f"it takes 8-bit integers, not {[str(x.dtype) for x in operands]}")


def _centred_weight(weight: Value, zero: Value) -> Array:
    shift = known(zero)
    return np.subtract(known(weight), shift, dtype=FLOAT32)


def integer_convolution(
    x: Value,
    x_zero: Value,
    weight: Value,
    zero: Value,
    bias: Value | None,
    windows: tuple[Window, Window],
    groups: int,
) -> Value:
    """In int32. The padding holds the input's zero point."""
    _check_bytes(x, weight)
    floats, filters = centred(x, x_zero), _centred_weight(weight, zero)
    filters = filters[:, :, None] if weight.rank == 3 else filters
    outputs, depth = filters.shape[:2]
    if x.shape[1] != depth * groups or outputs % groups or (bias and bias.shape != (outputs,)):
        raise GeometryError(
            f"a weight of {weight.shape} in {groups} groups does not suit {x.shape}"
        )
    # A small bias goes into the first chunk.
    largest = int(abs(known(bias).astype(float)).max()) if bias else 0
    inner = bias if largest <= _MOST_EXACT // 4 else None
    shifts = [known(inner).astype(FLOAT32)] if inner else []

    def multiply(run: range, part: Array) -> Value:
        channels = np.add.outer(np.arange(groups) * depth, run).ravel()
        op = Conv(len(channels), outputs, groups, windows, algorithm="direct")
        source = floats if len(run) == depth else take(floats, channels, 1)
        return windowed(op, source, Parameters(part, shifts.pop() if shifts else None))

    sums = _exact_sums(filters, _MOST_EXACT - largest * bool(inner), multiply)
    if inner or not bias:
        return sums
    return add(sums, constant(known(bias).reshape(outputs, *(1,) * (x.rank - 2))))


def integer_product(a: Value, a_zero: Value, b: Value, b_zero: Value) -> Value:
    """Of matrices or their stacks, in int32."""
    _check_bytes(a, b)
    left, inner = centred(a, a_zero), max(b.rank - 2, 0)
    if not a.rank or not b.rank or a.shape[-1] != b.shape[inner]:
        raise GeometryError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    if b.is_empty:
        return cast(product(left, as_floats(b)), _INT32)
    is_known = b.rank == 2 and b.data is not None and b_zero.is_fixed
    right = centred(b, b_zero)

    def multiply(run: range, part: Array) -> Value:
        span = Span(run.start, len(run))
        other = constant(part.T) if is_known else sliced(right, {inner: span})
        return product(sliced(left, {a.rank - 1: span}), other)

    if is_known:
        return _exact_sums(_centred_weight(b, b_zero).T, _MOST_EXACT, multiply)
    return _exact_sums(np.full((1, int(b.shape[inner])), _SPAN, FLOAT32), _MOST_EXACT, multiply)
