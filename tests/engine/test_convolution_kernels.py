"""Each convolution kernel against float64, over all its arguments and around its tile edges."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_same_bits
from scaffold import conv, noise, only_kernel, other_plans

import rowband as rb

DIRECT = [(name, 0, None) for name in ("gemm", "planar", "folded", "depthwise", "stencil")]
WINOGRAD = [("winograd", *pair) for pair in ((2, 3), (4, 3), (6, 3), (2, 5), (4, 5))]
CHANNELS = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 24, 32, 33, 48, 64, 65, 80])


@st.composite
def problems(draw, kernel, size):
    def two(low, high):
        return draw(st.integers(low, high)), draw(st.integers(low, high))

    groups = draw(st.sampled_from([1, 1, 1, 2, 3]))
    inputs, outputs, sizes, stride = draw(CHANNELS), draw(CHANNELS), two(1, 7), two(1, 3)
    if kernel == "depthwise":
        groups, inputs, outputs = 1 + outputs, 1, 1
    elif kernel == "stencil":
        groups, inputs, outputs = inputs, 1, draw(st.integers(1, 3))
        stride = draw(st.sampled_from([(1, 1), (2, 2), (3, 1), (1, 2)]))
    elif kernel == "folded":
        lanes = rb.Machine.detect().vectors.lanes
        inputs, outputs = inputs + inputs % 2, outputs // lanes * lanes + two(1, lanes // 2)[0]
    elif kernel == "planar":
        stride = stride[0], min(stride[1], 2)
    elif kernel == "winograd":
        sizes, stride, outputs = (size, size), (1, 1), outputs if groups == 1 else 16
    dilation = draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (1, 3), (2, 1)]))
    padding = draw(st.sampled_from(["same", "valid", (two(0, 7), two(0, 7)), two(0, 2)]))
    mode = draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate"]))
    least = [
        max((k - 1) * d + 1, 10 * (mode == "reflect")) for k, d in zip(sizes, dilation, strict=True)
    ]
    extents = least[0] + draw(st.integers(0, 20)), least[1] + draw(st.integers(0, 70))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    shapes = (
        (draw(st.integers(1, 2)), groups * inputs, *extents),
        (groups * outputs, inputs, *sizes),
    )
    return *shapes, {**options, "padding_mode": mode}


@pytest.mark.parametrize(("kernel", "tile", "size"), DIRECT + WINOGRAD)
@given(data=st.data())
def test_matches_float64_with_the_same_bits_in_any_schedule(kernel, tile, size, data):
    shape, filters, options = data.draw(problems(kernel, size))
    activation = data.draw(st.sampled_from([None, "relu", "leaky_relu", "tanh"]))
    x, weight, bias = noise(*shape), noise(*filters, seed=1), noise(filters[0])
    sums = reference.conv2d(x, weight, bias, **options)
    scale = max(np.abs(sums).max(), 3 * np.sqrt(weight[0].size))
    with only_kernel(kernel, tile):
        layer = rb.Conv2d(weight, bias, activation=activation, **options)
        y = layer(x, out=np.full(sums.shape, np.nan, np.float32))
        assert_close(y, reference.ACTIVATIONS[activation](sums), 5e-5 if tile else 1e-5, scale)
        for plan in other_plans(layer, shape, 4, seed=x.size):
            assert_same_bits(layer(x, plan=plan), y)
        last = layer(np.ascontiguousarray(x.transpose(0, 2, 3, 1)), channels_last=True)
        assert_same_bits(last.transpose(0, 3, 1, 2), y)


@pytest.mark.parametrize(("kernel", "tile", "size"), DIRECT)
@given(data=st.data())
def test_direct_kernels_are_exact_on_small_integers(kernel, tile, size, data):
    shape, filters, options = data.draw(problems(kernel, size))
    x, weight, bias = (np.rint(3 * noise(*each)) for each in (shape, filters, filters[:1]))
    with only_kernel(kernel, tile):
        y = rb.conv2d(x, weight, bias, **options)
    np.testing.assert_array_equal(y, np.rint(reference.conv2d(x, weight, bias, **options)))


@pytest.mark.parametrize(("kernel", "tile", "size"), DIRECT[:3] + WINOGRAD)
@pytest.mark.parametrize("activation", [None, "relu", "prelu", "hard_swish"])
def test_a_fused_residual_and_activation_give_the_bits_of_separate_steps(
    kernel, tile, size, activation
):
    x, other = noise(2, 34, 19, 23), noise(2, 82, 19, 23)
    x[1, 3, 9, 9] = np.inf
    function = rb.PReLU(noise(82)) if activation == "prelu" else activation or rb.Clip()
    with only_kernel(kernel, tile):
        layer, last = conv(34, 82, size or 3), rb.Activation(function)
        inputs = [rb.Input(), rb.Input()]
        fused = rb.Model(inputs, last(layer(inputs[0]) + inputs[1]))
        np.testing.assert_array_equal(fused([x, other]), last(layer(x) + other))


@pytest.mark.parametrize(("channels", "size"), [(1, 101), (2048, 3), (20000, 1)])
def test_long_sums_of_equal_terms_stay_within_the_direct_bound(channels, size):
    x = np.full((channels, size + 2, size + 20), 0.1, np.float32)
    weight = np.full((16, channels, size, size), 0.7, np.float32)
    y = rb.conv2d(x, weight, algorithm="direct")
    assert_close(
        y, np.full(y.shape, float(x.flat[0]) * float(weight.flat[0]) * weight[0].size), 1e-5
    )


@pytest.mark.heavy
@pytest.mark.parametrize(("channels", "size"), [(256, 3), (2048, 3), (256, 5), (1024, 5)])
@pytest.mark.parametrize("offset", [0, 1])
def test_deep_layers_stay_within_the_auto_bound(channels, size, offset):
    x, weight = noise(1, channels, 24, 24) + offset, noise(16, channels, size, size) + offset
    assert_close(rb.conv2d(x, weight), reference.conv2d(x, weight))


@pytest.mark.parametrize(("kernel", "tile", "size"), DIRECT[:2] + WINOGRAD)
@pytest.mark.parametrize("activation", [None, "relu", "relu6", "leaky_relu"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dilation", [1, 2])
def test_a_non_finite_pixel_reaches_only_the_outputs_that_see_it(
    kernel, tile, size, activation, value, dilation
):
    size = size or 3
    x, weight = np.ones((1, 16, 14, 19), np.float32), np.ones((17, 16, size, size), np.float32)
    expected = reference.conv2d(x, weight, padding="same", dilation=dilation)
    half = size // 2 * dilation
    for row, column in ((5, 5), (9, 14)):
        x[0, 3, row, column] = value
        expected[
            ...,
            row - half : row + half + 1 : dilation,
            column - half : column + half + 1 : dilation,
        ] = value
    with only_kernel(kernel, tile):
        y = rb.conv2d(x, weight, padding="same", dilation=dilation, activation=activation)
    np.testing.assert_allclose(y, reference.ACTIVATIONS[activation](expected), rtol=5e-5)


def test_a_nan_stays_in_its_group():
    x = noise(1, 64, 20, 20)
    x[0, 40, 7, 7] = np.nan
    for groups in (2, 4, 8, 16, 64):
        spoilt = np.isnan(rb.conv2d(x, noise(64, 64 // groups, 3, 3), groups=groups))
        assert spoilt.sum() == 9 * 64 // groups
        assert spoilt[0, 40].sum() == 9


def test_overflow_inside_a_transform_does_not_reach_the_result():
    x, weight = np.clip(noise(1, 16, 12, 12), -1, 1) * 3e38, noise(16, 16, 3, 3) * 1e-3
    with only_kernel("winograd", 4):
        assert_close(rb.conv2d(x, weight), reference.conv2d(x, weight))


@pytest.mark.parametrize("marker", [-9999, 1e8])
def test_direct_keeps_a_huge_pixel_from_its_neighbours(marker):
    rng = np.random.default_rng(0)
    x, weight = rng.random((1, 32, 24, 24), np.float32), rng.random((32, 32, 3, 3), np.float32)
    expected = reference.conv2d(x, weight)
    x[..., 1, 1] = marker
    assert_close(rb.conv2d(x, weight, algorithm="direct")[..., 2:, :], expected[..., 2:, :], 1e-5)
