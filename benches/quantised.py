"""Race 8-bit models, from ONNX Runtime's quantiser, against the peers' own 8-bit paths."""

import os
import sys
from importlib.metadata import distribution
from pathlib import Path

from contest import Target, parse_options, race_group
from models import FIELD, Case, texts

TARGETS = {"quantised": Target(1.3, 1.0), "dynamic": Target(1.2, 1.0)}
# A sum that rounds the other way is passed on, and AVX2's byte products saturate in the peers.
TOLERANCE = 0.3


def find_cases() -> dict[str, dict[str, Case]]:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
    from zoo import dynamically_quantised, exported, quantised

    def static(name: str, form: str, side: int) -> Case:
        shape = 1, 3, side, side
        return Case(str(quantised(exported(name), form, shape)), {"x": shape})

    def dynamic(name: str, *shape: int) -> Case:
        return Case(str(dynamically_quantised(exported(name))), {"x": (1, *shape)})

    recogniser = os.fspath(distribution("ddddocr").locate_file("ddddocr/common_old.onnx"))
    return {
        "quantised": {
            "ResNet-50, QDQ": static("resnet50", "QDQ", 224),
            "ResNet-50, QOperator": static("resnet50", "QOperator", 224),
            "MobileNetV2, QDQ": static("mobilenet", "QDQ", 224),
            "U-Net 256x256, QDQ": static("unet", "QDQ", 256),
            "ddddocr 64x192": Case(recogniser, {"input1": (1, 1, 64, 192)}),
        },
        "dynamic": {
            "MiniLM, 16 tokens": texts("model_quantized", 1, 16),
            "MiniLM, 3 texts of 100": texts("model_quantized", 3, 100),
            "ViT-S 224x224": dynamic("vit", 3, 224, 224),
            "Whisper tiny's encoder": dynamic("whisper", 80, 3000),
            "2 LSTMs of 128, 300 steps": dynamic("lstm 128", 300, 64),
            "2 biLSTMs of 512, 100 steps": dynamic("lstm 512", 100, 80),
        },
    }


def main() -> None:
    options, cases = parse_options(__doc__, list(TARGETS)), find_cases()
    for group in options.groups:
        race_group(group, cases[group], FIELD, TARGETS[group], options, tolerance=TOLERANCE)


if __name__ == "__main__":
    main()
