"""From a NIfTI scan to labels with an nnU-Net of TotalSegmentator's shape, beside its predictor.

The weights are seeded and the scan is a phantom. Each run is a whole process, with its imports.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from measuring import print_heading, print_row

from rowband.machine.sizes import format_bytes

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

# Of its model for 3 mm voxels. The scan is a trunk at that spacing, as z, y and x.
CLASSES, FEATURES, PATCH = 118, (32, 64, 128, 256, 320), (112, 112, 128)
SCAN = 280, 140, 170
LIMITS = {"rowband": [], "rowband within 512 MiB": ["--memory-limit", "512MiB", "--scratch"]}


def network() -> Any:
    import torch
    import volume_networks

    volume_networks.architectures._allow_torchvision()
    torch.manual_seed(0)
    return volume_networks.nnunet(CLASSES, FEATURES).eval()


def save_phantom(path: Path) -> None:
    """Blobs of tissue in air, already normalised."""
    rng, grid = np.random.default_rng(0), np.ogrid[*(slice(-1, 1, 1j * n) for n in SCAN)]
    body = grid[1] ** 2 + grid[2] ** 2 < 0.8
    values = rng.normal(0, 0.1, SCAN)
    for *centre, radius, level in rng.uniform(-0.8, 0.8, (40, 5)):
        values += level * (
            sum((a - c) ** 2 for a, c in zip(grid, centre, strict=True)) < radius**2 / 4
        )
    scan = np.where(body, values, -2).astype(np.float32)
    nibabel.save(nibabel.Nifti1Image(scan.T, np.diag([3, 3, 3, 1])), path)


def predict_with_nnunet(source: str, target: str) -> None:
    import architectures
    import torch

    scan = nibabel.load(source)
    x = torch.from_numpy(np.ascontiguousarray(scan.get_fdata(dtype=np.float32).T))[None]
    predictor = architectures.nnunet_predictor([network()], PATCH, CLASSES)
    labels = predictor.predict_logits_from_preprocessed_data(x).numpy().argmax(0)
    nibabel.save(nibabel.Nifti1Image(labels.astype(np.uint8).T, scan.affine), target)


def timed(*arguments: object) -> tuple[float, int]:
    """The seconds and the peak memory of a Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss << 10


def export(path: str) -> None:
    from zoo import export

    Path(path).symlink_to(export(network, "TotalSegmentator", (1, 1, 32, 48, 64), (2, 3, 4), False))


def main() -> None:
    with tempfile.TemporaryDirectory(dir=Path.home()) as name:
        model, scan, theirs, ours = (
            Path(name, n) for n in ("net.onnx", "ct.nii.gz", "a.nii.gz", "b.nii.gz")
        )
        timed(__file__, "--export", model)
        save_phantom(scan)
        columns = ["", "seconds", "the process's peak", "the same labels"]
        print_heading(f"A scan of {'x'.join(map(str, SCAN))} to {CLASSES} classes", columns)
        seconds, peak = timed(__file__, "--nnunet", scan, theirs)
        print_row(["nnU-Net's predictor", f"{seconds:.0f}", format_bytes(peak), ""])
        windows = "--patch", "x".join(map(str, PATCH)), "--convention", "nnunet", "--labels"
        for title, limit in LIMITS.items():
            options = *windows, *limit, *[name] * bool(limit), "-o", ours
            seconds, peak = timed("-m", "rowband", "run", model, scan, *options)
            same = np.equal(*(np.asarray(nibabel.load(each).dataobj) for each in (ours, theirs)))
            print_row([title, f"{seconds:.0f}", format_bytes(peak), f"{same.mean():.2%}"])
            ours.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", help=argparse.SUPPRESS)
    parser.add_argument("--nnunet", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.export:
        export(given.export)
    elif given.nnunet:
        predict_with_nnunet(*given.nnunet)
    else:
        main()
