"""From a recurrent network and a request to a plan: check capacity, then choose a split."""

import functools
from collections.abc import Iterator

from rowband.machine.errors import CapacityError
from rowband.machine.limits import Machine
from rowband.machine.sizes import format_bytes
from rowband.planner.geometry import ceil_div
from rowband.planner.recurrent.geometry import Batch, Recurrence
from rowband.planner.recurrent.memory import Split, offsets, pitches
from rowband.planner.recurrent.plan import Choice, RecurrentPlan, RecurrentRequest
from rowband.planner.recurrent.pricing import Pricing
from rowband.planner.requests import MOST_THREADS

# More samples or rows at once would reuse the weights no better, and leave the cache.
_MOST_SAMPLES = 96
_MOST_BAND_ROWS = 256

# A span of so many full bands makes nothing of fetching each layer's weights again.
_MOST_SPAN_BANDS = 16


def _splits(
    net: Recurrence, batch: Batch, machine: Machine, threads: int, training: bool
) -> Iterator[list[Split]]:
    """A roomy one for each way of using threads, then ever smaller ones for a tight limit."""
    rows = pitches(net, machine.vectors.lanes)
    cached_rows = machine.l2_bytes // (4 * (rows.inputs + rows.sums))
    units, samples = ceil_div(net.hidden_size, machine.vectors.lanes), max(batch.samples, 1)
    counts = sorted({min(2**power, threads) for power in range(threads.bit_length() + 1)})
    most_rows = min(max(cached_rows, _MOST_SAMPLES), _MOST_BAND_ROWS)
    # A second direction, and a backward pass, each need the whole of a layer's input.
    has_spans = net.num_layers > 1 and not net.bidirectional and not training
    span_bands = _MOST_SPAN_BANDS
    while most_rows:
        fewest, splits = ceil_div(samples, min(most_rows, _MOST_SAMPLES)), []
        for count in counts:
            per_direction = ceil_div(count, net.directions)
            even = min(ceil_div(fewest, per_direction) * per_direction, samples)
            team = min(count, units)
            for slices, teams, team_sizes in (
                (even, min(count, even * net.directions), (1, 1)),
                (fewest, 1, (team, team)),
                (fewest, 1, (team, 1)),
            ):
                width = ceil_div(samples, slices)
                steps = max(batch.steps, 1)
                band_steps = min(max(most_rows // width, 1), steps)
                span = band_steps * span_bands if has_spans else steps
                span_steps = span if span < steps else 0
                splits.append(Split(slices, width * band_steps, teams, *team_sizes, span_steps))
        yield list(dict.fromkeys(splits))
        most_rows, span_bands = most_rows // 4, max(span_bands // 4, 1)


def _check_whole_sequences(plan: RecurrentPlan) -> None:
    machine = plan.machine
    for what, size in (("output", plan.output_bytes), ("reserve", plan.reserve_bytes)):
        if size > machine.max_index:
            raise CapacityError(
                f"the {what} takes {size:,} bytes, but this machine indexes "
                f"{machine.max_index:,}; use a shorter sequence or a smaller batch"
            )
    if plan.reserve_bytes + plan.weight_bytes > machine.memory_bytes:
        raise CapacityError(
            f"the reserve and the weights need {format_bytes(plan.reserve_bytes)} and "
            f"{format_bytes(plan.weight_bytes)}, but the machine has "
            f"{format_bytes(machine.memory_bytes)} available; use a shorter sequence, a smaller "
            "batch or a smaller network"
        )


@functools.lru_cache(128)
def plan_recurrence(net: Recurrence, request: RecurrentRequest) -> RecurrentPlan:
    if request.training:
        net.check_trainable()
    machine, batch, isa = request.machine, request.batch, request.machine.vectors
    fast = request.rounds(net)
    pricing = Pricing(net, batch, machine, request.costs, request.training, fast)
    threads = min(request.threads, machine.cores, MOST_THREADS)
    limit = min(request.memory_limit or machine.memory_bytes // 2, machine.memory_bytes)
    choices: list[Choice] = []
    for splits in _splits(net, batch, machine, threads, request.training):
        choices += [
            Choice(
                each, offsets(net, batch, each, isa, request.training, fast), pricing.seconds(each)
            )
            for each in splits
        ]
        if all(choice.workspace_bytes <= limit for choice in choices):
            break
    _check_whole_sequences(RecurrentPlan(net, request, choices[0], (), limit))
    fitting = [choice for choice in choices if choice.workspace_bytes <= limit]
    if not fitting:
        smallest = min(choice.workspace_bytes for choice in choices)
        possible = smallest <= machine.memory_bytes
        raise CapacityError(
            f"memory_limit is {format_bytes(limit)}, too small for this network and input; the "
            f"smallest that works is {smallest} bytes ({format_bytes(smallest)})"
            + ", more than the machine has available"
            * (not possible),
            smallest if possible else None,
        )
    # One for each way of using threads. Among equals the first, and so the roomiest, wins.
    best: dict[tuple[int, ...], Choice] = {}
    for choice in sorted(fitting, key=lambda choice: choice.seconds):
        split = choice.split
        best.setdefault((split.teams, split.band_team, split.step_team), choice)
    chosen, *others = best.values()
    return RecurrentPlan(net, request, chosen, tuple(others), limit)
