"""Ctrl-C stops every long computation, wherever its time goes.

A timer on the process's CPU time stands for the key, so a busy machine changes nothing. Each call
would take from ten seconds to hours.
"""

import pytest
from scaffold import run_python

pytestmark = [pytest.mark.heavy, pytest.mark.posix]

PRELUDE = """
import signal, time
import numpy as np, rowband as rb
from drafting import Draft
from recurrent_reference import Net
from rowband._graph.matrices import matmul, numpy_matmul
from rowband.engine.kernel_set import kernels
from scaffold import *

def ones(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)

def onnx_product(a, b):
    draft = Draft()
    draft.feed, draft.values = {"a": a, "b": b}, {}
    model = draft.load(*draft.known("MatMul", ["a", "b"], [None]))
    return lambda: model([a, b])

def stop(call):
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    started = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.5)
    try:
        call()
    except KeyboardInterrupt:
        late = time.process_time() - started - 0.5
        # Signals are looked for after so much arithmetic, which the sanitizers slow 25 times.
        slowness = max(1, kernels.fma_seconds() / 8e-10)
        assert late < 2 * slowness, f"{late:.1f} s of CPU time after the signal"
    else:
        raise SystemExit("not interrupted")
    assert np.float32(1e-40) * np.float32(1) != 0
    assert (matmul(ones(300, 300), ones(300, 300), threads=2) == 300).all()
"""

CALLS = {
    "product": "onnx_product(np.zeros((40000, 4000), 'f'), np.zeros((4000, 4000), 'f'))",
    "stack of large products": "lambda: matmul(ones(2, 90000, 3000), ones(2, 3000, 2000), 2)",
    "stack of small products": "lambda: matmul(ones(100000, 1, 500), ones(100000, 500, 500), 2)",
    "integer product": "onnx_product(*[np.ones((3000, 3000), np.int32)] * 2)",
    "float64 product": "lambda: numpy_matmul(*[np.zeros((9000, 9000))] * 2)",
    "large filter": "lambda: rb.conv2d(ones(1, 1010, 90000), np.ones((1, 1, 999, 999)), threads=2)",
    "large volume": "lambda: rb.conv3d(ones(48, 400, 400, 400), noise(1, 48, 5, 5, 5), threads=2)",
    "large pool": "lambda: rb.MaxPool2d(700, 1)(ones(1, 704, 20000), threads=2)",
}


@pytest.mark.parametrize("name", CALLS)
def test_products_and_windows(name):
    run_python(f"stop({CALLS[name]})", prelude=PRELUDE, timeout=60, OPENBLAS_NUM_THREADS="1")


@pytest.mark.parametrize(
    ("net", "shape"),
    [("Net('lstm', 8, 1024)", (300, 200, 8)), ("Net('gru', 8, 256, 3, 'reverse')", (300000, 1, 8))],
)
def test_recurrent_layers(net, shape):
    run_python(
        f"""
        layer, x = {net}.build(), noise(3, 2, 8)
        expected = layer(x)
        stop(lambda: layer(ones{shape}, threads=2))
        np.testing.assert_equal(layer(x), expected)
        """,
        prelude=PRELUDE,
    )
