"""`precision="fast"` by every way in. On a CPU with no integer kernels it equals float32."""

import pickle

import dask.array as da
import numpy as np
import pytest
from drafting import Draft
from recurrent_reference import parts
from reference import assert_close, assert_same_bits
from scaffold import chain, conv, machine, noise, run_python

import rowband as rb
from rowband import ort

GAINS = rb.Machine.detect().vectors.integer_share < 0.7
X = noise(1, 128, 40, 36)


def wide():
    return rb.Pipeline([conv(128, 256, 1, activation="relu"), conv(256, 128, stride=2)])


def kinds(plan):
    layers = (layer for stage in plan.to_dict()["stages"] for layer in stage["layers"])
    return [layer["precision"] for layer in layers if layer["kind"] in ("layer", "whole")]


def test_it_is_close_and_has_the_same_bits_under_any_limit():
    net = wide()
    exact, fast = net(X), net(X, precision="fast")
    assert_close(fast, exact, 2e-3)
    assert not (GAINS and np.array_equal(fast, exact))
    assert_same_bits(net(X), exact)
    assert_same_bits(net(X, 1, "3MiB", precision="fast"), fast)
    assert_same_bits(net(np.concatenate([X * 9, X]), precision="fast")[1:], fast)
    assert_same_bits(net(X, precision="fast", pad_to_fit="zeros"), fast)
    assert_same_bits(net.run(None, {"input": X}, precision="fast")[0], fast)
    assert_same_bits(pickle.loads(pickle.dumps(net))(X, precision="fast"), fast)
    lazy = net(da.from_array(X, (1, 128, 16, 20)), precision="fast")
    assert_same_bits(lazy.compute(scheduler="synchronous"), fast)


def test_the_plan_says_which_steps_round():
    net, avx2 = rb.Pipeline([conv(3, 128), wide()]), machine(isa="avx2", architecture="x86_64")
    plan = net.plan((3, 64, 64), machine=avx2, precision="fast")
    assert plan.precision == "fast" and kinds(plan) == ["float32", "int16", "int16"]
    assert "2 steps in int16" in str(plan) and "1x1 gemm, int16" in str(plan)
    assert plan.predicted_seconds < net.plan((3, 64, 64), machine=avx2).predicted_seconds
    arm = machine(isa="baseline", architecture="aarch64")
    assert set(kinds(net.plan((3, 64, 64), machine=arm, precision="fast"))) == {"float32"}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("first", [[], [rb.Pad(1, "reflect")], [rb.AvgPool2d(2)]])
def test_data_far_from_zero_keeps_its_variation(size, first):
    x, weight = X * 20 + np.float32(3000), noise(256, 128, size, size)
    net = rb.Pipeline([*first, rb.Conv2d(weight - weight.mean((1, 2, 3), keepdims=True))])
    exact = net(x)
    assert abs(net(x, precision="fast") - exact).max() < 1e-3 * exact.std()


@pytest.mark.parametrize("size", [1, 3])
def test_a_layer_whose_bias_takes_off_a_far_mean_is_not_rounded(size):
    weight, first = noise(256, 128, size, size), conv(128, 128, 1)
    shifted = rb.Conv2d(first.weight, np.full(128, 3000), activation="relu")
    net = rb.Pipeline([shifted, rb.Conv2d(weight, -3000 * weight.sum((1, 2, 3)))])
    assert_same_bits(net(X, precision="fast"), net(X))


def test_the_narrow_windows_of_upscalers_are_not_rounded():
    net = rb.Pipeline([conv(3, 192, activation="relu"), conv(192, 64, activation="relu")])
    for size in (8, 200):
        assert set(kinds(net.plan((3, size, size), precision="fast"))) == {"float32"}


def test_a_plan_carries_its_precision():
    net = wide()
    plan = net.plan(X.shape, precision="fast")
    assert_same_bits(net(X, plan=plan), net(X, precision="fast"))
    with pytest.raises(rb.GeometryError, match="but the plan is for 'fast'"):
        net(X, plan=plan, precision="float32")


@pytest.mark.parametrize("precision", ["int8", "", True, ["fast"]])
def test_an_unknown_one_is_refused(precision):
    for call in (chain(), recurrent(rb.GRU, 3)):
        with pytest.raises(rb.GeometryError, match="use one of float32, fast"):
            call(noise(3, 9, 96), precision=precision)


def test_the_environment_sets_the_default():
    code = "print(*(chain().plan((3, 9, 9), precision=p).precision for p in (None, 'float32')))"
    assert run_python(code, ROWBAND_PRECISION="fast").split() == ["fast", "float32"]
    assert "ROWBAND_PRECISION='half'" in run_python(code, succeed=False, ROWBAND_PRECISION="half")


def test_calls_made_before_follow_a_change_of_the_default(monkeypatch):
    for call, x in ((chain(), noise(3, 9, 96)), (recurrent(rb.GRU, 3), noise(3, 9, 96))):
        for precision in ("float32", "float32", "fast", "fast", "float32"):
            monkeypatch.setenv("ROWBAND_PRECISION", precision)
            assert_same_bits(call(x)[0], call(x, precision=precision)[0])


def test_transposed_convolutions_matrix_products_and_the_switch():
    draft = Draft()
    y = draft(
        "ConvTranspose", draft("Tanh", draft.input(X)), noise(128, 128, 2, 2) / 11, strides=[2, 2]
    )
    y = draft("MatMul", draft("Transpose", y, perm=[0, 2, 3, 1]), noise(128, 256) / 11)
    model, options = draft.load(y), ort.SessionOptions()
    fast = model(X, precision="fast")
    assert_close(fast, draft.values[y], 2e-3)
    assert kinds(model.plan(X.shape, precision="fast")).count("int16") == 5 or not GAINS
    options.add_session_config_entry("rowband.precision", "fast")
    session = ort.InferenceSession(draft.proto(y).SerializeToString(), options)
    assert_same_bits(session.run(None, draft.feed)[0], fast)


def recurrent(kind, gates, projection=0, **options):
    weights, state = {}, projection or 77
    for layer, inputs in enumerate((96, 2 * state)):
        shapes = {"weight_ih": (gates * 77, inputs), "weight_hh": (gates * 77, state)}
        shapes |= {"bias_ih": (gates * 77,), "bias_hh": (gates * 77,)}
        shapes |= {"weight_hr": (projection, 77)} if projection else {}
        for seed, way in enumerate(("", "_reverse")):
            for name, shape in shapes.items():
                weights[f"{name}_l{layer}{way}"] = noise(*shape, seed=seed) / 12
    return kind.from_state_dict(weights, **options)


LAYERS = [
    recurrent(rb.LSTM, 4),
    recurrent(rb.LSTM, 4, 65),
    recurrent(rb.GRU, 3),
    recurrent(rb.GRU, 3, reset_after=False),
    recurrent(rb.RNN, 1),
]


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_recurrent_layers(layer):
    x, lengths = noise(20, 9, 96), [20, 3, 0, 20, 7, 11, 1, 19, 20]
    (y, last), (exact, expected) = (layer(x, None, lengths, precision=p) for p in ("fast", None))
    for actual, wanted in zip((y, *parts(last)), (exact, *parts(expected)), strict=True):
        assert_close(actual, wanted, 2e-3)
    assert not (GAINS and np.array_equal(y, exact))
    assert "int16" in str(layer.plan(x.shape, precision="fast")) or not GAINS
    assert_same_bits(layer(x, None, lengths, 1, memory_limit="90KiB", precision="fast")[0], y)
    assert_same_bits(layer(x[:, 3], precision="fast")[0], y[:, 3])
    lazy, _ = layer(da.from_array(x, (20, 4, 96)), None, lengths, precision="fast")
    assert_same_bits(lazy.compute(scheduler="synchronous"), y)


@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38, 1e20, 1e-30, 0])
def test_a_recurrent_input_that_cannot_be_scaled(value):
    x = noise(6, 3, 96)
    x[2, 1, slice(None) if abs(value) < 1 else 40] = value
    np.testing.assert_allclose(LAYERS[0](x, precision="fast")[0], LAYERS[0](x)[0], atol=2e-3)


def test_a_sequence_far_from_zero_keeps_its_variation():
    weights = {"weight_ih_l0": noise(308, 96) / 200, "weight_hh_l0": noise(308, 77) / 12}
    weights["weight_ih_l0"] -= weights["weight_ih_l0"].mean(1, keepdims=True)
    layer, x = rb.LSTM.from_state_dict(weights), noise(9, 3, 96) * 20 + np.float32(3000)
    assert_close(layer(x, precision="fast")[0], layer(x)[0], 2e-3)


def test_training_stays_in_float32():
    with pytest.raises(rb.UnsupportedError, match="float32 only"):
        LAYERS[0].plan((5, 2, 96), training=True, precision="fast")
