"""Regions: the rectangles in which a stage reads and writes arrays that are not in memory.

A plan knows no array, so it chooses square regions. A run that meets arrays stored in chunks
chooses a sweep instead, in the memory that the plan leaves.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rowband.planner.bands import Axis
from rowband.planner.geometry import Pair, ceil_div, round_up
from rowband.planner.pricing import StageModel

# A region's arrays are in the user's type, which the plan does not know.
_ELEMENT_BYTES = 8
_SIDES = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
_CHUNKS_PER_SIDE = (1, 2, 3, 4, 6, 8, 12, 16)

# What a store takes to decode or encode: about that of zarr with zstd.
_CHUNK_SECONDS, _CHUNK_BYTE_SECONDS = 3e-4, 3e-9

# Factors on a sweep's time: for taking more memory than was planned, and for moving chunks twice.
_UNPLANNED, _MOVED_TWICE = 1.1, 4.0


class Region(NamedTuple):
    """In the stage's coordinates."""

    rows: int
    columns: int
    size_bytes: int  # of the windows of all inputs and outputs
    per_image: int
    repeated: float  # the stage's arithmetic with the regions' overlaps, over that without


def arguments_moved(model: StageModel, input_count: int) -> list[int]:
    """The stage's loads and stores of the user's arrays."""
    return [
        index
        for index, step in enumerate(model.steps)
        if step.kernel in ("load", "store") and step.image < input_count
    ]


def _shapes(model: StageModel) -> Iterator[Pair]:
    """Squares with sides of a power of two, as chunks mostly are; longer in a thin image."""
    height, width = model.rows.extent, model.columns.extent
    for side in _SIDES:
        rows = side * 2 ** max(0, int(math.log2(side / min(side, width))))
        columns = side * 2 ** max(0, int(math.log2(side / min(side, height))))
        yield min(rows, height), min(columns, width)


def _repeated(model: StageModel, shapes: Sequence[Pair]) -> list[float]:
    """For each shape of region, the stage's arithmetic with the overlaps over that without."""
    weights = [
        effort.seconds / (step.shape.height * step.shape.width)
        for step, effort in zip(model.steps, model.efforts, strict=True)
    ]

    def arithmetic(rows: int, columns: int) -> float:
        totals = model.rows.pieces(rows).total, model.columns.pieces(columns).total
        return sum(map(math.prod, zip(weights, *totals, strict=True)))

    whole = arithmetic(model.rows.extent, model.columns.extent) or 1.0
    return [max(arithmetic(*shape) / whole, 1.0) for shape in shapes]


def candidate_regions(model: StageModel, input_count: int) -> list[Region]:
    """Smallest first."""
    moved = arguments_moved(model, input_count)
    height, width = model.rows.extent, model.columns.extent
    regions, shapes = [], list(dict.fromkeys(_shapes(model)))
    for (rows, columns), repeated in zip(shapes, _repeated(model, shapes), strict=True):
        down, across = model.rows.pieces(rows).computed, model.columns.pieces(columns).computed
        elements = sum(model.steps[i].shape.channels * down[i] * across[i] for i in moved)
        count = ceil_div(height, rows) * ceil_div(width, columns)
        regions.append(Region(rows, columns, elements * _ELEMENT_BYTES, count, repeated))
    return regions


class Store(NamedTuple):
    """An array that decodes, or encodes, every chunk that a slice touches."""

    steps: Sequence[int]  # those of the stage that move it
    pixel_bytes: int
    chunk_images: int
    chunk: Pair


class Sweep(NamedTuple):
    """Regions in lanes. Along a lane, what a region leaves of its chunks is held for the next.

    So only the chunks that two lanes share are moved twice. Each store has two windows at a time:
    one is computed while the other is moved.
    """

    images: int
    size: Pair
    along: int | None  # 0 if lanes run down and 1 if across; None holds nothing


class _Cut(NamedTuple):
    """One axis of a store, cut into regions."""

    window: int
    held: int  # the window, in whole chunks
    moves: float  # of the average chunk, if nothing is held


def _cut(axis: Axis, size: int, steps: Sequence[int], chunk: int) -> _Cut:
    pieces, extent = axis.pieces(size), axis.extents[steps[0]]
    stride = size * axis.scales[steps[0]]
    window = min(sum(pieces.computed[i] for i in steps), extent)
    halo = max(window - float(stride), 0)
    shared = 2 * math.ceil(halo / 2 / chunk) if stride % chunk == 0 else halo / chunk + 1
    moves = min(1 + (pieces.number - 1) * shared / ceil_div(extent, chunk), pieces.number)
    return _Cut(window, min(round_up(window, chunk), extent) if chunk > 1 else 0, moves)


def _sizes(axis: Axis, stores: Sequence[Store], number: int) -> list[int]:
    """Powers of two, and whole numbers of chunks."""
    units = [(store.chunk[number] / axis.scales[store.steps[0]]).numerator for store in stores]
    sizes = {unit * count for unit in (*units, math.lcm(*units)) for count in _CHUNKS_PER_SIDE}
    return sorted({min(n, axis.extent) for n in (*sizes, *_SIDES, axis.extent) if n >= _SIDES[0]})


def choose_sweep(
    model: StageModel,
    stores: Sequence[Store],
    images: int,
    seconds: float,
    planned_bytes: int,
    most_bytes: int,
) -> Sweep | None:
    """`seconds` is the arithmetic of one image. None if no sweep fits `most_bytes`."""
    axes = model.rows, model.columns
    down, across = (
        {
            size: [_cut(axis, size, store.steps, store.chunk[number]) for store in stores]
            for size in _sizes(axis, stores, number)
        }
        for number, axis in enumerate(axes)
    )
    passes = []
    for store in stores:
        pixels, chunk = math.prod(model.steps[store.steps[0]].shape.extents), math.prod(store.chunk)
        each = _CHUNK_SECONDS / chunk if chunk > 1 else 0
        passes.append(pixels * (store.pixel_bytes * _CHUNK_BYTE_SECONDS + each))
    groups = sorted({1, *(min(store.chunk_images, images) for store in stores)})
    shapes, best, least = list(itertools.product(down, across)), None, math.inf
    for size, repeated in zip(shapes, _repeated(model, shapes), strict=True):
        count = math.prod(axis.pieces(n).number for axis, n in zip(axes, size, strict=True))
        for group, along in itertools.product(groups, (None, 1, 0)):
            cost, size_bytes, most_moves = seconds * repeated, 0, 1.0
            for store, once, *cuts in zip(
                stores, passes, down[size[0]], across[size[1]], strict=True
            ):
                pixels = 2 * cuts[0].window * cuts[1].window
                moves = cuts[0].moves * cuts[1].moves
                if along is not None and cuts[along].held:
                    pixels += cuts[along].held * cuts[1 - along].window
                    moves = cuts[1 - along].moves
                moves *= ceil_div(min(store.chunk_images, images), group)
                size_bytes += group * pixels * store.pixel_bytes
                cost += once * moves
                most_moves = max(most_moves, moves if max(store.chunk) > 1 else 1)
            cost += count * model.setting.costs.region / group
            cost *= (1 + size_bytes / 2**29) * (_UNPLANNED if size_bytes > planned_bytes else 1)
            cost *= _MOVED_TWICE if most_moves >= 2 else 1
            if size_bytes <= most_bytes and cost < least:
                best, least = Sweep(group, size, along), cost
    return best
