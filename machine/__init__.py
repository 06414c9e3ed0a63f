"""What the hardware is and can hold: instruction set, cores, caches, memory and index bounds."""

from rowband.machine.limits import Machine

__all__ = ["Machine"]
