"""Outputs that appear whole or not at all: each is made beside its place, then renamed."""

import contextlib
import ctypes
import os
import shutil
import stat
from collections.abc import Iterator

from rowband._io.zarrs import is_one_image
from rowband.machine.errors import GeometryError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _remove(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.exists(path):
        os.unlink(path)


def _exchange(new: str, old: str) -> None:
    """Swap two folders: in one step where the system can, and otherwise in three."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old)
    if renameat2 and renameat2(*paths, _RENAME_EXCHANGE) == 0:
        return
    aside = f"{new}.old"
    try:
        os.rename(old, aside)
        os.rename(new, old)
    finally:
        if os.path.exists(aside):
            os.rename(aside, new if os.path.exists(old) else old)


class Staged:
    """Write `temporary`, then `commit`. Leaving the block removes whatever is at `temporary`."""

    def __init__(self, path: str, is_zarr: bool = False) -> None:
        self.path, self.target = path, os.path.realpath(path)
        folder, name = os.path.split(self.target)
        self.temporary = os.path.join(folder, f".{name[:40]}.{os.urandom(4).hex()}.tmp")
        if not os.path.isdir(folder):
            raise FileNotFoundError(f"{path} cannot be written: there is no folder {folder}")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(f"{path} cannot be written: the folder {folder} is read-only")
        try:
            mode = os.stat(self.target).st_mode
        except FileNotFoundError:
            return
        if not os.access(self.target, os.W_OK):
            raise PermissionError(f"{path} is read-only")
        if not is_zarr and not stat.S_ISREG(mode):
            raise GeometryError(f"{path} is a folder, a pipe or a device; name a file")
        if is_zarr and not (
            stat.S_ISDIR(mode) and (not os.listdir(self.target) or is_one_image(self.target))
        ):
            raise GeometryError(
                f"{path} exists and is not just one zarr image, so it is not replaced"
            )

    def __enter__(self) -> "Staged":
        return self

    def __exit__(self, *_: object) -> None:
        _remove(self.temporary)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """An error, such as a full disk, then names the user's file."""
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise OSError(f"{self.path}: {error.__cause__ or error}") from error
            raise OSError(error.errno, error.strerror, self.path) from error

    def flush(self) -> None:
        """Some file systems report a full disk only now."""
        with self.writing():
            descriptor = os.open(self.temporary, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def commit(self) -> None:
        with self.writing():
            if os.path.exists(self.target):
                with contextlib.suppress(OSError):  # not every file system has modes
                    shutil.copymode(self.target, self.temporary)
            if os.path.isdir(self.target) and os.path.isdir(self.temporary):
                _exchange(self.temporary, self.target)
            else:
                os.replace(self.temporary, self.target)
