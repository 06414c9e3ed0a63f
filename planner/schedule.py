"""A schedule: the stages of a plan with every size and offset fixed. The engine runs just this."""

from fractions import Fraction
from typing import NamedTuple

from rowband.planner.buffers import Buffer, Lane, StoredImage
from rowband.planner.geometry import Pair
from rowband.planner.layouts import Layout
from rowband.planner.pricing import StageModel
from rowband.planner.regions import Region
from rowband.planner.steps import Step


class ScheduledStep(NamedTuple):
    step: Step
    buffer: Buffer
    shares: tuple[Fraction, Fraction]  # its rows and columns per row and column of the stage
    array: int  # the slot of the array that it reads or writes, or -1
    home: int  # the slot of an array that may serve as its rows, or -1
    block_sites: int
    by_channels: bool
    carried_rows: int
    recomputed: bool  # an earlier stage computes it too
    seconds: float


class Alternative(NamedTuple):
    """The best layout found for one way of splitting a stage over threads."""

    layout: Layout
    seconds: float
    size_bytes: int


class Arrival(NamedTuple):
    """How a stage's threads find the stored images that it reads."""

    arriving_split: str
    operation: str  # the repartition, as between workers
    moved_bytes: int  # 0 where the stage keeps the split
    seconds: float


class Stage(NamedTuple):
    steps: tuple[ScheduledStep, ...]
    model: StageModel
    extent: Pair
    layout: Layout
    lane: Lane
    offset: int  # of the first lane, above the stored images that live through the stage
    region: Region | None
    arrival: Arrival | None
    seconds: float
    arithmetic_seconds: float
    alternatives: tuple[Alternative, ...]

    @property
    def size_bytes(self) -> int:
        return self.layout.lanes * self.lane.total_bytes

    @property
    def split(self) -> str:
        """The axis that threads divide: for a team, the one that most of its time goes to."""
        return divided_axis(self.layout, [(s.by_channels, s.seconds) for s in self.steps])


def divided_axis(layout: Layout, steps: list[tuple[bool, float]]) -> str:
    if layout.team == 1:
        return layout.split
    lead = sum(seconds if by_channels else -seconds for by_channels, seconds in steps)
    return "channels" if lead > 0 else "rows"


class Schedule(NamedTuple):
    """Array slots are the inputs, then the outputs, then `stored`."""

    stages: tuple[Stage, ...]
    stored: tuple[StoredImage, ...]
    pass_images: int  # a batch goes through all the stages this many images at a time
    arena_bytes: int
    region_bytes: int
    seconds: float
