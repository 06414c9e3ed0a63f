"""What a killed writer leaves, and what the next one may remove."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rowband._io.staging import Staged
from rowband.io import create_image

WRITE = """
import sys, rowband.io
with rowband.io.create_image(sys.argv[1], (3, 100, 100), "uint8", **eval(sys.argv[2])) as target:
    target[...] = 1
    print(flush=True)
    sys.stdin.read()
"""


def halfway(name, options="{}"):
    line = [sys.executable, "-c", WRITE, f"done/{name}", options]
    writer = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline()
    return writer


def write_another():
    with create_image("done/other.npy", (2, 2), "uint8") as target:
        target[...] = 1


@pytest.fixture(autouse=True)
def done(folder):
    os.mkdir("done")


@pytest.mark.parametrize(
    ("name", "options"), [("out.zarr", "{}"), ("out.tif", "{'nodata': 0}"), ("out.png", "{}")]
)
def test_the_next_writer_removes_what_the_dead_left_and_spares_the_living(name, options):
    with halfway(name, options) as living, halfway(f"dead-{name}", options) as dead:
        dead.kill()
        assert dead.wait()
        write_another()
    assert living.returncode == 0
    assert sorted(os.listdir("done")) == ["other.npy", name]


@pytest.mark.posix
def test_only_our_own_folders_are_swept():
    os.mkdir("mine"), os.mkdir("done/.rowband-notes.tmp")
    os.symlink("../mine", "done/.rowband-0123456789abcdef.tmp")
    write_another()
    assert len(os.listdir("done")) == 3 and not os.listdir("mine")


@pytest.mark.parametrize("has_unnamed_files", [pytest.param(True, marks=pytest.mark.linux), False])
def test_a_file_and_its_sidecars_appear_together(monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    Path("done/a").write_text("old"), Path("done/a.stale").write_text("old")
    with Staged("done/a") as staged:
        staged.unnamed().write(b"new")
        assert len(os.listdir("done")) == 3 - has_unnamed_files
        staged.flush()
        staged.commit({"done/a.beside": "µ", "done/a.stale": None})
    assert {p.name: p.read_text("utf-8") for p in Path("done").iterdir()} == {
        "a": "new",
        "a.beside": "µ",
    }
