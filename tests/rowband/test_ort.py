"""ONNX Runtime's interface, without ONNX Runtime."""

import queue
from unittest import mock

import numpy as np
import onnx
import pytest
from scaffold import ROOT, noise, run_python

import rowband as rb
import rowband.ort as ort
from rowband._session.sized import Sized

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
    with mock.patch.object(Sized, "plan", autospec=True, side_effect=Sized.plan) as planning:
        session.run(None, {"x": X})
    under = planning.call_args.args[1]
    assert (under.threads, under.memory_limit) == (3, 1 << 20)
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


def transposer(declared="float[a, b]"):
    text = f"g (float[n, 3] x) => ({declared} y) {{ y = Transpose (x) }}"
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)


def bound(x):
    session = ort.InferenceSession(transposer().SerializeToString())
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    return session, binding


@pytest.mark.parametrize(("shape", "dtype"), [((2, 3), "f"), ((6,), "f"), ((3, 2), "i")])
def test_a_bound_output_that_does_not_fit_is_refused(shape, dtype):
    (session, binding), out = bound(noise(2, 3)), np.zeros(shape, dtype)
    binding.bind_ortvalue_output("y", ort.OrtValue.from_dlpack(out))
    with pytest.raises(RuntimeError, match="'y' is float32 of shape"):
        session.run_with_iobinding(binding)
    assert not out.any()


def test_a_held_output_is_written_until_it_is_bound_again():
    session, binding = bound(x := noise(2, 3).copy())
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    held, (copy,) = np.from_dlpack(*binding.get_outputs()), binding.copy_outputs_to_cpu()
    x *= 2
    session.run_with_iobinding(binding)
    binding.bind_output("y")
    x *= 2
    session.run_with_iobinding(binding)
    assert np.array_equal(held, 2 * copy)
    binding.bind_cpu_input("x", noise(5, 3))
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [3, 5]


@pytest.mark.parametrize(
    ("declared", "shape"),
    [("float[a, b]", [3, "b"]), ("float[?, ?]", [3, "n"]), ("float[]", [3, "n"]), (None, [3, "n"])],
)
def test_outputs_are_inferred(declared, shape):
    model = transposer(declared or "float[]")
    if declared is None:
        model.graph.output[0].ClearField("type")
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    (y,) = ort.InferenceSession(model.SerializeToString()).get_outputs()
    assert (y.shape, y.type) == (shape, "tensor(float)" if declared else "tensor(int32)")


def test_inference_keeps_no_weights():
    session = ort.InferenceSession(ROOT / "examples/denoiser.onnx")
    assert session.get_outputs()[0].shape[1] == 3
    assert len(session._inference._outline) < (ROOT / "examples/denoiser.onnx").stat().st_size / 20


@pytest.mark.parametrize(
    "arguments", [["CPUExecutionProvider"], [[["CPUExecutionProvider", {}]]], [["a", "b"], [{}]]]
)
def test_ill_formed_providers_fall_back(arguments):
    with pytest.warns(UserWarning, match="Falling back"):
        session = ort.InferenceSession(MODEL, None, *arguments)
    assert session._providers == list(session._provider_options) == ["CPUExecutionProvider"]
    with pytest.raises(ValueError, match="providers"):
        ort.InferenceSession(MODEL, None, *arguments, enable_fallback=0)


def test_none_is_no_input(session):
    assert session.run(["y"], {"x": X, "gain": None, "other": None})[0].tolist() == Y
    with pytest.raises(ValueError, match="Required inputs"):
        session.run(None, {"x": None})


def test_the_optimised_model_can_be_read_back(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "best.onnx")
    for source in MODEL, path:
        ort.InferenceSession(source, options)
        assert ort.InferenceSession(path).run(["y"], {"x": X})[0].tolist() == Y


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


def test_install_answers_for_a_distribution_that_is_not_there():
    code = """
        import importlib.metadata, sys, rowband.ort
        sys.path[:] = [each for each in sys.path if "site-packages" not in each]
        rowband.ort.install()
        assert not hasattr(rowband.ort, "quantization")
        print(importlib.metadata.version("onnxruntime"))
    """
    assert run_python(code, prelude="").strip() == ort.__version__
