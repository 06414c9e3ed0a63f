"""RNN, LSTM and GRU, as one layer of our own with the gates in torch's order."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.ops.cells import ACTIVATIONS, Cell, Stepped
from rowband._graph.ops.elementwise import cast, mapped
from rowband._graph.ops.movement import Item, expand, reshape, transpose
from rowband._graph.ops.recurrence import Recurrence
from rowband._graph.values import FLOAT32, Array, Op, Value, constant, known
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import GeometryError
from rowband.planner.sizes import derived

_DIRECTIONS = ("forward", "reverse", "bidirectional")

# ONNX's place for each of our gates. It has i, o, f, c and z, r, h.
_GATES: dict[str, list[int]] = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
_PEEPHOLES = [0, 2, 1]
_USUAL: dict[str, tuple[str, ...]] = {
    "LSTM": ("sigmoid", "tanh", "tanh"),
    "GRU": ("sigmoid", "tanh"),
    "RNN": ("tanh",),
}


def _layer(kind: str, options: dict[str, Any], *weights: Any) -> Any:
    from rowband._recurrent import cells  # which most models never need

    def ordered(stack: Array, order: Sequence[int]) -> Array:
        return stack.reshape(len(order), -1, *stack.shape[1:])[order].reshape(stack.shape)

    (w, r, b, p), gates, named = weights, _GATES[kind], dict[str, Array]()
    for way, suffix in zip(range(len(w)), ("_l0", "_l0_reverse"), strict=False):
        stacks = {"weight_ih": w[way], "weight_hh": r[way]}
        if b is not None:
            stacks["bias_ih"], stacks["bias_hh"] = b[way].reshape(2, -1)
        named |= {name + suffix: ordered(stack, gates) for name, stack in stacks.items()}
        if p is not None:
            named[f"weight_peephole{suffix}"] = ordered(p[way], _PEEPHOLES)
    return getattr(cells, kind).from_state_dict(named, **options)


def _is_zero(state: Value) -> bool:
    return state.is_fixed and not derived(lambda array: int(array.any()), state.contents)


class _Activations:
    def __contains__(self, names: Any) -> bool:
        return all(name.lower() in ACTIVATIONS for name in names)


def _activations(kind: str, direction: str, given: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
    """Each with its numbers, which those that take any draw in turn from the two lists."""
    count = len(_USUAL[kind]) * (2 if direction == "bidirectional" else 1)
    names, supplies = given[0] or _USUAL[kind] * 2, [iter(numbers) for numbers in given[1:]]
    if len(names) < count:
        raise GeometryError(f"it needs {count} activations, not {names}")
    return tuple(
        (name, *map(next, supplies, ACTIVATIONS[name])) for name in map(str.lower, names[:count])
    )


def _recurrence(kind: str, weights: Sequence[Any], cell: Cell, lengths: bool) -> Op:
    names = tuple(name for name, *_ in cell.activations)
    usual = names == (_USUAL[kind] * 2)[: len(names)] or (kind == "RNN" and set(names) == {"relu"})
    if not usual or cell.couples_gates or len(weights) > 4:
        return Stepped(cell, weights, lengths)
    options: dict[str, Any] = {"clip": cell.clip, "reverse": cell.direction == "reverse"}
    if kind != "LSTM":
        options |= (
            {"nonlinearity": names[0]} if kind == "RNN" else {"reset_after": cell.reset_after}
        )
    layer = functools.partial(_layer, kind, options)
    return Recurrence(layer, weights, (kind, *options.items()), lengths)


def _recur(
    kind: str,
    x: Value,
    weights: Sequence[Any],
    lengths: Value | None,
    firsts: Sequence[Value | None],
    cell: Cell,
    layout: int,
) -> list[Value]:
    """The weights are W, R, B and P; and then the scales and zero points of a quantised W and R."""
    direction = cell.direction
    swap = (1, 0, 2) if layout else (0, 1, 2)
    (w, r, *_), dtype, x = weights, x.dtype, transpose(cast(x, FLOAT32), swap)
    (steps, samples, features), hidden = x.shape, r.shape[2]
    ways = 2 if direction == "bidirectional" else 1
    rows, state = len(_GATES[kind]) * hidden, (ways, samples, hidden)
    if (w.shape, r.shape) != ((ways, rows, features), (ways, rows, hidden)):
        raise GeometryError(f"W {w.shape} and R {r.shape} do not suit a {direction} X {x.shape}")
    if not features or not hidden:
        raise GeometryError(f"W {w.shape} must have inputs and hidden units")
    for name, each, size in zip("BP", weights[2:4], (2 * rows, 3 * hidden), strict=True):
        if each and each.shape != (ways, size):
            raise GeometryError(f"{name} has shape {each.shape}, not {(ways, size)}")
    zeros = expand(constant(0, FLOAT32), state)
    states = [transpose(cast(first, FLOAT32), swap) if first else zeros for first in firsts]
    if any(each.shape != state for each in states):
        raise GeometryError(f"the states are {[each.shape for each in states]}, not {state}")
    if lengths and lengths.shape != (samples,):
        raise GeometryError(f"sequence_lens has shape {lengths.shape}, for {samples} sequences")
    given = not all(_is_zero(first) for first in firsts if first)
    inputs = x, *states * given, *filter(None, [lengths])
    arrays = [known(each) if each else None for each in weights]
    op = _recurrence(kind, arrays, cell, lengths is not None)
    shapes = [(steps, samples, ways * hidden), *[state] * len(firsts)]
    results = Value(op, inputs, (sum(map(math.prod, shapes)),), FLOAT32)
    y, *lasts = (Value(Item(i), (results,), shape, FLOAT32) for i, shape in enumerate(shapes))
    # As in ONNX Runtime, an empty sequence ends with a state of zeros.
    if not steps:
        lasts = [zeros] * len(lasts)
    elif lengths:
        counts = reshape(lengths, (samples, 1))
        lasts = [
            mapped("where", lambda n, h: np.where(n, h, np.float32(0)), counts, h) for h in lasts
        ]
    y = reshape(y, (steps, samples, ways, hidden))
    outputs = (
        transpose(y, (1, 0, 2, 3) if layout else (0, 2, 1, 3)),
        *(transpose(h, swap) for h in lasts),
    )
    return [cast(output, dtype) for output in outputs]


_CHOICES: Any = {"direction": _DIRECTIONS, "activations": _Activations()}


@operator("LSTM", "com.microsoft.DynamicQuantizeLSTM", **_CHOICES)
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    p: Value | None = None,
    *quantisation: Value,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    functions = _activations("LSTM", direction, (activations, activation_alpha, activation_beta))
    cell = Cell("LSTM", direction, functions, clip, couples_gates=bool(input_forget))
    if quantisation:
        w, r = (constant(known(each).swapaxes(1, 2)) for each in (w, r))
    return _recur("LSTM", x, (w, r, b, p, *quantisation), lengths, [h, c], cell, layout)


def _with_one_state(kind: str) -> Any:
    def apply(
        x: Value,
        w: Value,
        r: Value,
        b: Value | None = None,
        lengths: Value | None = None,
        h: Value | None = None,
        *,
        direction: str,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        hidden_size: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Value]:
        functions = _activations(kind, direction, (activations, activation_alpha, activation_beta))
        cell = Cell(kind, direction, functions, clip, bool(linear_before_reset))
        return _recur(kind, x, (w, r, b, None), lengths, [h], cell, layout)

    return apply


operator("GRU", **_CHOICES)(_with_one_state("GRU"))
operator("RNN", **_CHOICES)(_with_one_state("RNN"))
