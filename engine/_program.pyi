from collections.abc import Sequence

from rowband.engine.kernel_set import KernelSet
from rowband.engine.weights import Attachment
from rowband.planner.plan import Request
from rowband.planner.schedule import Schedule

class Program:
    def __init__(
        self,
        schedule: Schedule,
        request: Request,
        argument_count: int,
        attachments: Sequence[Sequence[Attachment]],
        kernels: KernelSet,
    ) -> None: ...
