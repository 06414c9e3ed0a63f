"""The layers between a file's values and a network's, and the statistics that they are given."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scaffold import noise

import rowband as rb
from rowband._io import statistics
from rowband.io import moments, percentiles


def copied(layer):
    return pickle.loads(pickle.dumps(layer))


@pytest.mark.parametrize("classes", [1, 3, 40])
def test_argmax_is_numpy_s(classes):
    x = noise(2, classes, 30, 41).round(0)
    x[0, -1, 3, 4], x[1, :, 5, 6] = np.nan, -np.inf
    assert_array_equal(copied(rb.ArgMax())(x), x.argmax(1, keepdims=True))
    out = np.empty((30, 41, 1), np.uint8)
    rb.ArgMax()(x[0].transpose(1, 2, 0), out=out, channels_last=True)
    assert_array_equal(out[..., 0], x[0].argmax(0))


@pytest.mark.parametrize("threshold", [0, 0.3, -1e20])
def test_greater_than_is_exact_at_the_threshold(threshold):
    bound = np.float32(threshold)
    near = [bound, bound + max(abs(np.spacing(bound)), 1e-37), np.nextafter(bound, -np.inf)]
    x = np.float32([[[*near, np.inf, -np.inf, np.nan]]])
    assert_array_equal(copied(rb.GreaterThan(threshold))(x), [[[0, 1, 0, 1, 0, np.nan]]])


def test_greater_than_sees_the_rounded_result_of_the_step_before():
    x, image = np.arange(64, dtype=np.float32).reshape(1, 8, 8), rb.Input()
    for threshold in rb.Model(image, image * 0.1)(x).ravel()[::7]:
        net = rb.Model(image, rb.GreaterThan(float(threshold))(image * 0.1))
        assert_array_equal(net(x), x * np.float32(0.1) > threshold)


def test_normalize():
    x, mean, std = noise(3, 9, 11), np.array([1, 2, 3.0]), np.array([0.5, 3, 7])
    expected = (x - mean[:, None, None]) / std[:, None, None]
    assert_allclose(copied(rb.Normalize(mean, std))(x), expected, atol=1e-6)
    counts = np.arange(256, dtype=np.uint8).reshape(1, 16, 16)
    assert_array_equal(rb.Normalize(0, 255)(counts), counts / np.float32(255))
    for wrong in (0, 0), (np.nan, 1), ([1, 2], [1, 2, 3]):
        with pytest.raises(rb.GeometryError):
            rb.Normalize(*wrong)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(13, 50), (90, 17)])
def test_resize_with_antialias_is_pillow_s(mode, size):
    x = noise(1, 47, 61)
    expected = Image.fromarray(x[0]).resize(size[::-1], Image.Resampling[mode.upper()])
    assert_allclose(copied(rb.Resize(size, mode=mode, antialias=True))(x)[0], expected, atol=1e-5)


@pytest.mark.parametrize("histogram_bytes", [4096, 16 << 20])
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", ">u2", "i4", "u8", "f2", "f4", ">f8"])
def test_statistics_are_numpy_s(monkeypatch, dtype, histogram_bytes):
    monkeypatch.setattr(statistics, "_HISTOGRAM_BYTES", histogram_bytes)
    values = noise(2, 2, 300, 451) * 40
    x = (values if np.dtype(dtype).kind in "if" else abs(values).round()).astype(dtype)
    wanted, exact = [0, 1, 50, 99.8, 100], x.astype(float)
    assert_allclose(percentiles(x, wanted), np.percentile(exact, wanted, (2, 3)), rtol=1e-12)
    assert_allclose(moments(x)[:2], [exact.mean((2, 3)), exact.std((2, 3))], rtol=1e-10)


def test_statistics_leave_out_what_is_missing():
    x, mask = noise(2, 20, 30), noise(1, 20, 30, seed=1) > 0
    x[0, 3], x[0, 4, 5], x[1] = np.nan, np.inf, np.nan
    kept = x[0][mask[0] & np.isfinite(x[0])].astype(float)
    assert_allclose(percentiles(x, [30], mask), [[np.percentile(kept, 30), np.nan]])
    assert_allclose(moments(x, mask).mean, [kept.mean(), np.nan])
