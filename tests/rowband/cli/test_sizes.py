"""Pictures that a model does not take as they are, and work that does not fit the limit."""

import json
import os

import numpy as np
import pytest
from commands import fails, levels, pixels_of, save_model, succeeds
from numpy.testing import assert_array_equal
from onnx.helper import make_node
from PIL import Image

RGB = levels(67, 93, 3)
FREE = {"x": [1, 3, "h", "w"]}


@pytest.fixture(autouse=True)
def files(folder):
    Image.fromarray(RGB).save("in.png")
    nodes = [
        make_node("SpaceToDepth", ["x"], ["blocks"], blocksize=8),
        make_node("DepthToSpace", ["blocks"], ["y"], blocksize=8),
    ]
    save_model("eights.onnx", nodes, FREE)
    middle = np.pad(np.eye(3)[:, :, None, None], [(0, 0), (0, 0), (7, 7), (7, 7)])
    nodes = [make_node("Conv", ["x", "w"], ["c"]), make_node("Resize", ["c", "", "s"], ["y"])]
    save_model("valid.onnx", nodes, FREE, w=middle, s=[1, 1, 2, 2])


def test_a_picture_is_padded_to_fit_and_an_array_only_if_asked():
    succeeds("run eights.onnx in.png -o out.png", "padded from 93x67 to 96x72")
    assert_array_equal(pixels_of("out.png"), RGB)
    succeeds("run eights.onnx in.png -o out.png -q")
    np.save("in.npy", x := np.float32(RGB.transpose(2, 0, 1)))
    fails("run eights.onnx in.npy -o out.npy", "height 72 and width 96 works")
    succeeds("run eights.onnx in.npy -o out.npy --pad-to-fit zeros", "padded")
    assert_array_equal(np.load("out.npy"), x)
    plan = json.loads(succeeds("plan eights.onnx --shape 1x3x67x93 --pad-to-fit reflect --json"))
    assert plan["output_shape"] == [1, 3, 67, 93]


def test_a_lost_border_is_mentioned_and_full_size_keeps_it():
    doubled = RGB.repeat(2, 0).repeat(2, 1)
    succeeds("run valid.onnx in.png -o out.png", "14 columns and 14 rows of in.png; --full-size")
    assert_array_equal(pixels_of("out.png"), doubled[14:-14, 14:-14])
    succeeds("run valid.onnx in.png -o out.png --full-size", "padded from 93x67 to 107x81")
    assert_array_equal(pixels_of("out.png"), doubled)
    Image.fromarray(np.dstack([RGB, np.full(RGB.shape[:2], 99, np.uint8)])).save("alpha.png")
    fails("run valid.onnx alpha.png -o out.png", "--full-size")
    succeeds("run valid.onnx alpha.png -o out.png --full-size -q")
    assert_array_equal(pixels_of("out.png"), np.dstack([doubled, np.full((134, 186), 99)]))


def test_scratch_is_in_the_output_s_folder_unless_told(folder):
    nodes = [
        make_node("Split", ["x"], ["top", "bottom"], axis=2),
        make_node("Concat", ["bottom", "top"], ["y"], axis=2),
    ]
    save_model("roll.onnx", nodes, FREE)
    Image.fromarray(picture := levels(900, 800, 3)).save("large.png")
    os.mkdir("done"), os.mkdir("fast")
    line = "run roll.onnx large.png -o done/out.png --memory-limit 4MiB"
    succeeds(line, f"go to scratch in {folder / 'done'}")
    assert_array_equal(pixels_of("done/out.png"), np.roll(picture, 450, 0))
    succeeds(f"{line} --scratch fast", "scratch in fast")
    assert (os.listdir("done"), os.listdir("fast")) == (["out.png"], [])
    fails(f"{line} --no-scratch", "that 'y' reads", "with scratch")
    fails(f"{line} --scratch nowhere", "nowhere")
