"""A model at one size, and its plan."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rowband._graph.axes import Sizes
from rowband._graph.passes.partition import Part, Partition, Whole
from rowband._graph.passes.pipelines import Pipeline
from rowband._graph.values import Value
from rowband.planner.plan import PartPlan, Plan, fit_parts
from rowband.planner.requests import Conditions, Request
from rowband.planner.schedule.schedules import explained_schedule
from rowband.planner.sizes import Slots, resolved
from rowband.planner.wholes import WholePlan


class Sized(NamedTuple):
    partition: Partition
    slots: Slots

    def shapes(self, side: Mapping[str, Value]) -> dict[str, Sizes]:
        return {name: self.partition.shape(value, self.slots) for name, value in side.items()}

    def request(self, pipeline: Pipeline, under: Conditions, streamed: bool) -> Request:
        images = resolved(pipeline.batch, self.slots)
        return Request(images, pipeline.batched, pipeline.channels_last, under, streamed)

    def whole_plan(self, part: Whole, under: Conditions) -> WholePlan:
        partition, slots, costs = self.partition, self.slots, under.costs
        plan = WholePlan(
            part.name,
            f"NumPy {part.op.label}",
            partition.shape(part.value, slots),
            partition.size_bytes(part.value, slots),
            slots[part.scratch_bytes],
            costs.step
            if part.op.is_view
            else costs.call + slots[part.moved_bytes] * costs.memory_byte,
            under.memory_limit or 0,
        )
        if part.op.in_numpy:
            return plan
        return part.op.plan(plan, [partition.shape(each, slots) for each in part.reads], under)

    def _plan_part(self, part: Part, streamed: bool, effort: str, under: Conditions) -> PartPlan:
        if isinstance(part, Whole):
            return self.whole_plan(part, under)
        ends = *self.partition.inputs.values(), *self.partition.outputs.values()
        streamed = streamed and any(value in ends for value in (*part.reads, *part.writes))
        request = self.request(part, under, streamed)
        network, scheduler = part.graph.network(self.slots, request.images, under.machine)
        if effort == "explained":
            return explained_schedule(network, request)
        return scheduler.schedule(network, request, effort == "thorough")

    def plan_of(self, parts: Sequence[PartPlan], held: Sequence[int], under: Conditions) -> Plan:
        partition = self.partition
        sizes = [partition.size_bytes(value, self.slots) for value in partition.outputs.values()]
        inputs, outputs = self.shapes(partition.inputs), self.shapes(partition.outputs)
        return Plan(inputs, outputs, sum(sizes), partition.channels_last, under, parts, held)

    def plan(self, under: Conditions, streamed: bool, copied_out: bool, effort: str) -> Plan:
        """`effort` is "quick", "thorough", or "explained" for one that a user will see."""
        parts = self.partition.parts
        held = self.partition.held_bytes(self.slots, streamed, copied_out or streamed)
        planners = [functools.partial(self._plan_part, part, streamed, effort) for part in parts]
        names = [part.name for part in parts]
        return self.plan_of(fit_parts(planners, names, held, under), held, under)
