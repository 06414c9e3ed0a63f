"""Running sliding windows: each is read, run and added, and what it finishes is written.

A pixel's sum runs over its windows in row-major order, and within one over the networks and then
the flips. Blocks, cells and pieces only choose which pixels are at hand, so they change no bit.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.passes.windows import Ends
from rowband._graph.values import FLOAT32, Array
from rowband._session.blending import Sums, window_weights
from rowband._session.boxes import Reader, Room, Writer, within
from rowband._session.progress import Progress, Watcher
from rowband._session.runner import Runner
from rowband.engine.scratch import free_bytes
from rowband.engine.streaming import Box
from rowband.machine.records import record
from rowband.planner.sharding.mesh import box_shape, overlap
from rowband.planner.window_plans import Blending, WindowsPlan

_STEPS = 1000  # of progress, in one run of a network
_LONG_SECONDS = 0.1  # a run that is longer reports its own progress


class Style(NamedTuple):
    patch: Sizes
    overlap: tuple[float, ...]
    blend: str
    mirror: Sizes
    convention: str


class _Finisher:
    """It gathers finished pixels until they fill the tail's one shape, and writes what that gives.
    Whatever is left over from earlier ones is computed too, and dropped."""

    def __init__(self, tail: Runner | None, shape: Sizes, writers: Sequence[Writer]) -> None:
        self._tail, self._writers, self._staged = tail, writers, np.zeros(shape, FLOAT32)
        self._pixels, self._filled = self._staged.reshape(shape[1], -1), 0
        self._waiting: list[tuple[int, Box, int]] = []

    @staticmethod
    def _part(pixels: Array, box: Box, start: int) -> Array:
        shape = box_shape(box)
        return pixels[:, start : start + math.prod(shape)].reshape(-1, *shape)

    def add(self, image: int, box: Box, sums: Array) -> None:
        sums = sums.swapaxes(0, 1)
        if self._filled + (count := sums[0].size) > self._pixels.shape[1]:
            self.flush()
        np.divide(sums[:-1], sums[-1], self._part(self._pixels, box, self._filled))
        self._waiting.append((image, box, self._filled))
        self._filled += count

    def flush(self) -> None:
        if self._tail:
            results = self._tail.run([self._staged])
        else:  # a writer may round its values in place
            results = [self._staged.copy() for _ in self._writers[1:]] + [self._staged]
        for writer, result in zip(self._writers, results, strict=True):
            pixels = result.reshape(result.shape[1], -1)
            for image, box, start in self._waiting:
                writer.write(image, box, self._part(pixels, box, start))
        self._waiting, self._filled = [], 0


class _Regions(NamedTuple):
    """Stands for a window's result, and passes on each region that the network writes."""

    shape: Sizes
    add: Callable[[Box, Array], None]
    dtype: Any = FLOAT32

    def __setitem__(self, key: tuple[slice, ...], values: Array) -> None:
        self.add(tuple([(each.start, each.stop) for each in key[2:]]), values[0])


@record
class Sliding:
    """At one size. Any number of threads may call it at once."""

    style: Style
    ends: Ends
    job: Blending
    plan: WindowsPlan
    nets: Sequence[Runner]
    head: Runner | None
    tail: Runner | None
    staged_shape: Sizes
    scratch: str | None

    def __call__(
        self, source: Any, results: Sequence[Any], progress: Progress | None, limit_bytes: int
    ) -> None:
        job, plan, rank = self.job, self.plan, 2 + len(self.job.axes)
        runs = job.images * plan.windows * job.flips * len(self.nets)
        watcher = Watcher(runs * _STEPS, [source, *results], progress)
        with ExitStack() as stack, np.errstate(all="ignore"):
            room = self._room_for_chunks([source, *results], limit_bytes, stack)
            reader = Reader(source, self.ends.source_axes, rank, room)
            pairs = zip(results, self.ends.result_axes, strict=True)
            writers = [Writer(array, axes, rank, room) for array, axes in pairs]
            finisher = _Finisher(self.tail, self.staged_shape, writers)
            sums = Sums(job, plan, stack, self.scratch)
            run = _Run(self, reader, sums, watcher.on_pause)
            for image, block, window in self._windows():
                run.add(image, block, window)
                each = zip(job.axes, window, block, strict=True)
                for box, own in sums.take(tuple([a.finished(i, *span) for a, i, span in each])):
                    finisher.add(image, box, own)
                    del own  # which may be all that keeps a cell
            finisher.flush()
        watcher.finish()

    def _room_for_chunks(self, arrays: Sequence[Any], limit_bytes: int, stack: ExitStack) -> Room:
        """They share what the plan leaves of the limit, and half of what it leaves of the disk."""
        sliced, spare_bytes = sum(not isinstance(array, np.ndarray) for array in arrays), 0
        if sliced and self.scratch is not None:
            spare_bytes = (free_bytes(self.scratch) - self.plan.scratch_bytes) // 2
        memory_bytes, disk_bytes = (
            max(size, 0) // (sliced or 1)
            for size in (limit_bytes - self.plan.workspace_bytes, spare_bytes)
        )
        return Room(memory_bytes, self.scratch, disk_bytes, stack)

    def _windows(self) -> Iterator[tuple[int, Box, Sizes]]:
        spans = [list(itertools.pairwise(cut.edges)) for cut in self.plan.cuts]
        for image in range(self.job.images):
            for block in itertools.product(*spans):
                met = (axis.windows(*span) for axis, span in zip(self.job.axes, block, strict=True))
                for window in itertools.product(*met):
                    yield image, block, window


class _Run:
    """The buffers of one call, and the way from a window's number to its share of the sums."""

    def __init__(
        self, sliding: Sliding, reader: Reader, sums: Sums, on_pause: Callable[[int], None] | None
    ) -> None:
        style, job = sliding.style, sliding.job
        self._sliding, self._reader, self._sums, self._on_pause = sliding, reader, sums, on_pause
        self._weights, self._done = window_weights(job.axes, style.blend, style.convention), 0
        head = sliding.ends.head
        self._raw = np.zeros((1, head.channels[0], *style.patch), FLOAT32)
        shape = 1, head.channels[head.results[0]], *style.patch
        self._patch = np.zeros(shape, FLOAT32) if sliding.head else self._raw
        self._flipped = np.empty(shape, FLOAT32)
        self._result_shape = 1, job.channels, *self._weights.shape
        self._result = None if sliding.plan.streams else np.empty(self._result_shape, FLOAT32)
        choices = ((1, -1) if axis in style.mirror else (1,) for axis in range(len(style.patch)))
        self._flips = [
            tuple(slice(None, None, step) for step in steps)
            for steps in itertools.product(*choices)
        ]

    def _read(self, image: int, window: Sizes) -> None:
        """Padding is the same for every window, and stays zero."""
        axes, head = self._sliding.job.axes, self._sliding.head
        whole = [(a.starts[i], a.starts[i] + a.patch) for a, i in zip(axes, window, strict=True)]
        box = tuple([(max(a, 0), min(b, x.size)) for (a, b), x in zip(whole, axes, strict=True)])
        inside: Any = 0, slice(None), *within(box, tuple(whole))
        self._raw[inside] = self._reader.read(image, box)
        if head:
            (made,) = head.run([self._raw.reshape(*self._raw.shape[:3], -1)])
            self._patch[inside] = made.reshape(self._patch.shape)[inside]

    def _add(
        self, whole: Box, block: Box, flips: tuple[slice, ...], region: Box, scores: Array
    ) -> None:
        """A region of the result of a flipped window."""
        placed = tuple(
            [
                (low + start, low + stop) if flip.step > 0 else (high - stop, high - start)
                for (low, high), (start, stop), flip in zip(whole, region, flips, strict=True)
            ]
        )
        box = overlap(placed, block)
        if all(start < stop for start, stop in box):
            scores = scores[:, *flips][:, *within(box, placed)]
            self._sums.add(box, scores, self._weights[within(box, whole)])

    def _report(self, done: int, total: int) -> None:
        if self._on_pause:
            self._on_pause(self._done + (_STEPS - 1) * done // max(total, 1))

    def add(self, image: int, block: Box, window: Sizes) -> None:
        sliding, result = self._sliding, self._result
        self._read(image, window)
        places = zip(sliding.job.axes, window, strict=True)
        whole = tuple([(axis.places[i], axis.places[i] + axis.span) for axis, i in places])
        for net, plan in zip(sliding.nets, sliding.plan.nets, strict=True):
            report = (
                self._report if self._on_pause and plan.predicted_seconds > _LONG_SECONDS else None
            )
            for flips in self._flips:
                add = functools.partial(self._add, whole, block, flips)
                self._flipped[...] = self._patch[:, :, *flips]
                out = _Regions(self._result_shape, add) if result is None else result
                net.run_watched([self._flipped], [out], report, 0)
                if result is not None:
                    add(tuple([(0, size) for size in result.shape[2:]]), result[0])
                self._report(1, 1)
                self._done += _STEPS
