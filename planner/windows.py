"""Where sliding windows lie along one axis, and the cells and blocks that their edges cut."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rowband.planner.geometry import Pair, ceil_div

_NARROWING = 0.7  # from one width of blocks to the next that is tried


def _at_a_fixed_step(room: int, patch: int, overlap: float) -> list[int]:
    """The last is moved back to end with the image."""
    return [*range(0, room, max(int(patch * (1 - overlap)), 1)), room]


def _spread_evenly(room: int, patch: int, overlap: float) -> list[int]:
    gaps = math.ceil(room / (patch * (round(1 - overlap, 12) or 1 - overlap)))
    return [round(room / gaps * i) for i in range(gaps + 1)] if gaps else [0]


# The starts of the windows, from how much longer the image is than the patch.
CONVENTIONS: dict[str, Callable[[int, int, float], list[int]]] = {
    "monai": _at_a_fixed_step,
    "nnunet": _spread_evenly,
}


def _kept(size: int, patch: int, span: int) -> Pair:
    """The part of the result that is not of padding. A short image is in its window's middle."""
    if size >= patch:
        return 0, size * span // patch
    before = (patch - size) // 2
    return round(before * span / patch), round((before + size) * span / patch)


def result_extent(size: int, patch: int, span: int) -> int:
    """For a network that makes `span` of `patch`."""
    start, stop = _kept(size, patch, span)
    return stop - start


class Cut(NamedTuple):
    """An axis in blocks, each of which runs all the windows that it meets."""

    edges: list[int]
    widest: int
    most_cells: int
    windows: int


class Axis:
    """`starts` are in the input, and all else is in the result. Padding lies below 0."""

    def __init__(self, size: int, patch: int, span: int, overlap: float, convention: str) -> None:
        starts = CONVENTIONS[convention](max(size - patch, 0), patch, overlap)
        first, end = _kept(size, patch, span)
        self.size, self.patch, self.span, self.extent = size, patch, span, end - first
        self.starts = [start - max(patch - size, 0) // 2 for start in starts]
        self.places = [start * span // patch - first for start in starts]
        ends = (place + side for place in self.places for side in (0, span))
        self.edges = sorted({min(max(end, 0), self.extent) for end in ends})  # of its cells
        # The most that a window leaves for the next, and the most cells that one has.
        self.carry = max((a + span - b for a, b in itertools.pairwise(self.places)), default=0)
        self.window_cells = max(self._cells(place, place + span) for place in self.places)

    def _cells(self, start: int, stop: int) -> int:
        return bisect.bisect_left(self.edges, stop) - bisect.bisect_left(self.edges, start)

    def windows(self, start: int, stop: int) -> range:
        """Those that meet a block."""
        first = bisect.bisect_right(self.places, start - self.span)
        return range(first, bisect.bisect_left(self.places, stop))

    def finished(self, window: int, start: int, stop: int) -> Pair:
        """What no later window meets of this one, in a block. It may be empty."""
        following = self.places[window + 1 : window + 2]
        return max(self.places[window], start), min([stop, *following])

    def cut(self, width: int) -> Cut:
        """Into runs of cells that are no wider than that, or else single."""
        edges = [0]
        for start, stop in itertools.pairwise(self.edges):
            if stop - edges[-1] > width and start > edges[-1]:
                edges.append(start)
        blocks = list(itertools.pairwise([*edges, self.extent]))
        return Cut(
            [*edges, self.extent],
            max(stop - start for start, stop in blocks),
            max(self._cells(*block) for block in blocks),
            sum(len(self.windows(*block)) for block in blocks),
        )

    def cuts(self) -> Iterator[Cut]:
        """From one block to a block for each cell."""
        count, largest = 1, max(b - a for a, b in itertools.pairwise(self.edges))
        while (width := ceil_div(self.extent, count)) > largest:
            yield self.cut(width)
            count = math.ceil(count / _NARROWING)
        yield from (self.cut(largest), self.cut(0))
