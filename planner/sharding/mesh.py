"""Meshes, mappings and the names of splits: the words that threads and workers share."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Pair

Box: TypeAlias = tuple[Pair, ...]  # [start, stop) along each axis of an array

WHOLE = -1
IMAGE_AXES = ("batch", "channels", "rows", "columns")

_MOST_WORKERS = 1 << 16


def integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise GeometryError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)


def integers(values: Any, name: str) -> list[int]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise GeometryError(f"{name} must be a sequence of whole numbers, not {values!r}")
    return [integer(value, f"each entry of {name}={values!r}") for value in values]


def checked_mesh(mesh: Any) -> tuple[int, ...]:
    """A number of workers is a mesh of one dimension."""
    shape = integers(mesh, "mesh") if isinstance(mesh, Iterable) else [integer(mesh, "mesh")]
    if not shape or min(shape) < 1:
        raise GeometryError(f"mesh={mesh!r} must have one or more sizes, each at least 1")
    if math.prod(shape) > _MOST_WORKERS:
        raise GeometryError(f"mesh={mesh!r} must have at most {_MOST_WORKERS:,} workers")
    return tuple(shape)


def checked_shape(shape: Any, name: str) -> tuple[int, ...]:
    sizes = tuple(integers(shape, name))
    if min(sizes, default=0) < 0:
        raise GeometryError(f"{name}={list(sizes)} has a negative size")
    return sizes


def checked_dimensions(given: Any, mesh: Sequence[int], name: str, least: int = 0) -> list[int]:
    dimensions = integers(given, name)
    for dimension in dimensions:
        if not least <= dimension < len(mesh):
            raise GeometryError(
                f"{name}={dimensions} names mesh dimension {dimension}, but the mesh {list(mesh)} "
                f"takes {least} to {len(mesh) - 1}"
            )
    return dimensions


def checked_mapping(given: Any, rank: int, mesh: Sequence[int], name: str) -> list[int]:
    mapping = checked_dimensions(given, mesh, name, WHOLE)
    if len(mapping) != rank:
        raise GeometryError(
            f"{name}={mapping} has {len(mapping)} entries for a tensor of rank {rank}; give one "
            "for each axis, with -1 for a whole axis"
        )
    return mapping


def check_distinct(mapping: Sequence[int], name: str) -> None:
    for axis, dimension in enumerate(mapping):
        if dimension != WHOLE and dimension in mapping[:axis]:
            raise GeometryError(
                f"{name}={list(mapping)} puts mesh dimension {dimension} on axes "
                f"{mapping.index(dimension)} and {axis}; it can split only one"
            )


def even_share(extent: int, count: int, index: int) -> Pair:
    size, longer = divmod(extent, count)
    return index * size + min(index, longer), (index + 1) * size + min(index + 1, longer)


def even_split(extent: int, count: int) -> list[Pair]:
    """The [start, stop) of each piece. The first `extent % count` pieces get one more."""
    return [even_share(extent, count, index) for index in range(count)]


def cells(start: int, stop: int, size: int) -> Iterator[Pair]:
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def box_shape(box: Iterable[Pair]) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def box_elements(box: Box) -> int:
    return math.prod(box_shape(box))


def overlap(first: Box, second: Box) -> Box:
    return tuple(
        (max(a, c), max(a, c, min(b, d))) for (a, b), (c, d) in zip(first, second, strict=True)
    )


def hull(spans: Iterable[Pair]) -> Pair:
    """The shortest span that holds all of these."""
    filled = [span for span in spans if span[0] < span[1]] or [(0, 0)]
    return min(start for start, _ in filled), max(stop for _, stop in filled)


def mapping_of_split(split: str) -> list[int]:
    """The NCHW mapping of a named split over a mesh of one dimension. "none" splits nothing."""
    return [0 if axis == split else WHOLE for axis in IMAGE_AXES]
