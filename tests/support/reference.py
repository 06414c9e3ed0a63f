"""Every operator in float64 on whole NCHW images, written from its definition."""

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


def two(value):
    return tuple(value) if isinstance(value, tuple | list) else (value, value)


def amounts(padding, extents, spans, strides):
    if padding == "same":
        totals = [
            max((-(-extent // stride) - 1) * stride + span - extent, 0)
            for extent, span, stride in zip(extents, spans, strides, strict=True)
        ]
        return tuple((total // 2, total - total // 2) for total in totals)
    return tuple(map(two, two(0 if padding == "valid" else padding)))


def pad(x, padding, mode="constant", value=0.0):
    extra = {"constant_values": value} if PAD_MODES[mode] == "constant" else {}
    return np.pad(x, ((0, 0), (0, 0), *map(two, two(padding))), PAD_MODES[mode], **extra)


def reached(first, count, stride):
    return slice(first, first + (count - 1) * stride + 1, stride)


def mixed(matrices, x):
    """Each pixel's channels times (groups, outputs, inputs) matrices, one for each group."""
    images, _, height, width = x.shape
    groups, outputs, inputs = matrices.shape
    products = np.ascontiguousarray(matrices) @ x.reshape(images, groups, inputs, height * width)
    return products.reshape(images, groups * outputs, height, width)


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"):
    """A sum over the taps."""
    x, weight = np.asarray(x, float), np.asarray(weight, float)
    stride, dilation, size = two(stride), np.array(two(dilation)), weight.shape[2:]
    spans = ((np.array(size) - 1) * dilation + 1).tolist()
    x = pad(x, amounts(padding, x.shape[2:], spans, stride), padding_mode)
    extents = (np.array(x.shape[2:]) - spans) // stride + 1
    weight = weight.reshape(groups, -1, *weight.shape[1:])
    y = sum(
        mixed(weight[..., *tap], x[..., *map(reached, tap * dilation, extents, stride)])
        for tap in np.ndindex(size)
    )
    return y if bias is None else y + np.asarray(bias, float)[:, None, None]


def conv_transpose2d(
    x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
):
    """Each tap adds its products to the pixels that it reaches."""
    x, weight = np.asarray(x, float), np.asarray(weight, float)
    stride, dilation, size = two(stride), np.array(two(dilation)), weight.shape[2:]
    extents = (np.array(x.shape[2:]) - 1) * stride + (np.array(size) - 1) * dilation + 1
    y = np.zeros((len(x), groups * weight.shape[1], *(extents + two(output_padding))))
    weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    for tap in np.ndindex(size):
        y[..., *map(reached, tap * dilation, x.shape[2:], stride)] += mixed(weight[..., *tap], x)
    y = crop(y, padding)
    return y if bias is None else y + np.asarray(bias, float)[:, None, None]


def crop(x, cropping):
    (top, bottom), (left, right) = map(two, two(cropping))
    return x[:, :, top : x.shape[2] - bottom, left : x.shape[3] - right]


def _pool(x, reduce, size, stride, padding, dilation, ceil_mode):
    """`reduce` gets the window's pixels, and the window's area within the padded image."""
    size, stride, dilation = two(size), two(size if stride is None else stride), two(dilation)
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    sides = amounts(padding, x.shape[2:], spans, stride)
    axes = []
    for extent, span, step, gap, (before, after) in zip(
        x.shape[2:], spans, stride, dilation, sides, strict=True
    ):
        last = extent + after - span + (step - 1) * ceil_mode
        taps = [
            np.arange(s, s + span, gap)
            for s in range(-before, last + 1, step)
            if s < extent or not ceil_mode
        ]
        axes.append([(t[(t >= 0) & (t < extent)], np.sum(t < extent + after)) for t in taps])
    y = np.empty((*x.shape[:2], len(axes[0]), len(axes[1])))
    for i, (rows, height) in enumerate(axes[0]):
        for j, (columns, width) in enumerate(axes[1]):
            y[:, :, i, j] = reduce(x[:, :, rows[:, None], columns], height * width)
    return y


def max_pool(x, size, stride=None, padding=0, dilation=1, ceil_mode=False):
    def largest(window, _):
        return window.max(axis=(2, 3), initial=-np.inf)

    return _pool(x, largest, size, stride, padding, dilation, ceil_mode)


def avg_pool(x, size, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    def mean(window, area):
        return window.sum(axis=(2, 3)) / area if count_include_pad else window.mean(axis=(2, 3))

    return _pool(x, mean, size, stride, padding, 1, ceil_mode)


def upsample(x, scale, mode="nearest", align_corners=False):
    for axis, factor in enumerate(two(scale), 2):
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
