"""Steps at one size, and the methods by which the engine can compute them."""

from rowband.machine.isa import Isa
from rowband.planner.geometry import Reach, Shape, Window
from rowband.planner.integers import ceil_div, floor_div
from rowband.planner.kernels.prices import Prices
from rowband.planner.kernels.specs import FLOATS, LOAD, RELAYOUT, STORE, Kernel, StepSpec

_LISTED_TAPS = 512  # as in engine/kernels/sampling.pxd

_RAMPS = ("leaky_relu", "prelu")
_ROUNDINGS = ("nearest", "quantise", "requantise")
_RAMPING_KERNELS = ("gemm", "unfolded", "winograd")
_CHEAP_ACTIVATIONS = ("clip", *_RAMPS, "hard_sigmoid", "hard_swish", "square", "abs", *_ROUNDINGS)
# Those that take one value at a time, with their time in moves of one.
_SINGLE_ACTIVATIONS = {"log": 5.0, "erf": 8.0, "power": 10.0, "softplus": 20.0} | dict.fromkeys(
    ("floor", "ceil", "round", "truncate"), 2.0
)


class Link:
    """A `Reach` in plain integers: the one function from output positions to input positions."""

    def __init__(self, reach: Reach) -> None:
        self.num, self.den, self.low, self.high = reach

    def first(self, start: int) -> int:
        """The first input that outputs from `start` on read. It may lie in the padding."""
        return floor_div(start * self.num + self.low, self.den)

    def end(self, end: int) -> int:
        """Past the last input that outputs before `end` read."""
        return floor_div((end - 1) * self.num + self.high, self.den) + 1


class Footprint:
    """What a step reads along one axis: its window, and a link to each input."""

    def __init__(self, window: Window, links: list[Link]) -> None:
        self.size, self.stride, self.dilation, self.before, self.after = window
        self.links = links

    def numbers(self) -> list[object]:
        reaches = [(link.num, link.den, link.low, link.high) for link in self.links]
        return [self.size, self.stride, self.dilation, self.before, self.after, *reaches]


class Effort:
    """Of one whole image, apart from any tiling."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.input_seconds = 0.0  # the part that every thread repeats in a split by channels
        self.call_seconds = 0.0  # beside those, for each band of each strip
        self.sites = 0  # what a split by pixels shares out
        self.panels = 0  # what a split by channels shares out
        self.block_sites = 0  # the sites that share one pass over the weights
        self.scratch_bytes = 0  # for each thread


class Method:
    """A kernel with its row layouts and its order of sums, which fix the bits of the result.

    It holds for any image size. This class serves the kernels that only move or combine values.
    """

    def __init__(
        self, kernel: Kernel, spec: StepSpec, isa: Isa, planar_input: bool, planar: bool
    ) -> None:
        self.name, self.lanes = kernel.name, isa.lanes
        self.planar_input, self.planar = planar_input, planar  # other inputs share the result's
        self.is_load, self.is_store = kernel is LOAD, kernel is STORE
        self.is_transfer = kernel in (LOAD, STORE, RELAYOUT)
        self.transposes = self.is_transfer and planar != planar_input
        self.reads, self.reads_window = kernel.reads, kernel.reads_window
        self.scatters, self._whole_pixels = planar in kernel.scatters, kernel.whole_pixels
        self._pools_channels = spec.input_channels if kernel.pools_channels else 0
        self._finds_taps, self._lists_taps = kernel.finds_taps, kernel.lists_taps
        self._terms = spec.input_channels // spec.groups if kernel.multiplies else 0
        mode = spec.mode or ("scale" if spec.weights_node >= 0 or spec.fill else kernel.name)
        self.label = kernel.label.format(name=kernel.name, mode=mode).replace("_", " ")
        # The rest is for convolutions.
        self.is_convolution = self.hides_traffic = False
        self.takes_lines = True
        self.row_period = self.column_period = 1  # of the tiles that are computed whole
        # Winograd's outputs along each axis, and the taps of its parts. `tile` is that of X.
        self.tile, self.tiles, self.taps = 0, (0, 0, 0), (0, 0, 0)
        self.panel_channels = self.block_terms = self.weight_bytes = self.row_group = 0
        self.fold = 1  # lanes for each output channel, which share out its terms
        self.arithmetic, self.depth = FLOATS, 0  # the latter of attention's queries
        self.spare_floats = 0  # needed while its weights are reordered

        kind = spec.activation.kind if spec.activation else "clip"
        self._calls_function = kind.endswith("_function")
        self._single_moves = _SINGLE_ACTIVATIONS.get(kind, 0.0)
        self.calls_python = kind == "numpy_function"
        self._exponential = kind not in _CHEAP_ACTIVATIONS
        self._epilogue_moves = 0.0 if kind == "clip" and not spec.has_residual else 2.0
        if (
            self._epilogue_moves
            and kind in ("clip", "nearest", *_RAMPS)
            and self.name in _RAMPING_KERNELS
        ):
            self._epilogue_moves = 0.5

    def period(self, step: "Step", down: bool) -> int:
        return self.row_period if down else self.column_period

    def suits(self, step: "Step") -> bool:
        return True

    def reads_in_place(self, step: "Step") -> bool:
        """Whether it touches nothing beyond its first input's image: no margin, and no tail."""
        return False

    def reads_stored(self, step: "Step", position: int) -> bool:
        """Whether a stored image can be its input's rows. That has tails, but no margins."""
        return not self.is_convolution or (not self.tile and (position > 0 or step.margins <= 0))

    def _epilogue_seconds(self, step: "Step", prices: Prices) -> float:
        if self._calls_function:
            return step.elements * prices.function_element
        if self._single_moves:
            return step.elements * self._single_moves * prices.move_element
        count = step.vectors(self.planar, self.lanes)
        if self._exponential:
            return count * prices.activation_vector
        return count * (self._epilogue_moves * prices.move_vector)

    def _moving_seconds(self, step: "Step", prices: Prices) -> float:
        if self.transposes:
            return step.transpose_seconds(self.lanes, prices)
        if self.scatters:
            in_vectors = (
                self.planar and 2 <= (step.lines if step.length > 1 else step.columns).stride <= 4
            )
            return step.elements * prices.move_element / (4 if in_vectors else 1)
        taps = 1.0 * step.kernel_rows() * step.columns.size
        vectors = step.vectors(self.planar, self.lanes)
        if self._finds_taps:
            places = 1.0 * step.height * step.width * step.spec.groups
            return (
                places * (60 + 2 * taps) + 15 * taps * max(vectors, places)
            ) * prices.move_element
        runs = step.height * (step.channels if self.planar else step.row_pixels)
        if self._pools_channels:
            vectors *= ceil_div(self._pools_channels, self.lanes)
        moves = vectors * (self.reads + (taps if self.reads_window else 0)) + 2 * runs
        return moves * prices.move_vector + vectors * taps * self._terms * 1.5 * prices.fma

    def effort(self, step: "Step", prices: Prices) -> Effort:
        effort = Effort()
        effort.seconds = self._moving_seconds(step, prices) + self._epilogue_seconds(step, prices)
        effort.sites = step.height * step.row_pixels
        effort.panels = 1 if self._whole_pixels else ceil_div(step.channels, self.lanes)
        if self._lists_taps:
            runs = step.rows.size * (step.columns.size if step.has_lines else 1)
            sides = step.rows.size + step.columns.size + step.lines.size
            effort.scratch_bytes = 16 * runs + 8 * (sides + _LISTED_TAPS)
        return effort


class Step:
    """A spec with plain numbers for its sizes, and with the method that was chosen for them."""

    spec: StepSpec
    name: str
    method: Method
    sources: list[int]  # the steps whose rows it reads
    rows: Footprint
    columns: Footprint
    lines: Footprint  # it has no links
    channels: int
    height: int
    width: int
    length: int
    row_pixels: int
    has_lines: bool  # of more than a pixel, in its image or its window or an input
    elements: float
    fill: float
    margins: int  # of a convolution: 1 if it pads any side, -1 if it only crops, and else 0
    is_crowded: bool  # whether it reads an input whose planes fall in a few cache sets
    row_phase: int  # of the tile grid, in image coordinates
    column_phase: int
    lookup: int  # as in the spec
    is_stored: bool  # whether the image that it loads is an earlier stage's
    in_file: bool  # whether the stored image that it loads, stores or looks up is in scratch
    image: int  # in a stage: the network's step that it computes or moves, or ~output
    origin: "Step"  # in a stage: the network's step whose sizes it has

    def copy(self) -> "Step":
        step = Step()
        step.spec, step.name, step.method = self.spec, self.name, self.method
        step.sources, step.rows, step.columns = self.sources, self.rows, self.columns
        step.lines, step.has_lines = self.lines, self.has_lines
        step.resize(self.channels, self.height, self.width, self.length)
        step.row_phase, step.column_phase = self.row_phase, self.column_phase
        step.fill, step.lookup, step.image = self.fill, self.lookup, self.image
        step.margins, step.is_crowded, step.origin = self.margins, self.is_crowded, self
        step.in_file = step.is_stored = False
        return step

    def take_sizes(self) -> None:
        """Those that its origin has now."""
        origin = self.origin
        self.resize(origin.channels, origin.height, origin.width, origin.length)
        self.has_lines = origin.has_lines
        if not self.method.is_transfer:
            self.rows, self.columns, self.fill = origin.rows, origin.columns, origin.fill
            self.lines = origin.lines
            self.row_phase, self.column_phase = origin.row_phase, origin.column_phase

    def follow(self, other: "Step") -> None:
        """Take on what fixes another's bits."""
        self.method = other.method
        self.row_phase, self.column_phase = other.row_phase, other.column_phase

    def resize(self, channels: int, height: int, width: int, length: int) -> None:
        self.channels, self.height, self.width, self.length = channels, height, width, length
        self.row_pixels = width * length
        self.elements = 1.0 * channels * height * self.row_pixels

    @property
    def shape(self) -> Shape:
        return Shape(self.channels, self.height, self.width, self.length)

    def is_vector(self) -> bool:
        return self.height == 1 and self.row_pixels == 1

    def kernel_rows(self) -> int:
        """As in engine/structs.pxd."""
        return self.rows.size * self.lines.size

    def vectors(self, planar: bool, lanes: int) -> float:
        if planar:
            return 1.0 * self.channels * self.height * ceil_div(self.row_pixels, lanes)
        return 1.0 * ceil_div(self.channels, lanes) * self.height * self.row_pixels

    def transpose_seconds(self, lanes: int, prices: Prices) -> float:
        blocks = 1.0 * ceil_div(self.channels, lanes) * ceil_div(self.row_pixels, lanes)
        return blocks * self.height * lanes * prices.transpose_vector
