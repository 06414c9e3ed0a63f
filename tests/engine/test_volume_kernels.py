"""Every kernel that takes a volume, against float64, and with the same bits in any schedule."""

import numpy as np
import pytest
import reference
from hypothesis import assume, given, reject
from hypothesis import strategies as st
from methods import volume_problems
from reference import assert_close, assert_same_bits
from scaffold import noise, only_kernel, only_methods, other_plans

import rowband as rb
from rowband.planner.kernels.specs import FLOATS

SHAPES = st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 16, 21]), *[st.integers(1, 13)] * 3)


def triples(*values):
    return st.tuples(*[st.sampled_from(values)] * 3)


def check(layer, x, expected, tolerance=5e-5):
    y = layer(x)
    assert_close(y, expected, tolerance)
    for plan in other_plans(layer, x.shape, 3, seed=x.size):
        assert_same_bits(layer(x, plan=plan), y)


def one_named(name, number):
    def choose(offered):
        own = [each for each in offered if (each.name, each.arithmetic) == (name, FLOATS)]
        own = [each for each in own if not each.planar_input]
        return [own[number % len(own)]] if own else reject()

    return only_methods(choose)


@pytest.mark.parametrize("name", ["gemm", "winograd"])
@given(volume_problems(1), st.integers(0, 11), st.sampled_from([None, "leaky_relu", "silu"]))
def test_a_convolution_with_a_residual(name, problem, number, activation):
    shape, filters, options = problem
    x, bias = noise(*shape), noise(filters[0])
    weight = noise(*filters) / np.float32(np.sqrt(np.prod(filters[1:])))
    sums = reference.conv(x, weight, bias, **options)
    other, function = noise(*sums.shape, seed=1), reference.ACTIVATIONS[activation]
    with one_named(name, number):
        check(rb.Conv3d(weight, bias, activation=activation, **options), x, function(sums))
        inputs = [rb.Input(), rb.Input()]
        y = rb.Activation(activation or "relu6")(
            rb.Conv3d(weight, bias, **options)(inputs[0]) + inputs[1]
        )
        expected = reference.ACTIVATIONS[activation or "relu6"](sums + other)
        assert_close(rb.Model(inputs, y)([x, other]), expected, scale=abs(sums + other).max())


@given(SHAPES, triples(1, 2, 3), triples(1, 1, 2), st.sampled_from(["zeros", "replicate"]))
def test_the_chosen_kernel_with_same_padding(shape, size, stride, mode):
    x, weight = noise(*shape), noise(5, shape[1], *size)
    options = {"stride": stride, "padding": "same", "padding_mode": mode}
    check(rb.Conv3d(weight, **options), x, reference.conv(x, weight, **options))


@given(SHAPES, triples(1, 3, 5, 7), triples(1, 1, 2), triples(1, 1, 2))
def test_depthwise(shape, size, stride, dilation):
    assume(shape[1] > 1)
    x, weight = noise(*shape), noise(shape[1], 1, *size)
    options = {"stride": stride, "padding": "same", "dilation": dilation, "groups": shape[1]}
    with only_kernel("depthwise"):
        layer = rb.Conv3d(weight, activation="hard_swish", **options)
        check(layer, x, reference.ACTIVATIONS["hard_swish"](reference.conv(x, weight, **options)))


@given(SHAPES, triples(1, 2, 3, 4), triples(1, 2, 2, 3), triples(0, 0, 1), st.booleans())
def test_a_transposed_convolution(shape, size, stride, padding, extra):
    assume(
        all(
            (n - 1) * s + k > 2 * p
            for n, s, k, p in zip(shape[2:], stride, size, padding, strict=True)
        )
    )
    x, weight, bias = noise(*shape), noise(shape[1], 9, *size), noise(9)
    arguments = weight, bias, stride, padding, tuple((n - 1) * extra for n in stride)
    check(rb.ConvTranspose3d(*arguments), x, reference.conv_transpose(x, *arguments))


@pytest.mark.parametrize("groups", [1, 4, 20])
@pytest.mark.parametrize("stride", [(3, 1, 1), (1, 3, 1), (1, 1, 3), (3, 3, 3)])
def test_phases_that_no_tap_reaches(stride, groups):
    x, weight, bias = noise(1, 20, 4, 5, 6), noise(20, 20 // groups, 2, 2, 2), noise(20)
    expected = reference.conv_transpose(x, weight, bias, stride, groups=groups)
    check(rb.ConvTranspose3d(weight, bias, stride, groups=groups), x, expected)


@given(SHAPES, triples(1, 2, 2, 3), triples(1, 2), st.booleans(), st.booleans(), st.booleans())
def test_pools(shape, size, stride, pads, ceil, counts):
    assume(all(n >= k for n, k in zip(shape[2:], size, strict=True)))
    x, padding = noise(*shape), tuple(k // 2 * pads for k in size)
    largest = rb.MaxPool3d(size, stride, padding, ceil_mode=ceil)
    check(largest, x, reference.max_pool(x, size, stride, padding, 1, ceil), 0)
    arguments = size, stride, padding, ceil, counts
    check(rb.AvgPool3d(*arguments), x, reference.avg_pool(x.astype(float), *arguments))


@given(SHAPES, triples(1, 2, 3), st.sampled_from(["nearest", "trilinear"]), st.booleans())
def test_enlarging(shape, scale, mode, corners):
    x, corners = noise(*shape), corners and mode != "nearest"
    check(rb.Upsample(scale, mode, corners), x, reference.upsample(x, scale, mode, corners))


@given(
    SHAPES, triples((0, 0), (1, 2), (3, 0)), st.sampled_from(["constant", "reflect", "replicate"])
)
def test_padding_and_cropping(shape, amounts, mode):
    assume(mode != "reflect" or min(shape[2:]) > 3)
    x, value = noise(*shape), 1.5 * (mode == "constant")
    padded = reference.pad(x, amounts, mode, value)
    check(rb.Pad(amounts, mode, value), x, padded, 0)
    check(rb.Crop(amounts), padded, x, 0)


@pytest.mark.parametrize("shape", [(2, 6, 3, 4, 5), (1, 18, 21, 19, 45), (1, 4, 1, 200, 170)])
def test_norms_and_global_pools(shape):
    x, axes = noise(*shape) * 3 + 100, (2, 3, 4)
    wide = x.astype(float)

    def standard(x, axes):
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)

    check(rb.InstanceNorm3d(), x, standard(wide, axes))
    check(rb.GroupNorm(2), x, standard(wide.reshape(len(x), 2, -1), 2).reshape(shape))
    check(rb.LayerNorm(), x, standard(wide, 1))
    check(rb.GlobalAvgPool2d(), x, wide.mean(axes, keepdims=True))
    check(rb.GlobalMaxPool2d(), x, x.max(axes, keepdims=True), 0)
    check(rb.ArgMax(), x, x.argmax(1, keepdims=True), 0)


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_reach_only_their_windows(number, value):
    x, weight = noise(1, 16, 11, 12, 13), noise(16, 16, 3, 3, 3)
    clean = reference.conv(x, weight, padding=1)
    x[0, 3, 5, 0, 7] = value
    with one_named("winograd", number):
        y = rb.Conv3d(weight, padding=1)(x)
    reached = np.zeros(y.shape, bool)
    reached[..., 4:7, :2, 6:9] = True
    np.testing.assert_array_equal(~np.isfinite(y), reached)
    assert_close(y[~reached], clean[~reached])
