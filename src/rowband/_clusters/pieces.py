"""One pipeline on Dask arrays: a task for each piece of the output."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._calls.allocation import FLOAT32
from rowband._calls.arrays import is_dask
from rowband._calls.requests import Options
from rowband._dask.graphs import TaskGraph, from_numpy, model_key
from rowband._dask.mosaic import Mosaic
from rowband._dask.sources import chunk_shape, source_of
from rowband._dask.tasks import Limits, task_threads
from rowband._session.compiler import Signature
from rowband._session.sized import Sized
from rowband.engine.scratch import free_bytes, scratch_file
from rowband.engine.streaming import run_streamed
from rowband.planner.geometry import AXES, Pair
from rowband.planner.graph import BandGraph
from rowband.planner.plan import fit_parts
from rowband.planner.requests import Request
from rowband.planner.schedule.schedules import best_schedule
from rowband.planner.schedule.search import Search
from rowband.planner.sharding.chunks import Chunking, Sizes
from rowband.planner.sharding.mesh import Box, box_shape, cells, even_split
from rowband.planner.sharding.pieces import Splitting
from rowband.planner.sharding.segments import Segment, segments_of

# Of a task's input and output together: twice the chunk size that Dask aims for.
_TASK_BYTES = 256 << 20


# An image of this size is worth a round of tasks for each global pool, though it is in one chunk.
_SEGMENTED_PIXELS = 1 << 22


def _segments(sized: Sized, request: Request) -> list[Segment]:
    assert sized.partition.pipeline is not None
    graph = sized.partition.pipeline.graph
    return segments_of(graph, sized.slots, request.images, request.under)


def _schedule(graph: BandGraph | Segment, sized: Sized, request: Request) -> Any:
    under = request.under
    search = Search(graph.network(sized.slots, request.images, under), request)
    return fit_parts(lambda *_: best_schedule(search), lambda _: "", [0], under)[0]


class _Piece(NamedTuple):
    """What runs on a worker. That plans for its own machine, so workers need not be alike.

    Boxes count images from the piece's first, and all else as in the whole arrays.
    """

    signature: Signature  # of the whole arrays
    images: int
    limits: Limits
    size: tuple[Pair, Pair] | None  # as in the planner's request
    rectangles: list[tuple[Pair, Pair]]  # of each stage
    parts: list[list[Box]]  # of each input
    outputs: list[Box]
    dtypes: list[Any]
    segment: int | None  # its number, if the network is run in segments

    def _prepare(self, session: Any, threads: int, streamed: bool) -> Any:
        sized = Sized(*session.compiler.at(self.signature))
        pipeline, under = sized.partition.pipeline, self.limits.conditions(threads)
        assert pipeline is not None
        request = sized.request(pipeline, under, streamed)._replace(
            images=self.images, piece=self.size
        )
        graph: BandGraph | Segment = pipeline.graph
        if self.segment is not None:
            key = "segments", self.signature, self.images
            graph = session.cached(key, lambda: _segments(sized, request))[self.segment]
        schedule = _schedule(graph, sized, request)
        return schedule, session.program(pipeline, schedule, sized)

    def compute(self, operator: Any, *given: Sequence[Any]) -> Any:
        """`given` has the parts of each input. Several outputs come as a list."""
        session, threads = operator._session, task_threads(self.limits)
        whole = all(len(parts) == 1 and isinstance(parts[0], np.ndarray) for parts in given)
        streamed = self.size is not None or not whole
        key = self.signature, self.images, self.size, self.segment, threads, self.limits, streamed
        schedule, program = session.cached(key, lambda: self._prepare(session, threads, streamed))
        if schedule.scratch_bytes and schedule.scratch_bytes > free_bytes(str(self.limits.scratch)):
            schedule, program = self._prepare(session, threads, streamed)
        results = list(map(np.empty, map(box_shape, self.outputs), self.dtypes))
        arrays = [*(parts[0] for parts in given), *results] if not streamed else []
        if streamed:
            steps, spec = schedule.network.steps, schedule.network.spec
            ends = (*range(spec.input_count), *spec.outputs)
            shapes = (schedule.request.array_shape(steps[index].shape) for index in ends)
            boxes, held = (
                [*self.parts, *([box] for box in self.outputs)],
                [*given, *([y] for y in results)],
            )
            arrays = list(map(Mosaic, shapes, boxes, held))
        with scratch_file(self.limits.scratch, schedule.scratch_bytes) as file:
            rectangles = self.rectangles if self.size else None
            run_streamed(schedule, program, arrays, None, rectangles, 0, file)
        return results[0] if len(results) == 1 else results


def _divisions(
    found: Splitting, inputs: Sequence[Any], options: Options, grain: Sizes | None
) -> list[list[Pair]]:
    """The pieces' spans along the batch, the rows and the columns."""
    chunking = Chunking(found, _TASK_BYTES, grain)
    extents = found.request.images, *found.cutter.extents
    if not found.request.images:
        return [[(0, extent)] for extent in extents]
    if options.plan is not None and options.plan.sharding:
        return list(map(even_split, extents, options.plan.sharding.splits.values()))
    chunks = (chunk_shape(array, found.request) for array in inputs)
    arriving = [chunking.arriving(index, chunk) for index, chunk in enumerate(chunks) if chunk]
    wanted = min(arriving, key=math.prod, default=chunking.grain)
    return [list(cells(0, *each)) for each in zip(extents, chunking.choose(wanted), strict=True)]


def _rebased(box: Box, first_image: int | None) -> Box:
    if first_image is None:
        return box
    return (box[0][0] - first_image, box[0][1] - first_image), *box[1:]


class _Call(NamedTuple):
    operator: Any
    sized: Sized
    signature: Signature
    options: Options
    request: Request


class _Job:
    """The tasks of the whole network, or of one of its segments."""

    def __init__(
        self,
        call: _Call,
        graph: BandGraph | Segment,
        segment: int | None,
        inputs: Sequence[Any],
        dtypes: list[Any],
        grain: Sizes | None,
    ) -> None:
        operator, sized, self.signature, options, self.request = call
        self.segment, self.dtypes = segment, dtypes
        self.found = found = Splitting(graph, sized.slots, self.request)
        self.divisions = _divisions(found, inputs, options, grain)
        images, rows, columns = (spans[0][1] for spans in self.divisions)
        largest = found.piece_request(images, (rows, columns))
        _schedule(graph, sized, largest)  # so that too low a limit is refused here and now
        self.size = largest.piece
        tasks = math.prod(map(len, self.divisions))
        under = self.request.under
        self.limits = Limits(
            options.threads, options.memory_limit, tasks, under.scratch, under.precision
        )
        self.graph = TaskGraph("piece", list(filter(is_dask, inputs)))
        self.model = self.graph.hold(model_key(operator._session), operator)
        cut = self.size is not None
        self.sources = [source_of(x, self.request, cut, self.graph) for x in inputs]
        self.regions = [
            {span: found.portable_inputs(axis, span) for span in self.divisions[1 + axis]}
            for axis in AXES
        ]

    def task(self, images: Pair, rows: Pair, columns: Pair) -> tuple[Any, ...]:
        count, first = images[1] - images[0], images[0] if self.request.batched else None
        down, across = map(self.found.cutter.spans, AXES, (rows, columns))
        regions = [self.regions[0][rows], self.regions[1][columns]]
        if self.size is None:
            # The worker's plan is then free to cut the network anywhere.
            regions = [[(0, shape.extents[axis]) for shape in self.found.inputs] for axis in AXES]
        parts = [
            source.parts(self.request.array_box(shape, images, *region))
            for source, shape, *region in zip(
                self.sources, self.found.inputs, *regions, strict=True
            )
        ]
        piece = _Piece(
            self.signature,
            count,
            self.limits,
            self.size,
            list(zip(down.stages, across.stages, strict=True)),
            [[_rebased(box, first) for box in boxes] for boxes in parts],
            [
                self.request.array_box(shape, (0, count), *spans)
                for shape, *spans in zip(
                    self.found.outputs, down.outputs, across.outputs, strict=True
                )
            ],
            self.dtypes,
            self.segment,
        )
        return piece.compute, self.model, *(list(each.values()) for each in parts)

    def output(self, index: int) -> Any:
        batch, *spatial = self.divisions
        rows, columns = (
            [self.found.cutter.spans(axis, span).outputs[index] for span in spans]
            for axis, spans in enumerate(spatial)
        )
        shape = self.found.outputs[index]
        channels, lines = [(0, shape.channels)], [(0, shape.length)]
        axes = self.request.in_array_order(batch, channels, rows, columns, lines)
        chunks = tuple(map(box_shape, axes))
        entry = index if len(self.found.outputs) > 1 else None
        return self.graph.array(chunks, self.dtypes[index], entry)

    def outputs(self) -> list[Any]:
        for numbered in itertools.product(*map(enumerate, self.divisions)):
            (image, row, column), spans = zip(*numbered, strict=True)
            place = self.request.in_array_order(image, 0, row, column, 0)
            self.graph.tasks[self.graph.name, *place] = self.task(*spans)
        return list(map(self.output, range(len(self.found.outputs))))


def _is_spread(array: Any, request: Request) -> bool:
    chunk = chunk_shape(array, request) or array.shape
    own, whole = request.spatial(chunk), request.spatial(array.shape)
    return own[:2] != whole[:2] or math.prod(own) >= _SEGMENTED_PIXELS


def lazy_pieces(
    operator: Any,
    sized: Sized,
    signature: Signature,
    arrays: Sequence[Any],
    options: Options,
    grain: Sizes | None,
) -> list[Any]:
    pipeline = sized.partition.pipeline
    assert pipeline is not None
    inputs = [from_numpy(np.asarray(x), arrays) if isinstance(x, np.ndarray) else x for x in arrays]
    # Each worker minds its own disk.
    request = sized.request(pipeline, options._replace(threads=1).conditions().on_any_disk(), True)
    call, dtypes = (
        _Call(operator, sized, signature, options, request),
        [y.dtype for y in pipeline.writes],
    )
    spread = any(_is_spread(x, request) for x in inputs) and request.images
    follows_plan = options.plan is not None and options.plan.sharding
    if not spread or follows_plan or not (segments := _segments(sized, request)):
        return _Job(call, pipeline.graph, None, inputs, dtypes, grain).outputs()
    results = pipeline.graph.network(sized.slots, request.images, request.under).spec.outputs
    images = dict(enumerate(inputs))
    for number, segment in enumerate(segments):
        given = [images[index] for index in segment.inputs]
        own_grain = grain if set(results).intersection(segment.outputs) else None
        job = _Job(call, segment, number, given, [FLOAT32] * len(segment.outputs), own_grain)
        images.update(zip(segment.outputs, job.outputs(), strict=True))
    return [images[index].astype(dtype) for index, dtype in zip(results, dtypes, strict=True)]
