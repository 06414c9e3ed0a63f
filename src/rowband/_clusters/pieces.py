"""One pipeline on Dask arrays: a task for each piece of the output."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._calls.allocation import FLOAT32
from rowband._calls.arrays import as_array, is_dask
from rowband._calls.requests import Options
from rowband._dask.graphs import TaskGraph, from_numpy, model_key
from rowband._dask.mosaic import Mosaic
from rowband._dask.sources import chunk_shape, source_of
from rowband._dask.tasks import Limits
from rowband._graph.passes.partition import Cutout
from rowband._graph.passes.pipelines import Pipeline
from rowband._graph.values import INPUT, Value
from rowband._session.compiler import Signature
from rowband._session.session import Session
from rowband._session.sized import Sized
from rowband.planner.geometry import AXES, Pair
from rowband.planner.graph import BandGraph
from rowband.planner.requests import Conditions, Request
from rowband.planner.sharding.chunks import Chunking, Sizes
from rowband.planner.sharding.mesh import Box, box_shape, cells, even_split
from rowband.planner.sharding.pieces import Splitting
from rowband.planner.sharding.segments import Segment, segments_of
from rowband.planner.sizes import Slots

# Of a task's input and output together: twice the chunk size that Dask aims for.
_TASK_BYTES = 256 << 20


# An image of this size is worth a round of tasks for each global pool, though it is in one chunk.
_SEGMENTED_PIXELS = 1 << 22


def _pipeline(sized: Sized) -> Pipeline:
    assert sized.partition.pipeline is not None
    return sized.partition.pipeline


def _segments(sized: Sized, images: int, under: Conditions) -> list[Segment]:
    return segments_of(_pipeline(sized).graph, sized.slots, images, under)


class _Form(NamedTuple):
    """What the pieces of a job share, but for the last images."""

    signature: Signature  # of the whole arrays
    images: int
    size: tuple[Pair, Pair] | None  # as in the planner's request
    segment: int | None  # its number, if the network is run in segments
    shapes: tuple[tuple[Any, ...], ...]  # of the inputs and of the outputs, for those images
    dtypes: tuple[Any, ...]  # of the outputs

    def cutout(self, sized: Sized, graph: BandGraph | Segment) -> Cutout:
        reads = [Value(INPUT, (), shape, FLOAT32) for shape in self.shapes[0]]
        writes = [Value(INPUT, (), *each) for each in zip(self.shapes[1], self.dtypes, strict=True)]
        return Cutout(_pipeline(sized).cut_out(graph, self.images, self.size, reads, writes))

    def traced(self, session: Session, options: Options) -> tuple[Signature, Cutout, Slots]:
        sized = Sized(*session.compiler.at(self.signature))  # type: ignore[arg-type]
        graph: BandGraph | Segment = _pipeline(sized).graph
        if self.segment is not None:
            key: Any = "segments", self.signature, self.images, options.precision
            find = functools.partial(_segments, sized, self.images, options.conditions())
            graph = session.cached(key, find)[self.segment]
        return self.signature, self.cutout(sized, graph), sized.slots


class _Piece(NamedTuple):
    """What runs on a worker. That plans for its own machine, so workers need not be alike.

    Boxes count images from the piece's first, and all else as in the whole arrays.
    """

    form: _Form
    limits: Limits
    rectangles: list[tuple[Pair, Pair]] | None  # of each stage
    parts: list[list[Box]]  # of each input
    outputs: list[Box]

    def compute(self, operator: Any, *given: Sequence[Any]) -> Any:
        """`given` has the parts of each input. Several outputs come as a list."""
        form, session = self.form, operator._session
        whole = all(len(parts) == 1 and isinstance(parts[0], np.ndarray) for parts in given)
        streamed = form.size is not None or form.segment is not None or not whole
        outs = results = list(map(np.empty, map(box_shape, self.outputs), form.dtypes))
        arrays: list[Any] = list(map(Mosaic, form.shapes[0], self.parts, given))  # checks shapes
        if whole and form.size is None:
            arrays = [as_array(parts[0], "a chunk of the input") for parts in given]
        else:
            made = zip(form.shapes[1], self.outputs, results, strict=True)
            outs = [Mosaic(shape, [box], [y]) for shape, box, y in made]  # type: ignore[misc]
        options = self.limits.options()._replace(out=outs, rectangles=self.rectangles)
        session.call_cutout(form, lambda: form.traced(session, options), arrays, options, streamed)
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
        largest, under = found.piece_request(images, (rows, columns)), self.request.under
        self.size = largest.piece
        cutout = self._form(largest.images).cutout(sized, graph)
        # So that too low a limit is refused here and now.
        Sized(cutout, sized.slots).plan(under, True, False, "quick")
        tasks = math.prod(map(len, self.divisions))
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

    def _form(self, images: int) -> _Form:
        shape_of, sides = self.request._replace(images=images).array_shape, self.found
        shapes = tuple(map(shape_of, sides.inputs)), tuple(map(shape_of, sides.outputs))
        return _Form(self.signature, images, self.size, self.segment, shapes, tuple(self.dtypes))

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
            self._form(count),
            self.limits,
            list(zip(down.stages, across.stages, strict=True)) if self.size else None,
            [[_rebased(box, first) for box in boxes] for boxes in parts],
            [
                self.request.array_box(shape, (0, count), *spans)
                for shape, *spans in zip(
                    self.found.outputs, down.outputs, across.outputs, strict=True
                )
            ],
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
    pipeline = _pipeline(sized)
    inputs = [from_numpy(np.asarray(x), arrays) if isinstance(x, np.ndarray) else x for x in arrays]
    # Each worker minds its own disk.
    request = sized.request(pipeline, options._replace(threads=1).conditions().on_any_disk(), True)
    call, dtypes = (
        _Call(operator, sized, signature, options, request),
        [y.dtype for y in pipeline.writes],
    )
    spread = any(_is_spread(x, request) for x in inputs) and request.images
    follows_plan = options.plan is not None and options.plan.sharding
    is_free = spread and not follows_plan
    if not is_free or not (segments := _segments(sized, request.images, request.under)):
        return _Job(call, pipeline.graph, None, inputs, dtypes, grain).outputs()
    results = pipeline.graph.network(sized.slots, request.images, request.under).spec.outputs
    images = dict(enumerate(inputs))
    for number, segment in enumerate(segments):
        given = [images[index] for index in segment.inputs]
        own_grain = grain if set(results).intersection(segment.outputs) else None
        job = _Job(call, segment, number, given, [FLOAT32] * len(segment.outputs), own_grain)
        images.update(zip(segment.outputs, job.outputs(), strict=True))
    return [images[index].astype(dtype) for index, dtype in zip(results, dtypes, strict=True)]
