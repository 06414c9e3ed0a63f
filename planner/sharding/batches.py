"""Work on a mesh that splits by batch only, such as a recurrent layer."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from rowband.machine.errors import UnsupportedError
from rowband.planner.geometry import Pair
from rowband.planner.recurrent import RecurrentPlan, plan_recurrence
from rowband.planner.recurrent.geometry import Batch
from rowband.planner.sharding.mesh import (
    WHOLE,
    Box,
    box_elements,
    box_shape,
    checked_mesh,
    even_share,
)
from rowband.planner.sharding.record import Sharding, Worker, idle_worker
from rowband.planner.sharding.rules import infer_forward


class Operand(NamedTuple):
    shape: tuple[int, ...]
    axis: int | None  # of the batch; None for an array that is never split

    def box(self, samples: Pair) -> Box:
        return tuple(samples if at == self.axis else (0, n) for at, n in enumerate(self.shape))

    def mapping(self, dimension: int) -> list[int]:
        return [dimension if at == self.axis else WHOLE for at in range(len(self.shape))]


class _Priced(Protocol):
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def predicted_seconds(self) -> float: ...


_Plan = TypeVar("_Plan", bound=_Priced)


def shard_by_batch(
    mesh: Any,
    inputs: Mapping[str, Operand],
    outputs: Mapping[str, Operand],
    plan_share: Callable[[Pair], _Plan],
    note: str,
    most_shares: int | None = None,
) -> tuple[Sharding, _Plan]:
    """The largest mesh dimension takes the batch. Also gives the plan with the most workspace."""
    shape = checked_mesh(mesh)
    dimension = shape.index(max(shape))
    batch = next((sizes[axis] for sizes, axis in inputs.values() if axis is not None), 1)
    count = max(min(shape[dimension], batch, most_shares or batch), 1)
    workers, plans = [], []
    for coordinates in itertools.product(*map(range, shape)):
        if not sum(coordinates) == coordinates[dimension] < count:
            workers.append(idle_worker(coordinates))
            continue
        samples = even_share(batch, count, coordinates[dimension])
        plans.append(plan := plan_share(samples))
        region, piece = (
            {name: each.box(samples) for name, each in side.items()} for side in (inputs, outputs)
        )
        arrays = 4 * sum(map(box_elements, (*region.values(), *piece.values())))
        workers.append(
            Worker(
                coordinates,
                piece,
                region,
                {name: ((0, 0),) * len(box) for name, box in region.items()},
                plan.workspace_bytes,
                arrays + plan.workspace_bytes + plan.weight_bytes,
                halo_bytes=0,
                traffic_bytes=0,
                predicted_seconds=plan.predicted_seconds,
            )
        )
    sharding = Sharding(
        shape,
        {"batch": count},
        {name: each.mapping(dimension) for name, each in inputs.items()},
        {name: each.mapping(dimension) for name, each in outputs.items()},
        layer_mappings={},
        repartitions=[],
        workers=workers,
        weight_bytes=plans[0].weight_bytes,
        notes=[note],
        alternatives=[],
    )
    return sharding, max(plans, key=lambda plan: plan.workspace_bytes)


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
