"""What the command says on standard error as it works: one progress bar, and warnings."""

import argparse
import contextlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from rowband._cli.failures import one_line
from rowband.io import ImageWarning, StreamingWarning
from rowband.machine.errors import import_extra

Progress: TypeAlias = Callable[[int, int], None] | None

_FORMAT = "{desc}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def is_shown(options: argparse.Namespace) -> bool:
    if options.progress is None:
        return sys.stderr.isatty() and not options.quiet and bool(importlib.util.find_spec("tqdm"))
    return bool(options.progress)


class Console:
    """The bar appears with the first work, so that a job which is refused shows none."""

    def __init__(self, shown: bool, tells_of_memory: bool) -> None:
        self._tells_of_memory = tells_of_memory
        self._bars = import_extra("tqdm", "tqdm", "a progress bar").tqdm if shown else None
        self._bar: Any = None
        self._files, self._finished, self._said = 1, 0, set[str]()

    def _draw(self, share: float) -> None:
        if self._bar is None:
            assert self._bars is not None
            self._bar = self._bars(total=self._files, bar_format=_FORMAT, smoothing=0, miniters=0)
        if self._files > 1:
            self._bar.set_description(f"{self._finished} of {self._files}", refresh=False)
        self._bar.update(min(self._finished + share, self._files) - self._bar.n)

    def progress(self) -> Progress:
        """The function that the next file's work calls with (done, total), if there is a bar."""
        if self._bars is None:
            return None
        self._draw(0)
        return lambda done, total: self._draw(min(done / total, 1) if total else 1)

    def finish_file(self) -> None:
        self._finished += 1
        if self._bar is not None:
            self._draw(0)

    def say(self, kind: str, text: str) -> None:
        line = f"rowband: {kind}: {one_line(text)}"
        if line not in self._said:
            self._said.add(line)
            (print if self._bar is None else self._bar.write)(line, file=sys.stderr)

    @contextlib.contextmanager
    def open(self, files: int) -> Iterator[None]:
        """Within this, Python's warnings become lines."""
        self._files = files
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL|rasterio|tifffile|zarr|affine")
            warnings.simplefilter("always", ImageWarning)
            warnings.simplefilter("always" if self._tells_of_memory else "ignore", StreamingWarning)
            warnings.showwarning = lambda message, *_, **__: self.say("warning", str(message))
            try:
                yield
            finally:
                if self._bar is not None:
                    self._bar.close()
