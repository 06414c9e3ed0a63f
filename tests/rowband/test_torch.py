"""The layers mean what torch's do. `make test-peers` runs these."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from reference import ACTIVATIONS, assert_close
from scaffold import noise

import rowband as rb

pytestmark = pytest.mark.peers

CHANNELS = st.sampled_from([1, 3, 16, 40])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def from_torch(function, *arguments, **options):
    import torch

    tensors = (torch.from_numpy(a).double() if isinstance(a, np.ndarray) else a for a in arguments)
    return getattr(torch.nn.functional, function)(*tensors, **options).numpy()


@given(
    CHANNELS,
    CHANNELS,
    pairs(1, 5),
    pairs(1, 3),
    pairs(0, 4),
    pairs(1, 2),
    st.integers(1, 3),
    st.data(),
)
def test_convolutions(inputs, outputs, size, stride, padding, dilation, groups, data):
    x, bias = noise(2, inputs * groups, 23, 31), noise(outputs * groups)
    weight = noise(outputs * groups, inputs, *size)
    mode = data.draw(st.sampled_from(["zeros", "reflect", "replicate"]))
    padded = from_torch(
        "pad", x, (padding[1],) * 2 + (padding[0],) * 2, mode.replace("zeros", "constant")
    )
    expected = from_torch("conv2d", padded, weight, bias, stride, 0, dilation, groups)
    assert_close(
        rb.conv2d(x, weight, bias, stride, padding, dilation, groups, padding_mode=mode), expected
    )

    extra = tuple(
        data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
    )
    arguments = (
        noise(inputs * groups, outputs, *size),
        bias,
        stride,
        padding,
        extra,
        groups,
        dilation,
    )
    assert_close(rb.ConvTranspose2d(*arguments)(x), from_torch("conv_transpose2d", x, *arguments))


@given(pairs(5, 20), pairs(1, 5), pairs(1, 4), pairs(0, 2), st.booleans(), st.booleans())
def test_pools(extents, size, stride, padding, ceil_mode, count_include_pad):
    assume(all(2 * p <= k for p, k in zip(padding, size, strict=True)))
    x, window = noise(1, 5, *extents), (size, stride, padding)
    assert_close(
        rb.MaxPool2d(*window, ceil_mode=ceil_mode)(x),
        from_torch("max_pool2d", x, *window, ceil_mode=ceil_mode),
        0,
    )
    arguments = *window, ceil_mode, count_include_pad
    assert_close(rb.AvgPool2d(*arguments)(x), from_torch("avg_pool2d", x, *arguments))


@given(
    pairs(1, 9),
    pairs(1, 5),
    st.sampled_from([("nearest", None), ("bilinear", False), ("bilinear", True)]),
)
def test_upsampling(extents, scale, how):
    x = noise(2, 18, *extents)
    assert_close(rb.Upsample(scale, *how)(x), from_torch("interpolate", x, None, scale, *how))
    assert_close(rb.PixelShuffle(3)(x), from_torch("pixel_shuffle", x, 3), 0)


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name])
def test_activations(name):
    x = 4 * noise(1, 3, 40, 40)
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    expected = from_torch(name.replace("gelu_tanh", "gelu").replace("hard_", "hard"), x, **options)
    assert_close(rb.Activation(name)(x), expected, 1e-6)


def test_a_residual_block_from_torch_modules():
    import torch

    torch.manual_seed(0)
    conv, norm = torch.nn.Conv2d(32, 32, 3, padding=1), torch.nn.BatchNorm2d(32).eval()
    for vector in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
        vector.uniform_(0.5, 2)
    x, source = torch.randn(2, 32, 50, 60), rb.Input(32)
    y = rb.Conv2d(conv.weight, conv.bias, conv.stride, conv.padding)(source)
    y = rb.BatchNorm2d(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps)(y)
    net, out = rb.Model(source, rb.Activation("relu")(y + source)), torch.zeros_like(x)
    net(x, out=out)
    assert_close(out.numpy(), (norm(conv(x)) + x).relu().detach().numpy())
