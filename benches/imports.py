"""What rowband adds to a program's start, once NumPy is imported, and to each call."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from measuring import best_seconds, milliseconds, print_heading, print_row, verdict

import rowband as rb

ROUNDS = 15
MOST_IMPORT_SECONDS = 0.03
STEPS = [
    "import numpy",
    "import rowband",
    "rowband.conv2d",
    "rowband.conv2d(numpy.ones((8, 32, 32)), numpy.ones((8, 8, 3, 3)))",
]
LABELS = ["`import numpy`", "`import rowband`", "first use of a name", "first small convolution"]


def step_seconds(cache: str) -> list[float]:
    timed = (f"start = clock(); {step}; print(clock() - start)" for step in STEPS)
    code = "\n".join(["from time import perf_counter as clock", *timed])
    environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    lines = subprocess.check_output([sys.executable, "-c", code], env=environment).split()
    return list(map(float, lines))


def call_overheads() -> None:
    """With one value in each array, a call is all overhead."""
    x, gates = np.ones((1, 1, 1), np.float32), np.ones((4, 1))
    conv, lstm = rb.Conv2d(x[None]), rb.LSTM({"weight_ih": gates, "weight_hh": gates})
    row, state = x[0], (x, x)
    calls = {"`Conv2d`": lambda: conv(x), "`LSTM.step`": lambda: lstm.step(row, state)}
    print_heading("A repeated call on one value", ["call", "µs"])
    for label, seconds in zip(calls, best_seconds(list(calls.values()), ROUNDS), strict=True):
        print_row([label, f"{seconds * 1e6:.1f}"])


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        rounds = [step_seconds(cache) for _ in range(ROUNDS)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    print_heading("Starting up", ["step", "ms"])
    for label, seconds in zip(LABELS, best, strict=True):
        print_row([label, milliseconds(seconds)])
    met = verdict(best[1] < MOST_IMPORT_SECONDS)
    print(f"\n`import rowband` under {milliseconds(MOST_IMPORT_SECONDS)} ms: {met}")
    call_overheads()


if __name__ == "__main__":
    main()
