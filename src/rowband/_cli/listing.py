"""The inputs in folders, and the name that each one's result takes."""

import collections
import os
from collections.abc import Iterator, Sequence

from rowband._cli.progress import Console
from rowband._io.suffixes import split_suffix
from rowband._io.zarrs import is_zarr
from rowband.io import READ_SUFFIXES, format_of
from rowband.machine.documents import identity
from rowband.machine.errors import GeometryError


def is_writable(name: str) -> bool:
    try:
        return bool(format_of(name))
    except GeometryError:
        return False


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not is_zarr(path)


def _listed(folder: str, seen: set[object], recursive: bool, console: Console) -> Iterator[str]:
    """Hidden files, sidecars and the like are passed over, as are the folders in `seen`."""
    paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name[0] != "."]
    seen.add(identity(folder))
    inner = dict.fromkeys(filter(is_folder, paths))
    for path in paths:
        is_image = is_writable(path) or os.path.splitext(path)[1].lower() in READ_SUFFIXES
        if is_image and path not in inner:
            yield path
    # A folder is found under its own name before any link to it.
    for path in sorted(inner, key=os.path.islink):
        if identity(path) in seen:
            continue
        if not recursive:
            left = f"the folders inside {folder}, such as {path}, are left out"
            console.say("warning", f"{left}; --recursive takes them")
            return
        yield from _listed(path, seen, recursive, console)


def found_inputs(
    given: Sequence[str], outputs: Sequence[str], recursive: bool, console: Console
) -> dict[str, str]:
    """Each input, with its path from the folder in which it was found."""
    found = dict[str, tuple[str, str]]()
    for each in given:
        if is_folder(each):
            paths = _listed(each, set(map(identity, outputs)), recursive, console)
            pairs = [(path, os.path.relpath(path, each)) for path in paths]
        else:
            pairs = [(each, os.path.basename(os.path.normpath(each)))]
        for pair in pairs:
            found.setdefault(os.path.abspath(pair[0]), pair)
    if not found:
        raise GeometryError(f"there are no pictures or arrays in {', '.join(given)}")
    return dict(found.values())


def result_names(
    names: Sequence[str], wanted: str | None, unfit: Sequence[str], instead: str
) -> list[str]:
    """`wanted` is the suffix that was asked for. A format that is `unfit` gives way to `instead`.

    Where a.jpg and a.png would both give a.webp, they give a.jpg.webp and a.png.webp.
    """
    named = []
    for name in names:
        stem, own = split_suffix(name)
        suffix = own if is_writable(name) else READ_SUFFIXES.get(own.lower(), ".png")
        if wanted:
            stem, suffix = stem.removesuffix(".ome"), f".{wanted}"
        if format_of(name + suffix) in unfit:
            suffix = instead
        named.append((name, stem + suffix, suffix))
    takers = collections.Counter(result.lower() for _, result in {each[:2] for each in named})
    return [
        result if takers[result.lower()] == 1 or name == result else name + suffix
        for name, result, suffix in named
    ]
