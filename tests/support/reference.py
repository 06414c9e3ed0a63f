"""Every operator in float64 on whole NCHW or NCDHW images, written from its definition."""

import math

import numpy as np
from scipy import special

PAD_MODES = {"zeros": "constant", "constant": "constant", "reflect": "reflect", "replicate": "edge"}

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x < 0, 0.01 * x, x),
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def each(value, axes=2):
    return tuple(value) if isinstance(value, tuple | list) else (value,) * axes


def sides(value, axes):
    return tuple(map(each, each(value, axes)))


def _per_channel(bias, y):
    return np.asarray(bias, float).reshape(-1, *(1,) * (y.ndim - 2))


def amounts(padding, extents, spans, strides):
    if padding == "same":
        totals = [
            max((-(-extent // stride) - 1) * stride + span - extent, 0)
            for extent, span, stride in zip(extents, spans, strides, strict=True)
        ]
        return tuple((total // 2, total - total // 2) for total in totals)
    return sides(0 if padding == "valid" else padding, len(extents))


def pad(x, padding, mode="constant", value=0.0):
    extra = {"constant_values": value} if PAD_MODES[mode] == "constant" else {}
    return np.pad(x, ((0, 0), (0, 0), *sides(padding, x.ndim - 2)), PAD_MODES[mode], **extra)


def reached(first, count, stride):
    return slice(first, first + (count - 1) * stride + 1, stride)


def mixed(matrices, x):
    """Each pixel's channels times (groups, outputs, inputs) matrices, one for each group."""
    groups, outputs, inputs = matrices.shape
    products = np.ascontiguousarray(matrices) @ x.reshape(
        len(x), groups, inputs, math.prod(x.shape[2:])
    )
    return products.reshape(len(x), groups * outputs, *x.shape[2:])


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"):
    """A sum over the taps."""
    x, weight = np.asarray(x, float), np.asarray(weight, float)
    size = weight.shape[2:]
    stride, dilation = each(stride, len(size)), np.array(each(dilation, len(size)))
    spans = ((np.array(size) - 1) * dilation + 1).tolist()
    x = pad(x, amounts(padding, x.shape[2:], spans, stride), padding_mode)
    extents = (np.array(x.shape[2:]) - spans) // stride + 1
    weight = weight.reshape(groups, -1, *weight.shape[1:])
    y = sum(
        mixed(weight[..., *tap], x[..., *map(reached, tap * dilation, extents, stride)])
        for tap in np.ndindex(size)
    )
    return y if bias is None else y + _per_channel(bias, y)


def conv_transpose(
    x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
):
    """Each tap adds its products to the pixels that it reaches."""
    x, weight = np.asarray(x, float), np.asarray(weight, float)
    size = weight.shape[2:]
    stride, dilation = each(stride, len(size)), np.array(each(dilation, len(size)))
    extents = (np.array(x.shape[2:]) - 1) * stride + (np.array(size) - 1) * dilation + 1
    y = np.zeros((len(x), groups * weight.shape[1], *(extents + each(output_padding, len(size)))))
    weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    for tap in np.ndindex(size):
        y[..., *map(reached, tap * dilation, x.shape[2:], stride)] += mixed(weight[..., *tap], x)
    y = crop(y, padding)
    return y if bias is None else y + _per_channel(bias, y)


def crop(x, cropping):
    pairs = zip(sides(cropping, x.ndim - 2), x.shape[2:], strict=True)
    return x[..., *(slice(before, n - after) for (before, after), n in pairs)]


def _pool(x, reduce, size, stride, padding, dilation, ceil_mode):
    """`reduce` gets the window's pixels, and the window's area within the padded image."""
    size, stride, dilation = (each(n, x.ndim - 2) for n in (size, stride or size, dilation))
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    pairs = amounts(padding, x.shape[2:], spans, stride)
    axes = []
    for extent, span, step, gap, (before, after) in zip(
        x.shape[2:], spans, stride, dilation, pairs, strict=True
    ):
        last = extent + after - span + (step - 1) * ceil_mode
        taps = [
            np.arange(s, s + span, gap)
            for s in range(-before, last + 1, step)
            if s < extent or not ceil_mode
        ]
        axes.append([(t[(t >= 0) & (t < extent)], np.sum(t < extent + after)) for t in taps])
    y = np.empty((*x.shape[:2], *map(len, axes)))
    for place in np.ndindex(y.shape[2:]):
        taps, areas = zip(*map(list.__getitem__, axes, place), strict=True)
        window = x[:, :, *np.ix_(*taps)]
        y[:, :, *place] = reduce(
            window.reshape(*x.shape[:2], math.prod(map(len, taps))), math.prod(areas)
        )
    return y


def max_pool(x, size, stride=None, padding=0, dilation=1, ceil_mode=False):
    def largest(window, _):
        return window.max(axis=2, initial=-np.inf)

    return _pool(x, largest, size, stride, padding, dilation, ceil_mode)


def avg_pool(x, size, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    def mean(window, area):
        return window.sum(axis=2) / area if count_include_pad else window.mean(axis=2)

    return _pool(x, mean, size, stride, padding, 1, ceil_mode)


def upsample(x, scale, mode="nearest", align_corners=False):
    for axis, factor in enumerate(each(scale, x.ndim - 2), 2):
        size = x.shape[axis]
        if mode == "nearest":
            x = np.repeat(x, factor, axis)
            continue
        places = (np.arange(size * factor) + 0.5) / factor - 0.5
        if align_corners:
            places = np.linspace(0, size - 1, size * factor)
        matrix = np.stack([np.interp(places, np.arange(size), unit) for unit in np.eye(size)])
        x = np.moveaxis(np.tensordot(x, matrix, (axis, 0)), -1, axis)
    return x


def pixel_shuffle(x, factor):
    images, _, height, width = x.shape
    blocks = x.reshape(images, -1, factor, factor, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(images, -1, height * factor, width * factor)


def assert_close(actual, expected, tolerance=5e-5, scale=None):
    assert actual.shape == expected.shape
    scale = np.abs(expected).max() if scale is None else scale
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-12)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype and (
        actual.dtype == np.float32 or actual.dtype.kind != "f"
    )
    np.testing.assert_array_equal(
        actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}")
    )
