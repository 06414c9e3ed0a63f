"""How much of each step's image a piece or a band of a stage needs, along one axis.

A stage has coordinates of its own, those of its finest store. Pieces and bands lie on lattices in
them. The needs repeat with a period, so bounds come from one period, whatever the image's size.
engine/bands.pxd does the same arithmetic as it runs, and checks it against these bounds.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from rowband.planner.geometry import Pair, ceil_div, round_up
from rowband.planner.steps import Step

_MOST_PHASES = 32
_EXACT_PIECES = 3
_ONE = Fraction(1)


class Pieces(NamedTuple):
    """An axis cut into `number` pieces. Lists have an entry for each step."""

    number: int
    held: list[int]  # the most positions that a piece reads, margins included
    computed: list[int]  # the most that a piece computes
    total: list[float]  # computed by all the pieces together, overlaps included


class Bands(NamedTuple):
    fresh: list[int]  # the most rows that a step makes in one band
    carried: list[int]  # the most that it carries to the next
    ring: list[int]  # the most in its ring at once: those carried in and those to carry on


def _scales(steps: Sequence[Step], axis: int) -> list[Fraction] | None:
    """Positions of each step per position of the stage, or None if two paths disagree."""
    neighbours: list[list[tuple[int, int, int]]] = [[] for _ in steps]
    for index, step in enumerate(steps):
        for source, reaches in step.inputs:
            num, den, _, _ = reaches[axis]
            neighbours[index].append((source, num, den))
            neighbours[source].append((index, den, num))
    scales: dict[int, Fraction] = {}
    for seed in reversed(range(len(steps))):
        if seed in scales:
            continue
        scales[seed], pending = _ONE, [seed]
        while pending:
            index = pending.pop()
            for other, num, den in neighbours[index]:
                scale = scales[index] if num == den else scales[index] * num / den
                if other not in scales:
                    scales[other] = scale
                    pending.append(other)
                elif scales[other] is not scale and scales[other] != scale:
                    return None
    finest = max(scales[i] for i, step in enumerate(steps) if step.kernel == "store")
    return [scales[i] if finest == 1 else scales[i] / finest for i in range(len(steps))]


class Axis:
    """The rows or the columns of a stage."""

    def __init__(self, steps: Sequence[Step], axis: int) -> None:
        self.extents = [step.shape.extents[axis] for step in steps]
        # A stage whose paths disagree in scale can only be done whole: it has one position.
        self.scales = _scales(steps, axis) or [Fraction(extent) for extent in self.extents]
        stores = {i: self.scales[i] for i, step in enumerate(steps) if step.kernel == "store"}
        self.extent = max(
            ceil_div(self.extents[i] * scale.denominator, scale.numerator)
            for i, scale in stores.items()
        )
        self._finest = max(self.scales)
        self.period = 1
        for step, scale in zip(steps, self.scales, strict=True):
            tile = step.grids[axis].period * scale.denominator
            self.period = math.lcm(self.period, tile // math.gcd(tile, scale.numerator))
        self._backwards = [
            (
                index,
                stores[index].as_integer_ratio() if index in stores else None,
                steps[index].grids[axis],
                [(source, reaches[axis]) for source, reaches in steps[index].inputs],
            )
            for index in reversed(range(len(steps)))
        ]
        self._pieces: dict[int, Pieces] = {}
        self._bands: dict[int, Bands] = {}
        self._edges: dict[int, tuple[list[int], list[int]]] = {}

    def spans(self, start: int, end: int, clip: bool = True) -> tuple[list[Pair], list[Pair]]:
        """What each step holds, and what it computes, for [start, end) of the stage."""
        needs: dict[int, Pair] = {}
        held, computed = [(0, 0)] * len(self.extents), [(0, 0)] * len(self.extents)
        for index, share, grid, inputs in self._backwards:
            if share:
                needs[index] = start * share[0] // share[1], end * share[0] // share[1]
            if index not in needs:
                continue
            low, high = first, last = held[index] = needs[index]
            if clip:
                first, last = max(low, 0), min(high, self.extents[index])
            if first >= last:
                continue
            first, last = tiles = grid.cover(first, last)
            if clip:
                first, last = max(first, 0), min(last, self.extents[index])
            computed[index], held[index] = (first, last), (min(low, first), max(high, last))
            for source, reach in inputs:
                low, high = reach.reads(*tiles)
                known = needs.get(source)
                needs[source] = (min(known[0], low), max(known[1], high)) if known else (low, high)
        return held, computed

    def from_finest(self, size: int) -> int:
        """A size in the finest step's image, in the stage's coordinates."""
        return ceil_div(size * self._finest.denominator, self._finest.numerator)

    def lattice_size(self, size: int) -> int:
        """The nearest size at or above this whose lattice meets few phases of the period."""
        if size >= self.period:
            return round_up(size, self.period)
        most = min(_MOST_PHASES, self.period // size)
        return self.period // next(n for n in range(most, 0, -1) if self.period % n == 0)

    def _phases(self, size: int) -> range:
        return range(0, math.lcm(size, self.period), size)

    def pieces(self, size: int) -> Pieces:
        size = min(size, self.extent)
        if size not in self._pieces:
            count = ceil_div(self.extent, size)
            exact = count <= _EXACT_PIECES
            starts = range(0, self.extent, size) if exact else self._phases(size)
            samples = [self.spans(start, start + size, exact) for start in starts]
            held, computed = (
                [[last - first for first, last in spans] for spans in zip(*kind, strict=True)]
                for kind in zip(*samples, strict=True)
            )
            most_held, most = list(map(max, held)), list(map(max, computed))
            total: list[float] = list(map(sum, computed))
            if not exact:
                whole = self.pieces(self.extent)
                most_held = list(map(min, most_held, whole.held))
                most = list(map(min, most, whole.computed))
                for i, scale in enumerate(self.scales):
                    overlap = total[i] / len(starts) - size * scale.numerator / scale.denominator
                    total[i] = min(whole.total[i] + (count - 1) * max(overlap, 0), count * most[i])
            self._pieces[size] = Pieces(count, most_held, most, total)
        return self._pieces[size]

    def _edge(self, position: int) -> tuple[list[int], list[int]]:
        """When the stores stand at a position: where each step stands, and the rows it carries."""
        if position not in self._edges:
            goals: dict[int, int] = {}
            keeps: dict[int, int] = {}
            for index, share, grid, inputs in self._backwards:
                goal = position * share[0] // share[1] if share else goals[index]
                goal = goals[index] = grid.cover(goal, goal)[1]
                for source, reach in inputs:
                    keep, needed = reach.reads(goal, goal)
                    goals[source] = max(goals.get(source, needed), needed)
                    keeps[source] = min(keeps.get(source, keep), keep)
            order = range(len(self.extents))
            self._edges[position] = (
                [goals[i] for i in order],
                [max(goals[i] - keeps.get(i, goals[i]), 0) for i in order],
            )
        return self._edges[position]

    def bands(self, size: int) -> Bands:
        if size not in self._bands:
            fresh, carried, ring = ([0] * len(self.extents) for _ in range(3))
            for start in self._phases(size):
                (before, carried_in), (after, carried_on) = (
                    self._edge(start),
                    self._edge(start + size),
                )
                for i, rows in enumerate(carried_on):
                    fresh[i] = max(fresh[i], after[i] - before[i])
                    carried[i] = max(carried[i], rows)
                    ring[i] = max(ring[i], carried_in[i] + min(rows, after[i] - before[i]))
            self._bands[size] = Bands(fresh, carried, ring)
        return self._bands[size]
