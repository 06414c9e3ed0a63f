"""Choosing one stage's tiling within a number of bytes."""

import math
from operator import methodcaller

from rowband.planner.costs import pace
from rowband.planner.integers import ceil_div
from rowband.planner.requests import Request
from rowband.planner.schedule.buffers import TeamMemory
from rowband.planner.schedule.pricing import Price, StageModel
from rowband.planner.schedule.regions import Region, regions_for
from rowband.planner.schedule.tilings import Tiling, TilingSpace

# Twice the memory must save this share of the time, or it is not taken; more once it is large.
_WORTH_OF_DOUBLING = 0.01
_WORTH_OF_LARGE_DOUBLING = 0.03
_LARGE_BYTES = 32 << 20

# A run notices Ctrl-C between steps, so tilings with longer steps are a last resort.
_LONGEST_STEP_SECONDS = 0.1

# Comparing a stage's tilings is repaid if its steps take this long on average.
_REPAYING_STEP_SECONDS = 150e-6


def score(seconds: float, size_bytes: float) -> float:
    """What the planner minimises."""
    doublings = math.log2(1 + size_bytes / (1 << 20))
    large = math.log2(1 + size_bytes / _LARGE_BYTES)
    return seconds * (1 + _WORTH_OF_DOUBLING * doublings + _WORTH_OF_LARGE_DOUBLING * large)


class Stage:
    """Steps that run together, in one tiling. Times are for one pass."""

    model: StageModel
    tiling: Tiling
    memory: TeamMemory
    price: Price
    region: Region | None
    split: str  # the axis that threads divide: for a team, the one that most of its time goes to
    arriving_split: str  # of the stored images that it reads, if there are any
    moved_bytes: int  # of those, between threads
    moving_seconds: float
    seconds: float
    size_bytes: int

    def resize(self, images: int) -> bool:
        """To its network's new size, unless that is too small for its split. Its prices stay."""
        model, old = self.model, self.tiling
        model.resize()
        space = TilingSpace(model.rows, model.columns, images, model.array_bytes)
        tiling = space.tiling(old.split, old.threads, old.nominal_columns, old.nominal_rows)
        if tiling is None:
            return False
        model.lay_out(self.memory, tiling)
        self.tiling, self.size_bytes = tiling, tiling.teams * self.memory.total_bytes
        return True

    def rank(self) -> float:
        tiling, model = self.tiling, self.model
        calls = 1.0 * model.setting.images * model.rows.extent * model.columns.extent / tiling.teams
        calls /= 1.0 * (tiling.band_rows or tiling.piece_rows) * tiling.strip_columns
        longest = max(self.price.step_seconds)
        slowness = max(1.0, longest / max(calls, 1.0) / _LONGEST_STEP_SECONDS)
        return score(self.seconds, self.size_bytes) * slowness


class Tuner:
    """The tilings of one stage, priced only as far as a choice needs.

    `arriving` holds the bytes of the stored images that it reads, by the split that wrote them.
    """

    def __init__(self, model: StageModel, request: Request, threads: int, input_count: int) -> None:
        self.model, self.threads, self.piece = model, threads, request.piece
        self.space = TilingSpace(model.rows, model.columns, model.setting.images, model.array_bytes)
        self.regions = regions_for(model, request, input_count) if request.streamed else [None]
        self.space.even_strips, self.space.is_volume = self.regions[0] is None, request.is_volume
        self.space.single_team = model.calls_python or not self.space.even_strips
        self._tilings: list[tuple[float, int, Tiling]] = []
        self._sizes: dict[Tiling, int] = {}
        self._least_ranks: dict[Tiling, float] = {}
        # These have an entry for each step, so only those of chosen tilings outlast a choice.
        self._memories: dict[Tiling, TeamMemory] = {}
        self._prices: dict[Tiling, Price] = {}
        self._chosen: set[Tiling] = set()

    def _within_piece(self, whole: list[Tiling]) -> list[Tiling]:
        """The leanest tiling stays on offer, so a limit that suits the image suits any piece."""
        assert self.piece is not None
        (rows, columns), (height, width), space = self.piece[0], self.piece[1], self.space
        space.height = min(ceil_div(space.height * rows, height), space.height)
        space.width = min(ceil_div(space.width * columns, width), space.width)
        space.fewest_down, space.even_strips = 1, True
        tilings = space.candidates(self.threads)
        leanest = min([each for each in whole if each.threads == 1], key=self.size_bytes)
        if self.size_bytes(leanest) < min(map(self.size_bytes, tilings)):
            tilings.append(leanest)
        return tilings

    def tilings(self) -> list[tuple[float, int, Tiling]]:
        """In the order of a lower bound on their time, which comes first."""
        if not self._tilings:
            tilings = self.space.candidates(self.threads)
            for tiling in tilings if self.piece is None else self._within_piece(tilings):
                self._tilings.append(
                    (self.model.arithmetic_seconds(tiling), len(self._tilings), tiling)
                )
            self._tilings.sort()
        return self._tilings

    def _memory(self, tiling: Tiling) -> TeamMemory:
        memory = self._memories.get(tiling)
        if memory is None:
            memory = self._memories[tiling] = self.model.memory(tiling)
        return memory

    def _forget_losers(self) -> None:
        self._memories = {each: self._memories[each] for each in self._chosen}
        self._prices = {each: self._prices[each] for each in self._chosen}
        self.model.rows.forget()
        self.model.columns.forget()

    def size_bytes(self, tiling: Tiling) -> int:
        if tiling not in self._sizes:
            self._sizes[tiling] = tiling.teams * self._memory(tiling).total_bytes
        return self._sizes[tiling]

    def smallest_bytes(self) -> int:
        sizes = [self.size_bytes(tiling) for _, _, tiling in self.tilings() if tiling.threads == 1]
        self._forget_losers()
        return min(sizes) + (self.regions[0].size_bytes if self.regions[0] else 0)

    def stage(self, tiling: Tiling, region: Region | None, arriving: dict[str, int]) -> Stage:
        stage, model = Stage(), self.model
        stage.model, stage.tiling, stage.region = model, tiling, region
        stage.size_bytes, stage.memory = self.size_bytes(tiling), self._memory(tiling)
        if tiling not in self._prices:
            self._prices[tiling] = model.price(tiling, stage.memory, None)
        stage.price = self._prices[tiling]
        stage.seconds, stage.split = stage.price.seconds, tiling.split
        self._least_ranks[tiling] = score(stage.seconds, stage.size_bytes)
        if region is not None:
            overhead = model.setting.images * region.per_image * model.prices.region
            stage.seconds = stage.seconds * region.repeated + overhead
            stage.size_bytes += region.size_bytes
        if tiling.team_size > 1:
            lead = 0.0
            for index in range(len(model.steps)):
                seconds = stage.price.step_seconds[index]
                lead += seconds if stage.price.by_channels[index] else -seconds
            stage.split = "channels" if lead > 0 else "rows"
        # Threads make no copies, so all but one thread's share of an image changes cores.
        stage.arriving_split, stage.moved_bytes, threads, most = "", 0, max(tiling.threads, 2), -1
        for split, size in arriving.items():
            moved = 0 if split == stage.split else size * (threads - 1) // threads
            stage.moved_bytes += moved
            if moved > most:
                stage.arriving_split, most = split, moved
        stage.moving_seconds = stage.moved_bytes * model.prices.repartition_byte / tiling.threads
        stage.seconds += stage.moving_seconds
        return stage

    def choose(self, budget: float, arriving: dict[str, int], split: str = "") -> Stage | None:
        best, best_rank = None, math.inf
        for floor, _, tiling in self.tilings():
            if floor > best_rank:
                break
            if (split and split != tiling.split) or self._least_ranks.get(tiling, 0) >= best_rank:
                continue
            for region in self.regions:
                if self.size_bytes(tiling) + (region.size_bytes if region else 0) <= budget:
                    stage = self.stage(tiling, region, arriving)
                    rank = stage.rank()
                    if rank < best_rank:
                        best, best_rank = stage, rank
        if best is not None:
            self._chosen.add(best.tiling)
        self._forget_losers()
        return best

    def choose_quickly(self, budget: float, arriving: dict[str, int]) -> Stage | None:
        """From a few, unless none fits or a comparison would pay."""
        best = None
        for tiling in self.space.few(self.threads):
            if tiling is not None and self.size_bytes(tiling) <= budget:
                stage = self.stage(tiling, None, arriving)
                if best is None or stage.rank() < best.rank():
                    best = stage
        repaying = _REPAYING_STEP_SECONDS * pace(self.model.prices.region) * len(self.model.steps)
        if best is not None and best.seconds < repaying:
            return best
        return self.choose(budget, arriving)

    def alternatives(self, budget: float, arriving: dict[str, int]) -> list[Stage]:
        """The best for each way of splitting the stage over threads."""
        splits = dict.fromkeys([tiling.split for _, _, tiling in self.tilings()])
        found = [self.choose(budget, arriving, split) for split in splits]
        return sorted(filter(None, found), key=methodcaller("rank"))
