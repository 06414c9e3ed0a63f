"""What the calling thread does while a long run pauses: report progress and release file pages."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from rowband._calls.arrays import mapping_of
from rowband.engine._files import drop_pages

Progress: TypeAlias = Callable[[int, int], object]

_LARGE_MAPPING_BYTES = 16 << 20


def _shared_mappings(arrays: Sequence[Any]) -> list[mmap.mmap]:
    """Large file mappings whose pages can be dropped without loss. Copy-on-write ones cannot."""
    mappings: list[Any] = [mapping_of(array) for array in arrays]
    return [
        mapping.base
        for mapping in mappings
        if mapping is not None
        and mapping.mode != "c"
        and mapping.nbytes >= _LARGE_MAPPING_BYTES
        and isinstance(mapping.base, mmap.mmap)
    ]


class Watcher:
    def __init__(self, pixels: int, arrays: Sequence[Any], progress: Progress | None) -> None:
        self._progress, self._mappings = progress, _shared_mappings(arrays)
        self._total, self._reported = pixels, -1

    @property
    def on_pause(self) -> Callable[[int], None] | None:
        return self._pause if self._progress is not None or self._mappings else None

    def _pause(self, done: int) -> None:
        for mapping in self._mappings:
            drop_pages(mapping)
        if self._progress is not None and done > self._reported:
            self._reported = done
            self._progress(done, self._total)

    def finish(self) -> None:
        self._pause(self._total)
