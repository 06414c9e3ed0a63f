"""Running a program on arrays that are read and written by slices, such as zarr's and h5py's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowband.engine._executor import Run
from rowband.engine._program import Program
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Pair
from rowband.planner.plan import Plan, Request
from rowband.planner.regions import Region, candidate_regions
from rowband.planner.schedule import Stage
from rowband.planner.sharding.mesh import cells, hull

# For a plan that was not made for streaming, regions must fit in the slack of its memory promise.
_UNPLANNED_REGION_BYTES = 2 << 20


def _region(stage: Stage, input_count: int) -> Region:
    if stage.region:
        return stage.region
    regions = candidate_regions(stage.model, input_count)
    return [regions[0], *(r for r in regions if r.size_bytes <= _UNPLANNED_REGION_BYTES)][-1]


def _window(
    request: Request, image: int, channels: int, rows: Pair, columns: Pair
) -> tuple[tuple[slice, ...], tuple[int, ...]]:
    """The slices of a window of one image, and its shape."""
    spans = (
        [rows, columns, (0, channels)] if request.channels_last else [(0, channels), rows, columns]
    )
    if request.batched:
        spans.insert(0, (image, image + 1))
    return tuple(slice(*span) for span in spans), tuple(end - start for start, end in spans)


def computed(values: Any) -> Any:
    """A lazy array's values. NumPy cannot convert those of Dask's query planning by itself."""
    return values.compute() if hasattr(values, "__dask_graph__") else values


class _Streaming:
    def __init__(self, plan: Plan, run: Run, arrays: Sequence[Any]) -> None:
        self.request, self.run, self.arrays = plan._request, run, arrays
        self.input_count = len(self.request.shapes)
        for slot, array in enumerate(arrays):
            if isinstance(array, np.ndarray):
                run.bind(slot, array, slot >= self.input_count)

    def _read(self, slot: int, key: tuple[slice, ...], shape: tuple[int, ...]) -> Any:
        values = computed(self.arrays[slot][key])
        if np.ma.is_masked(values):
            raise TypeError("an input gave masked values; fill them first")
        values = np.asarray(values)
        if values.shape != shape or values.dtype.kind not in "fiub":
            raise GeometryError(
                f"an input gave {values.dtype} of shape {values.shape} for a slice of shape {shape}"
            )
        return values

    def _rectangle(self, number: int, stage: Stage, image: int, rows: Pair, columns: Pair) -> None:
        down, across = stage.model.rows.spans(*rows)[1], stage.model.columns.spans(*columns)[1]
        written = []
        slots = self._sliced(stage)
        for slot, steps in slots.items():
            window = hull(down[i] for i in steps), hull(across[i] for i in steps)
            key, shape = _window(self.request, image, stage.steps[steps[0]].step.shape[0], *window)
            if 0 in shape:
                continue
            writes = slot >= self.input_count
            values = (
                np.empty(shape, self.arrays[slot].dtype) if writes else self._read(slot, key, shape)
            )
            self.run.bind(slot, values, writes, image, window[0][0], window[1][0])
            if writes:
                written.append((self.arrays[slot], key, values))
        self.run.compute(number, image, 1, *rows, *columns)
        for slot in slots:
            self.run.unbind(slot)
        for array, key, values in written:
            array[key] = values

    def _sliced(self, stage: Stage) -> dict[int, list[int]]:
        """The stage's steps that move each sliced array."""
        slots: dict[int, list[int]] = {}
        for index, scheduled in enumerate(stage.steps):
            slot = scheduled.array
            if 0 <= slot < len(self.arrays) and not isinstance(self.arrays[slot], np.ndarray):
                slots.setdefault(slot, []).append(index)
        return slots

    def stage(self, number: int, stage: Stage, images: range, down: Pair, across: Pair) -> None:
        self.run.begin_stage(number, images.start)
        if not self._sliced(stage):
            self.run.compute(number, images.start, len(images), *down, *across)
            return
        region = _region(stage, self.input_count)
        for image in images:
            for rows in cells(*down, region.rows):
                for columns in cells(*across, region.columns):
                    self._rectangle(number, stage, image, rows, columns)


def run_streamed(
    plan: Plan,
    program: Program,
    arrays: Sequence[Any],
    on_pause: Callable[[int], None] | None,
    rectangles: Sequence[tuple[Pair, Pair]] | None = None,
) -> None:
    """`arrays` are the inputs and then the outputs. NumPy arrays among them are used in place.

    `rectangles` has the rows and columns to compute of each stage, if not all.
    """
    streaming = _Streaming(plan, Run(program, on_pause), arrays)
    for images in cells(0, plan._request.images, plan._schedule.pass_images):
        for number, stage in enumerate(plan._schedule.stages):
            whole = (0, stage.extent[0]), (0, stage.extent[1])
            streaming.stage(
                number, stage, range(*images), *(rectangles[number] if rectangles else whole)
            )
