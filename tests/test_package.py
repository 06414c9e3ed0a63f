"""A wheel made from the sdist works outside the checkout, with NumPy alone."""

import subprocess
import sys

import pytest
from scaffold import ROOT

CHECK = """
import importlib.util, numpy as np, rowband as rb
assert "site-packages" in rb.__file__
assert not any(map(importlib.util.find_spec, ("engine", "planner", "machine", "scipy")))
assert (rb.conv2d(np.ones((2, 9, 9)), np.ones((4, 2, 3, 3))) == 18).all()
try:
    rb.calibrate()
except ImportError as error:
    print(error)
"""


@pytest.mark.package
def test_wheel_from_sdist(tmp_path):
    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    (wheel,) = tmp_path.glob("dist/*-cp311-abi3-*.whl")
    assert wheel.stat().st_size < 5e6
    run(sys.executable, "-m", "venv", "clean")
    run("clean/bin/python", "-m", "pip", "install", wheel)
    assert "pip install scipy" in run("clean/bin/python", "-c", CHECK)
