"""Byte counts, as people write them and as reports show them."""

import math
import numbers
import re

from rowband.machine.errors import GeometryError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?(b|bytes?)?\s*", re.IGNORECASE)


def parse_bytes(value: object, argument: str) -> int:
    """A positive count. "MB" is 10^6 bytes; "MiB" and a bare "M" are 2^20."""
    count = 0
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value.replace("_", "")):
            number, prefix, binary, suffix = match.groups()
            base = 1000 if suffix and not binary else 1024
            whole, _, fraction = number.partition(".")
            unit = base ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
            count = int(whole + fraction) * unit // 10 ** len(fraction)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        count = math.floor(float(value)) if math.isfinite(value) else 0
    else:
        raise TypeError(f"{argument} must be bytes or text such as '256MiB', not {value!r}")
    if count < 1:
        raise GeometryError(
            f"{argument}={value!r} is not a size; give positive bytes or text such as '256MiB'"
        )
    return count


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} PiB"
