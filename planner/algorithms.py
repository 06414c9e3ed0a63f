"""Choosing each step's kernel, row layout and tile grid.

These choices fix the bits of the result, so they follow from the graph, the image size and the
instruction set alone: prices and caches are built in, and arrays are taken to be CHW.
"""

from rowband.machine.limits import Machine
from rowband.planner import kernels
from rowband.planner.costs import Costs
from rowband.planner.effort import effort_of, overflow, transpose_seconds, weight_seconds
from rowband.planner.geometry import AXES, Grid, Pair, ceil_div
from rowband.planner.steps import CONVOLUTIONS, INTERLEAVED, PLANAR, Network, Step, consumers

_PRICES = Costs()
_CACHE_BYTES = (48 << 10, 1 << 20, 32 << 20)
_LAYOUTS = (PLANAR, INTERLEAVED)

# A grid is shifted at the cost of one more tile only in images of at least this many tiles.
_SHIFT_TILES = 48


def _options(step: Step, machine: Machine) -> list[Step]:
    if step.kernel == "conv":
        return kernels.convolution_options(step, machine.vectors)
    if step.kernel == "input":
        return [step._replace(layout=PLANAR)]
    only_interleaved = step.kernel in ("max_pool", "avg_pool", "bilinear", "resample", "total")
    options = [
        step._replace(layout=layout, input_layout=layout)
        for layout in ((INTERLEAVED,) if only_interleaved else _LAYOUTS)
    ]
    if step.kernel == "shuffle":
        options.append(step._replace(layout=PLANAR, input_layout=INTERLEAVED))
    return options


def _seconds(step: Step, machine: Machine, other_weight_bytes: int) -> float:
    effort = effort_of(step, machine, _PRICES)
    if not effort.block_sites:
        return effort.seconds
    passes = ceil_div(effort.sites, effort.block_sites)
    sites, size = effort.sites / passes, effort.weight_bytes
    l2_miss = overflow(size + effort.scratch_bytes, machine.l2_bytes)
    first = weight_seconds(
        size, sites, l2_miss, overflow(size + other_weight_bytes, machine.l3_bytes), _PRICES
    )
    later = weight_seconds(size, sites, l2_miss, overflow(size, machine.l3_bytes), _PRICES)
    return effort.seconds + first + (passes - 1) * later


def _arrival_seconds(step: Step, earlier: list[Step], machine: Machine) -> float:
    """To bring a step's inputs into the layouts that it reads."""
    seconds = 0.0
    for position, operand in enumerate(step.inputs):
        source = earlier[operand.source]
        if source.layout != step.layout_of_input(position):
            seconds += transpose_seconds(source.shape, machine.vectors.lanes, _PRICES)
        elif source.kernel == "input" and not kernels.reads_in_place(step, position):
            load = source._replace(kernel="load", input_layout=source.layout)
            seconds += effort_of(load, machine, _PRICES).seconds
    return seconds


def _choose_kernels(network: Network, machine: Machine) -> list[Step]:
    """Shortest path over layouts, looking down the chain of each image's first reader."""
    steps, lanes = network.steps, machine.vectors.lanes
    readers = consumers(steps)
    weights = [
        4 * step.shape.channels * step.input_channels // step.groups * kernels.planes(step)
        for step in steps
    ]
    all_weights = sum(weights)
    priced = [
        [
            (option, _seconds(option, machine, all_weights - own))
            for option in _options(step, machine)
        ]
        for step, own in zip(steps, weights, strict=True)
    ]
    change = [transpose_seconds(step.shape, lanes, _PRICES) for step in steps]
    ahead = [dict.fromkeys(_LAYOUTS, 0.0) for _ in steps]
    for index in reversed(range(len(steps))):
        for layout in _LAYOUTS:
            if index in network.outputs and layout != PLANAR:
                ahead[index][layout] = change[index]
            for reader in readers[index][:1]:
                ahead[index][layout] += min(
                    seconds + ahead[reader][option.layout]
                    + (option.input_layout != layout) * change[index]
                    for option, seconds in priced[reader]
                )  # fmt: skip
    chosen: list[Step] = []
    for index, options in enumerate(priced):
        later = min(ahead[index].values())
        totals = [
            seconds
            + ahead[index][option.layout]
            - later
            + _arrival_seconds(option, chosen, machine)
            for option, seconds in options
        ]
        ranking = sorted(range(len(options)), key=totals.__getitem__)
        best = options[ranking[0]][0]
        if best.kernel in CONVOLUTIONS:
            alternatives: dict[str, float] = {}
            for place in ranking:
                alternatives.setdefault(options[place][0].algorithm, totals[place])
            best = best._replace(alternatives=tuple(alternatives.items()))
        chosen.append(best)
    return chosen


def _shifted(grid: Grid, extent: int, boundary: int) -> Grid:
    moved = Grid(grid.period, boundary % grid.period)
    start, end = moved.cover(0, extent)
    free = end - start == grid.cover(0, extent)[1]
    return moved if free or extent >= _SHIFT_TILES * grid.period else grid


def _place_grids(steps: list[Step]) -> None:
    """Shift tile grids so that a cut between pieces of the output falls between tiles upstream.

    A cut widens into an overlap as it passes back through each window. Rows align its lower edge,
    so a band leads the next layer by the kernel's halo and not by a whole tile. Columns align the
    edge that has moved farther, so that strips widen evenly on both sides.
    """
    for axis in AXES:
        overlaps: dict[int, Pair] = {}
        for index in reversed(range(len(steps))):
            step = steps[index]
            start, end = overlaps.get(index, (0, 0))
            if step.method.tile:
                edge = end if axis == AXES[0] or end >= -start else start
                grids = list(step.grids)
                grids[axis] = _shifted(grids[axis], step.shape.extents[axis], edge)
                steps[index] = step._replace(grids=(grids[0], grids[1]))
                start, end = grids[axis].cover(start, end)
            for source, reaches in step.inputs:
                first, last = reaches[axis].reads(start, end)
                known = overlaps.get(source, (first, last))
                overlaps[source] = min(known[0], first), max(known[1], last)


def choose_algorithms(network: Network, machine: Machine) -> Network:
    reference = Machine(machine.isa, 1, *_CACHE_BYTES, 1, machine.architecture)
    steps = _choose_kernels(network, reference)
    _place_grids(steps)
    return network._replace(steps=tuple(steps))
