"""Attention as exporters spell it: one step, equal to float64, with the same bits in any plan."""

import numpy as np
import pytest
from drafting import Draft, algorithms
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same_bits
from scaffold import in_scratch, noise, other_plans


def ints(*numbers):
    return np.array(numbers, np.int64)


def split_heads(draft, tokens, heads):
    """From [window][token][3 * channel] to the queries, the keys and the values."""
    windows, count, channels = draft.shape(tokens)
    qkv = draft("Reshape", tokens, ints(windows, count, 3, heads, channels // 3 // heads))
    qkv = draft("Transpose", qkv, perm=[2, 0, 3, 1, 4])
    return [draft("Gather", qkv, np.int64(i), axis=0) for i in range(3)]


def attend(draft, queries, keys, values, addends=()):
    keys = draft("Transpose", keys, perm=[0, 1, 3, 2])
    scores = draft("MatMul", draft("Mul", queries, 0.3), keys)
    for addend in addends:
        scores = draft("Add", scores, addend)
    return draft("MatMul", draft("Softmax", scores, axis=-1), values)


def windowed(x, heads, depth, window, addends):
    draft, (rows, columns), (_, channels, height, width) = Draft(), window, x.shape
    qkv = draft("Conv", draft.input(x), noise(3 * heads * depth, channels, 1, 1))
    grid = len(x), height // rows, width // columns
    qkv = draft("Reshape", qkv, ints(grid[0], -1, grid[1], rows, grid[2], columns))
    tokens = draft("Transpose", qkv, perm=[0, 2, 4, 3, 5, 1])
    tokens = draft("Reshape", tokens, ints(np.prod(grid), rows * columns, -1))
    y = attend(draft, *split_heads(draft, tokens, heads), addends)
    y = draft("Reshape", y, ints(*grid, heads, rows, columns, depth))
    y = draft("Transpose", y, perm=[0, 3, 6, 1, 4, 2, 5])
    return draft, draft("Reshape", y, ints(grid[0], heads * depth, height, width))


def check(draft, y):
    model, (x,) = draft.check(y), draft.feed.values()
    steps, expected = algorithms(model, x.shape), model(x)
    assert "attention" in steps and not any("softmax" in step for step in steps)
    for plan in other_plans(model, x.shape, 3):
        assert_same_bits(model(x, plan=plan), expected)
    return model


@settings(max_examples=settings.default.max_examples // 2)
@given(
    heads=st.integers(1, 3),
    depth=st.sampled_from([3, 8, 17, 30]),
    window=st.sampled_from([(2, 2), (3, 5), (7, 7), (4, 16), (1, 9)]),
    grid=st.sampled_from([(1, 1), (1, 3), (3, 2), (4, 1)]),
    added=st.integers(0, 3),
)
def test_in_windows_or_over_the_whole_image(heads, depth, window, grid, added):
    keys = window[0] * window[1]
    mask = np.where(noise(grid[0] * grid[1], 1, keys, keys) > 0.5, -np.inf, 0).astype("f")
    mask[..., 0] = 0
    addends = [noise(1, heads, keys, keys), mask, noise(keys)][:added]
    x = noise(1, 4, grid[0] * window[0], grid[1] * window[1])
    check(*windowed(x, heads, depth, window, addends))


def test_a_batch():
    check(*windowed(noise(3, 4, 8, 12), 2, 8, (4, 4), [noise(2, 16, 16)]))


def test_keys_of_another_length_and_values_of_another_width():
    draft = Draft()
    x = draft.input(noise(2, 5, 6, 10))

    def tokens(source, width):
        y = draft("Conv", source, noise(2 * width, 5, 1, 1, seed=len(draft.nodes)))
        return draft("Transpose", draft("Reshape", y, ints(2, 2, width, -1)), perm=[0, 1, 3, 2])

    small = draft("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    check(draft, attend(draft, tokens(x, 6), tokens(small, 6), tokens(small, 11)))


def test_keys_in_scratch(tmp_path):
    x = noise(1, 4, 9, 11)
    model = check(*windowed(x, 2, 8, (9, 11), []))
    for plan in in_scratch(model, x.shape, tmp_path):
        assert plan.scratch_bytes
        assert_same_bits(model(x, plan=plan), model(x))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_window(value):
    x = noise(1, 4, 8, 12)
    draft, y = windowed(x, 2, 8, (4, 4), [])
    x[0, 1, 5, 6] = value
    spoilt = np.zeros((1, 16, 8, 12), bool)
    spoilt[..., 4:, 4:8] = True
    assert np.array_equal(~np.isfinite(draft.load(y)(x)), spoilt)


def test_scores_far_apart():
    check(*windowed(noise(1, 4, 4, 8), 1, 8, (4, 4), [np.float32([500, -500] * 8) * noise(16, 1)]))
