"""The operators of a graph, as geometry alone. Each says what it makes of its inputs' channels and
extents, or raises a GeometryError that the graph prefixes with the layer's name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rowband.machine.errors import GeometryError
from rowband.planner.geometry import AXIS_NAMES, Pair, Reach, Window


class Activation(NamedTuple):
    """A kind that the engine knows, with its scalars. Slopes and functions stay with the layer."""

    kind: str
    label: str
    low: float = -math.inf
    high: float = math.inf
    slope: float = 0.0
    offset: float = 0.0
    channels: int | None = None

    def check(self, channels: int) -> None:
        _check_per_channel(self.channels, channels, "PReLU slopes")


def _check_per_channel(count: int | None, channels: int, what: str) -> None:
    if count not in (None, channels):
        raise GeometryError(
            f"there are {count} {what} for {channels} channels; give 1 or {channels}"
        )


def _agreed(axis: int, extents: Sequence[int]) -> int:
    if len(set(extents)) > 1:
        sizes = " and ".join(map(str, extents))
        raise GeometryError(f"its inputs differ in {AXIS_NAMES[axis]}: {sizes}")
    return extents[0]


def _check_padding(mode: str, axis: int, extent: int, padding: Pair) -> None:
    if mode == "reflect" and max(padding) >= extent:
        raise GeometryError(
            f"reflect padding {padding} must be less than the {AXIS_NAMES[axis]}, {extent}; "
            "use less padding, or replicate"
        )


def _check_fit(window: Window, axis: int, extent: int) -> None:
    padded = extent + window.before + window.after
    if padded < window.span:
        raise GeometryError(
            f"kernel {AXIS_NAMES[axis]} {window.size} with dilation {window.dilation} spans "
            f"{window.span}, more than the padded {AXIS_NAMES[axis]} {padded}; it needs an input "
            f"{AXIS_NAMES[axis]} of at least {extent + window.span - padded}, or more padding"
        )


@dataclass(frozen=True)
class Op:
    def channels(self, inputs: Sequence[int]) -> int:
        return inputs[0]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0]


@dataclass(frozen=True)
class Source(Op):
    """An input of the graph. With no channel count it takes any."""

    expected_channels: int | None


@dataclass(frozen=True)
class Filter(Op):
    """What convolution and transposed convolution share."""

    in_channels: int
    out_channels: int
    groups: int
    windows: tuple[Window, Window]
    activation: Activation | None
    algorithm: str

    def channels(self, inputs: Sequence[int]) -> int:
        if inputs[0] != self.in_channels:
            raise GeometryError(
                f"the input has {inputs[0]} channels, but the weight with groups={self.groups} "
                f"takes {self.in_channels}"
            )
        return self.out_channels


@dataclass(frozen=True)
class Conv(Filter):
    same: bool
    padding_mode: str

    def window(self, axis: int, extent: int) -> Window:
        return self.windows[axis].padded_to_same(extent) if self.same else self.windows[axis]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        window = self.window(axis, inputs[0])
        _check_padding(self.padding_mode, axis, inputs[0], (window.before, window.after))
        _check_fit(window, axis, inputs[0])
        return window.outputs(inputs[0])


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Pool(Op):
    mode: str  # "max", "mean_with_padding" or "mean_of_pixels"
    windows: tuple[Window, Window]
    same: bool
    ceil_mode: bool

    def window(self, axis: int, extent: int) -> Window:
        return self.windows[axis].padded_to_same(extent) if self.same else self.windows[axis]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        window = self.window(axis, inputs[0])
        if not self.ceil_mode or self.same:
            _check_fit(window, axis, inputs[0])
            return window.outputs(inputs[0])
        extended = window._replace(after=window.after + window.stride - 1)
        _check_fit(extended, axis, inputs[0])
        # No window may start past the image.
        return min(
            extended.outputs(inputs[0]), (inputs[0] + window.before - 1) // window.stride + 1
        )


@dataclass(frozen=True)
class GlobalMean(Op):
    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return 1


@dataclass(frozen=True)
class GlobalMax(Op):
    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return 1


@dataclass(frozen=True)
class Resample(Op):
    """From one size to another, by tables with `taps` weighted inputs for each row and column."""

    given: Pair
    made: Pair
    taps: Pair
    reaches: tuple[Reach, Reach]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        if inputs[0] != self.given[axis]:
            raise GeometryError(f"it takes {AXIS_NAMES[axis]} {self.given[axis]}, not {inputs[0]}")
        return self.made[axis]


@dataclass(frozen=True)
class Select(Op):
    """`made` channels, each a copy of one among the first `needed` of the input."""

    needed: int
    made: int

    def channels(self, inputs: Sequence[int]) -> int:
        if inputs[0] < self.needed:
            raise GeometryError(f"it takes at least {self.needed} channels, not {inputs[0]}")
        return self.made


@dataclass(frozen=True)
class Across(Op):
    """A function of all the channels of each pixel."""

    mode: str  # "sum", "maximum", "softmax", "log_softmax" or "standardise"
    epsilon: float = 0.0

    def channels(self, inputs: Sequence[int]) -> int:
        return 1 if self.mode in ("sum", "maximum") else inputs[0]


@dataclass(frozen=True)
class Upsample(Op):
    scale: Pair
    mode: str  # "nearest", "half_pixel" or "align_corners"

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0] * self.scale[axis]


@dataclass(frozen=True)
class Shuffle(Op):
    factor: int

    def channels(self, inputs: Sequence[int]) -> int:
        if inputs[0] % self.factor**2:
            raise GeometryError(
                f"factor {self.factor} needs a multiple of {self.factor**2} channels, "
                f"not {inputs[0]}"
            )
        return inputs[0] // self.factor**2

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return inputs[0] * self.factor


@dataclass(frozen=True)
class Pad(Op):
    """Negative amounts crop."""

    amounts: tuple[Pair, Pair]
    mode: str
    fill: float = 0.0

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        _check_padding(self.mode, axis, inputs[0], self.amounts[axis])
        if inputs[0] + sum(self.amounts[axis]) < 1:
            raise GeometryError(
                f"cropping {-sum(self.amounts[axis])} leaves nothing of {AXIS_NAMES[axis]} "
                f"{inputs[0]}"
            )
        return inputs[0] + sum(self.amounts[axis])


@dataclass(frozen=True)
class CropLike(Op):
    """The middle of the first input, at the size of the second."""

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        if inputs[0] < inputs[1]:
            raise GeometryError(f"{AXIS_NAMES[axis]} {inputs[0]} cannot be cropped to {inputs[1]}")
        return inputs[1]


@dataclass(frozen=True)
class Concat(Op):
    def channels(self, inputs: Sequence[int]) -> int:
        return sum(inputs)

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return _agreed(axis, inputs)


@dataclass(frozen=True)
class Arithmetic(Op):
    """Of two images, one of which may be a single pixel."""

    mode: str  # "add", "subtract", "multiply", "divide", "maximum" or "minimum"

    def channels(self, inputs: Sequence[int]) -> int:
        if inputs[0] != inputs[1]:
            raise GeometryError(
                f"its inputs have {inputs[0]} and {inputs[1]} channels, which must be equal"
            )
        return inputs[0]

    def extent(self, axis: int, inputs: Sequence[int]) -> int:
        return max(inputs) if 1 in inputs else _agreed(axis, inputs)


@dataclass(frozen=True)
class Affine(Op):
    """x * scale + shift, with `length` values of each or, if that is None, one."""

    length: int | None

    def channels(self, inputs: Sequence[int]) -> int:
        _check_per_channel(self.length, inputs[0], "per-channel values")
        return inputs[0]


@dataclass(frozen=True)
class Activate(Op):
    activation: Activation

    def channels(self, inputs: Sequence[int]) -> int:
        self.activation.check(inputs[0])
        return inputs[0]
