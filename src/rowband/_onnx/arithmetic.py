"""The primitives that compute: arithmetic, activations, reductions and normalisations."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rowband._onnx.nodes import Array
from rowband._onnx.values import Sizes, Value, constant, whole
from rowband.machine.errors import GeometryError
from rowband.planner.ops import Activation

BINARY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape)


def _clip(x: Array, a: Activation) -> Any:
    return np.minimum(np.maximum(x, a.low), a.high)


def _gate(x: Array, a: Activation) -> Any:
    return np.clip(x * a.slope + a.offset, 0, 1)


def _gelu_tanh(x: Array, _: Activation) -> Any:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


# The engine's activations, for constants and for arrays that are not on bands.
_FORMULAS: dict[str, Callable[[Array, Activation], Any]] = {
    "clip": _clip,
    "leaky_relu": lambda x, a: np.where(x < 0, x * a.slope, x),
    "sigmoid": lambda x, _: 1 / (1 + np.exp(-x)),
    "tanh": lambda x, _: np.tanh(x),
    "silu": lambda x, _: x / (1 + np.exp(-x)),
    "gelu": lambda x, _: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": _gelu_tanh,
    "hard_sigmoid": _gate,
    "hard_swish": lambda x, a: x * _gate(x, a),
    "mish": lambda x, _: x * np.tanh(np.logaddexp(0, x)),
    "elu": lambda x, a: np.where(x < 0, a.slope * np.expm1(x), x),
    "exp": lambda x, _: np.exp(x),
    "abs": lambda x, _: np.abs(x),
    "square": lambda x, _: np.square(x),
    "reciprocal": lambda x, _: 1 / x,
    "sqrt": lambda x, _: np.sqrt(x),
    "log": lambda x, _: np.log(x),
    "erf": lambda x, _: _erf(x),
    "softplus": lambda x, _: np.logaddexp(0, x),
    "power": lambda x, a: x**a.slope,
}


def formula(activation: Activation, x: Array) -> Array:
    x = np.asarray(x)
    return np.asarray(_FORMULAS[activation.kind](x, activation), x.dtype)


def activate(x: Value, kind: str, label: str = "", **scalars: Any) -> Value:
    activation = Activation(kind, label or kind, **scalars)
    function = functools.partial(formula, activation)
    return Value("activate", (x,), x.shape, x.dtype, function, activation, 3 * x.size_bytes)


def broadcast(shapes: Sequence[Sizes]) -> Sizes:
    """As NumPy's, without its bound on the size."""
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*(padded(s, rank) for s in shapes), strict=True)]
    if any(len(sizes) > 1 for sizes in axes):
        raise GeometryError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in axes)


def padded(shape: Sizes, rank: int) -> Sizes:
    return (1,) * (rank - len(shape)) + shape


def mapped(op: str, function: Callable[..., Any], *inputs: Value, dtype: Any = None) -> Value:
    """An elementwise function that runs only in NumPy."""
    shape = broadcast([each.shape for each in inputs])
    value = whole(op, function, inputs, shape, dtype or inputs[-1].dtype)
    value.scratch_bytes *= not isinstance(function, np.ufunc)
    return value


def _divide_integers(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def binary(mode: str, a: Value, b: Value | float) -> Value:
    b = cast(b, a.dtype) if isinstance(b, Value) else constant(b, a.dtype)
    if mode == "divide" and a.dtype.kind != "f":
        return mapped(mode, _divide_integers, a, b)
    return mapped(mode, BINARY[mode], a, b)


add, subtract, multiply, divide = (
    functools.partial(binary, mode) for mode in ("add", "subtract", "multiply", "divide")
)


def cast(x: Value, dtype: Any) -> Value:
    if x.dtype == dtype:
        return x
    return Value("cast", (x,), x.shape, np.dtype(dtype), lambda x: x.astype(dtype))


def reduce(x: Value, mode: str, axes: Iterable[int]) -> Value:
    """The axes are kept, with size 1. `mode` is NumPy's sum, mean, max, min or prod."""
    axes = tuple(sorted({x.axis(axis) for axis in axes if x.shape[x.axis(axis)] != 1}))
    if not axes:
        return x
    shape, dtype = x.resized(dict.fromkeys(axes, 1)), x.dtype
    if not x.size:
        empty = {"sum": 0, "prod": 1, "mean": math.nan, "max": -math.inf, "min": math.inf}[mode]
        if dtype.kind != "f" and not math.isfinite(empty):
            limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            empty = limits[empty > 0]
        return constant(np.broadcast_to(np.array(empty, dtype), shape))
    # Along an outer axis NumPy adds one term after another, which float32 cannot afford.
    wide = {"dtype": np.float64} if mode in ("sum", "mean") and dtype.kind == "f" else {}

    def function(x: Array) -> Any:
        return getattr(x, mode)(axes, keepdims=True, **wide).astype(dtype, copy=False)

    return Value("reduce", (x,), shape, dtype, function, (mode, axes), 8 * math.prod(shape))


def across(x: Value, mode: str, axis: int, epsilon: float = 0.0) -> Value:
    """Softmax, its logarithm, or standardisation, along one axis."""
    axis = x.axis(axis)

    def function(x: Array) -> Any:
        if mode == "standardise":
            x = x - x.mean(axis, keepdims=True)
            return x / np.sqrt(np.square(x).mean(axis, keepdims=True) + epsilon)
        x = x - x.max(axis, keepdims=True)
        total = np.exp(x).sum(axis, keepdims=True)
        return np.exp(x) / total if mode == "softmax" else x - np.log(total)

    return Value(
        "across", (x,), x.shape, x.dtype, function, (mode, axis, epsilon), 3 * x.size_bytes
    )


def standardise(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """With the mean and the deviation."""
    mean = reduce(x, "mean", axes)
    centred = subtract(x, mean)
    deviation = activate(add(reduce(activate(centred, "square"), "mean", axes), epsilon), "sqrt")
    return divide(centred, deviation), mean, deviation
