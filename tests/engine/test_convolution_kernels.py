"""Each convolution kernel against float64, over all its arguments and around its tile edges."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from markers import assert_accurate_in_each_window, mark
from reference import assert_close, assert_same_bits
from scaffold import chain, conv, noise, only_kernel, only_methods, other_plans
from scipy import signal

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
    sums = reference.conv(x, weight, bias, **options)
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
    np.testing.assert_array_equal(y, np.rint(reference.conv(x, weight, bias, **options)))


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


@pytest.mark.parametrize("inputs", [7, 512, 513, 1025, 1030, 2400])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_lone_pixel_has_the_bits_of_one_among_many(inputs, groups):
    x = noise(1, 1, 29, inputs * groups)
    with only_methods(lambda offered: offered[:1]):
        layer = conv(inputs * groups, 200 * groups, 1, groups=groups, activation="relu6")
        many = layer(x, threads=1, channels_last=True)
        assert_same_bits(layer(x[:, :, 5:6], channels_last=True), many[:, :, 5:6])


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
    assert_close(rb.conv2d(x, weight), reference.conv(x, weight))


@pytest.mark.parametrize(("kernel", "tile", "size"), DIRECT[:2] + WINOGRAD)
@pytest.mark.parametrize("activation", [None, "relu", "relu6", "leaky_relu"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dilation", [1, 2])
def test_a_non_finite_pixel_reaches_only_the_outputs_that_see_it(
    kernel, tile, size, activation, value, dilation
):
    size = size or 3
    x, weight = np.ones((1, 16, 14, 19), np.float32), np.ones((17, 16, size, size), np.float32)
    expected = reference.conv(x, weight, padding="same", dilation=dilation)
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


@pytest.mark.parametrize(("kernel", "tile", "size"), WINOGRAD)
@settings(max_examples=settings.default.max_examples // 4)
@given(data=st.data())
def test_markers_stay_in_their_windows_with_the_same_bits_in_any_schedule(kernel, tile, size, data):
    shape, filters, options = data.draw(problems(kernel, size))
    x, bias = noise(*shape), noise(filters[0])
    weight = noise(*filters, seed=1) / np.prod(filters[1:]) / 4  # no sum overflows
    mark(x, data)
    with only_kernel(kernel, tile):
        layer = rb.Conv2d(weight, bias, **options)
        y = layer(x)
        assert_accurate_in_each_window(y, x, weight, bias, **options)
        for plan in other_plans(layer, shape, 3, seed=x.size):
            np.testing.assert_array_equal(layer(x, plan=plan), y)


@pytest.mark.parametrize(("kernel", "tile", "size"), WINOGRAD)
def test_a_marker_is_found_anywhere_in_a_tile_even_if_no_output_shows_it(kernel, tile, size):
    x, weight = noise(64, 16, 12, 12), np.zeros((16, 16, size, size), np.float32)
    weight[..., size // 2, size // 2] = np.eye(16)
    for image in range(64):
        x[image, image % 16, image // 8, image % 8] = 1e12
    with only_kernel(kernel, tile):
        assert_accurate_in_each_window(rb.conv2d(x, weight), x, weight)


@pytest.mark.parametrize(
    "layer",
    [
        chain(32, 3, ends=16),
        conv(16, 16, groups=16),
        conv(16, 3, 7, stride=2),
        rb.ConvTranspose2d(noise(16, 32, 6, 6) / 30, stride=2),
        rb.AvgPool2d(5, 1),
        rb.Upsample(3, mode="bilinear"),
    ],
)
@pytest.mark.parametrize("marker", [-3.4e38, 1e20])
def test_a_marker_reaches_no_further_than_a_nan(layer, marker):
    x = noise(1, 16, 48, 48)
    expected = layer(x)
    x[..., 21, 22] = np.nan
    apart = ~np.isnan(layer(x))
    x[..., 21, 22] = marker
    assert 0.9 < apart.mean() < 1
    assert_close(layer(x)[apart], expected[apart])


@pytest.mark.parametrize(("kernel", "tile", "size"), WINOGRAD)
def test_data_that_is_huge_throughout_holds_no_marker(kernel, tile, size):
    x, weight = noise(1, 16, 19, 23), noise(16, 16, size, size)
    with only_kernel(kernel, tile):
        layer = rb.Conv2d(weight, padding="same")
        assert_same_bits(layer(np.ldexp(x, 40)), np.ldexp(layer(x), 40))


def test_weights_that_are_not_finite_spoil_their_own_channels_only():
    x, weight = np.abs(noise(1, 16, 12, 12)), noise(20, 16, 3, 3)
    expected = reference.conv(x, weight)
    weight[3, 0, 1, 1], weight[17, 5, 0, 2] = np.inf, np.nan
    expected[0, 3], expected[0, 17] = np.inf, np.nan
    with only_kernel("winograd", 4):
        np.testing.assert_allclose(rb.conv2d(x, weight), expected, atol=1e-3)


@pytest.mark.heavy
def test_a_step_that_is_taken_in_turns_is_whole():
    x, weight = np.rint(noise(1, 1, 60, 50000)), np.rint(noise(1, 1, 41, 41))
    layer = rb.Conv2d(weight)
    expected = np.rint(signal.correlate(x.astype(float), weight.astype(float), "valid", "fft"))
    for plan in other_plans(layer, x.shape, 2):
        np.testing.assert_array_equal(layer(x, plan=plan), expected)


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
        assert_close(rb.conv2d(x, weight), reference.conv(x, weight))


@pytest.mark.parametrize("marker", [-9999, 1e8])
def test_direct_keeps_a_huge_pixel_from_its_neighbours(marker):
    rng = np.random.default_rng(0)
    x, weight = rng.random((1, 32, 24, 24), np.float32), rng.random((32, 32, 3, 3), np.float32)
    expected = reference.conv(x, weight)
    x[..., 1, 1] = marker
    assert_close(rb.conv2d(x, weight, algorithm="direct")[..., 2:, :], expected[..., 2:, :], 1e-5)
