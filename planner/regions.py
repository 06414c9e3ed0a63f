"""Regions: the rectangles in which a stage reads and writes arrays that are not in memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rowband.planner.geometry import Pair, ceil_div
from rowband.planner.pricing import StageModel

# A region's arrays are in the user's type, which the plan does not know.
_ELEMENT_BYTES = 8
_SIDES = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)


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


def candidate_regions(model: StageModel, input_count: int) -> list[Region]:
    """Smallest first."""
    moved = arguments_moved(model, input_count)
    height, width = model.rows.extent, model.columns.extent
    weights = [
        effort.seconds / (step.shape.height * step.shape.width)
        for step, effort in zip(model.steps, model.efforts, strict=True)
    ]

    def arithmetic(rows: int, columns: int) -> float:
        totals = model.rows.pieces(rows).total, model.columns.pieces(columns).total
        return sum(map(math.prod, zip(weights, *totals, strict=True)))

    regions = []
    for rows, columns in dict.fromkeys(_shapes(model)):
        down, across = model.rows.pieces(rows).computed, model.columns.pieces(columns).computed
        elements = sum(model.steps[i].shape.channels * down[i] * across[i] for i in moved)
        count = ceil_div(height, rows) * ceil_div(width, columns)
        repeated = arithmetic(rows, columns) / (arithmetic(height, width) or 1.0)
        regions.append(Region(rows, columns, elements * _ELEMENT_BYTES, count, max(repeated, 1.0)))
    return regions
