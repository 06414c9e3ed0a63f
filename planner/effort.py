"""The time of a step's arithmetic and of its weights' traffic, apart from any band layout."""

from typing import NamedTuple

from rowband.machine.isa import Isa
from rowband.machine.limits import Machine
from rowband.planner import kernels
from rowband.planner.costs import Costs
from rowband.planner.geometry import AXES, Shape, ceil_div, round_up
from rowband.planner.steps import CONVOLUTIONS, PLANAR, Step

# A GEMM on many planar channels meets a new cache line at every term, for every panel.
_PLANE_WALK = 1.06

_RAMPS = ("clip", "leaky_relu", "prelu")
_CHEAP_ACTIVATIONS = ("leaky_relu", "prelu", "hard_sigmoid", "hard_swish")


class Effort(NamedTuple):
    """Of one whole image."""

    seconds: float
    input_seconds: float = 0.0  # the part that every thread repeats in a split by channels
    sites: int = 0  # what a split by pixels shares out
    panels: int = 0  # what a split by channels shares out
    weight_bytes: int = 0
    block_sites: int = 0
    scratch_bytes: int = 0


def overflow(size_bytes: float, cache_bytes: float) -> float:
    """The share of a working set that misses a cache: none up to half its size, all at double."""
    share = (size_bytes / cache_bytes - 0.5) / 1.5
    return 0.0 if share < 0 else 1.0 if share > 1 else share


def vectors(shape: Shape, layout: str, lanes: int) -> int:
    if layout == PLANAR:
        return shape.channels * shape.height * ceil_div(shape.width, lanes)
    return ceil_div(shape.channels, lanes) * shape.height * shape.width


def transpose_seconds(shape: Shape, lanes: int, costs: Costs) -> float:
    blocks = ceil_div(shape.channels, lanes) * shape.height * ceil_div(shape.width, lanes)
    return blocks * lanes * costs.transpose_vector


def _tiles(step: Step, axis: int) -> int:
    period, phase = step.grids[axis]
    dilation = step.windows[axis].dilation
    periods, rest = divmod(step.shape.extents[axis] + -phase % period, period)
    return periods * dilation + min(dilation, rest)


def _winograd(step: Step, machine: Machine, costs: Costs) -> Effort:
    isa = machine.vectors
    tiles = _tiles(step, AXES[0]) * _tiles(step, AXES[1])
    inputs, planes = step.input_channels // step.groups, kernels.planes(step)
    in_vectors = step.groups * ceil_div(inputs, isa.lanes)
    out_vectors = ceil_div(step.shape.channels, isa.lanes)
    sites = min(tiles, kernels.block_sites(step, isa, machine.l2_bytes))
    scratch = kernels.scratch_bytes(step, isa, sites)
    # A transform's work per point grows with the points; 36 of them is the unit.
    per_vector = costs.transform * (0.5 + planes / 72)
    touched = scratch + kernels.packed_bytes(step, isa)
    per_vector += 4 * isa.lanes * costs.plane_byte * overflow(touched, machine.l2_bytes)
    products = out_vectors * (inputs * _fma_seconds(step, isa, tiles, costs) + costs.tile_vector)
    spreading = tiles * planes * in_vectors * per_vector
    return Effort(
        spreading + tiles * planes * (products + out_vectors * per_vector), spreading, tiles
    )


def _fma_seconds(step: Step, isa: Isa, sites: int, costs: Costs) -> float:
    """A tile with few sums waits for their latency, and a narrow one for its loads."""
    width = step.method.panel_channels * step.method.fold // isa.lanes
    height = sites / ceil_div(sites, kernels.tile_sites(step, isa))
    return costs.fma * max(1, 8 / (width * height), 1 / width + 1 / height)


def _direct(step: Step, isa: Isa, costs: Costs) -> Effort:
    channels, height, width = step.shape
    outputs, panel = channels // step.groups, step.method.panel_channels
    terms = kernels.planes(step) * step.input_channels // step.groups
    if step.kernel == "depthwise":
        sums = vectors(step.shape, step.layout, isa.lanes)
        loads: float = step.windows[0].size * step.windows[1].stride
        return Effort(
            sums * ((terms + loads) * costs.depthwise_fma + costs.tile_vector), 0, height * width
        )
    if step.kernel == "stencil":
        sums = channels * round_up(height, kernels.STENCIL_TILE_ROWS) * ceil_div(width, isa.lanes)
        rows, columns = step.windows
        loads = round_up(columns.size, columns.stride) * (rows.stride + rows.size / 8)
        loads *= costs.stencil_load
        if isa.registers < 32:  # masks are dear, and only the two tiles at a row's ends use them
            loads *= 1 + min(2 / ceil_div(width, isa.lanes), 1)
        pointers = channels * height * 2 * costs.site
        return Effort(
            sums * (terms * costs.fma + loads + costs.tile_vector) + pointers, 0, height * width
        )
    blocks = max(1, ceil_div(terms, step.method.block_terms))
    panels = step.groups * ceil_div(outputs, panel)
    if step.kernel == "planar":
        sites, sums = height * ceil_div(width, isa.lanes), channels
        loads = panels * step.windows[1].stride * costs.planar_load
        per_term = sums * costs.fma + loads
    else:
        fold = step.method.fold
        sites, sums = height * width, step.groups * ceil_div(fold * outputs, isa.lanes)
        per_term = sums / fold * _fma_seconds(step, isa, sites, costs)
        if step.input_layout == PLANAR and step.input_channels > isa.lanes:
            per_term *= _PLANE_WALK
        blocks = ceil_div(blocks, fold) + 3 * (fold - 1)
    pointers = (step.windows[0].size + 1) * (1 + panels / 2) * costs.site
    return Effort(
        sites * (terms * per_term + sums * blocks * costs.tile_vector + pointers), 0, sites
    )


def _light_seconds(step: Step, lanes: int, costs: Costs) -> float:
    count, planar = vectors(step.shape, step.layout, lanes), step.layout == PLANAR
    transfer = step.kernel in ("load", "store", "relayout")
    if transfer and step.layout != step.input_layout:
        return transpose_seconds(step.shape, lanes, costs)
    if step.kernel == "shuffle" or (planar and step.kernel in ("nearest", "weave")):
        in_vectors = planar and 2 <= step.windows[1].stride <= 4
        return step.shape.elements * costs.move_element / (4 if in_vectors else 1)
    reads = 1
    if step.kernel in ("max_pool", "avg_pool", "resample"):
        reads = 2 * (step.kernel == "avg_pool") + step.windows[0].size * step.windows[1].size
    elif step.kernel in ("bilinear", "across", "elementwise"):
        reads = 2 if step.kernel == "elementwise" else 6
    runs = step.shape.height * (step.shape.channels if planar else step.shape.width)
    return (count * reads + 2 * runs) * costs.move_vector


def _epilogue_seconds(step: Step, lanes: int, costs: Costs) -> float:
    kind = step.activation.kind if step.activation else "clip"
    if kind.endswith("_function"):
        return step.shape.elements * costs.function_element
    count = vectors(step.shape, step.layout, lanes)
    if kind == "clip" and not step.has_residual:
        return 0.0
    if kind in _RAMPS and step.kernel in ("gemm", "winograd"):
        return count * costs.move_vector / 2
    cheap = kind == "clip" or kind in _CHEAP_ACTIVATIONS
    return count * (2 * costs.move_vector if cheap else costs.activation_vector)


def effort_of(step: Step, machine: Machine, costs: Costs) -> Effort:
    isa = machine.vectors
    epilogue = _epilogue_seconds(step, isa.lanes, costs)
    panels = ceil_div(step.shape.channels, isa.lanes)
    if step.kernel not in CONVOLUTIONS:
        seconds = _light_seconds(step, isa.lanes, costs) + epilogue
        return Effort(seconds, 0, step.shape.height * step.shape.width, panels)
    core = _winograd(step, machine, costs) if step.method.tile else _direct(step, isa, costs)
    if step.kernel not in ("depthwise", "stencil"):
        outputs = step.shape.channels // step.groups
        panels = step.groups * ceil_div(outputs, step.method.panel_channels)
    sites = min(kernels.block_sites(step, isa, machine.l2_bytes), core.sites)
    return Effort(
        core.seconds + epilogue,
        core.input_seconds / step.groups,
        core.sites,
        panels,
        kernels.packed_bytes(step, isa),
        sites,
        kernels.scratch_bytes(step, isa, sites),
    )


def weight_seconds(
    weight_bytes: float, sites: float, l2_miss: float, l3_miss: float, costs: Costs
) -> float:
    """One pass over weights for a block of sites. The longer the block, the more prefetch hides."""
    waited = l2_miss * costs.weight_l3_byte * (0.5 + 8 / (8 + sites))
    return weight_bytes * (waited + l3_miss * costs.weight_memory_byte * 24 / (24 + sites))
