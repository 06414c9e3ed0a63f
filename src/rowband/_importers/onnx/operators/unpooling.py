"""Where a pool's values came from, and putting values back into their windows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.values import INT64, Array, Value, computed_by, integers
from rowband._importers.onnx.registry import operator
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Window, ceil_div


def _tap_slices(windows: Sequence[Window], sizes: Sizes, counts: Sizes) -> list[tuple[Any, Any]]:
    """For each tap in order: the windows in which it lies on a pixel, and those pixels."""
    axes = []
    for window, size, count in zip(windows, sizes, counts, strict=True):
        pairs, stride = [], window.stride
        for tap in range(window.size):
            shift = tap * window.dilation - window.before
            first = max(ceil_div(-shift, stride), 0)
            last = max(min(ceil_div(size - shift, stride), count), first)
            pixels = slice(first * stride + shift, last * stride + shift, stride)
            pairs.append((slice(first, last), pixels))
        axes.append(pairs)
    taps = (zip(*tap, strict=True) for tap in itertools.product(*axes))
    return [((..., *own), (..., *pixels)) for own, pixels in taps]


def _places(x: Array, y: Array, windows: Sequence[Window], by_columns: bool) -> Array:
    sizes, places = x.shape[2:], np.zeros(y.shape, INT64)
    numbers = np.arange(math.prod(sizes)).reshape(sizes, order="F" if by_columns else "C")
    for own, pixels in reversed(_tap_slices(windows, sizes, y.shape[2:])):
        is_largest = (x[pixels] == y[own]) | (x[pixels] != x[pixels])
        np.copyto(places[own], numbers[pixels], where=is_largest)
    planes = np.arange(math.prod(x.shape[:2])) * numbers.size
    places += planes.reshape(*x.shape[:2], *(1,) * len(sizes))
    return places


def places_of_maxima(x: Value, y: Value, windows: Sequence[Window], by_columns: bool) -> Value:
    """In the flattened input. Of equal values, it is the first in the window."""
    scratch = {"temporaries": 0, "extra_bytes": 3 * y.size + 8 * math.prod(x.shape[2:])}
    arguments = list(windows), by_columns
    return computed_by("argmax", _places, (x, y), y.shape, INT64, arguments=arguments, **scratch)


def _unpooled(x: Array, places: Array, *shape: int) -> Array:
    if places.min(initial=0) < 0:
        raise ValueError("an index is negative")
    y = np.zeros(shape, x.dtype)
    y.reshape(-1)[places] = x
    return y


@operator("MaxUnpool")
def _unpool(
    x: Value,
    places: Value,
    wanted: Value | None = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    count = len(kernel_shape)
    pads, strides = pads or (0,) * 2 * count, strides or (1,) * count
    columns = zip(x.shape[2:], strides, kernel_shape, pads[:count], pads[count:], strict=True)
    sizes = [(size - 1) * stride + taps - a - b for size, stride, taps, a, b in columns]
    shape = integers(wanted) or (*x.shape[:2], *sizes)
    if places.shape != x.shape or len(shape) != x.rank or any(size < 0 for size in shape):
        raise GeometryError(f"{x.shape} at {places.shape} cannot be unpooled to {shape}")

    return computed_by("unpool", _unpooled, (x, places), shape, x.dtype, arguments=shape)


def _overlaid(x: Array, windows: Sequence[Window], sizes: Sizes) -> Array:
    counts = tuple(window.outputs(size) for window, size in zip(windows, sizes, strict=True))
    taps = _tap_slices(windows, sizes, counts)
    x = x.reshape(len(x), -1, len(taps), *counts)
    y = np.zeros((*x.shape[:2], *sizes), x.dtype)
    for number, (own, pixels) in enumerate(taps):
        y[pixels] += x[:, :, number][own]
    return y


@operator("Col2Im")
def _columns_to_image(
    x: Value,
    image: Value,
    block: Value,
    *,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    sizes, kernel = integers(image), [int(size) for size in integers(block)]
    ones, count = (1,) * len(kernel), len(kernel)
    pads = pads or (0,) * 2 * count
    fields = kernel, strides or ones, dilations or ones, pads[:count], pads[count:]
    windows = [Window(*each) for each in zip(*fields, strict=True)]
    counts = [window.outputs(size) for window, size in zip(windows, sizes, strict=True)]
    taps = math.prod(kernel)
    fits = all(n > 0 for n in (*kernel, *counts, *sizes)) and not x.shape[1] % taps
    if not fits or x.shape[2:] != (math.prod(counts),):
        raise GeometryError(f"{x.shape} does not hold the blocks of {kernel} in {sizes}")
    shape = x.shape[0], x.shape[1] // taps, *sizes
    return computed_by("col2im", _overlaid, [x], shape, x.dtype, arguments=(windows, sizes))
