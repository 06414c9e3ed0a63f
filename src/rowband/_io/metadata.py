"""What a file says about its pixels, and how much of that holds for an image made from it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rowband._io.arrays import Box
from rowband.machine.errors import GeometryError

# OME-XML's symbols, by the names that OME-Zarr uses.
_UNITS = {
    "angstrom": "Å",
    "picometer": "pm",
    "nanometer": "nm",
    "micrometer": "µm",
    "millimeter": "mm",
    "centimeter": "cm",
    "meter": "m",
    "inch": "in",
    "nanosecond": "ns",
    "microsecond": "µs",
    "millisecond": "ms",
    "second": "s",
    "minute": "min",
    "hour": "h",
    "day": "d",
}
_IMAGEJ_UNITS = {"sec": "s", "msec": "ms", "hr": "h", "pixel": None, "pixels": None} | (
    dict.fromkeys(("um", "micron", "microns", "\\u00B5m", "\N{GREEK SMALL LETTER MU}m"), "µm")
)
_ICC_SPACE = slice(16, 20)
_PER_BAND = ("names", "scales", "offsets", "units")


def unit_symbol(name: str | None) -> str | None:
    return name and {**_UNITS, **_IMAGEJ_UNITS}.get(name, name)


def unit_name(symbol: str) -> str:
    return next((name for name, own in _UNITS.items() if own == symbol), symbol)


def valid_dpi(across: float, down: float) -> tuple[float, float] | None:
    return (across, down) if all(0 < value < math.inf for value in (across, down)) else None


@dataclass(frozen=True)
class Stack:
    """The named axes of a microscope's image. Its planes are the images of a batch."""

    axes: str = "YX"  # in the file's order, such as TZCYX; S is the samples of an RGB plane
    planes: Mapping[str, int] = field(default_factory=dict)  # the size of each axis but C, Y, X, S
    spacing: Mapping[str, tuple[float, str | None]] = field(default_factory=dict)  # with its unit
    origin: Mapping[str, float] = field(default_factory=dict)  # of the first pixel's centre
    format: str = "OME-TIFF"  # or ImageJ, OME-Zarr 0.4 or OME-Zarr 0.5

    @property
    def plane_axes(self) -> str:
        return "".join(self.planes)

    def layout(self, shape: Sequence[int], order: str | None = None) -> tuple[str, tuple[int, ...]]:
        """The axes and the shape in which an NCHW image is stored: in a format's order, if any."""
        axes, channels = self.axes, shape[1]
        if "S" in axes and (channels not in (3, 4) or "C" in axes or "S" not in (order or "S")):
            axes = axes.replace("S", "")
        if channels > 1 and not set(axes) & set("CS"):
            axes = axes.replace("Y", "CY")
        if unknown := set(axes) - set(order or axes):
            raise GeometryError(f"the format has no axis {min(unknown)}; write .ome.tif")
        axes = "".join(sorted(axes, key=(order or axes).index))
        sizes = {**self.planes, "C": channels, "S": channels, "Y": shape[2], "X": shape[3]}
        return axes, tuple(sizes[axis] for axis in axes)

    def moved(self, box: Box, size: Sequence[int]) -> "Stack":
        spacing, origin = dict(self.spacing), dict(self.origin)
        for axis, start, length, count in zip("YX", box[:2], box[2:], size, strict=True):
            step, unit = self.spacing.get(axis, (1.0, None))
            if axis in spacing:
                spacing[axis] = step * length / count, unit
            if axis in origin:
                origin[axis] += step * (start + (length / count - 1) / 2)
        return dataclasses.replace(self, spacing=spacing, origin=origin)


@dataclass(frozen=True)
class Georeference:
    """Where a map lies, in rasterio's types."""

    crs: Any = None
    transform: Any = None
    gcps: Sequence[Any] = ()
    rpcs: Any = None
    tags: Mapping[str, str] = field(default_factory=dict)
    has_world_file: bool = False

    @property
    def is_placed(self) -> bool:
        return self.transform is not None or bool(self.gcps) or self.rpcs is not None

    def moved(self, box: Box, size: Sequence[int]) -> "Georeference":
        top, left, down, across = *box[:2], size[0] / box[2], size[1] / box[3]
        transform, rpcs = self.transform, self.rpcs
        if transform is not None:
            a, b, c, d, e, f = transform[:6]
            c, f = c + a * left + b * top, f + d * left + e * top
            transform = type(transform)(a / across, b / down, c, d / across, e / down, f)
        gcps = [
            type(p)((p.row - top) * down, (p.col - left) * across, p.x, p.y, p.z, p.id, p.info)
            for p in self.gcps
        ]
        if rpcs is not None and (top, left, down, across) != (0, 0, 1, 1):
            # RPCs count from the centre of the first pixel, and all else from its corner.
            moved = {
                "line_off": (rpcs.line_off + 0.5 - top) * down - 0.5,
                "samp_off": (rpcs.samp_off + 0.5 - left) * across - 0.5,
                "line_scale": rpcs.line_scale * down,
                "samp_scale": rpcs.samp_scale * across,
            }
            rpcs = type(rpcs)(**rpcs.to_dict() | moved)
        return dataclasses.replace(self, transform=transform, gcps=gcps, rpcs=rpcs)


@dataclass(frozen=True)
class Metadata:
    white: float | None = None  # the value of white and of opaque, unless the type leaves it open
    has_alpha: bool = False  # as the last channel
    compressed: bool = False
    dpi: tuple[float, float] | None = None  # across, down
    icc: bytes | None = None
    exif: bytes | None = None
    xmp: bytes | None = None
    colour_chunks: Mapping[str, bytes] = field(default_factory=dict)  # PNG's gAMA, cICP and kin
    nodata: float | None = None
    masked: bool = False  # missing pixels are marked by a mask, and not only by their value
    names: tuple[str | None, ...] = ()  # this and the next three are empty, or have one per channel
    scales: tuple[float, ...] = ()
    offsets: tuple[float, ...] = ()
    units: tuple[str | None, ...] = ()
    georeference: Georeference | None = None
    stack: Stack | None = None

    def icc_for(self, colours: int) -> bytes | None:
        """The profile, if it describes a picture with that many colours."""
        space = {1: b"GRAY", 3: b"RGB ", 4: b"CMYK"}.get(colours)
        return self.icc if self.icc and self.icc[_ICC_SPACE] == space else None

    def of_bands(self, bands: Sequence[int]) -> "Metadata":
        """With what is said of each band kept for these, counted from 0."""
        lists = {name: getattr(self, name) for name in _PER_BAND}
        kept: Any = {name: each and tuple(each[i] for i in bands) for name, each in lists.items()}
        return dataclasses.replace(self, **kept)

    def moved(self, box: Box, size: Sequence[int]) -> "Metadata":
        """For an image of `size` that covers a box of this one."""
        return dataclasses.replace(
            self,
            dpi=self.dpi and (self.dpi[0] * size[1] / box[3], self.dpi[1] * size[0] / box[2]),
            georeference=self.georeference and self.georeference.moved(box, size),
            stack=self.stack and self.stack.moved(box, size),
        )
