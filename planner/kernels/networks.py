"""A lowered network: for all the sizes that its guards allow, and the classes of those sizes."""

from collections.abc import Sequence
from typing import Any

from rowband.machine.isa import Isa
from rowband.planner.geometry import AXES, Reach, Shape, Window
from rowband.planner.kernels.attention import Attention
from rowband.planner.kernels.offers import convolution_methods
from rowband.planner.kernels.prices import built_in_prices
from rowband.planner.kernels.specs import (
    ATTENTION,
    CONVOLUTION,
    LOAD,
    RELAYOUT,
    STORE,
    TOTAL,
    Kernel,
    Operand,
    StepSpec,
)
from rowband.planner.kernels.steps import Footprint, Link, Method, Step
from rowband.planner.sizes import active_trace, always_equal, derived, resolved, slots_in

_USUAL_ROWS = 64  # of a product with a matrix


def _typical(size: int) -> int:
    """What stands for the class of an extent or a window. Classes end at the powers of two."""
    top = 1
    while top < size:
        top *= 2
    return top - top // 8 if size > 0 else size


def _margins(*padding: int) -> int:
    return 1 if max(padding) > 0 else -any(padding)


def _is_crowded(plane: int) -> int:
    return int(plane % 256 == 0)


def _footprint(numbers: list[int]) -> Footprint:
    """From the fields of a window, and then of each reach."""
    links = [Link(numbers[i : i + 4]) for i in range(5, len(numbers), 4)]  # type: ignore[arg-type]
    return Footprint(numbers[:5], links)  # type: ignore[arg-type]


def _typical_window(along: Footprint) -> Footprint:
    if along.size <= 2 and along.stride <= 2:
        return along
    return Footprint((_typical(along.size), _typical(along.stride), 1, 0, 0), [])  # type: ignore[arg-type]


def _methods(spec: StepSpec, isa: Isa, has_lines: bool) -> list[Method]:
    if spec.kernel is CONVOLUTION:
        methods = convolution_methods(spec, isa)
        return [each for each in methods if each.takes_lines or not has_lines]
    if spec.kernel is ATTENTION:
        return [Attention(spec, isa)]
    return [Method(spec.kernel, spec, isa, *layouts) for layouts in spec.kernel.layouts]


def _summing_alike(methods: list[Method], step: Step) -> list[Method]:
    """Of a product's methods, those that give the bits of the best for a usual number of rows. Its
    rows may be a batch, which must have no say in that."""
    step, prices = step.copy(), built_in_prices(step.method.lanes)
    step.resize(step.spec.input_channels, 1, _USUAL_ROWS, 1)
    change, times = step.transpose_seconds(step.method.lanes, prices), []
    step.resize(step.spec.shape.channels, 1, _USUAL_ROWS, 1)
    for method in methods:
        times.append(method.effort(step, prices).seconds + change * method.planar_input)
    best = methods[times.index(min(times))]
    order = best.name, best.fold, best.arithmetic
    return [each for each in methods if (each.name, each.fold, each.arithmetic) == order]


class Pattern:
    """A step but for its sizes, which it finds in a trace's slots. It is made under that trace."""

    def __init__(self, spec: StepSpec, isa: Isa, reads_input: bool, has_lines: bool) -> None:
        self.methods, self.needs = _methods(spec, isa, has_lines), spec.needs
        self.is_total, self.is_looked_up = spec.kernel is TOTAL, False
        self.first_reader, self.last_reader, self.is_output = -1, -1, False
        windows, shape, margins, crowded = spec.windows, spec.shape, 0, 0
        self.raw_weight_bytes = 0
        if spec.kernel is CONVOLUTION:
            taps, inputs = spec.window_taps, spec.input_channels // spec.groups
            self.raw_weight_bytes = 4 * shape.channels * inputs * taps
            margins = derived(_margins, *[side for w in windows for side in (w.before, w.after)])
            if reads_input and taps == 1 and not spec.is_product:
                crowded = derived(_is_crowded, shape.pixels)
        slot = active_trace().slot
        self._channels, self._height, self._width, self._length = map(slot, shape)
        self._margins, self._crowded = slot(margins), slot(crowded)
        # The slots of all that its price depends on, and that varies.
        sizes = *shape, margins, crowded, *[n for w in windows for n in (w.size, w.stride)]
        self.priced = [slot(size) for size in sizes if type(size) is not int]
        geometry = [
            [*spec.windows[axis], *[n for _, reaches in spec.inputs for n in reaches[axis]]]
            for axis in AXES
        ]
        self._step = step = Step()
        step.spec, step.name, step.method = spec, spec.name, self.methods[0]
        step.sources, step.lookup = [operand.source for operand in spec.inputs], spec.lookup
        step.row_phase = step.column_phase = step.image = step.margins = 0
        step.resize(0, 0, 0, 0)
        step.has_lines = has_lines
        self._fill_varies, step.is_crowded = bool(slots_in(spec.fill)), False
        step.fill = 0.0 if self._fill_varies else spec.fill
        self._geometry = None
        if slots_in(geometry):
            self._geometry = [list(map(slot, numbers)) for numbers in geometry]
            geometry = [list(Window())] * 2
        step.rows, step.columns = map(_footprint, geometry)
        self._lines = list(map(slot, windows[2])) if slots_in(windows[2]) else None
        step.lines = _footprint(list(Window() if self._lines else windows[2]))
        if spec.is_product:
            self.methods = _summing_alike(self.methods, step)

    def fit(self, step: Step, slots: list[Any]) -> None:
        channels, length = slots[self._channels], slots[self._length]
        step.resize(channels, slots[self._height], slots[self._width], length)
        step.margins, step.is_crowded = slots[self._margins], slots[self._crowded]
        if self._geometry is not None:
            step.rows = _footprint([slots[slot] for slot in self._geometry[0]])
            step.columns = _footprint([slots[slot] for slot in self._geometry[1]])
        if self._lines is not None:
            step.lines = _footprint([slots[slot] for slot in self._lines])
        if self._fill_varies:
            step.fill = resolved(step.spec.fill, slots)

    def at(self, slots: list[Any]) -> Step:
        step = self._step.copy()
        self.fit(step, slots)
        return step

    def typical(self, slots: list[Any]) -> Step:
        """What stands for the class of a size. Fixed extents are rounded too, since whether they
        are symbolic may depend on how the arrays are given."""
        step = self.at(slots)
        if type(step.spec.shape.channels) is not int:
            step.channels = _typical(step.channels)
        if not step.method.is_convolution:
            step.rows, step.columns = _typical_window(step.rows), _typical_window(step.columns)
            step.lines = _typical_window(step.lines)
        step.resize(
            step.channels, _typical(step.height), _typical(step.width), _typical(step.length)
        )
        return step


class Transfers:
    """The steps that move an image: into rows, from one row layout to the other, and out."""

    def __init__(self, isa: Isa) -> None:
        self.loads, self.relayouts, self.stores = (
            self._steps(kernel, isa) for kernel in (LOAD, RELAYOUT, STORE)
        )

    @staticmethod
    def _steps(kernel: Kernel, isa: Isa) -> list[Step]:
        """By 2 * planar_input + planar."""
        inputs = () if kernel is LOAD else (Operand(0, (Reach(), Reach())),)
        layouts = tuple((source, made) for source in (False, True) for made in (False, True))
        spec, steps = StepSpec(kernel, "", Shape(1, 1, 1), inputs), []
        for pair in layouts:
            steps.append(step := Pattern(spec, isa, False, False).at(active_trace().slots))
            step.method = Method(kernel, spec, isa, *pair)
        return steps

    def of(self, kind: list[Step], image: Step, planar_input: bool, planar: bool) -> Step:
        step = kind[2 * planar_input + planar]
        step = step.copy()
        step.name, step.origin = image.name, image
        step.take_sizes()
        return step


class NetworkSpec:
    """The first steps are the inputs, and each step comes after those that it needs."""

    def __init__(
        self, specs: Sequence[StepSpec], input_count: int, outputs: tuple[int, ...], isa: Isa
    ) -> None:
        self.input_count, self.outputs, self.lanes = input_count, outputs, isa.lanes
        self.patterns, self.transfers = list[Pattern](), Transfers(isa)
        for spec in specs:
            reads_input = bool(spec.inputs) and spec.inputs[0].source < input_count
            lengths = [each.shape.length for each in (spec, *map(specs.__getitem__, spec.needs))]
            has_lines = spec.windows[2] != Window() or any([n != 1 for n in lengths])
            self.patterns.append(Pattern(spec, isa, reads_input, has_lines))
        self._priced = list({slot for each in self.patterns for slot in each.priced})
        # A cut at i puts step i in a new stage. The first and last bound the network.
        self.forced_cuts, after_pixels = [input_count], 0
        for index, spec in enumerate(specs):
            for source in spec.needs:
                pattern = self.patterns[source]
                pattern.last_reader = index
                pattern.is_looked_up = pattern.is_looked_up or source == spec.lookup
                if pattern.first_reader < 0 and source in self.patterns[index]._step.sources:
                    pattern.first_reader = index
                whole = spec.starts_stage or source == spec.lookup or pattern.is_total
                if whole and source >= self.forced_cuts[-1]:
                    # Images that follow the last single pixel wait for the stage that reads it.
                    early = source == spec.lookup and source < after_pixels
                    self.forced_cuts.append(after_pixels if early else index)
            if all([always_equal(size, 1) for size in spec.shape.extents]):
                after_pixels = index + 1
        self.forced_cuts.append(len(specs))
        for index in outputs:
            pattern = self.patterns[index]
            pattern.is_output = True

    def is_well_within(self, slots: list[Any], side: int, size_bytes: float) -> bool:
        """Whether no image has a longer side, or takes over half so many bytes."""
        for pattern in self.patterns:
            height, width = slots[pattern._height], slots[pattern._width]
            channels, length = slots[pattern._channels], slots[pattern._length]
            if (
                max(height, width, length) > side
                or 8 * channels * height * width * length > size_bytes
            ):
                return False
        return True

    def size_class(self, slots: list[Any]) -> tuple[int, ...]:
        """Equal for sizes whose steps have the same methods."""
        return tuple([_typical(slots[slot]) for slot in self._priced])

    def steps_at(self, slots: list[Any]) -> list[Step]:
        return [pattern.at(slots) for pattern in self.patterns]

    def typical_steps(self, slots: list[Any]) -> list[Step]:
        return [pattern.typical(slots) for pattern in self.patterns]
