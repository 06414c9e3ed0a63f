"""The files that a command reads: no output may take their place, and none may change meanwhile."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rowband._cli.failures import UsageError
from rowband.machine.documents import identity
from rowband.machine.system import system


def check_not_held(paths: Iterable[str]) -> None:
    """Before the command opens anything itself."""
    for path in filter(os.path.isfile, paths):
        if system.is_held(path):
            raise PermissionError(
                f"{path} is open in a program, so it cannot be replaced; close it"
            )


def check_spared(written: Iterable[str], read: Iterable[str], advice: str) -> None:
    """Of paths that may be written or removed. A folder, such as a zarr, goes with all in it."""
    sources = list(read)
    identities = {identity(source): source for source in sources}
    for path in written:
        if source := identities.get(identity(path)):
            raise UsageError(f"writing {path} would replace {source}, which is read; {advice}")
        check_not_nested(path, sources)


def check_not_nested(path: str, others: Iterable[str]) -> None:
    own = os.path.realpath(path)
    for other in others:
        place = os.path.realpath(other)
        if own.startswith(place + os.sep) or place.startswith(own + os.sep):
            raise UsageError(f"{path} holds, or lies inside, {other}; name another place")


def _statuses(path: str) -> Iterator[os.stat_result]:
    yield os.stat(path)
    for folder, inner, names in os.walk(path):
        yield from (os.stat(os.path.join(folder, name)) for name in (*inner, *names))


class _State(NamedTuple):
    """Sums of hashes, over a file or all that a folder holds."""

    content: int
    changed: int  # the one time that a writer cannot set back
    access: int  # which moves that time too


def _state(path: str) -> _State | None:
    content = changed = access = 0
    try:
        for each in _statuses(path):
            content += hash((each.st_ino, each.st_size, each.st_mtime_ns))
            changed += hash((each.st_ino, each.st_ctime_ns))
            access += hash((each.st_ino, each.st_mode, each.st_nlink, each.st_uid, each.st_gid))
    except OSError:
        return None
    return _State(content, changed, access)


class Watch:
    """A result is read by parts, so that of a file which changes belongs to neither version."""

    def __init__(self) -> None:
        self._states: dict[str, _State | None] = {}

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """A file that seemed damaged may only have been cut short meanwhile."""
        if isinstance(error, Exception):
            self.check()

    def add(self, paths: Iterable[str]) -> None:
        for path in paths:
            if (key := os.path.abspath(path)) not in self._states:
                self._states[key] = _state(key)

    def check(self) -> None:
        for path, before in self._states.items():
            if before is None or (now := _state(path)) == before:
                continue
            if now is None or now.content != before.content or now.access == before.access:
                raise OSError(f"{path} changed while it was read, so nothing is written; run again")
