"""Which pixels lack data: those that a mask hides, and those that hold the no-data value."""

import math
from typing import Any

import numpy as np

from rowband._io.arrays import Array, Lazy, per_pixel
from rowband._io.image import Raster


def can_hold(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    is_whole = dtype.kind in "iu" and float(value).is_integer()
    return is_whole and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def has_data(colours: Array, nodata: float) -> Array:
    """One missing band spoils a pixel. In bytes it takes all, since pure colours have 0 and 255."""
    marked = np.isnan(colours) if math.isnan(nodata) else colours == colours.dtype.type(nodata)
    lacks = marked.all if colours.dtype == np.uint8 else marked.any
    return np.asarray(~lacks(axis=1, keepdims=True))


def mask_of(raster: Raster) -> Any:
    """N1HW, true where a pixel has data. None if nothing marks missing data."""
    nodata, pixels, mask = raster.metadata.nodata, raster.pixels, raster.mask
    if nodata is None or not can_hold(pixels.dtype, nodata):
        return mask
    by_value = per_pixel(pixels, 1, bool, lambda all_: has_data(all_[:, : raster.colours], nodata))
    if mask is None:
        return by_value
    return Lazy(mask.shape, bool, lambda w: by_value[w] & mask[w], chunks=by_value.chunks)
