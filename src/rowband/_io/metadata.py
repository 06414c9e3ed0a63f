"""What a file says about its pixels, and how much of that holds for an image made from it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rowband._io.arrays import Array, Box, in_plane
from rowband._io.units import LENGTHS, converted
from rowband._io.volumes import Depth
from rowband.machine.errors import GeometryError

RGB = "red", "green", "blue"
SCAN_AXES = "zyx"  # as NIfTI and MGH store them
SCAN_FORMATS = "NIfTI", "MGH"
STACK_FORMATS = "TIFF", "OME-Zarr", *SCAN_FORMATS  # which hold any planes, channels and values
_ICC_SPACE = slice(16, 20)
_MICROSCOPIC_DPI = 10_000

# The fields that are empty or have a value for each channel, and that value where nothing is known.
PER_BAND: Mapping[str, Any] = {
    "names": None,
    "scales": 1.0,
    "offsets": 0.0,
    "units": None,
    "interpretations": None,
    "tints": None,
    "band_tags": {},
}


def valid_dpi(across: float, down: float) -> tuple[float, float] | None:
    return (across, down) if all(0 < value < math.inf for value in (across, down)) else None


def tiff_resolution(dpi: tuple[float, float]) -> tuple[float, float, int]:
    """With the code of its unit. Viewers of slides look for centimetres."""
    return (dpi[0] / 2.54, dpi[1] / 2.54, 3) if min(dpi) > _MICROSCOPIC_DPI else (*dpi, 2)


def spacing_of(dpi: tuple[float, float] | None) -> dict[str, tuple[float, str | None]]:
    """Rounded, so that 20,000 to the centimetre is just 0.5 µm."""
    steps = (float(f"{25_400 / count:.12g}") for count in dpi or ())
    return {axis: (step, "µm") for axis, step in zip("XY", steps, strict=False)}


@dataclass(frozen=True)
class Stack:
    """The named axes of a microscope's image or a scan. Its planes are the images of a batch."""

    axes: str = "YX"  # in the file's order, such as TZCYX; S is the samples of an RGB plane
    planes: Mapping[str, int] = field(default_factory=dict)  # the size of each axis but C, Y, X, S
    spacing: Mapping[str, tuple[float, str | None]] = field(default_factory=dict)  # with its unit
    origin: Mapping[str, float] = field(default_factory=dict)  # of the first pixel's centre
    format: str = "OME-TIFF"  # or TIFF, ImageJ, OME-Zarr 0.4 or OME-Zarr 0.5
    # The share of the origin that only comes of a changed pixel size. OME-TIFF and ImageJ give the
    # place of the first pixel's corner, which does not move by that.
    inset: Mapping[str, float] = field(default_factory=dict)
    imagej: Mapping[str, Any] = field(
        default_factory=dict
    )  # its display mode, frame rate and curve
    header: Any = None  # nibabel's, of the NIfTI or MGH file from whose first voxel `origin` counts
    voxel_order: str = SCAN_AXES  # which of that file's axes Z, Y and X stand for

    @property
    def depth_axis(self) -> str | None:
        """Z, or else the axis of pages that their file does not name."""
        return next((axis for axis in "ZQ" if axis in self.planes), None)

    @property
    def plane_axes(self) -> str:
        return "".join(self.planes)

    @property
    def dpi(self) -> tuple[float, float] | None:
        steps = [self.spacing.get(axis, (0, None)) for axis in "XY"]
        if not all(step and unit in LENGTHS for step, unit in steps):
            return None
        return valid_dpi(*(1 / converted(step, unit, "in") for step, unit in steps))

    def corner(self, axis: str) -> float:
        return self.origin.get(axis, 0.0) - self.inset.get(axis, 0.0)

    def at_plane(self, index: int) -> "Stack":
        places = np.unravel_index(index, tuple(self.planes.values())) if self.planes else ()
        origin = dict(self.origin)
        for axis, place in zip(self.planes, places, strict=True):
            if place and axis in self.spacing:
                origin[axis] = origin.get(axis, 0.0) + int(place) * self.spacing[axis][0]
        axes = "".join(axis for axis in self.axes if axis not in self.planes)
        return dataclasses.replace(self, axes=axes, planes={}, origin=origin)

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
        spacing, origin, inset = dict(self.spacing), dict(self.origin), dict(self.inset)
        axes, planes = (self.depth_axis or "Z", *"YX")[-len(size) :], dict(self.planes)
        for axis, start, length, count in zip(axes, box, box[len(size) :], size, strict=False):
            planes |= {axis: count} if axis in planes else {}
            step, unit = self.spacing.get(axis, (1.0, None))
            if axis in spacing:
                spacing[axis] = step * (length / count), unit
                if start or length != count:
                    shift = step * (length / count - 1) / 2
                    origin[axis] = origin.get(axis, 0.0) + step * start + shift
                    inset[axis] = inset.get(axis, 0.0) + shift
        return dataclasses.replace(self, planes=planes, spacing=spacing, origin=origin, inset=inset)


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
    interpretations: tuple[str | None, ...] = ()  # GDAL's, such as blue or nir; one per channel
    tints: tuple[tuple[int, ...] | None, ...] = ()  # the RGB in which each channel is shown
    band_tags: tuple[Mapping[str, str], ...] = ()  # such as each channel's wavelength
    palette: Sequence[Sequence[int]] = ()  # the RGB or RGBA, to 255, of each code in the pixels
    indexed: bool = False  # the pixels were looked up in a palette; band 1 alone gives its codes
    iptc: bytes | None = None  # IIM records
    texts: Mapping[str, str] = field(default_factory=dict)  # PNG's by keyword, and JPEG's Comment

    @property
    def is_scan(self) -> bool:
        return self.stack is not None and self.stack.header is not None

    def depth(self, count: int) -> Depth:
        """Among its `count` planes. Without named axes, they are one volume."""
        if self.stack is None:
            return Depth(count)
        if (axis := self.stack.depth_axis) is None:
            return Depth(1)
        size, *inner = list(self.stack.planes.values())[self.stack.plane_axes.index(axis) :]
        return Depth(size, math.prod(inner))

    def is_rgb(self, colours: int) -> bool:
        """Three colours are, unless they are said to be something else."""
        return colours == 3 and (self.interpretations[:3] == RGB or not any(self.interpretations))

    def colour_table(self, count: int) -> Array:
        """The palette as rows of RGBA, filled up to `count` with black."""
        rows = [(*entry, 255)[:4] for entry in self.palette]
        return np.array(rows + [(0, 0, 0, 255)] * (count - len(rows)), np.uint8)

    def icc_for(self, colours: int) -> bytes | None:
        """The profile, if it describes a picture with that many colours."""
        space = {1: b"GRAY", 3: b"RGB ", 4: b"CMYK"}.get(colours)
        return self.icc if self.icc and self.icc[_ICC_SPACE] == space else None

    def of_bands(self, bands: Sequence[int]) -> "Metadata":
        """With what is said of each band kept for these, counted from 0."""
        lists = {name: getattr(self, name) for name in PER_BAND}
        kept: Any = {name: each and tuple(each[i] for i in bands) for name, each in lists.items()}
        return dataclasses.replace(self, **kept)

    def moved(self, box: Box, size: Sequence[int]) -> "Metadata":
        """For an image or a volume of `size` that covers a box of this one."""
        stack, box, size = self.stack and self.stack.moved(box, size), in_plane(box), size[-2:]
        return dataclasses.replace(
            self,
            dpi=self.dpi and (self.dpi[0] * size[1] / box[3], self.dpi[1] * size[0] / box[2]),
            georeference=self.georeference and self.georeference.moved(box, size),
            stack=stack,
        )
