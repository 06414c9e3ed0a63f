import copy
import pickle

import numpy as np
import pytest
import reference
from reference import assert_close, assert_same_bits
from scaffold import ROOT, chain, conv, noise, other_plans, run_python

import rowband as rb


def two_by_two():
    a, b = rb.Input(3, "left"), rb.Input(8, "right")
    y = conv(3, 8)(a)
    return rb.Model([a, b], {"sum": y + b, "small": rb.MaxPool2d(2)(y)})


def test_several_inputs_and_outputs():
    net, left, right = two_by_two(), noise(2, 3, 20, 30), noise(2, 8, 20, 30)
    y = conv(3, 8)(left)
    total, small = net({"right": right, "left": left})
    assert_close(total, y + right)
    assert_close(small, reference.max_pool(y, 2))
    assert_same_bits(net([left, right])[0], total)
    assert_same_bits(net.run(["small"], {"left": left, "right": right})[0], small)
    assert [port.name for port in net.get_inputs() + net.get_outputs()] == [
        "left",
        "right",
        "sum",
        "small",
    ]
    assert net.plan({"left": left.shape, "right": right.shape}).output_shape == (
        total.shape,
        small.shape,
    )


def test_a_pipeline_runs_as_onnxruntime_would():
    net, x = chain(), noise(1, 3, 20, 20)
    assert net.get_inputs()[0][:2] == ("input", ["batch", 3, "height", "width"])
    assert_same_bits(net.run(None, {"input": x})[0], net(x))


def test_models_nest_and_layers_repeat():
    block, layer, x = chain(), conv(3, 3), noise(3, 30, 30)
    assert_close(rb.Pipeline([block, layer, block, layer])(x), layer(block(layer(block(x)))), 1e-4)


def test_an_input_of_one_pixel_spreads_over_an_image():
    image, vector = rb.Input(5), rb.Input(5)
    x, v = noise(2, 5, 9, 40), noise(2, 5, 1, 1)
    product, difference = rb.Model([image, vector], [image * vector, vector - image])(
        [x, v.astype(float)]
    )
    assert_same_bits(product, x * v)
    assert_same_bits(difference, v - x)


def test_paths_of_different_scale_may_meet():
    x, image = rb.Input(3), noise(1, 3, 40, 50)
    net = rb.Model(x, rb.crop_like(rb.Upsample(2)(conv(3, 3)(x)), x) + x)
    expected = reference.upsample(conv(3, 3)(image), 2)[..., 20:60, 25:75] + image
    for plan in other_plans(net, image.shape, 8):
        assert_close(net(image, plan=plan), expected)


def test_a_global_mean_is_accurate_and_keeps_non_finite_values():
    x = noise(2, 5, 700, 900) + 1000
    x[0, 1, 5, 5], x[0, 2, 699, 899], x[0, 3, 0, :99:98] = np.nan, -np.inf, (np.inf, -np.inf)
    x[1] *= np.float32([1e-20, -1, 1e20, 1, 0])[:, None, None]
    with np.errstate(invalid="ignore"):
        expected = x.mean(axis=(2, 3), keepdims=True, dtype=float)
    np.testing.assert_allclose(rb.GlobalAvgPool2d()(x), expected, rtol=3e-7)


def test_max_pool_keeps_nan():
    x = noise(1, 20, 8, 8)
    x[0, :, 2, 2], x[0, :, 5, 7] = np.nan, np.nan
    np.testing.assert_array_equal(rb.MaxPool2d(3, 2, 1, 2)(x), reference.max_pool(x, 3, 2, 1, 2))
    np.testing.assert_array_equal(rb.MaxPool2d(2)(x), reference.max_pool(x, 2))


def test_batch_norm_folds_into_a_grouped_transposed_convolution():
    x, weight, (mean, gain, shift) = noise(1, 4, 9, 9), noise(4, 3, 3, 3), noise(3, 6, 1, 1)
    layer = rb.ConvTranspose2d(weight, stride=2, groups=2)
    net = rb.Pipeline([layer, rb.BatchNorm2d(mean, [4] * 6, gain, shift, eps=0)])
    sums = reference.conv_transpose(x, weight, stride=2, groups=2)
    assert_close(net(x), (sums - mean) / 2 * gain + shift)
    assert_close(layer(x), sums)
    assert "scale" not in str(net.plan(x.shape))


def test_a_very_deep_model_builds_pickles_and_runs():
    y = x = rb.Input(1)
    for _ in range(1500):
        y = y + 1
    net = pickle.loads(pickle.dumps(rb.Model(x, y)))
    assert (net(np.zeros((1, 3, 3))) == 1500).all()


def test_a_pickle_holds_raw_weights_and_runs_on_another_kernel_set(tmp_path):
    net, x = chain(64), noise(3, 30, 30)
    before, y = pickle.dumps(net), net(x)
    assert pickle.dumps(net) == before
    assert_same_bits(copy.deepcopy(net)(x), y)
    (tmp_path / "net").write_bytes(pickle.dumps((net, x, y)))
    code = "import pickle, sys; net, x, y = pickle.load(open(sys.argv[1], 'rb'))\n"
    code += "print(abs(net(x) - y).max())"
    assert float(run_python(code, tmp_path / "net", ROWBAND_ISA="baseline")) < 1e-3


def test_pickles_of_version_1_open():
    """The file has every kind of layer and node, an input, and the output when it was written."""
    data = (ROOT / "tests/rowband/version_1.pickle").read_bytes()
    net, x, expected = pickle.loads(data)
    assert_close(net(np.float32(x)), np.array(expected), 1e-4)
    with pytest.raises(rb.FormatError, match="version 3"):
        pickle.loads(pickle.dumps(Future()))


class Future:
    def __reduce__(self):
        return rb.Crop, (0,), {"version": 3}


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: rb.Pipeline([]), rb.GeometryError, "empty"),
        (lambda: rb.Pipeline([conv(3, 8), "relu"]), TypeError, r"layers\[1\].*Activation"),
        (
            lambda: rb.Pipeline([conv(3, 8), conv(4, 8)]),
            rb.GeometryError,
            r"layers\[1\].*8 channels",
        ),
        (lambda: rb.Input(3) + rb.Input(4), rb.GeometryError, "3 and 4 channels"),
        (lambda: rb.Input(3) * np.ones(4), rb.GeometryError, "4 per-channel values for 3"),
        (lambda: rb.Input(3) * np.ones((3, 3)), rb.GeometryError, "per channel"),
        (lambda: rb.Model(rb.Input(3), -rb.Input(3)), rb.GeometryError, "not among the inputs"),
        (lambda: rb.Model(-rb.Input(3), rb.Input(3)), TypeError, "Input"),
        (lambda: rb.concat([rb.Input(3), noise(3, 4, 4)]), TypeError, "ndarray"),
        (lambda: rb.PixelShuffle(2)(rb.Input(6)), rb.GeometryError, "multiple of 4"),
        (lambda: rb.MaxPool2d(2, padding=2), rb.GeometryError, "less than the kernel"),
        (lambda: rb.MaxPool2d(4)(noise(1, 3, 9)), rb.GeometryError, "max_pool: kernel height 4"),
        (lambda: rb.Upsample(1.5), rb.GeometryError, "whole numbers"),
        (lambda: rb.Upsample(2, "bicubic"), rb.GeometryError, "nearest, bilinear"),
        (lambda: rb.Crop(2)(noise(1, 4, 9)), rb.GeometryError, "leaves nothing.*height 5"),
        (lambda: rb.Clip(2, 1), rb.GeometryError, "low=2.0"),
        (lambda: rb.BatchNorm2d([0, 0], [1, -1]), rb.GeometryError, "positive"),
        (lambda: rb.BatchNorm2d([0, 0], [1, 1, 1]), rb.GeometryError, "differ in length"),
        (
            lambda: rb.ConvTranspose2d(noise(2, 2, 3, 3), output_padding=1),
            rb.GeometryError,
            "output_padding",
        ),
        (lambda: two_by_two()({"left": noise(3, 4, 4)}), rb.GeometryError, "needs.*right"),
        (
            lambda: two_by_two()([noise(2, 3, 4, 4), noise(1, 8, 4, 4)]),
            rb.GeometryError,
            "batch size",
        ),
        (lambda: two_by_two()([noise(3, 4, 4), noise(8, 4, 1)]), rb.GeometryError, "single pixel"),
        (lambda: two_by_two().run(["big"], {}), rb.GeometryError, "sum.*small"),
        (lambda: chain()(noise(3, 9, 9), progress=1), TypeError, "progress"),
    ],
)
def test_bad_graphs(action, error, message):
    with pytest.raises(error, match=message):
        action()
