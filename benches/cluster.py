"""Zarr to zarr on a local Dask cluster: memory for each worker, and scaling. Linux only.

Every run has fresh workers of one thread each, and their start is not timed. The numbers of workers
take turns, and each has its best time and its highest peak.
"""

import argparse
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array as da
import distributed
import numpy as np
import zarr
from engines import case_onnx
from measuring import print_heading, print_row, status_bytes, verdict
from workloads import Case, plain

import rowband as rb
from rowband import _cli

LAYERS = plain(1, 32, 8)
CHUNK = 1024
ROUNDS = 2
LIMIT = "64MiB"
SPEEDUP = 1.6
FLAT = 1.25  # the most that a worker's peak may grow for four times the pixels


def dask_arrays(folder: Path, client: Any) -> None:
    y = rb.load(folder / "model.onnx")(da.from_zarr(str(folder / "in.zarr")), 1, LIMIT)
    out = zarr.open_array(
        folder / "out.zarr", mode="w", shape=y.shape, chunks=y.chunksize, dtype=y.dtype
    )
    da.store(y, out, lock=False, scheduler=client)


def command(folder: Path, client: Any) -> None:
    files = [folder / "model.onnx", folder / "in.zarr", "-o", folder / "out.zarr"]
    options = ["--threads", "1", "--memory-limit", LIMIT, "--scheduler", client.scheduler.address]
    if _cli.main(["run", "-q", *map(str, files), *options]):
        raise SystemExit("rowband run failed")


def write_input(folder: Path, side: int) -> None:
    shape = 1, 1, side, side
    (folder / "model.onnx").write_bytes(case_onnx(Case(shape, LAYERS)))
    x = zarr.open_array(
        folder / "in.zarr", mode="w", shape=shape, chunks=(1, 1, CHUNK, CHUNK), dtype=np.float32
    )
    for top in range(0, side, CHUNK):
        rows = min(CHUNK, side - top), side
        x[0, 0, top : top + CHUNK] = np.random.default_rng(top).random(rows, np.float32)


def check_output(folder: Path) -> None:
    """The last rows, which cross the edges of the pieces, against a call in this process."""
    x, y = (zarr.open_array(folder / name, mode="r") for name in ("in.zarr", "out.zarr"))
    crop = x[..., -48:, :]
    rows = rb.load(folder / "model.onnx")(crop)[..., -32:, :]
    np.testing.assert_allclose(y[..., -32:, :], rows, rtol=0, atol=2e-4 * abs(rows).max())


def measure(way: Callable[[Path, Any], None], folder: Path, workers: int) -> tuple[float, int]:
    """The time, and the highest peak of resident memory among the workers."""
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=workers, threads_per_worker=1, **addresses) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(exec, "import rowband._clusters.pieces, zarr")
        start = time.perf_counter()
        way(folder, client)
        seconds = time.perf_counter() - start
        peak = max(client.run(status_bytes, "VmHWM").values())
    check_output(folder)
    shutil.rmtree(folder / "out.zarr")
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=float, default=105, help="of the larger image")
    parser.add_argument("--folder", help="where to put 1 GB of files for a while")
    options = parser.parse_args()
    side = math.ceil(math.sqrt(options.megapixels * 1e6))
    ways = {"rowband run": command, "Dask arrays": dask_arrays}
    found = {}
    columns = ["way", "image", "workers", "time (s)", "peak of a worker (MiB)"]
    print_heading(f"zarr to zarr, eight layers of 32 channels, within {LIMIT}", columns)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for size, counts in ((side // 2, [2]), (side, [1, 2])):
            write_input(Path(folder), size)
            for name, way in ways.items():
                turns = [[measure(way, Path(folder), n) for n in counts] for _ in range(ROUNDS)]
                for workers, *runs in zip(counts, *turns, strict=True):
                    seconds, peak = min(run[0] for run in runs), max(run[1] for run in runs)
                    found[name, size, workers] = seconds, peak
                    print_row([name, f"{size}x{size}", workers, f"{seconds:.1f}", peak >> 20])
    columns = ["way", "two workers over one", f"target {SPEEDUP}"]
    print_heading("scaling", [*columns, "peak for four times the pixels", f"target {FLAT}"])
    for name in ways:
        speedup = found[name, side, 1][0] / found[name, side, 2][0]
        growth = found[name, side, 2][1] / found[name, side // 2, 2][1]
        speed = f"{speedup:.2f}", verdict(speedup >= SPEEDUP)
        print_row([name, *speed, f"{growth:.2f}", verdict(growth <= FLAT)])


if __name__ == "__main__":
    main()
