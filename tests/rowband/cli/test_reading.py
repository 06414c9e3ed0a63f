"""Files as people save them reach the model as they are meant to be seen."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from commands import STREAMED, fails, levels, save_mixer, seen_by_model, succeeds
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps
from scaffold import noise

RGB = levels(21, 34, 3)
GRAY = RGB[..., 0]


def assert_seen(path, expected, options="", warning=None):
    expected = np.atleast_3d(expected)
    seen = seen_by_model(path, expected.shape[2], options, warning)
    assert_allclose(seen, expected, rtol=1e-6, atol=1e-6)


def save_deep_png(path, samples):
    height, width, count = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, [0, 4, 2, 6][count - 1])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def save_archive(path):
    with path.open("wb") as file:
        np.savez(file, RGB)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_gray_and_colour_with_and_without_alpha(suffix, channels):
    pixels = levels(21, 34, channels)
    Image.fromarray(pixels.squeeze()).save(f"in.{suffix}")
    assert_seen(f"in.{suffix}", pixels / 255)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_keeps_all_16_bits(channels):
    pixels = levels(21, 34, channels, dtype=np.uint16)
    save_deep_png("in.png", pixels)
    assert_seen("in.png", pixels / 65535)


@pytest.mark.parametrize(
    ("name", "mode", "settings"),
    [
        ("in.png", "P", {}),
        ("in.png", "1", {}),
        ("in.gif", "P", {}),
        ("in.bmp", "RGB", {}),
        ("in.webp", "RGB", {}),
        ("in.jpg", "RGB", {"progressive": True}),
        ("in.jpg", "L", {}),
        ("in.tif", "P", {}),
        ("in.tif", "1", {}),
        ("in.tif", "1", {"compression": "group4"}),
        ("in.tif", "RGB", {"compression": "tiff_lzw"}),
        ("in.tif", "P", {"compression": "tiff_lzw"}),
        ("in.tif", "RGB", {"compression": "packbits"}),
        ("in.tif", "RGB", {"compression": "jpeg"}),
        ("in.tif", "YCbCr", {"compression": "jpeg"}),
        ("misnamed.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_pictures_look_as_in_a_viewer(name, mode, settings):
    Image.fromarray(RGB).convert(mode).save(name, **settings)
    with Image.open(name) as image:
        assert_seen(name, np.asarray(image.convert("RGB")) / 255)


@pytest.mark.parametrize("mode", ["P", "RGB", "L"])
def test_a_transparent_colour_becomes_alpha(mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save("in.png", transparency=image.getpixel((0, 0)))
    with Image.open("in.png") as image:
        expected = np.asarray(image.convert("RGBA")) / 255
    assert expected[..., 3].min() == 0
    assert_seen("in.png", expected)


@pytest.mark.parametrize(("name", "settings"), [("in.jpg", {"quality": 100}), ("in.tif", {})])
def test_cmyk_is_converted_with_a_warning(name, settings):
    Image.fromarray(RGB).convert("CMYK").save(name, **settings)
    assert_allclose(seen_by_model(name, 3, warning="CMYK"), RGB / 255, atol=0.02)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "settings"),
    [("in.jpg", {}), ("in.png", {}), ("in.tif", {}), ("in.tif", {"compression": "tiff_lzw"})],
)
def test_exif_orientation_is_applied(name, settings, orientation):
    image = Image.fromarray(RGB)
    image.getexif()[274] = orientation
    image.save(name, exif=image.getexif(), **settings)
    if name.endswith("jpg"):
        with Image.open(name) as stored:
            image = stored.copy()
    assert_seen(name, np.asarray(ImageOps.exif_transpose(image)) / 255)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"byteorder": ">"},
        {"bigtiff": True},
        {"rowsperstrip": 4},
        {"tile": (16, 16)},
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "tile": (16, 32)},
        {"compression": "zlib", "predictor": True},
    ],
    ids=str,
)
def test_tiff_layouts(settings):
    pixels = levels(51, 54, 3, dtype=np.uint16)
    stored = pixels.transpose(2, 0, 1) if "planarconfig" in settings else pixels
    tifffile.imwrite("in.tif", stored, photometric="rgb", **settings)
    assert_seen("in.tif", pixels / 65535)
    assert_seen("in.tif", pixels / 65535, STREAMED)


def test_16_bit_gray_with_lzw():
    pixels = levels(21, 34, dtype=np.uint16)
    Image.fromarray(pixels).save("in.tif", compression="tiff_lzw")
    assert_seen("in.tif", pixels / 65535)


def test_tiff_whose_zero_is_white():
    tifffile.imwrite("in.tif", GRAY, photometric="miniswhite")
    assert_seen("in.tif", 1 - GRAY / 255)


def test_premultiplied_alpha_is_divided_out():
    stored = np.full((4, 5, 4), (20, 40, 60, 102), np.uint8)
    tifffile.imwrite("in.tif", stored, photometric="rgb", extrasamples=["assocalpha"])
    assert_seen("in.tif", np.full((4, 5, 4), (20 / 102, 40 / 102, 60 / 102, 0.4)))


def test_floats_are_taken_as_they_are_and_signed_samples_need_a_white():
    tifffile.imwrite("float.tif", noise(9, 8))
    assert_seen("float.tif", noise(9, 8))
    tifffile.imwrite("signed.tif", GRAY.astype(np.int16) - 100)
    fails("run same1.onnx signed.tif -o out.npy", "int16", "--white")
    assert_seen("signed.tif", GRAY / 100 - 1, "--white 100")


def test_pages_are_never_dropped_silently():
    pages = levels(3, 9, 8)
    tifffile.imwrite("in.tif", pages, photometric="minisblack")
    fails("run same1.onnx in.tif -o out.npy", "3 pages", "--page")
    fails("run same1.onnx in.tif -o out.npy --page 4", "has 3")
    fails("run same1.onnx in.tif -o in.tif --page 1", "other pages", status=2)
    assert_seen("in.tif", pages[1] / 255, "--page 2")
    assert_seen("in.tif", pages.transpose(1, 2, 0) / 255, "--page channels")
    succeeds("run same1.onnx in.tif -o out.tif --page all")
    assert_array_equal(tifffile.imread("out.tif"), pages)


def test_scale_and_channel_order():
    Image.fromarray(RGB).save("in.png")
    assert_seen("in.png", RGB / 127.5 - 1, "--range -1 1")
    assert_seen("in.png", RGB / 100, "--white 100")
    options = "--bgr --range 0 255 --mean 104,117,123 --std 2,4,8"
    assert_seen("in.png", (RGB[..., ::-1] - (104, 117, 123)) / (2, 4, 8), options)
    assert_seen("in.png", RGB / 255 + (0.5, 0, -1), "--mean -0.5,0,1")
    fails("run same3.onnx in.png -o out.npy --mean 1,2", "--mean has 2 values")


def test_colour_for_a_gray_model_needs_a_choice_unless_it_looks_gray():
    Image.fromarray(GRAY).convert("RGB").save("gray.png")
    assert_seen("gray.png", GRAY / 255)
    Image.fromarray(RGB).save("in.png")
    fails("run same1.onnx in.png -o out.npy", "--gray each", "--gray luma")
    assert_seen("in.png", RGB @ (0.299, 0.587, 0.114) / 255, "--gray luma")
    save_mixer("twice.onnx", [[2]])
    succeeds("run twice.onnx in.png -o out.npy --gray each")
    assert_allclose(np.load("out.npy")[0], RGB.transpose(2, 0, 1) / 127.5, rtol=1e-6)


@pytest.mark.parametrize("options", ["", STREAMED])
@pytest.mark.parametrize(
    "array",
    [
        noise(2, 3, 50, 51),
        noise(3, 50, 51),
        noise(50, 51, 3),
        noise(2, 50, 51, 3),
        np.asfortranarray(noise(3, 50, 51)),
        noise(3, 50, 51).astype(">f8"),
        noise(3, 50, 51).astype(np.float16),
        noise(3, 50, 51) > 0,
    ],
    ids=lambda array: f"{array.dtype.str}{array.shape}{array.strides}",
)
def test_an_array_keeps_its_values_and_its_axes(array, options):
    np.save("in.npy", array)
    save_mixer("reverse.onnx", np.eye(3)[::-1])
    succeeds(f"run reverse.onnx in.npy -o out.npy {options}")
    expected = np.flip(array, array.shape.index(3)).astype(np.float32)
    assert_array_equal(np.load("out.npy"), expected, strict=True)


def test_an_array_of_bytes_is_scaled_only_on_request():
    np.save("in.npy", GRAY)
    succeeds("run same1.onnx in.npy -o out.npy", warning="--white 255")
    assert_array_equal(np.load("out.npy"), GRAY)
    succeeds("run same1.onnx in.npy -o out.npy --white 255")
    assert_allclose(np.load("out.npy"), GRAY / 255, rtol=1e-6)


def test_channels_last_settles_an_ambiguous_shape():
    np.save("in.npy", noise(3, 5, 3))
    save_mixer("reverse.onnx", np.eye(3)[::-1])
    succeeds("run reverse.onnx in.npy -o out.npy --channels-last")
    assert_array_equal(np.load("out.npy"), noise(3, 5, 3)[..., ::-1])


def test_zarr_in_and_out():
    zarr.save_array("in.zarr", noise(3, 50, 51))
    for _ in range(2):
        succeeds(f"run same3.onnx in.zarr -o out.zarr {STREAMED}")
    assert_array_equal(zarr.open_array("out.zarr")[:], noise(3, 50, 51))


@pytest.mark.parametrize("name", ["in.png", "in.jpg", "in.tif", "in.npy"])
@pytest.mark.parametrize("kept", [0.01, 0.6])
def test_a_truncated_file_is_named(name, kept):
    np.save(name, RGB) if name == "in.npy" else Image.fromarray(RGB).save(name)
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: int(kept * len(data))])
    fails(f"run same3.onnx {name} -o out.npy", name)
    assert not Path("out.npy").exists()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "No such file"),
        (Path.touch, "empty"),
        (Path.mkdir, "folder"),
        (lambda path: path.write_text("<html>"), "is not a .npy"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (save_archive, "zip"),
        (lambda path: np.save(path, np.ones((3, 4, 4), complex)), "real numbers"),
        (lambda path: np.save(path, np.array([{}])), "real numbers"),
        (lambda path: np.save(path, noise(5, 8, 8)), "takes 3 channels"),
    ],
)
def test_what_cannot_be_an_input(make, words):
    make(Path("in.npy"))
    fails("run same3.onnx in.npy -o out.npy", "in.npy", words)


@pytest.mark.parametrize(("tag", "words"), [(262, "black or white"), (273, "no strips")])
def test_a_tiff_without_a_needed_tag(tag, words):
    tifffile.imwrite("in.tif", GRAY, byteorder="<")
    with tifffile.TiffFile("in.tif") as tiff:
        place = tiff.pages[0].tags[tag].offset
    with open("in.tif", "r+b") as file:
        file.seek(place)
        file.write(struct.pack("<H", 65000))
    fails("run same1.onnx in.tif -o out.npy", "in.tif is damaged", words)


def test_a_picture_too_large_to_decode_is_refused_from_its_header():
    save_deep_png("in.png", np.zeros((1, 1, 3)))
    data = bytearray(Path("in.png").read_bytes())
    data[16:24] = struct.pack(">II", 2_000_000, 2_000_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("in.png").write_bytes(data)
    fails("run same3.onnx in.png -o out.npy", "2000000x2000000", "streamed")


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_an_animated_png_keeps_all_16_bits(channels):
    frames = levels(3, 9, 8, channels, dtype=np.uint16)
    colours = {"photometric": "rgb" if channels > 2 else "gray"}
    Path("in.png").write_bytes(imagecodecs.apng_encode(frames.squeeze(), **colours))
    assert_seen("in.png", frames[1] / 65535, "--page 2")


def test_uncompressed_ycbcr():
    Image.fromarray(RGB).convert("YCbCr").save("in.tif")
    assert_allclose(seen_by_model("in.tif", 3), RGB / 255, atol=0.02)
