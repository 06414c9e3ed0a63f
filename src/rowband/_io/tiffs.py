"""Opening a TIFF: a stack or a slide by tifffile's series, a map by GDAL, and others by pages."""

import os
import re
from typing import IO, Any

from rowband._io import maps
from rowband._io.choice import Choice, pick
from rowband._io.colours import upright
from rowband._io.exif import read_exif
from rowband._io.gdal import pixels_of
from rowband._io.image import Raster
from rowband._io.sidecars import found_beside
from rowband._io.spools import Spooler
from rowband._io.tiff_pages import (
    CMYK,
    check_page,
    check_whole,
    describe,
    interpreted,
    is_for_gdal,
    samples_of,
    strictly,
)
from rowband._io.tiff_stacks import UNNAMED_AXES, open_series
from rowband.machine.errors import FormatError, import_extra

# GeoTIFF's, then GDAL's for metadata and no-data, then that of RPCs.
_MAP_TAGS = (33550, 33922, 34264, 34735, 42112, 42113, 50844)
_UNDESCRIBED = "generic", "uniform", "nih"


def _is_tagged(page: Any) -> bool:
    return any(code in page.tags for code in _MAP_TAGS)


def _pyramids(tiff: Any, path: str) -> list[list[Any]]:
    """Each picture's pages, largest first, by the flags that mark smaller copies and masks.

    tifffile's series would gather the pages by size, and take one of half the size for a level.
    """
    pyramids: list[list[Any]] = [[]]
    for page in (page.aspage() for page in tiff.pages):
        family = [each.aspage() for each in (page, *(page.pages or ()))]
        family = [each for each in family if not each.is_mask]
        if all(any(not each.is_reduced for each in pages) for pages in (family, pyramids[-1])):
            pyramids.append([])
        pyramids[-1] += family
    if not pyramids[0]:
        raise FormatError(f"{path} is damaged: it holds no picture")
    return [sorted(pages, key=lambda p: -p.imagewidth * p.imagelength) for pages in pyramids]


def _read_by_gdal(levels: list[Any], level: int, file: IO[bytes], spooler: Spooler) -> Raster:
    path, page = os.path.abspath(spooler.path), levels[0]
    first = page.parent.pages.first
    check_whole(page, file)
    name = path if page.offset == first.offset else f"GTIFF_DIR:off:{page.offset}:{path}"
    whole, own = maps.open_level(name, ["GTiff"], level, spooler)
    # A page that says nothing of its place lies where the first does.
    is_placed = name == path or _is_tagged(page)
    placed = whole if is_placed else maps.open_level(path, ["GTiff"], 0, spooler)[0]
    place = maps.place_of(placed, own.shape, spooler.path, _has_caption(page))
    pixels = pixels_of(own)
    if page.photometric == CMYK:  # which GDAL would convert itself, and without the profile
        pixels = samples_of(pick(levels, level, "level", spooler.path), file)
    metadata = describe(page, pixels.dtype).moved((0, 0, whole.height, whole.width), own.shape)
    return maps.described(Raster(pixels, metadata), whole, own, place)


def _has_caption(page: Any) -> bool:
    """A description may also be a program's record of the pixels, which a result must not keep."""
    return not page.flags & {"shaped", "ome", "imagej", "svs", "scn", "qpi", "metaseries"}


def _open_page(levels: list[Any], choice: Choice, file: IO[bytes], spooler: Spooler) -> Raster:
    path, tiff = spooler.path, levels[0].parent
    has_mask = any(page.aspage().is_mask for page in tiff.pages[1:2])
    is_map = has_mask or found_beside(path) or any(map(_is_tagged, (levels[0], tiff.pages.first)))
    if is_map or is_for_gdal(levels[0]):
        check_page(page := levels[0], path, by_gdal=True)
        raster = _read_by_gdal(levels, choice.level, file, spooler)
        raster = raster if is_map else raster.changed(raster.pixels, georeference=None)
    else:
        check_page(page := pick(levels, choice.level, "level", path), path)
        pixels, finest = samples_of(page, file), levels[0]
        whole = 0, 0, finest.imagelength, finest.imagewidth
        raster = Raster(pixels, describe(finest, pixels.dtype).moved(whole, pixels.shape[2:]))
    exif = read_exif(page, file, _has_caption(page))
    raster = raster.changed(spooler.in_small_chunks(raster.pixels), exif=exif)
    return upright(interpreted(page, raster, choice, path), page.tags.valueof("Orientation"))


def _are_named(axes: str) -> bool:
    return set("YX") <= set(axes.upper()) and not set(axes.upper()) <= set(f"YXS{UNNAMED_AXES}")


def _has_shaped_series(tiff: Any, path: str) -> bool:
    first, is_alone = tiff.pages.first, not tiff.pages.is_multipage
    # Its series take quadratic time if each page is one, so the first description is asked first.
    said = re.search(r'"axes": *"(\w+)"', first.shaped_description)
    if not (is_alone or (said and _are_named(said[1]))) or (is_alone and found_beside(path)):
        return False
    try:
        every = tiff.series
    except ValueError:  # a caption that only looks like its description
        return False
    if every[0].size > len(tiff.pages) * first.size:
        # Unless the rest follows, a program has saved one page with the description of its stack.
        has_rest = first.dataoffsets[0] + every[0].nbytes <= tiff.filehandle.size
        return has_rest or "truncated" in first.shaped_description
    return _are_named(every[0].axes) and all(set("YX") <= set(s.axes.upper()) for s in every)


def _has_series(tiff: Any, path: str) -> bool:
    """Whether tifffile knows more of the file than that it has pages."""
    first = tiff.pages.first
    if _is_tagged(first) and not tiff.is_ome:
        return False
    if first.imagedepth > 1:
        return True
    if first.is_shaped:
        return _has_shaped_series(tiff, path)
    series, *others = tiff.series
    if series.kind not in _UNDESCRIBED:
        return True
    if len(tiff.pages) < (tiff.imagej_metadata or {}).get("images", 1):
        raise FormatError(f"{path} is truncated: it lacks some of its planes")
    # Tiled pages of falling sizes are a slide's levels, even if no flag says so.
    is_slide = series.is_pyramidal and first.is_tiled and not others and not found_beside(path)
    return is_slide and not series.levels[1].keyframe.is_reduced


def open_tiff(file: IO[bytes], choice: Choice, spooler: Spooler) -> Raster | None:
    """None if the file is of another format."""
    path = spooler.path
    tifffile = import_extra("tifffile", "tifffile", f"reading {path}")
    with strictly(path):
        try:
            tiff = spooler.files.enter_context(tifffile.TiffFile(path))
        except tifffile.TiffFileError as error:
            if "not a TIFF" in str(error):
                return None
            raise
        if tiff.pages and _has_series(tiff, path):
            return open_series(tiff, file, choice, spooler)
        choice.pick_series([tiff], path)
        pyramids = _pyramids(tiff, path)
        return choice.pick_pages(
            len(pyramids), lambda i: _open_page(pyramids[i], choice, file, spooler), path
        )
