import os

from hypothesis import HealthCheck, settings

for variable in ("ROWBAND_COSTS", "ROWBAND_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.pop(variable, None)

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
