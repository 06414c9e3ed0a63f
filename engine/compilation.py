"""From a plan and a network's parameters to a program."""

from rowband.engine._program import Program
from rowband.engine.kernel_set import kernels
from rowband.engine.weights import Parameters, attach
from rowband.planner.plan import Plan


def compile_plan(plan: Plan, parameters: list[Parameters]) -> Program:
    """This is where weights are reordered, so it comes after every check."""
    schedule = plan._schedule
    attachments = [
        [attach(scheduled.step, parameters) for scheduled in stage.steps]
        for stage in schedule.stages
    ]
    arguments = len(plan._request.shapes) + len(plan._outputs)
    return Program(schedule, plan._request, arguments, attachments, kernels)
