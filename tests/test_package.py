"""Installed as a user would install it, the package works outside the checkout with NumPy alone."""

import subprocess
import sys
import zipfile

import pytest
from scaffold import ROOT

pytestmark = pytest.mark.package

CHECK = """
import importlib.metadata, importlib.util, numpy as np, rowband as rb
assert "site-packages" in rb.__file__
installed = {package.name for package in importlib.metadata.distributions()}
assert installed - {"pip", "setuptools"} == {"numpy", "rowband"}, installed
assert not any(map(importlib.util.find_spec, ("engine", "planner", "machine")))
assert importlib.metadata.version("rowband") == rb.__version__

assert (rb.conv2d(np.ones((2, 9, 9)), np.ones((4, 2, 3, 3))) == 18).all()

weights = {"weight_ih_l0": np.full((8, 3), 1 / 3), "weight_hh_l0": np.zeros((8, 2))}
y, _ = rb.LSTM.from_state_dict(weights)(np.ones((2, 1, 3)))
gate = 1 / (1 + np.exp(-1))
cells = gate * np.tanh(1) * np.array([1, 1 + gate])
np.testing.assert_allclose(y[:, 0, 0], gate * np.tanh(cells), rtol=1e-5)

try:
    rb.calibrate()
except ImportError as error:
    print(error)
"""


def run(folder, *command):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_use(folder, source):
    run(folder, sys.executable, "-m", "venv", "clean")
    run(folder, "clean/bin/python", "-m", "pip", "install", source)
    assert "pip install scipy" in run(folder, "clean/bin/python", "-c", CHECK)
    assert "core" in run(folder, "clean/bin/rowband", "machine")


def test_a_wheel_made_from_the_sdist(tmp_path):
    run(tmp_path, sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    (wheel,) = tmp_path.glob("dist/*-cp311-abi3-*.whl")
    assert wheel.stat().st_size < 5e6
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "rowband/py.typed" in names
    assert {name.partition(".")[2] for name in names if name.endswith(".so")} == {"abi3.so"}
    install_and_use(tmp_path, wheel)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url(tmp_path):
    commit = run(ROOT, "git", "rev-parse", "HEAD").strip()
    install_and_use(tmp_path, f"git+{ROOT.as_uri()}@{commit}")
