"""The layers beside convolutions and activations. Each follows torch's layer of the same name."""

import numpy as np
from numpy.typing import ArrayLike

from rowband import _arguments
from rowband._arguments import Ints, Padding, one_of, pair, real, sides, whole
from rowband._arrays import per_channel
from rowband._layer import Layer
from rowband._tensors import affine_op
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner import ops


def _pool(
    label: str,
    mode: str,
    size: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil: bool,
) -> ops.Pool:
    size = pair(size, f"{label}: kernel_size")
    windows, same = _arguments.windows(
        label, size, size if stride is None else stride, padding, dilation
    )
    if any(max(window.before, window.after) >= window.span for window in windows):
        raise GeometryError(f"{label}: padding={padding!r} must be less than the kernel, {size}")
    return ops.Pool(mode, windows, same, bool(ceil))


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
        self._define(ops.GlobalMean(), Parameters(), name)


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
            ops.Upsample(scale, placing),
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
        self._define(ops.Shuffle(factor), Parameters(), name, upscale_factor=factor)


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
        op = ops.Pad(amounts, "constant" if mode == "zeros" else mode, value)
        self._define(op, Parameters(), name, padding=amounts, mode=mode, value=value)


class Crop(Layer):
    """Remove rows and columns from the edges. `cropping` has the forms of `padding`."""

    _kind = "crop"

    def __init__(self, cropping: Padding, *, name: str | None = None) -> None:
        amounts = (top, bottom), (left, right) = sides(cropping, f"{self._label(name)}: cropping")
        op = ops.Pad(((-top, -bottom), (-left, -right)), "constant")
        self._define(op, Parameters(), name, cropping=amounts)


class BatchNorm2d(Layer):
    """Batch norm for inference. After a convolution with no activation, it folds into that."""

    _kind = "batch_norm"

    def __init__(
        self,
        running_mean: ArrayLike,
        running_var: ArrayLike,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> None:
        label = self._label(name)
        given = {
            "running_mean": running_mean,
            "running_var": running_var,
            "weight": weight,
            "bias": bias,
        }
        vectors = {
            key: per_channel(value, f"{label}: {key}")
            for key, value in given.items()
            if value is not None or key.startswith("running")
        }
        lengths = {key: vector.size for key, vector in vectors.items()}
        if len(set(lengths.values())) > 1:
            raise GeometryError(f"{label}: its vectors differ in length: {lengths}")
        eps = real(eps, f"{label}: eps")
        spread = vectors["running_var"].astype(np.float64) + eps
        if not (spread > 0).all():
            raise GeometryError(f"{label}: running_var + eps must be positive, not {spread.min()}")
        exact_scale = vectors.get("weight", 1.0) / np.sqrt(spread)
        scale = exact_scale.astype(np.float32)
        shift = (vectors.get("bias", 0.0) - vectors["running_mean"] * exact_scale).astype(
            np.float32
        )
        self._define(affine_op(scale, shift), Parameters(scale, shift), name, **vectors, eps=eps)
