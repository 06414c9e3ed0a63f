"""Dynamic quantisation: to the 256 steps that span an image's values and 0."""

from collections.abc import Sequence

from rowband.machine.records import record
from rowband.planner.kernels.specs import ONLY_INTERLEAVED, Kernel, Operand, StepSpec
from rowband.planner.ops.base import BandOp, Lowering
from rowband.planner.ops.pooling import add_extreme

_RANGES = Kernel(
    "ranges", ONLY_INTERLEAVED, 0, reads_window=True, whole_pixels=True, pools_channels=True
)
_FIND_GRID = _RANGES._replace(name="find_grid")
_TO_GRID = Kernel("to_grid", ONLY_INTERLEAVED, 3, per_channel=True, label="quantise")


@record
class FindGrid(BandOp):
    """A pixel with the scale and the zero point."""

    def channels(self, inputs: Sequence[int]) -> int:
        return 2

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return 1

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        cells = step._replace(kernel=_RANGES, input_channels=into.steps[sources[0]].shape.channels)
        return add_extreme(cells, _FIND_GRID, sources[0], into)


@record
class ToGrid(BandOp):
    """An image as distances from the zero point of the grid that is its second input."""

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return into.add(step, kernel=_TO_GRID, inputs=(Operand(sources[0]),), lookup=sources[1])
