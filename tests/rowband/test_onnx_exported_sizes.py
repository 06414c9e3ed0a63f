"""A model that was exported for one size runs at another only if it does not depend on it."""

import numpy as np
import pytest
from drafting import Draft
from reference import assert_close
from scaffold import noise

import rowband as rb

DECLARED = 1, 4, 16, 32
OTHERS = (1, 4, 32, 16), (1, 4, 32, 64), (1, 4, 8, 64)
END = 2**63 - 1


def baked_shuffle(d, x):
    blocks = d("Transpose", d("Reshape", x, [-1, 1, 2, 2, 16, 32]), perm=[0, 1, 4, 2, 5, 3])
    return d("Reshape", blocks, [-1, 1, 32, 64])


def rows_of_tokens(d, x):
    return d("Reshape", d("Softmax", d("Reshape", x, [1, 4, -1])), [1, 4, -1, 32])


def positions(d, x):
    return d("Add", d("Reshape", x, [1, 4, -1]), noise(1, 1, 512))


def mean_by_a_constant(d, x):
    return d("Div", d("ReduceSum", x, [2, 3]), 512.0)


def gate_spread_by_size(d, x):
    return d("Expand", d("GlobalAveragePool", x), list(DECLARED))


BAKED = {
    "shuffle": baked_shuffle,
    "tokens": rows_of_tokens,
    "spread": gate_spread_by_size,
    "resize": lambda d, x: d("Resize", x, "", "", [1, 4, 32, 64]),
    "adaptive pool": lambda d, x: d("AveragePool", x, kernel_shape=[16, 32], strides=[16, 32]),
    "crop": lambda d, x: d("Slice", x, [0, 0], [15, 31], [2, 3]),
    "half": lambda d, x: d("Slice", x, [0], [16], [3]),
    "last row": lambda d, x: d("Gather", x, 15, axis=2),
    "flip": lambda d, x: d("Gather", x, np.arange(32)[::-1], axis=3),
    "grid": lambda d, x: d("GridSample", x, noise(1, 16, 32, 2)),
}


def by_its_shape(d, x):
    rows = d("Softmax", d("Reshape", x, [0, 0, -1]))
    return d("Reshape", rows, d("Shape", x))


FREE = {
    "convolution": lambda d, x: d("Conv", x, noise(3, 4, 3, 3), pads=[1] * 4, strides=[2, 2]),
    "depth to space": lambda d, x: d("DepthToSpace", x, blocksize=2),
    "resize": lambda d, x: d("Resize", x, "", [1.0, 1.0, 2.0, 2.0], mode="linear"),
    "pool": lambda d, x: d("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]),
    "classifier": lambda d, x: d("Gemm", d("Flatten", d("GlobalAveragePool", x)), noise(4, 3)),
    "pooled and reshaped": lambda d, x: d("Reshape", d("GlobalMaxPool", x), [1, 4]),
    "border": lambda d, x: d("Slice", x, [2, 2], [-2, -2], [2, 3]),
    "phase": lambda d, x: d("Slice", x, [1, 0], [END, END], [2, 3], [2, 2]),
    "channels": lambda d, x: d("Slice", x, [0], [3], [1]),
    "by its shape": by_its_shape,
}


def drafted(build, shape):
    draft = Draft()
    return draft, build(draft, draft.input(noise(*shape)))


@pytest.mark.parametrize("name", BAKED)
def test_a_size_in_a_constant_is_refused_with_the_size_that_is_right(name):
    draft, y = drafted(BAKED[name], DECLARED)
    model = draft.check(y)
    for shape in OTHERS:
        for attempt in (lambda s: model(noise(*s)), model.plan):
            with pytest.raises(rb.GeometryError, match="exported for t1 of 1x4x16x32") as refusal:
                attempt(shape)
            assert "works" not in str(refusal.value)
    assert_close(model(draft.feed["t1"]), draft.values[y])


@pytest.mark.parametrize(
    ("build", "shape", "where"),
    [(mean_by_a_constant, OTHERS[1], "factor"), (positions, OTHERS[0], "weights")],
)
def test_a_count_of_pixels_in_a_constant_is_refused(build, shape, where):
    draft, y = drafted(build, DECLARED)
    with pytest.raises(rb.GeometryError, match=f"fixed in this node's {where}"):
        draft.check(y)(noise(*shape))


@pytest.mark.parametrize("name", FREE)
def test_a_graph_without_sizes_runs_at_any(name):
    draft, y = drafted(FREE[name], DECLARED)
    model = draft.load(y)
    for shape in OTHERS:
        other, y = drafted(FREE[name], shape)
        assert_close(model(other.feed["t1"]), other.values[y])


def test_a_free_batch_needs_no_other_axis_to_be_free():
    draft, y = drafted(baked_shuffle, DECLARED)
    other, z = drafted(baked_shuffle, (3, *DECLARED[1:]))
    assert_close(draft.load(y)(other.feed["t1"]), other.values[z])
