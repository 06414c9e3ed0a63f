"""The direct convolution kernels: the tiles, weights, scratch memory and time of each."""

from rowband.machine.isa import Isa
from rowband.planner.integers import ceil_div, round_up
from rowband.planner.kernels.prices import Prices
from rowband.planner.kernels.specs import (
    ARITHMETIC_NAMES,
    BYTES,
    INTERLEAVED,
    PLANAR,
    ROUNDED,
    Kernel,
    StepSpec,
)
from rowband.planner.kernels.steps import Effort, Footprint, Method, Step

_MOST_DIRECT_SITES = 8
_PLANAR_CHANNELS = {16: 6, 32: 8}  # in a panel, by the number of registers
_DEPTHWISE_SUMS = 8
_STENCIL_TILE_ROWS = 8

# A GEMM on many planar channels meets a new cache line at every term, for every panel. A copy
# repays that, unless there is one panel and it is narrow.
_PLANE_WALK, _REPEATED_WALK = 1.06, 1.22

# A float32 sum of this many terms stays within the error bound of "direct" even when every
# rounding falls the same way. Longer sums are taken in blocks.
BLOCK_TERMS = 256
_BLOCK_WEIGHTS = 8192  # of a panel, which stay in the first-level cache
_BLOCK_WORDS = 512  # of integers, whose partial sums cost more than their weights' misses


def _word_terms(arithmetic: int) -> int:
    return 4 if arithmetic == BYTES else 2


def _even_panel(units: int, most: int) -> int:
    return ceil_div(units, ceil_div(units, most))


def panel_channels_for(outputs: int, isa: Isa) -> int:
    """On AVX2 a tile three vectors wide loads least, unless it leaves much to a panel of one."""
    vectors = ceil_div(outputs, isa.lanes)
    if isa.lanes == 8 and (vectors % 3 != 1 or vectors >= 16):
        return _even_panel(vectors, 3) * isa.lanes
    return _even_panel(vectors, isa.registers // 8) * isa.lanes


def _is_pointwise(along: Footprint) -> bool:
    return along.size == along.stride == along.dilation == 1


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
        self.planes = spec.window_taps
        self.tile_sites = 0  # pixels, vectors of pixels or Winograd tiles in one register tile
        self._share = 1.0  # of the time of a product in float32

    def _pack(self, panel_channels: int, padded_outputs: int) -> None:
        self.panel_channels = panel_channels
        self.weight_bytes = 4 * padded_outputs * self.groups * self.inputs * self.planes

    def _pack_shorts(self, isa: Isa, arithmetic: int, planes: int, runs: int, most: int) -> None:
        """For matrices of 16-bit integers, each with some runs of the input channels."""
        self.arithmetic, self._share = arithmetic, isa.integer_share
        self.label += f", {ARITHMETIC_NAMES[arithmetic]}"
        width = _even_panel(ceil_div(self.outputs, isa.lanes), isa.registers // 8)
        self.panel_channels = width * isa.lanes
        self.tile_sites = min(most, (isa.registers - 2 - width) // width)
        self.spare_floats = planes * runs * self.inputs * self.panel_channels
        words = runs * ceil_div(self.inputs, _word_terms(arithmetic))
        matrices = planes * (1 + words) * round_up(self.outputs, isa.lanes)
        self.weight_bytes = 4 * (16 + self.groups * (round_up(self.inputs, 16) + matrices))

    def _fit_tile(self, most_sites: int) -> None:
        vectors = self.panel_channels * self.fold // self.lanes
        self.tile_sites = min(most_sites, (self.registers - 1 - vectors) // vectors)

    def _fma_seconds(self, sites: int, prices: Prices) -> float:
        """A tile with few sums waits for their latency, and a narrow one for its loads."""
        width = 1.0 * self.panel_channels * self.fold / self.lanes
        height = 1.0 * sites / ceil_div(sites, self.tile_sites)
        return self._share * prices.fma * max(1.0, 8 / (width * height), 1 / width + 1 / height)

    def _is_streamed(self, prices: Prices) -> bool:
        """While the weights stay in the second-level cache, small blocks keep the rest there too.
        Weights that do not are streamed, and a block must be long enough to hide their arrival."""
        return self.weight_bytes > 0.75 * prices.l2_bytes

    def _block_sites(self, prices: Prices) -> int:
        return 256 if self._is_streamed(prices) else 96

    def _direct_effort(self, step: Step, prices: Prices, sites: int, sums: int) -> Effort:
        """With the time to set up pointers. A site has `sums` floats for each channel."""
        effort = Effort()
        effort.sites = sites
        effort.panels = self.groups * ceil_div(self.outputs, self.panel_channels)
        effort.block_sites = min(round_up(self._block_sites(prices), self.tile_sites), sites)
        padded = effort.block_sites + _MOST_DIRECT_SITES
        pointers = round_up((step.kernel_rows() + 3) * padded, 8) + step.columns.size * self.inputs
        effort.scratch_bytes = 4 * round_up(padded * self.panel_channels * sums, 16) + 8 * pointers
        effort.seconds = (step.kernel_rows() + 1) * (1 + effort.panels / 2.0) * prices.site
        return effort


class Gemm(Convolution):
    """Through row pointers, with vectors along the output channels. It takes any layer."""

    def __init__(self, spec: StepSpec, isa: Isa, planar_input: bool, fold: int) -> None:
        Convolution.__init__(self, "gemm", spec, isa, planar_input, INTERLEAVED)
        self.label = "1x1 gemm" if self.planes == 1 else "direct gemm"
        self.fold, self.hides_traffic = fold, True
        panel = panel_channels_for(self.outputs, isa)
        if fold > 1:
            vectors = ceil_div(fold * self.outputs, isa.lanes)
            panel = _even_panel(vectors, min(isa.registers // 8, 3)) * isa.lanes // fold
        self.block_terms = min(BLOCK_TERMS, _BLOCK_WEIGHTS // (panel * fold) // 32 * 32)
        self._pack(panel, round_up(self.outputs, isa.lanes // fold))
        self._fit_tile(_MOST_DIRECT_SITES)

    def _walks_planes(self) -> bool:
        return self.planar_input and self.groups * self.inputs > self.lanes

    def suits(self, step: Step) -> bool:
        pointwise = _is_pointwise(step.rows) and _is_pointwise(step.columns) and not step.margins
        is_plain = pointwise and _is_pointwise(step.lines) and not step.is_crowded
        return is_plain or not self._walks_planes()

    def reads_in_place(self, step: Step) -> bool:
        return step.margins <= 0

    def effort(self, step: Step, prices: Prices) -> Effort:
        sites, terms, fold = step.height * step.row_pixels, self.planes * self.inputs, self.fold
        effort = self._direct_effort(step, prices, sites, fold)
        sums = self.groups * ceil_div(fold * self.outputs, self.lanes)
        per_term = 1.0 * sums / fold * self._fma_seconds(sites, prices)
        if self._walks_planes():
            waits = self.registers == 32 or effort.panels > 1
            per_term *= _REPEATED_WALK if waits else _PLANE_WALK
        blocks = ceil_div(max(1, ceil_div(terms, self.block_terms)), fold) + 3 * (fold - 1)
        per_site = terms * per_term + sums * blocks * prices.tile_vector + effort.seconds
        effort.seconds = sites * per_site + self._epilogue_seconds(step, prices)
        return effort


class Unfolded(Convolution):
    """A GEMM in integers, on windows that are copied into rows."""

    def __init__(self, spec: StepSpec, isa: Isa, arithmetic: int) -> None:
        Convolution.__init__(self, "unfolded", spec, isa, INTERLEAVED, INTERLEAVED)
        self.label = "1x1 gemm" if self.planes == 1 else "direct gemm"
        self.block_terms, self.hides_traffic = _BLOCK_WORDS, True
        self._words = self.planes * ceil_div(self.inputs, _word_terms(arithmetic))
        self._pack_shorts(isa, arithmetic, 1, self.planes, _MOST_DIRECT_SITES)

    def reads_in_place(self, step: Step) -> bool:
        return step.margins <= 0

    def _block_sites(self, prices: Prices) -> int:
        """Their rows take up to a third of the second-level cache."""
        most = 240 if self._is_streamed(prices) else 96
        return max(min(most, int(prices.l2_bytes / (12 * self._words))), 24)

    def effort(self, step: Step, prices: Prices) -> Effort:
        sites, terms = step.height * step.row_pixels, self.planes * self.inputs
        effort = self._direct_effort(step, prices, sites, 1)
        pitch = (ceil_div(self._words + self.lanes - 1, 16) | 1) * 16
        effort.scratch_bytes += 4 * (round_up(effort.block_sites, 16) * (pitch + 2) + terms)
        starts = step.kernel_rows() * (effort.block_sites + _MOST_DIRECT_SITES)
        effort.scratch_bytes += round_up(8 * starts, 64)
        pixels, across = self.planes, step.columns
        if self.arithmetic != ROUNDED and across.dilation == 1:  # then sites share their pixels
            pixels = step.kernel_rows() * min(across.size, across.stride)
        read = pixels * (ceil_div(self.inputs, self.lanes) + 1) + 4
        unfolding = read * prices.fma * (8 if self.arithmetic == ROUNDED else 4)
        vectors = ceil_div(self.outputs, self.lanes)
        sums = vectors * (ceil_div(self._words, self.block_terms) + 4)
        products = 2 * self._words * vectors * self._fma_seconds(sites, prices)
        per_site = self.groups * (unfolding + products + sums * prices.tile_vector) + effort.seconds
        effort.seconds = sites * per_site + self._epilogue_seconds(step, prices)
        effort.input_seconds = sites * unfolding
        return effort


class Planar(Convolution):
    """With vectors along the width, for few channels."""

    def __init__(self, spec: StepSpec, isa: Isa) -> None:
        Convolution.__init__(self, "planar", spec, isa, PLANAR, PLANAR)
        self.label, self.block_terms = "direct planar", BLOCK_TERMS
        self.takes_lines = spec.windows[2].stride == 1
        self._pack(_even_panel(self.outputs, _PLANAR_CHANNELS[isa.registers]), self.outputs)
        self.tile_sites = min(_MOST_DIRECT_SITES, (isa.registers - 1) // (self.panel_channels + 1))

    def effort(self, step: Step, prices: Prices) -> Effort:
        by_lines = step.has_lines and not (
            _is_pointwise(step.columns) and _is_pointwise(step.lines)
        )
        sites, terms = (
            step.height * ceil_div(step.row_pixels, self.lanes),
            self.planes * self.inputs,
        )
        if by_lines:
            sites = step.height * step.width * ceil_div(step.length, self.lanes)
        effort = self._direct_effort(step, prices, sites, self.lanes)
        loads = effort.panels * (1.5 if by_lines else step.columns.stride) * prices.planar_load
        if step.has_lines:  # for the masks
            effort.scratch_bytes += 64 * step.lines.size * (effort.block_sites + _MOST_DIRECT_SITES)
        blocks = max(1, ceil_div(terms, self.block_terms))
        per_site = terms * (step.channels * prices.fma + loads)
        if 4 * self.lanes * self.inputs * effort.block_sites > prices.l2_bytes:
            per_site *= _PLANE_WALK
        if self.inputs == self.outputs == 1:  # no load serves two sums
            per_site *= 1.5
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
        effort.sites, effort.panels = (
            step.height * step.row_pixels,
            ceil_div(step.channels, self.lanes),
        )
        loads = step.kernel_rows() * step.columns.stride
        per_vector = (self.planes + loads) * prices.depthwise_fma + prices.tile_vector
        if step.columns.size + _DEPTHWISE_SUMS >= self.registers - 1:  # no register is spare
            per_vector *= 1.4
        effort.seconds = step.vectors(self.planar, self.lanes) * per_vector
        effort.seconds += self._epilogue_seconds(step, prices)
        return effort


class Stencil(Convolution):
    """With vectors along the width, for filters of one input channel."""

    def __init__(self, spec: StepSpec, isa: Isa) -> None:
        Convolution.__init__(self, "stencil", spec, isa, PLANAR, PLANAR)
        self.row_group, self.takes_lines = _STENCIL_TILE_ROWS, False
        self._pack(1, self.outputs)

    def reads_in_place(self, step: Step) -> bool:
        return True

    def effort(self, step: Step, prices: Prices) -> Effort:
        effort, across = Effort(), ceil_div(step.width, self.lanes)
        effort.sites, effort.panels = (
            step.height * step.row_pixels,
            ceil_div(step.channels, self.lanes),
        )
        sums = 1.0 * step.channels * round_up(step.height, self.row_group) * across
        loads = step.rows.stride + step.rows.size / 8.0
        loads = round_up(step.columns.size, step.columns.stride) * loads * prices.stencil_load
        if self.registers < 32:  # masks are dear, and only the two tiles at a row's ends use them
            loads *= 1 + min(2.0 / across, 1.0)
        effort.seconds = sums * (self.planes * prices.fma + loads + prices.tile_vector)
        effort.seconds += step.channels * step.height * 2 * prices.site
        effort.seconds += self._epilogue_seconds(step, prices)
        return effort
