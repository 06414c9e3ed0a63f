"""A model at one size, and its plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rowband._graph.axes import Sizes
from rowband._graph.ops.movement import Move
from rowband._graph.passes.partition import Partition, Whole, Windowed
from rowband._graph.passes.pipelines import Pipeline
from rowband._graph.values import Value
from rowband.machine.errors import CapacityError
from rowband.machine.sizes import format_bytes
from rowband.planner.plan import PartPlan, Plan, fit_parts
from rowband.planner.requests import Conditions, Request
from rowband.planner.schedule.classes import Loan
from rowband.planner.schedule.schedules import best_schedule, explained_schedule
from rowband.planner.schedule.search import Search
from rowband.planner.sizes import Slots, resolved, table_bytes
from rowband.planner.wholes import WholePlan, numpy_seconds

_SLACK_BYTES = 512 << 10  # of tables, which the slack of the memory promise covers


class Sized(NamedTuple):
    partition: Partition
    slots: Slots

    def shapes(self, side: Mapping[str, Value]) -> dict[str, Sizes]:
        return {name: self.partition.shape(value, self.slots) for name, value in side.items()}

    def request(self, pipeline: Pipeline, under: Conditions, streamed: bool) -> Request:
        images = resolved(pipeline.batch, self.slots)
        form = pipeline.batched, pipeline.channels_last, pipeline.is_volume
        return Request(images, *form, under, streamed, pipeline.piece)

    def whole_plan(self, part: Whole, under: Conditions, limit: int, streamed: bool) -> WholePlan:
        partition, slots, costs = self.partition, self.slots, under.costs
        elements = slots[part.largest_size] * part.op.in_numpy
        seconds = numpy_seconds(part.op.label, elements, slots[part.moved_bytes], costs)
        plan = WholePlan(
            part.name,
            f"NumPy {part.op.label}",
            partition.shape(part.value, slots),
            partition.size_bytes(part.value, slots),
            slots[part.scratch_bytes],
            costs.step if part.op.is_view else seconds,
            limit,
            streamed=streamed,
        )
        if part.op.in_numpy:
            return plan
        shapes = [partition.shape(each, slots) for each in part.reads]
        return part.op.plan(plan, shapes, under._replace(memory_limit=limit))

    def output_bytes(self) -> int:
        outputs = self.partition.outputs.values()
        return sum([self.partition.size_bytes(value, self.slots) for value in outputs])

    def plan_of(self, parts: Sequence[PartPlan], held: Sequence[int], under: Conditions) -> Plan:
        partition, output_bytes = self.partition, self.output_bytes()
        inputs, outputs = self.shapes(partition.inputs), self.shapes(partition.outputs)
        return Plan(inputs, outputs, output_bytes, partition.channels_last, under, parts, held)

    def plan(
        self,
        under: Conditions,
        streamed: bool,
        copied_out: bool,
        effort: str,
        loans: list[Loan] | None = None,
    ) -> Plan:
        """`effort` is "quick", "thorough", or "explained" for one that a user will see. Given a
        list of `loans`, it borrows the schedules of its classes, and adds them to that."""
        partition, slots = self
        held = partition.held_bytes(slots, streamed, copied_out or streamed)
        if (tables := table_bytes(slots)) > _SLACK_BYTES:
            held = [each + tables for each in held]

        def plan_part(under: Conditions, number: int, limit: int) -> PartPlan:
            part = partition.parts[number]
            if isinstance(part, Whole):
                return self.whole_plan(part, under, limit, streamed)
            streams = streamed and not partition.ends.isdisjoint((*part.reads, *part.writes))
            request = self.request(part, Conditions(under.threads, limit, *under[2:]), streams)
            if loans is not None and not streams:
                loans.append(part.graph.lend(slots, request, effort == "thorough"))
                return loans[-1].schedule
            network = part.graph.network(slots, request.images, under)
            if effort == "explained":
                return explained_schedule(network, request)
            return best_schedule(Search(network, request))

        try:
            return self.plan_of(fit_parts(plan_part, self._cause, held, under), held, under)
        except CapacityError as error:
            raise _with_scratch_advice(error, plan_part, held, under) from None

    def _cause(self, number: int) -> str:
        """Of the whole arrays around a part: the first operator that has large ones, and no form
        on bands. What follows it may only be off the bands because of it."""
        partition = self.partition
        wholes = [part for part in partition.parts if type(part) is Whole]
        sizes = [self.slots[part.moved_bytes] for part in wholes]
        large = [part for part, size in zip(wholes, sizes, strict=True) if 8 * size >= max(sizes)]
        if not large:
            name = partition.parts[number].name
            if len(partition.parts) == 1 and isinstance(partition.parts[0], Windowed):
                return f"one window of {name!r}"
            if windows := [part for part in partition.parts if isinstance(part, Windowed)]:
                return (
                    f"the whole arrays between {windows[0].name!r} and layers that do not treat "
                    "each pixel alone, which never go to scratch; run those in a call of their own"
                )
            return f"the whole arrays around {name!r}" * (len(partition.parts) > 1)
        part = next((each for each in large if not isinstance(each.op, Move)), large[0])
        return f"{part.name!r} ({part.op.label}), which runs on whole arrays"


def _with_scratch_advice(
    error: CapacityError, plan_part: Callable[..., PartPlan], held: Sequence[int], under: Conditions
) -> CapacityError:
    """If a scratch folder would lower the smallest limit, or more room in the one that is given."""
    roomy = under._replace(memory_limit=1, scratch="", scratch_room=math.inf)
    if under.scratch is None:
        remedy = "scratch, a folder for what does not fit"
    elif under.scratch_room < math.inf:
        room = format_bytes(int(under.scratch_room))
        remedy = f"more room in scratch={under.scratch!r}, which can take {room}"
    else:
        return error
    try:
        fit_parts(plan_part, lambda _: "", held, roomy)
    except CapacityError as other:
        least, without = other.smallest_limit_bytes, error.smallest_limit_bytes
        if least is not None and (without is None or least < 0.9 * without):
            return CapacityError(f"{error}; with {remedy}, it is {format_bytes(least)}", without)
    return error
