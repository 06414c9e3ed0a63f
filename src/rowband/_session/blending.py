"""The weighted sums of overlapping windows, held by cells.

A cell's sums have the shape (rows, channels + 1, *other axes), with the weights' own sum as the
last channel. So some rows of a cell, or some channels of one row, are contiguous.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.values import FLOAT32, Array
from rowband.engine._files import read_runs, write_runs
from rowband.engine._memory import BlockCache
from rowband.engine.scratch import ScratchError, scratch_file
from rowband.engine.streaming import Box
from rowband.planner.geometry import Pair
from rowband.planner.sharding.mesh import box_shape, cells
from rowband.planner.window_plans import PIECE_BYTES, Blending, WindowsPlan
from rowband.planner.windows import Axis

# Large cells go back to the system as they are finished, where the heap would keep their holes.
_BLOCKS = BlockCache(0, True)


def _bell(patch: int, span: int, centre: float) -> Array:
    """Its deviation is an eighth of the patch. A scaled result has the nearest pixel's weight."""
    nearest = (2 * np.arange(span) + 1) * patch // (2 * span)
    return np.exp(-32 * np.square((nearest - centre) / patch))  # type: ignore[no-any-return]


def window_weights(axes: Sequence[Axis], blend: str, convention: str) -> Array:
    shape = tuple(axis.span for axis in axes)
    if blend == "constant":
        return np.broadcast_to(np.float32(1), shape)
    is_monai = convention == "monai"
    first, *others = (
        _bell(axis.patch, axis.span, (axis.patch - 1) / 2 if is_monai else axis.patch // 2)
        for axis in axes
    )
    rest, weights = functools.reduce(np.multiply.outer, others), np.empty(shape, FLOAT32)
    if is_monai:
        np.multiply.outer(first, rest, out=weights)
        return weights.clip(1e-3, None, weights)
    # nnU-Net's peak is 10, in half precision. What rounds to 0 becomes the least of the rest.
    for row, factor in zip(weights, first, strict=True):
        row[...] = (10 * factor * rest).astype(np.float16)
    return weights.clip(min(row[row > 0].min(initial=10) for row in weights), None, weights)


def buffer_elements(axes: Sequence[Axis], channels: int) -> int:
    """Of those through which the sums of cells pass."""
    rows, *others = (axis.span for axis in axes)
    row = (channels + 1) * math.prod(others)
    return max(min(PIECE_BYTES // 4, rows * row), row)


def _weigh(scores: Array, weights: Array, piece: Array) -> None:
    """If the piece has a channel more than the scores, that takes the weights themselves."""
    np.multiply(scores, weights, piece[:, : scores.shape[1]])
    piece[:, scores.shape[1] :] = weights


def _quietly(work: Callable[[int], None], number: int) -> None:
    with np.errstate(all="ignore"):
        work(number)


class _HeldCell:
    def __init__(self, shape: Sizes) -> None:
        self.size_bytes = 4 * math.prod(shape)
        block: Any = _BLOCKS.take(self.size_bytes)
        self._sums: Array = np.ndarray(shape, FLOAT32, block)
        self._sums.fill(0)

    def read(self, rows: slice) -> Array:
        return self._sums[rows]

    def add(self, key: tuple[slice, ...], values: Array) -> None:
        part = self._sums[key]
        np.add(part, values, part)


class _StoredCell:
    """In the scratch file. It passes through a buffer that all cells share."""

    size_bytes = 0

    def __init__(self, shape: Sizes, file: int, offset_bytes: int, buffer: Array) -> None:
        self._shape, self._file, self._offset, self._buffer = shape, file, offset_bytes, buffer
        buffer.fill(0)
        for start, stop in cells(0, math.prod(shape), buffer.size):
            self._move(write_runs, buffer[: stop - start], start)

    def _move(self, move: Any, values: Array, start: int) -> None:
        try:
            if move(self._file, values, [self._offset + 4 * start]) < values.nbytes:
                raise OSError(0, "the scratch file ends early")
        except OSError as error:
            raise ScratchError(error.errno, error.strerror) from None

    def _load(self, rows: slice, channels: slice) -> tuple[Array, int]:
        shape = rows.stop - rows.start, channels.stop - channels.start, *self._shape[2:]
        start = (rows.start * self._shape[1] + channels.start) * math.prod(shape[2:])
        self._move(read_runs, values := self._buffer[: math.prod(shape)].reshape(shape), start)
        return values, start

    def read(self, rows: slice) -> Array:
        return self._load(rows, slice(0, self._shape[1]))[0]

    def add(self, key: tuple[slice, ...], values: Array) -> None:
        sums, start = self._load(*key[:2])
        sums[:, :, *key[2:]] += values
        self._move(write_runs, sums, start)


class Sums:
    """Of one block of one image at a time. Boxes are in the result's coordinates."""

    def __init__(self, job: Blending, plan: WindowsPlan, stack: ExitStack, folder: Any) -> None:
        """The `stack` closes its scratch file and ends its threads."""
        axes, self._room_bytes = job.axes, plan.sums_bytes
        self._axes, self._channels = axes, job.channels
        file = stack.enter_context(scratch_file(folder, plan.file_bytes))
        self._file = file if plan.file_bytes else None
        self._cells: dict[Box, _HeldCell | _StoredCell] = {}
        self._loaded = np.empty(buffer_elements(axes, job.channels), FLOAT32)
        piece = min(job.piece_bytes // 4, self._loaded.size)
        self._weighed = list(np.empty((plan.threads, piece), FLOAT32))  # for each thread
        self._helpers = stack.enter_context(ThreadPoolExecutor(plan.threads, "rowband-sums"))
        self._edges, first = [axis.edges for axis in axes], axes[0]
        self._ring_rows = min(first.span, first.extent)
        if plan.file_bytes:  # no cell may wrap round the ring
            self._edges[0] = sorted({*first.edges, *range(0, first.extent, self._ring_rows)})

    def _met(self, axis: int, start: int, stop: int) -> list[tuple[Pair, slice, slice]]:
        """The cells that a span meets, each with their common part in the cell and in the span."""
        edges, found = self._edges[axis], []
        place = bisect.bisect_right(edges, start) - 1
        while start < stop and (low := edges[place]) < stop:
            high = edges[place := place + 1]
            a, b = max(low, start), min(high, stop)
            found.append(((low, high), slice(a - low, b - low), slice(a - start, b - start)))
        return found

    def _open(self, box: Box) -> _HeldCell | _StoredCell:
        rows, *others = box_shape(box)
        shape = rows, self._channels + 1, *others
        cell: _HeldCell | _StoredCell
        if self._file is None or 4 * math.prod(shape) <= self._room_bytes:
            cell = _HeldCell(shape)
        else:
            # The file has a ring of rows for each cell of the other axes, in their order.
            before, across = 0, 1
            for (start, _), size, axis in zip(box[1:], others, self._axes[1:], strict=True):
                before, across = before * axis.extent + start * across, across * size
            pixel = before * self._ring_rows + box[0][0] % self._ring_rows * across
            cell = _StoredCell(shape, self._file, 4 * shape[1] * pixel, self._loaded)
        self._cells[box], self._room_bytes = cell, self._room_bytes - cell.size_bytes
        return cell

    def _share_out(self, work: Callable[[int], None]) -> None:
        others = range(1, len(self._weighed))
        started = [self._helpers.submit(_quietly, work, number) for number in others]
        work(0)
        for each in started:
            each.result()

    def add(self, box: Box, scores: Array, weights: Array) -> None:
        """`scores` have the channels first."""
        total, others = self._channels + 1, scores.shape[2:]
        met = [self._met(axis, *span) for axis, span in enumerate(box)]
        across = [tuple(zip(*each, strict=True)) for each in itertools.product(*met[1:])]
        # A stored cell is loaded right across, however little of that the box covers.
        area = math.prod(others if self._file is None else [a.span for a in self._axes[1:]])
        planes, pieces = max(PIECE_BYTES // (4 * area), 1), list[Any]()
        for span, in_cell, in_box in met[0]:
            boxes = ((span, *each[0]) for each in across)
            found = [self._cells.get(each) or self._open(each) for each in boxes]
            rows = cells(in_box.start, in_box.stop, max(planes // total, 1))
            shift = in_cell.start - in_box.start
            pieces += itertools.product([(found, shift)], rows, cells(0, total, planes))

        def add_share(number: int) -> None:
            for (found, shift), (start, stop), (low, high) in pieces[number :: len(self._weighed)]:
                shape, own = (stop - start, high - low, *others), weights[start:stop, None]
                piece = self._weighed[number][: math.prod(shape)].reshape(shape)
                _weigh(scores[low:high, start:stop].swapaxes(0, 1), own, piece)
                key = slice(start + shift, stop + shift), slice(low, high)
                for cell, (_, inside, part) in zip(found, across, strict=True):
                    cell.add((*key, *inside), piece[:, :, *part])

        self._share_out(add_share)

    def take(self, box: Box) -> Iterator[tuple[Box, Array]]:
        """The sums of finished cells, some rows at a time, after which they are forgotten."""
        met = ([each[0] for each in self._met(axis, *span)] for axis, span in enumerate(box))
        for own in itertools.product(*met):
            cell, (top, _), (rows, *others) = self._cells.pop(own), own[0], box_shape(own)
            row = (self._channels + 1) * math.prod(others)
            for start, stop in cells(0, rows, self._loaded.size // row):
                yield ((top + start, top + stop), *own[1:]), cell.read(slice(start, stop))
            self._room_bytes += cell.size_bytes
