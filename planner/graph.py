"""A band graph: band operators whose weights stay with the caller, known by their node's index."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rowband.machine.errors import CapacityError
from rowband.machine.isa import Isa
from rowband.machine.limits import Machine
from rowband.planner.geometry import Shape
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.networks import NetworkSpec
from rowband.planner.kernels.specs import ELEMENTWISE, Operand, StepSpec
from rowband.planner.ops.base import BandOp, Lowering, Source
from rowband.planner.requests import Conditions
from rowband.planner.schedule.schedules import Scheduler
from rowband.planner.sizes import Formulas, Slots, Trace, resolved

_MOST_LOWERINGS = 16
_LONGEST_SIDE = 2**31


class Node(NamedTuple):
    name: str
    op: BandOp
    inputs: tuple[int, ...]
    shape: Shape


class _Lowered(NamedTuple):
    isa: Isa
    precision: str
    formulas: Formulas
    spec: NetworkSpec
    scheduler: Scheduler


class BandGraph:
    """The first nodes are the sources, and each node comes after its inputs. Sizes may be symbolic.

    Its steps depend a little on the sizes, so the last few lowerings are kept, with their guards.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        self.nodes, self.outputs = nodes, outputs
        self.input_count = sum(isinstance(node.op, Source) for node in nodes)
        self._lowerings: list[_Lowered] = []

    def _lower(self, isa: Isa, precision: str) -> NetworkSpec:
        into, step_of = Lowering(precision == "fast"), list[int]()
        uses = Counter([*self.outputs, *(source for node in self.nodes for source in node.inputs)])
        for into.node, (name, op, inputs, shape) in enumerate(self.nodes):
            sources = [step_of[source] for source in inputs]
            copy = StepSpec(ELEMENTWISE, name, shape, tuple(map(Operand, sources)))
            step_of.append(made := op.lower(copy, sources, into))
            into.uses[made] += uses[into.node] - sources.count(made)
        outputs = [step_of[node] for node in self.outputs]
        live = {*range(self.input_count), *outputs}
        for index in reversed(range(len(into.steps))):
            if index in live:
                live.update(into.steps[index].needs)
        place = {old: new for new, old in enumerate(sorted(live))}
        steps = [
            step._replace(
                inputs=tuple(Operand(place[source], reaches) for source, reaches in step.inputs),
                lookup=place.get(step.lookup, -1),
                input_channels=int(step.input_channels),  # a kernel is chosen for one number
            )
            for step in map(into.steps.__getitem__, place)
        ]
        return NetworkSpec(steps, self.input_count, tuple(map(place.__getitem__, outputs)), isa)

    def _check_bounds(self, slots: Slots, images: int, machine: Machine) -> None:
        """Byte offsets must fit an index, as must the product of two positions."""
        for node in self.nodes:
            shape = resolved(node.shape, slots)
            if (size := 4 * max(images, 1) * shape.elements) > machine.max_index:
                raise CapacityError(
                    f"{node.name}: {images} images of {shape} take {size:,} bytes, but this "
                    f"machine indexes {machine.max_index:,}; use a smaller input"
                )
            if max(shape.extents) > _LONGEST_SIDE:
                raise CapacityError(
                    f"{node.name}: an image of {shape} has a side over {_LONGEST_SIDE:,}; "
                    "use a smaller input"
                )

    def network(self, slots: Slots, images: int, under: Conditions) -> tuple[Network, Scheduler]:
        """At the sizes in the slots of the trace that made the graph."""
        machine, kind = under.machine, (under.machine.vectors, under.precision)
        for lowered in self._lowerings:
            if lowered[:2] == kind and (filled := lowered.formulas.evaluate(slots)) is not None:
                break
        else:
            self._check_bounds(slots, images, machine)
            with Trace(slots) as trace:
                lowered = _Lowered(*kind, trace.formulas, self._lower(*kind), Scheduler())
            filled = trace.slots
        others = [each for each in self._lowerings if each is not lowered]
        self._lowerings = [lowered, *others[: _MOST_LOWERINGS - 1]]
        try:
            network = Network(lowered.spec, filled)
        except OverflowError:
            self._check_bounds(slots, images, machine)
            raise
        if (
            network.longest_side > _LONGEST_SIDE
            or 8 * max(images, 1) * network.most_elements > machine.max_index
        ):
            self._check_bounds(slots, images, machine)
        return network, lowered.scheduler
