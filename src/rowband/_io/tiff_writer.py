"""Writing a TIFF with tifffile: plain pages, OME-TIFF or an ImageJ hyperstack."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._io.arrays import ALL, Array, Lazy, stacked
from rowband._io.exif import append_directories, exif_tags
from rowband._io.image import DEFLATE_LEVEL, Encoding
from rowband._io.metadata import Metadata, Stack, tiff_resolution
from rowband._io.overviews import check_resampling, halved, level_count
from rowband._io.raw import in_file, reserve
from rowband._io.spools import Rows, encoded
from rowband._io.staging import Staged
from rowband._io.tiff_pages import ICC_TAG, IPTC_TAG, XMP_TAG
from rowband._io.units import LENGTHS, TIMES, imagej_unit
from rowband._io.vendors import IMAGEJ_CURVE, OME_STEPS
from rowband.machine.errors import GeometryError, import_extra

_STRIP_BYTES = 256 << 10
_BATCH_BYTES = 4 << 20  # of tiles that are fetched and compressed together

# Compression can enlarge noise, and a classic TIFF ends at 4 GiB.
_LARGEST_CLASSIC_BYTES = {False: 2**32 - 2**25, True: 2**31}


def _plain_options(metadata: Metadata) -> dict[str, Any]:
    tags = exif_tags(metadata.exif) if metadata.exif else []
    for code, kind, data in (XMP_TAG, 1, metadata.xmp), (IPTC_TAG, 7, metadata.iptc):
        tags += [(code, kind, len(data), data, True)] if data else []
    return {"extratags": tags, "metadata": None}


def _ome_unit(axis: str, unit: str | None) -> str | None:
    """None for a time in no known unit, which OME cannot give."""
    if axis == "T":
        return unit if unit in TIMES else None
    return unit if unit in LENGTHS else "pixel"


def _ome_planes(axes: str, shape: tuple[int, ...], stack: Stack) -> dict[str, Any]:
    outer = shape[: axes.index("Y")]
    said: dict[str, Any] = {}
    for axis in set("XYZ") & set(stack.origin) & set(stack.spacing):
        step, unit = stack.spacing[axis]
        slices = np.indices(outer)[axes.index("Z")] if axis == "Z" and "Z" in axes else 0
        places = np.broadcast_to(stack.corner(axis) + step * slices, outer).ravel().tolist()
        said[f"Position{axis}"] = places
        said[f"Position{axis}Unit"] = [_ome_unit(axis, unit)] * len(places)
    return said


def _ome_options(
    axes: str, shape: tuple[int, ...], metadata: Metadata, stack: Stack
) -> dict[str, Any]:
    said: dict[str, Any] = {"axes": axes, "Plane": _ome_planes(axes, shape, stack)}
    for axis, key in OME_STEPS.items():
        step, unit = stack.spacing.get(axis, (1.0, None))
        if (step != 1 or unit) and (unit := _ome_unit(axis, unit)):
            said |= {key: step, f"{key}Unit": unit}
    if "S" not in axes:
        channels: list[dict[str, Any]] = [
            {} for _ in range(shape[axes.find("C")] if "C" in axes else 1)
        ]
        for channel, tags in zip(channels, metadata.band_tags, strict=False):
            channel |= tags
        for channel, name in zip(channels, metadata.names, strict=False):
            channel["Name"] = name
        for channel, tint in zip(channels, metadata.tints, strict=False):
            channel["Color"] = tint and int.from_bytes([*tint, 255], signed=True)
        said["Channel"] = channels
    return {"metadata": said}


def _imagej_values(metadata: Metadata, stack: Stack) -> dict[str, Any]:
    """Its one calibration of the values holds for all channels."""
    lines = set(zip(metadata.offsets, metadata.scales, strict=False))
    curve = {key: stack.imagej[key] for key in IMAGEJ_CURVE if key in stack.imagej}
    if len(lines) != 1 or (lines == {(0, 1)} and not curve):
        return {}
    if curve.get("cf"):
        return curve
    unit = next(iter(metadata.units), None) or "Gray Value"
    return curve | dict(zip(("cf", "c0", "c1", "vunit"), (0, *lines.pop(), unit), strict=True))


def _imagej_options(axes: str, images: int, metadata: Metadata, stack: Stack) -> dict[str, Any]:
    said = {key: value for key, value in stack.imagej.items() if key not in IMAGEJ_CURVE}
    said |= {"axes": axes, **_imagej_values(metadata, stack)}
    for axis, key in ("X", None), ("Y", None), ("Z", "spacing"), ("T", "finterval"):
        if axis in stack.spacing:
            step, unit = stack.spacing[axis]
            said |= {key: step} if key else {}
            # It names a unit for an axis only if that is not the unit of X.
            if unit and (unit := imagej_unit(unit)) != said.get("unit"):
                said["unit" if axis == "X" else f"{axis.lower()}unit"] = unit
            if axis != "T" and stack.corner(axis):
                said[f"{axis.lower()}origin"] = -stack.corner(axis) / step
    if "S" not in axes and all(metadata.names or [None]):
        said["Labels"] = list(metadata.names) * images
    if "C" in axes and all(metadata.tints or [None]):
        ramps = (np.outer(tint or (), np.arange(256)) // 255 for tint in metadata.tints)
        said["LUTs"] = [ramp.astype(np.uint8) for ramp in ramps]
    steps = [stack.spacing.get(axis, (1.0, None))[0] for axis in "XY"]
    return {"metadata": said, "resolution": [1 / step for step in steps], "resolutionunit": None}


def _described(
    shape: tuple[int, ...], dtype: np.dtype[Any], metadata: Metadata
) -> tuple[str, tuple[int, ...], dict[str, Any]]:
    """The axes and the shape in which an NCHW image is stored, and its description."""
    (images, channels, height, width), stack = shape, metadata.stack
    if stack is None:
        axes = "I" * (images > 1) + "YX" + "S" * (channels > 1)
        stored = tuple({"I": images, "Y": height, "X": width, "S": channels}[a] for a in axes)
        return axes, stored, _plain_options(metadata)
    if stack.format == "TIFF":
        own = stack.axes if channels > 1 else stack.axes.replace("C", "")
        axes, stored = dataclasses.replace(stack, axes=own).layout(shape)
        options = _plain_options(dataclasses.replace(metadata, exif=None))
        samples = axes[:-1] + "S" if axes.endswith("C") else axes
        return samples, stored, options | {"metadata": {"axes": axes}}
    is_imagej = stack.format == "ImageJ"
    is_rgb = channels - metadata.has_alpha == 3 and (dtype == np.uint8 or not is_imagej)
    if stack.axes.endswith("C") or (stack.axes.endswith("S") and not is_rgb):
        stack = dataclasses.replace(stack, axes=stack.axes[:-1])
    if not is_imagej:
        axes, stored = stack.layout(shape)
        return axes, stored, _ome_options(axes, stored, metadata, stack)
    axes, stored = stack.layout(shape, "TZCYXS")
    return axes, stored, _imagej_options(axes, images, metadata, stack)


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


def _tiles(
    pixels: Any, axes: str, shape: tuple[int, ...], order: str, side: int
) -> Iterator[Array]:
    """In the order of the file. `order` is that in which the planes' axes count the images."""
    sizes, outer = dict(zip(axes, shape, strict=True)), axes[: axes.index("Y")]
    height, width = pixels.shape[2:]
    run = max(_BATCH_BYTES // (side * side * pixels.shape[1] * pixels.dtype.itemsize), 1) * side
    for place in np.ndindex(shape[: len(outer)]):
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
    axes, stored, said = _described(shape, dtype, metadata)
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
            options = said | {"subifds": count or None}
            with writer() as tiff:
                for _ in range(1 + count):
                    sizes = dict(zip(axes, stored, strict=True))
                    sizes["Y"], sizes["X"] = pixels.shape[2:]
                    own = tuple(sizes.values())
                    tiff.write(
                        _tiles(pixels, axes, own, order, side), shape=own, **coding, **options
                    )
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
