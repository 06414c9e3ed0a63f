"""`rowband run` on one file, or on many: which inputs there are, and where each result goes."""

import argparse
import collections
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rowband._cli.failures import UsageError, describe, one_line
from rowband._cli.guards import identity
from rowband._cli.job import Spread, input_paths, output_paths, run_one, settings
from rowband._cli.models import load_model
from rowband._cli.pictures import LOSSY, check_format
from rowband._cli.progress import Console, is_shown
from rowband._io.zarrs import is_zarr
from rowband.io import format_of
from rowband.machine.errors import GeometryError
from rowband.planner.report.text import format_seconds

# The suffixes in a folder that can only be read, and what they become.
_READ_ONLY = dict.fromkeys((".bmp", ".gif", ".heic", ".heif", ".hif", ".apng"), ".png")
_READ_ONLY |= dict.fromkeys((".jpe", ".jfif"), ".jpg")
_READ_ONLY |= dict.fromkeys((".svs", ".ndpi", ".scn", ".btf", ".tf8", ".qptiff", ".gtiff"), ".tif")


def _is_writable(name: str) -> bool:
    try:
        return bool(format_of(name))
    except GeometryError:
        return False


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not is_zarr(path)


def _names_folder(path: str) -> bool:
    return not _is_writable(path) and (path.endswith(os.sep) or os.path.isdir(path))


def _listed(folder: str, outputs: Sequence[str], console: Console) -> list[str]:
    """The images directly in a folder. Hidden files, sidecars and the like are passed over."""
    paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name[0] != "."]
    inner = [p for p in paths if _is_folder(p) and os.path.realpath(p) not in outputs]
    if inner:
        console.say("warning", f"the folders inside {folder}, such as {inner[0]}, are left out")
    return [
        path
        for path in paths
        if not _is_folder(path)
        and (_is_writable(path) or os.path.splitext(path)[1].lower() in _READ_ONLY)
    ]


def _result_names(sources: Sequence[str], wanted: str | None, lossless: bool) -> list[str]:
    """Where a.jpg and a.png would both give a.webp, they give a.jpg.webp and a.png.webp."""
    named = []
    for name in (os.path.basename(source.rstrip(os.sep)) for source in sources):
        stem, own = os.path.splitext(name)
        suffix = own if _is_writable(name) else _READ_ONLY.get(own.lower(), ".png")
        if wanted:
            stem, suffix = stem.removesuffix(".ome"), f".{wanted}"
        elif lossless and format_of(name + suffix) in LOSSY:
            suffix = ".png"
        named.append((name, stem + suffix, suffix))
    takers = collections.Counter(result.lower() for _, result in {each[:2] for each in named})
    return [
        result if takers[result.lower()] == 1 or name == result else name + suffix
        for name, result, suffix in named
    ]


def _run_many(
    model: Any, folders: Mapping[str, str], options: argparse.Namespace, spread: Spread | None
) -> tuple[str, int]:
    """Returns what was done, and how many inputs failed."""
    console, found = Console(is_shown(options)), dict[str, str]()
    places = [os.path.realpath(folder) for folder in folders.values()]
    for given in options.inputs:
        for path in _listed(given, places, console) if _is_folder(given) else [given]:
            found.setdefault(os.path.abspath(path), path)
    if not (sources := list(found.values())):
        raise GeometryError(f"there are no pictures or arrays in {', '.join(options.inputs)}")
    names = [port.name for port in model.get_inputs()]
    further = list(input_paths(options, "", names).values())[1:]
    inputs, taken = set(map(identity, (*sources, *further))), dict[str, str]()
    jobs, skipped, failed, written = {}, 0, 0, 0
    results = _result_names(sources, options.format, options.labels)
    for source, name in zip(sources, results, strict=True):
        targets = {key: os.path.join(folder, name) for key, folder in folders.items()}
        if clashes := [path for path in targets.values() if identity(path) in inputs]:
            problem = f"its result would replace the input {clashes[0]}; name another folder"
        elif taken.setdefault(name, source) != source:
            problem = f"its result would have the same name as that of {taken[name]}"
        elif options.overwrite or not all(map(os.path.exists, targets.values())):
            jobs[source] = {
                key: path
                for key, path in targets.items()
                if options.overwrite or not os.path.exists(path)
            }
            continue
        else:
            skipped += 1
            continue
        failed += 1
        console.say("error", f"{source}: {problem}")
    for folder in folders.values():
        os.makedirs(folder, exist_ok=True)
    with console.open(len(jobs), options.memory_limit is not None):
        for source, targets in jobs.items():
            try:
                paths = input_paths(options, source, names)
                run_one(model, paths, targets, options, console, spread)
                written += 1
            except Exception as error:
                if os.environ.get("ROWBAND_TRACEBACK"):
                    raise
                text, failed = describe(error), failed + 1
                console.say("error", text if one_line(source) in text else f"{source}: {text}")
            console.finish_file()
    done = f"{written} of {len(sources)} results to {', '.join(folders.values())}"
    notes = [f"skipped {skipped} that exist (--overwrite redoes them)"] * bool(skipped)
    return "; ".join([done, *notes, *[f"{failed} failed"] * bool(failed)]) + ",", failed


def run(options: argparse.Namespace, spread: Spread | None) -> int:
    start, (_, rendering) = time.perf_counter(), settings(options)
    first = options.inputs[0]
    many = len(options.inputs) > 1 or _is_folder(first) or any(map(_names_folder, options.outputs))
    if options.format and not many:
        raise UsageError("--format is for a folder of results, such as -o done/")
    for text in [f"result.{options.format}"] * bool(options.format) if many else options.outputs:
        check_format(text, rendering)
    model = load_model(options.model)
    targets = output_paths(options.outputs, [port.name for port in model.get_outputs()])
    if many:
        for path in targets.values():
            if os.path.isfile(path) or (_is_writable(path) and not _is_folder(path)):
                if _is_folder(first):
                    raise GeometryError(f"{first} is a folder, so -o must name one, and not {path}")
                raise UsageError(f"there are several inputs, so -o must name a folder, not {path}")
        written, failed = _run_many(model, targets, options, spread)
    else:
        sources = input_paths(options, first, [port.name for port in model.get_inputs()])
        console, failed = Console(is_shown(options)), 0
        with console.open(1, options.memory_limit is not None):
            written = run_one(model, sources, targets, options, console, spread)
            console.finish_file()
    if not options.quiet:
        print(one_line(f"wrote {written} in {format_seconds(time.perf_counter() - start)}"))
    return int(failed > 0)
