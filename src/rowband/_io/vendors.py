"""What the kinds of TIFF say of their pixels' size and place, and of their channels.

tifffile parses these descriptions or hands them over, but leaves their meaning to its caller.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any
from xml.etree import ElementTree

from rowband._io.image import warn
from rowband._io.metadata import PER_BAND, Metadata, spacing_of
from rowband._io.tiff_pages import pixels_per_unit
from rowband._io.units import converted, unit_symbol
from rowband.machine.errors import import_extra

# By name, fields of `Stack` and of `Metadata`.
_Fields = dict[str, Any]

OME_STEPS = {axis: f"PhysicalSize{axis}" for axis in "XYZ"} | {"T": "TimeIncrement"}
IMAGEJ_CURVE = ("cf", *(f"c{i}" for i in range(10)), "vunit", "zeroclip")
_IMAGEJ_DISPLAY = "mode", "fps", "loop"
_OME_NOT_TAGS = "ID", "Name", "Color", "SamplesPerPixel"


def _ome_origin(planes: list[ElementTree.Element], spacing: Mapping[str, Any]) -> dict[str, float]:
    """Where the planes agree; of Z, that of the first slice."""
    origin = {}
    for axis in set("XYZ") & set(spacing):
        key, unit = f"Position{axis}", spacing[axis][1]
        places = [
            converted(float(plane.attrib[key]), unit_symbol(plane.get(f"{key}Unit")), unit)
            for plane in planes
            if key in plane.attrib and (axis != "Z" or plane.get("TheZ") == "0")
        ]
        if places and (axis == "Z" or max(places) - min(places) <= spacing[axis][0]):
            origin[axis] = places[0]
    return origin


def _ome(tiff: Any, index: int) -> _Fields:
    every = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
    stored = [each for each in every if each.find("{*}TiffData") is not None]
    pixels = stored[index]
    spacing = {
        axis: (float(step), unit_symbol(pixels.get(f"{key}Unit", "s" if axis == "T" else "µm")))
        for axis, key in OME_STEPS.items()
        if (step := pixels.get(key))
    }
    # tifffile makes one series of Micro-Manager's several positions.
    has_one_place = tiff.series[index].kind == "ome" or len(stored) == 1
    channels = pixels.findall("{*}Channel")
    colours = (channel.get("Color") for channel in channels)
    return {
        "spacing": spacing,
        "origin": _ome_origin(pixels.findall("{*}Plane"), spacing) if has_one_place else {},
        "names": [channel.get("Name") for channel in channels],
        "tints": [rgba and tuple((int(rgba) % 2**32).to_bytes(4)[:3]) for rgba in colours],
        "band_tags": [{k: v for k, v in c.items() if k not in _OME_NOT_TAGS} for c in channels],
    }


def _imagej(tiff: Any, index: int) -> _Fields:
    said, page, spacing = tiff.imagej_metadata, tiff.pages.first, {}
    unit = said.get("unit") or {2: "in", 3: "cm"}.get(page.tags.valueof("ResolutionUnit"))
    if (density := pixels_per_unit(page)) and (unit or density != (1, 1)):
        spacing["X"] = 1 / density[0], unit_symbol(unit)
        spacing["Y"] = 1 / density[1], unit_symbol(said.get("yunit", unit))
    # ImageJ leaves out a spacing of 1.
    if "spacing" in said or (unit_symbol(said.get("unit")) and said.get("slices", 1) > 1):
        spacing["Z"] = abs(float(said.get("spacing", 1))), unit_symbol(said.get("zunit", unit))
    if "finterval" in said:
        spacing["T"] = float(said["finterval"]), unit_symbol(said.get("tunit", "s"))
    origin = {}
    for axis in "XYZ":
        if pixel := said.get(f"{axis.lower()}origin"):  # that lies at 0
            origin[axis] = -float(pixel) * spacing.setdefault(axis, (1.0, None))[0]
    count, labels, tables = said.get("channels", 1), said.get("Labels"), said.get("LUTs", [])
    tables = tables if isinstance(tables, list) else [tables]
    fields = {
        "spacing": spacing,
        "origin": origin,
        "imagej": {key: said[key] for key in (*_IMAGEJ_DISPLAY, *IMAGEJ_CURVE) if key in said},
        "tints": [tuple(table[:, -1].tolist()) for table in tables],
    }
    if isinstance(labels, list) and labels == labels[:count] * (len(labels) // count):
        fields["names"] = labels[:count]
    if "cf" in said:
        # The function 0 is a straight line. Another is kept for as long as these neutral ones are.
        offset, scale = (said.get("c0", 0), said.get("c1", 1)) if said["cf"] == 0 else (0, 1)
        values = {"scales": float(scale), "offsets": float(offset), "units": said.get("vunit")}
        fields |= {name: [value] * count for name, value in values.items()}
    return fields


def _micro_manager(tiff: Any, index: int) -> _Fields:
    summary = tiff.micromanager_metadata.get("Summary", {})
    steps = {"X": "PixelSize_um", "Y": "PixelSize_um", "Z": "z-step_um"}
    spacing = {a: (abs(float(summary[k])), "µm") for a, k in steps.items() if summary.get(k)}
    if summary.get("Interval_ms"):
        spacing["T"] = float(summary["Interval_ms"]), "ms"
    fields = _ome(tiff, index) if tiff.is_ome else {}
    names = fields.get("names", ())
    return fields | {
        "spacing": spacing | {a: s for a, s in fields.get("spacing", {}).items() if s[0]},
        "names": names if any(names) else summary.get("ChNames", ()),
    }


def _aperio(tiff: Any, index: int) -> _Fields:
    parse = import_extra("tifffile.tifffile", "tifffile", "a slide").svs_description_metadata
    step = None if index else parse(tiff.pages.first.description).get("MPP")
    step = float(str(step or 0).replace(",", "."))
    return {"spacing": dict.fromkeys("XY", (step, "µm"))} if step else {}


def _leica_images(tiff: Any) -> list[tuple[ElementTree.Element, ElementTree.Element | None]]:
    """For each series, the glass that it belongs to and the view of it that it has."""
    collections = ElementTree.fromstring(tiff.pages.first.description).findall("{*}collection")
    return [
        (glass, image.find("{*}view"))
        for glass in collections
        for image in glass.findall("{*}image")
        if image.find("{*}pixels/{*}dimension") is not None
    ]


def leica_scans(tiff: Any) -> list[int]:
    """The series other than the overview, which is the one that shows all of the glass."""
    return [
        index
        for index, (glass, view) in enumerate(_leica_images(tiff))
        if view is None or any(view.get(f"size{a}") != glass.get(f"size{a}") for a in "XY")
    ]


def _leica(tiff: Any, index: int) -> _Fields:
    view, page = _leica_images(tiff)[index][1], tiff.series[index].keyframe
    if view is None:
        return {}
    counts = {"X": page.imagewidth, "Y": page.imagelength}
    nanometres = {axis: float(view.attrib[f"size{axis}"]) / count for axis, count in counts.items()}
    return {"spacing": {axis: (step / 1000, "µm") for axis, step in nanometres.items()}}


def _philips(tiff: Any, index: int) -> _Fields:
    place = ".//*[@ObjectType='PixelDataRepresentation']/*[@Name='DICOM_PIXEL_SPACING']"
    text = "" if index else ElementTree.fromstring(tiff.philips_metadata).findtext(place, "")
    steps = zip("YX", text.replace('"', "").split(), strict=False)
    return {"spacing": {axis: (float(step) * 1000, "µm") for axis, step in steps}}


def _akoya(tiff: Any, index: int) -> _Fields:
    texts = [page.description for page in tiff.series[index]]
    pages = [ElementTree.fromstring(text) for text in texts if text]
    colours = (page.findtext("Color") for page in pages)
    return {
        "names": [page.findtext("Biomarker") or page.findtext("Name") for page in pages],
        "tints": [rgb and tuple(map(int, rgb.split(","))) for rgb in colours],
    }


def _zeiss(tiff: Any, index: int) -> _Fields:
    said = tiff.lsm_metadata
    spacing = {} if index else {axis: (said[f"VoxelSize{axis}"] * 1e6, "µm") for axis in "XYZ"}
    channels = said.get("ChannelColors") or {}
    return {
        "spacing": spacing | {"T": (said.get("TimeIntervall", 0), "s")},
        "names": channels.get("ColorNames", ()),
        "tints": [tuple(rgba[:3]) for rgba in channels.get("Colors", ())],
    }


def _metamorph(tiff: Any, index: int) -> _Fields:
    said = tiff.stk_metadata
    if not said.get("SpatialCalibration"):
        return {}
    unit = unit_symbol(said.get("CalibrationUnits"))
    steps = {"X": said["XCalibration"], "Y": said["YCalibration"], "Z": said["ZDistance"][0]}
    return {"spacing": {axis: (abs(float(step)), unit) for axis, step in steps.items()}}


_READERS: Mapping[str, Callable[[Any, int], _Fields]] = {
    "ome": _ome,
    "imagej": _imagej,
    "mmstack": _micro_manager,
    "ndtiff": _micro_manager,
    "svs": _aperio,
    "scn": _leica,
    "philips": _philips,
    "qpi": _akoya,
    "lsm": _zeiss,
    "stk": _metamorph,
}


def described(tiff: Any, index: int, metadata: Metadata, channels: int) -> Metadata:
    """With what the file says of a series. Where it says no more, the resolution tags hold."""
    assert metadata.stack is not None
    fields: _Fields = {}
    try:
        if read := _READERS.get(tiff.series[index].kind):
            fields = read(tiff, index)
    except (ElementTree.ParseError, ValueError, TypeError, LookupError) as error:
        warn(f"{tiff.filename}: its description is not understood, and is left out: {error}")
    steps = fields.get("spacing", spacing_of(metadata.dpi)).items()
    stack = dataclasses.replace(
        metadata.stack,
        spacing={axis: step for axis, step in steps if 0 < step[0] < math.inf},
        origin=fields.get("origin", {}),
        imagej=fields.get("imagej", {}),
    )
    lists: Any = {n: tuple(fields[n]) for n in PER_BAND if len(fields.get(n, ())) == channels}
    return dataclasses.replace(metadata, stack=stack, **lists)
