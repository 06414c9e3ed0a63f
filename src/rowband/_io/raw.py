"""Uncompressed arrays in files: .npy, and the pixels of other formats that lie as plainly."""

import math
import os
import string
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from rowband._io.arrays import Array, Lazy, Window, arranged, extents
from rowband.engine._files import read_runs, write_runs
from rowband.machine.errors import FormatError
from rowband.machine.system import system

# A last axis this short holds a pixel's samples, which cost less to move together than apart.
_SHORT_AXIS = 16
_PLANES_TOGETHER = 32  # of an array in Fortran's order


class _Stored:
    """A C-ordered array in a file.

    It is not memory-mapped: mapped pages count as the process's memory, and a full disk or a
    shrunken file then ends the process with SIGBUS instead of an error.
    """

    def __init__(self, file: IO[bytes], offset: int, shape: Sequence[int], dtype: Any) -> None:
        self.file, self.offset, self.shape, self.dtype = file, offset, shape, np.dtype(dtype)

    def _runs(self, window: Window, values: Array) -> tuple[int, Array, list[int]]:
        """The file, the values' bytes, and the place of each stretch that is contiguous in both."""
        cut = [axis for axis, size in enumerate(values.shape) if size != self.shape[axis]]
        inner = cut[-1] if cut else 0
        places = np.array([self.offset], np.int64)
        for axis, span in enumerate(window[: inner + 1]):
            stride = self.dtype.itemsize * math.prod(self.shape[axis + 1 :])
            steps = np.arange(span.start, span.stop if axis < inner else span.start + 1)
            places = np.add.outer(places, stride * steps).ravel()
        return self.file.fileno(), values.reshape(-1).view(np.uint8), places.tolist()

    def _widened(self, window: Window) -> Window | None:
        if window and extents(window)[-1] < self.shape[-1] <= _SHORT_AXIS:
            return (*window[:-1], slice(0, self.shape[-1]))
        return None

    def read(self, window: Window) -> Array:
        if wide := self._widened(window):
            return self.read(wide)[..., window[-1]]
        values = np.empty(extents(window), self.dtype)
        if read_runs(*self._runs(window, values)) < values.nbytes:
            raise FormatError(f"{self.file.name} is truncated: it ends before its data")
        return values

    def write(self, window: Window, values: Array) -> None:
        if wide := self._widened(window):
            merged = self.read(wide)
            merged[..., window[-1]] = values
            window, values = wide, merged
        write_runs(*self._runs(window, np.asarray(values, self.dtype, order="C")))


def in_file(file: IO[bytes], offset: int, shape: Sequence[int], dtype: DTypeLike) -> Lazy:
    stored = _Stored(file, offset, shape, dtype)
    return Lazy(shape, dtype, stored.read, stored.write)


def check_length(file: IO[bytes], end: int) -> None:
    if (size := os.fstat(file.fileno()).st_size) < end:
        raise FormatError(f"{file.name} is truncated: it has {size:,} bytes of {end:,}")


def reserve(file: IO[bytes], size_bytes: int) -> None:
    """So that a disk that is too small is found before the work, where the system can tell."""
    file.flush()
    system.reserve(file.fileno(), 0, size_bytes)


def open_npy(file: IO[bytes]) -> Any:
    """None if the file is of another format."""
    try:
        first = np.lib.format.read_magic(file) == (1, 0)
    except ValueError:
        return None
    header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = header(file)
    if not dtype.hasobject:
        check_length(file, file.tell() + dtype.itemsize * math.prod(shape))
    if not fortran_order:
        return in_file(file, file.tell(), shape, dtype)
    axes = string.printable[: len(shape)]
    turned = in_file(file, file.tell(), shape[::-1], dtype)
    if len(shape) > 2:  # a plane that is read alone would be read value by value
        turned.chunks = *turned.chunks[:-1], min(shape[0], _PLANES_TOGETHER) or 1
    return arranged(turned, axes[::-1], axes)


def create_npy(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Lazy:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    reserve(file, file.tell() + dtype.itemsize * math.prod(shape))
    return in_file(file, file.tell(), shape, dtype)
