"""`--patch`: a model in sliding windows."""

import itertools
import json
import shutil
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
import tifffile
from commands import (
    command,
    fails,
    levels,
    save_convolution,
    save_model,
    save_ramp,
    save_voxel_mixer,
    succeeds,
)
from gis import save_map
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from PIL import Image

import rowband as rb
from rowband._io import raw

VOLUME = np.random.default_rng(0).normal(size=(8, 12, 16)).astype(np.float32)


@pytest.fixture(autouse=True)
def volume(folder):
    np.save("volume.npy", VOLUME)


def averaged(image, added):
    """The mean of what half-overlapping windows make of an image by adding something."""
    total, count = np.zeros((2, *image.shape))
    starts = (range(0, n - p + 1, p // 2) for n, p in zip(image.shape, added.shape, strict=True))
    for corner in itertools.product(*starts):
        window = tuple(slice(a, a + p) for a, p in zip(corner, added.shape, strict=True))
        total[window] += image[window] + added
        count[window] += 1
    return total / count


@pytest.mark.parametrize("is_last", [False, True])
def test_windows_are_blended_over_a_scan(is_last):
    nib.save(nib.Nifti1Image(VOLUME.T, np.eye(4)), "ct.nii.gz")
    ramp = save_ramp("ramp.onnx", (4, 6, 8), is_last=is_last)
    succeeds("run ramp.onnx ct.nii.gz --patch 4x6x8 --blend constant --zscore -o out.nii.gz")
    expected = averaged((VOLUME - VOLUME.mean()) / VOLUME.std(), ramp)
    assert_allclose(nib.load("out.nii.gz").get_fdata().T, expected, atol=1e-4)


def test_a_2d_model_has_windows_on_each_plane_with_mirrors_and_folds():
    ramp = save_ramp("ramp.onnx", (6, 8))
    options = "--patch 6x8 --blend constant --mirror-axes 1 --fold same1.onnx"
    succeeds(f"run ramp.onnx volume.npy {options} -o out.npy")
    expected = [averaged(plane, (ramp + ramp[:, ::-1]) / 4) for plane in VOLUME]
    assert_allclose(np.load("out.npy"), expected, atol=1e-4)


def test_the_options_are_those_of_the_layer():
    save_ramp("ramp.onnx", (4, 6, 8))
    options = "--patch 4x6x8 --overlap 0.3 --convention nnunet --mirror"
    succeeds(f"run ramp.onnx volume.npy {options} --region 1,2,3,4,5,6 -o out.npy")
    net = rb.SlidingWindow(rb.load("ramp.onnx"), (4, 6, 8), 0.3, "gaussian", (0, 1, 2), "nnunet")
    assert_array_equal(np.load("out.npy"), net(VOLUME[None, None])[0, 0, 1:5, 2:7, 3:9])


@pytest.mark.parametrize("more", ["", "--softmax --zscore --region 0,0,0,30,24,32"])
def test_the_scores_behind_labels_are_never_whole(more):
    scan = levels(32, 24, 120, dtype=np.int16)
    nib.save(nib.Nifti1Image(scan, np.eye(4)), "ct.nii.gz")
    save_voxel_mixer("many.onnx", np.linspace(-1, 1, 100)[:, None])
    limit = f"--memory-limit {scan.size * 100 * 4 // 3} --no-scratch"
    succeeds(f"run many.onnx ct.nii.gz --patch 8x24x32 --labels {more} {limit} -o out.nii.gz")
    labels, gap = nib.load("out.nii.gz").get_fdata(), scan - scan.mean() * bool(more)
    assert_array_equal(labels, 99 * (gap > 0)[..., : labels.shape[2]])


@pytest.mark.parametrize("stretch", ["--zscore", "--percentiles 1,99"])
def test_a_stretched_input_is_never_whole(stretch):
    np.save("large.npy", levels(2, 2, 64, 128, 128))
    save_voxel_mixer("two.onnx", np.eye(2))
    line = f"run two.onnx large.npy {stretch} --range -1 1 --mean 0.1,0.2 --std 2,3"
    succeeds(f"{line} -o whole.npy")
    succeeds(f"{line} --patch 32x32x32 --overlap 0 --memory-limit 8MiB -o out.npy")
    assert_allclose(np.load("out.npy"), np.load("whole.npy"), atol=1e-6)


@pytest.mark.parametrize("shift", ["--zscore", "--mean 2 --std 3"])
def test_missing_pixels_are_zero_after_a_shift(shift):
    heights = np.where(VOLUME[:1] > 1, -9999, VOLUME[:1])
    save_map("dem.tif", heights, nodata=-9999)
    save_convolution("sum.onnx", np.ones((1, 1, 3, 3)), pads=[1] * 4)
    succeeds(f"run sum.onnx dem.tif {shift} -o whole.tif")
    succeeds(f"run sum.onnx dem.tif {shift} --patch 12x16 -o out.tif", "count as 0")
    assert_allclose(tifffile.imread("out.tif"), tifffile.imread("whole.tif"), atol=1e-5)


def test_a_refusal_says_why_the_scores_are_whole():
    np.save("large.npy", levels(64, 64, 64, dtype=np.int16))
    save_voxel_mixer("many.onnx", np.ones((16, 1)))
    line = "run many.onnx large.npy --patch 8x8x8 --labels --scale 0.5 --memory-limit 8MiB"
    fails(f"{line} -o out.npy", "each pixel alone", "never go to scratch")


def test_a_volume_in_fortrans_order_is_read_in_runs():
    np.save("turned.npy", np.asfortranarray(volume := levels(32, 24, 20)))
    save_voxel_mixer("same.onnx", [[1]])
    with mock.patch.object(raw, "read_runs", wraps=raw.read_runs) as reading:
        succeeds("run same.onnx turned.npy --white 2 --patch 16x8x8 -o out.npy")
    assert sum(len(call.args[2]) for call in reading.call_args_list) < volume.size / 8
    assert_allclose(np.load("out.npy"), volume / 2, rtol=1e-5)


def test_a_nan_gives_no_class():
    np.save("holed.npy", np.where(VOLUME > 2, np.nan, VOLUME))
    save_voxel_mixer("classes.onnx", [[1], [-1]])
    fails("run classes.onnx holed.npy --patch 4x6x8 --labels -o out.nii", "score of NaN")


def test_a_map_keeps_its_missing_pixels():
    heights = np.where(VOLUME[:1] > 1, -9999, VOLUME[:1])
    save_map("dem.tif", heights, nodata=-9999)
    succeeds("run same1.onnx dem.tif --patch 6x8 -o out.tif", "count as 0 in its windows")
    assert_allclose(tifffile.imread("out.tif"), heights[0], atol=1e-6)


def test_a_plan_counts_the_windows():
    save_voxel_mixer("many.onnx", np.ones((100, 1)))
    line = "plan many.onnx --shape 1x1x64x16x16 --patch 16x16x16 --mirror --labels"
    assert "7 windows × 8 runs" in succeeds(line)
    assert json.loads(succeeds(f"{line} --json"))["output_bytes"] == 4 * 64 * 16 * 16


def test_patches_are_mentioned_once_for_a_model_that_normalises(folder):
    node = helper.make_node("InstanceNormalization", ["x", "s", "b"], ["y"])
    save_model("norm.onnx", [node], {"x": [1, 1, "h", "w"]}, s=[1], b=[0])
    (folder / "in").mkdir()
    for name in "ab":
        np.save(f"in/{name}.npy", VOLUME[0])
    assert command("run norm.onnx in -o out/").err.count("--patch") == 1
    succeeds("run norm.onnx in/a.npy -o out.npy --patch 6x8")
    succeeds("run norm.onnx in/a.npy -o out.npy --quiet")


def test_patches_are_mentioned_for_a_model_of_another_size():
    save_ramp("ramp.onnx", (6, 8))
    Image.fromarray(levels(4, 5)).save("small.png")
    Image.fromarray(levels(20, 30)).save("large.png")
    fails("run ramp.onnx large.png -o out.tif", "--patch 6x8")
    fails("run ramp.onnx large.png --patch 4x4 -o out.tif", "does not take a patch")
    succeeds("run ramp.onnx small.png -o out.tif", "--patch 6x8")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--overlap 0.5", "goes with --patch"),
        ("--mirror", "goes with --patch"),
        ("--fold ramp.onnx", "goes with --patch"),
        ("--patch 8", "HxW or DxHxW"),
        ("--patch 6x8", "has 2 sides"),
        ("--patch 4x6x8 --overlap 50", "under 1"),
        ("--patch 4x6x8 --mirror-axes 3", "3 axes from 0"),
        ("--patch 4x6x8 --pad-to-fit zeros", "their own padding"),
        ("--patch 4x6x8 --fold wide.onnx", "different channels"),
        ("--patch 4x6x8 --fold other.npy --overwrite", "other.npy"),
    ],
)
def test_what_does_not_suit_windows_is_refused(options, words, folder):
    save_ramp("ramp.onnx", (4, 6, 8)), save_ramp("wide.onnx", (4, 6, 8), 2)
    (folder / "other.npy").write_bytes((folder / "ramp.onnx").read_bytes())
    fails(f"run ramp.onnx volume.npy {options} -o other.npy", words, status=2)


@pytest.mark.peers
def test_a_scan_gets_the_scores_and_labels_of_monais_own_pipeline():
    import torch
    import volume_networks

    module = volume_networks.module("MONAI UNet")
    shutil.copy(volume_networks.exported("MONAI UNet"), "unet.onnx")
    from monai import inferers, transforms

    nib.save(nib.Nifti1Image(levels(60, 41, 13, dtype=np.int16), np.eye(4)), "ct.nii.gz")
    options = "--voxel-order xyz --zscore --patch 48x32x16 --softmax --labels --scores p.nii"
    succeeds(f"run unet.onnx ct.nii.gz {options} -o out.nii.gz")
    scan = transforms.NormalizeIntensity()(transforms.LoadImage()("ct.nii.gz"))[None, None]
    with torch.no_grad():
        scores = inferers.sliding_window_inference(scan, (48, 32, 16), 4, module, 0.5, "gaussian")
    written = nib.load("p.nii").get_fdata()
    assert_allclose(written, scores[0].softmax(0).movedim(0, -1), atol=1e-4)
    assert_array_equal(nib.load("out.nii.gz").dataobj, written.argmax(-1))
