"""Carrying a mapping through a whole network, from its inputs or from its outputs.

Steps are NCHW, since a volume's lines stay whole. The user's arrays may be channels-last or have no
batch axis, so a mapping is reordered at each end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rowband.planner.geometry import Shape
from rowband.planner.kernels.algorithms import Network
from rowband.planner.kernels.steps import Step
from rowband.planner.requests import Request
from rowband.planner.sharding import einsum
from rowband.planner.sharding.einsum import UNSPLIT, Notation
from rowband.planner.sharding.mesh import WHOLE
from rowband.planner.sharding.repartition import Repartition, repartitions
from rowband.planner.sharding.rules import CONVOLUTION


class Flow(NamedTuple):
    """The mappings of the arrays are in the user's axis order, and those of the steps NCHW."""

    inputs: list[list[int]]
    steps: list[list[int]]
    outputs: list[list[int]]
    changes: list[tuple[Step, Repartition]]  # each with the step that needs it


def _notation(step: Step) -> Notation:
    """Of the images that a step needs. Rows and columns keep their letters through any window,
    whose reach gives the halo, unless the step makes a single pixel."""
    first, made = CONVOLUTION.inputs[0], CONVOLUTION.output
    whole = "hw" if step.shape.extents[:2] == (1, 1) else ""
    spec = step.spec
    if not step.method.is_convolution or spec.groups > 1:
        made = first
        depthwise = spec.groups == spec.input_channels == step.channels
        whole += "" if spec.kernel.per_channel or depthwise else "c"
    looked_up = [made[:2] + 2 * UNSPLIT] * (step.lookup >= 0)
    inputs = (*[first, *[made] * len(step.sources)][: len(step.sources)], *looked_up)
    return Notation(inputs, made).keeping_whole(whole)


class Propagation:
    def __init__(self, network: Network, request: Request) -> None:
        self.network, self.request = network, request
        self._notations = [_notation(step) for step in network.steps]

    def from_array(self, mapping: Sequence[int]) -> list[int]:
        by_axis = dict(zip(self.request.in_array_order(*range(5)), mapping, strict=True))
        return [by_axis.get(axis, WHOLE) for axis in range(4)]

    def to_array(self, mapping: Sequence[int]) -> list[int]:
        return self.request.in_array_order(*mapping, WHOLE)

    def _flow(self, steps: list[list[int]], changes: list[tuple[Step, Repartition]]) -> Flow:
        inputs = [self.to_array(mapping) for mapping in steps[: self.network.spec.input_count]]
        outputs = [self.to_array(steps[index]) for index in self.network.spec.outputs]
        return Flow(inputs, steps, outputs, changes)

    @staticmethod
    def _fitted(mapping: Sequence[int], shape: Shape) -> list[int]:
        """A single pixel has no rows or columns to split."""
        return [*mapping[:2], WHOLE, WHOLE] if shape.extents[:2] == (1, 1) else list(mapping)

    def forward(self, mesh: Sequence[int], inputs: Sequence[Sequence[int]]) -> Flow:
        """Where the inputs' splits lead, and the repartitions that they need on the way."""
        steps = self.network.steps
        found = [
            self._fitted(self.from_array(mapping), step.shape)
            for mapping, step in zip(inputs, steps, strict=False)
        ]
        changes: list[tuple[Step, Repartition]] = []
        for step, notation in list(zip(steps, self._notations, strict=True))[len(found) :]:
            if not notation.inputs:  # a constant, which is made as its readers want it
                found.append(self._fitted(found[-1] if found else [WHOLE] * 4, step.shape))
                continue
            rule = einsum.forward(notation, [found[source] for source in step.spec.needs])
            moves = [
                (steps[source].shape, found[source], needed, list[int]())
                for source, needed in zip(step.spec.needs, rule.inputs, strict=True)
                if found[source] != needed
            ]
            if rule.partial:
                # The bias and the activation need whole sums.
                moves.append((step.shape, rule.output, rule.output, rule.partial))
            for shape, source, target, partial in moves:
                sizes = (
                    self.request.images,
                    shape.channels,
                    shape.height,
                    shape.width * shape.length,
                )
                needed = repartitions(mesh, sizes, source, target, partial)
                changes += [(step, change) for change in needed]
            found.append(rule.output)
        return self._flow(found, changes)

    def backward(self, output: Sequence[int]) -> Flow:
        """What every output being split like this asks of each step and of the inputs.

        Where an image's readers disagree on an axis it stays whole, since a slice costs nothing.
        """
        steps = self.network.steps
        asked: list[list[list[int]]] = [[] for _ in steps]
        for index in self.network.spec.outputs:
            asked[index].append(self.from_array(output))
        found: list[list[int]] = [[] for _ in steps]
        for index in reversed(range(len(steps))):
            axes = zip(*(asked[index] or [[WHOLE] * 4]), strict=True)
            agreed = [each[0] if len(set(each)) == 1 else WHOLE for each in axes]
            if not steps[index].spec.needs:
                found[index] = self._fitted(agreed, steps[index].shape)
                continue
            rule = einsum.backward(self._notations[index], agreed)
            found[index] = rule.output
            for source, needed in zip(steps[index].spec.needs, rule.inputs, strict=True):
                asked[source].append(needed)
        return self._flow(found, [])
