"""How a whole array of any rank is seen as a batch of images.

Each of its axes is one of the images' four, or None if its size is 1. The images' other axes have
size 1. Transposing a tensor, or adding and removing axes of size 1, then moves no data.
"""

from collections.abc import Sequence
from typing import TypeAlias

Sizes: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int | None, ...]

NCHW = N, C, H, W = 0, 1, 2, 3


def padded(shape: Sizes, rank: int) -> Sizes:
    return (1,) * (rank - len(shape)) + shape


def trimmed(axes: Sequence[int | None], shape: Sizes) -> Axes:
    """For a shape that broadcasts with the one that the axes were for."""
    aligned = (*[None] * len(shape), *axes)[len(axes) :]
    return tuple(None if size == 1 else axis for axis, size in zip(aligned, shape, strict=True))


def completed(axes: Axes, shape: Sizes, order: Sequence[int] = (W, H, C, N)) -> Axes | None:
    """An axis that lacks an image axis gets its own if all looks like NCHW, or else the next."""
    found = list(trimmed(axes, shape))
    upright = len(shape) == 4 and all(axis in (None, i) for i, axis in enumerate(found))
    for place in reversed(range(len(shape))):
        if found[place] is None and shape[place] != 1:
            free = [axis for axis in ([place] if upright else order) if axis not in found]
            if not free:
                return None
            found[place] = free[0]
    return tuple(found)


def with_channels(shape: Sizes, place: int) -> Axes | None:
    """The other axes become columns and rows first, since those share a pass over the weights."""
    if shape[place] == 1:
        return completed((), shape, (W, H, N)) if len(shape) != 4 or place == C else None
    return completed(tuple(C if i == place else None for i in range(len(shape))), shape, (W, H, N))


def holds_channels(axes: Axes, place: int) -> bool:
    return axes[place] == C or (axes[place] is None and C not in axes)


def reshaped(axes: Axes, shape: Sizes, to: Sizes) -> Axes | None:
    if [size for size in shape if size != 1] != [size for size in to if size != 1]:
        return None
    kept = (axis for axis in axes if axis is not None)
    return tuple(None if size == 1 else next(kept) for size in to)


def image_shape(axes: Axes, shape: Sizes) -> Sizes:
    sizes = dict(zip(axes, padded(shape, len(axes)), strict=True))
    return tuple(sizes.get(axis, 1) for axis in NCHW)
