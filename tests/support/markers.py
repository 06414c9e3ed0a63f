"""Inputs with markers of missing data, and what a convolution may make of them."""

import numpy as np
import reference
from hypothesis import strategies as st
from reference import assert_close

MARKERS = [
    -3.4028235e38,
    9.96921e36,
    1e30,
    -1e20,
    -(2.0**31),
    -9999999,
    -9999,
    65535,
    np.inf,
    np.nan,
]


def assert_accurate_in_each_window(y, x, weight, bias=None, tolerance=5e-5, **options):
    """Against float64. Only an output that sees a marker may err by a share of its magnitude."""
    groups = options.get("groups", 1)

    def seeing(inputs):
        inputs = inputs.reshape(len(x), groups, -1, *x.shape[2:]).any(2)
        counts = reference.conv(inputs, np.ones((groups, 1, *weight.shape[2:])), **options)
        return np.repeat(counts > 0.5, len(weight) // groups, 1)

    marked = ~(np.abs(x) < 9000)
    seen, lost, infinite = seeing(marked), seeing(np.isnan(x)), seeing(np.isinf(x))
    clean = reference.conv(np.where(marked, 0, x), weight, bias, **options)
    assert_close(y[~seen], clean[~seen], tolerance, np.abs(clean).max())
    assert np.isnan(y[lost]).all()
    assert not np.isfinite(y[infinite]).any()
    finite, x = seen & ~lost & ~infinite, np.where(np.isfinite(x), x, 0)
    expected = reference.conv(x, weight, bias, **options)
    assert_close(y[finite], expected[finite], tolerance, max(np.abs(expected).max(), 1))


def mark(x, data):
    """Some pixels, some values and a region, in place."""
    shape, rng = x.shape, np.random.default_rng(x.shape)
    first, second = (data.draw(st.sampled_from(MARKERS)) for _ in range(2))
    x[..., rng.random(shape[2:]) < 0.01] = first
    x[rng.random(shape) < 0.01 / shape[1]] = -second
    x[..., :14, 30:50] = data.draw(st.sampled_from([first, second, 0]))
