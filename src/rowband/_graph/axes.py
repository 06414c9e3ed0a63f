"""How a whole array of any rank is seen as a batch of images.

Each of its axes is one of the images' four, or of a volume's five, or None if its size is 1. The
images' other axes have size 1. Transposing a tensor, or adding and removing axes of size 1, then
moves no data.
"""

from collections.abc import Sequence
from typing import TypeAlias

from rowband.planner.sizes import active_trace

Sizes: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int | None, ...]

# A volume's depth, height and width are H, W and Z: see planner/geometry.py.
NCHWZ = N, C, H, W, Z = 0, 1, 2, 3, 4
NCHW, SPATIAL = NCHWZ[:Z], NCHWZ[H:]
FLAT = W, H, N  # where a batch may lie whose images are to share one pass


def is_image_rank(rank: int) -> bool:
    """Tensors of five axes are volumes only in a graph that is for those."""
    return rank == 4 or (rank == 5 and active_trace().has_volumes)


def padded(shape: Sizes, rank: int) -> Sizes:
    return (1,) * (rank - len(shape)) + shape


def trimmed(axes: Sequence[int | None], shape: Sizes) -> Axes:
    """For a shape that broadcasts with the one that the axes were for."""
    aligned = (*[None] * len(shape), *axes)[len(axes) :]
    return tuple(None if size == 1 else axis for axis, size in zip(aligned, shape, strict=True))


def completed(
    axes: Axes, shape: Sizes, order: Sequence[int] = (W, H, C, N), batch: Sequence[int] = ()
) -> Axes | None:
    """An axis that lacks an image axis gets its own if all looks like NCHW, or else the next.

    If the first axis is the batch, the others lie as they would for one image, which fixes their
    bits. It keeps its image axis if that is left, or else gets the first of `batch` that is.
    """
    if batch and (rest := completed(axes, (1, *shape[1:]), order)) and N not in rest:
        choices = trimmed(axes, shape)[0], *batch
        return next(axis for axis in choices if axis is not None and axis not in rest), *rest[1:]
    if len(shape) == 5 and is_image_rank(5):  # or one volume would take N, and several could not
        order = (*order[: order.index(W)], Z, *order[order.index(W) :])
    found = list(trimmed(axes, shape))
    upright = is_image_rank(len(shape)) and all(axis in (None, i) for i, axis in enumerate(found))
    for place in reversed(range(len(shape))):
        if found[place] is None and shape[place] != 1:
            free = [axis for axis in ([place] if upright else order) if axis not in found]
            if not free:
                return None
            found[place] = free[0]
    return tuple(found)


def with_channels(shape: Sizes, place: int, batch: Sequence[int]) -> Axes | None:
    """The other axes become columns and rows first, since those share a pass over the weights."""
    if shape[place] == 1 and is_image_rank(len(shape)) and place != C:
        return None
    axes = tuple(C if i == place else None for i in range(len(shape)))
    return completed(axes, shape, (W, H, N), batch if place else ())


def holds_channels(axes: Axes, place: int) -> bool:
    return axes[place] == C or (axes[place] is None and C not in axes)


def reshaped(axes: Axes, shape: Sizes, to: Sizes) -> Axes | None:
    if [size for size in shape if size != 1] != [size for size in to if size != 1]:
        return None
    kept = (axis for axis in axes if axis is not None)
    return tuple(None if size == 1 else next(kept) for size in to)


def image_shape(axes: Axes, shape: Sizes, is_volume: bool = False) -> Sizes:
    sizes = [1] * (4 + (is_volume or Z in axes))
    for axis, size in zip(reversed(axes), reversed(shape), strict=False):
        if axis is not None:
            sizes[axis] = size
    return tuple(sizes)
