"""Decoded chunks that wait in a scratch file, because the memory limit has no room for them."""

import math
import mmap

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.values import Array
from rowband.machine.system import system
from rowband.planner.geometry import round_up

# A smaller chunk costs less to move again than to map.
LEAST_CHUNK_BYTES = 32 << 10


class Spool:
    """The file has a slot for each chunk, and grows as they are taken, up to `room_bytes`."""

    def __init__(self, file: int, room_bytes: int, chunk_bytes: int) -> None:
        self._file, self._room_bytes, self._end = file, room_bytes, 0
        self._slot_bytes = round_up(chunk_bytes, mmap.ALLOCATIONGRANULARITY)
        self._free: list[int] = []

    def take(self) -> int | None:
        """A slot's offset, or None if the disk has no room."""
        if self._free:
            return self._free.pop()
        if self._end + self._slot_bytes > self._room_bytes:
            return None
        try:  # now, since a full disk under a mapping would end the process
            system.reserve(self._file, self._end, self._end + self._slot_bytes)
        except OSError:
            self._room_bytes = 0
            return None
        self._end += self._slot_bytes
        return self._end - self._slot_bytes

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def mapped(self, slot: int, shape: Sizes, dtype: np.dtype[np.generic]) -> Array:
        """Its pages are the process's only while this array lives."""
        memory = mmap.mmap(self._file, math.prod(shape) * dtype.itemsize, offset=slot)
        return np.ndarray(shape, dtype, memory)
