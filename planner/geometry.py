"""Shapes, and which input positions an output position needs.

An image has rows and columns, which work alike, and at each of those a line of pixels, which is
never cut. A picture's lines are one pixel long. A volume's depth, height and width are its rows,
its columns and its lines.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from rowband.planner.sizes import greatest

Pair: TypeAlias = tuple[int, int]
_Each = TypeVar("_Each")

AXES = (0, 1)  # that are cut
AXIS_NAMES = ("depth", "height", "width")  # counted from the end, they suit pictures too


def three(each: Sequence[_Each], missing: _Each) -> tuple[_Each, ...]:
    """For the rows, the columns and the lines."""
    return (*each, missing)[:3]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class Shape(NamedTuple):
    """One image of a batch."""

    channels: int
    height: int
    width: int
    length: int = 1

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.height, self.width, self.length

    @property
    def pixels(self) -> int:
        return self.height * self.width * self.length

    @property
    def elements(self) -> int:
        return self.channels * self.pixels

    @property
    def is_pixel(self) -> bool:
        return self.extents == (1, 1, 1)

    def __str__(self) -> str:
        return "x".join(map(str, self if self.length != 1 else self[:3]))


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
