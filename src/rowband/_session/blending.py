"""The weighted sums of overlapping windows, held by cells.

A cell's sums have the shape (rows, channels + 1, *other axes), with the weights' own sum as the
last channel. So some rows of a cell, or some channels of one row, are contiguous.
"""

import bisect
import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.values import FLOAT32, Array
from rowband.engine._memory import BlockCache
from rowband.engine.scratch import ScratchError
from rowband.engine.streaming import Box
from rowband.planner.geometry import Pair
from rowband.planner.sharding.mesh import box_shape, cells
from rowband.planner.windows import Axis

# What is weighed at a time, so that it is still in the second-level cache when it is added.
_PIECE_ELEMENTS = 1 << 16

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
        return np.maximum(np.multiply.outer(first, rest, out=weights), 1e-3, out=weights)
    # nnU-Net's peak is 10, in half precision. What rounds to 0 becomes the least of the rest.
    for row, factor in zip(weights, first, strict=True):
        row[...] = (10 * factor * rest).astype(np.float16)
    return np.maximum(weights, min(row[row > 0].min(initial=10) for row in weights), out=weights)


def buffer_elements(axes: Sequence[Axis], channels: int) -> int:
    """Of each of the two that `Sums` has."""
    rows, *others = (axis.span for axis in axes)
    row = (channels + 1) * math.prod(others)
    return max(min(4 * _PIECE_ELEMENTS, rows * row), row)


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
            self._move(os.pwritev, buffer[: stop - start], start)

    def _move(self, move: Any, values: Array, start: int) -> None:
        data, at = values.data.cast("B"), self._offset + 4 * start
        try:
            while data:
                if not (count := move(self._file, [data], at)):
                    raise OSError(0, "the scratch file ends early")
                data, at = data[count:], at + count
        except OSError as error:
            raise ScratchError(error.errno, error.strerror) from None

    def _load(self, rows: slice, channels: slice) -> tuple[Array, int]:
        shape = rows.stop - rows.start, channels.stop - channels.start, *self._shape[2:]
        start = (rows.start * self._shape[1] + channels.start) * math.prod(shape[2:])
        self._move(os.preadv, values := self._buffer[: math.prod(shape)].reshape(shape), start)
        return values, start

    def read(self, rows: slice) -> Array:
        return self._load(rows, slice(0, self._shape[1]))[0]

    def add(self, key: tuple[slice, ...], values: Array) -> None:
        sums, start = self._load(*key[:2])
        sums[:, :, *key[2:]] += values
        self._move(os.pwritev, sums, start)


class Sums:
    """Of one block of one image at a time. Boxes are in the result's coordinates."""

    def __init__(
        self, axes: Sequence[Axis], channels: int, room_bytes: int, file: int | None
    ) -> None:
        """Cells that do not fit the room go to the `file`."""
        self._axes, self._channels, self._room_bytes, self._file = axes, channels, room_bytes, file
        self._cells: dict[Box, _HeldCell | _StoredCell] = {}
        self._weighed, self._loaded = np.empty((2, buffer_elements(axes, channels)), FLOAT32)
        self._edges, first = [axis.edges for axis in axes], axes[0]
        self._ring_rows = min(first.span, first.extent)
        if file is not None:  # no cell may wrap round the ring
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

    def add(self, box: Box, scores: Array, weights: Array) -> None:
        """`scores` have the channels first."""
        total, others = self._channels + 1, scores.shape[2:]
        met = [self._met(axis, *span) for axis, span in enumerate(box)]
        across = [tuple(zip(*each, strict=True)) for each in itertools.product(*met[1:])]
        # A stored cell is loaded right across, however little of that the box covers.
        area = math.prod(others if self._file is None else [a.span for a in self._axes[1:]])
        planes = max(_PIECE_ELEMENTS // area, 1)
        for span, in_cell, in_box in met[0]:
            boxes = ((span, *each[0]) for each in across)
            found = [self._cells.get(each) or self._open(each) for each in boxes]
            shift = in_cell.start - in_box.start
            for start, stop in cells(in_box.start, in_box.stop, max(planes // total, 1)):
                rows, own = slice(start + shift, stop + shift), weights[start:stop, None]
                for low, high in cells(0, total, planes):
                    shape = stop - start, high - low, *others
                    piece = self._weighed[: math.prod(shape)].reshape(shape)
                    given = scores[low:high, start:stop].swapaxes(0, 1)
                    np.multiply(given, own, piece[:, : given.shape[1]])
                    if high == total:
                        piece[:, -1:] = own
                    for cell, (_, inside, part) in zip(found, across, strict=True):
                        cell.add((rows, slice(low, high), *inside), piece[:, :, *part])

    def take(self, box: Box) -> Iterator[tuple[Box, Array]]:
        """The sums of finished cells, some rows at a time, after which they are forgotten."""
        met = ([each[0] for each in self._met(axis, *span)] for axis, span in enumerate(box))
        for own in itertools.product(*met):
            cell, (top, _), (rows, *others) = self._cells.pop(own), own[0], box_shape(own)
            row = (self._channels + 1) * math.prod(others)
            for start, stop in cells(0, rows, self._loaded.size // row):
                yield ((top + start, top + stop), *own[1:]), cell.read(slice(start, stop))
            self._room_bytes += cell.size_bytes
