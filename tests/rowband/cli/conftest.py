import numpy as np
import pytest
from commands import save_enlarger, save_mixer


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with models that return their input of 1 to 4 channels."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for channels in range(1, 5):
        save_mixer(f"same{channels}.onnx", np.eye(channels))
    return tmp_path


@pytest.fixture
def enlarger(folder):
    save_enlarger("double.onnx")
