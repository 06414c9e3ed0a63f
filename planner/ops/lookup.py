"""Operators that read anywhere: in a stored image, or in a constant."""

from collections.abc import Sequence

from rowband.machine.records import record
from rowband.planner.geometry import Shape, Window
from rowband.planner.kernels.specs import ONLY_INTERLEAVED, Kernel, Operand, StepSpec
from rowband.planner.ops.base import BandOp, Lowering, OnPictures

_REMAP = Kernel("remap", per_channel=True, tabled=True)
_CONSTANT = _REMAP._replace(label="constant")
_GRID_SAMPLE = Kernel("grid_sample", ONLY_INTERLEAVED, whole_pixels=True, finds_taps=True)


@record
class Remap(BandOp):
    """A table for each of three axes names the input's place for each that is `made`. The tables
    repeat, and have these `lengths`. A picture's third is one zero."""

    made: tuple[int, ...]
    lengths: tuple[int, ...]

    @property
    def spatial_axes(self) -> int:
        return len(self.made)

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return self.made[axis]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        windows = tuple(Window(dilation=length) for length in self.lengths)
        fields = {"windows": windows, "lookup": into.storable(sources[0])}
        return into.add(step, kernel=_REMAP, inputs=(), weights_node=into.node, **fields)


@record
class Constant(BandOp):
    """The same from its weight, which is [row][column][pixel of a line][channel], and has this
    `width` and `length`."""

    made: Shape
    lengths: tuple[int, ...]
    width: int
    length: int

    def shape(self, inputs: Sequence[Shape], axes: int) -> Shape:
        return self.made

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        pairs = zip((1, self.width, self.length), self.lengths, strict=False)
        windows = [Window(stride=extent, dilation=period) for extent, period in pairs]
        return into.add(step, kernel=_CONSTANT, windows=windows, weights_node=into.node)


@record
class GridSample(OnPictures):
    """The first image where the second says, which has x and y for each group of its channels."""

    taps: int
    padding: str  # "constant", "replicate" or "reflect"
    align_corners: bool

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[1]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        image, grid = sources
        return into.add(
            step,
            kernel=_GRID_SAMPLE,
            inputs=(Operand(grid),),
            lookup=into.storable(image),
            groups=int(into.steps[grid].shape.channels) // 2,
            windows=(Window(self.taps), Window(self.taps)),
            mode=self.padding,
            fill=0.0 if self.align_corners else 0.5,
        )
