"""The smaller levels of a pyramid, each half the size of the one before."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._io.arrays import Array, Lazy, Window, blocks, chunks_of, extents, within
from rowband.machine.errors import GeometryError

_SMALLEST_SIDE = 256


def level_count(shape: Sequence[int]) -> int:
    """Of an NCHW image, not counting itself."""
    return max(math.ceil(math.log2(max(shape[2:]) / _SMALLEST_SIDE)), 1)


def check_resampling(way: str | None) -> None:
    if way not in (None, "average", "nearest"):
        raise GeometryError(f"the overviews of a stack are 'average' or 'nearest', not {way!r}")


def halved(image: Any, way: str) -> Lazy:
    """Of an NCHW image. An odd side is rounded up."""
    shape = *image.shape[:2], *(-(-side // 2) for side in image.shape[2:])
    chunks = chunks_of(image)

    def reduced(values: Array) -> Array:
        if way == "nearest":
            return values[:, :, ::2, ::2]
        values = np.pad(values, [(0, 0), (0, 0), *((0, n % 2) for n in values.shape[2:])], "edge")
        rows = np.add(values[:, :, ::2], values[:, :, 1::2], dtype=np.float64)
        means = (rows[..., ::2] + rows[..., 1::2]) / 4
        return np.asarray(means if values.dtype.kind == "f" else np.rint(means))

    def read(window: Window) -> Array:
        values = np.empty(extents(window), image.dtype)
        for block in blocks(half, window):
            sides = (slice(2 * span.start, 2 * span.stop) for span in block[2:])
            values[within(block, window)] = reduced(image[*block[:2], *sides])
        return values

    half = Lazy(shape, image.dtype, read, chunks=[*chunks[:2], *(-(-n // 2) for n in chunks[2:])])
    return half
