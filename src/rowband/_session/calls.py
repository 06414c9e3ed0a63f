"""A model bound to one size, and the few such calls that a session keeps."""

import math
from collections.abc import Hashable
from typing import Any

from rowband._calls.allocation import check_memory, is_large, spare_holders
from rowband._calls.arrays import as_output, check_apart
from rowband._calls.requests import Options, limit_bytes
from rowband._session.runner import Runner, Shortcut
from rowband._session.sized import Sized
from rowband.machine.caching import LRU
from rowband.planner.plan import Plan
from rowband.planner.sizes import table_bytes

_CALL_SECONDS = 10e-6  # about what a call costs when it cannot take a shortcut

_KEPT_BYTES = 1 << 20  # of all the calls before the last
ENTRY_BYTES = 8 << 10  # about what any takes, beside its programs and tables
_MOST_ENTRIES, _MOST_SHORTCUTS = 1024, 8


class Call:
    """At one size, under one set of conditions. It is checked, and only then given its runner."""

    def __init__(self, sized: Sized, plan: Plan, repaying_seconds: float) -> None:
        """`repaying_seconds` are what its runs must take to repay a search, if it had none."""
        self._shapes, self._limit = list(plan.output_shapes.values()), plan.memory_limit
        self._workspace_bytes, self._output_bytes = plan.workspace_bytes, plan.output_bytes
        self._table_bytes = table_bytes(sized.slots)
        self.is_small = not is_large(self._workspace_bytes + self._output_bytes)
        # It is planned again when it has run so often, or the room on the disk no longer suits.
        self._runs_left = repaying_seconds / (plan.predicted_seconds + _CALL_SECONDS) or math.inf
        self._disk_plan = plan if plan._under.scratch and plan._minds_disk else None

    def start(self, runner: Runner) -> None:
        self.runner = runner
        self.size_bytes = ENTRY_BYTES + self._table_bytes + runner.size_bytes

    def is_due(self, options: Options) -> bool:
        """For a search, as it is about to run again."""
        self._runs_left -= 1
        if self._disk_plan is None or options.plan is not None:
            return self._runs_left <= 0
        return not self._disk_plan._suits_disk(options.conditions().scratch_room)

    @property
    def shortcut(self) -> Shortcut | None:
        is_light = self.is_small and self._table_bytes < ENTRY_BYTES
        return self.runner.shortcut if is_light and self._runs_left == math.inf else None

    def checked(self, arrays: list[Any], outs: list[Any], options: Options) -> list[Any]:
        """The arrays of `out`."""
        outs = [
            as_output(out, "out", shape) for out, shape in zip(outs, self._shapes, strict=False)
        ]
        check_apart(arrays, outs)
        if options.progress is not None and not callable(options.progress):
            raise TypeError(
                f"progress must be a function of (done, total), not {options.progress!r}"
            )
        if not self.is_small:
            advice = "set a memory_limit" if outs else "pass a memmap or a zarr array as out"
            needed = self._workspace_bytes + self._output_bytes * (not outs)
            shape = tuple(self._shapes) if self._shapes[1:] else self._shapes[0]
            check_memory(needed, f"the output {shape} and the workspace", advice)
        return outs

    def run_watched(self, arrays: list[Any], outs: list[Any], options: Options) -> list[Any]:
        limit = min(self._limit, limit_bytes(options.memory_limit) or self._limit)
        return self.runner.run_watched(arrays, outs, options.progress, limit, options.rectangles)


class Calls:
    """The last call, with whatever lies on its way past forks, and as many before it as take
    little memory. Any number of threads may use it at once."""

    def __init__(self) -> None:
        self._kept = LRU[Hashable, Any](_MOST_ENTRIES)
        self.find, self.clear = self._kept.find, self._kept.clear
        self.shortcuts = LRU[Hashable, Shortcut](_MOST_SHORTCUTS)

    def make_room(self, passed: int) -> None:
        """Before a new entry is made, for a call that has `passed` so many."""
        entries = list(self._kept.items())
        del entries[max(len(entries) - passed, 0) :]
        room = _KEPT_BYTES
        for key, entry in reversed(entries):
            if (room := room - entry.size_bytes) < 0:
                self._kept.pop(key, None)

    def keep(self, key: Hashable, entry: Any) -> None:
        self._kept.keep(key, entry)
        if entry.size_bytes > _KEPT_BYTES:
            spare_holders.add(self)
