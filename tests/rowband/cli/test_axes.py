"""A result's axes are its own, whatever those of the model's input."""

import numpy as np
import pytest
import tifffile
from commands import STREAMED, fails, levels, save_model, succeeds
from numpy.testing import assert_array_equal
from onnx.helper import make_node
from scaffold import noise

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def save_turner(order, shape, matrix):
    """Mixes the channels, and gives them at the other end."""
    first, second = ("x", "between"), ("between", "y")
    mixing, turning = (first, second) if order == TO_LAST else (second, first)
    nodes = [
        make_node("Conv", [mixing[0], "w"], [mixing[1]]),
        make_node("Transpose", [turning[0]], [turning[1]], perm=order),
    ]
    nodes = nodes if order == TO_LAST else nodes[::-1]
    save_model("turn.onnx", nodes, {"x": shape}, w=matrix[:, :, None, None])


@pytest.mark.parametrize("order", [TO_LAST, TO_FIRST])
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("size", "chosen"),
    [((20, 30), [2, 1, 0]), ((20, 30), [1]), ((20, 20), [0, 1, 2, 0, 1]), ((9, 3), [2, 1, 0])],
)
def test_a_result_in_the_other_order(order, fixed, size, chosen):
    sides = size if fixed else ("h", "w")
    save_turner(order, [1, 3, *sides] if order == TO_LAST else [1, *sides, 3], np.eye(3)[chosen])
    pixels = levels(*size, 3)
    tifffile.imwrite("in.tif", pixels, photometric="rgb")
    succeeds(f"run turn.onnx in.tif -o out.tif {'' if fixed else STREAMED}")
    assert_array_equal(tifffile.imread("out.tif"), pixels[..., chosen].squeeze())


def test_a_shape_that_fits_both_orders():
    save_turner(TO_LAST, [1, 3, "h", "w"], np.eye(3))
    tifffile.imwrite("in.tif", levels(3, 3, 3), photometric="rgb")
    succeeds("run turn.onnx in.tif -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), levels(3, 3, 3))


def test_an_array_takes_the_order_that_the_model_turned_to():
    save_turner(TO_LAST, [1, 3, "h", "w"], np.eye(3))
    np.save("in.npy", noise(1, 3, 20, 30))
    succeeds("run turn.onnx in.npy -o out.npy")
    assert_array_equal(np.load("out.npy"), noise(1, 3, 20, 30).transpose(TO_LAST))
    np.save("in.npy", noise(20, 30, 3))
    succeeds("run turn.onnx in.npy -o out.npy --channels-last")
    assert_array_equal(np.load("out.npy"), noise(20, 30, 3))


def test_many_channels_declared_last():
    save_turner(TO_FIRST, [1, "h", "w", 6], np.eye(6))
    tifffile.imwrite("in.tif", levels(20, 30, 6), photometric="minisblack", planarconfig="contig")
    succeeds("run turn.onnx in.tif -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), levels(20, 30, 6))


@pytest.mark.parametrize("shape", [(2, 2, 3, 9, 9), (4,)])
def test_integers_of_the_wrong_rank_are_described_and_not_printed(shape):
    np.save("in.npy", np.full(shape, 177, np.int32))
    fails("run same3.onnx in.npy -o out.npy", str(shape[-1]), without="177")
