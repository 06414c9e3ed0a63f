"""`pad_to_fit` lets a picture of any size through a network that takes only some."""

import dask.array as da
import numpy as np
import pytest
from drafting import Draft
from reference import assert_close, assert_same_bits
from scaffold import conv, noise, unet

import rowband as rb

X = noise(2, 3, 67, 93)
MODES = {"reflect": "reflect", "replicate": "edge", "zeros": "constant"}


def padded(x, height, width, mode="reflect"):
    amounts = (0, height - x.shape[-2]), (0, width - x.shape[-1])
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + [*amounts], MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_the_result_is_that_of_the_padded_picture(mode):
    net = rb.Pipeline([unet(3), rb.Upsample(2)])
    with pytest.raises(rb.GeometryError):
        net(X)
    expected = net(padded(X, 72, 96, mode))[..., :134, :186]
    assert_close(net(X, pad_to_fit=mode), expected)
    plan = net.plan(X.shape, pad_to_fit=mode)
    assert plan.output_shape == expected.shape
    assert_close(net(X, plan=plan), expected)


def test_every_size_and_form():
    net = unet(3)
    for height, width in ((64, 96), (1, 2), (65, 8), (3, 201)):
        x = noise(3, height, width)
        expected = net(padded(x, -(-height // 8) * 8, -(-width // 8) * 8))[:, :height, :width]
        assert_close(y := net(x, pad_to_fit="reflect"), expected)
        last = net(np.moveaxis(x, 0, -1), channels_last=True, pad_to_fit="reflect")
        assert_same_bits(np.moveaxis(last, -1, 0), y)
    lazy = net(da.from_array(X, (1, 3, 40, 50)), pad_to_fit="replicate")
    assert_same_bits(lazy.compute(), net(X, pad_to_fit="replicate"))
    plan = net.plan((3, 19999, 20001), memory_limit="64MiB", pad_to_fit="reflect")
    assert plan.output_shape == (1, 19999, 20001)


def test_a_model_that_would_drop_odd_rows_is_padded_too():
    net = rb.Pipeline([rb.MaxPool2d(4), conv(3, 3), rb.Upsample(4)])
    assert_close(net(X, pad_to_fit="zeros"), net(padded(X, 68, 96, "zeros"))[..., :67, :93])


def test_a_lost_border_stays_lost():
    net = rb.Pipeline([conv(3, 3, 5, padding=0), unet()])
    assert_close(net(X, pad_to_fit="reflect"), net(padded(X, 68, 96))[..., :63, :89])


def test_a_layer_and_a_classifier():
    assert_close(
        rb.PixelUnshuffle(4)(X, pad_to_fit="reflect"), rb.PixelUnshuffle(4)(padded(X, 68, 96))
    )
    assert_same_bits(rb.GlobalAvgPool2d()(X, pad_to_fit="zeros"), rb.GlobalAvgPool2d()(X))


def test_windows_of_seven_and_a_fixed_size():
    d = Draft()
    x = d("Conv", d.input(noise(1, 3, 14, 21)), noise(3, 3, 3, 3), pads=[1] * 4)
    pooled = d("AveragePool", x, kernel_shape=[7, 7], strides=[7, 7])
    model = d.check(d("Sub", x, d("Resize", pooled, "", [1.0, 1.0, 7.0, 7.0])))
    assert_close(model(X, pad_to_fit="reflect"), model(padded(X, 70, 98))[..., :67, :93])
    fixed, small = d.check(d("Add", x, noise(14, 21))), X[:1, :, :10, :9]
    assert_close(fixed(small, pad_to_fit="reflect"), fixed(padded(small, 14, 21))[..., :10, :9])
    with pytest.raises(rb.GeometryError, match="Add"):
        fixed(X, pad_to_fit="reflect")


def test_a_bad_mode():
    with pytest.raises(rb.GeometryError, match="pad_to_fit"):
        conv(3, 3)(X, pad_to_fit="mirror")
