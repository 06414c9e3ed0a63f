"""The slow checks: tests on other builds and CPUs, under stress and at huge sizes.

See docs/testing.md.
"""

import argparse
import os
import platform
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import records
from installed import lowest, macos, windows
from sessions import BUILD, HERE, KERNEL_TESTS, ROOT, Session, build, on_each_isa, output

from rowband.machine.isa import supported_isas
from rowband.machine.system import system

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
    "aarch64": {"cortex-a53": "baseline", "cortex-a76": "baseline"},
}
SUBSETS = {
    # QEMU 7.2 faults on the lanes that a masked load leaves out, which a real CPU does not.
    "Haswell": "not no_byte_beyond_an_array",
    # It runs Nehalem's code. What is in question is only that it is not given Haswell's.
    "SandyBridge": "exact_on_small_integers or test_forward",
    # It differs from the A53 only in its dot products.
    "cortex-a76": "bytes or quantised",
}

# With one of these set, a check may test less than it should, so its pass is not recorded.
OVERRIDES = ("ROWBAND_TEST_EXAMPLES", "ROWBAND_SOAK_SECONDS", "ROWBAND_ISA", "PYTEST_ADDOPTS")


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


def lanes():
    """The kernels for AVX-512 and VNNI, whatever this CPU has beyond AVX2."""
    flags = f"-O1 -mno-avx512f -fno-strict-aliasing -Wno-psabi -include '{HERE}/emulated_cpu.h'"
    wide = build("lanes-16", f"--flags={flags} -DWITH_16_LANES", "--isas", "avx512", CC="gcc")
    narrow = build("lanes-8", f"--flags={flags}", "--isas", "avx2", CC="gcc")
    avx512, integers = "AVX512F AVX512DQ AVX512BW AVX512VL", "test_products or quantised"
    return [
        Session(
            f"emulated {features}",
            ["-p", "emulated_cpu", KERNEL_TESTS, "-m", "not heavy", "-k", subset],
            environment
            | {
                "PYTHONPATH": os.pathsep.join([environment["PYTHONPATH"], str(HERE)]),
                "ROWBAND_TEST_FEATURES": f"AVX2 FMA3 {features}",
            },
            10,
        )
        for environment, features, subset in [
            (wide, f"{avx512} AVX512VNNI", ""),
            (wide, avx512, integers),
            (narrow, "AVXVNNI", integers),
        ]
    ]


def cross():
    (architecture,) = CPUS.keys() - {platform.machine()}
    foreign = BUILD / f"python-{architecture}"
    if not foreign.exists():
        output(HERE / "foreign_python.sh", architecture, foreign, PYTHON=sys.executable)
    python = (foreign / "usr/bin/python3").resolve()
    compiler = f"{architecture}-linux-gnu-gcc"
    environment = build(
        "cross",
        "--isas",
        *CPUS[architecture].values(),
        _PYTHON_HOST_PLATFORM=f"linux-{architecture}",
        CC=compiler,
        LDSHARED=f"{compiler} -shared",
        CFLAGS=f"-I'{foreign}/usr/include/{python.name}' -idirafter '{foreign}/usr/include'",
    )
    return emulated(architecture, str(python), environment, "-L", str(foreign))


def soak():
    return [Session("soak", ["-rP", "-m", "soak", "tests/hardening"], {})]


def huge():
    return [Session("huge", ["-m", "huge", "tests/hardening"], {})]


def run(checks, root=ROOT):
    """Run the checks, given by name as functions that prepare their sessions, and record each one
    as it ends. Returns the names of those that failed."""
    fingerprints = {name: records.fingerprint(name, root) for name in checks}
    started = time.monotonic()
    whole = not any(map(os.environ.get, OVERRIDES))

    def conclude(name):
        try:
            passed = all(list(sessions.map(Session.passes, checks[name]())))
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"== {name} could not be prepared: {error}", flush=True)
            passed = False
        if whole or not passed:
            records.record(name, fingerprints[name] if passed else None, root)
        outcome = ("passed" if whole else "passed, not recorded") if passed else "FAILED"
        return passed, f"test-{name}: {outcome} after {time.monotonic() - started:.0f} s"

    # One queue for the sessions of all the checks, so that no core waits for a check to end.
    with (
        ThreadPoolExecutor(system.usable_cores()) as sessions,
        ThreadPoolExecutor() as preparations,
    ):
        try:
            outcomes = dict(zip(checks, preparations.map(conclude, checks), strict=True))
        finally:
            sessions.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, start no more
    for _, line in outcomes.values():
        print(line)
    return [name for name, (passed, _) in outcomes.items() if not passed]


def main():
    checks = sanitizers, windows, lowest, cross, cpus, lanes, clang, macos, soak, huge
    known = {check.__name__: check for check in checks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=[*records.CHECKS, "due", "all"])
    chosen = parser.parse_args().checks
    names = {"all": records.CHECKS, "due": records.due()}.get(chosen[0], chosen)
    if chosen == ["due"]:
        for name in (name for name in records.CHECKS if name not in names):
            print(f"test-{name}: not run; it has passed on this engine and build")
    # If set, it makes NumPy's BLAS use instructions that an emulated CPU may lack.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    failed = run({name: known[name] for name in names})
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
