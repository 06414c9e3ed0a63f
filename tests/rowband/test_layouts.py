"""Tensors stay on bands through reshapes and transposes, whatever operators follow."""

import math
from unittest import mock

import numpy as np
import pytest
from drafting import Draft, algorithms
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same_bits
from scaffold import in_scratch, noise, other_plans

from rowband._graph import values
from rowband._graph.passes import folding

END = 2**62


@pytest.fixture
def all_large():
    """Small tensors then take the ways of large ones."""
    with (
        mock.patch.object(values, "LARGE_ELEMENTS", 1),
        mock.patch.object(folding, "MOST_GROWN_BYTES", 256),
    ):
        yield


class Walk:
    """Random operators on a tensor that a convolution has put on bands."""

    def __init__(self, seed):
        self.rng, self.d = np.random.default_rng(seed), Draft()
        shape = self.pick([1, 1, 2]), 3, self.pick([4, 6, 12]), self.pick([4, 8, 18])
        self.y = self.d("Conv", self.d.input(noise(*shape)), noise(self.pick([4, 6, 36]), 3, 1, 1))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    @property
    def shape(self):
        return self.d.shape(self.y)

    def axis(self):
        return int(self.rng.integers(len(self.shape)))

    def split(self):
        size = self.shape[axis := self.axis()]
        inner = self.pick([n for n in range(2, size) if size % n == 0] or [1])
        sizes = [*self.shape[:axis], size // inner, inner, *self.shape[axis + 1 :]]
        return self.d("Reshape", self.y, sizes) if len(sizes) < 8 else self.y

    def merge(self):
        axis = self.axis()
        return self.d("Reshape", self.y, [*self.shape[:axis], -1, *self.shape[axis + 2 :]])

    def transpose(self):
        return self.d("Transpose", self.y, perm=self.rng.permutation(len(self.shape)).tolist())

    def slice(self):
        size = self.shape[axis := self.axis()]
        start, step = int(self.rng.integers(size)), self.pick([1, 2, -1])
        return self.d("Slice", self.y, [start], [END if step > 0 else -END], [axis], [step])

    def gather(self):
        size = self.shape[axis := self.axis()]
        places = self.rng.integers(-size, size, self.pick([(), (3,), (2, 2)]))
        return self.d("Gather", self.y, places, axis=axis) if len(self.shape) > 1 else self.y

    def roll(self):
        axis = self.axis()
        parts = (self.d("Slice", self.y, [a], [b], [axis]) for a, b in ((1, END), (0, 1)))
        return self.d("Concat", *parts, axis=axis)

    def stack(self):
        axis = self.axis()
        parts = (self.d("Unsqueeze", each, [axis]) for each in (self.y, self.d("Abs", self.y)))
        return self.d("Concat", *parts, axis=axis)

    def tile(self):
        axis = self.axis()
        return self.d("Tile", self.y, [1 + (i == axis) for i in range(len(self.shape))])

    def pad(self):
        amounts, mode = np.zeros((2, len(self.shape)), int), self.pick(["edge", "wrap", "constant"])
        amounts[:, self.axis()] = 1, 2
        return self.d("Pad", self.y, amounts.ravel(), mode=mode)

    def reduce(self):
        op = self.pick(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"])
        reduced = self.d(op, self.y, sorted({self.axis(), self.axis()}))
        return self.pick(
            [reduced, *[self.d("Sub", *pair) for pair in ((self.y, reduced), (reduced, self.y))]]
        )

    def softmax(self):
        return self.d(self.pick(["Softmax", "LogSoftmax"]), self.y, axis=self.axis())

    def constant(self):
        shape = [self.pick([1, size]) for size in self.shape]
        return self.d(self.pick(["Add", "Mul", "Max", "PRelu"]), self.y, noise(*shape))

    def where(self):
        mask = noise(*[self.pick([1, size]) for size in self.shape]) > 0
        return self.d("Where", mask, self.y, self.d("ReduceMax", self.y, [self.axis()]))

    def linear(self):
        return self.d("MatMul", self.y, noise(self.shape[-1], self.pick([1, 5, 17])) / 3)

    def attend(self):
        rank = len(self.shape)
        if rank < 2 or math.prod(self.shape) * max(self.shape[-2:]) > 300_000:
            return self.y
        flipped = self.d("Transpose", self.y, perm=[*range(rank - 2), rank - 1, rank - 2])
        weights = self.d("Tanh", self.d("Div", self.d("MatMul", self.y, flipped), 40.0))
        return self.pick([weights, self.d("MatMul", weights, self.y)])

    def check(self, steps):
        moves = [self.split] * 5 + [self.transpose] * 4 + [self.merge] * 2 + [self.attend] * 2
        moves += [self.slice, self.gather, self.roll, self.stack, self.tile, self.pad, self.reduce]
        moves += [self.reduce, self.softmax, self.constant, self.where, self.linear]
        for _ in range(steps):
            if math.prod(self.shape) < 50_000:
                self.y = self.pick(moves)()
        model = self.d.check(self.y, tolerance=2e-4)
        (x,) = self.d.feed.values()
        for plan in other_plans(model, x.shape, 1):
            assert_same_bits(model(x, plan=plan), model(x))


@settings(max_examples=2 * settings().max_examples)
@given(st.integers(0, 2**32), st.integers(2, 10), st.booleans())
def test_random_walks(seed, steps, large):
    with mock.patch.object(values, "LARGE_ELEMENTS", 1 if large else values.LARGE_ELEMENTS):
        Walk(seed).check(steps)


def features(d, channels=12, sides=(16, 24), batch=1):
    return d("Conv", d.input(noise(batch, 3, *sides)), noise(channels, 3, 3, 3) / 5, pads=[1] * 4)


def in_windows(d, x, heads, grid=False):
    """From NCHW to (windows, heads, tokens, channels), and the function that goes back."""
    batch, channels, height, width = d.shape(x)
    sides = (4, height // 4, 4, width // 4) if grid else (height // 4, 4, width // 4, 4)
    order = [0, 4, 6, 1, 3, 5, 2] if grid else [0, 3, 5, 1, 4, 6, 2]
    moved = d("Transpose", d("Reshape", x, [batch, heads, channels // heads, *sides]), perm=order)

    def back(y):
        y = d("Transpose", d("Reshape", y, d.shape(moved)), perm=np.argsort(order).tolist())
        return d("Conv", d("Reshape", y, d.shape(x)), noise(2, channels, 1, 1))

    return d("Reshape", moved, [-1, heads, 16, channels // heads]), back


def attention(d, q, bias=None):
    scores = d("MatMul", q, d("Transpose", d("Sigmoid", q), perm=[0, 1, 3, 2]))
    return d(
        "MatMul", d("Softmax", scores if bias is None else d("Add", scores, bias)), d("Neg", q)
    )


def rolled(d, x, shift):
    for axis in (2, 3):
        x = d(
            "Concat",
            d("Slice", x, [shift], [END], [axis]),
            d("Slice", x, [0], [shift], [axis]),
            axis=axis,
        )
    return x


def assigned(d, x, box, updates):
    """As torch's older exporter spells it."""
    shape = [len(span) for span in box]
    parts = []
    for axis, span in enumerate(box):
        line = np.reshape(span, [-1] + [1] * (len(box) - 1 - axis))
        parts.append(d("Unsqueeze", d("Expand", line, shape), [-1]))
    updates = d("Expand", updates, [*shape, *d.shape(x)[len(box) :]])
    return d("ScatterND", x, d("Concat", *parts, axis=-1), updates)


def shifted_windows(d):
    labels = d("ConstantOfShape", [16, 24])
    for number, box in enumerate([(range(12, 14), range(24)), (range(16), range(22, 24))], 1):
        labels = assigned(d, labels, box, float(number))
    labels = d("Transpose", d("Reshape", labels, [4, 4, 6, 4]), perm=[0, 2, 1, 3])
    same = d("Equal", d("Reshape", labels, [24, 1, 16, 1]), d("Reshape", labels, [24, 1, 1, 16]))
    q, back = in_windows(d, rolled(d, features(d), 2), 3)
    bias = d("Add", d("Where", same, 0.0, -100.0), noise(3, 16, 16))
    return rolled(d, back(attention(d, q, bias)), -2)


def along_a_grid(d):
    q, back = in_windows(d, features(d, 34, (32, 40), 2), 2, grid=True)
    return back(attention(d, q))


def across_channels(d):
    q = d("LpNormalization", d("Reshape", features(d, 38, (20, 70), 2), [2, 2, 19, -1]))
    return d("Reshape", attention(d, q), [2, 38, 20, 70])


def to_every_pixel(d):
    x = features(d)
    q = d("Transpose", d("Reshape", x, [1, 2, 6, -1]), perm=[0, 1, 3, 2])
    k = d("Reshape", d("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4]), [1, 2, 6, -1])
    y = d("Einsum", d("Softmax", d("MatMul", q, k)), k, equation="bhij,bhcj->bhci")
    return d("Reshape", y, d.shape(x))


def labels(d):
    return d("Cast", d("ArgMax", features(d), axis=1, keepdims=0), to=2)


def last_of_the_least(d):
    return d("ArgMin", d("Round", features(d, 20)), axis=1, select_last_index=1)


def thresholds(d):
    x = d("Floor", features(d))
    inside = d("And", d("GreaterOrEqual", x, 0.0), d("Not", d("Less", 1.0, x)))
    return d(
        "Where",
        d("Xor", inside, d("Equal", x, -2.0)),
        d("Cast", d("Mul", x, 9.5), to=3),
        np.int8(7),
    )


def channels_assigned(d):
    x = features(d)
    return assigned(d, x, (range(1), range(2, 6)), d("Relu", d("Slice", x, [0], [4], [1])))


def summed_stack(d):
    x = features(d)
    parts = (d("Unsqueeze", each, [0]) for each in (x, d("Relu", x), d("Sin", x)))
    return d("ReduceSum", d("Concat", *parts, axis=0), [0], keepdims=0)


def pooled_and_spread(d):
    x = features(d, sides=(70, 200))
    pooled = d("Resize", d("GlobalAveragePool", x), "", "", d.shape(x), mode="linear")
    return d("Mul", d("Add", x, pooled), d("ReduceMean", x, [3]))


def sampled(**attributes):
    def build(d):
        x = features(d, 40)
        grid = d(
            "Transpose",
            d("Reshape", d("Slice", x, [0], [4], [1]), [2, 2, 16, 24]),
            perm=[0, 2, 3, 1],
        )
        return d(
            "Reshape",
            d("GridSample", d("Reshape", x, [2, 20, 16, 24]), grid, **attributes),
            d.shape(x),
        )

    return build


ON_BANDS = {
    each.__name__: each
    for each in (
        *(shifted_windows, along_a_grid, across_channels, to_every_pixel, labels, thresholds),
        *(last_of_the_least, channels_assigned, summed_stack, pooled_and_spread),
    )
} | {
    "bilinear samples": sampled(mode="linear", padding_mode="border"),
    "cubic samples": sampled(mode="cubic", padding_mode="zeros", align_corners=1),
    "nearest samples": sampled(mode="nearest", padding_mode="reflection"),
}


@pytest.mark.usefixtures("all_large")
@pytest.mark.parametrize("name", ON_BANDS)
def test_it_needs_no_whole_array(name, tmp_path):
    draft = Draft()
    model = draft.check(ON_BANDS[name](draft))
    (x,) = draft.feed.values()
    assert len(model.plan(x.shape)._parts) == 1, algorithms(model, x.shape)
    y = model(x)
    for plan in other_plans(model, x.shape, 3) + in_scratch(model, x.shape, tmp_path):
        assert_same_bits(model(x, plan=plan), y)


@pytest.mark.parametrize("shape", [(1, 4, 6, 5), (4, 6, 5)])
def test_a_cast_that_changes_values_is_made_before_the_bands_read_it(shape):
    d, x, other = Draft(), noise(1, 4, 6, 5), abs(noise(*shape)) * 9
    weight = np.eye(4, dtype=np.float32)[..., None, None]
    placed = d("Cast", d("Abs", d("Conv", d.input(x), weight)), to=2)
    whole = d("Reshape", d("Cast", d.input(other), to=2), x.shape)
    y = d.load(d("Cast", d("Max", placed, whole), to=1))(d.feed)
    np.testing.assert_array_equal(y, np.maximum(np.trunc(abs(x)), np.trunc(other)))
