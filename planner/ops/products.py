"""Products of two images, in groups of channels. Attention is made of these."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowband.planner.geometry import Pair, Reach, Shape, Window, ceil_div
from rowband.planner.kernels.specs import ONLY_INTERLEAVED, Kernel, Operand, StepSpec
from rowband.planner.ops.base import BandOp, Lowering
from rowband.planner.ops.pooling import Total

_MIX = Kernel("mix", ONLY_INTERLEAVED, whole_pixels=True, multiplies=True, label="matrix product")
_GRAM = _MIX._replace(name="gram", label="product over pixels")

# A sum over the whole image adds cells of this size, and then totals them exactly.
_CELL = (8, 64)


@dataclass(frozen=True)
class Mix(BandOp):
    """Each pixel of the first image, times the matrices of its window: one for each group.

    They are a pixel of the second image, [group][term][column]. That may have only one pixel.
    """

    groups: int
    window: Pair

    def channels(self, inputs: Sequence[int]) -> int:
        return inputs[1] * self.groups // inputs[0]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        pixels, matrices = sources
        channels = into.steps[pixels].shape.channels
        step = step._replace(kernel=_MIX, groups=self.groups, input_channels=channels)
        if into.steps[matrices].shape.extents == (1, 1):
            return into.add(step, inputs=(Operand(pixels),), lookup=into.storable(matrices))
        rows, columns = (Reach(1, size) for size in self.window)
        inputs = Operand(pixels), Operand(matrices, (rows, columns))
        return into.add(step, inputs=inputs, windows=tuple(Window(stride=n) for n in self.window))


@dataclass(frozen=True)
class Gram(BandOp):
    """For each window and group: the sum over its pixels of the outer product of two images."""

    groups: int
    window: Pair

    def channels(self, inputs: Sequence[int]) -> int:
        return inputs[0] * inputs[1] // self.groups

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0] // self.window[axis]

    def _add_cells(self, step: StepSpec, sources: Sequence[int], cell: Pair, into: Lowering) -> int:
        rows, columns = (Window(size, size) for size in cell)
        inputs = tuple(Operand(source, (rows.reach, columns.reach)) for source in sources)
        fields = {"groups": self.groups, "input_channels": self.groups, "windows": (rows, columns)}
        return into.add(step, kernel=_GRAM, inputs=inputs, **fields)

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        if step.shape.extents != (1, 1) or self.window[0] * self.window[1] <= _CELL[0] * _CELL[1]:
            return self._add_cells(step, sources, self.window, into)
        shape = Shape(step.shape.channels, *map(ceil_div, self.window, _CELL))
        cells = step._replace(name=f"{step.name} cells", shape=shape)
        return Total().lower(step, [self._add_cells(cells, sources, _CELL, into)], into)
