"""Choosing each step's method and tile grid.

These choices fix the bits of the result, so they follow from the graph, the image size and the
instruction set alone: prices and caches are built in, and arrays are taken to be CHW. Methods are
those of the size's class, so that similar sizes share a schedule and one form of the weights.
"""

import math
from typing import Any

from rowband.planner.integers import ceil_div, round_up, tile_end, tile_start
from rowband.planner.kernels.networks import NetworkSpec
from rowband.planner.kernels.prices import Prices, built_in_prices, overflow
from rowband.planner.kernels.steps import Method, Step

# A grid is shifted at the cost of one more tile only in images of at least this many tiles.
_SHIFT_TILES = 48

# The seconds to make a byte of reordered weights.
_COPIED_BYTE, _TRANSFORMED_BYTE = 1e-10, 2e-10


class _Notes:
    """What the choice has found out about one step."""

    def __init__(self) -> None:
        self.seconds: list[float] = []  # of each method
        self.change = 0.0  # the time to change its layout
        # The least time of the steps after it, by its layout.
        self.after_planar = self.after_interleaved = 0.0
        # How far a cut between pieces of the output has widened by here.
        self.start = self.end = 0
        self.reached = False

    def after(self, planar: bool) -> float:
        return self.after_planar if planar else self.after_interleaved


def _seconds(step: Step, method: Method, other_weight_bytes: float, prices: Prices) -> float:
    if not method.suits(step):
        return math.inf
    effort = method.effort(step, prices)
    if not effort.block_sites:
        return effort.seconds
    passes = ceil_div(effort.sites, effort.block_sites)
    sites, size = 1.0 * effort.sites / passes, method.weight_bytes
    l2_miss = overflow(size + effort.scratch_bytes, prices.l2_bytes)
    cold, warm = (
        overflow(size + other_weight_bytes, prices.l3_bytes),
        overflow(size, prices.l3_bytes),
    )
    first = prices.weight_seconds(size, sites, l2_miss, cold)
    if step.spec.runs_once:
        first += size * (_TRANSFORMED_BYTE if method.tile else _COPIED_BYTE)
    return effort.seconds + first + (passes - 1) * prices.weight_seconds(size, sites, l2_miss, warm)


def _shifted(period: int, extent: int, boundary: int) -> int:
    """The phase that starts a tile at the boundary, unless that is too dear."""
    phase = boundary % period
    covered = tile_end(extent, period, phase) - tile_start(0, period, phase)
    return phase if covered == round_up(extent, period) or extent >= _SHIFT_TILES * period else 0


class Network:
    """The steps of a spec at one size, each with its method."""

    def __init__(self, spec: NetworkSpec, slots: list[Any]) -> None:
        self.spec, self.steps, self.weight_bytes = spec, spec.steps_at(slots), 0
        self._typical, self._prices = spec.typical_steps(slots), built_in_prices(spec.lanes)
        self._notes: list[_Notes] = []
        self._first_tiled = len(self.steps)
        self._price_methods()
        self._choose_methods()
        self.resize(slots)

    def resize(self, slots: list[Any]) -> None:
        """To another size of its class."""
        self.most_elements = self.all_elements = 0.0
        for index in range(len(self.steps)):
            step, pattern = self.steps[index], self.spec.patterns[index]
            pattern.fit(step, slots)
            self.most_elements = max(self.most_elements, step.elements)
            self.all_elements += step.elements
        if self._first_tiled < len(self.steps):
            self._place_grids(True)
            self._place_grids(False)

    def _price_methods(self) -> None:
        """Shortest paths over layouts, looking down the chain of each image's first reader."""
        patterns, all_weights = self.spec.patterns, 0.0
        for pattern in patterns:
            all_weights += pattern.raw_weight_bytes
            self._notes.append(_Notes())
        for index in range(len(patterns) - 1, -1, -1):
            step, pattern, notes = self._typical[index], patterns[index], self._notes[index]
            for method in pattern.methods:
                others = all_weights - pattern.raw_weight_bytes
                notes.seconds.append(_seconds(step, method, others, self._prices))
            notes.change = step.transpose_seconds(self.spec.lanes, self._prices)
            notes.after_interleaved = notes.change if pattern.is_output else 0.0
            if pattern.first_reader >= 0:
                notes.after_planar += self._through(pattern.first_reader, True, notes.change)
                notes.after_interleaved += self._through(pattern.first_reader, False, notes.change)

    def _through(self, reader: int, planar: bool, change: float) -> float:
        pattern, notes, least = self.spec.patterns[reader], self._notes[reader], math.inf
        for place in range(len(pattern.methods)):
            method, seconds = pattern.methods[place], notes.seconds[place]
            seconds += notes.after(method.planar)
            least = min(least, seconds + change if method.planar_input != planar else seconds)
        return least

    def _total_seconds(self, index: int, place: int) -> float:
        """Of a method, with the layouts that it must be given and those that it leads to."""
        step, pattern, notes = self._typical[index], self.spec.patterns[index], self._notes[index]
        method, arrival, seconds = pattern.methods[place], 0.0, notes.seconds[place]
        for position in range(len(step.sources)):
            number = step.sources[position]
            source, earlier = self._typical[number], self._notes[number]
            if source.method.planar != (method.planar if position else method.planar_input):
                arrival += earlier.change
            elif number < self.spec.input_count and (position or not method.reads_in_place(step)):
                arrival += source.method.effort(source, self._prices).seconds
        later = min(notes.after_planar, notes.after_interleaved)
        return seconds + notes.after(method.planar) - later + arrival

    def _choose_methods(self) -> None:
        for index in range(len(self.steps)):
            step, pattern, least = self._typical[index], self.spec.patterns[index], math.inf
            for place in range(len(pattern.methods)):
                seconds = self._total_seconds(index, place)
                if seconds < least:
                    least, step.method = seconds, pattern.methods[place]
            own = self.steps[index]
            own.method = step.method
            self.weight_bytes += step.method.weight_bytes
            if step.method.tile:
                self._first_tiled = min(self._first_tiled, index)

    def _place_grids(self, down: bool) -> None:
        """Shift tile grids so that a cut between pieces of the output falls between tiles upstream.

        A cut widens into an overlap as it passes back through each window. Rows align its lower
        edge, so a band leads the next layer by the kernel's halo and not by a whole tile. Columns
        align the edge that has moved farther, so that strips widen evenly on both sides.
        """
        for notes in self._notes:
            notes.start, notes.end, notes.reached = 0, 0, False
        for index in range(len(self.steps) - 1, self._first_tiled - 1, -1):
            step, notes = self.steps[index], self._notes[index]
            start, end = notes.start, notes.end
            if step.method.tile:
                period = step.method.period(step, down)
                if down:
                    phase = step.row_phase = _shifted(period, step.height, end)
                else:
                    edge = end if end >= -start else start
                    phase = step.column_phase = _shifted(period, step.width, edge)
                start, end = tile_start(start, period, phase), tile_end(end, period, phase)
            links = step.rows.links if down else step.columns.links
            for position in range(len(links)):
                link, notes = links[position], self._notes[step.sources[position]]
                first, last = link.first(start), link.end(end)
                notes.start = min(notes.start, first) if notes.reached else first
                notes.end = max(notes.end, last) if notes.reached else last
                notes.reached = True

    def alternatives(self, index: int) -> list[tuple[str, float]]:
        """A convolution's algorithms with their seconds per image, the chosen one first."""
        methods, found = self.spec.patterns[index].methods, dict[str, float]()
        totals = [(self._total_seconds(index, place), place) for place in range(len(methods))]
        scale = self.steps[index].elements / self._typical[index].elements
        for seconds, place in sorted(totals):
            if methods[place].is_convolution and seconds < math.inf:
                found.setdefault(methods[place].label, seconds * scale)
        return list(found.items())

    def outline(self) -> list[object]:
        """Equal for two networks that the same schedule serves."""
        found: list[object] = [self.spec.outputs]
        for step in self.steps:
            fixed = step.spec._replace(shape=step.shape, inputs=())._asdict()
            fixed["windows"] = step.rows.numbers(), step.columns.numbers(), step.lines.numbers()
            fixed["fill"] = repr(step.fill)
            found.append((fixed, step.sources))
        return found
