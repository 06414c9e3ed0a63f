"""Arrays that are read and written a window at a time, and views of them that copy nothing whole.

Every function here takes a NumPy array, a zarr array or a `Lazy` alike.
"""

import asyncio
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rowband.machine.errors import FormatError

Array: TypeAlias = NDArray[Any]
Window: TypeAlias = tuple[slice, ...]  # a start and a stop on every axis

ALL = slice(None)

_BLOCK_ELEMENTS = 1 << 17

# A last axis this short holds a pixel's samples, which cost less to move together than apart.
_SHORT_AXIS = 16


def extents(window: Window) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in window)


class Lazy:
    """Indexed by slices of step 1. As in zarr, `chunks` is the shape that a read decodes whole."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        read: Callable[[Window], Array] | None = None,
        write: Callable[[Window, Array], None] | None = None,
        chunks: tuple[int, ...] | None = None,
    ) -> None:
        self.shape, self.dtype, self.ndim = tuple(shape), np.dtype(dtype), len(shape)
        self._read, self._write, self.chunks = read, write, chunks

    def _window(self, key: Any) -> Window:
        spans = () if key is ... else key if isinstance(key, tuple) else (key,)
        spans += (ALL,) * (self.ndim - len(spans))
        return tuple(slice(*s.indices(n)[:2]) for s, n in zip(spans, self.shape, strict=True))

    def __getitem__(self, key: Any) -> Array:
        assert self._read is not None
        window = self._window(key)
        return np.empty(extents(window), self.dtype) if 0 in extents(window) else self._read(window)

    def __setitem__(self, key: Any, values: Array) -> None:
        assert self._write is not None
        window = self._window(key)
        if values.size:
            self._write(window, np.broadcast_to(values, extents(window)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


def row_blocks(shape: Sequence[int]) -> Iterator[Window]:
    """Windows that cover an NCHW shape, each small enough for its temporaries not to matter."""
    images, channels, height, width = shape
    rows = max(1, _BLOCK_ELEMENTS // max(channels * width, 1))
    for image, top in itertools.product(range(images), range(0, height, rows)):
        yield slice(image, image + 1), ALL, slice(top, min(top + rows, height)), ALL


class _Stored:
    """A C-ordered array in a file.

    It is not memory-mapped: mapped pages count as the process's memory, and a full disk or a
    shrunken file then ends the process with SIGBUS instead of an error.
    """

    def __init__(self, file: IO[bytes], offset: int, shape: Sequence[int], dtype: Any) -> None:
        self.file, self.offset, self.shape, self.dtype = file, offset, shape, np.dtype(dtype)

    def _runs(self, window: Window, values: Array) -> Iterator[tuple[int, memoryview]]:
        """Each stretch of the window that is contiguous in the file: its place, and its values."""
        cut = [axis for axis, size in enumerate(values.shape) if size != self.shape[axis]]
        inner = cut[-1] if cut else 0
        places = np.array([self.offset], np.int64)
        for axis, span in enumerate(window[: inner + 1]):
            stride = self.dtype.itemsize * math.prod(self.shape[axis + 1 :])
            steps = np.arange(span.start, span.stop if axis < inner else span.start + 1)
            places = np.add.outer(places, stride * steps).ravel()
        data = values.reshape(-1).view(np.uint8).data
        size = len(data) // len(places)
        return ((place, data[i * size : (i + 1) * size]) for i, place in enumerate(places.tolist()))

    def _widened(self, window: Window) -> Window | None:
        if window and extents(window)[-1] < self.shape[-1] <= _SHORT_AXIS:
            return (*window[:-1], slice(0, self.shape[-1]))
        return None

    def read(self, window: Window) -> Array:
        if wide := self._widened(window):
            return self.read(wide)[..., window[-1]]
        values, descriptor = np.empty(extents(window), self.dtype), self.file.fileno()
        for place, run in self._runs(window, values):
            while run:
                count = os.preadv(descriptor, [run], place)
                if not count:
                    raise FormatError(f"{self.file.name} is truncated: it ends before its data")
                place, run = place + count, run[count:]
        return values

    def write(self, window: Window, values: Array) -> None:
        if wide := self._widened(window):
            merged = self.read(wide)
            merged[..., window[-1]] = values
            window, values = wide, merged
        descriptor = self.file.fileno()
        for place, run in self._runs(window, np.asarray(values, self.dtype, order="C")):
            while run:
                count = os.pwrite(descriptor, run, place)
                place, run = place + count, run[count:]


def in_file(file: IO[bytes], offset: int, shape: Sequence[int], dtype: DTypeLike) -> Lazy:
    stored = _Stored(file, offset, shape, dtype)
    return Lazy(shape, dtype, stored.read, stored.write)


def _await(coroutine: Any) -> Any:
    """On a loop of its own, which has ended when this returns.

    On zarr's shared loop the other chunks go on after one has failed: they print their errors,
    and write into a folder that has been removed.
    """

    def run() -> Any:
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(lambda *_: None)
            return runner.run(coroutine)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def in_zarr(array: Any, path: str) -> Lazy:
    def read(window: Window) -> Array:
        try:
            return np.asarray(_await(array.async_array.getitem(window)))
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise FormatError(f"{path} is damaged or truncated: {error}") from error

    def write(window: Window, values: Array) -> None:
        _await(array.async_array.setitem(window, values))

    return Lazy(array.shape, array.dtype, read, write, array.chunks)


def _arrange(values: Array, have: str, want: str) -> Array:
    values = values.squeeze(tuple(i for i, axis in enumerate(have) if axis not in want))
    kept = [axis for axis in have if axis in want]
    values = values.transpose([kept.index(axis) for axis in want if axis in kept])
    return np.expand_dims(values, tuple(i for i, axis in enumerate(want) if axis not in have))


def arranged_shape(shape: Sequence[int], have: str, want: str) -> tuple[int, ...]:
    return tuple(shape[have.index(axis)] if axis in have else 1 for axis in want)


def arranged(array: Any, have: str, want: str) -> Any:
    """Axes, named by letters, in another order. One that only one side names has size 1."""
    if have == want:
        return array

    def source(window: Window) -> Window:
        return tuple(window[want.index(axis)] if axis in want else ALL for axis in have)

    def write(window: Window, values: Array) -> None:
        array[source(window)] = _arrange(values, want, have)

    def read(window: Window) -> Array:
        return _arrange(array[source(window)], have, want)

    chunks = getattr(array, "chunks", None)
    chunks = chunks and arranged_shape(chunks, have, want)
    return Lazy(arranged_shape(array.shape, have, want), array.dtype, read, write, chunks)


def flipped(array: Any, axis: int) -> Lazy:
    def read(window: Window) -> Array:
        size, span = array.shape[axis], window[axis]
        mirrored = slice(size - span.stop, size - span.start)
        values: Array = array[(*window[:axis], mirrored, *window[axis + 1 :])]
        return np.flip(values, axis)

    return Lazy(array.shape, array.dtype, read)


def tiled(
    shape: Sequence[int],
    dtype: DTypeLike,
    tile_shape: Sequence[int],
    tile: Callable[[tuple[int, ...]], Any],
) -> Lazy:
    """A grid of arrays. `tile` gives the one at a place in the grid."""

    def read(window: Window) -> Array:
        values = np.empty(extents(window), dtype)
        sides = list(zip(window, tile_shape, strict=True))
        for place in itertools.product(*(range(s.start // n, -(-s.stop // n)) for s, n in sides)):
            inside, among = [], []
            for index, (span, side) in zip(place, sides, strict=True):
                start, stop = max(span.start, index * side), min(span.stop, (index + 1) * side)
                inside.append(slice(start - index * side, stop - index * side))
                among.append(slice(start - span.start, stop - span.start))
            values[tuple(among)] = tile(place)[tuple(inside)]
        return values

    return Lazy(shape, dtype, read)


def per_pixel(
    image: Any, channels: int, dtype: DTypeLike, convert: Callable[[Array], Array]
) -> Lazy:
    """An NCHW image whose every pixel is a function of the same pixel of another."""

    def read(window: Window) -> Array:
        stored = image[window[0], ALL, window[2], window[3]]
        values = np.empty(extents(window), dtype)
        for block in row_blocks(stored.shape):
            values[block] = convert(stored[block])[:, window[1]]
        return values

    def with_channels(sizes: Sequence[int]) -> tuple[int, ...]:
        return sizes[0], channels, *sizes[2:]

    chunks = getattr(image, "chunks", None)
    return Lazy(with_channels(image.shape), dtype, read, chunks=chunks and with_channels(chunks))


def channels_as_images(image: Any) -> Lazy:
    """(N, C, H, W) as (N * C, 1, H, W)."""
    images, channels, height, width = image.shape

    def planes(window: Window) -> Iterator[Window]:
        for index in range(window[0].start, window[0].stop):
            number, channel = divmod(index, channels)
            yield slice(number, number + 1), slice(channel, channel + 1), *window[2:]

    def read(window: Window) -> Array:
        return np.concatenate([image[plane] for plane in planes(window)])

    def write(window: Window, values: Array) -> None:
        for plane, own in zip(planes(window), values, strict=True):
            image[plane] = own[None]

    return Lazy((images * channels, 1, height, width), image.dtype, read, write)
