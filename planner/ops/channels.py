"""Operators along each pixel's channels."""

from collections.abc import Sequence

from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.kernels.specs import CONCAT, SELECT, Kernel, StepSpec
from rowband.planner.ops.base import BandOp, Lowering, agreed

MOST_SELECTED_INPUTS = 8
_ACROSS = Kernel("across", reads=6, whole_pixels=True, label="{mode} of channels")


@record
class Concat(BandOp):
    def channels(self, inputs: Sequence[int]) -> int:
        return sum(inputs)

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return agreed(axis, inputs)

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return into.add(step, kernel=CONCAT)


@record
class Select(BandOp):
    """`made` channels, each a copy of one among the first `needed` of the inputs together."""

    needed: int
    made: int
    first: int | None = None  # if they are consecutive, in a single input

    def channels(self, inputs: Sequence[int]) -> int:
        if sum(inputs) < self.needed:
            raise GeometryError(f"it takes at least {self.needed} channels, not {sum(inputs)}")
        return self.made

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        firsts = () if self.first is None else (self.first,)
        return into.add(step, kernel=SELECT, weights_node=into.node, first_channels=firsts)


@record
class Across(BandOp):
    """A function of all the channels of each pixel, or of each group of them."""

    mode: str  # "sum", "maximum", "argmax", "softmax", "log_softmax" or "standardise"
    epsilon: float = 0.0
    groups: int = 1

    def channels(self, inputs: Sequence[int]) -> int:
        return self.groups if self.mode in ("sum", "maximum", "argmax") else inputs[0]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return into.add(step, kernel=_ACROSS, mode=self.mode, fill=self.epsilon, groups=self.groups)
