"""Timing, memory and tables, for all the benchmarks."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path


def median_seconds(action: Callable[[], object], budget: float = 0.06) -> float:
    """Of as many calls as fit in the budget."""
    times, end = [], time.perf_counter() + budget
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def best_seconds(
    actions: Sequence[Callable[[], object]], rounds: int, budget: float = 0.06
) -> list[float]:
    """Each action's best round median, with the actions taking turns."""
    times = [[median_seconds(action, budget) for action in actions] for _ in range(rounds)]
    return [min(each) for each in zip(*times, strict=True)]


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def peak_growth_bytes(action: Callable[[], object]) -> int:
    """How far resident memory rises while an action runs. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    action()
    return status_bytes("VmHWM") - before


def fma_peak_gflops() -> float:
    """Of one core, from independent multiply-adds at the widest vectors that the CPU has."""
    here = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/peak"
        flags = ["-O3", "-march=native", f"-I{here.parent / 'engine'}"]
        subprocess.run(["cc", *flags, here / "fma_peak.c", "-o", program], check=True)
        return float(subprocess.run([program], check=True, capture_output=True).stdout)


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_row(columns)
    print("|---" + "|--:" * (len(columns) - 1) + "|")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
