"""ONNX's own node tests: each passes, or is refused for a reason that the manual gives."""

import collections
import functools
import re
import warnings

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from scaffold import ROOT

import rowband as rb
from rowband._importers.onnx.operators import OPERATORS

# Their expected results are rounded to 16 bits, which we widen.
NARROW = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
# It counts taps beyond the padding, which ONNX Runtime does not either.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
EXCEPTIONS = re.compile(
    r"in 3-D|output Indices|tensors of type|with to=|of (sequence|optional) type|training mode"
    r"|older than 11"
)


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = load_model_tests(kind="node")
    by_operator = collections.defaultdict(list)
    for case in every:
        graph = case.model.graph
        types = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
        if len(graph.node) == 1 and not types & NARROW and case.name != DISPUTED:
            by_operator[graph.node[0].op_type].append(case)
    return by_operator


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check(case):
    model = rb.load(case.model.SerializeToString())
    for inputs, expected in case.data_sets:
        feed = {p.name: as_array(x) for p, x in zip(model.get_inputs(), inputs, strict=True)}
        for actual, wanted in zip(model.run(None, feed), map(as_array, expected), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), case.name
            np.testing.assert_allclose(actual, wanted, case.rtol, 1e-6, err_msg=case.name)


@pytest.mark.parametrize("operator", OPERATORS)
def test_official_cases(operator):
    if not cases()[operator]:
        pytest.skip("this release of onnx has no case for it")
    passed = 0
    for case in cases()[operator]:
        try:
            check(case)
            passed += 1
        except rb.UnsupportedError as error:
            assert EXCEPTIONS.search(str(error)), case.name
    assert passed


def test_the_manual_lists_exactly_the_supported_operators():
    table = (ROOT / "docs/onnx.md").read_text().split("## Operators")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(OPERATORS)
