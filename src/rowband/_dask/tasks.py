"""What runs on a worker. It plans for its own machine, so workers need not be alike."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._allocation import FLOAT32
from rowband._dask.graphs import dask_module
from rowband._dask.mosaic import Mosaic
from rowband._network import Network, Options
from rowband._requests import make_request
from rowband.engine.streaming import run_streamed
from rowband.machine.limits import this_machine
from rowband.machine.system import threads_from_environment
from rowband.planner.geometry import Pair
from rowband.planner.planning import make_plan
from rowband.planner.sharding.mesh import Box, box_shape


class Limits(NamedTuple):
    """Of each task."""

    threads: int | None
    memory_limit: int | None
    tasks: int  # in the whole job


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


class Piece(NamedTuple):
    """Boxes count images from the piece's first, and all else as in the whole arrays."""

    shapes: dict[str, tuple[int, ...]]  # of the inputs, with only the piece's images
    channels_last: bool
    limits: Limits
    size: tuple[Pair, Pair] | None  # as in the planner's request
    rectangles: list[tuple[Pair, Pair]]  # of each stage
    parts: list[list[Box]]  # of each input
    outputs: list[Box]

    def compute(self, operator: Any, *given: Sequence[Any]) -> Any:
        """`given` has the parts of each input. Several outputs come as a list."""
        network: Network = operator._network
        inputs = list(map(Mosaic, self.shapes.values(), self.parts, given))
        settings = task_threads(self.limits), self.limits.memory_limit
        if self.size is None and all(map(self._is_one_array, inputs)):
            options = Options(*settings, channels_last=self.channels_last)
            named = dict(zip(self.shapes, (parts[0] for parts in given), strict=True))
            results = network.call(named, options)
        else:
            request = make_request(self.shapes, *settings, self.channels_last, streamed=True)
            plan = make_plan(network.graph, request._replace(piece=self.size))
            results = [np.empty(box_shape(box), FLOAT32) for box in self.outputs]
            outputs = [
                Mosaic(shape, [box], [result])
                for shape, box, result in zip(
                    plan.output_shapes.values(), self.outputs, results, strict=True
                )
            ]
            rectangles = self.rectangles if self.size else None
            run_streamed(plan, network.program(plan), (*inputs, *outputs), None, rectangles)
        return results[0] if len(results) == 1 else results

    @staticmethod
    def _is_one_array(mosaic: Mosaic) -> bool:
        return len(mosaic.parts) == 1 and isinstance(mosaic.parts[0][1], np.ndarray)
