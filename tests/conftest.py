import os
import signal

from hypothesis import HealthCheck, settings

from rowband.engine.kernel_set import kernels

for variable in ("ROWBAND_COSTS", "ROWBAND_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.pop(variable, None)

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


def pytest_sessionstart():
    """A run that is meant for one build or instruction set must not pass on another."""
    assert kernels.__file__.startswith(os.environ.get("ROWBAND_TEST_BUILD", ""))
    assert kernels.__name__.endswith(os.environ.get("ROWBAND_TEST_ISA", ""))
