"""Quantised tensors on bands, exactly.

Whole numbers up to 2**24 are exact in float32, and so are their sums while they stay in that range.
So an integer tensor is a cast of floats that hold its values, and whatever reads it here takes
those floats and stays on bands.

A scale or shift is merged with the one before it, or into a convolution's weights, which rounds.
A clip between them prevents that, and costs nothing, since it is done by the step before it.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._graph.ops.elementwise import (
    Activate,
    Binary,
    Cast,
    activate,
    add,
    cast,
    divide,
    multiply,
    subtract,
)
from rowband._graph.ops.movement import (
    Concat,
    Reshape,
    Slice,
    Transpose,
)
from rowband._graph.values import FLOAT32, Op, Value, constant, scalar
from rowband.machine.records import record

_INT32 = np.dtype(np.int32)

# The most by which an 8-bit integer differs from its zero point.
SPAN = 255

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


def fenced(x: Value, low: float = -(2.0**60), high: float = 2.0**60) -> Value:
    return activate(x, "clip", low=float(low), high=float(high))


def _nearest(x: Value, step: int) -> Value:
    """The nearest multiple of a power of two, for values under 2**22 steps."""
    return fenced(add(fenced(add(x, step * _ROUNDER)), -step * _ROUNDER))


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
    if (floats := x.nearest or _held_in_floats(x)) is not None:
        return floats
    terms: list[Any] = list(_terms(x)) if x.dtype == _INT32 and _has_product(x) else [None]
    if not all(terms):
        return cast(x, FLOAT32)
    if len(terms) > 2:
        # The sums of the high and of the low parts are exact, so that only the last one rounds.
        highs = [_nearest(term, 1 << 12) for term in terms]
        lows = list(map(subtract, terms, highs))
        terms = [functools.reduce(lambda a, b: fenced(add(a, b)), each) for each in (highs, lows)]
    return fenced(add(*terms))


def quotient(x: Value, scale: Value) -> Value:
    """By a true division. On bands, one by a constant would be a product with its reciprocal."""
    if (number := scalar(scale)) is not None and x.dtype == FLOAT32 and x.rank >= scale.rank:
        return activate(x, "quotient", slope=number)
    if not x.is_fixed:
        scale = Value(_Unfolded(), (scale,), scale.shape, scale.dtype)
    return divide(x, scale)


@record
class _Rescale(Binary):
    """Of a quantised layer's sums, times constant factors."""

    mode: str = "multiply"


def rescaled(sums: Value, factors: Any) -> Value:
    return dataclasses.replace(multiply(sums, constant(factors, FLOAT32)), op=_Rescale())


def _in_steps(x: Value, scale: float) -> Value | None:
    """A quantised layer's result over a scale, which joins its factors, as in ONNX Runtime."""
    is_biased = type(x.op) is Binary and x.op.mode == "add" and type(x.inputs[0].op) is _Rescale
    if not (is_biased or type(x.op) is _Rescale) or x.inputs[1].data is None:
        return None
    with np.errstate(all="ignore"):
        numbers = x.inputs[1].data / np.float32(scale)
    if not np.isfinite(numbers).all():
        return None
    if not is_biased:
        return rescaled(x.inputs[0], numbers)
    unbiased = _in_steps(x.inputs[0], scale)
    return unbiased and add(unbiased, constant(numbers))


def _rounded(steps: Value, low: float, high: float) -> Value:
    """A division just before it, and a ReLU before that, join it in one activation."""
    op = steps.op
    if isinstance(op, Activate) and op.label == "quotient" and 1e-19 < op.activation.slope < 1e19:
        (x,), scale = steps.inputs, op.activation.slope
        before = x.op.activation if isinstance(x.op, Activate) else None
        if before and (before.kind, before.low, before.high) == ("clip", 0, math.inf):
            (x,), low = x.inputs, max(low, 0)
        if (found := _in_steps(x, scale)) is None:
            return activate(x, "quantise", low=float(low), high=float(high), slope=scale)
        steps = found
    return activate(steps, "nearest", low=float(low), high=float(high))


def quantised(steps: Value, zero: Value) -> Value:
    """Rounded, with ties to even; moved by the zero point; and saturated to that one's type."""
    low, high = np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max
    if (shift := scalar(zero)) is None:
        y = _rounded(steps, low - high, high - low)
        return exactly(fenced(add(y, as_floats(zero)), low, high), zero.dtype)
    y = _rounded(steps, low - shift, high - shift)
    return exactly(add(y, shift) if shift else y, zero.dtype)


def _centred(x: Value, zero: Value) -> Value:
    floats, shift = as_floats(x), scalar(zero)
    if shift == 0:
        return floats
    is_sum = isinstance(floats.op, Binary) and floats.op.mode == "add"
    other = as_floats(zero)
    if is_sum and (floats.inputs[1] is other or (shift and scalar(floats.inputs[1]) == shift)):
        return floats.inputs[0]
    return fenced(subtract(floats, other))


def centred(x: Value, zero: Value) -> Value:
    """Its distance from the zero point, in floats."""
    steps = _centred(x, zero)
    if x.dtype.itemsize == 1 and (shift := scalar(zero)) is not None:
        steps.zero_point = int(shift) - np.iinfo(x.dtype).min
    return steps


@record
class Dequantise(Binary):
    """Of bytes: their distances from the zero point, times the scale."""

    mode: str = "multiply"


def dequantised(x: Value, scale: Value, zero: Value) -> Value:
    if x.data is None or scale.data is None or zero.data is None:
        y = multiply(centred(x, zero), scale)
        return dataclasses.replace(y, op=Dequantise()) if x.dtype.itemsize == 1 else y
    steps = np.subtract(x.data, zero.data, dtype=np.int16 if x.dtype.itemsize == 1 else np.int64)
    with np.errstate(all="ignore"):
        y = constant(np.multiply(steps, scale.data, dtype=FLOAT32))
    y.grid = steps, scale.data
    return y
