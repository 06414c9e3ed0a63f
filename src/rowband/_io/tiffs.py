"""Opening a TIFF with tifffile: which of its directories are pages, levels or planes of a stack."""

import contextlib
import dataclasses
import functools
import logging
import math
import threading
from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np

from rowband._io import maps
from rowband._io.arrays import Array, Lazy, Window, arranged, chunks_of, stacked, tiled
from rowband._io.colours import upright
from rowband._io.exif import read_exif
from rowband._io.image import SMALL_BYTES, Choice, Raster, check_held, pick
from rowband._io.metadata import Stack, unit_symbol
from rowband._io.raw import check_length, in_file
from rowband._io.spools import Spooler
from rowband._io.tiff_pages import (
    CMYK,
    check_page,
    describe,
    interpreted,
    pixels_per_unit,
    samples_of,
)
from rowband.machine.errors import FormatError, UnsupportedError, import_extra

# Scanners' formats, whose first series is the slide and whose others are labels and previews.
_SLIDES = ("svs", "ndpi", "scn", "bif", "qpi", "philips")
_MASK = 4  # in NewSubfileType
_PLANAR_JPEG = 7, 2, 2  # the compression, the planar configuration, and RGB
_HELD_PAGES = 64
_LARGEST_CHUNK_BYTES = 4 << 20


class _Complaints(logging.Handler):
    """tifffile logs what is broken, such as the chain of pages, and carries on without it."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def _strictly(path: str) -> Iterator[None]:
    complaints, logger = _Complaints(), logging.getLogger("tifffile")
    logger.addHandler(complaints)
    try:
        yield
    finally:
        logger.removeHandler(complaints)
    if lost := [message for message in complaints.messages if "page" in message]:
        raise FormatError(f"{path} is damaged: {lost[0]}")


def _is_mask(page: Any) -> bool:
    return bool(page.keyframe.subfiletype & _MASK)


def _pyramids(tiff: Any, path: str) -> list[list[Any]]:
    """Each picture's pages, largest first. Thumbnails count as levels, and masks not at all."""
    if any(getattr(tiff, f"is_{kind}") for kind in _SLIDES):
        return [[level.keyframe for level in tiff.series[0].levels]]
    pyramids: list[list[Any]] = [[]]
    for page in (page.aspage() for page in tiff.pages):
        family = [each.aspage() for each in (page, *(page.pages or ()))]
        family = [each for each in family if not _is_mask(each)]
        if all(any(not each.is_reduced for each in pages) for pages in (family, pyramids[-1])):
            pyramids.append([])
        pyramids[-1] += family
    if not pyramids[0]:
        raise FormatError(f"{path} is damaged: it holds no picture")
    first = pyramids[0][0]
    is_alone = len(tiff.pages) == 1 and not first.subifds
    if first.imagedepth > 1 or (is_alone and tiff.series[0].size > first.size):
        raise UnsupportedError(
            f"{path} holds a volume of shape {tiff.series[0].shape} in one page; save it with a "
            "page for each slice, or as .npy"
        )
    return [sorted(pages, key=lambda p: -p.imagewidth * p.imagelength) for pages in pyramids]


def _in_small_chunks(pixels: Any, spooler: Spooler) -> Any:
    """Under a low limit, every region would decode a large strip anew."""
    chunk_bytes = math.prod(chunks_of(pixels)) * pixels.dtype.itemsize
    if chunk_bytes <= _LARGEST_CHUNK_BYTES:
        return pixels
    if chunk_bytes > SMALL_BYTES:
        check_held(f"a strip or tile of {spooler.path}", 2 * chunk_bytes)
    return spooler.spooled(pixels)


def _open_page(levels: list[Any], level: int, file: IO[bytes], spooler: Spooler) -> Raster:
    path, tiff = spooler.path, levels[0].parent
    page = pick(levels, level, "level", path)
    check_page(page, path)
    pixels = samples_of(page, file)
    raster = Raster(pixels, describe(page, pixels.dtype))
    # A page that says nothing of its place lies where the first does.
    placed = levels[0] if maps.is_tagged(levels[0]) else tiff.pages[0]
    is_map = maps.is_tagged(placed) or any(map(_is_mask, tiff.pages[1:2])) or maps.has_sidecar(path)
    # GDAL also knows what LERC does with missing data, and decodes the planar JPEG that it writes.
    if is_map or (page.compression, page.planarconfig, page.photometric) == _PLANAR_JPEG:
        is_own = page.offset == placed.offset and page.photometric != CMYK
        directory = placed.offset if placed.offset != tiff.pages[0].offset else None
        raster = maps.located(raster, spooler, "GTiff", is_own, directory)
    raster = raster.changed(_in_small_chunks(raster.pixels, spooler), exif=read_exif(page, file))
    return upright(interpreted(page, raster, path), page.tags.valueof("Orientation"))


def _planes(series: Any, file: IO[bytes], path: str) -> Lazy:
    """A series in its own axes."""
    page, lock = series.keyframe, threading.Lock()
    if series.dataoffset is not None and not series.is_multifile:
        check_length(file, series.dataoffset + series.nbytes)
        stored = series.dtype.newbyteorder(page.parent.byteorder)
        whole = in_file(file, series.dataoffset, series.shape, stored)
        return tiled(series.shape, series.dtype, series.shape, lambda _: whole)
    inner = page.axes.translate(str.maketrans("YXS", "HWC"))
    grid = series.shape[: -len(inner)]
    axes = "abcdefgh"[: len(grid)] + inner

    @functools.lru_cache(_HELD_PAGES)
    def plane(place: tuple[int, ...]) -> Any:
        with lock:
            frame = series[int(np.ravel_multi_index(place[: len(grid)], grid)) if grid else 0]
        if frame is None:
            raise FormatError(f"{path} lacks a plane, or the file that holds it")
        if frame.parent is page.parent and not series.is_multifile:
            return arranged(samples_of(frame, file), "NCHW", axes)

        def read(window: Window) -> Array:
            with open(frame.parent.filehandle.path, "rb") as other:
                return np.asarray(arranged(samples_of(frame, other), "NCHW", axes)[window])

        return Lazy((*[1] * len(grid), *page.shape), page.dtype, read)

    first = plane((0,) * len(axes))
    return tiled(series.shape, first.dtype, first.shape, plane, chunks_of(first))


def _ome_description(tiff: Any, index: int) -> tuple[dict[str, Any], tuple[str | None, ...]]:
    pixels = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")[index]
    keys = {axis: f"PhysicalSize{axis}" for axis in "XYZ"} | {"T": "TimeIncrement"}
    spacing = {
        axis: (float(pixels.attrib[key]), pixels.get(f"{key}Unit", "s" if axis == "T" else "µm"))
        for axis, key in keys.items()
        if key in pixels.attrib
    }
    return spacing, tuple(channel.get("Name") for channel in pixels.findall("{*}Channel"))


def _imagej_spacing(tiff: Any) -> dict[str, Any]:
    said, spacing = tiff.imagej_metadata, {}
    unit = said.get("unit")
    if (density := pixels_per_unit(tiff.pages[0])) and (unit or density != (1, 1)):
        spacing["X"] = 1 / density[0], unit_symbol(unit)
        spacing["Y"] = 1 / density[1], unit_symbol(said.get("yunit", unit))
    if "spacing" in said:
        spacing["Z"] = float(said["spacing"]), unit_symbol(said.get("zunit", unit))
    if "finterval" in said:
        spacing["T"] = float(said["finterval"]), unit_symbol(said.get("tunit", "s"))
    return spacing


def _open_stack(tiff: Any, file: IO[bytes], choice: Choice, spooler: Spooler) -> Raster | None:
    """None if the axes have no names, or if pages are asked for that are not the planes."""
    path = spooler.path
    if not (tiff.is_ome or tiff.is_imagej) or choice.page not in (None, "all"):
        return None
    if (kind := tiff.series[0].kind) not in ("ome", "imagej"):
        if len(tiff.pages) < (tiff.imagej_metadata or {}).get("images", 1):
            raise FormatError(f"{path} is truncated: it lacks some of its planes")
        return None
    pages_are_planes = len(tiff.series) == 1 and "C" not in tiff.series[0].axes
    if choice.page and choice.series is None and not pages_are_planes:
        return None
    index = choice.pick_series(range(len(tiff.series)), path)
    series = pick(tiff.series[index].levels, choice.level, "level", path)
    if set(series.axes) & set("IQ"):
        return None
    if set("CS") <= set(series.axes):
        raise UnsupportedError(f"{path} has several channels that are each RGB; use --page")
    page = series.keyframe
    check_page(page, path)
    pixels = stacked(_planes(series, file, path), series.axes.replace("S", "C"))
    spacing, names = _ome_description(tiff, index) if kind == "ome" else (_imagej_spacing(tiff), ())
    sizes = dict(zip(series.axes, series.shape, strict=True))
    planes = {axis: size for axis, size in sizes.items() if axis not in "CYXS"}
    axes = series.axes.replace("S", "") + "S" * ("S" in sizes)
    stack = Stack(axes, planes, spacing, format="OME-TIFF" if kind == "ome" else "ImageJ")
    finest = tiff.series[index].keyframe
    metadata = dataclasses.replace(
        describe(page, pixels.dtype),
        dpi=None,
        names=names if len(names) == pixels.shape[1] else (),
        stack=stack.moved((0, 0, finest.imagelength, finest.imagewidth), pixels.shape[2:]),
    )
    raster = Raster(_in_small_chunks(pixels, spooler), metadata)
    # A microscope's palette only says how to show its counts, which are the data.
    return interpreted(page, raster, path) if "S" in sizes else raster


def open_tiff(file: IO[bytes], choice: Choice, spooler: Spooler) -> Raster | None:
    """None if the file is of another format."""
    path = spooler.path
    tifffile = import_extra("tifffile", "tifffile", f"reading {path}")
    with _strictly(path):
        try:
            tiff = spooler.files.enter_context(tifffile.TiffFile(path))
        except tifffile.TiffFileError as error:
            if "not a TIFF" in str(error):
                return None
            raise
        if stack := _open_stack(tiff, file, choice, spooler):
            return stack
        choice.pick_series([tiff], path)
        pyramids = _pyramids(tiff, path)
        return choice.pick_pages(
            len(pyramids), lambda i: _open_page(pyramids[i], choice.level, file, spooler), path
        )
