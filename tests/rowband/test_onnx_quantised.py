"""Quantised operators against integer arithmetic: every sum and every rounding must be the same."""

import numpy as np
import pytest
from drafting import Draft, algorithms
from numpy.lib.stride_tricks import sliding_window_view

import rowband as rb

RANDOM = np.random.default_rng(0)


def integers(dtype, *shape, extreme=False):
    limits = np.iinfo(dtype)
    return RANDOM.integers(
        limits.max - 2 if extreme else limits.min, limits.max, shape, dtype, True
    )


def sums_of(x, x_zero, weight, zero, groups, padding):
    x = np.pad(x.astype(np.int64) - x_zero, [(0, 0)] * 2 + [(padding, padding)] * 2)
    weight = weight.astype(np.int64) - np.reshape(zero, (-1, 1, 1, 1))
    windows = sliding_window_view(x, weight.shape[2:], (2, 3))
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


def saturated(steps, zero):
    limits = np.iinfo(zero.dtype)
    return (np.rint(steps) + zero).clip(limits.min, limits.max).astype(zero.dtype)


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-7), np.int16(301)])
@pytest.mark.parametrize("scale", [0.1, 0.25, 0.0372])
def test_ties_round_as_a_true_division_makes_them(scale, zero):
    scale, draft = np.float32(scale), Draft(21)
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * scale
    x = np.stack([np.nextafter(ties, ties + side) for side in (-1, 0, 1)] + [ties * 1e30])
    x = np.stack([x, -x])[None]
    (q,) = draft.known("QuantizeLinear", [draft.input(x), scale, zero], [None])
    (y,) = draft.known("DequantizeLinear", [q, scale, zero], [None])
    expected = saturated(x / scale, zero)
    assert np.array_equal(draft.load(y)(x), (expected.astype(np.float32) - zero) * scale)
    assert np.array_equal(draft.load(q)(x), expected)


def test_scales_for_each_channel():
    draft, x = Draft(), RANDOM.standard_normal((2, 3, 9, 9), np.float32)
    scale, zero = np.float32([0.01, 0.02, 0.3]), np.int8([-3, 0, 9])
    (q,) = draft.known("QuantizeLinear", [draft.input(x), scale, zero], [None])
    (y,) = draft.known("DequantizeLinear", [q, scale, zero], [None])
    scale, zero = scale[:, None, None], zero[:, None, None]
    expected = (saturated(x / scale, zero).astype(np.float32) - zero) * scale
    assert np.array_equal(draft.load(y)(x), expected)


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize(
    ("channels", "groups", "taps"), [(16, 1, 3), (100, 1, 3), (140, 2, 3), (6, 6, 3), (2, 1, 19)]
)
def test_convolutions_sum_exactly(channels, groups, taps, extreme):
    x = integers(np.uint8, 2, channels, 21, 20, extreme=extreme)
    weight = integers(np.int8, 6, channels // groups, taps, taps, extreme=extreme)
    zeros, draft = (np.uint8(3), np.int8([-128, 0, 5] * 2)), Draft()
    inputs = [draft.input(x), weight, *zeros]
    (y,) = draft.known("ConvInteger", inputs, [None], group=groups, pads=[1] * 4)
    (floats,) = draft.known("Cast", [y], [None], to=1)
    expected = sums_of(x, zeros[0], weight, zeros[1], groups, 1)
    assert np.array_equal(draft.load(y)(x), expected)
    assert np.array_equal(draft.load(floats)(x), expected.astype(np.float32))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("depth", [7, 300, 2100])
def test_products_sum_exactly(depth, given):
    a, b = (integers(np.uint8, *shape, extreme=True) for shape in ((2, 5, depth), (depth, 9)))
    draft, zero = Draft(), integers(np.uint8, 9) // 32
    inputs = [draft.input(a), draft.input(b) if given else b, np.uint8(1), zero]
    (y,) = draft.known("MatMulInteger", inputs, [None])
    assert np.array_equal(draft.load(y)(draft.feed), (a - np.int64(1)) @ (b.astype(int) - zero))


@pytest.mark.parametrize("largest_bias", [1000, 2**26])
def test_a_chain_stays_on_bands_and_keeps_its_bits(largest_bias):
    draft, x = Draft(), RANDOM.random((1, 8, 300, 200), np.float32)
    scale, zero = np.float32(1 / 200), np.uint8(11)
    (q,) = draft.known("QuantizeLinear", [draft.input(x), scale, zero], [None])
    expected = saturated(x / scale, zero)
    for _ in range(2):
        weight, scales = integers(np.int8, 8, 8, 3, 3), RANDOM.uniform(1, 2, 8).astype("f") / 999
        bias = RANDOM.integers(-1000, 1000, 8, np.int32)
        bias[0] = largest_bias + 1
        made = np.float32(scale * 1.1), np.uint8(120)
        inputs = [q, scale, zero, weight, scales, np.zeros(8, np.int8), *made, bias]
        (q,) = draft.known("QLinearConv", inputs, [None], pads=[1] * 4)
        (q,) = draft.known("MaxPool", [q], [None], kernel_shape=[1, 2])
        sums = sums_of(expected, zero, weight, 0, 1, 1) + bias[:, None, None]
        expected = saturated(sums.astype("f") * (scale * scales / made[0])[:, None, None], made[1])
        expected, (scale, zero) = np.maximum(expected[..., 1:], expected[..., :-1]), made
    model = draft.load(*draft.known("DequantizeLinear", [q, scale, zero], [None]))
    expected = (expected.astype(np.float32) - zero) * scale
    for options in ({}, {"memory_limit": "600KiB", "threads": 2}):
        assert np.array_equal(model(x, **options), expected)
    assert {each for each in algorithms(model, x.shape) if "NumPy" in each} <= {"NumPy constant"}


@pytest.mark.parametrize("shape", [(1, 2, 5, 5), (1, 2, 800, 700)])
@pytest.mark.parametrize("shift", [0, 5, -5, None])
def test_dynamic_quantisation(shape, shift):
    x = np.zeros(shape, "f") if shift is None else RANDOM.uniform(-1, 2, shape).astype("f") + shift
    draft, weight = Draft(), integers(np.int8, 1, 2, 1, 1)
    q, scale, zero = draft.known("DynamicQuantizeLinear", [draft.input(x)], [None] * 3)
    (y,) = draft.known("ConvInteger", [q, weight, zero], [None], pads=[1] * 4)
    q, scale, zero, y = draft.load(q, scale, zero, y)(x)
    assert scale == ((x.max(initial=0) - x.min(initial=0)) / np.float32(255) or 1)
    assert (zero.dtype, zero) == (np.uint8, np.rint(-x.min(initial=0) / scale))
    assert np.array_equal(q, saturated(x / scale, zero))
    assert np.array_equal(y, sums_of(q, zero, weight, 0, 1, 1))


def test_scales_of_the_wrong_length():
    draft = Draft()
    y = draft.known("QuantizeLinear", [draft.input(np.ones((1, 3, 2), "f")), [1.0, 2.0]], [None])
    with pytest.raises(rb.GeometryError, match="do not suit axis 1"):
        draft.load(*y)(draft.feed)
