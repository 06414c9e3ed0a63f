"""What a task may use of its worker."""

import os
import sys
from typing import NamedTuple

from rowband._calls.requests import Options
from rowband._dask.graphs import dask_module
from rowband.machine.limits import this_machine
from rowband.machine.system import threads_from_environment


class Limits(NamedTuple):
    """Of each task."""

    threads: int | None
    memory_limit: int | None
    tasks: int  # in the whole job
    scratch: str | None = None
    precision: str = "float32"

    def options(self) -> Options:
        """Of a task that is running."""
        return Options(
            task_threads(self), self.memory_limit, scratch=self.scratch, precision=self.precision
        )


def _cluster_slots() -> int | None:
    """How many tasks this worker runs at once, if this is a cluster's worker."""
    try:
        return int(sys.modules["distributed"].get_worker().state.nthreads)
    except (KeyError, ValueError):
        return None


def task_threads(limits: Limits) -> int:
    """At most the task's share of the cores. A cluster's worker cannot see its neighbours on the
    same host, so there a task takes more than one thread only if it is told to."""
    cores, ceiling = this_machine().cores, limits.threads or threads_from_environment()
    slots = _cluster_slots()
    if slots is not None:
        return max(min(ceiling or 1, cores // slots), 1)
    config = dask_module("config")
    slots = min(config.get("num_workers", None) or os.cpu_count() or 1, limits.tasks)
    return max(min(ceiling or cores, cores // slots), 1)
