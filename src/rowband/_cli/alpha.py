"""Transparency, where a model changes the colours under it or the size of the picture."""

from typing import Any

import numpy as np

from rowband._io.arrays import ALL, Array, Lazy, Window, blocks, chunks_of, extents, within

# How far visible colours are spread. Networks see further, but take little from there.
_SPREAD = 8


def _around(window: Window, shape: tuple[int, ...]) -> Window:
    reach, pairs = _SPREAD + 1, zip(window[2:], shape[2:], strict=True)
    sides = (slice(max(s.start - reach, 0), min(s.stop + reach, size)) for s, size in pairs)
    return window[0], slice(0, shape[1]), *sides


def near_edge(alpha: Any, window: Window) -> bool:
    visible = alpha[_around(window, alpha.shape)] > 0
    return bool(visible.any() and not visible.all())


def _box_sums(values: Array) -> Array:
    """Of each pixel and its eight neighbours."""
    wide = np.pad(values, ((0, 0), (0, 0), (1, 1), (1, 1)))
    rows = wide[:, :, :-2] + wide[:, :, 1:-1] + wide[:, :, 2:]
    return np.asarray(rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:])


def _ground(colours: Array, clear: Array) -> Array:
    """Transparent pixels that are black, or of one colour with the transparent ones beside them.

    Others have something to show, since what is tagged as alpha may be a band like the rest.
    """
    flat = clear & (_box_sums(clear.astype(np.uint8)) > 2)
    for one, other in (np.s_[..., 1:], np.s_[..., :-1]), (np.s_[..., 1:, :], np.s_[..., :-1, :]):
        differ = (colours[one] != colours[other]).any(1, keepdims=True) & clear[one] & clear[other]
        flat[one] &= ~differ
        flat[other] &= ~differ
    return np.asarray(flat | (clear & ~colours.any(1, keepdims=True)))


def _spread(pixels: Array) -> Array:
    colours = pixels[:, :-1].astype(np.float32)
    hidden = _ground(colours, pixels[:, -1:] <= 0)
    for _ in range(_SPREAD):
        known = (~hidden).astype(np.float32)
        counts = _box_sums(known)
        if not (reached := hidden & (counts > 0)).any():
            break
        np.divide(_box_sums(colours * known), counts, out=colours, where=reached)
        hidden &= ~reached
    colours = colours if pixels.dtype.kind == "f" else np.rint(colours)
    return np.concatenate([colours.astype(pixels.dtype), pixels[:, -1:]], axis=1)


def bled(pixels: Any, alpha: Any) -> Lazy:
    """With visible colours spread over the transparent ground beside them.

    That ground is mostly black, which a model would mix into the outline of a shape.
    """

    def read(window: Window) -> Array:
        values = np.empty(extents(window), pixels.dtype)
        for block in blocks(pixels, window):
            if near_edge(alpha, block):
                around = _around(block, pixels.shape)
                values[within(block, window)] = _spread(pixels[around])[within(block, around)]
            else:
                values[within(block, window)] = pixels[block]
        return values

    return Lazy(pixels.shape, pixels.dtype, read, chunks=chunks_of(pixels))


def resampled(alpha: Any, window: Window, size: tuple[int, ...]) -> Array:
    """A window of it at another size, by linear interpolation between pixel centres."""

    def taps(axis: int) -> tuple[Array, Array, Array]:
        span, count = window[axis], alpha.shape[axis]
        places = (np.arange(span.start, span.stop) + 0.5) * count / size[axis - 2] - 0.5
        places = places.clip(0, count - 1)
        first = places.astype(np.intp)
        return first, np.minimum(first + 1, count - 1), (places - first).astype(np.float32)

    (above, below, down), (left, right, across) = taps(2), taps(3)
    top, side = above[0], left[0]
    values = alpha[window[0], ALL, top : below[-1] + 1, side : right[-1] + 1].astype(np.float32)
    if tuple(size) == alpha.shape[2:]:
        return np.asarray(values[:, :, : len(above), : len(left)])
    upper = values[:, :, above - top]
    values = upper + (values[:, :, below - top] - upper) * down[:, None]
    first = values[..., left - side]
    return np.asarray(first + (values[..., right - side] - first) * across)
