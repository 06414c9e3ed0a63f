"""Choosing the pieces for an input that arrives in chunks. Each piece is one task.

The arriving split is kept wherever the rules let it through, and resized only for a reason: chunks
thinner than their halo, a job that is mostly halos and overheads, or tasks that are too large.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rowband.planner.geometry import AXES, ceil_div, round_up
from rowband.planner.sharding.mesh import WHOLE
from rowband.planner.sharding.pieces import Spans, Splitting

# A task reads its own chunk and the eight around it, and writes one.
_REGIONS_PER_TASK = 10

# Pieces are joined if that saves both this share of the job and this time, and leaves enough tasks.
_WORTH_OF_JOINING = 0.05
_WORTH_OF_JOINING_SECONDS = 1.0
_FEWEST_TASKS = 64

# Longer tasks balance badly and are dear to repeat, but halving must not add much arithmetic.
_LONGEST_TASK_SECONDS = 10.0
_DEAREST_HALVING = 1.1

_THINNEST_HALF = 64


class Sizes(NamedTuple):
    """Of a piece."""

    images: int
    rows: int
    columns: int


class Chunking:
    """Sizes stay multiples of `grain`, and a task's arrays within `most_bytes` where they can."""

    def __init__(self, found: Splitting, most_bytes: int, grain: Sizes | None = None) -> None:
        self.found, self.cutter, self.request = found, found.cutter, found.request
        self.most_bytes, self.grain = most_bytes, grain or Sizes(1, 1, 1)
        self.extents = Sizes(max(self.request.images, 1), *self.cutter.extents)
        batch, _, rows, columns = found.surviving(range(4))
        self.free = [axis for axis, kept in enumerate((batch, rows, columns)) if kept != WHOLE]

    def _resized(self, sizes: Sizes, axis: int, size: int) -> Sizes:
        size = min(round_up(size, self.grain[axis]), self.extents[axis])
        return sizes._replace(**{sizes._fields[axis]: size})

    def _spans(self, sizes: Sizes) -> list[Spans]:
        return list(map(self.cutter.typical, AXES, sizes[1:]))

    def _tasks(self, sizes: Sizes) -> int:
        return math.prod(map(ceil_div, self.extents, sizes))

    def _task_seconds(self, sizes: Sizes) -> float:
        overhead = _REGIONS_PER_TASK * self.request.under.costs.region
        return sizes.images * self.cutter.seconds(*self._spans(sizes)) + overhead

    def _job_seconds(self, sizes: Sizes) -> float:
        return self._task_seconds(sizes) * math.prod(self.extents) / math.prod(sizes)

    def _task_bytes(self, sizes: Sizes) -> int:
        rows, columns = self._spans(sizes)
        arrays = zip(
            (*self.found.inputs, *self.found.outputs),
            rows.inputs + rows.outputs,
            columns.inputs + columns.outputs,
            strict=True,
        )
        elements = (
            shape.channels * shape.length * (b - a) * (d - c) for shape, (a, b), (c, d) in arrays
        )
        return 4 * sizes.images * sum(elements)

    def _is_thin(self, sizes: Sizes, axis: int) -> bool:
        """Whether the halo on each side is thicker than the piece."""
        if axis == 0 or sizes[axis] == self.extents[axis]:
            return False
        regions = self.cutter.typical(axis - 1, sizes[axis]).inputs
        return any(
            stop - start > 3 * max(float(sizes[axis] * self.cutter.scale(axis - 1, image)), 1)
            for image, (start, stop) in enumerate(regions)
        )

    def _joined(self, sizes: Sizes) -> Sizes | None:
        doubled = (self._resized(sizes, axis, 2 * sizes[axis]) for axis in self.free)
        options = [
            each
            for each in doubled
            if self._tasks(each) >= _FEWEST_TASKS and not self._is_large(each)
        ]
        best, now = min(options, key=self._job_seconds, default=sizes), self._job_seconds(sizes)
        worth = max(_WORTH_OF_JOINING * now, _WORTH_OF_JOINING_SECONDS)
        return best if now - self._job_seconds(best) > worth else None

    def _is_large(self, sizes: Sizes) -> bool:
        too_long = self._task_seconds(sizes) > _LONGEST_TASK_SECONDS
        return too_long or self._task_bytes(sizes) > self.most_bytes

    def _halved(self, sizes: Sizes) -> Sizes | None:
        if not self._is_large(sizes):
            return None
        # The batch has no halo, so it goes first. Then the longer side keeps the piece square.
        for axis in sorted(self.free, key=lambda axis: (axis > 0, -sizes[axis])):
            half = self._resized(sizes, axis, ceil_div(sizes[axis], 2))
            if half == sizes or (axis and half[axis] < _THINNEST_HALF) or self._is_thin(half, axis):
                continue
            cheap = self._job_seconds(half) <= _DEAREST_HALVING * self._job_seconds(sizes)
            if cheap or self._task_bytes(sizes) > self.most_bytes:
                return half
        return None

    def arriving(self, image: int, chunk: Sequence[int]) -> Sizes:
        """The piece that matches a chunk of an input, whose sizes are in the array's axis order."""
        shape = self.request.array_shape(self.found.inputs[image])
        mapping = [axis if size < shape[axis] else WHOLE for axis, size in enumerate(chunk)]
        batch, _, *spatial = self.found.surviving(self.found.propagation.from_array(mapping))
        rows, columns = (
            self.extents[1 + axis]
            if kept == WHOLE
            else math.ceil(chunk[kept] / self.cutter.scale(axis, image))
            for axis, kept in enumerate(spatial)
        )
        return Sizes(self.extents.images if batch == WHOLE else chunk[batch], rows, columns)

    def choose(self, wanted: Sizes) -> Sizes:
        sizes = self.extents
        for axis in self.free:
            sizes = self._resized(sizes, axis, wanted[axis])
            while self._is_thin(sizes, axis):
                sizes = self._resized(sizes, axis, 2 * sizes[axis])
        while joined := self._joined(sizes):
            sizes = joined
        while halved := self._halved(sizes):
            sizes = halved
        return sizes
