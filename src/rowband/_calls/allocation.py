"""The memory of results, and the check that the machine has enough free."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband.engine import _memory
from rowband.engine.weights import Floats
from rowband.machine.errors import CapacityError
from rowband.machine.limits import this_machine
from rowband.machine.sizes import format_bytes
from rowband.machine.system import system

FLOAT32 = np.dtype(np.float32)

# Results in this range are aligned to cache lines and reuse the memory of freed ones.
_CACHED_RESULT_BYTES = range(64 << 10, 64 << 20)

# A call that allocates more than this, or than a quarter of the memory, asks what is free now.
_LARGE_ALLOCATION_BYTES = 256 << 20

# Those that keep large tables for a size, and that have a `clear` method.
spare_holders: weakref.WeakSet[Any] = weakref.WeakSet()


def new_result(shape: tuple[int, ...], size_bytes: int, dtype: Any = FLOAT32) -> Floats:
    if size_bytes in _CACHED_RESULT_BYTES:
        block: Any = _memory.results.take(size_bytes)
        return np.ndarray(shape, dtype, block)
    return np.empty(shape, dtype)


def release_memory() -> None:
    """Give back the spare workspaces, result buffers and tables that are kept for the next call."""
    for holder in list(spare_holders):
        holder.clear()
    _memory.workspaces.clear()
    _memory.results.clear()


def make_room(idle_bytes: int, result_bytes: Sequence[int], workspace_bytes: int) -> None:
    """Before one part of a call: give back the spares that it will not use, beyond `idle_bytes`.

    What the earlier parts freed stays resident in the engine's caches, though no plan counts it.
    """
    idle_bytes -= _memory.workspaces.trim(idle_bytes, [workspace_bytes] if workspace_bytes else [])
    _memory.results.trim(idle_bytes, result_bytes)


def is_large(size_bytes: int) -> bool:
    return size_bytes > min(_LARGE_ALLOCATION_BYTES, this_machine().memory_bytes // 4)


def check_memory(needed_bytes: int, what: str, advice: str) -> None:
    if is_large(needed_bytes) and needed_bytes > (available := system.available_memory()):
        raise CapacityError(
            f"{what} need {format_bytes(needed_bytes)}, but {format_bytes(available)} is "
            f"available; {advice}"
        )
