"""The search for a schedule that is run a piece at a time.

It keeps no image between stages, and its bands, strips and threads are sized for the piece. The
lattice of pieces covers the whole image, so the price is that of all the pieces with their halos.
"""

import copy
from collections.abc import Iterator
from typing import Any

from rowband.planner import stages
from rowband.planner.bands import Axis
from rowband.planner.geometry import Pair, ceil_div
from rowband.planner.layouts import candidate_layouts
from rowband.planner.pricing import StageModel
from rowband.planner.regions import Region
from rowband.planner.search import Cutting, Search
from rowband.planner.stages import Section
from rowband.planner.tuning import Tuner


def _shortened(axis: Axis, parts: int, whole: int) -> Axis:
    part = copy.copy(axis)
    part.extent = min(ceil_div(axis.extent * parts, whole), axis.extent)
    return part


def _within_piece(regions: list[Region], rows: int, columns: int) -> list[Region]:
    """Up to the first that holds a piece, whose halo the lattice of pieces pays for already."""
    holding = (i for i, each in enumerate(regions) if each.rows >= rows and each.columns >= columns)
    last = next(holding, None)
    if last is None:
        return regions
    paid = regions[last].repeated
    return [each._replace(repeated=max(each.repeated / paid, 1.0)) for each in regions[: last + 1]]


class _PieceTuner(Tuner):
    def __init__(self, model: StageModel, search: "PieceSearch") -> None:
        threads = search.threads
        super().__init__(model, threads, search.network.input_count, search.streamed)
        # The leanest layout stays on offer, so a limit that suits the whole image suits any piece.
        leanest = min((each for each in self.layouts if each.threads == 1), key=self.size_bytes)
        rows, columns = map(_shortened, (model.rows, model.columns), search.piece, search.extents)
        if regions := list(filter(None, self.regions)):
            self.regions = _within_piece(regions, rows.extent, columns.extent)
        single_lane = all(layout.lanes == 1 for layout in self.layouts)
        layouts = list(
            candidate_layouts(rows, columns, model.setting.images, 1, threads, single_lane, True)
        )
        if self.size_bytes(leanest) < min(map(self.size_bytes, layouts)):
            layouts.append(leanest)
        self._floors = {layout: model.arithmetic_seconds(layout) for layout in layouts}
        self.layouts = sorted(self._floors, key=self._floors.__getitem__)


class PieceSearch(Search):
    def __init__(self, piece: Pair, extents: Pair, *arguments: Any) -> None:
        """`arguments` are those of any search."""
        self.piece, self.extents = piece, extents
        super().__init__(*arguments)

    def _cuttings(self) -> Iterator[Cutting]:
        sections = stages.cut(self.network, stages.forced_cuts(self.network), 0)
        yield Cutting(sections, self.setting.images)

    def tuner(self, section: Section, images: int) -> Tuner:
        if (section, images) not in self._tuners:
            steps = stages.stage_steps(self.network, section, self.array_layout)
            model = StageModel(steps, self.setting._replace(images=images))
            self._tuners[section, images] = _PieceTuner(model, self)
        return self._tuners[section, images]
