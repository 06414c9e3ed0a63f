import os
import subprocess
import sys

import pytest
from scaffold import ROOT, run_python

import rowband as rb
from rowband.engine import _pool
from rowband.engine.kernel_set import kernels
from rowband.machine.isa import supported_isas
from rowband.planner.requests import MOST_THREADS

KERNEL_TESTS = "@tests/support/kernel_tests.txt"
GRAPHS = "tests/engine/test_random_graphs.py"


def test_the_planner_knows_the_engine():
    assert rb.Machine.detect().vectors[:2] == (kernels.lanes, kernels.registers)
    assert _pool.most_threads == MOST_THREADS


@pytest.mark.parametrize("isa", supported_isas())
def test_only_the_chosen_kernels_are_imported(isa):
    modules = run_python("import sys; rb.Conv2d; print(*sys.modules)", ROWBAND_ISA=isa).split()
    compiled = {name for name in modules if name.endswith(("_avx512", "_avx2", "_baseline"))}
    assert compiled == {f"rowband.engine.{name}_{isa}" for name in ("_kernels", "_recurrence")}


@pytest.mark.parametrize("isa", [isa for isa in supported_isas() if isa != rb.Machine.detect().isa])
@pytest.mark.parametrize(
    ("tests", "examples"), [([KERNEL_TESTS, "--deselect", GRAPHS], "20"), ([GRAPHS], "4")]
)
def test_the_kernel_tests_pass_on_the_other_sets(isa, tests, examples):
    """Random graphs are slow to plan, so `make test-cpus` has the longer run of those."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *tests],
        cwd=ROOT,
        env={"ROWBAND_TEST_EXAMPLES": examples, **os.environ, "ROWBAND_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
