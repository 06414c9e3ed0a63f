"""A plan: what a call will do, how long it should take and how much memory it needs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rowband.machine.documents import FilePath, write_text
from rowband.machine.limits import Machine
from rowband.machine.sizes import format_bytes
from rowband.planner.costs import Costs
from rowband.planner.drawing import draw
from rowband.planner.geometry import Pair, Shape
from rowband.planner.graph import Graph
from rowband.planner.report import format_report, format_seconds
from rowband.planner.schedule import Schedule
from rowband.planner.sharding.record import Sharding
from rowband.planner.summary import summarise_stages


class Request(NamedTuple):
    """All that a plan depends on beside its graph."""

    shapes: tuple[Shape, ...]
    images: int
    batched: bool  # whether the arrays have a batch axis
    channels_last: bool
    threads: int
    memory_limit: int | None
    streamed: bool
    machine: Machine
    costs: Costs
    # For a worker: the most rows and columns of its pieces, and those of the whole.
    piece: tuple[Pair, Pair] | None = None

    def array_shape(self, shape: Shape) -> tuple[int, ...]:
        axes = (*shape.extents, shape.channels) if self.channels_last else tuple(shape)
        return (self.images, *axes) if self.batched else axes


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """Made by `plan()` on a layer or model. Print it, draw it, or pass it back as `plan=`.

    With a mesh, the workspace and the threads are one worker's, and the time is the slowest's.
    """

    _graph: Graph
    _request: Request
    _outputs: tuple[Shape, ...]
    _schedule: Schedule
    memory_limit: int
    _limit_binds: bool
    weight_bytes: int
    layer_by_layer_bytes: int
    sharding: Sharding | None = None

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = map(self._request.array_shape, self._request.shapes)
        return dict(zip(self._graph.input_names, shapes, strict=True))

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = map(self._request.array_shape, self._outputs)
        return dict(zip(self._graph.output_names, shapes, strict=True))

    @property
    def output_shape(self) -> Any:
        """A shape, or a tuple of shapes if there are several outputs."""
        shapes = tuple(self.output_shapes.values())
        return shapes[0] if len(shapes) == 1 else shapes

    @property
    def output_bytes(self) -> int:
        return 4 * self._request.images * sum(shape.elements for shape in self._outputs)

    @property
    def workspace_bytes(self) -> int:
        return self._schedule.arena_bytes + self._schedule.region_bytes

    @property
    def predicted_seconds(self) -> float:
        if self.sharding:
            return self.sharding.predicted_seconds
        return self._schedule.seconds if self._request.images else self._request.costs.call

    @property
    def threads(self) -> int:
        return max(stage.layout.threads for stage in self._schedule.stages)

    @property
    def machine(self) -> Machine:
        return self._request.machine

    @property
    def binding_limit(self) -> str:
        """What most keeps the plan from being faster."""
        if self._limit_binds:
            return "memory limit"
        stages = self._schedule.stages
        arithmetic = sum(stage.arithmetic_seconds for stage in stages)
        if 2 * arithmetic >= sum(stage.seconds for stage in stages):
            return "arithmetic"
        return "memory traffic and overheads"

    def to_dict(self) -> dict[str, Any]:
        """The whole report, in JSON's types."""
        shapes = [list(shape) for shape in self.output_shapes.values()]
        return {
            "inputs": {name: list(shape) for name, shape in self.input_shapes.items()},
            "outputs": dict(zip(self.output_shapes, shapes, strict=True)),
            "output_shape": shapes[0] if len(shapes) == 1 else shapes,
            "channels_last": self._request.channels_last,
            "machine": self.machine.to_dict(),
            "threads": self.threads,
            "memory_limit": self.memory_limit,
            "workspace_bytes": self.workspace_bytes,
            "weight_bytes": self.weight_bytes,
            "output_bytes": self.output_bytes,
            "layer_by_layer_bytes": self.layer_by_layer_bytes,
            "predicted_seconds": self.predicted_seconds,
            "binding_limit": self.binding_limit,
            "images_per_pass": self._schedule.pass_images,
            "stages": summarise_stages(self._schedule, self._request.images),
            **({"sharding": self.sharding.to_dict()} if self.sharding else {}),
        }

    def to_svg(self, path: FilePath | None = None) -> str:
        """A picture of the stages, bands and memory. It is also written to `path`, if given."""
        picture = draw(self.to_dict())
        if path is not None:
            write_text(path, picture)
        return picture

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def __str__(self) -> str:
        return format_report(self.to_dict(), str(self.sharding or ""))

    def __repr__(self) -> str:
        return (
            f"<Plan to {self.output_shape}: {format_bytes(self.workspace_bytes)} of workspace, "
            f"{format_seconds(self.predicted_seconds)} predicted>"
        )
