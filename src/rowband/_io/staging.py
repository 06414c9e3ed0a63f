"""Outputs that appear whole or not at all: each is made beside its place, then renamed.

A killed process cannot tidy up. So a file has no name until it is complete, or else lies in a
hidden folder whose lock ends with its owner; the next writer removes those that nobody holds.
"""

import contextlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

from rowband._io.suffixes import split_suffix
from rowband._io.zarrs import is_one_image
from rowband.machine.caching import LRU
from rowband.machine.errors import GeometryError
from rowband.machine.system import system

_HIDDEN, _LOCK = re.compile(r"\.rowband-[0-9a-f]{16}\.tmp"), "lock"

# Listing a folder for each of its files would take quadratic time. So a sweep is followed by a
# pause, of this much for each entry.
_PAUSE_SECONDS = 1e-4
_next_sweeps = LRU[str, float](64)


def _open_lock(hidden: str) -> int:
    return system.open_lock(os.path.join(hidden, _LOCK))


def _sweep(folder: str) -> None:
    """Removes the hidden folders of writers that have died."""
    if time.monotonic() < (_next_sweeps.find(folder) or 0) or not os.access(folder, os.R_OK):
        return
    names = os.listdir(folder)
    _next_sweeps.keep(folder, time.monotonic() + _PAUSE_SECONDS * len(names))
    for hidden in (os.path.join(folder, name) for name in filter(_HIDDEN.fullmatch, names)):
        if not os.path.islink(hidden):
            with contextlib.suppress(OSError):
                with open(_open_lock(hidden), "rb") as lock:
                    system.lock(lock.fileno(), wait=False)
                    shutil.rmtree(hidden, ignore_errors=True)
                # Where an open file cannot be removed, the lock is left.
                os.unlink(os.path.join(hidden, _LOCK))
                os.rmdir(hidden)


@contextlib.contextmanager
def hidden_folder(folder: str) -> Iterator[str]:
    """A new one, which no sweep takes while this process lives."""
    while True:  # a sweep may take it before it is locked
        hidden = os.path.join(folder, f".rowband-{os.urandom(8).hex()}.tmp")
        os.mkdir(hidden)
        try:
            try:
                descriptor = _open_lock(hidden)
            except FileNotFoundError:
                continue
            with open(descriptor, "rb"):
                with contextlib.suppress(OSError):  # where nothing locks, nothing is swept
                    system.lock(descriptor, wait=True)
                if os.fstat(descriptor).st_nlink:
                    yield hidden
                    return
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


def _exchange(new: str, old: str) -> None:
    """Swap two folders: in one step where the system can, and otherwise in three."""
    if system.exchange(new, old):
        return
    aside = f"{old}.{os.urandom(4).hex()}.old"  # where no sweep takes it
    try:
        os.rename(old, aside)
        os.rename(new, old)
    finally:
        if os.path.exists(aside):
            os.rename(aside, new if os.path.exists(old) else old)


def existing_folder(path: str) -> str:
    """That in which a path would be written."""
    if not os.path.isdir(folder := os.path.dirname(os.path.realpath(path))):
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {folder}")
    return folder


def check_replaceable(path: str, is_zarr: bool) -> None:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only")
    if not is_zarr and not stat.S_ISREG(mode):
        raise GeometryError(f"{path} is a folder, a pipe or a device; name a file")
    if is_zarr and not (stat.S_ISDIR(mode) and (not os.listdir(path) or is_one_image(path))):
        raise GeometryError(f"{path} exists and is not just one zarr image, so it is not replaced")


class Staged:
    """Write `unnamed()` or `temporary`, then `commit`. Leaving the block removes what is left."""

    def __init__(self, path: str, is_zarr: bool = False) -> None:
        self.path, self.target = path, os.path.realpath(path)
        folder = self.folder = existing_folder(path)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(f"{path} cannot be written: the folder {folder} is read-only")
        check_replaceable(path, is_zarr)
        self._held = contextlib.ExitStack()
        self._temporary: str | None = None
        self._file: IO[bytes] | None = None
        _sweep(folder)

    @property
    def temporary(self) -> str:
        """For a writer that needs a path. Nothing is there yet."""
        if self._temporary is None:
            hidden = self._held.enter_context(hidden_folder(self.folder))
            self._temporary = os.path.join(hidden, "output")
        return self._temporary

    def unnamed(self) -> IO[bytes]:
        """An empty file to read and write, which is closed with the block."""
        try:
            descriptor = system.open_unnamed(self.folder)
        except OSError:  # not every file system has such files
            descriptor = os.open(self.temporary, os.O_RDWR | os.O_CREAT, 0o666)
        self._file = open(descriptor, "r+b")  # noqa: SIM115
        return self._file

    def __getstate__(self) -> dict[str, Any]:
        """A cluster's workers write through copies, which own nothing."""
        return vars(self) | {"_held": contextlib.ExitStack(), "_file": None}

    def __enter__(self) -> "Staged":
        return self

    def __exit__(self, *_: object) -> None:
        # Closing writes what is buffered, which fails again on a full disk.
        with self._held, contextlib.suppress(OSError):
            if self._file:
                self._file.close()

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
        with self.writing(), contextlib.ExitStack() as opened:
            if self._file:
                self._file.flush()
                descriptor = self._file.fileno()
            elif os.path.isdir(self.temporary):
                return
            else:
                opened.callback(os.close, descriptor := os.open(self.temporary, os.O_RDWR))
            os.fsync(descriptor)

    def _name_file(self, file: IO[bytes]) -> None:
        file.flush()
        if not os.path.exists(self.temporary):
            system.name_file(file.fileno(), self.temporary)
        file.close()

    def _take_place(self) -> None:
        try:
            if os.path.isdir(self.target) and os.path.isdir(self.temporary):
                _exchange(self.temporary, self.target)
            else:
                system.replace(self.temporary, self.target)
        except PermissionError as error:  # as when a viewer has opened the old file meanwhile
            stem, suffix = split_suffix(self.target)
            os.rename(self.temporary, kept := f"{stem}.{os.urandom(2).hex()}{suffix}")
            reason = f"cannot be replaced ({error.strerror}), so the result is in {kept}"
            raise PermissionError(error.errno, reason) from error

    def commit(self, sidecars: Mapping[str, str | None] = MappingProxyType({})) -> None:
        """`sidecars` has the text of each file beside it; None for one that goes with an old file.

        All are written before anything is replaced.
        """
        with self.writing(), contextlib.ExitStack() as stack:
            if self._file:
                self._name_file(self._file)
            beside = []
            for name, text in sidecars.items():
                if text is not None:
                    beside.append(stack.enter_context(Staged(name)))
                    Path(beside[-1].temporary).write_text(text, "utf-8")
            if replaces := os.path.exists(self.target):
                with contextlib.suppress(OSError):  # not every file system has modes
                    shutil.copymode(self.target, self.temporary)
            self._take_place()
            for each in beside:
                each.commit()
            for name, text in sidecars.items():
                if text is None and replaces:
                    Path(name).unlink(missing_ok=True)
