"""What a second thread gains, and a server's load: four callers on one model."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import engines
import models
import recurrent
from contest import Engine, Runner, Target, contestants, parse_options, print_mean, race, race_group
from measuring import milliseconds, print_heading, print_row
from workloads import GROUPS

SCALING = Target(1.7, 1.7)  # for cases of over a millisecond
CALLERS, CALLS = 4, 3
SERVED = "ResNet-18 224x224", "CRNN 32x256", "MobileNetV2", "PP-OCRv4 recognition 48x320"


def on_one_thread(engine: Engine, case: Any, _: int) -> Runner:
    return engine(case, 1)


def served(engine: Engine, case: Any, threads: int) -> Runner:
    run, callers = engine(case, threads), ThreadPoolExecutor(CALLERS)
    return lambda x: list(callers.map(run, [x] * (CALLERS * CALLS)))[-1]


def race_scaling(onnx: dict[str, Any], options: argparse.Namespace) -> None:
    print_heading("A second thread (ms)", ["case", "2 threads", "1 thread", "gain"])
    gains = {}
    for engine, cases in (
        (engines.rowband, GROUPS["layers"] | GROUPS["pipelines"]),
        (recurrent.rowband, recurrent.RECURRENT),
        (models.rowband, onnx),
    ):
        with contestants({"rowband": engine, "alone": partial(on_one_thread, engine)}, 2) as field:
            for name in (name for name in cases if options.match in name):
                (two, one), _ = race(field, name, cases[name], options.rounds)
                if one > 1e-3:
                    gains[name] = one / two
                    print_row([name, milliseconds(two), milliseconds(one), f"{one / two:.2f}"])
    print_mean("Geometric mean", gains, SCALING)


def race_servers(onnx: dict[str, Any], options: argparse.Namespace) -> None:
    """With as many callers as cores or more, ONNX Runtime may do better without its pool."""
    field = {
        "rowband": partial(served, models.rowband),
        "onnxruntime": partial(served, models.onnxruntime),
        "onnxruntime, no pool": partial(served, partial(on_one_thread, models.onnxruntime)),
    }
    options = argparse.Namespace(**vars(options) | {"threads": [max(options.threads)]})
    title = f"{CALLERS * CALLS} calls from {CALLERS} callers"
    race_group(title, {name: onnx[name] for name in SERVED}, field, Target(1.0, 1.0), options)


def main() -> None:
    races = {"scaling": race_scaling, "server": race_servers}
    options = parse_options(__doc__, list(races))
    onnx = {name: case for group in models.find_cases().values() for name, case in group.items()}
    for group in options.groups:
        races[group](onnx, options)


if __name__ == "__main__":
    main()
