"""What ONNX's node tests are too weak to show: gate orders, padding rules, and fusions."""

import math

import numpy as np
import pytest
import reference
from drafting import Draft, algorithms
from scaffold import noise
from scipy.special import expit

import rowband as rb


def step(op, w, r, b, p, x, h, c, clip=math.inf, linear_before_reset=0):
    """From the formulas in ONNX's specification, with its gate orders."""
    given, held = w @ x + b[: len(w)], r @ h + b[len(w) :]

    def bounded(values):
        return np.clip(values, -clip, clip)

    if op == "RNN":
        return np.tanh(bounded(given + held)), c
    if op == "GRU":
        update, reset = np.split(expit(bounded(given + held)[: 2 * len(h)]), 2)
        last = slice(-len(h), None)
        carried = reset * held[last] if linear_before_reset else r[last] @ (reset * h) + b[last]
        return (1 - update) * np.tanh(bounded(given[last] + carried)) + update * h, c
    (i, o, f, g), (pi, po, pf) = np.split(given + held, 4), np.split(p, 3)
    c = expit(bounded(f + pf * c)) * c + expit(bounded(i + pi * c)) * np.tanh(bounded(g))
    return expit(bounded(o + po * c)) * np.tanh(c), c


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [2, 5, 0]])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("RNN", {}),
        ("LSTM", {}),
        ("LSTM", {"clip": 0.5}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
    ],
)
def test_recurrences(op, options, lengths, direction, layout):
    ways, rows = 1 + (direction == "bidirectional"), {"RNN": 4, "GRU": 12, "LSTM": 16}[op]
    weights = noise(ways, rows, 6) / 2, noise(ways, rows, 4) / 2, noise(ways, 2 * rows)
    x, peepholes, firsts = noise(5, 3, 6), noise(ways, 12), noise(2, ways, 3, 4)
    y, lasts = np.zeros((5, ways, 3, 4)), np.zeros((2, ways, 3, 4))
    for sample, length in enumerate(lengths or [5] * 3):
        x[length:, sample] = np.nan
        for way in range(ways):
            state = firsts[:, way, sample].astype(float)
            own = [each[way].astype(float) for each in (*weights, peepholes)]
            for t in range(length)[:: -1 if way or direction == "reverse" else 1]:
                state = lasts[:, way, sample] = step(op, *own, x[t, sample], *state, **options)
                y[t, way, sample] = state[0]
    if layout:
        x, y = x.swapaxes(0, 1), y.transpose(2, 0, 1, 3)
        firsts, lasts = firsts.swapaxes(1, 2), lasts.swapaxes(1, 2)
    draft, states = Draft(), 1 + (op == "LSTM")
    counts = draft.input(np.int32(lengths)) if lengths else ""
    inputs = [draft.input(x), *weights, counts, *map(draft.input, firsts[:states])]
    inputs += [peepholes] * (op == "LSTM")
    attributes = {"hidden_size": 4, "direction": direction, "layout": layout, **options}
    draft.check(*draft.known(op, inputs, [y, *lasts[:states]], **attributes))


@pytest.mark.parametrize(
    ("options", "weight", "c0", "peepholes", "h"),
    [({"clip": 0.5}, 10, 5, [0, 0, 0], 0.62107), ({}, 0, 1, [1, 2, 3], 0.644974)],
)
def test_lstm_clip_and_peepholes_follow_onnx_runtime(options, weight, c0, peepholes, h):
    draft, one = Draft(), np.ones((1, 1, 1), np.float32)
    w = np.full((1, 4, 1), float(weight))
    inputs = [draft.input(one), w, 0 * w, "", "", "", c0 * one, np.float32([peepholes])]
    draft.check(*draft.known("LSTM", inputs, [h * one[None]], hidden_size=1, **options))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_is_never_negative(auto_pad):
    draft = Draft()
    inputs = draft.input(np.arange(12, dtype="f4").reshape(1, 1, 1, 12)), np.ones((1, 1, 1, 1))
    expected = np.array([[[[0, 6]]]])
    draft.check(*draft.known("Conv", inputs, [expected], strides=[1, 6], auto_pad=auto_pad))


@pytest.mark.parametrize(
    ("auto_pad", "sides"), [("SAME_UPPER", ((0, 1), (4, 5))), ("SAME_LOWER", ((1, 0), (5, 4)))]
)
def test_same_padding_with_dilation(auto_pad, sides):
    draft, x, weight = Draft(), noise(1, 2, 9, 11), noise(3, 2, 2, 4)
    y = reference.conv(x, weight, padding=sides, dilation=(1, 3))
    inputs = draft.input(x), weight
    draft.check(*draft.known("Conv", inputs, [y], dilations=[1, 3], auto_pad=auto_pad))


def test_softmax_before_opset_13_spans_all_later_axes():
    draft, x = Draft(11), noise(2, 3, 4, 5)
    y = np.exp(x.astype(float)) / np.exp(x).sum((1, 2, 3), keepdims=True)
    draft.check(*draft.known("Softmax", [draft.input(x)], [y]))


def gelu_by_erf(d, x):
    return d("Mul", d("Mul", x, d("Add", d("Erf", d("Div", x, 1.4142135)), 1.0)), 0.5)


def gelu_by_tanh(d, x):
    inner = d("Mul", d("Add", x, d("Mul", d("Pow", x, 3.0), 0.044715)), 0.7978846)
    return d("Mul", d("Mul", 0.5, x), d("Add", 1.0, d("Tanh", inner)))


SPELLINGS = {
    "gelu": gelu_by_erf,
    "gelu_tanh": gelu_by_tanh,
    "silu": lambda d, x: d("Mul", d("Sigmoid", x), x),
    "mish": lambda d, x: d("Mul", x, d("Tanh", d("Softplus", x))),
    "hard_swish": lambda d, x: d("Div", d("Mul", x, d("Clip", d("Add", x, 3.0), 0.0, 6.0)), 6.0),
}


def convolved(draft, channels=8):
    x = draft.input(noise(1, channels, 12, 14))
    padded = draft("Pad", x, [0, 0, 1, 0, 0, 0, 0, 1])
    return x, draft("Conv", padded, noise(channels, channels, 2, 2) / 3)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_whole_block_is_one_step(name):
    draft = Draft()
    x, y = convolved(draft)
    y = draft("Add", y, draft("Reshape", noise(8), [1, 8, 1, 1]))
    y = draft("BatchNormalization", draft("Identity", y), *noise(3, 8), abs(noise(8)) + 1)
    y = SPELLINGS[name](draft, draft("Add", x, draft("Mul", y, 0.2)))
    (only,) = algorithms(draft.check(y), draft.shape(x))
    assert only.endswith(f" + residual + {name}")


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda d, x: d("Mul", x, d("Sigmoid", d("Mul", x, 1.001))),
        lambda d, x: d("Mul", x, d("HardSigmoid", x)),
        lambda d, x: d("Mul", x, d("Sigmoid", d("Clip", x, -5.0, 5.0))),
        lambda d, x: d("Mul", d("Clip", x, -20.0, 20.0), d("Sigmoid", x)),
    ],
)
def test_what_only_resembles_an_activation_is_left_alone(near_miss):
    draft = Draft()
    x, y = convolved(draft)
    assert "multiply" in algorithms(draft.check(near_miss(draft, y)), draft.shape(x))


def layer_norm(d, x):
    x = d("Transpose", x, perm=[0, 2, 3, 1])
    centred = d("Sub", x, d("ReduceMean", x, [-1]))
    variance = d("ReduceMean", d("Pow", centred, 2.0), [-1])
    return d("Div", centred, d("Sqrt", d("Add", variance, 1e-5)))


def group_norm(d, x):
    groups = d("InstanceNormalization", d("Reshape", x, [0, 2, -1]), [1.0, -2.0], [0.5, 0.0])
    return d("Reshape", groups, d("Shape", x))


def shuffled(blocks, order, shape):
    return lambda d, x: d("Reshape", d("Transpose", d("Reshape", x, blocks), perm=order), shape)


@pytest.mark.parametrize(
    ("spelling", "last"),
    [
        (group_norm, "normalise"),
        (lambda d, x: d("GroupNormalization", x, noise(4), noise(4), num_groups=4), "normalise"),
        (layer_norm, "standardise of channels"),
        (shuffled([1, 2, 4, 12, 14], [0, 2, 1, 3, 4], [1, 8, 12, 14]), "select"),
        (shuffled([1, 2, 2, 2, 12, 14], [0, 1, 4, 2, 5, 3], [1, 2, 24, 28]), "shuffle"),
        (shuffled([1, 8, 6, 2, 7, 2], [0, 1, 3, 5, 2, 4], [1, 32, 6, 7]), "select"),
        (lambda d, x: d("Add", x, d("Mul", x, d("GlobalMaxPool", x))), "multiply"),
    ],
)
def test_spelled_out_layers_stay_on_bands(spelling, last):
    draft = Draft()
    x, y = convolved(draft)
    steps = algorithms(draft.check(spelling(draft, y)), draft.shape(x))
    assert steps[-1] == last
    assert not [each for each in steps if "NumPy" in each]


def test_shape_arithmetic_folds_for_every_size():
    draft = Draft()
    x, y = convolved(draft)
    sizes = draft(
        "Concat", draft("Shape", y, end=2), draft("Mul", draft("Shape", x, start=2), [3]), axis=0
    )
    model = draft.check(draft("Resize", y, "", "", sizes, mode="linear"))
    plan = model.plan((2, 8, 50_000, 31))
    assert type(plan) is rb.Plan
    assert plan.output_shape == (2, 8, 150_000, 93)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceSum", "ReduceMean"])
def test_global_reductions_of_a_large_image_keep_nan(op):
    draft, x = Draft(), noise(2, 3, 70, 150)
    x[1, 2, 69, 149] = np.nan
    y = draft(op, draft.input(x), [2, 3])
    np.testing.assert_allclose(draft.load(y)(x), draft.values[y], 1e-4)
