"""3-D models on stacks and arrays, and the steps around them."""

import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from commands import (
    STREAMED,
    fails,
    levels,
    save_model,
    save_ramp,
    save_voxel_mixer,
    succeeds,
)
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from PIL import Image
from scipy import ndimage, special

SIDES = 6, 20, 24
VOLUME = np.random.default_rng(0).normal(size=SIDES).astype(np.float32)
SIZES = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2.0}
KERNEL = np.random.default_rng(1).normal(size=(3, 3, 3))


@pytest.fixture(autouse=True)
def models(folder):
    save_voxel_mixer("same.onnx", [[1]])
    np.save("volume.npy", VOLUME)


def save_volume_model(path, nodes, **weights):
    save_model(path, nodes, {"x": ["n", 1, "d", "h", "w"]}, **weights)


def save_filter(path, pad=1):
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[pad] * 6)
    save_volume_model(path, [node], w=KERNEL[None, None])


def filtered(volume):
    return ndimage.correlate(volume.astype(float), KERNEL, mode="constant")


def ome_pixels(path):
    with tifffile.TiffFile(path) as tiff:
        return tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]


@pytest.mark.parametrize("axes", ["ZYX", "TZYX", "ZTYX", "TCZYX", "ZCTYX"])
def test_z_is_the_depth_of_an_ome_tiff(axes):
    sizes = {"T": 3, "C": 2, **dict(zip("ZYX", SIDES, strict=True))}
    stack = levels(*map(sizes.get, axes)).astype(np.float32)
    metadata = {"axes": axes, **SIZES}
    tifffile.imwrite("in.ome.tif", stack, photometric="minisblack", metadata=metadata)
    ramp = save_ramp("ramp.onnx", SIDES, 1 + ("C" in axes))
    expected = stack + ramp.reshape([sizes[axis] if axis in "ZYX" else 1 for axis in axes])
    for name, read in ("out.ome.tif", tifffile.imread), ("out.npy", np.load):
        succeeds(f"run ramp.onnx in.ome.tif -o {name}")
        assert_array_equal(read(name), expected)
    assert SIZES.items() <= ome_pixels("out.ome.tif").items()


def test_imagej_keeps_its_calibration_in_a_region():
    said = {"axes": "ZYX", "spacing": 2.0, "unit": "um"}
    tifffile.imwrite("in.tif", VOLUME, imagej=True, resolution=(4, 4), metadata=said)
    succeeds("run same.onnx in.tif --region 2,3,4,3,10,12 --threshold 0 -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert_array_equal(tiff.asarray(), VOLUME[2:5, 3:13, 4:16] > 0)
        kept = {"slices": 3, "spacing": 2, "zorigin": -2, "yorigin": -3, "xorigin": -4}
        assert kept.items() <= tiff.imagej_metadata.items()


def test_an_ome_zarr_follows_a_model_that_enlarges_the_depth():
    group = zarr.create_group("in.zarr", zarr_format=2)
    group.create_array("0", data=VOLUME[None], chunks=(1, 4, 8, 8))
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    placed = [{"type": "scale", "scale": [1, 2, 0.5, 0.5]}]
    group.attrs["multiscales"] = [
        {
            "version": "0.4",
            "axes": [{"name": "c", "type": "channel"}, *axes],
            "datasets": [{"path": "0", "coordinateTransformations": placed}],
        }
    ]
    node = helper.make_node("Resize", ["x", "", "scales"], ["y"], mode="nearest")
    save_volume_model("deeper.onnx", [node], scales=[1, 1, 2, 1, 1])
    succeeds("run deeper.onnx in.zarr -o out.zarr")
    group = zarr.open_group("out.zarr")
    assert_array_equal(group["0"], VOLUME.repeat(2, 0)[None])
    scale, shift = group.attrs["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([1, 1, 0.5, 0.5], [0, -0.5, 0, 0])


@pytest.mark.parametrize("metadata", [None, {}])
def test_plain_pages_are_the_depth(metadata):
    tifffile.imwrite("pages.tif", VOLUME, metadata=metadata)
    ramp = save_ramp("ramp.onnx", SIDES)
    succeeds("run ramp.onnx pages.tif -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), VOLUME + ramp)


@pytest.mark.parametrize("suffix", ["npy", "zarr"])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("index", [..., None, (None, None), (..., None)])
def test_an_array_keeps_its_axes(index, is_last, suffix):
    save, load = (np.save, np.load) if suffix == "npy" else (zarr.save_array, zarr.load)
    save(f"in.{suffix}", VOLUME[index])
    ramp = save_ramp("ramp.onnx", SIDES, is_last=is_last)
    succeeds(f"run ramp.onnx in.{suffix} --mean 1 -o out.{suffix}")
    assert_allclose(load(f"out.{suffix}"), (VOLUME - 1 + ramp)[index], 1e-6, 1e-6, strict=True)


def test_a_series_of_arrays_is_written_with_named_axes():
    np.save("series.npy", series := np.stack([VOLUME, -VOLUME])[:, None])
    succeeds("run same.onnx series.npy -o out.ome.tif")
    assert_array_equal(tifffile.imread("out.ome.tif"), series[:, 0])
    assert (ome_pixels("out.ome.tif")["SizeT"], ome_pixels("out.ome.tif")["SizeZ"]) == (2, 6)


def test_a_2d_model_runs_on_an_arrays_planes():
    succeeds("run same1.onnx volume.npy --zscore -o out.npy")
    expected = (VOLUME - VOLUME.mean((1, 2), keepdims=True)) / VOLUME.std((1, 2), keepdims=True)
    assert_allclose(np.load("out.npy"), expected, atol=1e-5, strict=True)


def test_a_3d_model_refuses_what_has_no_depth():
    Image.fromarray(levels(8, 8)).save("flat.png")
    np.save("flat.npy", VOLUME[0])
    tifffile.imwrite("film.ome.tif", VOLUME, metadata={"axes": "TYX"})
    fails("run same.onnx flat.png -o out.tif", "flat picture", "several slices")
    fails("run same.onnx flat.npy -o out.npy", "is flat", "takes volumes")
    fails("run same.onnx film.ome.tif -o out.tif", "axes TYX", "along Z")
    fails("run same.onnx volume.npy -o out.png", "does not fit PNG")
    fails("run same.onnx volume.npy --then same1.onnx -o out.npy", "--then hands on")


def test_percentiles_are_of_each_whole_volume_and_are_undone():
    stack = levels(6, 2, 20, 24, dtype=np.uint16) // np.uint16([1, 9])[:, None, None]
    tifffile.imwrite("in.ome.tif", stack, metadata={"axes": "ZTYX"})
    succeeds(f"run same.onnx in.ome.tif --percentiles 1,99 -o out.ome.tif {STREAMED}")
    low, high = np.percentile(stack, [1, 99], (0, 2, 3), keepdims=True)
    assert_allclose(tifffile.imread("out.ome.tif"), (stack - low) / (high - low), atol=1e-5)
    succeeds("run same.onnx in.ome.tif --percentiles 1,99 --denormalise -o out.ome.tif")
    assert_array_equal(tifffile.imread("out.ome.tif"), stack, strict=True)


def test_a_gray_model_runs_on_each_channel():
    stack = levels(6, 2, 20, 24).astype(np.float32)
    tifffile.imwrite("in.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    ramp = save_ramp("ramp.onnx", SIDES)
    succeeds("run ramp.onnx in.tif --gray each -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), stack + ramp[:, None])


@pytest.mark.parametrize("suffix", ["nii.gz", "ome.tif", "zarr"])
def test_a_volume_that_passes_the_limit_is_streamed(suffix):
    volume = levels(40, 48, 56).astype(np.float32)
    np.save("large.npy", volume)
    save_filter("filter.onnx")
    succeeds(f"run same.onnx large.npy -o in.{suffix}")
    succeeds(f"run filter.onnx in.{suffix} -o out.{suffix} --memory-limit {volume.nbytes // 2}")
    read = {"nii.gz": lambda path: nibabel.load(path).get_fdata().T, "zarr": zarr.load}
    result = read.get(suffix, tifffile.imread)(f"out.{suffix}")
    assert_allclose(result, filtered(volume), atol=0.05)


def test_a_chain_gives_labels_and_their_probabilities():
    save_filter("filter.onnx")
    save_voxel_mixer("classes.onnx", [[1], [-1], [0.5]], is_last=True)
    steps = "--then classes.onnx --softmax --labels --scores p.npy"
    succeeds(f"run filter.onnx volume.npy {steps} -o out.tif --memory-limit 1MiB")
    scores = filtered(VOLUME)[..., None] * [1, -1, 0.5]
    assert_allclose(np.load("p.npy"), special.softmax(scores, -1), atol=1e-4)
    assert_array_equal(tifffile.imread("out.tif"), scores.argmax(-1))


def test_a_volume_is_resampled_with_its_voxel_sizes():
    tifffile.imwrite("in.ome.tif", VOLUME, metadata={"axes": "ZYX", **SIZES})
    succeeds("run same.onnx in.ome.tif --scale 2 -o out.ome.tif")
    expected = ndimage.zoom(VOLUME, 2, order=1, mode="nearest", grid_mode=True)
    assert_allclose(tifffile.imread("out.ome.tif"), expected, atol=1e-5)
    assert {key: size / 2 for key, size in SIZES.items()}.items() <= ome_pixels(
        "out.ome.tif"
    ).items()


def test_a_lost_border_moves_the_origin_or_is_padded():
    said = {"axes": "ZYX", "spacing": 2.0, "unit": "um"}
    tifffile.imwrite("in.tif", VOLUME, imagej=True, resolution=(4, 4), metadata=said)
    save_filter("valid.onnx", 0)
    succeeds("run valid.onnx in.tif -o out.tif", "2 columns and 2 rows and 2 slices")
    with tifffile.TiffFile("out.tif") as tiff:
        assert_allclose(tiff.asarray(), filtered(VOLUME)[1:-1, 1:-1, 1:-1], atol=1e-4)
        assert {"spacing": 2, "zorigin": -1, "xorigin": -1}.items() <= tiff.imagej_metadata.items()
    succeeds("run valid.onnx in.tif --full-size -o out.tif", "from 24x20x6 to 26x22x8")
    expected = ndimage.correlate(VOLUME, KERNEL, mode="nearest")
    assert_allclose(tifffile.imread("out.tif"), expected, atol=1e-4)
