"""The memory and the predicted time of one stage in one band layout.

Time is each step's arithmetic, scaled by the overlaps computed twice, plus the bytes that overflow
each cache, plus overheads. It is linear in the prices once each step's split is fixed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rowband.machine.limits import Machine
from rowband.planner.bands import Axis
from rowband.planner.buffers import Lane, LaneNeeds, homes, row_strides, share_slots
from rowband.planner.costs import Costs
from rowband.planner.effort import Effort, effort_of, overflow, vectors, weight_seconds
from rowband.planner.geometry import AXES, ceil_div, round_up
from rowband.planner.kernels import STENCIL_TILE_ROWS
from rowband.planner.layouts import Layout
from rowband.planner.steps import CONVOLUTIONS, PLANAR, Step

# Around each meeting, with the lines that the hardware prefetches.
_SHARED_BYTES = 512

# A team waits for its slowest thread at every step, where lanes even out over a whole piece.
_SLOWEST_OF_TEAM = 1.04


class Setting(NamedTuple):
    """What a stage's price depends on beside its own steps."""

    machine: Machine
    costs: Costs
    images: int  # in one pass
    weight_bytes: int  # of the whole network
    array_bytes: int  # of all inputs and outputs


class Price(NamedTuple):
    """For one pass. Lists have an entry for each step."""

    seconds: float
    arithmetic_seconds: float
    step_seconds: list[float]
    by_channels: list[bool]


class _Misses(NamedTuple):
    """The shares of some working sets that overflow a cache."""

    cycle_l2: float  # all that a lane touches between two bands of the same step
    cycle_l3: float
    cold_l2: float  # all the network's weights
    cold_l3: float
    band_l3: float


class StageModel:
    def __init__(self, steps: Sequence[Step], setting: Setting) -> None:
        self.steps, self.setting = steps, setting
        self.rows, self.columns = (Axis(steps, axis) for axis in AXES)
        self.efforts = [effort_of(step, setting.machine, setting.costs) for step in steps]
        self.homes = homes(steps)
        self._unbuffered = {index for index, step in enumerate(steps) if step.kernel == "store"}
        for index, home in enumerate(self.homes):
            if home >= 0 and steps[home].layout == steps[home].input_layout:
                self.efforts[home] = self.efforts[home]._replace(seconds=0.0)
                self._unbuffered.add(index)
        self.weight_bytes = sum(effort.weight_bytes for effort in self.efforts)
        self._lanes = lanes = setting.machine.vectors.lanes
        self._areas = [step.shape.height * step.shape.width for step in steps]
        self._pixel_bytes = [
            4 * lanes * vectors(step.shape, step.layout, lanes) / area
            for step, area in zip(steps, self._areas, strict=True)
        ]
        self._pixel_seconds = [
            effort.seconds / area for effort, area in zip(self.efforts, self._areas, strict=True)
        ]
        self._sources = [[operand.source for operand in step.inputs] for step in steps]
        sizes = map(float.__mul__, self._pixel_bytes, map(float, self._areas))
        self._slots = share_slots(
            steps,
            [size * (step.kernel != "store") for size, step in zip(sizes, steps, strict=True)],
        )
        self._scratch_bytes = max(effort.scratch_bytes for effort in self.efforts)
        self._starts_grouped = next(
            (s.groups > 1 for s in steps if s.kernel in CONVOLUTIONS), False
        )
        self._row_bytes: dict[int, list[int]] = {}

    def needs(self, layout: Layout) -> LaneNeeds:
        if layout.strip_columns not in self._row_bytes:
            held = self.columns.pieces(layout.strip_columns).held
            self._row_bytes[layout.strip_columns] = [
                4 * row_strides(step, columns, self._lanes)[2]
                for step, columns in zip(self.steps, held, strict=True)
            ]
        band = most = self.rows.pieces(layout.piece_rows).computed
        ring = [0] * len(most)
        if layout.band_rows:
            bands = self.rows.bands(layout.band_rows)
            band, ring = list(map(min, bands.fresh, most)), list(map(min, bands.ring, most))
        row_bytes = self._row_bytes[layout.strip_columns]
        return LaneNeeds(self._slots, row_bytes, band, ring, self._scratch_bytes, layout.team)

    def _rounds(self, layout: Layout) -> float:
        """The time of all lanes together, in whole images done by one."""
        pieces = ceil_div(self.rows.extent, layout.piece_rows) * ceil_div(
            self.columns.extent, layout.strip_columns
        )
        rounds = ceil_div(self.setting.images * pieces, layout.lanes)
        full = layout.piece_rows * layout.strip_columns / (self.rows.extent * self.columns.extent)
        return min(rounds * full, self.setting.images)

    def arithmetic_seconds(self, layout: Layout) -> float:
        """A lower bound of the price, and quick."""
        rows = self.rows.pieces(layout.piece_rows).total
        columns = self.columns.pieces(layout.strip_columns).total
        total = sum(map(math.prod, zip(self._pixel_seconds, rows, columns, strict=True)))
        return total * self._rounds(layout) / layout.team

    def _array_seconds(self, index: int, rows: float, columns: float) -> float:
        """One band's share of the array that a load or a store moves."""
        step, (machine, costs, _, _, array_bytes) = self.steps[index], self.setting
        planar = (step.input_layout if step.kernel == "load" else step.layout) == PLANAR
        runs = (step.shape.channels if planar else 1) * (rows if columns < step.shape.width else 1)
        size = max(array_bytes, 4 * step.shape.elements)
        per_byte = costs.array_byte * overflow(size, machine.l2_bytes)
        per_byte += costs.memory_byte * overflow(size, machine.l3_bytes)
        return 4 * step.shape.channels * rows * columns * per_byte + runs * costs.array_run

    def _cache_misses(self, layout: Layout, lane: Lane) -> _Misses:
        machine, weights = self.setting.machine, self.weight_bytes
        l2, l3 = machine.l2_bytes, machine.l3_bytes
        buffers = lane.ring_bytes + lane.band_bytes
        cycle_l2 = overflow(buffers / layout.team + weights + lane.scratch_bytes, l2)
        cycle_l3 = overflow(buffers * layout.lanes + weights, l3)
        return _Misses(
            cycle_l2,
            cycle_l3,
            max(cycle_l2, overflow(self.setting.weight_bytes, l2)),
            max(cycle_l3, overflow(self.setting.weight_bytes, l3)),
            # Bands get about half of the last level: arrays and other cores stream through it.
            overflow(lane.band_bytes * layout.lanes, l3 / 2),
        )

    def _weight_seconds(
        self, effort: Effort, size: float, sites: float, calls: float, misses: _Misses
    ) -> float:
        """One call's passes over some of a step's weights. The first call finds them cold."""
        machine, costs = self.setting.machine, self.setting.costs
        passes = math.ceil(sites / effort.block_sites)
        block, cold = sites / passes, 1 / max(calls, 1)
        l2_miss = misses.cycle_l2 + (misses.cold_l2 - misses.cycle_l2) * cold
        l3_miss = misses.cycle_l3 + (misses.cold_l3 - misses.cycle_l3) * cold
        seconds = weight_seconds(size, block, l2_miss, l3_miss, costs)
        if passes > 1:
            l2_miss = overflow(size + effort.scratch_bytes, machine.l2_bytes)
            l3_miss = overflow(size, machine.l3_bytes)
            seconds += (passes - 1) * weight_seconds(size, block, l2_miss, l3_miss, costs)
        return seconds

    def _stencil_seconds(self, index: int, rows: float, columns: float, shared: bool) -> float:
        """What short bands add: part-filled tiles and, where threads share planes, their edges."""
        height = self.steps[index].shape.height
        filled = height / round_up(height, STENCIL_TILE_ROWS)
        idle_rows = round_up(math.ceil(rows), STENCIL_TILE_ROWS) * filled - rows
        edge = shared * STENCIL_TILE_ROWS * self._pixel_bytes[index] * (self.homes[index] >= 0)
        per_column = max(idle_rows, 0) * self._pixel_seconds[index]
        return columns * (per_column + edge * self.setting.costs.repartition_byte / 4)

    def price(self, layout: Layout, by_channels: Sequence[bool] | None = None) -> Price:
        """A team splits each convolution by pixels or by output channels, whichever is cheaper once
        a repartition of its input is counted; other steps keep the split that arrives. Loads split
        by pixels, or else by channels if a grouped convolution can keep that split."""
        price = self._price(layout, by_channels, False)
        if layout.team > 1 and by_channels is None and self._starts_grouped:
            return min(price, self._price(layout, None, True))
        return price

    def _shared_line_seconds(self, index: int, threads: int) -> float:
        """Threads that write parts of each plane contend for the cache lines where they meet."""
        step = self.steps[index]
        if threads == 1 or step.kernel != "store" or step.layout != PLANAR:
            return 0.0
        return step.shape.channels * _SHARED_BYTES * self.setting.costs.repartition_byte

    def _price(
        self, layout: Layout, by_channels: Sequence[bool] | None, loads_by_channels: bool
    ) -> Price:
        costs, l2, team = self.setting.costs, self.setting.machine.l2_bytes, layout.team
        down = self.rows.pieces(layout.piece_rows)
        across = self.columns.pieces(layout.strip_columns)
        needs, rounds = self.needs(layout), self._rounds(layout)
        misses = self._cache_misses(layout, needs.lane())
        ring_price = costs.hidden_byte * misses.cycle_l2 + costs.memory_byte * misses.cycle_l3
        overhead = costs.step + (costs.barrier if team > 1 else 0.0)
        wait = _SLOWEST_OF_TEAM if team > 1 else 1.0
        exchange = costs.repartition_byte * (team - 1) / team
        made: list[float] = []
        seconds: list[float] = []
        splits: list[bool] = []
        for i, (step, effort) in enumerate(zip(self.steps, self.efforts, strict=True)):
            # From here on, quantities are those of one call: one band of one strip.
            per_piece = max(down.total[i] / down.number / (needs.band_rows[i] or 1), 1)
            bands = down.number * (math.ceil(per_piece) if per_piece < 16 else per_piece)
            strips = max(across.total[i] / (across.computed[i] or 1), 1)
            rows, columns = down.total[i] / bands, across.total[i] / strips
            calls, share = bands * strips * rounds, rows * columns / self._areas[i]
            made.append(0.0 if i in self._unbuffered else rows * columns * self._pixel_bytes[i])
            read = sum([made[source] for source in self._sources[i]])
            touched = (made[i] + read) / team + effort.weight_bytes + effort.scratch_bytes
            per_byte = costs.hidden_byte if step.kernel in ("winograd", "gemm") else costs.l3_byte
            per_byte = per_byte * overflow(touched, l2) + costs.memory_byte * misses.band_l3
            carried = min(needs.ring_rows[i], 2 * rows) * needs.row_bytes[i]
            work = effort.seconds * share + (made[i] + read) * per_byte + carried * ring_price
            if step.kernel in ("load", "store"):
                work += self._array_seconds(i, rows, columns)

            arriving = splits[self._sources[i][0]] if self._sources[i] else loads_by_channels
            choices: tuple[bool, ...] = (False,)
            if by_channels is not None:
                choices = (by_channels[i],)
                arriving = arriving if self._sources[i] else by_channels[i]
            elif team > 1 and effort.panels > 1:
                choices = (False, True) if step.kernel in CONVOLUTIONS else (arriving,)
            best, sites = (math.inf, False), max(effort.sites * share, 1.0)
            for channels in choices:
                units = effort.panels if channels else math.ceil(sites)
                part = ceil_div(units, team) / units
                time = work * part * wait + overhead
                if channels and effort.block_sites and step.groups == 1:
                    time += effort.input_seconds * share * (1 - part) + read * exchange
                elif channels != arriving:
                    time += read * exchange / team
                if not channels:
                    # Steps reuse one another's buffers, so many lines were last another thread's.
                    time += made[i] * exchange * part
                if not channels and layout.split != "batch":
                    time += self._shared_line_seconds(i, layout.threads) / (
                        1 if team > 1 else bands
                    )
                if effort.block_sites:
                    size = effort.weight_bytes * (part if channels else 1.0)
                    own_sites = sites if channels else sites * part
                    time += self._weight_seconds(effort, size, own_sites, calls, misses)
                elif step.kernel == "stencil" and channels:
                    time += self._stencil_seconds(i, rows, columns, False) * part
                elif step.kernel == "stencil":
                    shared = team > 1 or (layout.split == "rows" and bands == down.number)
                    time += self._stencil_seconds(i, rows * part, columns, shared)
                best = min(best, (time, channels))
            seconds.append(best[0] * calls)
            splits.append(best[1])
        total = sum(seconds) + (costs.wake if layout.threads > 1 else 0.0)
        return Price(total, self.arithmetic_seconds(layout), seconds, splits)
