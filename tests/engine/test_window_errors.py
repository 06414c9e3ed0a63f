"""An output's error follows from its own window, whatever lies beside that."""

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from methods import KINDS, one_of, problems, volume_problems
from numpy.lib.stride_tricks import sliding_window_view
from reference import assert_same_bits
from scaffold import noise, only_kernel, only_methods, other_plans

import rowband as rb

BOUNDS = {"winograd": 1e-3, "rounded winograd": 2e-2, "rounded gemm": 2e-2}


def window_peaks(x, size, stride=1, padding=0, dilation=1, groups=1):
    peaks = abs(x).reshape(len(x), groups, -1, *x.shape[2:]).max(2)
    stride, dilation = (reference.each(n, len(size)) for n in (stride, dilation))
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    windows = sliding_window_view(reference.pad(peaks, padding), spans, range(2, x.ndim))
    taken = windows[:, :, *(slice(None, None, step) for step in (*stride, *dilation))]
    return taken.max(tuple(range(-len(size), 0)))


def assert_within_own_windows(y, x, weight, bias, bound=1e-3, **options):
    peaks = window_peaks(x.astype(float), weight.shape[2:], **options)
    peaks = peaks.repeat(len(weight) // peaks.shape[1], 1)
    along = -1, *(1,) * (x.ndim - 2)
    norms = np.linalg.norm(weight.reshape(len(weight), -1).astype(float), axis=1).reshape(along)
    allowed = bound * norms * peaks + np.spacing(abs(bias)).reshape(along) * (peaks > 0)
    assert (abs(y - reference.conv(x, weight, bias, **options)) <= allowed).all()


def brightness(kind, size, contrast, rng):
    """Of each pixel."""
    blocks = (rng.random([n // 5 + 1 for n in size]) < 0.5)[*np.indices(size) // 5]
    specks = rng.random(size) < 0.02 / 4 ** (len(size) - 2)
    return {
        "stars": np.where(specks, contrast ** rng.random(size), 1),
        "regions": np.where(blocks, contrast, 1),
        "holes": np.where(blocks, contrast, 0),
        "specks": specks * contrast,
        "slope": contrast ** (np.indices(size).sum(0) % 24 / 8),
    }[kind]


SCENES = ["stars", "regions", "holes", "specks", "slope"]


@pytest.mark.parametrize(("conv", "drawn"), [(rb.Conv2d, problems), (rb.Conv3d, volume_problems)])
@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_any_contrast_with_the_same_bits_in_any_schedule(conv, drawn, kind, data):
    shape, filters, options = data.draw(drawn(3 if kind == "winograd" else 8))
    scene, contrast = data.draw(st.sampled_from(SCENES)), 10 ** data.draw(st.floats(0.5, 6))
    scale = data.draw(st.sampled_from([1, 1, 1e-24, 1e9]))
    levels = brightness(scene, shape[2:], contrast, np.random.default_rng(shape))
    x = np.float32(data.draw(st.sampled_from([noise(*shape), np.ones(shape)])) * levels * scale)
    weight, bias = noise(*filters, seed=1), noise(filters[0]) * np.float32(scale)
    with one_of(kind, data.draw(st.integers(0, 5)), True):
        layer = conv(weight, bias, **options)
        y = layer(x, precision="fast")
        assert_within_own_windows(y, x, weight, bias, BOUNDS[kind], **options)
        for plan in other_plans(layer, shape, 2, seed=x.size, precision="fast"):
            assert_same_bits(layer(x, plan=plan), y)


WEIGHTS = {
    "signed": lambda w: w,
    "positive": abs,
    "equal": lambda w: np.full_like(w, 0.7),
    "nearly equal": lambda w: 0.7 + np.indices(w.shape)[1] % 2 / 100,
    "every other": lambda w: 0.7 * (np.indices(w.shape)[1] % 2),
    "opposed halves": lambda w: np.where(np.indices(w.shape)[1] < w.shape[1] // 2, 0.7, -0.7),
    "one tap": lambda w: (
        w * (np.arange(w[0, 0].size).reshape(w.shape[2:]) == np.indices(w.shape)[0] % 9)
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(("tile", "channels"), [(6, 16), (6, 256), (4, 1024)])
def test_channels_that_are_alike_with_any_filter(weights, tile, channels):
    rng = np.random.default_rng(0)
    levels = [brightness(scene, (20, 26), c, rng) for scene in SCENES[:3] for c in (1.7, 9, 130)]
    x = np.float32(levels)[:, None].repeat(channels, 1) * np.float32(1.37)
    weight, bias = np.float32(WEIGHTS[weights](noise(16, channels, 3, 3))), np.zeros(16, "f")
    with only_kernel("winograd", tile):
        assert_within_own_windows(rb.conv2d(x, weight, padding=1), x, weight, bias, padding=1)


@pytest.mark.heavy
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(
    ("tiles", "channels"),
    [((4, 4, 4), 16), ((4, 4, 4), 256), ((4, 4, 2), 256), ((2, 2, 2), 256), ((1, 6, 6), 64)],
)
def test_channels_that_are_alike_in_a_volume(weights, tiles, channels):
    rng, size = np.random.default_rng(0), (1 if tiles[0] == 1 else 3, 3, 3)
    levels = [brightness(scene, (9, 10, 13), c, rng) for scene in SCENES[:3] for c in (1.7, 9, 130)]
    x = np.float32(levels)[:, None].repeat(channels, 1) * np.float32(1.37)
    weight, bias = np.float32(WEIGHTS[weights](noise(16, channels, *size))), np.zeros(16, "f")
    with only_methods(lambda offered: [each for each in offered if each.tiles == tiles][:1]):
        assert_within_own_windows(rb.conv3d(x, weight, padding=1), x, weight, bias, padding=1)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "tanh"])
def test_repaired_outputs_get_their_residual_and_activation(activation):
    levels = brightness("holes", (31, 37), 1, np.random.default_rng(0))
    x, other = np.float32(noise(1, 24, 31, 37) * levels), noise(1, 80, 31, 37)
    x[..., 9, 9] = 5000
    with only_kernel("winograd", 6):
        layer = rb.Conv2d(noise(80, 24, 3, 3), noise(80), padding=1)
        last, inputs = rb.Activation(activation), [rb.Input(), rb.Input()]
        fused = rb.Model(inputs, last(layer(inputs[0]) + inputs[1]))
        np.testing.assert_array_equal(fused([x, other]), last(layer(x) + other))


def test_a_group_is_not_judged_by_the_channels_of_the_next():
    x, weight = noise(1, 6, 20, 20), noise(32, 3, 3, 3)
    with only_kernel("winograd", 6):
        layer = rb.Conv2d(weight, groups=2)
        plain = layer(x)
        x[:, 3:, ::7, ::7] = 1e4
        assert_same_bits(layer(x)[:, :16], plain[:, :16])


def test_a_transposed_convolution_of_zeros_gives_the_bias():
    x, bias = noise(1, 32, 40, 40), noise(32)
    x[..., 11:29, 13:27] = 0
    y = rb.ConvTranspose2d(noise(32, 32, 4, 4), bias, stride=2, padding=1)(x)
    assert (y[0, :, 23:57, 27:53] == bias[:, None, None]).all()
