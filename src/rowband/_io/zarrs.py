"""zarr arrays, and OME-Zarr images of versions 0.4 and 0.5."""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rowband._io.arrays import Array, Lazy, Window, blocks, chunks_of, stacked
from rowband._io.choice import Choice, pick
from rowband._io.image import Encoding, Raster, decoding, full_scale
from rowband._io.metadata import Metadata, Stack
from rowband._io.overviews import check_resampling, halved, level_count
from rowband._io.units import LENGTHS, TIMES, unit_name, unit_symbol
from rowband.machine.errors import FormatError, UnsupportedError, import_extra

CHUNK_SIDE = 512
_AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}


def is_zarr(path: str) -> bool:
    return any(os.path.exists(os.path.join(path, n)) for n in ("zarr.json", ".zarray", ".zgroup"))


def _open(path: str) -> Any:
    # Absolute, since a cluster's workers have their own working folders.
    return import_extra("zarr", "zarr", f"opening {path}").open(os.path.abspath(path), mode="r")


def _ome(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def is_one_image(path: str) -> bool:
    """Whether a folder holds an array, or an OME-Zarr image and nothing else."""
    if not is_zarr(path):
        return False
    with decoding(path):
        node = _open(path)
        if hasattr(node, "shape"):
            return True
        levels = {d["path"] for each in _ome(node).get("multiscales", ()) for d in each["datasets"]}
        return bool(levels) and set(node.keys()) <= levels


def _await(coroutine: Any) -> Any:
    """On a loop of its own, which has ended when this returns.

    On zarr's shared loop the other chunks go on after one has failed: they print their errors,
    and write into a folder that has been removed.
    """

    def run() -> Any:
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(lambda *_: None)
            return runner.run(coroutine)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _lazy(array: Any, path: str) -> Lazy:
    def read(window: Window) -> Array:
        with decoding(path):
            return np.asarray(_await(array.async_array.getitem(window)))

    def write(window: Window, values: Array) -> None:
        _await(array.async_array.setitem(window, values))

    return Lazy(array.shape, array.dtype, read, write, array.chunks)


def _placement(count: int, *owners: Any) -> tuple[Array, Array | None]:
    """The scale and the translation of each axis, after each owner's transformations in turn."""
    scale, shift, shifted = np.ones(count), np.zeros(count), False
    for step in (step for owner in owners for step in owner.get("coordinateTransformations", ())):
        factor, shifted = step.get("scale", 1), shifted or "translation" in step
        scale, shift = scale * factor, shift * factor + step.get("translation", 0)
    return scale, shift if shifted else None


def _open_ome(group: Any, path: str, level: int) -> Raster:
    ome = _ome(group)
    pyramid = ome["multiscales"][0]
    described = [a if isinstance(a, dict) else {"name": a} for a in pyramid.get("axes", "tczyx")]
    kinds = {"time": "T", "channel": "C"}
    names = [kinds.get(axis.get("type", ""), axis["name"].upper()) for axis in described]
    if not set("YX") <= set(names) <= set(_AXIS_TYPES) or len(set(names)) < len(names):
        raise UnsupportedError(f"{path} has the axes {names}; only T, C, Z, Y and X are known")
    dataset = pick(pyramid["datasets"], level, "level", path)
    array = _lazy(group[dataset["path"]], path)
    scale, shift = _placement(len(names), dataset, pyramid)
    stack = Stack(
        "".join(names),
        {axis: size for axis, size in zip(names, array.shape, strict=True) if axis in "TZ"},
        {
            name: (float(step), unit_symbol(axis.get("unit")))
            for name, step, axis in zip(names, scale, described, strict=True)
            if name != "C" and (step != 1 or "unit" in axis or name in "YX")
        },
        {} if shift is None else dict(zip(names, shift.tolist(), strict=True)),
        "OME-Zarr 0.5" if "ome" in group.attrs else "OME-Zarr 0.4",
    )
    pixels, channels = stacked(array, stack.axes), ome.get("omero", {}).get("channels", ())
    channels = channels if len(channels) == pixels.shape[1] else ()
    colours = (re.fullmatch("#?([0-9a-fA-F]{6})", str(each.get("color"))) for each in channels)
    metadata = Metadata(
        full_scale(array.dtype),
        compressed=True,
        names=tuple(channel.get("label") for channel in channels),
        tints=tuple(found and tuple(bytes.fromhex(found[1])) for found in colours),
        stack=stack,
    )
    return Raster(pixels, metadata)


def open_zarr(path: str, choice: Choice) -> Raster | Lazy:
    node = _open(path)
    if hasattr(node, "shape"):
        return _lazy(node, path)
    if "bioformats2raw.layout" in _ome(node) and "0" in node:
        numbers = sorted(filter(str.isdecimal, node.keys()), key=int)
        node = node[choice.pick_series(numbers, path)]
    else:
        choice.pick_series([node], path)
    if "multiscales" not in _ome(node):
        raise FormatError(
            f"{path} is a zarr group with {sorted(node.keys())}; name one image, as {path}/NAME"
        )
    return choice.pick_planes(_open_ome(node, path, choice.level), path)


def _chunks(shape: Sequence[int], axes: str, tile: int | None) -> tuple[int, ...]:
    """A `tile` of 0 gives strips, of a power of two of rows and about a square chunk's size."""
    sides = dict.fromkeys("HWYX", tile or CHUNK_SIDE) | dict.fromkeys("NTZD", 1)
    if tile == 0:
        width = max(shape[axes.replace("X", "W").index("W")], 1)
        rows = 1 << max((CHUNK_SIDE**2 // width).bit_length() - 1, 0)
        sides |= dict.fromkeys("HY", rows) | dict.fromkeys("WX", width)
    return tuple(max(min(n, sides.get(axis, n)), 1) for axis, n in zip(axes, shape, strict=True))


def has_strips(array: Any, axes: str) -> bool:
    """Whether it is stored in wide strips, which a row of square chunks would have to hold."""
    rows, columns = (chunks_of(array)[axes.index(axis)] for axis in "HW")
    return rows < CHUNK_SIDE < columns == array.shape[axes.index("W")]


def create_zarr(
    path: str, shape: tuple[int, ...], dtype: np.dtype[Any], axes: str | None, tile: int | None
) -> Lazy:
    zarr = import_extra("zarr", "zarr", "writing .zarr")
    chunks = _chunks(shape, axes, tile) if axes else "auto"
    return _lazy(zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks), path)


def _level(stack: Stack, axes: str, level: int) -> dict[str, Any]:
    if level:
        stack = stack.moved((0, 0, 1 << level, 1 << level), (1, 1))
    placement = [{"type": "scale", "scale": [stack.spacing.get(a, (1.0,))[0] for a in axes]}]
    if stack.origin:
        shift = [stack.origin.get(axis, 0.0) for axis in axes]
        placement.append({"type": "translation", "translation": shift})
    return {"path": str(level), "coordinateTransformations": placement}


def _shown(metadata: Metadata, count: int) -> Iterator[dict[str, Any]]:
    white, nothing = metadata.white or 1, [None] * count
    for name, tint in zip(metadata.names or nothing, metadata.tints or nothing, strict=True):
        yield {
            "label": name or "",
            "color": bytes(tint or (255, 255, 255)).hex().upper(),
            "window": {"min": 0, "max": white, "start": 0, "end": white},
        }


@contextlib.contextmanager
def create_ome_zarr(
    path: str, shape: tuple[int, ...], dtype: np.dtype[Any], metadata: Metadata, encoding: Encoding
) -> Iterator[Lazy]:
    zarr, stack = import_extra("zarr", "zarr", "writing OME-Zarr"), metadata.stack
    assert stack is not None
    check_resampling(way := encoding.overviews)
    axes, _ = stack.layout(shape, "TCZYX")
    described = [{"name": axis.lower(), "type": _AXIS_TYPES[axis]} for axis in axes]
    for axis, entry in zip(axes, described, strict=True):
        unit = stack.spacing.get(axis, (1.0, None))[1]
        is_own = stack.format.startswith("OME-Zarr") or unit in LENGTHS | TIMES
        entry |= {"unit": unit_name(unit)} if unit and is_own else {}
    levels = range(1 + level_count(shape) if way else 1)
    pyramid = {
        "name": "image",
        "axes": described,
        "datasets": [_level(stack, axes, level) for level in levels],
    }
    ome: dict[str, Any] = {"multiscales": [pyramid]}
    if any(metadata.names) or any(metadata.tints):
        ome["omero"] = {"channels": list(_shown(metadata, shape[1]))}
    settings: dict[str, Any]
    if stack.format == "OME-Zarr 0.5":
        group = zarr.create_group(path, attributes={"ome": {"version": "0.5", **ome}})
        settings = {"dimension_names": list(axes.lower())}
    else:
        pyramid["version"] = "0.4"
        group = zarr.create_group(path, zarr_format=2, attributes=ome)
        settings = {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "fill_value": 0}

    def create(level: int, shape: Sequence[int]) -> Lazy:
        sizes = stack.layout(shape, "TCZYX")[1]
        chunks = _chunks(sizes, axes, encoding.tile)
        array = group.create_array(str(level), shape=sizes, dtype=dtype, chunks=chunks, **settings)
        return stacked(_lazy(array, path), axes, stack.plane_axes)

    yield (pixels := create(0, shape))
    for level in levels[1:]:
        smaller = halved(pixels, str(way))
        pixels = create(level, smaller.shape)
        for block in blocks(pixels):
            pixels[block] = smaller[block]
