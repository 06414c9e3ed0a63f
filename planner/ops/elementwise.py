"""Arithmetic and activations. Each goes into the epilogue of the step before it, where it can."""

import math
from collections.abc import Sequence
from typing import Any

from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import Shape
from rowband.planner.kernels.specs import (
    CONCAT,
    CONVOLUTION,
    ELEMENTWISE,
    ONLY_INTERLEAVED,
    Activation,
    Kernel,
    Operand,
    StepSpec,
)
from rowband.planner.ops.base import BandOp, Lowering, agreed
from rowband.planner.ops.convolution import INTERLEAVE

_NORMALISE = Kernel("normalise", ONLY_INTERLEAVED, per_channel=True)
_WHERE = Kernel("where", reads=3, per_channel=True)

# The activations that the engine follows with a scale and a shift.
_SCALED_KINDS = ("hard_swish", "silu", "sigmoid", "nearest", "quantise", "requantise")
# Those that may follow a rounded sum and its residual.
_REQUANTISING_KINDS = ("clip", "quantise")


def _check_per_channel(count: int | None, channels: int, what: str) -> None:
    if count is not None and count != channels:
        raise GeometryError(
            f"there are {count} {what} for {channels} channels; give 1 or {channels}"
        )


def _is_open(source: int, into: Lowering) -> bool:
    """Whether the step's one reader may take over its epilogue."""
    step = into.steps[source]
    fusable = step.kernel in (CONCAT, CONVOLUTION, ELEMENTWISE, _NORMALISE)
    return fusable and step.activation is None and into.uses[source] == 1


def _on_phases(host: StepSpec, into: Lowering, **fields: Any) -> int:
    """An interleaving of phases, each of which is changed."""
    inputs = [Operand(into.add(into.steps[i], **fields), reaches) for i, reaches in host.inputs]
    return into.add(host, inputs=tuple(inputs))


def _first_phase(host: StepSpec, into: Lowering) -> StepSpec:
    return into.steps[host.inputs[0].source] if host.kernel is INTERLEAVE else host


@record
class Affine(BandOp):
    """x * scale + shift, with `length` values of each or, if that is None, one."""

    length: int | None
    scalars: tuple[float, float] | None = None  # the one scale and shift, if they are constants

    def channels(self, inputs: Sequence[int]) -> int:
        _check_per_channel(self.length, inputs[0], "per-channel values")
        return inputs[0]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        host = into.steps[sources[0]]
        before = _first_phase(host, into).activation
        is_free = before and before.kind in _SCALED_KINDS and (before.scale, before.shift) == (1, 0)
        if self.scalars and before and is_free and into.uses[sources[0]] == 1:
            scale, shift = self.scalars
            scaled = before._replace(scale=scale, shift=shift)
            if host.kernel is INTERLEAVE:
                return _on_phases(host, into, activation=scaled)
            return into.add(host, activation=scaled)
        can_scale = host.kernel in (CONCAT, _NORMALISE) and not before
        can_scale = can_scale or (host.mode == "standardise" and host.groups == 1)
        if can_scale and host.weights_node < 0 and into.uses[sources[0]] == 1:
            return into.add(host, weights_node=into.node)
        scale, shift = self.scalars or (0.0, 0.0)
        if scale and not shift and math.copysign(1, shift) < 0:
            return into.add_elementwise(step, sources, fill=scale)
        return into.add_elementwise(step, sources, weights_node=into.node)


@record
class Activate(BandOp):
    activation: Activation

    def channels(self, inputs: Sequence[int]) -> int:
        _check_per_channel(self.activation.channels, inputs[0], "PReLU slopes")
        return inputs[0]

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        host = into.steps[sources[0]]
        fields = {"activation": self.activation, "activation_node": into.node}
        is_shared = into.uses[sources[0]] > 1
        if host.kernel is INTERLEAVE and not (is_shared or _first_phase(host, into).activation):
            return _on_phases(host, into, **fields)
        may_follow = host.rounding is None or self.activation.kind in _REQUANTISING_KINDS
        if _is_open(sources[0], into) and may_follow:
            return into.add(host, **fields)
        return into.add_elementwise(step, sources, **fields)


def _rounds_directly(conv: StepSpec) -> bool:
    """Whether it is a quantised 1x1 convolution, which has only the direct kernel."""
    kind = conv.activation and conv.activation.kind
    return (
        bool(conv.integers)
        and conv.window_taps == 1
        and kind == "nearest"
        and not conv.has_residual
    )


def _add_to_rounded(conv: StepSpec, residual: int, into: Lowering) -> int:
    """A residual that is only dequantised for this is read as it was before."""
    step, scale = into.steps[residual], 1.0
    is_scale = step.kernel is ELEMENTWISE and step.fill and not (step.mode or step.activation)
    if (
        is_scale
        and into.uses[residual] == 1
        and into.steps[step.inputs[0].source].shape == step.shape
    ):
        residual, scale = step.inputs[0].source, step.fill
    inputs, fields = (*conv.inputs, Operand(residual)), {"has_residual": True, "activation": None}
    return into.add(conv, inputs=inputs, rounding=conv.activation, residual_scale=scale, **fields)


@record
class Arithmetic(BandOp):
    """Of two images, one of which may be a single pixel."""

    # "add", "subtract", "multiply", "divide", "maximum" or "minimum"; or "less", "less_equal" or
    # "equal", which give 1 or 0, and take a single pixel only as the second image.
    mode: str

    def channels(self, inputs: Sequence[int]) -> int:
        if inputs[0] != inputs[1]:
            raise GeometryError(
                f"its inputs have {inputs[0]} and {inputs[1]} channels, which must be equal"
            )
        return inputs[0]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return agreed(axis, [extent for extent in inputs if extent != 1] or [1])

    def shape(self, inputs: Sequence[Shape], axes: int) -> Shape:
        shape = super().shape(inputs, axes)
        if any(each.extents != shape.extents and not each.is_pixel for each in inputs):
            raise GeometryError(
                f"its inputs are {inputs[0]} and {inputs[1]}; they must be equal, "
                "or one must be a single pixel"
            )
        return shape

    def _lower_with_vector(self, step: StepSpec, first: int, second: int, into: Lowering) -> int:
        mode = self.mode
        if into.steps[first].shape != step.shape:
            first, second = second, first
            if mode == "subtract":
                first, mode = into.add(step, inputs=(Operand(first),), fill=-1.0), "add"
            elif mode == "divide":
                inverse, mode = Activation("reciprocal", "reciprocal"), "multiply"
                first = into.add(step, inputs=(Operand(first),), activation=inverse)
        return into.add_elementwise(step, [first], lookup=into.storable(second), mode=mode)

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        first, second = sources
        if into.steps[first].shape != into.steps[second].shape:
            return self._lower_with_vector(step, first, second, into)
        for source in sorted(sources, reverse=True) if self.mode == "add" else ():
            conv = into.steps[source]
            if conv.kernel is CONVOLUTION and _is_open(source, into) and not conv.has_residual:
                inputs = *conv.inputs, Operand(first + second - source)
                return into.add(conv, inputs=inputs, has_residual=True)
            if _rounds_directly(conv) and into.uses[source] == 1:
                return _add_to_rounded(conv, first + second - source, into)
        return into.add_elementwise(step, sources, mode=self.mode)


@record
class Normalise(BandOp):
    """(x - mean) * factor. The second input is a pixel with the means, and then the factors."""

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        inputs, lookup = (Operand(sources[0]),), into.storable(sources[1])
        return into.add(step, kernel=_NORMALISE, inputs=inputs, lookup=lookup)


@record
class Where(BandOp):
    """Of three images of one shape: the second where the first is not zero, and else the third."""

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return into.add(step, kernel=_WHERE)
