"""Layers that change an image's size. Each follows torch's layer of the same name."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowband._calls import arguments as _arguments
from rowband._calls.arguments import Ints, Padding, axes_given, one_of, real, sides, whole, wholes
from rowband._graph.axes import C, H
from rowband._graph.ops.movement import reshape, transpose
from rowband._graph.ops.resizing import Sampling, Target, resize, scaled_size
from rowband._graph.values import Value
from rowband._layers.layer import Layer
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.ops import padding as padding_ops
from rowband.planner.ops import pooling, resizing

# For each mode of resizing: its blend, and how many axes it is for, if not either number.
_MODES = {
    "nearest": ("nearest", 0),
    "bilinear": ("linear", 2),
    "bicubic": ("cubic", 2),
    "trilinear": ("linear", 3),
}


def _as_given(each: Sequence[Any]) -> Any:
    """One entry stands for every axis, and stays one."""
    return each if each[1:] else each[0]


def _resizing(
    sampling: Sampling, sizes: Sequence[int], factors: Sequence[float]
) -> Callable[[Value], Value]:
    def build(x: Value) -> Value:
        given = enumerate(zip(x.shape[H:], itertools.cycle(sizes or factors)), H)
        targets = {
            axis: Target(int(to)) if sizes else Target(scaled_size(n, to), to)
            for axis, (n, to) in given
        }
        return resize(x, sampling, targets)

    return build


def _pool(
    label: str,
    mode: str,
    size: tuple[int, ...],
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil: bool,
) -> pooling.Pool:
    windows, same = _arguments.windows(
        label, size, size if stride is None else stride, padding, dilation
    )
    if any(max(window.before, window.after) >= window.span for window in windows):
        raise GeometryError(f"{label}: padding={padding!r} must be less than the kernel, {size}")
    return pooling.Pool(mode, windows, same, bool(ceil))


class _MaxPool(Layer):
    _kind = "max_pool"
    _spatial_axes: int

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        *,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> None:
        size = wholes(kernel_size, f"{self._label(name)}: kernel_size", self._spatial_axes)
        op = _pool(self._label(name), "max", size, stride, padding, dilation, ceil_mode)
        self._define(
            op,
            Parameters(),
            name,
            kernel_size=size,
            **_arguments.window_arguments(op.windows, op.same),
            ceil_mode=op.ceil_mode,
        )


class MaxPool2d(_MaxPool):
    """The largest value in each window. The stride defaults to the kernel size."""

    _spatial_axes = 2


class MaxPool3d(_MaxPool):
    """As `MaxPool2d`, on volumes."""

    _spatial_axes = 3


class _AvgPool(Layer):
    _kind = "avg_pool"
    _spatial_axes: int

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        *,
        name: str | None = None,
    ) -> None:
        mode = "mean_with_padding" if count_include_pad else "mean_of_pixels"
        size = wholes(kernel_size, f"{self._label(name)}: kernel_size", self._spatial_axes)
        op = _pool(self._label(name), mode, size, stride, padding, 1, ceil_mode)
        arguments = _arguments.window_arguments(op.windows, op.same)
        self._define(
            op,
            Parameters(),
            name,
            kernel_size=size,
            stride=arguments["stride"],
            padding=arguments["padding"],
            ceil_mode=op.ceil_mode,
            count_include_pad=bool(count_include_pad),
        )


class AvgPool2d(_AvgPool):
    """The mean of each window. The stride defaults to the kernel size."""

    _spatial_axes = 2


class AvgPool3d(_AvgPool):
    """As `AvgPool2d`, on volumes."""

    _spatial_axes = 3


class GlobalAvgPool2d(Layer):
    """The mean of each channel, as an image of one pixel. Arithmetic spreads it over an image."""

    _kind = "global_pool"

    def __init__(self, *, name: str | None = None) -> None:
        self._define(pooling.GlobalPool("mean"), Parameters(), name)


class GlobalMaxPool2d(Layer):
    """The largest value of each channel, as an image of one pixel."""

    _kind = "global_max_pool"

    def __init__(self, *, name: str | None = None) -> None:
        self._define(pooling.GlobalPool("max"), Parameters(), name)


class Resize(Layer):
    """To a size, or by any factors, as torch's `interpolate`.

    `mode` is "nearest", "bilinear", "bicubic" or "trilinear". With `antialias` it resamples as
    Pillow does.
    """

    _kind = "resize"

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
        *,
        antialias: bool = False,
        name: str | None = None,
    ) -> None:
        label = self._label(name)
        kind, axes = _MODES[one_of(mode, f"{label}: mode", list(_MODES))]
        if (size is None) == (scale_factor is None):
            raise GeometryError(f"{label}: give either size or scale_factor")
        if (align_corners or antialias) and kind == "nearest":
            option = "align_corners" if align_corners else "antialias"
            raise GeometryError(f"{label}: {option} does not apply to mode='nearest'")
        axes = axes or axes_given(scale_factor if size is None else size)
        sizes = () if size is None else wholes(size, f"{label}: size", axes)
        given = _arguments.for_each_axis(
            0 if sizes else scale_factor, f"{label}: scale_factor", axes
        )
        factors = tuple(float(np.float32(real(each, f"{label}: scale_factor"))) for each in given)
        if not sizes and not all(0 < factor < math.inf for factor in factors):
            raise GeometryError(f"{label}: scale_factor={scale_factor!r} must be positive")
        placing = "align_corners" if align_corners else "half_pixel"
        sampling = Sampling(
            kind, "asymmetric" if kind == "nearest" else placing, by_sizes=bool(sizes)
        )
        if antialias:
            sampling = sampling._replace(cubic_a=-0.5, antialias=True, exclude_outside=True)
        self._spatial_axes = axes if axes > 1 else None
        amounts = {"size": None, "scale_factor": None}
        amounts["size" if sizes else "scale_factor"] = _as_given(sizes or factors)
        switches = {"align_corners": bool(align_corners), "antialias": bool(antialias)}
        self._compose(_resizing(sampling, sizes, factors), name, **amounts, mode=mode, **switches)


class Upsample(Layer):
    """Enlarge by whole factors. `mode` is "nearest", "bilinear" or "trilinear"."""

    _kind = "upsample"

    def __init__(
        self,
        scale_factor: Ints | float = 2,
        mode: str = "nearest",
        align_corners: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        label = self._label(name)
        factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor]
        if any(isinstance(factor, float) and not factor.is_integer() for factor in factors):
            raise GeometryError(f"{label}: scale_factor={scale_factor!r} must be whole numbers")
        _, axes = _MODES[one_of(mode, f"{label}: mode", ("nearest", "bilinear", "trilinear"))]
        factors = [int(f) if isinstance(f, float) else f for f in factors]
        scale = wholes(factors, f"{label}: scale_factor", axes or axes_given(factors))
        if mode == "nearest" and align_corners:
            raise GeometryError(f"{label}: align_corners does not apply to mode='nearest'")
        placing = "align_corners" if align_corners else "half_pixel"
        given = {
            "scale_factor": _as_given(scale),
            "mode": mode,
            "align_corners": bool(align_corners),
        }
        if mode == "trilinear":
            self._spatial_axes = axes
            self._compose(_resizing(Sampling("linear", placing), (), scale), name, **given)
        else:
            op = resizing.Upsample(scale, placing if axes else mode)
            self._define(op, Parameters(), name, **given)


class PixelShuffle(Layer):
    """C*r*r channels become C channels, r times as high and as wide."""

    _kind = "pixel_shuffle"

    def __init__(self, upscale_factor: int, *, name: str | None = None) -> None:
        factor = whole(upscale_factor, f"{self._label(name)}: upscale_factor")
        self._define(resizing.Shuffle(factor), Parameters(), name, upscale_factor=factor)


class PixelUnshuffle(Layer):
    """C channels become C*r*r channels, with an r-th of the height and of the width."""

    _kind = "pixel_unshuffle"
    _spatial_axes = 2

    def __init__(self, downscale_factor: int, *, name: str | None = None) -> None:
        r = whole(downscale_factor, f"{self._label(name)}: downscale_factor")

        def build(x: Value) -> Value:
            batch, channels, height, width = x.shape
            if height % r or width % r:
                raise GeometryError(f"factor {r} must divide {height} and {width}")
            blocks = reshape(x, (batch, channels, height // r, r, width // r, r))
            moved = transpose(blocks, (0, C, 3, 5, 2, 4))
            return reshape(moved, (batch, channels * r * r, height // r, width // r))

        self._compose(build, name, lambda inputs: inputs[0] * r * r, downscale_factor=r)


class Pad(Layer):
    """Add to the edges. `mode` is "constant" (or "zeros"), "reflect" or "replicate"."""

    _kind = "pad"

    def __init__(
        self,
        padding: Padding,
        mode: str = "constant",
        value: float = 0.0,
        *,
        name: str | None = None,
    ) -> None:
        label = self._label(name)
        amounts, value = (
            sides(padding, f"{label}: padding", axes_given(padding)),
            real(value, f"{label}: value"),
        )
        one_of(mode, f"{label}: mode", ("constant", "zeros", "reflect", "replicate"))
        if value and mode != "constant":
            raise GeometryError(f"{label}: value={value} applies only to mode='constant'")
        op = padding_ops.Pad(amounts, "constant" if mode == "zeros" else mode, value)
        self._define(op, Parameters(), name, padding=amounts, mode=mode, value=value)


class Crop(Layer):
    """Remove from the edges. `cropping` has the forms of `padding`."""

    _kind = "crop"

    def __init__(self, cropping: Padding, *, name: str | None = None) -> None:
        amounts = sides(cropping, f"{self._label(name)}: cropping", axes_given(cropping))
        op = padding_ops.Pad(tuple((-before, -after) for before, after in amounts), "constant")
        self._define(op, Parameters(), name, cropping=amounts)
