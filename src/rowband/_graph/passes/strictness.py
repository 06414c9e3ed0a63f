"""The values that are computed as the model writes them, since their last bit matters.

Elsewhere a division by a constant becomes a product, constants are merged, and a convolution may
be transformed. That would make floor(49 / 49) zero, and the root of 1 - 255 / 255 NaN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.images import band_op
from rowband._graph.ops.elementwise import Activate, Binary, Cast, Mapped, Where
from rowband._graph.ops.movement import Move
from rowband._graph.ops.products import Product
from rowband._graph.ops.reductions import Reduce
from rowband._graph.ops.resizing import Resample
from rowband._graph.values import INPUT, Value
from rowband.planner.kernels.specs import Activation
from rowband.planner.ops import channels, elementwise, padding, pooling, resizing
from rowband.planner.ops.convolution import Filter

# These give exact results for exact inputs, as far as float32 holds them.
_PLAIN_KINDS = ("clip", "leaky_relu", "abs", "square")
_PLAIN_BAND_OPS = (
    *(channels.Concat, channels.Select, elementwise.Affine, elementwise.Arithmetic),
    *(padding.Pad, pooling.Pool, pooling.GlobalPool, resizing.Upsample),
)
_POSITIVE_KINDS = ("abs", "square", "sqrt", "exp", "sigmoid", "hard_sigmoid", "softplus")


def _activation(value: Value) -> Activation | None:
    return getattr(band_op(value) or value.op, "activation", None)


def _is_pointwise(value: Value) -> bool:
    if isinstance(value.op, Activate) or isinstance(band_op(value), elementwise.Activate):
        activation: Any = _activation(value)
        return activation.kind in _PLAIN_KINDS
    return isinstance(value.op, Binary | Cast | Move | Where)


def _is_counting(value: Value) -> bool:
    """Whether it is a convolution or a product whose weights are whole, or are none of them
    negative. Its sums then count, or keep their inputs' sign, and a model may rely on that."""
    op: Any = value.op
    if isinstance(own := band_op(value), Filter):
        weight = None if own.integers else getattr(op.parameters, "weight", None)
    else:
        weight = None if op.integers else value.inputs[1].data
    return weight is not None and all(
        (each >= 0).all() or (each == np.rint(each)).all() for each in (weight[:1], weight)
    )


def _only_averages(op: Filter, band: Any) -> bool:
    """Over the channels of a pixel, as in a group norm. No transform is used for that."""
    weight = getattr(band.parameters, "weight", None)
    if weight is None or band.parameters.bias is not None or op.activation:
        return False
    return max(weight.shape[2:]) == 1 and bool((weight >= 0).all())


def _is_never_negative(value: Value, found: set[Value]) -> bool:
    """By its form, which no rewrite changes. `found` has the earlier values of that kind.

    A clip at 0 does not count, since an input that should be 0 may come out just above."""
    op, inputs = value.op, value.inputs
    if isinstance(op, Activate):
        kind = op.activation.kind
        keeps_sign = kind in ("clip", "power", "reciprocal") and inputs[0] in found
        return kind in _POSITIVE_KINDS or op.activation.low > 0 or keeps_sign
    if isinstance(op, Binary) and op.mode == "multiply" and inputs[0] is inputs[1]:
        return True
    if isinstance(own := band_op(value), Filter) and inputs[0] in found:
        return _only_averages(own, op)
    if not isinstance(op, Binary | Cast | Move | Reduce) or op.label == "subtract":
        return False
    # A constant with no data follows from the sizes, as a count does.
    return all(x in found or x.is_fixed for x in inputs) and all(
        x.data is None or (x.data >= 0).all() for x in inputs
    )


def _has_edge(value: Value, positive: set[Value]) -> bool:
    """Whether an input's last bit can change it entirely: at a step, or at its domain's end."""
    if (activation := _activation(value)) is None:
        op = value.op
        return isinstance(op, Mapped) or (isinstance(op, Cast) and value.dtype.kind != "f")
    kind = activation.kind
    if kind in ("sqrt", "log") or (kind == "power" and activation.slope % 1):
        return value.inputs[0] not in positive
    return kind in ("numpy_function", "c_function", "sin", "cos")


def _is_plain(value: Value) -> bool:
    is_band = isinstance(band_op(value), _PLAIN_BAND_OPS)
    return is_band or isinstance(value.op, Reduce | Resample) or _is_pointwise(value)


def data_values(order: Sequence[Value]) -> set[Value]:
    """A model's inputs, as long as no layer has mixed them. They may lie far from 0, as a sensor's
    counts do, and rounding them to 16 bits would then lose their variation."""
    data = set[Value]()
    for value in order:
        if value.op is INPUT or (
            all(x in data or x.is_fixed for x in value.inputs) and _is_plain(value)
        ):
            data.add(value)
    return data


def strict_values(order: Sequence[Value]) -> set[Value]:
    """`order` has each value after its inputs.

    Strict are the plain arithmetic on a model's inputs, where data has its exact levels, such as
    black and white; and that before an edge, back to where values are rounded anyway.
    """
    raw, positive = set[Value](), set[Value]()
    for value in order:
        if value.op is INPUT or (
            _is_pointwise(value) and all(x in raw or x.is_fixed for x in value.inputs)
        ):
            raw.add(value)
        if _is_never_negative(value, positive):
            positive.add(value)
    wanted, strict = set[Value](), set[Value]()
    for value in reversed(order):
        own, has_edge = band_op(value), _has_edge(value, positive)
        if isinstance(own, Filter) or isinstance(value.op, Product):
            # A convolution's edge is its activation, which comes after its sums.
            is_strict = (has_edge or value in wanted) and _is_counting(value)
        else:
            is_strict = has_edge or (value in wanted and _is_plain(value))
        if is_strict:
            strict.add(value)
            wanted.update(value.inputs)
    return raw | strict
