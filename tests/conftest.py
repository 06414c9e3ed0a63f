import faulthandler
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from rowband.engine.kernel_set import kernels
from rowband.machine.system import system

for variable in ("ROWBAND_COSTS", "ROWBAND_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.pop(variable, None)

# BLAS's idle threads spin, in every process that the tests start, on cores that other tests need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# ROWBAND_TEST_EXAMPLES lengthens the property tests for a soak.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("ROWBAND_TEST_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    """Under Wine, zarr's event loop now and then sleeps on while a call waits for it. A timer
    bounds each sleep."""
    if sys.platform == "win32" and "WINEPREFIX" in os.environ:
        import asyncio

        def wake(loop):
            loop.call_later(0.1, wake, loop)

        class Wakeful(asyncio.WindowsSelectorEventLoopPolicy):
            def new_event_loop(self):
                wake(loop := super().new_event_loop())
                return loop

        asyncio.set_event_loop_policy(Wakeful())


@pytest.fixture(autouse=True)
def _no_endless_wait():
    """On Windows, a test that hangs ends the run, with every thread's traceback."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(180, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def pytest_sessionstart():
    """A run that is meant for one build or instruction set must not pass on another."""
    assert kernels.__file__.startswith(os.environ.get("ROWBAND_TEST_BUILD", ""))
    assert kernels.__name__.endswith(os.environ.get("ROWBAND_TEST_ISA", ""))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """xdist heeds no CPU quota. Past eight workers, starting them takes what they save."""
    return min(system.usable_cores(), 8)


def pytest_runtest_setup(item):
    markers = {marker.name for marker in item.iter_markers()}
    if "linux" in markers and sys.platform != "linux":
        pytest.skip("only for Linux")
    if markers & {"posix", "forks"} and os.name != "posix":
        pytest.skip("only for POSIX systems")


def pytest_ignore_collect(collection_path, config):
    """These files import torch to define their modules, which the other runs do without."""
    is_of_peers = config.option.markexpr == "peers"
    needs_torch = collection_path.name in ("test_torch_compile.py", "test_spandrel.py")
    return (needs_torch and not is_of_peers) or None
