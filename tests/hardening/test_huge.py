"""Arrays of more than 2**31 elements. Each test needs 9 GB of memory for its result."""

import numpy as np
import pytest
import reference
from recurrent_reference import Net
from reference import assert_close
from scaffold import noise

import rowband as rb

pytestmark = pytest.mark.huge

PATCH = 48


@pytest.mark.parametrize(("channels", "side"), [(1, 46400), (16, 11600)])
def test_a_convolution(channels, side):
    """Zeros take no memory until they are written, so the input is zeros with patches of noise."""
    x = np.zeros((1, channels, side, side), np.float32)
    weight, bias = noise(channels, channels, 3, 3), noise(channels)
    assert x.size > 2**31
    crossing = 2**31 // side % side - PATCH // 2
    corners = [(0, 0), (side // 2, side // 3), (crossing, 2**31 % side), (side - PATCH,) * 2]
    windows = [np.s_[..., top : top + PATCH, left : left + PATCH] for top, left in corners]
    for seed, window in enumerate(windows):
        x[window][..., 8:-8, 8:-8] = noise(channels, PATCH - 16, PATCH - 16, seed=seed)

    y = rb.conv2d(x, weight, bias, padding=1)

    for window in windows:
        assert_close(y[window], reference.conv(x[window], weight, bias, padding=1))
        y[window] = bias[:, None, None]
    assert np.array_equal(y.min(axis=(0, 2, 3)), bias)
    assert np.array_equal(y.max(axis=(0, 2, 3)), bias)


def test_a_recurrent_layer():
    """All the sequences but the last are the same, and so must their results be."""
    net, steps, samples = Net("tanh", 1, 16), 4100, 32768
    x = np.repeat(noise(steps, 1, 1), samples, axis=1)
    x[:, -1] = noise(steps, 1, seed=1)

    y, _ = net.build()(x)

    assert y.size > 2**31
    assert_close(y[:, -2:], net.run(net.weights(), x[:, -2:], None, None)[0])
    for step in y:
        assert (step[:-1] == step[0]).all()
