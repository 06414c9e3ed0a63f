"""The `rowband` command.

Each subcommand is a module with `add_parser(subparsers)`, whose parser sets `handler` to a function
of the parsed options. A handler fails by raising; this module turns that into a line and a status.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

import rowband
from rowband._cli.failures import Parser, Stopped, UsageError, describe, stop_on_signals
from rowband.machine.system import system

_FAILED, _MISUSED, _SIGNALLED = 1, 2, 128
_SIGPIPE = 13


def _parser() -> argparse.ArgumentParser:
    # Loading the kernels can fail, as for a bad ROWBAND_ISA, which `main` must be there to report.
    from rowband._cli import calibrate, convert, decode, machine, plan, run

    parser = Parser(
        prog="rowband",
        description="Run ONNX models on the CPU, band by band: exact, fast and within a memory "
        "limit.",
        epilog="'rowband COMMAND --help' describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"rowband {rowband.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, plan, convert, decode, machine, calibrate):
        command.add_parser(subparsers)
    return parser


def _fail(message: str, status: int) -> int:
    print(f"rowband: {message}", file=sys.stderr)
    return status


def _dispatch(argv: Sequence[str] | None) -> int:
    try:
        options = _parser().parse_args(argv)
    except SystemExit as done:  # --help or --version
        return int(done.code or 0)
    if argv is None and getattr(options, "memory_limit", None):  # the process is the command's own
        system.return_freed_memory()
    with stop_on_signals():
        return int(options.handler(options) or 0)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that its encoding lacks
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python's own flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + _SIGPIPE
    except KeyboardInterrupt:
        return _fail("interrupted", _SIGNALLED + signal.SIGINT)
    except Stopped as stop:
        return _fail(f"stopped by {stop.signal.name}", _SIGNALLED + stop.signal)
    except Exception as error:
        if os.environ.get("ROWBAND_TRACEBACK"):
            raise
        status = _MISUSED if isinstance(error, UsageError) else _FAILED
        return _fail(f"error: {describe(error)}", status)
    return status
