"""A layer or model on Dask arrays: one task for each piece of the output."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._arrays import as_input
from rowband._dask import is_dask
from rowband._dask.graphs import (
    TaskGraph,
    check_lazy,
    check_no_progress,
    from_numpy,
    model_key,
)
from rowband._dask.sources import chunk_shape, source_of
from rowband._dask.tasks import Limits, Piece
from rowband._network import Options
from rowband._requests import limit_bytes, make_request, thread_ceiling
from rowband.planner.geometry import AXES, Pair
from rowband.planner.planning import make_plan
from rowband.planner.sharding.chunks import Chunking, Sizes
from rowband.planner.sharding.mesh import Box, box_shape, cells, even_split
from rowband.planner.sharding.pieces import Splitting, in_array_order, splitting

# Of a task's input and output together: twice the chunk size that Dask aims for.
_TASK_BYTES = 256 << 20


def _prepared(value: Any, name: str, given: Sequence[Any]) -> Any:
    if is_dask(value):
        check_lazy(value, name)
        return value
    array = as_input(value, name)
    if not isinstance(array, np.ndarray):
        return array
    return from_numpy(np.asarray(array), given)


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
    chunks = (chunk_shape(array, found.request.channels_last) for array in inputs)
    arriving = [chunking.arriving(index, chunk) for index, chunk in enumerate(chunks) if chunk]
    wanted = min(arriving, key=math.prod, default=chunking.grain)
    return [list(cells(0, *each)) for each in zip(extents, chunking.choose(wanted), strict=True)]


def _rebased(box: Box, first_image: int | None) -> Box:
    if first_image is None:
        return box
    return (box[0][0] - first_image, box[0][1] - first_image), *box[1:]


class _Job:
    def __init__(
        self, operator: Any, given: Sequence[Any], options: Options, grain: Sizes | None
    ) -> None:
        network = operator._network
        self.names = network.graph.input_names
        inputs = [_prepared(*each, given) for each in zip(given, self.names, strict=True)]
        threads, limit = thread_ceiling(options.threads), limit_bytes(options.memory_limit)
        channels_last = options.channels_last
        if (plan := options.plan) is not None:
            network.check_plan(plan, inputs, options)
            threads, limit = plan.threads, limit or plan._request.memory_limit
            channels_last = plan._request.channels_last
        shapes = {name: array.shape for name, array in zip(self.names, inputs, strict=True)}
        self.request = make_request(shapes, 1, limit, channels_last, streamed=True)
        self.found = found = splitting(network.graph, self.request)
        self.divisions = _divisions(found, inputs, options, grain)
        images, rows, columns = (spans[0][1] for spans in self.divisions)
        largest = found.piece_request(images, (rows, columns))
        make_plan(network.graph, largest)  # so that too low a limit is refused here and now
        self.size = largest.piece
        self.limits = Limits(threads, limit, math.prod(map(len, self.divisions)))
        self.graph = TaskGraph("piece", list(filter(is_dask, inputs)))
        self.model = self.graph.hold(model_key(network), operator)
        cut = self.size is not None
        self.sources = [source_of(x, channels_last, cut, self.graph) for x in inputs]
        self.regions = [
            {span: found.portable_inputs(axis, span) for span in self.divisions[1 + axis]}
            for axis in AXES
        ]

    def _box(self, images: Pair, channels: int, rows: Pair, columns: Pair) -> Box:
        return tuple(in_array_order(self.request, images, (0, channels), rows, columns))

    def task(self, images: Pair, rows: Pair, columns: Pair) -> tuple[Any, ...]:
        count, first = images[1] - images[0], images[0] if self.request.batched else None
        down, across = map(self.found.cutter.spans, AXES, (rows, columns))
        regions = [self.regions[0][rows], self.regions[1][columns]]
        if self.size is None:
            # The worker's plan is then free to cut the network anywhere.
            regions = [[(0, shape.extents[axis]) for shape in self.request.shapes] for axis in AXES]
        parts = [
            source.parts(self._box(images, shape.channels, *region))
            for source, shape, *region in zip(
                self.sources, self.request.shapes, *regions, strict=True
            )
        ]
        shapes = map(self.request._replace(images=count).array_shape, self.request.shapes)
        piece = Piece(
            dict(zip(self.names, shapes, strict=True)),
            self.request.channels_last,
            self.limits,
            self.size,
            list(zip(down.stages, across.stages, strict=True)),
            [[_rebased(box, first) for box in boxes] for boxes in parts],
            [
                self._box((0, count), shape.channels, *spans)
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
        channels = [(0, self.found.outputs[index].channels)]
        axes = in_array_order(self.request, batch, channels, rows, columns)
        chunks = tuple(map(box_shape, axes))
        return self.graph.array(chunks, entry=index if len(self.found.outputs) > 1 else None)


def lazy_call(
    operator: Any, given: Sequence[Any], options: Options, grain: Sizes | None = None
) -> list[Any]:
    """A lazy array for each output, with chunks that are multiples of `grain`."""
    check_no_progress(options)
    job = _Job(operator, given, options, grain)
    for numbered in itertools.product(*map(enumerate, job.divisions)):
        (image, row, column), spans = zip(*numbered, strict=True)
        place = in_array_order(job.request, image, 0, row, column)
        job.graph.tasks[job.graph.name, *place] = job.task(*spans)
    return [job.output(index) for index in range(len(job.found.outputs))]
