"""Windows, which has no fork, and lets no open file be replaced or removed."""

import ctypes
import glob
import msvcrt
import os
import struct
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from rowband.machine.system.common import System

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)

# A SYSTEM_LOGICAL_PROCESSOR_INFORMATION: its processors and relationship, then a cache's level,
# size and type.
_RELATION = struct.Struct("<QI4xB3xII4x")
_RELATION_CACHE, _UNIFIED, _DATA = 2, 0, 2
_FILE_END_OF_FILE_INFO = 6
_ERROR_SHARING_VIOLATION = 32
# Virus scanners and the indexer hold each new file for a moment.
_WAITS_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0)


def _patiently(action: Callable[[], object]) -> None:
    for seconds in _WAITS_SECONDS:
        try:
            action()
            return
        except PermissionError:
            time.sleep(seconds)
    action()


class Windows(System):
    stop_signals = ("SIGTERM", "SIGBREAK")

    def usable_cores(self) -> int:
        return len(psutil.Process().cpu_affinity()) or os.cpu_count() or 1

    def _cache_levels(self) -> dict[int, int]:
        """Those of the first core, which is a fast one where there are two kinds."""
        size = ctypes.c_uint32()
        _kernel32.GetLogicalProcessorInformation(None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if not _kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size)):
            return {}
        return {
            level: size_bytes
            for cores, relation, level, size_bytes, kind in _RELATION.iter_unpack(records.raw)
            if cores & 1
            and relation == _RELATION_CACHE
            and kind in (_UNIFIED, _DATA)
            and size_bytes
        }

    def available_memory(self) -> int:
        return max(int(psutil.virtual_memory().available), 1)

    def architecture(self) -> str:
        """The interpreter's, which may be emulated."""
        return sysconfig.get_platform().removeprefix("win-")

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        pass

    def library_linked_to(self, module: str, name: str) -> Any:
        """A module's handle reaches no further than its own symbols."""
        loaded = (each.path for each in psutil.Process().memory_maps())
        return ctypes.CDLL(next(p for p in loaded if os.path.basename(p).startswith(f"lib{name}")))

    def expanded(self, paths: Sequence[str]) -> list[str]:
        """Only * and ? are wildcards, and no name can hold them."""
        found = (
            sorted(glob.glob(path.replace("[", "[[]"))) if {*path} & {*"*?"} else []
            for path in paths
        )
        return [each for path, some in zip(paths, found, strict=True) for each in some or [path]]

    def _usual_cache_folder(self) -> str:
        return os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local")

    def open_lock(self, path: str) -> int:
        return os.open(path, os.O_RDWR | os.O_CREAT)

    def lock(self, descriptor: int, wait: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)

    def reserve(self, descriptor: int, start: int, end: int) -> None:
        """This takes the disk's room at once. `os.ftruncate` would write all the zeros."""
        handle, length = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_int64(end)
        set_information = _kernel32.SetFileInformationByHandle
        if not set_information(handle, _FILE_END_OF_FILE_INFO, ctypes.byref(length), 8):
            raise ctypes.WinError(ctypes.get_last_error())

    def unwritten_bytes(self, file: os.stat_result) -> int:
        return 0

    def is_held(self, path: str) -> bool:
        try:
            _patiently(lambda: os.rename(path, path))
        except PermissionError as error:
            return error.winerror == _ERROR_SHARING_VIOLATION
        return False

    def replace(self, new: str, old: str) -> None:
        _patiently(lambda: os.replace(new, old))
