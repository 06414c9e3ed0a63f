"""The compiled kernels for this process. Only a set that the CPU can run is ever imported."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, Protocol, cast

from rowband.machine.limits import loaded_isa
from rowband.planner.kernels.steps import Step


class KernelSet(Protocol):
    """engine/_kernels.pyx."""

    lanes: int
    registers: int

    def fma_seconds(self) -> float: ...

    def Reordering(
        self,
        is_matrix: bool,
        packed: int,
        spare: int,
        factors: int,
        shape: Sequence[int],
        step: Step,
    ) -> Any: ...


kernels = cast(KernelSet, importlib.import_module(f"rowband.engine._kernels_{loaded_isa()}"))


@functools.cache
def recurrence_kernels() -> Any:
    """engine/_recurrence.pyx, which most models never load."""
    return importlib.import_module(f"rowband.engine._recurrence_{loaded_isa()}")
