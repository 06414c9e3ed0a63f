"""A band graph: band operators whose weights stay with the caller, known by their node's index."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from rowband.machine.errors import CapacityError
from rowband.machine.isa import Isa
from rowband.machine.limits import Machine
from rowband.planner.geometry import Shape
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.networks import NetworkSpec
from rowband.planner.kernels.specs import ELEMENTWISE, Operand, StepSpec
from rowband.planner.ops.base import BandOp, Lowering, Source
from rowband.planner.ops.padding import Pad
from rowband.planner.requests import Conditions, Request
from rowband.planner.schedule.classes import Classes, Loan
from rowband.planner.sizes import Slots, Trace, Traces, derived, resolved, slots_in

_MOST_LOWERINGS = 16
_LONGEST_SIDE = 2**31


class Node(NamedTuple):
    name: str
    op: BandOp
    inputs: tuple[int, ...]
    shape: Shape


def _any(*amounts: int) -> int:
    return int(any(amounts))


class BandGraph:
    """The first nodes are the sources, and each node comes after its inputs. Sizes may be symbolic.

    Its steps depend a little on the sizes, so the last few lowerings are kept, with their guards.
    """

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        self.nodes, self.outputs = nodes, outputs
        self.input_count = sum(isinstance(node.op, Source) for node in nodes)
        self._lowerings = Traces[Classes](_MOST_LOWERINGS)

    def _lower(self, isa: Isa, precision: str) -> NetworkSpec:
        # A guard for each of a U-Net's pads would give it a lowering for nearly every size.
        pads = [node.op.amounts for node in self.nodes if isinstance(node.op, Pad)]
        amounts = [side for each in filter(slots_in, pads) for pair in each for side in pair]
        into, step_of = Lowering(precision == "fast", not derived(_any, *amounts)), list[int]()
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

    def _lowered(self, slots: Slots, images: int, under: Conditions) -> tuple[Classes, list[Any]]:
        """At the sizes in the slots of the trace that made the graph."""
        machine, isa = under.machine, under.machine.vectors

        def lower() -> tuple[Classes, Trace]:
            self._check_bounds(slots, images, machine)
            with Trace(slots) as trace:
                return Classes(self._lower(isa, under.precision)), trace

        classes, filled = self._lowerings.find((isa, under.precision), slots, lower)
        image_bytes = machine.max_index / max(images, 1)
        if not classes.spec.is_well_within(filled, _LONGEST_SIDE, image_bytes):
            self._check_bounds(slots, images, machine)
        return classes, filled

    def sized_spec(self, slots: Slots, images: int, under: Conditions) -> tuple[NetworkSpec, Any]:
        classes, filled = self._lowered(slots, images, under)
        return classes.spec, filled

    def network(self, slots: Slots, images: int, under: Conditions) -> Network:
        return Network(*self.sized_spec(slots, images, under))

    def lend(self, slots: Slots, request: Request, thorough: bool) -> Loan:
        classes, filled = self._lowered(slots, request.images, request.under)
        return classes.lend(filled, request, thorough)
