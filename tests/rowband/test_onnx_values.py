"""Coordinates, integer types, NaN and edge sizes. Stated results are ONNX Runtime's or torch's."""

import numpy as np
import pytest
from drafting import Draft
from scaffold import noise

import rowband as rb

NONE = np.zeros(0, np.int64)


def result(op, x, *constants, opset=20, outputs=1, **attributes):
    draft = Draft(opset)
    names = draft.known(op, [draft.input(x), *constants], [None] * outputs, **attributes)
    return draft.load(*names)(x)


def row(values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, 1, 1, -1)


@pytest.mark.parametrize(
    ("placing", "rounding", "scale", "first"),
    [
        ("asymmetric", "floor", 0.2, [0, 5, 10, 15]),
        ("asymmetric", "floor", 0.1, [0, 10, 20, 30]),
        ("asymmetric", "floor", 0.4, [0, 2, 5, 7, 10, 12, 15]),
        ("asymmetric", "ceil", 0.7, [0, 2, 3, 5, 6, 8, 9, 10]),
        ("asymmetric", "round_prefer_ceil", 0.4, [0, 3, 5, 8, 10, 13, 15, 18]),
        ("half_pixel", "floor", 0.2, [2, 7, 12, 17]),
        ("half_pixel", "round_prefer_ceil", 0.1, [5, 15, 25, 35]),
        ("pytorch_half_pixel", "floor", 0.2, [2, 7, 12, 17]),
        ("half_pixel_symmetric", "floor", 0.2, [2, 7, 12, 17]),
    ],
)
def test_a_scale_means_what_it_gives_in_float32(placing, rounding, scale, first):
    modes = {"coordinate_transformation_mode": placing, "nearest_mode": rounding}
    y = result("Resize", row(range(40)), "", [1, 1, 1, scale], **modes)
    assert y.ravel()[: len(first)].tolist() == first


@pytest.mark.parametrize(
    ("dtype", "high", "mode", "expected"),
    [
        (np.uint8, 255, "cubic", [0, 0, 0, 58, 197, 255, 255, 255]),
        (np.int8, 127, "cubic", [0, -4, -13, 29, 98, 127, 127, 127]),
        (np.uint8, 255, "linear", [0, 0, 0, 64, 191, 255, 255, 255]),
        (np.int32, 2**30 + 4, "linear", [0, 0, 0, 2**28 + 1, 3 * 2**28 + 3, *[2**30 + 4] * 3]),
    ],
)
def test_resized_integers_are_rounded_and_saturated(dtype, high, mode, expected):
    y = result("Resize", row([0, 0, high, high], dtype), "", [1.0, 1, 1, 2], mode=mode)
    assert (y.dtype, y.ravel().tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("Gemm", [[[3, 4]], [[2], [2]]], {"alpha": 0.5}, [[7]]),
        ("Gemm", [[[3, 4]], [[1], [1]], [5]], {"alpha": 0.5, "beta": 0.5}, [[6]]),
        ("Gemm", [[[2**60 + 1]], [[1]], [1]], {"alpha": 2.0}, [[2**61 + 3]]),
        ("Pow", [[2, 1, -1, -1, 3], [-1, -2, -3, -2, 39]], {}, [0, 1, -1, 1, 3**39]),
        ("ReduceL2", [[3 << 32, 4 << 32]], {}, [5 << 32]),
        ("ReduceLogSumExp", [[5, 5, 4, 4, 4]], {}, [6]),
        ("Trilu", [[[1, 2], [3, 4]], -(2**63)], {}, [[1, 2], [3, 4]]),
        ("GatherND", [[1, 2], NONE.reshape(2, 0)], {}, [[1, 2], [1, 2]]),
        ("Pad", [[1, 2], NONE, "", NONE], {}, [1, 2]),
        ("Concat", [[[1, 2]], NONE.reshape(0, 5)], {"axis": 0}, [[1, 2]]),
    ],
)
def test_integers(op, inputs, attributes, expected):
    y = result(op, np.int64(inputs[0]), *inputs[1:], **attributes)
    assert (y.dtype, y.tolist()) == (np.int64, expected)


@pytest.mark.parametrize("shape", [(4,), (1, 1, 2, 2)])
@pytest.mark.parametrize("alpha", [-0.5, 2.0])
def test_celu(alpha, shape):
    x = np.float32([-1.265, -1e-3, 0, 3]).reshape(shape)
    expected = np.maximum(x, 0) + np.minimum(alpha * np.expm1(x.astype(float) / alpha), 0)
    np.testing.assert_allclose(result("Celu", x, alpha=alpha), expected, 1e-5)


@pytest.mark.parametrize(("largest", "places"), [(1, [1, 5, 3, 0, 4]), (0, [2, 0, 4, 3, 1])])
def test_nan_is_the_largest_and_ties_keep_their_order(largest, places):
    x = np.float32([2, np.nan, -1, np.inf, 2, np.nan])
    values, found = result("TopK", x, [5], outputs=2, largest=largest)
    assert found.tolist() == places
    np.testing.assert_array_equal(values, x[places])


@pytest.mark.parametrize(
    ("op", "options", "expected"),
    [
        ("AveragePool", {}, [2.5, 4.5]),
        ("AveragePool", {"count_include_pad": 1}, [2.5, 4.5]),
        ("AveragePool", {"count_include_pad": 1, "opset": 17}, [10 / 6, 3]),
        ("AveragePool", {"ceil_mode": 1}, [2.5, 4.5]),
        ("MaxPool", {"auto_pad": "VALID"}, [5, 7]),
        ("MaxPool", {"dilations": [2, 1], "pads": [0, 0, 2, 0], "strides": [2, 2]}, [1, 3]),
    ],
)
def test_a_window_larger_than_its_input(op, options, expected):
    x = np.arange(8, dtype="f4").reshape(1, 1, 2, 4)
    y = result(op, x, **{"kernel_shape": [3, 2], "strides": [3, 2]} | options)
    np.testing.assert_allclose(y, row(expected), 1e-6, strict=True)


def test_a_window_that_leaves_no_output_is_refused():
    with pytest.raises(rb.GeometryError, match="at least 3"):
        result("MaxPool", noise(1, 1, 2, 4), kernel_shape=[3, 2])


def test_disputed_windows_are_as_the_manual_says():
    x, valid = row(range(4)), {"auto_pad": "VALID", "ceil_mode": 1}
    assert result("MaxPool", x, kernel_shape=[1, 3], strides=[1, 2], **valid).tolist() == [[[[2]]]]
    y = result("ConvTranspose", row([1, 2]), row([1]), strides=[1, 3], auto_pad="SAME_UPPER")
    assert y.ravel().tolist() == [1, 0, 0, 2, 0, 0]


def test_a_grid_point_halfway_goes_to_the_even_pixel():
    across = np.float32([-0.8, -0.4, -0.2, 0.2, 0.4, 0.6])
    grid = np.stack([across, 0 * across], -1)[None, None]
    y = result("GridSample", row(range(10)), grid, mode="nearest")
    assert y.ravel().tolist() == [0, 2, 4, 6, 6, 8]


def test_a_sequence_of_no_steps_ends_with_zeros():
    weights, first = (noise(1, 12, 2), noise(1, 12, 3)), noise(1, 2, 3)
    y, h = result("LSTM", noise(0, 2, 2), *weights, "", "", first, outputs=2, hidden_size=3)
    assert (y.shape, h.shape, h.any()) == ((0, 1, 2, 3), (1, 2, 3), False)


def test_a_resize_to_nothing_is_empty():
    assert result("Resize", noise(1, 1, 2, 4), "", [1, 1, 0.2, 2]).shape == (1, 1, 0, 8)


def test_a_range_counts_in_double_precision():
    assert len(result("Range", np.zeros((), np.float32), 0.3, 0.1)) == 4


def test_extreme_magnitudes():
    assert abs(result("LpNormalization", np.float32([[3e-25, 4e-25]]))).max() <= 1
    np.testing.assert_allclose(result("Div", row([3e38, np.inf]), 3e38), row([1, np.inf]))


def test_lrn_wider_than_the_channels():
    x = noise(1, 2, 3, 3)
    expected = x / (1 + np.square(x).sum(1, keepdims=True) * 50 / 101) ** 0.75
    np.testing.assert_allclose(result("LRN", x, size=101, alpha=50.0), expected, 1e-5)


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMin"])
def test_long_reductions_of_doubles(op, axes):
    draft = Draft()
    draft.check(draft(op, draft.input(noise(3, 35_001, 2).astype(float)), axes), tolerance=1e-12)


def on_bands(draft, x):
    return draft("Conv", draft.input(x), np.ones((1, 1, 1, 1), np.float32))


@pytest.mark.parametrize("width", [41, 47, 49, 55, 61, 83, 97, 1231, 1543])
def test_whole_numbers_stay_whole_on_their_way_to_a_rounding(width):
    draft, x = Draft(), np.arange(1, width + 1, dtype=np.float32).reshape(1, 1, 1, -1)
    y, ones = on_bands(draft, x * width), on_bands(draft, np.ones_like(x))
    results = [
        draft("Floor", draft("Div", y, float(width))),
        draft("Floor", draft("Div", float(width * width), draft("Mul", ones, float(width)))),
        draft("Cast", draft("ReduceSum", ones), to=7),
        draft("Cast", draft("ReduceMean", ones), to=7),
        draft("Ceil", draft("Mul", draft("Div", y, float(width)), 3.0)),
    ]
    expected = x, width, width, 1, 3 * x
    for ours, right in zip(draft.load(*results)(draft.feed), expected, strict=True):
        assert (ours == right).all()
