"""The views by which whole arrays of any rank meet a pipeline, as NCHW or NCDHW."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from rowband._graph.axes import Axes, Sizes, image_shape
from rowband._graph.values import Array
from rowband.engine.slicing import chunks_of, computed


def viewer(axes: Axes, shape: Sizes, is_volume: bool) -> Callable[[Array], Array]:
    """Only axes of size 1 are reshaped, so nothing is copied."""
    images, used = image_shape(axes, shape, is_volume), [axis for axis in axes if axis is not None]
    if used == sorted(used):
        return operator.methodcaller("reshape", images)
    order = sorted(range(len(shape)), key=lambda place: axes[place] or 0)
    return lambda array: array.transpose(order).reshape(images)


class SlicedView:
    """An array-like as images, for reading and writing by slices."""

    def __init__(self, array: Any, axes: Axes, is_volume: bool) -> None:
        self._array, self._axes = array, axes
        self.shape, self.dtype = image_shape(axes, tuple(array.shape), is_volume), array.dtype
        missing = (axis for axis in range(len(self.shape)) if axis not in axes)
        self._order = [*(axis for axis in axes if axis is not None), *missing]
        self.chunks, self.shards = (
            (own := chunks_of(array, writes)) and image_shape(axes, own, is_volume)
            for writes in (False, True)
        )

    def _own(self, key: tuple[slice, ...]) -> tuple[tuple[slice, ...], list[int]]:
        slices = tuple(slice(0, 1) if axis is None else key[axis] for axis in self._axes)
        return slices, [each.stop - each.start for each in slices]

    def __getitem__(self, key: tuple[slice, ...]) -> Any:
        sizes = [key[axis].stop - key[axis].start for axis in self._order]
        values = np.asanyarray(computed(self._array[self._own(key)[0]]))
        return values.reshape(sizes).transpose(np.argsort(self._order))

    def __setitem__(self, key: tuple[slice, ...], values: Array) -> None:
        slices, sizes = self._own(key)
        self._array[slices] = values.transpose(self._order).reshape(sizes)


def all_of(array: Any) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in array.shape)


def read_whole(array: Any) -> Any:
    return np.asarray(array if isinstance(array, np.ndarray) else computed(array[all_of(array)]))
