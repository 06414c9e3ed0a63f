from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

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
    def start_timing(self) -> list[NDArray[np.int64]]: ...
