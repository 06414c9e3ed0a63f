"""Writing PNG, JPEG, WebP and AVIF with libvips."""

import contextlib
import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from rowband._io import captions
from rowband._io.arrays import Lazy
from rowband._io.image import check_held, warn
from rowband._io.libvips import import_vips, source_of
from rowband._io.metadata import Metadata, tiff_resolution
from rowband._io.photos import BLOBS, INCH_MILLIMETRES
from rowband._io.spools import Rows, encoded
from rowband._io.staging import Staged
from rowband.machine.errors import GeometryError, import_extra

_LONGEST_SIDES = {"PNG": 10_000_000, "JPEG": 65_500, "WebP": 16_383, "AVIF": 16_384}

# About what each encoder that cannot stream holds, in copies of the picture.
_HELD_COPIES = {"WebP": 4, "AVIF": 16}

# What must come first in a file: PNG's signature and IHDR, and JPEG's SOI.
_HEADER_BYTES = {"PNG": 33, "JPEG": 2}

_PNG_IHDR, _PNG_INDEXED = slice(12, 29), 3
LARGEST_JPEG_DPI = 65535 * 2.54


def check_photo(
    path: str, kind: str, shape: tuple[int, ...], dtype: np.dtype[Any], has_alpha: bool
) -> None:
    images, channels, height, width = shape
    if images > 1 or channels - has_alpha not in (1, 3) or (has_alpha and kind == "JPEG"):
        raise GeometryError(
            f"an image of shape {shape} does not fit {kind}, which holds one gray or RGB picture"
            f"{' without alpha' * (kind == 'JPEG')}; write .npy or .tif"
        )
    if dtype != np.uint8 and (dtype != np.uint16 or kind not in ("PNG", "AVIF")):
        raise GeometryError(f"{kind} cannot hold {dtype}; write .tif")
    if max(height, width) > _LONGEST_SIDES[kind]:
        raise GeometryError(
            f"the image is {width}x{height}, but the sides of a {kind} end at "
            f"{_LONGEST_SIDES[kind]}; write .png or .tif"
        )
    if kind == "AVIF" and dtype == np.uint16:
        warn(f"{path} keeps the highest 12 of 16 bits, as AVIF has no more")
    if kind in ("WebP", "AVIF"):
        check_held(f"{path}, being {kind},", _HELD_COPIES[kind] * math.prod(shape) * dtype.itemsize)


def _described(image: Any, metadata: Metadata) -> tuple[Any, int]:
    """The image with its metadata, and the flags by which libvips keeps those."""
    vips, dpi = import_vips("writing"), metadata.dpi or (72, 72)
    image, keep = image.copy(), 0
    for key, name in BLOBS.items():
        if data := getattr(metadata, key):
            image.set_type(vips.GValue.blob_type, name, data)
            keep |= getattr(vips.enums.ForeignKeep, key.upper())
    # The pixels are upright by now, and a thumbnail would show the old ones.
    image.set_type(vips.GValue.gint_type, "orientation", 1)
    image.set_type(vips.GValue.gstr_type, "resolution-unit", "in")
    image.remove("jpeg-thumbnail-data")
    return image.copy(xres=dpi[0] / INCH_MILLIMETRES, yres=dpi[1] / INCH_MILLIMETRES), keep


def _jpeg_start(header: bytes, metadata: Metadata) -> bytes:
    """With what libvips does not write: the dpi, IPTC and the comment."""
    dpi = metadata.dpi if max(metadata.dpi or (0,)) <= LARGEST_JPEG_DPI else None
    *density, unit = tiff_resolution(dpi) if dpi else (1, 1, 1)
    sides = [min(max(round(side), 1), 65535) for side in density]
    jfif = struct.pack(">HH5sHBHH2x", 0xFFE0, 16, b"JFIF", 0x101, unit - 1, *sides)
    return header + jfif + captions.for_jpeg(metadata)


def _png_start(header: bytes, metadata: Metadata) -> bytes:
    """With what libvips does not write: the colour chunks, UTF-8 texts and a given palette."""
    first = bytearray(header[_PNG_IHDR])
    bodies = [key.encode() + data for key, data in metadata.colour_chunks.items()]
    bodies += [b"iTXtXML:com.adobe.xmp" + bytes(5) + metadata.xmp] if metadata.xmp else []
    bodies += captions.for_png(metadata)
    if metadata.palette:  # codes are stored just as gray is
        table, first[-4] = metadata.colour_table(256), _PNG_INDEXED
        bodies.append(b"PLTE" + table[:, :3].tobytes())
        bodies += [b"tRNS" + table[:, 3].tobytes()] * bool(table[:, 3].min() < 255)
    framed = (
        (len(b) - 4).to_bytes(4) + b + zlib.crc32(b).to_bytes(4) for b in (bytes(first), *bodies)
    )
    return header[:8] + b"".join(framed)


def _save(source: Any, file: IO[bytes], kind: str, metadata: Metadata, quality: int) -> None:
    vips, lossless = import_vips("writing"), quality == 100
    plain = vips.Image.tiffload_source(source, access="sequential", fail_on="warning")
    image, keep = _described(plain, replace(metadata, xmp=None) if kind == "PNG" else metadata)
    options: Any
    saver, options = {
        # A quarter of the default's time, and with this filter a smaller file too.
        "PNG": ("png", {"compression": 3, "filter": "up"}),
        "JPEG": ("jpeg", {"Q": quality, "subsample_mode": "off"}),
        "WebP": ("webp", {"Q": quality, "lossless": lossless, "exact": lossless}),
        "AVIF": ("heif", {"Q": quality, "lossless": lossless, "compression": "av1", "effort": 2}),
    }[kind]
    failures: list[Exception] = []
    file.seek(0)
    file.truncate()

    def write(data: Any) -> int:
        header = _HEADER_BYTES.get(kind, 0) if file.tell() == 0 else 0
        start = _png_start if kind == "PNG" else _jpeg_start
        try:
            file.writelines(
                [start(bytes(data[:header]), metadata) if header else b"", data[header:]]
            )
        except Exception as error:  # none can pass through libvips
            failures.append(error)
            return -1
        return len(data)

    target = vips.TargetCustom()
    target.on_write(write)
    try:
        getattr(image, f"{saver}save_target")(target, keep=keep, **options)
    except vips.Error as error:
        failures.append(OSError(" ".join(str(error).split())))
    if failures:
        raise failures[0]


@contextlib.contextmanager
def create_photo(
    staged: Staged,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    metadata: Metadata,
    kind: str,
    quality: int,
) -> Iterator[Lazy]:
    import_vips(f"writing {kind}")
    tifffile = import_extra("tifffile", "tifffile", f"writing {kind}")
    (_, channels, height, width), output = shape, staged.unnamed()

    def write_header(file: IO[bytes]) -> int:
        offset, _ = tifffile.imwrite(
            tifffile.FileHandle(file, name="spool.tif"),
            shape=(height, width, channels)[: 2 + (channels > 1)],
            dtype=dtype,
            bigtiff=True,
            photometric="rgb" if channels > 2 else "minisblack",
            extrasamples=["unassalpha"] * metadata.has_alpha or None,
            rowsperstrip=4,
            metadata=None,
            returnoffset=True,
        )
        return int(offset)

    def save(rows: Rows) -> None:
        """libvips reads the spool as the TIFF that it is, and each read waits for its rows."""
        row_bytes = channels * width * dtype.itemsize
        with source_of(
            rows.file, lambda end: rows.wait(min(-(-(end - rows.offset) // row_bytes), height))
        ) as source:
            _save(source, output, kind, metadata, quality)

    with encoded(staged.folder, shape, dtype, save, write_header) as pixels:
        yield pixels
