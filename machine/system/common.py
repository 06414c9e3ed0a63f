"""What rowband asks of an operating system. The defaults are POSIX's, or do without."""

import abc
import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_FALLBACK_CACHE_BYTES = (32 << 10, 512 << 10, 8 << 20)


class System(abc.ABC):
    # Those that ask a process to end, and that it can handle.
    stop_signals: tuple[str, ...] = ("SIGTERM", "SIGHUP")

    @abc.abstractmethod
    def usable_cores(self) -> int: ...

    @abc.abstractmethod
    def available_memory(self) -> int:
        """Bytes that the process can still take. Caches that the system would drop are free."""

    @abc.abstractmethod
    def _cache_levels(self) -> Mapping[int, int]:
        """The bytes of each data cache that is known."""

    def cache_bytes(self) -> tuple[int, int, int]:
        """By level. Where there is no third level, the second stands for it."""
        sizes, (first, second, third) = self._cache_levels(), _FALLBACK_CACHE_BYTES
        return sizes.get(1, first), sizes.get(2, second), sizes.get(3, sizes.get(2, third))

    def architecture(self) -> str:
        return os.uname().machine

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    def return_freed_memory(self) -> None:  # noqa: B027
        """For a process that has a memory limit: lets the C allocator keep little."""

    def library_linked_to(self, module: str, name: str) -> Any:
        """The symbols of a shared library that the extension in the file `module` has loaded."""
        import ctypes

        return ctypes.CDLL(module)

    def expanded(self, paths: Sequence[str]) -> list[str]:
        """Paths from the command line, as a shell that knows wildcards would have given them."""
        return list(paths)

    def cache_folder(self) -> str:
        folder = os.environ.get("XDG_CACHE_HOME", "")
        return folder if os.path.isabs(folder) else self._usual_cache_folder()

    def _usual_cache_folder(self) -> str:
        return os.path.expanduser("~/.cache")

    def open_lock(self, path: str) -> int:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)

    def lock(self, descriptor: int, wait: bool) -> None:
        """Until it is closed, or the process ends. OSError if it cannot be had."""
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def open_unnamed(self, folder: str) -> int:
        """A file that vanishes unless it is named. OSError where there are none."""
        raise OSError(errno.ENOTSUP, "no file can be without a name")

    def name_file(self, descriptor: int, path: str) -> None:
        raise OSError(errno.ENOTSUP, "no file can be without a name")

    def reserve(self, descriptor: int, start: int, end: int) -> None:
        """Lengthens a file to `end`. Where it can, it finds a full disk now, not at a write."""
        os.ftruncate(descriptor, end)

    def unwritten_bytes(self, file: os.stat_result) -> int:
        """What its holes have yet to take of the disk."""
        return max(file.st_size - 512 * file.st_blocks, 0)

    def is_held(self, path: str) -> bool:
        """Whether a program has it open in a way that keeps it from being replaced."""
        return False

    def replace(self, new: str, old: str) -> None:
        os.replace(new, old)

    def exchange(self, new: str, old: str) -> bool:
        """Swaps two folders in one step, and returns whether the system could."""
        return False
