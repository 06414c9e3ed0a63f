"""Race whole ONNX models against ONNX Runtime, OpenVINO and MNN, and check memory and load time."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import engines
import numpy as np
from contest import Runner, Target, parse_options, race_group
from measuring import peak_growth_bytes, print_heading, print_row, verdict

import rowband as rb
from rowband.machine.sizes import format_bytes

TARGETS = {
    "models": Target(1.5, 1.0),
    "other models": None,
    "light": Target(1.45, 1.15),
    "transformers": Target(1.2, 1.05),
    "segmentation": Target(2.0, 1.3),
    "attention": Target(1.5, 1.1),
}
SRVGG_LIMIT_BYTES = 64 << 20
LOAD_SECONDS = 2.0


class Case(NamedTuple):
    path: str
    shapes: dict[str, tuple[int, ...]]

    def input(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        whole = {"sr": (16000, 16001), "input_ids": (1000, 20000)}
        whole |= {"attention_mask": (1, 2), "token_type_ids": (0, 1)}
        return {
            name: np.asarray(rng.integers(*whole[name], shape))
            if name in whole
            else rng.standard_normal(shape, np.float32)
            for name, shape in self.shapes.items()
        }


def texts(file: str, count: int, tokens: int) -> Case:
    from huggingface_hub import hf_hub_download

    shapes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (count, tokens))
    return Case(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), shapes)


def rowband(case: Case, threads: int, precision: str = "float32") -> Runner:
    model = rb.load(case.path)
    return lambda feed: model.run(None, feed, threads=threads, precision=precision)[0]


def onnxruntime(case: Case, threads: int) -> Runner:
    session = engines.onnxruntime_session(case.path, threads)
    return lambda feed: session.run(None, feed)[0]


def openvino(case: Case, threads: int, float32: bool = True) -> Runner:
    """It is told the sizes, which makes it faster."""
    shapes = {name: list(shape) for name, shape in case.shapes.items() if shape}
    request = engines.openvino_request(case.path, threads, shapes, float32)
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def mnn(case: Case, threads: int) -> Runner:
    return engines.mnn_runner(case.path, threads, case.shapes)


FIELD = {"rowband": rowband, "onnxruntime": onnxruntime, "openvino": openvino, "mnn": mnn}


def find_cases() -> dict[str, dict[str, Case]]:
    """The zoo imports torch, which the contestants' processes must not."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
    import architectures
    from zoo import exported, published

    def image(path: Path, *shape: int) -> Case:
        return Case(str(path), {"x": (1, *shape)})

    def built(names: Iterable[str], side: int) -> dict[str, Case]:
        return {name: image(architectures.exported(name), 3, side, side) for name in names}

    gated = "NAFNet", "Restormer", "SwinIR", "SCUNet", "OmniSR", "DAT", "HAT"
    chunk = {"input": (1, 576), "state": (2, 1, 128), "sr": ()}
    return {
        "models": {
            "ResNet-18 224x224": image(exported("resnet18"), 3, 224, 224),
            "ResNet-50 224x224": image(exported("resnet50"), 3, 224, 224),
            "SRVGG 270x480": image(exported("srvgg"), 3, 270, 480),
            "U-Net 256x256": image(exported("unet"), 3, 256, 256),
            "CRNN 32x256": image(exported("crnn"), 1, 32, 256),
            "PP-OCR detection 640x640": image(published("ocr detection"), 3, 640, 640),
            "Silero VAD chunk": Case(str(published("silero")), chunk),
        },
        "other models": {
            "bilinear U-Net 200x300": image(exported("bilinear unet"), 3, 200, 300),
            "PP-OCR recognition 48x320": image(published("ocr recognition"), 3, 48, 320),
            "PP-OCR classifier 48x192": image(published("ocr classifier"), 3, 48, 192),
        },
        "light": {
            "MobileNetV2": image(exported("mobilenet"), 3, 224, 224),
            **built(architectures.CLASSIFIERS, 224),
            "EfficientNet-B0": image(exported("efficientnet"), 3, 224, 224),
            "DenseNet-121": image(exported("densenet"), 3, 224, 224),
            "YOLOv5n 640x640": image(exported("yolo"), 3, 640, 640),
            "PP-OCRv4 detection 640x640": image(published("ocr v4 detection"), 3, 640, 640),
            "PP-OCRv4 recognition 48x320": image(published("ocr v4 recognition"), 3, 48, 320),
        },
        "transformers": {
            "MiniLM, 16 tokens": texts("model", 1, 16),
            "MiniLM, 3 texts of 100": texts("model", 3, 100),
            "ViT-S 224x224": image(exported("vit"), 3, 224, 224),
            "Whisper tiny's encoder": image(exported("whisper"), 80, 3000),
        },
        "segmentation": built(architectures.SEGMENTATION, 384),
        "attention": built(gated, 128),
    }


def check_limits(resnet: Case, srvgg: Case) -> None:
    print_heading("Loading and memory", ["check", "measured", "target"])
    start = time.perf_counter()
    rb.load(resnet.path).plan(resnet.shapes)
    seconds = time.perf_counter() - start
    target = f"{LOAD_SECONDS:.0f} s: {verdict(seconds < LOAD_SECONDS)}"
    print_row(["load and plan ResNet-50", f"{seconds:.2f} s", target])

    model, x = rb.load(srvgg.path), np.ones((1, 3, 720, 1280), np.float32)
    plan = model.plan(x.shape, memory_limit=SRVGG_LIMIT_BYTES)
    out = np.ones(plan.output_shape, np.float32)
    growth = peak_growth_bytes(lambda: model(x, memory_limit=SRVGG_LIMIT_BYTES, out=out))
    # A first call also reorders the weights, which are not workspace.
    rows = {
        "planned workspace": plan.workspace_bytes,
        "resident growth": growth - plan.weight_bytes,
    }
    for name, size in rows.items():
        target = f"{format_bytes(SRVGG_LIMIT_BYTES)}: {verdict(size <= SRVGG_LIMIT_BYTES)}"
        print_row([f"SRVGG on 720p, {name}", format_bytes(size), target])


def main() -> None:
    options, cases = parse_options(__doc__, [*TARGETS, "limits"]), find_cases()
    for group in filter(cases.__contains__, options.groups):
        race_group(group, cases[group], FIELD, TARGETS[group], options)
    if "limits" in options.groups:
        check_limits(cases["models"]["ResNet-50 224x224"], cases["models"]["SRVGG 270x480"])


if __name__ == "__main__":
    main()
