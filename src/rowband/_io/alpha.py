"""Whether a band that is tagged as alpha is one.

Unless told otherwise, GDAL and tifffile so tag the fourth of any four bands, be it infrared or a
marker. In their files only the values can tell.
"""

import numpy as np

from rowband._io.arrays import Array, cells
from rowband._io.image import Raster

_SAMPLED_CELLS = 24


def _visible(raster: Raster) -> Array:
    """Values of the last band other than 0, from all over the image."""
    every, parts = list(cells(raster.pixels)), []
    for index in np.unique(np.linspace(0, len(every) - 1, _SAMPLED_CELLS).astype(int)):
        images, channels, *sides = every[index]
        values = raster.pixels[images, channels.stop - 1 :, *sides]
        values = values[values != 0]
        parts.append(values[:: 1 + values.size // (1 << 16) // 2 * 2])
    return np.concatenate(parts)


def as_data_unless_outline(raster: Raster, is_outline_if_empty: bool) -> Raster:
    """Most of what an outline shows is opaque. GDAL takes 255 for that in any type."""
    if not raster.metadata.has_alpha:
        return raster
    values = _visible(raster)
    opaque = np.count_nonzero((values == raster.metadata.white) | (values == 255))
    is_outline = 2 * opaque > values.size if values.size else is_outline_if_empty
    return raster.changed(raster.pixels, has_alpha=bool(is_outline))


def as_data_unless_opacity(raster: Raster) -> Raster:
    """Opacity ends at white, and a picture is at least half opaque somewhere."""
    white = raster.metadata.white
    if not raster.metadata.has_alpha:
        return raster
    values = _visible(raster)
    is_opacity = white is not None and (not values.size or white / 2 < values.max() <= white)
    return raster.changed(raster.pixels, has_alpha=bool(is_opacity))
