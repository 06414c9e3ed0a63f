"""A pytest plugin for a build on emulated_cpu.h: the CPU has just ROWBAND_TEST_FEATURES."""

import os

from rowband.machine import isa

isa._cpu_features = lambda: dict.fromkeys(os.environ["ROWBAND_TEST_FEATURES"].split(), True)
