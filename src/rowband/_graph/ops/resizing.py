"""Resizing along any axes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rowband._graph import images
from rowband._graph.axes import SPATIAL, H, Z
from rowband._graph.layouts import Layout, whole_axis
from rowband._graph.ops.elementwise import cast, rounded
from rowband._graph.ops.same_rank import SameRank
from rowband._graph.rearranging import Places, remapped
from rowband._graph.tables import MOST_PHASES, check_tables, narrowest_reach
from rowband._graph.values import FLOAT32, Array, Bands, Value
from rowband.engine._taps import ResizedAxis
from rowband.engine.weights import Parameters
from rowband.machine.errors import CapacityError, GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import Reach, three
from rowband.planner.ops import resizing
from rowband.planner.sizes import derived, exact_quotient, items

# An axis that repeats so many inputs evenly does so for any number, if it has no end to meet.
_PROBE_SIZE = 7
_LONGEST_SIDE = 1 << 30
_BLOCK_TAPS = 1 << 15  # that are listed at a time, for a whole array


class Sampling(NamedTuple):
    """How outputs are taken from inputs. The names are those of ONNX's Resize."""

    mode: str  # "nearest", "linear" or "cubic"
    placing: str = "half_pixel"
    rounding: str = "floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    by_sizes: bool = False  # the result's size was given, and not a scale


_UNCHANGED = Sampling("nearest", "align_corners", "round_prefer_floor")

_ONE_PIXEL = ResizedAxis(_UNCHANGED, 1, 1, None, (0, 1))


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


def _band_facts(axis: ResizedAxis, given: int, made: int) -> tuple[int, ...]:
    """Its taps, its repeats, and its reach."""
    return axis.taps, axis.repeats(), *narrowest_reach(given, made, axis.offsets)


def _every_tap(axis: ResizedAxis, made: int) -> Array:
    return axis.table(0, made)[0].ravel()


def _samplers(side_by_side: bool, *axes: ResizedAxis) -> Parameters:
    data = b"".join([axis.for_kernel(side_by_side) for axis in three(axes, _ONE_PIXEL)])
    return Parameters(places=np.frombuffer(data, np.int32))


def _resized_along(x: Array, axis: int, resized: ResizedAxis, made: int) -> Array:
    y = np.empty((*x.shape[:axis], made, *x.shape[axis + 1 :]), x.dtype)
    shape, block = (-1, *(1,) * (x.ndim - axis - 1)), _BLOCK_TAPS // resized.taps + 1
    for first in range(0, made, block):
        places, factors = resized.table(first, min(first + block, made))
        part = y[(*[slice(None)] * axis, slice(first, first + block))]
        part[...] = x.take(places[:, 0], axis)
        if resized.taps > 1:
            factors = factors.astype(x.dtype)
            part *= factors[:, 0].reshape(shape)
        for tap in range(1, resized.taps):
            part += x.take(places[:, tap], axis) * factors[:, tap].reshape(shape)
    return y


@record
class Resample(SameRank):
    sampling: Sampling
    targets: tuple[tuple[int, Target], ...]  # by axis

    def compute(self, *arrays: Any) -> Any:
        (x,) = arrays
        for axis, target in self.targets:
            resized = ResizedAxis(self.sampling, x.shape[axis], *target)
            x = _resized_along(x, axis, resized, target.size)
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
        return ResizedAxis(sampling, _PROBE_SIZE, times * _PROBE_SIZE, *target[1:]).repeats()

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        targets = {whole_axis(layout, axis): target for axis, target in self.targets}
        if not targets.keys() <= {*SPATIAL}:
            return None
        x, name = bands.image(value.inputs[0], layout), value.name
        sides = dict(
            zip(SPATIAL, images.extents(x, 3 if Z in targets else x.rank - H), strict=False)
        )
        scale = tuple(self._always_repeats(given, targets.get(i)) for i, given in sides.items())
        if 0 < min(scale) <= max(scale) <= MOST_PHASES:
            return images.applied(resizing.Upsample(scale), x, name=name)
        axes, facts = [], []
        for axis, given in sides.items():
            sampling = self.sampling if axis in targets else _UNCHANGED
            target = targets.get(axis, Target(given))
            axes.append(derived(ResizedAxis, sampling, given, *target))
            taps, times, *reach = items(derived(_band_facts, axes[-1], given, target.size), 6)
            facts.append((target.size, taps, Reach(*reach), times))
        # Bands would be as tall as the factor. The small image is stored instead.
        if gathers := value.is_large and any(reach.den > MOST_PHASES for _, _, reach, _ in facts):
            check_tables(*(made * taps for made, taps, _, _ in facts))
            places = (
                Places(derived(_every_tap, resized, made), made * taps, made * taps)
                for resized, (made, taps, _, _) in zip(axes, facts, strict=True)
            )
            x = remapped(name, x, places, stored=True)
            facts = [(made, taps, Reach(taps, 1, 0, taps - 1), 0) for made, taps, _, _ in facts]
        op = resizing.Resample(*zip(*facts, strict=True))
        return images.applied(op, x, parameters=derived(_samplers, gathers, *axes), name=name)


def resize(x: Value, sampling: Sampling, targets: Mapping[int, Target]) -> Value:
    changed = {}
    for axis, target in targets.items():
        given, (size, scale, roi) = x.shape[axis], target
        if scale in (None, 1) and roi == (0, 1) and size == given:
            continue
        if size < 1 or not given:
            raise GeometryError(f"axis {axis} of {x.shape} cannot be resized to {size}")
        if size > _LONGEST_SIDE or given > _LONGEST_SIDE:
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
