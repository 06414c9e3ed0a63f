"""Placing a network on a mesh: which axis each mesh dimension splits, and what each worker does."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rowband.machine.sizes import format_bytes
from rowband.planner.geometry import AXES, Pair, ceil_div
from rowband.planner.requests import Request
from rowband.planner.schedule.schedules import Schedule
from rowband.planner.sharding.mesh import (
    IMAGE_AXES,
    WHOLE,
    Box,
    box_elements,
    check_distinct,
    checked_mapping,
    checked_mesh,
    even_share,
    even_split,
    overlap,
)
from rowband.planner.sharding.pieces import Splitting
from rowband.planner.sharding.propagation import Flow
from rowband.planner.sharding.record import Option, Sharding, Worker, idle_worker
from rowband.planner.sharding.repartition import Repartition, repartitions

_MOST_ALTERNATIVES = 3


class _Candidate(NamedTuple):
    mesh: tuple[int, ...]
    mapping: tuple[int, ...]  # NCHW, of the work

    @property
    def counts(self) -> list[int]:
        return [1 if dimension == WHOLE else self.mesh[dimension] for dimension in self.mapping]


class _Priced(NamedTuple):
    candidate: _Candidate
    flow: Flow
    moves: list[tuple[str, Repartition]]
    splits: dict[str, int]
    seconds: float


def _divisors(number: int) -> list[int]:
    return [each for each in range(number, 0, -1) if number % each == 0]


def _factored(workers: int) -> Iterator[_Candidate]:
    """Every mesh of this many workers, with a dimension for each axis that it splits."""
    for batch in _divisors(workers):
        for rows in _divisors(workers // batch):
            counts = batch, 1, rows, workers // batch // rows
            dimensions = itertools.count()
            mapping = tuple(next(dimensions) if count > 1 else WHOLE for count in counts)
            yield _Candidate(tuple(count for count in counts if count > 1) or (1,), mapping)


def _assigned(mesh: tuple[int, ...]) -> Iterator[_Candidate]:
    """Every way to give the batch, the rows and the columns a dimension of their own, or none."""
    for batch, rows, columns in itertools.product([*range(len(mesh)), WHOLE], repeat=3):
        used = [dimension for dimension in (batch, rows, columns) if dimension != WHOLE]
        if len(set(used)) == len(used):
            yield _Candidate(mesh, (batch, WHOLE, rows, columns))


def _given_mapping(mapping: Any, request: Request, mesh: Sequence[int], name: str) -> Any:
    if mapping is not None:
        mapping = checked_mapping(mapping, 3 + request.batched + request.is_volume, mesh, name)
        check_distinct(mapping, name)
    return mapping


class Placement:
    """It keeps the most workers busy, and among such placements takes the fastest.

    A bare number of workers is factored freely, unless a mapping refers to its one dimension.
    """

    def __init__(
        self,
        found: Splitting,
        input_names: list[str],
        output_names: list[str],
        mesh: Any,
        arriving: Any,
        wanted: Any,
    ) -> None:
        self.found, self.input_names, self.output_names = found, input_names, output_names
        self.cutter, self.propagation, self.whole = found.cutter, found.propagation, found.request
        shape = checked_mesh(mesh)
        self.arriving = _given_mapping(arriving, self.whole, shape, "input_mapping")
        self.wanted = _given_mapping(wanted, self.whole, shape, "output_mapping")
        # Along NCHW, in the coordinates of pieces.
        self.extents = self.whole.images, 1, *self.cutter.extents
        free = not hasattr(mesh, "__iter__") and not self.arriving and not self.wanted
        candidates = dict.fromkeys(
            each._replace(mapping=tuple(found.surviving(each.mapping)))
            for each in (_factored(shape[0]) if free else _assigned(shape))
        )
        self._chosen, *self._others = sorted(
            map(self._price, candidates),
            key=lambda each: (-math.prod(each.splits.values()), each.seconds),
        )
        images, _, rows, columns = map(ceil_div, self.extents, self._chosen.candidate.counts)
        self.request = found.piece_request(images, (rows, columns))  # of the busiest worker

    def _moves(self, mesh: tuple[int, ...], flow: Flow) -> Iterator[tuple[str, Repartition]]:
        """From how the inputs arrive, and to how the outputs are wanted."""
        ends = [
            (name, shape, self.arriving or mapping, mapping)
            for name, shape, mapping in zip(
                self.input_names, self.found.inputs, flow.inputs, strict=True
            )
        ] + [
            (name, shape, mapping, self.wanted or mapping)
            for name, shape, mapping in zip(
                self.output_names, self.found.outputs, flow.outputs, strict=True
            )
        ]
        for name, shape, source, target in ends:
            for move in repartitions(mesh, self.whole.array_shape(shape), source, target):
                yield name, move

    def _price(self, candidate: _Candidate) -> _Priced:
        """By the arithmetic and the traffic of a worker in the middle."""
        flow = self.propagation.backward(self.propagation.to_array(candidate.mapping))
        moves = list(self._moves(candidate.mesh, flow))
        counts = list(map(min, candidate.counts, self.extents))
        images, _, *sizes = map(ceil_div, self.extents, candidate.counts)
        rows, columns = map(self.cutter.typical, AXES, sizes)
        halo = 0.0
        for shape, down, across in zip(self.found.inputs, rows.inputs, columns.inputs, strict=True):
            own = shape.elements / (counts[2] * counts[3])
            halo += max(box_elements(((0, shape.channels * shape.length), down, across)) - own, 0)
        moved = sum(move.moved_bytes for _, move in moves) / math.prod(candidate.mesh)
        threads = min(self.whole.under.threads, self.whole.under.machine.cores)
        seconds = images * self.cutter.seconds(rows, columns) / threads
        seconds += (4 * images * halo + moved) * self.whole.under.costs.network_byte
        splits = {axis: n for axis, n in zip(IMAGE_AXES, counts, strict=True) if axis != "channels"}
        return _Priced(candidate, flow, moves, splits, seconds)

    def _inputs(
        self, chosen: _Priced, coordinates: Sequence[int], spans: Sequence[Pair]
    ) -> Iterator[tuple[Box, Box]]:
        """Each input's region, and the share of it that the worker holds to begin with."""
        rows, columns = map(self.cutter.spans, AXES, spans[2:])
        for index, shape in enumerate(self.found.inputs):
            own = (
                (0, size)
                if at == WHOLE
                else even_share(size, chosen.candidate.mesh[at], coordinates[at])
                for size, at in zip(
                    self.whole.array_shape(shape), chosen.flow.inputs[index], strict=True
                )
            )
            yield (
                self.whole.array_box(shape, spans[0], rows.inputs[index], columns.inputs[index]),
                tuple(own),
            )

    def _spans(self, candidate: _Candidate, coordinates: Sequence[int]) -> list[Pair] | None:
        """A worker's part of the work along NCHW, or None if it has none."""
        spans = [
            even_share(extent, count, 0 if dimension == WHOLE else coordinates[dimension])
            for extent, count, dimension in zip(
                self.extents, candidate.counts, candidate.mapping, strict=True
            )
        ]
        spare = any(at for d, at in enumerate(coordinates) if d not in candidate.mapping)
        return None if spare or not box_elements(tuple(spans)) else spans

    def _workers(self, chosen: _Priced, plan: Schedule) -> Iterator[Worker]:
        """`plan` is for the largest share of the batch, and its time is that of all the pieces."""
        mesh = chosen.candidate.mesh
        pieces = (
            [self.cutter.spans(axis, span) for span in even_split(extent, chosen.splits[name])]
            for axis, extent, name in zip(AXES, self.cutter.extents, IMAGE_AXES[2:], strict=True)
        )
        arithmetic = sum(itertools.starmap(self.cutter.seconds, itertools.product(*pieces)))
        moved = sum(move.moved_bytes for _, move in chosen.moves) // math.prod(mesh)
        for coordinates in itertools.product(*map(range, mesh)):
            spans = self._spans(chosen.candidate, coordinates)
            if spans is None:
                yield idle_worker(coordinates)._replace(traffic_bytes=moved)
                continue
            rows, columns = map(self.cutter.spans, AXES, spans[2:])
            boxes = [
                self.whole.array_box(shape, spans[0], *each)
                for shape, *each in zip(
                    self.found.outputs, rows.outputs, columns.outputs, strict=True
                )
            ]
            inputs = list(self._inputs(chosen, coordinates, spans))
            regions = [region for region, _ in inputs]
            halo_bytes = 4 * sum(box_elements(r) - box_elements(overlap(r, o)) for r, o in inputs)
            share = (spans[0][1] - spans[0][0]) / plan.request.images
            if arithmetic:
                share *= self.cutter.seconds(rows, columns) / arithmetic
            else:
                share /= chosen.splits["rows"] * chosen.splits["columns"]
            traffic = halo_bytes + moved
            arrays = 4 * sum(map(box_elements, (*boxes, *regions)))
            yield Worker(
                coordinates,
                dict(zip(self.output_names, boxes, strict=True)),
                dict(zip(self.input_names, regions, strict=True)),
                dict(zip(self.input_names, itertools.starmap(_halo, inputs), strict=True)),
                plan.workspace_bytes,
                arrays + plan.workspace_bytes + plan.weight_bytes,
                halo_bytes,
                traffic,
                plan.predicted_seconds * share + traffic * self.whole.under.costs.network_byte,
            )

    def _notes(self, mesh: tuple[int, ...], workers: Sequence[Worker]) -> Iterator[str]:
        obstacles = self.found.obstacles
        if self.found.by_batch_only:
            yield f"splits by batch only: {obstacles['rows']}"
        else:
            for axis in filter(obstacles.__contains__, IMAGE_AXES[2:]):
                yield f"cannot split by {axis}: {obstacles[axis]}"
        if self.arriving and self.propagation.from_array(self.arriving)[1] != WHOLE:
            flow = self.propagation.forward(mesh, [self.arriving] * len(self.found.inputs))
            sums = [(step, move) for step, move in flow.changes if move.operation == "reduce"]
            yield "the arriving split by channels is not kept" + "".join(
                f": {step.name} would reduce {format_bytes(move.moved_bytes)} of partial sums, "
                "in an order that changes the bits"
                for step, move in sums[:1]
            )
        if max(worker.memory_bytes for worker in workers) > self.whole.under.machine.memory_bytes:
            yield "a worker's whole share exceeds the machine's memory, so it must go in chunks"

    def sharding(self, plan: Schedule) -> Sharding:
        """From the schedule for its `request`."""
        chosen, workers = self._chosen, list(self._workers(self._chosen, plan))
        rivals = {tuple(chosen.splits.values()): chosen}
        for other in self._others:
            if math.prod(other.splits.values()) == math.prod(chosen.splits.values()):
                rivals.setdefault(tuple(other.splits.values()), other)
        layers = zip(self.found.network.steps, chosen.flow.steps, strict=True)
        return Sharding(
            chosen.candidate.mesh,
            chosen.splits,
            dict(zip(self.input_names, chosen.flow.inputs, strict=True)),
            dict(zip(self.output_names, chosen.flow.outputs, strict=True)),
            {step.name: mapping for step, mapping in layers if step.method.name != "input"},
            chosen.moves,
            workers,
            plan.weight_bytes,
            list(self._notes(chosen.candidate.mesh, workers)),
            [
                Option(other.splits, other.seconds / chosen.seconds if chosen.seconds else 1.0)
                for other in list(rivals.values())[1 : 1 + _MOST_ALTERNATIVES]
            ],
        )


def _halo(region: Box, own: Box) -> tuple[Pair, ...]:
    return tuple(
        (max(start - first, 0), max(last - stop, 0)) if first < last else (0, 0)
        for (first, last), (start, stop) in zip(region, own, strict=True)
    )
