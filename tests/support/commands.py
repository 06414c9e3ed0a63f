"""Running the `rowband` command on small ONNX files whose results are easy to foresee."""

import contextlib
import io
import os
import shlex
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from rowband._cli import main

# So low that even the tests' small images are read and written by windows.
STREAMED = "--memory-limit 32KiB"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(line):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ),  # in which a cluster sets OMP_NUM_THREADS
    ):
        status = main(shlex.split(line.replace(os.sep, "/")))
    return Outcome(status, out.getvalue(), err.getvalue())


def succeeds(line, warning=None):
    """Returns what the command printed."""
    status, out, err = command(line)
    assert status == 0, err
    assert warning in err if warning else not err, err
    return out


def fails(line, *words, status=1, without=None):
    outcome = command(line)
    assert (outcome.status, outcome.out) == (status, ""), outcome
    assert outcome.err.startswith("rowband: error: ") and outcome.err.count("\n") == 1, outcome.err
    assert all(word in outcome.err for word in words), outcome.err
    assert without is None or without not in outcome.err, outcome.err


def save_model(path, nodes, inputs, outputs=("y",), **weights):
    """`inputs` gives each one's shape by name."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in inputs.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(v, np.float32), n) for n, v in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def save_convolution(path, weight, **attributes):
    node = helper.make_node("Conv", ["x", "w"], ["y"], **attributes)
    save_model(path, [node], {"x": ["n", weight.shape[1], "h", "w"]}, w=weight)


def save_mixer(path, matrix):
    """A model that multiplies each pixel by a matrix."""
    save_convolution(path, np.asarray(matrix)[:, :, None, None])


def save_voxel_mixer(path, matrix, is_last=False):
    """The like for volumes, which may be NDHWC."""
    weight = np.asarray(matrix)
    if is_last:
        node, shape = helper.make_node("MatMul", ["x", "w"], ["y"]), [*"ndhw", weight.shape[1]]
        return save_model(path, [node], {"x": shape}, w=weight.T)
    node, shape = helper.make_node("Conv", ["x", "w"], ["y"]), ["n", weight.shape[1], *"dhw"]
    save_model(path, [node], {"x": shape}, w=weight[:, :, None, None, None])


def save_ramp(path, sides, channels=1, is_last=False):
    """A model of one size, which adds its number to each pixel or voxel. Returns those."""
    ramp = np.arange(np.prod(sides), dtype=np.float32).reshape(sides)
    shape = [1, *sides, channels] if is_last else [1, channels, *sides]
    node = helper.make_node("Add", ["x", "w"], ["y"])
    save_model(path, [node], {"x": shape}, w=ramp[..., None] if is_last else ramp)
    return ramp


def save_enlarger(path, channels=3, mode="nearest"):
    node = helper.make_node("Resize", ["x", "", "scales"], ["y"], mode=mode)
    save_model(path, [node], {"x": [1, channels, "h", "w"]}, scales=[1, 1, 2, 2])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def pixels_of(path):
    with Image.open(path) as image:
        return np.asarray(image)


def levels(*shape, dtype=np.uint8):
    """Random samples over the whole depth."""
    return np.random.default_rng(shape).integers(np.iinfo(dtype).max + 1, size=shape).astype(dtype)


def seen_by_model(path, channels, options="", warning=None):
    """The values that a model of so many channels is given for a file, as HWC."""
    succeeds(f"run same{channels}.onnx {path} -o seen.npy {options}", warning)
    return np.load("seen.npy")[0].transpose(1, 2, 0)
