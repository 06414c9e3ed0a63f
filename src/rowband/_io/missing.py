"""Which pixels lack data. GDAL says it of each band, and a model takes a pixel whole."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._io.arrays import Array, Lazy, per_pixel
from rowband._io.image import Raster


def can_hold(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    is_whole = dtype.kind in "iu" and float(value).is_integer()
    return is_whole and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def is_ordinary(nodata: float, dtype: np.dtype[Any]) -> bool:
    """Whether one band may truly have the value, as in water or a pure colour.

    It then marks a pixel only if all bands hold it. Any other marker, such as -9999 or NaN, would
    spoil a model's result from a single band.
    """
    return nodata == 0 or dtype == np.uint8


def has_data(colours: Array, nodata: float) -> Array:
    marked = np.isnan(colours) if math.isnan(nodata) else colours == colours.dtype.type(nodata)
    lacks = marked.all if is_ordinary(nodata, colours.dtype) else marked.any
    return np.asarray(~lacks(axis=1, keepdims=True))


def mask_of(raster: Raster, used: Sequence[int] | None = None) -> Any:
    """N1HW, true where the bands that are used have data. None if nothing marks missing data."""
    marks, mask = raster.marks, raster.mask
    if marks is None:
        return mask
    used = range(len(marks.spoils)) if used is None else used
    spoiling = [band for band in used if marks.spoils[band]]
    ordinary = [band for band, spoils in enumerate(marks.spoils) if spoils is False]
    ordinary = ordinary if set(ordinary) & set(used) else []

    def combined(valid: Array) -> Array:
        whole = valid[:, spoiling].all(1, keepdims=True)
        return np.asarray(whole & valid[:, ordinary].any(1, keepdims=True) if ordinary else whole)

    by_value = per_pixel(marks.valid, 1, bool, combined)
    if mask is None:
        return by_value
    return Lazy(mask.shape, bool, lambda w: by_value[w] & mask[w], chunks=by_value.chunks)
