"""What a written TIFF says of its axes, scale and channels: plainly, as OME or as ImageJ."""

import dataclasses
import itertools
import json
from typing import Any

import numpy as np

from rowband._io.exif import exif_tags
from rowband._io.metadata import Metadata, Stack
from rowband._io.tiff_pages import IPTC_TAG, XMP_TAG
from rowband._io.units import LENGTHS, TIMES, imagej_unit
from rowband._io.vendors import IMAGEJ_CURVE, OME_STEPS
from rowband.machine.errors import GeometryError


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


def _ome_order(axes: str) -> str:
    """OME has three axes of planes. Each may have one further axis folded in, right after it."""
    outer, inner = axes[: axes.index("Y")], axes[axes.index("Y") :]
    own, further = [a for a in outer if a in "TZC"], [a for a in outer if a not in "TZC"]
    if len(further) > 3:
        raise GeometryError(f"OME-TIFF cannot hold the axes {axes}; write .npy")
    if len(outer) <= 3 and len(further) <= 1:
        return axes
    return "".join(map("".join, itertools.zip_longest(own, further, fillvalue=""))) + inner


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


def described(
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
        options = _plain_options(dataclasses.replace(metadata, exif=None, iptc=None))
        samples = axes[:-1] + "S" if axes.endswith("C") else axes
        if stored[-1] == 1:  # given the metadata, tifffile would drop that axis from its pages
            return (
                axes,
                stored,
                options | {"description": json.dumps({"shape": stored, "axes": axes})},
            )
        return samples, stored, options | {"metadata": {"axes": axes}}
    is_imagej = stack.format == "ImageJ"
    is_rgb = channels - metadata.has_alpha == 3 and (dtype == np.uint8 or not is_imagej)
    if stack.axes.endswith("C") or (stack.axes.endswith("S") and not is_rgb):
        stack = dataclasses.replace(stack, axes=stack.axes[:-1])
    if not is_imagej:
        axes, stored = stack.layout(shape, _ome_order(stack.layout(shape)[0]))
        return axes, stored, _ome_options(axes, stored, metadata, stack)
    axes, stored = stack.layout(shape, "TZCYXS")
    return axes, stored, _imagej_options(axes, images, metadata, stack)
