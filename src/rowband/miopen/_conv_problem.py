"""A convolution problem, with two or three spatial axes."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from rowband.machine.errors import FormatError
from rowband.miopen._problem import DATA_TYPES, Problem, Sizes
from rowband.miopen._values import LARGEST_INT
from rowband.planner.geometry import Window
from rowband.planner.wording import format_shape


class AxisFlags(NamedTuple):
    """The driver's flags for one setting along depth, height and width."""

    depth: str
    height: str
    width: str


EXTENT_FLAGS = AxisFlags("--in_d", "-H", "-W")
KERNEL_FLAGS = AxisFlags("--fil_d", "-y", "-x")
PAD_FLAGS = AxisFlags("--pad_d", "-p", "-q")
STRIDE_FLAGS = AxisFlags("--conv_stride_d", "-u", "-v")
DILATION_FLAGS = AxisFlags("--dilation_d", "-l", "-j")
OUTPUT_PAD_FLAGS = AxisFlags("--trans_output_pad_d", "-Y", "-X")
LAYOUT_FLAGS = ("--in_layout", "--fil_layout", "--out_layout")

# By the number of spatial axes.
PLANAR_LAYOUTS = {2: "NCHW", 3: "NCDHW"}
CHANNELS_LAST_LAYOUTS = {2: "NHWC", 3: "NDHWC"}


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    """A call of a convolution. Shapes are in NC(D)HW order, whatever the layout in memory."""

    x: tuple[int, ...]
    out_channels: int
    kernel: tuple[int, ...]
    pad: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    output_pad: tuple[int, ...]
    groups: int
    transposed: bool
    layouts: tuple[str, ...]  # of the input, the weights and the output
    bias: bool = False
    # Driver flags that choose the GPU's kernel but change no shape, with their values.
    gpu_flags: tuple[tuple[str, str], ...] = ()
    # The padding at the far ends, if a padding mode makes the output differ from that of `pad` on
    # both sides. A negative one drops input.
    pad_after: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if (largest := max(*self.x, *self.kernel, self.out_channels)) > LARGEST_INT:
            raise FormatError(f"a size of {largest} is over the driver's limit, {LARGEST_INT}")
        if self.x[1] % self.groups or self.out_channels % self.groups:
            raise FormatError(
                f"{self.groups} groups must divide the {self.x[1]} input and "
                f"{self.out_channels} output channels"
            )
        if min(self.y) < 1:
            raise FormatError(
                f"a {format_shape(self.kernel)} filter with padding {format_shape(self.pad)} and "
                f"dilation {format_shape(self.dilation)} leaves no output from an input of "
                f"{format_shape(self.x[2:])}"
            )
        if self.pad_after:
            self.completed()  # whose input must be within the driver's limit too

    @property
    def kind(self) -> str:
        return "conv" if len(self.kernel) == 2 else "conv3d"

    @property
    def layout(self) -> str:
        return self.layouts[0]

    @property
    def w(self) -> tuple[int, ...]:
        first, second = self.out_channels, self.x[1]
        if self.transposed:
            first, second = second, first
        return first, second // self.groups, *self.kernel

    @property
    def _windows(self) -> list[Window]:
        after = self.pad_after or map(operator.sub, self.pad, self.output_pad)
        return list(map(Window, self.kernel, self.stride, self.dilation, self.pad, after))

    @property
    def y(self) -> tuple[int, ...]:
        extents = (
            (n - 1) * w.stride + w.span - w.before - w.after if self.transposed else w.outputs(n)
            for n, w in zip(self.x[2:], self._windows, strict=True)
        )
        return self.x[0], self.out_channels, *extents

    @property
    def miopen_bytes(self) -> Sizes:
        """The workspace depends on the kernel that MIOpen picks: see `logged_bytes`."""
        weights = math.prod(self.w) * DATA_TYPES[self.dtype].size_bytes if self.dtype else None
        return Sizes(weights, None, 0)

    def completed(self) -> Self:
        dtype = self.dtype or "float32"
        if self.pad_after is None:
            return replace(self, dtype=dtype)
        # The driver pads both sides alike, so the difference goes into the input.
        axes = (
            (n + after - before, before) if n + after > before else (n + after + before, 0)
            for n, before, after in zip(self.x[2:], self.pad, self.pad_after, strict=True)
        )
        extents, pad = zip(*axes, strict=True)
        return replace(self, dtype=dtype, x=(*self.x[:2], *extents), pad=pad, pad_after=None)

    def _unknowns(self) -> list[str]:
        if self.pad_after is None:
            return super()._unknowns()
        return [
            *super()._unknowns(),
            f"the driver cannot pad {format_shape(self.pad)} before and "
            f"{format_shape(self.pad_after)} after; an input of "
            f"{format_shape(self.completed().x[2:])}, which gives the same output, is assumed",
        ]

    def _with_command(self, command: Problem) -> Problem | None:
        if not isinstance(command, ConvProblem) or (command.is_query and not self.is_query):
            return None
        told = ["x", "kernel", "pad", "stride", "dilation", "groups", "transposed", "passes"]
        told += [] if self.transposed else ["out_channels"]
        if "Get" in self.call or any(getattr(self, n) != getattr(command, n) for n in told):
            return None
        return replace(
            self,
            dtype=command.dtype,
            layouts=command.layouts,
            gpu_flags=command.gpu_flags,
            remarks=(),
        )

    def _words(self) -> tuple[str, list[tuple[str, object]]]:
        rank = len(self.kernel)
        flags: list[tuple[str, object]] = [("--spatial_dim", 3)] if rank == 3 else []
        flags += [("-n", self.x[0]), ("-c", self.x[1])]
        flags += zip(EXTENT_FLAGS[-rank:], self.x[2:], strict=True)
        flags.append(("-k", self.out_channels))
        for names, values in (
            (KERNEL_FLAGS, self.kernel),
            (PAD_FLAGS, self.pad),
            (STRIDE_FLAGS, self.stride),
            (DILATION_FLAGS, self.dilation),
            *[(OUTPUT_PAD_FLAGS, self.output_pad)] * any(self.output_pad),
        ):
            flags += zip(names[-rank:], values, strict=True)
        layouts = zip(LAYOUT_FLAGS, self.layouts, strict=True)
        flags += (pair for pair in layouts if pair[1] != PLANAR_LAYOUTS[rank])
        flags += [*self.gpu_flags, *[("-b", 1)] * self.bias]
        return "conv", [*flags, ("-m", "trans" if self.transposed else "conv"), ("-g", self.groups)]

    def _fields(self) -> dict[str, Any]:
        axes = PLANAR_LAYOUTS[len(self.kernel)].lower()
        return {
            **dict(zip(("layout", "w_layout", "y_layout"), self.layouts, strict=True)),
            f"x_{axes}": list(self.x),
            "w": list(self.w),
            f"y_{axes}": list(self.y),
            "pad": list(self.pad),
            "pad_after": list(self.pad_after or self.pad),
            "stride": list(self.stride),
            "dilation": list(self.dilation),
            "groups": self.groups,
            "transposed": self.transposed,
            "output_pad": list(self.output_pad),
            "bias": self.bias,
        }

    def __str__(self) -> str:
        options = {
            f"pad {format_shape(self.pad)}": any(self.pad),
            f"pad {format_shape(self.pad_after or self.pad)} after": bool(self.pad_after),
            f"stride {format_shape(self.stride)}": max(self.stride) > 1,
            f"dilation {format_shape(self.dilation)}": max(self.dilation) > 1,
            f"{self.groups} groups": self.groups > 1,
            "bias": self.bias,
            self.layout: self.layout not in PLANAR_LAYOUTS.values(),
        }
        head = (
            f"{'transposed ' * self.transposed}{self.kind} {format_shape(self.kernel)}, "
            f"{format_shape(self.x)} -> {format_shape(self.y)}"
        )
        return ", ".join([head, *(name for name, used in options.items() if used)])
