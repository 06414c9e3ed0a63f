"""Changing an image's size: by whole factors, by tables, or by trading channels for pixels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import Pair, Reach, Window
from rowband.planner.kernels.specs import (
    EITHER_LAYOUT,
    INTERLEAVED,
    ONLY_INTERLEAVED,
    PLANAR,
    Kernel,
    Operand,
    StepSpec,
)
from rowband.planner.ops.base import BandOp, Lowering, OnPictures

_NEAREST = Kernel("nearest", scatters=(PLANAR,), per_channel=True)
_BILINEAR = Kernel("bilinear", ONLY_INTERLEAVED, 6, per_channel=True)
_RESAMPLE = Kernel("resample", ONLY_INTERLEAVED, 0, reads_window=True, lists_taps=True, tabled=True)
_COPY_PLACES = Kernel("copy_places", ONLY_INTERLEAVED, tabled=True, label="remap")
_SHUFFLE = Kernel(
    "shuffle", (*EITHER_LAYOUT, (INTERLEAVED, PLANAR)), scatters=(PLANAR, INTERLEAVED)
)
_SPACE_TO_DEPTH = Kernel("space_to_depth", ONLY_INTERLEAVED, whole_pixels=True)
_DEPTH_TO_SPACE = Kernel("depth_to_space", ONLY_INTERLEAVED)


@record
class Upsample(BandOp):
    scale: tuple[int, ...]  # for each axis, or one for all
    mode: str = "nearest"  # or bilinear, by "half_pixel" or "align_corners"

    @property
    def spatial_axes(self) -> int | None:
        return len(self.scale) if self.scale[1:] else None

    def over(self, axes: int) -> Self:
        return self if self.scale[1:] else replace(self, scale=self.scale * axes)

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0] * self.scale[axis]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        if self.mode == "nearest":
            return into.add_enlarging(step, sources, self.scale, kernel=_NEAREST)
        return into.add_enlarging(step, sources, self.scale, 1, kernel=_BILINEAR, mode=self.mode)


@record
class Resample(BandOp):
    """With `taps` weighted inputs for each place that is `made` along an axis. Its parameters are a
    sampler for each of three axes or, if it `copies`, a table of the one input of each."""

    made: tuple[int, ...]
    taps: tuple[int, ...]
    reaches: tuple[Reach, ...]
    repeats: tuple[int, ...] = (0,)  # how often it gives each input, if that is all that it does
    copies: bool = False

    @property
    def spatial_axes(self) -> int:
        return len(self.made)

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return self.made[axis]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        if math.prod(self.repeats):
            return Upsample(self.repeats).lower(step, sources, into)
        windows, inputs = (
            tuple(map(Window, self.taps)),
            (Operand(sources[0], (self.reaches[0], self.reaches[1])),),
        )
        kernel = _COPY_PLACES if self.copies else _RESAMPLE
        return into.add(step, kernel=kernel, windows=windows, inputs=inputs, weights_node=into.node)


@record
class Shuffle(OnPictures):
    factor: int

    def channels(self, inputs: Sequence[int]) -> int:
        if inputs[0] % self.factor**2:
            raise GeometryError(
                f"factor {self.factor} needs a multiple of {self.factor**2} channels, "
                f"not {inputs[0]}"
            )
        return inputs[0] // self.factor**2

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0] * self.factor

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return into.add_enlarging(step, sources, (self.factor, self.factor), kernel=_SHUFFLE)


@record
class SpaceToDepth(OnPictures):
    """Each window becomes a pixel, with channels in the order row, column, channel."""

    window: Pair

    def channels(self, inputs: Sequence[int]) -> int:
        return inputs[0] * self.window[0] * self.window[1]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0] // self.window[axis]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        windows, whole = [Window(n, n) for n in self.window], step.shape.is_pixel
        return into.add_windowed(
            step, sources[0], windows, kernel=_SPACE_TO_DEPTH, starts_stage=whole
        )


@record
class DepthToSpace(OnPictures):
    """The reverse."""

    window: Pair

    def channels(self, inputs: Sequence[int]) -> int:
        return inputs[0] // (self.window[0] * self.window[1])

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0] * self.window[axis]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return into.add_enlarging(step, sources, self.window, kernel=_DEPTH_TO_SPACE)
