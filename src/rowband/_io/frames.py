"""What the readers of photographs share: picking frames, and a world file beside them."""

import dataclasses
import os
from typing import Any

from rowband._io import maps
from rowband._io.arrays import blocks, chosen, item
from rowband._io.choice import Choice
from rowband._io.gdal import pixels_of
from rowband._io.image import Raster, warn
from rowband._io.metadata import Metadata
from rowband._io.missing import mask_of
from rowband._io.sidecars import found_beside
from rowband._io.spools import Spooler


def without_idle_channels(pixels: Any) -> Any:
    """A palette or an animation decodes to RGB or RGBA even if it is gray, or is all opaque."""
    gray = opaque = True
    for block in blocks(pixels):
        values = pixels[block]
        gray = gray and (values[:, 1:3] == values[:, :1]).all()
        opaque = opaque and (values[:, 3:] == 255).all()
    return chosen(pixels, [*range(1 if gray else 3), *([] if opaque else [3])])


def picked_frames(pixels: Any, metadata: Metadata, choice: Choice, path: str) -> Raster:
    return choice.pick_pages(len(pixels), lambda i: Raster(item(pixels, i, True), metadata), path)


def located(raster: Raster, spooler: Spooler, kind: str) -> Raster:
    if not (beside := found_beside(spooler.path)):
        return raster
    spooler.sources += beside
    if not maps.has_driver(driver := kind.upper()):
        warn(f"what lies beside {spooler.path} is left out, since this GDAL reads no {kind}")
        return raster
    dataset, _ = maps.open_level(os.path.abspath(spooler.path), [driver], 0, spooler)
    place = maps.place_of(dataset, dataset.shape, spooler.path)
    if not raster.metadata.indexed:
        return maps.described(raster, dataset, dataset, place)
    # What GDAL says of its one band holds for the codes. Of colours, only a mask can say it.
    codes = maps.described(Raster(pixels_of(dataset), raster.metadata), dataset, dataset, place)
    mask = None if raster.metadata.has_alpha else mask_of(codes)
    plain = dataclasses.replace(raster.metadata, georeference=place, masked=mask is not None)
    return Raster(raster.pixels, plain, mask)
