"""Recognising what exporters spell out: activations, normalisations and shuffles."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from rowband._graph import images
from rowband._graph.axes import padded
from rowband._graph.ops.elementwise import (
    Activate,
    Binary,
    Cast,
    Mapped,
    add,
    binary,
    divide,
    multiply,
)
from rowband._graph.ops.integer_products import scaled_product
from rowband._graph.ops.movement import (
    Concat,
    Reshape,
    Span,
    Transpose,
    concatenate,
    reshape,
    sliced,
    take,
)
from rowband._graph.ops.normalisation import standardise_groups
from rowband._graph.ops.reductions import Across, OnChannels, Reduce, across
from rowband._graph.values import (
    FLOAT32,
    Array,
    Bands,
    Op,
    Value,
    computed_by,
    constant,
    known,
    scalar,
)
from rowband.planner.kernels.specs import Activation
from rowband.planner.ops.resizing import Shuffle

_GATED = [
    *(Activate(Activation(kind, kind)) for kind in ("silu", "gelu", "gelu_tanh", "mish")),
    Activate(Activation("hard_swish", "hard_swish", slope=1 / 6, offset=0.5)),
]
_SAMPLES = np.concatenate(
    [np.linspace(-8, 8, 161), np.geomspace(8, 1e9, 9), -np.geomspace(8, 1e9, 9)]
)
with np.errstate(all="ignore"):
    _CURVES = np.array([op.compute(_SAMPLES) for op in _GATED])
_LONGEST_SPELLING = 10
_MOST_STACKED = 8

# Exporters round the constants. The curves differ from each other by fifty times this.
_CURVE_TOLERANCE = 3e-6 * np.maximum(abs(_SAMPLES), 1)

_Varying = Callable[[Value], list[Value]]


def _input_of(value: Value | None, kind: type[Op], label: str = "") -> Value | None:
    """The first input, if the value is made by such an operator."""
    if value is None or type(value.op) is not kind or (label and value.op.label != label):
        return None
    return value.inputs[0]


def _varying(value: Value) -> list[Value]:
    """The inputs of an elementwise function of nothing else but scalars; otherwise none."""
    if not isinstance(value.op, Activate | Binary):
        return []
    inputs = [each for each in value.inputs if scalar(each) is None]
    return inputs if all(each.shape == value.shape for each in inputs) else []


def _curve(value: Value, root: Value, varying: _Varying) -> Array | float | None:
    if value is root:
        return _SAMPLES
    if not varying(value):
        return scalar(value)
    curves = [_curve(each, root, varying) for each in value.inputs]
    return None if any(curve is None for curve in curves) else value.op.compute(*curves)


def _is_gated(value: Value, root: Value, varying: _Varying) -> bool:
    """Whether every path back from the value meets the root, within a few steps in all, and two of
    them are multiplied."""
    pending, has_gate = [value], False
    for _ in range(2 * _LONGEST_SPELLING):
        each = pending.pop()
        if each is not root:
            if not (inputs := varying(each)):
                return False
            pending += inputs
            has_gate = has_gate or (len(inputs) == 2 and each.op.label == "multiply")
        if not pending:
            return has_gate
    return False


def _gated_activation(value: Value) -> Value | None:
    """However it is spelled, it is a function of one tensor, and has the curve of a known one."""
    level, seen, varying = [value], set[Value](), functools.cache(_varying)
    for _ in range(_LONGEST_SPELLING):
        inputs = [each for later in level for each in varying(later)]
        # Both paths from the gate must have come to it.
        for root in (x for x in dict.fromkeys(inputs) if x in seen or inputs.count(x) > 1):
            if (
                _is_gated(value, root, varying)
                and (curve := _curve(value, root, varying)) is not None
            ):
                for place in np.flatnonzero((abs(curve - _CURVES) <= _CURVE_TOLERANCE).all(1)):
                    return Value(_GATED[place], (root,), root.shape, root.dtype)
        seen.update(inputs)
        if not (level := list(dict.fromkeys(inputs))):
            break
    return None


def _centring(value: Value | None) -> tuple[Value, tuple[int, ...]] | None:
    """The tensor whose mean over these axes was taken off it."""
    x = _input_of(value, Binary, "subtract")
    if value is None or x is None or _input_of(value.inputs[1], Reduce, "mean") is not x:
        return None
    mean: Any = value.inputs[1]
    return x, mean.op.axes


def _squared(value: Value | None) -> Value | None:
    x = _input_of(value, Binary, "multiply")
    return x if value and x and x is value.inputs[1] else _input_of(value, Activate, "square")


def _layer_norm(value: Value) -> Value | None:
    """The variance may come from a centring of its own."""
    centred, deviation = value.inputs
    spread = _input_of(deviation, Activate, "sqrt")
    variance: Any = _input_of(spread, Binary, "add")
    centring = _centring(_squared(_input_of(variance, Reduce, "mean")))
    if centring is None or centring != _centring(centred):
        return None
    assert spread is not None
    (x, axes), epsilon = centring, scalar(spread.inputs[1])
    if epsilon is None or axes != variance.op.axes or len(axes) > 1 or x.shape != value.shape:
        return None
    if axes == (2,) and [type(size) is int for size in x.shape[1:]] == [True, False]:
        return None  # an instance norm of signals, whose length must not go to the channels
    return across(x, "standardise", axes[0], epsilon)


def _gated_residual(value: Value) -> Value | None:
    """x + x * gate passes over x once as x * (1 + gate), if the gate is the smaller."""
    for x, product in (value.inputs, value.inputs[::-1]):
        if (
            _input_of(product, Binary, "multiply")
            and x in product.inputs
            and x.shape == value.shape
        ):
            gate = product.inputs[product.inputs[0] is x]
            if gate.size < x.size:
                return multiply(x, add(gate, 1))
    return None


def _stacked_sum(value: Value) -> Value | None:
    """A few tensors that are stacked only to be added."""
    op: Any = value.op
    stack: Any = value.inputs[0]
    if type(op) is not Reduce or type(stack.op) is not Concat or op.axes != (stack.op.axis,):
        return None
    if not 1 < len(stack.inputs) <= _MOST_STACKED or any(
        x.shape != value.shape for x in stack.inputs
    ):
        return None
    total = functools.reduce(add, stack.inputs)
    return total if op.mode == "sum" else divide(total, len(stack.inputs))


def _group_norm(value: Value) -> Value | None:
    """Groups that are standardised as the rows of a reshaped image."""
    rows: Any = value.inputs[0]
    steps = []
    while (
        type(rows.op) is Binary and rows.op.mode in ("add", "multiply") and rows.inputs[1].is_fixed
    ):
        steps.append(rows)
        rows = rows.inputs[0]
    x = _input_of(_input_of(rows, Across, "standardise"), Reshape)
    if x is None or x.rank not in (3, 4, 5) or rows.rank != 3 or x.shape != value.shape:
        return None
    (batch, groups, _), channels, ones = rows.shape, x.shape[1], (1,) * (x.rank - 2)
    if rows.op.axis != 2 or batch != x.shape[0] or channels % groups:
        return None
    if any(padded(step.inputs[1].shape, 3) not in ((1, 1, 1), (1, groups, 1)) for step in steps):
        return None
    y = standardise_groups(x, int(groups), rows.op.epsilon)
    for step in reversed(steps):
        numbers = np.broadcast_to(known(step.inputs[1]).ravel(), int(groups))
        y = binary(
            step.op.mode, y, constant(numbers.repeat(int(channels // groups)).reshape(-1, *ones))
        )
    return y


def _shuffle(value: Value) -> Value | None:
    """An image that is reshaped, transposed and reshaped into an image."""
    moved: Any = value.inputs[0]
    blocks = _input_of(moved, Transpose)
    x = _input_of(blocks, Reshape)
    if blocks is None or x is None or not x.rank == value.rank == 4:
        return None
    (batch, channels, height, width), order = x.shape, moved.op.order
    if order[0] or blocks.rank not in (5, 6) or not batch == blocks.shape[0] == value.shape[0]:
        return None
    r = value.shape[2] // height
    if blocks.shape[-2:] == (height, width) and value.shape[2:] == (height * r, width * r):
        places = np.arange(int(channels)).reshape(blocks.shape[1:-2])
        if order == (0, 2, 1, 3, 4) and r == 1:
            return take(x, places.T.ravel(), 1)
        if order[2::2] == (4, 5) and moved.shape[3::2] == (r, r):
            x = take(x, places.transpose([axis - 1 for axis in order[1::2]]).ravel(), 1)
            return images.applied(Shuffle(int(r)), x)
    r, (rows, columns) = blocks.shape[3], value.shape[2:]
    if order[4:] == (2, 4) and blocks.shape[1:] == (channels, rows, r, columns, r) and r <= 4:
        if rows * r != height:
            return None
        starts = itertools.product(range(r := int(r)), repeat=2)
        phases = [sliced(x, {2: Span(i, rows, r), 3: Span(j, columns, r)}) for i, j in starts]
        places = np.arange(r * r * int(channels)).reshape(r, r, -1)
        places = places.transpose([(3, 5, 1).index(axis) for axis in order[1:4]])
        return take(concatenate(phases, 1), places.ravel(), 1)
    return None


class _AsChannels(OnChannels):
    """Its input, whose last axis is to lie along the channels, as a product's would."""

    is_view = True

    def compute(self, *arrays: Any) -> Any:
        return arrays[0]

    def channel_axis(self, value: Value) -> int:
        return value.rank - 1

    def image(self, value: Value, x: Value, groups: int, bands: Bands) -> Value:
        return x


def _rows_of(table: Array, indices: Array) -> Any:
    """The last is for an index that is out of range."""
    return table.take(np.where((indices >= 0) & (indices < len(table)), indices, -1), 0)


def _one_hot_product(value: Value) -> Value | None:
    """An embedding, as JAX and TensorFlow spell it: indices equal to a range, times a matrix."""
    test, matrix = _input_of(value.inputs[0], Cast), value.inputs[1].data
    if _input_of(test, Mapped, "equal") is None or matrix is None or matrix.ndim != 2:
        return None
    assert test is not None
    for indices, levels in (test.inputs, test.inputs[::-1]):
        is_range = levels.data is not None and levels.shape[-1:] == (levels.size,)
        if is_range and indices.dtype.kind == "i" and indices.shape == (*test.shape[:-1], 1):
            counts = np.array_equal(known(levels).ravel(), np.arange(len(matrix)))
            if counts and np.isfinite(matrix).all():
                table = constant(np.pad(matrix, ((0, 1), (0, 0))), FLOAT32)
                inputs = table, reshape(indices, test.shape[:-1])
                spare = {"picks": True, "temporaries": 0, "extra_bytes": 24 * indices.size}
                rows = computed_by("gather", _rows_of, inputs, value.shape, FLOAT32, **spare)
                return Value(_AsChannels(), (rows,), value.shape, FLOAT32)
    return None


# By the label of the operator that ends the pattern.
_PATTERNS: dict[str, tuple[Callable[[Value], Value | None], ...]] = {
    "reshape": (_shuffle, _group_norm),
    "sum": (_stacked_sum,),
    "mean": (_stacked_sum,),
    "product": (_one_hot_product,),
    "add": (_gated_residual,),
    "divide": (_layer_norm, _gated_activation),
    "multiply": (scaled_product, _gated_activation),
}


def fused(value: Value) -> Value | None:
    """A cheaper way to the same value."""
    patterns = _PATTERNS.get(value.op.label, ()) if value.dtype == FLOAT32 else ()
    return next(filter(None, (pattern(value) for pattern in patterns)), None)
