"""A recurrent layer on a mesh. A step needs all of the one before, so it splits by batch only."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from rowband.machine.errors import UnsupportedError
from rowband.planner.geometry import Pair
from rowband.planner.recurrent import RecurrentPlan, plan_recurrence
from rowband.planner.recurrent.geometry import Batch
from rowband.planner.sharding.mesh import WHOLE, Box, box_elements, checked_mesh, even_share
from rowband.planner.sharding.record import Sharding, Worker, idle_worker
from rowband.planner.sharding.rules import infer_forward


def recurrent_split_axis(shape: Sequence[int], batch_first: bool) -> int | None:
    """The one axis of a sequence whose split the recurrent rule lets through, if there is one."""
    everywhere = range(len(shape))
    kept = infer_forward(
        "recurrent", [2] * len(shape), [shape], [everywhere], batch_first=batch_first
    )
    return next((axis for axis in everywhere if kept.output[axis] != WHOLE), None)


def _box(shape: Sequence[int], axis: int | None, samples: Pair) -> Box:
    return tuple(samples if at == axis else (0, size) for at, size in enumerate(shape))


def _share(
    whole: RecurrentPlan, axis: int | None, samples: Pair, lengths: Sequence[int] | None
) -> RecurrentPlan:
    request, count = whole._request, samples[1] - samples[0]
    if axis is None:
        return whole
    batch = Batch(request.batch.steps, count, request.batch.steps * count)
    if lengths is not None:
        own = lengths[slice(*samples)]
        batch = Batch(max(own), count, sum(own))
    shape = tuple(stop - start for start, stop in _box(request.shape, axis, samples))
    return plan_recurrence(whole._net, request._replace(shape=shape, batch=batch))


def recurrent_on_mesh(
    whole: RecurrentPlan, mesh: Any, batch_first: bool, lengths: Sequence[int] | None
) -> RecurrentPlan:
    """The largest mesh dimension takes the batch."""
    shape, request = checked_mesh(mesh), whole._request
    if request.training:
        raise UnsupportedError("a mesh is for inference only; leave out mesh or training")
    axis, dimension = recurrent_split_axis(request.shape, batch_first), shape.index(max(shape))
    batch = 1 if axis is None else request.shape[axis]
    workers, plans = [], []
    for coordinates in itertools.product(*map(range, shape)):
        samples = even_share(batch, shape[dimension], coordinates[dimension])
        if samples[0] == samples[1] or sum(coordinates) != coordinates[dimension]:
            workers.append(idle_worker(coordinates))
            continue
        plans.append(plan := _share(whole, axis, samples, lengths))
        region, piece = (_box(each, axis, samples) for each in (request.shape, whole.output_shape))
        arrays = 4 * (box_elements(region) + box_elements(piece))
        workers.append(
            Worker(
                coordinates,
                {"output": piece},
                {"input": region},
                {"input": ((0, 0),) * len(region)},
                plan.workspace_bytes,
                arrays + plan.workspace_bytes + plan.weight_bytes,
                halo_bytes=0,
                traffic_bytes=0,
                predicted_seconds=plan.predicted_seconds,
            )
        )
    mapping = [dimension if at == axis else WHOLE for at in range(len(request.shape))]
    sharding = Sharding(
        shape,
        {"batch": min(batch, shape[dimension])},
        {"input": mapping},
        {"output": list(mapping)},
        layer_mappings={},
        repartitions=[],
        workers=workers,
        weight_bytes=whole.weight_bytes,
        notes=["splits by batch only: a recurrent layer's time axis cannot be split"],
        alternatives=[],
    )
    largest = max(plans, key=lambda plan: plan.workspace_bytes, default=whole)
    return dataclasses.replace(largest, _request=request, sharding=sharding)
