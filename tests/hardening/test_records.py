"""A slow check is due unless it has passed, in full, on just these files."""

import importlib
import subprocess
import sys
from unittest import mock

import pytest
from scaffold import ROOT

with mock.patch.object(sys, "path", [str(ROOT / "tests/hardening"), *sys.path]):
    records, slow_checks = map(importlib.import_module, ("records", "slow_checks"))

PROJECT = '[build-system]\nrequires = ["Cython"]\n[project]\nname = "rowband"\n'


def write(root, name, text=""):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)


@pytest.fixture
def root(tmp_path, monkeypatch):
    for variable in slow_checks.OVERRIDES:
        monkeypatch.delenv(variable, raising=False)
    for name in set(records._ALWAYS).union(*records.CHECKS.values()):
        write(tmp_path, f"{name}/file" if (ROOT / name).is_dir() else name)
    write(tmp_path, "pyproject.toml", PROJECT)
    write(tmp_path, records._KERNEL_TESTS, "tests/test_kernel.py\n")
    write(tmp_path, "tests/test_kernel.py")
    return tmp_path


def exiting(*statuses):
    programs = ((sys.executable, "-c", f"raise SystemExit({status})") for status in statuses)
    return lambda: [slow_checks.Session("", [], {}, python=program) for program in programs]


def test_the_watched_files_exist():
    assert {len(records.fingerprint(check)) for check in records.CHECKS} == {64}


@pytest.mark.parametrize(
    ("name", "text", "due"),
    [
        ("engine/file", "changed", records.CHECKS),
        ("engine/kernels/new.pxd", "", records.CHECKS),
        ("setup.py", "changed", records.CHECKS),
        ("pyproject.toml", PROJECT.replace("Cython", "Cython>=4"), records.CHECKS),
        ("pyproject.toml", PROJECT + 'version = "2"', []),
        ("engine/_pool.abi3.so", "", []),
        ("engine/__pycache__/weights.pyc", "", []),
        ("docs/api.md", "", []),
        ("planner/schedule/buffers.py", "changed", ["sanitizers"]),
        ("machine/system/file", "changed", ["windows"]),
        ("pyproject.toml", PROJECT + 'dependencies = ["numpy>=2"]', ["lowest"]),
        (
            "tests/test_kernel.py",
            "new",
            ["sanitizers", "windows", "cross", "cpus", "lanes", "clang"],
        ),
    ],
)
def test_a_change_makes_the_checks_due_that_it_bears_on(root, name, text, due):
    for check in records.CHECKS:
        records.record(check, records.fingerprint(check, root), root)
    write(root, name, text)
    assert records.due(root) == list(due)


def test_only_a_check_whose_sessions_all_pass_is_recorded(root):
    def unbuilt():
        raise subprocess.CalledProcessError(1, "cc")

    records.record("cpus", records.fingerprint("cpus", root), root)
    checks = {"cross": unbuilt, "cpus": exiting(0, 1), "soak": exiting(0, 0)}
    assert slow_checks.run(checks, root) == ["cross", "cpus"]
    assert set(records.CHECKS) - set(records.due(root)) == {"soak"}


def test_a_shortened_run_is_not_recorded(root, monkeypatch):
    monkeypatch.setenv("ROWBAND_SOAK_SECONDS", "1")
    assert not slow_checks.run({"soak": exiting(0)}, root)
    assert "soak" in records.due(root)


def test_an_edit_during_the_run_leaves_the_check_due(root):
    def edited():
        write(root, "engine/file", "changed")
        return exiting(0)()

    assert not slow_checks.run({"soak": edited}, root)
    assert "soak" in records.due(root)
