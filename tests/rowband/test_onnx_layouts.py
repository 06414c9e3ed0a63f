"""The same bits for any layout of the arrays, on bands and in NumPy."""

import numpy as np
import pytest
from drafting import Draft
from scaffold import noise

SHAPE = 2, 12, 12, 12


def unary(op, *constants, **attributes):
    return lambda d, x: d.known(op, [x, *constants], [None], **attributes)[0]


def chain(*steps):
    def build(d, x):
        for step in steps:
            x = step(d, x)
        return x

    return build


def with_itself(op, step, **attributes):
    return lambda d, x: d.known(op, [x, step(d, x)], [None], **attributes)[0]


def restored(step):
    return with_itself("Add", step)


def resize(mode, *scales):
    shrunk = unary("Resize", "", np.float32(scales), mode=mode)
    return chain(shrunk, unary("Resize", "", "", SHAPE, mode=mode))


VECTOR = noise(12)
# Each keeps the shape, so that any can follow any.
STEPS = {
    **{op: unary(op) for op in ("Sigmoid", "Tanh", "Gelu", "Softplus", "Sin", "Atan", "Asinh")},
    **{f"Softmax {axis}": unary("Softmax", axis=axis) for axis in range(4)},
    **{
        f"Reduce{mode} {axes}": restored(unary(f"Reduce{mode}", axes))
        for mode in ("Mean", "Sum", "Prod", "L2", "LogSumExp")
        for axes in ([1], [2, 3], [0, 2])
    },
    "LogSoftmax": unary("LogSoftmax", axis=1),
    "Celu": unary("Celu", alpha=-9.0),
    "Div": unary("Div", 3.0),
    "Pow": with_itself("Pow", chain(unary("Tanh"), unary("Abs"), unary("Ceil"))),
    "linear": resize("linear", 1, 1, 1.5, 0.7),
    "cubic": resize("cubic", 1, 1.5, 1, 0.7),
    "InstanceNormalization": unary("InstanceNormalization", VECTOR, VECTOR),
    "BatchNormalization": unary("BatchNormalization", VECTOR, VECTOR, VECTOR, abs(VECTOR)),
    "GroupNormalization": unary("GroupNormalization", VECTOR[:3], VECTOR[:3], num_groups=3),
    "LayerNormalization": unary("LayerNormalization", VECTOR),
    "LpNormalization": unary("LpNormalization", axis=2),
    "LRN": unary("LRN", size=3),
    "Conv": unary("Conv", noise(12, 12, 3, 3) / 10, pads=[1] * 4),
    "AveragePool": unary("AveragePool", kernel_shape=[3, 3], pads=[1] * 4),
    "GlobalAveragePool": restored(unary("GlobalAveragePool")),
    "weights": unary("MatMul", noise(12, 12) / 3),
    "MatMul": with_itself("MatMul", unary("Tanh")),
    "Einsum": with_itself("Einsum", unary("Tanh"), equation="nchw,nchk->nckw"),
    "CumSum": unary("CumSum", 2),
    "to NHWC": unary("Transpose", perm=[0, 2, 3, 1]),
    "to NCHW": unary("Transpose", perm=[0, 3, 1, 2]),
    "flat": chain(unary("Flatten"), unary("Softmax"), unary("Reshape", SHAPE)),
    "reversed": unary("Slice", [-1], [-99], [3], [-1]),
    "doubles": chain(unary("Cast", to=11), unary("Softmax", axis=1), unary("Cast", to=1)),
}


def views(x):
    yield x
    yield np.asfortranarray(x)
    yield np.flip(np.flip(x).copy())
    yield x.repeat(2, -1)[..., ::2]
    yield np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    yield x.astype(x.dtype.newbyteorder())


def check(step, x):
    draft = Draft()
    model = draft.load(step(draft, draft.input(x)))
    expected = model(x)
    assert np.isfinite(expected).any()
    for view in views(x):
        assert model(view).tobytes() == expected.tobytes()
    wanted = np.moveaxis(expected, 1, -1) if expected.ndim == 4 else expected
    for view in views(np.moveaxis(x, 1, -1).copy()):
        assert model(view, channels_last=True).tobytes() == wanted.tobytes()


@pytest.mark.parametrize("name", STEPS)
def test_one_operator(name):
    check(STEPS[name], noise(*SHAPE))


@pytest.mark.parametrize(
    "name", ["Sin", "Tanh", "Softmax 1", "ReduceSum [2, 3]", "MatMul", "Einsum"]
)
def test_doubles(name):
    check(STEPS[name], noise(*SHAPE).astype(float) / 3)


@pytest.mark.parametrize("seed", range(25))
def test_random_chains(seed):
    rng = np.random.default_rng(seed)
    endings = [chain(), unary("Flatten"), unary("ReduceMean", [2, 3], keepdims=0)]
    steps = [STEPS[name] for name in rng.choice(list(STEPS), 3)]
    check(chain(*steps, endings[seed % 3]), rng.standard_normal(SHAPE, np.float32) / 2)


@pytest.mark.parametrize("name", ["Softmax 1", "InstanceNormalization", "Sin", "Conv"])
def test_without_the_batch_axis(name):
    draft, x = Draft(), noise(*SHAPE[1:])
    model = draft.load(STEPS[name](draft, draft.input(x[None])))
    y = model(np.moveaxis(x, 0, -1).copy(), channels_last=True)
    np.testing.assert_array_equal(np.moveaxis(y, -1, 0), model(x))
