"""A series of a TIFF as tifffile knows it: a slide, or a stack with named axes."""

import dataclasses
import functools
import math
import threading
from typing import IO, Any

import numpy as np

from rowband._io import vendors
from rowband._io.arrays import Array, Lazy, Window, arranged, chunks_of, per_pixel, stacked, tiled
from rowband._io.choice import Choice, pick
from rowband._io.colours import from_palette
from rowband._io.image import Raster, full_scale
from rowband._io.metadata import Stack
from rowband._io.raw import check_length, in_file
from rowband._io.spools import Spooler
from rowband._io.tiff_pages import check_page, describe, interpreted, samples_of
from rowband.machine.errors import FormatError, UnsupportedError

_HELD_PAGES = 64
UNNAMED_AXES = "IQ"
_OME_AXES, _SPARE_AXES = "TZCYXSAPRHEQ", "QRAPHE"

# Of these kinds, tifffile gives the picture first, and then labels, thumbnails and the like.
_PICTURE_FIRST = ("svs", "qpi", "ndpi", "bif", "philips", "avs", "lsm", "eer")
# These list every plane, which may lie in another file or be missing.
_LISTING = ("ome", "mmstack", "ndtiff")


def _chosen_series(tiff: Any, choice: Choice, path: str) -> int:
    every, kind = range(len(tiff.series)), tiff.series[0].kind
    if choice.series is None and kind in _PICTURE_FIRST:
        return 0
    pictures = [index for index in every if not tiff.series[index].keyframe.is_reduced]
    pictures = vendors.leica_scans(tiff) if kind == "scn" else pictures
    if choice.series is None and len(pictures) == 1:
        return pictures[0]
    names = [f"{each.name} {each.shape}".strip() for each in tiff.series]
    return choice.pick_series(every, path, names)


def _sizes(series: Any) -> dict[str, int]:
    """The axes that count, in order. Each has a letter of its own, which OME knows too."""
    named = zip(series.axes.upper(), series.shape, strict=True)
    kept = [(axis, size) for axis, size in named if size > 1 or axis in "YX"]
    letters = "".join(axis for axis, _ in kept)
    spare, sizes = (axis for axis in _SPARE_AXES if axis not in letters), dict[str, int]()
    for axis, size in kept:
        axis = "Z" if (axis, series.kind) == ("I", "imagej") and "Z" not in letters else axis
        # Channels that are each RGB can only be run one by one.
        is_taken = axis in sizes or (axis == "C" and "S" in letters)
        sizes[next(spare) if is_taken or axis not in _OME_AXES else axis] = size
    return sizes


def _samples(series: Any, sizes: dict[str, int], file: IO[bytes], path: str) -> Any:
    """A series in those axes. Its pages fill it in order, whatever their own axes are called."""
    page, lock, shape = series.keyframe, threading.Lock(), tuple(sizes.values())
    if series.dataoffset is not None and not series.is_multifile and page.dtype.kind != "b":
        check_length(file, series.dataoffset + series.size * page.dtype.itemsize)
        stored = page.dtype.newbyteorder(page.parent.byteorder)
        whole = in_file(file, series.dataoffset, shape, stored)
        return tiled(shape, page.dtype, shape, lambda _: whole)
    inner = "".join(a for a, size in zip(page.axes, page.shape, strict=True) if size > 1)
    long_axes = "".join(axis for axis, size in sizes.items() if size > 1)
    outer = long_axes[: len(long_axes) - len(inner)]
    grid = [sizes[axis] for axis in outer]
    if "Z" in inner or series.is_truncated or math.prod(grid) * page.size != series.size:
        raise UnsupportedError(
            f"{path} holds a volume of shape {series.shape} in pages of shape {page.shape}; save "
            "it with a page for each slice, or as .npy"
        )
    names = dict(zip(inner, long_axes[len(outer) :], strict=True))
    own_axes = "n" + "".join(names.get(axis, axis.lower()) for axis in "SYX")

    def of(frame: Any, opened: IO[bytes]) -> Any:
        return arranged(samples_of(frame, opened), own_axes, "".join(sizes))

    @functools.lru_cache(_HELD_PAGES)
    def plane(place: tuple[int, ...]) -> Any:
        at = [index for axis, index in zip(sizes, place, strict=True) if axis in outer]
        with lock:
            frame = series[int(np.ravel_multi_index(at, grid)) if grid else 0]
        if _is_missing(frame):
            raise FormatError(f"{path} lacks a plane, or the file that holds it")
        if frame.parent.filehandle.path == series.parent.filehandle.path:
            return of(frame, file)

        def read(window: Window) -> Array:
            with open(frame.parent.filehandle.path, "rb") as other:
                return np.asarray(of(frame, other)[window])

        return Lazy(form.shape, form.dtype, read)

    with open(page.parent.filehandle.path, "rb") as first:
        form = of(page, first)
    return tiled(shape, form.dtype, form.shape, plane, chunks_of(form))


def _is_missing(frame: Any) -> bool:
    """tifffile would give zeros for it."""
    return frame is None or (frame.is_virtual and not any(frame.databytecounts))


def _note_files(series: Any, choice: Choice, spooler: Spooler) -> None:
    frames = list(series) if series.kind in _LISTING else []
    spooler.sources += {f.parent.filehandle.path: 0 for f in frames if f is not None}
    if (count := sum(map(_is_missing, frames))) and not isinstance(choice.page, int):
        raise FormatError(
            f"{spooler.path} lacks {count} of its {len(frames)} planes, or the files that hold "
            "them; --page N runs one that is there"
        )


def _format(kind: str, sizes: dict[str, int]) -> str:
    """That of a result's .tif."""
    if kind in ("ome", "imagej"):
        return "OME-TIFF" if kind == "ome" else "ImageJ"
    return "TIFF" if kind == "shaped" or set(sizes) <= set("YXS") else "OME-TIFF"


def open_series(tiff: Any, file: IO[bytes], choice: Choice, spooler: Spooler) -> Raster:
    path = spooler.path
    index = _chosen_series(tiff, choice, path)
    finest = tiff.series[index]
    series = pick(finest.levels, choice.level, "level", path)
    page, sizes = series.keyframe, _sizes(series)
    check_page(page, path)
    _note_files(series, choice, spooler)
    axes = "".join(sizes)
    pixels = stacked(_samples(series, sizes, file, path), axes.replace("S", "C"))
    if series.transform:
        pixels = per_pixel(pixels, pixels.shape[1], series.dtype, series.transform)
    if set(series.axes) - set("YXS") <= set(UNNAMED_AXES):
        choice.require_page(pixels.shape[0], path)
    planes = {axis: size for axis, size in sizes.items() if axis not in "CYXS"}
    last = "S" if "S" in axes else "C" if axes.endswith("C") and finest.kind == "shaped" else ""
    order = "".join(axis for axis in axes if axis not in "YX" + last) + "YX" + last
    stack = Stack(order, planes, format=_format(finest.kind, sizes))
    metadata = dataclasses.replace(
        describe(finest.keyframe, pixels.dtype), has_alpha=False, stack=stack
    )
    metadata = vendors.described(tiff, index, metadata, pixels.shape[1])
    assert metadata.stack is not None
    whole = _sizes(finest)
    stack = metadata.stack.moved((0, 0, whole["Y"], whole["X"]), pixels.shape[2:])
    is_picture = stack.format == "TIFF" and set(sizes) <= set("YXS")
    raster = Raster(spooler.in_small_chunks(pixels), metadata)
    raster = raster.changed(raster.pixels, dpi=stack.dpi if is_picture else None, stack=stack)
    if "S" in axes or is_picture:
        raster = interpreted(page, raster, choice, path)
    elif page.colormap is not None and pixels.shape[1] == 1 and full_scale(pixels.dtype) == 255:
        # A microscope's palette only says how to show its counts, which are the data.
        raster = from_palette(raster, page.colormap, codes=True)
    raster = choice.pick_planes(raster, path)
    return raster.changed(raster.pixels, stack=None) if is_picture else raster
