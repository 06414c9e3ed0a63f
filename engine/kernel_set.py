"""The compiled kernels for this process. Only a set that the CPU can run is ever imported."""

import importlib
from typing import Protocol, cast

from rowband.machine.limits import loaded_isa


class KernelSet(Protocol):
    """engine/_kernels.pyx."""

    lanes: int
    registers: int

    def reorder(
        self,
        weights: int,
        packed: int,
        shape: tuple[int, ...],
        groups: int,
        panel_channels: int,
        multiple: int,
        tile: int,
        fold: int,
    ) -> None: ...


kernels = cast(KernelSet, importlib.import_module(f"rowband.engine._kernels_{loaded_isa()}"))
