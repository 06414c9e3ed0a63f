"""The sanitized run notices the faults that it is there to find."""

import mmap

import numpy as np
import pytest
from scaffold import run_python

from rowband.engine import _memory

pytestmark = pytest.mark.sanitized


def test_the_tests_own_arrays_end_at_a_page_and_start_full_of_nan():
    values = np.empty(99, np.float32)
    assert (values.ctypes.data + values.nbytes) % mmap.PAGESIZE == 0 and np.isnan(values).all()


@pytest.mark.parametrize("size", [100, 1 << 20])
def test_a_workspace_is_full_of_nan_each_time(size):
    for _ in range(2):
        values = np.frombuffer(_memory.workspaces.take(size), np.float32)
        assert np.isnan(values).all()
        values[:] = 0
        del values


@pytest.mark.parametrize(
    ("array", "report"),
    [
        ("np.ones(99, 'f4')", "SEGV"),
        ("np.frombuffer(_memory.workspaces.take(4 * 99), 'f4')", "heap-buffer-overflow"),
    ],
)
@pytest.mark.parametrize("call", ["rb.Crop(0)(too_long)", "rb.Crop(0)(fits, out=too_long)"])
def test_a_kernel_that_goes_one_element_too_far_is_stopped(array, report, call):
    code = f"""
        import guard_pages
        from rowband.engine import _memory
        fits = noise(1, 1, 50)
        too_long = np.lib.stride_tricks.as_strided({array}[1:], fits.shape, (0, 0, 8))
        {call}
    """
    assert f"AddressSanitizer: {report}" in run_python(code, succeed=False)
