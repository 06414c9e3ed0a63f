"""`open_image`: each library in turn is asked whether a file is of its formats."""

import contextlib
import dataclasses
import importlib.util
import os
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from rowband._io.arrays import Array, Lazy, Window, chosen, chunks_of, per_pixel
from rowband._io.choice import Choice, pick
from rowband._io.image import Image, Raster, decoding
from rowband._io.joining import from_band_files
from rowband._io.maps import open_raster
from rowband._io.metadata import SCAN_AXES, SCAN_FORMATS, Metadata
from rowband._io.missing import mask_of
from rowband._io.photos import open_photo
from rowband._io.raw import open_npy
from rowband._io.scans import open_scan
from rowband._io.spools import Spooler
from rowband._io.suffixes import FORMATS, split_suffix
from rowband._io.tiffs import open_tiff
from rowband._io.zarrs import is_zarr, open_zarr
from rowband.engine._files import read_at
from rowband.machine.documents import FilePath
from rowband.machine.errors import FormatError, GeometryError

# Those of the formats that are read but not written, each with the suffix that suits a result.
# GDAL has more, but they are also the suffixes of sidecars, tables and texts.
READ_SUFFIXES = {
    f".{suffix}": result
    for result, suffixes in {
        ".png": "bmp gif heic heif hif apng pgm ppm pnm tga",
        ".jpg": "jpe jfif",
        ".tif": "svs ndpi scn bif qptiff lsm stk btf tf2 tf8 gtiff vrt jp2 j2k img asc hgt dt0 dt1 "
        "dt2 dem bil bip bsq ntf nitf nc grb grb2 grib grib2 ers rst sdat pix",
    }.items()
    for suffix in suffixes.split()
}

# Files that are often given by mistake, by the way that they begin.
_MISTAKES = {
    b"PK\x03\x04": "a zip archive, such as .npz; save each array as .npy",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with 'git lfs pull'",
}


def _has_gdal() -> bool:
    return importlib.util.find_spec("rasterio") is not None


def _refusal(file: IO[bytes], path: str) -> FormatError:
    start = read_at(file, 64, 0)
    other = "not a .npy, .zarr, PNG, JPEG, TIFF, WebP, AVIF, HEIC, BMP, GIF, NIfTI or MGH file"
    if (kind := FORMATS.get(split_suffix(path.lower())[1])) in SCAN_FORMATS:
        other = f"damaged or truncated: it does not begin with a whole {kind} header"
    elif _has_gdal():
        other += ", nor a raster that GDAL reads; convert it to one of those"
    else:
        other += "; the other rasters that GDAL reads need rasterio: pip install rasterio"
    return FormatError(
        f"{path} is {next((v for k, v in _MISTAKES.items() if start.startswith(k)), other)}"
    )


def _open_file(choice: Choice, spooler: Spooler) -> Any:
    path = spooler.path
    if os.path.isdir(path):
        if is_zarr(path):
            return open_zarr(path, choice)
        if not (raster := _has_gdal() and open_raster(choice, spooler)):
            raise FormatError(f"{path} is a folder, and not a zarr array; name a file")
        return raster
    if os.path.exists(path) and not os.path.isfile(path):
        raise FormatError(f"{path} is a pipe or a device; inputs are read out of order, so save it")
    file = spooler.files.enter_context(open(path, "rb"))  # noqa: SIM115
    if not os.path.getsize(path):
        raise FormatError(f"{path} is empty")
    if (array := open_npy(file)) is not None:
        return array
    if raster := open_scan(file, choice, spooler):
        return raster
    raster = open_tiff(file, choice, spooler) or open_photo(file, path, choice, spooler)
    if not (raster := raster or (_has_gdal() and open_raster(choice, spooler))):
        raise _refusal(file, path)
    return raster


def _naming_damage(array: Any, path: str) -> Lazy:
    def read(window: Window) -> Array:
        with decoding(path):
            return np.asarray(array[window])

    return Lazy(array.shape, array.dtype, read, chunks=chunks_of(array))


def _open_checked(choice: Choice, spooler: Spooler) -> Any:
    path = spooler.path
    with decoding(path):
        opened = _open_file(choice, spooler)
    array = opened.pixels if isinstance(opened, Raster) else opened
    if np.dtype(array.dtype).kind not in "fiub":
        raise FormatError(f"{path} has dtype {array.dtype}; it must hold real numbers")
    if choice.voxel_order and not (isinstance(opened, Raster) and opened.metadata.is_scan):
        raise GeometryError(f"the order of voxels is chosen for NIfTI and MGH, which {path} is not")
    return opened.changed(_naming_damage(array, path)) if isinstance(opened, Raster) else opened


def _masked_by_alpha(raster: Raster) -> Raster:
    """Unless it has a mask, which comes first in GDAL too."""
    if raster.mask is not None:
        return raster
    mask = per_pixel(raster.pixels, 1, bool, lambda values: values[:, -1:] > 0)
    return dataclasses.replace(raster.changed(raster.pixels, masked=True), mask=mask)


def _with_bands(raster: Raster, bands: Sequence[int], path: str) -> Raster:
    """An alpha that is not chosen stays the last channel of a photograph, and masks a map."""
    every = range(raster.pixels.shape[1])
    places = [pick(every, band, "band", path, 1) for band in bands]
    has_alpha = raster.metadata.has_alpha and every[-1] not in places
    if has_alpha and raster.metadata.georeference:
        raster, has_alpha = _masked_by_alpha(raster), False
    mask = mask_of(raster, places)
    places += [every[-1]] * has_alpha
    metadata = dataclasses.replace(raster.metadata.of_bands(places), has_alpha=has_alpha)
    return Raster(chosen(raster.pixels, places), metadata, mask)


def _as_band_file(opened: Any, spooler: Spooler, count: int) -> Raster:
    path = spooler.path
    if not isinstance(opened, Raster):
        raise GeometryError(f"{path} is a plain array, and cannot be a band of an image")
    raster = opened.changed(spooler.in_small_chunks(opened.pixels, count))
    if not raster.metadata.has_alpha:
        return raster
    masked = _masked_by_alpha(raster).changed(raster.pixels, has_alpha=False)
    return _with_bands(masked, range(1, raster.colours + 1), path)


def _check_volume(path: str, metadata: Metadata, count: int, page: int | str | None) -> None:
    """Of an image of `count` planes."""
    if metadata.depth(count).size == 1:
        axes = f"has the axes {metadata.stack.axes}" if metadata.stack else "is a flat picture"
        axes += f" after --page {page}" * (page not in (None, "all"))
        raise GeometryError(f"{path} {axes}, and a volume needs several slices along Z")


def open_image(
    path: FilePath | Sequence[FilePath],
    *,
    bands: Sequence[int] | None = None,
    page: int | str | None = None,
    series: int | None = None,
    level: int = 0,
    volume: bool = False,
    voxel_order: str | None = None,
    scratch: FilePath | None = None,
) -> Image:
    """A file as an array-like in its own type. The format is told from the content.

    Several files that lie on one grid are the bands of one image. `bands` chooses and orders
    channels; band 1 alone of a file with a palette is its codes. `page` is required if there are
    several: one, "all" as a batch, or "channels". `series` chooses among a file's images. These
    count from 1; a pyramid's `level` counts from 0, the finest. `scratch` is the folder for the
    decoded pixels of a large file, by default the system's for temporary files.

    With `volume`, the image is CDHW or NCDHW: a stack's Z, or a file's pages, are the depth.
    `voxel_order` is that of a NIfTI or MGH file's axes: "zyx", as stored, or such as "xyz".
    """
    paths = [os.fspath(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not paths:
        raise GeometryError("the list of files is empty")
    if isinstance(page, str) and page not in ("all", "channels"):
        raise GeometryError(f"page is {page!r}, but must be a number from 1, 'all' or 'channels'")
    if bands is not None and not len(bands):
        raise GeometryError("bands is empty; choose at least one, counted from 1")
    if voxel_order is not None and sorted(voxel_order) != sorted(SCAN_AXES):
        raise GeometryError(f"voxel_order is {voxel_order!r}, but must name x, y and z once each")
    first, is_split = paths[0], len(paths) > 1
    used = frozenset([1] if is_split else () if bands is None else bands)
    choice = Choice("all" if volume and page is None else page, series, level, used, voxel_order)
    with contextlib.ExitStack() as failing:
        files = failing.enter_context(contextlib.ExitStack())
        folder = None if scratch is None else os.fspath(scratch)
        spoolers = [Spooler(each, folder, files) for each in paths]
        parts = [_open_checked(choice, spooler) for spooler in spoolers]
        if is_split:
            pairs = zip(parts, spoolers, strict=True)
            opened = from_band_files([_as_band_file(*pair, len(paths)) for pair in pairs], paths)
        else:
            opened = parts[0]
        if isinstance(opened, Raster):
            opened = opened if bands is None else _with_bands(opened, bands, ", ".join(paths))
            # The windows of an input and those of a result both ask for these, so they are kept.
            pixels, mask = opened.pixels, mask_of(opened)
            alpha = chosen(pixels, [opened.colours]) if opened.metadata.has_alpha else None
            if alpha is not None and max(chunks_of(pixels)[2:]) > 1:
                alpha = spoolers[0].kept(alpha)
            opened = Raster(pixels, opened.metadata, mask and spoolers[0].kept(mask), alpha)
        elif choice._replace(page=page) != Choice():
            raise GeometryError(f"{first} is a plain array, with no bands, pages, series or levels")
        count = opened.pixels.shape[0] if isinstance(opened, Raster) else 1
        axes = "NCHW"[page != "all" and count == 1 :]
        if volume and isinstance(opened, Raster):
            _check_volume(first, opened.metadata, count, page)
            axes = "NCDHW"[opened.metadata.depth(count).size == count :]
        sources = (name for spooler in spoolers for name in spooler.sources)
        image = Image(first, opened, axes, files, sources)
        failing.pop_all()
    return image
