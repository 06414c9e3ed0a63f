"""Resizing along any axes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rowband._graph import images
from rowband._graph.axes import H, W
from rowband._graph.layouts import Layout, whole_axis
from rowband._graph.ops.elementwise import cast, rounded
from rowband._graph.ops.same_rank import SameRank
from rowband._graph.ops.tables import (
    LONGEST_TABLE,
    MOST_PHASES,
    Sampling,
    Table,
    check_tables,
    narrowest_reach,
    repeating,
    repeats,
    table_parameters,
)
from rowband._graph.rearranging import Places, remapped
from rowband._graph.values import FLOAT32, Array, Value
from rowband.machine.errors import CapacityError, GeometryError
from rowband.planner.geometry import Reach
from rowband.planner.ops import resizing
from rowband.planner.sizes import derived, exact_quotient, items

if TYPE_CHECKING:
    from rowband._graph.passes.banding import Banding

# A table that repeats so many inputs evenly does so for any number, if it has no end to meet.
_PROBE_SIZE = 7


class Target(NamedTuple):
    """Of one axis."""

    size: int
    scale: float | None = None  # if it is not that of the sizes
    roi: tuple[float, float] = 0, 1


def scaled_size(size: int, scale: float) -> int:
    """In float32, as exporters' own shapes are: 10 * 0.7 is 7."""
    if scale % 1:
        return derived(lambda n: int(np.float32(scale) * np.float32(n)), size)
    return int(scale) * size


def _table(sampling: Sampling, given: int, target: Target, dtype: np.dtype[Any]) -> Table:
    places, factors = sampling.table(given, *target)
    return Table(places, factors.astype(dtype))


def _band_facts(table: Table, given: int) -> tuple[int, ...]:
    """Its taps, its repeats, and its reach."""
    return table.places.shape[1], repeats(table, given), *narrowest_reach(table, given)


def _every_tap(table: Table) -> Array:
    return table.places.ravel()


def _side_by_side(table: Table) -> Table:
    return table._replace(places=np.arange(table.places.size).reshape(table.places.shape))


@dataclass(frozen=True, eq=False)
class Resample(SameRank):
    sampling: Sampling
    targets: tuple[tuple[int, Target], ...]  # by axis

    def compute(self, *arrays: Any) -> Any:
        (x,) = arrays
        precision = x.dtype if x.dtype.kind == "f" else FLOAT32
        for axis, target in self.targets:
            places, factors = _table(self.sampling, x.shape[axis], target, precision)
            shape = -1, *(1,) * (x.ndim - axis - 1)
            source, x = x, x.take(places[:, 0], axis)
            if places.shape[1] > 1:
                x *= factors[:, 0].reshape(shape)
            for tap in range(1, places.shape[1]):
                x += source.take(places[:, tap], axis) * factors[:, tap].reshape(shape)
        return x

    def scratch_bytes(self, value: Value) -> int:
        sizes = (
            derived(max, *pair) for pair in zip(value.shape, value.inputs[0].shape, strict=True)
        )
        return 3 * math.prod(sizes) * value.dtype.itemsize

    def _always_repeats(self, given: int, target: Target | None) -> int:
        if target is None:
            return 1
        times, sampling = exact_quotient(target.size, given), self.sampling
        meets_end = sampling.placing in ("align_corners", "tf_crop_and_resize")
        if type(times) is not int or sampling.mode != "nearest" or meets_end:
            return 0
        if target.scale not in (None, times):
            return 0
        return repeats(sampling.table(_PROBE_SIZE, times * _PROBE_SIZE, *target[1:]), _PROBE_SIZE)

    def image(self, value: Value, layout: Layout, bands: "Banding") -> Value | None:
        targets = {whole_axis(layout, axis): target for axis, target in self.targets}
        if not targets.keys() <= {H, W}:
            return None
        x, name = bands.image(value.inputs[0], layout), value.name
        down, across = (self._always_repeats(x.shape[i], targets.get(i)) for i in (H, W))
        if 0 < min(down, across) <= max(down, across) <= MOST_PHASES:
            return images.applied(resizing.Upsample((down, across)), x, name=name)
        check_tables(*x.shape[H:])
        tables, facts = [], []
        for given, target in ((x.shape[axis], targets.get(axis)) for axis in (H, W)):
            if target is None:
                table = derived(repeating, given)
            else:
                table = derived(_table, self.sampling, given, target, FLOAT32)
            taps, times, *reach = items(derived(_band_facts, table, given), 6)
            tables.append(table)
            facts.append((given if target is None else target.size, taps, Reach(*reach), times))
        if any(reach.den > MOST_PHASES for _, _, reach, _ in facts) and value.is_large:
            # Bands would be as tall as the factor. The small image is stored instead.
            rows, columns = (
                Places(derived(_every_tap, table), made * taps, made * taps)
                for table, (made, taps, _, _) in zip(tables, facts, strict=True)
            )
            x = remapped(name, x, rows, columns, stored=True)
            tables = [derived(_side_by_side, table) for table in tables]
            facts = [(made, taps, Reach(taps, 1, 0, taps - 1), 0) for made, taps, _, _ in facts]
        op = resizing.Resample(*zip(*facts, strict=True))
        return images.applied(op, x, parameters=derived(table_parameters, *tables), name=name)


def resize(x: Value, sampling: Sampling, targets: Mapping[int, Target]) -> Value:
    changed = {}
    for axis, target in targets.items():
        given, (size, scale, roi) = x.shape[axis], target
        if scale in (None, 1) and roi == (0, 1) and size == given:
            continue
        if size < 1 or not given:
            raise GeometryError(f"axis {axis} of {x.shape} cannot be resized to {size}")
        if size > LONGEST_TABLE or given > LONGEST_TABLE:
            raise CapacityError(f"axis {axis} of {x.shape} is too long to resize to {size:,}")
        changed[axis] = target
    if not changed:
        return x
    op = Resample(sampling, tuple(changed.items()))
    shape = x.resized({axis: target.size for axis, target in changed.items()})
    if sampling.mode == "nearest" or x.dtype.kind == "f":
        return Value(op, (x,), shape, x.dtype)
    wide = cast(x, FLOAT32 if x.dtype.itemsize < 2 else float)
    return rounded(Value(op, (wide,), shape, wide.dtype), x.dtype)
