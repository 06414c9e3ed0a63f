"""Statistics of each channel of each image, read by blocks.

Missing pixels, NaN and infinities do not count. Results are float64, with NaN for no data at all.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._io.arrays import ALL, Array, arranged, blocks, item
from rowband._io.image import Image
from rowband.machine.errors import GeometryError

_HISTOGRAM_BYTES = 16 << 20  # of one image's together


def _apart(image: Any, mask: Any) -> tuple[tuple[int, ...], list[tuple[Any, Any]]]:
    """The shape of the statistics, and the planes of each image and of its mask, as NCHW."""
    axes = image.axes if isinstance(image, Image) else ""
    if not (axes := axes or {3: "CHW", 4: "NCHW", 5: "NCDHW"}.get(len(image.shape), "")):
        raise GeometryError(f"the image has shape {image.shape}; it must be CHW, NCHW or NCDHW")
    if mask is None and isinstance(image, Image):
        mask = image.mask
    shape = tuple(1 if axis == "C" else n for axis, n in zip(axes, image.shape, strict=True))
    if mask is not None and tuple(mask.shape) != shape:
        raise GeometryError(f"the mask has shape {mask.shape}; it must be {shape}")

    def planes(array: Any, number: int) -> Any:
        return arranged(item(arranged(array, axes, "NCDHW"), number, False), "CNHW", "NCHW")

    numbers = range(image.shape[0] if "N" in axes else 1)
    each = [(planes(image, n), None if mask is None else planes(mask, n)) for n in numbers]
    return tuple(image.shape[: axes.index("C") + 1]), each


def _samples(image: Any, mask: Any) -> Iterator[tuple[int, Array]]:
    """A channel, and some of its values."""
    for block in blocks(image):
        stored = image[block]
        valid = None if mask is None else mask[block[0], ALL, *block[2:]].astype(bool)
        for planes, _, *sides in blocks(stored):  # a single chunk may be large
            for channel, plane in enumerate(stored[planes.start, ALL, *sides]):
                values = plane.ravel() if valid is None else plane[valid[planes.start, 0, *sides]]
                values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
                if values.size:
                    yield channel, values


class Moments(NamedTuple):
    mean: Array
    deviation: Array
    lowest: Array


def moments(image: Any, mask: Any = None) -> Moments:
    """Of a CHW, NCHW or NCDHW array-like, or of an opened volume, in the shape C or NC.

    `mask` has one channel, which is true where there is data. An opened image brings its own.
    """
    shape, images = _apart(image, mask)
    count, mean, squares = np.zeros((3, len(images), shape[-1]))
    lowest = np.full(count.shape, np.nan)
    for number, each in enumerate(images):
        for channel, stored in _samples(*each):
            at, values = (number, channel), stored.astype(float)
            gap, before = (own := values.mean()) - mean[at], count[at]
            count[at] += values.size
            mean[at] += gap * values.size / count[at]
            squares[at] += np.square(values - own).sum() + gap**2 * before * values.size / count[at]
            lowest[at] = np.fmin(lowest[at], values.min())
    mean[count == 0] = count[count == 0] = np.nan
    return Moments(*(each.reshape(shape) for each in (mean, np.sqrt(squares / count), lowest)))


def _keys(values: Array) -> Array:
    """Unsigned integers in the order of the values."""
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    keys = values.view(f"u{values.itemsize}")
    sign = keys.dtype.type(1 << 8 * values.itemsize - 1)
    if values.dtype.kind == "f":
        return np.where(keys & sign, ~keys, keys | sign)
    return keys ^ sign if values.dtype.kind == "i" else keys


def _value(key: int, dtype: np.dtype[Any]) -> float:
    sign = 1 << 8 * dtype.itemsize - 1
    if dtype.kind == "f" and not key & sign:
        key ^= 2 * sign - 1
    elif dtype.kind in "fi":
        key ^= sign
    return float(np.array(key, f"u{dtype.itemsize}").view(dtype.newbyteorder("=")))


def _image_percentiles(image: Any, mask: Any, shares: Array) -> Array:
    """A radix selection: each pass counts the next digit of the keys that could be those sought.

    A percentile lies between the values at two ranks.
    """
    dtype, channels = np.dtype(image.dtype), image.shape[1]
    key_bits = left_bits = 8 * dtype.itemsize
    prefixes = np.zeros((channels, 2 * len(shares)), object)
    ranks, places = np.zeros(prefixes.shape, np.int64), np.full((channels, len(shares)), np.nan)
    while left_bits:
        sought = [set(own) for own in prefixes]
        room_bits = int(math.log2(_HISTOGRAM_BYTES / 8 / sum(map(len, sought))))
        bits = min(max(room_bits, 4), 16, left_bits)
        is_first, left_bits = left_bits == key_bits, left_bits - bits
        counts = [{prefix: np.zeros(1 << bits, np.int64) for prefix in own} for own in sought]
        for channel, values in _samples(image, mask):
            keys = _keys(values) >> left_bits
            for prefix, histogram in counts[channel].items():
                digits = keys if is_first else keys[keys >> bits == prefix] & ((1 << bits) - 1)
                found = np.bincount(digits.astype(np.intp))
                histogram[: len(found)] += found
        for channel, own in enumerate(counts):
            if is_first and (total := own[0].sum()):
                places[channel] = shares * (total - 1)
                ranks[channel] = np.r_[np.floor(places[channel]), np.ceil(places[channel])]
            for index, prefix in enumerate(prefixes[channel]):
                below = own[prefix].cumsum()
                digit = int(below[:-1].searchsorted(ranks[channel, index], "right"))
                ranks[channel, index] -= below[digit] - own[prefix][digit]
                prefixes[channel, index] = prefix << bits | digit
    low, high = np.split(np.array([[_value(key, dtype) for key in own] for own in prefixes]), 2, 1)
    return np.asarray(low + (high - low) * (places % 1))


def percentiles(image: Any, wanted: Sequence[float], mask: Any = None) -> Array:
    """Exactly as `numpy.percentile` over the rows and columns. The rest is as for `moments`."""
    shares = np.array(wanted, float) / 100
    if shares.ndim != 1 or not shares.size or not ((shares >= 0) & (shares <= 1)).all():
        raise GeometryError(f"the percentiles {wanted} must be a list of numbers from 0 to 100")
    shape, images = _apart(image, mask)
    found = [_image_percentiles(*each, shares) for each in images]
    return np.moveaxis(np.reshape(found, (*shape, len(shares))), -1, 0)
