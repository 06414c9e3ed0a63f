"""What differs between systems: names, consoles, wildcards and files that are open."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import STREAMED, command, fails, levels, pixels_of, save_mixer, succeeds
from numpy.testing import assert_array_equal
from PIL import Image

import rowband as rb
from rowband.io import create_image, open_image
from rowband.machine.system import system

RGB = levels(60, 70, 3)
FOLDER = "Mes photos d'été [1] 写真"
windows = pytest.mark.skipif(sys.platform != "win32", reason="only for Windows")


@pytest.fixture(autouse=True)
def photo(folder):
    os.mkdir(FOLDER)
    Image.fromarray(RGB).save(f"{FOLDER}/größe 1.png")
    shutil.copy("same3.onnx", f"{FOLDER}/modèle.onnx")


@pytest.mark.parametrize("suffix", ["png", "tif", "npy", "zarr"])
@pytest.mark.parametrize("options", ["", f'{STREAMED} --scratch "{FOLDER}"'])
def test_paths_with_spaces_and_accents(suffix, options):
    model, between = f'"{FOLDER}/modèle.onnx"', f'"{FOLDER}/résultat ü.{suffix}"'
    succeeds(f'run {model} "{FOLDER}/größe 1.png" -o {between} {options}')
    succeeds(f'run {model} {between} -o "{FOLDER}/後.png" --depth 8 {options}')
    assert_array_equal(pixels_of(f"{FOLDER}/後.png"), RGB)
    assert len(os.listdir(FOLDER)) == 4


@pytest.mark.parametrize("encoding", ["ascii", "cp437", "cp1252"])
def test_a_console_that_is_not_utf_8(encoding):
    def run(*words):
        line, environment = (
            [sys.executable, "-m", "rowband", *words],
            {"PYTHONIOENCODING": encoding},
        )
        return subprocess.run(line, env=os.environ | environment, capture_output=True)

    done = run("run", "same3.onnx", f"{FOLDER}/größe 1.png", "-o", "後.png")
    assert done.returncode == 0 and rb"\u5f8c.png" in done.stdout, done.stderr
    assert run("plan", f"{FOLDER}/modèle.onnx", "--shape", "1,3,99,99").returncode == 0
    assert rb"\u5f8c.npy" in run("run", "same3.onnx", "後.npy", "-o", "out.png").stderr


@windows
def test_wildcards_that_the_shell_left():
    Image.fromarray(RGB).save(f"{FOLDER}/größe 2.png")
    succeeds(f'run same3.onnx "{FOLDER}/*.png" -o done/')
    assert sorted(os.listdir("done")) == ["größe 1.png", "größe 2.png"]
    fails("run same3.onnx *.jpg -o out.png", "*.jpg")


def test_a_loaded_model_does_not_hold_its_file():
    model, x = rb.load("same3.onnx"), np.ones((1, 3, 4, 4), np.float32)
    save_mixer("other.onnx", 2 * np.eye(3))
    os.replace("other.onnx", "same3.onnx")
    assert_array_equal(model(x), x)


def test_an_input_is_replaced_on_request():
    save_mixer("reverse.onnx", np.eye(3)[::-1])
    path = f"{FOLDER}/größe 1.png"
    succeeds(f'run reverse.onnx "{path}" -o "{path}" --overwrite {STREAMED}')
    assert_array_equal(pixels_of(path), RGB[..., ::-1])
    assert len(os.listdir(FOLDER)) == 2


def test_an_output_that_is_open_is_replaced_or_refused_before_the_work():
    Path("out.png").write_text("old")
    with open("out.png"):
        outcome = command(f'run same3.onnx "{FOLDER}/größe 1.png" -o out.png')
    if sys.platform == "win32":
        assert "is open in a program" in outcome.err and Path("out.png").read_text() == "old"
    else:
        assert_array_equal(pixels_of("out.png"), RGB)


def test_a_result_is_kept_beside_a_file_that_was_opened_meanwhile(monkeypatch):
    def refuse(new, old):
        raise PermissionError(errno.EACCES, "in use")

    if sys.platform != "win32":
        monkeypatch.setattr(system, "replace", refuse)
    Path("out.npy").write_text("old")
    target = create_image("out.npy", (3, 4, 5), "uint8")
    target[...] = 7
    with open("out.npy"), pytest.raises(PermissionError, match="the result is in") as failure:
        target.close()
    (kept,) = Path().glob("out.*.npy")
    assert kept.name in str(failure.value) and Path("out.npy").read_text() == "old"
    with open_image(kept) as image:
        assert (image[...] == 7).all()
