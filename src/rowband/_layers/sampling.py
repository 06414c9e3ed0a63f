"""Layers that change an image's size. Each follows torch's layer of the same name."""

import math
from collections.abc import Sequence

import numpy as np

from rowband._calls import arguments as _arguments
from rowband._calls.arguments import Ints, Padding, one_of, pair, real, sides, whole
from rowband._graph.axes import C, H, W
from rowband._graph.ops.movement import reshape, transpose
from rowband._graph.ops.resizing import Sampling, Target, resize, scaled_size
from rowband._graph.values import Value
from rowband._layers.layer import Layer
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.ops import padding as padding_ops
from rowband.planner.ops import pooling, resizing


def _pool(
    label: str,
    mode: str,
    size: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil: bool,
) -> pooling.Pool:
    size = pair(size, f"{label}: kernel_size")
    windows, same = _arguments.windows(
        label, size, size if stride is None else stride, padding, dilation
    )
    if any(max(window.before, window.after) >= window.span for window in windows):
        raise GeometryError(f"{label}: padding={padding!r} must be less than the kernel, {size}")
    return pooling.Pool(mode, windows, same, bool(ceil))


class MaxPool2d(Layer):
    """The largest value in each window. The stride defaults to the kernel size."""

    _kind = "max_pool"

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
        op = _pool(self._label(name), "max", kernel_size, stride, padding, dilation, ceil_mode)
        self._define(
            op,
            Parameters(),
            name,
            kernel_size=tuple(window.size for window in op.windows),
            **_arguments.window_arguments(op.windows, op.same),
            ceil_mode=op.ceil_mode,
        )


class AvgPool2d(Layer):
    """The mean of each window. The stride defaults to the kernel size."""

    _kind = "avg_pool"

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
        op = _pool(self._label(name), mode, kernel_size, stride, padding, 1, ceil_mode)
        arguments = _arguments.window_arguments(op.windows, op.same)
        self._define(
            op,
            Parameters(),
            name,
            kernel_size=tuple(window.size for window in op.windows),
            stride=arguments["stride"],
            padding=arguments["padding"],
            ceil_mode=op.ceil_mode,
            count_include_pad=bool(count_include_pad),
        )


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

    `mode` is "nearest", "bilinear" or "bicubic". With `antialias` it resamples as Pillow does.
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
        label, kinds = (
            self._label(name),
            {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"},
        )
        kind = kinds[one_of(mode, f"{label}: mode", list(kinds))]
        if (size is None) == (scale_factor is None):
            raise GeometryError(f"{label}: give either size or scale_factor")
        if (align_corners or antialias) and kind == "nearest":
            option = "align_corners" if align_corners else "antialias"
            raise GeometryError(f"{label}: {option} does not apply to mode='nearest'")
        sizes = None if size is None else pair(size, f"{label}: size")
        given = _arguments.two(
            scale_factor or 0, f"{label}: scale_factor", "a number or (rows, columns)"
        )
        factors = tuple(float(np.float32(real(each, f"{label}: scale_factor"))) for each in given)
        if sizes is None and not all(0 < factor < math.inf for factor in factors):
            raise GeometryError(f"{label}: scale_factor={scale_factor!r} must be positive")
        placing = "align_corners" if align_corners else "half_pixel"
        sampling = Sampling(
            kind, "asymmetric" if kind == "nearest" else placing, by_sizes=bool(sizes)
        )
        if antialias:
            sampling = sampling._replace(cubic_a=-0.5, antialias=True, exclude_outside=True)

        def build(x: Value) -> Value:
            scaled = (
                Target(scaled_size(n, f), f) for n, f in zip(x.shape[H:], factors, strict=True)
            )
            targets = map(Target, sizes) if sizes else scaled
            return resize(x, sampling, dict(zip((H, W), targets, strict=True)))

        amounts = {"size": sizes, "scale_factor": None if sizes else factors}
        switches = {"align_corners": bool(align_corners), "antialias": bool(antialias)}
        self._compose(build, name, **amounts, mode=mode, **switches)


class Upsample(Layer):
    """Enlarge by whole factors. `mode` is "nearest" or "bilinear"."""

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
        scale = pair(
            [int(f) if isinstance(f, float) else f for f in factors], f"{label}: scale_factor"
        )
        placing = "align_corners" if align_corners else "half_pixel"
        if one_of(mode, f"{label}: mode", ("nearest", "bilinear")) == "nearest":
            if align_corners:
                raise GeometryError(f"{label}: align_corners applies only to mode='bilinear'")
            placing = mode
        self._define(
            resizing.Upsample(scale, placing),
            Parameters(),
            name,
            scale_factor=scale,
            mode=mode,
            align_corners=bool(align_corners),
        )


class PixelShuffle(Layer):
    """C*r*r channels become C channels, r times as high and as wide."""

    _kind = "pixel_shuffle"

    def __init__(self, upscale_factor: int, *, name: str | None = None) -> None:
        factor = whole(upscale_factor, f"{self._label(name)}: upscale_factor")
        self._define(resizing.Shuffle(factor), Parameters(), name, upscale_factor=factor)


class PixelUnshuffle(Layer):
    """C channels become C*r*r channels, with an r-th of the height and of the width."""

    _kind = "pixel_unshuffle"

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
    """Add rows and columns. `mode` is "constant" (or "zeros"), "reflect" or "replicate"."""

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
        amounts, value = sides(padding, f"{label}: padding"), real(value, f"{label}: value")
        one_of(mode, f"{label}: mode", ("constant", "zeros", "reflect", "replicate"))
        if value and mode != "constant":
            raise GeometryError(f"{label}: value={value} applies only to mode='constant'")
        op = padding_ops.Pad(amounts, "constant" if mode == "zeros" else mode, value)
        self._define(op, Parameters(), name, padding=amounts, mode=mode, value=value)


class Crop(Layer):
    """Remove rows and columns from the edges. `cropping` has the forms of `padding`."""

    _kind = "crop"

    def __init__(self, cropping: Padding, *, name: str | None = None) -> None:
        amounts = (top, bottom), (left, right) = sides(cropping, f"{self._label(name)}: cropping")
        op = padding_ops.Pad(((-top, -bottom), (-left, -right)), "constant")
        self._define(op, Parameters(), name, cropping=amounts)
