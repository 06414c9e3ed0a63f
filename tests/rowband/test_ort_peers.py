"""Against ONNX Runtime: old opsets, detectors, cells, and its optimised and quantised files."""

import numpy as np
import onnx
import pytest
from drafting import Draft
from scaffold import noise, run_python

import rowband.ort

pytestmark = pytest.mark.peers
RANDOM = np.random.default_rng(0)
X = noise(2, 4, 9, 11)


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    module = pytest.importorskip("onnxruntime")
    module.set_default_logger_severity(3)
    return module


def both(peer, model, feed):
    return [each.InferenceSession(model).run(None, feed) for each in (rowband.ort, peer)]


def compare(peer, opset, op, inputs, outputs=1, domain="", tolerance=2e-5, **attributes):
    draft = Draft(opset)
    given = [draft.input(inputs[0]), *inputs[1:]]
    proto = draft.proto(*draft.known(op, given, [None] * outputs, **attributes))
    proto.graph.node[0].domain = domain
    proto.opset_import.add(domain="com.microsoft", version=1)
    for ours, theirs in zip(*both(peer, proto.SerializeToString(), draft.feed), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


CASES = [
    (7, "Upsample", [X], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    (9, "Upsample", [X, [1, 1, 2.5, 3]], {"mode": "linear"}),
    (10, "Resize", [X, [1, 1, 0.6, 1.7]], {}),
    (10, "Resize", [X, [1, 1, 0.6, 1.7]], {"mode": "linear"}),
    (7, "Clip", [X], {"min": -0.5}),
    (7, "Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "value": 2.0}),
    (9, "Slice", [X], {"starts": [1, -4], "ends": [100, -1], "axes": [3, 2]}),
    (9, "TopK", [X], {"k": 3, "outputs": 2}),
    (10, "TopK", [X, [2]], {"axis": 1, "outputs": 2}),
    (7, "DepthToSpace", [X], {"blocksize": 2}),
    (7, "Softmax", [X], {}),
    (7, "Dropout", [X], {"ratio": 0.3}),
    (7, "BatchNormalization", [X, *abs(noise(4, 4))], {}),
    (7, "AveragePool", [X], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    (9, "Scatter", [X, RANDOM.integers(0, 4, (2, 1, 9, 11)), noise(2, 1, 9, 11)], {"axis": 1}),
    (18, "MaxPool", [X.round()], {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1,
        "pads": [1, 0, 1, 1], "dilations": [2, 1], "outputs": 2}),
    (18, "LpPool", [X], {"kernel_shape": [2, 3], "strides": [2, 3], "ceil_mode": 1, "p": 3}),
    (18, "GlobalLpPool", [X], {}),
    (18, "OneHot", [np.int64([[0, -1], [7, 2]]), 4, np.float32([2, 5])], {"axis": 1}),
    (18, "Compress", [X, X[0, 0, 0] > 0], {"axis": -1}),
    (18, "Unique", [X[0, :, :, :2].round() // 2], {"axis": 1, "sorted": 0, "outputs": 4}),
    (18, "Col2Im", [noise(2, 12, 20), [7, 6], [3, 2]], {"strides": [2, 1], "pads": [1, 0, 1, 0]}),
    (17, "DFT", [noise(2, 9, 3, 1), 12], {"onesided": 1}),
    (20, "DFT", [noise(2, 9, 6, 2), "", 1], {"inverse": 1}),
    (19, "DeformConv", [X, noise(6, 2, 3, 2), 2 * noise(2, 24, 5, 9), noise(6), noise(2, 12, 5, 9)],
        {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2],
        "pads": [1, 0, 1, 0]}),
]  # fmt: skip


@pytest.mark.parametrize(("opset", "op", "inputs", "attributes"), CASES)
def test_operators(peer, opset, op, inputs, attributes):
    compare(peer, opset, op, inputs, **attributes)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions(peer, mode, ratio, opset):
    corners = RANDOM.uniform(-8, 20, (30, 2))
    regions = np.hstack([corners, corners + RANDOM.uniform(0.1, 25, (30, 2))])
    sizes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    compare(peer, opset, "RoiAlign", [X, regions, RANDOM.integers(0, 2, 30)], mode=mode, **sizes)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", [[[5], [0.3], [0.5]], [[2**62], [0.1]], [[3], [0.5], [9.0]], []])
def test_suppression(peer, limits, centred):
    boxes, scores = RANDOM.random((2, 200, 4), np.float32), noise(2, 3, 200).round(1)
    compare(peer, 11, "NonMaxSuppression", [boxes, scores, *limits], center_point_box=centred)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "activations", "attributes"),
    [
        ("LSTM", ["HardSigmoid", "Tanh", "Tanh"], {}),
        ("LSTM", ["Sigmoid", "Relu", "Softsign"], {"clip": 0.7}),
        ("LSTM", ["Sigmoid", "Tanh", "Tanh"], {"input_forget": 1}),
        ("GRU", ["HardSigmoid", "LeakyRelu"], {"activation_alpha": [0.3, 0.1, 0.25, 0.2]}),
        ("GRU", ["Sigmoid", "Elu"], {"linear_before_reset": 1}),
        ("RNN", ["Sigmoid"], {}),
    ],
)
def test_other_cells(peer, op, activations, attributes, direction):
    ways, rows = 1 + (direction == "bidirectional"), {"LSTM": 20, "GRU": 15, "RNN": 5}[op]
    weights = (noise(ways, *shape) / 2 for shape in ((rows, 4), (rows, 5), (2 * rows,)))
    inputs = [noise(6, 3, 4), *weights, np.int32([6, 2, 4]), noise(ways, 3, 5)]
    inputs += [-noise(ways, 3, 5), noise(ways, 15)] * (op == "LSTM")
    attributes = attributes | {"activations": activations * ways, "direction": direction}
    compare(peer, 14, op, inputs, 2 + (op == "LSTM"), hidden_size=5, **attributes)


@pytest.mark.parametrize("mask", ["", np.int32([5, 2]), np.int32([[1, 0, 1, 1, 0], [1] * 5])])
def test_fused_attention(peer, mask):
    inputs = [noise(2, 5, 8), noise(8, 24) / 3, noise(24), mask]
    compare(peer, 17, "Attention", inputs, domain="com.microsoft", num_heads=2)


def test_fused_embedding(peer):
    tokens, kinds = (RANDOM.integers(0, n, (2, 5), np.int32) for n in (9, 2))
    tables = noise(9, 8), noise(7, 8), noise(2, 8), *noise(2, 8)
    inputs = [tokens, kinds, *tables, np.int32([[1, 1, 0, 0, 0], [1] * 5])]
    compare(peer, 17, "EmbedLayerNormalization", inputs, 2, "com.microsoft")


def network():
    """Something of each kind that the optimiser fuses and the quantiser replaces."""
    draft, same = Draft(17), {"pads": [1] * 4}
    x = draft.input(noise(1, 4, 12, 12))
    a = draft("Relu", draft("Conv", x, noise(8, 4, 3, 3) / 6, noise(8), **same))
    b = draft("LeakyRelu", draft("Conv", a, noise(8, 1, 3, 3) / 3, group=8, **same), alpha=0.2)
    c = draft("Clip", draft("Conv", draft("Add", a, b), noise(8, 8, 1, 1) / 3), 0.0, 6.0)
    y = draft("Concat", draft("Mul", c, draft("Sigmoid", c)), b, axis=1)
    y = draft("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    y = draft("AveragePool", y, kernel_shape=[3, 3])
    rows = draft("Transpose", draft("Reshape", y, [1, 16, 16]), perm=[0, 2, 1])
    z = draft("Add", draft("MatMul", rows, noise(16, 16) / 4), noise(16))
    gate = draft("Add", draft("Erf", draft("Div", z, 1.4142135)), 1.0)
    z = draft("Add", draft("Mul", draft("Mul", z, gate), 0.5), rows)
    z = draft("LayerNormalization", z, *noise(2, 16))
    z = draft("Div", draft("MatMul", z, draft("Transpose", z, perm=[0, 2, 1])), 4.0)
    pooled = draft("Flatten", draft("GlobalAveragePool", y))
    scores = draft("Tanh", draft("Gemm", pooled, noise(5, 16) / 4, noise(5), transB=1))
    proto = draft.proto(z, draft("Softmax", scores))
    return onnx.shape_inference.infer_shapes(proto), draft.feed


def operators_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_an_optimised_file(peer, tmp_path):
    (proto, feed), options, path = network(), peer.SessionOptions(), str(tmp_path / "fused.onnx")
    options.graph_optimization_level = peer.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path
    peer.InferenceSession(proto.SerializeToString(), options)
    assert operators_in(path) >= {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"}
    for ours, theirs in zip(*both(peer, path, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("form", "signed", "sign"),
    [
        ("QDQ", False, "DequantizeLinear"),
        ("QDQ", True, "DequantizeLinear"),
        ("QOperator", False, "QLinearAdd"),
        ("dynamic", False, "ConvInteger"),
    ],
)
def test_a_quantised_file(peer, tmp_path, form, signed, sign, per_channel):
    from onnxruntime import quantization as tool

    (proto, feed), path = network(), str(tmp_path / "quantised.onnx")
    # Without VNNI, ONNX Runtime's own sums saturate unless the weights have 7 bits.
    options = {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        tool.quantize_dynamic(proto, path, weight_type=tool.QuantType.QUInt8, **options)
    else:
        reader = type("Reader", (), {"get_next": lambda _, left=[None, feed]: left.pop()})()
        options["activation_type"] = tool.QuantType.QInt8 if signed else tool.QuantType.QUInt8
        tool.quantize_static(proto, path, reader, tool.QuantFormat[form], **options)
    assert sign in operators_in(path)
    for ours, theirs in zip(*both(peer, path, feed), strict=True):
        # One value that rounds the other way moves a few after it by a step.
        assert abs(ours - theirs).mean() < max(1e-3 * np.ptp(theirs), 2 / 255 / theirs.size)


@pytest.mark.parametrize("columns", [(), (24,)])
def test_a_quantised_lstm(peer, columns):
    w, r = (RANDOM.integers(-60, 60, (2, depth, 24), np.int8) for depth in (4, 6))
    grid = RANDOM.uniform(0.005, 0.01, (2, *columns)), np.zeros((2, *columns), np.int8)
    inputs = [noise(5, 1, 4), w, r, noise(2, 48), "", "", "", "", *grid, *grid]
    attributes = {"hidden_size": 6, "direction": "bidirectional"}
    compare(peer, 14, "DynamicQuantizeLSTM", inputs, 3, "com.microsoft", **attributes)


@pytest.mark.usefixtures("peer")
def test_its_own_tools_run_after_install(tmp_path):
    draft = Draft()
    onnx.save(draft.proto(draft("Conv", draft.input(X), noise(8, 4, 3, 3))), tmp_path / "a.onnx")
    code = f"""
        import os, sys, numpy as np, rowband.ort
        os.chdir({str(tmp_path)!r})
        rowband.ort.install()
        from onnxruntime import InferenceSession, quantization
        from onnxruntime.quantization.quant_utils import QuantType
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        assert quantization.QuantType is QuantType
        session = InferenceSession("a.onnx")
        feed = {{session.get_inputs()[0].name: np.random.default_rng(0).random({X.shape}, "f")}}
        class Reader:
            get_next = [None, feed].pop
        quantization.quant_pre_process("a.onnx", "b.onnx", skip_symbolic_shape=True)
        quantization.quantize_static("b.onnx", "c.onnx", Reader())
        (exact,), (near,) = session.run(None, feed), InferenceSession("c.onnx").run(None, feed)
        print(abs(exact - near).max() / abs(exact).max())
    """
    assert 0 < float(run_python(code, prelude="")) < 0.03
