"""Writing a GeoTIFF with rasterio."""

import base64
import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rowband._io.arrays import Lazy, blocks
from rowband._io.exif import texts_of
from rowband._io.gdal import gdal, open_dataset, pixels_of
from rowband._io.image import DEFLATE_LEVEL, Encoding, Raster
from rowband._io.metadata import RGB, Georeference, Metadata, tiff_resolution
from rowband._io.overviews import level_count
from rowband._io.tiff_pages import strictly
from rowband.machine.errors import FormatError, import_extra

# Overviews are made from rows of blocks, once the network is done.
_OVERVIEW_CACHE_BYTES = 12 << 20
_TEXT_TAGS = {270: "IMAGEDESCRIPTION", 306: "DATETIME", 315: "ARTIST", 33432: "COPYRIGHT"}


def _creation_options(
    shape: tuple[int, ...], dtype: np.dtype[Any], metadata: Metadata, encoding: Encoding
) -> dict[str, Any]:
    colours, compression = shape[1] - metadata.has_alpha, encoding.compression
    options = {"count": shape[1], "height": shape[2], "width": shape[3], "dtype": dtype.name}
    # Left to itself, GDAL takes any fourth band of bytes for alpha.
    is_rgb = metadata.interpretations[:3] == RGB or metadata.is_rgb(colours)
    photometric = "PALETTE" if metadata.palette else "RGB" if is_rgb else "MINISBLACK"
    options |= {"photometric": photometric, "bigtiff": "IF_SAFER"}
    if encoding.tile:
        options |= {"tiled": True, "blockxsize": encoding.tile, "blockysize": encoding.tile}
    if compression == "jpeg":
        options |= {"compress": compression, "jpeg_quality": encoding.quality}
        options |= {"photometric": "YCBCR"} if is_rgb and shape[1] == 3 else {}
    elif compression != "none":
        options |= {"compress": compression, "predictor": 3 if dtype.kind == "f" else 2}
        options |= {"zlevel": DEFLATE_LEVEL} if compression == "deflate" else {}
    if colours == 3 and (icc := metadata.icc_for(colours)):
        options["source_icc_profile"] = base64.b64encode(icc).decode()
    place = metadata.georeference or Georeference()
    where = {"crs": place.crs, "transform": place.transform, "gcps": place.gcps, "rpcs": place.rpcs}
    if place.gcps and not place.crs:
        options["crs"] = import_extra("rasterio.crs", "rasterio", "a map").CRS()
    return options | {key: value for key, value in where.items() if value}


def _add_tags(dataset: Any, band: int, tags: Mapping[str, str]) -> None:
    dataset.update_tags(band, **{k: v for k, v in tags.items() if k not in ("bidx", "ns")})


def _describe(dataset: Any, metadata: Metadata, rasterio: Any) -> None:
    kinds = rasterio.enums.ColorInterp
    meanings = list(dataset.colorinterp)
    for index, name in enumerate(metadata.interpretations):
        meanings[index] = kinds[name] if name else meanings[index]
    if metadata.has_alpha:
        meanings[-1] = kinds.alpha
    if metadata.palette:
        dataset.write_colormap(1, dict(enumerate(map(tuple, metadata.colour_table(0).tolist()))))
    elif tuple(meanings) != dataset.colorinterp:
        dataset.colorinterp = meanings
    for band, tags in enumerate(metadata.band_tags, 1):
        _add_tags(dataset, band, tags)
    for own, name in ("descriptions", "names"), ("units", "units"):
        if any(values := getattr(metadata, name)):
            setattr(dataset, own, [value or "" for value in values])
    if metadata.scales:
        dataset.scales, dataset.offsets = metadata.scales, metadata.offsets
    texts = texts_of(metadata.exif) if metadata.exif else {}
    tags = {
        f"TIFFTAG_{name}": texts[code].decode(errors="replace")
        for code, name in _TEXT_TAGS.items()
        if code in texts
    }
    tags |= metadata.georeference.tags if metadata.georeference else {}
    if metadata.dpi:
        keys = "TIFFTAG_XRESOLUTION", "TIFFTAG_YRESOLUTION", "TIFFTAG_RESOLUTIONUNIT"
        tags |= dict(zip(keys, map(str, tiff_resolution(metadata.dpi)), strict=True))
    _add_tags(dataset, 0, tags)
    if metadata.xmp:
        # This domain holds one text, and rasterio joins a key and its value with =.
        key, _, value = metadata.xmp.decode(errors="replace").partition("=")
        dataset.update_tags(ns="xml:XMP", **{key: value})


def _check_written(path: str) -> None:
    """GDAL writes the last blocks as it closes a file, and rasterio drops an error then."""
    tifffile, size = import_extra("tifffile", "tifffile", "writing TIFF"), os.path.getsize(path)
    with (
        contextlib.suppress(tifffile.TiffFileError, FormatError),
        strictly(path),
        tifffile.TiffFile(path) as tiff,
    ):
        spans = [s for p in tiff.pages for s in zip(p.dataoffsets, p.databytecounts, strict=True)]
        if spans and all(count and offset + count <= size for offset, count in spans):
            return
    raise OSError("it could not be written whole; the disk may be full")


@contextlib.contextmanager
def create_map(
    path: str, shape: tuple[int, ...], dtype: np.dtype[Any], result: Raster, encoding: Encoding
) -> Iterator[Lazy]:
    """Of `result`, all but the pixels are used."""
    metadata = result.metadata
    options = _creation_options(shape, dtype, metadata, encoding)
    with open_dataset(path, "w+", driver="GTiff", nodata=metadata.nodata, **options) as dataset:
        with gdal() as rasterio:
            _describe(dataset, metadata, rasterio)
        pixels = pixels_of(dataset)
        yield pixels
        for block in blocks(pixels) if metadata.masked else ():
            valid = result.mask[:, :, *block[2:]][0, 0]
            with gdal():
                dataset.write_mask(valid, window=tuple((s.start, s.stop) for s in block[2:]))
        if encoding.overviews:
            with gdal(_OVERVIEW_CACHE_BYTES) as rasterio:
                factors = [2 << level for level in range(level_count(shape))]
                dataset.build_overviews(factors, rasterio.enums.Resampling[encoding.overviews])
    _check_written(path)
