"""From a schedule and its nodes' parameters to a program."""

from rowband.engine._program import Program
from rowband.engine.kernel_set import kernels
from rowband.engine.weights import Attachment, Parameters, attach
from rowband.planner.kernels.steps import Method, Step
from rowband.planner.schedule.schedules import Schedule
from rowband.planner.sizes import slots_in

# For each node. A method belongs to one lowering, and old lowerings are dropped.
_MOST_ATTACHMENTS = 256


def compile_schedule(
    schedule: Schedule, parameters: list[Parameters], attachments: dict[Method, Attachment]
) -> Program:
    """This is where weights are reordered. `attachments` keeps those that hold at any size."""

    def attach_step(step: Step) -> Attachment:
        attachment, spec = attach(step, parameters), step.spec
        if not spec.kernel.tabled and not slots_in((spec.shape[0], spec.fill)):
            attachments[step.method] = attachment
        return attachment

    if len(attachments) > _MOST_ATTACHMENTS * len(parameters):
        attachments.clear()
    return Program(schedule, attachments, attach_step, kernels)
