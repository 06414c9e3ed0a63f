"""Values are never changed in silence."""

import numpy as np
import onnx
import pytest
import tifffile
from commands import STREAMED, fails, levels, pixels_of, save_mixer, succeeds
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper
from PIL import Image
from scaffold import noise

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
    succeeds("run same3.onnx in.npy -o out.png --labels", warning="NaN")
    fails("run same3.onnx in.npy -o out.jpg --labels", "lossy")
    np.save("in.npy", noise(1, 8, 9))
    fails("run same1.onnx in.npy -o out.png --labels", "a channel for each class")


@pytest.mark.parametrize("options", ["", STREAMED])
def test_clipping_counts_against_the_result_s_own_range(options):
    tifffile.imwrite("in.tif", np.full((60, 70), 3000, np.uint16))
    save_mixer("negate.onnx", [[-1]])
    succeeds(f"run negate.onnx in.tif -o out.tif {options}", warning="clips")
    Image.fromarray(levels(60, 70)).save("in.png")
    save_mixer("overshoot.onnx", [[1.02]])
    succeeds(f"run overshoot.onnx in.png -o out.png {options}")
