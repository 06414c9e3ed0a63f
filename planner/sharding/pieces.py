"""Pieces of a network's output, and the exact region of each input that one needs.

A piece is a rectangle of the plan for the whole image, so it uses the same kernels and tile grids
and gives the same bits. Its regions follow from the steps' reaches and grids. Positions are in the
coordinates of the largest stage, which are those of the largest output.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from rowband.machine.caching import CachedProperty
from rowband.machine.isa import every_isa
from rowband.machine.limits import Machine
from rowband.planner.geometry import AXES, Pair, ceil_div
from rowband.planner.graph import BandGraph
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.prices import Prices
from rowband.planner.requests import Request
from rowband.planner.schedule import stages
from rowband.planner.schedule.bands import Axis
from rowband.planner.schedule.pricing import Setting, StageModel
from rowband.planner.sharding.mesh import IMAGE_AXES, WHOLE, hull, mapping_of_split
from rowband.planner.sharding.propagation import Propagation
from rowband.planner.sharding.segments import Segment
from rowband.planner.sizes import Slots

SPATIAL_AXES = IMAGE_AXES[2:]


class Spans(NamedTuple):
    """One piece along one axis."""

    stages: list[Pair]  # of each stage, in its own coordinates
    inputs: list[Pair]
    outputs: list[Pair]
    computed: list[int]  # positions, for every step of every stage


def _along(model: StageModel, axis: int) -> Axis:
    return model.columns if axis else model.rows


def _stores(model: StageModel) -> bool:
    return any(step.method.is_store and step.image >= 0 for step in model.steps)


class Cutter:
    """Cuts stages that keep no image between them. A stage that keeps a vector is done whole."""

    def __init__(self, models: Sequence[StageModel], input_count: int, output_count: int) -> None:
        self.models, self.input_count, self.output_count = models, input_count, output_count
        rows, columns = (max(_along(model, axis).extent for model in models) for axis in AXES)
        self.extents = rows, columns
        self._pixel_seconds = [step.pixel_seconds for model in models for step in model.models]
        self._spans: dict[tuple[int, Pair], Spans] = {}

    def spans(self, axis: int, span: Pair) -> Spans:
        if (axis, span) not in self._spans:
            self._spans[axis, span] = self._find_spans(axis, *span)
        return self._spans[axis, span]

    def _find_spans(self, axis: int, start: int, stop: int) -> Spans:
        found = Spans([], [(0, 0)] * self.input_count, [(0, 0)] * self.output_count, [])
        for model in self.models:
            along, extent = _along(model, axis), self.extents[axis]
            own = start * along.extent // extent, stop * along.extent // extent
            own = (0, along.extent) if _stores(model) else own
            found.stages.append(own)
            for step, each in zip(model.steps, along.spans(*own), strict=True):
                span = each.start, each.end
                found.computed.append(span[1] - span[0])
                if step.method.is_load and step.image < self.input_count:
                    found.inputs[step.image] = hull([found.inputs[step.image], span])
                elif step.method.is_store and step.image < 0:
                    found.outputs[~step.image] = span
        return found

    def typical(self, axis: int, size: int) -> Spans:
        """Of a full piece in the middle, when the axis is cut into pieces of this size."""
        extent = self.extents[axis]
        start = min(ceil_div(extent, size) // 2 * size, max(extent - size, 0))
        return self.spans(axis, (start, min(start + size, extent)))

    def seconds(self, rows: Spans, columns: Spans) -> float:
        """The arithmetic of one image's piece on one thread, with its halos."""
        parts = zip(self._pixel_seconds, rows.computed, columns.computed, strict=True)
        return sum(seconds * down * across for seconds, down, across in parts)

    def scale(self, axis: int, image: int) -> Fraction:
        """Positions of an input for each position of a piece."""
        for model in self.models:
            along = _along(model, axis)
            for step, track in zip(model.steps, along.tracks, strict=True):
                if step.method.is_load and step.image == image:
                    return Fraction(track.num * along.extent, track.den * self.extents[axis])
        return Fraction(1)


class Splitting:
    """The ways in which a network's work can be split between workers.

    Channels never are: their sums would be added in another order, and the bits would change.
    """

    def __init__(self, graph: BandGraph | Segment, slots: Slots, request: Request) -> None:
        self.request, self._graph, self._slots = request, graph, slots
        self.network = network = self._network(request.under.machine)
        self.inputs = [step.shape for step in network.steps[: network.spec.input_count]]
        self.outputs = [network.steps[index].shape for index in network.spec.outputs]
        self.cutter = self._cutter(network, request.under.machine)
        self.propagation = Propagation(self.network, request)
        # For each axis that cannot be split, the reason.
        self.obstacles = {
            axis: reason for axis in ("batch", *SPATIAL_AXES) if (reason := self._obstacle(axis))
        }

    def _network(self, machine: Machine) -> Network:
        under = self.request.under._replace(machine=machine)
        return self._graph.network(self._slots, self.request.images, under)

    def _cutter(self, network: Network, machine: Machine) -> Cutter:
        setting = Setting(Prices(self.request.under.costs, machine), 1, 0, 0)
        sections = stages.cut(network, network.spec.forced_cuts, 0, set(), (), 0)
        models = [
            StageModel(stages.stage_steps(network, each, True, ()), setting) for each in sections
        ]
        return Cutter(models, len(self.inputs), len(self.outputs))

    def _obstacle(self, axis: str) -> str | None:
        if axis == "batch" and not self.request.batched:
            return "the input has no batch axis"
        mapping = self.propagation.to_array(mapping_of_split(axis))
        flow = self.propagation.forward((2,), [mapping] * len(self.inputs))
        for step, change in flow.changes:
            if change.operation != "slice":
                pools = step.method.name.endswith(("total", "pool"))
                what = "is a global pool" if pools else "makes one pixel of the whole image"
                return f"{step.name.removesuffix(' total')} {what}"
        if axis == "batch":
            return None
        for model in filter(_stores, self.cutter.models):
            # Every piece would repeat this stage, so it may only turn vectors into a vector.
            if any(not s.is_vector() or s.image < 0 for s in model.steps):
                return f"{model.steps[-1].name} is needed whole"
        if self.cutter.extents[SPATIAL_AXES.index(axis)] == 1:
            return f"the output's {axis} can only be computed together"
        return None

    def piece_request(self, images: int, sizes: Pair) -> Request:
        """For a worker that computes some images, in pieces of at most these rows and columns."""
        extents = self.cutter.extents
        piece = None if sizes == extents else (sizes, extents)
        return self.request._replace(images=max(images, 1), piece=piece)

    @property
    def by_batch_only(self) -> bool:
        return all(axis in self.obstacles for axis in SPATIAL_AXES)

    def surviving(self, mapping: Sequence[int]) -> list[int]:
        """An NCHW mapping without the splits that workers cannot keep."""
        return [
            WHOLE if axis == "channels" or axis in self.obstacles else dimension
            for axis, dimension in zip(IMAGE_AXES, mapping, strict=True)
        ]

    @CachedProperty
    def _every_cutter(self) -> list[Cutter]:
        machines = (Machine(isa, 1, 1, 1, 1, 1, family) for family, isa in every_isa())
        return [self._cutter(self._network(each), each) for each in machines]

    def portable_inputs(self, axis: int, span: Pair) -> list[Pair]:
        """The inputs' regions for a worker of any instruction set, since their tiles differ."""
        needs = (cutter.spans(axis, span).inputs for cutter in self._every_cutter)
        return [hull(spans) for spans in zip(*needs, strict=True)]
