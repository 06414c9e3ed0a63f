"""A schedule's work in the units that the cost configuration prices."""

from rowband.planner.costs import PRICE_NAMES, Costs
from rowband.planner.geometry import ceil_div
from rowband.planner.pricing import StageModel
from rowband.planner.schedule import Schedule


def _seconds(schedule: Schedule, images: int, costs: Costs) -> float:
    one_pass = 0.0
    for stage in schedule.stages:
        model = StageModel(stage.model.steps, stage.model.setting._replace(costs=costs))
        one_pass += model.price(stage.layout, [step.by_channels for step in stage.steps]).seconds
        if stage.arrival:
            one_pass += stage.arrival.moved_bytes * costs.repartition_byte / stage.layout.threads
    return ceil_div(images, schedule.pass_images) * one_pass + costs.call


def work_units(schedule: Schedule, images: int) -> list[float]:
    """In the order of PRICE_NAMES: the time if that price were 1 and the others 0."""
    free = dict.fromkeys(PRICE_NAMES, 0.0)
    return [_seconds(schedule, images, Costs(**free | {name: 1.0})) for name in PRICE_NAMES]
