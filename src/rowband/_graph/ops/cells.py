"""Recurrent cells that only ONNX has: with other activations, coupled gates or quantised weights.

The weights have ONNX's shapes, and its order of gates.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.matrices import plain, threads_for
from rowband._graph.values import FLOAT32, Array, Op, Value
from rowband._graph.weights import Store
from rowband.engine.kernel_set import recurrence_kernels
from rowband.engine.weights import with_last_vector, within_bytes
from rowband.machine.errors import UnsupportedError
from rowband.machine.limits import this_isa
from rowband.machine.records import record
from rowband.planner.geometry import ceil_div
from rowband.planner.kernels.specs import BYTES, FLOATS, INTEGERS, MOST_INTEGER_TERMS
from rowband.planner.requests import Conditions
from rowband.planner.wholes import WholePlan

# Each with the defaults of the numbers that it takes.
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


class Cell(NamedTuple):
    kind: str  # "LSTM", "GRU" or "RNN"
    direction: str
    activations: tuple[tuple[Any, ...], ...]  # for each way in turn: names, with their numbers
    clip: float | None
    reset_after: bool = False
    couples_gates: bool = False  # it forgets what it does not let in


class _Factor(NamedTuple):
    """As in engine/recurrent/quantised.pxd."""

    matrix: Any
    depth: int
    arithmetic: int = FLOATS
    scales: Any = None
    totals: Any = None
    offsets: Any = None


def _in_floats(rows: Array) -> _Factor:
    return _Factor(recurrence_kernels().Matrix(plain(rows).T), rows.shape[1])


def _in_words(rows: Array, scale: Array, zero: Array) -> _Factor:
    (columns, depth), of_bytes = rows.shape, this_isa().has_dot_products
    if depth > MOST_INTEGER_TERMS:
        raise UnsupportedError(f"a quantised cell may have {MOST_INTEGER_TERMS:,} inputs")
    if rows.dtype != np.int8 or zero.any():
        rows = np.subtract(rows, np.reshape(zero, (-1, 1)), dtype=np.int16)
    rows, *corrections = within_bytes(rows) if of_bytes else (rows,)
    terms = 4 if of_bytes else 2
    words = np.zeros((ceil_div(depth, terms), columns, terms), f"i{4 // terms}")
    for place in range(terms):
        part = rows.T[place::terms]
        words[: len(part), :, place] = part
    matrix = recurrence_kernels().Matrix(words.view(FLOAT32)[..., 0])
    scales = with_last_vector(scale, columns)
    return _Factor(matrix, depth, BYTES if of_bytes else INTEGERS, scales, *corrections)


def _way(cell: Cell, weights: Sequence[Any], way: int) -> Any:
    """The engine's cell for one direction."""
    own: list[Any] = [x if x is None else x[way] for x in weights]
    w, r, b, peepholes, *grids = own
    hidden, count = r.shape[1], len(cell.activations) // len(weights[0])
    functions = [(*each, 0, 0)[:3] for each in cell.activations[way * count : (way + 1) * count]]
    biases = np.zeros((2, len(r)), FLOAT32) if b is None else b.astype(FLOAT32).reshape(2, -1)
    bias, candidate_bias = biases.sum(0), None
    if grids:
        factors = [_in_words(w, *grids[:2]), _in_words(r, *grids[2:])]
    elif cell.kind == "GRU":
        factors = list(map(_in_floats, (w, r[: 2 * hidden], r[2 * hidden :])))
        bias[2 * hidden :], candidate_bias = biases[:, 2 * hidden :]
    else:
        factors = [_in_floats(w), _in_floats(r)]
    peepholes = None if peepholes is None else np.array(peepholes, FLOAT32)
    kernels = recurrence_kernels()
    return kernels.SteppedCell(cell, functions, factors, bias, candidate_bias, peepholes)


@record
class Stepped(Op):
    """Its inputs and results are those of a `Recurrence`."""

    cell: Cell
    weights: Sequence[Any]  # W, R, B, P; and if W and R are quantised, their scales and zero points
    has_lengths: bool
    ways: Sequence[Any] = ()
    in_numpy = False

    def with_weights(self, store: Store) -> Op:
        def make() -> list[Any]:
            return [_way(self.cell, self.weights, way) for way in range(len(self.weights[0]))]

        return dataclasses.replace(self, ways=store.made_from(self.weights, self.cell, make))

    def scratch_bytes(self, value: Value) -> int:
        (steps, samples, _), rows = value.inputs[0].shape, self.weights[0].shape[1]
        return 3 * value.inputs[0].size_bytes + 4 * (steps + 8) * samples * int(rows)

    def plan(self, plan: WholePlan, shapes: Sequence[Sizes], under: Conditions) -> WholePlan:
        (steps, samples, _), terms = shapes[0], sum(each.size for each in self.weights[:2])
        isa, size = under.machine.vectors, 4
        if self.weights[4:]:
            size = 1 if isa.has_dot_products else 2
        products = samples * terms * size / 4 / isa.lanes * under.costs.fma
        return plan._replace(
            algorithm=f"{self.cell.kind} by steps",
            predicted_seconds=steps * (len(self.ways) * _STEP_SECONDS + products),
            weight_bytes=size * terms,
        )

    def function(self, plan: WholePlan, threads: int) -> Callable[..., Any]:
        ways, count = self.ways, 1 + (self.cell.kind == "LSTM")
        (_, rows, features), hidden = self.weights[0].shape, self.weights[1].shape[2]

        def recur(x: Array, *rest: Array) -> tuple[Array, ...]:
            firsts, lengths = (rest[:-1], rest[-1]) if self.has_lengths else (rest, None)
            if lengths is not None and not ((lengths >= 0) & (lengths <= len(x))).all():
                raise ValueError(f"sequence_lens must be from 0 to {len(x)}")
            lengths = None if lengths is None else np.array(lengths, np.int64)
            states = np.zeros((count, len(ways), x.shape[1], hidden), FLOAT32)
            states[: len(firsts)] = firsts or 0
            y = np.empty((*x.shape[:2], len(ways), hidden), FLOAT32)
            x, samples = plain(x, "C"), x.shape[1]
            input_threads = threads_for(len(x) * samples, features, rows, threads)
            parts = input_threads, threads_for(samples, hidden, rows, threads)
            for place, way in enumerate(ways if y.size else ()):
                reverse = place > 0 or self.cell.direction == "reverse"
                way.run(x, y[:, :, place], states[:, place], lengths, reverse, *parts)
            return y.reshape(*x.shape[:2], len(ways) * hidden), *states

        return recur
