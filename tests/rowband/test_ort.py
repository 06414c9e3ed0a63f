"""ONNX Runtime's interface, without ONNX Runtime."""

import queue

import numpy as np
import onnx
import pytest
from scaffold import run_python

import rowband as rb
import rowband.ort as ort

TEXT = """<ir_version: 9, opset_import: ["" : 18], producer_name: "tests",
metadata_props: ["k": "v"]>
    pair (float16[N, 2] x, float16[1] gain) => (float16[N, 2] y, int64[2] shape)
    <float16[1] gain = {16384}> { y = Mul (x, gain)  shape = Shape (x) }"""
MODEL = onnx.parser.parse_model(TEXT).SerializeToString()
X = np.float16([[1, 2], [3, 60000]])
Y = [[2, 4], [6, np.inf]]


@pytest.fixture
def session():
    return ort.InferenceSession(MODEL, providers=[("CPUExecutionProvider", {})])


def test_descriptions(session):
    (given,), meta = session.get_inputs(), session.get_modelmeta()
    assert (given.name, given.type, given.shape) == ("x", "tensor(float16)", ["N", 2])
    assert [each.name for each in session.get_outputs()] == ["y", "shape"]
    assert [each.name for each in session.get_overridable_initializers()] == ["gain"]
    assert (meta.custom_metadata_map, meta.graph_name) == ({"k": "v"}, "pair")
    assert session.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]


def test_results_have_their_declared_types(session):
    shape, y = session.run(["shape", "y"], {"x": X}, ort.RunOptions())
    assert (y.dtype, y.tolist(), shape.tolist()) == (np.float16, Y, [2, 2])
    assert session.run([], {"x": [[1, 2]], "gain": np.float16([3])})[0].tolist() == [[3, 6]]


@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, {"x": X.astype(float)}, "data type"),
        (None, {"x": X[0]}, "Invalid rank"),
        (None, {"x": X[:, :1]}, "invalid dimensions"),
        (None, {"x": X, "other": X}, "input name: other"),
        (["z"], {"x": X}, "output name: z"),
    ],
)
def test_wrong_arguments(session, names, feed, cause):
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match=cause):
        session.run(names, feed)


def test_other_errors(session, tmp_path):
    with pytest.raises(ValueError, match=r"Required inputs \(\['x'\]\)"):
        session.run(None, {})
    with pytest.raises(ort.capi.NoSuchFile):
        ort.InferenceSession(tmp_path / "none.onnx")
    with pytest.raises(ort.capi.InvalidProtobuf):
        ort.InferenceSession(b"text")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session.set_providers(["CUDAExecutionProvider", "CPUExecutionProvider"])
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(ort.capi.Fail, match="terminate"):
        session.run(None, {"x": X}, options)


def test_threads_and_the_memory_limit_reach_the_plan():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_session_config_entry("rowband.memory_limit", "1MiB")
    session = ort.InferenceSession(MODEL, options)
    session.run(None, {"x": X})
    (call,) = session._session._calls.values()
    assert (call.key.under.threads, call.key.under.memory_limit) == (3, 1 << 20)
    with pytest.raises(rb.CapacityError):
        session.run(None, {"x": np.ones((500_000, 2), np.float16)})


def test_bindings_and_callbacks(session):
    binding, y, answers = session.io_binding(), np.zeros_like(X), queue.Queue()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    binding.bind_output("y", "cpu", 0, np.float16, y.shape, y.ctypes.data)
    binding.bind_output("shape")
    session.run_with_iobinding(binding)
    assert [each.tolist() for each in binding.copy_outputs_to_cpu()] == [y.tolist(), [2, 2]]
    session.run_async(["y"], {"x": X}, lambda *given: answers.put(given), "mine")
    (result,), *rest = answers.get(timeout=30)
    assert (result.tolist(), y.tolist(), rest) == (Y, Y, ["mine", ""])


def test_a_seed_for_the_process(monkeypatch):
    monkeypatch.setitem(ort._environment.settings, "seed", 0)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]> g () =>
        (float[9] a, float[9] b) { a = RandomNormal <shape = [9]> ()  b = RandomNormalLike (a) }""")
    draws = []
    for seed in (4, 4, 5):
        ort.set_seed(seed)
        draws += [y.tobytes() for y in ort.backend.run(model, [])]
    assert draws[:2] == draws[2:4] and len(set(draws)) == 4


def test_only_install_takes_the_name():
    code = """
        import importlib.util, sys, rowband.ort
        assert not any(name.startswith("onnxruntime") for name in sys.modules)
        rowband.ort.install()
        import onnxruntime.backend
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert onnxruntime is rowband.ort and importlib.util.find_spec("onnxruntime")
        print(onnxruntime.get_device())
    """
    assert run_python(code, prelude="").strip() == "CPU"
