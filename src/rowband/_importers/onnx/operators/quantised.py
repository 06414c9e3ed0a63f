"""Quantised operators: ONNX's own, and those that ONNX Runtime's quantiser writes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import activate, add, divide, multiply, where
from rowband._graph.ops.grids import quantised_to_fit
from rowband._graph.ops.integer_products import IntegerConv, integer_convolution, integer_product
from rowband._graph.ops.integers import (
    as_floats,
    dequantised,
    quantised,
    quotient,
)
from rowband._graph.ops.movement import Span, concatenate, reshape, sliced, transpose
from rowband._graph.values import Value, computed_by, constant, known
from rowband._importers.onnx.nodes import ELEMENTS
from rowband._importers.onnx.operators.windows import AUTO_PADS, on_image, windows_over
from rowband._importers.onnx.registry import function_of, operator
from rowband.machine.errors import GeometryError, UnsupportedError

_FLOATS, _INTEGERS = (0, 1, 10, 16), (0, 2, 3, 4, 5)  # ONNX's numbers of types; 0 is for none


def _reshaped(numbers: Value, shape: Sizes = ()) -> Value:
    """Folded at once, since what follows asks whether it is a constant."""
    y = reshape(numbers, shape)
    return constant(known(numbers).reshape(tuple(map(int, shape)))) if numbers.is_fixed else y


def _along(numbers: Value, x: Value, axis: int, block: int = 0) -> Value:
    """Scales or zero points, in a shape that broadcasts with the tensor."""
    if all(size == 1 for size in numbers.shape):
        return _reshaped(numbers)
    axis = x.axis(axis)
    size = x.shape[axis]
    if numbers.shape != (x.resized({axis: -(-size // block)}) if block > 0 else (size,)):
        raise GeometryError(f"{numbers.shape} numbers do not suit axis {axis} of {x.shape}")
    if block <= 0:
        return _reshaped(numbers, (size, *(1,) * (x.rank - axis - 1)))
    block = min(block, int(size))
    shape = numbers.resized({axis: numbers.shape[axis] * block})
    copies = computed_by(
        "repeat", np.repeat, [numbers], shape, numbers.dtype, arguments=(block, axis)
    )
    return sliced(copies, {axis: Span(0, size)})


def _zero(given: Value | None, x: Value, axis: int = 0, block: int = 0) -> Value:
    return constant(0, x.dtype) if given is None else _along(given, x, axis, block)


@operator(
    "QuantizeLinear", "com.microsoft.QuantizeLinear", output_dtype=_INTEGERS, precision=_FLOATS
)
def _quantise(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = zero or constant(0, ELEMENTS[output_dtype or 2][1])
    if zero.dtype.itemsize > 2:
        raise UnsupportedError(f"quantising to {zero.dtype} is not supported")
    scale, zero = (_along(each, x, axis, block_size) for each in (as_floats(scale), zero))
    return quantised(quotient(as_floats(x), scale), zero)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear", output_dtype=_FLOATS)
def _dequantise(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    return dequantised(x, _along(scale, x, axis, block_size), _zero(zero, x, axis, block_size))


operator("DynamicQuantizeLinear")(quantised_to_fit)


def _convolved(
    x: Value, weight: Value, zeros: Sequence[Value | None], bias: Value | None, **geometry: Any
) -> IntegerConv:
    auto_pad = geometry["auto_pad"]
    fields = (geometry[key] for key in ("strides", "dilations", "pads"))
    windows = on_image(windows_over(x, weight.shape[2:], *fields, auto_pad), x, auto_pad)  # type: ignore[call-arg]
    x_zero = constant(0, x.dtype) if zeros[0] is None else _reshaped(zeros[0])
    return integer_convolution(
        x, x_zero, weight, _zero(zeros[1], weight), bias, windows, geometry["group"]
    )


@operator("ConvInteger", auto_pad=AUTO_PADS)
def _conv_integer(
    x: Value,
    weight: Value,
    *zeros: Value | None,
    auto_pad: str,
    group: int,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    geometry = {"dilations": dilations, "pads": pads, "strides": strides, "group": group}
    return _convolved(x, weight, (*zeros, None, None), None, auto_pad=auto_pad, **geometry).sums()


def _requantised(sums: Value, factor: Value, scale: Value, zero: Value) -> Value:
    """The factor is rounded to float32, and so is its product with a sum, as in ONNX Runtime."""
    return quantised(multiply(as_floats(sums), divide(factor, scale)), zero)


@operator("QLinearConv", auto_pad=AUTO_PADS)
def _linear_conv(
    *inputs: Any,
    auto_pad: str,
    group: int,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    x, x_scale, x_zero, weight, w_scale, w_zero, y_scale, y_zero = inputs[:8]
    bias = inputs[8] if len(inputs) > 8 else None
    geometry = {"dilations": dilations, "pads": pads, "strides": strides, "group": group}
    sums = _convolved(x, weight, (x_zero, w_zero), bias, auto_pad=auto_pad, **geometry).floats()
    factor = multiply(_reshaped(x_scale), _along(w_scale, sums, 1))
    return _requantised(sums, factor, _reshaped(y_scale), _reshaped(y_zero))


def _of_rows(numbers: Value, matrix: Value) -> Value:
    return _along(numbers, matrix, -2) if numbers.rank < 2 else numbers


def _of_columns(numbers: Value, matrix: Value) -> Value:
    return _along(numbers, matrix, -1) if numbers.rank < 2 else numbers


@operator("MatMulInteger")
def _product(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    a_zero, b_zero = a_zero or constant(0, a.dtype), b_zero or constant(0, b.dtype)
    return integer_product(a, _of_rows(a_zero, a), b, _of_columns(b_zero, b))


@operator("QLinearMatMul")
def _linear_product(*inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    sums = _product(a, b, a_zero, b_zero)
    factor = multiply(_of_rows(a_scale, a), _of_columns(b_scale, b))
    return _requantised(sums, factor, _of_rows(y_scale, sums), _of_rows(y_zero, sums))


@operator("com.microsoft.QGemm")
def _gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = transpose(a, (1, 0)) if transA else a, transpose(b, (1, 0)) if transB else b
    sums = _product(a, b, a_zero, b_zero)
    sums = add(sums, c) if c else sums
    factor = multiply(multiply(_reshaped(a_scale), alpha), _of_columns(b_scale, b))
    if y_scale is None:
        return multiply(as_floats(sums), factor)
    return _requantised(sums, factor, _reshaped(y_scale), _zero(y_zero, a))


@operator("com.microsoft.MatMulIntegerToFloat")
def _product_to_floats(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = multiply(as_floats(_product(a, b, a_zero, b_zero)), multiply(a_scale, b_scale))
    return add(y, bias) if bias else y


@operator("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = quantised_to_fit(a)
    return _product_to_floats(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _in_floats(function: Callable[..., Value], given: Sequence[Any], count: int = 1) -> Value:
    """`given` has each input with its scale and zero point, and then the result's two."""
    inputs = [_dequantise(*given[place : place + 3]) for place in range(0, 3 * count, 3)]
    scale, zero = given[3 * count], (*given, None)[3 * count + 1]
    return _quantise(function(*inputs), scale, zero or constant(0, given[0].dtype))


@operator("com.microsoft.QLinearAdd")
def _add(*inputs: Value | None) -> Value:
    return _in_floats(add, inputs, 2)


@operator("com.microsoft.QLinearMul")
def _multiply(*inputs: Value | None) -> Value:
    return _in_floats(multiply, inputs, 2)


@operator("com.microsoft.QLinearWhere")
def _where(condition: Value, *inputs: Value | None) -> Value:
    return _in_floats(lambda a, b: where(condition, a, b), inputs, 2)


@operator("com.microsoft.QLinearConcat")
def _concat(scale: Value, zero: Value, *inputs: Value | None, axis: int) -> Value:
    given = *inputs, scale, zero
    return _in_floats(lambda *parts: concatenate(parts, axis), given, len(inputs) // 3)


@operator("com.microsoft.QLinearSigmoid")
def _sigmoid(*inputs: Value | None) -> Value:
    return _in_floats(lambda x: activate(x, "sigmoid"), inputs)


@operator("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(*inputs: Value | None, alpha: float = 0.01) -> Value:
    return _in_floats(lambda x: activate(x, "leaky_relu", slope=alpha), inputs)


@operator("com.microsoft.QLinearSoftmax")
def _softmax(*inputs: Value | None, opset: int, axis: int = -1) -> Value:
    return _in_floats(lambda x: function_of("Softmax")(x, axis=axis, opset=opset), inputs)


@operator("com.microsoft.QLinearGlobalAveragePool", channels_last=(0,))
def _global_mean(*inputs: Value | None, channels_last: int = 0) -> Value:
    return _in_floats(function_of("GlobalAveragePool"), inputs)


@operator("com.microsoft.QLinearAveragePool", auto_pad=AUTO_PADS, channels_last=(0,))
def _average_pool(
    *inputs: Value | None,
    kernel_shape: Sizes,
    auto_pad: str = "",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    geometry = {"kernel_shape": kernel_shape, "pads": pads, "strides": strides, "opset": 11}
    modes = {"auto_pad": auto_pad, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _in_floats(lambda x: function_of("AveragePool")(x, **geometry, **modes), inputs)
