"""ONNX's own node tests on plain numeric tensors, by its own runner. All pass but those listed."""

import functools
import re
import types
import unittest
import warnings

import onnx.backend.test
import pytest
from onnx.backend.test.loader import load_model_tests
from scaffold import ROOT

import rowband as rb
from rowband._importers.onnx.nodes import ELEMENTS
from rowband._importers.onnx.operators import OPERATORS, add_rare_operators
from rowband._importers.onnx.upgrades import UPGRADES
from rowband.ort import backend

REFUSED = {
    "text and classical learning": "tfidfvectorizer|ai_onnx_ml_",
    "training": "adagrad|adam|(nesterov_)?momentum|training_dropout(?!_zero)",
    "Scan of opset 8": "scan_sum$",
    "packed weights": "dequantizepacked|(un)?pack_(?!.*expanded)",
    "pictures' files, optionals and previews": "image_decoder|optional_|flexattention(?!.*expand)",
}
DIFFERENT = {
    "they expect NumPy's random numbers": "bernoulli",
    "it counts taps beyond the padding": "averagepool_3d_dilations_large.*pad_is_1.*True",
    "they ask for more than the type's rounding": "logsoftmax_small_log|sce_small_loss|dft_inverse",
}


def among(reasons, name):
    return any(re.match(f"test_({pattern})", name) for pattern in reasons.values())


@functools.cache
def official():
    """The runner's class of node tests, and the names of those that have only plain tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
        runtime = types.SimpleNamespace(prepare=backend.prepare, supports_device="CPU".__eq__)
        tests = onnx.backend.test.BackendTest(runtime).test_cases["OnnxBackendNodeModelTest"]
    graphs = {case.name: case.model.graph for case in cases}
    return tests, [
        name
        for name, graph in graphs.items()
        if all(
            port.type.tensor_type.elem_type in ELEMENTS for port in (*graph.input, *graph.output)
        )
    ]


def test_official_cases():
    (tests, names), surprises, passed = official(), {}, 0
    for name in names:
        try:
            getattr(tests(), f"{name}_cpu")()
            passed += 1
        except (rb.RowbandError, AssertionError, unittest.SkipTest) as error:
            reasons = {rb.UnsupportedError: REFUSED, AssertionError: DIFFERENT}.items()
            if not any(isinstance(error, kind) and among(each, name) for kind, each in reasons):
                surprises[name] = repr(error)[:200]
    assert not surprises
    assert passed > 0.9 * len(names)


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_the_manual_lists_exactly_the_supported_operators(domain):
    heading = "## ONNX Runtime's operators" if domain else "## Operators"
    table = (ROOT / "docs/onnx.md").read_text().split(heading)[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    listed = [domain + name for name in re.findall(r"`(\w+)`", " ".join(cells))]
    add_rare_operators()
    known = (name for name in {*OPERATORS, *UPGRADES} if ("." in name) == bool(domain))
    assert sorted(listed) == sorted(known)
