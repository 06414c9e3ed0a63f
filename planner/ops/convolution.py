"""Convolution and transposed convolution."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import AXIS_NAMES, Shape, Window, ceil_div
from rowband.planner.kernels.specs import (
    CONVOLUTION,
    PLANAR,
    Activation,
    Integers,
    Kernel,
    StepSpec,
)
from rowband.planner.ops.base import BandOp, Lowering, check_fit
from rowband.planner.ops.padding import Pad

# A transposed convolution is one plain convolution for each phase of its stride.
MOST_PHASES = 1024
INTERLEAVE = Kernel("interleave", scatters=(PLANAR,), label="interleave phases")


@record
class Filter(BandOp):
    in_channels: int
    out_channels: int
    groups: int
    windows: tuple[Window, ...]
    activation: Activation | None = None
    algorithm: str = "auto"
    integers: Integers | None = None
    may_round: bool = True  # at the precision "fast"
    may_scale: bool = True  # its weights, for a scale that follows it
    is_product: bool = False  # with a matrix
    runs_once: bool = False

    @property
    def spatial_axes(self) -> int:
        return len(self.windows)

    def as_written(self) -> Self:
        return replace(self, algorithm="direct", may_round=False, may_scale=False)

    def channels(self, inputs: Sequence[int]) -> int:
        if inputs[0] != self.in_channels:
            raise GeometryError(
                f"the input has {inputs[0]} channels, but the weight with groups={self.groups} "
                f"takes {self.in_channels}"
            )
        return self.out_channels

    def _convolution(self, step: StepSpec, into: Lowering) -> StepSpec:
        return step._replace(
            kernel=CONVOLUTION,
            input_channels=self.in_channels,
            groups=self.groups,
            direct_only=self.algorithm == "direct",
            integers=self.integers,
            fill=float((self.integers and self.integers.zero_point) or 0),
            may_round=self.may_round and into.is_fast,
            is_product=self.is_product,
            runs_once=self.runs_once,
            activation=self.activation,
            weights_node=into.node,
            activation_node=into.node,
        )


@record
class Conv(Filter):
    same: bool = False
    padding_mode: str = "zeros"

    def _window(self, axis: int, extent: int) -> Window:
        return self.windows[axis].padded_to_same(extent) if self.same else self.windows[axis]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        window = self._window(axis, inputs[0])
        if self.padding_mode == "reflect":
            Pad((window[3:],) * len(self.windows), "reflect").extent(axis, inputs)
        check_fit(window, axis, inputs[0])
        return ceil_div(inputs[0], window.stride) if self.same else window.outputs(inputs[0])

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        source, *grid = sources
        given = into.steps[source].shape.extents
        windows = [self._window(axis, given[axis]) for axis in range(len(self.windows))]
        amounts = tuple((window.before, window.after) for window in windows)
        if self.padding_mode != "zeros" and any(map(any, amounts)):
            padding = step._replace(name=f"{step.name} padding")
            source = Pad(amounts, self.padding_mode).add_step(padding, [source], into)
            windows = [window._replace(before=0, after=0) for window in windows]
        lookup = into.storable(grid[0]) if grid else -1
        return into.add_windowed(self._convolution(step, into), source, windows, lookup=lookup)


def _phase(window: Window, phase: int, inputs: int, outputs: int) -> tuple[range, Window]:
    """Outputs phase, phase + stride, ... of a transposed convolution are a plain convolution.

    Returns its taps and its window. Tap t carries input i to output i*stride + t*dilation - before.
    """
    stride, dilation, place = window.stride, window.dilation, phase + int(window.before)
    used = [tap for tap in range(window.size) if (place - tap * dilation) % stride == 0]
    if not used:
        return range(0), Window(size=0, after=outputs - inputs)
    common = math.gcd(stride, dilation)
    plain = Window(len(used), 1, dilation // common, (used[-1] * dilation - place) // stride)
    taps = range(used[-1], used[0] - 1, -(stride // common))
    return taps, plain._replace(after=outputs - plain.outputs(inputs))


@record
class ConvTranspose(Filter):
    """A window's padding is cut from the output; output padding is already taken off `after`."""

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        window = self.windows[axis]
        full = (inputs[0] - 1) * window.stride + window.span
        if full <= window.before + window.after:
            raise GeometryError(
                f"padding removes {window.before + window.after} from an output "
                f"{AXIS_NAMES[axis]} of {full}; use less padding or a larger input"
            )
        return full - window.before - window.after

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        scale = [window.stride for window in self.windows]
        given = into.steps[sources[0]].shape.extents
        made = list(map(ceil_div, step.shape.extents, scale))
        sides = [
            [(p, *_phase(window, p, inputs, outputs)) for p in range(window.stride)]
            for window, inputs, outputs in zip(self.windows, given, made, strict=False)
        ]
        phases = []
        for each in itertools.product(*sides):
            numbers, taps, windows = zip(*each, strict=True)
            name = step.name + f" phase {','.join(map(str, numbers))}" * (max(scale) > 1)
            fields = {"name": name, "shape": Shape(self.out_channels, *made), "taps": taps}
            phases.append(
                into.add_windowed(self._convolution(step, into), sources[0], windows, **fields)
            )
        if len(phases) == 1:
            return phases[0]
        return into.add_enlarging(step, phases, scale, kernel=INTERLEAVE)
