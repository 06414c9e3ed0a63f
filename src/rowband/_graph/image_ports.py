"""What the declared shape of a model's input or output says about the image in it."""

from typing import Any

from rowband._graph.bodies import Port

_PICTURE_CHANNELS = (1, 3, 4)


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size > 0


def axes_of(port: Port) -> str:
    """Of an image input. Models from TensorFlow declare their channels last."""
    shape: list[Any] = port.shape or []
    if len(shape) != 4 or shape[1] in _PICTURE_CHANNELS or not _is_fixed(shape[3]):
        return "NCHW"
    sides_first = not _is_fixed(shape[1]) and not _is_fixed(shape[2])
    square_first = shape[1] == shape[2] and _is_fixed(shape[1]) and shape[3] < shape[1] / 2
    return "NHWC" if shape[3] in _PICTURE_CHANNELS or sides_first or square_first else "NCHW"


def channels_of(port: Port) -> int | None:
    size = port.shape[axes_of(port).index("C")] if len(port.shape or ()) == 4 else None
    return size if isinstance(size, int) and size > 0 else None
