"""The rules against the cases of Paddle's tests, and against NumPy run on the pieces."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from rowband import GeometryError
from rowband.planner.sharding import even_split, infer_backward, infer_forward, repartitions

CASES = json.loads(Path(__file__).with_name("sharding_cases.json").read_text())
ERRORS = {
    "axis_on_two_mesh_dims": "is split by mesh dimensions",
    "mesh_dim_on_two_axes": "only one",
}
CONV = [[2, 4, 8, 8], [10, 4, 3, 3]]
WHOLE = [-1] * 4


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['op']}-{case['direction']}")
def test_paddles_cases(case):
    forward, expected = case["direction"] == "forward", case["expect"]

    def infer():
        start = case["op"], case["mesh_shape"], case["shapes"]["inputs"]
        known = case["given"]["inputs" if forward else "output"]
        return (infer_forward if forward else infer_backward)(*start, known, **case["attrs"])

    if "error" in expected:
        with pytest.raises(GeometryError, match=ERRORS[expected["error"]]):
            infer()
    else:
        assert infer()[:3] == (expected["inputs"], expected["output"], expected.get("partial", []))


def piece(shape, mapping, mesh, worker):
    return tuple(
        slice(*even_split(size, mesh[at])[worker[at]]) if at >= 0 else slice(None)
        for size, at in zip(shape, mapping, strict=True)
    )


def workers(mesh):
    return itertools.product(*map(range, mesh))


def mapping_for(rng, rank, mesh):
    return rng.permutation([*range(len(mesh)), *[-1] * rank])[:rank].tolist()


def problem(op, rng):
    """Input shapes, attributes and the operator in NumPy."""
    sizes = rng.integers(1, 6, 5).tolist()

    def broadcast(shape):
        return [1 if rng.random() < 0.3 else n for n in shape[rng.integers(len(shape) + 1) :]]

    if op == "transpose":
        perm = (rng.permutation(4) - 4 * rng.integers(2, size=4)).tolist()
        return [sizes[:4]], {"perm": perm}, lambda x: x.transpose(perm)
    if op == "elementwise":
        return (
            [broadcast(sizes[:3]), broadcast(sizes[:3]), sizes[2:3]],
            {},
            lambda a, b, c: a * b + c,
        )
    *batch, m, k, n = sizes
    flips = rng.integers(2, size=2).astype(bool).tolist()
    shapes = [
        broadcast(batch) + (s[::-1] if f else s)
        for s, f in zip(([m, k], [k, n]), flips, strict=True)
    ]

    def product(*pair):
        return np.matmul(
            *(x.swapaxes(-1, -2) if f else x for x, f in zip(pair, flips, strict=True))
        )

    return shapes, {"trans_x": flips[0], "trans_y": flips[1]}, product


@pytest.mark.parametrize("op", ["transpose", "elementwise", "matmul"])
@pytest.mark.parametrize("forward", [True, False])
@given(seed=st.integers(0, 2**32))
def test_the_pieces_reassemble_to_the_whole(op, forward, seed):
    rng, mesh = np.random.default_rng(seed), (2, 3)
    shapes, attributes, function = problem(op, rng)
    arrays = [rng.integers(-9, 9, shape) for shape in shapes]
    whole = function(*arrays)
    if forward:
        split = rng.integers(len(shapes))
        mappings = [
            mapping_for(rng, len(s), mesh if i == split else ()) for i, s in enumerate(shapes)
        ]
        found = infer_forward(op, mesh, shapes, mappings, **attributes)
    else:
        found = infer_backward(op, mesh, shapes, mapping_for(rng, whole.ndim, mesh), **attributes)
    total = np.zeros_like(whole)
    for worker in workers(mesh):
        if not any(at for d, at in enumerate(worker) if d not in found.output + found.partial):
            own = (
                x[piece(x.shape, m, mesh, worker)]
                for x, m in zip(arrays, found.inputs, strict=True)
            )
            total[piece(whole.shape, found.output, mesh, worker)] += function(*own)
    np.testing.assert_array_equal(total, whole)


@given(*[st.integers(1, 3)] * 2, st.integers(0, 3), st.integers(1, 4), st.integers(2, 5))
def test_a_split_of_rows_carries_just_the_halo_that_it_reads(
    stride, dilation, padding, size, count
):
    options = {"stride": stride, "dilation": dilation, "padding": (padding, 0)}
    shapes = [[1, 1, 31, 12], [1, 1, size, 1]]
    found = infer_forward("conv2d", [count], shapes, [[-1, -1, 0, -1], WHOLE], **options)
    # Image i is one at row i alone, so it shows which outputs read that row.
    made = reference.conv(np.eye(31)[:, None, :, None], np.ones(shapes[1]), **options)
    reads = (made > 0.5).any((1, 3))
    before = after = 0
    for span, own in zip(even_split(reads.shape[1], count), even_split(31, count), strict=True):
        rows = np.flatnonzero(reads[:, slice(*span)].any(1))
        before, after = max([before, *(own[0] - rows)]), max([after, *(rows + 1 - own[1])])
    assert found.output == [-1, -1, 0, -1]
    assert found.halo[1] == (0, 0)
    # A halo is one stretch of rows, so next to the padding it may hold some that are skipped.
    gap = max(stride, dilation)
    assert all(0 <= a - b < gap for a, b in zip(found.halo[0], (before, after), strict=True))


def test_groups_tie_the_channels():
    depthwise = infer_backward("conv2d", [2], [CONV[0], [4, 1, 3, 3]], [-1, 0, -1, -1], groups=4)
    assert depthwise.inputs == [[-1, 0, -1, -1], [0, -1, -1, -1]]
    grouped = infer_backward("conv2d", [2], [CONV[0], [6, 2, 3, 3]], [-1, 0, -1, -1], groups=2)
    assert grouped.inputs == [WHOLE, WHOLE]


def test_a_recurrent_layer_keeps_only_the_split_of_its_batch():
    found = infer_forward("lstm", [2, 3], [[9, 6, 4], [1, 6, 5]], [[0, 1, -1], [-1, -1, -1]])
    assert (found.inputs, found.output) == ([[-1, 1, -1]] * 2, [-1, 1, -1])
    found = infer_backward("gru", [2, 3], [[6, 9, 4], [1, 6, 5]], [0, 1, -1], batch_first=True)
    assert found.inputs == [[0, -1, -1], [-1, 0, -1]]


def test_only_a_transpose_passes_a_partial_sum_on():
    assert infer_forward("transpose", [2, 2], [[4, 6]], [[0, -1]], partial=[1]).partial == [1]
    with pytest.raises(GeometryError, match="reduce it first"):
        infer_forward("elementwise", [2, 2], [[4, 6]], [[0, -1]], partial=[1])


@pytest.mark.parametrize(
    ("arguments", "attributes", "message"),
    [
        *(
            (("transpose", [2], [[4, 6]], [[0, -1]]), {"perm": perm}, "perm")
            for perm in ([0, 0], [0], [0, 2], [-3, 0], [1, -1], [0.0, 1], "10")
        ),
        (("transpose", [2], [[4, 6]], [[0]]), {}, "rank 2"),
        (("transpose", [2], [[4, 6]], [[1, -1]]), {}, "mesh dimension 1"),
        (("transpose", [2], [[4, 6]], [[-2, -1]]), {}, "mesh dimension -2"),
        (("transpose", [0], [[4, 6]], [[0, -1]]), {}, "at least 1"),
        (("transpose", [2], [[4, 6]], [[0, -1]]), {"axes": [1, 0]}, "no attribute 'axes'"),
        (("softmax", [2], [[4, 6]], [[0, -1]]), {}, "no such rule"),
        (("elementwise", [2], [[4], [5]], [[0], [0]]), {}, "do not broadcast"),
        (("elementwise", [2], [[4], [4]], [[0]]), {}, "1 mappings for 2"),
        (("matmul", [2], [[4], [4, 3]], [[0], [0, -1]]), {"trans_x": True}, "trans_x"),
        (("matmul", [2], [[4, 5], [4, 3]], [[0, -1], [-1, -1]]), {}, "inner sizes"),
        (("conv2d", [2], CONV, [[-1, 0, -1, -1], WHOLE]), {}, "already agree"),
        (("conv2d", [2], [[4, 8, 8], CONV[1]], [[-1] * 3, WHOLE]), {}, "rank 4"),
    ],
)
def test_what_is_invalid_is_a_geometry_error(arguments, attributes, message):
    with pytest.raises(GeometryError, match=message):
        infer_forward(*arguments, **attributes)


def test_the_first_pieces_of_an_uneven_split_get_one_more():
    assert [stop - start for start, stop in even_split(12, 5)] == [3, 3, 2, 2, 2]


@pytest.mark.parametrize(
    ("source", "target", "operations"),
    [
        ([0, -1], [0, -1], []),
        ([-1, -1], [0, -1], ["slice"]),
        ([0, -1], [-1, -1], ["gather"]),
        ([0, -1], [-1, 0], ["all-to-all"]),
        ([0, 1], [0, -1], ["gather"]),
        ([1, -1], [-1, 1], ["all-to-all"]),
    ],
)
def test_a_repartition_moves_what_the_workers_lack(source, target, operations):
    mesh, shape, lacking = (3, 2), (7, 11), 0
    for worker in workers(mesh):
        held = np.zeros(shape, bool)
        held[piece(shape, source, mesh, worker)] = True
        lacking += np.count_nonzero(~held[piece(shape, target, mesh, worker)])
    found = repartitions(mesh, shape, source, target)
    assert [each.operation for each in found] == operations
    assert sum(each.moved_bytes for each in found) == 4 * lacking


def test_scattering_sums_costs_half_of_giving_them_to_all():
    (everywhere,), (scattered,) = (repartitions(4, [8], [-1], to, [0]) for to in ([-1], [0]))
    assert everywhere.operation == scattered.operation == "reduce"
    assert everywhere.moved_bytes == 2 * scattered.moved_bytes == 2 * 3 * 32
