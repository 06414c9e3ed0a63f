"""Output files. Each is opened for a shape, gives an array to fill by slices, and is completed."""

import contextlib
import errno
import io
import math
import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rowband._cli.lazy import Array, arranged, in_file, in_zarr, row_blocks
from rowband._cli.picture import Picture, check_fits
from rowband._cli.tiff_files import ICC_TAG
from rowband.machine.errors import GeometryError, import_extra

ZARR_CHUNK_SIDE = 512
_TIFF_STRIP_BYTES = 256 << 10
_LARGEST_CLASSIC_TIFF_BYTES = 2**32 - 2**25
_LONGEST_JPEG_SIDE = 65_500
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of samples
_INCH_METRES = 0.0254


def _reserve(file: IO[bytes], size_bytes: int) -> None:
    """So that a disk that is too small is found before the work, where the system can tell."""
    file.truncate(size_bytes)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size_bytes)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
            raise


@contextlib.contextmanager
def npy_file(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Any]:
    with open(path, "x+b") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
        np.lib.format.write_array_header_1_0(file, header)
        _reserve(file, file.tell() + dtype.itemsize * math.prod(shape))
        yield in_file(file, file.tell(), shape, dtype)


@contextlib.contextmanager
def zarr_folder(
    path: str, shape: tuple[int, ...], dtype: np.dtype[Any], axes: str | None
) -> Iterator[Any]:
    zarr = import_extra("zarr", "zarr", "writing .zarr")
    sides = {"N": 1, "H": ZARR_CHUNK_SIDE, "W": ZARR_CHUNK_SIDE}
    chunks = axes and tuple(
        max(min(n, sides.get(a, n)), 1) for a, n in zip(axes, shape, strict=True)
    )
    yield in_zarr(zarr.open_array(path, mode="w-", shape=shape, dtype=dtype, chunks=chunks), path)


@contextlib.contextmanager
def tiff_file(path: str, shape: tuple[int, ...], picture: Picture) -> Iterator[Any]:
    """Uncompressed, with a page for each image. Of `picture`, all but the pixels are used."""
    tifffile = import_extra("tifffile", "tifffile", "writing TIFF")
    images, samples, height, width = shape
    colours, dtype = samples - picture.has_alpha, picture.depth
    size_bytes = dtype.itemsize * math.prod(shape)
    extras = ["unspecified"] * (0 if colours == 3 else colours - 1)
    tags = list(picture.georeference)
    if picture.profile:
        tags.append((ICC_TAG, 7, len(picture.profile), picture.profile, False))
    stored_shape = images, height, width, samples
    offset, _ = tifffile.imwrite(
        path,
        shape=stored_shape[images == 1 : 3 + (samples > 1)],
        dtype=dtype,
        bigtiff=size_bytes > _LARGEST_CLASSIC_TIFF_BYTES,
        photometric="rgb" if colours == 3 else "minisblack",
        planarconfig="contig" if samples > 1 else None,
        extrasamples=extras + ["unassalpha"] * picture.has_alpha or None,
        rowsperstrip=max(1, _TIFF_STRIP_BYTES // (width * samples * dtype.itemsize)),
        resolution=picture.dpi,
        resolutionunit="inch" if picture.dpi else None,
        extratags=tags,
        metadata=None,
        software="rowband",
        returnoffset=True,
    )
    with open(path, "r+b") as file:
        _reserve(file, os.fstat(file.fileno()).st_size)
        yield arranged(in_file(file, offset, stored_shape, dtype), "NHWC", "NCHW")


def _save_deep_png(file: IO[bytes], pixels: Array, picture: Picture) -> None:
    """Pillow writes no 16-bit colour."""

    def chunk(kind: bytes, data: bytes) -> None:
        file.write(struct.pack(">I", len(data)) + kind + data)
        file.write(struct.pack(">I", zlib.crc32(kind + data)))

    height, width, samples = pixels.shape
    file.write(b"\x89PNG\r\n\x1a\n")
    chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 16, _PNG_COLOUR_TYPES[samples]))
    if picture.profile:
        chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.profile))
    if picture.dpi:
        per_metre = (min(round(dpi / _INCH_METRES), 2**31 - 1) for dpi in picture.dpi)
        chunk(b"pHYs", struct.pack(">IIB", *per_metre, 1))
    compressor, pixel_bytes = zlib.compressobj(), 2 * samples
    for _, _, rows, _ in row_blocks((1, samples, height, width)):
        raw = pixels[rows].astype(">u2").view(np.uint8).reshape(-1, width * pixel_bytes)
        # Filter 1 stores each byte less the same byte of the pixel to its left.
        filtered = np.insert(raw, 0, 1, axis=1)
        filtered[:, 1 + pixel_bytes :] -= raw[:, :-pixel_bytes]
        if data := compressor.compress(filtered.tobytes()):
            chunk(b"IDAT", data)
    chunk(b"IDAT", compressor.flush())
    chunk(b"IEND", b"")


class _WithoutDescriptor(io.BufferedWriter):
    """Given a descriptor, Pillow writes to it directly and overlooks a write that fell short."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation


@contextlib.contextmanager
def compressed_file(
    path: str, shape: tuple[int, ...], picture: Picture, kind: str, quality: int
) -> Iterator[Any]:
    """PNG or JPEG, held whole until it is encoded."""
    images = import_extra("PIL.Image", "pillow", f"writing {kind}")
    _, samples, height, width = shape
    if kind == "JPEG" and max(height, width) > _LONGEST_JPEG_SIDE:
        raise GeometryError(
            f"the result is {width}x{height}, but a JPEG's sides end at {_LONGEST_JPEG_SIDE}; "
            "write .png or .tif"
        )
    check_fits(f"a {kind} of {width}x{height}", height * width * 2 * (samples + 2))
    pixels = np.zeros((height, width, samples), picture.depth)
    yield pixels.transpose(2, 0, 1)[None]
    with _WithoutDescriptor(io.FileIO(path, "x")) as file:
        if picture.depth == np.uint16:
            _save_deep_png(file, pixels, picture)
            return
        settings = {"icc_profile": picture.profile, "dpi": picture.dpi}
        settings = {name: value for name, value in settings.items() if value}
        lossy = {"quality": quality, "subsampling": 0} if kind == "JPEG" else {}
        image = images.fromarray(pixels[..., 0] if samples == 1 else pixels)
        image.save(file, kind, **settings, **lossy)
