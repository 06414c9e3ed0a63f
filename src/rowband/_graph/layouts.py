"""How a tensor lies in a batch of images, once its axes have been split and merged.

Each axis of the tensor is a list of factors, the outermost first, and each factor belongs to one of
the images' axes. So the tokens of a window are the inner factors of the rows and the columns,
and a head is an outer factor of the channels. Reshapes and transposes then move no data.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from rowband._graph.axes import NCHW, NCHWZ, SPATIAL, Axes, C, Sizes, Z


class Factor(NamedTuple):
    axis: int  # of the images
    rank: tuple[float, ...]  # orders the factors of that axis, the outermost first
    size: int


Layout: TypeAlias = tuple[tuple[Factor, ...], ...]

_FIRST = (0.0,)
_RANK = attrgetter("rank")


def layout_of(axes: Axes, shape: Sizes) -> Layout:
    pairs = zip(axes, shape, strict=True)
    return tuple([() if axis is None else (Factor(axis, _FIRST, size),) for axis, size in pairs])


def upright(shape: Sizes) -> Layout:
    """Of an image, as itself."""
    return layout_of(NCHWZ[: len(shape)], shape)


def axes_of(layout: Layout) -> Axes | None:
    """If no axis of the tensor or of the images is split."""
    used = [factor.axis for own in layout for factor in own]
    if len(set(used)) < len(used) or any(own[1:] for own in layout):
        return None
    return tuple([own[0].axis if own else None for own in layout])


def along(layout: Layout, axis: int) -> list[Factor]:
    return sorted([factor for own in layout for factor in own if factor.axis == axis], key=_RANK)


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod([factor.size for factor in factors])


def image_axes(*layouts: Layout) -> Sizes:
    return NCHWZ if any([along(layout, Z) for layout in layouts]) else NCHW


def image_shape(layout: Layout) -> Sizes:
    return tuple([size_of(along(layout, axis)) for axis in image_axes(layout)])


def lies_in(factors: Iterable[Factor], *axes: int) -> bool:
    return all(factor.axis in axes for factor in factors)


def whole_axis(layout: Layout, place: int) -> int | None:
    """The images' axis that one of the tensor's is, if it is all of one."""
    own = layout[place]
    return own[0].axis if len(own) == 1 == len(along(layout, own[0].axis)) else None


def fitted(layout: Layout, shape: Sizes) -> Layout:
    """For a shape that broadcasts with the layout's, or differs in axes of a single factor."""
    aligned = (*[()] * len(shape), *layout)[len(layout) :]
    return tuple(
        [
            () if size == 1 else (Factor(own[0].axis, own[0].rank, size),) if len(own) == 1 else own
            for own, size in zip(aligned, shape, strict=True)
        ]
    )


def _renumbered(layout: Iterable[Sequence[Factor]]) -> Layout:
    layout = list(layout)
    ranks: dict[tuple[int, tuple[float, ...]], tuple[float]] = {}
    counts = [0.0] * len(NCHWZ)
    for key in sorted([factor[:2] for own in layout for factor in own]):
        ranks[key] = (counts[key[0]],)
        counts[key[0]] += 1
    return tuple([tuple([Factor(f.axis, ranks[f[:2]], f.size) for f in own]) for own in layout])


def merged(layout: Layout) -> Layout:
    """The one form of equal layouts: neighbours in both the tensor and the images are one."""
    if all(factor.rank == _FIRST for own in layout for factor in own):
        return layout
    joined = []
    for own in _renumbered(layout):
        kept: list[Factor] = []
        for factor in own:
            if kept and (kept[-1].axis, kept[-1].rank[0] + 1) == (factor.axis, factor.rank[0]):
                factor = factor._replace(size=kept.pop().size * factor.size)
            kept.append(factor)
        joined.append(kept)
    return _renumbered(joined)


def paired(first: Sequence[Factor], second: Sequence[Factor]) -> list[tuple[Factor, Factor]] | None:
    """Two factorings of one axis, split until they match. None if they cannot."""
    sides, pairs = (list(first), list(second)), []
    while sides[0] and sides[1]:
        pair = [sides[0].pop(), sides[1].pop()]
        if pair[0].size == pair[1].size:
            size = pair[type(pair[1].size) is int].size
        else:
            side = int(pair[1].size > pair[0].size)
            (axis, rank, larger), size = pair[side], pair[1 - side].size
            if not size or larger % size:
                return None
            sides[side].append(Factor(axis, (*rank, 0), larger // size))
            pair[side] = Factor(axis, (*rank, 1), size)
        pairs.append((pair[0]._replace(size=size), pair[1]._replace(size=size)))
    return None if sides[0] or sides[1] else pairs[::-1]


def reshaped(layout: Layout, shape: Sizes) -> Layout | None:
    (flat,) = merged((tuple([factor for own in layout for factor in own]),))
    pairs = paired(flat, [Factor(place, _FIRST, n) for place, n in enumerate(shape) if n != 1])
    if pairs is None:
        return None
    return tuple([tuple([f for f, to in pairs if to.axis == i]) for i in range(len(shape))])


def last_in_channels(layout: Layout, place: int, size: int) -> Layout:
    """With one axis as the innermost factor of the channels."""
    return *layout[:place], (Factor(C, (math.inf, place), size),), *layout[place + 1 :]


def windowed(layout: Layout, places: Collection[int]) -> Layout:
    """With the rows and columns that some axes span as a window: as the innermost factors.

    Either they are brought together, or the factors within them go to the channels, whichever are
    the smaller.
    """
    changes: dict[tuple[int, tuple[float, ...]], tuple[int, tuple[float, ...]]] = {}
    for axis in SPATIAL:
        own = along(tuple([layout[place] for place in places]), axis)
        others = along(tuple([each for i, each in enumerate(layout) if i not in places]), axis)
        within = [factor for factor in others if own and factor.rank > own[0].rank]
        if within and size_of(own) <= size_of(within):
            changes |= {factor[:2]: (axis, (math.inf, *factor.rank)) for factor in own}
        else:
            changes |= {factor[:2]: (C, (-math.inf, axis, *factor.rank)) for factor in within}
    return tuple(
        [tuple([Factor(*changes.get(f[:2], f[:2]), f.size) for f in own]) for own in layout]
    )


def window_of(layout: Layout, places: Iterable[int], axes: Sizes = SPATIAL[:2]) -> Any:
    """Its size along each of those."""
    own = tuple([layout[place] for place in places])
    return tuple([size_of(along(own, axis)) for axis in axes])
