"""With a mask, norms and global pools give what they would on the picture without its collar."""

import numpy as np
import pytest
from drafting import Draft
from reference import assert_close, assert_same_bits
from scaffold import noise

import rowband as rb
from rowband._layers.masked import Masked


def instance_norm(d, x):
    channels = d.shape(x)[1]
    return d("InstanceNormalization", x, np.ones(channels), np.zeros(channels))


def exported_group_norm(d, x):
    return d("Reshape", instance_norm(d, d("Reshape", x, [0, 2, -1])), d("Shape", x))


def over_tokens(d, x):
    tokens = d("Transpose", d("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
    return d("Add", x, d("Reshape", d("ReduceMean", tokens, [1]), [0, -1, 1, 1]))


def channels_last(d, x):
    y = d("Relu", d("Transpose", x, perm=[0, 2, 3, 1]))
    return d("Transpose", d("Sub", y, d("ReduceMean", y, [1, 2])), perm=[0, 3, 1, 2])


def rows_then_columns(d, x):
    mean = d("ReduceMean", d("ReduceMean", x, [3], keepdims=0), [2], keepdims=0)
    return d("Mul", x, d("Unsqueeze", mean, [2, 3]))


def halved(d, x):
    y = instance_norm(d, d("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    return d("Concat", y, y, axis=1)


MODELS = {
    "instance norm": instance_norm,
    "group norm": exported_group_norm,
    "whole norm": lambda d, x: d("LayerNormalization", x, [1.0], axis=1),
    "gate": lambda d, x: d("Mul", x, d("Sigmoid", d("GlobalAveragePool", x))),
    "extremes": lambda d, x: d(
        "Div", d("Sub", x, d("ReduceMin", x, [2, 3])), d("ReduceMax", x, [2, 3])
    ),
    "length": lambda d, x: d("Div", x, d("ReduceL2", x, [2, 3])),
    "tokens": over_tokens,
    "channels last": channels_last,
    "rows, then columns": rows_then_columns,
    "halved": halved,
}


def drafted(name, x):
    d = Draft()
    return d, MODELS[name](d, d("Conv", d.input(x), noise(8, 3, 1, 1), noise(8)))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("side", [12, 150])
def test_a_collar_changes_nothing_inland(name, side, tmp_path):
    x, collar = noise(2, 3, side, side), ((0, 0), (0, 0), (0, 6), (0, 2 * side))
    tight, y = drafted(name, x)
    expected = tight.values[y]
    wide, y = drafted(name, x := np.pad(x, collar, constant_values=9))
    feed = [x, np.pad(np.ones((2, 1, side, side), np.float32), collar)]
    model = Masked(wide.load(y))
    result = model(feed)
    assert_close(result[..., : expected.shape[2], : expected.shape[3]], expected)
    assert_same_bits(model(feed, 1, "3MiB", scratch=tmp_path), result)


@pytest.mark.parametrize("name", ["instance norm", "extremes"])
def test_an_image_with_no_data_left_counts_all_its_pixels(name):
    d, y = drafted(name, x := noise(1, 3, 9, 11))
    assert_close(Masked(d.load(y))([x, np.zeros((1, 1, 9, 11))]), d.values[y])


@pytest.mark.parametrize("name", MODELS)
def test_a_large_map_stays_on_bands(name, tmp_path):
    d, y = drafted(name, noise(1, 3, 4, 4))
    proto = d.proto(y)
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    model, shapes = Masked(rb.load(proto.SerializeToString())), [(1, n, 3000, 4000) for n in (3, 1)]
    assert model.plan(shapes, memory_limit="16MiB", scratch=tmp_path).workspace_bytes <= 16 << 20
