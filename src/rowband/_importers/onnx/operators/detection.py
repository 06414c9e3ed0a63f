"""The operators of object detectors."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.matrices import numpy_matmul
from rowband._graph.ops.elementwise import add
from rowband._graph.ops.movement import Span, reshape, sliced
from rowband._graph.values import FLOAT32, INT64, Array, Value, computed_by, constant, integers
from rowband._importers.onnx.operators.windows import windows_over
from rowband._importers.onnx.registry import Deferred, operator
from rowband.machine.errors import CapacityError, GeometryError
from rowband.planner.geometry import Window
from rowband.planner.sizes import greatest, least

# Along one side of a region. Its tables then fit in the slack of the memory promise.
_MOST_SAMPLES = 1 << 15


def _survivors(boxes: Array, order: Array, overlap: Any) -> Iterator[int]:
    """`boxes` has rows of the two low corners, the two high corners and the areas."""
    boxes = boxes[:, order]
    while order.size:
        yield order[0]
        best, boxes, order = boxes[:, :1], boxes[:, 1:], order[1:]
        sides = np.minimum(best[2:4], boxes[2:4]) - np.maximum(best[:2], boxes[:2])
        shared = np.maximum(sides[0], 0) * np.maximum(sides[1], 0)
        if (covered := shared / (best[4] + boxes[4] - shared) > overlap).any():
            boxes, order = boxes[:, ~covered], order[~covered]


def _suppressed(
    boxes: Array, scores: Array, overlap: Array, floor: Array, centred: int, most: int
) -> Array:
    """How many are kept, and then their places among the scores."""
    if not 0 <= overlap.item() <= 1:
        raise ValueError(f"iou_threshold={overlap.item()} must be from 0 to 1")
    kept, count = np.empty(1 + math.prod(scores.shape[:2]) * most, INT64), 0
    for image, (given, own) in enumerate(zip(boxes, scores, strict=True)):
        a, b = given[:, :2].T, given[:, 2:].T
        low, high = (a - b / 2, a + b / 2) if centred else (np.minimum(a, b), np.maximum(a, b))
        table = np.vstack([low, high, (b if centred else high - low).prod(0)])
        passed = own > floor.item() if floor.size else np.ones(own.shape, bool)
        for kind in np.flatnonzero(passed.any(1)):
            order = np.flatnonzero(passed[kind])
            order = order[np.argsort(-own[kind, order], kind="stable")]
            for place in itertools.islice(_survivors(table, order, overlap.ravel()), most):
                count += 1
                kept[count] = (image * len(own) + kind) * len(given) + place
    kept[0] = count
    return kept


def _unravelled(places: Array, *shape: int) -> Any:
    return np.stack(np.unravel_index(places, shape), 1)


def _selected(shape: Sizes, kept: Value, count: Value) -> Value:
    (length,) = integers(count)
    places = sliced(kept, {0: Span(1, length)})
    return computed_by("unravel", _unravelled, [places], (length, 3), INT64, arguments=shape)


@operator("NonMaxSuppression", center_point_box=(0, 1))
def _suppress(
    boxes: Value,
    scores: Value,
    per_class: Value | None = None,
    overlap: Value | None = None,
    floor: Value | None = None,
    *,
    center_point_box: int,
) -> Deferred:
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise GeometryError(f"boxes of shape {boxes.shape} do not suit scores of {scores.shape}")
    images, classes, count = scores.shape
    most = greatest(least((integers(per_class) or (0,))[0], count), 0)
    inputs = boxes, scores, overlap or constant(0, FLOAT32), floor or constant((), FLOAT32)
    kept = computed_by(
        "non-maximum suppression",
        _suppressed,
        inputs,
        [1 + images * classes * most],
        INT64,
        arguments=(center_point_box, most),
        temporaries=0,
        extra_bytes=(classes + 160) * count,
    )
    finish = functools.partial(_selected, scores.shape)
    return Deferred(finish, (kept, sliced(kept, {0: Span(0, 1)})))


def _taps(start: Any, length: Any, bins: int, ratio: int, size: int) -> tuple[Array, ...] | None:
    """Along one axis of a region: its pixels, their factors, and where each bin's begin."""
    count = ratio if ratio > 0 else np.ceil(length / bins)
    if not count * bins <= _MOST_SAMPLES:
        raise CapacityError(f"RoiAlign: a region needs over {_MOST_SAMPLES} samples along a side")
    if count < 1:
        return None
    owners, steps = np.divmod(np.arange(bins * int(count)), int(count))
    pitch, kind = length / bins, type(length)
    at = start + owners.astype(kind) * pitch + (steps + 0.5).astype(kind) * pitch / kind(count)
    inside = (at >= -1) & (at <= size)
    # Samples outside are 0, and one of them stands for all at its end of a bin.
    kept = inside | (steps == 0) | (steps == count - 1)
    at = np.nan_to_num(at[kept]).clip(0, size - 1)
    low = at.astype(np.intp)
    factors = np.stack([1 - (at - low), at - low], 1) * inside[kept, None]
    pixels = np.stack([low, np.minimum(low + 1, size - 1)], 1)
    starts = 2 * owners[kept].searchsorted(np.arange(bins))
    return pixels.ravel(), factors.ravel().astype(kind), starts, np.array(count, kind)


@operator(
    "RoiAlign",
    mode=("avg", "max"),
    coordinate_transformation_mode=("half_pixel", "output_half_pixel"),
)
def _align_regions(
    x: Value,
    regions: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    bins, shifted = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    if x.rank != 4 or images.rank != 1 or regions.shape != (*images.shape, 4) or min(bins) < 1:
        raise GeometryError(f"regions {regions.shape} of {images.shape} do not suit {x.shape}")
    combine = np.add if mode == "avg" else np.maximum

    def function(x: Array, regions: Array, images: Array) -> Array:
        if images.min() < 0:
            raise ValueError("batch_indices must not be negative")
        y, edges = np.zeros((len(regions), x.shape[1], *bins), x.dtype), regions * spatial_scale
        edges -= 0.5 * shifted
        starts, lengths = edges[:, 1::-1], edges[:, :1:-1] - edges[:, 1::-1]
        lengths = lengths if shifted else np.maximum(lengths, 1)
        for made, image, *sides in zip(y, images, starts, lengths, strict=True):
            rows, columns = map(_taps, *sides, bins, [sampling_ratio] * 2, x.shape[2:])
            if rows is None or columns is None:
                continue
            left, right = columns[0].min(), columns[0].max() + 1
            part = x[image, :, :, left:right][:, rows[0]]
            part *= rows[1][:, None]
            part = combine.reduceat(part, rows[2], 1)[:, :, columns[0] - left]
            part *= columns[1]
            made[...] = combine.reduceat(part, columns[2], 2)
            made /= rows[3] * columns[3] if mode == "avg" else 1
        return y

    height, width = (
        2 * n * sampling_ratio if sampling_ratio > 0 else 4 * (size + 2) + 6 * n
        for n, size in zip(bins, x.shape[2:], strict=True)
    )
    pixels = (height + bins[0]) * x.shape[3] + bins[0] * (width + bins[1])
    scratch = {"temporaries": 0, "extra_bytes": x.shape[1] * pixels * x.dtype.itemsize}
    shape = regions.shape[0], x.shape[1], *bins
    return computed_by("roi align", function, (x, regions, images), shape, x.dtype, **scratch)


def _sampled(image: Array, places: Sequence[Array]) -> Array:
    """Each channel at fractional places, with zeros outside."""
    total, sides = np.zeros((len(image), *places[0].shape), image.dtype), []
    for at, size in zip(places, image.shape[1:], strict=True):
        low = np.floor(at)
        pairs = (low, 1 - (at - low)), (low + 1, at - low)
        sides.append(
            [
                (
                    np.nan_to_num(i).clip(0, size - 1).astype(np.intp),
                    share * ((i >= 0) & (i < size)),
                )
                for i, share in pairs
            ]
        )
    for corner in itertools.product(*sides):
        pixels, shares = zip(*corner, strict=True)
        total += image[(slice(None), *pixels)] * math.prod(shares)
    return total


def _deformed(
    x: Array, weight: Array, offsets: Array, mask: Array, windows: Sequence[Window], *groups: int
) -> Array:
    sizes, kernel, channels = offsets.shape[2:], weight.shape[2:], x.shape[1] // groups[1]
    y = np.zeros((len(x), groups[0], len(weight) // groups[0], math.prod(sizes)), x.dtype)
    grids, columns = np.indices(sizes, x.dtype, True), np.empty((x.shape[1], *sizes), x.dtype)
    for image, (number, tap) in itertools.product(range(len(x)), enumerate(np.ndindex(kernel))):
        for group in range(groups[1]):
            own, plane = slice(group * channels, (group + 1) * channels), group * math.prod(kernel)
            shifts = offsets[image, (plane + number) * len(sizes) :]
            places = [
                grid * window.stride + (step * window.dilation - window.before) + shift
                for grid, window, step, shift in zip(grids, windows, tap, shifts, strict=False)
            ]
            columns[own] = _sampled(x[image, own], places)
            columns[own] *= mask[image, plane + number] if mask.size else 1
        matrix = np.ascontiguousarray(weight[(..., *tap)]).reshape(*y.shape[1:3], -1)
        y[image] += numpy_matmul(matrix, columns.reshape(groups[0], -1, y.shape[3]))
    return y.reshape(len(x), len(weight), *sizes)


@operator("DeformConv")
def _deformable_conv(
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    windows = windows_over(x, weight.shape[2:], strides, dilations, pads, "")
    sizes = [window.outputs(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    (images, channels), taps = x.shape[:2], offset_group * math.prod(weight.shape[2:])
    if (
        offsets.shape != (images, taps * len(sizes), *sizes)
        or (mask and mask.shape != (images, taps, *sizes))
        or channels != weight.shape[1] * group
        or weight.shape[0] % group
        or channels % offset_group
    ):
        raise GeometryError(f"weights {weight.shape} and offsets {offsets.shape} miss {x.shape}")
    y = computed_by(
        "deformable convolution",
        _deformed,
        (x, weight, offsets, mask or constant((), x.dtype)),
        (images, weight.shape[0], *sizes),
        x.dtype,
        arguments=(windows, group, offset_group),
        temporaries=0,
        extra_bytes=(4 * channels + weight.shape[0] + 32) * math.prod(sizes) * x.dtype.itemsize,
    )
    return add(y, reshape(bias, (weight.shape[0], *(1,) * len(sizes)))) if bias else y
