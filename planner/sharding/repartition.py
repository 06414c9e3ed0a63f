"""Changing how a tensor is split: the name of each operation, and the bytes that it moves."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rowband.machine.errors import GeometryError
from rowband.planner.sharding.mesh import (
    WHOLE,
    check_distinct,
    checked_dimensions,
    checked_mapping,
    checked_mesh,
    checked_shape,
    even_split,
    mapping_of_split,
)


class Repartition(NamedTuple):
    """One operation along one mesh dimension. A reduce with a `to_axis` scatters its sums."""

    operation: str  # "slice", "gather", "all-to-all" or "reduce"; "keep" if nothing changes
    mesh_dimension: int
    from_axis: int | None
    to_axis: int | None
    moved_bytes: int  # received by all the workers together


def _axis_of(mapping: Sequence[int], dimension: int) -> int | None:
    return mapping.index(dimension) if dimension in mapping else None


def _operation(from_axis: int | None, to_axis: int | None) -> str:
    if from_axis == to_axis:
        return "keep"
    return "slice" if from_axis is None else "gather" if to_axis is None else "all-to-all"


class _Tensor:
    """A tensor whose mapping changes one mesh dimension at a time."""

    def __init__(
        self, mesh: Sequence[int], shape: Sequence[int], mapping: list[int], element_bytes: int
    ) -> None:
        self.mesh, self.shape, self.mapping = mesh, shape, mapping
        self.size_bytes = element_bytes * math.prod(shape)

    def _held_bytes(self) -> int:
        """By all the workers: there is a copy for each place along the dimensions not in use."""
        copies = (size for dimension, size in enumerate(self.mesh) if dimension not in self.mapping)
        return self.size_bytes * math.prod(copies)

    def _exchanged_bytes(self, count: int, from_axis: int, to_axis: int) -> int:
        """All but the block that lies in both a worker's old piece and its new one."""
        extents = self.shape[from_axis], self.shape[to_axis]
        pairs = zip(*(even_split(extent, count) for extent in extents), strict=True)
        kept = sum((old[1] - old[0]) * (new[1] - new[0]) for old, new in pairs)
        return self._held_bytes() * (math.prod(extents) - kept) // max(math.prod(extents), 1)

    def move(self, dimension: int, to_axis: int | None) -> Repartition:
        from_axis, count, moved = _axis_of(self.mapping, dimension), self.mesh[dimension], 0
        if from_axis is not None:
            if to_axis is None:
                moved = self._held_bytes() * (count - 1)
            else:
                moved = self._exchanged_bytes(count, from_axis, to_axis)
            self.mapping[from_axis] = WHOLE
        if to_axis is not None:
            self.mapping[to_axis] = dimension
        return Repartition(_operation(from_axis, to_axis), dimension, from_axis, to_axis, moved)

    def reduce(self, dimension: int, to_axis: int | None) -> Repartition:
        """On a ring: scatter the sums and, unless they are to stay split, gather them."""
        count = self.mesh[dimension]
        moved = self._held_bytes() // count * (count - 1) * (2 if to_axis is None else 1)
        if to_axis is not None:
            self.mapping[to_axis] = dimension
        return Repartition("reduce", dimension, None, to_axis, moved)


def repartitions(
    mesh_shape: int | Sequence[int],
    shape: Sequence[int],
    source: Sequence[int],
    target: Sequence[int],
    partial: Iterable[int] = (),
    element_bytes: int = 4,
) -> list[Repartition]:
    """The operations, in order, that bring a tensor from one mapping to another.

    `partial` has the mesh dimensions along which the source must still be summed. A split goes to
    another axis by an all-to-all if that axis is whole by then, and else by a gather and a slice.
    """
    mesh, sizes = checked_mesh(mesh_shape), checked_shape(shape, "shape")
    mapping = checked_mapping(source, len(sizes), mesh, "source")
    wanted = checked_mapping(target, len(sizes), mesh, "target")
    check_distinct(mapping, "source")
    check_distinct(wanted, "target")
    pending = sorted(set(checked_dimensions(partial, mesh, "partial")))
    if set(pending) & set(mapping):
        raise GeometryError(f"partial={pending} names a mesh dimension that splits {mapping}")
    tensor = _Tensor(mesh, sizes, mapping, element_bytes)
    steps = [tensor.reduce(dimension, None) for dimension in pending if dimension not in wanted]
    for axis in reversed(range(len(sizes))):
        dimension = mapping[axis]
        if dimension not in (WHOLE, wanted[axis]):
            to_axis = _axis_of(wanted, dimension)
            free = to_axis is not None and mapping[to_axis] == WHOLE
            steps.append(tensor.move(dimension, to_axis if free else None))
    for axis, dimension in enumerate(wanted):
        if dimension != mapping[axis]:
            steps.append((tensor.reduce if dimension in pending else tensor.move)(dimension, axis))
    return steps


def between_threads(arriving: str, wanted: str) -> str:
    """The operation for the same change between two named splits of an image over threads."""
    return _operation(*(_axis_of(mapping_of_split(split), 0) for split in (arriving, wanted)))
