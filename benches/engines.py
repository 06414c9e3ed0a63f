"""Each engine as a function from a float32 NCHW array to a new one, with its weights prepared."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from contest import Engine, Runner
from workloads import POOL, Case


def rowband_model(case: Case) -> Any:
    import rowband as rb

    return rb.Pipeline(
        rb.MaxPool2d(2)
        if c is POOL
        else rb.Conv2d(
            *c.parameters(seed), c.stride, c.padding, c.dilation, c.groups,
            activation="relu" if c.relu else None,
        )
        for seed, c in enumerate(case.layers)
    )  # fmt: skip


def rowband(case: Case, threads: int, precision: str = "float32") -> Runner:
    model = rowband_model(case)
    return lambda x: model(x, threads, precision=precision)


def rowband_one_shot(case: Case, threads: int) -> Runner:
    """`conv2d`, which checks and reorders the weights on every call."""
    import rowband as rb

    (c,) = case.layers
    arguments = *c.parameters(0), c.stride, c.padding, c.dilation, c.groups
    return lambda x: rb.conv2d(
        x, *arguments, activation="relu" if c.relu else None, threads=threads
    )


def _torch(case: Case, threads: int, channels_last: bool) -> Runner:
    import torch
    from torch.nn import functional

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensors = {}
    for seed, c in enumerate(case.layers):
        if c is not POOL:
            weight, bias = map(torch.from_numpy, c.parameters(seed))
            tensors[seed] = weight.contiguous(memory_format=layout), bias

    def run(x: Any) -> Any:
        y = torch.from_numpy(x).contiguous(memory_format=layout)
        for seed, c in enumerate(case.layers):
            if c is POOL:
                y = functional.max_pool2d(y, 2)
                continue
            y = functional.conv2d(y, *tensors[seed], c.stride, c.padding, c.dilation, c.groups)
            if c.relu:
                y.relu_()
        return y.contiguous().numpy()

    return run


def onnx_bytes(
    nodes: list[Any], inputs: Mapping[str, Any], outputs: Mapping[str, Any], weights: dict[str, Any]
) -> bytes:
    """`inputs` and `outputs` hold shapes."""
    from onnx import TensorProto, helper, numpy_helper

    sources, results = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, side[name]) for name in side]
        for side in (inputs, outputs)
    )
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "case", sources, results, constants)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def case_onnx(case: Case) -> bytes:
    from onnx import helper

    nodes, weights = [], {}

    def add(kind: str, *more_inputs: str, **attributes: Any) -> None:
        inputs = [f"t{len(nodes)}", *more_inputs]
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes) + 1}"], **attributes))

    for seed, c in enumerate(case.layers):
        if c is POOL:
            add("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
            continue
        names = f"weight{seed}", f"bias{seed}"
        weights.update(zip(names, c.parameters(seed), strict=True))
        add(
            "Conv", *names, kernel_shape=[c.size] * 2, strides=[c.stride] * 2,
            pads=[c.padding] * 4, dilations=[c.dilation] * 2, group=c.groups,
        )  # fmt: skip
        if c.relu:
            add("Relu")
    return onnx_bytes(nodes, {"t0": case.shape}, {f"t{len(nodes)}": [None] * 4}, weights)


def onnxruntime_session(model: bytes | str, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3  # a warning at each call would slow it
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime(case: Case, threads: int) -> Runner:
    session = onnxruntime_session(case_onnx(case), threads)
    return lambda x: session.run(None, {"t0": x})[0]


def openvino_request(
    model: bytes | str, threads: int, shapes: Any = None, float32: bool = True
) -> Any:
    """`shapes` fixes the sizes that the model leaves open. Its default may be bfloat16."""
    import openvino as ov

    core = ov.Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    graph = core.read_model(model)
    if shapes:
        graph.reshape(shapes)
    return core.compile_model(graph, "CPU", settings).create_infer_request()


def openvino(case: Case, threads: int) -> Runner:
    request = openvino_request(case_onnx(case), threads)
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def mnn_runner(model: bytes | str, threads: int, shapes: Mapping[str, Any]) -> Runner:
    """From a dict of inputs to the first output. `MNN.tools` would send telemetry, so the model
    goes to the converter's compiled module, in a process of its own."""
    import MNN
    import onnx

    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
    with tempfile.TemporaryDirectory() as folder:
        source, made = f"{folder}/model.onnx", f"{folder}/model.mnn"
        onnx.save(proto, source)
        convert = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv[1:])"]
        arguments = ["mnnconvert", "-f", "ONNX", "--modelFile", source, "--MNNModel", made]
        subprocess.run(convert + arguments, capture_output=True, cwd=folder, check=False)
        if not os.path.exists(made):
            raise RuntimeError("MNN could not convert the case")
        interpreter = MNN.Interpreter(made)
    session = interpreter.createSession({"backend": "CPU", "numThread": threads})
    inputs = {name: interpreter.getSessionInput(session, name) for name in shapes}
    for name, shape in shapes.items():
        interpreter.resizeTensor(inputs[name], tuple(shape))
    interpreter.resizeSession(session)
    output = interpreter.getSessionOutput(session, proto.graph.output[0].name)
    plain, floats = MNN.Tensor_DimensionType_Caffe, MNN.Halide_Type_Float
    result = MNN.Tensor(output.getShape(), floats, plain)

    def run(feed: Mapping[str, Any]) -> Any:
        for name, x in feed.items():
            kind, x = (floats, x) if x.dtype.kind == "f" else (MNN.Halide_Type_Int, x.astype("i4"))
            inputs[name].copyFrom(MNN.Tensor(x.shape, kind, x, plain))
        if interpreter.runSession(session):
            raise RuntimeError("MNN could not run the case")
        output.copyToHostTensor(result)
        return result.getNumpyData()

    return run


def mnn(case: Case, threads: int) -> Runner:
    run = mnn_runner(case_onnx(case), threads, {"t0": case.shape})
    return lambda x: run({"t0": x})


def ncnn(case: Case, threads: int) -> Runner:
    import ncnn as library

    _, channels, height, width = case.shape
    lines, blobs = [f"Input t0 0 1 t0 0={width} 1={height} 2={channels}"], []
    for seed, c in enumerate(case.layers):
        wiring = f"layer{seed} 1 1 t{seed} t{seed + 1}"
        if c is POOL:
            lines.append(f"Pooling {wiring} 0=0 1=2 2=2 5=1")
            continue
        weight, bias = c.parameters(seed)
        kind, groups = (
            ("ConvolutionDepthWise", f" 7={c.groups}") if c.groups > 1 else ("Convolution", "")
        )
        lines.append(
            f"{kind} {wiring} 0={c.outputs} 1={c.size} 2={c.dilation} 3={c.stride} 4={c.padding} "
            f"5=1 6={weight.size}{groups} 9={int(c.relu)}"
        )
        blobs += [bytes(4), weight.tobytes(), bias.tobytes()]
    net = library.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "bf16_packed"):
        if hasattr(net.opt, f"use_{option}"):
            setattr(net.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "param").write_text(
            f"7767517\n{len(lines)} {len(lines)}\n" + "\n".join(lines) + "\n"
        )
        Path(folder, "bin").write_bytes(b"".join(blobs))
        if net.load_param(f"{folder}/param") or net.load_model(f"{folder}/bin"):
            raise RuntimeError("ncnn could not load the case")

    def run_one(image: Any) -> Any:
        # A Mat's planes start on 16 bytes, so it can share only arrays whose planes do.
        mat = library.Mat(image)
        with net.create_extractor() as extractor:
            extractor.input("t0", mat.clone() if height * width % 4 else mat)
            return np.asarray(extractor.extract(f"t{len(case.layers)}")[1])

    return lambda x: run_one(x[0])[None] if len(x) == 1 else np.stack([run_one(i) for i in x])


def _scipy(case: Case, _threads: int, function: str) -> Runner:
    from scipy import signal

    weight, bias = case.layers[0].parameters(0)
    kernel, convolve = weight[0, 0, ::-1, ::-1].copy(), getattr(signal, function)
    return lambda x: (convolve(x[0, 0], kernel, "same") + bias)[None, None]


PEERS: dict[str, Engine] = {
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "torch": functools.partial(_torch, channels_last=False),
    "torch nhwc": functools.partial(_torch, channels_last=True),
    "ncnn": ncnn,
    "mnn": mnn,
}
SCIPY: dict[str, Engine] = {
    function: functools.partial(_scipy, function=function)
    for function in ("convolve2d", "fftconvolve", "oaconvolve")
}
