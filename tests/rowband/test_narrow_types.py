"""Arrays of the narrow types that ml_dtypes adds to NumPy are widened."""

import numpy as np
import pytest
from drafting import Draft, Sliced
from scaffold import noise, peak_growth

import rowband as rb

ml_dtypes = pytest.importorskip("ml_dtypes")

WEIGHT = noise(2, 2, 3, 3)


def loaded(*ops):
    draft = Draft()
    y = draft("Conv", draft.input(noise(1, 2, 5, 5)), WEIGHT)
    for op in ops:
        y = draft(op, y)
    return draft.load(y)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
@pytest.mark.parametrize("size", [8, 400])
def test_inputs(name, size):
    x = noise(1, 2, size, size).astype(getattr(ml_dtypes, name))
    for model in (rb.Conv2d(WEIGHT), loaded(), loaded("Floor")):
        expected = model(x.astype(np.float32))
        for given in (x, x, Sliced(x)):
            np.testing.assert_array_equal(model(given), expected, strict=True)


def test_weights():
    weight, x = WEIGHT.astype(ml_dtypes.bfloat16), noise(2, 6, 6)
    np.testing.assert_array_equal(rb.Conv2d(weight)(x), rb.Conv2d(np.float32(weight))(x))


def test_dask_arrays():
    x = noise(4, 2, 8, 8).astype(ml_dtypes.bfloat16)
    lazy = pytest.importorskip("dask.array").from_array(x, (2, 2, 8, 8))
    for model in (rb.Conv2d(WEIGHT), loaded(), loaded("Floor")):
        np.testing.assert_array_equal(model(lazy).compute(scheduler="sync"), model(x))


def test_a_large_image_is_not_widened_whole():
    x, model = (
        np.ones((1, 4000, 4000), ml_dtypes.bfloat16),
        rb.Conv2d(np.ones((1, 1, 1, 1)), stride=8),
    )
    assert peak_growth(lambda: model(x, memory_limit="8MiB")) < x.nbytes


def test_out_is_refused():
    with pytest.raises(TypeError, match="read but not written"):
        rb.Conv2d(WEIGHT)(noise(2, 4, 4), out=np.zeros((2, 2, 2), ml_dtypes.bfloat16))
