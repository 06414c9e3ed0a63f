"""RNN, LSTM and GRU, as one layer of our own with the gates in torch's order."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rowband._allocation import FLOAT32
from rowband._onnx.arithmetic import cast, mapped
from rowband._onnx.movement import reshape, transpose
from rowband._onnx.nodes import Array
from rowband._onnx.registry import operator
from rowband._onnx.values import Value, constant, known
from rowband._recurrent.cells import GRU, LSTM, RNN
from rowband._recurrent.layer import Recurrent
from rowband.machine.errors import GeometryError

_DIRECTIONS = ("forward", "reverse", "bidirectional")

# ONNX's place for each of our gates. It has i, o, f, c and z, r, h.
_GATES: dict[type[Recurrent], list[int]] = {LSTM: [0, 2, 3, 1], GRU: [1, 0, 2], RNN: [0]}
_PEEPHOLES = [0, 2, 1]


class Cell(NamedTuple):
    """The inputs are x, then the states if any is given, then the lengths if they are given."""

    kind: type[Recurrent]
    weights: tuple[Array | None, ...]  # W, R, B and P
    options: dict[str, Any]
    has_lengths: bool

    def layer(self) -> Recurrent:
        def ordered(stack: Array, order: Sequence[int]) -> Array:
            return stack.reshape(len(order), -1, *stack.shape[1:])[order].reshape(stack.shape)

        (w, r, b, p), gates, named = self.weights, _GATES[self.kind], dict[str, Array]()
        assert w is not None and r is not None
        for way, suffix in zip(range(len(w)), ("_l0", "_l0_reverse"), strict=False):
            stacks = {"weight_ih": w[way], "weight_hh": r[way]}
            if b is not None:
                stacks["bias_ih"], stacks["bias_hh"] = b[way].reshape(2, -1)
            named |= {name + suffix: ordered(stack, gates) for name, stack in stacks.items()}
            if p is not None:
                named[f"weight_peephole{suffix}"] = ordered(p[way], _PEEPHOLES)
        return self.kind.from_state_dict(named, **self.options)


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
    zeros = constant(np.broadcast_to(np.float32(0), state))
    states = [transpose(cast(first, FLOAT32), swap) if first else zeros for first in firsts]
    if any(each.shape != state for each in states):
        raise GeometryError(f"the states are {[each.shape for each in states]}, not {state}")
    if lengths and lengths.shape != (samples,):
        raise GeometryError(f"sequence_lens has shape {lengths.shape}, for {samples} sequences")
    given = any(each.data is None or each.data.any() for each in states)
    inputs = x, *states * given, *filter(None, [lengths])
    options["reverse"] = direction == "reverse"
    cell = Cell(
        kind, tuple(known(each) if each else None for each in weights), options, lengths is not None
    )
    shapes = [(steps, samples, ways * hidden), *[state] * len(firsts)]
    results = Value("recurrent", inputs, (sum(map(math.prod, shapes)),), FLOAT32, details=cell)
    y, *lasts = (Value("item", (results,), s, FLOAT32, itemgetter(i)) for i, s in enumerate(shapes))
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
