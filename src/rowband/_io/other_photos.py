"""What libvips does not read: BMP, animated PNG and AVIF, and the codes of a palette."""

import itertools
import os
import struct
from typing import IO, Any

import numpy as np

from rowband._io import captions, maps
from rowband._io.choice import Choice
from rowband._io.colours import is_gray, upright
from rowband._io.frames import located, picked_frames, without_idle_channels
from rowband._io.gdal import gdal, pixels_of
from rowband._io.image import Raster, check_held
from rowband._io.metadata import Metadata, valid_dpi
from rowband._io.sidecars import found_beside
from rowband._io.spools import Spooler
from rowband.engine._files import read_at
from rowband.machine.errors import import_extra

# libvips neither reads nor writes these, which say what a PNG's values mean.
COLOUR_CHUNKS = ("cICP", "gAMA", "cHRM", "sRGB", "mDCV", "cLLI")
_PNG_DEPTH, _PNG_COLOUR_TYPE, _PNG_INDEXED = 8, 9, b"\3"  # two places in IHDR, and a value
_PNG_SAMPLES = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type

_ORIENTATION_TAG = 274


def first_png_chunks(file: IO[bytes]) -> dict[str, bytes]:
    """Those before the pixels. Only short ones are of use, so each is cut to 64 bytes."""
    first = itertools.takewhile(lambda chunk: chunk[0] != b"IDAT", captions.png_chunks(file))
    return {
        name.decode("latin-1"): read_at(file, min(length, 64), place)
        for name, place, length in first
    }


def has_palette(chunks: dict[str, bytes]) -> bool:
    return chunks.get("IHDR", b"")[_PNG_COLOUR_TYPE:].startswith(_PNG_INDEXED)


def open_codes(choice: Choice, spooler: Spooler, kind: str) -> Raster:
    """Of a PNG or a GIF that is a map."""
    dataset, _ = maps.open_level(os.path.abspath(spooler.path), [kind], 0, spooler)
    with gdal():
        palette = tuple(dataset.colormap(1).values())
    metadata = Metadata(255, compressed=True, palette=palette)
    raster = Raster(spooler.spooled(pixels_of(dataset)), metadata)
    return choice.pick_pages(1, lambda _: located(raster, spooler, kind), spooler.path)


def _open_deep_animation(file: IO[bytes], path: str, choice: Choice) -> Raster:
    """A PNG's of 16 bits, of which Pillow would keep 8."""
    decode = import_extra("imagecodecs", "imagecodecs", f"reading {path}").apng_decode
    chunks = first_png_chunks(file)
    width, height, count = struct.unpack(">3I", chunks["IHDR"][:8] + chunks["acTL"][:4])
    check_held(f"{path}, an animated PNG,", 8 * width * height * (count + 2))
    file.seek(0)
    frames = decode(file.read())
    samples = _PNG_SAMPLES[chunks["IHDR"][_PNG_COLOUR_TYPE]] + ("tRNS" in chunks)
    pixels = frames.reshape(-1, height, width, samples).transpose(0, 3, 1, 2)
    return picked_frames(pixels, Metadata(65535, samples in (2, 4), compressed=True), choice, path)


def open_with_pillow(file: IO[bytes], choice: Choice, spooler: Spooler, kind: str) -> Raster | None:
    """It is decoded whole. None if the file is of another format."""
    path = spooler.path
    plugin = import_extra(f"PIL.{kind}ImagePlugin", "pillow", f"reading {path}")
    # Asked first, since the plugin for AVIF reads a file whole to tell that it is no AVIF.
    open_file, accepts = plugin.Image.OPEN[kind.upper()]
    if not accepts(read_at(file, 16, 0)):
        return None
    file.seek(0)
    try:
        image = open_file(file)
    except SyntaxError:  # Pillow's way to say that a file is of another format after all
        return None
    count, mode = getattr(image, "n_frames", 1), "RGBA" if image.has_transparency_data else "RGB"
    indexed, palette = image.mode == "P", tuple[Any, ...]()
    if indexed and choice.codes and not is_gray(np.reshape(image.getpalette(), (-1, 3)).T):
        mode = "P"
    held_bytes = image.width * image.height * (1 if mode == "P" else 4) * (count + 2)
    check_held(f"{path}, a {image.format},", held_bytes)
    pixels = np.empty((count, len(mode), image.height, image.width), np.uint8)
    for index in range(count):
        image.seek(index)
        pixels[index] = np.atleast_3d(image.convert(mode)).transpose(2, 0, 1)
    if mode == "P":
        image.apply_transparency()
        palette = tuple(map(tuple, np.reshape(image.getpalette("RGBA"), (-1, 4)).tolist()))
    kept = pixels if image.mode == mode else without_idle_channels(pixels)
    metadata = Metadata(
        255,
        has_alpha=kept.shape[1] in (2, 4),
        compressed=image.format != "BMP",
        dpi=valid_dpi(*map(float, image.info.get("dpi", (0, 0)))),
        icc=image.info.get("icc_profile"),
        exif=image.info.get("exif"),
        xmp=image.info.get("xmp"),
        palette=palette,
        indexed=indexed and not palette,
    )
    raster = located(picked_frames(kept, metadata, choice, path), spooler, kind)
    return upright(raster, image.getexif().get(_ORIENTATION_TAG))


def open_odd_png(file: IO[bytes], choice: Choice, spooler: Spooler) -> Raster | None:
    """An animation, or the codes of a palette. None for what libvips reads."""
    chunks, path = first_png_chunks(file), spooler.path
    is_animated = "acTL" in chunks
    if not (is_animated or (choice.codes and has_palette(chunks))):
        return None
    if not is_animated and found_beside(path):
        return open_codes(choice, spooler, "PNG")
    if chunks["IHDR"][_PNG_DEPTH] == 16:
        raster: Raster | None = located(_open_deep_animation(file, path, choice), spooler, "PNG")
    else:
        raster = open_with_pillow(file, choice, spooler, "Png")
    colour_chunks = {key: data for key, data in chunks.items() if key in COLOUR_CHUNKS}
    said = captions.of_png(file, path)
    return raster and raster.changed(raster.pixels, colour_chunks=colour_chunks, **said)
