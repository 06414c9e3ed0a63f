"""From a schedule and its nodes' parameters to a program."""

from collections.abc import Sequence
from typing import Any

from rowband.engine._program import Program, Prototype
from rowband.engine.kernel_set import kernels
from rowband.engine.weights import attach
from rowband.planner.kernels.steps import Method, Step
from rowband.planner.schedule.schedules import Schedule
from rowband.planner.sizes import Slots, resolved, slots_in

# For each node. A method belongs to one lowering, and old lowerings are dropped.
_MOST_PROTOTYPES = 256


def compile_schedule(
    schedule: Schedule, parameters: Sequence[Any], slots: Slots, kept: dict[Method, Prototype]
) -> Program:
    """This is where weights are reordered. A node's parameters may be a symbol in the `slots`.
    The prototypes that hold at any size are `kept`."""

    def prototype_of(step: Step) -> Prototype:
        spec = step.spec
        own = [None if n < 0 else parameters[n] for n in (spec.weights_node, spec.activation_node)]
        attachment = attach(step, *resolved(own, slots))
        prototype = Prototype(step, attachment, kernels)
        if not slots_in((own, spec.fill, any(attachment) and spec.shape.channels)):
            kept[step.method] = prototype
        return prototype

    if len(kept) > _MOST_PROTOTYPES * len(parameters):
        kept.clear()
    return Program(schedule, kept, prototype_of, kernels)
