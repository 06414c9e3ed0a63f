"""Values are never changed in silence."""

import numpy as np
import onnx
import pytest
import tifffile
from commands import STREAMED, fails, levels, pixels_of, save_mixer, save_model, succeeds
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper
from PIL import Image
from scaffold import ROOT, noise

RGB = levels(41, 54, 3, dtype=np.uint16)


def save_typed(path, node, result_type):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, "c", "h", "w"])
    y = helper.make_tensor_value_info("y", result_type, None)
    graph = helper.make_graph([node], "test", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("result", ["out.tif", "out.png", "out.png --labels --depth 8"])
def test_a_model_s_classes_are_written_unscaled(keepdims, result):
    tifffile.imwrite("in.tif", RGB)
    node = helper.make_node("ArgMax", ["x"], ["y"], axis=1, keepdims=keepdims)
    save_typed("classes.onnx", node, TensorProto.INT64)
    succeeds(f"run classes.onnx in.tif -o {result}")
    assert_array_equal(pixels_of(result.split()[0]), RGB.argmax(2))


def test_a_model_s_classes_are_refused_by_a_lossy_format():
    tifffile.imwrite("in.tif", RGB)
    save_typed("classes.onnx", helper.make_node("ArgMax", ["x"], ["y"], axis=1), TensorProto.INT64)
    fails("run classes.onnx in.tif -o out.jpg", "lossy")


def test_integers_are_scaled_only_on_request_and_never_wrap():
    np.save("in.npy", np.array([[0, 1, 2, 300]], np.float32).repeat(2, 0))
    save_typed("cast.onnx", helper.make_node("Cast", ["x"], ["y"], to=6), TensorProto.INT32)
    fails("run cast.onnx in.npy -o out.png --depth 8", "300", "out.png")
    succeeds("run cast.onnx in.npy -o out.png --output-range 0 300 --depth 8")
    assert pixels_of("out.png")[0].tolist() == [0, 1, 2, 255]
    succeeds("run cast.onnx in.npy -o out.npy --labels")
    assert np.load("out.npy")[0].tolist() == [0, 1, 2, 300]


@pytest.mark.parametrize("options", ["", "--memory-limit 512KiB"])
@pytest.mark.parametrize("classes", [2, 300])
def test_labels_are_the_largest_channel(classes, options):
    scores = noise(classes, 50, 60)
    np.save("in.npy", scores)
    save_typed("same.onnx", helper.make_node("Neg", ["x"], ["y"]), TensorProto.FLOAT)
    succeeds(f"run same.onnx in.npy -o out.png --labels {options}")
    assert_array_equal(pixels_of("out.png"), scores.argmin(0))
    succeeds(f"run same.onnx in.npy -o out.npy --labels {options}")
    assert_array_equal(np.load("out.npy"), scores.argmin(0)[None])


def test_labels_that_would_mean_nothing():
    np.save("in.npy", np.full((3, 8, 9), np.nan))
    fails("run same3.onnx in.npy -o out.png --labels", "NaN")
    fails("run same3.onnx in.npy -o out.jpg --labels", "lossy")
    np.save("in.npy", noise(1, 8, 9))
    fails("run same1.onnx in.npy -o out.png --labels", "a channel for each class")


COUNTS = levels(60, 70, dtype=np.uint16) // 16


def save_line(path, slope, intercept=0, last="Identity"):
    steps = [("Mul", ["x", "a"], ["m"]), ("Add", ["m", "b"], ["s"]), (last, ["s"], ["y"])]
    nodes = [helper.make_node(*step) for step in steps]
    save_model(path, nodes, {"x": ["n", "c", "h", "w"]}, a=slope, b=intercept)


@pytest.mark.parametrize("limit", ["", STREAMED])
@pytest.mark.parametrize(
    ("line", "options", "expected"),
    [
        ((1, 0, "Sigmoid"), "--white 1 --mean 2e3 --std 1e3", 1 / (1 + np.exp(2 - COUNTS / 1e3))),
        ((1, 0, "Sigmoid"), "--white 4095", 1 / (1 + np.exp(COUNTS / -4095))),
        ((1 / 4096,), "--white 1", COUNTS / 4096),
        ((0.01,), "--range 0 65535", COUNTS / 100),
        ((2,), "--white 1 --mean 2e3 --std 2e3", COUNTS / 1e3 - 2),
        ((-1,), "", COUNTS / -65535),
        ((320, -10), "", COUNTS / 65535 * 320 - 10),
        ((1e-3,), "", COUNTS / 65535e3),
        ((5,), "--white 4095", COUNTS / 819),
    ],
)
def test_what_is_no_picture_keeps_its_values_or_is_refused(folder, line, options, expected, limit):
    tifffile.imwrite("in.tif", COUNTS)
    save_line("net.onnx", *line)
    succeeds(f"run net.onnx in.tif -o out.tif {options} {limit}")
    assert_allclose(tifffile.imread("out.tif"), expected, atol=1e-6 * abs(expected).max())
    fails(f"run net.onnx in.tif -o out.png {options} {limit}", "cannot hold floats", ".tif")
    assert not (folder / "out.png").exists()


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_floats_are_on_the_input_s_scale_only_if_they_are_a_picture(dtype):
    tifffile.imwrite("in.tif", COUNTS.astype(dtype))
    for line, expected in ((0.9,), COUNTS * 0.9), ((4, -2), COUNTS / 1024 - 2):
        save_line("net.onnx", *line)
        succeeds("run net.onnx in.tif -o out.tif --white 4096")
        assert_allclose(tifffile.imread("out.tif"), expected, rtol=1e-6, atol=1e-6)


def test_other_channels_than_the_input_s_are_floats_unless_they_are_copies():
    tifffile.imwrite("in.tif", RGB)
    save_mixer("depth.onnx", [[0.2, 0.3, 0.4]])
    succeeds("run depth.onnx in.tif -o out.tif")
    assert_allclose(tifffile.imread("out.tif"), RGB @ [0.2, 0.3, 0.4] / 65535, atol=1e-6)
    save_mixer("green.onnx", [[0, 1, 0]])
    succeeds("run green.onnx in.tif -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), RGB[..., 1], strict=True)


def test_class_scores_are_not_swapped_as_colours_are():
    tifffile.imwrite("in.tif", RGB)
    save_model(
        "net.onnx", [helper.make_node("Softmax", ["x"], ["y"], axis=1)], {"x": [1, 3, "h", "w"]}
    )
    succeeds("run net.onnx in.tif -o out.tif --bgr")
    powers = np.exp(RGB[..., ::-1] / 65535)
    assert_allclose(tifffile.imread("out.tif"), powers / powers.sum(2, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("line", [(1.02,), (1.3, -0.15), (1, -0.004), (0.1,), (1.1,)])
@pytest.mark.parametrize("picture", ["noise", "page", "night"])
def test_a_little_overshoot_is_still_a_picture(picture, line, suffix):
    noise = levels(60, 70)
    pixels = {"noise": noise, "page": 255 * (noise > 9), "night": noise * (noise > 200)}[picture]
    Image.fromarray(pixels.astype(np.uint8)).save("in.png")
    save_line("net.onnx", *line if picture != "night" or line[0] != 1.3 else (1.3, -0.03))
    succeeds(f"run net.onnx in.png -o out.{suffix}")
    assert pixels_of(f"out.{suffix}").dtype == np.uint8


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("stars", [0, 0.01])
def test_a_denoised_night_sky_is_a_picture(stars, dtype):
    sky = (levels(60, 70, 1) < 256 * stars).repeat(3, 2) * np.iinfo(dtype).max
    tifffile.imwrite("in.tif", sky.astype(dtype))
    succeeds(f"run {ROOT / 'examples/denoiser.onnx'} in.tif -o out.png")
    assert np.median(pixels_of("out.png")) == 0


def test_a_depth_or_an_output_range_is_the_user_s_choice():
    np.save("in.npy", np.array([[-3, 0.5, 200, 1]]))
    succeeds("run same1.onnx in.npy -o out.png --depth 8", warning="spans -3 to 200")
    assert pixels_of("out.png").tolist() == [[0, 128, 255, 255]]
    succeeds("run same1.onnx in.npy -o out.png --output-range 0 255")
    assert pixels_of("out.png").tolist() == [[0, 0, 200, 1]]
    tifffile.imwrite("in.tif", COUNTS)
    save_line("net.onnx", 1e-3, -2, "Sigmoid")
    succeeds("run net.onnx in.tif -o out.png --white 1 --output-range 0 1")
    assert_allclose(pixels_of("out.png"), 65535 / (1 + np.exp(2 - COUNTS / 1e3)), atol=0.52)
    succeeds("run net.onnx in.tif -o out.png --white 1 --depth 8")
    assert_allclose(pixels_of("out.png"), 255 / (1 + np.exp(2 - COUNTS / 1e3)), atol=0.501)


def test_nan_is_kept_or_refused():
    Image.fromarray(levels(60, 70)).save("in.png")
    save_line("root.onnx", 1, -0.5, "Sqrt")
    succeeds("run root.onnx in.png -o out.tif")
    assert_array_equal(np.isnan(tifffile.imread("out.tif")), levels(60, 70) < 128)
    for options in "", "--depth 8", "--output-range 0 1":
        fails(f"run root.onnx in.png -o out.png {options}", "NaN")


@pytest.mark.parametrize(
    ("stored", "options", "mend"),
    [
        (COUNTS, "--mean 2000 --std 1000", "--white 1"),
        (COUNTS, "--std 1000", "--white 1"),
        (COUNTS, "--mean 2000 --white 10000", "--white 1"),
        (levels(9, 9), "--mean 123.7 --std 58.4", "--range"),
        (np.float32(COUNTS / 4096), "--mean 123.7", "--range"),
        (levels(9, 9), "--mean .485 --std .229 --range 0 255", "leave out --range"),
    ],
)
def test_statistics_on_another_scale_are_refused(stored, options, mend):
    tifffile.imwrite("in.tif", stored)
    fails(f"run same1.onnx in.tif -o out.npy {options}", mend)


def test_statistics_in_counts_suit_floats_in_counts():
    tifffile.imwrite("in.tif", np.float32(COUNTS))
    succeeds("run same1.onnx in.tif -o out.npy --mean 2000 --std 1000")
    assert_allclose(np.load("out.npy")[0, 0], COUNTS / 1e3 - 2, atol=1e-6)
