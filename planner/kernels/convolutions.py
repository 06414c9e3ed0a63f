"""The convolution kernels: what each accepts, and its tiles, weights, scratch memory and time."""

from rowband.machine.isa import Isa
from rowband.planner.geometry import Window
from rowband.planner.integers import ceil_div, round_up
from rowband.planner.kernels.prices import Prices, overflow
from rowband.planner.kernels.specs import (
    ARITHMETIC_NAMES,
    BYTES,
    FEWEST_SHORT_INPUTS,
    FLOATS,
    INTEGERS,
    INTERLEAVED,
    MOST_ROUNDED_TERMS,
    PLANAR,
    ROUNDED,
    Kernel,
    StepSpec,
)
from rowband.planner.kernels.steps import Effort, Footprint, Method, Step

_MOST_DIRECT_SITES = 8
_MOST_PLANE_TILES = 12
_PLANAR_CHANNELS = {16: 6, 32: 8}  # in a panel, by the number of registers
_MOST_DEPTHWISE_ROWS = 32
_DEPTHWISE_SUMS = 8
_MOST_STENCIL_ROWS = 8
_STENCIL_TILE_ROWS = 8

# A GEMM on many planar channels meets a new cache line at every term, for every panel. Tiles of
# 16 registers have too little arithmetic to hide that, so there a second panel repays a copy.
_PLANE_WALK, _REPEATED_WALK = 1.06, 1.22

# A float32 sum of this many terms stays within the error bound of "direct" even when every
# rounding falls the same way. Longer sums are taken in blocks.
_BLOCK_TERMS = 256

# Winograd's tiles, as outputs by the taps of a part. Those of one row have 8 points.
_SQUARE_TILES = {2: (3, 5), 3: (2, 4, 6), 4: (5,), 5: (2, 4)}
_ROW_POINTS = 8
_SLOWER_IN_PARTS = 1.1
_MOST_CHEAP_WEIGHT_BYTES, _WEIGHT_BYTES_PER_TILE = 1 << 20, 64 << 10
_MOST_SIDE_PARTS, _MOST_PARTS = 24, 64

# The most terms of a product for which the error stays within its bound with room to spare, by the
# arithmetic and then by the planes.
_DEEPEST = {
    FLOATS: {8: 4096, 16: 16384, 36: 2048, 64: 256},
    ROUNDED: {1: MOST_ROUNDED_TERMS, 8: 1024, 16: 4096, 36: 256},
}
# For an exact tile, by its planes: the most bits of a sum.
_MOST_SUM_BITS = {16: 29, 36: 25}


def _word_terms(arithmetic: int) -> int:
    return 4 if arithmetic == BYTES else 2


def _even_panel(units: int, most: int) -> int:
    return ceil_div(units, ceil_div(units, most))


def _panel_channels(outputs: int, isa: Isa) -> int:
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
        self.planes = spec.windows[0].size * spec.windows[1].size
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
        pointers = round_up((step.rows.size + 3) * padded, 8) + step.columns.size * self.inputs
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
        pointwise = _is_pointwise(step.rows) and _is_pointwise(step.columns) and not step.margins
        return not self._walks_planes() or (pointwise and not step.is_crowded)

    def reads_in_place(self, step: Step) -> bool:
        return step.margins <= 0

    def effort(self, step: Step, prices: Prices) -> Effort:
        sites, terms, fold = step.height * step.width, self.planes * self.inputs, self.fold
        effort = self._direct_effort(step, prices, sites, fold)
        sums = self.groups * ceil_div(fold * self.outputs, self.lanes)
        per_term = 1.0 * sums / fold * self._fma_seconds(sites, prices)
        if self._walks_planes():
            waits = self.registers < 32 and effort.panels > 1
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
        self.block_terms, self.hides_traffic = _BLOCK_TERMS, True
        self._words = self.planes * ceil_div(self.inputs, _word_terms(arithmetic))
        self._pack_shorts(isa, arithmetic, 1, self.planes, _MOST_DIRECT_SITES)

    def reads_in_place(self, step: Step) -> bool:
        return step.margins <= 0

    def _block_sites(self, prices: Prices) -> int:
        """Their rows take up to a third of the second-level cache."""
        most = 240 if self._is_streamed(prices) else 96
        return max(min(most, int(prices.l2_bytes / (12 * self._words))), 24)

    def effort(self, step: Step, prices: Prices) -> Effort:
        sites, terms = step.height * step.width, self.planes * self.inputs
        effort = self._direct_effort(step, prices, sites, 1)
        pitch = (ceil_div(self._words + self.lanes - 1, 16) | 1) * 16
        effort.scratch_bytes += 4 * (round_up(effort.block_sites, 16) * (pitch + 2) + terms)
        read = self.planes * (ceil_div(self.inputs, self.lanes) + 1) + 4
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
        self.label, self.block_terms = "direct planar", _BLOCK_TERMS
        self._pack(_even_panel(self.outputs, _PLANAR_CHANNELS[isa.registers]), self.outputs)
        self.tile_sites = min(_MOST_DIRECT_SITES, (isa.registers - 1) // (self.panel_channels + 1))

    def effort(self, step: Step, prices: Prices) -> Effort:
        sites, terms = step.height * ceil_div(step.width, self.lanes), self.planes * self.inputs
        effort = self._direct_effort(step, prices, sites, self.lanes)
        loads = effort.panels * step.columns.stride * prices.planar_load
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
        effort.sites, effort.panels = step.height * step.width, ceil_div(step.channels, self.lanes)
        loads = step.rows.size * step.columns.stride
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


def _parts(window: Window, taps: int) -> tuple[int, int]:
    """How many parts of so many taps the window has, and how many of them have all their taps."""
    size, stride = window.size, window.stride
    whole, rest = size // (stride * taps), size % (stride * taps)
    return whole * stride + min(rest, stride), whole * stride + max(rest - stride * (taps - 1), 0)


class Winograd(Convolution):
    """With square tiles, or else `flat` ones of a single row."""

    def __init__(
        self, spec: StepSpec, isa: Isa, tile: int, taps: int, flat: bool, arithmetic: int
    ) -> None:
        Convolution.__init__(self, "winograd", spec, isa, INTERLEAVED, INTERLEAVED)
        rows, columns = spec.windows
        self.tile, self.taps, self.hides_traffic = tile, taps, True
        self.tile_rows, self.row_taps = (1, 1) if flat else (tile, taps)
        self.row_period = 1 if flat else tile * rows.dilation
        self.column_period, points = tile * columns.dilation, tile + taps - 1
        (down, whole_down), (across, whole_across) = (
            _parts(rows, self.row_taps),
            _parts(columns, taps),
        )
        self._parts, self.planes = down * across, points if flat else points**2
        # A part that lacks its last tap has no product at the last point.
        self._products = ((points - 1) * across + whole_across) * (
            down if flat else (points - 1) * down + whole_down
        )
        self.label = f"winograd F({tile},{taps})" + " by rows" * flat
        self.label += f" in {self._parts} parts" * (self._parts > 1)
        if arithmetic == FLOATS:
            self._pack(_panel_channels(self.outputs, isa), round_up(self.outputs, isa.lanes))
            self.weight_bytes *= self._parts
            self._fit_tile(_MOST_PLANE_TILES)
        else:
            self._pack_shorts(isa, arithmetic, self.planes, self._parts, _MOST_PLANE_TILES)

    def suits(self, step: Step) -> bool:
        """Parts multiply the weights, which every band reads again, by up to sixteen."""
        if self._parts == 1 or self.weight_bytes <= _MOST_CHEAP_WEIGHT_BYTES:
            return True
        tiles = 1.0 * step.height * step.width / (self.tile * self.tile_rows)
        return tiles * _WEIGHT_BYTES_PER_TILE >= self.weight_bytes

    def _plane_floats(self, channels: int, sites: int) -> int:
        return (ceil_div(sites * channels, 16) | 1) * 16

    def _scratch_bytes(self, step: Step, sites: int) -> int:
        """The engine checks this against its own layout of the scratch."""
        inputs, panel = self._parts * round_up(self.inputs, self.lanes), self.panel_channels
        if self.outputs <= panel:
            floats = (self.planes + 1) * self._plane_floats(max(inputs, panel), sites)
        else:
            floats = self._plane_floats(inputs, sites) + self._plane_floats(panel, sites)
            floats *= self.planes
        if self.arithmetic == ROUNDED:  # its scales, which a last vector of tiles may read past
            floats += self.planes * round_up(sites, 16) + self.lanes**2
        return 4 * (floats + step.rows.size * step.columns.size * self.inputs) + 16 * sites

    def effort(self, step: Step, prices: Prices) -> Effort:
        effort, is_flat = Effort(), self.tile_rows == 1
        spacing = 1 if is_flat else step.rows.dilation
        tiles = _tiles(step.height, self.row_period, step.row_phase, spacing)
        tiles *= _tiles(step.width, self.column_period, step.column_phase, step.columns.dilation)
        block = 48 if is_flat else 12
        if self._is_streamed(prices) and not is_flat:
            block = 30 if self._parts * self.inputs > 64 else 24
        effort.sites, effort.block_sites = tiles, min(tiles, round_up(block, self.tile_sites))
        effort.panels = self.groups * ceil_div(self.outputs, self.panel_channels)
        effort.scratch_bytes = self._scratch_bytes(step, effort.block_sites)
        in_vectors = self.groups * self._parts * ceil_div(self.inputs, self.lanes)
        out_vectors, points = ceil_div(step.channels, self.lanes), 1.0 * tiles * self.planes
        # A transform's work per point grows with the points; 36 of them is the unit.
        per_vector = prices.transform * (0.5 + self.planes / 72.0)
        missed = overflow(effort.scratch_bytes + self.weight_bytes, prices.l2_bytes)
        per_vector += 4 * self.lanes * prices.plane_byte * missed
        spreading, sums = points * in_vectors * per_vector, self._parts * prices.tile_vector
        if self.arithmetic == ROUNDED:
            spreading += points * (5 * in_vectors + 12 * self.groups) * prices.fma
            sums += 3 * prices.fma
        elif self.arithmetic == INTEGERS:
            spreading += points * 3 * in_vectors * prices.fma
        products = self._products * self.inputs * self._fma_seconds(tiles, prices)
        effort.seconds = spreading + out_vectors * (tiles * products + points * (sums + per_vector))
        effort.seconds *= _SLOWER_IN_PARTS if self._parts > 1 else 1.0
        effort.seconds += self._epilogue_seconds(step, prices)
        effort.input_seconds = spreading / self.groups
        return effort


def _tile_shapes(rows: Window, columns: Window) -> list[tuple[int, int, bool]]:
    """Outputs, taps and flatness of the tiles that pad the window least, for each size of tile."""
    if any(window.stride > 1 < window.dilation or not window.size for window in (rows, columns)):
        return []
    flat, best = rows[:2] != columns[:2], dict[int, tuple[float, int, int]]()
    for taps, sizes in _SQUARE_TILES.items():
        down, across = _parts(rows, 1 if flat else taps)[0], _parts(columns, taps)[0]
        if max(down, across) > _MOST_SIDE_PARTS or down * across > _MOST_PARTS:
            continue
        for tile in (_ROW_POINTS + 1 - taps,) if flat else sizes:
            points = tile + taps - 1
            cost = 1.0 * across * points / tile
            if cost < 0.9 * columns.size:
                best[points] = min(best.get(points, (cost, tile, taps)), (cost, tile, taps))
    return [(tile, taps, flat) for _, tile, taps in best.values()]


def _winograd_methods(spec: StepSpec, isa: Isa, arithmetic: int) -> list[Method]:
    rows, columns = spec.windows
    inputs, methods = spec.input_channels // spec.groups, list[Method]()
    if spec.groups > 1 and spec.shape.channels // spec.groups % isa.lanes:
        return methods
    for tile, taps, flat in _tile_shapes(rows, columns):
        depth = inputs * _parts(rows, 1 if flat else taps)[0] * _parts(columns, taps)[0]
        depth *= 2 if taps == 2 and arithmetic == ROUNDED else 1  # such tiles have more outputs
        planes = (tile + taps - 1) ** (2 - flat)
        if spec.integers:
            fits = taps <= 3 and spec.integers.sum_bits <= _MOST_SUM_BITS.get(planes, -1)
        else:
            fits = depth <= _DEEPEST[arithmetic].get(planes, 0)
        if fits:
            methods.append(Winograd(spec, isa, tile, taps, flat, arithmetic))
    return methods


def convolution_methods(spec: StepSpec, isa: Isa) -> list[Method]:
    """Each that can compute the step."""
    if spec.integers:
        of_bytes = isa.multiplies_bytes and spec.integers.zero_point is not None
        direct = Unfolded(spec, isa, BYTES if of_bytes else INTEGERS)
        return [direct, *_winograd_methods(spec, isa, INTEGERS)]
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
    if not spec.direct_only:
        methods += _winograd_methods(spec, isa, FLOATS)
    if spec.may_round and isa.integer_share < 1 and inputs >= FEWEST_SHORT_INPUTS:
        if not spec.direct_only:
            methods += _winograd_methods(spec, isa, ROUNDED)
        if 0 < rows.size * columns.size * inputs <= _DEEPEST[ROUNDED][1]:
            methods.append(Unfolded(spec, isa, ROUNDED))
    return methods
