"""Linux, which describes itself under /proc and /sys. Every reading has a safe fallback."""

import contextlib
import errno
import os

from rowband.machine.errors import GeometryError
from rowband.machine.sizes import parse_bytes
from rowband.machine.system import cgroups
from rowband.machine.system.common import System
from rowband.machine.system.kernel_files import entry, read

_FALLBACK_MEMORY_BYTES = 2 << 30
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# mallopt's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX. A block's temporaries are smaller
# than the second, and a region's windows mostly larger.
_ALLOCATOR_SETTINGS = {-1: 5 << 20, -3: 5 << 19, -8: 1}


def _affinity() -> set[int]:
    try:
        return set(os.sched_getaffinity(0))
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


class Linux(System):
    def __init__(self, root: str = "/") -> None:
        self._root = root

    def usable_cores(self) -> int:
        """The smaller of the affinity mask and the cgroup quota, which is rounded up."""
        return max(min([len(_affinity()), *cgroups.core_limits(self._root)]), 1)

    def _cache_levels(self) -> dict[int, int]:
        core, sizes = min(_affinity(), default=0), {}
        for index in range(8):
            folder = os.path.join(
                self._root, f"sys/devices/system/cpu/cpu{core}/cache/index{index}"
            )
            if read(folder, "type") in ("Data", "Unified"):
                with contextlib.suppress(GeometryError, ValueError):
                    sizes[int(read(folder, "level"))] = parse_bytes(read(folder, "size"), "cache")
        return sizes

    def _system_memory(self) -> int:
        kibibytes = entry(read(self._root, "proc/meminfo"), "MemAvailable:")
        if kibibytes is not None:
            return kibibytes << 10
        try:
            half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        except (ValueError, OSError):
            half = 0
        return half if half > 0 else _FALLBACK_MEMORY_BYTES

    def available_memory(self) -> int:
        return max(min([self._system_memory(), *cgroups.memory_headrooms(self._root)]), 1)

    def return_freed_memory(self) -> None:
        """Left alone, glibc keeps tens of MiB that one thread has freed and no other can use."""
        import ctypes
        import platform

        if platform.libc_ver()[0] == "glibc":
            for parameter, value in _ALLOCATOR_SETTINGS.items():
                ctypes.CDLL(None).mallopt(parameter, value)

    def open_unnamed(self, folder: str) -> int:
        os.stat("/proc/self/fd")  # through which it will be named
        return os.open(folder, os.O_RDWR | getattr(os, "O_TMPFILE", 0), 0o666)

    def name_file(self, descriptor: int, path: str) -> None:
        # Only with a folder's descriptor, though it goes unused, does Python follow the link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)

    def reserve(self, descriptor: int, start: int, end: int) -> None:
        os.ftruncate(descriptor, end)
        try:
            os.posix_fallocate(descriptor, start, end - start)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
                raise

    def exchange(self, new: str, old: str) -> bool:
        import ctypes

        renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
        paths = _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old)
        return renameat2 is not None and renameat2(*paths, _RENAME_EXCHANGE) == 0
