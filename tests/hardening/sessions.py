"""What the slow checks are made of: builds, and runs of pytest."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build"

KERNEL_TESTS = "@tests/support/kernel_tests.txt"

# The builds share the C that Cython writes, and each uses every core.
BUILDING = threading.Lock()


class Session(NamedTuple):
    """One run of pytest."""

    title: str
    arguments: list[str]
    environment: dict[str, str]
    examples: int = 40  # for each property test, unless ROWBAND_TEST_EXAMPLES is set
    python: tuple[str, ...] = (sys.executable,)

    def passes(self):
        # A sanitizer's report would die with the process if pytest captured the descriptors.
        options = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
        result = subprocess.run(
            [*self.python, "-m", "pytest", *options, *self.arguments],
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            env={"ROWBAND_TEST_EXAMPLES": str(self.examples), **os.environ, **self.environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        print(f"== {self.title}: exit status {result.returncode}\n{result.stdout}", flush=True)
        return result.returncode == 0


def output(*command, **environment):
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def build(name, *options, **environment):
    """Returns the environment in which tests use this build, and refuse any other."""
    with BUILDING:
        output(sys.executable, HERE / "build_variant.py", name, *options, **environment)
    folder = str(BUILD / name / "lib")
    return {"PYTHONPATH": folder, "ROWBAND_TEST_BUILD": folder}


def on_each_isa(title, isas, arguments, environment, examples):
    return [
        Session(f"{title}, {isa}", arguments, environment | {"ROWBAND_ISA": isa}, examples)
        for isa in isas
    ]
