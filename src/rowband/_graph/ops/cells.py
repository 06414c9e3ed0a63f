"""Recurrent cells that only ONNX has: with other activations, coupled gates or quantised weights.

The weights have ONNX's shapes, and its order of gates.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.matrices import Dense, threads_for
from rowband._graph.ops.integers import SPAN
from rowband._graph.values import FLOAT32, Array, Op, Value
from rowband._graph.weights import Store
from rowband.engine.kernel_set import recurrence_kernels
from rowband.machine.errors import UnsupportedError
from rowband.machine.records import record
from rowband.planner.kernels.specs import INTEGERS, MOST_INTEGER_TERMS
from rowband.planner.requests import Conditions
from rowband.planner.wholes import WholePlan

# Each with the defaults of the numbers that it takes, in the order of engine/recurrent/stepped.pxd.
ACTIVATIONS: dict[str, tuple[float, ...]] = {
    "relu": (),
    "tanh": (),
    "sigmoid": (),
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
    "softsign": (),
    "softplus": (),
}

_STEP_SECONDS = 1e-6  # beside the products

_Product = Callable[[Array, int], Array]  # from rows and threads


class Cell(NamedTuple):
    kind: str  # "LSTM", "GRU" or "RNN"
    direction: str
    activations: tuple[tuple[Any, ...], ...]  # for each way in turn: names, with their numbers
    clip: float | None
    reset_after: bool = False
    couples_gates: bool = False  # it forgets what it does not let in


def _whole_numbers(weight: Array, zero: Array) -> Array:
    if len(weight) > MOST_INTEGER_TERMS:
        raise UnsupportedError(f"a quantised cell may have {MOST_INTEGER_TERMS:,} inputs")
    return np.subtract(weight, zero, dtype=FLOAT32)


class _QuantisedDense:
    """Its input is quantised to 8 bits at each call, and the integer sums are exact."""

    def __init__(self, weight: Array, scale: Array, zero: Array) -> None:
        self._dense, self._scale = Dense(_whole_numbers(weight, zero), arithmetic=INTEGERS), scale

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
        w, r, b, peepholes, *quantisation = own
        hidden, count = r.shape[1], len(cell.activations) // len(weights[0])
        functions = [
            (list(ACTIVATIONS).index(name), *numbers, 0, 0)[:3]
            for name, *numbers in cell.activations[way * count : (way + 1) * count]
        ]
        bias = np.zeros((2, len(r)), FLOAT32) if b is None else b.astype(FLOAT32).reshape(2, -1)
        self.hidden, self.bias, kernels = hidden, bias.sum(0), recurrence_kernels()
        self.input: _Product
        candidate = candidate_bias = scales = None
        if quantisation:
            self.input, (scale, zero) = _QuantisedDense(w.T, *quantisation[:2]), quantisation[2:]
            recurrent = kernels.Matrix(_whole_numbers(r.T, zero), INTEGERS)
            scales = np.full(len(r), scale, FLOAT32)
        else:
            self.input, r = Dense(w.T), np.array(r, FLOAT32)
            if cell.kind == "GRU":
                r, candidate = r[: 2 * hidden], kernels.Matrix(r[2 * hidden :].T)
                self.bias[2 * hidden :], candidate_bias = bias[:, 2 * hidden :]
            recurrent = kernels.Matrix(r.T)
        peepholes = None if peepholes is None else np.array(peepholes, FLOAT32)
        self._cell = kernels.SteppedCell(
            cell, functions, recurrent, candidate, candidate_bias, peepholes, scales
        )

    def run(
        self, x: Array, y: Array, states: Array, lengths: Any, reverse: bool, threads: int
    ) -> None:
        """The states are updated in place."""
        sums = self.input(x, threads)
        sums += self.bias
        if sums.size:
            parts = threads_for(x.shape[1], self.hidden, len(self.bias), threads)
            self._cell.run(sums, y, states, lengths, reverse, parts)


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
            lengths = None if lengths is None else np.array(lengths, np.int64)
            states = np.zeros((count, len(ways), x.shape[1], hidden), FLOAT32)
            states[: len(firsts)] = firsts or 0
            y = np.empty((*x.shape[:2], len(ways), hidden), FLOAT32)
            for place, way in enumerate(ways):
                reverse = place > 0 or self.cell.direction == "reverse"
                way.run(x, y[:, :, place], states[:, place], lengths, reverse, threads)
            return y.reshape(*x.shape[:2], len(ways) * hidden), *states

        return recur
