"""Elementwise operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rowband._graph.ops.elementwise import (
    PRelu,
    activate,
    add,
    binary,
    broadcast,
    cast,
    divide,
    mapped,
    multiply,
    where,
)
from rowband._graph.ops.integers import as_floats
from rowband._graph.ops.movement import expand
from rowband._graph.values import FLOAT32, Array, Value, constant, known, scalar, sizes_constant
from rowband._importers.onnx.nodes import ELEMENTS
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import GeometryError, UnsupportedError

_ARITHMETIC = {
    "Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide",
    "Max": "maximum", "Min": "minimum",
}  # fmt: skip
_ACTIVATIONS = (
    "Sigmoid", "Tanh", "Mish", "Exp", "Abs", "Reciprocal", "Sqrt", "Log", "Erf", "Softplus",
    "Sin", "Cos",
)  # fmt: skip
_EXACT_FUNCTIONS = {
    "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sign": np.sign, "Not": np.logical_not,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "BitwiseNot": np.invert,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
}  # fmt: skip
_INEXACT_FUNCTIONS = {
    "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos,
    "Atan": np.arctan, "Sinh": np.sinh, "Cosh": np.cosh, "Asinh": np.arcsinh, "Acosh": np.arccosh,
    "Atanh": np.arctanh, "Expm1": np.expm1, "Log1p": np.log1p,
}  # fmt: skip
_TESTS = {
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "IsNaN": np.isnan,
}  # fmt: skip
_POWERS = {2.0: "square", 0.5: "sqrt", -1.0: "reciprocal"}


def _folding(mode: str) -> Callable[..., Value]:
    return lambda *inputs: functools.reduce(functools.partial(binary, mode), inputs)


def _activating(kind: str) -> Callable[..., Value]:
    return lambda x: activate(x, kind)


def _mapping(function: Any, dtype: Any = None) -> Callable[..., Value]:
    return lambda *inputs: mapped(function.__name__, function, *inputs, dtype=dtype)


def _approximating(function: np.ufunc) -> Callable[[Value], Value]:
    """On a contiguous copy, since NumPy's functions round otherwise on other strides."""

    def in_place(x: Array) -> Any:
        return function(y := np.array(x, order="C"), y)

    return lambda x: mapped(function.__name__, in_place, x, temporaries=0)


for _name, _mode in _ARITHMETIC.items():
    operator(_name)(_folding(_mode))
for _name in _ACTIVATIONS:
    operator(_name)(_activating(_name.lower()))
for _name, _function in _EXACT_FUNCTIONS.items():
    operator(_name)(_mapping(_function))
for _name, _function in _INEXACT_FUNCTIONS.items():
    operator(_name)(_approximating(_function))
for _name, _test in _TESTS.items():
    operator(_name)(_mapping(_test, bool))


@operator("Mean")
def _mean(*inputs: Value) -> Value:
    return divide(functools.reduce(add, inputs), len(inputs))


@operator("Neg")
def _negate(x: Value) -> Value:
    return multiply(x, -1)


def _raised(x: Array, y: Array) -> Any:
    x, y = np.asarray(x, order="C"), np.asarray(y, order="C")
    if "f" in (x.dtype.kind, y.dtype.kind):
        return np.power(x, y).astype(x.dtype, copy=False)
    # To a negative power, only 1 and -1 leave a whole part.
    powers = np.power(x.astype(np.int64), np.where(y < 0, y % 2, y).astype(np.int64))
    return np.where((y < 0) & (abs(x) != 1), 0, powers).astype(x.dtype)


@operator("Pow")
def _power(x: Value, y: Value) -> Value:
    exponent, dtype = scalar(y), x.dtype
    if exponent is not None and dtype.kind == "f":
        return expand(activate(x, _POWERS.get(exponent, "power"), slope=exponent), y.shape)
    wide = 2 if dtype.kind == "f" else 32 // dtype.itemsize
    return mapped("power", _raised, x, y, dtype=dtype, temporaries=wide)


@operator("Mod")
def _remainder(a: Value, b: Value, *, fmod: int) -> Value:
    if not fmod and isinstance(a.formula, np.ndarray) and b.data is not None and b.data.all():
        return sizes_constant(a.formula % b.data.astype(object), a.dtype)
    return mapped("remainder", np.fmod if fmod else np.mod, a, b)


@operator("BitShift", direction=("LEFT", "RIGHT"))
def _shift(x: Value, y: Value, *, direction: str) -> Value:
    return mapped("shift", np.left_shift if direction == "LEFT" else np.right_shift, x, y)


@operator("BitCast", to=ELEMENTS.keys() - {16})
def _reinterpret(x: Value, *, to: int) -> Value:
    name, dtype = ELEMENTS[to]
    stored = np.dtype(np.float16) if name == "float16" else dtype
    if stored.itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"the bits of {x.dtype}, or of a widened type, are not a {name}")
    return mapped("bit cast", lambda x: x.view(stored).astype(dtype), x, dtype=dtype)


operator("Where")(where)


@operator("IsInf")
def _is_infinite(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    wanted = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)
    return mapped("isinf", lambda x: np.isin(x, wanted), x, dtype=bool)


def _as_float16(x: Array) -> Array:
    return x.astype(np.float16).astype(FLOAT32)


def _as_bfloat16(x: Array) -> Array:
    """The upper half of its bits, with ties to even."""
    bits = np.asarray(x).view(np.uint32)
    kept = (bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) & ~np.uint32(0xFFFF)
    return np.where(np.isnan(x), x, kept.view(FLOAT32))


HALVES = {10: _as_float16, 16: _as_bfloat16}


@operator("Cast", to=ELEMENTS)
def _cast(x: Value, *, to: int, through: int = 0, saturate: int = 1, round_mode: str = "") -> Value:
    """`through` is ours: the half type that a Cast just before has named. Such types are computed
    in float32, but a cast there and straight back is meant to round. The last two attributes apply
    only to 8-bit floats."""
    if through:
        x = mapped(ELEMENTS[through][0], HALVES[through], x, temporaries=4)
    dtype = ELEMENTS[to][1]
    return as_floats(x) if dtype == FLOAT32 else cast(x, dtype)


@operator("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "") -> Value:
    return cast(x, like.dtype)


@operator("Relu")
def _relu(x: Value) -> Value:
    return activate(x, "clip", "relu", low=0.0) if x.dtype.kind == "f" else binary("maximum", x, 0)


@operator("Clip")
def _clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    least = -math.inf if low is None else scalar(low)
    most = math.inf if high is None else scalar(high)
    if least is not None and most is not None and least <= most and x.dtype.kind == "f":
        return activate(x, "clip", low=least, high=most)
    x = x if low is None else binary("maximum", x, low)
    return x if high is None else binary("minimum", x, high)


@operator("LeakyRelu")
def _leaky_relu(x: Value, *, alpha: float) -> Value:
    return activate(x, "leaky_relu", slope=alpha)


@operator("PRelu")
def _prelu(x: Value, slope: Value) -> Value:
    if broadcast([x.shape, slope.shape]) != x.shape:
        raise GeometryError(f"slopes of shape {slope.shape} do not fit {x.shape}")
    return Value(PRelu(), (x, cast(slope, x.dtype)), x.shape, x.dtype)


@operator("Elu")
def _elu(x: Value, *, alpha: float) -> Value:
    return activate(x, "elu", slope=alpha)


@operator("Selu")
def _selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return multiply(_elu(x, alpha=alpha), gamma)


@operator("Celu")
def _celu(x: Value, *, alpha: float) -> Value:
    def function(x: Array) -> Array:
        return np.where(x < 0, alpha * np.expm1(np.divide(x, alpha, order="C")), x)

    if alpha <= 0:  # then x / alpha has the other sign
        return mapped("celu", function, x)
    return multiply(_elu(divide(x, alpha), alpha=1.0), alpha)


@operator("Gelu", approximate=("none", "tanh"))
def _gelu(x: Value, *, approximate: str) -> Value:
    return activate(x, "gelu_tanh" if approximate == "tanh" else "gelu")


@operator("HardSigmoid")
def _hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return activate(x, "hard_sigmoid", slope=alpha, offset=beta)


@operator("HardSwish")
def _hard_swish(x: Value) -> Value:
    return activate(x, "hard_swish", slope=1 / 6, offset=0.5)


@operator("Swish")
def _swish(x: Value, *, alpha: float) -> Value:
    return multiply(x, activate(multiply(x, alpha), "sigmoid"))


@operator("Softsign")
def _softsign(x: Value) -> Value:
    return divide(x, add(activate(x, "abs"), 1))


@operator("ThresholdedRelu")
def _thresholded_relu(x: Value, *, alpha: float) -> Value:
    return mapped("thresholded relu", lambda x: np.where(x > alpha, x, x.dtype.type(0)), x)


@operator("Identity")
def _identity(x: Value) -> Value:
    return x


@operator("Dropout")
def _dropout(
    x: Value, ratio: Value | float | None = None, training: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    trains = training is not None and known(training).any()
    if trains and (not isinstance(ratio, Value) or known(ratio).any()):
        raise UnsupportedError("dropout in training mode is random; export the model for inference")
    return x, expand(constant(True), x.shape)
