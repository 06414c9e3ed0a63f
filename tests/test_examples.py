"""What `make demo` runs."""

import re
import subprocess
import sys

import numpy as np
from PIL import Image
from scaffold import ROOT

EXAMPLES = ROOT / "examples"


def run_example(name, picture):
    line = [sys.executable, EXAMPLES / name, "-o", picture]
    report = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert "workspace" in report
    with Image.open(picture) as image:
        return report, np.asarray(image, float)


def test_the_demo_denoises_as_much_as_it_says(tmp_path):
    report, picture = run_example("demo.py", tmp_path / "denoised.png")
    with Image.open(EXAMPLES / "astronaut.jpg") as image:
        clean = np.asarray(image)
    below_captions = slice(40, None)
    before, after = (np.mean((half - clean)[below_captions] ** 2) for half in np.hsplit(picture, 2))
    gain = 10 * np.log10(before / after)
    assert gain > 8
    assert abs(float(re.search(r"a gain of (\S+) dB", report)[1]) - gain) < 0.3
    assert (EXAMPLES / "denoiser.onnx").stat().st_size < 300_000


def test_the_filter_bank_draws_six_different_panels(tmp_path):
    _, picture = run_example("filter_bank.py", tmp_path / "filters.png")
    assert picture.shape == (1024, 1536, 3)
    panels = [panel for row in np.vsplit(picture, 2) for panel in np.hsplit(row, 3)]
    assert len({panel.std() for panel in panels if panel.std() > 5}) == 6
