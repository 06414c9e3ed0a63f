"""Race rowband against its peers, and print Markdown tables.

Each engine has a process of its own. Their outputs are compared first. Then they take turns over
several rounds, and an engine's time is its best round median. A case's ratio is the fastest peer's
time over rowband's.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from engines import ENGINES, PEERS, SCIPY
from measuring import (
    fma_peak_gflops,
    median_seconds,
    milliseconds,
    print_heading,
    print_row,
    verdict,
)
from workloads import CASES, GROUPS

# The least geometric mean, and the least single ratio.
TARGETS = {"layers": (1.0, 0.6), "pipelines": (1.5, 1.0)}
PAUSE_SECONDS = 0.03
TOLERANCE = 1e-3


def serve(engine: str, threads: int, pipe: Connection) -> None:
    """Given a case's name, prepare it and send its output. Given None, time one round."""
    while True:
        if name := pipe.recv():
            run, x = ENGINES[engine](CASES[name], threads), CASES[name].input()
            run(x)
            pipe.send(np.array(run(x)))
        else:
            pipe.send(median_seconds(lambda run=run, x=x: run(x)))


class Contestant:
    """Stopped between its turns, since some thread pools spin for longer than the pause."""

    def __init__(self, engine: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(engine, threads, theirs), daemon=True)
        self.process.start()

    def ask(self, message: str | None) -> Any:
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(message)
        answer = self.pipe.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        time.sleep(PAUSE_SECONDS)
        return answer


@contextlib.contextmanager
def contestants(engines: Sequence[str], threads: int) -> Iterator[dict[str, Contestant]]:
    started = {engine: Contestant(engine, threads) for engine in engines}
    try:
        yield started
    finally:
        for contestant in started.values():
            contestant.process.kill()


def race(field: dict[str, Contestant], name: str, rounds: int) -> dict[str, float]:
    outputs = {engine: contestant.ask(name) for engine, contestant in field.items()}
    first = next(iter(outputs.values()))
    for engine, output in outputs.items():
        if (
            output.shape != first.shape
            or not abs(output - first).max() <= TOLERANCE * abs(first).max()
        ):
            raise AssertionError(f"{name}: {engine} disagrees with rowband")
    turns = [[contestant.ask(None) for contestant in field.values()] for _ in range(rounds)]
    return dict(zip(field, map(min, zip(*turns, strict=True)), strict=True))


def race_group(group: str, names: Sequence[str], threads: int, rounds: int, peak: float) -> None:
    engines, ratios = ["rowband", *PEERS], {}
    title = f"{group}, {threads} thread{'s' * (threads > 1)} (ms)"
    print_heading(title, ["case", *engines, "ratio", "GFLOP/s", "of peak"])
    with contestants(engines, threads) as field:
        for name in names:
            seconds = race(field, name, rounds)
            ratios[name] = min(seconds[peer] for peer in PEERS) / seconds["rowband"]
            rate = CASES[name].flops() / seconds["rowband"] / 1e9
            figures = f"**{ratios[name]:.2f}**", f"{rate:.0f}", f"{rate / peak / threads:.0%}"
            print_row([name, *map(milliseconds, seconds.values()), *figures])
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    least_mean, least = TARGETS[group.removeprefix("other ")]
    print(
        f"\nGeometric mean **{mean:.2f}** (target {least_mean}: {verdict(mean >= least_mean)}); "
        f"worst {ratios[worst]:.2f}, {worst} (target {least}: {verdict(ratios[worst] >= least)})."
    )


def side_by_side(title: str, engines: Sequence[str], names: Sequence[str], rounds: int) -> None:
    print_heading(f"{title}, 1 thread (ms)", ["case", *engines])
    with contestants(engines, 1) as field:
        for name in names:
            print_row([name, *map(milliseconds, race(field, name, rounds).values())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--groups", nargs="+", default=[*GROUPS, "extras"], choices=[*GROUPS, "extras"]
    )
    parser.add_argument("--match", default="", help="only the cases whose name holds this")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    peak = fma_peak_gflops()
    print(
        f"FMA peak of one core: {peak:.0f} GFLOP/s. GFLOP/s count direct convolution's arithmetic."
    )
    for group in options.groups:
        names = [name for name in GROUPS.get(group, ()) if options.match in name]
        for threads in options.threads if names else ():
            race_group(group, names, threads, options.rounds, peak)
    if "extras" in options.groups:
        side_by_side("scipy.signal", ["rowband", *SCIPY], ["gray filter 7x7"], options.rounds)
        one_shot = ["rowband one-shot", "torch"]
        side_by_side("one-shot conv2d", one_shot, list(GROUPS["layers"]), options.rounds)


if __name__ == "__main__":
    main()
