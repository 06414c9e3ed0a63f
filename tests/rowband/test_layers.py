"""The layers that normalise, resize and rearrange, against their definitions in float64."""

import pickle

import numpy as np
import pytest
import reference
from drafting import Draft, algorithms
from reference import assert_close, assert_same_bits
from scaffold import ROOT, conv, noise, other_plans
from scipy import special

import rowband as rb

X = noise(2, 12, 36, 42)
WEIGHT, BIAS = noise(12, seed=1), noise(12, seed=2)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def scaled(x):
    return x * WEIGHT[:, None, None] + BIAS[:, None, None]


def unshuffled(x):
    return x.reshape(2, 12, 12, 3, 14, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 108, 12, 14)


def two_images(function):
    x = rb.Input()
    return rb.Model(x, function(x, 3 + x * x))


LAYERS = {
    "softmax": (rb.Softmax(), lambda x: special.softmax(x, 1)),
    "log softmax": (rb.LogSoftmax(), lambda x: special.log_softmax(x, 1)),
    "layer norm": (rb.LayerNorm(WEIGHT, BIAS), lambda x: scaled(standardised(x, 1))),
    "instance norm": (rb.InstanceNorm2d(WEIGHT, BIAS), lambda x: scaled(standardised(x, (2, 3)))),
    "group norm": (
        rb.GroupNorm(3, WEIGHT, BIAS),
        lambda x: scaled(standardised(x.reshape(2, 3, -1), 2).reshape(x.shape)),
    ),
    "global maximum": (rb.GlobalMaxPool2d(), lambda x: x.max((2, 3), keepdims=True)),
    "nearest": (rb.Resize((12, 21)), lambda x: x[:, :, ::3, ::2]),
    "bilinear": (
        rb.Resize(scale_factor=3, mode="bilinear"),
        lambda x: reference.upsample(x, 3, "bilinear"),
    ),
    "unshuffle": (rb.PixelUnshuffle(3), unshuffled),
    "select": (rb.SelectChannels([7, 0, 7]), lambda x: x[:, [7, 0, 7]]),
    "channel shuffle": (
        rb.ChannelShuffle(3),
        lambda x: x[:, [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]],
    ),
    "channel mean": (rb.ReduceChannels("mean"), lambda x: x.mean(1, keepdims=True)),
    "channel maximum": (rb.ReduceChannels("max"), lambda x: x.max(1, keepdims=True)),
    "maximum": (
        two_images(lambda a, b: rb.maximum(4 * a, b)),
        lambda x: np.maximum(4 * x, 3 + x * x),
    ),
    "minimum": (
        two_images(lambda a, b: rb.minimum(4 * a, b)),
        lambda x: np.minimum(4 * x, 3 + x * x),
    ),
    "quotient": (two_images(lambda a, b: a / b), lambda x: x / (3 + x * x)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_on_bands_alone_and_in_a_model(name):
    layer, definition = LAYERS[name]
    assert_close(layer(X), definition(X.astype(float)))
    first = conv(12, 12)
    net = pickle.loads(pickle.dumps(rb.Pipeline([first, layer])))
    assert not [each for each in algorithms(net, X.shape) if "NumPy" in each]
    assert_close(y := net(X), definition(first(X).astype(float)))
    for plan in other_plans(net, X.shape, 3):
        assert_same_bits(net(X, plan=plan), y)


def test_an_image_is_normalised_alike_in_any_batch():
    layer, x = rb.InstanceNorm2d(), noise(130, 16, 32, 32) + 1
    for batch in (8, 130):
        assert_same_bits(layer(x[:batch])[:1], layer(x[:1]))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: rb.Softmax(2), "must be 1"),
        (lambda: rb.LayerNorm(WEIGHT[:5])(X), "5 per-channel values for 12"),
        (lambda: rb.GroupNorm(5)(X), "must divide"),
        (lambda: rb.InstanceNorm2d(eps=-1), "eps"),
        (lambda: rb.PixelUnshuffle(4)(X), "must divide"),
        (lambda: rb.SelectChannels([12])(X), "at least 13"),
        (lambda: rb.Resize(), "either size or scale_factor"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(rb.GeometryError, match=message):
        attempt()


def loaded(seed):
    d = Draft()
    y = d("Conv", d.input(noise(1, 12, 8, 8)), noise(12, 12, 3, 3, seed=seed) / 8, pads=[1] * 4)
    return d.check(d("Relu", y))


def test_loaded_models_are_layers_on_one_set_of_bands():
    a, b = loaded(1), loaded(2)
    net = rb.Pipeline([a, rb.Softmax(), b, a])
    assert_close(net(X), a(b(rb.Softmax()(a(X)))))
    assert_same_bits(pickle.loads(pickle.dumps(net))(X), net(X))
    plan = net.plan((1, 12, 20000, 20000), memory_limit="16MiB")
    assert len(plan.to_dict()["stages"]) == 1


def test_a_loaded_model_from_a_pickle_of_version_1():
    """The file has a convolution, a branch and a product, an input, and the output of its day."""
    data = (ROOT / "tests/rowband/loaded_version_1.pickle").read_bytes()
    model, x, expected = pickle.loads(data)
    assert_close(model(np.float32(x)), np.array(expected))
    assert_close(pickle.loads(pickle.dumps(model))(np.float32(x)), np.array(expected))
