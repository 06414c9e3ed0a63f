"""Reading maps: what GDAL says of a raster's place, its bands and its missing data."""

import dataclasses
import errno
import math
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from rowband._io.alpha import as_data_unless_outline
from rowband._io.choice import Choice, pick
from rowband._io.colours import from_palette
from rowband._io.gdal import gdal, masks_of, open_dataset, pixels_of, quiet_gdal
from rowband._io.image import Marks, Raster, full_scale, warn
from rowband._io.metadata import Georeference, Metadata
from rowband._io.missing import is_ordinary
from rowband._io.raw import check_length
from rowband._io.sidecars import found_beside, has_world_file
from rowband._io.spools import Spooler
from rowband.machine.errors import FormatError, UnsupportedError

# These describe how a file is stored or what its values come to, which is not so of a result.
_STALE_TAG = re.compile(
    r"EXIF_|STATISTICS_|NODATA_VALUES|TIFFTAG_([XY]?RES|SOFT|MIN|MAX)|Band_\d+$"
    r"|(?!NC_GLOBAL).*#|_FillValue|missing_value|scale_factor|add_offset|valid_|actual_range"
    r"|NETCDF_|grid_mapping"
)
# Those that say how the samples are coded, and not what a band shows.
_CODINGS = ("alpha", "palette", "Y", "Cb", "Cr")

# Their files only name a service or an index of addresses. Opening a file asks no other machine.
_REMOTE_DRIVERS = {"WMS", "WMTS", "WCS", "HTTP", "DAAS", "EEDAI", "PLMOSAIC", "OGCAPI", "NGW"}
_REMOTE_DRIVERS |= {"STACIT", "STACTA", "KMLSUPEROVERLAY", "GTI"}
_ADDRESS = re.compile(r"://|/vsi(?!zip/|tar/|gzip/)|^\s*<")
_PREFIXED = re.compile(r"\w+:|/vsi")  # a part of a file, as GDAL names it


def has_driver(name: str) -> bool:
    return name in _local_drivers()


def _local_drivers() -> list[str]:
    with gdal() as rasterio, rasterio.Env() as environment:
        return [name for name in environment.drivers() if name not in _REMOTE_DRIVERS]


def open_level(name: str, drivers: Sequence[str], level: int, spooler: Spooler) -> tuple[Any, Any]:
    """A dataset, and that of one of its levels. Both stay open with the spooler's file."""
    enter = spooler.files.enter_context
    whole = enter(open_dataset(name, driver=list(drivers)))
    with gdal():
        spooler.sources += [each for each in whole.files if os.path.exists(each)]
        if not level or not whole.count:
            return whole, whole
        pick([1, *whole.overviews(1)], level, "level", spooler.path)
    return whole, enter(open_dataset(name, driver=list(drivers), overview_level=level - 1))


def _fresh(tags: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not _STALE_TAG.match(key)}


def _transform(dataset: Any) -> Any:
    """Only its warning tells that there is none: some drivers then leave the six numbers unset."""
    with gdal() as rasterio, warnings.catch_warnings():
        warnings.simplefilter("error", absent := rasterio.errors.NotGeoreferencedWarning)
        try:
            transform = rasterio.Affine.from_gdal(*dataset.read_transform())
        except absent:  # a TIFF's are set, and may hold a pixel size without a place
            transform = (
                dataset.transform if dataset.driver == "GTiff" else rasterio.Affine.identity()
            )
    return None if transform.is_identity else transform


def place_of(
    dataset: Any, size: Sequence[int], path: str, has_caption: bool = True
) -> Georeference:
    """Of a picture of that size which covers the dataset."""
    with quiet_gdal():
        (gcps, gcps_crs), tags = dataset.gcps, _fresh(dataset.tags())
        if not has_caption:
            tags.pop("TIFFTAG_IMAGEDESCRIPTION", None)
        if gcps:
            # GDAL has counted them from the corner, and under this tag would move them once more.
            tags.pop("AREA_OR_POINT", None)
        crs = dataset.crs or gcps_crs
        place = Georeference(
            crs, _transform(dataset), gcps, dataset.rpcs, tags, has_world_file(path)
        )
    if place.has_world_file and not place.is_placed:
        warn(f"the world file of {path} is not six plain numbers, and is left out")
    return place.moved((0, 0, dataset.height, dataset.width), size)


def described(
    raster: Raster, whole: Any, level: Any, place: Georeference, block: Sequence[int] | None = None
) -> Raster:
    """With what GDAL says of the bands of `whole`, and of the missing data of its `level`."""
    with gdal() as rasterio:
        kinds, flags = rasterio.enums.MaskFlags, level.mask_flag_enums
        is_shared = kinds.per_dataset in flags[0] and kinds.alpha not in flags[0]
        has_own_bands = whole.count == raster.pixels.shape[1]
        # A PNG's transparent colour has become alpha, which GDAL calls no-data.
        is_masked = is_shared and (has_own_bands or kinds.nodata not in flags[0])
        fields: dict[str, Any] = {"georeference": place, "masked": is_masked}
        marks = None
        if has_own_bands:
            meanings = (each.name for each in whole.colorinterp)
            fields |= {
                "names": whole.descriptions,
                "units": whole.units,
                "scales": whole.scales,
                "offsets": whole.offsets,
                "interpretations": tuple(None if m in _CODINGS else m for m in meanings),
                "band_tags": tuple(_fresh(whole.tags(band)) for band in whole.indexes),
                "nodata": whole.nodata,
            }
            spoils = tuple(
                None
                if kinds.all_valid in own or kinds.per_dataset in own
                else nodata is None or not is_ordinary(nodata, np.dtype(dtype))
                for own, nodata, dtype in zip(flags, whole.nodatavals, whole.dtypes, strict=True)
            )
            if any(each is not None for each in spoils):
                marks = Marks(masks_of(level, whole.count, block), spoils)
                if whole.nodata is None or len(set(map(repr, whole.nodatavals))) > 1:
                    fields |= {"nodata": None, "masked": True}
        mask = masks_of(level, 1, block) if is_masked else None
    return dataclasses.replace(raster.changed(raster.pixels, **fields), mask=mask, marks=marks)


def _vrt_sources(path: str, found: dict[str, None]) -> None:
    """Adds the files that a VRT draws on, through any depth. GDAL would fetch an address."""
    if not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        if (start := file.read(1024).find(b"<VRTDataset")) < 0:
            return
        # To GDAL, a name is bytes in no particular encoding, which Latin-1 hands on unchanged.
        file.seek(start)
        root = ElementTree.parse(file, ElementTree.XMLParser(encoding="latin-1")).getroot()
    raw = root.findall(".//*[@subClass='VRTRawRasterBand']/*")
    for element in root.iter():
        if element.tag.lower() not in ("sourcefilename", "sourcedataset") or not element.text:
            continue
        name = os.fsdecode(element.text.strip().encode("latin-1", "replace"))
        said = {key.lower(): value for key, value in element.items()}
        if _ADDRESS.search(name):
            raise UnsupportedError(
                f"{path} draws on {name}, which is no local file; fetch it first"
            )
        if _PREFIXED.match(name):
            continue
        if said.get("relativetovrt", "1" if element in raw else "0") != "0":
            name = os.path.join(os.path.dirname(os.path.realpath(path)), name)
        if not os.path.exists(name := os.path.abspath(name)):
            raise FileNotFoundError(errno.ENOENT, f"{path} draws on a file that is missing", name)
        if name not in found:
            found[name] = None
            _vrt_sources(name, found)


def _source_block(sources: Sequence[str], drivers: Sequence[str], width: int) -> Any:
    """A VRT's own blocks are nominal. What is decoded whole is a block of a source."""
    with gdal() as rasterio:
        for source in sources[:4]:
            try:
                with open_dataset(source, driver=list(drivers)) as dataset:
                    if dataset.driver != "VRT" and dataset.count:
                        rows, columns = dataset.block_shapes[0]
                        return rows, width if columns == dataset.width > rows else columns
            except rasterio.errors.RasterioIOError:  # raw samples, which only the VRT describes
                continue
    return None


def _as_raster(whole: Any, level: Any, block: Any, choice: Choice, spooler: Spooler) -> Raster:
    pixels = pixels_of(level, block)
    with gdal():
        meanings = [each.name for each in whole.colorinterp]
        coding = whole.tags(ns="IMAGE_STRUCTURE") | whole.tags(1, ns="IMAGE_STRUCTURE")
        table = whole.colormap(1) if meanings[0] == "palette" else None
    white = full_scale(pixels.dtype)
    if white and pixels.dtype.kind == "u" and coding.get("NBITS", "").isdecimal():
        white = 2 ** int(coding["NBITS"]) - 1
    has_alpha = len(meanings) > 1 and meanings[-1] == "alpha"
    raster = Raster(spooler.in_small_chunks(pixels), Metadata(white, has_alpha, compressed=True))
    if pixels.dtype.kind == "c":
        return raster
    place = place_of(whole, level.shape, spooler.path)
    raster = described(raster, whole, level, place, block)
    said = raster.metadata
    is_measured = any(said.names) or set(said.scales) != {1} or any(said.offsets)
    if place.crs or place.is_placed or raster.marks or said.masked or is_measured:
        raster = as_data_unless_outline(raster, is_outline_if_empty=True)
    else:
        raster = raster.changed(raster.pixels, georeference=None)
    if table and raster.colours == 1 and pixels.dtype.kind in "iu":
        entries = np.array([table[code][:3] for code in range(len(table))], np.uint16).T
        return from_palette(raster, entries * 257, choice.codes)
    return raster


def _check_envi(dataset: Any, path: str) -> None:
    """GDAL takes a short file for a sparse one, and gives zeros."""
    with gdal():
        header = dataset.tags(ns="ENVI")
    size_bytes = dataset.count * math.prod(dataset.shape) * np.dtype(dataset.dtypes[0]).itemsize
    if header.get("file_compression", "0") == "0":
        with open(path, "rb") as file:
            check_length(file, int(header.get("header_offset", 0)) + size_bytes)


def open_raster(choice: Choice, spooler: Spooler) -> Raster | None:
    """Any other format that GDAL reads. None if it knows none for the file."""
    path, drivers = os.path.abspath(spooler.path), _local_drivers()
    sources: dict[str, None] = {}
    _vrt_sources(path, sources)
    spooler.sources += [name for each in sources for name in (each, *found_beside(each))]
    with gdal() as rasterio:
        try:
            whole, level = open_level(path, drivers, choice.level, spooler)
        except rasterio.errors.RasterioIOError as error:
            if "not recognized as" in str(error):
                return None
            raise FormatError(f"GDAL cannot open {spooler.path}: {error}") from error
        parts = whole.tags(ns="SUBDATASETS")
    names = [name for key, name in parts.items() if key.endswith("_NAME")]
    if not names:
        choice.pick_series([whole], spooler.path)
    elif choice.series is not None or not whole.count:
        labels = [name.rpartition(path)[2].strip('":/') for name in names]
        name = choice.pick_series(names, spooler.path, labels)
        whole, level = open_level(name, [whole.driver, "HDF5Image"], choice.level, spooler)
    if not whole.count:
        raise UnsupportedError(f"{spooler.path} holds no raster")
    if whole.driver == "ENVI":
        _check_envi(whole, spooler.path)
    block = _source_block(list(sources), drivers, level.width)
    raster = _as_raster(whole, level, block, choice, spooler)
    return choice.pick_pages(1, lambda _: raster, spooler.path)
