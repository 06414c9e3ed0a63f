from collections.abc import Callable

from rowband.engine.kernel_set import KernelSet
from rowband.engine.weights import Attachment
from rowband.planner.kernels.steps import Method, Step
from rowband.planner.schedule.schedules import Schedule

class Prototype:
    def __init__(self, planned: Step, attached: Attachment, kernels: KernelSet) -> None: ...

class Program:
    workspace_bytes: int
    pixels: int
    size_bytes: int

    def __init__(
        self,
        schedule: Schedule,
        prototypes: dict[Method, Prototype],
        prototype_of: Callable[[Step], Prototype],
        kernels: KernelSet,
    ) -> None: ...
