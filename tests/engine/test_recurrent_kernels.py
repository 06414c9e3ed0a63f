"""Every cell and option against float64, under every way of splitting the work."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recurrent_reference import Net, assert_close, batches, nets, parts
from scaffold import noise

import rowband as rb
from rowband._graph import matrices
from rowband._graph.matrices import matmul, numpy_matmul
from rowband.planner.recurrent import planning
from rowband.planner.recurrent.memory import Split


@contextlib.contextmanager
def only_split(split):
    """Within this, new layers share out their work in one way."""
    planning.plan_recurrence.cache_clear()
    try:
        with mock.patch.object(planning, "_splits", lambda *_: [[split]]):
            yield
    finally:
        planning.plan_recurrence.cache_clear()


def splits(samples):
    half, third = min(samples, 2), min(samples, 3)
    return [
        Split(1, samples),
        Split(half, 2 * samples + 1, teams=half),
        Split(third, samples, 1, 3, 3),
        Split(1, 3 * samples, 1, 2, 1),
        Split(samples, 1, teams=third),
    ]


def padded_input(net, steps, samples, lengths):
    x = noise(steps, samples, net.inputs)
    for sample, length in enumerate(lengths or ()):
        x[length:, sample] = np.nan
    return x


def everything(layer, x, state, lengths, dy, dstate):
    y, last, reserve = layer.forward_training(x, state, lengths)
    dx, dfirst, dweights = layer.backward(reserve, dy, dstate)
    return [y, *parts(last), dx, *parts(dfirst), *dweights.values()]


@given(nets(), batches(), st.booleans())
def test_forward(net, batch, has_state):
    x, lengths = padded_input(net, *batch), batch[2]
    state = net.state(batch[1]) if has_state else None
    y, last = net.build()(x, state, lengths)
    expected_y, expected_last = net.run(net.weights(), x, state, lengths)
    assert_close(y, expected_y)
    assert_close(last, expected_last)
    for split in splits(batch[1]):
        with only_split(split):
            np.testing.assert_equal(net.build()(x, state, lengths), (y, last))


@given(nets(), batches(), st.booleans(), st.integers(1, 4))
def test_a_stack_gives_the_same_bits_in_spans_of_any_length(net, batch, has_state, span):
    way = "reverse" if net.way == "both" else net.way
    net = dataclasses.replace(net, layers=net.layers + 1, way=way)
    x, lengths = padded_input(net, *batch), batch[2]
    state = net.state(batch[1]) if has_state else None
    with only_split(Split(1, batch[1])):
        expected = net.build()(x, state, lengths)
    assert_close(expected[0], net.run(net.weights(), x, state, lengths)[0])
    for split in splits(batch[1]):
        with only_split(split._replace(span_steps=span)):
            np.testing.assert_equal(net.build()(x, state, lengths), expected)


def least_workspace(layer, shape):
    with pytest.raises(rb.CapacityError) as refusal:
        layer.plan(shape, memory_limit=1)
    return refusal.value.smallest_limit_bytes


@pytest.mark.parametrize("cell", ["lstm", "gru", "relu"])
@pytest.mark.parametrize("way", ["forward", "reverse"])
def test_the_workspace_of_a_one_way_stack_does_not_grow_with_the_sequence(cell, way):
    layer = Net(cell, 8, 20, 3, way).build()
    least = least_workspace(layer, (10**7, 3, 8))
    assert least == least_workspace(layer, (10, 3, 8)) < 16 << 10
    assert layer.plan((10**7, 3, 8)).workspace_bytes < 8 << 20
    x, sizes = noise(5000, 3, 8), [3] * 1000 + [2] * 3000 + [1] * 1000
    for call in (
        functools.partial(layer, x, lengths=[4000, 1000, 5000]),
        functools.partial(layer, x.reshape(-1, 8)[: sum(sizes)], batch_sizes=sizes),
    ):
        with only_split(Split(1, 3)):
            whole = call(threads=1)
        np.testing.assert_equal(call(), whole)
        np.testing.assert_equal(call(memory_limit=least), whole)


def check_gradients(net, steps, samples, lengths):
    """Along a random direction in each argument, against central differences in float64."""
    x, state, weights = (
        padded_input(net, steps, samples, lengths),
        net.state(samples),
        net.weights(),
    )
    dy, dstate = noise(steps, samples, len(net.suffixes) * net.size), net.state(samples, seed=2)
    found = everything(net.build(), x, state, lengths, dy, dstate)
    count = len(parts(state))
    np.testing.assert_equal(found[0], net.build()(x, state, lengths)[0])
    arguments = [np.asarray(a, float) for a in (x, *parts(state), *weights.values())]

    def loss(index, change):
        x, *rest = (a + change if i == index else a for i, a in enumerate(arguments))
        first = tuple(rest[:2]) if count == 2 else rest[0]
        y, last = net.run(dict(zip(weights, rest[count:], strict=True)), x, first, lengths)
        return sum(
            np.vdot(*pair) for pair in zip((y, *parts(last)), (dy, *parts(dstate)), strict=True)
        )

    for index, gradient in enumerate(found[1 + count :]):
        assert gradient.shape == arguments[index].shape
        direction = noise(*gradient.shape, seed=index).astype(float)
        slope = (loss(index, 1e-7 * direction) - loss(index, -1e-7 * direction)) / 2e-7
        assert abs(np.vdot(gradient, direction) - slope) <= 2e-4 * np.linalg.norm(gradient) + 1e-6
    for split in splits(samples):
        with only_split(split):
            np.testing.assert_equal(everything(net.build(), x, state, lengths, dy, dstate), found)


@given(nets(trainable=True), batches())
def test_backward(net, batch):
    check_gradients(net, *batch)


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_deep_bidirectional_gradients(cell):
    check_gradients(Net(cell, 3, 5, 3, "both"), 4, 3, [2, 4, 1])


@pytest.mark.parametrize(
    ("net", "steps", "samples"),
    [
        pytest.param(Net("lstm", 1100, 270), 3, 9, marks=pytest.mark.heavy),
        (Net("gru", 7, 20, way="both"), 3, 101),
        (Net("tanh", 260, 9), 70, 4),
    ],
)
def test_sizes_beyond_one_block(net, steps, samples):
    check_gradients(net, steps, samples, None)


def small_integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 13, 200])
def test_products_are_exact_around_the_tile_edges(rows):
    for depth in (0, 1, 19, 1030):
        for columns in (1, 4, 9, 16, 23, 47, 64, 75, 96, 111, 128, 150):
            a, b = small_integers(rows, depth), small_integers(depth, columns)
            np.testing.assert_array_equal(matmul(a, b), a.astype(float) @ b)


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 1, 40, 70), (3, 70, 90)), ((4, 3, 5), (5,))]
)
def test_matmul_broadcasts_and_takes_any_strides(shapes):
    a, b = (small_integers(*shape) for shape in shapes)
    for left, right in [(a, b), (a.T.copy().T, b.T.copy().T), (a[..., ::-1], b.astype(">f8"))]:
        np.testing.assert_array_equal(matmul(left, right), left.astype(float) @ right, strict=False)


@pytest.mark.heavy
@pytest.mark.parametrize(("rows", "depth", "columns"), [(90, 1100, 5003), (1, 17000, 1900)])
def test_products_that_are_taken_in_blocks_are_exact(rows, depth, columns):
    a, b = small_integers(rows, depth), small_integers(depth, columns)
    np.testing.assert_array_equal(matmul(a, b, threads=1), a @ b)
    np.testing.assert_array_equal(matmul(a[None], np.asfortranarray(b)[None])[0], a @ b)


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
@pytest.mark.parametrize(
    "shapes", [((9, 5), (5, 14)), ((2, 1, 7, 30), (3, 30, 4)), ((0, 3), (3, 2))]
)
def test_copies_and_numpy_products_are_whole_when_cut_into_pieces(shapes, dtype, monkeypatch):
    for name in ("_COPIED_ELEMENTS", "_BLAS_TERMS", "_LOOP_TERMS"):
        monkeypatch.setattr(matrices, name, 20)
    a, b = (small_integers(*shape).astype(dtype) for shape in shapes)
    np.testing.assert_array_equal(numpy_matmul(a, b), a @ b, strict=True)
    np.testing.assert_array_equal(matmul(a, b), a @ b)
