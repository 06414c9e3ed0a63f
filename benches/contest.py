"""Timing engines against one another.

Each engine has a process of its own. Their outputs are compared first. Then they take turns over
several rounds, and an engine's time is its best round median. A case's ratio is the fastest peer's
time over rowband's.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from measuring import median_seconds, milliseconds, print_heading, print_row, verdict

PAUSE_SECONDS = 0.03
TOLERANCE = 2e-4
# Cases whose name holds one of these flatter a mean, which is also given without them.
FLATTERING = ("gray", "one step")

Runner = Callable[[Any], Any]
# From a case, which has input() and flops(), and a thread count. Both must pickle.
Engine = Callable[[Any, int], Runner]


class Target(NamedTuple):
    mean: float
    worst: float


class Part(NamedTuple):
    """Some cases of a group, with a mean of their own."""

    title: str
    names: Sequence[str]
    target: Target | None = None


def _serve(engine: Engine, threads: int, pipe: Connection) -> None:
    """Given a case, prepare it and send its output. Given None, time one round."""
    os.dup2(2, 1)  # what an engine prints stays out of the tables
    while True:
        if (case := pipe.recv()) is not None:
            try:
                run, x = engine(case, threads), case.input()
                run(x)
            except RuntimeError as error:
                print(str(error).strip().splitlines()[-1], file=sys.stderr)
                pipe.send(None)
                continue
            pipe.send(np.array(run(x)))
        else:
            pipe.send(median_seconds(lambda run=run, x=x: run(x)))


class Contestant:
    """Stopped between its turns, since some thread pools spin for longer than the pause."""

    def __init__(self, engine: Engine, threads: int) -> None:
        self._entry = engine, threads
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(*self._entry, theirs), daemon=True)
        self.process.start()

    def ask(self, case: Any) -> Any:
        """None if it cannot run the case, or crashes on it."""
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(case)
        try:
            answer = self.pipe.recv()
        except EOFError:
            return self._start()
        os.kill(self.process.pid, signal.SIGSTOP)
        time.sleep(PAUSE_SECONDS)
        return answer


@contextlib.contextmanager
def contestants(engines: Mapping[str, Engine], threads: int) -> Iterator[dict[str, Contestant]]:
    started = {name: Contestant(engine, threads) for name, engine in engines.items()}
    try:
        yield started
    finally:
        for contestant in started.values():
            contestant.process.kill()


def error_of(output: Any, expected: Any) -> float:
    """The largest difference, over the largest value."""
    if output.shape != expected.shape:
        return math.inf
    return float(abs(output - expected).max() / abs(expected).max())


def race(
    field: dict[str, Contestant], name: str, case: Any, rounds: int, tolerance: float = TOLERANCE
) -> tuple[list[float], dict[str, Any]]:
    """Seconds and outputs. An engine that cannot run the case takes for ever. So does one that
    differs from rowband by more than the tolerance, provided that another agrees."""
    outputs = {engine: contestant.ask(case) for engine, contestant in field.items()}
    if (ours := outputs["rowband"]) is None:
        raise AssertionError(f"{name}: rowband cannot run it")
    for engine, output in list(outputs.items()):
        error = math.inf if output is None else error_of(output, ours)
        if not error <= tolerance:
            print(f"{name}: {engine} is left out, with an error of {error:.0e}", file=sys.stderr)
            del outputs[engine]
    if len(outputs) == 1 < len(field):
        raise AssertionError(f"{name}: no engine agrees with rowband")
    turns = [
        [(engine in outputs and each.ask(None)) or math.inf for engine, each in field.items()]
        for _ in range(rounds)
    ]
    return list(map(min, zip(*turns, strict=True))), outputs


def print_mean(title: str, ratios: Mapping[str, float], target: Target | None = None) -> None:
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    notes = ["", ""]
    if target:
        pairs = zip(target, (mean, ratios[worst]), strict=True)
        notes = [f" (target {least}: {verdict(found >= least)})" for least, found in pairs]
    print(f"\n{title} **{mean:.2f}**{notes[0]}; worst {ratios[worst]:.2f}, {worst}{notes[1]}.")


def print_part(part: Part, ratios: Mapping[str, float]) -> None:
    some = {name: ratio for name, ratio in ratios.items() if name in part.names}
    if 0 < len(some) < len(ratios):
        print_mean(part.title, some, part.target)


def parse_options(description: str | None, groups: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--groups", nargs="+", default=groups, choices=groups)
    parser.add_argument("--match", default="", help="only the cases whose name holds this")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def race_group(
    group: str,
    cases: Mapping[str, Any],
    engines: Mapping[str, Engine],
    target: Target | None,
    options: argparse.Namespace,
    peak: float | None = None,
    tolerance: float = TOLERANCE,
    parts: Sequence[Part] = (),
) -> None:
    """The first engine is rowband. With the `peak` of one core, the table also has GFLOP/s."""
    chosen = {name: case for name, case in cases.items() if options.match in name}
    for threads in options.threads if chosen else ():
        title, ratios = f"{group}, {threads} thread{'s' * (threads > 1)} (ms)", {}
        print_heading(title, ["case", *engines, "ratio", *["GFLOP/s", "of peak"] * bool(peak)])
        with contestants(engines, threads) as field:
            for name, case in chosen.items():
                seconds, _ = race(field, name, case, options.rounds, tolerance)
                ours, *theirs = seconds
                ratios[name] = min(theirs) / ours
                cells = [name, *map(milliseconds, seconds), f"**{ratios[name]:.2f}**"]
                if peak:
                    rate = case.flops() / ours / 1e9
                    cells += [f"{rate:.0f}", f"{rate / peak / threads:.0%}"]
                print_row(cells)
        print_mean("Geometric mean", ratios, target)
        plain = [name for name in ratios if not any(word in name for word in FLATTERING)]
        if not any([name for name in ratios if name in part.names] == plain for part in parts):
            print_part(Part("Without gray and one-step cases", plain), ratios)
        for part in parts:
            print_part(part, ratios)
