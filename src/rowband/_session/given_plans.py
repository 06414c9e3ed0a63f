"""Checking a plan that the caller gives against the model, the inputs and this CPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._calls.requests import Options, chosen_precision, limit_bytes, thread_ceiling
from rowband._graph.passes.partition import Whole
from rowband._session.compiler import Signature
from rowband._session.sized import Sized
from rowband.machine.errors import CapacityError, GeometryError, UnsupportedError
from rowband.machine.limits import this_machine
from rowband.machine.sizes import format_bytes
from rowband.planner.plan import Plan
from rowband.planner.schedule.schedules import Schedule


def _check_conditions(plan: Plan, options: Options) -> None:
    """That a caller's plan suits this CPU, and the ceilings of the call."""
    here, there = this_machine(), plan.machine
    if (here.architecture, here.isa) != (there.architecture, there.isa):
        raise UnsupportedError(
            f"the plan is for {there.architecture} {there.isa}, but this process runs "
            f"{here.architecture} {here.isa}; plan again without machine="
        )
    if options.precision is not None and chosen_precision(options.precision) != plan.precision:
        raise GeometryError(
            f"precision={options.precision!r}, but the plan is for {plan.precision!r}"
        )
    if plan.threads > (thread_ceiling(options.threads) or math.inf):
        raise GeometryError(f"threads={options.threads}, but the plan uses {plan.threads}")
    if plan.workspace_bytes > (limit_bytes(options.memory_limit) or math.inf):
        raise CapacityError(
            f"memory_limit={options.memory_limit!r}, but the plan needs "
            f"{format_bytes(plan.workspace_bytes)}; plan again with that limit"
        )


def _is_for(plan: Plan, sized: Sized) -> bool:
    parts = sized.partition.parts
    if (
        len(parts) != len(plan._parts)
        or sized.shapes(sized.partition.outputs) != plan.output_shapes
    ):
        return False
    for part, own in zip(parts, plan._parts, strict=True):
        if isinstance(part, Whole):
            if isinstance(own, Schedule):
                return False
            wanted = sized.whole_plan(part, plan._under, own.memory_limit, own.streamed)
            if (wanted.algorithm, wanted.shape) != (own.algorithm, own.shape):
                return False
            continue
        request = sized.request(part, plan._under, False)
        network = part.graph.network(sized.slots, request.images, plan._under)
        if not isinstance(own, Schedule) or own.request[:4] != request[:4]:
            return False
        if own.network.outline() != network.outline():
            return False
    return True


def check_plan(plan: Plan, sized: Sized) -> None:
    if not _is_for(plan, sized):
        raise GeometryError(
            "the plan was made for another network, or for other types or values of its inputs; "
            "call this one's plan()"
        )
    if plan.sharding and not sized.partition.pipeline:
        raise GeometryError("this plan is for the shares of a mesh; plan again without mesh")


def signature_of(arrays: Sequence[Any], options: Options) -> Signature:
    shapes, plan = tuple([tuple(array.shape) for array in arrays]), options.plan
    if plan is not None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must come from plan(), not be {type(plan).__name__}")
        if list(shapes) != list(plan.input_shapes.values()):
            raise GeometryError(
                f"the plan is for input {plan.input_shapes}, not for {list(shapes)}"
            )
        if options.channels_last and not plan._channels_last:
            raise GeometryError("channels_last=True, but the plan was made without it")
        _check_conditions(plan, options)
    last = bool(options.channels_last) if plan is None else plan._channels_last
    return Signature(shapes, tuple([np.dtype(array.dtype) for array in arrays]), last)
