"""Winograd's convolution: the tiles that a window may take, and their weights, scratch and time."""

import math
from typing import NamedTuple

from rowband.machine.isa import Isa
from rowband.planner.geometry import Window
from rowband.planner.integers import ceil_div, round_up
from rowband.planner.kernels.convolutions import Convolution, panel_channels_for
from rowband.planner.kernels.prices import Prices, overflow
from rowband.planner.kernels.specs import FLOATS, INTEGERS, INTERLEAVED, ROUNDED, StepSpec
from rowband.planner.kernels.steps import Effort, Method, Step

_MOST_PLANE_TILES = 12

# The outputs along a side of a tile, by the taps of a part. Tiles of one row have 8 points.
_SQUARE_TILES = {2: (3, 5), 3: (2, 4, 6), 4: (5,), 5: (2, 4)}
_LINE_TILES = {2: (3, 5), 3: (2, 4, 6)}
_ROW_POINTS = 8
_SLOWER_IN_PARTS, _SLICES_IN_PARTS = 1.3, 1.1
_MOST_CHEAP_WEIGHT_BYTES, _WEIGHT_BYTES_PER_TILE = 1 << 20, 64 << 10
_MOST_SIDE_PARTS, _MOST_PARTS = 24, 64
_MOST_SLICED_PLANES = 1024  # of all the parts of a tile with slices: more outgrow the caches

# The most terms of a product for which the error stays within its bound with room to spare, by the
# arithmetic, and then by the planes of a slice and the slices.
_DEEPEST = {
    FLOATS: {
        **{(8, 1): 4096, (16, 1): 16384, (36, 1): 2048, (64, 1): 256},
        **{(8, 4): 2048, (8, 6): 1024, (8, 8): 256, (16, 4): 8192, (36, 4): 1024, (36, 6): 512},
    },
    ROUNDED: {(8, 1): 1024, (16, 1): 4096, (36, 1): 256, (16, 4): 2048},
}
# For an exact tile, by its planes: the most bits of a sum.
_MOST_SUM_BITS = {16: 29, 36: 25}


class Side(NamedTuple):
    """Of a tile, along one axis. One output of one tap takes no transform."""

    outputs: int = 1
    taps: int = 1

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def parts(self, window: Window) -> int:
        span = window.stride * self.taps
        return window.size // span * window.stride + min(window.size % span, window.stride)

    def products(self, window: Window) -> int:
        """A part that lacks its last tap has none at the last point."""
        whole, rest = divmod(window.size, window.stride * self.taps)
        complete = whole * window.stride + max(rest - window.stride * (self.taps - 1), 0)
        return (self.points - 1) * self.parts(window) + complete


# For a volume that is halved within its planes alone.
_OBLONG_SLICE = Side(4, 3), Side(5, 2)


def _tiles(extent: int, period: int, phase: int, outputs: int) -> int:
    covered, spacing = extent + (period - phase if phase else 0), period // outputs
    return covered // period * spacing + min(spacing, covered % period)


class Winograd(Convolution):
    """A tile's slices have a square of points, or else a single row."""

    def __init__(self, spec: StepSpec, isa: Isa, sides: tuple[Side, ...], arithmetic: int) -> None:
        Convolution.__init__(self, "winograd", spec, isa, INTERLEAVED, INTERLEAVED)
        (down, across, along), pairs = sides, list(zip(sides, spec.windows, strict=True))
        self.tiles, self.taps = zip(*sides, strict=True)
        self.tile, self._tile_rows, self._tile_length = across.outputs, down.outputs, along.outputs
        self.row_period, self.column_period, self._line_period = [
            side.outputs * window.dilation if side.outputs > 1 else 1 for side, window in pairs
        ]
        self._parts = math.prod([side.parts(window) for side, window in pairs])
        self._products = math.prod([side.products(window) for side, window in pairs])
        self._slices, self.hides_traffic = along.points, True
        self.planes = down.points * across.points * along.points
        named = [down] * (down not in (Side(), across)) + [across] + [along] * (along != Side())
        self.label = "winograd " + " x ".join([f"F({each.outputs},{each.taps})" for each in named])
        self.label += " by rows" * (down == Side())
        self.label += f" in {self._parts} parts" * (self._parts > 1)
        if arithmetic == FLOATS:
            self._pack(panel_channels_for(self.outputs, isa), round_up(self.outputs, isa.lanes))
            self.weight_bytes *= self._parts
            self._fit_tile(_MOST_PLANE_TILES)
        else:
            self._pack_shorts(isa, arithmetic, self.planes, self._parts, _MOST_PLANE_TILES)

    def suits(self, step: Step) -> bool:
        """Parts multiply the weights, which every band reads again, by up to sixteen."""
        if self._parts == 1 or self.weight_bytes <= _MOST_CHEAP_WEIGHT_BYTES:
            return True
        outputs = self.tile * self._tile_rows * self._tile_length
        return step.elements / step.channels / outputs * _WEIGHT_BYTES_PER_TILE >= self.weight_bytes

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
        return 4 * (floats + step.kernel_rows() * step.columns.size * self.inputs) + 24 * sites

    def effort(self, step: Step, prices: Prices) -> Effort:
        effort, is_row = Effort(), self.planes == _ROW_POINTS
        tiles = _tiles(step.height, self.row_period, step.row_phase, self._tile_rows)
        tiles *= _tiles(step.width, self.column_period, step.column_phase, self.tile)
        tiles *= _tiles(step.length, self._line_period, 0, self._tile_length)
        block = 48 if is_row else 12
        if self._is_streamed(prices) and not is_row:
            block = 24 if self._parts * self.inputs <= 64 else 30 if self._slices == 1 else 36
        effort.sites, effort.block_sites = tiles, min(tiles, round_up(block, self.tile_sites))
        effort.panels = self.groups * ceil_div(self.outputs, self.panel_channels)
        effort.scratch_bytes = self._scratch_bytes(step, effort.block_sites)
        in_vectors = self.groups * self._parts * ceil_div(self.inputs, self.lanes)
        out_vectors, points = ceil_div(step.channels, self.lanes), 1.0 * tiles * self.planes
        # A transform's work per point grows with the points; 36 of them is the unit.
        per_vector = 0.5 + self.planes / self._slices / 72.0 + (0.4 if self._slices > 1 else 0.0)
        per_vector *= prices.transform
        missed = overflow(effort.scratch_bytes + self.weight_bytes, prices.l2_bytes)
        per_vector += 4 * self.lanes * prices.plane_byte * missed
        spreading, sums = points * in_vectors * per_vector, self._parts * prices.tile_vector
        if self.arithmetic == ROUNDED:
            spreading += points * (5 * in_vectors + 12 * self.groups) * prices.fma
            sums += 3 * prices.fma
        elif self.arithmetic == INTEGERS:
            spreading += points * 2 * in_vectors * prices.fma
        products = self._products * self.inputs * self._fma_seconds(tiles, prices)
        effort.seconds = spreading + out_vectors * (tiles * products + points * (sums + per_vector))
        if self._parts > 1:
            effort.seconds *= _SLICES_IN_PARTS if step.has_lines else _SLOWER_IN_PARTS
        effort.seconds += self._epilogue_seconds(step, prices)
        effort.input_seconds = spreading / self.groups
        return effort


def _best_sides(window: Window, sides: list[Side]) -> list[Side]:
    """For each number of points, the side that pads the window least, if it saves products."""
    best: dict[int, tuple[float, Side]] = {}
    for side in sides:
        cost = 1.0 * side.parts(window) * side.points / side.outputs
        if cost < 0.9 * window.size and side.parts(window) <= _MOST_SIDE_PARTS:
            best[side.points] = min(best.get(side.points, (cost, side)), (cost, side))
    return [side for _, side in best.values()]


def _sides_of(tiles: dict[int, tuple[int, ...]]) -> list[Side]:
    return [Side(outputs, taps) for taps, sizes in tiles.items() for outputs in sizes]


def _tile_shapes(windows: tuple[Window, ...]) -> list[tuple[Side, ...]]:
    if any([window.stride > 1 < window.dilation or not window.size for window in windows]):
        return []
    rows, columns, lines = windows
    is_flat = (rows.size, rows.stride) != (columns.size, columns.stride)
    in_rows = [Side(_ROW_POINTS + 1 - taps, taps) for taps in _SQUARE_TILES]
    slices = [
        (Side() if is_flat else across, across)
        for across in _best_sides(columns, in_rows if is_flat else _sides_of(_SQUARE_TILES))
    ]
    if (rows.size, rows.stride, columns.stride, lines.stride) == (3, 1, 2, 2):
        slices.append(_OBLONG_SLICE)
    alongs = Side(), *_best_sides(lines, _sides_of(_LINE_TILES))
    return [(*each, along) for each in slices for along in alongs]


def winograd_methods(spec: StepSpec, isa: Isa, arithmetic: int) -> list[Method]:
    inputs, methods = spec.input_channels // spec.groups, list[Method]()
    if spec.groups > 1 and spec.shape.channels // spec.groups % isa.lanes:
        return methods
    for sides in _tile_shapes(spec.windows):
        (down, across, along), parts = sides, list(map(Side.parts, sides, spec.windows))
        depth, planes = inputs * math.prod(parts), down.points * across.points
        depth *= 2 if across.taps == 2 and arithmetic == ROUNDED else 1  # more outputs
        if spec.integers:
            fits = across.taps <= 3 and along == Side() and down == across
            fits = fits and spec.integers.sum_bits <= _MOST_SUM_BITS.get(planes, -1)
        else:
            fits = depth <= _DEEPEST[arithmetic].get((planes, along.points), 0)
        if along != Side():
            fits = fits and planes * along.points * math.prod(parts) <= _MOST_SLICED_PLANES
        if fits and max(parts) <= _MOST_SIDE_PARTS and math.prod(parts) <= _MOST_PARTS:
            methods.append(Winograd(spec, isa, sides, arithmetic))
    return methods
