"""Reading and writing boxes of one image of an array, whatever the order of its axes.

An array that is stored in chunks is moved by whole chunks, as far as a budget of memory allows.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Axes, Sizes
from rowband._graph.ops.elementwise import saturated
from rowband._graph.values import Array
from rowband.engine.slicing import chunks_of
from rowband.engine.streaming import Box, read_box
from rowband.planner.geometry import round_up
from rowband.planner.sharding.mesh import box_shape, overlap


def upright(sizes: Sequence[int], axes: Axes, rank: int) -> Sizes:
    """Those of the batch, the channels and the spatial axes."""
    return tuple(sizes[axes.index(axis)] if axis in axes else 1 for axis in range(rank))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    return tuple([slice(a - o, b - o) for (a, b), (o, _) in zip(box, outer, strict=True)])


class _Boxes:
    """A box has only the spatial axes. Its values have the channels first."""

    def __init__(self, array: Any, axes: Axes, rank: int, budget_bytes: int, writes: bool) -> None:
        self.array, self.dtype, self._axes = array, np.dtype(array.dtype), axes
        _, self.channels, *self.extents = upright(array.shape, axes, rank)
        chunks = None if isinstance(array, np.ndarray) else chunks_of(array, writes)
        self.chunk = chunks and upright(chunks, axes, rank)[2:]
        self.budget_pixels = budget_bytes // (self.channels * self.dtype.itemsize)
        self._order = [axis for axis in axes if axis is not None]
        self._order += [axis for axis in range(rank) if axis not in axes]
        self._back = sorted(range(rank), key=self._order.__getitem__)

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
        return self._get(image, box)


class _Chunk:
    def __init__(self, missing: int, values: Array | None) -> None:
        self.missing, self.values = missing, values


class Writer(_Boxes):
    """Each pixel is written once. A chunk is held until it is full, if there is room for it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._begun: dict[tuple[int, Box], _Chunk] = {}

    def write(self, image: int, box: Box, values: Array) -> None:
        """It may change the values."""
        values = saturated(values, self.dtype)
        if not self.chunk or max(self.chunk) == 1:  # as in a file that is not stored in chunks
            self._set(image, box, values)
            return
        sides = (
            [(at, min(at + side, extent)) for at in range(start - start % side, stop, side)]
            for (start, stop), side, extent in zip(box, self.chunk, self.extents, strict=True)
        )
        for whole in itertools.product(*sides):
            part = overlap(box, whole)
            self._fill(image, whole, part, values[:, *within(part, box)])

    def _fill(self, image: int, whole: Box, part: Box, values: Array) -> None:
        pixels = math.prod(shape := box_shape(whole))
        if (chunk := self._begun.get((image, whole))) is None:
            chunk = self._begun[image, whole] = _Chunk(pixels, None)
            if pixels <= self.budget_pixels:
                chunk.values = np.empty((self.channels, *shape), self.dtype)
                self.budget_pixels -= pixels
        if chunk.values is None:
            self._set(image, part, values.astype(self.dtype, copy=False))
        else:
            chunk.values[:, *within(part, whole)] = values
        chunk.missing -= values[0].size
        if not chunk.missing:
            del self._begun[image, whole]
            if chunk.values is not None:
                self._set(image, whole, chunk.values)
                self.budget_pixels += pixels
