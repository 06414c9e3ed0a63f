"""Linear operators that are merged, or change places, so that there is less to multiply."""

import numpy as np
import pytest
from drafting import Draft, algorithms
from hypothesis import given
from hypothesis import strategies as st
from scaffold import noise, other_plans

import rowband as rb


def conv(d, x, outputs, size=1, bias=True, **attributes):
    inputs, seed = d.shape(x)[1] // attributes.get("group", 1), len(d.values)
    weight = noise(outputs, inputs, size, size, seed=seed) / (size * inputs**0.5)
    biases = [noise(outputs, seed=seed + 1)] * bias
    return d("Conv", x, weight, *biases, **{"pads": [size // 2] * 4} | attributes)


def normalised(d, x):
    norm = [abs(noise(d.shape(x)[1], seed=len(d.values) + i)) + 0.5 for i in range(4)]
    return d("BatchNormalization", x, *norm)


def resize(d, x, size, mode="nearest"):
    """The reference is slow, so it gives the matrices of the two axes."""
    matrices = []
    for given_size, made in zip(d.shape(x)[2:], size, strict=True):
        eye = d.constant(np.eye(given_size))
        matrices.append(d.values[d("Resize", eye, "", "", [made, given_size], mode=mode)])
    result = np.einsum("yi,ncij,xj->ncyx", matrices[0], d.values[x], matrices[1], optimize=True)
    return d.known("Resize", [x, "", "", [*result.shape]], [result], mode=mode)[0]


def products(model, shape):
    """The shapes that the convolutions make."""
    layers = (layer for stage in model.plan(shape).to_dict()["stages"] for layer in stage["layers"])
    return sorted(tuple(layer["shape"]) for layer in layers if layer["alternatives"])


def checked(d, *outputs):
    (x,) = d.feed.values()
    return products(d.check(*outputs), x.shape)


def draft(channels=40, height=8, width=12):
    d = Draft()
    return d, d.input(noise(2, channels, height, width))


@pytest.mark.parametrize(
    ("size", "middle", "outputs", "merges"),
    [(1, 64, 16, True), (1, 64, 96, True), (1, 8, 96, False), (3, 32, 8, True), (3, 32, 64, False)],
)
def test_two_convolutions_become_one_where_that_is_less_work(size, middle, outputs, merges):
    d, x = draft()
    between = normalised(d, conv(d, x, middle, size))
    found = checked(d, d("Relu", conv(d, between, outputs)))
    assert found == sorted([(outputs, 8, 12), *[(middle, 8, 12)] * (not merges)])


def test_a_result_that_another_reads_and_a_padded_layer_are_not_merged():
    d, x = draft()
    first = conv(d, x, 64)
    assert len(checked(d, first, conv(d, first, 8))) == 2
    assert len(checked(d, conv(d, first, 8, pads=[1] * 4))) == 2


@pytest.mark.parametrize(("data", "weights"), [(1e-30, 1e22), (1e30, 1e-22)])
def test_weights_whose_product_leaves_float32_are_not_merged(data, weights):
    x, first, second = data * noise(1, 16, 4, 4), noise(16, 16, 1, 1), noise(8, 16, 1, 1)
    model = rb.Pipeline([rb.Conv2d(weights * first), rb.Conv2d(weights * second)])
    both = weights**2 * second[..., 0, 0].astype(float) @ first[..., 0, 0]
    expected = np.einsum("oc,nchw->nohw", both, x)
    np.testing.assert_allclose(model(x), expected, atol=1e-5 * abs(expected).max())


def test_direct_layers_stay_apart():
    layers = [rb.Conv2d(noise(8, 8, 1, 1), algorithm=each) for each in ("direct", "auto", "auto")]
    assert len(products(rb.Pipeline(layers), (1, 8, 6, 6))) == 2


@pytest.mark.parametrize(
    ("op", "attributes", "first"),
    [
        ("AveragePool", {}, True),
        ("AveragePool", {"count_include_pad": 1}, True),
        ("AveragePool", {"ceil_mode": 1}, True),
        ("AveragePool", {"pads": [1] * 4}, True),
        ("AveragePool", {"pads": [1] * 4, "count_include_pad": 1}, False),
        ("MaxPool", {}, False),
    ],
)
def test_a_mean_comes_before_a_pointwise_convolution(op, attributes, first):
    d, x = draft(64, 9, 13)
    y = d(op, conv(d, x, 32), kernel_shape=[2, 2], strides=[2, 2], **attributes)
    assert checked(d, y) == [d.shape(y)[1:] if first else (32, 9, 13)]


def test_a_gate_pools_the_narrow_image():
    d, x = draft(8)
    wide = conv(d, x, 48)
    gate = d("Sigmoid", conv(d, d("Relu", conv(d, d("GlobalAveragePool", wide), 6)), 48))
    model = d.check(d("Mul", wide, gate))
    layers = model.plan(d.shape(x)).to_dict()["stages"][0]["layers"]
    assert [layer["shape"] for layer in layers if layer["algorithm"] == "avg pool"] == [[8, 1, 1]]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("size", [(16, 24), (19, 17)])
def test_an_image_is_multiplied_before_it_is_enlarged(mode, size):
    d, x = draft(64)
    y = d("PRelu", conv(d, resize(d, x, size, mode), 24), noise(24, 1, 1))
    assert checked(d, y) == [(24, 8, 12)]


def test_a_head_over_several_scales_multiplies_each_once():
    d, x = draft(16, 16, 24)
    scales = [x, *(d("MaxPool", x, kernel_shape=[n, n], strides=[n, n]) for n in (2, 4))]
    wide = [resize(d, conv(d, each, 96), (16, 24), "linear") for each in scales[1:]]
    y = d("Relu", conv(d, d("Concat", wide[0], conv(d, x, 96), wide[1], axis=1), 32))
    assert checked(d, y) == [(32, 4, 6), (32, 8, 12), (32, 16, 24)]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_layer_keeps_its_own_activation_and_nan_its_pixels(mode):
    x, layers = noise(1, 64, 7, 9), [rb.Upsample(2, mode)]
    layers.append(rb.Conv2d(noise(16, 64, 1, 1), noise(16), activation=np.cos))
    x[0, 5, 3, 4] = np.nan
    model, expected = rb.Pipeline(layers), layers[1](layers[0](x))
    assert products(model, x.shape) == [(16, 7, 9)]
    assert 0 < np.isnan(expected).mean() < 0.1
    np.testing.assert_allclose(model(x), expected, atol=1e-4)


@pytest.mark.parametrize("groups", [1, 5, 40])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
def test_parallel_branches_become_one_convolution(groups, order):
    d, x = draft()
    branches = [normalised(d, conv(d, x, 40, size, group=groups)) for size in (5, 3, 1)]
    branches.append(normalised(d, x))
    y = normalised(d, d("Sum", *np.take(branches, order)))
    assert len(algorithms(d.check(y), d.shape(x))) == 1


@pytest.mark.parametrize(
    ("outer", "inner", "count"),
    [
        ({"strides": [2, 2]}, {"size": 1, "strides": [2, 2]}, 1),
        ({"dilations": [2, 2], "pads": [2] * 4}, {"size": 1}, 1),
        ({"pads": [2, 0, 0, 2]}, {"size": 2, "pads": [1, 0, 0, 1]}, 1),
        ({"dilations": [2, 2], "pads": [1, 1, 3, 3]}, {"size": 1}, 2),
        ({"dilations": [2, 2], "pads": [2] * 4}, {"size": 3}, 2),
        ({"pads": [2, 2, 0, 0]}, {"size": 3}, 2),
        ({}, {"size": 1, "group": 2}, 2),
    ],
)
def test_branches_are_summed_only_if_one_window_holds_the_other(outer, inner, count):
    d, x = draft()
    assert len(checked(d, d("Add", conv(d, x, 16, 3, **outer), conv(d, x, 16, **inner)))) == count


def test_a_plain_residual_joins_only_a_depthwise_filter():
    d, x = draft()
    for groups, is_apart in ((40, False), (1, True)):
        (found,) = algorithms(d.check(d("Add", x, conv(d, x, 40, 3, group=groups))), d.shape(x))
        assert ("residual" in found) == is_apart


def grow(d, rng, made):
    x = made[-1] if rng.random() < 0.7 else rng.choice(made)
    (channels, height, width), kind = d.shape(x)[1:], rng.integers(10)
    if kind <= 2:
        return conv(d, x, int(rng.choice([3, 24, 70])), 3 if kind == 0 else 1, rng.random() < 0.7)
    if kind == 3 and min(height, width) > 2:
        size, counts = int(rng.integers(2, 4)), int(rng.integers(2))
        window = {"kernel_shape": [size] * 2, "strides": [2, 2], "pads": [size - 2] * 4}
        return d("AveragePool", x, count_include_pad=counts, **window)
    if kind == 4:
        return d("Mul", x, d("Sigmoid", d("GlobalAveragePool", x)))
    if kind <= 6 and channels < 200:
        size, mode = rng.choice([(12, 16), (7, 9)]), rng.choice(["nearest", "linear"])
        parts = [resize(d, each, size, mode) for each in (x, *rng.choice(made, rng.integers(3)))]
        return d("Concat", *rng.permutation(parts), axis=1)
    if kind == 7:
        twins = [each for each in made if d.shape(each) == d.shape(x)]
        return d("Add", conv(d, x, channels, 3, group=rng.choice([1, channels])), rng.choice(twins))
    if kind == 8:
        return d("Add", conv(d, x, channels), rng.choice([conv(d, x, channels, 3), x]))
    return d("Mul", x, noise(channels, 1, 1))


@given(seed=st.integers(0, 2**32))
def test_random_linear_graphs_are_right_and_keep_their_bits(seed):
    (d, x), rng = draft(64, 3, 4), np.random.default_rng(seed)
    made = [conv(d, x, 64)]
    for _ in range(rng.integers(3, 10)):
        made.append(grow(d, rng, made))
    outputs = made[-1], rng.choice(made[:-1])
    model, x = d.check(*outputs), d.feed[x]
    expected = model(x)
    for plan in other_plans(model, x.shape, 2, seed):
        for actual, each in zip(model(x, plan=plan), expected, strict=True):
            np.testing.assert_array_equal(actual, each)
