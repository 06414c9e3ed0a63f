"""What loading a model imports, reads and keeps."""

import gc
import json
import tracemalloc

import numpy as np
import onnx.defs
import pytest
from drafting import Draft
from onnx_standard import listing
from reference import assert_same_bits
from scaffold import noise, run_python

import rowband as rb
from rowband._importers.onnx import standard


def dense(kind, depth=512):
    d = Draft()
    x = d.input(noise(1, 7, depth))
    if kind == "int8":
        weight = (40 * noise(depth, depth)).clip(-128, 127).astype(np.int8)
        steps, _, zero = d("DynamicQuantizeLinear", x, outputs=3)
        return d, d("Cast", d("MatMulInteger", steps, weight, zero), to=1), weight.nbytes
    y = d("Add", d("MatMul", x, weight := noise(depth, depth)), noise(depth))
    return d, d("Mul", y, noise(depth)) if kind == "scaled" else y, weight.nbytes


@pytest.mark.parametrize("kind", ["biased", "scaled", "int8"])
def test_beside_the_reordered_weights_it_keeps_only_those_of_the_file(kind):
    """The reordered ones are the engine's own memory, which is not traced."""
    d, y, weight_bytes = dense(kind, 1024)
    d.check(y)
    data = d.proto(y).SerializeToString()
    tracemalloc.start()
    try:
        model = rb.load(data)
        model(d.feed)
        gc.collect()
        assert weight_bytes < tracemalloc.get_traced_memory()[0] < 1.5 * weight_bytes
    finally:
        tracemalloc.stop()


def test_a_model_does_not_depend_on_its_file(tmp_path):
    d, y, _ = dense("biased")
    (path := tmp_path / "model.onnx").write_bytes(d.proto(y).SerializeToString())
    model = rb.load(path)
    path.write_bytes(b"")
    assert_same_bits(model(d.feed), d.check(y)(d.feed))


def test_it_runs_without_importing_onnx_which_still_works_afterwards(tmp_path):
    d, y, _ = dense("int8")
    (path := tmp_path / "model.onnx").write_bytes(d.proto(y).SerializeToString())
    code = """
        import sys
        import numpy as np
        import rowband.ort
        session = rowband.ort.InferenceSession(sys.argv[1])
        session.run(None, {session.get_inputs()[0].name: np.ones((1, 7, 512), np.float32)})
        assert not {"onnx", "ml_dtypes"} & set(sys.modules)
        import onnx
        assert onnx.numpy_helper.to_array(onnx.load(sys.argv[1]).graph.initializer[0]).any()
        assert session.get_outputs()[0].shape == [1, 7, 512]
    """
    run_python(code, path, prelude="")


def test_the_listed_schemas_are_those_of_the_onnx_package():
    listed = json.loads(standard.LISTING.read_text())
    newest = min(listed.pop("opset"), onnx.defs.onnx_opset_version())
    known = {op: [each for each in entries if each[0] <= newest] for op, entries in listed.items()}
    assert listing(newest) == {"opset": newest, **known}


def test_a_newer_opset_than_those_listed_is_looked_up_in_the_package(monkeypatch):
    d, y, _ = dense("biased")
    expected = standard.standard_schema("Conv", 22)
    monkeypatch.setattr(standard, "_listed", lambda: {"opset": 12})
    assert standard.standard_schema("Conv", 22) == expected
    d.check(y)
