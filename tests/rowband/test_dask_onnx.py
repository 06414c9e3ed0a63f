"""Loaded models on Dask arrays and on a mesh."""

import dask.array as da
import numpy as np
import onnx.parser
import pytest
from reference import assert_same_bits
from scaffold import ROOT, noise

import rowband as rb
from rowband import _cli

DENOISER = ROOT / "examples/denoiser.onnx"
WEIGHTS = {
    "filters": noise(8, 3, 3, 3),
    "dense": noise(8, 5),
    "w": noise(1, 24, 8) / 3,
    "r": noise(1, 24, 6) / 3,
    "head": noise(6, 64),
}
POOLED = "c = Conv(x, filters) p = GlobalAveragePool(c) f = Flatten(p)"


def model(body):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g (float[] x) => (float[] y) {{ {body} }}'
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in WEIGHTS.items())
    return rb.load(proto.SerializeToString())


def test_an_image_model_splits_by_rows_and_columns():
    net = rb.load(DENOISER)
    (port,) = net.get_inputs()
    x = noise(1, port.shape[1], 120, 120)
    (y,) = net.run(None, {port.name: da.from_array(x, 60)})
    assert y.numblocks == (1, 1, 2, 2)
    assert_same_bits(y.compute(), net(x))


def test_the_command_plans_for_a_mesh(capsys):
    shape = f"1x{rb.load(DENOISER).get_inputs()[0].shape[1]}x9000x9000"
    assert _cli.main(["plan", str(DENOISER), "--shape", shape, "--mesh", "2x4"]) == 0
    assert "2x4, 8 workers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "shape", "axis"),
    [
        (f"{POOLED} s = MatMul(f, dense) y = Softmax(s)", (6, 3, 12, 12), 0),
        ("h = LSTM<hidden_size = 6>(x, w, r) y = MatMul(h, head)", (7, 6, 8), 1),
        ("t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t)", (6, 4, 5), 0),
    ],
)
def test_other_models_split_by_batch(body, shape, axis):
    net, x = model(body), noise(*shape)
    y = net(da.from_array(x, 2))
    assert y.npartitions == 3
    assert_same_bits(y.compute(), net(x))
    plan = net.plan(shape, mesh=3)
    assert [each.region["x"][axis] for each in plan.sharding.workers] == [(0, 2), (2, 4), (4, 6)]
    assert plan.output_shape == y.shape
    assert "splits by batch only" in str(plan)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(f)",
        "m = ReduceMean<axes = [0]>(f) y = Sub(f, m)",
        "t = Transpose(f) y = MatMul(f, t)",
        "a = Constant<value_int = 0>() y = CumSum(f, a)",
        "n = Size(f) d = Cast<to = 1>(n) y = Div(f, d)",
        "s = Constant<value_ints = [8, -1]>() y = Reshape(f, s)",
        "a = Constant<value_ints = [-1]>() b = Constant<value_ints = [-99]>() "
        "z = Constant<value_ints = [0]>() y = Slice(f, a, b, z, a)",
    ],
)
def test_samples_that_depend_on_each_other_stay_together(body):
    net, x = model(f"{POOLED} {body}"), noise(6, 3, 12, 12)
    y = net(da.from_array(x, 2))
    assert y.npartitions == 1
    assert_same_bits(y.compute(), net(x))
    assert "not known to be independent" in str(net.plan(x.shape, mesh=3))


def test_a_lazy_result_has_the_models_type():
    net, x = model(f"{POOLED} y = ArgMax<axis = 1>(f)"), noise(6, 3, 12, 12)
    y = net(da.from_array(x, 2))
    assert y.dtype == np.int64
    np.testing.assert_array_equal(y.compute(), net(x))
