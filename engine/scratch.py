"""The scratch file, which holds the stored images that do not fit the memory limit."""

import contextlib
import errno
from collections.abc import Iterator

from rowband.machine.errors import CapacityError
from rowband.machine.sizes import format_bytes

NO_FILE = -1


class ScratchError(OSError):
    """The engine could not read or write the file."""


def _no_room(folder: str, size_bytes: int, found: str) -> CapacityError:
    return CapacityError(
        f"scratch={folder!r} must hold {format_bytes(size_bytes)}, but {found}; choose another "
        "folder, or raise the memory_limit"
    )


def free_bytes(folder: str) -> int:
    import shutil

    return shutil.disk_usage(folder).free


def check_room(folder: str, size_bytes: int) -> None:
    if size_bytes > (free := free_bytes(folder)):
        raise _no_room(folder, size_bytes, f"has {format_bytes(free)} free")


@contextlib.contextmanager
def scratch_file(folder: str | None, size_bytes: int) -> Iterator[int]:
    """Its descriptor. It has no name, so it ends with the process, however that ends."""
    if folder is None or not size_bytes:
        yield NO_FILE
        return
    import tempfile

    with tempfile.TemporaryFile(buffering=0, prefix="rowband-", dir=folder) as file:
        try:
            yield file.fileno()
        except ScratchError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise _no_room(folder, size_bytes, f"ran out: {error.strerror}") from None
            raise OSError(error.errno, error.strerror, folder) from None
