"""Which state of the engine and the build each slow check last passed on.

The records are committed, so a clean checkout knows them without its history. Run as a program,
this prints the checks that are due. It needs only the standard library.
"""

import hashlib
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# The longest first, which is the order in which they start.
CHECKS = ("sanitizers", "cross", "cpus", "clang", "soak", "huge")

_RECORDS = ".ci/passed"
_WATCHED = (
    "engine",
    "machine/isa.py",
    "setup.py",
    "tests/hardening",
    "tests/support/kernel_tests.txt",
)


def _sources(root):
    for name in _WATCHED:
        # A watched file that has moved raises below, and is not silently dropped.
        paths = sorted((root / name).rglob("*")) if (root / name).is_dir() else [root / name]
        for path in paths:
            if not (path.is_dir() or path.suffix in (".so", ".pyc") or path.name.startswith(".")):
                yield path.relative_to(root).as_posix(), path.read_bytes()


def fingerprint(root=ROOT):
    # The rest of pyproject.toml has no effect on compiled code.
    tools = tomllib.loads((root / "pyproject.toml").read_text())["build-system"]
    return hashlib.sha256(repr([tools, *_sources(root)]).encode()).hexdigest()


def due(root=ROOT):
    now = fingerprint(root)
    records = {check: root / _RECORDS / check for check in CHECKS}
    return [
        check
        for check, record in records.items()
        if not record.exists() or record.read_text().strip() != now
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
