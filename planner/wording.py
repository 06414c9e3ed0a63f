"""Names, numbers and tables as reports and messages write them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Summary: TypeAlias = Mapping[str, Any]


def printable(text: str) -> str:
    """A user's name on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}" if seconds < 999 else f"{seconds:,.0f} s"
    return f"{seconds * 1e6:.3g} us" if seconds >= 1e-7 else "0 us"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def aligned(rows: Sequence[Sequence[str]], to_the_right: range) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(widths[i]) if i in to_the_right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        )
        yield "  ".join(cells).rstrip()
