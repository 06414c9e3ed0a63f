"""Writing a TIFF with tifffile: plain pages, OME-TIFF or an ImageJ hyperstack."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._io.arrays import ALL, Array, Lazy, stacked
from rowband._io.exif import append_directories
from rowband._io.image import DEFLATE_LEVEL, Encoding
from rowband._io.metadata import Metadata, tiff_resolution
from rowband._io.overviews import check_resampling, halved, level_count
from rowband._io.raw import in_file, reserve
from rowband._io.spools import Rows, encoded
from rowband._io.staging import Staged
from rowband._io.tiff_descriptions import described
from rowband._io.tiff_pages import ICC_TAG
from rowband.machine.errors import GeometryError, import_extra

_STRIP_BYTES = 256 << 10
_BATCH_BYTES = 4 << 20  # of tiles that are fetched and compressed together

# Compression can enlarge noise, and a classic TIFF ends at 4 GiB.
_LARGEST_CLASSIC_BYTES = {False: 2**32 - 2**25, True: 2**31}


def _colours(samples: int, dtype: np.dtype[Any], metadata: Metadata) -> dict[str, Any]:
    colours = samples - (metadata.has_alpha and samples > 1)
    is_rgb = metadata.is_rgb(colours)
    extras = ["unspecified"] * (0 if is_rgb else colours - 1) + ["unassalpha"] * (samples - colours)
    options = {
        "photometric": "rgb" if is_rgb else "minisblack",
        "planarconfig": "contig" if samples > 1 else None,
        "extrasamples": extras or None,
    }
    if metadata.palette:
        table = metadata.colour_table(256**dtype.itemsize)[:, :3].T * np.uint16(257)
        return options | {"photometric": "palette", "colormap": table}
    return options


def _compression(dtype: np.dtype[Any], encoding: Encoding, is_ome: bool) -> dict[str, Any]:
    if encoding.compression == "none":
        return {}
    import_extra("imagecodecs", "imagecodecs", "writing a compressed TIFF")
    name = "adobe_deflate" if encoding.compression == "deflate" else encoding.compression
    level = {"adobe_deflate": DEFLATE_LEVEL, "jpeg": encoding.quality}.get(name or "")
    # Bio-Formats lacks the predictor for floats.
    predicts = not is_ome if dtype.kind == "f" else dtype.itemsize < 8
    return {
        "compression": name,
        "compressionargs": level and {"level": level},
        "predictor": name != "jpeg" and predicts,
    }


def _tiles(pixels: Any, sizes: dict[str, int], order: str, side: int) -> Iterator[Array]:
    """In the order of the file. `order` is that in which the planes' axes count the images."""
    outer = "".join(sizes).partition("Y")[0]
    height, width = pixels.shape[2:]
    run = max(_BATCH_BYTES // (side * side * pixels.shape[1] * pixels.dtype.itemsize), 1) * side
    for place in np.ndindex(*(sizes[axis] for axis in outer)):
        at, image = dict(zip(outer, place, strict=True)), 0
        for axis in order:
            image = image * sizes[axis] + at[axis]
        channels = slice(at["C"], at["C"] + 1) if "C" in at else ALL
        for top in range(0, height, side):
            for left in range(0, width, run):
                values = pixels[image, channels, top : top + side, left : left + run]
                # tifffile would fill a tile with black, which JPEG smears into the picture's edge.
                margins = [(0, 0), *((0, -count % side) for count in values.shape[1:])]
                values = np.pad(values, margins, "edge") if np.any(margins) else values
                for x in range(0, values.shape[2], side):
                    yield values[:, :, x : x + side].transpose(1, 2, 0)


@contextlib.contextmanager
def create_tiff(
    staged: Staged,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    metadata: Metadata,
    encoding: Encoding,
) -> Iterator[Any]:
    tifffile, stack = import_extra("tifffile", "tifffile", "writing TIFF"), metadata.stack
    is_imagej, is_ome = (bool(stack and stack.format == each) for each in ("ImageJ", "OME-TIFF"))
    if is_imagej and (dtype.char not in "BHhf" or encoding.tile):
        raise GeometryError("ImageJ opens no tiles or overviews, and few types; write .ome.tif")
    if is_ome and dtype.name in ("int64", "uint64", "float16"):
        raise GeometryError(f"OME-TIFF cannot hold {dtype}; write .ome.zarr")
    if (way := encoding.overviews) and not encoding.tile:
        raise GeometryError("the overviews of several pages need tiles; leave out --tile 0")
    check_resampling(way)
    axes, stored, said = described(shape, dtype, metadata)
    order = stack.plane_axes if stack else "I" * (shape[0] > 1)
    samples = shape[1] if "S" in axes else 1
    if metadata.icc_for(samples - (metadata.has_alpha and samples > 1)) and (icc := metadata.icc):
        said["extratags"] = [*said.get("extratags", ()), (ICC_TAG, 7, len(icc), icc, False)]
    if metadata.dpi and not is_imagej:
        *density, unit = tiff_resolution(metadata.dpi)
        said |= {"resolution": density, "resolutionunit": unit}
    coding = {"dtype": dtype, "software": "rowband", **_colours(samples, dtype, metadata)}
    size_bytes = dtype.itemsize * math.prod(shape) * (4 / 3 if way else 1)
    is_big = not is_imagej and size_bytes > _LARGEST_CLASSIC_BYTES[bool(encoding.tile)]
    file = staged.unnamed()

    def writer() -> Any:
        file.seek(0)
        file.truncate()
        handle = tifffile.FileHandle(file, name=os.path.basename(staged.path))
        return tifffile.TiffWriter(
            handle, byteorder="<", bigtiff=is_big, imagej=is_imagej, ome=is_ome
        )

    if side := encoding.tile:
        coding |= {"tile": (side, side), "buffersize": _BATCH_BYTES}
        coding |= _compression(dtype, encoding, is_ome)

        def save(rows: Rows) -> None:
            pixels, count = Lazy(shape, dtype, rows.read), level_count(shape) if way else 0
            options, sizes = said | {"subifds": count or None}, dict(zip(axes, stored, strict=True))
            with writer() as tiff:
                for _ in range(1 + count):
                    sizes["Y"], sizes["X"] = pixels.shape[2:]
                    tiles = _tiles(pixels, sizes, order, side)
                    tiff.write(tiles, shape=tuple(sizes.values()), **coding, **options)
                    pixels = halved(pixels, str(way))
                    options = {"subfiletype": 1, "metadata": None if is_ome else said["metadata"]}

        with encoded(staged.folder, shape, dtype, save) as pixels:
            yield pixels
    else:
        rows = max(1, _STRIP_BYTES // (shape[3] * samples * dtype.itemsize))
        with writer() as tiff:
            offset, _ = tiff.write(
                shape=stored, rowsperstrip=rows, returnoffset=True, **coding, **said
            )
        file.flush()
        reserve(file, os.fstat(file.fileno()).st_size)
        array = in_file(file, offset, stored, dtype.newbyteorder("<"))
        yield stacked(array, axes.replace("S", "C"), order)
    if metadata.exif and stack is None:
        append_directories(file, metadata.exif)
