"""`open_image`: each library in turn is asked whether a file is of its formats."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from rowband._io.arrays import Array, Lazy, Window, chosen, chunks_of, per_pixel
from rowband._io.image import Choice, Image, Raster, decoding, pick
from rowband._io.missing import mask_of
from rowband._io.photos import open_photo
from rowband._io.raw import open_npy
from rowband._io.spools import Spooler
from rowband._io.tiffs import open_tiff
from rowband._io.zarrs import open_zarr
from rowband.machine.documents import FilePath
from rowband.machine.errors import FormatError, GeometryError

# Files that are often given by mistake, by the way that they begin.
_MISTAKES = {
    b"PK\x03\x04": "a zip archive, such as .npz; save each array as .npy",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with 'git lfs pull'",
}


def _refusal(file: IO[bytes], path: str) -> FormatError:
    start = os.pread(file.fileno(), 64, 0)
    known = "a .npy, .zarr, PNG, JPEG, TIFF, WebP, AVIF, HEIC, BMP or GIF file"
    other = f"not {known}; convert it to one of those"
    return FormatError(
        f"{path} is {next((v for k, v in _MISTAKES.items() if start.startswith(k)), other)}"
    )


def _open_file(choice: Choice, spooler: Spooler) -> Any:
    path = spooler.path
    if os.path.isdir(path):
        return open_zarr(path, choice)
    if os.path.exists(path) and not os.path.isfile(path):
        raise FormatError(f"{path} is a pipe or a device; inputs are read out of order, so save it")
    file = spooler.files.enter_context(open(path, "rb"))  # noqa: SIM115
    if not os.path.getsize(path):
        raise FormatError(f"{path} is empty")
    if (array := open_npy(file)) is not None:
        return array
    if raster := open_tiff(file, choice, spooler):
        return raster
    if not (raster := open_photo(file, path, choice, spooler)):
        raise _refusal(file, path)
    return raster


def _with_bands(raster: Raster, bands: Sequence[int], path: str) -> Raster:
    """An alpha that is not chosen stays the last channel of a photograph, and masks a map."""
    every, metadata, mask = range(raster.pixels.shape[1]), raster.metadata, raster.mask
    if not len(bands):
        raise GeometryError("bands is empty; choose at least one, counted from 1")
    places = [pick(every, band, "band", path, 1) for band in bands]
    has_alpha = metadata.has_alpha and every[-1] not in places
    if has_alpha and metadata.georeference:
        has_alpha = False
        if mask is None:
            mask = per_pixel(raster.pixels, 1, bool, lambda values: values[:, -1:] > 0)
            metadata = dataclasses.replace(metadata, masked=True)
    places += [every[-1]] * has_alpha
    metadata = dataclasses.replace(metadata.of_bands(places), has_alpha=has_alpha)
    return Raster(chosen(raster.pixels, places), metadata, mask)


def _naming_damage(array: Any, path: str) -> Lazy:
    def read(window: Window) -> Array:
        with decoding(path):
            return np.asarray(array[window])

    return Lazy(array.shape, array.dtype, read, chunks=chunks_of(array))


def open_image(
    path: FilePath,
    *,
    bands: Sequence[int] | None = None,
    page: int | str | None = None,
    series: int | None = None,
    level: int = 0,
    scratch: FilePath | None = None,
) -> Image:
    """A file as an array-like in its own type. The format is told from the content.

    `bands` chooses and orders channels. `page` is required if there are several: one, "all" as a
    batch, or "channels". `series` chooses an image of an OME file. These count from 1; a pyramid's
    `level` counts from 0, the finest. `scratch` is the folder for the decoded pixels of a large
    file that can only be read in order, by default the system's for temporary files.
    """
    path, choice = os.fspath(path), Choice(page, series, level)
    if isinstance(page, str) and page not in ("all", "channels"):
        raise GeometryError(f"page is {page!r}, but must be a number from 1, 'all' or 'channels'")
    with contextlib.ExitStack() as failing, decoding(path):
        files = failing.enter_context(contextlib.ExitStack())
        spooler = Spooler(path, None if scratch is None else os.fspath(scratch), files)
        opened = _open_file(choice, spooler)
        array = opened.pixels if isinstance(opened, Raster) else opened
        if np.dtype(array.dtype).kind not in "fiub":
            raise FormatError(f"{path} has dtype {array.dtype}; it must hold real numbers")
        if isinstance(opened, Raster):
            opened = opened if bands is None else _with_bands(opened, bands, path)
            # The windows of an input and those of a result both ask for these, so they are kept.
            mask = mask_of(opened)
            mask = mask and spooler.spooled(mask)
            pixels = _naming_damage(opened.pixels, path)
            alpha = chosen(pixels, [opened.colours]) if opened.metadata.has_alpha else None
            if alpha is not None and max(chunks_of(pixels)[2:]) > 1:
                alpha = spooler.spooled(alpha)
            opened = Raster(pixels, opened.metadata, mask, alpha)
        elif bands is not None or choice != (None, None, 0):
            raise GeometryError(f"{path} is a plain array, with no bands, pages, series or levels")
        batched = page == "all" or (isinstance(opened, Raster) and opened.pixels.shape[0] > 1)
        image = Image(path, opened, "NCHW"[not batched :], files)
        failing.pop_all()
    return image
