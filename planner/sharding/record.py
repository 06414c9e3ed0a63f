"""What a plan says of a mesh: each worker's piece, halo, memory and traffic."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rowband.planner.geometry import Pair
from rowband.planner.sharding.mesh import Box, box_elements
from rowband.planner.sharding.repartition import Repartition
from rowband.planner.sharding.report import format_sharding


class Worker(NamedTuple):
    """Boxes and halos are keyed by the array's name, and have a pair for each of its axes."""

    coordinates: tuple[int, ...]
    piece: dict[str, Box]  # of each output; empty for an idle worker
    region: dict[str, Box]  # of each input, with the halo
    halo: dict[str, tuple[Pair, ...]]  # positions before and after the worker's own share
    workspace_bytes: int
    memory_bytes: int  # the regions, the pieces, the workspace and the weights
    halo_bytes: int
    traffic_bytes: int  # received: the halo and a share of the repartitions, without the weights
    predicted_seconds: float

    @property
    def idle(self) -> bool:
        return not any(map(box_elements, self.piece.values()))

    def to_dict(self) -> dict[str, Any]:
        spans = {"piece": self.piece, "region": self.region, "halo": self.halo}
        return {
            **self._asdict(),
            "coordinates": list(self.coordinates),
            "idle": self.idle,
            **{
                field: {name: [list(pair) for pair in box] for name, box in boxes.items()}
                for field, boxes in spans.items()
            },
        }


def idle_worker(coordinates: tuple[int, ...]) -> Worker:
    return Worker(coordinates, {}, {}, {}, 0, 0, 0, 0, 0.0)


class Option(NamedTuple):
    """Another way to use the mesh, with its estimated time over that of the chosen way."""

    splits: dict[str, int]
    relative_time: float


@dataclass(frozen=True, repr=False, eq=False)
class Sharding:
    """`plan.sharding`. Mappings are in the arrays' own axis order, but NCHW for layers."""

    mesh: tuple[int, ...]
    splits: dict[str, int]  # the number of pieces along each of "batch", "rows" and "columns"
    input_mappings: dict[str, list[int]]
    output_mappings: dict[str, list[int]]
    layer_mappings: dict[str, list[int]]
    repartitions: list[tuple[str, Repartition]]  # each with its array's name
    workers: list[Worker]
    weight_bytes: int
    notes: list[str]
    alternatives: list[Option]

    @property
    def predicted_seconds(self) -> float:
        """Of the slowest worker. Storage and the scheduler are not priced."""
        return max(worker.predicted_seconds for worker in self.workers)

    @property
    def workspace_bytes(self) -> int:
        return max(worker.workspace_bytes for worker in self.workers)

    @property
    def traffic_bytes(self) -> int:
        return sum(worker.traffic_bytes for worker in self.workers)

    def to_dict(self) -> dict[str, Any]:
        return {
            "mesh": list(self.mesh),
            "splits": dict(self.splits),
            **{
                field: {name: list(mapping) for name, mapping in getattr(self, field).items()}
                for field in ("input_mappings", "output_mappings", "layer_mappings")
            },
            "repartitions": [{"array": name, **each._asdict()} for name, each in self.repartitions],
            "workers": [worker.to_dict() for worker in self.workers],
            "weight_bytes": self.weight_bytes,
            "traffic_bytes": self.traffic_bytes,
            "predicted_seconds": self.predicted_seconds,
            "notes": list(self.notes),
            "alternatives": [
                {"splits": dict(splits), "relative_time": time}
                for splits, time in self.alternatives
            ],
        }

    def __str__(self) -> str:
        return format_sharding(self.to_dict())

    def __repr__(self) -> str:
        return f"<Sharding over {self.mesh}: {self.splits}>"
