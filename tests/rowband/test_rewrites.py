"""Rewrites keep what a model's own arithmetic guarantees: its exact levels, signs and digits."""

import numpy as np
import pytest
from drafting import Draft, algorithms
from reference import assert_close
from scaffold import noise

import rowband as rb

SHAPE = 1, 16, 40, 44


def result(d, y):
    return d.load(y).run(None, d.feed)[0]


def exact_copy(d, x):
    """The same values, as an operator's result rather than an input."""
    return d("MaxPool", x, kernel_shape=[1, 1])


# Each is exactly 0 at its level, in float32 too.
CHAINS = {
    "inverted": (lambda d, x, n: d("Sub", 1.0, d("Div", x, n))),
    "black level": (lambda d, x, n: d("Div", d("Sub", x, n), 16383 - n)),
    "per channel": (lambda d, x, n: d("Sub", d("Div", x, np.full((16, 1, 1), n)), 1.0)),
    "two shifts": (lambda d, x, n: d("Mul", d("Sub", d("Sub", x, n - 1), 1.0), 0.3)),
    "clipped": (lambda d, x, n: d("Relu", d("Add", d("Div", d("Neg", x), n), 1.0))),
    "mean": (lambda d, x, n: d("Sub", d("ReduceMean", d("Concat", *[x] * 7, axis=1), [1]), n)),
}
EDGES = {
    "root": lambda d, x: d("Sqrt", x),
    "gamma": lambda d, x: d("Pow", x, 1 / 2.2),
    "pooled root": lambda d, x: d("Sqrt", d("AveragePool", x, kernel_shape=[2, 2])),
    "summed root": lambda d, x: d("Sqrt", d("Conv", x, abs(noise(16, d.shape(x)[1], 3, 3)))),
    "sign": lambda d, x: d("Sign", x),
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("before", [exact_copy, lambda d, x: x], ids=["inside", "at the input"])
def test_an_exact_zero_reaches_an_edge(chain, edge, before):
    for level in (41.0, 255.0, 2047.0):
        d = Draft()
        x = before(d, d.input(np.full(SHAPE, level, np.float32)))
        y = EDGES[edge](d, CHAINS[chain](d, x, level))
        assert not result(d, d("Conv", y, noise(8, d.shape(y)[1], 1, 1))).any()


@pytest.mark.parametrize("chain", sorted(CHAINS.keys() - {"mean"}))
def test_the_levels_of_an_input_stay_exact_for_any_reader(chain):
    d = Draft()
    y = CHAINS[chain](d, d.input(np.full(SHAPE, 255, np.float32)), 255.0)
    assert not result(d, d("Conv", y, noise(16, d.shape(y)[1], 3, 3))).any()


def test_a_count_of_pixels_is_whole():
    d, mask = Draft(), np.float32(noise(*SHAPE) > -2.5)
    counts = d("Conv", d.input(mask), np.float32(noise(32, 16, 3, 3) > 0))
    totals = d.values[counts].max((0, 2, 3), keepdims=True)
    full, rest = d("Equal", counts, totals), d("Sqrt", d("Sub", 1.0, d("Div", counts, totals)))
    assert 0 < d.values[full].mean() < 1
    np.testing.assert_array_equal(result(d, full), d.values[full])
    np.testing.assert_array_equal(result(d, rest) == 0, d.values[full])


def test_a_weighted_sum_of_squares_has_a_root():
    d, bell = Draft(), np.exp(-np.square(np.arange(-3, 4)) * 1.5)
    x = d.input(noise(*SHAPE) * (noise(*SHAPE[2:]) > 2))
    y = d("Sqrt", d("Conv", d("Mul", x, x), abs(noise(16, 16, 1, 1)) * bell * bell[:, None]))
    np.testing.assert_allclose(result(d, y), d.values[y], 1e-4)


def test_scales_still_fold_where_no_edge_follows():
    d = Draft()
    y = d("Conv", d.input(noise(*SHAPE)), abs(noise(16, 16, 3, 3)))
    y = d("Add", d("Div", d("Sub", y, noise(16, 1, 1)), 3.0), 1.0)
    y = d("Sqrt", d("Add", d("Mul", y, y), 1e-6))
    assert len(algorithms(d.check(y), SHAPE)) == 3


def far_data(shape, mean):
    return np.float32(mean) + noise(*shape)


def batch_norm(d, x, mean):
    return d("BatchNormalization", x, *np.float32([[1.3], [0.1], [mean], [0.9]]).repeat(16, 1))


CENTRINGS = {
    "scaled": lambda d, x, mean: d("Add", d("Div", d("Sub", x, mean), 0.7), 0.1),
    "batch norm": batch_norm,
    "as a convolution": lambda d, x, mean: d("Conv", x, np.eye(16)[..., None, None], [-mean] * 16),
}


@pytest.mark.parametrize("centring", CENTRINGS)
@pytest.mark.parametrize("mean", [1e3, 1e6])
def test_a_far_mean_is_taken_off_first(centring, mean):
    d = Draft()
    centred = CENTRINGS[centring](d, exact_copy(d, d.input(far_data(SHAPE, mean))), mean)
    d.check(d("Conv", centred, noise(8, 16, 1, 1)), tolerance=1e-6)


def test_a_batch_norm_layer_takes_off_a_far_mean_first():
    x = far_data(SHAPE, 1e6)
    y = rb.BatchNorm2d(np.full(16, 1e6), np.full(16, 0.7), eps=0)(x)
    assert_close(y, (x - 1e6) / np.sqrt(0.7), 1e-6)


@pytest.mark.parametrize("channels", [5, 64, 777])
@pytest.mark.parametrize("last", [False, True])
def test_layer_norm_keeps_its_digits_beside_a_far_mean(channels, last):
    means = np.float32([0, 3, 1e2, -1e4, 1e6]).repeat(5)
    x = noise(1, channels, 3, 25) + means
    x[..., 0, :] = means + np.float32(0.1)
    expected = x - x.mean(1, float, keepdims=True)
    expected /= np.sqrt(np.square(expected).mean(1, keepdims=True) + 1e-5)
    norm = rb.LayerNorm()
    if last:
        d = Draft()
        rows = d.input(np.moveaxis(x, 1, -1))
        y = np.moveaxis(result(d, d("LayerNormalization", rows, np.ones(channels))), -1, 1)
    else:
        y = norm(x)
    assert_close(y, expected, 2e-6)
