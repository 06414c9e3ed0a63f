"""What the planner knows of the engine's kernels: their tiles, weights and scratch memory."""

from rowband.machine.isa import Isa
from rowband.planner.geometry import Grid, Window, ceil_div, round_up
from rowband.planner.steps import CONVOLUTIONS, INTERLEAVED, PLANAR, Method, Step

_MOST_DIRECT_SITES = 8
_MOST_PLANE_TILES = 12
_PLANAR_CHANNELS = {16: 6, 32: 8}  # in a panel, by the number of registers
_MOST_DEPTHWISE_ROWS = 32
_MOST_STENCIL_ROWS = 8
STENCIL_TILE_ROWS = 8

# A float32 sum of this many terms stays within the error bound of "direct" even when every
# rounding falls the same way. Longer sums are taken in blocks.
_BLOCK_TERMS = 256

# Winograd tiles by kernel size, with the most input channels per group for which the error stays
# within the bound of "auto" with room to spare.
_WINOGRAD_TILES = {3: {2: 16384, 4: 2048, 6: 256}, 5: {2: 2048, 4: 256}}


def _even_panel(units: int, most: int) -> int:
    return ceil_div(units, ceil_div(units, most))


def _panel_vectors(vectors: int, isa: Isa) -> int:
    """On AVX2 a tile three vectors wide loads least, unless it leaves much to a panel of one."""
    if isa.lanes == 8 and (vectors % 3 != 1 or vectors >= 16):
        return _even_panel(vectors, 3)
    return _even_panel(vectors, isa.registers // 8)


def convolution_options(step: Step, isa: Isa) -> list[Step]:
    """The step as each kernel that can compute it. The GEMM always can."""
    rows, columns = step.windows
    outputs, inputs = step.shape.channels // step.groups, step.input_channels // step.groups
    panel = _panel_vectors(ceil_div(outputs, isa.lanes), isa) * isa.lanes
    base = step._replace(layout=INTERLEAVED, input_layout=INTERLEAVED)
    gemm = base._replace(kernel="gemm", method=Method(0, panel, _BLOCK_TERMS))
    options = [gemm]
    if inputs % 2 == 0 and 0 < outputs % isa.lanes <= isa.lanes // 2:
        halves = _even_panel(ceil_div(2 * outputs, isa.lanes), min(isa.registers // 8, 3))
        options.append(gemm._replace(method=Method(0, halves * isa.lanes // 2, _BLOCK_TERMS, 2)))
    # Planes whose size is a multiple of 1 KiB share a few cache sets, so few can be read together.
    pointwise = rows == columns == Window() and step.shape.height * step.shape.width % 256
    if step.input_channels <= isa.lanes or pointwise:
        options.append(gemm._replace(input_layout=PLANAR))
    if columns.stride <= 2:
        method = Method(0, _even_panel(outputs, _PLANAR_CHANNELS[isa.registers]), _BLOCK_TERMS)
        options.append(
            step._replace(kernel="planar", layout=PLANAR, input_layout=PLANAR, method=method)
        )
    small = rows.size <= _MOST_DEPTHWISE_ROWS and rows.size * columns.size <= _BLOCK_TERMS
    if inputs == outputs == 1 and step.groups > 1 and small:
        options.append(base._replace(kernel="depthwise", method=Method(0, isa.lanes)))
    if inputs == 1 and columns.stride <= 2 and 0 < rows.size <= _MOST_STENCIL_ROWS and small:
        options.append(
            step._replace(kernel="stencil", layout=PLANAR, input_layout=PLANAR, method=Method(0, 1))
        )
    square = rows.size == columns.size and rows.stride == columns.stride == 1
    whole_vectors = step.groups == 1 or outputs % isa.lanes == 0
    if square and whole_vectors and not step.direct_only:
        for tile, deepest in _WINOGRAD_TILES.get(rows.size, {}).items():
            if inputs <= deepest:
                grids = Grid(tile * rows.dilation), Grid(tile * columns.dilation)
                options.append(
                    base._replace(kernel="winograd", method=Method(tile, panel), grids=grids)
                )
    return options


def reads_in_place(step: Step, position: int) -> bool:
    """Whether a kernel touches nothing beyond an input's image: no margin, and no vector's tail."""
    unpadded = not any(window.before > 0 or window.after > 0 for window in step.windows)
    return position == 0 and (step.kernel == "stencil" or (step.kernel == "gemm" and unpadded))


def planes(step: Step) -> int:
    """Weight matrices per convolution: points of the Winograd tile, or else taps."""
    rows, columns = step.windows
    return (step.method.tile + rows.size - 1) ** 2 if step.method.tile else rows.size * columns.size


def packed_bytes(step: Step, isa: Isa) -> int:
    """The size of a convolution's reordered weights."""
    if step.kernel not in CONVOLUTIONS:
        return 0
    if step.kernel == "depthwise":
        return 4 * round_up(step.shape.channels, isa.lanes) * planes(step)
    outputs = step.shape.channels // step.groups
    padded = outputs if step.layout == PLANAR else round_up(outputs, isa.lanes // step.method.fold)
    return 4 * padded * step.input_channels * planes(step)


def tile_sites(step: Step, isa: Isa) -> int:
    """Pixels, vectors of pixels or Winograd tiles in one register tile."""
    if step.kernel == "planar":
        return min(_MOST_DIRECT_SITES, (isa.registers - 1) // (step.method.panel_channels + 1))
    vectors = step.method.panel_channels * step.method.fold // isa.lanes
    most = _MOST_PLANE_TILES if step.method.tile else _MOST_DIRECT_SITES
    return min(most, (isa.registers - 1 - vectors) // vectors)


def block_sites(step: Step, isa: Isa, l2_bytes: int) -> int:
    """Sites that share one pass over the weights.

    While the weights stay in the second-level cache, small blocks keep the rest there too. Weights
    that do not are streamed, and a block must be long enough to hide their arrival.
    """
    if not step.method.tile and not step.method.block_terms:
        return 0
    unit, streamed = tile_sites(step, isa), packed_bytes(step, isa) > 0.75 * l2_bytes
    if step.kernel == "winograd":
        inputs = step.input_channels // step.groups
        return round_up((30 if inputs > 64 else 24) if streamed else 12, unit)
    return round_up(256 if streamed else 96, unit)


def scratch_bytes(step: Step, isa: Isa, sites: int) -> int:
    """For each thread. The engine checks this against its own layout of the scratch."""
    if not sites:
        return 0
    rows, columns = step.windows
    inputs, panel = step.input_channels // step.groups, step.method.panel_channels
    if step.kernel != "winograd":
        padded = sites + _MOST_DIRECT_SITES
        sums = round_up(
            padded * panel * (isa.lanes if step.kernel == "planar" else step.method.fold), 16
        )
        return 4 * sums + 8 * ((rows.size + 3) * padded + columns.size * inputs)

    def plane_floats(channels: int) -> int:
        return (ceil_div(sites * round_up(channels, isa.lanes), 16) | 1) * 16

    if step.shape.channels // step.groups <= panel:
        floats = (planes(step) + 1) * plane_floats(max(inputs, panel))
    else:
        floats = planes(step) * (plane_floats(inputs) + plane_floats(panel))
    return 4 * (floats + rows.size * columns.size * inputs) + 16 * sites
