"""`rowband decode`: the distinct problems in an MIOpen log, with plans and replays."""

import argparse
import contextlib
import json
import math
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any

import rowband
from rowband import miopen
from rowband._calls.arguments import whole
from rowband._calls.requests import limit_bytes, thread_ceiling
from rowband._cli.failures import Subparsers, UsageError, describe
from rowband.machine.errors import FormatError, GeometryError, RowbandError
from rowband.machine.sizes import format_bytes
from rowband.planner.wording import count, format_seconds, printable

# Beyond these, malformed parts are only counted and notes are dropped, so memory stays flat.
_MOST_ERRORS = 1000
_MOST_NOTES = 8

_INDENT = " " * 18


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "decode",
        help="list, plan and replay the problems in an MIOpen log",
        description="List the distinct convolutions and recurrent layers in an MIOpen log, with "
        "their counts and MIOpenDriver commands.",
        epilog=f"A line may have {miopen.MAX_LINE_LENGTH:,} characters, and a sequence "
        f"{miopen.MAX_SEQUENCE_LENGTH:,} steps. The status is 1 if the log has no problem in it, "
        "or a plan or a replay is refused.",
    )
    parser.add_argument("log", metavar="LOG", help="the log, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--plan", action="store_true", help="add rowband's dry run of each problem")
    parser.add_argument(
        "--run", action="store_true", help="replay each problem on random float32 data, and time it"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="use at most this many threads")
    parser.add_argument("--memory-limit", metavar="SIZE", help="cap the workspace, as in 256MiB")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the data (default 0)")
    parser.set_defaults(handler=_decode)


@dataclass
class _Entry:
    """The calls of one distinct problem, and what became of it."""

    problem: miopen.Problem
    calls: int = 0
    queries: int = 0
    notes: dict[str, None] = field(default_factory=dict)
    dry_run: miopen.DryRun | None = None
    replay: miopen.Replay | None = None
    refusal: str | None = None

    def add(self, problem: miopen.Problem) -> None:
        self.calls += 1
        self.queries += problem.is_query
        # Size queries come first, but only the call itself shows the bytes that it was given.
        if self.problem.logged_bytes == miopen.Sizes() != problem.logged_bytes:
            self.problem = replace(self.problem, logged_bytes=problem.logged_bytes)
        ignored = [f"ignored: {' '.join(problem.ignored_flags)}"] * bool(problem.ignored_flags)
        if len(self.notes) < _MOST_NOTES:
            self.notes.update(dict.fromkeys((*problem.notes, *ignored)))

    def try_out(self, options: argparse.Namespace) -> None:
        settings = self.problem, options.threads, options.memory_limit
        try:
            if options.plan or options.run:
                self.dry_run = miopen.plan(*settings)
            if options.run:
                self.replay = miopen.replay(*settings, options.seed)
        except (RowbandError, MemoryError) as error:
            self.refusal = describe(error)
        # Buffers kept for reuse would count against the next problem's capacity check.
        rowband.release_memory()

    def to_dict(self) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "count": self.calls,
            "queries": self.queries,
            "line": self.problem.line,
        }
        entry |= {**self.problem.to_dict(), "notes": list(self.notes)}
        outcomes = {
            "rowband_bytes": self.dry_run and self.dry_run.sizes._asdict(),
            "plan": self.dry_run and self.dry_run.to_dict(),
            "run": self.replay and self.replay.to_dict(),
            "refused": self.refusal,
        }
        return entry | {name: value for name, value in outcomes.items() if value}


@dataclass
class _Tally:
    entries: dict[object, _Entry] = field(default_factory=dict)
    errors: list[miopen.LogError] = field(default_factory=list)
    error_count: int = 0

    def add(self, item: miopen.Problem | miopen.LogError) -> None:
        if isinstance(item, miopen.LogError):
            self.error_count += 1
            if self.error_count <= _MOST_ERRORS:
                self.errors.append(item)
                print(f"rowband: warning: {item}", file=sys.stderr)
            return
        key = item, item.contradictions
        if (entry := self.entries.get(key)) is None:
            entry = self.entries[key] = _Entry(item)
        entry.add(item)

    def in_order(self, options: argparse.Namespace) -> Iterator[_Entry]:
        """Each entry, planned and replayed only when it is asked for, so output keeps pace."""
        for entry in sorted(self.entries.values(), key=lambda entry: entry.problem.line):
            entry.try_out(options)
            yield entry
            entry.dry_run = None


def _sizes(label: str, sizes: miopen.Sizes) -> Iterator[str]:
    # The exact counts are what one looks for in the log.
    known = [
        f"{name} {format_bytes(size)}" + f" ({size})" * (size >= 1024)
        for name, size in sizes._asdict().items()
        if size
    ]
    if known:
        yield f"{label + ':':8} {', '.join(known)}"


def _details(entry: _Entry, options: argparse.Namespace) -> Iterator[str]:
    problem = entry.problem
    queries = f"; {entry.queries} of the calls only query or search" * bool(entry.queries)
    yield f"{problem}; {problem.dtype or 'type unknown'}; {', '.join(problem.passes)}{queries}"
    yield from (f"contradiction: {text}" for text in problem.contradictions)
    yield from (f"note:    {text}" for text in entry.notes)
    yield from _sizes("logged", problem.logged_bytes)
    yield from _sizes("MIOpen", problem.completed().miopen_bytes)
    if entry.dry_run:
        yield from _sizes("rowband", entry.dry_run.sizes)
        predicted = format_seconds(entry.dry_run.plan.predicted_seconds)
        total = format_bytes(entry.dry_run.total_bytes)
        yield f"plan:    {predicted} predicted; a replay holds up to {total}"
        if options.plan:
            yield textwrap.indent(str(entry.dry_run.plan), " " * 9)
    if entry.replay:
        times = (f"{name} {format_seconds(time)}" for name, time in entry.replay.seconds.items())
        yield f"run:     {', '.join(times)} (float32, best of {entry.replay.rounds})"
    if entry.refusal:
        yield f"refused: {entry.refusal}"


def _print_table(tally: _Tally, options: argparse.Namespace) -> None:
    print(f"{'count':>7} {'line':>8}  problem")
    for entry in tally.in_order(options):
        print(f"{entry.calls:7} {entry.problem.line:8}  {entry.problem.driver_command()}")
        print(textwrap.indent("\n".join(_details(entry, options)), _INDENT), flush=True)
    calls = sum(entry.calls for entry in tally.entries.values())
    skipped = f"; {count(tally.error_count, 'malformed part')} skipped" * bool(tally.error_count)
    print(f"{count(calls, 'call')}, {count(len(tally.entries), 'distinct problem')}{skipped}")


def _print_json(tally: _Tally, options: argparse.Namespace) -> None:
    """A problem to a line: their batch lists, all at once, could be far larger than the log."""
    print('{"problems": [', end="")
    for index, entry in enumerate(tally.in_order(options)):
        print("," * bool(index), json.dumps(entry.to_dict()), sep="\n", end="", flush=True)
    errors = [{"line": error.line, "reason": error.reason} for error in tally.errors]
    print(f'\n], "error_count": {tally.error_count}, "errors": {json.dumps(errors)}}}')


def _open(path: str) -> contextlib.AbstractContextManager[IO[Any]]:
    if path == "-":
        return contextlib.nullcontext(getattr(sys.stdin, "buffer", sys.stdin))
    return open(path, "rb")


def _check_options(options: argparse.Namespace) -> None:
    try:
        thread_ceiling(options.threads)
        limit_bytes(options.memory_limit)
        whole(options.seed, "seed", 0, math.inf)
    except GeometryError as error:
        raise UsageError(str(error)) from None


def _decode(options: argparse.Namespace) -> None:
    _check_options(options)
    tally = _Tally()
    with _open(options.log) as log:
        for item in miopen.scan(log):
            tally.add(item)
    if (unlisted := tally.error_count - _MOST_ERRORS) > 0:
        print(f"rowband: warning: {count(unlisted, 'more malformed part')}", file=sys.stderr)
    if options.json:
        _print_json(tally, options)
    elif tally.entries:
        _print_table(tally, options)
    if not tally.entries:
        name = "standard input" if options.log == "-" else printable(options.log)
        advice = "MIOPEN_ENABLE_LOGGING_CMD=1 makes MIOpen log its convolutions and RNNs on stderr"
        if tally.error_count:
            advice = f"{count(tally.error_count, 'malformed part')} skipped"
        raise FormatError(f"no MIOpen problem found in {name}; {advice}")
    if refused := [entry for entry in tally.entries.values() if entry.refusal]:
        raise RowbandError(
            f"{len(refused)} of {count(len(tally.entries), 'problem')} refused; "
            f"line {refused[0].problem.line}: {refused[0].refusal}"
        )
