"""Opening photographs: with libvips, and the formats that its wheel lacks with other libraries."""

import dataclasses
import functools
import itertools
import math
import os
import re
import struct
from typing import IO, Any

import numpy as np

from rowband._io import captions, maps
from rowband._io.arrays import Array, Lazy, Window, blocks, chosen, item
from rowband._io.choice import Choice, pick
from rowband._io.colours import from_cmyk, unmultiplied, upright
from rowband._io.gdal import gdal, pixels_of
from rowband._io.image import Raster, check_held, full_scale, warn
from rowband._io.libvips import import_vips, source_of
from rowband._io.metadata import Metadata, valid_dpi
from rowband._io.missing import mask_of
from rowband._io.sidecars import found_beside
from rowband._io.spools import Spooler
from rowband.machine.errors import import_extra

_LOADERS = {"png": "PNG", "jpeg": "JPEG", "webp": "WebP", "gif": "GIF", "heif": "HEIF"}
BLOBS = {"icc": "icc-profile-data", "exif": "exif-data", "xmp": "xmp-data"}
_TYPES = {"uchar": np.uint8, "ushort": np.uint16}
INCH_MILLIMETRES = 25.4

# libvips neither reads nor writes these, which say what a PNG's values mean.
_COLOUR_CHUNKS = ("cICP", "gAMA", "cHRM", "sRGB", "mDCV", "cLLI")
_PNG_DEPTH, _PNG_COLOUR_TYPE, _PNG_INDEXED = 8, 9, 3  # two places in IHDR, and a value

# About what each codec that cannot stream holds, in copies of the picture.
_HELD_COPIES = {"JPEG": 2, "PNG": 1, "WebP": 4, "GIF": 3, "HEIF": 4}


def _field(image: Any, name: str) -> Any:
    return image.get(name) if image.get_typeof(name) else None


def _png_chunks(file: IO[bytes]) -> dict[str, bytes]:
    """Those before the pixels. Only short ones are of use, so each is cut to 64 bytes."""
    first = itertools.takewhile(lambda chunk: chunk[0] != b"IDAT", captions.png_chunks(file))
    return {
        name.decode("latin-1"): os.pread(file.fileno(), min(length, 64), place)
        for name, place, length in first
    }


def _heif_chunks(file: IO[bytes]) -> dict[str, bytes]:
    """A colour space other than sRGB as cICP, whose code points HEIF's nclx box shares."""
    box = re.search(rb"colrnclx\0(.)\0(.)", os.pread(file.fileno(), 1 << 16, 0), re.DOTALL)
    if not box or (box[1] in b"\1\2" and box[2] in b"\1\2\6\15"):
        return {}
    return {"cICP": box[1] + box[2] + b"\0\1"}


def _without_idle_channels(pixels: Any) -> Any:
    """A palette or an animation decodes to RGB or RGBA even if it is gray, or is all opaque."""
    gray = opaque = True
    for block in blocks(pixels):
        values = pixels[block]
        gray = gray and (values[:, 1:3] == values[:, :1]).all()
        opaque = opaque and (values[:, 3:] == 255).all()
    return chosen(pixels, [*range(1 if gray else 3), *([] if opaque else [3])])


def _frames(pixels: Any, metadata: Metadata, choice: Choice, path: str) -> Raster:
    return choice.pick_pages(len(pixels), lambda i: Raster(item(pixels, i, True), metadata), path)


def _located(raster: Raster, spooler: Spooler, kind: str) -> Raster:
    if not (beside := found_beside(spooler.path)):
        return raster
    spooler.sources += beside
    if not maps.has_driver(driver := kind.upper()):
        warn(f"what lies beside {spooler.path} is left out, since this GDAL reads no {kind}")
        return raster
    dataset, _ = maps.open_level(os.path.abspath(spooler.path), [driver], 0, spooler)
    place = maps.place_of(dataset, dataset.shape, spooler.path)
    located = maps.described(raster, dataset, dataset, place)
    if not raster.metadata.indexed:
        return located
    # What GDAL says of its one band holds for the codes. Of colours, only a mask can say it.
    codes = maps.described(Raster(pixels_of(dataset), raster.metadata), dataset, dataset, place)
    mask = None if raster.metadata.has_alpha else mask_of(codes)
    plain = dataclasses.replace(raster.metadata, georeference=place, masked=mask is not None)
    return Raster(raster.pixels, plain, mask)


def _open_codes(choice: Choice, spooler: Spooler) -> Raster:
    """Of a PNG with a palette that is a map. Pillow would hold it whole."""
    dataset, _ = maps.open_level(os.path.abspath(spooler.path), ["PNG"], 0, spooler)
    with gdal():
        palette = tuple(dataset.colormap(1).values())
    metadata = Metadata(255, compressed=True, palette=palette)
    raster = Raster(spooler.spooled(pixels_of(dataset)), metadata)
    return choice.pick_pages(1, lambda _: _located(raster, spooler, "PNG"), spooler.path)


def _open_deep_animation(file: IO[bytes], path: str, choice: Choice) -> Raster:
    """A PNG's of 16 bits, of which Pillow would keep 8."""
    decode = import_extra("imagecodecs", "imagecodecs", f"reading {path}").apng_decode
    chunks = _png_chunks(file)
    width, height, count = struct.unpack(">3I", chunks["IHDR"][:8] + chunks["acTL"][:4])
    check_held(f"{path}, an animated PNG,", 8 * width * height * (count + 2))
    file.seek(0)
    frames = decode(file.read())
    samples = 2 * ("tRNS" in chunks) or {0: 1, 2: 3, 4: 2, 6: 4}[chunks["IHDR"][_PNG_COLOUR_TYPE]]
    samples += 2 * ("tRNS" in chunks and frames.shape[-1] == 4)
    pixels = frames.reshape(-1, height, width, samples).transpose(0, 3, 1, 2)
    return _frames(pixels, Metadata(65535, samples in (2, 4), compressed=True), choice, path)


def _open_with_pillow(file: IO[bytes], path: str, choice: Choice, kind: str) -> Raster | None:
    """What libvips does not read: BMP, animated PNG and AVIF, and codes. It is decoded whole."""
    plugin = import_extra(f"PIL.{kind}ImagePlugin", "pillow", f"reading {path}")
    file.seek(0)
    try:
        image = getattr(plugin, f"{kind}ImageFile")(file)
    except SyntaxError:  # Pillow's way to say that a file is of another format
        return None
    count, mode = getattr(image, "n_frames", 1), "RGBA" if image.has_transparency_data else "RGB"
    indexed, palette = image.mode == "P", tuple[Any, ...]()
    mode = "P" if indexed and choice.codes else mode
    held_bytes = image.width * image.height * (1 if mode == "P" else 4) * (count + 2)
    check_held(f"{path}, a {image.format},", held_bytes)
    pixels = np.empty((count, len(mode), image.height, image.width), np.uint8)
    for index in range(count):
        image.seek(index)
        pixels[index] = np.atleast_3d(image.convert(mode)).transpose(2, 0, 1)
    if mode == "P":
        image.apply_transparency()
        palette = tuple(map(tuple, np.reshape(image.getpalette("RGBA"), (-1, 4)).tolist()))
    kept = pixels if image.mode == mode else _without_idle_channels(pixels)
    metadata = Metadata(
        255,
        has_alpha=kept.shape[1] in (2, 4),
        compressed=image.format != "BMP",
        dpi=valid_dpi(*map(float, image.info.get("dpi", (0, 0)))),
        icc=image.info.get("icc_profile"),
        palette=palette,
        indexed=indexed and not palette,
    )
    return _frames(kept, metadata, choice, path)


def _open_odd_png(file: IO[bytes], choice: Choice, spooler: Spooler) -> Raster | None:
    """An animation, or the codes of a palette. None for what libvips reads."""
    chunks, path = _png_chunks(file), spooler.path
    header, is_animated = chunks.get("IHDR", b"").ljust(13, b"\0"), "acTL" in chunks
    if not (is_animated or (choice.codes and header[_PNG_COLOUR_TYPE] == _PNG_INDEXED)):
        return None
    if not is_animated and found_beside(path):
        return _open_codes(choice, spooler)
    if header[_PNG_DEPTH] == 16:
        raster: Raster | None = _open_deep_animation(file, path, choice)
    else:
        raster = _open_with_pillow(file, path, choice, "Png")
    raster = raster and raster.changed(raster.pixels, **captions.of_png(file, path))
    return raster and _located(raster, spooler, "PNG")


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
            if len(decoders) == 1:
                raise
            del decoders[0]
            values = read(window)
            warn(f"{path} has irregular data, so part of it may be wrong: {error.detail.strip()}")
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
            if raster := _open_with_pillow(file, path, choice, plugin):
                _check_single(choice, path)
                return _located(raster, spooler, plugin)
        return None
    _check_single(choice, path)
    if loader == "png" and (raster := _open_odd_png(file, choice, spooler)):
        return raster
    chunks = {"png": _png_chunks, "heif": _heif_chunks}.get(loader, lambda _: {})(file)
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
        pixels = _without_idle_channels(pixels)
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
        colour_chunks={key: data for key, data in chunks.items() if key in _COLOUR_CHUNKS},
        indexed=kind == "PNG" and chunks["IHDR"][_PNG_COLOUR_TYPE] == _PNG_INDEXED,
        **blobs,
    )
    raster = _located(_frames(pixels, metadata, choice, path), spooler, kind)
    raster = from_cmyk(raster, path) if is_cmyk else raster
    return upright(raster, _field(image, "orientation"))
