"""Many files in one run."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from commands import command, contents, fails, levels, pixels_of, save_mixer, succeeds
from numpy.testing import assert_array_equal
from PIL import Image
from scaffold import noise

NAMES = ["a.png", "b b.JPG", "c.tif", "é=[1].webp"]


@pytest.fixture(autouse=True)
def photos(folder):
    os.mkdir("photos")
    for index, name in enumerate(NAMES):
        Image.fromarray(levels(10 + index, 20, 3)).save(f"photos/{name}")
    for other in ".DS_Store", "._a.png", "Thumbs.db", "a.xmp":
        Path("photos", other).write_text("no picture")
    save_mixer("reverse.onnx", np.eye(3)[::-1])


def test_each_result_has_its_input_s_name_and_there_is_one_bar():
    status, out, err = command("run reverse.onnx photos -o done/deep --progress")
    assert status == 0 and "4 of 4" in out
    assert err.count("\n") == 1 and "100%" in err.split("\r")[-1]
    assert sorted(os.listdir("done/deep")) == NAMES
    assert_array_equal(pixels_of("done/deep/c.tif"), levels(12, 20, 3)[..., ::-1])


def test_results_that_exist_are_skipped_unless_overwritten():
    line = "run reverse.onnx photos/a.png photos/c.tif -o done --format .PNG"
    os.mkdir("done")
    Path("done/a.png").write_text("mine")
    assert "skipped 1" in succeeds(line)
    assert Path("done/a.png").read_text() == "mine" and Path("done/c.png").exists()
    succeeds(f"{line} --overwrite")
    assert_array_equal(pixels_of("done/a.png"), levels(10, 20, 3)[..., ::-1])


def test_a_bad_file_is_named_and_the_rest_go_on():
    Path("photos/aa.png").write_bytes(Path("photos/a.png").read_bytes()[:300])
    Path("photos/empty.jpg").touch()
    status, out, err = command("run reverse.onnx photos absent.png -o done/")
    assert status == 1 and "3 failed" in out
    lines = err.splitlines()
    assert len(lines) == 3 and all(map(str.count, lines, ["aa.png", "empty.jpg", "absent.png"]))
    assert sorted(os.listdir("done")) == NAMES


@pytest.mark.parametrize(
    "output", ["photos", pytest.param("link/", marks=pytest.mark.posix), "photos/../photos/"]
)
def test_no_input_is_replaced(folder, output):
    if output == "link/":
        os.symlink("photos", "link")
    before = contents(folder)
    status, _, err = command(f"run reverse.onnx photos -o {output} --overwrite")
    assert status == 1 and "would replace" in err and contents(folder) == before


def test_no_result_replaces_another_input_or_another_result():
    Image.fromarray(levels(5, 6, 3)).save("photos/a.bmp")
    command("run reverse.onnx photos -o photos --format png --overwrite")
    assert_array_equal(pixels_of("photos/a.png"), levels(10, 20, 3))
    assert_array_equal(pixels_of("photos/a.bmp.png"), levels(5, 6, 3)[..., ::-1])
    Image.fromarray(levels(7, 8, 3)).save("a.png")
    status, _, err = command("run same3.onnx a.png photos/a.png -o done/")
    assert status == 1 and "same name" in err
    assert_array_equal(pixels_of("done/a.png"), levels(7, 8, 3))


def test_labels_of_lossy_files_are_lossless():
    succeeds("run same3.onnx 'photos/b b.JPG' -o done/ --labels")
    assert_array_equal(pixels_of("done/b b.png"), pixels_of("photos/b b.JPG").argmax(2))


def test_a_zarr_is_one_input_and_other_folders_are_mentioned():
    os.makedirs("arrays/more")
    zarr.save_array("arrays/a.zarr", noise(3, 8, 9))
    succeeds("run same3.onnx arrays -o done", warning=os.path.join("arrays", "more"))
    assert_array_equal(zarr.open_array("done/a.zarr")[:], noise(3, 8, 9))


@pytest.mark.linux
def test_no_file_stays_open():
    succeeds("run same3.onnx photos -o first")
    before = len(os.listdir("/proc/self/fd"))
    succeeds("run same3.onnx photos -o second")
    assert len(os.listdir("/proc/self/fd")) <= before


def test_what_is_refused_before_any_work():
    os.mkdir("nothing")
    fails("run same3.onnx nothing -o done/", "no pictures")
    fails("run same3.onnx photos -o out.png", "must name one")
    fails("run same3.onnx photos/a.png photos/c.tif -o out.png", "folder", status=2)
    fails("run same3.onnx photos -o done/ --format gif", ".webp", status=2)
    fails("run same3.onnx photos/a.png -o out.png --format webp", "--format", status=2)
    assert not os.path.exists("done")


@pytest.mark.parametrize(
    ("module", "line", "words"),
    [
        ("pyvips", "photos/a.png -o out.npy", "pip install 'pyvips[binary]'"),
        ("tifffile", "photos/c.tif -o out.npy", "pip install tifffile"),
        ("rasterio", "photos/c.tif -o out.tif --overviews", "pip install rasterio"),
        ("imagecodecs", "photos/c.tif -o out.tif --compression lzw", "pip install imagecodecs"),
        ("tqdm", "photos -o done/ --progress", "pip install tqdm"),
    ],
)
def test_a_missing_library_is_named(folder, monkeypatch, module, line, words):
    before = contents(folder)
    monkeypatch.setitem(sys.modules, module, None)
    fails(f"run same3.onnx {line}", words)
    assert contents(folder) == before


def test_recursive_keeps_the_tree_and_leaves_out_its_own_results():
    os.makedirs("photos/2024/may"), os.mkdir("photos/.cache")
    for name in "2024/a.png", "2024/may/a.png", ".cache/a.png":
        Image.fromarray(levels(len(name), 9, 3)).save(f"photos/{name}")
    os.symlink("..", "photos/2024/up"), os.symlink("may", "photos/2024/best")
    for said in "6 of 6", "skipped 6":
        assert said in succeeds("run reverse.onnx photos -o photos/done/ --recursive")
    found = [
        path.relative_to("photos/done").as_posix() for path in Path("photos/done").rglob("*.*")
    ]
    assert sorted(found) == ["2024/a.png", "2024/may/a.png", *NAMES]
    assert_array_equal(pixels_of("photos/done/2024/may/a.png"), levels(14, 9, 3)[..., ::-1])


def test_scores_go_into_a_folder_of_their_own_as_floats():
    line = "run same3.onnx photos/a.png photos/c.tif -o done/ --labels --softmax --scores"
    fails(f"{line} p.tif", "folder", status=2)
    succeeds(f"{line} scores/")
    assert sorted(os.listdir("scores")) == ["a.tif", "c.tif"]
    os.unlink("scores/a.tif")
    assert "1 of 2" in succeeds(f"{line} scores/")
    assert_array_equal(tifffile.imread("scores/a.tif").argmax(2), pixels_of("done/a.png"))


@pytest.mark.usefixtures("enlarger")
def test_a_dry_run_counts_what_is_left_to_do_and_writes_nothing(folder):
    os.mkdir("photos/inner")
    Image.fromarray(levels(100, 200, 3)).save("photos/inner/a.png")
    before = contents(folder)
    lines = succeeds("run double.onnx photos -o done/deep --recursive --dry-run").splitlines()
    assert contents(folder) == before
    assert [line.split()[0] for line in lines] == ["would", "time", "memory", "disk"]
    assert "5 of 5" in lines[0] and "results 245.2 KiB" in lines[3]
    assert "400x200" in succeeds("run double.onnx photos/inner/a.png -o out.png --dry-run")
    save_mixer("five.onnx", np.ones((5, 3)))
    fails("run five.onnx photos/a.png -o out.png --dry-run", "does not fit PNG")
