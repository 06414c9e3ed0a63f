"""One image from several of a size: pages as a batch, and pages or files as its bands."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._io.arrays import concatenated, per_pixel
from rowband._io.image import Marks, Raster
from rowband._io.metadata import PER_BAND, Georeference
from rowband._io.missing import mask_of
from rowband._io.scan_headers import affine_of
from rowband._io.suffixes import split_suffix
from rowband.machine.errors import GeometryError

_GRID_TOLERANCE_PIXELS = 0.01


def _all_valid(raster: Raster, channels: int) -> Any:
    images, _, *size = raster.pixels.shape
    return np.broadcast_to(True, (images, channels, *size))


def _missing_data(parts: Sequence[Raster]) -> dict[str, Any]:
    """A no-data value holds for the whole only if no part has another."""
    values = {repr(p.metadata.nodata): p.metadata.nodata for p in parts if p.marks}
    nodata = values.popitem()[1] if len(values) == 1 else None
    masked = any(p.metadata.masked or (p.marks and nodata is None) for p in parts)
    return {"nodata": nodata, "masked": masked}


def as_batch(pages: Sequence[Raster]) -> Raster:
    masks, mask = [mask_of(page) for page in pages], None
    if any(each is not None for each in masks):
        mask = concatenated([_all_valid(pages[0], 1) if m is None else m for m in masks], 0)
    metadata = dataclasses.replace(pages[0].metadata, **_missing_data(pages))
    return Raster(concatenated([page.pixels for page in pages], 0), metadata, mask)


def as_bands(parts: Sequence[Raster]) -> Raster:
    pixels, mask, marks = concatenated([part.pixels for part in parts], 1), None, None
    if masks := [part.mask for part in parts if part.mask is not None]:
        mask = per_pixel(
            concatenated(masks, 1), 1, bool, functools.partial(np.min, axis=1, keepdims=True)
        )
    if any(part.marks for part in parts):
        every = [p.marks or Marks(_all_valid(p, p.colours), (None,) * p.colours) for p in parts]
        valid = concatenated([each.valid for each in every], 1)
        marks = Marks(valid, tuple(spoils for each in every for spoils in each.spoils))
    fields = _missing_data(parts)
    for name, default in PER_BAND.items():
        if any(getattr(part.metadata, name) for part in parts):
            lists = (getattr(p.metadata, name) or (default,) * p.colours for p in parts)
            fields[name] = tuple(value for each in lists for value in each)
    if len({part.metadata.white for part in parts}) > 1:
        fields["white"] = None
    metadata = dataclasses.replace(parts[0].metadata, palette=(), indexed=False, **fields)
    return Raster(pixels, metadata, mask, marks=marks)


def _difference(one: Raster, other: Raster) -> str | None:
    """What keeps two images from lying on one grid."""
    pair = one, other
    sizes = [(each.pixels.shape[0], *each.pixels.shape[2:]) for each in pair]
    if sizes[0] != sizes[1]:
        return "size, " + " and ".join(f"{w}x{h}" + f"x{n}" * (n > 1) for n, h, w in sizes)
    first, second = places = [each.metadata.georeference or Georeference() for each in pair]
    if first.crs != second.crs:
        return "CRS"
    points = [[(p.row, p.col, p.x, p.y) for p in place.gcps] for place in places]
    if points[0] != points[1] or (first.transform is None) != (second.transform is None):
        return "place on the ground"
    if first.transform is not None:
        grids = [np.reshape(place.transform[:6], (2, 3)) for place in places]
        corners = np.array([[0, sizes[0][2], 0], [0, 0, sizes[0][1]], [1, 1, 1]])
        side = math.sqrt(abs(first.transform.determinant))
        if abs((grids[0] - grids[1]) @ corners).max() > _GRID_TOLERANCE_PIXELS * side:
            return "place on the ground"
    if all(each.metadata.is_scan for each in pair):
        stacks: Any = [each.metadata.stack for each in pair]
        one_affine, other_affine = map(affine_of, stacks)
        reach = abs(one_affine - other_affine) @ [*[max(sizes[0])] * 3, 1]
        side = min(stacks[0].spacing[axis][0] for axis in "ZYX")
        if stacks[0].planes != stacks[1].planes or reach.max() > _GRID_TOLERANCE_PIXELS * side:
            return "affine or their axes"
        return None
    dpis = [each.metadata.stack and each.metadata.stack.dpi for each in pair]
    return "pixel size" if dpis[0] and dpis[1] and not np.allclose(dpis[0], dpis[1]) else None


def from_band_files(parts: Sequence[Raster], paths: Sequence[str]) -> Raster:
    """A band without a name gets that of its file."""
    named = []
    for part, path in zip(parts, paths, strict=True):
        if what := _difference(parts[0], part):
            raise GeometryError(
                f"{paths[0]} and {path} differ in their {what}, so they are not bands of one "
                "image; resample them to one grid first, as gdalwarp and gdalbuildvrt do"
            )
        if part.colours == 1 and not any(part.metadata.names):
            stem = split_suffix(os.path.basename(path.rstrip(os.sep)))[0]
            part = part.changed(part.pixels, names=(stem.removesuffix(".ome"),))
        named.append(part)
    return as_bands(named)
