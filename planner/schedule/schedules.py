"""A schedule: the stages of a network with every size and offset fixed, as the engine runs it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from rowband.machine.errors import CapacityError
from rowband.machine.records import record
from rowband.planner.costs import PRICE_NAMES, Costs
from rowband.planner.geometry import ceil_div
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.prices import Prices
from rowband.planner.requests import Request
from rowband.planner.schedule.pricing import Setting, StageModel
from rowband.planner.schedule.search import Outcome, Search
from rowband.planner.schedule.tuning import Stage


class NoRoomError(CapacityError):
    """No schedule fits. Whoever knows what else the limit must hold words the refusal."""

    def __init__(self, smallest_bytes: int, cause: str) -> None:
        super().__init__("no schedule fits the limit", smallest_bytes)
        self.cause = cause


@record
class Schedule:
    """Array slots are the inputs, then the outputs, then the stored images."""

    network: Network
    request: Request
    outcome: Outcome
    lacked_disk: bool = False  # with more room in scratch, another might have been chosen
    # Only for a report.
    alternatives: Sequence[Sequence[Stage]] = ()
    limit_binds: bool = False

    @property
    def workspace_bytes(self) -> int:
        return self.outcome.size_bytes

    @property
    def scratch_bytes(self) -> int:
        return self.outcome.scratch_bytes if self.request.images else 0

    @property
    def weight_bytes(self) -> int:
        return self.network.weight_bytes

    @property
    def predicted_seconds(self) -> float:
        return self.outcome.seconds if self.request.images else self.request.under.costs.call

    @property
    def threads(self) -> int:
        return max([stage.tiling.threads for stage in self.outcome.stages])

    @property
    def slots(self) -> dict[int, int]:
        """By the `image` of a load or a store."""
        spec = self.network.spec
        outputs = range(-1, -1 - len(spec.outputs), -1)
        images = itertools.chain(range(spec.input_count), outputs, self.outcome.stored)
        return dict(zip(images, itertools.count(), strict=False))

    @property
    def binding_limit(self) -> str:
        if self.limit_binds:
            return "memory limit"
        stages = self.outcome.stages
        arithmetic = sum(stage.model.arithmetic_seconds(stage.tiling) for stage in stages)
        if 2 * arithmetic >= sum(stage.seconds for stage in stages):
            return "arithmetic"
        return "memory traffic and overheads"

    @property
    def layer_by_layer_bytes(self) -> int:
        """The most that intermediates take at once, when each is made whole and freed early."""
        spec, changes = self.network.spec, [0] * (len(self.network.steps) + 1)
        for index, (step, pattern) in enumerate(
            zip(self.network.steps, spec.patterns, strict=True)
        ):
            if index >= spec.input_count and not pattern.is_output:
                changes[index] += step.shape.elements
                changes[pattern.last_reader + 1] -= step.shape.elements
        return 4 * self.request.images * max(itertools.accumulate(changes))

    def work_units(self) -> list[float]:
        """In the order of PRICE_NAMES: the time if that price were 1 and the others 0."""
        free = dict.fromkeys(PRICE_NAMES, 0.0)
        return [self._seconds(Costs(**free | {name: 1.0})) for name in PRICE_NAMES]

    def _seconds(self, costs: Costs) -> float:
        prices, one_pass = Prices(costs, self.request.under.machine), 0.0
        for stage in self.outcome.stages:
            old = stage.model.setting
            setting = Setting(prices, old.images, old.weight_bytes, old.array_bytes)
            model = StageModel(stage.model.steps, setting)
            one_pass += model.price(stage.tiling, stage.memory, stage.price.by_channels).seconds
            one_pass += stage.moved_bytes * costs.repartition_byte / stage.tiling.threads
        return ceil_div(self.request.images, self.outcome.pass_images) * one_pass + costs.call


def best_schedule(search: Search) -> Schedule:
    outcome = search.best(search.request.under.limit_bytes)
    if outcome is None:
        raise NoRoomError(*search.smallest())
    return Schedule(search.network, search.request, outcome, lacked_disk=search.lacked_disk)


def explained_schedule(network: Network, request: Request) -> Schedule:
    """The best, with what a report sets beside it."""
    search, limit = Search(network, request), request.under.limit_bytes
    best, unlimited = best_schedule(search), search.best(math.inf)
    outcome = best.outcome
    alternatives = [
        search.tuner(outcome, section).alternatives(limit - top, search.arriving(outcome, i))
        for i, (section, top) in enumerate(zip(outcome.sections, outcome.tops, strict=True))
    ]
    binds = unlimited is not None and unlimited.size_bytes > limit
    return dataclasses.replace(best, alternatives=alternatives, limit_binds=binds)


def rival_schedules(chosen: Schedule) -> Iterator[Schedule]:
    """Those that it beat, whatever their memory. All give the same bits."""
    search = Search(chosen.network, chosen.request)
    rivals = search.rivals(best_schedule(search).outcome)
    return (Schedule(chosen.network, chosen.request, each) for each in rivals)
