"""The slow checks: tests on other builds and CPUs, under stress and at huge sizes.

See docs/testing.md.
"""

import argparse
import os
import platform
import subprocess
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import records

from rowband.machine.isa import supported_isas
from rowband.machine.system import usable_cores

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build"

KERNEL_TESTS = "@tests/support/kernel_tests.txt"
SANITIZERS = "-O1 -g1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover"
# These are slow, and reach no compiled code that the others miss.
NOT_SANITIZED = [
    "engine/test_instruction_sets.py",
    "rowband/cli",
    "rowband/test_cluster.py",
    "rowband/test_dask*.py",
]
# Each emulated CPU, with the kernels that it must be given.
CPUS = {
    "x86_64": {"Haswell": "avx2", "Nehalem": "baseline", "SandyBridge": "baseline"},
    "aarch64": {"cortex-a53": "baseline"},
}
SUBSETS = {
    # QEMU 7.2 faults on the lanes that a masked load leaves out, which a real CPU does not.
    "Haswell": "not no_byte_beyond_an_array",
    # It runs Nehalem's code. What is in question is only that it is not given Haswell's.
    "SandyBridge": "exact_on_small_integers or test_forward",
}

# With one of these set, a check may test less than it should, so its pass is not recorded.
OVERRIDES = ("ROWBAND_TEST_EXAMPLES", "ROWBAND_SOAK_SECONDS", "ROWBAND_ISA", "PYTEST_ADDOPTS")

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
            env={"ROWBAND_TEST_EXAMPLES": str(self.examples), **os.environ, **self.environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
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


def emulated(architecture, python, environment, *qemu_options):
    return [
        Session(
            f"{architecture} {cpu}",
            [KERNEL_TESTS, "-m", "not heavy", "-k", SUBSETS.get(cpu, "")],
            environment | {"ROWBAND_TEST_ISA": isa, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            4,
            (f"qemu-{architecture}", "-cpu", cpu, *qemu_options, python),
        )
        for cpu, isa in CPUS[architecture].items()
    ]


def sanitizers():
    best, *others = supported_isas()
    environment = build("sanitizers", f"--flags={SANITIZERS}", "--isas", best, *others, CC="gcc")
    headers = f"-I{np.get_include()}", f"-I{sysconfig.get_path('include')}"
    module = HERE / "guard_pages.c", "-o", BUILD / "sanitizers/lib/guard_pages.so"
    output("gcc", "-shared", "-fPIC", *SANITIZERS.split(), *headers, *module)
    # Without libstdc++ at the start, the sanitizer aborts at the first C++ exception.
    runtimes = (output("gcc", f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++"))
    environment |= {
        "LD_PRELOAD": " ".join(runtimes),
        # Python frees little at exit, so leaks are left to the soak.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    guarded = ["-p", "guard_pages"]
    everything = ["tests/engine", "tests/rowband", "tests/hardening/test_sanitizers.py"]
    everything += [f"--ignore-glob=*tests/{path}" for path in NOT_SANITIZED]
    everything += ["-m", "not (peers or resident or forks)"]
    # Much the longest session, so it is spread over the cores.
    everything += ["--numprocesses=auto"]
    return [
        *on_each_isa("sanitizers", [best], [*guarded, *everything], environment, 20),
        *on_each_isa("sanitizers", others, [*guarded, KERNEL_TESTS], environment, 10),
    ]


def clang():
    isas = supported_isas()
    environment = build("clang", "--isas", *isas, CC="clang", LDSHARED="clang -shared")
    return on_each_isa("clang", isas, [KERNEL_TESTS], environment, 10)


def cpus():
    graphs = ["tests/engine/test_random_graphs.py"]
    return [
        *emulated(platform.machine(), sys.executable, {}),
        *on_each_isa("random graphs", supported_isas()[1:], graphs, {}, 20),
    ]


def cross():
    (architecture,) = CPUS.keys() - {platform.machine()}
    system = BUILD / f"python-{architecture}"
    if not system.exists():
        output(HERE / "foreign_python.sh", architecture, system, PYTHON=sys.executable)
    python = (system / "usr/bin/python3").resolve()
    compiler = f"{architecture}-linux-gnu-gcc"
    environment = build(
        "cross",
        "--isas",
        *CPUS[architecture].values(),
        _PYTHON_HOST_PLATFORM=f"linux-{architecture}",
        CC=compiler,
        LDSHARED=f"{compiler} -shared",
        CFLAGS=f"-I'{system}/usr/include/{python.name}' -idirafter '{system}/usr/include'",
    )
    return emulated(architecture, str(python), environment, "-L", str(system))


def soak():
    return [Session("soak", ["-rP", "-m", "soak", "tests/hardening"], {})]


def huge():
    return [Session("huge", ["-m", "huge", "tests/hardening"], {})]


def run(checks, root=ROOT):
    """Run the checks, given by name as functions that prepare their sessions, and record each one
    as it ends. Returns the names of those that failed."""
    fingerprint, started = records.fingerprint(root), time.monotonic()
    whole = not any(map(os.environ.get, OVERRIDES))

    def conclude(name):
        try:
            passed = all(list(sessions.map(Session.passes, checks[name]())))
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"== {name} could not be prepared: {error}", flush=True)
            passed = False
        if whole or not passed:
            records.record(name, fingerprint if passed else None, root)
        outcome = ("passed" if whole else "passed, not recorded") if passed else "FAILED"
        return passed, f"test-{name}: {outcome} after {time.monotonic() - started:.0f} s"

    # One queue for the sessions of all the checks, so that no core waits for a check to end.
    with ThreadPoolExecutor(usable_cores()) as sessions, ThreadPoolExecutor() as preparations:
        try:
            outcomes = dict(zip(checks, preparations.map(conclude, checks), strict=True))
        finally:
            sessions.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, start no more
    for _, line in outcomes.values():
        print(line)
    return [name for name, (passed, _) in outcomes.items() if not passed]


def main():
    known = {check.__name__: check for check in (sanitizers, cross, cpus, clang, soak, huge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=[*records.CHECKS, "due", "all"])
    chosen = parser.parse_args().check
    names = {"all": records.CHECKS, "due": records.due()}.get(chosen, [chosen])
    if chosen == "due":
        for name in (name for name in records.CHECKS if name not in names):
            print(f"test-{name}: not run; it has passed on this engine and build")
    # If set, it makes NumPy's BLAS use instructions that an emulated CPU may lack.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    failed = run({name: known[name] for name in names})
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
