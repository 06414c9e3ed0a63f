"""Tensors that are constant in boxes, as masks are, held in the size of their boxes.

Exporters build such a mask at the image's full size, by assigning to slices of it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.values import Array


class Patchwork:
    """Its element (i, j, ...) is core[places[0][i], places[1][j], ...]."""

    def __init__(self, core: Array, places: Sequence[Array]) -> None:
        self.core, self.places = core, places

    @property
    def nbytes(self) -> int:
        return self.core.nbytes + sum([each.nbytes for each in self.places])

    def whole(self) -> Array:
        return np.asarray(self.core[np.ix_(*self.places)])

    def take(self, keys: Sequence[Any]) -> "Patchwork":
        """With a slice, or an array of indices, for each axis."""
        return Patchwork(self.core, [own[key] for own, key in zip(self.places, keys, strict=True)])

    def transpose(self, order: Sizes) -> "Patchwork":
        return Patchwork(self.core.transpose(order), [self.places[axis] for axis in order])

    def reshape(self, shape: Sizes) -> "Patchwork":
        """Only axes of size 1 may come and go."""
        key: Any = tuple(own[0] if len(own) == 1 else slice(None) for own in self.places)
        core, long = self.core[key], (own for own in self.places if len(own) != 1)
        places = [np.zeros(1, np.intp) if size == 1 else next(long) for size in shape]
        ones = [axis for axis, size in enumerate(shape) if size == 1]
        return Patchwork(np.expand_dims(core, ones), places)

    def expand(self, shape: Sizes) -> "Patchwork":
        own = self.reshape((1,) * (len(shape) - len(self.places)) + tuple(map(len, self.places)))
        return Patchwork(own.core, list(map(np.broadcast_to, own.places, shape)))

    def assign(self, box: Sequence[range], updates: "Patchwork") -> "Patchwork":
        places, old, new = [], [], []
        for own, span, theirs in zip(self.places, box, updates.places, strict=True):
            assigned = np.full(len(own), -1)
            assigned[span.start : span.stop : span.step] = theirs
            kinds = own * (len(own) + updates.core.size + 1) + assigned + 1
            _, firsts, inverse = np.unique(kinds, return_index=True, return_inverse=True)
            places.append(inverse)
            old.append(own[firsts])
            new.append(assigned[firsts])
        core = np.array(self.core[np.ix_(*old)])
        inside = [np.flatnonzero(each >= 0) for each in new]
        core[np.ix_(*inside)] = updates.core[np.ix_(*(each[each >= 0] for each in new))]
        return Patchwork(core, places)


def runs(array: Array, axis: int) -> tuple[Array, Array]:
    """The array without its repeats of a neighbour along an axis, and where each position went."""
    lines = np.moveaxis(array, axis, 0).view(f"u{array.itemsize}")
    starts = np.ones(len(lines), bool)
    starts[1:] = (lines[1:] != lines[:-1]).any(tuple(range(1, array.ndim)))
    return array.compress(starts, axis), np.cumsum(starts) - 1


def patchwork(array: Array) -> Patchwork:
    places = []
    for axis in range(array.ndim):
        array, own = runs(array, axis)
        places.append(own)
    return Patchwork(array, places)
