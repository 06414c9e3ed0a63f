"""Random graphs against the layer-by-layer float64 reference, in many schedules."""

import copy
import functools
import pickle

import numpy as np
import pytest
from growing import Grower
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_same_bits
from scaffold import other_plans

import rowband as rb


class Sliced:
    """An array that can only be read and written by regions."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key):
        return self._array[key].copy()

    def __setitem__(self, key, values):
        self._array[key] = values


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize("operators", [1, 4, 9])
@given(seed=st.integers(0, 2**32))
def test_random_graphs(operators, seed):
    grower = Grower(seed)
    (net, expected), x = grower.grow(operators), grower.x
    results = net(x)
    scale = max(np.abs(value).max() for _, value in grower.made)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 1e-4, scale)

    for plan in other_plans(net, x.shape, 4, seed):
        assert_all_same(net(x, plan=plan), results)
    # Planning is most of this test's time, and takes a third as long for one thread.
    threads = grower.pick(None, 1, 1, 1)
    assert_all_same(
        pickle.loads(pickle.dumps(net))(x[-1], threads=threads), [y[-1] for y in results]
    )
    net = functools.partial(net, threads=threads)
    last = net(x.transpose(0, 2, 3, 1).copy(), channels_last=True)
    assert_all_same([y.transpose(0, 3, 1, 2) for y in last], results)

    for wrap in (np.asarray, Sliced):
        outs = [np.full_like(y, np.nan) for y in results]
        with pytest.raises(rb.CapacityError) as refusal:
            net(wrap(x), memory_limit=1, out=list(map(wrap, outs)))
        net(wrap(x), memory_limit=refusal.value.smallest_limit_bytes, out=list(map(wrap, outs)))
        assert_all_same(outs, results)


@given(seed=st.integers(0, 2**32))
def test_other_sizes_and_batches_give_the_bits_of_a_fresh_model(seed):
    grower = Grower(seed)
    (used, _), (_, channels, *sides) = grower.grow(5), grower.x.shape
    for _ in range(4):
        sizes = (side + grower.pick(0, 0, -1, 1, 2, 6, 12) for side in sides)
        x, fresh = grower.normal(grower.pick(1, 2, 3), channels, *sizes), copy.deepcopy(used)
        try:
            expected = fresh(x[-1], threads=1)
        except rb.GeometryError:
            with pytest.raises(rb.GeometryError):
                used(x)
            continue
        assert_all_same([y[-1] for y in used(x, grower.pick(1, 2))], expected)
