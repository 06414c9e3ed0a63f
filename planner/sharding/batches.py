"""Work on a mesh that splits by batch only, such as a recurrent layer."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from rowband.planner.geometry import Pair
from rowband.planner.sharding.mesh import (
    WHOLE,
    Box,
    box_elements,
    checked_mesh,
    even_share,
)
from rowband.planner.sharding.record import Sharding, Worker, idle_worker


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
