"""The memory and the predicted time of one stage in one band layout.

Time is each step's arithmetic, scaled by the overlaps computed twice, plus the bytes that overflow
each cache, plus overheads. It is linear in the prices once each step's split is fixed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rowband.machine.limits import Machine
from rowband.planner.bands import Axis
from rowband.planner.buffers import LaneNeeds, row_strides, share_slots
from rowband.planner.costs import Costs
from rowband.planner.effort import effort_of, overflow, vectors, weight_seconds
from rowband.planner.geometry import AXES, ceil_div
from rowband.planner.layouts import Layout
from rowband.planner.steps import CONVOLUTIONS, PLANAR, Step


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


class StageModel:
    def __init__(self, steps: Sequence[Step], setting: Setting) -> None:
        self.steps, self.setting = steps, setting
        self.rows, self.columns = (Axis(steps, axis) for axis in AXES)
        self.efforts = [effort_of(step, setting.machine, setting.costs) for step in steps]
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
            steps, [size * (step.kernel != "store") for size, step in zip(sizes, steps, strict=True)]
        )
        self._scratch_bytes = max(effort.scratch_bytes for effort in self.efforts)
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

    def price(self, layout: Layout, by_channels: Sequence[bool] | None = None) -> Price:
        """A team splits each convolution by pixels or by output channels, whichever is cheaper once
        a repartition of its input is counted; other steps keep the split that arrives."""
        machine, costs, _, all_weights, _ = self.setting
        l2, l3, team = machine.l2_bytes, machine.l3_bytes, layout.team
        down = self.rows.pieces(layout.piece_rows)
        across = self.columns.pieces(layout.strip_columns)
        needs = self.needs(layout)
        lane = needs.lane()
        # All that a lane touches between two bands of the same step.
        buffers = lane.ring_bytes + lane.band_bytes
        cycle_l2 = overflow(buffers / team + self.weight_bytes + lane.scratch_bytes, l2)
        cycle_l3 = overflow(buffers * layout.lanes + self.weight_bytes, l3)
        cold_l2, cold_l3 = max(cycle_l2, overflow(all_weights, l2)), overflow(all_weights, l3)
        band_l3 = costs.memory_byte * overflow(lane.band_bytes * layout.lanes, l3)
        ring_price = costs.l3_byte * cycle_l2 + costs.memory_byte * cycle_l3
        overhead = costs.step + (costs.barrier if team > 1 else 0.0)
        moved = costs.repartition_byte * (team - 1) / team
        rounds = self._rounds(layout)
        made: list[float] = []
        seconds: list[float] = []
        splits: list[bool] = []
        for i, (step, effort) in enumerate(zip(self.steps, self.efforts, strict=True)):
            rows, columns = down.total[i], across.total[i] / across.count
            bands = max(rows / max(needs.band_rows[i], 1), down.count)
            if layout.band_rows:
                bands = math.ceil(bands / down.count) * down.count
            rows, calls = rows / bands, bands * across.count
            share = rows * columns / self._areas[i]
            made.append(0.0 if step.kernel == "store" else rows * columns * self._pixel_bytes[i])
            read = sum(made[source] for source in self._sources[i])
            fixed = effort.weight_bytes + effort.scratch_bytes
            band_price = costs.l3_byte * overflow((made[i] + read) / team + fixed, l2) + band_l3
            carried = min(needs.ring_rows[i], 2 * rows) * needs.row_bytes[i]
            work = effort.seconds * share + (made[i] + read) * band_price + carried * ring_price
            if step.kernel in ("load", "store"):
                work += self._array_seconds(i, rows, columns)
            sites = max(effort.sites * share, 1.0)
            arriving = bool(self._sources[i]) and splits[self._sources[i][0]]
            choices: tuple[bool, ...] = (False,)
            if by_channels is not None:
                choices = (by_channels[i],)
            elif team > 1 and effort.panels > 1:
                choices = (False, True) if step.kernel in CONVOLUTIONS else (arriving,)
            best = math.inf, False
            for choice in choices:
                units = effort.panels if choice else sites
                part = math.ceil(units / team) / math.ceil(units) if team > 1 else 1.0
                time = work * part + overhead
                if choice and effort.block_sites and step.groups == 1:
                    time += effort.input_seconds * share * (1 - part) + read * moved
                elif choice != arriving:
                    time += read * moved / team
                if effort.block_sites:
                    own_sites = sites if choice else sites * part
                    size = effort.weight_bytes * (part if choice else 1.0)
                    passes = math.ceil(own_sites / effort.block_sites)
                    block, first = own_sites / passes, 1 / max(calls * rounds, 1)
                    again = overflow(size + effort.scratch_bytes, l2), overflow(size, l3)
                    time += (passes - 1) * weight_seconds(size, block, *again, costs)
                    l2_miss = cycle_l2 + (cold_l2 - cycle_l2) * first
                    l3_miss = cycle_l3 + max(cold_l3 - cycle_l3, 0) * first
                    time += weight_seconds(size, block, l2_miss, l3_miss, costs)
                best = min(best, (time, choice))
            seconds.append(best[0] * calls * rounds)
            splits.append(best[1])
        total = sum(seconds) + (costs.wake if layout.threads > 1 else 0.0)
        return Price(total, self.arithmetic_seconds(layout), seconds, splits)
