"""Writing a TIFF with tifffile: plain pages, OME-TIFF or an ImageJ hyperstack."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._io.arrays import ALL, Array, stacked
from rowband._io.exif import append_directories, exif_tags
from rowband._io.image import DEFLATE_LEVEL, Encoding
from rowband._io.metadata import Metadata, Stack
from rowband._io.raw import in_file, reserve
from rowband._io.spools import Rows, encoded
from rowband._io.tiff_pages import ICC_TAG, XMP_TAG
from rowband.machine.errors import GeometryError, import_extra

_STRIP_BYTES = 256 << 10
_BATCH_BYTES = 4 << 20  # of tiles that are fetched and compressed together

# Compression can enlarge noise, and a classic TIFF ends at 4 GiB.
_LARGEST_CLASSIC_BYTES = {False: 2**32 - 2**25, True: 2**31}


def _plain_options(metadata: Metadata) -> dict[str, Any]:
    tags = exif_tags(metadata.exif) if metadata.exif else []
    if metadata.xmp:
        tags.append((XMP_TAG, "B", len(metadata.xmp), metadata.xmp, True))
    dpi = metadata.dpi
    return {
        "extratags": tags,
        "resolution": dpi,
        "resolutionunit": dpi and "inch",
        "metadata": None,
    }


def _ome_options(axes: str, metadata: Metadata, stack: Stack) -> dict[str, Any]:
    said: dict[str, Any] = {"axes": axes}
    for axis, (step, unit) in stack.spacing.items():
        key = "TimeIncrement" if axis == "T" else f"PhysicalSize{axis}"
        said |= {key: step, f"{key}Unit": unit or ("s" if axis == "T" else "pixel")}
    if any(metadata.names) and "S" not in axes:
        said["Channel"] = {"Name": [name or "" for name in metadata.names]}
    return {"metadata": said}


def _imagej_options(axes: str, stack: Stack) -> dict[str, Any]:
    said: dict[str, Any] = {"axes": axes}
    for axis, key in ("X", None), ("Y", None), ("Z", "spacing"), ("T", "finterval"):
        if axis in stack.spacing:
            step, unit = stack.spacing[axis]
            said |= {key: step} if key else {}
            # The description is ASCII, and names a unit for an axis only if it is not that of X.
            unit = unit and {"µm": "um", "µs": "us", "Å": "angstrom", "s": "sec"}.get(unit, unit)
            if unit and unit != said.get("unit"):
                said["unit" if axis == "X" else f"{axis.lower()}unit"] = unit
    steps = [stack.spacing.get(axis, (1.0, None))[0] for axis in "XY"]
    return {"metadata": said, "resolution": [1 / step for step in steps]}


def _tiles(rows: Rows, axes: str, shape: tuple[int, ...], order: str, side: int) -> Iterator[Array]:
    """In the order of the file. `order` is that in which the planes' axes count the images."""
    sizes, outer = dict(zip(axes, shape, strict=True)), axes[: axes.index("Y")]
    height, width = sizes["Y"], sizes["X"]
    tile_bytes = side * side * rows.pixels.shape[1] * rows.pixels.dtype.itemsize
    run = max(_BATCH_BYTES // tile_bytes, 1) * side
    for place in np.ndindex(shape[: len(outer)]):
        at, image = dict(zip(outer, place, strict=True)), 0
        for axis in order:
            image = image * sizes[axis] + at[axis]
        channels = slice(at["C"], at["C"] + 1) if "C" in at else ALL
        for top in range(0, height, side):
            band = slice(image, image + 1), channels, slice(top, min(top + side, height))
            for left in range(0, width, run):
                values = rows.read((*band, slice(left, left + run)))[0].transpose(1, 2, 0)
                yield from (values[:, x : x + side] for x in range(0, values.shape[1], side))


@contextlib.contextmanager
def create_tiff(
    path: str, shape: tuple[int, ...], dtype: np.dtype[Any], metadata: Metadata, encoding: Encoding
) -> Iterator[Any]:
    tifffile = import_extra("tifffile", "tifffile", "writing TIFF")
    images, channels, height, width = shape
    stack, is_imagej = metadata.stack, metadata.stack and metadata.stack.format == "ImageJ"
    if stack is None:
        axes, order = "I" * (images > 1) + "YX" + "S" * (channels > 1), "I" * (images > 1)
        stored = tuple({"I": images, "Y": height, "X": width, "S": channels}[a] for a in axes)
        options = _plain_options(metadata)
    else:
        if "S" in stack.axes and (
            channels - metadata.has_alpha != 3 or (is_imagej and dtype != np.uint8)
        ):
            stack = Stack(stack.axes[:-1], stack.planes, stack.spacing)
        axes, stored = stack.layout(shape, "TZCYXS" if is_imagej else None)
        order = stack.plane_axes
        options = _imagej_options(axes, stack) if is_imagej else _ome_options(axes, metadata, stack)
        if is_imagej and (dtype.char not in "BHhf" or encoding.tile):
            raise GeometryError("ImageJ opens no tiles, and only some types; write .ome.tif")
    samples = channels if "S" in axes else 1
    colours = samples - (metadata.has_alpha and samples > 1)
    extras = ["unspecified"] * (0 if colours == 3 else colours - 1)
    if icc := metadata.icc_for(colours):
        options["extratags"] = [*options.get("extratags", ()), (ICC_TAG, 7, len(icc), icc, False)]
    size_bytes = dtype.itemsize * math.prod(shape)
    options |= {
        "shape": stored,
        "dtype": dtype,
        "byteorder": "<",
        "imagej": bool(is_imagej),
        "ome": stack is not None and not is_imagej,
        "bigtiff": not is_imagej and size_bytes > _LARGEST_CLASSIC_BYTES[bool(encoding.tile)],
        "photometric": "rgb" if colours == 3 else "minisblack",
        "planarconfig": "contig" if samples > 1 else None,
        "extrasamples": extras + ["unassalpha"] * (samples - colours) or None,
        "software": "rowband",
    }
    if side := encoding.tile:
        if encoding.compression != "none":
            import_extra("imagecodecs", "imagecodecs", "writing a compressed TIFF")
            name = "adobe_deflate" if encoding.compression == "deflate" else encoding.compression
            level = {"adobe_deflate": DEFLATE_LEVEL, "jpeg": encoding.quality}.get(name or "")
            options |= {
                "compression": name,
                "compressionargs": level and {"level": level},
                "predictor": name != "jpeg" and (dtype.kind == "f" or dtype.itemsize < 8),
            }

        def save(rows: Rows) -> None:
            tiles = _tiles(rows, axes, stored, order, side)
            tifffile.imwrite(path, tiles, tile=(side, side), buffersize=_BATCH_BYTES, **options)

        with encoded(os.path.dirname(path), shape, dtype, save) as pixels:
            yield pixels
    else:
        rows = max(1, _STRIP_BYTES // (width * samples * dtype.itemsize))
        offset, _ = tifffile.imwrite(path, rowsperstrip=rows, returnoffset=True, **options)
        with open(path, "r+b") as file:
            reserve(file, os.fstat(file.fileno()).st_size)
            array = in_file(file, offset, stored, dtype.newbyteorder("<"))
            yield stacked(array, axes.replace("S", "C"), order)
    if metadata.exif and stack is None:
        append_directories(path, metadata.exif)
