"""Race `precision="fast"` against rowband's float32, and against the peers as they come.

An error is the largest difference from the float32 result, over that result's largest value.
"""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import Any

import engines
import models
import recurrent
from contest import Engine, Target, contestants, error_of, parse_options, print_mean, race
from measuring import milliseconds, print_heading, print_row
from workloads import GROUPS

AGAINST_FLOAT32 = Target(1.4, 1.0)
# At one thread, and at more.
ON_HEAVY, ON_LIGHT = (Target(2.0, 1.5), Target(2.3, 1.5)), (Target(1.9, 1.4),) * 2
PEERS = {
    "onnxruntime": models.onnxruntime,
    "openvino": partial(models.openvino, float32=False),
    "mnn": models.mnn,
}
# The errors are reported. This only catches an engine that computes something else.
TOLERANCE = 0.3


def race_precisions(
    group: str,
    cases: Mapping[str, Any],
    ours: Any,
    peers: Mapping[str, Engine],
    options: argparse.Namespace,
) -> None:
    field = {"rowband": partial(ours, precision="fast"), "float32": ours, **peers}
    chosen = {name: case for name, case in cases.items() if options.match in name}
    for threads in options.threads if chosen else ():
        columns = ["case", "fast", "float32", *peers, "gain", "error"]
        title = f"{group}, fast, {threads} thread{'s' * (threads > 1)} (ms)"
        print_heading(title, columns + ["ratio", "OpenVINO's error", "MNN's"] * bool(peers))
        gains, ratios = {}, {}
        with contestants(field, threads) as started:
            for name, case in chosen.items():
                seconds, outputs = race(started, name, case, options.rounds, TOLERANCE)
                (fast, exact, *theirs), expected = seconds, outputs["float32"]
                errors = {
                    engine: f"{error_of(output, expected):.0e}"
                    for engine, output in outputs.items()
                }
                gains[name] = exact / fast
                cells = [*map(milliseconds, seconds), f"{gains[name]:.2f}", errors["rowband"]]
                if peers:
                    ratios[name] = min(theirs) / fast
                    cells += [f"**{ratios[name]:.2f}**"]
                    cells += [errors.get(peer, "none") for peer in ("openvino", "mnn")]
                print_row([name, *cells])
        print_mean("Over float32", gains, AGAINST_FLOAT32 if group == "pipelines" else None)
        if peers:
            targets = ON_LIGHT if group == "light" else ON_HEAVY
            print_mean("Over the fastest peer", ratios, targets[threads > 1])


def main() -> None:
    own = {
        "pipelines": (GROUPS["pipelines"], engines.rowband),
        "recurrent": (recurrent.RECURRENT, recurrent.rowband),
    }
    options = parse_options(__doc__, ["models", "segmentation", "light", *own])
    for group in options.groups:
        if group in own:
            race_precisions(group, *own[group], {}, options)
        else:
            race_precisions(group, models.find_cases()[group], models.rowband, PEERS, options)


if __name__ == "__main__":
    main()
