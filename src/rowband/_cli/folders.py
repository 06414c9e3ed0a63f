"""`rowband run` on one input, or on many."""

import argparse
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from rowband._cli.estimates import Estimate
from rowband._cli.failures import UsageError, describe, one_line
from rowband._cli.job import Job, Order, Spread, opened_job
from rowband._cli.levels import WITHOUT_FLOATS
from rowband._cli.listing import found_inputs, is_folder, is_writable, result_names
from rowband._cli.models import Loaded, load_model
from rowband._cli.opening import further_paths, output_paths
from rowband._cli.patches import first_model
from rowband._cli.pictures import LOSSY, check_format
from rowband._cli.progress import Console, is_shown
from rowband._cli.settings import Settings, settings_of
from rowband._io.staging import existing_folder
from rowband.io import format_of
from rowband.machine.documents import identity
from rowband.machine.errors import GeometryError
from rowband.machine.system import system
from rowband.planner.wording import format_seconds

# Runs a job, or only counts it. It returns a description of the outputs.
Action: TypeAlias = Callable[[Job, Console], str]


def _names_folder(path: str) -> bool:
    return not is_writable(path) and (path.endswith((os.sep, "/")) or os.path.isdir(path))


def _targets(
    order: Order, names: Sequence[str], folders: Mapping[str, str]
) -> list[dict[str, str]]:
    """Of each input. The folder of --scores is the last."""
    options, finishing, columns = order.options, order.settings.finishing, []
    for place, folder in enumerate(folders.values(), 1):
        unfit: Sequence[str] = LOSSY if finishing.decides and not options.format else ()
        instead = ".png"
        is_probable = finishing.activation and not (finishing.decides or options.depth)
        if (finishing.keeps_scores and place == len(folders)) or (
            is_probable and not options.format
        ):
            unfit, instead = WITHOUT_FLOATS, ".tif"
        results = result_names(names, options.format, unfit, instead)
        columns.append([os.path.join(folder, name) for name in results])
    return [dict(zip(folders, row, strict=True)) for row in zip(*columns, strict=True)]


def _run_many(
    order: Order, folders: Mapping[str, str], act: Action, console: Console
) -> tuple[str, int]:
    """Returns what was done, and how many inputs failed."""
    options = order.options
    sources = found_inputs(options.inputs, list(folders.values()), options.recursive, console)
    _, further = further_paths(options, [port.name for port in order.models[0].model.get_inputs()])
    inputs, taken = set(map(identity, (*sources, *further.values()))), dict[str, str]()
    jobs, skipped, failed, written = dict[str, dict[str, str]](), 0, 0, 0
    for source, targets in zip(sources, _targets(order, [*sources.values()], folders), strict=True):
        wanted = {
            k: path for k, path in targets.items() if options.overwrite or not os.path.exists(path)
        }
        if clashes := [path for path in targets.values() if identity(path) in inputs]:
            problem = f"its result would replace the input {clashes[0]}; name another folder"
        elif others := {taken.setdefault(path, source) for path in targets.values()} - {source}:
            problem = f"its result would have the same name as that of {min(others)}"
        else:
            jobs |= {source: wanted} if wanted else {}
            skipped += not wanted
            continue
        failed += 1
        console.say("error", f"{source}: {problem}")
    for folder in () if options.dry_run else folders.values():
        os.makedirs(folder, exist_ok=True)
    with console.open(len(jobs)):
        for source, targets in jobs.items():
            try:
                for path in () if options.dry_run else targets.values():
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                with opened_job(order, [source], targets) as job:
                    act(job, console)
                written += 1
            except Exception as error:
                if os.environ.get("ROWBAND_TRACEBACK"):
                    raise
                text, failed = describe(error), failed + 1
                console.say("error", text if one_line(source) in text else f"{source}: {text}")
            console.finish_file()
    done = f"{written} of {len(sources)} results to {', '.join(folders.values())}"
    notes = [f"skipped {skipped} that exist (--overwrite redoes them)"] * bool(skipped)
    return "; ".join([done, *notes, *[f"{failed} failed"] * bool(failed)]), failed


def _run_one(order: Order, targets: Mapping[str, str], act: Action, console: Console) -> str:
    for path in targets.values():
        existing_folder(path)
    with console.open(1), opened_job(order, order.options.inputs, targets) as job:
        written = act(job, console)
        console.finish_file()
    return written


def _is_many(options: argparse.Namespace, settings: Settings) -> bool:
    """Whether the results go into folders. It refuses what suits neither way."""
    first = options.inputs[0]
    into_folder = any(map(_names_folder, options.outputs))
    if options.stack and (into_folder or any(map(is_folder, options.inputs))):
        raise UsageError("--stack takes a file for each band, and -o names one file")
    many = into_folder or is_folder(first) or (len(options.inputs) > 1 and not options.stack)
    if options.format and not many:
        raise UsageError("--format is for a folder of results, such as -o done/")
    for text in [f"result.{options.format}"] * bool(options.format) if many else options.outputs:
        check_format(text, settings.rendering)
    if options.scores is not None and not many:
        check_format(options.scores)
        if format_of(options.scores) in WITHOUT_FLOATS:
            raise UsageError(f"--scores {options.scores} cannot hold floats; write .tif or .npy")
    return many


def _check_folders(first: str, paths: Sequence[str]) -> None:
    for path in paths:
        if os.path.isfile(path) or (is_writable(path) and not is_folder(path)):
            if is_folder(first):
                raise GeometryError(
                    f"{first} is a folder, so the results must name one, not {path}"
                )
            raise UsageError(
                f"there are several inputs, so the results go into a folder, and not {path}; if "
                "they are the bands of one image, give --stack"
            )


def _load_models(options: argparse.Namespace) -> list[Loaded]:
    may_write = not options.dry_run
    models = [first_model(options, may_write), *(load_model(p, may_write) for p in options.then)]
    for earlier, later in itertools.pairwise(models):
        if len(earlier.model.get_outputs()) > 1 or len(later.model.get_inputs()) > 1:
            raise UsageError(
                f"--then needs {earlier.path} to have one output, and {later.path} one input"
            )
    return models


def run(options: argparse.Namespace, spread: Spread | None) -> int:
    options.inputs = system.expanded(options.inputs)
    start, settings = time.perf_counter(), settings_of(options)
    many, models = _is_many(options, settings), _load_models(options)
    targets = output_paths(options, [port.name for port in models[-1].model.get_outputs()])
    order = Order(models, options, settings, spread, options.overwrite and not many)
    estimate, failed = Estimate(), 0
    act = estimate.add if options.dry_run else Job.run
    # Without a limit, nothing need stream. But a dry run tells of all that takes memory.
    console = Console(is_shown(options), options.memory_limit is not None or options.dry_run)
    if many:
        _check_folders(options.inputs[0], list(targets.values()))
        written, failed = _run_many(order, targets, act, console)
    else:
        written = _run_one(order, targets, act, console)
    if options.dry_run:
        print(*map(one_line, [f"would write {written}", *estimate.lines()]), sep="\n")
    elif not options.quiet:
        seconds = format_seconds(time.perf_counter() - start)
        print(one_line(f"wrote {written}{',' * many} in {seconds}"))
    return int(failed > 0)
