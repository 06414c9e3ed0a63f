"""Laying out memory: the band buffers of a lane, and the whole images between stages.

A lane holds, in order: each step's state, its row table, a row of zeros, the rings of carried
rows, the band buffers that steps share by liveness, and each thread's scratch.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rowband.planner.geometry import round_up
from rowband.planner.kernels import reads_in_place
from rowband.planner.steps import PLANAR, Step, consumers

STEP_STATE_BYTES = 192  # at least the engine's View
CACHE_LINE = 64

# Kernels read whole vectors, up to two of them past the last value that they use.
_OVERREAD_BYTES = 256
_SUM_BYTES = 34 * 8  # one exact sum of engine/kernels/exact_sum.pxd


class Buffer(NamedTuple):
    """Offsets are bytes into the lane; strides are floats."""

    pixel_stride: int = 0
    channel_stride: int = 0
    row_stride: int = 0
    columns: int = 0
    band_offset: int = 0
    band_rows: int = 0
    ring_offset: int = 0
    ring_rows: int = 0
    table_offset: int = 0


class Lane(NamedTuple):
    zeros_offset: int
    zeros_bytes: int
    ring_bytes: int
    band_bytes: int
    scratch_offset: int
    scratch_bytes: int  # for each thread
    total_bytes: int


class StoredImage(NamedTuple):
    name: str
    offset: int
    size_bytes: int
    strides: tuple[int, int, int, int]  # bytes per image, channel, row and pixel
    is_sum: bool


def _staggered(floats: int) -> int:
    """Strides of a multiple of 1 KiB would crowd a few cache sets."""
    return floats + 16 if floats % 256 == 0 else floats


def row_strides(step: Step, columns: int, lanes: int) -> tuple[int, int, int]:
    """Floats per pixel, channel and row."""
    if step.kernel == "store" or not columns:
        return 0, 0, 0
    if step.layout == PLANAR:
        channel = _staggered(round_up(columns, lanes))
        return 1, channel, _staggered(round_up(channel * step.shape.channels, 16))
    pixel = _staggered(round_up(step.shape.channels, lanes))
    return pixel, 1, _staggered(round_up(pixel * columns, 16))


def homes(steps: Sequence[Step]) -> list[int]:
    """For each step, the load or store whose array may serve as its rows, or -1.

    The engine then skips that copy, if the array turns out to be float32 in the step's layout.
    """
    found = []
    for index, (step, readers) in enumerate(zip(steps, consumers(steps), strict=True)):
        if step.kernel == "load":
            direct = all(
                reads_in_place(steps[reader], position)
                for reader in readers
                for position, operand in enumerate(steps[reader].inputs)
                if operand.source == index
            )
            found.append(index if direct else -1)
        else:
            only_stored = len(readers) == 1 and steps[readers[0]].kernel == "store"
            found.append(readers[0] if only_stored else -1)
    return found


def share_slots(steps: Sequence[Step], sizes: Sequence[float]) -> list[int]:
    """A slot for each step's band, which passes to a later step once its last reader has run."""
    last_read = [max(readers, default=index) for index, readers in enumerate(consumers(steps))]
    slots: list[int] = []
    slot_sizes: list[float] = []
    busy_until: list[int] = []
    for index, size in enumerate(sizes):
        free = [slot for slot, until in enumerate(busy_until) if until < index]
        if free:
            # The least growth, then the least waste.
            slot = min(free, key=lambda s: (max(size - slot_sizes[s], 0), slot_sizes[s]))
        else:
            slot = len(slot_sizes)
            slot_sizes.append(0)
            busy_until.append(0)
        slot_sizes[slot], busy_until[slot] = max(slot_sizes[slot], size), last_read[index]
        slots.append(slot)
    return slots


class LaneNeeds(NamedTuple):
    """What one band layout asks of a lane. Lists have an entry for each step."""

    slots: list[int]
    row_bytes: list[int]
    band_rows: list[int]
    ring_rows: list[int]
    scratch_bytes: int
    team: int

    def slot_bytes(self) -> list[int]:
        sizes = [0] * (max(self.slots) + 1)
        for slot, row, rows in zip(self.slots, self.row_bytes, self.band_rows, strict=True):
            if row * rows > sizes[slot]:
                sizes[slot] = row * rows
        return sizes

    def lane(self) -> Lane:
        tables = 8 * (sum(self.band_rows) + sum(self.ring_rows))
        zeros_offset = round_up(len(self.slots) * STEP_STATE_BYTES + tables, CACHE_LINE)
        zeros = max(self.row_bytes)
        rings = sum(map(int.__mul__, self.row_bytes, self.ring_rows))
        bands = sum(self.slot_bytes())
        scratch_offset = zeros_offset + zeros + rings + bands + _OVERREAD_BYTES
        scratch = round_up(self.scratch_bytes, 2 * CACHE_LINE)
        total = round_up(scratch_offset + self.team * scratch, 2 * CACHE_LINE)
        return Lane(zeros_offset, zeros, rings, bands, scratch_offset, scratch, total)

    def buffers(self, steps: Sequence[Step], columns: Sequence[int], lanes: int) -> list[Buffer]:
        lane = self.lane()
        table, ring = len(steps) * STEP_STATE_BYTES, lane.zeros_offset + lane.zeros_bytes
        slot_offsets = [ring + lane.ring_bytes]
        for size in self.slot_bytes():
            slot_offsets.append(slot_offsets[-1] + size)
        buffers = []
        for i, step in enumerate(steps):
            band = slot_offsets[self.slots[i]], self.band_rows[i]
            strides = row_strides(step, columns[i], lanes)
            buffers.append(Buffer(*strides, columns[i], *band, ring, self.ring_rows[i], table))
            table += 8 * (self.band_rows[i] + self.ring_rows[i])
            ring += self.ring_rows[i] * self.row_bytes[i]
        return buffers


def stored_image(step: Step, images: int, lanes: int) -> StoredImage:
    """At offset 0. A single pixel is a plain vector in either layout."""
    channels, height, width = step.shape
    if step.kernel == "total":
        strides = channels * _SUM_BYTES, _SUM_BYTES, 0, 0
    elif height == width == 1:
        strides = 4 * round_up(channels, lanes), 4, 0, 4 * round_up(channels, lanes)
    else:
        pixel, channel, row = (4 * floats for floats in row_strides(step, width, lanes))
        strides = height * row, channel, row, pixel
    size = round_up(images * strides[0] + _OVERREAD_BYTES, 2 * CACHE_LINE)
    return StoredImage(step.name, 0, size, strides, step.kernel == "total")


def place_images(sizes: Sequence[int], lives: Sequence[range]) -> list[int]:
    """Offsets at which no two images overlap while both live: largest first, each lowest."""
    offsets = [0] * len(sizes)
    placed: list[int] = []
    for image in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        for other in sorted(placed, key=offsets.__getitem__):
            together = lives[image][0] <= lives[other][-1] and lives[other][0] <= lives[image][-1]
            if together and offsets[other] < offsets[image] + sizes[image]:
                offsets[image] = max(offsets[image], offsets[other] + sizes[other])
        placed.append(image)
    return offsets
