"""Convolution and pooling."""

import math
from collections.abc import Sequence

from rowband._calls.arguments import whole
from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import activate, multiply
from rowband._graph.ops.integer_products import dequantised_convolution
from rowband._graph.ops.integers import as_floats, exactly
from rowband._graph.ops.movement import Pad, reshape
from rowband._graph.ops.windows import planes, windowed
from rowband._graph.values import FLOAT32, Value, known
from rowband._importers.onnx.operators.unpooling import places_of_maxima
from rowband._importers.onnx.registry import operator
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError, UnsupportedError
from rowband.planner.geometry import Window, ceil_div
from rowband.planner.ops.convolution import MOST_PHASES, Conv, ConvTranspose
from rowband.planner.ops.pooling import Pool

AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def windows_over(
    x: Value, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> list[Window]:
    count = len(kernel)
    if not count or x.rank != count + 2 or not all(x.shape[1:]):
        axes = {2: "NCHW", 3: "NCDHW"}.get(count, f"batch, channels and {count} more axes")
        raise GeometryError(f"its input has shape {x.shape}; it must be {axes}, and not empty")
    ones, pads = (1,) * count, pads if pads and auto_pad in AUTO_PADS[:2] else (0,) * 2 * count
    columns = kernel, strides or ones, dilations or ones, pads[:count], pads[count:]
    return [
        Window(
            *map(whole, fields[:3], ("kernel_shape", "strides", "dilations")),
            *(whole(side, "pads", 0) for side in fields[3:]),
        )
        for fields in zip(*columns, strict=True)
    ]


def _auto_padded(windows: Sequence[Window], x: Value, auto_pad: str) -> Sequence[Window]:
    if auto_pad.startswith("SAME"):
        windows = [w.padded_to_same(n) for w, n in zip(windows, x.shape[2:], strict=True)]
    if auto_pad == "SAME_LOWER":
        windows = [w._replace(before=w.after, after=w.before) for w in windows]
    return windows


def on_image(windows: Sequence[Window], x: Value, auto_pad: str) -> tuple[Window, ...]:
    """A signal is one row."""
    if len(windows) > 3:
        raise UnsupportedError(f"it is in {len(windows)}-D; at most 3-D is supported")
    return (Window(),) * (len(windows) == 1) + tuple(_auto_padded(windows, x, auto_pad))


def _parameters(weight: Value, bias: Value | None, channels: int, group: int) -> Parameters:
    if not weight.size or weight.shape[0] % whole(group, "group"):
        raise GeometryError(f"a weight of shape {weight.shape} does not suit group={group}")
    if bias is not None and bias.shape != (channels,):
        raise GeometryError(f"the bias has shape {bias.shape}, but there are {channels} channels")
    filters = known(weight).astype(FLOAT32, "C", copy=False)
    return Parameters(
        filters[:, :, None] if weight.rank == 3 else filters,
        None if bias is None else known(bias).astype(FLOAT32, copy=False),
    )


def _absorb_padding(x: Value, windows: tuple[Window, ...]) -> tuple[Value, tuple[Window, ...]]:
    op = x.op
    if (
        not isinstance(op, Pad)
        or (op.mode, op.fill) != ("constant", 0)
        or any(map(any, op.amounts[:2]))
    ):
        return x, windows
    amounts = op.amounts[-len(windows) :]
    return x.inputs[0], tuple(
        window._replace(before=window.before + before, after=window.after + after)
        for window, (before, after) in zip(windows, amounts, strict=True)
    )


@operator("Conv", auto_pad=AUTO_PADS)
def _conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    windows = windows_over(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    x, own = _absorb_padding(x, on_image(windows, x, auto_pad))
    outputs, inputs = map(int, weight.shape[:2])
    op = Conv(inputs * group, outputs, group, own)
    y = windowed(op, x, _parameters(weight, bias, outputs, group))
    return dequantised_convolution(x, weight, bias, op) or y


@operator("ConvTranspose", auto_pad=AUTO_PADS)
def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    windows = windows_over(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if math.prod(window.stride for window in windows) > MOST_PHASES:
        raise UnsupportedError(f"strides={strides} must multiply to at most {MOST_PHASES}")
    for axis, (window, size) in enumerate(zip(windows, x.shape[2:], strict=True)):
        extra, before, after = output_padding[axis] if output_padding else 0, *window[3:]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(windows)] if output_shape else size * window.stride
            total = (size - 1) * window.stride + window.span + extra - wanted
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        windows[axis] = window._replace(before=before, after=after - extra)
    inputs, outputs = int(weight.shape[0]), int(weight.shape[1]) * group
    op = ConvTranspose(inputs, outputs, group, on_image(windows, x, ""))
    y = windowed(op, x, _parameters(weight, bias, outputs, group))
    return dequantised_convolution(x, weight, bias, op) or y


def _fitted(window: Window, size: int, counts_overhang: bool) -> Window:
    """As in ONNX Runtime, a window that overhangs by less than its stride still has one output."""
    excess = window.span - (window.before + size + window.after)
    if not 0 < excess < window.stride:
        return window
    excess = int(excess)
    if counts_overhang:
        return window._replace(after=window.after + excess)
    taps = window.size - ceil_div(excess, window.dilation)
    return window._replace(size=taps, stride=max(window.stride, window.dilation))


def _pool(
    mode: str,
    x: Value,
    windows: Sequence[Window],
    auto_pad: str,
    ceil_mode: int,
    counts_overhang: bool = False,
) -> Value:
    if len(windows) > 3:
        # A maximum or mean over a box is one over its last two axes, and then over the others.
        images, *outer, height, width = x.shape
        flat = reshape(x, (images, math.prod(outer), height, width))
        flat = _pool(mode, flat, windows[-2:], auto_pad, ceil_mode, counts_overhang)
        x = reshape(flat, (images, *outer, math.prod(flat.shape[2:])))
        x = _pool(mode, x, [*windows[:-2], Window()], auto_pad, ceil_mode, counts_overhang)
        return reshape(x, (*x.shape[:-1], *flat.shape[2:]))
    ceil = bool(ceil_mode) and auto_pad in AUTO_PADS[:2]
    fitted = tuple(
        window if ceil else _fitted(window, size, counts_overhang)
        for window, size in zip(on_image(windows, x, auto_pad), planes(x).shape[2:], strict=True)
    )
    return windowed(Pool(mode, fitted, False, ceil), x)


@operator("MaxPool", auto_pad=AUTO_PADS)
def _max_pool(
    x: Value,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
    outputs: int = 1,
) -> list[Value]:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    if x.dtype.itemsize == 1:
        y = exactly(_pool("max", as_floats(x), windows, auto_pad, ceil_mode), x.dtype)
    else:
        y = _pool("max", x, windows, auto_pad, ceil_mode)
    if outputs == 1:
        return [y]
    return [y, places_of_maxima(x, y, _auto_padded(windows, x, auto_pad), bool(storage_order))]


@operator("LpPool", auto_pad=AUTO_PADS)
def _norm_pool(
    x: Value,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    p: int,
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and auto_pad in AUTO_PADS[:2]:
        for axis, (window, size) in enumerate(zip(windows, x.shape[2:], strict=True)):
            reach = window.before + size + window.after - window.span
            extra = int(-reach % window.stride)
            if reach + extra < window.before + size:  # the last window starts on a pixel
                windows[axis] = window._replace(after=window.after + extra)
    powers = activate(activate(x, "abs"), "power", slope=p)
    means = _pool("mean_with_padding", powers, windows, auto_pad, 0, True)
    return activate(multiply(means, math.prod(kernel_shape)), "power", slope=1 / p)


@operator("AveragePool", auto_pad=AUTO_PADS)
def _average_pool(
    x: Value,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    opset: int,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    windows = windows_over(x, kernel_shape, strides, dilations, pads, auto_pad)
    mode = "mean_with_padding" if count_include_pad else "mean_of_pixels"
    counts_overhang = bool(count_include_pad) and opset < 19  # as ONNX Runtime does
    return _pool(mode, x, windows, auto_pad, ceil_mode, counts_overhang)
