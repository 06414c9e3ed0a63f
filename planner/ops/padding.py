"""Adding and removing rows and columns."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import AXIS_NAMES, Pair, Reach, Window
from rowband.planner.kernels.specs import Kernel, Operand, StepSpec
from rowband.planner.ops.base import BandOp, Lowering
from rowband.planner.sizes import derived, slots_in

_PAD = Kernel("pad", per_channel=True)


def _reach(mode: str, before: int, after: int) -> Reach:
    """Padding copies from inside the image, so a position may read beyond its own."""
    copies = {"reflect": 2, "replicate": 1}.get(mode, 0)
    above, below = (copies and copies * derived(max, side, 0) for side in (before, after))
    return Reach(1, 1, -before - below, -before + above)


@record
class Pad(BandOp):
    """Negative amounts crop."""

    amounts: tuple[Pair, ...]  # for each axis, or one pair for all
    mode: str = "constant"
    fill: float = 0.0

    @property
    def spatial_axes(self) -> int | None:
        return len(self.amounts) if self.amounts[1:] else None

    def over(self, axes: int) -> Self:
        return self if self.amounts[1:] else replace(self, amounts=self.amounts * axes)

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        padding, extent, name = self.amounts[axis], inputs[0], AXIS_NAMES[axis]
        if self.mode == "reflect" and any(side >= extent for side in padding):
            raise GeometryError(
                f"reflect padding {padding} must be less than the {name}, {extent}; "
                "use less padding, or replicate"
            )
        if extent + sum(padding) < 1:
            raise GeometryError(f"cropping {-sum(padding)} leaves nothing of {name} {extent}")
        return extent + sum(padding)

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        is_idle = into.pads_nothing and slots_in(self.amounts)
        return sources[0] if is_idle else self.add_step(step, sources, into)

    def add_step(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        rows, columns = (_reach(self.mode, *pair) for pair in self.amounts[:2])
        shape = self.shape([into.steps[sources[0]].shape], len(self.amounts))
        step = StepSpec(_PAD, step.name, shape, (Operand(sources[0], (rows, columns)),))
        windows = [Window(before=before) for before, _ in self.amounts]
        return into.add(step, windows=windows, mode=self.mode, fill=self.fill)


@record
class CropLike(BandOp):
    """The middle of the first input, at the size of the second."""

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        if inputs[0] < inputs[1]:
            raise GeometryError(f"{AXIS_NAMES[axis]} {inputs[0]} cannot be cropped to {inputs[1]}")
        return inputs[1]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        excess = list(map(operator.sub, into.steps[sources[0]].shape.extents, step.shape.extents))
        amounts = tuple((-(cut // 2), cut // 2 - cut) for cut in excess)
        return Pad(amounts).add_step(step, sources, into) if any(excess) else sources[0]
