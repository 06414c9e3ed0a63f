"""Which state of the engine and the build each slow check last passed on.

The records are committed, so a clean checkout knows them without its history. Run as a program,
this prints the checks that are due. It needs only the standard library.
"""

import hashlib
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_RECORDS = ".ci/passed"
_KERNEL_TESTS = "tests/support/kernel_tests.txt"
_ALWAYS = ("engine", "machine/isa.py", "machine/_cpuid.pyx", "setup.py")
_ALWAYS += tuple(f"tests/hardening/{n}.py" for n in ("slow_checks", "sessions", "build_variant"))
_SIZING = "planner/kernels", "planner/schedule/buffers.py", "planner/recurrent/memory.py"
_WHEELS = ".ci/wheels.py", "tests/hardening/installed.py", "MANIFEST.in"


def _own(*names):
    return tuple(f"tests/hardening/{name}" for name in names)


# What else each one watches. The longest is first, which is the order in which they start.
CHECKS = {
    "sanitizers": (_KERNEL_TESTS, *_SIZING, *_own("guard_pages.c", "test_sanitizers.py")),
    "windows": (
        _KERNEL_TESTS,
        *_WHEELS,
        "machine/system",
        "tests/support/system_tests.txt",
        *_own("process_prng.c"),
    ),
    "lowest": _WHEELS,
    "cross": (_KERNEL_TESTS, *_own("foreign_python.sh")),
    "cpus": (_KERNEL_TESTS,),
    "lanes": (_KERNEL_TESTS, *_own("emulated_cpu.h", "emulated_cpu.py")),
    "clang": (_KERNEL_TESTS,),
    "macos": _WHEELS,
    "soak": _own("soak.py", "soak_jobs.py", "test_soak.py", "failing_allocations.c"),
    "huge": _own("test_huge.py"),
}


def _sources(root, names):
    for name in names:
        # A watched file that has moved raises below, and is not silently dropped.
        paths = sorted((root / name).rglob("*")) if (root / name).is_dir() else [root / name]
        for path in paths:
            if not (path.is_dir() or path.suffix in (".so", ".pyc") or path.name.startswith(".")):
                yield path.relative_to(root).as_posix(), path.read_bytes()
        if name == _KERNEL_TESTS:
            yield from _sources(root, (root / name).read_text().split())


def fingerprint(check, root=ROOT):
    settings = tomllib.loads((root / "pyproject.toml").read_text())
    said = [settings["build-system"]]
    if check == "lowest":
        said += map(settings["project"].get, ("dependencies", "optional-dependencies"))
    return hashlib.sha256(
        repr([said, *_sources(root, _ALWAYS + CHECKS[check])]).encode()
    ).hexdigest()


def due(root=ROOT):
    records = {check: root / _RECORDS / check for check in CHECKS}
    return [
        check
        for check, record in records.items()
        if not record.exists() or record.read_text().strip() != fingerprint(check, root)
    ]


def record(check, passed_on, root=ROOT):
    """`passed_on` is the fingerprint from before the run, or None if the check failed."""
    path = root / _RECORDS / check
    if passed_on is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{passed_on}\n")


if __name__ == "__main__":
    print(*due())
