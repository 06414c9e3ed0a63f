"""Photographs: their formats, their metadata and their transparency."""

import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from commands import (
    STREAMED,
    fails,
    levels,
    pixels_of,
    save_enlarger,
    seen_by_model,
    succeeds,
)
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

RGB = levels(21, 34, 3)
SMOOTH = np.asarray(Image.fromarray(levels(2, 3, 3)).resize((96, 64), Image.Resampling.BILINEAR))
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><a tiff:Orientation="%d">Zo\xc3\xab</a></x:xmpmeta>'
MAKE, ORIENTATION, CAMERA, GPS, TAKEN = 271, 274, 0x8769, 0x8825, 36867


def camera_exif(orientation):
    exif = Image.Exif()
    exif.update({MAKE: "Acme", ORIENTATION: orientation})
    exif.update({CAMERA: {TAKEN: "2020:01:02 03:04:05"}, GPS: {1: "N", 2: (48.0, 8.0, 30.0)}})
    return exif.tobytes()


def assert_looks_like(pixels, expected):
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(float) - expected).mean() < 2.5


@pytest.mark.parametrize("suffix", ["webp", "avif"])
@pytest.mark.parametrize("channels", [3, 4])
def test_webp_and_avif_in_and_out(suffix, channels):
    pixels = SMOOTH[..., [0, 1, 2, 0][:channels]] | 1
    Image.fromarray(pixels).save(f"in.{suffix}", quality=95)
    succeeds(f"run same3.onnx in.{suffix} -o out.{suffix}")
    assert_looks_like(pixels_of(f"out.{suffix}"), pixels)


def test_webp_of_quality_100_is_exact():
    Image.fromarray(levels(21, 34, 4)).save("in.png")
    succeeds("run same3.onnx in.png -o out.webp --quality 100")
    assert_array_equal(pixels_of("out.webp"), levels(21, 34, 4))


def test_deep_avif_in_and_out():
    deep = SMOOTH.astype(np.uint16) * 4
    Path("in.avif").write_bytes(imagecodecs.avif_encode(deep, bitspersample=10, speed=10))
    assert_looks_like(seen_by_model("in.avif", 3) * 255, SMOOTH)
    tifffile.imwrite("in.tif", deep * 64)
    succeeds("run same3.onnx in.tif -o out.avif", warning="bits")
    assert_looks_like(pixels_of("out.avif"), SMOOTH)


def test_heic_is_read_upright_with_its_metadata():
    heif = pillow_heif.from_pillow(Image.fromarray(SMOOTH))
    heif.save("in.heic", quality=95, exif=camera_exif(6), icc_profile=PROFILE)
    succeeds("run same3.onnx in.heic -o out.png")
    with Image.open("out.png") as image:
        assert_looks_like(np.asarray(ImageOps.exif_transpose(image)), np.rot90(SMOOTH, -1))
        assert image.getexif()[MAKE] == "Acme"


@pytest.mark.parametrize(
    ("source", "result"),
    [
        *(("in.jpg", f"out.{suffix}") for suffix in ("jpg", "png", "webp", "avif", "tif")),
        ("in.jpg", "out.tif --compression none"),
        *((f"in.{suffix}", "out.jpg") for suffix in ("png", "webp", "avif", "tif")),
    ],
)
def test_exif_xmp_and_the_profile_are_kept_and_nothing_is_turned_twice(source, result):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", (XMP % 6).decode())
    exif = Image.Exif()
    exif.load(camera_exif(6))
    if source == "in.tif":
        exif[700] = XMP % 6
    settings = {} if source == "in.tif" else {"xmp": XMP % 6, "pnginfo": text, "quality": 95}
    Image.fromarray(SMOOTH).save(source, exif=exif, icc_profile=PROFILE, **settings)
    succeeds(f"run same3.onnx {source} -o {result}")
    with Image.open(result.split()[0]) as image:
        exif = image.getexif()
        assert (exif[MAKE], exif.get_ifd(CAMERA)[TAKEN]) == ("Acme", "2020:01:02 03:04:05")
        assert exif.get_ifd(GPS)[2] == (48, 8, 30) and image.info["icc_profile"] == PROFILE
        assert image.info["xmp"] == XMP % 1
        assert_looks_like(np.asarray(ImageOps.exif_transpose(image)), np.rot90(SMOOTH, -1))


def test_gamma_and_cicp_are_kept_or_missed_aloud():
    chunks, info = (
        {b"gAMA": struct.pack(">I", 100_000), b"cICP": b"\x09\x10\0\1"},
        PngImagePlugin.PngInfo(),
    )
    for name, data in chunks.items():
        info.add(name, data)
    Image.fromarray(RGB).save("in.png", pnginfo=info)
    succeeds("run same3.onnx in.png -o out.png")
    written = Path("out.png").read_bytes()
    assert all(written.count(name + data) == 1 for name, data in chunks.items())
    with Image.open("out.png") as image:
        assert image.info["gamma"] == 1
        assert_array_equal(image, RGB)
    succeeds("run same3.onnx in.png -o out.jpg", warning="cICP")


@pytest.mark.parametrize("options", ["", STREAMED])
@pytest.mark.parametrize("channels", [3, 4])
def test_a_white_shape_on_a_clear_ground_gets_no_dark_outline(channels, options):
    sprite = np.zeros((60, 70, 4), np.uint8)
    sprite[20:40, 25:50] = sprite[5, 5] = 255
    Image.fromarray(sprite).save("in.png")
    save_enlarger("smooth.onnx", channels, "linear")
    succeeds(f"run smooth.onnx in.png -o out.png {options}")
    result = pixels_of("out.png")
    visible = result[result[..., 3] > 0]
    assert visible[:, :3].min() == 255 and visible[:, 3].min() < 128


@pytest.mark.parametrize(("mode", "name"), [("L", "in.jpg"), ("LA", "in.png"), ("I;16", "in.png")])
def test_keep_gray(mode, name):
    Image.fromarray(RGB[..., 0]).convert(mode).save(name)
    succeeds(f"run same3.onnx {name} -o out.png --keep-gray")
    assert_array_equal(pixels_of("out.png"), pixels_of(name), strict=True)
    Image.fromarray(RGB).save("colour.png")
    succeeds("run same3.onnx colour.png -o out.png --keep-gray")
    assert_array_equal(pixels_of("out.png"), RGB)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("in.gif", {}),
        ("in.png", {}),
        ("in.webp", {"lossless": True}),
        ("in.avif", {"quality": 100}),
    ],
)
def test_the_frames_of_a_gray_animation(name, settings):
    frames = SMOOTH.transpose(2, 0, 1)
    first, *rest = map(Image.fromarray, frames)
    first.save(name, save_all=True, append_images=rest, **settings)
    fails(f"run same1.onnx {name} -o out.tif", "3 pages")
    succeeds(f"run same1.onnx {name} -o out.tif --page all")
    assert_allclose(tifffile.imread("out.tif").astype(int), frames, atol=name == "in.avif")


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("in.jpg", lambda: imagecodecs.jpeg8_encode(RGB * np.uint16(16), bitspersample=12)),
        ("in.jxl", lambda: imagecodecs.jpegxl_encode(RGB)),
        ("in.svg", lambda: b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>'),
    ],
)
def test_a_valid_file_that_cannot_be_read_is_not_called_damaged(name, encode):
    Path(name).write_bytes(encode())
    fails(f"run same3.onnx {name} -o out.png", name, without="damaged")


def test_a_camera_s_jpeg_with_a_preview_and_a_trailer():
    Image.fromarray(SMOOTH).save(
        "in.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]
    )
    expected = pixels_of("in.jpg")
    Path("in.jpg").write_bytes(Path("in.jpg").read_bytes() + b"ftypmp42" * 50)
    assert_allclose(seen_by_model("in.jpg", 3) * 255, expected, atol=1.01)


def test_a_picture_without_a_printed_size_gets_none():
    Image.fromarray(RGB).save("in.jpg")
    save_enlarger("double.onnx")
    succeeds("run double.onnx in.jpg -o out.jpg")
    with Image.open("out.jpg") as image:
        assert "dpi" not in image.info


def test_a_thumbnail_before_the_picture_is_passed_over():
    with tifffile.TiffWriter("in.tif") as tiff:
        tiff.write(RGB[::4, ::4], subfiletype=1, subifds=1, metadata=None)
        tiff.write(RGB, subfiletype=0, compression="lzw", metadata=None)
    assert_allclose(seen_by_model("in.tif", 3) * 255, RGB, atol=1e-3)


@pytest.mark.parametrize("options", ["", "--level 1"])
def test_a_jpeg_slide(options):
    said = "Aperio Image Library v10\n96x64 (32x32) JPEG/RGB Q=90|AppMag = 20|MPP = 0.5"
    settings = {"compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter("in.svs") as tiff:
        tiff.write(SMOOTH, tile=(32, 32), description=said, **settings)
        tiff.write(SMOOTH[::8, ::8], description=said, **settings)
        tiff.write(SMOOTH[::2, ::2], tile=(32, 32), description=said, **settings)
        tiff.write(RGB, subfiletype=1, description="Aperio Image Library v10\nlabel", **settings)
    succeeds(f"run same3.onnx in.svs -o out.tif {options} {STREAMED}")
    expected = tifffile.imread("in.svs", level=len(options) and 1)
    assert_array_equal(tifffile.imread("out.tif"), expected)


def test_malformed_exif_costs_only_itself():
    Image.fromarray(SMOOTH).save("in.jpg", exif=b"Exif\0\0not a directory")
    succeeds("run same3.onnx in.jpg -o out.tif", warning="EXIF")
    assert_looks_like(pixels_of("out.tif"), SMOOTH)


def test_a_tiff_with_overviews_keeps_xmp_and_misses_exif_aloud():
    Image.fromarray(SMOOTH).save("in.jpg", exif=camera_exif(1), xmp=XMP % 1, icc_profile=PROFILE)
    succeeds("run same3.onnx in.jpg -o out.tif --overviews", warning="EXIF")
    with Image.open("out.tif") as image:
        assert (image.info["xmp"], image.info["icc_profile"]) == (XMP % 1, PROFILE)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_has_lost_pixels_is_refused(progressive):
    Image.fromarray(levels(200, 90, 3)).save("in.jpg", progressive=progressive)
    data = Path("in.jpg").read_bytes()
    Path("in.jpg").write_bytes(data[:2000] + b"\xff\xd9" + data[2002:])
    fails("run same3.onnx in.jpg -o out.png", "in.jpg is damaged")
    assert not Path("out.png").exists()


@pytest.mark.parametrize("progressive", [False, True])
def test_stray_bytes_in_a_jpeg_are_passed_over(progressive):
    Image.fromarray(levels(200, 90, 3)).save("clean.jpg", progressive=progressive)
    data = Path("clean.jpg").read_bytes()
    Path("in.jpg").write_bytes(data.replace(b"\xff\xda", bytes(7) + b"\xff\xda", 1))
    succeeds("run same3.onnx in.jpg -o out.png", warning="in.jpg has irregular data")
    succeeds("run same3.onnx clean.jpg -o clean.png")
    assert np.array_equal(pixels_of("out.png"), pixels_of("clean.png"))
