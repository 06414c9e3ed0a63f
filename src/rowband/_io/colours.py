"""From stored samples to a picture as it is meant to be seen: upright, as gray or RGB."""

import functools
import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rowband._io.arrays import Array, arranged, flipped, per_pixel
from rowband._io.image import Raster, full_scale, warn
from rowband._io.missing import mask_of
from rowband.machine.errors import FormatError, import_extra

# By EXIF orientation: whether rows and columns swap, then the NCHW axes that are reversed.
_ORIENTATIONS = {
    2: (False, (3,)),
    3: (False, (2, 3)),
    4: (False, (2,)),
    5: (True, ()),
    6: (True, (3,)),
    7: (True, (2, 3)),
    8: (True, (2,)),
}
# XMP's copy of it, by which a viewer would turn the result once more.
_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))[2-8]""")


def upright(raster: Raster, orientation: Any) -> Raster:
    """A map stays as it is, since GDAL lays its rows on the ground as they are stored."""
    place, dpi, xmp = raster.metadata.georeference, raster.metadata.dpi, raster.metadata.xmp
    raster = raster.changed(raster.pixels, xmp=xmp and _XMP_ORIENTATION.sub(rb"\g<1>1", xmp))
    is_known = isinstance(orientation, int) and orientation in _ORIENTATIONS
    if not is_known or (place and place.is_placed):
        return raster
    swaps, reversed_axes = _ORIENTATIONS[orientation]

    def turned(image: Any) -> Any:
        image = arranged(image, "NCWH", "NCHW") if swaps else image
        return functools.reduce(flipped, reversed_axes, image)

    mask = mask_of(raster)
    raster = Raster(raster.pixels, raster.metadata, mask and turned(mask))
    return raster.changed(turned(raster.pixels), dpi=dpi and dpi[:: -1 if swaps else 1])


def _converted(
    raster: Raster,
    colours: int,
    convert: Callable[[Array, Array], Array],
    dtype: Any = None,
    **fields: Any,
) -> Raster:
    """`convert` takes the colours and the alpha, which may have no channel, and gives colours."""
    dtype = np.dtype(dtype or raster.pixels.dtype)
    white: Any = fields.get("white", raster.metadata.white)

    def pixel(values: Array) -> Array:
        alpha = values[:, raster.colours :]
        made = convert(values[:, : raster.colours], alpha)
        if made.dtype.kind == "f" and dtype.kind != "f":
            made = np.rint(made).clip(0, white)
        if white != (old := raster.metadata.white or 1):
            alpha = np.rint(alpha * (white / old))
        return np.concatenate([made, alpha], axis=1)

    pixels = per_pixel(raster.pixels, colours + raster.metadata.has_alpha, dtype, pixel)
    # A value that marked missing data is another now, so only a mask can mark them.
    plain = Raster(pixels, raster.metadata.of_bands(()), mask_of(raster))
    return plain.changed(pixels, nodata=None, masked=plain.mask is not None, **fields)


def inverted(raster: Raster) -> Raster:
    white: Any = raster.metadata.white
    return _converted(raster, raster.colours, lambda ink, _: white - ink)


def unmultiplied(raster: Raster) -> Raster:
    """From colours that are stored multiplied by their alpha."""
    white = np.float32(raster.metadata.white or 1)

    def divide(colours: Array, alpha: Array) -> Array:
        return colours / np.where(alpha > 0, alpha / white, np.inf)

    return _converted(raster, raster.colours, divide, white=raster.metadata.white or 1)


def is_gray(entries: Array) -> bool:
    """Of a (3, count) palette. Programs give one to a gray photograph only to save space."""
    return bool((entries == entries[0]).all())


def from_palette(raster: Raster, entries: Array, codes: bool) -> Raster:
    """The colours, or the codes with their palette.

    `entries` is TIFF's (3, count) of 16 bits, which most writers fill from 8 in some way.
    """
    units = (1,) if entries.max() < 256 else (257, 256)
    unit = next((unit for unit in units if not (entries % unit).any()), None)
    palette = (entries // unit).astype(np.uint8) if unit else entries
    if codes:
        table = tuple(map(tuple, (palette if unit else entries >> 8).T.tolist()))
        return raster.changed(raster.pixels, palette=table, white=full_scale(raster.pixels.dtype))
    rows = palette[:1] if is_gray(palette) else palette

    def look_up(indices: Array, _: Array) -> Array:
        return rows.take(indices[:, 0], 1, mode="clip").swapaxes(0, 1)

    white = np.iinfo(rows.dtype).max
    return _converted(raster, len(rows), look_up, rows.dtype, white=white, indexed=True)


def from_cmyk(raster: Raster, path: str) -> Raster:
    white, profile = np.float32(raster.metadata.white or 1), raster.metadata.icc_for(4)
    if not profile:
        way = "to RGB by the plain formula, since it has no CMYK profile"

        def convert(inks: Array, _: Array) -> Array:
            return (white - inks[:, :3]) * (1 - inks[:, 3:] / white)

    else:
        way = "to 8-bit sRGB through its profile"
        images = import_extra("PIL.Image", "pillow", "converting CMYK")
        cms = import_extra("PIL.ImageCms", "pillow", "converting CMYK")
        try:
            profiles = io.BytesIO(profile), cms.createProfile("sRGB")
            transform = cms.buildTransform(*profiles, "CMYK", "RGB")
        except cms.PyCMSError as error:
            raise FormatError(f"{path}: its CMYK profile cannot be used: {error}") from error

        def convert(inks: Array, _: Array) -> Array:
            levels = np.rint(inks[0].transpose(1, 2, 0) * (255 / white)).clip(0, 255)
            image = images.frombytes("CMYK", levels.shape[1::-1], levels.astype(np.uint8).tobytes())
            colours: Array = np.asarray(transform.apply(image)) * (white / 255)
            return colours.transpose(2, 0, 1)[None]

    warn(f"{path} is CMYK; it was converted {way}")
    return _converted(raster, 3, convert, icc=None)
