"""A progress bar on standard error."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int], None] | None

_REDRAW_SECONDS = 0.1
_WIDEST_BAR, _TEXT_WIDTH = 40, 32


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}"


@contextlib.contextmanager
def progress_bar(shown: bool) -> Iterator[Progress]:
    """Gives the function to call with (done, total), or None."""
    start, drawn = time.monotonic(), None
    width = max(min(_WIDEST_BAR, shutil.get_terminal_size().columns - _TEXT_WIDTH), 5)

    def draw(done: int, total: int) -> None:
        nonlocal drawn
        now, share = time.monotonic(), min(done / total, 1) if total else 1
        if drawn is not None and share < 1 and now - drawn < _REDRAW_SECONDS:
            return
        drawn, elapsed = now, now - start
        left = f", {_clock(elapsed / share - elapsed)} left" if 0 < share < 1 else ""
        bar = ("#" * int(share * width)).ljust(width, ".")
        times = f"{_clock(elapsed)}{left}"
        print(f"\r[{bar}] {int(100 * share):3}% {times:22}", end="", file=sys.stderr, flush=True)

    try:
        if shown:
            draw(0, 1)
        yield draw if shown else None
    finally:
        if shown:
            print(file=sys.stderr)
