"""Reductions, normalisations and matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowband._graph import values
from rowband._graph.axes import H
from rowband._graph.ops.einsum import einsum
from rowband._graph.ops.elementwise import (
    activate,
    add,
    cast,
    divide,
    mapped,
    multiply,
    multiply_add,
    subtract,
)
from rowband._graph.ops.integer_products import dequantised_product
from rowband._graph.ops.movement import Span, pad, reshape, sliced, squeeze, transpose
from rowband._graph.ops.normalisation import is_far, standardise_instances
from rowband._graph.ops.products import product
from rowband._graph.ops.reductions import across, reduce, standardise, standardise_image
from rowband._graph.values import FLOAT32, Value, integers
from rowband._importers.onnx.registry import operator

_Reduction = Callable[[Value, Sequence[int]], Value]


def _plain(mode: str) -> _Reduction:
    return lambda x, axes: reduce(x, mode, axes)


def _sum_of(kind: str, then: str = "") -> _Reduction:
    def reduction(x: Value, axes: Sequence[int]) -> Value:
        total = reduce(activate(x, kind) if kind else x, "sum", axes)
        return activate(total, then) if then else total

    return reduction


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    top = mapped(
        "finite", lambda top: np.nan_to_num(top, posinf=0, neginf=0), reduce(x, "max", axes)
    )
    return add(_sum_of("exp", "log")(subtract(x, top), axes), top)


def _in_floats(reduction: _Reduction) -> _Reduction:
    """For integers, only the result is cut to a whole number."""
    return lambda x, axes: cast(reduction(_floating(x), axes), x.dtype)


def _floating(x: Value) -> Value:
    return x if x.dtype.kind == "f" else cast(x, float)


_REDUCTIONS = {
    **{mode.title(): _plain(mode) for mode in ("sum", "mean", "max", "min", "prod")},
    "L1": _sum_of("abs"),
    "L2": _in_floats(_sum_of("square", "sqrt")),
    "SumSquare": _sum_of("square"),
    "LogSum": _in_floats(_sum_of("", "log")),
    "LogSumExp": _in_floats(_log_sum_exp),
}


def _reducing(reduction: _Reduction) -> Callable[..., Value]:
    def apply(x: Value, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        places = integers(axes) or range(0 if noop_with_empty_axes else x.rank)
        y = reduction(x, places)
        return y if keepdims else squeeze(y, places)

    return apply


for _name, _reduction in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(_reducing(_reduction))


@operator("GlobalAveragePool")
def _global_mean(x: Value) -> Value:
    return reduce(x, "mean", range(2, x.rank))


@operator("GlobalMaxPool")
def _global_max(x: Value) -> Value:
    return reduce(x, "max", range(2, x.rank))


@operator("GlobalLpPool")
def _global_norm(x: Value, *, p: int) -> Value:
    powers = activate(activate(x, "abs"), "power", slope=p)
    return activate(reduce(powers, "sum", range(2, x.rank)), "power", slope=1 / p)


def _softmax(mode: str) -> Callable[..., Value]:
    def apply(x: Value, *, axis: int, opset: int) -> Value:
        axis = x.axis(axis)
        if opset >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
            return across(x, mode, axis)
        rows = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
        return reshape(across(rows, mode, axis), x.shape)

    return apply


operator("Softmax")(_softmax("softmax"))
operator("LogSoftmax")(_softmax("log_softmax"))


def _per_channel(vector: Value, x: Value) -> Value:
    return reshape(vector, (x.shape[1], *(1,) * (x.rank - 2)) if x.rank > 1 else (1,))


def _scaled(x: Value, scale: Value, bias: Value) -> Value:
    return multiply_add(x, _per_channel(scale, x), _per_channel(bias, x))


@operator("BatchNormalization", training_mode=(0, 1), spatial=(1,))
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Value, ...]:
    running: list[Value] = []
    if training_mode:
        axes = 0, *range(2, x.rank)
        centre = reduce(x, "mean", axes)
        spread = reduce(activate(subtract(x, centre), "square"), "mean", axes)
        own = reshape(centre, mean.shape), reshape(spread, mean.shape)
        running = [
            add(multiply(old, momentum), multiply(new, 1 - momentum))
            for old, new in zip((mean, variance), own, strict=True)
        ]
        mean, variance = own
    factor = divide(scale, activate(add(variance, epsilon), "sqrt"))
    if mean.data is None or variance.data is None or is_far(mean.data, variance.data + epsilon):
        return _scaled(subtract(x, _per_channel(mean, x)), factor, bias), *running
    return _scaled(x, factor, subtract(bias, multiply(mean, factor))), *running


@operator("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return _scaled(standardise_instances(x, epsilon), scale, bias)


@operator("GroupNormalization")
def _group_norm(
    x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Value:
    groups = reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    groups = standardise_instances(groups, epsilon)
    if scale.size != x.shape[1]:  # before opset 21 there is one for each group
        return reshape(_scaled(groups, scale, bias), x.shape)
    return _scaled(reshape(groups, x.shape), scale, bias)


@operator("LayerNormalization")
def _layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, ...]:
    # Its input is seldom an image, so it is seen as one only where a pass over it is dear.
    if x.axis(axis) == H and x.rank > 3 and 16 * math.prod(x.shape[1:]) >= values.LARGE_ELEMENTS:
        y, mean, deviation = standardise_image(x, epsilon)
    else:
        y, mean, deviation = standardise(x, range(x.axis(axis), x.rank), epsilon)
    y = multiply(y, scale)
    statistics = (cast(each, FLOAT32) for each in (mean, activate(deviation, "reciprocal")))
    return y if bias is None else add(y, bias), *statistics


@operator("LpNormalization", p=(1, 2))
def _unit_norm(x: Value, *, axis: int, p: int) -> Value:
    norm = _REDUCTIONS[f"L{p}"](x, [axis])
    # Under this the terms of the norm vanish, and the result must not grow past 1.
    least = float(np.finfo(x.dtype).tiny) ** (1 / p)
    return divide(x, activate(norm, "clip", low=least))


@operator("LRN")
def _local_norm(x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Value:
    channels, amounts = int(x.shape[1]), [(0, 0)] * x.rank
    amounts[1] = min((size - 1) // 2, channels), min(size // 2, channels)
    squares = pad(activate(x, "square"), amounts, "constant")
    total = sliced(squares, {1: Span(0, channels)})
    for first in range(1, sum(amounts[1]) + 1):
        total = add(total, sliced(squares, {1: Span(first, channels)}))
    return multiply(x, activate(add(multiply(total, alpha / size), bias), "power", slope=-beta))


@operator("MatMul")
def _product(a: Value, b: Value) -> Value:
    return dequantised_product(a, b) or product(a, b)


def _flipped(x: Value) -> Value:
    return transpose(x, (*range(x.rank - 2), -1, -2)) if x.rank > 1 else x


@operator("Gemm")
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    y = None if transA else dequantised_product(a, b, bool(transB))
    y = y or product(_flipped(a) if transA else a, _flipped(b) if transB else b)
    if a.dtype.kind != "f" and not all(each % 1 == 0 <= each < 2**31 for each in (alpha, beta)):
        y = _floating(y)
    y = y if alpha == 1 else multiply(y, alpha)
    y = y if c is None or not beta else add(y, multiply(cast(c, y.dtype), beta))
    return cast(y, a.dtype)


@operator("Einsum")
def _einsum(*inputs: Value, equation: str) -> Value:
    return einsum(equation, inputs)
