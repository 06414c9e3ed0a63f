"""How sliding windows share a memory limit between their network and their sums.

A cell has sums from its first window to its last. Those that do not fit go to the scratch file.
Without one the result is made in blocks, and a window that meets several runs for each.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rowband.machine.errors import CapacityError
from rowband.planner.plan import Plan
from rowband.planner.requests import Conditions
from rowband.planner.windows import Axis, Cut

PIECE_BYTES = 1 << 20  # that is weighed at a time, and so is still cached when it is added

# Threads that add take turns in Python, so few are of use, and only for this much of a window each.
_MOST_THREADS, _THREAD_BYTES = 4, 8 * PIECE_BYTES

_CELL_BYTES = 640  # of the objects that describe a cell
_WASTE = 16  # the allocator loses one part in so many

# A window's result that is smaller than this is always whole.
_LEAST_STREAMED_BYTES = 4 << 20

# What NumPy takes to weigh and add a value, in the price of one that is moved on its own; and what
# Python takes for a run of a network and for each cell of it, in the price of a call.
_ELEMENT_MOVES, _RUN_CALLS, _CELL_CALLS = 1.2, 20, 2


class Blending(NamedTuple):
    """All that the memory and the time follow from, beside the networks."""

    axes: Sequence[Axis]
    images: int
    channels: int
    flips: int
    fixed_bytes: int

    @property
    def window_bytes(self) -> int:
        return 4 * self.channels * math.prod(axis.span for axis in self.axes)

    @property
    def piece_bytes(self) -> int:
        """It is at least one channel of a row. Each thread that adds has one."""
        return max(PIECE_BYTES, 4 * math.prod(axis.span for axis in self.axes[1:]))

    @property
    def _pixel_bytes(self) -> int:
        return 4 * (self.channels + 1)  # with the sum of its weights

    @property
    def file_bytes(self) -> int:
        """A ring that is one window deep."""
        first, *others = self.axes
        rows = min(first.span, first.extent)
        return self._pixel_bytes * rows * math.prod(axis.extent for axis in others)

    def table_bytes(self, cuts: Sequence[Cut]) -> int:
        deep = min(self.axes[0].window_cells, cuts[0].most_cells) + 1
        return _CELL_BYTES * deep * math.prod(cut.most_cells for cut in cuts[1:])

    def sums_bytes(self, cuts: Sequence[Cut]) -> int:
        """The most that are live. Along each axis, what one window leaves for the next is held
        right across the later axes, and the rest of it only where those have live cells."""
        live = across = 1
        for axis, cut in zip(reversed(self.axes), reversed(cuts), strict=True):
            carry, span = min(axis.carry, cut.widest), min(axis.span, cut.widest)
            live, across = carry * across + (span - carry) * live, across * cut.widest
        return self._pixel_bytes * live

    def held_bytes(self, cuts: Sequence[Cut]) -> int:
        return (sums := self.sums_bytes(cuts)) + sums // _WASTE + self.table_bytes(cuts)


class WindowsPlan(NamedTuple):
    nets: Sequence[Plan]
    streams: bool  # whether a window's result comes in regions
    cuts: Sequence[Cut]
    sums_bytes: int  # the most that stay in memory
    file_bytes: int
    workspace_bytes: int
    threads: int  # that add
    predicted_seconds: float = 0.0

    @property
    def scratch_bytes(self) -> int:
        return self.file_bytes + max(net.scratch_bytes for net in self.nets)

    @property
    def windows(self) -> int:
        """That are run for each image."""
        return math.prod(cut.windows for cut in self.cuts)

    @property
    def blocks(self) -> int:
        return math.prod(len(cut.edges) - 1 for cut in self.cuts)


class _Search:
    def __init__(
        self, job: Blending, plan_nets: Callable[[Conditions, bool], list[Plan]], under: Conditions
    ) -> None:
        self.job, self.plan_nets, self.under = job, plan_nets, under
        self.whole = [axis.cut(axis.extent) for axis in job.axes]
        self.has_file = under.scratch is not None and job.file_bytes <= under.scratch_room
        self.least_bytes = job.table_bytes(self.whole)
        if not self.has_file:
            self.least_bytes = job.held_bytes([axis.cut(0) for axis in job.axes])
        self.needs: list[int] = []  # limits that would do, for a refusal

    def _beside(self, streams: bool) -> int:
        return self.job.fixed_bytes + self.job.window_bytes * (not streams)

    def _priced(self, plan: WindowsPlan) -> WindowsPlan:
        job, costs = self.job, self.under.costs
        cells = math.prod(axis.window_cells for axis in job.axes)
        adding = job.window_bytes / 4 * _ELEMENT_MOVES * costs.move_element / plan.threads
        adding += (_RUN_CALLS + _CELL_CALLS * cells) * costs.call
        if plan.file_bytes:
            stored = job.window_bytes * max(1 - plan.sums_bytes / job.sums_bytes(plan.cuts), 0)
            adding += stored * (costs.scratch_read_byte + costs.scratch_write_byte)
        each = sum(net.predicted_seconds + adding for net in plan.nets)
        return plan._replace(predicted_seconds=job.images * plan.windows * job.flips * each)

    def _around(self, nets: Sequence[Plan], streams: bool) -> WindowsPlan | None:
        """The sums have what these leave."""
        job, cuts = self.job, self.whole
        taken = self._beside(streams) + max(net.workspace_bytes for net in nets)
        room, file_bytes = self.under.limit_bytes - taken, 0
        if room < self.least_bytes:
            self.needs.append(taken + self.least_bytes)
            return None
        if job.held_bytes(cuts) > room and not self.has_file:
            every = itertools.product(*(axis.cuts() for axis in job.axes))
            fitting = (list(each) for each in every if job.held_bytes(each) <= room)
            cuts = min(fitting, key=lambda each: math.prod(cut.windows for cut in each))
        sums, held = job.sums_bytes(cuts), job.held_bytes(cuts)
        if held > room:
            sums = (room - self.least_bytes) * _WASTE // (_WASTE + 1)
            held, file_bytes = room, job.file_bytes
        useful = min(self.under.threads, _MOST_THREADS, job.window_bytes // _THREAD_BYTES)
        helpers = max(min(useful - 1, (room - held) // job.piece_bytes), 0)
        taken += held + helpers * job.piece_bytes
        return self._priced(WindowsPlan(nets, streams, cuts, sums, file_bytes, taken, 1 + helpers))

    def attempt(self, net_bytes: int, streams: bool) -> WindowsPlan | None:
        room = self.under.scratch_room - self.job.file_bytes * self.has_file
        under = self.under._replace(memory_limit=max(net_bytes, 1), scratch_room=room)
        try:
            return self._around(self.plan_nets(under, streams), streams)
        except CapacityError as error:
            if error.smallest_limit_bytes is None:
                raise
            self.needs.append(self._beside(streams) + self.least_bytes + error.smallest_limit_bytes)
            return None

    def tight(self) -> Iterator[WindowsPlan]:
        """The network has all that it may, or half, or what all the sums leave."""
        for streams in (False, True)[: 1 + (self.job.window_bytes >= _LEAST_STREAMED_BYTES)]:
            room = self.under.limit_bytes - self._beside(streams)
            most, every = room - self.least_bytes, room - self.job.held_bytes(self.whole)
            lesser = sorted((n for n in (most // 2, every) if 0 < n < most), reverse=True)
            used = math.inf
            for net_bytes in (n for n in (most, *lesser) if n < used):
                if (plan := self.attempt(net_bytes, streams)) is None:
                    break
                yield plan
                used = max(net.workspace_bytes for net in plan.nets)


def plan_windows(
    job: Blending, plan_nets: Callable[[Conditions, bool], list[Plan]], under: Conditions
) -> WindowsPlan:
    """`plan_nets` is given the networks' conditions, and whether their results are streamed."""
    search = _Search(job, plan_nets, under)
    if job.held_bytes(search.whole) + job.window_bytes < under.limit_bytes:
        # These plans of the networks serve images of any size.
        roomy = search.attempt(under.limit_bytes, False)
        if roomy and roomy.blocks == 1 and not roomy.file_bytes:
            return roomy
    if plans := list(search.tight()):
        return min(plans, key=lambda plan: plan.predicted_seconds)
    raise CapacityError("the windows do not fit the limit", min(search.needs))
