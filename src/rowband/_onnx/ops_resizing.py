"""Resize. Every mode comes down to a table for each axis: each output's inputs and factors."""

import math
from typing import Any, NamedTuple

import numpy as np

from rowband._allocation import FLOAT32
from rowband._onnx.arithmetic import cast, mapped, rounded
from rowband._onnx.nodes import Array
from rowband._onnx.registry import operator
from rowband._onnx.values import Sizes, Value, constant, integers, known
from rowband.machine.errors import CapacityError, GeometryError

_MOST_TABLE_ENTRIES = 1 << 25

# A centre this near to the middle of two pixels lies on it, but for rounding.
_TIE_TOLERANCE = 1e-6

_PLACINGS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Table(NamedTuple):
    """Both are [outputs, taps]."""

    places: Array
    factors: Array

    @classmethod
    def repeating(cls, size: int, times: int = 1) -> "Table":
        return cls((np.arange(size * times) // times)[:, None], np.ones((size * times, 1), FLOAT32))

    def equals(self, other: "Table") -> bool:
        return all(map(np.array_equal, self, other))


def _centres(placing: str, given: int, made: int, scale: Any, roi: Any) -> Any:
    """Where each output lies in the input, in the precision of the scale."""
    index, exact = np.arange(made, dtype=type(scale)), scale * given
    if placing == "asymmetric":
        return index / scale
    if placing == "tf_half_pixel_for_nn":
        return (index + 0.5) / scale
    if placing == "align_corners":
        return np.arange(made) * (given - 1) / (made - 1) if made > 1 else index
    if placing == "tf_crop_and_resize":
        start, end = roi
        shares = np.arange(made) / (made - 1) if made > 1 else np.array([0.5])
        # A region's edges are float32, in which 0.2 of 20 is 4.
        return ((start + shares * (end - start)) * (given - 1)).astype(FLOAT32).astype(float)
    if placing == "pytorch_half_pixel" and made == 1:
        return index
    if placing == "half_pixel_symmetric":
        offset = given / 2 * (1 - made / exact)
        return (offset + (np.arange(made) + 0.5) / scale - 0.5).astype(index.dtype)
    return (index + 0.5) / scale - 0.5


def _nearest(
    placing: str, rounding: str, given: int, made: int, scale: float, roi: Any, by_sizes: bool
) -> Table:
    """A scale is stored in float32, and means what it gives there: 1 / 0.2 is 5, not just under.
    Sizes give an exact ratio."""
    single = np.float32(scale)
    centres = _centres(placing, given, made, scale if by_sizes else single, roi).astype(float)
    if by_sizes and placing == "asymmetric" and rounding == "floor":
        # This is torch's own mode. It multiplies in float32, and ONNX Runtime divides. Where both
        # round to the same pixel, that is the one that the model was trained and tested with.
        index = np.arange(made, dtype=FLOAT32)
        centres = np.median([centres, index / single, index * np.float32(1 / scale)], 0)
    elif rounding.startswith("round"):
        halves = np.floor(centres) + 0.5
        centres = np.where(abs(centres - halves) <= _TIE_TOLERANCE, halves, centres)
    places = _ROUNDINGS[rounding](centres.round(8)).clip(0, given - 1)
    return Table(places.astype(np.int64)[:, None], np.ones((made, 1), FLOAT32))


def cubic_factors(gap: Array, a: float) -> Any:
    near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    return np.where(gap <= 1, near, far * (gap < 2))


def _blending(
    centres: Array, given: int, cubic: float | None, stretch: float, exclude_outside: bool
) -> Table:
    half = math.ceil((1 if cubic is None else 2) * stretch)
    places = np.floor(centres)[:, None] + np.arange(1 - half, half + 1)
    gap = abs(places - centres[:, None]) / stretch
    factors = np.maximum(1 - gap, 0) if cubic is None else cubic_factors(gap, cubic)
    if exclude_outside:
        factors *= (places >= 0) & (places < given)
    totals = factors.sum(1, keepdims=True)
    factors /= np.where(totals, totals, 1)
    return Table(places.clip(0, given - 1).astype(np.int64), factors)


def _resample(x: Value, tables: dict[int, Table]) -> Value:
    precision = x.dtype if x.dtype.kind == "f" else FLOAT32
    tables = {i: Table(t.places, t.factors.astype(precision)) for i, t in tables.items()}

    def function(x: Array) -> Array:
        for axis, (places, factors) in tables.items():
            shape = -1, *(1,) * (x.ndim - axis - 1)
            source, x = x, x.take(places[:, 0], axis)
            if places.shape[1] > 1:
                x *= factors[:, 0].reshape(shape)
            for tap in range(1, places.shape[1]):
                x += source.take(places[:, tap], axis) * factors[:, tap].reshape(shape)
        return x

    shape = x.resized({axis: len(table.places) for axis, table in tables.items()})
    largest = math.prod(map(max, shape, x.shape)) * x.dtype.itemsize
    return Value("resample", (x,), shape, x.dtype, function, tables, 3 * largest) if tables else x


def _targets(
    given: list[int], scales: Value | None, sizes: Value | None, policy: str
) -> tuple[list[int], list[float]]:
    if sizes is None or not sizes.size:
        if scales is None:
            raise GeometryError("it needs scales or sizes")
        factors = known(scales).tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise GeometryError(f"the scales {factors} must be positive and finite")
        # In float32, as the exporter's own shapes were: 10 * 0.7 is 7.
        made = [
            int(np.float32(f) * np.float32(n)) if f % 1 else int(f) * n
            for f, n in zip(factors, given, strict=True)
        ]
        return made, factors
    made = list(integers(sizes))
    factors = [new / old if old else 1.0 for new, old in zip(made, given, strict=True)]
    if policy == "stretch":
        return made, factors
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [int(factor * size + 0.5) for size in given], [factor] * len(given)


@operator(
    "Resize",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=_PLACINGS,
    nearest_mode=_ROUNDINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    mode: str,
    nearest_mode: str,
    antialias: int = 0,
    axes: Sizes = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    placing, places = coordinate_transformation_mode, [x.axis(i) for i in axes or range(x.rank)]
    made, factors = _targets([x.shape[i] for i in places], scales, sizes, keep_aspect_ratio_policy)
    crops = placing == "tf_crop_and_resize"
    edges = known(roi).reshape(2, -1).T.tolist() if roi and crops else [[0, 1]] * len(places)
    if min(made, default=1) == 0:
        return constant(np.empty(x.resized(dict(zip(places, made, strict=True))), x.dtype))
    tables, outside, by_sizes = {}, [], bool(sizes and sizes.size)
    for axis, size, scale, edge in zip(places, made, factors, edges, strict=True):
        given = x.shape[axis]
        if size == given and scale == 1 and edge == [0, 1]:
            continue
        if size < 1 or not given:
            raise GeometryError(f"axis {axis} of {x.shape} cannot be resized to {size}")
        if 4 * max(size, given) > _MOST_TABLE_ENTRIES:
            raise CapacityError(f"axis {axis} of {x.shape} is too long to resize to {size:,}")
        centres = _centres(placing, given, size, scale, edge)
        if mode == "nearest":
            tables[axis] = _nearest(placing, nearest_mode, given, size, scale, edge, by_sizes)
        else:
            stretch = max(1 / scale, 1) if antialias else 1
            cubic = cubic_coeff_a if mode == "cubic" else None
            tables[axis] = _blending(centres, given, cubic, stretch, bool(exclude_outside))
        if crops:
            mask = (centres < 0) | (centres > given - 1)
            outside.append(constant(mask.reshape(-1, *(1,) * (x.rank - axis - 1))))
    if mode == "nearest" or x.dtype.kind == "f" or not tables:
        y = _resample(x, tables)
    else:
        y = rounded(_resample(cast(x, FLOAT32 if x.dtype.itemsize < 2 else float), tables), x.dtype)
    for beyond in outside:
        y = mapped("where", np.where, beyond, rounded(constant(extrapolation_value), x.dtype), y)
    return y
