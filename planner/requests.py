"""What a plan is asked for, and under what conditions."""

import math
from typing import NamedTuple, TypeVar

from rowband.machine.limits import Machine
from rowband.planner.costs import Costs
from rowband.planner.geometry import Pair, Shape

_Each = TypeVar("_Each")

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
    is_volume: bool  # whether they have an axis for the lines
    under: Conditions
    streamed: bool = False
    # For a worker: the most rows and columns of its pieces, and those of the whole.
    piece: tuple[Pair, Pair] | None = None

    def in_array_order(self, batch: _Each, channels: _Each, *spatial: _Each) -> list[_Each]:
        """`spatial` are for the rows, the columns and the lines."""
        spatial = spatial[: 2 + self.is_volume]
        image = [*spatial, channels] if self.channels_last else [channels, *spatial]
        return [batch, *image] if self.batched else image

    def spatial(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Of those for the axes of an array."""
        return sizes[-2 - self.is_volume - self.channels_last :][: 2 + self.is_volume]

    def array_shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.in_array_order(self.images, *shape))

    def array_box(self, shape: Shape, images: Pair, rows: Pair, columns: Pair) -> tuple[Pair, ...]:
        return tuple(
            self.in_array_order(images, (0, shape.channels), rows, columns, (0, shape.length))
        )
