"""Random ONNX graphs against float64, under any schedule and however they are called."""

import math
import os

import numpy as np
import pytest
import reference
from drafting import Draft, Sliced
from scaffold import other_plans

import rowband as rb

SEEDS = range(3 * int(os.environ.get("ROWBAND_TEST_EXAMPLES", "40")))
SMOOTH = (
    "Relu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Elu", "Selu", "Mish", "Softplus",
    "Softsign", "Abs", "Neg", "LeakyRelu", "Erf", "Gelu", "Sin",
)  # fmt: skip


class Grower(Draft):
    """Each move takes a tensor and returns a new one, or None if it does not suit it."""

    def __init__(self, seed):
        super().__init__()
        self.random = np.random.default_rng(seed)
        sizes = self.pick(1, 1, 2), self.pick(1, 3, 4, 20), self.number(5, 30), self.number(5, 40)
        self.tensors = [self.input(self.normal(*sizes))]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        while len(self.tensors) < 9:
            x = self.pick(*self.tensors[-2:], self.tensors[-1], self.tensors[-1])
            y = self.pick(*moves, self.move_conv)(x, self.shape(x))
            if y is not None and 0 < self.values[y].size < 100_000 and self.shape(y):
                self.tensors.append(y)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def number(self, least, most):
        return int(self.random.integers(least, most + 1))

    def numbers(self, least, most, count):
        return [self.number(least, most) for _ in range(count)]

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def axis(self, shape):
        return self.number(-len(shape), len(shape) - 1)

    def windowed(self, op, x, inputs, function, **attributes):
        values = self.values[x]
        y = function(values if values.ndim == 4 else values[:, :, None])
        return self.known(op, inputs, [y if values.ndim == 4 else y[:, :, 0]], **attributes)[0]

    def move_conv(self, x, shape):
        if (rank := len(shape) - 2) not in (1, 2) or shape[1] > 100:
            return None
        size, stride, dilation = (self.numbers(1, most, rank) for most in (3, 2, 2))
        pads, groups = self.numbers(0, 2, 2 * rank), self.pick(1, 1, shape[1])
        flat = [1] * (2 - rank)
        sides = [(0, 0)] * (2 - rank) + list(zip(pads[:rank], pads[rank:], strict=True))
        options = {"stride": flat + stride, "padding": sides, "dilation": flat + dilation}
        outputs, transposed = groups * self.pick(1, 2, 9 if groups > 1 else 18), self.pick(0, 0, 1)
        channels = (shape[1], outputs // groups) if transposed else (outputs, shape[1] // groups)
        weight = self.normal(*channels, *size) / math.sqrt(math.prod(size) * shape[1] / groups)
        if min(shape[2:]) < 5:
            return None
        function, bias = (
            (reference.conv, reference.conv_transpose)[transposed],
            self.normal(outputs),
        )
        planes = weight.reshape(*channels, *flat, *size)
        return self.windowed(
            ("Conv", "ConvTranspose")[transposed], x, [x, weight, bias],
            lambda x: function(x, planes, bias, groups=groups, **options),
            strides=stride, dilations=dilation, pads=pads, group=groups,
        )  # fmt: skip

    def move_pool(self, x, shape):
        if (rank := len(shape) - 2) not in (1, 2) or min(shape[2:]) < 3:
            return None
        size, stride = [self.number(2, 3)] * rank, self.numbers(1, 2, rank)
        pads, ceil, flat = self.numbers(0, 1, rank), self.number(0, 1), [1] * (2 - rank)
        given = flat + size, flat + stride, [0] * (2 - rank) + pads
        attributes = {"kernel_shape": size, "strides": stride, "pads": pads * 2, "ceil_mode": ceil}
        op, function = "MaxPool", lambda x: reference.max_pool(x, *given, 1, ceil)
        if self.number(0, 1):
            attributes["count_include_pad"] = counts = self.number(0, 1)
            op, function = "AveragePool", lambda x: reference.avg_pool(x, *given, ceil, counts)
        return self.windowed(op, x, [x], function, **attributes)

    def move_activate(self, x, _):
        return self(self.pick(*SMOOTH), x)

    def move_positive(self, x, _):
        x = self("Add", self("Abs", x), 1.0)
        op = self.pick("Sqrt", "Log", "Reciprocal", "Pow", "Exp", "Div")
        inputs = {"Pow": [x, self.pick(2.0, -0.75)], "Div": [3.0, x]}.get(op, [x])
        return self(op, *([self("Neg", x)] if op == "Exp" else inputs))

    def broadcasting(self, shape):
        return [size if self.number(0, 2) == 0 else 1 for size in shape][self.number(0, 1) :]

    def combine(self, a, b):
        op, (a, b) = self.pick("Add", "Sub", "Mul", "Div", "Max", "Min"), self.pick((a, b), (b, a))
        return self(op, a, self("Add", self("Abs", b), 1.0) if op == "Div" else b)

    def move_constant(self, x, shape):
        other = self.pick(self.constant, self.constant, self.input)(
            self.normal(*self.broadcasting(shape))
        )
        return self("PRelu", x, other) if self.number(0, 4) == 0 else self.combine(x, other)

    def move_combine(self, x, shape):
        return self.combine(x, self.pick(*(t for t in self.tensors if self.shape(t) == shape)))

    def move_reduce(self, x, shape):
        axes = sorted({self.axis(shape) % len(shape) for _ in range(self.number(1, 3))})
        op, gates = self.pick("Mean", "Mean", "Max", "Sum", "Min", "L2"), self.number(0, 3)
        y = self(f"Reduce{op}", x, axes, keepdims=int(gates > 0))
        return self.combine(x, self("Tanh", self("Div", y, 8.0))) if gates > 1 else y

    def move_across(self, x, shape):
        if self.number(0, 2):
            return self(
                self.pick("Softmax", "LogSoftmax"),
                self("Clip", x, -9.0, 9.0),
                axis=self.axis(shape),
            )
        return self("LayerNormalization", x, self.normal(shape[-1]), epsilon=0.1)

    def move_normalise(self, x, shape):
        if len(shape) < 3:
            return None
        vectors = list(self.normal(4, shape[1]))
        if self.number(0, 1):
            return self("InstanceNormalization", x, *vectors[:2], epsilon=0.1)
        return self("BatchNormalization", x, *vectors[:3], abs(vectors[3]) + 1)

    def move_product(self, x, shape):
        if len(shape) > 1 and self.number(0, 3) == 0:
            flipped = self(
                "Transpose", x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            )
            return (
                self("MatMul", self("Tanh", x), self("Tanh", flipped)) if shape[-2] < 99 else None
            )
        return self("MatMul", x, self.normal(shape[-1], self.pick(1, 7, 40)) / math.sqrt(shape[-1]))

    def move_transpose(self, x, shape):
        return self("Transpose", x, perm=self.random.permutation(len(shape)).tolist())

    def move_reshape(self, x, shape):
        if 1 in shape and len(shape) > 2:
            return self("Squeeze", x, [shape.index(1)])
        if len(shape) < 4:
            return self("Unsqueeze", x, [self.number(0, len(shape))])
        return self("Reshape", x, self("Concat", self("Shape", x, end=2), [-1], axis=0))

    def move_slice(self, x, shape):
        axis, step = self.axis(shape), self.pick(1, 1, 2, 3, -1)
        ends = [self.number(0, shape[axis] // 2), self.pick(-1, 2**62)][:: 1 if step > 0 else -1]
        return self("Slice", x, ends[:1], ends[1:], [axis], [step])

    def move_gather(self, x, shape):
        axis = self.axis(shape)
        places = self.numbers(-shape[axis], shape[axis] - 1, 5)
        return self("Gather", x, self.pick(places, places[0]), axis=axis)

    def move_concat(self, x, shape):
        return self("Concat", x, self("Tanh", x), axis=self.pick(self.axis(shape), 1 % len(shape)))

    def move_pad(self, x, shape):
        mode, axes = self.pick("constant", "reflect", "edge", "wrap"), [self.axis(shape)]
        pads = self.numbers(-1 if shape[axes[0]] > 4 else 0, 3, 2)
        if shape[axes[0]] + min(*pads, 0) <= max(pads) and mode == "reflect":
            return None
        return self("Pad", x, pads, self.pick(0.0, 1.5), axes, mode=mode)

    def move_resize(self, x, shape):
        if len(shape) < 3 or math.prod(shape) > 8000 or min(shape[2:]) < 3:
            return None
        mode = self.pick("nearest", "linear", "cubic")
        options = {
            "coordinate_transformation_mode": self.pick(
                "half_pixel", "asymmetric", "align_corners"
            ),
            "nearest_mode": self.pick("floor", "round_prefer_floor"),
            "antialias": int(mode != "nearest" and self.number(0, 1)),
        }
        scales = [1.0, 1.0, *(self.pick(0.5, 1.0, 2.0, 2.0, 1.75, 4.0) for _ in shape[2:])]
        return self("Resize", x, "", scales, mode=mode, **options)

    def move_shuffle(self, x, shape):
        if len(shape) == 4 and shape[1] % 4 == 0:
            return self("DepthToSpace", x, blocksize=2, mode=self.pick("DCR", "CRD"))
        if len(shape) == 4 and shape[2] % 2 == shape[3] % 2 == 0:
            return self("SpaceToDepth", x, blocksize=2)
        return self("Expand", x, [3 if size == 1 else 1 for size in shape])


def assert_all_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    draft = Grower(seed)
    outputs = draft.tensors[-1], draft.tensors[seed % 8]
    model = draft.check(*outputs, tolerance=2e-4)
    results = model(draft.feed)
    assert_all_equal(model(draft.feed), results)

    shapes = {name: x.shape for name, x in draft.feed.items()}
    with pytest.raises(rb.CapacityError) as refusal:
        model.plan(shapes, memory_limit=1)
    limit = refusal.value.smallest_limit_bytes
    assert model.plan(shapes, memory_limit=limit).workspace_bytes <= limit
    assert_all_equal(model(draft.feed, memory_limit=limit), results)

    out = [Sliced(np.empty_like(result)) for result in results]
    model({name: Sliced(x) for name, x in draft.feed.items()}, out=out)
    assert_all_equal([each.array for each in out], results)

    for plan in other_plans(model, shapes, 3, seed):
        actual = model(draft.feed, plan=plan)
        assert_all_equal(actual if len(results) > 1 else [actual], results)


def result_or_none(model, feed, threads):
    try:
        return model(feed, threads)
    except rb.GeometryError:
        return None


@pytest.mark.parametrize("seed", SEEDS)
def test_other_sizes_and_batches_give_the_bits_of_a_fresh_model(seed):
    draft = Grower(seed)
    used, first = draft.load(draft.tensors[-1], free=True), draft.tensors[0]
    _, channels, height, width = draft.shape(first)
    for _ in range(5):
        sides = (max(side + draft.pick(0, 0, -1, 1, -4, 3, 40), 1) for side in (height, width))
        x = draft.normal(draft.pick(1, 2, 5, 70), channels, *sides)
        feed, fresh = draft.feed | {first: x}, draft.load(draft.tensors[-1], free=True)
        y, expected = result_or_none(used, feed, draft.pick(1, 2)), result_or_none(fresh, feed, 1)
        np.testing.assert_array_equal(y, expected)
        if y is None or y.shape[:1] != x.shape[:1] or len(x) == 1:
            continue
        # An image's result is its own if other images beside it change nothing.
        beside = used(feed | {first: np.concatenate([x[:1], 2 - x[1:]])})
        alone = result_or_none(used, feed | {first: x[:1]}, 1)
        is_own = np.array_equal(beside[:1], y[:1]) and np.shape(alone) == y[:1].shape
        if is_own and np.allclose(alone, y[:1], 1e-4, 1e-4):
            np.testing.assert_array_equal(alone, y[:1])
