"""A plan: what a call will do, how long it should take and how much memory it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from rowband.machine.documents import FilePath, write_text
from rowband.machine.errors import CapacityError
from rowband.machine.limits import Machine
from rowband.machine.sizes import format_bytes
from rowband.planner.requests import Conditions
from rowband.planner.schedule.schedules import NoRoomError, Schedule
from rowband.planner.wholes import WholePlan
from rowband.planner.wording import format_seconds

# Reports and meshes are imported when they are wanted, since most programs only run.
if TYPE_CHECKING:
    from rowband.planner.sharding.record import Sharding

PartPlan: TypeAlias = Schedule | WholePlan
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# A plan that lacked disk is made again once the free space has grown by this factor.
_MORE_DISK = 1.25


def _refusal(smallest: int, under: Conditions, cause: str) -> CapacityError:
    need = f"{smallest} bytes ({format_bytes(smallest)}){cause and ', for '}{cause}"
    if smallest > under.machine.memory_bytes:
        available = format_bytes(under.machine.memory_bytes)
        return CapacityError(
            f"the workspace needs at least {need}, but the machine has {available} available"
        )
    source = (
        "memory_limit" if under.memory_limit else "the default memory_limit, half of the machine's,"
    )
    return CapacityError(
        f"{source} is {format_bytes(under.limit_bytes)}, too small for this network and input; "
        f"the smallest that works is {need}",
        smallest,
    )


def fit_parts(
    plan_part: Callable[[Conditions, int, int], PartPlan],
    cause: Callable[[int], str],
    held_bytes: Sequence[int],
    under: Conditions,
) -> list[PartPlan]:
    """The memory account: each part has the limit, less the whole arrays that live beside it.

    `plan_part` is given the conditions, a part's number and its limit. For a refusal, `cause` says
    why the part of a given number has such arrays.
    """
    limit, parts, worst = under.limit_bytes, [], (0, "")
    for number, held in enumerate(held_bytes):
        own_cause = ""
        try:
            parts.append(plan_part(under, number, max(limit - held, 1)))
            needed = held + parts[-1].workspace_bytes
        except CapacityError as error:
            if error.smallest_limit_bytes is None:
                raise
            needed = held + error.smallest_limit_bytes
            if isinstance(error, NoRoomError) and 2 * held < needed:
                own_cause = error.cause
        except OverflowError:
            raise CapacityError("the buffers pass 2**63 bytes; use a smaller input") from None
        if needed > limit and needed > worst[0]:
            worst = needed, own_cause or cause(number)
    if worst[0]:
        raise _refusal(worst[0], under, worst[1])
    return parts


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """Made by `plan()` on a layer or model. Print it, draw it, or pass it back as `plan=`.

    With a mesh, the workspace and the threads are one worker's, and the time is the slowest's.
    """

    input_shapes: dict[str, tuple[int, ...]]
    output_shapes: dict[str, tuple[int, ...]]
    output_bytes: int
    _channels_last: bool
    _under: Conditions
    _parts: Sequence[PartPlan]  # in the order in which they run
    _held_bytes: Sequence[int]
    sharding: "Sharding | None" = None
    _pad_to_fit: str | None = None
    _measured: Sequence[float] | None = None  # seconds, for each line of the report

    @property
    def output_shape(self) -> Any:
        """A shape, or a tuple of shapes if there are several outputs."""
        shapes = tuple(self.output_shapes.values())
        return shapes[0] if len(shapes) == 1 else shapes

    @property
    def memory_limit(self) -> int:
        return self._under.limit_bytes

    @property
    def workspace_bytes(self) -> int:
        pairs = zip(self._held_bytes, self._parts, strict=True)
        return max([held + part.workspace_bytes for held, part in pairs])

    @property
    def scratch_bytes(self) -> int:
        """The most that it has on disk at once."""
        return max([part.scratch_bytes for part in self._parts])

    @property
    def _minds_disk(self) -> bool:
        """Whether the room in scratch could call for another plan."""
        return any(part.scratch_bytes or part.lacked_disk for part in self._parts)

    def _suits_disk(self, room: float) -> bool:
        lacked = any(part.lacked_disk for part in self._parts)
        has_grown = lacked and room > _MORE_DISK * self._under.scratch_room
        return self.scratch_bytes <= room and not has_grown

    @property
    def layer_by_layer_bytes(self) -> int:
        pairs = zip(self._held_bytes, self._parts, strict=True)
        return max(held + part.layer_by_layer_bytes for held, part in pairs)

    @property
    def weight_bytes(self) -> int:
        return sum(part.weight_bytes for part in self._parts)

    @property
    def predicted_seconds(self) -> float:
        if self.sharding:
            return self.sharding.predicted_seconds
        return sum([part.predicted_seconds for part in self._parts])

    @property
    def measured_seconds(self) -> float | None:
        """Of all its steps, if it comes from `profile()`."""
        return None if self._measured is None else sum(self._measured)

    @property
    def threads(self) -> int:
        return max(part.threads for part in self._parts)

    @property
    def machine(self) -> Machine:
        return self._under.machine

    @property
    def precision(self) -> str:
        """That it was asked for. The report names the steps that use 16-bit integers."""
        return self._under.precision

    @property
    def binding_limit(self) -> str:
        """What most keeps the plan from being faster."""
        return max(self._parts, key=lambda part: part.predicted_seconds).binding_limit

    def to_dict(self) -> dict[str, Any]:
        """The whole report, in JSON's types."""
        from rowband.planner.report.summary import add_measured, summarise_parts

        shapes = [list(shape) for shape in self.output_shapes.values()]
        passes = (part.outcome.pass_images for part in self._parts if isinstance(part, Schedule))
        summary = {
            "inputs": {name: list(shape) for name, shape in self.input_shapes.items()},
            "outputs": dict(zip(self.output_shapes, shapes, strict=True)),
            "output_shape": shapes[0] if len(shapes) == 1 else shapes,
            "channels_last": self._channels_last,
            "machine": self.machine.to_dict(),
            "threads": self.threads,
            "precision": self.precision,
            "memory_limit": self.memory_limit,
            "workspace_bytes": self.workspace_bytes,
            "scratch_bytes": self.scratch_bytes,
            "weight_bytes": self.weight_bytes,
            "output_bytes": self.output_bytes,
            "layer_by_layer_bytes": self.layer_by_layer_bytes,
            "predicted_seconds": self.predicted_seconds,
            "binding_limit": self.binding_limit,
            "images_per_pass": min(passes, default=1),
            "stages": list(summarise_parts(self._parts, self._held_bytes)),
            **({"sharding": self.sharding.to_dict()} if self.sharding else {}),
        }
        return summary if self._measured is None else add_measured(summary, self._measured)

    def to_svg(self, path: FilePath | None = None) -> str:
        """A picture of the stages, bands and memory. It is also written to `path`, if given."""
        from rowband.planner.report.drawing import draw

        picture = draw(self.to_dict())
        if path is not None:
            write_text(path, picture)
        return picture

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def report(self, full: bool = False) -> str:
        """What `print` shows. Unless it is `full`, a long one is folded to its slowest parts."""
        from rowband.planner.report.text import format_report

        return format_report(self.to_dict(), str(self.sharding or ""), full)

    def __str__(self) -> str:
        return self.report()

    def __repr__(self) -> str:
        return (
            f"<Plan to {self.output_shape}: {format_bytes(self.workspace_bytes)} of workspace, "
            f"{format_seconds(self.predicted_seconds)} predicted>"
        )
