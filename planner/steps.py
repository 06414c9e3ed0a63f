"""Steps: what the engine runs. A step is one kernel making one image, which shares its index."""

from collections.abc import Sequence
from typing import NamedTuple

from rowband.planner.geometry import Grid, Reach, Shape, Window
from rowband.planner.ops import Activation

PLANAR = "planar"  # a row is [channel][pixel]
INTERLEAVED = "interleaved"  # a row is [pixel][channel]

CONVOLUTIONS = ("winograd", "gemm", "planar", "depthwise", "stencil")


class Operand(NamedTuple):
    source: int
    reaches: tuple[Reach, Reach] = (Reach(), Reach())


class Method(NamedTuple):
    """How a convolution orders its weights and its sums. It fixes the bits of the result."""

    tile: int = 0  # Winograd's outputs per side
    panel_channels: int = 0
    block_terms: int = 0
    fold: int = 1  # lanes for each output channel, which share out its terms


class Step(NamedTuple):
    """Besides the engine's kernels there are "input", "conv" until its algorithm is chosen, and
    "total", the exact sum of an image's pixels, which a store computes."""

    kernel: str
    name: str
    shape: Shape
    inputs: tuple[Operand, ...] = ()
    windows: tuple[Window, Window] = (Window(), Window())
    mode: str = ""
    fill: float = 0.0  # a pad's constant, an epsilon, or an unweighted elementwise step's factor
    input_channels: int = 0
    groups: int = 1
    direct_only: bool = False
    activation: Activation | None = None
    has_residual: bool = False  # the last input is added before the activation
    vector: int = -1  # a one-pixel image that an elementwise step reads whole, from its store
    starts_stage: bool = False  # it reads its input whole, which had better be stored
    weights_node: int = -1
    activation_node: int = -1
    taps: tuple[range, range] | None = None  # those of a transposed convolution's phase
    layout: str = ""
    input_layout: str = ""  # of the first input; the others share the step's own
    method: Method = Method()
    grids: tuple[Grid, Grid] = (Grid(), Grid())
    image: int = -1  # the network's image that a load or store moves
    alternatives: tuple[tuple[str, float], ...] = ()  # algorithms, with their seconds per image

    @property
    def needs(self) -> list[int]:
        sources = [operand.source for operand in self.inputs]
        return [*sources, self.vector] if self.vector >= 0 else sources

    @property
    def algorithm(self) -> str:
        if self.kernel == "winograd":
            return f"winograd F({self.method.tile},{self.windows[0].size})"
        if self.kernel == "gemm":
            return (
                "1x1 gemm" if self.windows[0].size == self.windows[1].size == 1 else "direct gemm"
            )
        if self.kernel == "across":
            return f"{self.mode} of channels"
        return "direct planar" if self.kernel == "planar" else self.kernel

    def layout_of_input(self, index: int) -> str:
        return self.layout if index else self.input_layout


class Network(NamedTuple):
    """The first steps are the inputs, and each step comes after those that it needs."""

    steps: tuple[Step, ...]
    input_count: int
    outputs: tuple[int, ...]


def consumers(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the steps that read its rows."""
    readers: list[list[int]] = [[] for _ in steps]
    for index, step in enumerate(steps):
        for operand in step.inputs:
            readers[operand.source].append(index)
    return readers
