"""A network that pools globally, as a series of networks that workers can share.

It is cut before and after each step that makes one pixel of an image. The segments between the cuts
split by rows and columns like any network. Those that total an image's cells, or work on single
pixels, are small. Every step keeps the method and the tile grid that it has in the whole network,
and so its bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from rowband.planner.graph import BandGraph
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.networks import NetworkSpec
from rowband.planner.kernels.specs import ELEMENTWISE, INPUT, Operand, StepSpec
from rowband.planner.requests import Conditions
from rowband.planner.schedule import stages
from rowband.planner.sizes import Slots, Trace, resolved


class Segment:
    """It stands in for a band graph. Its inputs and outputs are images of the whole network, known
    by their steps."""

    def __init__(
        self, whole: Callable[[Conditions], Any], spec: NetworkSpec, section: stages.Section
    ) -> None:
        """`whole` gives the whole network and its slots."""
        self._whole, self._computed = whole, section.computed
        needs = (source for index in section.computed for source in spec.patterns[index].needs)
        self.inputs = sorted(set(needs).difference(section.computed))
        self.outputs = sorted({*section.stored, *(spec.outputs[i] for i in section.outputs)})

    def network(self, slots: Slots, images: int, under: Conditions) -> Network:
        whole, slots = self._whole(under)
        specs = [StepSpec(INPUT, whole.steps[i].name, whole.steps[i].shape) for i in self.inputs]
        place = {index: number for number, index in enumerate(self.inputs)}
        copies = {-1: -1}  # a step looks up a stored image, never an input
        for index in self.inputs:
            if any(whole.steps[reader].lookup == index for reader in self._computed):
                copies[index] = len(specs)
                copy = {"kernel": ELEMENTWISE, "inputs": (Operand(place[index]),)}
                specs.append(specs[place[index]]._replace(**copy))  # type: ignore[arg-type]
        for index in self._computed:
            own = whole.steps[index].spec
            own = StepSpec(own.kernel, *resolved(own[1:], slots))
            inputs = tuple(Operand(place[source], reaches) for source, reaches in own.inputs)
            place[index] = len(specs)
            specs.append(own._replace(inputs=inputs, lookup=(place | copies)[own.lookup]))
        outputs = tuple(place[index] for index in self.outputs)
        with Trace([]) as trace:
            spec = NetworkSpec(specs, len(self.inputs), outputs, under.machine.vectors)
        network = Network(spec, trace.slots)
        for index in self._computed:
            network.steps[place[index]].follow(whole.steps[index])
        return network


def segments_of(graph: BandGraph, slots: Slots, images: int, under: Conditions) -> list[Segment]:
    """None, unless that frees the network's large images to be split."""

    @functools.cache
    def whole(under: Conditions) -> tuple[Network, Slots]:
        spec, filled = graph.sized_spec(slots, images, under)
        return Network(spec, filled), filled

    network = whole(under)[0]
    steps, spec, cuts = network.steps, network.spec, set(network.spec.forced_cuts)
    for index, step in enumerate(steps):
        if step.lookup >= 0 and not steps[step.lookup].is_vector():
            return []
        if step.is_vector() and not all(steps[source].is_vector() for source in step.sources):
            # Only the next step of its own network can read a total.
            end = index + 1 + spec.patterns[index].is_total
            cuts = cuts - {index + 1} | {index, end}
    if cuts == set(spec.forced_cuts) or min(spec.outputs) < spec.input_count:
        return []
    sections = stages.cut(network, sorted(cuts), math.inf, set(), (), math.inf)
    return [Segment(whole, spec, section) for section in sections]
