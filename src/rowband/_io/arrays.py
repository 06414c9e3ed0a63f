"""Arrays that are read and written a window at a time, and views of them that copy nothing whole.

Every function here takes a NumPy array or a `Lazy` alike.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Window: TypeAlias = tuple[slice, ...]  # a start and a stop on every axis
# Top, left, height and width, in pixels. Of a volume: front, top, left, depth, height and width.
Box: TypeAlias = tuple[float, ...]

ALL = slice(None)

# Small enough for a block's temporaries not to matter, and large enough for a call's cost not to.
_BLOCK_ELEMENTS, _CELL_SIDE = 1 << 18, 1024


def extents(window: Window) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in window)


def within(part: Window, window: Window) -> Window:
    """A part of a window, counted from that window's corner."""
    pairs = zip(part, window, strict=True)
    return tuple(slice(own.start - span.start, own.stop - span.start) for own, span in pairs)


def in_plane(box: Box) -> Box:
    """Without a volume's front and depth."""
    return box if len(box) == 4 else (*box[1:3], *box[4:])


def chunks_of(array: Any) -> tuple[int, ...]:
    return tuple(getattr(array, "chunks", None) or (1,) * len(array.shape))


class Lazy:
    """Indexed by integers and slices. As in zarr, `chunks` is the shape that is decoded whole."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        read: Callable[[Window], Array] | None = None,
        write: Callable[[Window, Array], None] | None = None,
        chunks: Sequence[int] | None = None,
    ) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.shape, self.ndim = tuple(map(int, shape)), len(shape)
        self._read, self._write, self.chunks = read, write, tuple(chunks or (1,) * self.ndim)

    @property
    def read_only(self) -> bool:
        return self._write is None

    def __len__(self) -> int:
        return self.shape[0]

    def _window(self, key: Any) -> tuple[Window, tuple[Any, ...]]:
        """The window that holds a selection, and the selection within it."""
        keys = list(key) if isinstance(key, tuple) else [key]
        gap = next((i for i, each in enumerate(keys) if each is ...), len(keys))
        given = len(keys) - (gap < len(keys))
        if given > self.ndim:
            raise IndexError(f"{given} indices for an image of shape {self.shape}")
        keys[gap : gap + 1] = [ALL] * (self.ndim - given)
        window, inside = [], list[Any]()
        for each, size in zip(keys, self.shape, strict=True):
            if isinstance(each, slice):
                places = range(size)[each]
                inside.append(slice(None, None, places.step))
            else:
                places = range(place := range(size)[operator.index(each)], place + 1)
                inside.append(0)
            first, last = sorted((places[0], places[-1])) if places else (0, -1)
            window.append(slice(first, last + 1))
        return tuple(window), tuple(inside)

    def __getitem__(self, key: Any) -> Array:
        if self._read is None:
            raise TypeError("this array can only be written")
        window, inside = self._window(key)
        shape = extents(window)
        values: Array = (np.empty(shape, self.dtype) if 0 in shape else self._read(window))[inside]
        return values

    def __setitem__(self, key: Any, values: Any) -> None:
        if self._write is None:
            raise TypeError("this image is read-only; create_image makes one to write")
        window, inside = self._window(key)
        if any(isinstance(each, slice) and each.step != 1 for each in inside):
            raise IndexError("an image is written by slices of step 1")
        shape = extents(window)
        kept = [size for size, each in zip(shape, inside, strict=True) if each != 0]
        if 0 not in shape:
            self._write(window, np.broadcast_to(values, kept).reshape(shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


def _cut(span: slice, size: int) -> Iterator[slice]:
    for start in range(span.start - span.start % size, span.stop, size):
        yield slice(max(start, span.start), min(start + size, span.stop))


def blocks(image: Any, window: Window | None = None) -> Iterator[Window]:
    """Small windows of whole chunks that cover an NCHW image, or a window of it, row by row."""
    images, channels, rows, columns = window or tuple(slice(0, size) for size in image.shape)
    together, _, height, width = chunks_of(image)
    count = max(_BLOCK_ELEMENTS // max(together * image.shape[1] * height * width, 1), 1)
    across = max(-(-(columns.stop - columns.start) // width), 1)
    pieces = [columns] if count >= across else list(_cut(columns, count * width))
    for group in _cut(images, together):
        for band in _cut(rows, max(count // across, 1) * height):
            yield from ((group, channels, band, piece) for piece in pieces)


def _cell_shape(image: Any) -> tuple[int, int, int, int]:
    """The shape of a small window of whole chunks and all channels of an NCHW image."""
    together, _, height, width = chunks_of(image)
    width = min(width * max(_CELL_SIDE // width, 1), image.shape[3])
    count = _BLOCK_ELEMENTS // (together * image.shape[1] * height * width)
    return together, image.shape[1], height * max(count, 1), width


def cells(image: Any, window: Window | None = None) -> Iterator[Window]:
    """Those of a fixed grid of such windows that cover an image, or that meet a window of it."""
    sides = []
    for span, side, size in zip(window or [ALL] * 4, _cell_shape(image), image.shape, strict=True):
        start, stop, _ = span.indices(size)
        sides.append(_cut(slice(start - start % side, min(stop + -stop % side, size)), side))
    return itertools.product(*sides)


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

    shape, chunks = (arranged_shape(each, have, want) for each in (array.shape, chunks_of(array)))
    return Lazy(shape, array.dtype, read, write, chunks)


def item(array: Any, index: int, keeps_axis: bool) -> Lazy:
    """One place of the first axis."""
    first = (slice(index, index + 1),) if keeps_axis else (index,)
    shape, chunks = ((1, *each[1:])[not keeps_axis :] for each in (array.shape, chunks_of(array)))

    def write(window: Window, values: Array) -> None:
        array[first + window[keeps_axis:]] = values

    return Lazy(shape, array.dtype, lambda w: array[first + w[keeps_axis:]], write, chunks)


def flipped(array: Any, axis: int) -> Lazy:
    def read(window: Window) -> Array:
        size, span = array.shape[axis], window[axis]
        mirrored = slice(size - span.stop, size - span.start)
        values: Array = array[(*window[:axis], mirrored, *window[axis + 1 :])]
        return np.flip(values, axis)

    return Lazy(array.shape, array.dtype, read, chunks=chunks_of(array))


def tiled(
    shape: Sequence[int],
    dtype: DTypeLike,
    tile_shape: Sequence[int],
    tile: Callable[[tuple[int, ...]], Any],
    chunks: Sequence[int] | None = None,
) -> Lazy:
    """A grid of arrays. `tile` gives the one at a place in the grid."""

    def read(window: Window) -> Array:
        values = np.empty(extents(window), dtype)
        for part in itertools.product(*map(_cut, window, tile_shape)):
            place = tuple(span.start // side for span, side in zip(part, tile_shape, strict=True))
            corner = tuple(slice(i * side, None) for i, side in zip(place, tile_shape, strict=True))
            values[within(part, window)] = tile(place)[within(part, corner)]
        return values

    return Lazy(shape, dtype, read, chunks=chunks)


def concatenated(arrays: Sequence[Any], axis: int) -> Lazy:
    """In a type that holds the values of each."""
    starts = [0, *itertools.accumulate(array.shape[axis] for array in arrays)]
    dtype = np.result_type(*{array.dtype for array in arrays})

    def read(window: Window) -> Array:
        values, span = np.empty(extents(window), dtype), window[axis]
        for i in range(bisect.bisect(starts, span.start) - 1, bisect.bisect(starts, span.stop - 1)):
            first, end = max(span.start, starts[i]), min(span.stop, starts[i + 1])
            own = *window[:axis], slice(first - starts[i], end - starts[i]), *window[axis + 1 :]
            values[*[ALL] * axis, first - span.start : end - span.start] = arrays[i][own]
        return values

    shape = *arrays[0].shape[:axis], starts[-1], *arrays[0].shape[axis + 1 :]
    return Lazy(shape, dtype, read, chunks=max(map(chunks_of, arrays), key=math.prod))


def per_pixel(
    image: Any, channels: int, dtype: DTypeLike, convert: Callable[[Array], Array]
) -> Lazy:
    """An NCHW image whose every pixel is a function of the same pixel of another."""

    def read(window: Window) -> Array:
        values = np.empty(extents(window), dtype)
        for block in blocks(image, window):
            stored, made = image[block[0], ALL, *block[2:]], values[within(block, window)]
            for images, _, *sides in blocks(stored):  # a single chunk may be large
                made[images, ALL, *sides] = convert(stored[images, ALL, *sides])[:, window[1]]
        return values

    shape, chunks = ((each[0], channels, *each[2:]) for each in (image.shape, chunks_of(image)))
    return Lazy(shape, dtype, read, chunks=chunks)


def chosen(image: Any, channels: Sequence[int]) -> Any:
    if list(channels) == list(range(image.shape[1])):
        return image
    return per_pixel(image, len(channels), image.dtype, lambda values: values[:, list(channels)])


def nearest(image: Any, size: Sequence[int], box: Box | None = None) -> Any:
    """A box of an NCHW image at another size: each pixel is the one under its centre."""
    part = box or (0, 0, *image.shape[2:])
    if part == (0, 0, *size) == (0, 0, *image.shape[2:]):
        return image

    def places(span: slice, axis: int) -> Array:
        centres = part[axis] + (np.r_[span] + 0.5) * part[2 + axis] / size[axis]
        return np.asarray(centres.astype(np.intp).clip(0, image.shape[2 + axis] - 1))

    def read(window: Window) -> Array:
        rows, columns = places(window[2], 0), places(window[3], 1)
        values: Array = image[*window[:2], rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return np.asarray(values.take(rows - rows[0], 2).take(columns - columns[0], 3))

    return Lazy((*image.shape[:2], *size), image.dtype, read)


def stacked(array: Any, axes: str, order: str | None = None) -> Lazy:
    """An array with named axes as NCHW. All but C, Y and X count images, in `order` if given."""
    sizes, chunks = (dict(zip(axes, each, strict=True)) for each in (array.shape, chunks_of(array)))
    outer = [axis for axis in order or axes if axis not in "CYX" and sizes[axis] > 1]
    inner = outer[-1] if outer else "_"  # along it, neighbouring images are moved together
    kept = inner + "CYX"

    def runs(window: Window) -> Iterator[tuple[slice, Window]]:
        for run in _cut(window[0], sizes.get(inner, 1)):
            place = map(int, np.unravel_index(run.start, [sizes[axis] for axis in outer]))
            spans = {axis: slice(i, i + 1) for axis, i in zip(outer, place, strict=True)}
            first = run.start % sizes.get(inner, 1)
            own = slice(first, first + run.stop - run.start)
            spans |= dict(zip(kept, (own, *window[1:]), strict=True))
            yield within((run,), window[:1])[0], tuple(spans.get(axis, ALL) for axis in axes)

    def read(window: Window) -> Array:
        parts = [_arrange(array[key], axes, kept) for _, key in runs(window)]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def write(window: Window, values: Array) -> None:
        for images, key in runs(window):
            array[key] = _arrange(values[images], kept, axes)

    images = int(np.prod([sizes[axis] for axis in outer]))
    shape = images, *(sizes.get(axis, 1) for axis in "CYX")
    return Lazy(shape, array.dtype, read, write, [chunks.get(axis, 1) for axis in kept])
