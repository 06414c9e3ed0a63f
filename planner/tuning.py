"""Choosing one stage's layout within a number of bytes, and fixing it as part of a schedule."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rowband.planner.layouts import Layout, candidate_layouts
from rowband.planner.pricing import Price, StageModel
from rowband.planner.regions import Region, arguments_moved, candidate_regions
from rowband.planner.schedule import Alternative, Arrival, ScheduledStep, Stage, divided_axis
from rowband.planner.sharding.repartition import between_threads

# Twice the memory must save this share of the time, or it is not taken; more once it is large.
_WORTH_OF_DOUBLING = 0.01
_WORTH_OF_LARGE_DOUBLING = 0.03
_LARGE_BYTES = 32 << 20

# A run notices Ctrl-C between steps, so layouts with longer steps are a last resort.
_LONGEST_STEP_SECONDS = 0.1


def score(seconds: float, size_bytes: int) -> float:
    """What the planner minimises."""
    doublings, large = (
        math.log2(1 + size_bytes / (1 << 20)),
        math.log2(1 + size_bytes / _LARGE_BYTES),
    )
    return seconds * (1 + _WORTH_OF_DOUBLING * doublings + _WORTH_OF_LARGE_DOUBLING * large)


class Choice(NamedTuple):
    layout: Layout
    region: Region | None
    price: Price
    arrival: Arrival | None
    seconds: float
    size_bytes: int

    @property
    def split(self) -> str:
        steps = zip(self.price.by_channels, self.price.step_seconds, strict=True)
        return divided_axis(self.layout, list(steps))


class Tuner:
    """The layouts of one stage, priced only as far as a choice needs."""

    def __init__(self, model: StageModel, threads: int, input_count: int, streamed: bool) -> None:
        self.model = model
        streamed = streamed and bool(arguments_moved(model, input_count))
        self.regions: Sequence[Region | None] = (
            candidate_regions(model, input_count) if streamed else [None]
        )
        needs_python = any(
            step.activation and step.activation.kind == "numpy_function" for step in model.steps
        )
        self.layouts = list(
            candidate_layouts(
                model.rows,
                model.columns,
                model.setting.images,
                sum(4 * s.shape.elements for s in model.steps if s.kernel in ("load", "store")),
                threads,
                single_lane=needs_python or streamed,
                even_strips=not streamed,
            )
        )
        self._prices: dict[Layout, Price] = {}
        self._sizes: dict[Layout, int] = {}
        self._floors = {layout: model.arithmetic_seconds(layout) for layout in self.layouts}
        self.layouts.sort(key=self._floors.__getitem__)

    def size_bytes(self, layout: Layout) -> int:
        if layout not in self._sizes:
            self._sizes[layout] = layout.lanes * self.model.needs(layout).lane().total_bytes
        return self._sizes[layout]

    def smallest_bytes(self) -> int:
        region = self.regions[0]
        lanes = min(self.size_bytes(layout) for layout in self.layouts if layout.threads == 1)
        return lanes + (region.size_bytes if region else 0)

    def choice(self, layout: Layout, region: Region | None, arriving: Mapping[str, int]) -> Choice:
        """`arriving` holds the bytes of the stored images read, by the split that wrote them."""
        if layout not in self._prices:
            self._prices[layout] = self.model.price(layout)
        price, setting = self._prices[layout], self.model.setting
        seconds, size = price.seconds, self.size_bytes(layout)
        if region:
            seconds = (
                seconds * region.repeated + setting.images * region.per_image * setting.costs.region
            )
            size += region.size_bytes
        choice = Choice(layout, region, price, None, seconds, size)
        if not arriving:
            return choice
        moves = {
            split: between_threads(split, choice.split, layout.threads, count)
            for split, count in arriving.items()
        }
        moved = sum(move.moved_bytes for move in moves.values())
        most = max(arriving, key=lambda split: (moves[split].moved_bytes, arriving[split]))
        cost = moved * setting.costs.repartition_byte / layout.threads
        arrival = Arrival(most, moves[most].operation, moved, cost)
        return choice._replace(arrival=arrival, seconds=seconds + cost)

    def _rank(self, choice: Choice) -> float:
        layout, model = choice.layout, self.model
        calls = model.setting.images * model.rows.extent * model.columns.extent / layout.lanes
        calls /= (layout.band_rows or layout.piece_rows) * layout.strip_columns
        step_seconds = max(choice.price.step_seconds) / max(calls, 1)
        return score(choice.seconds, choice.size_bytes) * max(
            1, step_seconds / _LONGEST_STEP_SECONDS
        )

    def _fitting(
        self, layout: Layout, budget: float, arriving: Mapping[str, int]
    ) -> Iterator[Choice]:
        for region in self.regions:
            if self.size_bytes(layout) + (region.size_bytes if region else 0) <= budget:
                yield self.choice(layout, region, arriving)

    def choose(
        self, budget: float, arriving: Mapping[str, int], split: str | None = None
    ) -> Choice | None:
        best, best_rank = None, math.inf
        for layout in self.layouts:
            if score(self._floors[layout], 0) > best_rank:
                break
            if split in (None, layout.split):
                for choice in self._fitting(layout, budget, arriving):
                    if (rank := self._rank(choice)) < best_rank:
                        best, best_rank = choice, rank
        return best

    def alternatives(self, budget: float, arriving: Mapping[str, int]) -> tuple[Alternative, ...]:
        splits = dict.fromkeys(layout.split for layout in self.layouts)
        found = filter(None, (self.choose(budget, arriving, split) for split in splits))
        return tuple(
            Alternative(choice.layout, choice.seconds, choice.size_bytes)
            for choice in sorted(found, key=self._rank)
        )


def fix_stage(
    model: StageModel, choice: Choice, offset: int, slots: Mapping[int, int], done: set[int]
) -> Stage:
    """`slots` gives the array of each whole image; `done` has what earlier stages computed."""
    layout, steps = choice.layout, model.steps
    needs = model.needs(layout)
    columns = model.columns.pieces(layout.strip_columns).held
    buffers = needs.buffers(steps, columns, model.setting.machine.vectors.lanes)
    carried = model.rows.bands(layout.band_rows).carried if layout.band_rows else [0] * len(steps)
    scheduled = []
    for i, step in enumerate(steps):
        moves = step.kernel in ("load", "store")
        home = model.homes[i]
        scheduled.append(
            ScheduledStep(
                step,
                buffers[i],
                (model.rows.scales[i], model.columns.scales[i]),
                slots[step.image] if moves else slots[step.vector] if step.vector >= 0 else -1,
                slots[steps[home].image] if home >= 0 else -1,
                model.efforts[i].block_sites,
                choice.price.by_channels[i],
                min(carried[i], buffers[i].ring_rows),
                not moves and step.kernel != "relayout" and step.image in done,
                choice.price.step_seconds[i],
            )
        )
    return Stage(
        tuple(scheduled),
        model,
        (model.rows.extent, model.columns.extent),
        layout,
        needs.lane(),
        offset,
        choice.region,
        choice.arrival,
        choice.seconds,
        choice.price.arithmetic_seconds,
        (),
    )
