"""A recurrent layer on several workers, which split its batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rowband.machine.errors import UnsupportedError
from rowband.planner.geometry import Pair
from rowband.planner.recurrent.geometry import Batch
from rowband.planner.recurrent.plan import RecurrentPlan
from rowband.planner.recurrent.planning import plan_recurrence
from rowband.planner.sharding.batches import Operand, shard_by_batch
from rowband.planner.sharding.mesh import WHOLE, box_shape
from rowband.planner.sharding.rules import infer_forward


def recurrent_split_axis(shape: Sequence[int], batch_first: bool) -> int | None:
    """The one axis of a sequence whose split the recurrent rule lets through, if there is one."""
    everywhere = range(len(shape))
    kept = infer_forward(
        "recurrent", [2] * len(shape), [shape], [everywhere], batch_first=batch_first
    )
    return next((axis for axis in everywhere if kept.output[axis] != WHOLE), None)


def recurrent_on_mesh(
    whole: RecurrentPlan, mesh: Any, batch_first: bool, lengths: Sequence[int] | None
) -> RecurrentPlan:
    request = whole._request
    if request.training:
        raise UnsupportedError("a mesh is for inference only; leave out mesh or training")
    x = Operand(request.shape, recurrent_split_axis(request.shape, batch_first))

    def plan_share(samples: Pair) -> RecurrentPlan:
        if x.axis is None:
            return whole
        steps, count = request.batch.steps, samples[1] - samples[0]
        batch = Batch(steps, count, steps * count)
        if lengths is not None:
            own = lengths[slice(*samples)]
            batch = Batch(max(own, default=0), count, sum(own))
        shape = box_shape(x.box(samples))
        return plan_recurrence(whole._net, request._replace(shape=shape, batch=batch))

    note = "splits by batch only: a recurrent layer's time axis cannot be split"
    y = Operand(whole.output_shape, x.axis)
    sharding, largest = shard_by_batch(mesh, {"input": x}, {"output": y}, plan_share, note)
    return dataclasses.replace(largest, _request=request, sharding=sharding)
