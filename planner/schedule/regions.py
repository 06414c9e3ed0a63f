"""Regions: the rectangles in which a stage reads and writes arrays that are not in memory.

A plan knows no array, so it chooses square regions. A run that meets arrays stored in chunks
chooses a sweep instead, in the memory that the plan leaves.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rowband.planner.costs import pace
from rowband.planner.geometry import Pair, ceil_div, round_up
from rowband.planner.requests import Request
from rowband.planner.schedule.bands import Axis
from rowband.planner.schedule.pricing import StageModel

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
        if (step.method.is_load or step.method.is_store) and step.image < input_count
    ]


def _shapes(model: StageModel) -> Iterator[Pair]:
    """Squares with sides of a power of two, as chunks mostly are; longer in a thin image."""
    height, width = model.rows.extent, model.columns.extent
    for side in _SIDES:
        rows = side * 2 ** max(0, int(math.log2(side / min(side, width))))
        columns = side * 2 ** max(0, int(math.log2(side / min(side, height))))
        yield min(rows, height), min(columns, width)


def _repeated(model: StageModel, rows: int, columns: int) -> float:
    """The stage's arithmetic with the overlaps of such regions, over that without."""
    whole = model.work_seconds(model.rows.extent, model.columns.extent) or 1.0
    return max(model.work_seconds(rows, columns) / whole, 1.0)


def candidate_regions(model: StageModel, input_count: int) -> list[Region]:
    """Smallest first."""
    moved, height, width = (
        arguments_moved(model, input_count),
        model.rows.extent,
        model.columns.extent,
    )
    regions = []
    for rows, columns in dict.fromkeys(_shapes(model)):
        down, across = model.rows.pieces(rows), model.columns.pieces(columns)
        elements = sum(
            model.steps[i].channels * model.steps[i].length * down[i].computed * across[i].computed
            for i in moved
        )
        count = ceil_div(height, rows) * ceil_div(width, columns)
        repeated = _repeated(model, rows, columns)
        regions.append(Region(rows, columns, elements * _ELEMENT_BYTES, count, repeated))
    return regions


def regions_for(model: StageModel, request: Request, input_count: int) -> list[Region | None]:
    """For a worker, up to the first that holds its piece, whose halo is paid for already."""
    if not arguments_moved(model, input_count):
        return [None]
    regions = candidate_regions(model, input_count)
    if request.piece is not None:
        extents = model.rows.extent, model.columns.extent
        rows, columns = (
            min(ceil_div(n * a, b), n) for n, a, b in zip(extents, *request.piece, strict=True)
        )
        for count, last in enumerate(regions, 1):
            if last.rows >= rows and last.columns >= columns:
                return [
                    r._replace(repeated=max(r.repeated / last.repeated, 1.0))
                    for r in regions[:count]
                ]
    return [*regions]


class Store(NamedTuple):
    """An array that decodes, or encodes, every chunk that a slice touches."""

    steps: Sequence[int]  # those of the stage that move it
    pixel_bytes: int  # of a whole line
    chunk_images: int
    chunk: Pair


class Sweep(NamedTuple):
    """Regions in swaths. Along a swath, what a region leaves of its chunks is held for the next.

    So only the chunks that two swaths share are moved twice. Each store has two windows at a time:
    one is computed while the other is moved.
    """

    images: int
    size: Pair
    along: int | None  # 0 if swaths run down and 1 if across; None holds nothing


class _Cut(NamedTuple):
    """One axis of a store, cut into regions."""

    window: int
    held: int  # the window, in whole chunks
    moves: float  # of the average chunk, if nothing is held


def _unit(axis: Axis, step: int, chunk: int) -> int:
    """The fewest positions of the stage that are whole chunks of a step's image."""
    track = axis.tracks[step]
    return chunk * track.den // math.gcd(chunk * track.den, track.num)


def _cut(axis: Axis, size: int, steps: Sequence[int], chunk: int) -> _Cut:
    shares, extent, count = (
        axis.pieces(size),
        axis.tracks[steps[0]].extent,
        ceil_div(axis.extent, size),
    )
    track, is_aligned = axis.tracks[steps[0]], size % _unit(axis, steps[0], chunk) == 0
    window = min(sum(shares[i].computed for i in steps), extent)
    halo = max(window - size * track.num / track.den, 0)
    shared = 2 * math.ceil(halo / 2 / chunk) if is_aligned else halo / chunk + 1
    moves = min(1 + (count - 1) * shared / ceil_div(extent, chunk), count)
    return _Cut(window, min(round_up(window, chunk), extent) if chunk > 1 else 0, moves)


def _sizes(axis: Axis, stores: Sequence[Store], number: int) -> list[int]:
    """Powers of two, and whole numbers of chunks."""
    units = [_unit(axis, store.steps[0], store.chunk[number]) for store in stores]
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
    passes, slowness = [], pace(model.prices.region)
    for store in stores:
        step, chunk = model.steps[store.steps[0]], math.prod(store.chunk)
        pixels = step.height * step.width
        each = _CHUNK_SECONDS / chunk if chunk > 1 else 0
        passes.append(slowness * pixels * (store.pixel_bytes * _CHUNK_BYTE_SECONDS + each))
    groups = sorted({1, *(min(store.chunk_images, images) for store in stores)})
    best, least = None, math.inf
    for size in itertools.product(down, across):
        repeated = _repeated(model, *size)
        count = math.prod(ceil_div(axis.extent, n) for axis, n in zip(axes, size, strict=True))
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
            cost += count * model.prices.region / group
            cost *= (1 + size_bytes / 2**29) * (_UNPLANNED if size_bytes > planned_bytes else 1)
            cost *= _MOVED_TWICE if most_moves >= 2 else 1
            if size_bytes <= most_bytes and cost < least:
                best, least = Sweep(group, size, along), cost
    return best
