"""Laying out memory: the band buffers of a team, and the whole images between stages.

A team's memory holds, in order: each step's state, its row table, a row of zeros, the rings of
carried rows, the band buffers that steps share by liveness, and each thread's scratch.
"""

from rowband.planner.integers import round_up
from rowband.planner.kernels.steps import Step

STEP_STATE_BYTES = 192  # at least the engine's View
_CACHE_LINE = 64

# Kernels read whole vectors, up to two of them past the last value that they use.
_OVERREAD_BYTES = 256
_SUM_BYTES = 34 * 8  # one exact sum of engine/kernels/exact_sum.pxd

# As in engine/kernels/scratch.pxd.
_CHUNK_BYTES, _BLOCK_BYTES, _BLOCKS = 128 << 10, 8 << 10, 128


def file_buffer_bytes(step: Step) -> int:
    """What each thread of a step needs to reach the scratch file."""
    if step.lookup >= 0:
        return _BLOCKS * (8 + max(_BLOCK_BYTES, 4 * step.channels))
    return max(_CHUNK_BYTES, 4 * step.channels)


def _staggered(floats: int) -> int:
    """Strides of a multiple of 1 KiB would crowd a few cache sets."""
    return floats + 16 if floats & 255 == 0 else floats


class Buffer:
    """One step's rows. Offsets are bytes into the team's memory; strides are floats."""

    pixel_stride: int
    channel_stride: int
    row_stride: int
    columns: int
    band_offset: int
    band_rows: int
    ring_offset: int
    ring_rows: int
    table_offset: int
    slot: int  # steps with the same slot take turns in one band buffer
    slot_rows: int  # how many of its rows that has room for

    def hold(self, step: Step, columns: int) -> None:
        self.columns, lanes, pixels = columns, step.method.lanes, columns * step.length
        self.pixel_stride = self.channel_stride = self.row_stride = 0
        if step.method.is_store or not columns:
            return
        if step.method.planar:
            self.pixel_stride, self.channel_stride = 1, _staggered(round_up(pixels, lanes))
            self.row_stride = _staggered(round_up(self.channel_stride * step.channels, 16))
        else:
            self.pixel_stride, self.channel_stride = _staggered(round_up(step.channels, lanes)), 1
            self.row_stride = _staggered(round_up(self.pixel_stride * pixels, 16))


class TeamMemory:
    def __init__(self, steps: int) -> None:
        self.buffers = [Buffer.__new__(Buffer) for _ in range(steps)]

    def lay_out(self, slot_count: int, scratch_bytes: int, team_size: int) -> None:
        """Give the buffers their offsets. `scratch_bytes` are for each thread."""
        self.zeros_bytes = self.ring_bytes = self.band_bytes = 0
        table, slots = len(self.buffers) * STEP_STATE_BYTES, [0] * slot_count
        for buffer in self.buffers:
            buffer.table_offset, row = table, 4 * buffer.row_stride
            table += 8 * (buffer.band_rows + buffer.ring_rows)
            self.zeros_bytes, size = max(self.zeros_bytes, row), slots[buffer.slot]
            if row * buffer.band_rows > size:
                slots[buffer.slot] = row * buffer.band_rows
            self.ring_bytes += row * buffer.ring_rows
        self.zeros_offset = round_up(table, _CACHE_LINE)
        ring = self.zeros_offset + self.zeros_bytes
        for buffer in self.buffers:
            size, row = slots[buffer.slot], 4 * buffer.row_stride
            buffer.slot_rows = size // row if row else 0
        for slot in range(slot_count):
            size, slots[slot] = slots[slot], ring + self.ring_bytes + self.band_bytes
            self.band_bytes += size
        self.scratch_offset = ring + self.ring_bytes + self.band_bytes + _OVERREAD_BYTES
        for buffer in self.buffers:
            buffer.band_offset, buffer.ring_offset = slots[buffer.slot], ring
            ring += 4 * buffer.row_stride * buffer.ring_rows
        self.scratch_bytes = round_up(scratch_bytes, 2 * _CACHE_LINE)
        end = self.scratch_offset + team_size * self.scratch_bytes
        self.total_bytes = round_up(end, 2 * _CACHE_LINE)


class StoredImage:
    """An image that is kept whole from stage `first` to stage `last`. Strides are bytes."""

    name: str
    is_sum: bool
    in_file: bool  # then its offset is in the scratch file
    accesses: int  # how many stages write or read it
    height: int
    width: int  # in pixels
    length: int
    first: int
    last: int
    offset: int
    size_bytes: int
    image_stride: int
    channel_stride: int
    row_stride: int
    pixel_stride: int

    def hold(self, step: Step, images: int) -> None:
        """A single pixel is a plain vector in either layout."""
        self.name, self.channel_stride, self.row_stride = step.name, 4, 0
        self.height, self.width, self.length = step.height, step.row_pixels, step.length
        if self.is_sum:
            self.image_stride = step.channels * _SUM_BYTES
            self.channel_stride, self.pixel_stride = _SUM_BYTES, 0
        elif step.is_vector():
            self.image_stride = self.pixel_stride = 4 * round_up(step.channels, step.method.lanes)
        elif self.in_file:
            self.pixel_stride = 4 * step.channels
            self.row_stride = self.width * self.pixel_stride
            self.image_stride = step.height * self.row_stride
        else:
            row = Buffer()
            row.hold(step, step.width)
            self.channel_stride, self.pixel_stride = 4 * row.channel_stride, 4 * row.pixel_stride
            self.row_stride = 4 * row.row_stride
            self.image_stride = step.height * self.row_stride
        self.size_bytes = round_up(images * self.image_stride + _OVERREAD_BYTES, 2 * _CACHE_LINE)


def beyond_budget(images: list[StoredImage], stage_count: int, budget: float) -> list[StoredImage]:
    """Those for the scratch file. Memory goes first to the images that are used most often while
    they hold it."""
    used, beyond = [0] * stage_count, []
    order = [
        (
            each.height * each.width > 1,
            (each.last + 1 - each.first) / each.accesses,
            -each.size_bytes,
        )
        for each in images
    ]
    for index in sorted(range(len(images)), key=order.__getitem__):
        image = images[index]
        if order[index][0] and max(used[image.first : image.last + 1]) + image.size_bytes > budget:
            beyond.append(image)
            continue
        for stage in range(image.first, image.last + 1):
            used[stage] += image.size_bytes
    return beyond


def place_images(images: list[StoredImage], stage_count: int) -> list[int]:
    """Offsets at which no two images overlap while both live: largest first, each lowest.

    Returns, for each stage, where the images that live through it end.
    """
    tops = [0] * stage_count
    living: list[list[StoredImage]] = [[] for _ in tops]
    order = sorted([(-image.size_bytes, index) for index, image in enumerate(images)])
    for _, index in order:
        image = images[index]
        neighbours = [
            (other.offset, other.size_bytes)
            for stage in range(image.first, image.last + 1)
            for other in living[stage]
            if stage == max(image.first, other.first)
        ]
        neighbours.sort()
        image.offset = 0
        for offset, size in neighbours:
            if offset < image.offset + image.size_bytes:
                image.offset = max(image.offset, offset + size)
        for stage in range(image.first, image.last + 1):
            living[stage].append(image)
            tops[stage] = max(tops[stage], image.offset + image.size_bytes)
    return tops
