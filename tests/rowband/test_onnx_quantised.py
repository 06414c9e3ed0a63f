"""Quantised operators against integer arithmetic: every sum and every rounding must be the same."""

import numpy as np
import pytest
import reference
from drafting import Draft, algorithms
from numpy.lib.stride_tricks import sliding_window_view
from scaffold import other_plans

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
@pytest.mark.parametrize("scale", [0.1, 0.25, 0.0372, 1 - 2**-24, 3e-19, 1e-25, -0.3])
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
    ("channels", "groups", "taps"),
    [(16, 1, 3), (100, 1, 3), (140, 2, 3), (6, 6, 3), (2, 1, 19), (3, 1, 7)],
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


def on_grid(x):
    """The steps of DynamicQuantizeLinear from its zero point, and their scale."""
    scale = (x.max(initial=0) - x.min(initial=0)) / np.float32(255)
    zero = np.uint8(np.rint(-x.min(initial=0) / scale))
    return saturated(x / scale, zero).astype(np.int64) - zero, scale


@pytest.mark.parametrize("kind", [np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(1, 40), (5, 7), (1, 33, 70), (3, 9, 2100), (2, 3, 4, 21)])
def test_a_dynamic_product_is_one_step_with_the_same_bits(shape, kind):
    draft, x = Draft(), RANDOM.uniform(-1, 3, shape).astype("f")
    weight, zeros = integers(kind, shape[-1], 83), integers(kind, 83) * (kind == np.uint8)
    scales = RANDOM.uniform(1, 2, 83).astype("f") / 999
    q, scale, zero = draft.known("DynamicQuantizeLinear", [draft.input(x)], [None] * 3)
    sums = draft.known("MatMulInteger", [q, weight, zero, zeros], [None])
    floats = draft.known("Cast", sums, [None], to=1)
    y = draft.known("Mul", floats + draft.known("Mul", [scale, scales], [None]), [None])
    steps, scale = on_grid(x)
    exact = steps @ (weight.astype(np.int64) - zeros)
    model = draft.load(*y, free=True)
    assert np.array_equal(model(x), exact.astype("f") * (scale * scales))
    assert np.array_equal(draft.load(*sums)(x), exact)
    assert len(algorithms(model, shape)) == 3 or shape[-1] < 8 or len(shape) > 3


@pytest.mark.parametrize("shape", [(1, 20, 9, 11), (2, 9, 40, 37), (1, 8, 9, 20, 40), (1, 8, 50)])
def test_a_dynamic_convolution_pads_with_its_zero_point(shape):
    draft, x, axes = Draft(), RANDOM.uniform(-2, 1, shape).astype("f"), len(shape) - 2
    weight = integers(np.uint8, 19, shape[1], *[3] * axes)
    q, _, zero = draft.known("DynamicQuantizeLinear", [draft.input(x)], [None] * 3)
    sums = draft.known("ConvInteger", [q, weight, zero, np.uint8(77)], [None], pads=[1] * 2 * axes)
    model = draft.load(*draft.known("Cast", sums, [None], to=1))
    expected = reference.conv(on_grid(x)[0].astype(float), weight - 77.0, padding=1)
    assert np.array_equal(model(x), np.rint(expected).astype("f"))
    assert shape[0] > 1 or not any("NumPy" in each for each in algorithms(model, shape))


class Quantised:
    """A tensor between QuantizeLinear and DequantizeLinear, with the steps that it should hold."""

    def __init__(self, draft, name, steps, scale, zero):
        self.draft, self.scale, zero = draft, np.float32(scale), np.uint8(zero)
        (q,) = draft.known("QuantizeLinear", [name, self.scale, zero], [None])
        (self.name,) = draft.known("DequantizeLinear", [q, self.scale, zero], [None])
        self.steps = saturated(steps(self.scale), zero).astype("f") - zero
        self.values = self.steps * self.scale

    @classmethod
    def given(cls, *shape):
        draft, x = Draft(), RANDOM.standard_normal(shape, np.float32)
        return cls(draft, draft.input(x), lambda scale: x / scale, 0.021, 117)

    def convolved(self, op, weight, zero, largest_bias=999, **geometry):
        draft, axis, along = self.draft, int(op == "ConvTranspose"), (-1, 1, 1)
        scales = RANDOM.uniform(1, 2, weight.shape[axis]).astype("f") / 400 / weight[0].size ** 0.5
        bias, factors = RANDOM.integers(-999, 999, len(scales), np.int32), self.scale * scales
        bias[0] = largest_bias
        inputs = draft.known("DequantizeLinear", [weight, scales], [None], axis=axis)
        inputs += draft.known("DequantizeLinear", [bias, factors], [None], axis=0)
        (y,) = draft.known(op, [self.name, *inputs], [None], **geometry)
        options = {"stride": geometry.get("strides", 1), "groups": geometry.get("group", 1)}
        function = reference.conv_transpose if axis else reference.conv
        sums = np.rint(function(self.steps.astype(float), weight.astype(float), bias, **options))
        steps = lambda scale: sums.astype("f") * (factors / scale).reshape(along)  # noqa: E731
        return Quantised(draft, y, steps, 0.013, zero)

    def check(self, *others):
        model = self.draft.load(self.name, *(each.name for each in others))
        (x,) = self.draft.feed.values()
        for plan in [None, *other_plans(model, x.shape, 2)]:
            results = model(x, plan=plan) if others else [model(x, plan=plan)]
            assert all(map(np.array_equal, results, (each.values for each in (self, *others))))
        return algorithms(model, x.shape)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("last", ["Identity", "Relu", "Floor"])
def test_a_residual_is_added_to_rounded_sums(last, is_shared):
    x = Quantised.given(1, 70, 9, 13)
    y = x.convolved("Conv", integers(np.int8, 70, 70, 1, 1), 131)
    (total,) = x.draft.known(last, x.draft.known("Add", [y.name, x.name], [None]), [None])
    values = {"Identity": np.array, "Relu": lambda v: v.clip(0), "Floor": np.floor}[last]
    z = Quantised(x.draft, total, lambda scale: values(y.values + x.values) / scale, 0.03, 90)
    assert any("residual" in each for each in z.check(*[x] * is_shared))


@pytest.mark.parametrize("largest_bias", [999, 2**31 - 1])
@pytest.mark.parametrize(
    ("op", "filters", "geometry"),
    [
        ("Conv", (24, 1, 3, 3), {"group": 24}),
        ("Conv", (24, 1, 5, 5), {"group": 24, "strides": [2, 2]}),
        ("Conv", (17, 24, 3, 3), {}),
        ("Conv", (40, 3, 7, 7), {"strides": [2, 2]}),
        ("Conv", (40, 3, 3, 3), {"strides": [2, 2]}),
        ("ConvTranspose", (24, 17, 2, 2), {"strides": [2, 2]}),
        ("ConvTranspose", (24, 17, 4, 3), {"strides": [2, 2]}),
    ],
)
def test_a_layer_requantises_as_it_writes(op, filters, geometry, largest_bias):
    x = Quantised.given(2, 3 if filters[1] == 3 else 24, 19, 23)
    y = x.convolved(op, integers(np.int8, *filters), 60, largest_bias, **geometry)
    if largest_bias > 999:  # then the bias is added in float32, which may turn a tie
        model = x.draft.load(y.name)
        assert abs(model(x.draft.feed) - y.values).max() < 1.01 * y.scale
        assert (model(x.draft.feed) != y.values).mean() < 1e-3
    else:
        assert len(y.check()) <= (2 if op == "Conv" else 6)


def test_scales_of_the_wrong_length():
    draft = Draft()
    y = draft.known("QuantizeLinear", [draft.input(np.ones((1, 3, 2), "f")), [1.0, 2.0]], [None])
    with pytest.raises(rb.GeometryError, match="do not suit axis 1"):
        draft.load(*y)(draft.feed)
