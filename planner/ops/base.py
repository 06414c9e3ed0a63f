"""What a band operator is, and the list of steps that it adds its own to."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import AXIS_NAMES, Reach, Shape, Window, three
from rowband.planner.kernels.specs import ELEMENTWISE, INPUT, SELECT, Operand, StepSpec


class Lowering:
    """The steps so far. One that takes in a later operator is added anew, and the old one is
    dropped in the end if nothing reads it."""

    def __init__(self, is_fast: bool, pads_nothing: bool) -> None:
        self.is_fast = is_fast
        self.pads_nothing = pads_nothing  # where the amounts follow from the sizes
        self.steps: list[StepSpec] = []
        self.node = 0  # that is being lowered, by which a step asks for its parameters
        self.uses: Counter[int] = Counter()  # how many operators and outputs read each step

    def add(self, step: StepSpec, **fields: Any) -> int:
        if "windows" in fields:
            fields["windows"] = three(fields["windows"], Window())
        self.steps.append(step._replace(**fields) if fields else step)
        return len(self.steps) - 1

    def storable(self, source: int) -> int:
        """To be looked up. An input is copied, since it may be of any type, or come in regions."""
        step = self.steps[source]
        if step.kernel is not INPUT:
            return source
        return self.add(StepSpec(ELEMENTWISE, step.name, step.shape, (Operand(source),)))

    def unselected(self, source: int) -> tuple[int, int]:
        """The step that has its channels, and the first of them. A selection is then not copied."""
        step = self.steps[source]
        if step.kernel is SELECT and step.first_channels:
            return step.inputs[0].source, step.first_channels[0]
        return source, 0

    def add_elementwise(self, step: StepSpec, sources: Sequence[int], **fields: Any) -> int:
        read, firsts = zip(*map(self.unselected, sources), strict=True)
        return self.add(step, inputs=tuple(map(Operand, read)), first_channels=firsts, **fields)

    def add_windowed(
        self, step: StepSpec, source: int, windows: Sequence[Window], **fields: Any
    ) -> int:
        operand = Operand(source, (windows[0].reach, windows[1].reach))
        return self.add(step, inputs=(operand,), windows=windows, **fields)

    def add_enlarging(
        self,
        step: StepSpec,
        sources: Sequence[int],
        scale: Sequence[int],
        near: int = 0,
        **fields: Any,
    ) -> int:
        """By whole factors, reading `near` neighbours on each side."""
        rows, columns = (Reach(1, factor, -near * factor, near * factor) for factor in scale[:2])
        inputs = tuple(Operand(source, (rows, columns)) for source in sources)
        windows = [Window(stride=factor) for factor in scale]
        return self.add(step, inputs=inputs, windows=windows, **fields)


@record
class BandOp:
    """From images to an image. Sizes may be symbolic, in its fields too. A shape rule raises a
    GeometryError, which its caller prefixes with the layer's name."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    @property
    def spatial_axes(self) -> int | None:
        """2 for pictures and 3 for volumes, unless it takes either."""
        return None

    def over(self, axes: int) -> Self:
        """For images of so many axes, if it takes either but has a number for each."""
        return self

    def channels(self, inputs: Sequence[int]) -> int:
        return inputs[0]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        """The axis is counted from the end."""
        return inputs[0]

    def shape(self, inputs: Sequence[Shape], axes: int) -> Shape:
        channels, *extents = zip(*inputs, strict=True)
        return Shape(
            self.channels(channels), *(self.extent(i - axes, extents[i]) for i in range(axes))
        )

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        """Add its steps, and return the one that makes its image. `step` is a plain copy of the
        `sources`, with the operator's name and shape."""
        raise NotImplementedError


class OnPictures(BandOp):
    """One that has no form for volumes."""

    @property
    def spatial_axes(self) -> int:
        return 2


@record
class Source(BandOp):
    """An array that enters the bands."""

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return into.add(step, kernel=INPUT)


@record
class Same(BandOp):
    """Its input, as another image, so that it can be a result of its own."""

    def lower(self, step: StepSpec, sources: Sequence[int], into: Lowering) -> int:
        return sources[0]


def agreed(axis: int, extents: Sequence[int]) -> int:
    if any(extent != extents[0] for extent in extents):
        sizes = " and ".join(map(str, extents))
        raise GeometryError(f"its inputs differ in {AXIS_NAMES[axis]}: {sizes}")
    return extents[0]


def check_fit(window: Window, axis: int, extent: int) -> None:
    padded = extent + window.before + window.after
    if padded < window.span:
        raise GeometryError(
            f"kernel {AXIS_NAMES[axis]} {window.size} with dilation {window.dilation} spans "
            f"{window.span}, more than the padded {AXIS_NAMES[axis]} {padded}; it needs an input "
            f"{AXIS_NAMES[axis]} of at least {extent + window.span - padded}, or more padding"
        )
