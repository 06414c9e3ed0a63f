"""ONNX's cells with other activations, coupled gates or quantised weights, against float64."""

import numpy as np
import pytest
from drafting import Draft
from hypothesis import given
from hypothesis import strategies as st
from scaffold import noise

# With the numbers 0.6 and 0.3, for those that take any.
FUNCTIONS = {
    "Relu": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Affine": lambda x: 0.6 * x + 0.3,
    "LeakyRelu": lambda x: np.where(x < 0, 0.6 * x, x),
    "ThresholdedRelu": lambda x: np.where(x > 0.6, x, 0),
    "ScaledTanh": lambda x: 0.6 * np.tanh(0.3 * x),
    "HardSigmoid": lambda x: np.clip(0.6 * x + 0.3, 0, 1),
    "Elu": lambda x: np.where(x < 0, 0.6 * np.expm1(x), x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Softplus": lambda x: np.logaddexp(0, x),
}
GATES, FUNCTION_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}, {"RNN": 1, "GRU": 2, "LSTM": 3}


def step(kind, x, h, c, r, bias, peepholes, names, clip, flag):
    """`x` has the inputs' sums. `flag` is input_forget, or linear_before_reset."""
    f, g = (lambda v, name=name: FUNCTIONS[name](v.clip(-clip, clip)) for name in (names * 2)[:2])
    own, past = np.split(x, GATES[kind], 1), np.split(h @ r.T + bias, GATES[kind], 1)
    sums = np.add(own, past)
    if kind == "RNN":
        return f(sums[0]), c
    if kind == "GRU":
        kept, reset, n = f(sums[0]), f(sums[1]), h.shape[1]
        candidate = reset * past[2] if flag else (reset * h) @ r[-n:].T + bias[-n:]
        return kept * h + (1 - kept) * g(own[2] + candidate), c
    of_input, of_output, of_forget = np.split(peepholes, 3)
    let_in = f(sums[0] + of_input * c)
    c = (1 - let_in if flag else f(sums[2] + of_forget * c)) * c + let_in * g(sums[3])
    return f(sums[1] + of_output * c) * FUNCTIONS[names[2]](c), c


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("name", FUNCTIONS)
@given(data=st.data())
def test_each_function(kind, name, data):
    hidden, samples = data.draw(st.sampled_from([1, 7, 16, 37])), data.draw(st.integers(1, 8))
    names, clip = ["Softsign"] * FUNCTION_COUNTS[kind], data.draw(st.sampled_from([0.7, 99.0]))
    names[data.draw(st.integers(0, len(names) - 1))], flag = name, data.draw(st.integers(0, 1))
    rows, lengths = GATES[kind] * hidden, np.arange(samples, dtype=np.int32) % 4 + 1
    x, w, r = noise(4, samples, 3), noise(2, rows, 3) / 2, noise(2, rows, hidden) / (1 + hidden)
    bias, peepholes = noise(2, 2 * rows) / 4, noise(2, 3 * hidden) / 4
    firsts, expected = noise(2, 2, samples, hidden) / 2, np.zeros((4, 2, samples, hidden))
    lasts = firsts.astype(float)
    for way, order in enumerate([range(4), range(3, -1, -1)]):
        for t in order:
            sums, alive = x[t].astype(float) @ w[way].T + bias[way, :rows], t < lengths
            weights = r[way], bias[way, rows:], peepholes[way]
            new = np.array(step(kind, sums, *lasts[:, way], *weights, names, clip, flag))
            lasts[:, way, alive], expected[t, way, alive] = new[:, alive], new[0, alive]

    draft, is_lstm = Draft(), kind == "LSTM"
    inputs = [draft.input(x), w, r, bias, lengths, firsts[0], *[firsts[1], peepholes] * is_lstm]
    flags = {"LSTM": {"input_forget": flag}, "GRU": {"linear_before_reset": flag}, "RNN": {}}[kind]
    numbers = {"activation_alpha": [0.6] * 2, "activation_beta": [0.3] * 2, "clip": clip}
    options = {"activations": names * 2, "direction": "bidirectional", "hidden_size": hidden}
    outputs = draft.known(kind, inputs, [None] * (2 + is_lstm), **flags, **numbers, **options)
    for found, wanted in zip(draft.load(*outputs)(x), [expected, *lasts], strict=False):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-5)


def quantised(x):
    """Its nearest values on the grid of DynamicQuantizeLinear."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(255) or np.float32(1)
    zero = np.rint(-low / scale)
    return (np.rint(x / scale) + zero).clip(0, 255).astype(float) * scale - zero * float(scale)


@pytest.mark.parametrize(("samples", "hidden"), [(1, 5), (3, 33), (7, 130), (2, 301)])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("level", [120, 128])  # the second needs no offset to fit int8
def test_a_quantised_lstm(samples, hidden, threads, level):
    rng, rows, draft = np.random.default_rng(hidden), 4 * hidden, Draft()
    w, r = (rng.integers(0, 256, (1, depth, rows), np.uint8) for depth in (6, hidden))
    scale, zero = (
        rng.uniform(1e-3, 2e-3, (1, rows)).astype("f"),
        np.full((1, rows), level, np.uint8),
    )
    x, bias, grid = noise(5, samples, 6), noise(1, 2 * rows), [scale, zero]
    inputs = [draft.input(x), w, r, bias, "", "", "", "", *grid, *grid]
    (y,) = draft.known(
        "DynamicQuantizeLSTM", inputs, [None], domain="com.microsoft", hidden_size=hidden
    )
    found = draft.load(y)(x, threads=threads)[:, 0]
    w, r = ((each[0] - float(level)) * scale for each in (w, r))
    h = c = np.zeros((samples, hidden), np.float32)
    rest = r.T, bias[0, rows:], np.zeros(3 * hidden), ["Sigmoid", "Tanh", "Tanh"], 99, 0
    for sums, ours in zip(quantised(x) @ w + bias[0, :rows], found, strict=True):
        h, c = step("LSTM", sums, quantised(h), c, *rest)
        np.testing.assert_allclose(ours, h, atol=1e-5)
        h = ours  # so that both round the same values
