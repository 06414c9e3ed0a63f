"""Windows in parts and products of integers: each method that the planner is offered."""

import numpy as np
import pytest
import reference
from drafting import Draft
from hypothesis import given
from hypothesis import strategies as st
from markers import assert_accurate_in_each_window, mark
from methods import KINDS, one_of, problems
from reference import assert_close, assert_same_bits
from scaffold import noise, only_methods, other_plans

import rowband as rb

ROUNDING = ["rounded winograd", "rounded gemm"]


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_matches_float64_with_the_same_bits_in_any_schedule(kind, data):
    shape, filters, options = data.draw(problems(3 if kind == "winograd" else 8))
    activation = data.draw(st.sampled_from([None, "relu", "leaky_relu", "silu"]))
    x, weight, bias = noise(*shape), noise(*filters, seed=1), noise(filters[0])
    sums = reference.conv(x, weight, bias, **options)
    scale = max(np.abs(sums).max(), 4 * np.sqrt(weight[0].size))
    with one_of(kind, data.draw(st.integers(0, 5)), True):
        layer = rb.Conv2d(weight, bias, activation=activation, **options)
        y = layer(x, precision="fast")
        assert_close(y, reference.ACTIVATIONS[activation](sums), KINDS[kind][2], scale)
        for plan in other_plans(layer, shape, 3, seed=x.size, precision="fast"):
            assert_same_bits(layer(x, plan=plan), y)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_markers_stay_in_their_windows(kind, data):
    shape, filters, options = data.draw(problems())
    x, bias = noise(*shape), noise(filters[0])
    weight = noise(*filters, seed=1) / np.prod(filters[1:]) / 4  # no sum overflows
    mark(x, data)
    with one_of(kind, data.draw(st.integers(0, 5)), True):
        layer = rb.Conv2d(weight, bias, **options)
        y = layer(x, precision="fast")
        assert_accurate_in_each_window(y, x, weight, bias, KINDS[kind][2], **options)
        for plan in other_plans(layer, shape, 2, seed=x.size, precision="fast"):
            np.testing.assert_array_equal(layer(x, plan=plan), y)


def rounded(kind, x, weight, bias=None, **options):
    with one_of(kind, -1):
        return rb.conv2d(x, weight, bias, **options, precision="fast")


@pytest.mark.parametrize("kind", ROUNDING)
@pytest.mark.parametrize("of_weights", [False, True])
@pytest.mark.parametrize("factor", [1e-34, 1e-22, 1e-12, 1e12, 1e22, 1e34])
def test_any_scale_keeps_its_accuracy(kind, of_weights, factor):
    x, weight = noise(1, 24, 13, 15), noise(20, 24, 3, 3)
    (weight if of_weights else x)[...] *= np.float32(factor)
    assert_close(
        rounded(kind, x, weight) / np.float32(factor), reference.conv(x, weight) / factor, 2e-3
    )


@pytest.mark.parametrize("kind", ROUNDING)
def test_zeros_give_the_bias(kind):
    x, weight, bias = noise(1, 24, 40, 40), noise(20, 24, 3, 3), noise(20)
    x[..., 10:, :] = weight[7] = 0
    y = rounded(kind, x, weight, bias)[0]
    assert (y[:, 10:] == bias[:, None, None]).all()
    assert (y[7] == bias[7]).all()


@pytest.mark.parametrize("kind", ROUNDING)
@pytest.mark.parametrize("weights_follow", [False, True])
def test_one_channel_far_larger_than_the_rest(kind, weights_follow):
    x, weight = noise(1, 64, 20, 20), noise(32, 64, 3, 3)
    x[:, 5] *= 1e5
    weight[:, 5] *= 1e-5 if weights_follow else 1
    assert_close(rounded(kind, x, weight), reference.conv(x, weight), 2e-3)


@pytest.mark.parametrize("kind", ROUNDING)
def test_sums_that_reach_the_bound_of_their_norms_do_not_overflow(kind):
    channels = 700 if kind == "rounded gemm" else 256
    x, weight = np.ones((1, channels, 8, 8), np.float32), np.ones((16, channels, 3, 3), np.float32)
    weight[8:] = -1
    assert_close(rounded(kind, x, weight), reference.conv(x, weight), 2e-3)


@pytest.mark.parametrize("kind", ROUNDING)
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_what_is_not_finite_behaves_as_in_float32(kind, activation):
    x, weight = np.abs(noise(1, 16, 12, 12)), noise(20, 16, 3, 3)
    x[0, 2, 6, 6] = np.inf
    spoilt = weight.copy()
    spoilt[3, 0, 1, 1], spoilt[17, 5, 0, 2] = np.inf, np.nan
    for each in (weight, spoilt):
        expected = rb.conv2d(x, each, activation=activation, algorithm="direct")
        np.testing.assert_allclose(
            rounded(kind, x, each, activation=activation), expected, atol=0.05
        )


@given(data=st.data())
def test_sums_of_bytes_are_exact(data):
    shape, filters, options = data.draw(problems())
    rng, draft = np.random.default_rng(shape), Draft()
    x, weight = rng.integers(0, 256, shape, np.uint8), rng.integers(-128, 128, filters, np.int8)
    zero, weight_zero = data.draw(st.sampled_from([(0, 0), (255, 0), (131, 0), (0, 127)]))
    if data.draw(st.booleans()):  # the transforms' largest values
        x, weight = (x & 1) * np.uint8(255), np.full_like(weight, -128)
    bias = rng.integers(-(2**28), 2**28, filters[0], np.int32) >> rng.integers(
        0, 28, filters[0], np.int32
    )
    sums = reference.conv(x - float(zero), weight - float(weight_zero), bias, **options)
    scale = np.float32(0.3)
    inputs = [draft.known("DequantizeLinear", [q, s, z], [None])[0] for q, s, z in (
        (draft.input(x), scale, np.uint8(zero)), (weight, 1.0, np.int8(weight_zero)),
        (bias, scale, np.int32(0)),
    )]  # fmt: skip
    (top, bottom), (left, right) = options["padding"]
    geometry = {"strides": options["stride"], "dilations": options["dilation"]}
    y = draft.known(
        "Conv", inputs, [None], group=options["groups"], pads=[top, left, bottom, right], **geometry
    )
    number = data.draw(st.integers(0, 5))
    with only_methods(lambda offered: [offered[number % len(offered)]], data.draw(st.booleans())):
        model = draft.load(*y)
        assert "exact" in str(model.plan(shape))
        for plan in other_plans(model, shape, 2):
            np.testing.assert_array_equal(model(x, plan=plan), np.rint(sums).astype("f") * scale)
