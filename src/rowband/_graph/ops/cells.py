"""Recurrent cells that the kernels lack, a step at a time: products on a kernel, gates in NumPy.

The weights have ONNX's shapes, and its order of gates.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.matrices import Dense
from rowband._graph.ops.integers import SPAN
from rowband._graph.values import FLOAT32, Array, Op, Value
from rowband._graph.weights import Store
from rowband.machine.errors import UnsupportedError
from rowband.machine.records import record
from rowband.planner.kernels.specs import INTEGERS, MOST_INTEGER_TERMS
from rowband.planner.requests import Conditions
from rowband.planner.wholes import WholePlan

# Each with the defaults of the numbers that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "leakyrelu": (lambda a, x: np.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: np.where(x > a, x, np.float32(0)), (1.0,)),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: np.minimum(np.maximum(a * x + b, 0), 1), (0.2, 0.5)),
    "elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
}

# About what NumPy takes for the gates of one step.
_STEP_SECONDS = 25e-6

_Product = Callable[[Array, int], Array]  # from rows and threads


class Cell(NamedTuple):
    kind: str  # "LSTM", "GRU" or "RNN"
    direction: str
    activations: tuple[tuple[Any, ...], ...]  # for each way in turn: names, with their numbers
    clip: float | None
    reset_after: bool = False
    couples_gates: bool = False  # it forgets what it does not let in


class _QuantisedDense:
    """Its input is quantised to 8 bits at each call, and the integer sums are exact."""

    def __init__(self, weight: Array, scale: Array, zero: Array) -> None:
        matrix = np.subtract(weight, zero, dtype=FLOAT32)
        if len(matrix) > MOST_INTEGER_TERMS:
            raise UnsupportedError(f"a quantised cell may have {MOST_INTEGER_TERMS:,} inputs")
        self._dense, self._scale = Dense(matrix, arithmetic=INTEGERS), scale

    def __call__(self, x: Array, threads: int) -> Array:
        """On the grid of `quantised_to_fit`."""
        low, high = np.minimum.reduce(x, None, initial=0), np.maximum.reduce(x, None, initial=0)
        scale = (high - low) / np.float32(SPAN) if high != low else np.float32(1)
        steps = np.divide(x, scale, np.empty_like(x))
        np.minimum(np.rint(steps, steps), SPAN - np.rint(min(-low / scale, SPAN)), out=steps)
        sums = self._dense(steps, threads)
        sums *= scale * self._scale
        return sums


class _Way:
    """The cell of one direction."""

    def __init__(self, cell: Cell, weights: Sequence[Any], way: int) -> None:
        own: list[Any] = [x if x is None else x[way] for x in weights]
        w, r, b, self.peepholes, *quantisation = own
        hidden, count = r.shape[1], len(cell.activations) // len(weights[0])
        self.cell, self.hidden = cell, hidden
        self.functions = [
            functools.partial(ACTIVATIONS[name][0], *numbers)
            for name, *numbers in cell.activations[way * count : (way + 1) * count]
        ]
        bias = np.zeros((2, len(r)), FLOAT32) if b is None else b.astype(FLOAT32).reshape(2, -1)
        self.bias = bias.sum(0)
        self.input: _Product
        self.state: _Product
        if quantisation:
            self.input = _QuantisedDense(w.T, *quantisation[:2])
            self.state = _QuantisedDense(r.T, *quantisation[2:])
        elif cell.kind == "GRU":
            self.input, self.state = Dense(w.T), Dense(r[: 2 * hidden].T)
            self.candidate = Dense(r[2 * hidden :].T, bias[1, 2 * hidden :])
            self.bias[2 * hidden :] = bias[0, 2 * hidden :]
        else:
            self.input, self.state = Dense(w.T), Dense(r.T)
        self.step = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}[cell.kind]

    def _gate(self, place: int, x: Array) -> Any:
        clip = self.cell.clip
        return self.functions[place](x if clip is None else x.clip(-clip, clip))

    def _rnn(self, x: Array, states: Sequence[Array], threads: int) -> list[Array]:
        return [self._gate(0, x + self.state(states[0], threads))]

    def _gru(self, x: Array, states: Sequence[Array], threads: int) -> list[Array]:
        (h,), n = states, self.hidden
        gates = self._gate(0, x[:, : 2 * n] + self.state(h, threads))
        kept, reset = gates[:, :n], gates[:, n:]
        if self.cell.reset_after:
            past = reset * self.candidate(h, threads)
        else:
            past = self.candidate(reset * h, threads)
        return [(1 - kept) * self._gate(1, x[:, 2 * n :] + past) + kept * h]

    def _lstm(self, x: Array, states: Sequence[Array], threads: int) -> list[Array]:
        (h, c), n = states, self.hidden
        sums = (x + self.state(h, threads)).reshape(-1, 4, n).swapaxes(0, 1)
        peepholes = None if self.peepholes is None else self.peepholes.reshape(3, 1, n)
        if peepholes is not None:
            sums[::2] += peepholes[::2] * c
        let_in, let_out, kept = self._gate(0, sums[:3])
        c = (1 - let_in if self.cell.couples_gates else kept) * c + let_in * self._gate(1, sums[3])
        if peepholes is not None:
            let_out = self._gate(0, sums[1] + peepholes[1] * c)
        return [let_out * self.functions[2](c), c]

    def run(
        self, x: Array, y: Array, states: Sequence[Array], lengths: Any, order: int, threads: int
    ) -> None:
        """The states are updated in place."""
        sums, now = self.input(x, threads), list(states)
        sums += self.bias
        for step in range(len(x))[::order]:
            new = self.step(sums[step], now, threads)
            if lengths is None:
                now, y[step] = new, new[0]
                continue
            alive = (step < lengths)[:, None]
            now = [np.where(alive, *pair) for pair in zip(new, now, strict=True)]
            y[step] = np.where(alive, now[0], 0)
        for state, last in zip(states, now, strict=True):
            state[...] = last


@record
class Stepped(Op):
    """Its inputs and results are those of a `Recurrence`."""

    cell: Cell
    weights: Sequence[Any]  # W, R, B, P; and if W and R are quantised, their scales and zero points
    has_lengths: bool
    ways: Sequence[_Way] = ()
    in_numpy = False

    def with_weights(self, store: Store) -> Op:
        def make() -> list[_Way]:
            return [_Way(self.cell, self.weights, way) for way in range(len(self.weights[0]))]

        return dataclasses.replace(self, ways=store.made_from(self.weights, self.cell, make))

    def scratch_bytes(self, value: Value) -> int:
        (steps, samples, _), rows = value.inputs[0].shape, self.weights[0].shape[1]
        copies = 3 if len(self.weights) > 4 else 1
        return 3 * value.inputs[0].size_bytes + 4 * (copies * steps + 8) * samples * int(rows)

    def plan(self, plan: WholePlan, shapes: Sequence[Sizes], under: Conditions) -> WholePlan:
        (steps, samples, _), terms = shapes[0], sum(each.size for each in self.weights[:2])
        products = samples * terms / under.machine.vectors.lanes * under.costs.fma
        return plan._replace(
            algorithm=f"{self.cell.kind} by steps",
            predicted_seconds=steps * (len(self.ways) * _STEP_SECONDS + products),
            weight_bytes=4 * terms,
        )

    def function(self, plan: WholePlan, threads: int) -> Callable[..., Any]:
        ways, hidden, count = self.ways, self.ways[0].hidden, 1 + (self.cell.kind == "LSTM")

        def recur(x: Array, *rest: Array) -> tuple[Array, ...]:
            firsts, lengths = (rest[:-1], rest[-1]) if self.has_lengths else (rest, None)
            if lengths is not None and not ((lengths >= 0) & (lengths <= len(x))).all():
                raise ValueError(f"sequence_lens must be from 0 to {len(x)}")
            states = np.zeros((count, len(ways), x.shape[1], hidden), FLOAT32)
            states[: len(firsts)] = firsts or 0
            y = np.empty((*x.shape[:2], len(ways), hidden), FLOAT32)
            for place, way in enumerate(ways):
                order = -1 if place or self.cell.direction == "reverse" else 1
                way.run(x, y[:, :, place], list(states[:, place]), lengths, order, threads)
            return y.reshape(*x.shape[:2], len(ways) * hidden), *states

        return recur
