"""`rowband.io`: files as array-likes."""

import collections
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from commands import levels, pixels_of, save_convolution, succeeds
from numpy.testing import assert_array_equal
from PIL import Image
from scaffold import conv, noise, run_python

import rowband as rb
from rowband._io.staging import Staged
from rowband.io import ImageWarning, StreamingWarning, create_image, open_image

CHW = levels(3, 70, 90)
HWC = CHW.transpose(1, 2, 0)
PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
WRITTEN = ["png", "tif", "ome.tif", "ome.zarr", "zarr", "npy", "webp"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_map(bands, **options):
    form = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype)
    with rasterio.open("scene.tif", "w", compress="deflate", **form, **PLACE, **options) as file:
        file.write(bands)


def test_a_network_between_two_maps():
    save_map(CHW | 1)
    net = rb.Pipeline([conv(3, 2), rb.Upsample(2)])
    with open_image(Path("scene.tif")) as source:
        assert (source.shape, source.dtype) == (CHW.shape, np.uint8)
        with create_image(
            "out.tif", net.plan(source.shape).output_shape, "uint8", like=source
        ) as target:
            net(source, out=target, memory_limit="64KiB")
            assert not os.path.exists("out.tif")
    with rasterio.open("out.tif") as file:
        assert (file.crs, file.res) == (PLACE["crs"], (5, 5))
        assert_array_equal(file.read(), np.rint(net(CHW | 1)).clip(0, 255))


@pytest.mark.parametrize("suffix", WRITTEN)
def test_slices_in_any_order_and_more_than_once(suffix):
    with create_image(
        f"a.{suffix}", CHW.shape, CHW.dtype, quality=100, compression="lzw"
    ) as target:
        target[...] = 7
        for channel in range(3):
            target[channel, 30:] = CHW[channel, 30:]
        target[:, :30, 41:], target[:, :30, :41] = CHW[:, :30, 41:], CHW[:, :30, :41]
    with open_image(f"a.{suffix}") as image:
        for key in np.s_[...], np.s_[1], np.s_[:, 60:, ::-3], np.s_[..., 5, -1], np.s_[:, 9:9]:
            assert_array_equal(image[key], CHW[key], strict=True)
        assert_array_equal(image, CHW)
        with pytest.raises(TypeError, match="read-only"):
            image[...] = 0


@pytest.mark.parametrize("suffix", WRITTEN)
def test_a_block_that_ends_badly_leaves_nothing(suffix):
    before = set(threading.enumerate())
    with (
        pytest.raises(KeyError),
        create_image(f"a.{suffix}", CHW.shape, "uint8", tile=16) as target,
    ):
        target[:, :40] = CHW[:, :40]
        raise KeyError
    assert not os.listdir()
    # Python lists a thread of libvips' pool as a dummy once it has logged; zarr keeps its own.
    pools = ("Dummy-", "zarr", "asyncio") if "zarr" in suffix else "Dummy-"
    assert not [t for t in set(threading.enumerate()) - before if not t.name.startswith(pools)]


def test_missing_pixels_stay_missing_and_new_ones_are_reported():
    bands = noise(1, 20, 30)
    bands[0, :5] = -9999
    save_map(bands, nodata=-9999)
    with open_image("scene.tif") as source:
        assert_array_equal(source.mask, bands != -9999)
        with create_image("out.tif", bands.shape, "int16", like=source) as target:
            target[...] = 1
            with pytest.warns(ImageWarning, match="no-data"):
                target[0, 9, 9] = -9999
        with create_image("bytes.tif", bands.shape, "uint8", like=source) as target:
            target[...] = 1
    with rasterio.open("out.tif") as file, rasterio.open("bytes.tif") as masked:
        assert file.read(masked=True).mask.sum() == 5 * 30 + 1
        assert_array_equal(masked.read_masks() > 0, bands != -9999)


def test_values_beyond_the_type_are_clipped_aloud():
    with (
        create_image("a.png", (1, 4), "uint8") as target,
        pytest.warns(ImageWarning, match="clipped"),
    ):
        target[...] = [-3, 1.6, 300, np.nan]
    assert pixels_of("a.png").tolist() == [[0, 2, 255, 0]]


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options", "words"),
    [
        ("a.gif", (3, 8, 8), "uint8", {}, "must end in"),
        ("a.png", (5, 8, 8), "uint8", {}, "does not fit PNG"),
        ("a.png", (3, 8, 8), "float32", {}, "cannot hold float32"),
        ("a.webp", (3, 8, 20_000), "uint8", {}, "16383"),
        ("a.tif", (3, 0, 8), "uint8", {}, "shape"),
        ("a.tif", (3, 8, 8), "uint8", {"tile": 20}, "multiple of 16"),
        ("a.tif", (3, 8, 8), "uint16", {"compression": "jpeg"}, "8 bits"),
    ],
)
def test_what_a_format_cannot_hold(name, shape, dtype, options, words):
    with pytest.raises(rb.GeometryError, match=words):
        create_image(name, shape, dtype, **options)
    assert not os.listdir()


def test_a_format_that_cannot_stream_says_so():
    Image.new("RGB", (2000, 1500)).save("a.jpg", progressive=True)
    with pytest.warns(StreamingWarning, match="a.jpg, being a progressive JPEG"):
        open_image("a.jpg").close()
    save_convolution("first.onnx", np.eye(3)[:1, :, None, None])
    succeeds("run first.onnx a.jpg -o a.npy --memory-limit 8MiB", warning="cannot stream")
    with (
        pytest.raises(KeyError),
        pytest.warns(StreamingWarning, match="WebP"),
        create_image("a.webp", (3, 1500, 2000), "uint8"),
    ):
        raise KeyError


def test_rows_are_encoded_before_the_last_is_written(monkeypatch):
    pixels, files, unnamed = levels(3, 600, 500), [], Staged.unnamed
    monkeypatch.setattr(Staged, "unnamed", lambda own: files.append(unnamed(own)) or files[0])
    with create_image("a.png", pixels.shape, "uint8") as target:
        target[:, :500] = pixels[:, :500]
        for _ in range(3000):
            if os.fstat(files[0].fileno()).st_size > pixels.nbytes / 2:
                break
            threading.Event().wait(0.01)
        else:
            pytest.fail("nothing was encoded")
        target[:, 500:] = pixels[:, 500:]
    assert_array_equal(pixels_of("a.png"), pixels.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("chunks", "result"), [((3, 8, 1900), "npy"), ((3, 8, 1900), "zarr"), ((1, 128, 128), "npy")]
)
def test_the_command_reads_a_chunk_less_than_twice(monkeypatch, chunks, result):
    source = zarr.create_array("in.zarr", data=noise(3, 600, 1900), chunks=chunks)
    save_convolution("blur.onnx", noise(3, 3, 3, 3), pads=[1] * 4)
    reads, get = collections.Counter(), zarr.storage.LocalStore.get

    def counted(store, key, *arguments, **options):
        reads[key.startswith("c/") and store.root.name == "in.zarr"] += 1
        return get(store, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted)
    succeeds(f"run blur.onnx in.zarr -o out.{result} --memory-limit 8MiB")
    assert source.nchunks <= reads[True] < 2 * source.nchunks


@pytest.mark.resident
def test_wide_compressed_pictures_are_never_held():
    pixels = np.tile(HWC, (20, 150, 1))
    tifffile.imwrite("0.tif", pixels, tile=(256, 256), compression="zstd")
    code = """
        from rowband.io import create_image, open_image
        def copy(old, new, rows):
            shape = 3, rows, 13500
            with open_image(old) as source, create_image(new, shape, "uint8", source) as target:
                for top in range(0, rows, 70):
                    target[:, top : top + 70] = source[:, top : top + 70]
        copy("0.tif", "first.png", 70)
        for old, new in ("0.tif", "1.jpg"), ("1.jpg", "2.png"), ("2.png", "3.tif"):
            print(peak_growth(lambda: copy(old, new, 1400)))
    """
    assert max(map(int, run_python(code).split())) < pixels.nbytes * 0.7
    assert tifffile.imread("3.tif").shape == pixels.shape


def test_a_flawed_jpeg_may_be_collected_while_libvips_logs(tmp_path):
    code = """
        import gc, logging, pathlib, sys
        from PIL import Image
        import rowband.io

        path = pathlib.Path(sys.argv[1])
        Image.fromarray(np.uint8(99 * abs(noise(200, 90, 3)))).save(path, progressive=True)
        path.write_bytes(path.read_bytes().replace(b"\\xff\\xda", bytes(7) + b"\\xff\\xda", 1))
        gc.disable()
        garbage = [rowband.io.open_image(path)]
        first = garbage[0][:]
        garbage.append(garbage)
        del garbage
        logging.getLogger("pyvips").addFilter(lambda _: gc.collect() >= 0)
        assert np.array_equal(rowband.io.open_image(path)[:], first)
    """
    run_python(code, tmp_path / "flawed.jpg")
