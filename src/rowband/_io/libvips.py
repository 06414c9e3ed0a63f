"""libvips, set up to hold few rows.

Each of its loaders and savers keeps up to ten buffers of whole rows. A buffer is as high as a tile,
or as a strip for each thread if that is more, so by default a wide picture takes hundreds of MiB.
These settings are the whole process's.
"""

import contextlib
import ctypes
import ctypes.util
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from rowband.engine._files import read_at
from rowband.machine.errors import import_extra
from rowband.machine.system import system

_THREADS = 2
_LOG_RECURSION = 1  # GLib's G_LOG_FLAG_RECURSION
_ARGUMENTS = b"rowband", b"--vips-tile-height=16", b"--vips-fatstrip-height=8"


@functools.cache
def _set_up(vips: Any) -> None:
    # libvips takes those heights only as options of a command line, and pyvips passes none.
    library = (
        system.library_linked_to(str(sys.modules["_libvips"].__file__), "vips")
        if vips.API_mode
        else ctypes.CDLL(ctypes.util.find_library("vips"))
    )
    pointer = ctypes.c_void_p
    library.vips_concurrency_set(min(library.vips_concurrency_get(), _THREADS))
    library.g_option_context_new.restype = library.g_option_group_new.restype = pointer
    context = pointer(library.g_option_context_new(None))
    group = pointer(library.g_option_group_new(b"vips", b"", b"", None, None))
    library.vips_add_option_entries(group)
    library.g_option_context_set_main_group(context, group)
    count, words = (
        ctypes.c_int(len(_ARGUMENTS)),
        (ctypes.c_char_p * (len(_ARGUMENTS) + 1))(*_ARGUMENTS),
    )
    library.g_option_context_parse(
        context, ctypes.byref(count), ctypes.byref(ctypes.pointer(words)), None
    )
    library.g_option_context_free(context)
    # pyvips logs through Python, which may then collect a decoder that warns as it closes. GLib
    # would abort at that message within a message. Each of these calls returns the old mask.
    library.g_log_set_always_fatal(library.g_log_set_always_fatal(0) & ~_LOG_RECURSION)
    library.g_log_set_fatal_mask(
        b"VIPS", library.g_log_set_fatal_mask(b"VIPS", 0) & ~_LOG_RECURSION
    )


def import_vips(purpose: str) -> Any:
    try:
        vips = import_extra("pyvips", "'pyvips[binary]'", purpose)
    except OSError as error:  # the binding is there, but not the library
        raise ImportError(f"{purpose} needs libvips: pip install pyvips-binary") from error
    _set_up(vips)
    return vips


@contextlib.contextmanager
def source_of(file: IO[bytes], wait: Callable[[int], bool] = lambda end: True) -> Iterator[Any]:
    """A file for libvips to read. Given the file itself, it would map a whole JPEG into memory.

    `wait` returns whether the bytes before a place are there.
    """
    place, size = 0, os.fstat(file.fileno()).st_size

    def read(count: int) -> bytes | None:
        nonlocal place
        with contextlib.suppress(OSError):  # no exception can pass through libvips
            if wait(place + count):
                data = read_at(file, count, place)
                place += len(data)
                return data
        return None

    def seek(offset: int, whence: int) -> int:
        nonlocal place
        place = offset + (0, place, size)[whence]
        return place

    source = import_vips("reading").SourceCustom()
    source.on_read(read)
    source.on_seek(seek)
    yield source
