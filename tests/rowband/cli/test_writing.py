"""Results as files: depth, alpha, metadata, and outputs that appear whole or not at all."""

import functools
import itertools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from commands import (
    STREAMED,
    command,
    contents,
    fails,
    levels,
    pixels_of,
    save_convolution,
    save_mixer,
    seen_by_model,
    succeeds,
)
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms
from scaffold import noise, run_python

import rowband as rb
from rowband._io import raw

RGBA = levels(41, 54, 4)
RGB = RGBA[..., :3]


@pytest.mark.parametrize("options", ["", STREAMED])
@pytest.mark.parametrize("name", ["out.png", "OUT.TIF"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_an_unchanged_picture_comes_back_exactly(dtype, channels, name, options):
    pixels, colours = levels(61, 74, channels, dtype=dtype), 1 if channels < 3 else 3
    tifffile.imwrite(
        "in.tif",
        pixels.squeeze(),
        photometric="minisblack" if colours == 1 else "rgb",
        extrasamples=["unassalpha"] * (channels - colours),
    )
    assert name in succeeds(f"run same{colours}.onnx in.tif -o {name} {options}")
    white = np.iinfo(dtype).max
    assert_allclose(seen_by_model(name, channels) * white, pixels, atol=0.01)


def test_scale_and_order_are_undone():
    Image.fromarray(RGB).save("in.png")
    options = "--bgr --range -1 1 --mean .1,.2,.3 --std .5,1,2 --denormalise"
    succeeds(f"run same3.onnx in.png -o out.png {options}")
    assert_array_equal(pixels_of("out.png"), RGB)


def test_depth():
    Image.fromarray(RGB).save("in.png")
    succeeds("run same3.onnx in.png -o deep.tif --depth 16")
    assert_array_equal(tifffile.imread("deep.tif"), RGB.astype(np.uint16) * 257, strict=True)
    succeeds("run same3.onnx in.png -o float.tif --depth float")
    assert_allclose(tifffile.imread("float.tif"), RGB / 255, rtol=1e-6)
    succeeds("run same3.onnx deep.tif -o out.jpg --quality 100", warning="has 8 bits")
    assert_allclose(pixels_of("out.jpg").astype(int), RGB, atol=5)


def test_alpha_grows_with_the_picture(enlarger):
    Image.fromarray(RGBA).save("in.png")
    succeeds("run double.onnx in.png -o out.png")
    result = pixels_of("out.png")
    assert_array_equal(result[..., :3], RGB.repeat(2, 0).repeat(2, 1))
    alpha = Image.fromarray(RGBA[..., 3]).resize((108, 82), Image.Resampling.BILINEAR)
    assert_allclose(result[..., 3].astype(int), alpha, atol=1)


def test_transparency_is_dropped_only_on_request():
    Image.fromarray(RGBA).save("in.png")
    save_convolution("crop.onnx", noise(3, 3, 3, 3) / 100)
    fails("run same3.onnx in.png -o out.jpg", "--drop-alpha")
    fails("run crop.onnx in.png -o out.png", "--drop-alpha")
    succeeds("run same3.onnx in.png -o out.npy", warning="alpha")
    succeeds("run same3.onnx in.png -o out.png --drop-alpha")
    assert_array_equal(pixels_of("out.png"), RGB)
    Image.fromarray(RGB).convert("RGBA").save("opaque.png")
    succeeds("run same3.onnx opaque.png -o out.jpg")


@pytest.mark.parametrize("output", ["out.png", "out.png --depth 16", "out.jpg", "out.tif"])
def test_the_profile_and_the_printed_size_are_kept(enlarger, output):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(RGB).save("in.jpg", icc_profile=profile, dpi=(100, 150))
    succeeds(f"run double.onnx in.jpg -o {output}")
    with Image.open(output.split()[0]) as image:
        assert image.info["icc_profile"] == profile
        assert_allclose(np.array(image.info["dpi"], float), (200, 300), atol=0.1)


def test_a_geotiff_s_bare_pixel_scale_follows_the_size(enlarger):
    tifffile.imwrite("in.tif", RGB, extratags=[(33550, "d", 3, (30.0, 30.0, 0.0), True)])
    for model, side in ("same3", 30), ("double", 15):
        succeeds(f"run {model}.onnx in.tif -o out.tif")
        with tifffile.TiffFile("out.tif") as tiff:
            assert tiff.pages[0].tags[33550].value == (side, side, 0)


def test_many_channels_fit_tiff_but_not_png():
    Image.fromarray(RGB).save("in.png")
    save_mixer("five.onnx", np.eye(3)[[0, 1, 2, 0, 1]])
    fails("run five.onnx in.png -o out.png", ".npy or .tif")
    succeeds("run five.onnx in.png -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), RGB[..., [0, 1, 2, 0, 1]])


@pytest.mark.posix
def test_an_output_replaces_the_file_behind_a_link_and_keeps_its_mode():
    Image.fromarray(RGB).save("in.png")
    os.chmod("in.png", 0o640)
    os.symlink("in.png", "link.png")
    save_mixer("reverse.onnx", np.eye(3)[::-1])
    succeeds("run reverse.onnx in.png -o link.png --overwrite")
    assert_array_equal(pixels_of("in.png"), RGB[..., ::-1])
    assert os.path.islink("link.png") and os.stat("in.png").st_mode & 0o777 == 0o640


def test_places_that_are_not_written():
    zarr.save_array("in.zarr", noise(3, 8, 8))
    os.mkdir("folder.png")
    Path("notes.zarr").mkdir()
    Path("notes.zarr/notes.txt").write_text("mine")
    fails("run same3.onnx in.zarr -o missing/out.png", "no folder")
    fails("run same3.onnx in.zarr -o folder.png", "is a folder")
    fails("run same3.onnx in.zarr -o notes.zarr", "not replaced")
    fails("run same3.onnx in.zarr -o in.zarr/out.npy", "inside", status=2)
    assert Path("notes.zarr/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["out.npy", "out.tif", "out.png", "out.zarr"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_run_leaves_the_old_output(folder, monkeypatch, name, number):
    np.save("in.npy", np.zeros((3, 200, 200)))
    line = f"run same3.onnx in.npy -o {name} {STREAMED}"
    succeeds(line)
    np.save("in.npy", np.ones((3, 200, 200)))
    before, read, reads = contents(folder), raw.read_runs, itertools.count()

    def read_until_signalled(*arguments):
        if next(reads) == 10:
            signal.raise_signal(number)
        return read(*arguments)

    monkeypatch.setattr(raw, "read_runs", read_until_signalled)
    assert command(line).status == 128 + number
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["out.npy", "out.tif", "out.png", "out.jpg"])
@pytest.mark.posix
def test_a_full_disk_leaves_the_old_output(folder, name):
    import resource

    Image.fromarray(RGB).save("in.png")
    Path(name).write_text("old")
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        outcome = command(f"run same3.onnx in.png -o {name}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.status == 1 and name in outcome.err
    assert contents(folder) == before


@pytest.mark.parametrize("suffix", ["npy", "tif"])
def test_large_files_are_never_held_whole(suffix):
    save_tiff = functools.partial(tifffile.imwrite, photometric="rgb")
    save, load = (np.save, np.load) if suffix == "npy" else (save_tiff, tifffile.imread)
    image = np.tile(noise(301, 299, 3), (8, 9, 1))
    save(f"in.{suffix}", image)
    save(f"small.{suffix}", image[:20, :20])
    save_convolution("blur.onnx", noise(3, 3, 3, 3), pads=[1] * 4)
    code = f"""
        from commands import succeeds
        line = "run blur.onnx %s.{suffix} -o out.{suffix} --memory-limit 4MiB"
        succeeds(line % "small")
        print(peak_growth(lambda: succeeds(line % "in")))
    """
    assert int(run_python(code)) < 16 << 20 < image.nbytes / 4
    assert_array_equal(load(f"out.{suffix}"), rb.load("blur.onnx")(image, channels_last=True))


@pytest.mark.posix
def test_a_failed_zarr_leaves_no_folder_and_no_noise(folder):
    """In a process of its own, since stragglers would show only as it ends."""
    zarr.create_array("torn.zarr", data=noise(3, 200, 200), chunks=(3, 8, 200))
    for chunk in Path("torn.zarr/c/0").glob("1*/0"):
        chunk.write_bytes(chunk.read_bytes()[:99])
    np.save("in.npy", noise(1, 600, 2100))
    before = contents(folder)
    run_python("""
        import contextlib, gc, io, resource, time
        from commands import fails
        with contextlib.redirect_stderr(io.StringIO()) as late:
            fails("run same3.onnx torn.zarr -o out.zarr", "torn.zarr is damaged")
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, -1))
            fails("run same1.onnx in.npy -o out.zarr", "out.zarr")
            time.sleep(0.2)
            gc.collect()
        assert not late.getvalue()
    """)
    assert contents(folder) == before
