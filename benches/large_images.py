"""Large images within a memory limit: speed, memory and scaling. Linux only.

Every measurement of memory is made in a fresh process.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from engines import PEERS, rowband_model
from measuring import best_seconds, peak_growth_bytes, print_heading, print_row, verdict
from workloads import DNCNN, Case, plain

THREADS = 2
LIMIT = "48MiB"
ROUNDS = 3


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f}"


def growth(engine: str, case: Case) -> int:
    """From before the first call, so weights prepared lazily count, and so does the output."""
    x = case.input()
    if engine == "rowband":
        return peak_growth_bytes(partial(rowband_model(case), x, THREADS, LIMIT))
    return peak_growth_bytes(partial(PEERS[engine](case, THREADS), x))


def within_limit() -> None:
    cases = [Case((1, 1, *extents), DNCNN) for extents in ((1536, 2048), (96, 30000))]
    model = rowband_model(cases[0])
    columns = [
        "image",
        "limit",
        "workspace (MiB)",
        "time (s)",
        "unlimited (s)",
        "speed",
        "target 80%",
    ]
    print_heading(f"dncnn within a limit, {THREADS} threads", columns)
    for case in cases:
        x, limits = case.input(), (LIMIT, "8MiB")
        *times, free = best_seconds(
            [partial(model, x, THREADS, each) for each in (*limits, None)], ROUNDS
        )
        for limit, seconds in zip(limits, times, strict=True):
            workspace = mebibytes(model.plan(case.shape, THREADS, limit).workspace_bytes)
            figures = f"{seconds:.2f}", f"{free:.2f}", f"{free / seconds:.0%}"
            met = verdict(free / seconds >= 0.8) if limit == LIMIT else ""
            print_row(["{}x{}".format(*case.shape[2:]), limit, workspace, *figures, met])
    engines = ["rowband", *PEERS]
    print_heading(
        f"dncnn peak memory growth with the output (MiB), rowband within {LIMIT}",
        ["image", *engines],
    )
    for case in cases:
        sizes = (in_fresh_process(growth, engine, case) for engine in engines)
        print_row(["{}x{}".format(*case.shape[2:]), *map(mebibytes, sizes)])


def scaling() -> None:
    columns = ["image", "workspace (MiB)", "time (s)", "times the first", "target 11"]
    print_heading(f"ten times the pixels, dncnn, {THREADS} threads", columns)
    cases = [Case((1, 1, *extents), DNCNN) for extents in ((800, 2000), (8000, 2000), (2000, 8000))]
    model = rowband_model(cases[0])
    times = best_seconds([partial(model, case.input(), THREADS) for case in cases], ROUNDS)
    for case, seconds in zip(cases, times, strict=True):
        workspace, ratio = model.plan(case.shape, THREADS).workspace_bytes, seconds / times[0]
        figures = mebibytes(workspace), f"{seconds:.2f}", f"{ratio:.1f}", verdict(ratio <= 11)
        print_row(["{}x{}".format(*case.shape[2:]), *figures])


def gigapixel(folder: str) -> list[str]:
    case = Case((1, 1, 31623, 31623), plain(1, 16, 4))
    model = rowband_model(case)
    x = np.memmap(f"{folder}/in", np.uint8, "w+", shape=case.shape)
    for row in range(0, x.shape[2], 1024):
        rows = x[0, 0, row : row + 1024]
        rows[:] = np.random.default_rng(row).integers(0, 256, rows.shape, np.uint8)
    x.flush()
    x = np.memmap(f"{folder}/in", np.uint8, "r", shape=case.shape)
    y = np.memmap(f"{folder}/out", np.float32, "w+", shape=case.shape)
    del rows
    start = time.perf_counter()
    grown = peak_growth_bytes(partial(model, x, THREADS, LIMIT, y))
    seconds = time.perf_counter() - start
    corner = model(x[..., -80:, -80:])[..., -64:, -64:]
    np.testing.assert_allclose(y[..., -64:, -64:], corner, rtol=0, atol=2e-4 * abs(corner).max())
    workspace = model.plan(case.shape, THREADS, LIMIT).workspace_bytes
    return ["31623x31623", f"{seconds:.1f}", mebibytes(workspace), mebibytes(grown)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put 5 GB of files for a while")
    options = parser.parse_args()
    within_limit()
    scaling()
    columns = ["image", "time (s)", "workspace (MiB)", "peak growth with file pages (MiB)"]
    print_heading(
        f"a gigapixel from memmap to memmap, four layers of 16 channels, {THREADS} threads", columns
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print_row(in_fresh_process(gigapixel, folder))


if __name__ == "__main__":
    main()
