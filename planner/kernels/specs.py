"""What lowering makes: steps whose sizes may be symbolic, each naming the record of its kernel."""

import math
from typing import NamedTuple

from rowband.planner.geometry import Reach, Shape, Window

# A row is planar, [channel][pixel], or interleaved, [pixel][channel].
PLANAR, INTERLEAVED = True, False
EITHER_LAYOUT = (PLANAR, PLANAR), (INTERLEAVED, INTERLEAVED)
ONLY_INTERLEAVED = EITHER_LAYOUT[1:]

# How a convolution multiplies, as in engine/kernels/shorts.pxd.
FLOATS, ROUNDED, INTEGERS, BYTES = range(4)
ARITHMETIC_NAMES = ("float32", "int16", "exact int16", "exact int8")
FEWEST_SHORT_INPUTS = 8  # of a group, for which 16-bit integers can pay
MOST_ROUNDED_TERMS = 6400  # errors grow with their root
MOST_INTEGER_TERMS = 32_000  # of 255 times 255, with a bias of up to 2**24


class Kernel(NamedTuple):
    """A kernel of the engine, which knows it by `name`. Its price is in vectors moved."""

    name: str
    layouts: tuple[tuple[bool, bool], ...] = EITHER_LAYOUT  # of the first input and of the result
    reads: int = 1  # vectors read for each one made
    reads_window: bool = False  # and one more for each tap of the window
    scatters: tuple[bool, ...] = ()  # the layouts in which it writes single values, not vectors
    per_channel: bool = False  # it never mixes channels
    whole_pixels: bool = False  # threads cannot share it by channels
    multiplies: bool = False  # it is priced as a product, with a term for each input of a group
    pools_channels: bool = False  # it reads all the input channels for the one vector that it makes
    finds_taps: bool = False  # it works out each tap's place and factor, one at a time
    lists_taps: bool = False  # it keeps those of a row and of some columns in its scratch
    tabled: bool = False  # its weights are tables, which follow from the image's size
    label: str = "{name}"  # in reports, with the step's mode


LOAD, STORE, RELAYOUT = Kernel("load"), Kernel("store"), Kernel("relayout")
ELEMENTWISE = Kernel("elementwise", reads=2, per_channel=True, label="{mode}")
SELECT, CONCAT = Kernel("select"), Kernel("concat")
ATTENTION = Kernel("attention", ONLY_INTERLEAVED, whole_pixels=True, tabled=True)

# These three never reach the engine. An input is loaded; a convolution becomes one of the kernels
# in convolutions.py; and the exact sum of an image's pixels is computed by its store.
INPUT = Kernel("input", ((PLANAR, PLANAR),))
CONVOLUTION = Kernel("convolution")
TOTAL = Kernel("total", ONLY_INTERLEAVED, per_channel=True)


class Activation(NamedTuple):
    """A kind that the engine knows, with its scalars. Slopes and functions stay with the layer."""

    kind: str
    label: str
    low: float = -math.inf
    high: float = math.inf
    slope: float = 0.0
    offset: float = 0.0
    channels: int | None = None
    scale: float = 1.0  # of its result, for some kinds
    shift: float = -0.0


class Integers(NamedTuple):
    """What is known of a convolution whose inputs and weights are integers within 255 of zero."""

    sum_bits: int  # of the largest magnitude that a sum can have, without its bias
    zero_point: int | None = None  # if the inputs fit uint8 once this is added
    has_grid: bool = False  # or once that of a grid is, which is its second input
    takes_scale: bool = False  # its factors are multiplied by that grid's scale


class Operand(NamedTuple):
    source: int
    reaches: tuple[Reach, Reach] = (Reach(), Reach())


class StepSpec(NamedTuple):
    """One kernel making one image, which shares the step's index."""

    kernel: Kernel
    name: str
    shape: Shape
    inputs: tuple[Operand, ...] = ()
    windows: tuple[Window, ...] = (Window(),) * 3
    mode: str = ""
    fill: float = 0.0  # a pad's constant, an epsilon, a zero point, or an unweighted step's factor
    input_channels: int = 0
    groups: int = 1
    direct_only: bool = False
    integers: Integers | None = None  # then its sums are exact
    may_round: bool = False  # its products, to 16-bit integers
    runs_once: bool = False  # so its weights are reordered for one image
    is_product: bool = False  # with a matrix: then its pixels may be the images of a batch
    activation: Activation | None = None
    has_residual: bool = False  # the last input is added before the activation
    # A direct integer kernel may round its sums before the residual is added, and scale that.
    rounding: Activation | None = None
    residual_scale: float = 1.0
    lookup: int = -1  # an image that it may read anywhere, and so reads from its store
    starts_stage: bool = False  # it reads its input whole, which had better be stored
    weights_node: int = -1  # the nodes whose parameters it needs
    activation_node: int = -1
    taps: tuple[range, ...] | None = None  # those of a transposed convolution's phase
    depth: int = 0  # of attention's queries and keys
    # At which an elementwise step or attention reads its operands. For a selection of consecutive
    # channels, the first of them.
    first_channels: tuple[int, ...] = ()

    @property
    def window_taps(self) -> int:
        return math.prod([window.size for window in self.windows])

    @property
    def needs(self) -> list[int]:
        sources = [operand.source for operand in self.inputs]
        return [*sources, self.lookup] if self.lookup >= 0 else sources
