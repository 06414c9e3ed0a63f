"""The programs of packages.py, on rowband.ort and on ONNX Runtime.

Each runs in a process of its own, on a stream of inputs that all differ, after one to warm up.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
from contest import Target, print_mean
from measuring import milliseconds, print_heading, print_row
from packages import PROGRAMS

TARGET = Target(1.6, 1.0)
ENGINES = "rowband", "onnxruntime"


def measure(name: str, engine: str, path: str) -> None:
    if engine == "rowband":
        import rowband.ort

        rowband.ort.install()
    function, (first, *inputs) = PROGRAMS[name]()
    start = time.perf_counter()
    answers = [function(first)]
    warm = time.perf_counter()
    answers += map(function, inputs)
    with open(path, "wb") as file:
        pickle.dump((warm - start, (time.perf_counter() - warm) / len(inputs), answers), file)


def measured(name: str, engine: str) -> Any:
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, __file__, "--measure", name, engine, file.name]
        subprocess.run(command, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
        return pickle.load(file)


def same(ours: Any, theirs: Any) -> bool:
    """Sound may differ by a thousandth of its range."""
    if isinstance(ours, np.ndarray):
        return ours.shape == theirs.shape and bool(abs(ours - theirs).max() < 2e-3)
    return bool(ours == theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the programs with this in their name")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=3)
    options, ratios = parser.parse_args(), {}
    if options.measure:
        return measure(*options.measure)
    times = ["rowband (ms)", "ONNX Runtime (ms)", "ratio", "first input (ms)"]
    print_heading("each new input", ["program", *times, "same answers"])
    for name in (name for name in PROGRAMS if options.only in name):
        turns = [[measured(name, engine) for engine in ENGINES] for _ in range(options.rounds)]
        ours, theirs = (min(runs, key=lambda run: run[1]) for runs in zip(*turns, strict=True))
        ratios[name], alike = theirs[1] / ours[1], sum(map(same, ours[2], theirs[2]))
        first = f"{milliseconds(ours[0])} against {milliseconds(theirs[0])}"
        cells = milliseconds(ours[1]), milliseconds(theirs[1]), f"**{ratios[name]:.2f}**", first
        print_row([name, *cells, f"{alike} of {len(ours[2])}"])
    print_mean("Geometric mean", ratios, TARGET)


if __name__ == "__main__":
    main()
