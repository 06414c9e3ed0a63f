"""macOS. On Apple's chips, performance level 0 is that of the performance cores."""

import ctypes
import os

import psutil

from rowband.machine.system.common import System

_RENAME_SWAP = 2


def _sysctl(name: str) -> int:
    """A number of 32 or 64 bits, or 0 if this machine has no such entry."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    found = ctypes.byref(value), ctypes.byref(size)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), *found, None, ctypes.c_size_t())
    return 0 if failed else value.value


def _hardware(name: str) -> int:
    return _sysctl(f"hw.perflevel0.{name}") or _sysctl(f"hw.{name}")


class MacOS(System):
    def usable_cores(self) -> int:
        """Without the efficiency cores, for which the others would wait."""
        return _hardware("logicalcpu") or os.cpu_count() or 1

    def _cache_levels(self) -> dict[int, int]:
        """Apple's cores share their second level, which is also their last."""
        second, sharers = _hardware("l2cachesize"), _hardware("cpusperl2")
        third = _hardware("l3cachesize")
        own = second if third else second // max(sharers, 1)
        sizes = _hardware("l1dcachesize"), own, third or second
        return {level: size for level, size in enumerate(sizes, 1) if size}

    def available_memory(self) -> int:
        return max(int(psutil.virtual_memory().available), 1)

    def _usual_cache_folder(self) -> str:
        return os.path.expanduser("~/Library/Caches")

    def exchange(self, new: str, old: str) -> bool:
        return not ctypes.CDLL(None).renamex_np(os.fsencode(new), os.fsencode(old), _RENAME_SWAP)
