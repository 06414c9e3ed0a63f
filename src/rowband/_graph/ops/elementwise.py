"""Elementwise operators: activations, arithmetic and casts."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rowband._graph import images
from rowband._graph.axes import Axes, C, Sizes, completed, padded
from rowband._graph.layouts import Layout, along, fitted, lies_in
from rowband._graph.ops.same_rank import SameRank
from rowband._graph.values import (
    FLOAT32,
    INT64,
    Array,
    Bands,
    Function,
    Placed,
    Value,
    constant,
    known,
    scalar,
)
from rowband.engine.weights import Parameters, UserActivation
from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.kernels.specs import Activation
from rowband.planner.ops import elementwise as band_ops
from rowband.planner.sizes import derived

_BINARY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
}

# On bands: the arithmetic of each test, the inputs that it takes, and whether it is then negated.
_TESTS: dict[Any, tuple[str, tuple[int, int], bool]] = {
    np.less: ("less", (0, 1), False),
    np.greater: ("less", (1, 0), False),
    np.less_equal: ("less_equal", (0, 1), False),
    np.greater_equal: ("less_equal", (1, 0), False),
    np.equal: ("equal", (0, 1), False),
    np.not_equal: ("equal", (0, 1), True),
    np.isnan: ("equal", (0, 0), True),
    np.logical_and: ("multiply", (0, 1), False),
    np.logical_or: ("maximum", (0, 1), False),
    np.logical_xor: ("equal", (0, 1), True),
}
_ROUNDINGS: dict[Any, str] = {np.floor: "floor", np.ceil: "ceil", np.rint: "round"}

# Below this, an activation that stands alone is quicker in NumPy than in a pipeline of its own.
# One whose size varies is on bands, so that no size needs another trace for it.
_LEAST_LONE_ELEMENTS = 2048


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape)


def _clip(x: Array, a: Activation) -> Any:
    return np.minimum(np.maximum(x, a.low), a.high)


def _nearest(x: Array, a: Activation) -> Any:
    return np.rint(np.minimum(np.fmax(x, a.low), a.high)) + 0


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
    "quotient": lambda x, a: x / a.slope,
    "nearest": _nearest,
    "quantise": lambda x, a: _nearest(x / a.slope, a),
    "sqrt": lambda x, _: np.sqrt(x),
    "sin": lambda x, _: np.sin(x),
    "cos": lambda x, _: np.cos(x),
    "log": lambda x, _: np.log(x),
    "erf": lambda x, _: _erf(x),
    "softplus": lambda x, _: np.logaddexp(0, x),
    "power": lambda x, a: x**a.slope,
}


@record
class Activate(SameRank):
    activation: Activation

    @property
    def label(self) -> str:
        return self.activation.kind

    def compute(self, *arrays: Any) -> Array:
        x = np.asarray(arrays[0], order="C")  # NumPy's functions round otherwise on other strides
        return np.asarray(_FORMULAS[self.activation.kind](x, self.activation), x.dtype)

    def scratch_bytes(self, value: Value) -> int:
        return 3 * value.size_bytes

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        if own is not None or (
            type(size := value.image_size) is int and size < _LEAST_LONE_ELEMENTS
        ):
            return super().wanted_axes(value, own)
        own = completed((), value.shape, batch=value.batch_axes)
        return () if own is None else [(value, own), *super().wanted_axes(value, own)]

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value:
        x = bands.image(value.inputs[0], layout)
        return images.applied(band_ops.Activate(self.activation), x, name=value.name)


def activate(x: Value, kind: str, label: str = "", **scalars: Any) -> Value:
    return Value(Activate(Activation(kind, label or kind, **scalars)), (x,), x.shape, x.dtype)


def _per_channel(value: Value, layout: Layout) -> Array | None:
    """A constant's number for each channel, or its only one, if that is all that it has."""
    own, channels = fitted(layout, value.shape), along(layout, C)
    factors = [factor for each in own for factor in each]
    if not value.is_fixed or not lies_in(factors, C) or (factors and value.data is None):
        return None
    if len(channels) == 1 or not factors:
        return known(value).ravel()
    ranks = [factor.rank for factor in factors]
    numbers = known(value).reshape([int(factor.size) for factor in factors])
    numbers = numbers.transpose(sorted(range(len(ranks)), key=ranks.__getitem__))
    numbers = numbers.reshape([int(each.size) if each.rank in ranks else 1 for each in channels])
    return np.broadcast_to(numbers, [int(each.size) for each in channels]).ravel()


def operands(
    value: Value, inputs: Sequence[Value], layout: Layout, bands: Bands, pixels: int = 0
) -> list[Value]:
    """Images in the value's layout, though the last `pixels` may be single pixels."""
    found = []
    for place, x in enumerate(inputs):
        while x.op.label == "expand" and x.inputs:
            x = x.inputs[0]
        found.append(bands.operand(x, value.name, layout, place >= len(inputs) - pixels))
    if pixels == len(inputs) and all(images.extents(x) == (1, 1, 1) for x in found):
        found[0] = bands.operand(inputs[0], value.name, layout)
    return bands.on_one_level(found)


class PRelu(SameRank):
    def compute(self, *arrays: Any) -> Any:
        x, slope = arrays
        return np.where(x < 0, x * slope, x)

    def scratch_bytes(self, value: Value) -> int:
        return 2 * value.size_bytes

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        if (slopes := _per_channel(value.inputs[1], layout)) is None:
            return None
        op, x = (
            band_ops.Activate(Activation("prelu", "prelu")),
            bands.image(value.inputs[0], layout),
        )
        parameters = Parameters(activation=UserActivation(slopes))
        return images.applied(op, x, parameters=parameters, name=value.name)


def broadcast(shapes: Sequence[Sizes]) -> Sizes:
    """As NumPy's, without its bound on the size."""
    rank, result = max(map(len, shapes)), []
    for sizes in zip(*(padded(shape, rank) for shape in shapes), strict=True):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(size != first for size in others):
            raise GeometryError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(first)
    return tuple(result)


@record
class Mapped(Function, SameRank):
    """An elementwise function of NumPy's. On bands, a truth is 1 or 0."""

    is_exact = True

    def _calls_back(self, value: Value) -> bool:
        """The engine can hand its bands to any function of one float."""
        return [value.dtype] == [x.dtype for x in value.inputs] == [FLOAT32] and value.is_large

    def _quietly(self, x: Array) -> Any:
        with np.errstate(all="ignore"):
            return self.compute(x)

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        goes = own is not None and (self.call in _ROUNDINGS or self._calls_back(value))
        return super().wanted_axes(value, own) if goes else ()

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        name, inputs = value.name, value.inputs
        if self.call in _TESTS:
            mode, order, negated = _TESTS[self.call]
            pair = operands(value, [inputs[place] for place in order], layout, bands, 1)
            image = images.applied(band_ops.Arithmetic(mode), *pair, name=name)
            return images.scaled(name, image, -1.0, 1.0, False) if negated else image
        if self.call is np.logical_not:
            return images.scaled(name, bands.image(inputs[0], layout), -1.0, 1.0, False)
        if self.call in _ROUNDINGS:
            return images.activated(name, bands.image(inputs[0], layout), _ROUNDINGS[self.call])
        if not self._calls_back(value):
            return None
        op = band_ops.Activate(Activation("numpy_function", self.name))
        parameters = Parameters(activation=UserActivation(function=self._quietly))
        return images.applied(op, bands.image(inputs[0], layout), parameters=parameters, name=name)


def mapped(
    name: str, call: Callable[..., Any], *inputs: Value, dtype: Any = None, **fields: Any
) -> Value:
    fields.setdefault("temporaries", 0 if isinstance(call, np.ufunc) else 2)
    shape = broadcast([each.shape for each in inputs])
    return Value(Mapped(name, call, **fields), inputs, shape, np.dtype(dtype or inputs[-1].dtype))


class Where(SameRank):
    is_exact = True

    def compute(self, *arrays: Any) -> Any:
        return np.where(*arrays)

    def on_sizes(self, *arrays: Array) -> Any:
        return np.where(*arrays)

    def scratch_bytes(self, value: Value) -> int:
        return 2 * value.size_bytes

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        return ()

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value:
        three = operands(value, value.inputs, layout, bands)
        return images.applied(band_ops.Where(), *three, name=value.name)


def where(condition: Value, a: Value, b: Value) -> Value:
    inputs = condition, a, cast(b, a.dtype)
    return Value(Where(), inputs, broadcast([each.shape for each in inputs]), a.dtype)


def _divide_integers(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _divide_sizes(a: int, b: int) -> int:
    """Towards zero."""
    return b and (a // b if (a < 0) == (b < 0) else -(-a // b))


_ON_SIZES: dict[str, Any] = {
    **_BINARY,
    "divide": np.frompyfunc(_divide_sizes, 2, 1),
    "maximum": np.frompyfunc(functools.partial(derived, max), 2, 1),
    "minimum": np.frompyfunc(functools.partial(derived, min), 2, 1),
}


@record
class Binary(SameRank):
    mode: str
    truncates: bool = False  # a division of integers
    is_fused: bool = False  # it and its first input are one formula, with no rounding promised

    @property
    def label(self) -> str:
        return self.mode

    def compute(self, *arrays: Any) -> Any:
        return _divide_integers(*arrays) if self.truncates else _BINARY[self.mode](*arrays)

    def function(self, plan: Any, threads: int) -> Callable[..., Any]:
        return self.compute if self.truncates else _BINARY[self.mode]

    def on_sizes(self, *arrays: Array) -> Any:
        return _ON_SIZES[self.mode](*arrays)

    def scratch_bytes(self, value: Value) -> int:
        return 2 * value.size_bytes * self.truncates

    def _with_constant(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        mode, name, (a, b) = self.mode, value.name, value.inputs
        x, other = (b, a) if a.is_fixed else (a, b)
        numbers, bound = _per_channel(other, layout), scalar(other)
        if numbers is None or not np.isfinite(numbers).all():
            return None
        strict = value in bands.strict and not self.is_fused
        divides = (
            strict and mode == "divide" and (x is b or (abs(np.frexp(numbers)[0]) != 0.5).any())
        )
        if divides and (x is b or bound is None):
            return None
        image = bands.operand(x, name, layout)
        if divides:
            return images.activated(name, image, "quotient", slope=bound)
        if mode in ("maximum", "minimum"):
            side = "low" if mode == "maximum" else "high"
            return None if bound is None else images.activated(name, image, "clip", **{side: bound})
        if mode == "divide" and x is b:
            image = images.activated(name, image, "reciprocal")
        elif mode == "divide":
            numbers = 1 / numbers
            if not (np.isfinite(numbers) & (abs(numbers) >= np.finfo(FLOAT32).tiny)).all():
                return None
        scale, shift = {
            "add": (1.0, numbers),
            "subtract": (1.0, -numbers) if x is a else (-1.0, numbers),
        }.get(mode, (numbers, -0.0))
        return images.scaled(name, image, scale, shift, bands.uses[x] == 1 and not strict)

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value:
        if (image := self._with_constant(value, layout, bands)) is not None:
            return image
        # The engine itself spreads one pixel over an image, though it divides one by a reciprocal.
        is_quotient = self.mode == "divide" and value in bands.strict
        pair = operands(value, value.inputs, layout, bands, 1 if is_quotient else 2)
        return images.applied(band_ops.Arithmetic(self.mode), *pair, name=value.name)


def binary(mode: str, a: Value, b: Value | float) -> Value:
    b = cast(b, a.dtype) if isinstance(b, Value) else constant(b, a.dtype)
    op = Binary(mode, mode == "divide" and a.dtype.kind != "f")
    return Value(op, (a, b), broadcast([a.shape, b.shape]), a.dtype)


add, subtract, multiply, divide = (
    functools.partial(binary, mode) for mode in ("add", "subtract", "multiply", "divide")
)


def multiply_add(x: Value, scale: Value, shift: Value) -> Value:
    total = add(multiply(x, scale), shift)
    total.op = Binary("add", is_fused=True)
    return total


@record
class Cast(SameRank):
    dtype: np.dtype[Any]
    is_exact = True

    def compute(self, *arrays: Any) -> Any:
        return arrays[0].astype(self.dtype)

    def on_sizes(self, *arrays: Array) -> Any:
        (sizes,) = arrays
        fits = self.dtype == INT64 or all(-(2**31) <= size < 2**31 for size in sizes.flat)
        return sizes if fits else None

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        return ()

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        return super().on_bands(value, bands) if value.inputs[0] in bands.placed else None

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        (x,), dtype = value.inputs, self.dtype
        if dtype.kind == "u" and dtype.itemsize > 2 and x.dtype.kind == "i":
            return None  # a negative number wraps round to one that float32 cannot hold
        if dtype.kind == "b":
            test = mapped("cast", np.not_equal, x, constant(0, FLOAT32), dtype=bool)
            test.name = value.name
            return Mapped("cast", np.not_equal).image(test, layout, bands)
        image = bands.image(x, layout)
        if dtype.kind == "f" or np.can_cast(x.dtype, dtype):
            return image
        limits = np.iinfo(dtype)
        bounds = {"low": limits.min, "high": limits.max + 1} if dtype.itemsize <= 2 else {}
        return images.activated(value.name, image, "truncate", **bounds)

    def read_through(self, value: Value, axes: Axes) -> tuple[Value, Axes]:
        """The engine reads any real type, as float32."""
        (x,) = value.inputs
        keeps_values = self.dtype == FLOAT32 or np.can_cast(x.dtype, self.dtype)
        return x if keeps_values else value, axes


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else Value(Cast(np.dtype(dtype)), (x,), x.shape, np.dtype(dtype))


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
