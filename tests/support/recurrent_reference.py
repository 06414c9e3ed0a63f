"""Recurrent networks in float64, one sequence and one step at a time, and random ones to test."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from scipy.special import expit

import rowband as rb

_PLAIN = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0), "identity": lambda x: x}


@dataclass(frozen=True)
class Net:
    cell: str
    inputs: int
    hidden: int
    layers: int = 1
    way: str = "forward"  # or "reverse", or "both"
    bias: bool = True
    skip: bool = False
    projection: int = 0
    peepholes: bool = False
    clip: float | None = None
    reset_after: bool = True

    @property
    def suffixes(self):
        return ["", "_reverse"] if self.way == "both" else [""]

    @property
    def size(self):
        return self.projection or self.hidden

    def weights(self, seed=0):
        rows, shapes = {"lstm": 4, "gru": 3}.get(self.cell, 1) * self.hidden, {}
        for layer in range(self.layers):
            for suffix in self.suffixes:
                end = f"_l{layer}{suffix}"
                if layer or not self.skip:
                    inputs = len(self.suffixes) * self.size if layer else self.inputs
                    shapes["weight_ih" + end] = rows, inputs
                shapes["weight_hh" + end] = rows, self.size
                if self.bias:
                    shapes["bias_ih" + end] = shapes["bias_hh" + end] = (rows,)
                if self.projection:
                    shapes["weight_hr" + end] = self.projection, self.hidden
                if self.peepholes:
                    shapes["weight_peephole" + end] = (3 * self.hidden,)
        random = np.random.default_rng(seed)
        return {
            key: np.float32(random.uniform(-1, 1, shape) / (shape[1] if shape[1:] else 4) ** 0.5)
            for key, shape in shapes.items()
        }

    def state(self, batch, seed=1):
        random, count = np.random.default_rng(seed), self.layers * len(self.suffixes)
        h = random.standard_normal((count, batch, self.size), np.float32)
        c = random.standard_normal((count, batch, self.hidden), np.float32)
        return (h, c) if self.cell == "lstm" else h

    def build(self, weights=None, **options):
        options |= {"reverse": self.way == "reverse", "skip_input": self.skip, "clip": self.clip}
        if self.cell in _PLAIN:
            options["nonlinearity"] = self.cell
        if self.cell == "gru":
            options["reset_after"] = self.reset_after
        kind = {"lstm": rb.LSTM, "gru": rb.GRU}.get(self.cell, rb.RNN)
        return kind.from_state_dict(weights or self.weights(), **options)

    def _step(self, w, x, h, c):
        def held(values):
            return values if self.clip is None else np.clip(values, -self.clip, self.clip)

        gates = len(w["weight_hh"]) // self.hidden
        given = w["weight_ih"] @ x if "weight_ih" in w else np.tile(x, gates)
        a = (given + w.get("bias_ih", 0)).reshape(gates, -1)

        def recurrent(state):
            return (w["weight_hh"] @ state + w.get("bias_hh", 0)).reshape(gates, -1)

        b = recurrent(h)
        if self.cell == "gru":
            r, z = expit(held(a[:2] + b[:2]))
            n = np.tanh(held(a[2] + (r * b[2] if self.reset_after else recurrent(r * h)[2])))
            return (1 - z) * n + z * h, c
        if self.cell != "lstm":
            return _PLAIN[self.cell](held(a[0] + b[0])), c
        (i, f, g, o), peep = a + b, w.get("weight_peephole", np.zeros(3)).reshape(3, -1)
        c = expit(held(f + peep[1] * c)) * c + expit(held(i + peep[0] * c)) * np.tanh(held(g))
        h = expit(held(o + peep[2] * c)) * np.tanh(c)
        return (w["weight_hr"] @ h if self.projection else h), c

    def run(self, weights, x, state=None, lengths=None):
        """x is (steps, batch, inputs)."""
        steps, batch, _ = x.shape
        first = parts(self.state(batch) if state is None else state)
        h, c = (np.array(part, float) * (state is not None) for part in (first[0], first[-1]))
        x = np.asarray(x, float)
        for layer in range(self.layers):
            y = np.zeros((steps, batch, len(self.suffixes), self.size))
            for way, suffix in enumerate(self.suffixes):
                end, index = f"_l{layer}{suffix}", layer * len(self.suffixes) + way
                w = {
                    key.removesuffix(end): np.asarray(value, float)
                    for key, value in weights.items()
                    if key.endswith(end)
                }
                for b in range(batch):
                    times = range(steps if lengths is None else lengths[b])
                    for t in reversed(times) if way or self.way == "reverse" else times:
                        h[index, b], c[index, b] = self._step(w, x[t, b], h[index, b], c[index, b])
                        y[t, b, way] = h[index, b]
            x = y.reshape(steps, batch, len(self.suffixes) * self.size)
        return x, ((h, c) if self.cell == "lstm" else h)


def parts(state):
    return state if isinstance(state, tuple) else (state,)


def assert_close(actual, expected, tolerance=5e-5):
    for ours, theirs in zip(parts(actual), parts(expected), strict=True):
        assert ours.dtype == np.float32
        assert ours.shape == theirs.shape
        bound = tolerance * np.abs(theirs).max(initial=0)
        assert np.abs(ours - theirs).max(initial=0) <= bound


@st.composite
def nets(draw, trainable=False):
    sizes = st.sampled_from([2, 3, 5, 8, 15, 16, 17, 33, 48, 70])
    cell = draw(st.sampled_from(["lstm", "gru", "tanh", "lstm", "gru", "relu", "identity"]))
    hidden, skip = draw(sizes), draw(st.sampled_from([False, False, True]))
    rare = st.just(False) if trainable else st.sampled_from([False, False, True])
    return Net(
        cell,
        hidden if skip else draw(sizes),
        hidden,
        draw(st.integers(1, 3)),
        draw(st.sampled_from(["forward", "both", "reverse"])),
        draw(st.booleans()),
        skip,
        draw(sizes) if cell == "lstm" and draw(st.booleans()) else 0,
        cell == "lstm" and draw(rare),
        0.7 if draw(rare) else None,
        cell != "gru" or trainable or draw(st.booleans()),
    )


@st.composite
def batches(draw):
    """Steps, samples, and lengths or None."""
    steps, samples = draw(st.integers(1, 7)), draw(st.sampled_from([1, 2, 3, 5, 7, 13]))
    lengths = st.lists(st.integers(0, steps), min_size=samples, max_size=samples)
    return steps, samples, draw(st.none() | lengths)
