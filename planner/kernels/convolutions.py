"""The convolution kernels: what each accepts, and its tiles, weights, scratch memory and time."""

from rowband.machine.isa import Isa
from rowband.planner.integers import ceil_div, round_up
from rowband.planner.kernels.prices import Prices, overflow
from rowband.planner.kernels.specs import INTERLEAVED, PLANAR, Kernel, StepSpec
from rowband.planner.kernels.steps import Effort, Footprint, Method, Step

_MOST_DIRECT_SITES = 8
_MOST_PLANE_TILES = 12
_PLANAR_CHANNELS = {16: 6, 32: 8}  # in a panel, by the number of registers
_MOST_DEPTHWISE_ROWS = 32
_MOST_STENCIL_ROWS = 8
_STENCIL_TILE_ROWS = 8

# A GEMM on many planar channels meets a new cache line at every term, for every panel.
_PLANE_WALK = 1.06

# A float32 sum of this many terms stays within the error bound of "direct" even when every
# rounding falls the same way. Longer sums are taken in blocks.
_BLOCK_TERMS = 256

# Winograd tiles by kernel size, with the most input channels per group for which the error stays
# within the bound of "auto" with room to spare.
_WINOGRAD_TILES = {3: {2: 16384, 4: 2048, 6: 256}, 5: {2: 2048, 4: 256}}


def _even_panel(units: int, most: int) -> int:
    return ceil_div(units, ceil_div(units, most))


def _panel_channels(outputs: int, isa: Isa) -> int:
    """On AVX2 a tile three vectors wide loads least, unless it leaves much to a panel of one."""
    vectors = ceil_div(outputs, isa.lanes)
    if isa.lanes == 8 and (vectors % 3 != 1 or vectors >= 16):
        return _even_panel(vectors, 3) * isa.lanes
    return _even_panel(vectors, isa.registers // 8) * isa.lanes


def _is_pointwise(along: Footprint) -> bool:
    return along.size == along.stride == along.dilation == 1 and along.before == along.after == 0


class Convolution(Method):
    def __init__(
        self, name: str, spec: StepSpec, isa: Isa, planar_input: bool, planar: bool
    ) -> None:
        Method.__init__(self, Kernel(name), spec, isa, planar_input, planar)
        self.is_convolution, self.registers, self.groups = True, isa.registers, spec.groups
        # Of one group.
        self.inputs = spec.input_channels // spec.groups
        self.outputs = spec.shape.channels // spec.groups
        # Weight matrices: taps, or the points of a Winograd tile.
        self.planes = spec.windows[0].size * spec.windows[1].size
        self.tile_sites = 0  # pixels, vectors of pixels or Winograd tiles in one register tile

    def _pack(self, panel_channels: int, padded_outputs: int) -> None:
        self.panel_channels = panel_channels
        self.weight_bytes = 4 * padded_outputs * self.groups * self.inputs * self.planes

    def _fit_tile(self, most_sites: int) -> None:
        vectors = self.panel_channels * self.fold // self.lanes
        self.tile_sites = min(most_sites, (self.registers - 1 - vectors) // vectors)

    def _fma_seconds(self, sites: int, prices: Prices) -> float:
        """A tile with few sums waits for their latency, and a narrow one for its loads."""
        width = 1.0 * self.panel_channels * self.fold / self.lanes
        height = 1.0 * sites / ceil_div(sites, self.tile_sites)
        return prices.fma * max(1.0, 8 / (width * height), 1 / width + 1 / height)

    def _is_streamed(self, prices: Prices) -> bool:
        """While the weights stay in the second-level cache, small blocks keep the rest there too.
        Weights that do not are streamed, and a block must be long enough to hide their arrival."""
        return self.weight_bytes > 0.75 * prices.l2_bytes

    def _direct_effort(self, step: Step, prices: Prices, sites: int, sums: int) -> Effort:
        """With the time to set up pointers. A site has `sums` floats for each channel."""
        effort = Effort()
        effort.sites = sites
        effort.panels = self.groups * ceil_div(self.outputs, self.panel_channels)
        block = round_up(256 if self._is_streamed(prices) else 96, self.tile_sites)
        effort.block_sites = min(block, sites)
        padded = effort.block_sites + _MOST_DIRECT_SITES
        pointers = (step.rows.size + 3) * padded + step.columns.size * self.inputs
        effort.scratch_bytes = 4 * round_up(padded * self.panel_channels * sums, 16) + 8 * pointers
        effort.seconds = (step.rows.size + 1) * (1 + effort.panels / 2.0) * prices.site
        return effort


class Gemm(Convolution):
    """Through row pointers, with vectors along the output channels. It takes any layer."""

    def __init__(self, spec: StepSpec, isa: Isa, planar_input: bool, fold: int) -> None:
        Convolution.__init__(self, "gemm", spec, isa, planar_input, INTERLEAVED)
        self.label = "1x1 gemm" if self.planes == 1 else "direct gemm"
        self.fold, self.block_terms, self.hides_traffic = fold, _BLOCK_TERMS, True
        panel = _panel_channels(self.outputs, isa)
        if fold > 1:
            vectors = ceil_div(fold * self.outputs, isa.lanes)
            panel = _even_panel(vectors, min(isa.registers // 8, 3)) * isa.lanes // fold
        self._pack(panel, round_up(self.outputs, isa.lanes // fold))
        self._fit_tile(_MOST_DIRECT_SITES)

    def _walks_planes(self) -> bool:
        return self.planar_input and self.groups * self.inputs > self.lanes

    def suits(self, step: Step) -> bool:
        """Planes whose size is a multiple of 1 KiB share a few cache sets."""
        pointwise = _is_pointwise(step.rows) and _is_pointwise(step.columns)
        return not self._walks_planes() or (pointwise and step.height * step.width % 256 != 0)

    def reads_in_place(self, step: Step) -> bool:
        return max(step.rows.before, step.rows.after, step.columns.before, step.columns.after) <= 0

    def effort(self, step: Step, prices: Prices) -> Effort:
        sites, terms, fold = step.height * step.width, self.planes * self.inputs, self.fold
        effort = self._direct_effort(step, prices, sites, fold)
        sums = self.groups * ceil_div(fold * self.outputs, self.lanes)
        per_term = 1.0 * sums / fold * self._fma_seconds(sites, prices)
        if self._walks_planes():
            per_term *= _PLANE_WALK
        blocks = ceil_div(max(1, ceil_div(terms, self.block_terms)), fold) + 3 * (fold - 1)
        per_site = terms * per_term + sums * blocks * prices.tile_vector + effort.seconds
        effort.seconds = sites * per_site + self._epilogue_seconds(step, prices)
        return effort


class Planar(Convolution):
    """With vectors along the width, for few channels."""

    def __init__(self, spec: StepSpec, isa: Isa) -> None:
        Convolution.__init__(self, "planar", spec, isa, PLANAR, PLANAR)
        self.label, self.block_terms = "direct planar", _BLOCK_TERMS
        self._pack(_even_panel(self.outputs, _PLANAR_CHANNELS[isa.registers]), self.outputs)
        self.tile_sites = min(_MOST_DIRECT_SITES, (isa.registers - 1) // (self.panel_channels + 1))

    def effort(self, step: Step, prices: Prices) -> Effort:
        sites, terms = step.height * ceil_div(step.width, self.lanes), self.planes * self.inputs
        effort = self._direct_effort(step, prices, sites, self.lanes)
        loads = effort.panels * step.columns.stride * prices.planar_load
        blocks = max(1, ceil_div(terms, self.block_terms))
        per_site = terms * (step.channels * prices.fma + loads)
        per_site = per_site + step.channels * blocks * prices.tile_vector + effort.seconds
        effort.seconds = sites * per_site + self._epilogue_seconds(step, prices)
        return effort


class Depthwise(Convolution):
    def __init__(self, spec: StepSpec, isa: Isa) -> None:
        Convolution.__init__(self, "depthwise", spec, isa, INTERLEAVED, INTERLEAVED)
        self.panel_channels = isa.lanes
        self.weight_bytes = 4 * round_up(self.groups, isa.lanes) * self.planes

    def effort(self, step: Step, prices: Prices) -> Effort:
        effort = Effort()
        effort.sites, effort.panels = step.height * step.width, ceil_div(step.channels, self.lanes)
        loads = step.rows.size * step.columns.stride
        per_vector = (self.planes + loads) * prices.depthwise_fma + prices.tile_vector
        effort.seconds = step.vectors(self.planar, self.lanes) * per_vector
        effort.seconds += self._epilogue_seconds(step, prices)
        return effort


class Stencil(Convolution):
    """With vectors along the width, for filters of one input channel."""

    def __init__(self, spec: StepSpec, isa: Isa) -> None:
        Convolution.__init__(self, "stencil", spec, isa, PLANAR, PLANAR)
        self.row_group = _STENCIL_TILE_ROWS
        self._pack(1, self.outputs)

    def reads_in_place(self, step: Step) -> bool:
        return True

    def effort(self, step: Step, prices: Prices) -> Effort:
        effort, across = Effort(), ceil_div(step.width, self.lanes)
        effort.sites, effort.panels = step.height * step.width, ceil_div(step.channels, self.lanes)
        sums = 1.0 * step.channels * round_up(step.height, self.row_group) * across
        loads = step.rows.stride + step.rows.size / 8.0
        loads = round_up(step.columns.size, step.columns.stride) * loads * prices.stencil_load
        if self.registers < 32:  # masks are dear, and only the two tiles at a row's ends use them
            loads *= 1 + min(2.0 / across, 1.0)
        effort.seconds = sums * (self.planes * prices.fma + loads + prices.tile_vector)
        effort.seconds += step.channels * step.height * 2 * prices.site
        effort.seconds += self._epilogue_seconds(step, prices)
        return effort


def _tiles(extent: int, period: int, phase: int, dilation: int) -> int:
    covered = extent + (period - phase if phase else 0)
    return covered // period * dilation + min(dilation, covered % period)


class Winograd(Convolution):
    def __init__(self, spec: StepSpec, isa: Isa, tile: int) -> None:
        Convolution.__init__(self, "winograd", spec, isa, INTERLEAVED, INTERLEAVED)
        rows, columns = spec.windows
        self.label, self.tile, self.hides_traffic = f"winograd F({tile},{rows.size})", tile, True
        self.row_period, self.column_period = tile * rows.dilation, tile * columns.dilation
        self.planes = (tile + rows.size - 1) ** 2
        self._pack(_panel_channels(self.outputs, isa), round_up(self.outputs, isa.lanes))
        self._fit_tile(_MOST_PLANE_TILES)

    def _plane_floats(self, channels: int, sites: int) -> int:
        return (ceil_div(sites * round_up(channels, self.lanes), 16) | 1) * 16

    def _scratch_bytes(self, step: Step, sites: int) -> int:
        """The engine checks this against its own layout of the scratch."""
        inputs, panel = self.inputs, self.panel_channels
        if self.outputs <= panel:
            floats = (self.planes + 1) * self._plane_floats(max(inputs, panel), sites)
        else:
            floats = self._plane_floats(inputs, sites) + self._plane_floats(panel, sites)
            floats *= self.planes
        return 4 * (floats + step.rows.size * step.columns.size * inputs) + 16 * sites

    def effort(self, step: Step, prices: Prices) -> Effort:
        effort = Effort()
        tiles = _tiles(step.height, self.row_period, step.row_phase, step.rows.dilation)
        tiles *= _tiles(step.width, self.column_period, step.column_phase, step.columns.dilation)
        block = (30 if self.inputs > 64 else 24) if self._is_streamed(prices) else 12
        effort.sites, effort.block_sites = tiles, min(tiles, round_up(block, self.tile_sites))
        effort.panels = self.groups * ceil_div(self.outputs, self.panel_channels)
        effort.scratch_bytes = self._scratch_bytes(step, effort.block_sites)
        in_vectors = self.groups * ceil_div(self.inputs, self.lanes)
        out_vectors, points = ceil_div(step.channels, self.lanes), 1.0 * tiles * self.planes
        # A transform's work per point grows with the points; 36 of them is the unit.
        per_vector = prices.transform * (0.5 + self.planes / 72.0)
        missed = overflow(effort.scratch_bytes + self.weight_bytes, prices.l2_bytes)
        per_vector += 4 * self.lanes * prices.plane_byte * missed
        products = self.inputs * self._fma_seconds(tiles, prices) + prices.tile_vector
        spreading = points * in_vectors * per_vector
        effort.seconds = spreading + points * (out_vectors * products + out_vectors * per_vector)
        effort.seconds += self._epilogue_seconds(step, prices)
        effort.input_seconds = spreading / self.groups
        return effort


def convolution_methods(spec: StepSpec, isa: Isa) -> list[Method]:
    """Each that can compute the step."""
    rows, columns = spec.windows
    outputs, inputs = spec.shape.channels // spec.groups, spec.input_channels // spec.groups
    methods: list[Method] = [Gemm(spec, isa, INTERLEAVED, 1)]
    if inputs % 2 == 0 and 0 < outputs % isa.lanes <= isa.lanes // 2:
        methods.append(Gemm(spec, isa, INTERLEAVED, 2))
    if spec.input_channels <= isa.lanes or rows.size == columns.size == 1:
        methods.append(Gemm(spec, isa, PLANAR, 1))
    if columns.stride <= 2:
        methods.append(Planar(spec, isa))
    small = rows.size <= _MOST_DEPTHWISE_ROWS and rows.size * columns.size <= _BLOCK_TERMS
    if inputs == outputs == 1 and spec.groups > 1 and small:
        methods.append(Depthwise(spec, isa))
    if inputs == 1 and columns.stride <= 2 and 0 < rows.size <= _MOST_STENCIL_ROWS and small:
        methods.append(Stencil(spec, isa))
    square = rows.size == columns.size and rows.stride == columns.stride == 1
    whole_vectors = spec.groups == 1 or outputs % isa.lanes == 0
    if square and whole_vectors and not spec.direct_only:
        tiles = _WINOGRAD_TILES.get(rows.size, {}).items()
        methods += [Winograd(spec, isa, tile) for tile, deepest in tiles if inputs <= deepest]
    return methods
