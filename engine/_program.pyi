from collections.abc import Callable

from rowband.engine.kernel_set import KernelSet
from rowband.engine.weights import Attachment
from rowband.planner.kernels.steps import Method, Step
from rowband.planner.schedule.schedules import Schedule

class Program:
    def __init__(
        self,
        schedule: Schedule,
        attachments: dict[Method, Attachment],
        attach_step: Callable[[Step], Attachment],
        kernels: KernelSet,
    ) -> None: ...
