"""No file that a command reads is replaced unasked, or changes unnoticed."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import rasterio.shutil
import tifffile
import zarr
from commands import STREAMED, command, contents, fails, levels, save_mixer, save_model, succeeds
from numpy.testing import assert_array_equal
from onnx.helper import make_node
from scaffold import noise

from rowband._cli.planned import Planned

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

RGB = levels(40, 50, 3)


def posix(*values):
    return [pytest.param(value, marks=pytest.mark.posix) for value in values]


@pytest.fixture(autouse=True)
def files(folder):
    tifffile.imwrite("in.tif", RGB)
    np.save("in.npy", noise(3, 40, 50))
    zarr.save_array("in.zarr", noise(3, 40, 50))
    save_mixer("reverse.onnx", np.eye(3)[::-1])


@pytest.mark.parametrize(
    "name", ["in.tif", "./in.tif", "hard.tif", *posix("here/in.tif", "soft.tif")]
)
def test_an_input_is_replaced_only_on_request(folder, name):
    os.link("in.tif", "hard.tif")
    if os.name == "posix":
        os.symlink(".", "here"), os.symlink("in.tif", "soft.tif")
    before = contents(folder)
    fails(f"run reverse.onnx in.tif -o {name}", "--overwrite", status=2)
    assert contents(folder) == before
    succeeds(f"run reverse.onnx in.tif -o {name} --overwrite")
    assert_array_equal(tifffile.imread(name), RGB[..., ::-1])


def test_a_zarr_and_a_further_input_are_inputs_too():
    fails("run same3.onnx in.zarr/ -o in.zarr", "--overwrite", status=2)
    save_model("two.onnx", [make_node("Sub", ["a", "b"], ["y"])], {n: [1, 3, 40, 50] for n in "ab"})
    fails("run two.onnx in.zarr --input b=in.npy -o in.npy", "--overwrite", status=2)


def test_the_files_behind_and_beside_an_input_are_inputs_too(folder):
    Path("in.tfw").write_text("1\n0\n0\n-1\n100\n200\n")
    rasterio.shutil.copy("in.tif", "scene.vrt", driver="VRT")
    before = contents(folder)
    fails("run same3.onnx in.tif -o in.tiff --scale 2", "in.tfw", "--overwrite", status=2)
    fails("run reverse.onnx scene.vrt -o in.tif", "--overwrite", status=2)
    assert command("run reverse.onnx scene.vrt -o ./ --format tif").status == 0
    os.unlink("scene.tif"), os.rename("scene.vrt", "in.vrt")
    assert command("run reverse.onnx in.vrt -o ./ --overwrite").status == 1
    os.rename("in.vrt", "scene.vrt")
    assert contents(folder) == before


def test_the_model_and_its_weights_are_never_replaced(folder):
    settings = {"save_as_external_data": True, "location": "weights.npy", "size_threshold": 0}
    onnx.save(onnx.load("same3.onnx"), "split.onnx", **settings)
    os.link("split.onnx", "model.npy")
    before = contents(folder)
    for name in "weights.npy", "model.npy":
        fails(f"run split.onnx in.npy -o {name} --overwrite", name, status=2)
        fails(f"plan split.onnx --shape 1x3x8x8 --svg {name}", name, status=2)
    assert contents(folder) == before


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(os.path.getsize(path) // 2)
        file.write(b"\1\2\3\4")


def replace(path):
    os.replace(shutil.copy2(path, "copy"), path)


def overwrite_unseen(path):
    status = os.stat(path)
    overwrite(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def meanwhile(monkeypatch, change):
    fill = Planned.fill
    monkeypatch.setattr(Planned, "fill", lambda *given: (change(), fill(*given)))


@pytest.mark.parametrize(
    "change",
    [overwrite, lambda path: os.truncate(path, 200), *posix(overwrite_unseen, replace, os.unlink)],
)
@pytest.mark.parametrize("path", ["in.tif", "in.npy", "in.zarr/c/0/0/0"])
@pytest.mark.parametrize("output", ["done/in.npy", "done/ --format npy --overwrite"])
def test_an_input_that_changes_fails_the_run(folder, monkeypatch, output, path, change):
    os.mkdir("done"), Path("done/in.npy").write_text("old")
    meanwhile(monkeypatch, lambda: change(path))
    status, _, err = command(f"run same3.onnx {path.split('/')[0]} -o {output} {STREAMED}")
    assert status == 1 and "changed while it was read" in err
    assert contents(folder / "done") == {folder / "done/in.npy": b"old"}


def test_a_mosaic_s_source_that_changes_fails_the_run(monkeypatch):
    rasterio.shutil.copy("in.tif", "scene.vrt", driver="VRT")
    meanwhile(monkeypatch, lambda: overwrite("in.tif"))
    fails("run same3.onnx scene.vrt -o out.tif", "in.tif changed")


def test_a_backup_s_link_is_no_change(monkeypatch):
    meanwhile(monkeypatch, lambda: os.link("in.tif", "backup.tif"))
    succeeds("run same3.onnx in.tif -o out.tif")
