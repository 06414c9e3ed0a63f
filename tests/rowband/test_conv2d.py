"""`conv2d` and `Conv2d` as users call them, with inputs of the kinds that break other libraries."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from reference import assert_close, assert_same_bits
from scaffold import conv, machine, noise

import rowband as rb
from rowband._layers.one_shot import recent_layers

X, WEIGHT, BIAS = noise(1, 3, 6, 7), noise(4, 3, 3, 3), noise(4)


def test_padding_larger_than_the_kernel():
    y = rb.conv2d(X[..., :5, :6], WEIGHT, BIAS, padding=5)
    assert y.shape == (1, 4, 13, 14)
    y[..., 3:-3, 3:-3] = BIAS[:, None, None]
    assert_close(y, np.broadcast_to(BIAS[:, None, None], y.shape))


def test_same_padding_is_never_negative():
    y = rb.conv2d(np.arange(12).reshape(1, 1, 12), [[[[1]]]], stride=(1, 6), padding="same")
    assert y.tolist() == [[[0, 6]]]


def test_same_padding_puts_the_odd_row_last():
    x, weight = noise(1, 2, 9, 11), noise(3, 2, 2, 4)
    y = rb.conv2d(x, weight, padding="same", dilation=(1, 3))
    assert_close(y, reference.conv(x, weight, padding=((0, 1), (4, 5)), dilation=(1, 3)))


def test_dilation_with_groups():
    arguments = noise(1, 4, 5, 5), noise(4, 1, 3, 3), BIAS, 1, 2, 2, 4
    assert_close(rb.conv2d(*arguments), reference.conv(*arguments))


def test_strided_and_swapped_weights():
    weight = noise(4, 5, 3, 6)[:, 1:4, :, ::2]
    assert_same_bits(rb.conv2d(X, weight), rb.conv2d(X, weight.copy()))
    assert_same_bits(
        rb.conv2d(X, weight.astype(">f8"), BIAS[::-1]), rb.conv2d(X, weight, BIAS[::-1].copy())
    )


class ThroughDlpack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


class ThroughArray:
    def __array__(self, dtype=None, copy=None):
        return X


@pytest.mark.parametrize("x", [X.tolist(), list(X), memoryview(X), ThroughDlpack(), ThroughArray()])
def test_anything_like_an_array(x):
    assert_same_bits(rb.conv2d(x, WEIGHT.tolist()), rb.conv2d(X, WEIGHT))


def test_a_read_only_broadcast_batch():
    y = rb.conv2d(np.broadcast_to(X, (4, 3, 6, 7)), WEIGHT)
    assert_same_bits(y, np.repeat(rb.conv2d(X, WEIGHT), 4, axis=0))


def test_rank_and_axis_order_are_kept():
    y = rb.conv2d(X, WEIGHT)
    assert_same_bits(rb.conv2d(X[0], WEIGHT), y[0])
    last = rb.conv2d(X[0].transpose(1, 2, 0), WEIGHT, channels_last=True)
    assert last.flags.c_contiguous
    assert_same_bits(last, y[0].transpose(1, 2, 0))


def test_an_empty_batch():
    layer = rb.Conv2d(WEIGHT)
    for _ in range(2):
        assert layer(np.zeros((0, 3, 6, 6), np.float32)).shape == (0, 4, 4, 4)


def test_a_layer_owns_its_weights():
    weight, bias = WEIGHT.copy(), BIAS.copy()
    layer = rb.Conv2d(weight, bias)
    weight[:], bias[:] = 0, 0
    assert_same_bits(layer(X), rb.conv2d(X, WEIGHT, BIAS))
    with pytest.raises(ValueError, match="read-only"):
        layer.weight[0] = 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": noise(1, 5, 6, 7)}, rb.GeometryError, "conv: the input has 5 channels.*takes 3"),
        ({"x": noise(6, 7)}, rb.GeometryError, "CHW or NCHW"),
        ({"x": noise(1, 3, 0, 7)}, rb.GeometryError, "empty"),
        ({"x": noise(1, 3, 2, 7)}, rb.GeometryError, "kernel height 3.*at least 3"),
        ({"x": [[[1, 2], [3]]]}, rb.GeometryError, "not a rectangular array"),
        ({"x": X + 0j}, TypeError, "complex"),
        ({"x": X.astype(object)}, TypeError, "object"),
        ({"x": X.astype(str)}, TypeError, "real numbers"),
        ({"x": None}, TypeError, "real numbers"),
        ({"x": np.ma.array(X)}, TypeError, "masked"),
        ({"x": [np.ma.array(X[0])]}, TypeError, "masked"),
        ({"weight": np.ma.array(WEIGHT)}, TypeError, "masked"),
        ({"weight": WEIGHT[0]}, rb.GeometryError, r"weight has shape \(3, 3, 3\)"),
        ({"weight": WEIGHT[:, :, :0]}, rb.GeometryError, "no empty axis"),
        (
            {"weight": np.broadcast_to(np.float32(1), (4, 3, 10**6, 10**6))},
            rb.CapacityError,
            "weight",
        ),
        ({"bias": noise(5)}, rb.GeometryError, r"bias has shape \(5,\).*\(4,\)"),
        ({"stride": 0}, rb.GeometryError, "stride=0 must be at least 1"),
        ({"stride": 1.5}, TypeError, "stride"),
        ({"stride": (1, 1, 1)}, rb.GeometryError, "3 entries"),
        ({"dilation": (1, -1)}, rb.GeometryError, "dilation=-1"),
        ({"dilation": 4}, rb.GeometryError, "dilation 4 spans 9"),
        ({"padding": -1}, rb.GeometryError, "padding=-1"),
        ({"padding": (1, 1, 1, 1)}, rb.GeometryError, r"\(\(top, bottom\), \(left, right\)\)"),
        ({"padding": "full"}, rb.GeometryError, "valid, same"),
        ({"padding": 2**70}, rb.GeometryError, "at most"),
        ({"padding": 2**30}, rb.CapacityError, "indexes"),
        ({"padding": 6, "padding_mode": "reflect"}, rb.GeometryError, "less than the height, 6"),
        ({"padding_mode": "circular"}, rb.GeometryError, "zeros, reflect, replicate"),
        ({"groups": 3}, rb.GeometryError, "groups=3 must divide"),
        ({"groups": 2}, rb.GeometryError, "groups=2 takes 6"),
        ({"algorithm": "fft"}, rb.GeometryError, "auto, direct"),
        ({"threads": 0}, rb.GeometryError, "threads=0"),
        ({"threads": True}, TypeError, "threads"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(changes, error, message):
    out = np.full((1, 4, 4, 5), 7, np.float32)
    with pytest.raises(error, match=message):
        rb.conv2d(**{"x": X, "weight": WEIGHT, "out": out, **changes})
    assert (out == 7).all()


def test_a_repeated_call_still_checks_its_arguments():
    layer = rb.Conv2d(WEIGHT)
    layer(X, threads=1)
    for threads in (True, 1.0, [1]):
        with pytest.raises(TypeError, match="threads"):
            layer(X, threads=threads)


def test_an_output_that_cannot_fit_is_refused_before_weights_are_reordered():
    layer = conv(1, 64)
    with pytest.raises(rb.CapacityError, match="memmap"):
        layer(np.broadcast_to(np.float32(0), (1, 10**6, 10**6)))
    assert not layer._parameters._prepared


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((4, 4, 5), "f4"), rb.GeometryError, r"the result has \(1, 4, 4, 5\)"),
        (np.zeros((1, 4, 4, 5), complex), TypeError, "complex"),
        (np.ma.zeros((1, 4, 4, 5), "f4"), TypeError, "masked"),
        (np.zeros((1, 4, 4, 5)).tolist(), TypeError, "list"),
        (np.broadcast_to(np.float32(0), (1, 4, 4, 5)), rb.GeometryError, "read-only"),
        (
            np.lib.stride_tricks.as_strided(noise(80), (1, 4, 4, 5), (0, 4, 4, 4)),
            rb.GeometryError,
            "same memory",
        ),
    ],
)
def test_a_bad_out(out, error, message):
    with pytest.raises(error, match=message):
        rb.conv2d(X, WEIGHT, out=out)


def test_out_may_interleave_with_the_input_but_not_overlap_it():
    both, layer = noise(6, 20, 20), conv(3, 3)
    before = both.copy()
    for out in (both[:3], both[2:5], both[2::-1, ::-1]):
        with pytest.raises(rb.GeometryError, match="overlaps the input"):
            layer(both[:3], out=out)
    assert_same_bits(both, before)
    layer(both[::2], out=both[1::2])
    assert_same_bits(both[1::2].copy(), layer(before[::2]))
    assert_same_bits(both[::2].copy(), before[::2].copy())


def test_a_plan_is_checked_against_the_net_the_input_and_the_cpu():
    layer = rb.Conv2d(WEIGHT)
    plan = layer.plan(X.shape)
    assert_same_bits(layer(X, plan=plan), layer(X))
    with pytest.raises(rb.GeometryError, match="another network"):
        rb.Conv2d(WEIGHT, activation="relu")(X, plan=plan)
    with pytest.raises(rb.GeometryError, match="plan is for input"):
        layer(X[..., 1:], plan=plan)
    with pytest.raises(rb.CapacityError, match="plan needs"):
        layer(X, plan=plan, memory_limit=100)
    other = "x86_64" if plan.machine.architecture == "aarch64" else "aarch64"
    with pytest.raises(rb.UnsupportedError, match=other):
        layer(X, plan=layer.plan(X.shape, machine=machine(isa="baseline", architecture=other)))


def test_the_errors_are_also_the_standard_ones():
    kinds = {
        rb.GeometryError: ValueError,
        rb.CapacityError: MemoryError,
        rb.UnsupportedError: NotImplementedError,
    }
    assert all(
        issubclass(ours, rb.RowbandError) and issubclass(ours, kind) for ours, kind in kinds.items()
    )


@pytest.mark.parametrize("channels", [4, 32])
def test_like_calls_each_have_their_own_weights(channels):
    """With the larger images it takes Winograd's transforms, which hold more of the weights."""
    weight, bias = noise(channels, channels, 3, 3), noise(channels)
    for seed, side in enumerate([12, 12, 70, 12, 70]):
        x = noise(channels, side, side, seed=seed)
        weight[...], bias[...] = noise(*weight.shape, seed=seed) + seed, noise(channels, seed=seed)
        assert_same_bits(rb.conv2d(x, weight, bias, 1, 1), rb.Conv2d(weight, bias, 1, 1)(x))
    for stride in (True, 1.0, (1, True)):
        with pytest.raises(TypeError):
            rb.conv2d(x, weight, bias, stride, 1)


def test_threads_do_not_share_the_weights_of_like_calls():
    x, weights = noise(8, 40, 40), [noise(8, 8, 3, 3, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda weight: rb.conv2d(x, weight), weights))
    for result, weight in zip(results, weights, strict=True):
        assert_same_bits(result, rb.Conv2d(weight)(x))


@pytest.mark.parametrize("side", [5, 60])
def test_many_weights_that_change_in_place_are_read_at_each_call(side):
    x, weight, bias = noise(1, 96, side, side), noise(96, 96, 3, 3), noise(96)
    x[0, 0, 2, 2] = 1e6  # a tile that is repaired reads the weights as they came
    for order in "CFC":
        weight, bias = np.asarray(weight, order=order), bias + 1
        weight *= -1.5
        expected = reference.conv(x, weight, bias, padding=1)
        y = rb.conv2d(x, weight, bias, padding=1)
        assert_close(y, expected)
        assert_close(y[..., 4:, :], expected[..., 4:, :])


def test_it_keeps_few_weights_and_none_of_the_callers():
    def kept_bytes():
        return sum(layer._parameters.kept_bytes for layer in recent_layers._layers.values())

    for outputs in range(1024, 1044):
        weight = noise(outputs, 1024, 1, 1)
        for _ in range(2):
            rb.conv2d(noise(1024, 2, 2), weight)
    gone = weakref.ref(weight if weight.base is None else weight.base)
    del weight
    assert gone() is None and 0 < kept_bytes() <= 32 << 20
    rb.release_memory()
    assert not kept_bytes()
