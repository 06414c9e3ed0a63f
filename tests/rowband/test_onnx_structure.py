"""Functions, the order of nodes, inputs with defaults, repeated outputs, and errors at load."""

import pickle

import numpy as np
import onnx
import pytest
from drafting import Draft
from scaffold import noise

import rowband as rb

X = np.float32([-2, 4])


def parsed(graph, *functions, opset=18, function_opset=18):
    text = f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> main {graph}'
    head = f'<domain: "own", opset_import: ["" : {function_opset}, "own" : 1]>'
    return onnx.parser.parse_model("\n".join([text, *(f"{head} {each}" for each in functions)]))


def load(*texts, **opsets):
    return rb.load(parsed(*texts, **opsets).SerializeToString())


def unary(nodes):
    return f"(float[2] x) => (float[2] y) {{ {nodes} }}"


LEAKY = "F <a: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @a> (x) }"
BRANCHING = """G <b: float = 0.25> (x) => (y) {
    yes = Constant <value = bool {1}> ()
    y = If (yes) <
        then_branch = t () => (z) { z = own.F <a: float = @b> (x) },
        else_branch = e () => (z) { z = Identity (x) }
    >
}"""


@pytest.mark.parametrize(
    ("call", "outer", "slope"),
    [
        ("F", None, 0.5),
        ("F <a = 2.0>", None, 2),
        ("G", "G <b> (x) => (y) { y = own.F <a: float = @b> (x) }", 0.5),
        ("G", "G <b: float = 3.0> (x) => (y) { y = own.F <a: float = @b> (x) }", 3),
        ("G <a = 2.0>", "G <a> (x) => (y) { y = own.F (x) }", 0.5),
        ("G", "G <b> (x) => (y) { y = LeakyRelu <alpha: float = @b> (x) }", 0.01),
        ("G", BRANCHING, 0.25),
        ("G <b = 2.0>", BRANCHING, 2),
    ],
)
def test_attributes_of_functions(call, outer, slope):
    model = load(unary(f"y = own.{call} (x)"), LEAKY, *filter(None, [outer]))
    np.testing.assert_allclose(model(X), [-2 * slope, 4])


def test_a_function_keeps_its_names_and_optional_ports_to_itself():
    function = "F (x, low) => (y, same, x) { t = Clip (x, low) y = Neg (t) same = Identity (t) }"
    nodes = "t = own.F (x) u, , v = own.F (x, t) y = Sum (t, u, v)"
    assert load(unary(nodes), function)(X).tolist() == [-2, -4]


@pytest.mark.parametrize(
    ("body", "opset", "expected"),
    [("ReduceMax <axes = [1]> (x)", 17, [[[0, 0]]]), ("Softmax (x)", 11, [[[0.25] * 2] * 2])],
)
def test_a_function_has_its_own_opset(body, opset, expected):
    graph = "(float[1, 2, 2] x) => (y) { y = own.F (x) }"
    model = load(graph, f"F (x) => (y) {{ y = {body} }}", function_opset=opset)
    assert pickle.loads(pickle.dumps(model))(np.zeros((1, 2, 2))).tolist() == expected


def nested(depth):
    calls = (f"F{n} (x) => (y) {{ y = own.F{n - 1} (x) }}" for n in range(2, depth + 1))
    return unary(f"y = own.F{depth} (x)"), "F1 (x) => (y) { y = Neg (x) }", *calls


def test_functions_nest_a_hundred_deep():
    assert load(*nested(100))(X).tolist() == [2, -4]


def test_nodes_in_any_order():
    nodes = """y = If (yes) <
            then_branch = t () => (z) { z = Neg (w) w = Add (late, x) },
            else_branch = e () => (z) { z = Identity (x) }
        >
        late = Relu (early) yes = Constant <value = bool {1}> () early = Neg (x)"""
    assert load(unary(nodes))(X).tolist() == [0, -4]


@pytest.mark.parametrize("shape", [(2,), (1, 2, 3, 3)])
def test_every_listed_output_is_an_array_of_its_own(shape):
    graph = (
        "(float[] x) => (y, y, y_1, x, x, c, c) <float[1] c = {7}> { y = Relu (x) y_1 = Neg (x) }"
    )
    model, x = load(graph), noise(*shape)
    assert [port.name for port in model.get_outputs()] == ["y", "y", "y_1", "x", "x", "c", "c"]
    for results in (model(x), model.run(None, {"x": x})):
        for actual, wanted in zip(results, [x.clip(0), x.clip(0), -x, x, x, 7, 7], strict=True):
            np.testing.assert_array_equal(actual, wanted)
            actual[...] = np.nan
    np.testing.assert_array_equal(model.run(["y_1"], {"x": x})[0], -x)
    assert np.isfinite(x).all()


def test_an_initializer_may_be_fed():
    graph = """(float[1, 1, 1, 2] x, float[1, 1, 1, 1] w, float[1] b) => (y)
        <float[1, 1, 1, 1] w = {3}, float[1] b = {1}> { n = Neg (b) y = Conv (x, w, n) }"""
    x, w = X.reshape(1, 1, 1, 2), np.ones((1, 1, 1, 1))
    for model in (load(graph), pickle.loads(pickle.dumps(load(graph)))):
        assert [port.name for port in model.get_inputs()] == ["x"]
        assert model.run(None, {"x": x, "b": [5]})[0].ravel().tolist() == [-11, 7]
        assert model({"x": x, "w": w}).ravel().tolist() == [-3, 3]
        assert model({"x": x, "w": 2 * w}).ravel().tolist() == [-5, 7]
        assert model(x).ravel().tolist() == [-7, 11]
        assert model.plan({"x": x.shape, "w": w}).output_shape == x.shape
        with pytest.raises(rb.GeometryError, match="keys"):
            model({"x": x, "n": [5]})


def test_what_nothing_reads_is_not_refused():
    graph = """(float[1, 1, 2] x) => (y) <string[1] note = {"unused"}> {
        y, places = MaxPool <kernel_shape = [2]> (x) dead = Neg (places) }"""
    assert load(graph)(X[None, None]).tolist() == [[[4]]]


def test_an_old_batch_norm_with_five_outputs_is_in_training():
    graph = """(float[2, 1] x) => (y) <float[1] one = {1}> {
        y, a, b, c, d = BatchNormalization (x, one, one, one, one) }"""
    np.testing.assert_allclose(load(graph, opset=11)(X[:, None]), [[0], [2]], atol=1e-5)


@pytest.mark.parametrize(
    ("texts", "error", "cause"),
    [
        (nested(150), rb.CapacityError, "depth, 100"),
        ([unary("y = own.F (x, x)"), LEAKY], rb.FormatError, "too many inputs"),
        ([unary("y = Elu <alpha: float = @a> (x)")], rb.FormatError, "outside a function"),
        ([unary("y = Neg (z) z = Neg (y)")], rb.FormatError, "no earlier node"),
        ([unary("y = Neg (x) y = Abs (x)")], rb.FormatError, "defined twice"),
        (
            [unary("on = Constant <value = bool {1}> () y = Dropout (x, , on)")],
            rb.UnsupportedError,
            "training mode",
        ),
        ([unary("z = Neg (x)")], rb.FormatError, "no node makes"),
        ([unary("y = Conv <strides = [0]> (x, x)")], rb.FormatError, "at least 1"),
        ([unary("y = DepthToSpace <blocksize = 0> (x)")], rb.FormatError, "at least 1"),
        ([unary("y = Transpose <perm = [0, 0]> (x)")], rb.FormatError, "not an order"),
    ],
)
def test_errors_are_one_line_that_names_the_file(texts, error, cause, tmp_path):
    path = tmp_path / "odd.onnx"
    path.write_bytes(parsed(*texts).SerializeToString())
    with pytest.raises(error, match=rf"^'.*odd\.onnx': .*{cause}.*\Z"):
        rb.load(path)


def test_a_model_and_its_data_linked_into_one_folder(tmp_path):
    draft = Draft()
    y = draft("Conv", draft.input(noise(1, 4, 5, 5)), noise(16, 4, 3, 3))
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    model, data = snapshot / "model.onnx", snapshot / "data"
    onnx.save(draft.proto(y), model, save_as_external_data=True, location="data")
    for link, blob in ((model, "1a"), (data, "2b")):
        link.rename(blobs / blob)
        link.symlink_to(f"../blobs/{blob}")
    np.testing.assert_allclose(rb.load(model)(draft.feed), draft.values[y], atol=1e-4)

    proto = onnx.load(model, load_external_data=False)
    (tmp_path / "elsewhere").write_bytes(data.read_bytes())
    (snapshot / "stray").symlink_to("../elsewhere")
    for location in ("../blobs/2b", "stray"):
        proto.graph.initializer[0].external_data[0].value = location
        model.write_bytes(proto.SerializeToString())
        with pytest.raises(rb.FormatError, match="outside the model's folder"):
            rb.load(model)


@pytest.mark.parametrize("shared", [["data"], ["model.onnx"], ["data", "model.onnx"]])
def test_a_model_in_the_shared_store_of_the_hugging_face_cache(shared, tmp_path):
    draft = Draft()
    y = draft("Conv", draft.input(noise(1, 4, 5, 5)), noise(16, 4, 3, 3))
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0"
    for folder in blobs, snapshot, tmp_path / "blobs/da", tmp_path / "blobs/mo":
        folder.mkdir(parents=True)
    (tmp_path / "blobs/.huggingface-shared-blobs").touch()
    onnx.save(draft.proto(y), blobs / "model.onnx", save_as_external_data=True, location="data")
    for name in "data", "model.onnx":
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    for name in shared:
        (blobs / name).rename(tmp_path / f"blobs/{name[:2]}/{name}")
        (blobs / name).symlink_to(f"../../blobs/{name[:2]}/{name}")
    result = rb.load(snapshot / "model.onnx")(draft.feed)
    np.testing.assert_allclose(result, draft.values[y], atol=1e-4)

    (blobs / "data").resolve().rename(tmp_path / "token")
    (blobs / "data").unlink(missing_ok=True)
    (blobs / "data").symlink_to("../../token")
    with pytest.raises(rb.FormatError, match="outside the model's folder"):
        rb.load(snapshot / "model.onnx")
