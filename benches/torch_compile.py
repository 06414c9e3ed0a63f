"""`torch.compile(module, backend="rowband")` against the same module in eager torch."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from measuring import best_seconds, milliseconds, print_heading, print_row, verdict

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
import architectures

MEAN, WORST, ROUNDS = 2.0, 1.2, 3
SIDES = {
    **dict.fromkeys(architectures.SEGMENTATION, 384),
    **dict.fromkeys(architectures.CLASSIFIERS, 224),
    **dict.fromkeys(["SPAN", "DRUNet", "NAFNet", "RealPLKSR", "SwinIR"], 128),
}


@torch.inference_mode()
def race(name: str, module: torch.nn.Module) -> float:
    torch.compiler.reset()
    x = torch.rand(1, 3, SIDES[name], SIDES[name])
    fast, start = torch.compile(module, backend="rowband"), time.perf_counter()
    y = fast(x)
    first = time.perf_counter() - start
    error = float((y - (expected := module(x))).abs().max() / expected.abs().max())
    ours, theirs = best_seconds([lambda: fast(x), lambda: module(x)], ROUNDS, 0.2)
    times = f"{first:.1f}", milliseconds(ours), milliseconds(theirs)
    print_row([name, SIDES[name], *times, f"{theirs / ours:.2f}", f"{error:.0e}"])
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", default="", help="the architectures with this in their name")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    columns = ["network", "side", "first call, s", "rowband, ms", "eager, ms", "speed", "error"]
    print_heading(f"torch.compile with {options.threads} threads", columns)
    speeds = [race(name, architectures.module(name)) for name in SIDES if options.only in name]
    mean, worst = statistics.geometric_mean(speeds), min(speeds)
    print(f"\nMean {mean:.2f}, target {MEAN}: {verdict(mean >= MEAN)}")
    print(f"Worst {worst:.2f}, target {WORST}: {verdict(worst >= WORST)}")


if __name__ == "__main__":
    main()
