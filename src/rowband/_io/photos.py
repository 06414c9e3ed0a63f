"""Opening photographs: with libvips, and the formats that its wheel lacks with other libraries."""

import functools
import math
import re
from typing import IO, Any

import numpy as np

from rowband._io import captions
from rowband._io.arrays import Array, Lazy, Window
from rowband._io.choice import Choice, pick
from rowband._io.colours import from_cmyk, unmultiplied, upright
from rowband._io.frames import located, picked_frames, without_idle_channels
from rowband._io.image import Raster, check_held, full_scale, warn
from rowband._io.libvips import import_vips, source_of
from rowband._io.metadata import Metadata, valid_dpi
from rowband._io.other_photos import (
    COLOUR_CHUNKS,
    first_png_chunks,
    has_palette,
    open_codes,
    open_odd_png,
    open_with_pillow,
)
from rowband._io.sidecars import found_beside
from rowband._io.spools import Spooler
from rowband.engine._files import read_at
from rowband.machine.errors import import_extra

_LOADERS = {"png": "PNG", "jpeg": "JPEG", "webp": "WebP", "gif": "GIF", "heif": "HEIF"}
BLOBS = {"icc": "icc-profile-data", "exif": "exif-data", "xmp": "xmp-data"}
_TYPES = {"uchar": np.uint8, "ushort": np.uint16}
INCH_MILLIMETRES = 25.4

# About what each codec that cannot stream holds, in copies of the picture.
_HELD_COPIES = {"JPEG": 2, "PNG": 1, "WebP": 4, "GIF": 3, "HEIF": 4}

# The warnings of libjpeg after which it makes pixels up.
_PIXELS_LOST = re.compile("premature end|bad (Huffman|arithmetic) code|instead of RST", re.I)


def _field(image: Any, name: str) -> Any:
    return image.get(name) if image.get_typeof(name) else None


def _heif_chunks(file: IO[bytes]) -> dict[str, bytes]:
    """A colour space other than sRGB as cICP, whose code points HEIF's nclx box shares."""
    box = re.search(rb"colrnclx\0(.)\0(.)", read_at(file, 1 << 16, 0), re.DOTALL)
    if not box or (box[1] in b"\1\2" and box[2] in b"\1\2\6\15"):
        return {}
    return {"cICP": box[1] + box[2] + b"\0\1"}


def _open_heic(file: IO[bytes], path: str, choice: Choice) -> Raster:
    """libheif turns the pixels upright itself, whatever EXIF says."""
    library = import_extra("pillow_heif", "pillow-heif", f"reading {path}, a HEIC,")
    file.seek(0)
    pictures = library.open_heif(file, convert_hdr_to_8bit=False)

    def page(index: int) -> Raster:
        picture, said = pictures[index], pictures[index].info
        check_held(f"{path}, being HEIC,", _HELD_COPIES["HEIF"] * 3 * math.prod(picture.size))
        pixels = np.atleast_3d(np.array(picture)).transpose(2, 0, 1)[None]
        metadata = Metadata(
            full_scale(pixels.dtype),
            has_alpha=picture.has_alpha,
            compressed=True,
            icc=said.get("icc_profile"),
            exif=said.get("exif"),
            xmp=said.get("xmp"),
            colour_chunks=_heif_chunks(file),
        )
        raster = Raster(pixels, metadata)
        return unmultiplied(raster) if picture.premultiplied_alpha else raster

    return choice.pick_pages(len(pictures), page, path)


def _sequential(decoders: list[Any], count: int, path: str) -> Lazy:
    """libvips stacks frames into one tall image, whose rows must be read in order.

    It tells of a flaw that it can pass over only by failing, so a JPEG has two decoders: when the
    strict one fails, the lenient one goes on.
    """
    vips, dtype = import_vips(path), _TYPES[decoders[0].format]
    bands, height, width = decoders[0].bands, decoders[0].height // count, decoders[0].width

    def read(window: Window) -> Array:
        top, rows = window[0].start * height + window[2].start, window[2].stop - window[2].start
        try:
            data = vips.Region.new(decoders[0]).fetch(0, top, width, rows)
        except vips.Error as error:
            if len(decoders) == 1 or _PIXELS_LOST.search(error.detail):
                raise
            del decoders[0]
            values = read(window)
            warn(f"{path} has irregular data, which is passed over: {error.detail.strip()}")
            return values
        return np.frombuffer(data, dtype).reshape(1, rows, width, -1).transpose(0, 3, 1, 2)

    return Lazy((count, bands, height, width), dtype, read, chunks=(1, bands, 1, width))


def _loader(source: Any) -> str | None:
    """Asked by name, since opening a file would let any loader of libvips parse it, even SVG's."""
    vips = import_vips("reading")
    found = vips.vips_lib.vips_foreign_find_load_source(source.pointer)
    vips.vips_lib.vips_error_clear()
    name = vips.ffi.string(found).decode().lower() if found else ""
    # An Ultra HDR file is a JPEG with a gain map.
    return next((key for key in _LOADERS if key in name.replace("uhdr", "jpeg")), None)


def _check_single(choice: Choice, path: str) -> None:
    choice.pick_series([path], path)
    pick([path], choice.level, "level", path)


def open_photo(file: IO[bytes], path: str, choice: Choice, spooler: Spooler) -> Raster | None:
    """None if the file is of another format."""
    vips = import_vips(f"reading {path}")
    source = spooler.files.enter_context(source_of(file))
    loader = _loader(source)
    if loader is None:
        for plugin in "Bmp", "Avif":
            if raster := open_with_pillow(file, choice, spooler, plugin):
                _check_single(choice, path)
                return raster
        return None
    _check_single(choice, path)
    if loader == "png" and (raster := open_odd_png(file, choice, spooler)):
        return raster
    if loader == "gif" and choice.codes and found_beside(path):
        return open_codes(choice, spooler, "GIF")
    chunks = {"png": first_png_chunks, "heif": _heif_chunks}.get(loader, lambda _: {})(file)
    kind, options = _LOADERS[loader], {"access": "sequential", "fail_on": "error"}
    # The further pictures of a JPEG are previews, gain maps and the like.
    more: dict[str, Any] = {} if kind in ("WebP", "GIF") else {"unlimited": True}
    load = functools.partial(getattr(vips.Image, f"{loader}load_source"), **options, **more)
    image = load(source)
    if _field(image, "heif-compression") == "hevc":
        return _open_heic(file, path, choice)
    if kind != "JPEG" and (_field(image, "n-pages") or 1) > 1:
        image = load(source, n=-1)
    count = image.height // (_field(image, "page-height") or image.height)
    decoders = [image]
    if kind == "JPEG":
        decoders.insert(0, load(spooler.files.enter_context(source_of(file)), fail_on="warning"))
    ordered = _sequential(decoders, count, path)
    if kind not in ("PNG", "JPEG") or _field(image, "interlaced"):
        form = {"PNG": "an interlaced PNG", "JPEG": "a progressive JPEG"}.get(kind, kind)
        frame_bytes = math.prod(ordered.shape[1:]) * ordered.dtype.itemsize
        check_held(f"{path}, being {form},", _HELD_COPIES[kind] * frame_bytes)
    pixels = spooler.spooled(ordered)
    ordered[0, :, 0]  # what the decoder cannot read at all is refused now, before any work
    if kind == "GIF" or (kind, count > 1) == ("WebP", True) or _field(image, "palette"):
        pixels = without_idle_channels(pixels)
    is_cmyk = image.interpretation == "cmyk"
    blobs = {key: _field(image, name) for key, name in BLOBS.items()}
    if kind in ("PNG", "JPEG"):
        blobs |= captions.of_png(file, path) if kind == "PNG" else captions.of_jpeg(file)
    sized = "pHYs" in chunks or (kind == "JPEG" and bool(_field(image, "resolution-unit")))
    metadata = Metadata(
        full_scale(pixels.dtype),
        has_alpha=pixels.shape[1] in (2, 4) and not is_cmyk,
        compressed=True,
        dpi=valid_dpi(*(sized * INCH_MILLIMETRES * side for side in (image.xres, image.yres))),
        colour_chunks={key: data for key, data in chunks.items() if key in COLOUR_CHUNKS},
        indexed=kind == "GIF" or has_palette(chunks),
        **blobs,
    )
    raster = located(picked_frames(pixels, metadata, choice, path), spooler, kind)
    raster = from_cmyk(raster, path) if is_cmyk else raster
    return upright(raster, _field(image, "orientation"))
