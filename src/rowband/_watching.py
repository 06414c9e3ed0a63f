"""What the calling thread does while a long run pauses: report progress and release file pages."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from typing import Any

from rowband._arrays import mapping_of
from rowband.planner.plan import Plan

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
    def __init__(
        self, plan: Plan, arrays: Sequence[Any], progress: Callable[[int, int], object] | None
    ) -> None:
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of (done, total), not {progress!r}")
        self._progress, self._mappings = progress, _shared_mappings(arrays)
        pixels = sum(stage.extent[0] * stage.extent[1] for stage in plan._schedule.stages)
        self._total, self._reported = plan._request.images * pixels, -1

    @property
    def on_pause(self) -> Callable[[int], None] | None:
        return self._pause if self._progress is not None or self._mappings else None

    def _pause(self, done: int) -> None:
        for mapping in self._mappings:
            # The pages stay in the file cache, but leave this process's resident memory.
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_DONTNEED)
        if self._progress is not None and done > self._reported:
            self._reported = done
            self._progress(done, self._total)

    def finish(self) -> None:
        self._pause(self._total)
