"""How a command ends badly: wrong usage, an error as one line, or a signal."""

import argparse
import contextlib
import re
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, TypeAlias

from rowband.machine.errors import RowbandError
from rowband.machine.system import system
from rowband.planner.wording import printable

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"


class UsageError(RowbandError, ValueError):
    """Arguments that are wrong whatever the files hold."""


class Stopped(BaseException):
    """A signal that asks the process to end, raised so that unfinished files are removed."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Otherwise values such as -1e3 and -0.5,0,1 are taken for unknown options.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


def _stop(number: int, _frame: object) -> NoReturn:
    raise Stopped(number)


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """A signal that is ignored, as under nohup, or that has a handler already, is left alone."""
    numbers = [signal.Signals[name] for name in system.stop_signals]
    numbers = [n for n in numbers if signal.getsignal(n) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, _stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def one_line(text: str) -> str:
    return printable(" ".join(line.strip() for line in text.splitlines() if line.strip()))


def describe(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, MemoryError) and not isinstance(error, RowbandError):
        text = f"out of memory. {text}"
    elif not isinstance(error, RowbandError | OSError | ImportError | ValueError | TypeError):
        text = f"{type(error).__name__}: {text} (ROWBAND_TRACEBACK=1 shows where)"
    return one_line(text)
