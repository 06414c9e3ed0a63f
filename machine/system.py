"""Cores, caches and memory, read from the operating system. Every reading has a safe fallback.

`root` is where /proc and /sys are found.
"""

import os
from collections.abc import Iterator

from rowband.machine.errors import GeometryError
from rowband.machine.sizes import parse_bytes

_FALLBACK_CACHE_BYTES = (32 << 10, 512 << 10, 8 << 20)
_FALLBACK_MEMORY_BYTES = 2 << 30


def _read(*parts: str) -> str:
    try:
        with open(os.path.join(*parts), encoding="utf-8", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def _count(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _entry(text: str, key: str) -> int | None:
    """The number after `key` in a file of "key value" lines."""
    for line in text.splitlines():
        words = line.split()
        if len(words) > 1 and words[0] == key:
            return _count(words[1])
    return None


def _cgroups(root: str, controller: str) -> Iterator[str]:
    """The process's cgroup folders, v1 and v2, and their ancestors, whose limits bind too."""
    base = os.path.join(root, "sys/fs/cgroup")
    mounts = {base: "", os.path.join(base, controller): ""}
    for line in _read(root, "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            mounts[base] = path
        elif controller in controllers.split(","):
            mounts[os.path.join(base, controller)] = mounts[os.path.join(base, controllers)] = path
    for mount, path in mounts.items():
        names = [name for name in path.split("/") if name and name != ".."]
        for depth in range(len(names) + 1):
            yield os.path.join(mount, *names[:depth])


def _affinity() -> set[int]:
    try:
        return set(os.sched_getaffinity(0))
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def usable_cores(root: str = "/") -> int:
    """The smaller of the affinity mask and the cgroup quota, which is rounded up."""
    cores = len(_affinity())
    for folder in _cgroups(root, "cpu"):
        version_1 = _read(folder, "cpu.cfs_quota_us"), _read(folder, "cpu.cfs_period_us")
        for pair in (_read(folder, "cpu.max").partition(" ")[::2], version_1):
            quota, period = map(_count, pair)
            if quota and period:
                cores = min(cores, -(-quota // period))
    return max(cores, 1)


def cache_bytes(root: str = "/") -> tuple[int, int, int]:
    """Data cache sizes by level. Where there is no third level, the second stands for it."""
    cpu = os.path.join(root, f"sys/devices/system/cpu/cpu{min(_affinity(), default=0)}/cache")
    sizes = {}
    for index in range(8):
        folder = os.path.join(cpu, f"index{index}")
        if _read(folder, "type") in ("Data", "Unified"):
            try:
                sizes[_read(folder, "level")] = parse_bytes(_read(folder, "size"), "cache size")
            except GeometryError:
                continue
    first, second, third = _FALLBACK_CACHE_BYTES
    return sizes.get("1", first), sizes.get("2", second), sizes.get("3", sizes.get("2", third))


def _system_memory(root: str) -> int:
    kibibytes = _entry(_read(root, "proc/meminfo"), "MemAvailable:")
    if kibibytes is not None:
        return kibibytes << 10
    try:
        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (ValueError, OSError):
        half = 0
    return half if half > 0 else _FALLBACK_MEMORY_BYTES


def available_memory(root: str = "/") -> int:
    """Bytes that the process can still take. File pages count as free: the kernel drops them."""
    available = _system_memory(root)
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit = _count(_read(folder, limit_file))
            if limit is None:
                continue
            stat = _read(folder, "memory.stat")
            files = sum(_entry(stat, f"{prefix}{kind}active_file") or 0 for kind in ("", "in"))
            used = max((_count(_read(folder, usage_file)) or 0) - files, 0)
            available = min(available, limit - used)
    return max(available, 1)


def threads_from_environment() -> int | None:
    """ROWBAND_NUM_THREADS, else OMP_NUM_THREADS, which is not ours to reject."""
    own = os.environ.get("ROWBAND_NUM_THREADS", "").strip()
    if own and not _count(own):
        raise GeometryError(f"ROWBAND_NUM_THREADS={own!r} must be a whole number of at least 1")
    return _count(own or os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()) or None
