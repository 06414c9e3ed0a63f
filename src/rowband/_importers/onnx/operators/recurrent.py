"""RNN, LSTM and GRU, as one layer of our own with the gates in torch's order."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.ops.elementwise import cast, mapped
from rowband._graph.ops.movement import Item, expand, reshape, transpose
from rowband._graph.ops.recurrence import Recurrence
from rowband._graph.values import FLOAT32, Array, Value, constant, known
from rowband._importers.onnx.registry import operator
from rowband._recurrent.cells import GRU, LSTM, RNN
from rowband._recurrent.layer import Recurrent
from rowband.machine.errors import GeometryError
from rowband.planner.sizes import derived

_DIRECTIONS = ("forward", "reverse", "bidirectional")

# ONNX's place for each of our gates. It has i, o, f, c and z, r, h.
_GATES: dict[type[Recurrent], list[int]] = {LSTM: [0, 2, 3, 1], GRU: [1, 0, 2], RNN: [0]}
_PEEPHOLES = [0, 2, 1]


def _layer(kind: type[Recurrent], options: dict[str, Any], *weights: Any) -> Recurrent:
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
    return kind.from_state_dict(named, **options)


def _is_zero(state: Value) -> bool:
    return state.is_fixed and not derived(lambda array: int(array.any()), state.contents)


def _each_way(*names: str) -> list[tuple[str, ...]]:
    return [spelled * ways for ways in (1, 2) for spelled in (names, tuple(map(str.lower, names)))]


def _recur(
    kind: type[Recurrent],
    x: Value,
    weights: tuple[Value, Value, Value | None, Value | None],
    lengths: Value | None,
    firsts: Sequence[Value | None],
    direction: str,
    layout: int,
    **options: Any,
) -> list[Value]:
    swap = (1, 0, 2) if layout else (0, 1, 2)
    (w, r, *_), dtype, x = weights, x.dtype, transpose(cast(x, FLOAT32), swap)
    (steps, samples, features), hidden = x.shape, r.shape[2]
    ways = 2 if direction == "bidirectional" else 1
    rows, state = len(_GATES[kind]) * hidden, (ways, samples, hidden)
    if (w.shape, r.shape) != ((ways, rows, features), (ways, rows, hidden)):
        raise GeometryError(f"W {w.shape} and R {r.shape} do not suit a {direction} X {x.shape}")
    for name, each, size in zip("BP", weights[2:], (2 * rows, 3 * hidden), strict=True):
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
    options["reverse"] = direction == "reverse"
    op = Recurrence(
        functools.partial(_layer, kind, options),
        [known(each) if each else None for each in weights],
        (kind, *options.items()),
        lengths is not None,
    )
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


@operator(
    "LSTM",
    direction=_DIRECTIONS,
    activations=_each_way("Sigmoid", "Tanh", "Tanh"),
    input_forget=(0,),
)
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    p: Value | None = None,
    *,
    direction: str,
    input_forget: int,
    activations: Sequence[str] = (),
    clip: float | None = None,
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    return _recur(LSTM, x, (w, r, b, p), lengths, [h, c], direction, layout, clip=clip)


@operator("GRU", direction=_DIRECTIONS, activations=_each_way("Sigmoid", "Tanh"))
def _gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    direction: str,
    linear_before_reset: int,
    activations: Sequence[str] = (),
    clip: float | None = None,
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    options = {"clip": clip, "reset_after": bool(linear_before_reset)}
    return _recur(GRU, x, (w, r, b, None), lengths, [h], direction, layout, **options)


@operator("RNN", direction=_DIRECTIONS, activations=_each_way("Tanh") + _each_way("Relu"))
def _rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    direction: str,
    activations: Sequence[str],
    clip: float | None = None,
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    options = {"clip": clip, "nonlinearity": activations[0].lower()}
    return _recur(RNN, x, (w, r, b, None), lengths, [h], direction, layout, **options)
