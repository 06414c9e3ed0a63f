"""What a plan is asked for, and under what conditions."""

import math
from typing import NamedTuple

from rowband.machine.limits import Machine
from rowband.planner.costs import Costs
from rowband.planner.geometry import Pair, Shape

MOST_THREADS = 256  # the size of the engine's pool
PRECISIONS = ("float32", "fast")


class Conditions(NamedTuple):
    """Of any plan, with the defaults filled in."""

    threads: int
    memory_limit: int | None
    machine: Machine
    costs: Costs
    scratch: str | None = None  # the folder for stored images that do not fit the limit
    precision: str = "float32"
    scratch_room: float = math.inf  # the bytes that the folder can take

    def on_any_disk(self) -> "Conditions":
        return self if self.scratch is None else self._replace(scratch_room=math.inf)

    @property
    def limit_bytes(self) -> int:
        """By default, half of the machine's memory is left for the output and other programs."""
        memory = self.machine.memory_bytes
        return min(self.memory_limit or memory // 2, memory)


class Request(NamedTuple):
    """All that the schedule of a band graph depends on beside its network."""

    images: int
    batched: bool  # whether the arrays have a batch axis
    channels_last: bool
    under: Conditions
    streamed: bool = False
    # For a worker: the most rows and columns of its pieces, and those of the whole.
    piece: tuple[Pair, Pair] | None = None

    def array_shape(self, shape: Shape) -> tuple[int, ...]:
        axes = (*shape.extents, shape.channels) if self.channels_last else tuple(shape)
        return (self.images, *axes) if self.batched else axes
