"""`rowband run --dry-run`: the time, the memory and the disk of some jobs, in a few lines."""

import collections
import math
import os
from collections.abc import Iterator

from rowband._cli.inputs import Feed
from rowband._cli.job import Job, folder_of
from rowband._cli.progress import Console
from rowband._io.image import SMALL_BYTES
from rowband._io.metadata import SCAN_AXES
from rowband._io.staging import check_replaceable
from rowband.engine.scratch import free_bytes
from rowband.io import format_of
from rowband.machine.sizes import format_bytes
from rowband.planner.wording import count, format_seconds

_PROCESS_BYTES = 150 << 20  # the most that Python, the libraries and their codecs take


def _duration(seconds: float) -> str:
    if seconds < 60:
        return format_seconds(seconds)
    minutes = f"{seconds / 60:.1f} min" if seconds < 600 else f"{seconds / 60:,.0f} min"
    return minutes + f" ({seconds / 3600:,.1f} h)" * (seconds >= 7200)


def _spool_bytes(feed: Feed) -> int:
    """What is large, and can only be read in order, is decoded into scratch."""
    said = feed.picture and feed.picture.metadata
    if not (feed.picture and said) or said.georeference or (said.stack and not said.is_scan):
        return 0
    copies = said.compressed + (said.stack.voxel_order != SCAN_AXES) if said.stack else 1
    size_bytes = math.prod(feed.picture.image.shape) * feed.picture.dtype.itemsize
    return copies * size_bytes * (size_bytes > SMALL_BYTES)


class _Disk:
    def __init__(self) -> None:
        self.folder, self.result_bytes, self.passing_bytes = "", 0, 0


class Estimate:
    def __init__(self) -> None:
        self._seconds, self._threads = 0.0, 1
        self._memory = 0, 0  # of the most demanding job: workspace and weights
        self._disks = collections.defaultdict[int, _Disk](_Disk)

    def add(self, job: Job, console: Console) -> str:
        """Returns a description of what it would write."""
        for output in job.outputs.values():
            check_replaceable(output.path, "zarr" in format_of(output.path).lower())
            output.check()
        job.announce(console)
        plan, planned = job.plan, job.planned
        self._seconds += plan.predicted_seconds * planned.calls
        self._threads = max(self._threads, plan.threads)
        held_bytes = planned.held_bytes(job.order.options.memory_limit)
        memory = plan.workspace_bytes + held_bytes, plan.weight_bytes
        self._memory = max(self._memory, memory, key=sum)
        passing = collections.Counter[int]()
        uses = [(folder_of(o.path), o.file_bytes, o.spool_bytes) for o in job.outputs.values()]
        if job.scratch:
            spools = sum(map(_spool_bytes, job.feeds.values()))
            uses.append((job.scratch, 0, plan.scratch_bytes + spools))
        for folder, result_bytes, passing_bytes in uses:
            disk = self._disks[device := os.stat(folder).st_dev]
            disk.folder, disk.result_bytes = disk.folder or folder, disk.result_bytes + result_bytes
            passing[device] += passing_bytes
            disk.passing_bytes = max(disk.passing_bytes, passing[device])
        return ", ".join(map(str, job.outputs.values()))

    def lines(self) -> Iterator[str]:
        workspace, weights = self._memory
        yield (
            f"time    about {_duration(self._seconds)} on {count(self._threads, 'thread')}, "
            "beside reading and writing"
        )
        yield (
            f"memory  up to {format_bytes(workspace + weights + _PROCESS_BYTES)}: workspace "
            f"{format_bytes(workspace)}, weights {format_bytes(weights)}, and the program"
        )
        for disk in self._disks.values():
            total, free = disk.result_bytes + disk.passing_bytes, free_bytes(disk.folder)
            yield (
                f"disk    up to {format_bytes(total)} of the {format_bytes(free)} free in "
                f"{disk.folder}: results {format_bytes(disk.result_bytes)} before compression, "
                f"scratch {format_bytes(disk.passing_bytes)}" + "; it may not fit" * (total > free)
            )
