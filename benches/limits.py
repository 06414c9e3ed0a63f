"""Published architectures within a tenth of the memory that they would take. Linux only.

Each has its published width, and some fewer blocks. Every figure comes from a fresh process.
"""

import argparse
import hashlib
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from engines import onnxruntime_session
from large_images import in_fresh_process, mebibytes
from measuring import peak_growth_bytes, print_heading, print_row, verdict

import rowband as rb

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

THREADS = 2
SIDES = 256, 384, 512, 768, 1024, 1536, 2048

# Under this, the promise's slack would hide what the limit does.
LEAST_LIMIT = 16 << 20

# A plan for a machine that is named is not held to the free space of this disk.
HERE = rb.Machine.detect()

PEER_BYTES = 12 << 30


def shape_of(side: int) -> tuple[int, ...]:
    return 1, 3, side, side * 3 // 2


def smallest_limit(model: rb.Model, shape: tuple[int, ...], folder: str) -> int:
    try:
        return model.plan(shape, THREADS, 1, HERE, scratch=folder).workspace_bytes
    except rb.CapacityError as error:
        assert error.smallest_limit_bytes is not None
        return error.smallest_limit_bytes


def choose(model: rb.Model, folder: str) -> tuple[tuple[int, ...], int, int]:
    """The first size at which a tenth of the unlimited workspace will do. A network that never
    holds an image has no such size, and is given the least limit that is sensible."""
    before = 0
    for side in SIDES:
        shape = shape_of(side)
        free = model.plan(shape, THREADS)
        least = max(smallest_limit(model, shape, folder), LEAST_LIMIT)
        if free.workspace_bytes >= 10 * least:
            return shape, free.workspace_bytes, free.workspace_bytes // 10
        if side >= 768 and free.workspace_bytes < 1.3 * before:
            break
        before = free.workspace_bytes
    return shape, free.workspace_bytes, least


def timed(action: Callable[[], Any]) -> tuple[float, int]:
    """Of one run: its time, and how far it raised resident memory."""
    start = time.perf_counter()
    grown = peak_growth_bytes(action)
    return time.perf_counter() - start, grown


def ours(path: Path, shape: Any, limit: int | None, folder: str) -> tuple[float, int, bytes]:
    """The input, the output and the weights are resident beforehand."""
    model, x = rb.load(path), np.random.default_rng(0).random(shape, np.float32)
    plan = model.plan(shape, THREADS, limit, scratch=limit and folder)
    out = {name: np.ones(each, np.float32) for name, each in plan.output_shapes.items()}
    model(x, out=out, plan=plan)
    rb.release_memory()
    _, grown = first = timed(lambda: model(x, out=out, plan=plan))
    seconds, _ = min(first, timed(lambda: model(x, out=out, plan=plan)))
    return seconds, grown, hashlib.sha256(next(iter(out.values()))).digest()


def theirs(path: Path, shape: Any) -> tuple[str, str]:
    """The cells of its time and its memory. It is stopped before it fills the machine."""
    resource.setrlimit(resource.RLIMIT_AS, (PEER_BYTES, PEER_BYTES))
    session = onnxruntime_session(str(path), THREADS)
    x = np.random.default_rng(0).random(shape, np.float32)
    try:
        runs = [timed(lambda: session.run(None, {"x": x})) for _ in range(2)]
    except Exception as error:
        if "alloc" not in str(error):
            raise
        return "-", f"no room in {PEER_BYTES >> 30} GiB"
    return f"{min(runs)[0]:.2f}", mebibytes(runs[0][1])


def tenth(name: str, path: Path, folder: str) -> None:
    model = rb.load(path)
    shape, workspace, limit = choose(model, folder)
    scratch = model.plan(shape, THREADS, limit, scratch=folder).scratch_bytes
    free, _, bits = in_fresh_process(ours, path, shape, None, folder)
    seconds, grown, own_bits = in_fresh_process(ours, path, shape, limit, folder)
    sizes = map(mebibytes, (workspace, limit, grown, scratch))
    times = f"{seconds:.2f}", f"{seconds / free:.2f}x", *in_fresh_process(theirs, path, shape)
    met = verdict(seconds <= 2.5 * free and bits == own_bits)
    print_row([name, "{}x{}".format(*shape[2:]), *sizes, *times, met])


def planned(name: str, path: Path, size: tuple[int, int], limit: str, folder: str) -> None:
    model, shape = rb.load(path), (1, 3, *size)
    plan = partial(model.plan, shape, THREADS, limit, HERE, scratch=folder)
    seconds, grown = timed(plan)
    least, scratch = smallest_limit(model, shape, folder), plan().scratch_bytes
    figures = mebibytes(least), f"{scratch / 2**30:.1f}", f"{seconds:.2f}", mebibytes(grown)
    print_row([name, "{}x{}".format(*size), limit, *figures])


def huge(path: Path, folder: str) -> list[str]:
    model, shape, limit = rb.load(path), (1, 3, 10240, 10240), "1GiB"
    x = np.memmap(f"{folder}/in", np.uint8, "w+", shape=shape)
    for channel in x[0]:
        channel[:] = np.random.default_rng(0).integers(0, 256, channel.shape, np.uint8)
    del channel
    x = np.memmap(f"{folder}/in", np.uint8, "r", shape=shape)
    plan = model.plan(shape, THREADS, limit, scratch=folder)
    y = np.memmap(f"{folder}/out", np.uint8, "w+", shape=plan.output_shape)
    start = time.perf_counter()
    grown = peak_growth_bytes(lambda: model(x, THREADS, limit, y, scratch=folder))
    seconds = f"{time.perf_counter() - start:.1f}"
    return ["10240x10240", limit, seconds, mebibytes(grown), f"{plan.scratch_bytes / 2**30:.1f}"]


def main() -> None:
    from architectures import ARCHITECTURES, SEGMENTATION, exported

    parser, groups = argparse.ArgumentParser(description=__doc__), ["tenth", "planned", "huge"]
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups)
    parser.add_argument("--only", default="", help="the architectures with this in their name")
    parser.add_argument("--folder", help="where to put 8 GB of files for a while")
    options = parser.parse_args()
    paths = {name: exported(name) for name in ARCHITECTURES if options.only in name}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if "tenth" in options.groups:
            sizes = [f"{what} (MiB)" for what in ("unlimited", "limit", "peak growth", "scratch")]
            times = ["time (s)", "over unlimited", "ONNX Runtime (s)", "its peak growth (MiB)"]
            columns = ["architecture", "image", *sizes, *times, "target 2.5x, same bits"]
            print_heading(f"a tenth of the workspace, {THREADS} threads", columns)
            for name, path in paths.items():
                tenth(name, path, folder)
        if "planned" in options.groups:
            columns = ["architecture", "image", "limit", "smallest limit (MiB)", "scratch (GiB)"]
            columns += ["planning (s)", "its peak growth (MiB)"]
            print_heading("dry runs of large images", columns)
            for name, path in paths.items():
                job = ((20000, 20000), "1GiB") if name in SEGMENTATION else ((3008, 4032), "512MiB")
                in_fresh_process(planned, name, path, *job, folder)
        if "huge" in options.groups:
            columns = ["image", "limit", "time (s)", "peak growth (MiB)", "scratch (GiB)"]
            print_heading("MONAI's UNet to labels, from memmap to memmap", columns)
            print_row(in_fresh_process(huge, exported("MONAI UNet", labels=True), folder))


if __name__ == "__main__":
    main()
