"""Signals and embeddings, as TensorFlow and JAX export them."""

import numpy as np
import pytest
from drafting import Draft, algorithms
from scaffold import noise


def shapes(model, feed):
    stages = model.plan({name: x.shape for name, x in feed.items()}).to_dict()["stages"]
    return [layer["shape"] for stage in stages for layer in stage["layers"]]


@pytest.mark.parametrize("batch", [1, 3])
def test_windows_down_one_column_run_along_a_row(batch):
    draft = Draft()
    y = draft("Transpose", draft.input(noise(batch, 300, 1, 24)), perm=[0, 3, 1, 2])
    y = draft("Relu", draft("Conv", y, noise(32, 24, 5, 1), noise(32), pads=[3, 0, 1, 0]))
    y = draft("MaxPool", y, kernel_shape=[3, 1], strides=[2, 1])
    branches = (draft("Conv", y, noise(20, 32, n, 1), pads=[n // 2, 0] * 2) for n in (3, 1))
    model = draft.check(draft("Add", *branches))
    assert all(height == 1 for *_, height, _ in shapes(model, draft.feed)[1:-1])


def test_a_column_that_is_pooled_from_a_picture_stays_in_its_pipeline():
    draft = Draft()
    x = draft("Conv", draft.input(noise(1, 8, 30, 40)), noise(16, 8, 1, 1))
    gate = draft("Conv", draft("ReduceMax", x, [3]), noise(16, 16, 3, 1), pads=[1, 0, 1, 0])
    model = draft.check(draft("Mul", x, gate))
    assert len(model.plan((1, 8, 30, 40))._parts) == 1


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND"])
def test_a_lookup_is_planned_alike_in_a_table_of_any_length(operator):
    def planned(rows):
        draft, indices = Draft(), np.arange(16).reshape(16, 1)
        plan = draft.load(draft(operator, noise(rows, 8), draft.input(indices))).plan((16, 1))
        return plan.predicted_seconds, plan.workspace_bytes

    assert planned(16) == planned(100_000)


@pytest.mark.parametrize("levels", [np.arange(9), np.arange(9)[::-1]])
@pytest.mark.parametrize("first", [1.0, np.inf])
def test_a_one_hot_product_is_a_gather_where_that_is_the_same(levels, first):
    draft, table = Draft(), noise(9, 5)
    table[0, 0] = first
    indices = np.int32([[0, 8, 9, -1, -9, 3, 10, 1 << 30]])[..., None]
    hot = draft("Cast", draft("Equal", draft.input(indices), np.int32(levels)), to=1)
    with np.errstate(invalid="ignore"):
        y = draft("Tanh", draft("MatMul", hot, table))
    model = draft.load(y)
    np.testing.assert_allclose(model(indices), draft.values[y], atol=1e-6)
    assert ("NumPy gather" in algorithms(model, indices.shape)) == (levels[0] == 0 and first == 1)
