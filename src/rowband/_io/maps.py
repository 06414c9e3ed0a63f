"""Maps, with rasterio: georeferencing, missing data, GeoTIFF, and the files that lie beside one."""

import base64
import contextlib
import dataclasses
import math
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np

from rowband._io.arrays import Array, Lazy, Window, blocks, nearest
from rowband._io.image import DEFLATE_LEVEL, Encoding, Raster, warn
from rowband._io.metadata import Georeference, Metadata
from rowband._io.spools import Spooler
from rowband.machine.errors import import_extra

# GeoTIFF's, then GDAL's for metadata and no-data, then that of RPCs.
_TAGS = (33550, 33922, 34264, 34735, 42112, 42113, 50844)

# GDAL's cache is 5% of the machine's memory by default, and windows come in whole blocks anyway.
# Overviews are made from rows of blocks, once the network is done.
_CACHE_BYTES, _OVERVIEW_CACHE_BYTES = 4 << 20, 12 << 20
_SMALLEST_OVERVIEW = 256
_STORAGE_TAGS = (
    "EXIF_",
    *(f"TIFFTAG_{start}" for start in ("XRES", "YRES", "RES", "SOFT", "MIN", "MAX")),
)

# The settings are the whole process's, and a dataset serves one thread at a time.
_LOCK = threading.RLock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


@contextlib.contextmanager
def _gdal(cache_bytes: int = _CACHE_BYTES) -> Iterator[Any]:
    rasterio = import_extra("rasterio", "rasterio", "a map")
    with _LOCK, rasterio.Env(GDAL_CACHEMAX=cache_bytes, GDAL_TIFF_INTERNAL_MASK=True):
        yield rasterio


@contextlib.contextmanager
def _dataset(name: str, *mode: str, **options: Any) -> Iterator[Any]:
    """A path must be absolute, or it could be taken for an address."""
    with _gdal() as rasterio, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        dataset = rasterio.open(name, *mode, **options)
    try:
        yield dataset
    finally:
        with _gdal():
            dataset.close()


def _world_files(path: str) -> list[str]:
    """The usual name comes first: .tfw for .tif, and .pgw for .png."""
    stem, suffix = os.path.splitext(path)
    return [stem + own.lower() for own in (suffix[:2] + suffix[-1:] + "w", suffix + "w", ".wld")]


def _any_exists(names: list[str]) -> bool:
    spellings = ((stem + end, stem + end.upper()) for stem, end in map(os.path.splitext, names))
    return any(os.path.exists(name) for pair in spellings for name in pair)


def has_sidecar(path: str) -> bool:
    stem = os.path.splitext(path)[0]
    others = [f"{path}.aux.xml", f"{path}.msk", f"{stem}.rpb", f"{stem}_rpc.txt", f"{stem}_RPC.txt"]
    return _any_exists(_world_files(path) + others)


def is_tagged(page: Any) -> bool:
    return any(code in page.tags for code in _TAGS)


def has_driver(name: str) -> bool:
    with _gdal() as rasterio, rasterio.Env() as environment:
        return name in environment.drivers()


def _pixels(dataset: Any) -> Lazy:
    def span(window: Window) -> dict[str, Any]:
        bands = list(range(window[1].start + 1, window[1].stop + 1))
        return {"indexes": bands, "window": tuple((s.start, s.stop) for s in window[2:])}

    def read(window: Window) -> Array:
        with _gdal():
            return np.asarray(dataset.read(**span(window))[None])

    def write(window: Window, values: Array) -> None:
        with _gdal():
            dataset.write(values[0], **span(window))

    shape = 1, dataset.count, *dataset.shape
    chunks = tuple(map(min, (1, dataset.count, *dataset.block_shapes[0]), shape))
    return Lazy(shape, dataset.dtypes[0], read, write, chunks)


def _mask(dataset: Any) -> Lazy:
    def read(window: Window) -> Array:
        with _gdal():
            values = dataset.read_masks(1, window=tuple((s.start, s.stop) for s in window[2:]))
        return np.asarray(values[None, None] > 0)

    return Lazy((1, 1, *dataset.shape), bool, read, chunks=(1, 1, *dataset.block_shapes[0]))


def located(
    raster: Raster,
    spooler: Spooler,
    driver: str,
    read_pixels: bool = False,
    directory: int | None = None,
) -> Raster:
    """With what GDAL says of the file, or of a TIFF's directory at that offset.

    `raster` may be a smaller level of it.
    """
    path, size = os.path.abspath(spooler.path), raster.pixels.shape[2:]
    name = f"GTIFF_DIR:off:{directory}:{path}" if directory else path
    dataset = spooler.files.enter_context(_dataset(name, driver=driver))
    with _gdal() as rasterio, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        (gcps, gcps_crs), transform = dataset.gcps, dataset.transform
        tags = {k: v for k, v in dataset.tags().items() if not k.startswith(_STORAGE_TAGS)}
        place = Georeference(
            dataset.crs or gcps_crs,
            None if transform.is_identity else transform,
            gcps,
            dataset.rpcs,
            tags,
            _any_exists(_world_files(path)),
        )
        if place.has_world_file and not place.is_placed:
            warn(f"the world file of {spooler.path} is not six plain numbers, and is left out")
        masked = dataset.mask_flag_enums[0] == [rasterio.enums.MaskFlags.per_dataset]
        mask = nearest(_mask(dataset), size) if masked else None
        fields = {"georeference": place.moved((0, 0, *dataset.shape), size), "masked": masked}
        if dataset.count == raster.pixels.shape[1]:
            fields |= {"names": dataset.descriptions, "units": dataset.units}
            fields |= {"scales": dataset.scales, "offsets": dataset.offsets}
            fields |= {"nodata": dataset.nodata}
        raster = raster.changed(_pixels(dataset) if read_pixels else raster.pixels, **fields)
    return dataclasses.replace(raster, mask=mask)


def _creation_options(
    shape: tuple[int, ...], dtype: np.dtype[Any], metadata: Metadata, encoding: Encoding
) -> dict[str, Any]:
    colours, compression = shape[1] - metadata.has_alpha, encoding.compression
    options = {"count": shape[1], "height": shape[2], "width": shape[3], "dtype": dtype.name}
    # Left to itself, GDAL takes any fourth band of bytes for alpha.
    options |= {"photometric": "RGB" if colours == 3 else "MINISBLACK", "bigtiff": "IF_SAFER"}
    if encoding.tile:
        options |= {"tiled": True, "blockxsize": encoding.tile, "blockysize": encoding.tile}
    if compression == "jpeg":
        options |= {"compress": compression, "jpeg_quality": encoding.quality}
        options |= {"photometric": "YCBCR"} if shape[1] == colours == 3 else {}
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


def _describe(dataset: Any, metadata: Metadata, rasterio: Any) -> None:
    if metadata.has_alpha:
        dataset.colorinterp = *dataset.colorinterp[:-1], rasterio.enums.ColorInterp.alpha
    for own, name in ("descriptions", "names"), ("units", "units"):
        if any(values := getattr(metadata, name)):
            setattr(dataset, own, [value or "" for value in values])
    if metadata.scales:
        dataset.scales, dataset.offsets = metadata.scales, metadata.offsets
    tags = dict(metadata.georeference.tags if metadata.georeference else {})
    if metadata.dpi:
        keys = "TIFFTAG_XRESOLUTION", "TIFFTAG_YRESOLUTION", "TIFFTAG_RESOLUTIONUNIT"
        tags |= dict(zip(keys, map(str, (*metadata.dpi, 2)), strict=True))
    dataset.update_tags(**{k: v for k, v in tags.items() if k not in ("bidx", "ns")})
    if metadata.xmp:
        # This domain holds one text, and rasterio joins a key and its value with =.
        key, _, value = metadata.xmp.decode(errors="replace").partition("=")
        dataset.update_tags(ns="xml:XMP", **{key: value})


def _check_written(path: str) -> None:
    """GDAL writes the last blocks as it closes a file, and rasterio drops an error then."""
    tifffile, size = import_extra("tifffile", "tifffile", "writing TIFF"), os.path.getsize(path)
    with contextlib.suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as tiff:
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
    with _dataset(path, "w+", driver="GTiff", nodata=metadata.nodata, **options) as dataset:
        with _gdal() as rasterio:
            _describe(dataset, metadata, rasterio)
        pixels = _pixels(dataset)
        yield pixels
        for block in blocks(pixels) if metadata.masked else ():
            valid = result.mask[:, :, *block[2:]][0, 0]
            with _gdal():
                dataset.write_mask(valid, window=tuple((s.start, s.stop) for s in block[2:]))
        if encoding.overviews:
            count = max(math.ceil(math.log2(max(shape[2:]) / _SMALLEST_OVERVIEW)), 1)
            way = "average" if encoding.overviews is True else encoding.overviews
            with _gdal(_OVERVIEW_CACHE_BYTES) as rasterio:
                factors = [2 << level for level in range(count)]
                dataset.build_overviews(factors, rasterio.enums.Resampling[way])
    _check_written(path)


def _auxiliary(metadata: Metadata, place: Georeference, channels: int) -> str:
    """GDAL's .aux.xml, which holds what a format has no place for."""
    root = ElementTree.Element("PAMDataset")

    def add(parent: ElementTree.Element, tag: str, value: object = None, **keys: object) -> Any:
        child = ElementTree.SubElement(parent, tag, {key: str(v) for key, v in keys.items()})
        child.text = None if value is None else str(value)
        return child

    wkt = place.crs.to_wkt() if place.crs else ""
    if place.gcps:
        points = add(root, "GCPList", Projection=wkt)
        for p in place.gcps:
            add(points, "GCP", Id=p.id, Pixel=p.col, Line=p.row, X=p.x, Y=p.y, Z=p.z or 0)
    elif wkt:
        add(root, "SRS", wkt)
    if place.transform is not None:
        add(root, "GeoTransform", ", ".join(map(repr, place.transform.to_gdal())))
    if place.rpcs is not None:
        items = add(root, "Metadata", domain="RPC")
        for key, value in place.rpcs.to_gdal().items():
            add(items, "MDI", value, key=key)
    lists = {"Description": metadata.names, "Scale": metadata.scales, "Offset": metadata.offsets}
    lists |= {"UnitType": metadata.units, "NoDataValue": (metadata.nodata,) * channels}
    for index in range(channels):
        band = add(root, "PAMRasterBand", band=index + 1)
        for tag, values in lists.items():
            if values and values[index] is not None:
                add(band, tag, values[index])
    return ElementTree.tostring(root, "unicode")


def sidecars(path: str, metadata: Metadata, channels: int, embedded: bool) -> dict[str, str | None]:
    """The text of each file beside an image. None marks one that would describe an older image."""
    world_file, place = _world_files(path)[0], metadata.georeference
    names = world_file, *(f"{path}.{end}" for end in ("aux.xml", "ovr", "msk"))
    texts: dict[str, str | None] = dict.fromkeys(names)
    if place and not embedded:
        texts[f"{path}.aux.xml"] = _auxiliary(metadata, place, channels)
    wanted = place and (place.has_world_file or not embedded or os.path.exists(world_file))
    if place and place.transform is not None and wanted:
        a, b, c, d, e, f = place.transform[:6]
        # A world file gives the centre of the first pixel.
        lines = a, d, b, e, c + (a + b) / 2, f + (d + e) / 2
        texts[world_file] = "".join(f"{line!r}\n" for line in lines)
    return texts
