"""Race 8-bit models, from ONNX Runtime's quantiser, against the peers' own 8-bit paths."""

import os
import sys
from importlib.metadata import distribution
from pathlib import Path

from contest import Target, parse_options, race_group
from models import FIELD, Case

TARGET = Target(1.0, 0.7)
# A sum that rounds the other way is passed on, and AVX2's byte products saturate in the peers.
TOLERANCE = 0.3


def find_cases() -> dict[str, Case]:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
    from zoo import exported, quantised

    def case(name: str, form: str, side: int) -> Case:
        shape = 1, 3, side, side
        return Case(str(quantised(exported(name), form, shape)), {"x": shape})

    recogniser = distribution("ddddocr").locate_file("ddddocr/common_old.onnx")
    return {
        "ResNet-50, QDQ": case("resnet50", "QDQ", 224),
        "ResNet-50, QOperator": case("resnet50", "QOperator", 224),
        "U-Net 256x256, QDQ": case("unet", "QDQ", 256),
        "ddddocr 64x192": Case(os.fspath(recogniser), {"input1": (1, 1, 64, 192)}),
    }


def main() -> None:
    options = parse_options(__doc__, ["quantised"])
    race_group("quantised", find_cases(), FIELD, TARGET, options, tolerance=TOLERANCE)


if __name__ == "__main__":
    main()
