"""Cores, caches and memory, read from the operating system. Every reading has a safe fallback.

`root` is where /proc and /sys are found.
"""

import os

from rowband.machine import cgroups
from rowband.machine.errors import GeometryError
from rowband.machine.kernel_files import count, entry, read
from rowband.machine.sizes import parse_bytes

_FALLBACK_CACHE_BYTES = (32 << 10, 512 << 10, 8 << 20)
_FALLBACK_MEMORY_BYTES = 2 << 30


def _affinity() -> set[int]:
    try:
        return set(os.sched_getaffinity(0))
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def usable_cores(root: str = "/") -> int:
    """The smaller of the affinity mask and the cgroup quota, which is rounded up."""
    return max(min([len(_affinity()), *cgroups.core_limits(root)]), 1)


def cache_bytes(root: str = "/") -> tuple[int, int, int]:
    """Data cache sizes by level. Where there is no third level, the second stands for it."""
    cpu = os.path.join(root, f"sys/devices/system/cpu/cpu{min(_affinity(), default=0)}/cache")
    sizes = {}
    for index in range(8):
        folder = os.path.join(cpu, f"index{index}")
        if read(folder, "type") in ("Data", "Unified"):
            try:
                sizes[read(folder, "level")] = parse_bytes(read(folder, "size"), "cache size")
            except GeometryError:
                continue
    first, second, third = _FALLBACK_CACHE_BYTES
    return sizes.get("1", first), sizes.get("2", second), sizes.get("3", sizes.get("2", third))


def _system_memory(root: str) -> int:
    kibibytes = entry(read(root, "proc/meminfo"), "MemAvailable:")
    if kibibytes is not None:
        return kibibytes << 10
    try:
        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (ValueError, OSError):
        half = 0
    return half if half > 0 else _FALLBACK_MEMORY_BYTES


def available_memory(root: str = "/") -> int:
    """Bytes that the process can still take. Caches that the kernel would drop count as free."""
    return max(min([_system_memory(root), *cgroups.memory_headrooms(root)]), 1)


def threads_from_environment() -> int | None:
    """ROWBAND_NUM_THREADS, else OMP_NUM_THREADS, which is not ours to reject."""
    own = os.environ.get("ROWBAND_NUM_THREADS", "").strip()
    if own and not count(own):
        raise GeometryError(f"ROWBAND_NUM_THREADS={own!r} must be a whole number of at least 1")
    return count(own or os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()) or None
