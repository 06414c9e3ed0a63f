"""`rowband run` on a checkpoint gives spandrel's result. ROWBAND_ALL_CHECKPOINTS=1 tries each."""

import os
import sys

import checkpoints
import numpy as np
import pytest
import torch
from commands import fails, succeeds

from rowband._importers.torch import checkpoints as importer
from rowband._importers.torch.samples import sorting_stably

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::UserWarning:torch")]

NAMES = list(checkpoints.OPTIONS) if os.environ.get("ROWBAND_ALL_CHECKPOINTS") else ["SRFormer"]
PER_SIZE = {"CodeFormer", "HVICIDNet", "IPT", "MPRNet", "Uformer"}
REFUSED = {
    "LaMa": "needs a mask",
    "MAT": "needs a mask",
    "GFPGAN": "at each call",
    "AuraSR": "at each call",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def assert_runs_as_spandrel(sides, warning=None):
    described = importer._described(torch.load("net.pth"))
    x = torch.rand(1, described.input_channels, *sides)
    np.save("in.npy", x.numpy())
    succeeds("run net.pth in.npy -o out.npy --threads 1", warning)
    with sorting_stably():
        np.testing.assert_allclose(np.load("out.npy"), described(x), atol=5e-4, equal_nan=False)


@pytest.mark.parametrize("name", NAMES)
def test_an_architecture(name):
    checkpoints.save_checkpoint(name, "net.pth")
    if name in REFUSED:
        fails("convert net.pth", REFUSED[name])
        return
    for sides in (37, 43), (140, 50):
        assert_runs_as_spandrel(sides, "exported again" if name in PER_SIZE else None)


def test_every_architecture_is_listed():
    checkpoints.save_checkpoint("Compact", "net.pth")
    importer._described(torch.load("net.pth"))  # which adds the extra ones
    known = {each.architecture.id for each in sys.modules["spandrel"].MAIN_REGISTRY}
    assert known == {name.partition(".")[0] for name in checkpoints.OPTIONS}


def test_a_checkpoint_without_open_sizes_is_run_but_not_converted(monkeypatch, tmp_path):
    checkpoints.save_checkpoint("Compact", "net.pth")
    network = sys.modules["spandrel.architectures.Compact"].Compact
    forward = network.forward
    monkeypatch.setattr(network, "forward", lambda self, x: forward(self, x) * 9 / int(x.shape[2]))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert_runs_as_spandrel((21, 18), "rowband: warning: RealESRGAN Compact is exported again")
    fails("convert net.pth", "no one ONNX file takes every size")
    assert not list(tmp_path.rglob("*.onnx"))
