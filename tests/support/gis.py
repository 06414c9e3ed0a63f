"""Maps, made with rasterio."""

import numpy as np
import rasterio
from commands import levels

BANDS = levels(3, 40, 50, dtype=np.uint16) // 8 + 1
BYTES = (BANDS % 250 + 1).astype(np.uint8)
PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
HOLE = np.zeros((40, 50), bool)
HOLE[5:20, 30:] = True


def save_map(path, bands, place=PLACE, mask=None, said=(), legend=None, tags=(), **options):
    form = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype)
    with rasterio.open(path, "w", **form, **place, **options) as file:
        for key, value in dict(said).items():
            setattr(file, key, value)
        for band, each in dict(tags).items():
            file.update_tags(band, **each)
        if legend:
            file.write_colormap(1, legend)
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
