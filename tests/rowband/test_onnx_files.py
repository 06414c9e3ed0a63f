"""Files that are damaged, too large or unsupported, external data and 16-bit weights."""

import re

import numpy as np
import onnx
import pytest
from drafting import Draft
from onnx import TensorProto, helper
from scaffold import noise, peak_growth, run_python

import rowband as rb

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def draft():
    draft = Draft()
    draft.x = draft.input(noise(1, 4, 9, 9))
    draft.y = draft("Conv", draft.x, noise(16, 4, 3, 3))
    return draft


def load(proto):
    return rb.load(proto.SerializeToString())


def test_paths_and_bytes(draft, tmp_path):
    data, path = draft.proto(draft.y).SerializeToString(), tmp_path / "model.json"
    path.write_bytes(data)
    for source in (path, str(path), bytearray(data), memoryview(data)):
        model = rb.load(source)
        assert isinstance(model, rb.Model)
        np.testing.assert_allclose(model(draft.feed), draft.values[draft.y], atol=1e-4)
    with pytest.raises(FileNotFoundError):
        rb.load(tmp_path / "other.onnx")
    with pytest.raises(TypeError, match="path or the bytes"):
        rb.load(7)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (POINTER, "Git LFS pointer"),
        (b"PK\x03\x04rest", "PyTorch checkpoint"),
        (b"<!DOCTYPE html>", "web page"),
        (b"just some text", "not an ONNX model"),
    ],
)
def test_other_files(data, cause):
    with pytest.raises(rb.FormatError, match=cause):
        rb.load(data)


def test_a_file_cut_anywhere(draft):
    data = draft.proto(draft.y).SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(rb.FormatError, match="truncated"):
            rb.load(data[:length])


DAMAGE = {
    rb.FormatError: r"truncated, corrupt|is corrupt|is defined twice|lacks a valid attribute"
    r"|no node makes the output|which no earlier node can make",
    rb.UnsupportedError: r"operator \S+:|with the attribute|tensors of type undefined",
    rb.GeometryError: r"more than the padded|cannot be reshaped|do not suit it"
    r"|depends on the values of",
}


def test_a_damaged_byte_gives_a_known_refusal_or_a_model():
    draft = Draft()
    y = draft("Conv", draft.input(noise(1, 1, 6, 6)), noise(2, 1, 1, 1), pads=[1] * 4)
    y = draft("Softmax", draft("Reshape", draft("MaxPool", y, kernel_shape=[2, 2]), [1, -1]))
    data, refused = draft.proto(y).SerializeToString(), 0
    for place in range(len(data)):
        for flip in (1, 0x84):
            try:
                model = rb.load(data[:place] + bytes([data[place] ^ flip]) + data[place + 1 :])
                model.plan({port.name: (1, 1, 6, 6) for port in model.get_inputs()})
            except rb.RowbandError as error:
                assert re.search(DAMAGE[type(error)], str(error)), (place, flip)
                refused += 1
    assert refused > len(data)


def test_one_error_lists_all_that_is_unsupported(draft):
    branch = helper.make_graph(
        [helper.make_node("ImageDecoder", [draft.y], ["inner"], "in branch")],
        "branch", [], [helper.make_empty_tensor_value_info("inner")],
    )  # fmt: skip
    draft.nodes += [
        helper.make_node("ImageDecoder", [draft.y], ["a"], "first\x1b[0m"),
        helper.make_node("Warp", [draft.y], ["b"], "custom", domain="example"),
        helper.make_node("Relu", [draft.y], ["c"], "odd relu", strength=2),
        helper.make_node("Pad", [draft.y, draft.y], ["d"], "odd pad", mode="mirror"),
        helper.make_node("Conv", [draft.y] * 2, ["v"], "film", kernel_shape=[2] * 4),
        helper.make_node("LSTM", [draft.y] * 3, ["g"], "cell", activations=["Mish"] * 3),
        helper.make_node("If", [draft.y], ["h"], then_branch=branch, else_branch=branch),
    ]
    with pytest.raises(rb.UnsupportedError) as refusal:
        draft.load("h")
    assert str(refusal.value).split("\n  ")[1:] == [
        "Conv in 4-D: film",
        "LSTM with activations=('Mish', 'Mish', 'Mish'): cell",
        "Pad with mode=mirror: odd pad",
        "Relu with the attribute strength: odd relu",
        "operator ImageDecoder: first\\x1b[0m, in branch, in branch",
        "operator example.Warp: custom",
    ]


@pytest.mark.parametrize(("opset", "cause"), [(5, "older than 7"), (999, "opset 999")])
def test_opsets_out_of_range(draft, opset, cause):
    draft.opset, draft.y = opset, draft("Add", draft.y, draft.y)
    with pytest.raises(rb.UnsupportedError, match=cause):
        draft.load(draft.y)


def test_a_cycle(draft):
    draft.nodes.append(helper.make_node("Relu", ["own"], ["own"]))
    with pytest.raises(rb.FormatError, match="no earlier node"):
        draft.load("own")


@pytest.fixture
def external(draft, tmp_path):
    path = tmp_path / "folder/model.onnx"
    path.parent.mkdir()
    onnx.save(draft.proto(draft.y), path, save_as_external_data=True, location="weights")
    return path


def test_external_data(draft, external):
    model = rb.load(external)
    with pytest.raises(rb.FormatError, match="pass the model's path"):
        rb.load(external.read_bytes())
    weights = external.with_name("weights")
    for data, cause in ((weights.read_bytes()[:-1], "truncated"), (POINTER, "Git LFS")):
        weights.write_bytes(data)
        with pytest.raises(rb.FormatError, match=cause):
            rb.load(external)
    weights.unlink()
    with pytest.raises(rb.FormatError, match=r"external data 'weights'.* is missing"):
        rb.load(external)
    np.testing.assert_allclose(model(draft.feed), draft.values[draft.y], atol=1e-4)


@pytest.mark.parametrize(
    "way", ["parent", "absolute", pytest.param("link", marks=pytest.mark.posix)]
)
def test_external_data_outside_the_folder(external, tmp_path, way):
    moved = external.with_name("weights").rename(tmp_path / "weights")
    if way == "link":
        external.with_name("link").symlink_to(moved)
    proto = onnx.load(external, load_external_data=False)
    location = {"parent": "../weights", "absolute": str(moved), "link": "link"}[way]
    proto.graph.initializer[0].external_data[0].value = location
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(rb.FormatError, match="outside the model's folder"):
        rb.load(external)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("element", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_narrow_floats_are_widened(element, raw):
    draft = Draft()
    y = draft("Mul", draft.input(np.float16([3, 60000])), np.float32([-1.5, 256]))
    proto = draft.proto(y)
    weight = proto.graph.initializer[0]
    bits = [0xBE00, 0x5C00] if element == TensorProto.FLOAT16 else [0xBFC0, 0x4380]
    weight.data_type, weight.raw_data = element, np.uint16(bits).tobytes()
    if not raw:
        weight.ClearField("raw_data")
        weight.int32_data.extend(bits)
    assert load(proto)(draft.feed).tolist() == [-4.5, 60000 * 256]


def test_local_functions_are_inlined():
    text = """<ir_version: 8, opset_import: ["" : 17, "own" : 1]>
        main (float[2] x) => (float[2] y) { y = own.Twice (x) }
        <domain: "own", opset_import: ["" : 17, "own" : 1]> Twice (a) => (b) { b = %s }"""
    assert load(onnx.parser.parse_model(text % "Add (a, a)"))([1, 2]).tolist() == [2, 4]
    with pytest.raises(rb.CapacityError, match="more nodes"):
        load(onnx.parser.parse_model(text % "own.Twice (a)"))


def test_limit_on_nodes(draft):
    proto = draft.proto(draft.y)
    proto.graph.node.extend([helper.make_node("Relu", [draft.x], ["y"])] * 100_000)
    with pytest.raises(rb.CapacityError, match="100,000"):
        load(proto)


def test_a_long_chain_needs_no_recursion(draft):
    y = draft.x
    for _ in range(1500):
        (y,) = draft.known("Floor", [y], [np.floor(draft.values[y])])
    draft.check(y)


@pytest.mark.parametrize("depth", [16, 17])
def test_limit_on_depth(draft, depth):
    ports = [helper.make_empty_tensor_value_info(draft.y)]
    graph = plain = helper.make_graph([], "plain", [], ports)
    for level in range(depth):
        node = helper.make_node("If", ["yes"], [f"y{level}"], then_branch=graph, else_branch=plain)
        graph = helper.make_graph(
            [node], "", [], [helper.make_empty_tensor_value_info(f"y{level}")]
        )
    draft.nodes += [helper.make_node("Constant", [], ["yes"], value_int=1), node]
    if depth == 16:
        assert draft.load("y15")(draft.feed).shape == draft.shape(draft.y)
    else:
        with pytest.raises(rb.CapacityError, match="depth, 16"):
            draft.load("y16")


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("ConstantOfShape", [[2**40, 2**40]]),
        ("Range", [0, 2**40, 1]),
        ("Tile", [[1.0, 2.0], [2**30]]),
        ("Pad", [[1.0], [0, 2**30]]),
        ("Add", [np.ones((30_000, 1)), np.ones(30_000)]),
    ],
)
def test_a_huge_constant_is_refused_before_it_is_built(op, inputs):
    draft = Draft()
    outputs = draft.known(op, inputs, [None])

    def attempt():
        with pytest.raises(rb.CapacityError, match="limit on folded constants"):
            draft.load(*outputs)

    assert peak_growth(attempt) < 64 << 20


def test_no_other_runtime_is_used_and_a_pickle_needs_no_onnx(draft, tmp_path):
    onnx.save(draft.proto(draft.y), tmp_path / "model.onnx")
    start, report = "import os, pickle, sys; os.chdir(sys.argv[1]);", ";print(*sys.modules)"
    save = "m = rb.load('model.onnx'); m(noise(4, 9, 9)); pickle.dump(m, open('m', 'wb'))"
    assert not {"torch", "onnxruntime"} & set(run_python(start + save + report, tmp_path).split())
    use = "pickle.load(open('m', 'rb'))(noise(4, 9, 9))"
    assert "onnx" not in run_python(start + use + report, tmp_path).split()
