"""Each kind of trouble in soak.py, in a process of its own."""

import os
import subprocess

import pytest
from scaffold import ROOT, run_python

pytestmark = pytest.mark.soak

HERE = ROOT / "tests/hardening"
SECONDS = float(os.environ.get("ROWBAND_SOAK_SECONDS", "20"))
PRELUDE = f"import sys; sys.path.insert(0, {str(HERE)!r}); import soak\n"


def soak(trouble, seconds=SECONDS, code="", **options):
    code += f"\nsoak.soak({trouble}, {seconds})"
    return run_python(code, prelude=PRELUDE, timeout=seconds + 600, **options)


@pytest.mark.parametrize("trouble", ["callers", "forks", "interrupts", "full_address_space"])
def test_no_hang_leak_or_wrong_bit(trouble):
    print(soak(f"soak.{trouble}"))


def test_every_request_for_memory_or_a_thread_may_be_refused(tmp_path):
    library = tmp_path / "failing_allocations.so"
    command = ["cc", "-shared", "-fPIC", "-O1", HERE / "failing_allocations.c", "-o", library]
    subprocess.run(command, check=True)
    print(soak("soak.refused_requests", LD_PRELOAD=str(library)))


def test_the_soak_notices_a_leak():
    code = "def leak(jobs, tally): tally[soak.LIBC.malloc(400_000) != 0] += 1"
    assert "something leaks" in soak("leak", 0, code, succeed=False)
