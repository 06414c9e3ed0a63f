"""Running a program on arrays that are read and written by slices, such as zarr's and h5py's."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from rowband.engine._executor import Run
from rowband.engine._program import Program
from rowband.engine.scratch import NO_FILE
from rowband.engine.slicing import chunks_of, computed
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Pair, Shape, round_up
from rowband.planner.schedule.regions import Region, Store, Sweep, candidate_regions, choose_sweep
from rowband.planner.schedule.schedules import Schedule
from rowband.planner.schedule.tuning import Stage
from rowband.planner.sharding.mesh import box_shape, cells, hull

# For a plan that was not made for streaming, regions must fit in the slack of its memory promise.
_UNPLANNED_REGION_BYTES = 2 << 20

Box: TypeAlias = tuple[Pair, ...]


def _region(stage: Stage, input_count: int) -> Region:
    if stage.region:
        return stage.region
    regions = candidate_regions(stage.model, input_count)
    return [regions[0], *(r for r in regions if r.size_bytes <= _UNPLANNED_REGION_BYTES)][-1]


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in box)


def read_box(array: Any, box: Box) -> Any:
    values = computed(array[_slices(box)])
    if np.ma.is_masked(values):
        raise TypeError("an input gave masked values; fill them first")
    values, shape = np.asarray(values), box_shape(box)
    if values.shape != shape or values.dtype.kind not in "fiub":
        raise GeometryError(
            f"an input gave {values.dtype} of shape {values.shape} for a slice of shape {shape}"
        )
    return values


class _Swath:
    """Windows of an array that advance along one axis, moved in whole chunks of that axis."""

    def __init__(self, array: Any, axis: int, chunk: int) -> None:
        self.array, self.axis, self.chunk = array, axis, chunk
        self.held: list[
            tuple[int, Any]
        ] = []  # stretches of the swath in order, each with its start

    def _part(self, values: Any, start: int, stop: int | None = None) -> Any:
        return values[(slice(None),) * self.axis + (slice(start, stop),)]

    def _box(self, box: Box, start: int, stop: int) -> Box:
        return *box[: self.axis], (start, stop), *box[self.axis + 1 :]

    def _chunk_end(self, position: int) -> int:
        return int(min(round_up(position, self.chunk), self.array.shape[self.axis]))

    def read(self, box: Box) -> Any:
        if self.chunk == 1:
            return read_box(self.array, box)
        (start, stop), ahead = box[self.axis], []
        window, done = np.empty(box_shape(box), self.array.dtype), start
        while done < stop or self.held:
            if not self.held:
                self.held = [
                    (done, read_box(self.array, self._box(box, done, self._chunk_end(stop))))
                ]
            first, values = self.held.pop(0)
            end = first + values.shape[self.axis]
            if first <= done < min(end, stop):
                taken = self._part(values, done - first, stop - first)
                self._part(window, done - start, min(end, stop) - start)[...] = taken
                done = min(end, stop)
                del taken
            if first <= done == stop < end:
                ahead = [(stop, self._part(values, stop - first))]
            del values  # before the next stretch is read
        self.held = [(start, window), *ahead]
        return window

    def write(self, box: Box, window: Any, is_last: bool) -> None:
        start, stop = box[self.axis]
        done = start
        while done < stop:
            whole = stop if is_last else stop - stop % self.chunk
            if not self.held and done < whole:
                part = self._part(window, done - start, whole - start)
                self.array[_slices(self._box(box, done, whole))], done = part, whole
                continue
            end = self._chunk_end(done + 1)
            if not self.held:
                self.held = [(done, np.empty(box_shape(self._box(box, done, end)), window.dtype))]
            first, reached = self.held[0][0], min(end, stop)
            part = self._part(window, done - start, reached - start)
            self._part(self.held[0][1], done - first, reached - first)[...], done = part, reached
            if done == end or is_last:
                key = _slices(self._box(box, first, done))
                self.array[key] = self._part(self.held.pop()[1], 0, done - first)


class _Mover:
    """Runs reads and writes in order: on a thread beside the computing, or when waited for."""

    def __init__(self, stack: contextlib.ExitStack, overlaps: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "rowband-regions") if overlaps else None
        if self._thread:
            stack.callback(self._thread.shutdown, cancel_futures=True)

    def start(self, move: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        if self._thread:
            return self._thread.submit(move, *arguments).result
        return functools.partial(move, *arguments)


class _StageStream:
    """One stage's regions, and the windows that they have in the arrays that are sliced."""

    def __init__(self, schedule: Schedule, run: Run, number: int, arrays: Sequence[Any]) -> None:
        self.run, self.number, self.arrays = run, number, arrays
        self.stage, request = schedule.outcome.stages[number], schedule.request
        self.input_count, slots = schedule.network.spec.input_count, schedule.slots
        self.request, self.axes = request, request.in_array_order(*"NCHWZ")
        self.steps: dict[int, list[int]] = {}  # that move each sliced array
        for index, step in enumerate(self.stage.model.steps):
            slot = slots[step.image] if step.method.is_load or step.method.is_store else -1
            if 0 <= slot < len(arrays) and not isinstance(arrays[slot], np.ndarray):
                self.steps.setdefault(slot, []).append(index)
        found = {slot: chunks_of(arrays[slot], slot >= self.input_count) for slot in self.steps}
        self.chunks = {
            slot: dict(zip(self.axes, each, strict=True)) for slot, each in found.items() if each
        }

    def _shape(self, slot: int) -> Shape:
        return self.stage.model.steps[self.steps[slot][0]].shape

    def sweep(self, images: int, spare_bytes: int) -> Sweep | None:
        """None if the plan's regions are to be kept."""
        if not self.chunks:
            return None
        stores = []
        for slot, steps in self.steps.items():
            shape = self._shape(slot)
            pixel_bytes = shape.channels * shape.length * np.dtype(self.arrays[slot].dtype).itemsize
            chunk = self.chunks.get(slot, {"H": 1, "W": 1})
            stores.append(Store(steps, pixel_bytes, chunk.get("N", 1), (chunk["H"], chunk["W"])))
        stage, planned = self.stage, _region(self.stage, self.input_count).size_bytes
        seconds = stage.model.arithmetic_seconds(stage.tiling) / stage.model.setting.images
        return choose_sweep(stage.model, stores, images, seconds, planned, planned + spare_bytes)

    def _swath(self, slot: int, along: int | None) -> _Swath:
        axis = "W" if along else "H"
        chunk = self.chunks[slot][axis] if along is not None and slot in self.chunks else 1
        return _Swath(self.arrays[slot], self.axes.index(axis), chunk)

    def _boxes(self, images: Pair, rows: Pair, columns: Pair) -> dict[int, Box]:
        model, boxes = self.stage.model, {}
        down, across = model.rows.spans(*rows), model.columns.spans(*columns)
        for slot, steps in self.steps.items():
            window = tuple(
                hull((each[i].start, each[i].end) for i in steps) for each in (down, across)
            )
            if 0 not in box_shape(window):
                boxes[slot] = self.request.array_box(self._shape(slot), images, *window)
        return boxes

    def _regions(self, sweep: Sweep, whole: Box) -> Iterator[tuple[Box, dict[int, Any]]]:
        """Each region, and for each array its swath, its window and whether that is the last."""
        images, *cuts = (
            list(cells(*span, size))
            for span, size in zip(whole, (sweep.images, *sweep.size), strict=True)
        )
        order = -1 if sweep.along == 0 else 1
        sides, places = cuts[::order]
        for group, side in itertools.product(images, sides):
            swaths = {slot: self._swath(slot, sweep.along) for slot in self.steps}
            regions = [(group, *(side, place)[::order]) for place in places]
            boxes = [self._boxes(*region) for region in regions]
            last = {slot: index for index, each in enumerate(boxes) for slot in each}
            for index, (region, each) in enumerate(zip(regions, boxes, strict=True)):
                yield region, {s: (swaths[s], box, index == last[s]) for s, box in each.items()}

    def _load(self, moves: dict[int, Any]) -> dict[int, Any]:
        windows = {}
        for slot, (swath, box, is_last) in moves.items():
            if slot < self.input_count:
                windows[slot] = swath.read(box)
                if is_last:
                    swath.held.clear()
        return windows

    def _compute(self, region: Box, moves: dict[int, Any], windows: dict[int, Any]) -> None:
        """Takes the inputs' windows out of `windows`, and puts in those of the outputs."""
        (image, end), rows, columns = region
        for slot, (_, box, _) in moves.items():
            writes = slot >= self.input_count
            if writes:
                windows[slot] = np.empty(box_shape(box), self.arrays[slot].dtype)
            top, left = (box[self.axes.index(axis)][0] for axis in "HW")
            self.run.bind(
                slot, windows[slot] if writes else windows.pop(slot), writes, image, top, left
            )
        self.run.compute(self.number, image, end - image, *rows, *columns)
        for slot in moves:
            self.run.unbind(slot)

    @staticmethod
    def _store(moves: dict[int, Any], windows: dict[int, Any]) -> None:
        for slot in list(windows):
            swath, box, is_last = moves[slot]
            swath.write(box, windows.pop(slot), is_last)

    def compute(self, sweep: Sweep | None, whole: Box) -> None:
        # An array-like that says nothing of chunks may be tied to the caller's thread.
        overlaps = sweep is not None and len(self.chunks) == len(self.steps)
        sweep = sweep or Sweep(1, _region(self.stage, self.input_count)[:2], None)
        with contextlib.ExitStack() as stack:
            mover, regions = _Mover(stack, overlaps), self._regions(sweep, whole)
            loads = ((*each, mover.start(self._load, each[1])) for each in regions)
            following, storing = next(loads, None), None
            while following:
                region, moves, loading = following
                windows = loading()
                following = next(loads, None)
                self._compute(region, moves, windows)
                if storing:
                    storing()
                storing = mover.start(self._store, moves, windows)
                if not overlaps or not following:
                    storing = storing()


def run_streamed(
    schedule: Schedule,
    program: Program,
    arrays: Sequence[Any],
    on_pause: Callable[[int], None] | None,
    rectangles: Sequence[tuple[Pair, Pair]] | None = None,
    spare_bytes: int = 0,
    file: int = NO_FILE,
) -> None:
    """`arrays` are the inputs and then the outputs. NumPy arrays among them are used in place.

    `rectangles` has the rows and columns to compute of each stage, if not all. `spare_bytes` is
    what the call's memory limit leaves beyond the plan, and `file` is the scratch file.
    """
    run, outcome, images = Run(program, on_pause, file), schedule.outcome, schedule.request.images
    for slot, array in enumerate(arrays):
        if isinstance(array, np.ndarray):
            run.bind(slot, array, slot >= schedule.network.spec.input_count)
    streams = [_StageStream(schedule, run, number, arrays) for number in range(len(outcome.stages))]
    together = max(min(outcome.pass_images, images), 1)
    sweeps = [stream.sweep(together, spare_bytes) for stream in streams]
    for first, end in cells(0, images, outcome.pass_images):
        for number, (stage, stream) in enumerate(zip(outcome.stages, streams, strict=True)):
            whole = (0, stage.model.rows.extent), (0, stage.model.columns.extent)
            rows, columns = rectangles[number] if rectangles else whole
            run.begin_stage(number, first)
            if stream.steps:
                stream.compute(sweeps[number], ((first, end), rows, columns))
            else:
                run.compute(number, first, end - first, *rows, *columns)
