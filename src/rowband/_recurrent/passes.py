"""One planned recurrent pass: check its states and its memory, allocate, run."""

import math
from typing import Any, TypeAlias

import numpy as np

from rowband._calls.allocation import FLOAT32, check_memory, new_result
from rowband._calls.arrays import as_array
from rowband._recurrent.batches import Form, Ragged
from rowband._recurrent.state_dicts import Raw
from rowband.engine import _memory
from rowband.engine.recurrent_weights import RecurrentWeights, recurrence
from rowband.engine.weights import Floats
from rowband.machine.errors import GeometryError
from rowband.planner.recurrent import RecurrentPlan

# (h, c), where c is None unless the cell is an LSTM. In a given state, None is zeros.
States: TypeAlias = tuple[Any, Any]

_NO_STATE: States = None, None
_CHECKED_BYTES = 1 << 20  # a smaller call does not stop to ask how much memory there is


class Reserve:
    """What `forward_training` keeps for the backward pass. It may serve any number of them."""

    def __init__(self, weights: RecurrentWeights, made_by: "Pass", ragged: Ragged) -> None:
        self._weights, self._made_by, self._ragged = weights, made_by, ragged
        self._saved = _memory.results.take(4 * made_by.offsets.reserve_floats)
        self._gradients: _memory.Block | None = None  # of the last backward_data

    @property
    def nbytes(self) -> int:
        return self._saved.size + (0 if self._gradients is None else self._gradients.size)

    def __repr__(self) -> str:
        return f"<Reserve of {self._weights.net} for x {self._made_by.form.shape}>"

    def __reduce__(self) -> Any:
        raise TypeError("a reserve belongs to one network in one process, and cannot be copied")


class Pass:
    """All that follows from the shapes and settings of a call. It is immutable."""

    def __init__(self, label: str, form: Form, plan: RecurrentPlan) -> None:
        net, split, self.offsets = plan._net, plan._chosen.split, plan._chosen.offsets
        self.form, self.plan, self._label, self._rounds = form, plan, label, plan._rounds
        self._program = recurrence.Program(
            net, form.batch, split, self.offsets, form.packed, form.time_major
        )
        self._h_shape = form.state_shape(net, net.state_size)
        self._c_shape = form.state_shape(net, net.hidden_size) if net.cell == "lstm" else None
        self._y_shape, self._y_bytes = plan.output_shape, plan.output_bytes
        self._state_bytes = 4 * (math.prod(self._h_shape) + math.prod(self._c_shape or (0,)))
        self._needed_bytes = self._y_bytes + self._state_bytes + plan.workspace_bytes
        self._padded, self._index, self._empty = (
            form.padded,
            form.to_three_axes,
            not form.batch.rows,
        )

    def _state(self, given: Any, shape: tuple[int, ...], name: str) -> Any:
        if given is None:
            return None
        given = as_array(given, f"{self._label}: {name}")
        if given.shape != shape:
            axes = (
                "layers * directions, batch, size"
                if self.form.batched
                else "layers * directions, size"
            )
            raise GeometryError(
                f"{self._label}: {name} has shape {given.shape}, but x {self.form.shape} needs "
                f"{shape}: ({axes})"
            )
        return np.ascontiguousarray(given, np.float32)

    def states(self, given: Any, name: str = "state") -> States:
        if given is None:
            return _NO_STATE
        pair = (given, None) if self._c_shape is None else given
        if recurrence.are_plain(pair, self._h_shape, self._c_shape):
            return pair
        if self._c_shape is None:
            if isinstance(given, tuple) and len(given) == 2 and hasattr(given[0], "shape"):
                raise GeometryError(f"{self._label}: {name} is a pair, but must be h alone")
            return self._state(given, self._h_shape, name), None
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise GeometryError(f"{self._label}: {name} must be a pair (h, c)")
        return (
            self._state(given[0], self._h_shape, f"{name} h"),
            self._state(given[1], self._c_shape, f"{name} c"),
        )

    def _walk(
        self, stack: Any, source: Any, target: Floats, ragged: Ragged, first: States, *blocks: Any
    ) -> Any:
        """Returns the last state, as the user sees it."""
        h = np.empty(self._h_shape, FLOAT32)
        c = None if self._c_shape is None else np.empty(self._c_shape, FLOAT32)
        if self._padded:
            target.fill(0)
        if self._empty:
            for given, last in zip(first, (h, c), strict=True):
                if last is not None:
                    last[...] = 0 if given is None else given
        else:
            if self._index is not None:
                source, target = source[self._index], target[self._index]
            self._program.walk(stack, source, target, *ragged, first, (h, c), *blocks)
        return h if c is None else (h, c)

    def _check_memory(self, more_bytes: int) -> None:
        check_memory(
            self._needed_bytes + more_bytes,
            f"{self._label}: the results and the workspace",
            "use a shorter sequence or a smaller batch",
        )

    def infer(
        self, weights: RecurrentWeights, x: Any, state: Any, ragged: Ragged
    ) -> tuple[Floats, Any]:
        first = self.states(state)
        if self._needed_bytes > _CHECKED_BYTES:
            self._check_memory(0)
        stack = weights.rounded if self._rounds else weights.forward
        y = new_result(self._y_shape, self._y_bytes)
        return y, self._walk(stack, x, y, ragged, first)

    def train(
        self, weights: RecurrentWeights, x: Any, state: Any, ragged: Ragged
    ) -> tuple[Floats, Any, Reserve]:
        first = self.states(state)
        self._check_memory(self.plan.reserve_bytes)
        y, reserve = new_result(self._y_shape, self._y_bytes), Reserve(weights, self, ragged)
        return y, self._walk(weights.forward, x, y, ragged, first, reserve._saved), reserve

    def backward_data(self, reserve: Reserve, dy: Any, dstate: Any) -> tuple[Floats, Any, Any]:
        """dx, the state's gradient, and the block with the gradients of the gate sums."""
        first = self.states(dstate, "dstate")
        zeros = np.broadcast_to(np.float32(0), self._y_shape)
        dy = zeros if dy is None else as_array(dy, f"{self._label}: dy")
        if dy.shape != self._y_shape:
            raise GeometryError(
                f"{self._label}: dy has shape {dy.shape}, but the reserve's y has {self._y_shape}"
            )
        dx_bytes, gradient_bytes = 4 * math.prod(self.form.shape), 4 * self.offsets.gradient_floats
        self._check_memory(dx_bytes + gradient_bytes - self._y_bytes)
        dx, gradients = new_result(self.form.shape, dx_bytes), _memory.results.take(gradient_bytes)
        stack, blocks = reserve._weights.backward, (reserve._saved, gradients)
        return dx, self._walk(stack, dy, dx, reserve._ragged, first, *blocks), gradients

    def backward_weights(self, reserve: Reserve, gradients: _memory.Block) -> Raw:
        raw = reserve._weights.raw
        total = sum(weight.nbytes for each in raw for weight in each.values())
        self._check_memory(total - self._y_bytes)
        # One allocation, which the next call can have again without touching fresh pages.
        whole, start = new_result((total // 4,), total), 0
        results: list[dict[str, Floats]] = [{} for _ in raw]
        for each, result in zip(raw, results, strict=True):
            for name, weight in each.items():
                result[name] = whole[start : start + weight.size].reshape(weight.shape)
                start += weight.size
        if self._empty:
            whole.fill(0)
        else:
            self._program.weight_gradients(reserve._saved, gradients, results)
        return results
