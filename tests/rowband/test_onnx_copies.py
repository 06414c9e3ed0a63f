"""Splits, gathers and concatenations, which are merged into as few copies as may be."""

import numpy as np
import pytest
from drafting import Draft, algorithms
from hypothesis import given
from hypothesis import strategies as st
from scaffold import noise, other_plans


def on_bands(d, channels, height=6, width=11, batch=2):
    """Whole numbers, so that results are exact."""
    x = d.input(np.rint(3 * noise(batch, 5, height, width, seed=len(d.feed))))
    return d("Conv", x, np.rint(3 * noise(channels, 5, 1, 1)))


def rearrange(d, rng, made):
    x = made[-1] if rng.random() < 0.6 else rng.choice(made)
    channels, kind = d.shape(x)[1], rng.integers(5)
    if kind == 0:
        start = int(rng.integers(channels))
        return d("Slice", x, [start], [int(rng.integers(start, channels)) + 1], [1])
    if kind == 1:
        return d("Gather", x, rng.integers(channels, size=rng.integers(1, 2 * channels)), axis=1)
    if kind == 2:
        return d("Gather", x, np.roll(np.arange(channels), rng.integers(channels)), axis=1)
    if kind == 3 and channels < 200:
        return d("Concat", x, *rng.choice(made, rng.choice([1, 2, 9])), axis=1)
    return d("Neg", x)


@given(seed=st.integers(0, 2**32))
def test_random_rearrangements_of_channels_are_exact(seed):
    d, rng = Draft(), np.random.default_rng(seed)
    made = [on_bands(d, int(rng.integers(1, 40)))]
    made.append(d("Abs", made[0]))
    for _ in range(rng.integers(2, 9)):
        made.append(rearrange(d, rng, made))
    model, (x,) = d.check(made[-1], tolerance=0), d.feed.values()
    for plan in other_plans(model, x.shape, 2, seed):
        np.testing.assert_array_equal(model(x, plan=plan), d.values[made[-1]])


def test_a_channel_shuffle_between_two_branches_is_one_copy_for_each():
    d = Draft()
    joined = d("Concat", on_bands(d, 20), on_bands(d, 20), axis=1)
    turned = d("Transpose", d("Reshape", joined, [2, 2, 20, 6, 11]), perm=[0, 2, 1, 3, 4])
    halves = d("Split", d("Reshape", turned, [2, 40, 6, 11]), axis=1, num_outputs=2, outputs=2)
    model = d.check(*(d("Conv", half, noise(8, 20, 1, 1)) for half in halves))
    found = algorithms(model, {name: x.shape for name, x in d.feed.items()})
    assert (found.count("select"), found.count("concat")) == (2, 0)


@pytest.mark.parametrize("batch", [1, 2])
def test_the_boxes_of_several_scales_are_joined_in_one_pass(batch):
    d, parts = Draft(), []
    for height, width in ((8, 12), (4, 6)):
        cells = d("Reshape", on_bands(d, 21, height, width, batch), [batch, 3, 7, height, width])
        parts.append(d("Reshape", d("Transpose", cells, perm=[0, 1, 3, 4, 2]), [batch, -1, 7]))
    joined = d("Concat", parts[0], d.input(noise(batch, 5, 7)), parts[1], axis=1)
    model = d.check(joined, tolerance=0)
    found = algorithms(model, {name: x.shape for name, x in d.feed.items()})
    assert [name for name in found if "NumPy" in name] == ["NumPy concat"]
    d.check(joined, parts[1], tolerance=0)
