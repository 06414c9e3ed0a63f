"""What a start and a new input size cost, at one thread against ONNX Runtime.

Each engine has a process of its own for each model, and meets each size once and then again.
"""

import argparse
import itertools
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from measuring import milliseconds, print_heading, print_row, verdict

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))
import architectures  # noqa: E402
from drafting import Draft  # noqa: E402
from zoo import exported, published  # noqa: E402

Feed = dict[str, np.ndarray]

ENGINES = "rowband.ort", "onnxruntime"
SIZES = 24
DEPTHS = 10, 30, 100, 300


def images(multiple: int = 1, sides: range = range(64, 201), height: int = 0) -> list[Feed]:
    """All different, in a random order."""
    taken, random = [side for side in sides if side % multiple == 0], np.random.default_rng(0)
    pairs = random.permutation(list(itertools.product([height] if height else taken, taken)))
    return [{"x": random.random((1, 3, *pair), np.float32)} for pair in pairs[: SIZES + 1]]


def texts() -> list[Feed]:
    """One to three at a time, of 5 to 120 tokens."""
    random, feeds = np.random.default_rng(0), []
    for length in random.permutation(range(5, 121))[: 2 * SIZES + 1]:
        tokens = random.integers(1000, 20000, (random.integers(1, 4), length))
        flags = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        feeds.append({"input_ids": tokens, **flags})
    return feeds


def phonemes(count: int, lengths: range) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.integers(14, 60, (1, n)) for n in random.permutation(lengths)[: count + 1]]


def piper_sentences() -> list[Feed]:
    scales = np.array([0, 1, 0], np.float32)  # no noise, so that a sentence keeps its length
    return [
        {"input": each, "input_lengths": np.array([each.size]), "scales": scales}
        for each in phonemes(SIZES, range(30, 160))
    ]


def kokoro_sentences() -> list[Feed]:
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    rest = {"style": style, "speed": np.ones(1, np.float32)}
    return [{"input_ids": each, **rest} for each in phonemes(6, range(15, 60))]


class Case(NamedTuple):
    path: Callable[[], object]
    feeds: Callable[[], list[Feed]] = images
    is_float: bool = True


def hub(repository: str, name: str) -> Callable[[], object]:
    return partial(hf_hub_download, repository, name)


LARGE = range(200, 481)
CASES = {
    "MobileNetV2": Case(partial(exported, "mobilenet")),
    "MobileNetV3": Case(partial(architectures.exported, "MobileNetV3")),
    "EfficientNet-B0": Case(partial(exported, "efficientnet")),
    "ResNet-50": Case(partial(exported, "resnet50")),
    "DenseNet-121": Case(partial(exported, "densenet")),
    "PP-OCRv4 detector": Case(partial(published, "ocr v4 detection"), partial(images, 32)),
    "PP-OCRv4 detector, large": Case(
        partial(published, "ocr v4 detection"), partial(images, 32, LARGE)
    ),
    "PP-OCRv4 recogniser": Case(
        partial(published, "ocr v4 recognition"), partial(images, 1, range(64, 321), 48)
    ),
    "YOLOv5n": Case(partial(exported, "yolo"), partial(images, 32)),
    "YOLOv5n, large": Case(partial(exported, "yolo"), partial(images, 32, LARGE)),
    "U-Net with instance norms": Case(partial(exported, "instance norm unet")),
    "SwinIR": Case(partial(architectures.exported, "SwinIR"), partial(images, 8)),
    "MiniLM": Case(hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), texts),
    "MiniLM, int8": Case(hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), texts, False),
    "Piper": Case(
        hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        piper_sentences,
    ),
    "Kokoro": Case(hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), kokoro_sentences),
}


class Figures(NamedTuple):
    """Times are in seconds, and each is the least of its rounds."""

    first: float  # import, load and first result
    new: float  # the mean over the sizes
    again: float
    peak: int


def measured(case: Case, rounds: int, folder: str) -> list[Figures]:
    """Of each engine. They take turns, and Python's compiled modules are kept as pip keeps them."""
    inputs = Path(folder, "feeds.pickle")
    inputs.write_bytes(pickle.dumps(case.feeds()))
    environment = os.environ | {
        "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": "", "ORT_DISABLE_TELEMETRY": "1"
    }  # fmt: skip

    def run(engine: str) -> dict:
        command = [sys.executable, HERE / "fresh_process.py", engine, str(case.path()), inputs]
        return json.loads(subprocess.check_output(command, env=environment))

    def least(runs: tuple[dict, ...]) -> Figures:
        return Figures(*(np.min([run[key] for run in runs], 0).mean() for key in Figures._fields))

    return list(map(least, zip(*(map(run, ENGINES) for _ in range(rounds)), strict=True)))


def print_sizes(results: dict[str, list[Figures]]) -> None:
    costs = ["again (ms)", "a new size adds (ms)", "target 0.3 ms or 10%"]
    print_heading("a stream of new sizes", ["model", *costs, "ONNX Runtime (ms)", "speed", "1.0x"])
    for name, (ours, theirs) in results.items():
        added, speed = ours.new - ours.again, theirs.new / ours.new
        cheap = verdict(added <= max(0.3e-3, ours.again / 10))
        fast = verdict(speed >= 1) if CASES[name].is_float else ""
        times = milliseconds(ours.again), f"{added * 1e3:.2f}", cheap, milliseconds(theirs.new)
        print_row([name, *times, f"{speed:.2f}x", fast])


def print_starts(results: dict[str, list[Figures]]) -> None:
    times = ["rowband (ms)", "ONNX Runtime (ms)", "speed", "target 0.5x"]
    peaks = ["peak (MiB)", "theirs", "target 1.25x"]
    print_heading("import, load and first result", ["model", *times, *peaks])
    for name, (ours, theirs) in results.items():
        speed = theirs.first / ours.first
        times = [milliseconds(ours.first), milliseconds(theirs.first), f"{speed:.2f}x"]
        peaks = [f"{each.peak / 2**20:.0f}" for each in (ours, theirs)]
        lean = verdict(ours.peak <= 1.25 * theirs.peak)
        print_row([name, *times, verdict(speed >= 0.5), *peaks, lean])
    mean = statistics.geometric_mean(theirs.first / ours.first for ours, theirs in results.values())
    print(f"\nMean {mean:.2f}x, target 0.8x: {verdict(mean >= 0.8)}")


def planning_seconds(depth: int) -> float:
    draft, shape = Draft(), (1, 16, 256, 256)
    y, ones = draft.input(np.ones(shape, np.float32)), np.ones(16, np.float32)
    weight = np.random.default_rng(0).random((16, 16, 3, 3), np.float32)
    for _ in range(depth):
        (y,) = draft.known("Conv", [y, weight], [None], pads=[1] * 4)
        (y,) = draft.known("InstanceNormalization", [y, ones, ones], [None])
    model, start = draft.load(y), time.perf_counter()
    model.plan(shape, 1)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the models with this in their name")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = ((name, case) for name, case in CASES.items() if options.only in name)
        results = {name: measured(case, options.rounds, folder) for name, case in cases}
    print_sizes(results)
    print_starts(results)
    if not options.only:
        print_heading("planning convolution and norm pairs", ["pairs", "ms", "ms for each"])
        for depth in DEPTHS:
            taken = min(planning_seconds(depth) for _ in range(options.rounds))
            print_row([depth, milliseconds(taken), milliseconds(taken / depth)])


if __name__ == "__main__":
    main()
