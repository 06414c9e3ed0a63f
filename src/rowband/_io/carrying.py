"""What a new image keeps of the one that it is made from, and what its format cannot hold."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

from rowband._io.arrays import Box, Lazy, in_plane, nearest
from rowband._io.exif import for_tiff, has_directories, with_texts
from rowband._io.image import Encoding, Image, Raster, full_scale, warn
from rowband._io.metadata import (
    PER_BAND,
    SCAN_FORMATS,
    STACK_FORMATS,
    Georeference,
    Metadata,
    Stack,
    spacing_of,
)
from rowband._io.missing import can_hold
from rowband._io.photo_writer import LARGEST_JPEG_DPI
from rowband._io.volumes import as_planes
from rowband.machine.errors import GeometryError

# Up to this, a resolution is what programs assume of a screen, and nothing that was measured.
_SCREEN_DPI = 100


def _as_stack(metadata: Metadata, shape: tuple[int, ...], path: str, kind: str) -> Metadata:
    """In the axes and with the pixel size that the OME formats ask for, if it is to be of those."""
    stack = metadata.stack
    is_named_ome = kind == "TIFF" and os.path.splitext(path.lower())[0].endswith(".ome")
    if stack is None and (is_named_ome or kind in ("OME-Zarr", *SCAN_FORMATS)):
        axes = "Z" * (shape[0] > 1) + "YX" + "S" * (shape[1] - metadata.has_alpha == 3)
        spacing = spacing_of(metadata.dpi) if max(metadata.dpi or [0]) > _SCREEN_DPI else {}
        stack = Stack(axes, {"Z": shape[0]} if shape[0] > 1 else {}, spacing)
    if stack and kind == "OME-Zarr":
        spacing = {"Y": (1.0, None), "X": (1.0, None), **stack.spacing}
        stack = dataclasses.replace(stack, spacing=spacing)
    elif stack and (is_named_ome or stack.format.startswith("OME-Zarr")):
        stack = dataclasses.replace(stack, format="OME-TIFF")
    return dataclasses.replace(metadata, stack=stack)


def _restacked(metadata: Metadata, count: int, size: Sequence[int]) -> Metadata:
    """With axes for `count` planes in images of that size, if its own are for others."""
    depth = size[0] if len(size) == 3 else count
    stack, planes = metadata.stack, {"T": count // depth} if count > depth else {}
    is_kept = math.prod(stack.planes.values()) == count if stack else not planes
    if is_kept and (len(size) == 2 or metadata.depth(count).size == depth):
        return metadata
    axes, planes = "".join(planes) + "ZYX", planes | {"Z": depth}
    stack = dataclasses.replace(stack or Stack(format="TIFF"), axes=axes, planes=planes)
    return dataclasses.replace(metadata, stack=stack)


def carried(
    like: Image | None, form: Lazy, size: Sequence[int], box: Box | None, path: str, kind: str
) -> Raster:
    """What still holds of `like` for planes of that NCHW form, with its mask at the new size.

    `size` has three sides if the planes are those of volumes.
    """
    shape, dtype = form.shape, form.dtype
    own: dict[str, Any] = {"white": full_scale(dtype), "indexed": False}
    if kind not in STACK_FORMATS:
        own["has_alpha"] = shape[1] in (2, 4)
    if like is None or like.metadata is None:
        return Raster(None, _restacked(Metadata(**own), shape[0], size))
    count, channels, *sides = like.planes.shape
    whole = (like.metadata.depth(count).size, *sides)[-len(size) :]
    box, mask = box or (*[0] * len(size), *whole), None
    metadata = _restacked(
        _as_stack(like.metadata, shape, path, kind).moved(box, size), shape[0], size
    )
    if shape[1] != channels:
        metadata, own = metadata.of_bands(()), {"has_alpha": False, **own}
    elif dtype != like.dtype and dtype.kind != "f":
        own |= {"scales": (), "offsets": (), "units": ()}
    if (shape[1], dtype) != (channels, like.dtype):
        own["palette"] = ()
    if shape[0] == count and like.mask is not None:
        mask = nearest(as_planes(like.mask, like.axes), shape[2:], in_plane(box))
    if metadata.nodata is not None and not can_hold(dtype, metadata.nodata):
        own |= {"nodata": None, "masked": True}
    return Raster(None, dataclasses.replace(metadata, **own), mask)


def _check_bands(metadata: Metadata, channels: int) -> None:
    for name in PER_BAND:
        if len(values := getattr(metadata, name)) not in (0, channels):
            raise GeometryError(f"{name} has {len(values)} values, for {channels} channels")
    for entry in metadata.palette:
        if len(entry) not in (3, 4) or not all(0 <= level <= 255 for level in entry):
            raise GeometryError(f"the palette has {entry}, which is not RGB or RGBA from 0 to 255")


def _palette(metadata: Metadata, form: Lazy, kind: str, encoding: Encoding) -> Any:
    """Where the format has one for such pixels."""
    is_imagej = metadata.stack and metadata.stack.format == "ImageJ"
    is_exact = kind == "PNG" or (kind == "TIFF" and encoding.compression != "jpeg")
    types = "B" if kind == "PNG" or is_imagej else "BH"
    if not is_exact or form.shape[1] > 1 or form.dtype.char not in types:
        return ()
    return tuple(tuple(map(int, entry)) for entry in metadata.palette[: 256**form.dtype.itemsize])


def fitted(result: Raster, form: Lazy, path: str, kind: str, encoding: Encoding) -> Metadata:
    """In the form that the format's writer takes."""
    metadata, channels = _as_stack(result.metadata, form.shape, path, kind), form.shape[1]
    _check_bands(metadata, channels)
    palette, exif = _palette(metadata, form, kind, encoding), metadata.exif
    if kind != "PNG":
        exif = with_texts(exif, metadata.texts, _exif_keywords(metadata, kind), path)
    # Lossy coding does not keep the no-data value exactly, so a mask must mark those pixels.
    smears = kind in ("JPEG", "WebP", "AVIF") or (kind, encoding.compression) == ("TIFF", "jpeg")
    return dataclasses.replace(
        metadata,
        dpi=(metadata.stack and metadata.stack.dpi) or metadata.dpi,
        icc=None if palette else metadata.icc_for(channels - metadata.has_alpha),
        exif=for_tiff(exif, path) if kind == "TIFF" else exif,
        masked=(metadata.masked or smears) and result.mask is not None,
        georeference=metadata.georeference or (None if metadata.nodata is None else Georeference()),
        palette=palette,
    )


def _exif_keywords(metadata: Metadata, kind: str) -> dict[str, int]:
    """The tag for each text that EXIF can hold. Of the other formats, only JPEG has a comment."""
    caption = "Description" if kind == "JPEG" or "Description" in metadata.texts else "Comment"
    return {caption: 270, "Author": 315, "Copyright": 33432}


def _lost_texts(metadata: Metadata, kind: str, is_stack: bool) -> list[str]:
    kept = [] if is_stack else [*_exif_keywords(metadata, kind), *["Comment"] * (kind == "JPEG")]
    # What programs note for themselves is not missed.
    own = "Software", "Creation Time", "date:", "exif:", "icc:", "png:"
    lost = [key for key in metadata.texts if key not in kept and not key.startswith(own)]
    return [] if kind == "PNG" else lost


def warn_of_losses(path: str, kind: str, metadata: Metadata, by_gdal: bool) -> None:
    # Of PNG's colour chunks, only these two say more than that the picture is about sRGB.
    chunks, stack, place = metadata.colour_chunks, metadata.stack, metadata.georeference
    gamma = int.from_bytes(chunks.get("gAMA", b"")) or 45455
    colour = chunks.get("cICP", b"\1\15")[:2] != b"\1\15" or abs(gamma - 45455) > 1000
    holds_stacks = kind in STACK_FORMATS
    largest_dpi = {"PNG": math.inf, "JPEG": LARGEST_JPEG_DPI}.get(kind, 0)
    keeps_size = holds_stacks or (metadata.dpi and max(metadata.dpi) <= largest_dpi)
    has_size = stack and any(unit for _, unit in stack.spacing.values())
    is_stack = holds_stacks and stack is not None
    texts = _lost_texts(metadata, kind, is_stack)
    lost = {
        f"the text {', '.join(texts)}": texts,
        "the IPTC captions": metadata.iptc and (by_gdal or is_stack or kind in ("WebP", "AVIF")),
        "the gamma or cICP colour space": colour and kind != "PNG" and not metadata.icc,
        "the mask of missing data": metadata.masked and not by_gdal,
        "the camera's EXIF": by_gdal and metadata.exif and has_directories(metadata.exif),
        "the georeferencing": kind in ("OME-Zarr", *SCAN_FORMATS) and place and place.is_placed,
        "the affine": metadata.is_scan and kind not in SCAN_FORMATS,
        "the microscope's pixel size": has_size and not keeps_size,
    }
    for what in filter(lost.get, lost):
        warn(f"{path} cannot hold {what} of its source")
