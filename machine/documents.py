"""Versioned JSON files: machine profiles and cost configurations."""

import contextlib
import json
import os
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from rowband.machine.errors import FormatError
from rowband.machine.system import system

FilePath: TypeAlias = str | os.PathLike[str]

_MOST_BYTES = 1 << 20


def fields_of(
    document: object, kind: str, version: int, known: Collection[str], required: Collection[str]
) -> dict[str, Any]:
    """Check a document's kind, version and keys, and return the fields without the first two."""
    if not isinstance(document, Mapping) or document.get("format") != kind:
        raise FormatError(f'not a {kind} file: it lacks "format": "{kind}"')
    found = document.get("version")
    if isinstance(found, bool) or found != version:
        raise FormatError(
            f"{kind} version {found!r} is unknown; this release reads version {version}"
        )
    fields = {key: value for key, value in document.items() if key not in ("format", "version")}
    if unknown := [key for key in fields if key not in known]:
        raise FormatError(f"unknown {kind} fields {unknown}; the fields are {list(known)}")
    if missing := [key for key in required if key not in fields]:
        raise FormatError(f"missing {kind} fields {missing}")
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice")
    return fields


def read_document(path: FilePath) -> object:
    """UTF-8, UTF-16 and byte-order marks are all accepted."""
    with open(os.fspath(path), "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    try:
        if len(data) > _MOST_BYTES:
            raise ValueError("it is larger than 1 MiB")
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{os.fspath(path)} cannot be read as JSON: {error}") from error


def identity(path: FilePath) -> object:
    """What all spellings of a file, and all links to it, have in common."""
    with contextlib.suppress(OSError):
        if (status := os.stat(path)).st_ino:  # some drives number no files
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def check_writable(path: FilePath) -> None:
    """For work that should not begin if its result cannot be saved."""
    target = os.path.realpath(path)
    if os.path.isdir(target):
        raise IsADirectoryError(f"{target} is a folder; name a file")
    if not os.access(os.path.dirname(target), os.W_OK):
        raise OSError(f"{target} cannot be written: its folder is missing or read-only")


def write_text(path: FilePath, text: str) -> None:
    """Replace a file whole, so that a failed write leaves the old one."""
    target = os.path.realpath(path)
    temporary = f"{target}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary, "x", encoding="utf-8") as file:
            file.write(text)
        system.replace(temporary, target)
    finally:
        if os.path.exists(temporary):
            os.unlink(temporary)


def write_document(path: FilePath, document: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(document, indent=2) + "\n")
