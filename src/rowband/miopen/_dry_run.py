"""Our plan for a problem, from its shapes alone: nothing is allocated, not even weights."""

import math
from typing import Any, NamedTuple

from rowband._calls.requests import conditions
from rowband._layers.layer import shared_compiler
from rowband._session.session import Session
from rowband.machine.errors import GeometryError, UnsupportedError
from rowband.miopen._conv_problem import ConvProblem
from rowband.miopen._problem import Problem, Sizes
from rowband.miopen._rnn_problem import RnnProblem, skip_contradictions
from rowband.planner.ops import convolution as ops
from rowband.planner.recurrent import Batch, Recurrence, RecurrentRequest, plan_recurrence

# Python's objects for one direction of one layer. They matter only in a very deep, narrow stack.
_LAYER_BYTES = 8192

# Planning visits each tap once for each phase, and one short line can ask for billions.
_MOST_TRANSPOSED_TAPS = 4096


class DryRun(NamedTuple):
    """`plan` is the layer's own, as its `plan()` would give. All sizes are for float32."""

    plan: Any
    sizes: Sizes
    # A replay's inputs, states, outputs and gradients, and its weights before they are packed.
    array_bytes: int

    @property
    def total_bytes(self) -> int:
        """The most that a replay holds at once."""
        return self.array_bytes + sum(size or 0 for size in self.sizes)

    def to_dict(self) -> dict[str, Any]:
        return {**self.plan.to_dict(), "total_bytes": self.total_bytes}


def input_shape(problem: ConvProblem) -> tuple[int, ...]:
    images, channels, *extents = problem.x
    return (images, *extents, channels) if problem.layout.endswith("C") else problem.x


def _operator(problem: ConvProblem) -> ops.Filter:
    windows = tuple(problem._windows)
    shared = problem.x[1], problem.out_channels, problem.groups, windows, None, "auto"
    if not problem.transposed:
        return ops.Conv(*shared)
    if any(w.before - w.after >= max(w.stride, w.dilation) for w in windows):
        raise GeometryError(
            f"output padding {problem.output_pad} must be less than the stride or the dilation"
        )
    if math.prod(problem.stride) > ops.MOST_PHASES:
        raise GeometryError(f"stride {problem.stride} must multiply to at most {ops.MOST_PHASES}")
    if max(problem.kernel) > _MOST_TRANSPOSED_TAPS:
        raise UnsupportedError(
            f"a transposed filter of {problem.kernel} is over {_MOST_TRANSPOSED_TAPS} taps a side"
        )
    return ops.ConvTranspose(*shared)


def _plan_convolution(problem: ConvProblem, threads: Any, memory_limit: Any) -> DryRun:
    session = Session(shared_compiler("conv", _operator(problem), len(problem.kernel)))
    sized = session.sized(input_shape(problem), problem.layout.endswith("C"))
    made = session.plan(*sized, conditions(threads, memory_limit), False)
    # The layer copies the weights that it is given.
    elements = math.prod(problem.x) + math.prod(problem.y) + 2 * math.prod(problem.w)
    return DryRun(made, Sizes(made.weight_bytes, made.workspace_bytes, 0), 4 * elements)


def network(problem: RnnProblem) -> Recurrence:
    if contradictions := skip_contradictions(problem):
        raise GeometryError(contradictions[0])
    sizes = problem.input_size, problem.hidden_size, problem.num_layers
    return Recurrence(problem.mode, *sizes, problem.bidirectional, problem.bias, problem.skip_input)


def packed_batch(problem: RnnProblem) -> Batch:
    """Of a completed problem. Padding, and samples with no steps, are left out."""
    assert problem.batch_runs and problem.total_rows
    steps = sum(repeats for samples, repeats in problem.batch_runs if samples)
    return Batch(steps, problem.batch_runs[0][0], problem.total_rows)


def _plan_recurrence(problem: RnnProblem, threads: Any, memory_limit: Any) -> DryRun:
    net, batch = network(problem), packed_batch(problem)
    shape, under = (batch.rows, net.input_size), conditions(threads, memory_limit)
    made = plan_recurrence(net, RecurrentRequest(shape, batch, problem.training, *under[:4]))
    directions = net.num_layers * net.directions
    values = batch.rows * (net.input_size + net.output_size)
    values += 2 * directions * batch.samples * net.hidden_size
    # Training adds a gradient for each value. The weights are copied, and again to be reordered.
    elements = (1 + problem.training) * values + 3 * math.prod(problem.w_desc)
    sizes = Sizes(made.weight_bytes, made.workspace_bytes, made.reserve_bytes)
    return DryRun(made, sizes, 4 * elements + directions * _LAYER_BYTES)


def plan(
    problem: Problem, threads: int | None = None, memory_limit: int | str | None = None
) -> DryRun:
    """Plan `problem.completed()` for this machine; of a convolution, its forward pass."""
    if not isinstance(problem, RnnProblem | ConvProblem):
        raise TypeError(f"problem must come from decode(), not be {type(problem).__name__}")
    if isinstance(problem, ConvProblem):
        return _plan_convolution(problem.completed(), threads, memory_limit)
    return _plan_recurrence(problem.completed(), threads, memory_limit)
