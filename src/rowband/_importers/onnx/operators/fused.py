"""The operators into which ONNX Runtime's optimiser fuses others, taken apart again."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import activate, add, cast, divide, mapped, multiply, where
from rowband._graph.ops.indexing import gather
from rowband._graph.ops.movement import Span, expand, reshape, sliced, squeeze, transpose, unsqueeze
from rowband._graph.ops.products import product
from rowband._graph.ops.reductions import across, reduce
from rowband._graph.values import Value, computed_by, constant
from rowband._importers.onnx.operators.windows import AUTO_PADS
from rowband._importers.onnx.registry import function_of, operator
from rowband.machine.errors import UnsupportedError

# With the names and defaults of their numbers.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish")},
    "Clip": {"low": -math.inf, "high": math.inf},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "ThresholdedRelu": {"alpha": 1.0},
}


def _activated(x: Value, name: str, given: dict[str, Any]) -> Value:
    if not name:
        return x
    numbers = {k: v if given.get(k) is None else given[k] for k, v in _ACTIVATIONS[name].items()}
    if name == "Clip":
        return activate(x, "clip", low=numbers["low"], high=numbers["high"])
    y: Value = function_of(name)(x, **numbers)
    return y


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else add(x, bias)


@operator("com.microsoft.FusedConv", auto_pad=AUTO_PADS, activation=_ACTIVATIONS)
def _conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    geometry = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    y = _plus(function_of("Conv")(x, weight, bias, group=group, **geometry), residual)
    numbers = zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False)
    return _activated(y, activation, dict(numbers))


@operator("com.microsoft.FusedGemm", activation=_ACTIVATIONS.keys() - {"Clip"})
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = function_of("Gemm")(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    numbers = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(y, activation, numbers)


def _matrices(x: Value, batch_second: int, flipped: int) -> Value:
    if batch_second:
        x = transpose(x, (*range(1, x.rank - 1), 0, -1))
    return transpose(x, (*range(x.rank - 2), -1, -2)) if flipped and x.rank > 1 else x


@operator("com.microsoft.FusedMatMul")
def _product(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    y = product(_matrices(a, transBatchA, transA), _matrices(b, transBatchB, transB))
    return y if alpha == 1 else multiply(y, alpha)


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def _gelu(x: Value, bias: Value | None = None) -> Value:
    return activate(_plus(x, bias), "gelu")


@operator("com.microsoft.FastGelu")
def _fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return activate(_plus(x, bias), "gelu_tanh")


@operator("com.microsoft.QuickGelu")
def _quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return multiply(x, activate(x if alpha == 1 else multiply(x, alpha), "sigmoid"))


def _layer_norm(x: Value, scale: Value, bias: Value | None, epsilon: float) -> Sequence[Value]:
    made: Sequence[Value] = function_of("LayerNormalization")(
        x, scale, bias, axis=-1, epsilon=epsilon, stash_type=1
    )
    return made


@operator("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = add(_plus(x, bias), skip)
    return [*_layer_norm(total, scale, shift, epsilon), total]


@operator("com.microsoft.SimplifiedLayerNormalization")
def _rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    squares = reduce(activate(x, "square"), "mean", range(x.axis(axis), x.rank))
    root = activate(add(squares, epsilon), "sqrt")
    return [multiply(divide(x, root), scale), activate(root, "reciprocal")]


def _range(count: int) -> Value:
    return computed_by("range", np.arange, (), [count], np.int64, arguments=(count,))


@operator("com.microsoft.EmbedLayerNormalization")
def _embed(
    tokens: Value,
    segments: Value | None,
    words: Value,
    positions: Value,
    kinds: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    places: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    placed = gather(positions, places or _range(tokens.shape[1]), 0)
    total = add(gather(words, tokens, 0), placed)
    total = add(total, gather(kinds, segments, 0)) if kinds and segments else total
    lengths = expand(constant(0, np.int32), tokens.shape[:1])
    lengths = squeeze(reduce(mask, "sum", [1]), [1]) if mask else lengths
    return [_layer_norm(total, scale, shift, epsilon)[0], lengths, total]


def _visible(mask: Value, images: int, steps: int) -> Value:
    """From lengths, or from flags for each key or each pair."""
    if mask.shape == (images,):
        return mapped("less", np.less, _range(steps), reshape(mask, (images, 1, 1, 1)), dtype=bool)
    if mask.rank not in (2, 3):
        raise UnsupportedError(f"a mask_index of shape {mask.shape} is not supported")
    flags = mapped("greater", np.greater, mask, constant(0), dtype=bool)
    return unsqueeze(flags, [1, 2][: 4 - mask.rank])


@operator("com.microsoft.Attention", unidirectional=(0,))
def _attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    shifts: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sizes = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    if past:
        raise UnsupportedError("a past state is not supported")
    (images, steps, _), joined, parts, start = x.shape, _plus(product(x, weight), bias), [], 0
    for size in qkv_hidden_sizes or [int(weight.shape[1]) // 3] * 3:
        part, start = sliced(joined, {2: Span(start, size)}), start + size
        heads = reshape(part, (images, steps, num_heads, size // num_heads))
        parts.append(transpose(heads, (0, 2, 1, 3)))
    queries, keys, values = parts
    scores = multiply(product(queries, _matrices(keys, 0, 1)), scale or keys.shape[3] ** -0.5)
    if mask:
        zero = constant(0, x.dtype)
        hidden = cast(constant(mask_filter_value), x.dtype)
        scores = add(scores, where(_visible(mask, images, steps), zero, hidden))
    y = transpose(product(across(_plus(scores, shifts), "softmax", -1), values), (0, 2, 1, 3))
    return reshape(y, (images, steps, num_heads * y.shape[3]))
