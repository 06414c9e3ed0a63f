"""Running a problem on seeded random data, once it is known to fit."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rowband._calls.arguments import whole
from rowband._layers.convolution import Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d
from rowband._recurrent.cells import GRU, LSTM, RNN
from rowband._recurrent.layer import Recurrent
from rowband._recurrent.state_dicts import places_of
from rowband.engine.weights import Floats
from rowband.machine.errors import CapacityError
from rowband.machine.sizes import format_bytes
from rowband.machine.system import system
from rowband.miopen._conv_problem import ConvProblem
from rowband.miopen._dry_run import DryRun, input_shape, network, packed_batch, plan
from rowband.miopen._problem import Problem
from rowband.miopen._rnn_problem import RnnProblem

# The first round also plans and packs the weights. It stands alone only if the work dwarfs that.
_LONG_ROUND_SECONDS = 1.0
_ENOUGH_SECONDS = 0.05
_MOST_ROUNDS = 10

# Runs the passes in order, and gives the name and the main result of each as it ends.
_Round: TypeAlias = Callable[[], Iterator[tuple[str, Floats]]]


class Replay(NamedTuple):
    """For each pass that ran: its best time, and the largest magnitude in its main result."""

    seconds: dict[str, float]
    largest: dict[str, float]
    rounds: int

    def to_dict(self) -> dict[str, Any]:
        return self._asdict()


def _uniform(random: np.random.Generator, shape: tuple[int, ...], bound: float = 1.0) -> Floats:
    """Scaled in place: a temporary would not be in the capacity check."""
    values = random.random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return values


_CONVOLUTIONS = {"conv": (Conv2d, ConvTranspose2d), "conv3d": (Conv3d, ConvTranspose3d)}


def _convolution(problem: ConvProblem, random: np.random.Generator, settings: Any) -> _Round:
    weight = _uniform(random, problem.w, math.prod(problem.w[1:]) ** -0.5)
    bias = _uniform(random, (problem.out_channels,)) if problem.bias else None
    window: dict[str, Any] = {
        "stride": problem.stride,
        "padding": problem.pad,
        "dilation": problem.dilation,
        "groups": problem.groups,
    }
    plain, transposed = _CONVOLUTIONS[problem.kind]
    layer = (
        transposed(weight, bias, output_padding=problem.output_pad, **window)
        if problem.transposed
        else plain(weight, bias, **window)
    )
    x = _uniform(random, input_shape(problem))

    def run() -> Iterator[tuple[str, Floats]]:
        yield "fwd", layer(x, channels_last=problem.layout.endswith("C"), **settings)

    return run


def _recurrent_layer(problem: RnnProblem, random: np.random.Generator) -> Recurrent:
    weights = {
        str(place): _uniform(random, shape, shape[-1] ** -0.5)
        for place, shape in places_of(network(problem))
    }
    if problem.mode in ("lstm", "gru"):
        return (LSTM if problem.mode == "lstm" else GRU)(weights, skip_input=problem.skip_input)
    return RNN(weights, nonlinearity=problem.mode, skip_input=problem.skip_input)


def _recurrence(problem: RnnProblem, random: np.random.Generator, settings: Any) -> _Round:
    layer, threads = _recurrent_layer(problem, random), settings["threads"]
    rows, sizes = packed_batch(problem).rows, np.array(problem.batch_sizes)
    x = _uniform(random, (rows, problem.input_size))

    def infer() -> Iterator[tuple[str, Floats]]:
        yield "fwd", layer(x, batch_sizes=sizes, **settings)[0]

    if not problem.training:
        return infer
    dy = _uniform(random, (rows, problem.directions * problem.hidden_size))

    def train() -> Iterator[tuple[str, Floats]]:
        y, _, reserve = layer.forward_training(x, batch_sizes=sizes, **settings)
        yield "fwd", y
        if problem.passes != ("fwd",):
            yield "bwd_data", layer.backward_data(reserve, dy, threads=threads)[0]
        if "bwd_weights" in problem.passes:
            gradients = layer.backward_weights(reserve, threads)
            yield "bwd_weights", gradients["weight_hh_l0"]

    return train


def _check_capacity(dry_run: DryRun) -> None:
    if dry_run.total_bytes > (available := system.available_memory()):
        parts = {
            "inputs, outputs and raw weights": dry_run.array_bytes,
            "packed weights": dry_run.sizes.weights,
            "workspace": dry_run.sizes.workspace,
            "reserve": dry_run.sizes.reserve,
        }
        listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
        raise CapacityError(
            f"the replay needs {format_bytes(dry_run.total_bytes)} ({listed}), but "
            f"{format_bytes(available)} is available; try its driver command with a smaller -n"
        )


def _measure(run: _Round, least_rounds: int) -> Replay:
    seconds: dict[str, float] = {}
    largest: dict[str, float] = {}
    began, rounds, enough = time.perf_counter(), 0, False
    while not enough:
        start = time.perf_counter()
        for name, result in run():
            seconds[name] = min(time.perf_counter() - start, seconds.get(name, math.inf))
            largest[name] = float(max(result.max(), -result.min()))
            del result  # or it would still be held while the next round makes its own
            start = time.perf_counter()
        rounds += 1
        enough = rounds >= (least_rounds if start - began > _ENOUGH_SECONDS else _MOST_ROUNDS)
    return Replay(seconds, largest, rounds)


def replay(
    problem: Problem,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    seed: int = 0,
) -> Replay:
    """Run `problem.completed()` in float32, and time it. Capacity is checked before allocating.

    A recurrent problem runs its passes and those they depend on; a convolution runs forward.
    """
    seed = whole(seed, "seed", 0, math.inf)
    dry_run = plan(problem, threads, memory_limit)
    _check_capacity(dry_run)
    random = np.random.default_rng(seed)
    settings = {"threads": threads, "memory_limit": memory_limit}
    if isinstance(problem, RnnProblem):
        run = _recurrence(problem.completed(), random, settings)
    else:
        assert isinstance(problem, ConvProblem)
        run = _convolution(problem.completed(), random, settings)
    return _measure(run, 1 if dry_run.plan.predicted_seconds > _LONG_ROUND_SECONDS else 2)
