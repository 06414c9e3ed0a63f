"""How well the planner predicts times, and how near its choice is to the best of its candidates."""

import argparse
import statistics
import time
from collections import ChainMap
from functools import partial
from typing import Any

import models
from engines import rowband_model
from measuring import best_seconds, milliseconds, print_heading, print_row, verdict
from workloads import GROUPS, Case

import rowband as rb
from rowband.engine._executor import run_whole
from rowband.planner.schedule.schedules import rival_schedules

CASES = GROUPS["layers"] | GROUPS["pipelines"]
FINALISTS = 4


def program(model: rb.Model, shape: tuple[int, ...], schedule: Any) -> Any:
    sized, _ = model._session.sized(shape, False)
    return model._session.program(sized.partition.pipeline, schedule, sized)


def accuracy(costs: rb.Costs, threads: int) -> None:
    """Each case is timed in every round, so that one slow spell of the machine spoils no case."""
    calls, predicted = [], []
    for case in CASES.values():
        model, x = rowband_model(case), case.input()
        for prices in (None, costs):
            plan = model.plan(case.shape, threads, costs=prices)
            own, y = program(model, case.shape, plan._parts[0]), model(x, plan=plan)
            calls.append(partial(run_whole, own, (x,), (y,)))
            predicted.append(plan.predicted_seconds)
    measured = best_seconds(calls, 5, 0.02)
    ratios = [guess / seconds for guess, seconds in zip(predicted, measured, strict=True)]
    for label, own in (("default", ratios[::2]), ("calibrated", ratios[1::2])):
        error, worst = statistics.median(abs(r - 1) for r in own), max(max(r, 1 / r) for r in own)
        met = f"within 2x: {verdict(worst <= 2)}"
        if label == "calibrated":
            met += f", median under 20%: {verdict(error < 0.2)}"
        print_row([label, threads, f"{error:.0%}", f"{worst:.2f}x", met])


def networks(threads: int) -> None:
    """Whole calls of the ONNX models, with no calibration."""
    print_heading(f"networks, {threads} threads", ["case", "predicted", "measured", "ratio"])
    ratios = []
    for name, case in ChainMap(*models.find_cases().values()).items():
        model, feed = rb.load(case.path), case.input()
        shapes = {key: x.shape or x for key, x in feed.items()}
        predicted = model.plan(shapes, threads).predicted_seconds
        (measured,) = best_seconds([partial(model.run, None, feed, threads=threads)], 4)
        ratios.append(predicted / measured)
        print_row([name, milliseconds(predicted), milliseconds(measured), f"{ratios[-1]:.2f}"])
    close = sum(1 / 1.5 <= ratio <= 1.5 for ratio in ratios)
    print(
        f"\n{close} of {len(ratios)} are within a factor of 1.5 (target nine in ten: "
        f"{verdict(close >= 0.9 * len(ratios))}); from {min(ratios):.2f} to {max(ratios):.2f}."
    )


def regret(case: Case, costs: rb.Costs, threads: int) -> tuple[int, float, float]:
    """Time every candidate once, then the fastest few against the chosen one with care."""
    model, x = rowband_model(case), case.input()
    (chosen,), y = model.plan(case.shape, threads, costs=costs)._parts, model(x)
    programs = (program(model, case.shape, each) for each in (chosen, *rival_schedules(chosen)))
    runs = [partial(run_whole, each, (x,), (y,)) for each in programs]
    first = best_seconds(runs, 1, 0.003)
    fastest = sorted(range(1, len(runs)), key=first.__getitem__)[:FINALISTS]
    final = best_seconds([runs[0], *(runs[i] for i in fastest)], 7, 0.02)
    return len(runs), final[0], min(final)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--uncalibrated", action="store_true", help="only the ONNX models")
    options = parser.parse_args()
    for threads in options.threads:
        networks(threads)
    if options.uncalibrated:
        return
    start = time.perf_counter()
    costs = rb.calibrate()
    print(f"Calibration took {time.perf_counter() - start:.1f} s.")
    print_heading(
        "predicted against measured time", ["prices", "threads", "median error", "worst", "target"]
    )
    for threads in options.threads:
        accuracy(costs, threads)
    columns = ["case", "threads", "candidates", "chosen (ms)", "best (ms)", "loss", "target 10%"]
    print_heading("the chosen plan against all candidates, calibrated", columns)
    for name, case in CASES.items():
        for threads in options.threads:
            count, chosen, best = regret(case, costs, threads)
            loss = f"{chosen / best - 1:.0%}", verdict(chosen <= 1.1 * best)
            print_row([name, threads, count, milliseconds(chosen), milliseconds(best), *loss])


if __name__ == "__main__":
    main()
