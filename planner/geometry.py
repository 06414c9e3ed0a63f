"""Shapes, and which input positions an output position needs. Rows and columns work alike."""

from typing import NamedTuple, TypeAlias

from rowband.planner.sizes import greatest

Pair: TypeAlias = tuple[int, int]

AXES = (0, 1)
AXIS_NAMES = ("height", "width")


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class Shape(NamedTuple):
    """One image of a batch."""

    channels: int
    height: int
    width: int

    @property
    def extents(self) -> Pair:
        return self.height, self.width

    @property
    def elements(self) -> int:
        return self.channels * self.height * self.width

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width}"


class Reach(NamedTuple):
    """Output position y reads inputs (y*num + low) // den to (y*num + high) // den, inclusive."""

    num: int = 1
    den: int = 1
    low: int = 0
    high: int = 0


class Window(NamedTuple):
    """A sliding window along one axis, with the padding before and after the image."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1 if self.size else 1

    @property
    def reach(self) -> Reach:
        return Reach(self.stride, 1, -self.before, self.span - 1 - self.before)

    def outputs(self, extent: int) -> int:
        return (extent + self.before + self.after - self.span) // self.stride + 1

    def padded_to_same(self, extent: int) -> "Window":
        """Padding for ceil(extent / stride) outputs. Never negative; the odd one goes last."""
        total = greatest(round_up(extent, self.stride) - self.stride + self.span - extent, 0)
        return self._replace(before=total // 2, after=total - total // 2)
