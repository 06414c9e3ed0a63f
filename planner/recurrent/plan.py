"""The plan of a recurrent pass, and its report."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rowband.machine.limits import Machine
from rowband.machine.sizes import format_bytes
from rowband.planner.costs import Costs
from rowband.planner.geometry import ceil_div
from rowband.planner.recurrent.geometry import Batch, Recurrence
from rowband.planner.recurrent.memory import Offsets, Split, has_rounded_matrices, weight_floats
from rowband.planner.wording import count, format_seconds, format_shape

if TYPE_CHECKING:
    from rowband.planner.sharding.record import Sharding


class RecurrentRequest(NamedTuple):
    """All that a plan depends on beside its network."""

    shape: tuple[int, ...]  # of the input, in the user's axis order
    batch: Batch
    training: bool
    threads: int
    memory_limit: int | None
    machine: Machine
    costs: Costs
    precision: str = "float32"

    def rounds(self, net: Recurrence) -> bool:
        return self.precision == "fast" and has_rounded_matrices(net, self.machine.vectors)


class Choice(NamedTuple):
    split: Split
    offsets: Offsets
    seconds: float

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.offsets.workspace_floats


def _describe(choice: dict[str, Any]) -> str:
    threads = count(choice["threads"], "thread")
    if choice["threads"] > 1:
        threads += f" split by {choice['split']}"
        threads += "" if choice["steps_shared"] else ", in the input products only"
    return (
        f"{format_seconds(choice['predicted_seconds'])} on {threads}, "
        f"{count(choice['slice_samples'], 'sample')} and "
        f"{count(choice['band_rows'], 'row')} at once"
    )


@dataclass(frozen=True, repr=False, eq=False)
class RecurrentPlan:
    """Made by `plan()` on a recurrent layer. A training plan covers the backward pass too."""

    _net: Recurrence
    _request: RecurrentRequest
    _chosen: Choice
    _others: tuple[Choice, ...]
    memory_limit: int
    sharding: "Sharding | None" = None  # with it, the workspace and the time are one worker's

    @property
    def machine(self) -> Machine:
        return self._request.machine

    @property
    def precision(self) -> str:
        return self._request.precision

    @property
    def _rounds(self) -> bool:
        return self._request.rounds(self._net)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self._request.shape[:-1], self._net.output_size)

    @property
    def output_bytes(self) -> int:
        return 4 * math.prod(self.output_shape)

    @property
    def workspace_bytes(self) -> int:
        return self._chosen.workspace_bytes

    @property
    def reserve_bytes(self) -> int:
        """What the forward pass keeps, and what `backward_data` adds for `backward_weights`."""
        return 4 * (self._chosen.offsets.reserve_floats + self._chosen.offsets.gradient_floats)

    @property
    def weight_bytes(self) -> int:
        return 4 * weight_floats(
            self._net, self.machine.vectors, self._request.training, self._rounds
        )

    @property
    def predicted_seconds(self) -> float:
        return self.sharding.predicted_seconds if self.sharding else self._chosen.seconds

    @property
    def threads(self) -> int:
        return self._chosen.split.threads

    @property
    def split(self) -> str:
        """What the threads split: "directions", "batch", "hidden units" or "nothing"."""
        return self._axis(self._chosen.split)

    def _axis(self, split: Split) -> str:
        if split.teams == 1:
            return "hidden units" if split.threads > 1 else "nothing"
        return "directions" if split.teams == self._net.directions else "batch"

    def _summary(self, choice: Choice) -> dict[str, Any]:
        split = choice.split
        return {
            "threads": split.threads,
            "split": self._axis(split),
            "steps_shared": split.step_team == split.band_team,
            "slice_samples": ceil_div(self._request.batch.samples, split.slices),
            "band_rows": split.band_rows,
            "span_steps": split.span_steps or self._request.batch.steps,
            "workspace_bytes": choice.workspace_bytes,
            "predicted_seconds": choice.seconds,
        }

    def to_dict(self) -> dict[str, Any]:
        """The whole report, in JSON's types."""
        return {
            "network": self._net._asdict(),
            "input_shape": list(self._request.shape),
            "output_shape": list(self.output_shape),
            **self._request.batch._asdict(),
            "training": self._request.training,
            "precision": self.precision,
            "products": "int16" if self._rounds else "float32",
            "machine": self.machine.to_dict(),
            "memory_limit": self.memory_limit,
            "reserve_bytes": self.reserve_bytes,
            "weight_bytes": self.weight_bytes,
            "output_bytes": self.output_bytes,
            **self._summary(self._chosen),
            "alternatives": [self._summary(other) for other in self._others],
            **({"sharding": self.sharding.to_dict()} if self.sharding else {}),
        }

    def __str__(self) -> str:
        request, batch = self._request, self._request.batch
        passes = (
            "forward and backward" if request.training else "inference" + " in int16" * self._rounds
        )
        lines = [
            f"plan       {format_shape(request.shape)} -> {format_shape(self.output_shape)}, "
            f"{passes}",
            f"network    {self._net}",
            f"batch      {count(batch.samples, 'sequence')} of up to {count(batch.steps, 'step')}, "
            f"{count(batch.rows, 'row')} in all",
            f"machine    {self.machine}",
            f"workspace  {format_bytes(self.workspace_bytes)} "
            f"(limit {format_bytes(self.memory_limit)})",
            f"beside it  reserve {format_bytes(self.reserve_bytes)}, "
            f"weights {format_bytes(self.weight_bytes)}, output {format_bytes(self.output_bytes)}",
            f"predicted  {_describe(self._summary(self._chosen))}",
            *(f"beat       {_describe(self._summary(other))}" for other in self._others),
            *([f"\n{self.sharding}"] if self.sharding else []),
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return (
            f"<RecurrentPlan to {self.output_shape}: {format_bytes(self.workspace_bytes)} of "
            f"workspace, {format_seconds(self.predicted_seconds)} predicted>"
        )
