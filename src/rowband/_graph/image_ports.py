"""What the declared shape of a model's input or output says about the image in it."""

import math
from typing import Any

from rowband._graph.bodies import Port

_PICTURE_CHANNELS = (1, 3, 4)


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size > 0


def sides_of(axes: str) -> str:
    """The spatial axes of a volume or a picture."""
    return "DHW" if "D" in axes else "HW"


def channels_first(axes: str) -> str:
    """All the axes of a batch of images that have these."""
    return f"NC{sides_of(axes)}"


def axes_of(port: Port) -> str:
    """Of an image input. Models from TensorFlow declare their channels last."""
    shape: list[Any] = port.shape or []
    first, last = ("NCDHW", "NDHWC") if len(shape) == 5 else ("NCHW", "NHWC")
    if len(shape) != len(first) or not _is_fixed(shape[-1]):
        return first
    if shape[1] in _PICTURE_CHANNELS:  # unless it is a few slices of one channel
        return last if len(shape) == 5 and shape[1] > shape[-1] == 1 else first
    sides = list(filter(_is_fixed, shape[1:-1]))
    # Volumes are seldom cubes, but a picture of a fixed size is mostly square.
    may_be_sides = len(shape) == 5 or not sides or shape[1] == shape[2]
    sides_first = may_be_sides and shape[-1] < min(sides, default=math.inf) / 2
    return last if shape[-1] in _PICTURE_CHANNELS or sides_first else first


def channels_of(port: Port) -> int | None:
    size = port.shape[axes_of(port).index("C")] if len(port.shape or ()) in (4, 5) else None
    return size if isinstance(size, int) and size > 0 else None


def fixed_size(port: Port) -> tuple[int, ...] | None:
    """The sides of an image input, if it declares them all."""
    sizes: dict[str, Any] = dict(zip(axes := axes_of(port), port.shape or (), strict=False))
    sides = tuple(map(sizes.get, sides_of(axes)))
    return sides if len(port.shape or ()) == len(axes) and all(map(_is_fixed, sides)) else None  # type: ignore[return-value]
