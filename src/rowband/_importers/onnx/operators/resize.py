"""Resize."""

import math

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import rounded, where
from rowband._graph.ops.resizing import Sampling, Target, resize, scaled_size
from rowband._graph.values import Value, constant, integers, known
from rowband._importers.onnx.registry import operator
from rowband.engine._taps import PLACINGS, ROUNDINGS, ResizedAxis
from rowband.machine.errors import GeometryError


def _targets(
    given: list[int], scales: Value | None, sizes: Value | None, policy: str
) -> list[Target]:
    if sizes is None or sizes.is_empty:
        if scales is None:
            raise GeometryError("it needs scales or sizes")
        factors = known(scales).tolist()
        if not all(0 < factor < math.inf for factor in factors):
            raise GeometryError(f"the scales {factors} must be positive and finite")
        return [Target(scaled_size(n, f), f) for f, n in zip(factors, given, strict=True)]
    pairs = list(zip(integers(sizes), given, strict=True))
    if policy == "stretch":
        return [Target(new) for new, _ in pairs]
    factors = [new / old if old else 1.0 for new, old in pairs]
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [Target(int(factor * size + 0.5), factor) for size in given]


@operator(
    "Resize",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=PLACINGS,
    nearest_mode=(*ROUNDINGS, "simple"),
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
    found = _targets([x.shape[i] for i in places], scales, sizes, keep_aspect_ratio_policy)
    targets = dict(zip(places, found, strict=True))
    if any(target.size == 0 for target in found):
        return constant(np.empty(x.resized({i: each.size for i, each in targets.items()}), x.dtype))
    crops = roi is not None and placing == "tf_crop_and_resize"
    if roi is not None and crops:
        edges = zip(places, known(roi).reshape(2, -1).T.tolist(), strict=True)
        targets = {axis: targets[axis]._replace(roi=tuple(edge)) for axis, edge in edges}
    flags = bool(antialias), bool(exclude_outside), bool(sizes and not sizes.is_empty)
    sampling = Sampling(mode, placing, nearest_mode, cubic_coeff_a, *flags)
    if nearest_mode == "simple":  # before opset 11: up where it shrinks, and down where it grows
        shrunk = {axis: each for axis, each in targets.items() if (each.scale or 1) < 1}
        grown = {axis: each for axis, each in targets.items() if axis not in shrunk}
        x = resize(x, sampling._replace(rounding="ceil"), shrunk)
        return resize(x, sampling._replace(rounding="floor"), grown)
    y = resize(x, sampling, targets)
    for axis, (size, _, edge) in targets.items():
        if crops and edge != (0, 1):
            beyond = ResizedAxis(sampling, int(x.shape[axis]), int(size), None, edge).outside()
            beyond = beyond.reshape(-1, *(1,) * (x.rank - axis - 1))
            y = where(constant(beyond), rounded(constant(extrapolation_value), x.dtype), y)
    return y
