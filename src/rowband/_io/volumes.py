"""A batch of planes seen as volumes, and back. Files are read and written as planes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rowband._io.arrays import ALL, Array, Lazy, Window, arranged, chunks_of, stacked

_SLAB_BYTES = 8 << 20


class Depth(NamedTuple):
    """Where the slices of volumes lie among the images of a batch."""

    size: int
    step: int = 1  # from one slice to the next; those between are of other volumes

    def volume_of(self, planes: slice) -> Array:
        numbers = np.arange(planes.start, planes.stop)
        return np.asarray(numbers // (self.size * self.step) * self.step + numbers % self.step)

    def runs(self, volume: int, span: slice) -> Iterator[slice]:
        """The planes that hold some slices of a volume, with neighbours together."""
        first = volume // self.step * self.size * self.step + volume % self.step
        length = span.stop - span.start if self.step == 1 else 1
        for place in range(span.start, span.stop, length):
            yield slice(first + place * self.step, first + place * self.step + length)


def _joined(parts: list[Array]) -> Array:
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def as_volumes(planes: Any, depth: Depth) -> Lazy:
    """NCHW as NCDHW."""

    def keys(volume: int, window: Window) -> list[Window]:
        return [(run, window[1], *window[3:]) for run in depth.runs(volume, window[2])]

    def read(window: Window) -> Array:
        numbers = range(window[0].start, window[0].stop)
        each = [_joined([planes[key] for key in keys(n, window)])[None] for n in numbers]
        return _joined(each).swapaxes(1, 2)

    def write(window: Window, values: Array) -> None:
        for number, volume in enumerate(values.swapaxes(1, 2), window[0].start):
            own = keys(number, window)
            for key, part in zip(own, np.split(volume, len(own)), strict=True):
                planes[key] = part

    (count, channels, *sides), (together, bands, *tile) = planes.shape, chunks_of(planes)
    shape = count // depth.size, channels, depth.size, *sides
    chunks = 1, bands, together if depth.step == 1 else 1, *tile
    return Lazy(shape, planes.dtype, read, write, chunks)


def as_planes(array: Any, axes: str) -> Any:
    """Images or volumes with these axes as NCHW, with each volume's slices together."""
    if "D" not in axes:
        return arranged(array, axes, "NCHW")
    return stacked(arranged(array, axes, "NCDHW"), "NCDYX")


def from_planes(planes: Any, axes: str, depth: Depth | None) -> Any:
    """NCHW in these axes, which have D only if there is a depth."""
    if depth is None:
        return arranged(planes, "NCHW", axes)
    return arranged(as_volumes(planes, depth), "NCDHW", axes)


def copy_turned(source: Any, have: str, target: Any, want: str) -> None:
    """Between two batches of volumes in files, whose three sides lie in the orders named.

    Slabs are cut along a side that is the last of neither, so that both are moved in long runs.
    """
    side = next(side for side in have if side not in (have[-1], want[-1]))
    axis, turned = 1 + have.index(side), arranged(target, f"N{want}", f"N{have}")
    slice_bytes = math.prod(source.shape[1:]) // source.shape[axis] * source.dtype.itemsize
    count = max(_SLAB_BYTES // slice_bytes, 1)
    for number in range(source.shape[0]):
        for start in range(0, source.shape[axis], count):
            slab = number, *[ALL] * (axis - 1), slice(start, start + count)
            turned[slab] = source[slab]
