"""Recognising what exporters spell out: activations, normalisations and shuffles."""

import itertools

import numpy as np

from rowband._allocation import FLOAT32
from rowband._onnx.arithmetic import (
    BINARY,
    across,
    activate,
    add,
    binary,
    divide,
    formula,
    multiply,
    padded,
    reduce,
    subtract,
)
from rowband._onnx.movement import concatenate, sliced, take
from rowband._onnx.nodes import Array
from rowband._onnx.ops_windows import convolved
from rowband._onnx.values import Value, constant, known, scalar
from rowband.engine.weights import Parameters
from rowband.planner import ops
from rowband.planner.geometry import Window

_GATED = [
    *(ops.Activation(kind, kind) for kind in ("silu", "gelu", "gelu_tanh", "mish")),
    ops.Activation("hard_swish", "hard_swish", slope=1 / 6, offset=0.5),
]
_SAMPLES = np.concatenate(
    [np.linspace(-8, 8, 161), np.geomspace(8, 1e9, 9), -np.geomspace(8, 1e9, 9)]
)
with np.errstate(all="ignore"):
    _CURVES = [formula(activation, _SAMPLES) for activation in _GATED]
_LONGEST_SPELLING = 10

# Exporters round the constants. The curves differ from each other by fifty times this.
_CURVE_TOLERANCE = 3e-6 * np.maximum(abs(_SAMPLES), 1)


def _varying(value: Value) -> list[Value]:
    """The inputs of an elementwise function of nothing else but scalars; otherwise none."""
    if value.op != "activate" and value.op not in BINARY:
        return []
    inputs = [each for each in value.inputs if scalar(each) is None]
    return inputs if all(each.shape == value.shape for each in inputs) else []


def _curve(value: Value, root: Value) -> Array | float | None:
    if value is root:
        return _SAMPLES
    if value.function is None or not _varying(value):
        return scalar(value)
    curves = [_curve(each, root) for each in value.inputs]
    return None if any(curve is None for curve in curves) else value.function(*curves)


def _gated_activation(value: Value) -> Value | None:
    """However it is spelled, it is a function of one tensor, and has the curve of a known one."""
    level, gated = [value], False
    for _ in range(_LONGEST_SPELLING):
        gated = gated or any(v.op == "multiply" and len(_varying(v)) == 2 for v in level)
        level = list(dict.fromkeys(each for v in level for each in _varying(v)))
        for root in level if gated else ():
            if not _is_short(value, root):
                continue
            curve = _curve(value, root)
            for activation, wanted in zip(_GATED, _CURVES, strict=True):
                if curve is not None and (abs(curve - wanted) <= _CURVE_TOLERANCE).all():
                    return activate(root, **activation._asdict())
    return None


def _is_short(value: Value, root: Value) -> bool:
    """Whether every path back from the value meets the root, within a few steps in all."""
    pending = [value]
    for _ in range(2 * _LONGEST_SPELLING):
        each = pending.pop()
        if each is not root:
            if not (inputs := _varying(each)):
                return False
            pending += inputs
        if not pending:
            return True
    return False


def _input_of(value: Value | None, op: str, kind: str = "") -> Value | None:
    """The first input of a primitive of that op and, for a reduction or activation, that kind."""
    if value is None or value.op != op or (kind and value.details[0] != kind):
        return None
    return value.inputs[0]


def _layer_norm(value: Value) -> Value | None:
    centred, deviation = value.inputs
    spread = _input_of(deviation, "activate", "sqrt")
    variance = _input_of(spread, "add")
    if _input_of(_input_of(variance, "reduce", "mean"), "activate", "square") is not centred:
        return None
    assert spread is not None and variance is not None
    x, epsilon, (_, axes) = (
        _input_of(centred, "subtract"),
        scalar(spread.inputs[1]),
        variance.details,
    )
    if x is None or epsilon is None or len(axes) > 1 or x.shape != value.shape:
        return None
    mean = centred.inputs[1]
    if _input_of(mean, "reduce") is not x or mean.details != variance.details:
        return None
    return across(x, "standardise", axes[0], epsilon)


def _gated_residual(value: Value) -> Value | None:
    """x + x * gate passes over x once as x * (1 + gate), if the gate is the smaller."""
    for x, product in (value.inputs, value.inputs[::-1]):
        if product.op == "multiply" and x in product.inputs and x.shape == value.shape:
            gate = product.inputs[product.inputs[0] is x]
            if gate.size < x.size:
                return multiply(x, add(gate, 1))
    return None


def _group_norm(value: Value) -> Value | None:
    """Groups are standardised as rows of a reshaped image. On bands, each channel's mean is
    averaged over its group instead."""
    rows, steps = value.inputs[0], []
    while rows.op in ("add", "multiply") and rows.inputs[1].data is not None:
        steps.append(rows)
        rows = rows.inputs[0]
    x = _input_of(_input_of(rows, "across", "standardise"), "reshape")
    if x is None or x.shape != value.shape or x.rank not in (3, 4) or rows.rank != 3:
        return None
    (images, groups, _), channels, ones = rows.shape, x.shape[1], (1,) * (x.rank - 2)
    if rows.details[1] != 2 or images != x.shape[0] or channels % groups:
        return None
    if any(padded(step.inputs[1].shape, 3) not in ((1, 1, 1), (1, groups, 1)) for step in steps):
        return None
    size = channels // groups
    averaging = np.full((channels, size, 1, 1), 1 / size, FLOAT32)

    def mean(image: Value) -> Value:
        return convolved(reduce(image, "mean", range(2, x.rank)), averaging, (Window(), Window()))

    y = subtract(x, mean(x))
    y = divide(y, activate(add(mean(activate(y, "square")), rows.details[2]), "sqrt"))
    for step in reversed(steps):
        numbers = np.broadcast_to(known(step.inputs[1]).ravel(), groups).repeat(size)
        y = binary(step.op, y, constant(numbers.reshape(-1, *ones)))
    return y


def _shuffle(value: Value) -> Value | None:
    """An image that is reshaped, transposed and reshaped into an image."""
    moved = value.inputs[0]
    blocks = _input_of(moved, "transpose")
    x = _input_of(blocks, "reshape")
    if blocks is None or x is None or not x.rank == value.rank == 4:
        return None
    (images, channels, height, width), order = x.shape, moved.details
    if order[0] or not images == blocks.shape[0] == value.shape[0] or blocks.rank not in (5, 6):
        return None
    r = value.shape[2] // height
    if blocks.shape[-2:] == (height, width) and value.shape[2:] == (height * r, width * r):
        places = np.arange(channels).reshape(blocks.shape[1:-2])
        if order == (0, 2, 1, 3, 4) and r == 1:
            return take(x, places.T.ravel(), 1)
        if order[2::2] == (4, 5) and moved.shape[3::2] == (r, r):
            x = take(x, places.transpose([axis - 1 for axis in order[1::2]]).ravel(), 1)
            return Value(
                "layer", (x,), value.shape, FLOAT32, details=(ops.Shuffle(r), Parameters())
            )
    r, made = blocks.shape[3], value.shape[2:]
    if blocks.shape[1:] == (channels, made[0], r, made[1], r) and order[4:] == (2, 4):
        if made[0] * r != height or r > 4:
            return None
        starts = itertools.product(range(r), repeat=2)
        phases = [sliced(x, {2: range(i, height, r), 3: range(j, width, r)}) for i, j in starts]
        places = np.arange(r * r * channels).reshape(r, r, channels)
        places = places.transpose([(3, 5, 1).index(axis) for axis in order[1:4]])
        return take(concatenate(phases, 1), places.ravel(), 1)
    return None


def fused(value: Value) -> Value | None:
    """A cheaper way to the same value."""
    if value.dtype != FLOAT32:
        return None
    if value.op == "reshape":
        return _shuffle(value) or _group_norm(value)
    if value.op == "add":
        return _gated_residual(value)
    if value.op == "divide":
        return _layer_norm(value) or _gated_activation(value)
    return _gated_activation(value) if value.op == "multiply" else None
