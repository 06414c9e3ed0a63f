"""The C allocator of a process that has a memory limit."""

import ctypes
import platform

# mallopt's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX. A block's temporaries are smaller
# than the second, and a region's windows mostly larger.
_SETTINGS = {-1: 5 << 20, -3: 5 << 19, -8: 1}


def return_freed_memory() -> None:
    """Left alone, glibc keeps tens of MiB that one thread has freed and no other can use."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
