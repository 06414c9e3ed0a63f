"""The lighter band operators, around the vector's edges and in both layouts."""

import numpy as np
import pytest
from reference import ACTIVATIONS, assert_close, assert_same_bits
from scaffold import conv, noise, other_plans
from scipy import special

import rowband as rb
from rowband.engine.weights import Parameters
from rowband.planner.geometry import Reach
from rowband.planner.kernels.specs import Activation
from rowband.planner.ops.elementwise import Activate, Affine, Arithmetic
from rowband.planner.ops.resizing import Resample


def applied(op, parameters=None):
    return lambda x: rb.Tensor("tested", op, [x], parameters)


def activation(kind, slope=0.0):
    return applied(Activate(Activation(kind, kind, slope=slope)))


def with_own(mode, other):
    return lambda x: rb.Tensor(mode, Arithmetic(mode), [other(x), x])


def select(x):
    return rb.SelectChannels([*range(x.channels - 1, -1, -2), 0])(x)


def resample(x):
    """From 35x40 to 14x80: two rows in five, and each column twice."""
    places = np.int32([*np.arange(14) * 5 // 2, *np.arange(80) // 2, 0])
    op = Resample((14, 80), (1, 1), (Reach(5, 2), Reach(1, 2)), copies=True)
    return applied(op, Parameters(places=places))(x)


def resampled(x):
    return x[:, :, np.arange(14) * 5 // 2].repeat(2, 3)


def standardised(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1)


def factors(channels):
    return noise(channels), noise(channels, seed=1)


def scaled(x):
    scale, shift = factors(x.shape[1])
    return x * scale[:, None, None] + shift[:, None, None]


def scaled_concat(x):
    joined = rb.concat([x, activation("square")(x)])
    return applied(Affine(joined.channels), Parameters(*factors(joined.channels)))(joined)


GLOBAL_MAX = rb.GlobalMaxPool2d()
CASES = {
    "mish": (activation("mish"), lambda x: x * np.tanh(np.logaddexp(0, x))),
    "elu": (activation("elu", 0.5), lambda x: np.where(x < 0, np.expm1(x) / 2, x)),
    "exp": (activation("exp"), np.exp),
    "erf": (activation("erf"), special.erf),
    "softplus": (activation("softplus"), lambda x: np.logaddexp(0, x)),
    "root": (lambda x: activation("sqrt")(activation("square")(x)), abs),
    "log": (lambda x: activation("log")(activation("abs")(x)), lambda x: np.log(abs(x))),
    "power": (activation("power", 3), lambda x: x**3),
    "divide": (with_own("divide", activation("exp")), lambda x: np.exp(x) / x),
    "vector over": (with_own("divide", GLOBAL_MAX), lambda x: x.max((2, 3), keepdims=True) / x),
    "maximum": (with_own("maximum", activation("square")), lambda x: np.maximum(x * x, x)),
    "minimum": (with_own("minimum", activation("square")), lambda x: np.minimum(x * x, x)),
    "sum": (rb.ReduceChannels("sum"), lambda x: x.sum(1, keepdims=True)),
    "largest": (rb.ReduceChannels("max"), lambda x: x.max(1, keepdims=True)),
    "softmax": (rb.Softmax(), lambda x: special.softmax(x, 1)),
    "log softmax": (rb.LogSoftmax(), lambda x: special.log_softmax(x, 1)),
    "standardise": (rb.LayerNorm(eps=0.1), standardised),
    "layer norm": (
        lambda x: rb.LayerNorm(*factors(x.channels), eps=0.1)(x),
        lambda x: scaled(standardised(x)),
    ),
    **{
        f"scaled concat, {name}": (
            lambda x, name=name: rb.Activation(name)(scaled_concat(x)),
            lambda x, name=name: ACTIVATIONS[name](scaled(np.concatenate([x, x * x], 1))),
        )
        for name in ("relu", "silu")
    },
    "select": (select, lambda x: np.concatenate([x[:, ::-2], x[:, :1]], 1)),
    "resample": (resample, resampled),
}


def test_mish_does_not_overflow():
    source, x = rb.Input(), np.float32([[[1e30, -1e30, 3e38]]])
    assert rb.Model(source, activation("mish")(source))(x).tolist() == np.maximum(x, 0).tolist()


@pytest.mark.parametrize("channels", [3, 37])
@pytest.mark.parametrize("name", CASES)
def test_against_float64(name, channels):
    (build, expected), x = CASES[name], noise(2, channels, 35, 40)
    source = rb.Input(channels)
    # A pool hands its rows on interleaved, and an input's are planar.
    for first in (source, rb.MaxPool2d(1)(source)):
        tested = build(first)
        net = rb.Model(source, [tested, conv(tested.channels, 16, 1)(tested)])
        y, _ = net(x)
        assert_close(y, expected(x.astype(float)), 2e-6)
        for plan in other_plans(net, x.shape, 2):
            assert_same_bits(net(x, plan=plan)[0], y)


@pytest.mark.parametrize("window", [1, 2, 5])
def test_a_stored_image_with_other_readers(window):
    """It is computed where it is stored, unless its readers reach into another piece."""
    source, x = rb.Input(8), noise(2, 8, 45, 70)
    made = conv(8, 16, activation="silu")(source)
    pooled = rb.MaxPool2d(window, 1, window // 2)(made)
    net = rb.Model(source, [pooled, made * rb.GlobalAvgPool2d()(made)])
    image = rb.Model(source, made)(x).astype(float)
    results = net(x, threads=1)
    assert_close(results[1], image * image.mean((2, 3), keepdims=True))
    for plan in other_plans(net, x.shape, 30):
        for result, wanted in zip(net(x, plan=plan), results, strict=True):
            assert_same_bits(result, wanted)
