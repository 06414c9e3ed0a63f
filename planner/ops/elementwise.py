"""Arithmetic and activations. Each goes into the epilogue of the step before it, where it can."""

from collections.abc import Sequence

from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import Shape
from rowband.planner.kernels.specs import (
    CONCAT,
    CONVOLUTION,
    ELEMENTWISE,
    Activation,
    Kernel,
    Operand,
    StepSpec,
)
from rowband.planner.ops.base import BandOp, Lowering, agreed
from rowband.planner.ops.convolution import INTERLEAVE

_WHERE = Kernel("where", reads=3, per_channel=True)

# The activations that the engine follows with a scale and a shift.
_SCALED_KINDS = ("hard_swish", "silu", "sigmoid", "nearest", "quantise")


def _check_per_channel(count: int | None, channels: int, what: str) -> None:
    if count is not None and count != channels:
        raise GeometryError(
            f"there are {count} {what} for {channels} channels; give 1 or {channels}"
        )


def _is_open(source: int, into: Lowering) -> bool:
    """Whether the step's one reader may take over its epilogue."""
    step = into.steps[source]
    scales = step.kernel is CONCAT and step.weights_node >= 0
    fusable = (scales or step.kernel in (CONVOLUTION, ELEMENTWISE)) and step.activation is None
    return fusable and into.uses[source] == 1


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
        before = host.activation
        is_free = before and before.kind in _SCALED_KINDS and (before.scale, before.shift) == (1, 0)
        if self.scalars and before and is_free and into.uses[sources[0]] == 1:
            scale, shift = self.scalars
            return into.add(host, activation=before._replace(scale=scale, shift=shift))
        can_scale = host.kernel is CONCAT or (host.mode == "standardise" and host.groups == 1)
        if can_scale and host.weights_node < 0 and into.uses[sources[0]] == 1:
            return into.add(host, weights_node=into.node)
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
        if host.kernel is INTERLEAVE and into.uses[sources[0]] == 1:
            phases = [(into.steps[source], reaches) for source, reaches in host.inputs]
            if phases[0][0].activation is None:
                inputs = (Operand(into.add(phase, **fields), reaches) for phase, reaches in phases)
                return into.add(host, inputs=tuple(inputs))
        if _is_open(sources[0], into):
            return into.add(host, **fields)
        return into.add_elementwise(step, sources, **fields)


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
        return into.add_elementwise(step, sources, mode=self.mode)


@record
class Where(BandOp):
    """Of three images of one shape: the second where the first is not zero, and else the third."""

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return into.add(step, kernel=_WHERE)
