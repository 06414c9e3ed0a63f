"""What a new input size costs, and a first result, at one thread against ONNX Runtime."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import engines
import numpy as np
from measuring import milliseconds, print_heading, print_row, verdict

import rowband as rb

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
from drafting import Draft
from zoo import exported, published

SIZES = 24
LOADS = 3
SIDES = {"small": (64, 200), "large": (200, 480)}
LINE_WIDTHS = {"small": (64, 320), "large": (840, 1600)}  # from 200 x 200 pixels
DEPTHS = 10, 30, 100, 300


class Case(NamedTuple):
    path: Callable[[], Path]
    multiple: int = 1  # of the sides that it takes
    height: int = 0  # if that is fixed

    def shapes(self, kind: str) -> list[tuple[int, ...]]:
        """All different, in a random order."""
        low, high = (LINE_WIDTHS if self.height else SIDES)[kind]
        sides = [side for side in range(low, high + 1) if side % self.multiple == 0]
        pairs = list(itertools.product([self.height] if self.height else sides, sides))
        order = np.random.default_rng(0).permutation(len(pairs))
        return [(1, 3, *pairs[place]) for place in order[: SIZES + 1]]


CASES = {
    "PP-OCRv4 detector": Case(partial(published, "ocr v4 detection"), 32),
    "PP-OCRv4 recogniser": Case(partial(published, "ocr v4 recognition"), height=48),
    "ResNet-50": Case(partial(exported, "resnet50")),
    "DenseNet-121": Case(partial(exported, "densenet")),
    "EfficientNet-B0": Case(partial(exported, "efficientnet")),
    "YOLOv5n": Case(partial(exported, "yolo"), 32),
    "U-Net with instance norms": Case(partial(exported, "instance norm unet")),
}


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def contestants(path: str) -> list[Callable[[], Callable[[np.ndarray], object]]]:
    def ours() -> Callable[[np.ndarray], object]:
        model = rb.load(path)
        return lambda x: model.run(None, {"x": x}, threads=1)

    def theirs() -> Callable[[np.ndarray], object]:
        session = engines.onnxruntime_session(path, 1)
        return lambda x: session.run(None, {"x": x})

    return [ours, theirs]


def image(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def stream(name: str, case: Case, kind: str) -> None:
    """After one first result. The engines take turns at each size, and the sums are compared."""
    first, *inputs = map(image, case.shapes(kind))
    ours, theirs = (load() for load in contestants(str(case.path())))
    ours(first), theirs(first)
    new, peer = np.sum([(seconds(ours, x), seconds(theirs, x)) for x in inputs], 0)
    # Warm, but with the other engine run in between as before, so that caches are as cold.
    passes = [[(seconds(ours, x), theirs(x))[0] for x in inputs] for _ in range(2)]
    warm = np.sum(passes[-1])
    met = peer >= new and (kind == "small" or new <= 1.25 * warm)
    times = (milliseconds(each / len(inputs)) for each in (new, warm, peer))
    print_row([name, *times, f"{peer / new:.2f}x", f"{new / warm - 1:+.0%}", verdict(met)])


def first_result(name: str, case: Case) -> None:
    x = image((1, 3, case.height or 224, 320 if case.height else 224))
    loads = contestants(str(case.path()))
    rounds = [[seconds(lambda load=load: load()(x)) for load in loads] for _ in range(LOADS)]
    ours, theirs = np.min(rounds, 0)
    ratio = f"{theirs / ours:.2f}x"
    print_row([name, milliseconds(ours), milliseconds(theirs), ratio, verdict(2 * theirs >= ours)])


def planning(depth: int) -> None:
    draft, shape = Draft(), (1, 16, 256, 256)
    y, ones = draft.input(image(shape)), np.ones(16, np.float32)
    for _ in range(depth):
        (y,) = draft.known("Conv", [y, image((16, 16, 3, 3))], [None], pads=[1] * 4)
        (y,) = draft.known("InstanceNormalization", [y, ones, ones], [None])
    taken = min(seconds(draft.load(y).plan, shape, 1) for _ in range(LOADS))
    print_row([depth, milliseconds(taken), milliseconds(taken / depth)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = [*SIDES, "first", "depth"]
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups)
    parser.add_argument("--only", default="", help="the models with this in their name")
    options = parser.parse_args()
    cases = {name: case for name, case in CASES.items() if options.only in name}
    for kind in filter(SIDES.__contains__, options.groups):
        times = ["new size (ms)", "warm (ms)", "ONNX Runtime (ms)"]
        print_heading(f"{kind} sizes", ["model", *times, "speed", "over warm", "target"])
        for name, case in cases.items():
            stream(name, case, kind)
    if "first" in options.groups:
        columns = ["model", "rowband (ms)", "ONNX Runtime (ms)", "speed", "target 0.5x"]
        print_heading("load and first result", columns)
        for name, case in cases.items():
            first_result(name, case)
    if "depth" in options.groups:
        print_heading("planning convolution and norm pairs", ["pairs", "ms", "ms for each"])
        for depth in DEPTHS:
            planning(depth)


if __name__ == "__main__":
    main()
