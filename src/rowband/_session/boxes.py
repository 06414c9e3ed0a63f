"""Reading and writing boxes of one image of an array, whatever the order of its axes.

An array that is stored in chunks is moved by whole chunks. They wait in memory as far as a budget
allows, and then in a scratch file. Without room in either, one is moved for each box that meets it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Axes, Sizes
from rowband._graph.ops.elementwise import saturated
from rowband._graph.values import Array
from rowband._session.spool import LEAST_CHUNK_BYTES, Spool
from rowband.engine.scratch import scratch_file
from rowband.engine.slicing import chunks_of
from rowband.engine.streaming import Box, read_box
from rowband.machine.caching import CachedProperty
from rowband.planner.geometry import round_up
from rowband.planner.sharding.mesh import box_shape, overlap


def upright(sizes: Sequence[int], axes: Axes, rank: int) -> Sizes:
    """Those of the batch, the channels and the spatial axes."""
    return tuple(sizes[axes.index(axis)] if axis in axes else 1 for axis in range(rank))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    return tuple([slice(a - o, b - o) for (a, b), (o, _) in zip(box, outer, strict=True)])


class Room(NamedTuple):
    """For the chunks of one array. The `stack` closes their file."""

    memory_bytes: int
    scratch: str | None
    scratch_bytes: int
    stack: ExitStack


class _Boxes:
    """A box has only the spatial axes. Its values have the channels first."""

    def __init__(self, array: Any, axes: Axes, rank: int, room: Room, writes: bool) -> None:
        self.array, self.dtype, self._axes = array, np.dtype(array.dtype), axes
        _, self.channels, *self.extents = upright(array.shape, axes, rank)
        chunks = None if isinstance(array, np.ndarray) else chunks_of(array, writes)
        self.chunk = chunks and upright(chunks, axes, rank)[2:]
        self._pixel_bytes, self._room = self.channels * self.dtype.itemsize, room
        self.budget_pixels = room.memory_bytes // self._pixel_bytes
        self._order = [axis for axis in axes if axis is not None]
        self._order += [axis for axis in range(rank) if axis not in axes]
        self._back = sorted(range(rank), key=self._order.__getitem__)

    @CachedProperty
    def _spool(self) -> Spool:
        _, folder, room_bytes, stack = self._room
        chunk_bytes = self._pixel_bytes * math.prod(map(min, self.chunk or (), self.extents))
        room_bytes *= folder is not None and chunk_bytes >= LEAST_CHUNK_BYTES
        return Spool(stack.enter_context(scratch_file(folder, room_bytes)), room_bytes, chunk_bytes)

    def _spooled(self, slot: int, whole: Box) -> Array:
        return self._spool.mapped(slot, (self.channels, *box_shape(whole)), self.dtype)

    def _chunks_met(self, box: Box) -> Iterator[Box]:
        sides = (
            [(at, min(at + side, extent)) for at in range(start - start % side, stop, side)]
            for (start, stop), side, extent in zip(box, self.chunk or (), self.extents, strict=True)
        )
        return itertools.product(*sides)

    def _own(self, image: int, box: Box) -> Box:
        full = (image, image + 1), (0, self.channels), *box
        return tuple([(0, 1) if axis is None else full[axis] for axis in self._axes])

    def _get(self, image: int, box: Box) -> Array:
        sizes = 1, self.channels, *box_shape(box)
        values = read_box(self.array, self._own(image, box))
        return values.reshape([sizes[i] for i in self._order]).transpose(self._back)[0]  # type: ignore[no-any-return]

    def _set(self, image: int, box: Box, values: Array) -> None:
        own = self._own(image, box)
        values = values[None].transpose(self._order).reshape(box_shape(own))
        self.array[tuple([slice(*span) for span in own])] = values


class Reader(_Boxes):
    """It keeps the chunks around the last box, and if it can all those that follow in its row."""

    _held: tuple[int, Box, Array] | None = None

    def __init__(self, array: Any, axes: Axes, rank: int, room: Room) -> None:
        super().__init__(array, axes, rank, room, False)
        self._slots: dict[tuple[int, Box], int] = {}
        self._rows: Any = None

    def read(self, image: int, box: Box) -> Array:
        if self._held and self._held[0] == image:
            pairs = zip(box, self._held[1], strict=True)
            if all(low <= start and stop <= high for (start, stop), (low, high) in pairs):
                return self._held[2][:, *within(box, self._held[1])]
        self._held = None
        if self.chunk:
            around = tuple(
                (start - start % side, min(round_up(stop, side), extent))
                for (start, stop), side, extent in zip(box, self.chunk, self.extents, strict=True)
            )
            for wider in ((*around[:-1], (around[-1][0], self.extents[-1])), around):
                if math.prod(box_shape(wider)) <= self.budget_pixels:
                    self._held = image, wider, self._get(image, wider)
                    return self.read(image, box)
            if self._spool_around(image, box):
                return self._from_spool(image, box)
        return self._get(image, box)

    def _spool_around(self, image: int, box: Box) -> bool:
        """Chunks stay while boxes meet their rows, since boxes advance last along those."""
        if self._rows != (image, box[0]):
            self._rows, (top, bottom) = (image, box[0]), box[0]
            for own, whole in list(self._slots):
                if own != image or whole[0][1] <= top or bottom <= whole[0][0]:
                    self._spool.release(self._slots.pop((own, whole)))
        for whole in self._chunks_met(box):
            if (image, whole) not in self._slots:
                if (slot := self._spool.take()) is None:
                    return False
                self._spooled(slot, whole)[...] = self._get(image, whole)
                self._slots[image, whole] = slot
        return True

    def _from_spool(self, image: int, box: Box) -> Array:
        values = np.empty((self.channels, *box_shape(box)), self.dtype)
        for whole in self._chunks_met(box):
            part, chunk = overlap(box, whole), self._spooled(self._slots[image, whole], whole)
            values[:, *within(part, box)] = chunk[:, *within(part, whole)]
        return values


class _Chunk:
    """Its values are in memory, in a slot of the spool, or written as they come."""

    def __init__(self, missing: int) -> None:
        self.missing = missing
        self.values: Array | None = None
        self.slot: int | None = None


class Writer(_Boxes):
    """Each pixel is written once. A chunk is held until it is full, if there is room for it."""

    def __init__(self, array: Any, axes: Axes, rank: int, room: Room) -> None:
        super().__init__(array, axes, rank, room, True)
        self._begun: dict[tuple[int, Box], _Chunk] = {}

    def write(self, image: int, box: Box, values: Array) -> None:
        """It may change the values."""
        values = saturated(values, self.dtype)
        if not self.chunk or max(self.chunk) == 1:  # as in a file that is not stored in chunks
            self._set(image, box, values)
            return
        for whole in self._chunks_met(box):
            part = overlap(box, whole)
            self._fill(image, whole, part, values[:, *within(part, box)])

    def _fill(self, image: int, whole: Box, part: Box, values: Array) -> None:
        pixels = math.prod(shape := box_shape(whole))
        if (chunk := self._begun.get((image, whole))) is None:
            chunk = self._begun[image, whole] = _Chunk(pixels)
            if pixels <= self.budget_pixels:
                chunk.values = np.empty((self.channels, *shape), self.dtype)
                self.budget_pixels -= pixels
            elif part != whole:
                chunk.slot = self._spool.take()
        held = chunk.values if chunk.slot is None else self._spooled(chunk.slot, whole)
        if held is None:
            self._set(image, part, values.astype(self.dtype, copy=False))
        else:
            held[:, *within(part, whole)] = values
        chunk.missing -= values[0].size
        if chunk.missing:
            return
        del self._begun[image, whole]
        if chunk.values is not None:
            self._set(image, whole, chunk.values)
            self.budget_pixels += pixels
        elif chunk.slot is not None:
            self._set(image, whole, np.array(held))  # a store may keep it, and the slot is reused
            self._spool.release(chunk.slot)
