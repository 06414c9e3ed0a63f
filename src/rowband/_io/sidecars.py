"""The files that GDAL reads beside an image, and the text of those that a result needs."""

import os
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from rowband._io.metadata import Georeference, Metadata
from rowband.machine.documents import identity

_APPENDED = ".aux.xml", ".ovr", ".msk"


def _world_files(path: str) -> list[str]:
    """The usual name comes first: .tfw for .tif, and .pgw for .png."""
    stem, suffix = os.path.splitext(path)
    return [stem + own.lower() for own in (suffix[:2] + suffix[-1:] + "w", suffix + "w", ".wld")]


def _existing(names: list[str]) -> list[str]:
    spellings = ((stem + end, stem + end.upper()) for stem, end in map(os.path.splitext, names))
    found = dict[object, str]()  # where case makes no difference, each would be found twice
    for name in (name for pair in spellings for name in pair if os.path.exists(name)):
        found.setdefault(identity(name), name)
    return list(found.values())


def has_world_file(path: str) -> bool:
    return bool(_existing(_world_files(path)))


def _is_georeferencing(path: str) -> bool:
    """MapInfo's and ERDAS's, whose suffixes other programs use too."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(16).lower().startswith((b"!table", b"ehfa_header_tag"))


def found_beside(path: str) -> list[str]:
    stem = os.path.splitext(path)[0]
    rpcs = [stem + end for end in (".rpb", "_rpc.txt", "_RPC.txt")]
    others = filter(_is_georeferencing, _existing([f"{stem}.tab", f"{stem}.aux"]))
    return [*_existing([*_world_files(path), *(path + end for end in _APPENDED), *rpcs]), *others]


def sidecar_paths(path: str) -> list[str]:
    """Those that writing an image may write or remove."""
    return [_world_files(path)[0], *(path + end for end in _APPENDED)]


def _auxiliary(metadata: Metadata, place: Georeference, channels: int) -> str:
    """GDAL's .aux.xml, which holds what a format has no place for."""
    root = ElementTree.Element("PAMDataset")

    def add(parent: ElementTree.Element, tag: str, value: object = None, **keys: object) -> Any:
        child = ElementTree.SubElement(parent, tag, {key: str(v) for key, v in keys.items()})
        child.text = None if value is None else str(value)
        return child

    def add_tags(parent: ElementTree.Element, tags: Mapping[str, str], **keys: object) -> None:
        if tags:
            items = add(parent, "Metadata", **keys)
            for key, value in tags.items():
                add(items, "MDI", value, key=key)

    wkt = place.crs.to_wkt() if place.crs else ""
    if place.gcps:
        points = add(root, "GCPList", Projection=wkt)
        for p in place.gcps:
            add(points, "GCP", Id=p.id, Pixel=p.col, Line=p.row, X=p.x, Y=p.y, Z=p.z or 0)
    elif wkt:
        add(root, "SRS", wkt)
    if place.transform is not None:
        add(root, "GeoTransform", ", ".join(map(repr, place.transform.to_gdal())))
    if place.rpcs is not None:
        add_tags(root, place.rpcs.to_gdal(), domain="RPC")
    add_tags(root, place.tags)
    lists = {"Description": metadata.names, "Scale": metadata.scales, "Offset": metadata.offsets}
    lists |= {"UnitType": metadata.units, "NoDataValue": (metadata.nodata,) * channels}
    for index in range(channels):
        band = add(root, "PAMRasterBand", band=index + 1)
        for tag, values in lists.items():
            if values and values[index] is not None:
                add(band, tag, values[index])
        add_tags(band, metadata.band_tags[index] if metadata.band_tags else {})
    return ElementTree.tostring(root, "unicode")


def sidecar_texts(
    path: str, metadata: Metadata, channels: int, embedded: bool
) -> dict[str, str | None]:
    """The text of each file beside an image. None marks one that would describe an older image."""
    world_file, place = _world_files(path)[0], metadata.georeference
    texts: dict[str, str | None] = dict.fromkeys(sidecar_paths(path))
    if place and not embedded:
        texts[f"{path}.aux.xml"] = _auxiliary(metadata, place, channels)
    wanted = place and (place.has_world_file or not embedded or os.path.exists(world_file))
    if place and place.transform is not None and wanted:
        a, b, c, d, e, f = place.transform[:6]
        # A world file gives the centre of the first pixel.
        lines = a, d, b, e, c + (a + b) / 2, f + (d + e) / 2
        texts[world_file] = "".join(f"{line!r}\n" for line in lines)
    return texts
