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

# So many doubles fit in the slack of the memory promise.
_BLOCK_ELEMENTS = 1 << 16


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
    x = np.asarray(x, order="C")  # NumPy's functions round otherwise on other strides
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


def saturated(result: Any, dtype: np.dtype[Any]) -> Any:
    """Rounded in place and held to an integer type's range, as the engine stores values."""
    result = np.asarray(result)
    if result.dtype.kind != "f" or dtype.kind == "f":
        return result
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if int(top := result.dtype.type(high)) > high:
        top = np.nextafter(top, -top)
    np.rint(result, result).clip(low, top, result)
    return np.nan_to_num(result, copy=False)


def rounded(x: Value, dtype: np.dtype[Any]) -> Value:
    """A cast that takes the nearest number of the type."""

    def function(x: Array) -> Any:
        return saturated(np.array(x), dtype).astype(dtype)

    return mapped("round", function, x, dtype=dtype)


def _reduce_into(y: Array, x: Array, mode: str, axes: Sizes) -> None:
    """A sum, mean or product of floats, in float64 since an axis may be long.

    NumPy takes terms in their order in memory. So it is given contiguous blocks, which the shape
    alone chooses.
    """
    if x.size > _BLOCK_ELEMENTS and y.size > 1:
        axis = _first_long_axis(y)
        for halves in zip(np.array_split(y, 2, axis), np.array_split(x, 2, axis), strict=True):
            _reduce_into(*halves, mode, axes)
        return
    combine = np.multiply if mode == "prod" else np.add

    def total(part: Array) -> Any:
        if part.size <= _BLOCK_ELEMENTS:
            return combine.reduce(np.asarray(part, float, "C"), axes, keepdims=True)
        return combine(*map(total, np.array_split(part, 2, _first_long_axis(part))))

    y[...] = total(x) / (x.size // y.size) if mode == "mean" else total(x)


def _first_long_axis(x: Array) -> int:
    return next(axis for axis, size in enumerate(x.shape) if size > 1)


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
    in_blocks = dtype.kind == "f" and mode not in ("max", "min")

    def function(x: Array) -> Any:
        if in_blocks:
            _reduce_into(y := np.empty(shape, dtype), x, mode, axes)
            return y
        y = getattr(x, mode)(axes, keepdims=True).astype(dtype, copy=False)
        # Which of 0 and -0 is the greater depends on the order too. Adding 0 makes both 0.
        return np.add(y, 0, y) if dtype.kind == "f" else y

    scratch_bytes = 8 * math.prod(shape)
    return Value("reduce", (x,), shape, dtype, function, (mode, axes), scratch_bytes)


def across(x: Value, mode: str, axis: int, epsilon: float = 0.0) -> Value:
    """Softmax, its logarithm, or standardisation, along one axis."""
    axis = x.axis(axis)

    def function(x: Array) -> Any:
        y = np.array(x, order="C")
        if mode == "standardise":
            y -= y.mean(axis, float, keepdims=True).astype(y.dtype)
            variance = np.square(y).mean(axis, float, keepdims=True)
            y /= np.sqrt(variance + epsilon).astype(y.dtype)
            return y
        y -= y.max(axis, keepdims=True)
        powers = np.exp(y, y if mode == "softmax" else None)
        total = powers.sum(axis, float, keepdims=True).astype(y.dtype)
        return np.divide(y, total, y) if mode == "softmax" else np.subtract(y, np.log(total), y)

    return Value(
        "across", (x,), x.shape, x.dtype, function, (mode, axis, epsilon), 3 * x.size_bytes
    )


def standardise(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """With the mean and the deviation."""
    mean = reduce(x, "mean", axes)
    centred = subtract(x, mean)
    deviation = activate(add(reduce(activate(centred, "square"), "mean", axes), epsilon), "sqrt")
    return divide(centred, deviation), mean, deviation
