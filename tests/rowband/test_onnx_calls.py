"""A loaded model is called and planned like any other, whether or not it is one pipeline."""

import itertools
import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
from drafting import Draft, Sliced, algorithms
from onnx import helper
from reference import assert_same_bits
from scaffold import machine, noise

import rowband as rb

X = noise(2, 3, 20, 24)


def drafted(kind):
    draft = Draft()
    y = draft("Relu", draft("Conv", draft.input(X), noise(8, 3, 3, 3), pads=[1] * 4))
    if kind == "classifier":
        return draft, draft("Gemm", draft("Flatten", draft("GlobalAveragePool", y)), noise(8, 5))
    return draft, draft("Conv", draft("CumSum", y, 1) if kind == "glued" else y, noise(2, 8, 1, 1))


@pytest.fixture(params=["pipeline", "glued", "classifier"])
def model(request):
    draft, y = drafted(request.param)
    return draft.check(y)


def test_forms_of_input(model):
    y, last = model(X), X.transpose(0, 2, 3, 1)
    assert_same_bits(model(X[1]), y[1])
    assert_same_bits(model(last, channels_last=True), np.moveaxis(y, 1, -1))
    assert_same_bits(model(last[0], channels_last=True), np.moveaxis(y[0], 0, -1))
    for same in (X.astype(">f8"), X.tolist(), X[..., ::-1].copy()[..., ::-1], Sliced(X)):
        assert_same_bits(model(same), y)
    assert model(X[:0]).shape == (0, *y.shape[1:])
    for wrong in (X.astype(complex), np.ma.array(X), X.astype(object)):
        with pytest.raises(TypeError):
            model(wrong)
    with pytest.raises(rb.GeometryError, match=r"Conv.*2 channels"):
        model(X[:, :2])
    with pytest.raises(TypeError, match="threads"):
        model(X, 1), model(X, True)


def test_out_and_progress(model):
    y, reports = model(X), []
    out = np.zeros((*y.shape, 2))[..., 0]
    assert model(X, out=out, progress=lambda *report: reports.append(report)) is out
    assert np.array_equal(out, y)
    assert all(a[0] < b[0] and a[1] == b[1] for a, b in itertools.pairwise(reports))
    assert reports[-1][0] == reports[-1][1]
    with pytest.raises(rb.GeometryError, match="out has shape"):
        model(X, out=out[:1])


@pytest.mark.parametrize("op", ["Abs", "Floor"])
def test_an_integer_out_is_rounded_and_saturated_on_bands_and_off(op):
    draft, x = Draft(), np.float32([[[[np.nan, 2, 3, 1e9]]]])
    y = draft("Mul", draft(op, draft.input(x)), 1.25)
    model = draft.load(y if op == "Abs" else draft("Flatten", draft("Concat", y, y, axis=0)))
    out = np.empty(model.plan(x.shape).output_shape, np.uint8)
    assert model(x, out=out).ravel()[:4].tolist() == [0, 2, 4, 255]


def test_plans(model):
    plan = model.plan(X.shape, threads=1)
    assert plan.output_shape == model(X).shape
    assert_same_bits(pickle.loads(pickle.dumps(model))(X, plan=plan), model(X))
    summary = json.loads(json.dumps(plan.to_dict()))
    assert summary.keys() == rb.MaxPool2d(2).plan(X.shape).to_dict().keys()
    assert max(stage["workspace_bytes"] for stage in summary["stages"]) == plan.workspace_bytes
    assert "Conv_" in str(plan) and "Conv_" in "".join(ElementTree.XML(plan.to_svg()).itertext())
    with pytest.raises(rb.GeometryError, match="the plan is for input"):
        model(X[:1], plan=plan)
    with pytest.raises(rb.GeometryError, match="another network"):
        model(X, plan=rb.MaxPool2d(2).plan(X.shape))
    with pytest.raises(rb.CapacityError):
        model(X, plan=plan, memory_limit=64)
    with pytest.raises(rb.UnsupportedError, match="the plan is for"):
        model(X, plan=model.plan(X.shape, machine=machine(architecture="aarch64", isa="baseline")))


def test_several_threads_call_at_once(model):
    inputs = [noise(1, 3, 10 + i % 5, 12, seed=i) for i in range(20)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(model, inputs), strict=True):
            assert_same_bits(y, model(x))


def test_onnxruntime_habits(model):
    ((name, shape, kind),), (output,) = model.get_inputs(), model.get_outputs()
    assert (shape, kind) == (list(X.shape), "tensor(float)")
    assert_same_bits(model.run([output.name], {name: X})[0], model(X))
    with pytest.raises(rb.GeometryError, match="output_names"):
        model.run(["other"], {name: X})
    with pytest.raises(rb.GeometryError, match="needs"):
        model.run(None, {"other": X})


@pytest.mark.parametrize("kind", ["pipeline", "classifier"])
def test_a_large_input_is_read_by_regions(kind):
    draft, y = drafted(kind)
    model, x = draft.load(y), Sliced(noise(1, 3, 600, 700))
    assert_same_bits(model(x, memory_limit="1MiB"), model(x.array))
    assert 4 * x.most < 1 << 20


def test_an_nhwc_model_is_one_pipeline():
    draft = Draft()
    x = draft("Cast", draft.input(np.uint8(abs(X.transpose(0, 2, 3, 1)) * 50)), to=1)
    y = draft("Transpose", draft("Sub", x, [1.0, 2.0, 3.0]), perm=[0, 3, 1, 2])
    y = draft("Transpose", draft("Conv", y, noise(4, 3, 3, 3)), perm=[0, 2, 3, 1])
    assert type(draft.check(y).plan((1, 30, 40, 3))) is rb.Plan


def test_numpy_glue_is_shown_and_counted():
    draft, y = drafted("glued")
    model, x = draft.load(y), noise(1, 3, 1500, 1500)
    assert "NumPy cumsum" in algorithms(model, x.shape)
    plan = model.plan(x.shape)
    assert "whole arrays" in str(plan)
    tracemalloc.start()
    model(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 * 4 * 8 * 1500**2 <= peak <= plan.workspace_bytes + (2 << 20)
    with pytest.raises(rb.CapacityError, match="CumSum_"):
        model(x, memory_limit="64MiB")
    with pytest.raises(rb.CapacityError, match="the machine has"):
        model.plan((1, 3, 10**6, 10**6))


def test_results_share_no_memory():
    draft = Draft()
    x = draft.input(X)
    y = draft("Floor", x)
    same, flat = draft("Identity", y), draft("Flatten", y)
    model = draft.check(draft("Identity", x), y, same, flat, draft("Shape", x))
    results = [X, *model(X), *model(X)]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(results, 2))
    assert all(each.flags.writeable and each.flags.c_contiguous for each in results)


def branching(draft, condition, x):
    branches = {
        key: helper.make_graph(
            [helper.make_node(op, [x], [key])], key, [], [helper.make_empty_tensor_value_info(key)]
        )
        for key, op in (("then_branch", "Relu"), ("else_branch", "Flatten"))
    }
    return draft.load(*draft.known("If", [condition], [None], **branches))


def test_an_integer_input_chooses_the_branch():
    draft = Draft()
    x, rate = draft.input(X), draft.input(np.array(16000, np.int32))
    model = branching(draft, draft("Equal", rate, np.int32(16000)), x)
    for _ in range(2):
        assert_same_bits(model([X, np.array(16000)]), np.maximum(X, 0))
        assert_same_bits(model([X, 8000]), X.reshape(2, -1))
    assert model.plan([X.shape, ()]).output_shape == X.shape
    assert model.plan([X.shape, np.array(8000)]).output_shape == (2, 1440)
    with pytest.raises(TypeError, match="takes int32"):
        model([X, 0.5])
    with pytest.raises(rb.GeometryError, match="int32 cannot"):
        model([X, 2**40])


def test_data_chooses_the_branch():
    draft = Draft()
    x = draft.input(X)
    model = branching(draft, draft("Greater", draft("ReduceMean", x), 0.0), x)
    assert [model(X + shift).ndim for shift in (1, -1, 2, -2)] == [4, 2, 4, 2]


def test_weights_given_at_run_time_are_not_remembered_wrongly():
    draft, weight = Draft(), noise(4, 3, 3, 3)
    model = draft.check(draft("Conv", draft.input(X), draft.input(weight)))
    y = model([X, weight])
    weight *= 2
    assert_same_bits(model([X, weight]), 2 * y)
    with pytest.raises(rb.GeometryError, match="depends on the values"):
        model.plan([X.shape, weight.shape])


def test_an_index_out_of_range_names_its_node():
    draft = Draft()
    model = draft.check(draft("Gather", noise(5, 4), draft.input(np.array([1, -5]))))
    with pytest.raises(rb.GeometryError, match=r"Gather_.*index 5"):
        model(np.array([1, 5]))


def test_a_size_that_does_not_fit_suggests_one_that_does():
    draft = Draft()
    x = draft.input(X)
    small = draft("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4])
    model = draft.check(draft("Add", x, draft("Resize", small, "", [1.0, 1.0, 4.0, 4.0])))
    with pytest.raises(rb.GeometryError, match=r"Add_.*height 32 and width 44 works"):
        model.plan((1, 3, 30, 41))
