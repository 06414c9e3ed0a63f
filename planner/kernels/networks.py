"""A lowered network: once for all the sizes that its guards allow, and then at one size."""

from collections.abc import Sequence
from typing import Any

from rowband.machine.isa import Isa
from rowband.planner.geometry import AXES, Reach, Shape, Window
from rowband.planner.kernels.attention import Attention
from rowband.planner.kernels.convolutions import convolution_methods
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
from rowband.planner.sizes import Slots, active_trace, always_equal, resolved, slots_in


def _footprint(numbers: list[int]) -> Footprint:
    """From the fields of a window, and then of each reach."""
    links = [Link(numbers[i : i + 4]) for i in range(5, len(numbers), 4)]  # type: ignore[arg-type]
    return Footprint(numbers[:5], links)  # type: ignore[arg-type]


def _methods(spec: StepSpec, isa: Isa) -> list[Method]:
    if spec.kernel is CONVOLUTION:
        return convolution_methods(spec, isa)
    if spec.kernel is ATTENTION:
        return [Attention(spec, isa)]
    return [Method(spec.kernel, spec, isa, *layouts) for layouts in spec.kernel.layouts]


class Pattern:
    """A step but for its sizes, which it finds in a trace's slots. It is made under that trace."""

    def __init__(self, spec: StepSpec, isa: Isa) -> None:
        self.methods, self.needs = _methods(spec, isa), spec.needs
        self.is_total, self.is_looked_up = spec.kernel is TOTAL, False
        self.first_reader, self.last_reader, self.is_output = -1, -1, False
        taps = spec.windows[0].size * spec.windows[1].size if spec.kernel is CONVOLUTION else 0
        inputs = spec.input_channels // spec.groups
        self.raw_weight_bytes = 4 * spec.shape.channels * inputs * taps if taps else 0
        slot = active_trace().slot
        self._channels, self._height, self._width = map(slot, spec.shape)
        geometry = [
            [*spec.windows[axis], *(n for _, reaches in spec.inputs for n in reaches[axis])]
            for axis in AXES
        ]
        self._step = step = Step()
        step.spec, step.name, step.method = spec, spec.name, self.methods[0]
        step.sources, step.lookup = [operand.source for operand in spec.inputs], spec.lookup
        step.row_phase = step.column_phase = step.image = 0
        step.resize(0, 0, 0)
        self._fill_varies = bool(slots_in(spec.fill))
        step.fill = 0.0 if self._fill_varies else spec.fill
        self._geometry = None
        if slots_in(geometry):
            self._geometry = [list(map(slot, numbers)) for numbers in geometry]
            geometry = [list(Window())] * 2
        step.rows, step.columns = map(_footprint, geometry)

    def at(self, slots: list[Any]) -> Step:
        step = self._step.copy()
        step.resize(slots[self._channels], slots[self._height], slots[self._width])
        if self._geometry is not None:
            step.rows = _footprint([slots[slot] for slot in self._geometry[0]])
            step.columns = _footprint([slots[slot] for slot in self._geometry[1]])
        if self._fill_varies:
            step.fill = resolved(step.spec.fill, slots)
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
            steps.append(step := Pattern(spec, isa).at(active_trace().slots))
            step.method = Method(kernel, spec, isa, *pair)
        return steps

    def of(self, kind: list[Step], image: Step, planar_input: bool, planar: bool) -> Step:
        step = kind[2 * planar_input + planar]
        step = step.copy()
        step.name = image.name
        step.resize(image.channels, image.height, image.width)
        return step


class NetworkSpec:
    """The first steps are the inputs, and each step comes after those that it needs."""

    def __init__(
        self, specs: Sequence[StepSpec], input_count: int, outputs: tuple[int, ...], isa: Isa
    ) -> None:
        self.input_count, self.outputs, self.lanes = input_count, outputs, isa.lanes
        self.patterns, self.transfers = [Pattern(spec, isa) for spec in specs], Transfers(isa)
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

    def steps_at(self, slots: Slots) -> list[Step]:
        return [pattern.at(slots) for pattern in self.patterns]  # type: ignore[arg-type]
