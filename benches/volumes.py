"""Race networks for volumes against ONNX Runtime, OpenVINO and torch, and check their memory."""

import functools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import models
from contest import Runner, Target, parse_options, race_group
from measuring import print_heading, print_row, status_bytes, verdict

from rowband.machine.sizes import format_bytes

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

TARGET = Target(3.0, 1.5)
TOLERANCE = 2e-3  # OpenVINO, the fastest peer, differs by up to 1e-3 on networks with norms
SHAPES = {
    "nnU-Net": (1, 128, 128, 128),
    "nnU-Net, anisotropic": (1, 32, 192, 192),
    "nnU-Net, residual": (1, 96, 96, 96),
    "MONAI UNet": (1, 128, 128, 128),
    "MONAI BasicUNet": (1, 96, 96, 96),
    "MONAI DynUNet": (1, 96, 96, 96),
    "MONAI SegResNet": (1, 128, 128, 128),
    "video ResNet-18": (3, 16, 112, 112),
}
LARGE = {"whole-volume U-Net": (1, 256, 256, 256), "nnU-Net": (1, 256, 256, 256)}
LIMIT_BYTES, MOST_SLOWDOWN = 512 << 20, 2.0


class Case(NamedTuple):
    path: str
    shapes: dict[str, tuple[int, ...]]
    name: str

    input = models.Case.input


def torch_module(case: Case, threads: int, channels_last: bool) -> Runner:
    import torch
    import volume_networks

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    module = volume_networks.module(case.name).to(memory_format=layout)
    return lambda feed: (
        module(torch.from_numpy(feed["x"]).to(memory_format=layout)).contiguous().numpy()
    )


FIELD = models.FIELD | {
    "torch": functools.partial(torch_module, channels_last=False),
    "torch, channels last": functools.partial(torch_module, channels_last=True),
}


def limited(case: Case, threads: int) -> Runner:
    import rowband as rb

    model = rb.load(case.path)

    def run(feed: dict[str, Any]) -> Any:
        with tempfile.TemporaryDirectory(dir=Path(case.path).parent) as folder:
            return model(feed, threads, LIMIT_BYTES, scratch=folder)

    return run


def _measure(engine: Callable[..., Runner], case: Case, threads: int) -> tuple[float, int]:
    Path("/proc/self/oom_score_adj").write_text("1000")  # so that no other process is killed
    run, feed, times = engine(case, threads), case.input(), []
    for _ in range(2):
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return min(times), status_bytes("VmHWM")


def in_own_process(*arguments: Any) -> tuple[float, int] | None:
    """Its seconds and the process's peak memory, or None if that is killed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_measure, *arguments).result()
        except BrokenProcessPool:
            return None


def check_memory(name: str, case: Case, threads: int) -> None:
    print_heading(f"{name}, {threads} threads", ["engine", "seconds", "the process's peak"])
    within = f"rowband within {format_bytes(LIMIT_BYTES)}"
    # Not MNN, whose sizes overflow 32 bits on these volumes.
    names = "rowband", "onnxruntime", "openvino", "torch"
    field = {within: limited} | {name: FIELD[name] for name in names}
    found = {engine: in_own_process(run, case, threads) for engine, run in field.items()}
    for engine, each in found.items():
        print_row(
            [engine, *((f"{each[0]:.1f}", format_bytes(each[1])) if each else ("killed", ""))]
        )
    slowdown = found[within][0] / found["rowband"][0]
    met = verdict(slowdown <= MOST_SLOWDOWN)
    print(f"\nThe limit takes **{slowdown:.2f}** of the time (target {MOST_SLOWDOWN}: {met}).")


def main() -> None:
    import volume_networks

    def cases(shapes: dict[str, tuple[int, ...]]) -> dict[str, Case]:
        return {
            f"{name} {'x'.join(map(str, shape[1:]))}": Case(
                str(volume_networks.exported(name)), {"x": (1, *shape)}, name
            )
            for name, shape in shapes.items()
        }

    options = parse_options(__doc__, ["networks", "memory"])
    if "networks" in options.groups:
        race_group("volumes", cases(SHAPES), FIELD, TARGET, options, tolerance=TOLERANCE)
    for name, case in cases(LARGE).items() if "memory" in options.groups else ():
        if options.match in name:
            check_memory(name, case, max(options.threads))


if __name__ == "__main__":
    main()
