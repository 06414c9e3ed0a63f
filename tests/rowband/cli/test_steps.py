"""The steps before and after a model, against NumPy, SciPy and Pillow in float64."""

import os
import sys

import numpy as np
import onnx.parser
import pytest
import rasterio
import scipy.special
import tifffile
import zarr
from commands import (
    fails,
    levels,
    pixels_of,
    save_convolution,
    save_enlarger,
    save_mixer,
    save_model,
    succeeds,
)
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node
from PIL import Image
from rasterio.enums import ColorInterp
from scaffold import noise

from rowband._cli import checkpoints
from rowband._importers.torch.modules import Exported
from rowband._io import raw

pytestmark = pytest.mark.filterwarnings("ignore:Use `@`")

LIMITS = pytest.mark.parametrize("limit", ["", "--memory-limit 96KiB"])
BANDS = levels(3, 70, 90, dtype=np.uint16) // 8 + 1
RGB = levels(70, 90, 3)
PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
HOLE = np.zeros((70, 90), bool)
HOLE[5:40, 60:] = True


def save_map(path, bands, **options):
    form = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype)
    with rasterio.open(path, "w", **form, **PLACE, **options) as file:
        file.write(bands)
        file.descriptions = [f"band {n}" for n in range(len(bands))]


def save_text(path, signature, body):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"), path)


@LIMITS
def test_labels_with_their_scores(limit):
    save_map("in.tif", np.where(HOLE, 0, BANDS), nodata=0, photometric="rgb")
    succeeds(
        f"run same3.onnx in.tif --white 1000 --labels --softmax --scores p.tif -o c.tif {limit}"
    )
    with rasterio.open("p.tif") as scores, rasterio.open("c.tif") as classes:
        expected = np.where(HOLE, np.nan, scipy.special.softmax(BANDS / 1000, 0))
        assert_allclose(scores.read(), expected, atol=1e-6)
        assert np.isnan(scores.nodata) and scores.transform == PLACE["transform"]
        assert not any(scores.descriptions) and ColorInterp.red not in scores.colorinterp
        assert_array_equal(classes.read(1), np.where(HOLE, classes.nodata, BANDS.argmax(0)))
        assert len({classes.colormap(1)[label] for label in range(3)}) == 3


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_logits_as_many_as_the_bands_are_not_those_bands(dtype):
    save_map("in.tif", (BANDS if dtype == np.uint16 else BANDS / 65535).astype(dtype), nodata=0)
    save_mixer("net.onnx", matrix := 9 * (np.eye(3) - 1 / 3))
    succeeds("run net.onnx in.tif -o out.tif")
    with rasterio.open("out.tif") as file:
        assert_allclose(file.read(), np.tensordot(matrix, BANDS / 65535, 1), atol=1e-6)
        assert not any(file.descriptions) and ColorInterp.red not in file.colorinterp
        assert np.isnan(file.nodata)


def test_water_that_is_0_in_one_band_stays_so():
    bands = BANDS.copy()
    bands[2][HOLE] = 0
    save_map("in.tif", bands, nodata=0)
    succeeds("run same3.onnx in.tif -o out.tif")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.read(), bands)


def test_labels_in_a_png_have_a_palette():
    Image.fromarray(RGB).save("in.png")
    succeeds("run same3.onnx in.png --labels -o out.png")
    with Image.open("out.png") as image:
        assert image.mode == "P" and len(image.convert("RGB").getcolors()) == 3
        assert_array_equal(image, RGB.argmax(2))


def test_nan_in_a_map_gets_no_class():
    save_map("in.tif", np.float32(np.where(HOLE, np.nan, BANDS)))
    for step in "--labels", "--threshold 99":
        succeeds(f"run same3.onnx in.tif {step} -o out.tif")
        with rasterio.open("out.tif") as file:
            assert_array_equal(file.dataset_mask() == 0, HOLE)


@LIMITS
@pytest.mark.parametrize("name", ["out.tif", "out.npy"])
def test_a_threshold_after_a_sigmoid(limit, name):
    np.save("in.npy", logits := noise(70, 90).round(1))
    succeeds(f"run same1.onnx in.npy --sigmoid --threshold 0.5 --scores p.npy -o {name} {limit}")
    mask = tifffile.imread(name) if name == "out.tif" else np.load(name)
    assert_array_equal(mask, np.uint8(logits > 0), strict=True)
    assert_allclose(np.load("p.npy"), scipy.special.expit(logits), atol=1e-6)


def test_a_classifier_s_softmax():
    body = "m = GlobalAveragePool(x) y = Flatten(m)"
    save_text("net.onnx", "(float[N,3,H,W] x) => (float[N,3] y)", body)
    np.save("in.npy", x := noise(2, 3, 4, 5))
    succeeds("run net.onnx in.npy --softmax -o out.npy")
    assert_allclose(np.load("out.npy"), scipy.special.softmax(x.mean((2, 3)), 1), atol=1e-6)


@pytest.mark.parametrize("limit", ["", "--memory-limit 128KiB"])
@pytest.mark.parametrize("model", ["same3.onnx", "same1.onnx --gray each", "fixed.onnx"])
@pytest.mark.parametrize("option", ["--percentiles 1,99.8", "--zscore"])
def test_each_channel_of_each_plane_is_stretched(option, model, limit):
    save_model("fixed.onnx", [make_node("Identity", ["x"], ["y"])], {"x": [1, 3, "h", "w"]})
    series = np.uint16([BANDS * fading for fading in (1, 0.3, 0.05)])
    tifffile.imwrite("in.ome.tif", series, photometric="minisblack", metadata={"axes": "TCYX"})
    succeeds(f"run {model} in.ome.tif {option} -o out.ome.tif {limit}")
    low, high = np.percentile(series, [1, 99.8], (2, 3), keepdims=True)
    mean, std = (way(series, (2, 3), keepdims=True) for way in (np.mean, np.std))
    expected = (series - mean) / std if option == "--zscore" else (series - low) / (high - low)
    assert_allclose(tifffile.imread("out.ome.tif"), expected, atol=1e-6)
    succeeds(f"run {model} in.ome.tif {option} --denormalise -o out.ome.tif {limit}")
    assert_array_equal(tifffile.imread("out.ome.tif"), series, strict=True)


@LIMITS
def test_missing_pixels_do_not_count_and_reach_the_model_as_0(limit):
    save_map("in.tif", np.where(HOLE, -9999, BANDS[:1].astype(np.int16)), nodata=-9999)
    save_convolution("next.onnx", np.array([[[[0, 0, 1]]]]), pads=[0, 1, 0, 1])
    succeeds(f"run next.onnx in.tif --percentiles 2,98 -o out.tif {limit}")
    low, high = np.percentile(BANDS[0][~HOLE], [2, 98])
    given = np.where(HOLE, 0, (BANDS[0] - low) / (high - low))
    expected = np.where(HOLE[:, :-1], np.nan, given[:, 1:])
    assert_allclose(tifffile.imread("out.tif")[:, :-1], expected, atol=1e-6)


@pytest.mark.parametrize("limit", ["", "--memory-limit 256KiB"])
@pytest.mark.parametrize(
    ("line", "scale", "part"),
    [
        ("norm.onnx in.tif --bands 1", 1, np.s_[:1]),
        ("norm.onnx in.tif --gray each --mean 1", 1, np.s_[:]),
        ("norm.onnx in.tif --gray each --region 30,40,20,30", 1, np.s_[:, 30:50, 40:70]),
        ("same1.onnx in.tif --gray each --then double.onnx --then norm.onnx", 2, np.s_[:]),
    ],
)
def test_missing_pixels_do_not_count_in_a_norm(line, scale, part, limit):
    body = "b = SpaceToDepth<blocksize=8>(x) d = DepthToSpace<blocksize=8>(b)"
    signature = "(float[N,1,H,W] x) => (float[N,1,H,W] y) <float[1] one = {1}, float[1] zero = {0}>"
    save_text("norm.onnx", signature, f"{body} y = InstanceNormalization(d, one, zero)")
    save_enlarger("double.onnx", 1)
    save_map("in.tif", np.where(HOLE, 0, BANDS), nodata=0)
    succeeds(f"run {line} --white 1000 -o out.tif -q {limit}")
    given = np.where(HOLE, np.nan, BANDS / 1000).repeat(scale, 1).repeat(scale, 2)
    padded = np.pad(given, [(0, 0), *((0, -side % 8) for side in given.shape[1:])], "reflect")
    mean, std = (way(padded, (1, 2), keepdims=True) for way in (np.nanmean, np.nanstd))
    with rasterio.open("out.tif") as file:
        assert_allclose(file.read(), ((given - mean) / std)[part], atol=2e-5)


@pytest.mark.parametrize("option", ["--percentiles 1,99", "--zscore"])
def test_a_blank_image_stays_finite(option):
    tifffile.imwrite("in.tif", np.full((9, 9), 100, np.uint16))
    succeeds(f"run same1.onnx in.tif {option} -o out.npy")
    assert not np.load("out.npy").any()


@LIMITS
def test_a_model_of_bytes_with_its_channels_last(limit):
    body = "f = Cast<to=1>(x) y = Transpose<perm=[0,3,1,2]>(f)"
    save_text("net.onnx", "(uint8[1,H,W,3] x) => (float[1,3,H,W] y)", body)
    tifffile.imwrite("in.tif", BANDS.transpose(1, 2, 0))
    succeeds(f"run net.onnx in.tif --range 0 255 --white 5100 -o out.npy {limit}")
    assert_allclose(np.load("out.npy")[0], (BANDS / 20).clip(0, 255), atol=0.5)


@pytest.mark.parametrize("limit", ["", "--memory-limit 256KiB"])
@pytest.mark.parametrize("scale", [1, 1.5, 3])
def test_then_and_scale(enlarger, scale, limit):
    save_map("in.tif", np.float32(BANDS[:1] / 8192))
    save_mixer("half.onnx", [[0.5]])
    succeeds(f"run half.onnx in.tif --then double.onnx --scale {scale} -o out.tif {limit}")
    doubled = Image.fromarray(np.float32(BANDS[0] / 16384).repeat(2, 0).repeat(2, 1))
    expected = doubled.resize((int(90 * scale), int(70 * scale)), Image.Resampling.BICUBIC)
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as file:
        assert_allclose(file.read(), [expected] * 3, atol=1e-5)
        assert_allclose(file.bounds, source.bounds)


def test_each_model_of_a_chain_is_padded_for_itself():
    body = "b = SpaceToDepth<blocksize=8>(x) y = DepthToSpace<blocksize=8>(b)"
    save_text("eights.onnx", "(float[1,3,H,W] x) => (float[1,3,H,W] y)", body)
    save_convolution("blur.onnx", np.full((3, 3, 3, 3), 1 / 27), pads=[1] * 4)
    Image.fromarray(RGB).save("in.png")
    succeeds("run blur.onnx in.png -o blurred.npy")
    succeeds("run eights.onnx in.png --then blur.onnx --then eights.onnx -o out.npy", "padded")
    assert_allclose(np.load("out.npy"), np.load("blurred.npy"), atol=1e-6)


def test_a_scaled_picture_of_bytes_does_not_wrap():
    save_text("net.onnx", "(uint8[1,3,H,W] x) => (uint8[1,3,H,W] y)", "y = Identity(x)")
    Image.fromarray(RGB).save("in.png")
    succeeds("run net.onnx in.png --range 0 255 --scale 1.5 -o out.png")
    red = Image.fromarray(np.float32(RGB[..., 0])).resize((135, 105), Image.Resampling.BICUBIC)
    assert_allclose(pixels_of("out.png")[..., 0], np.clip(red, 0, 255), atol=0.501)


def test_scaled_classes_are_not_blended():
    save_text(
        "net.onnx", "(float[1,3,H,W] x) => (int64[1,H,W] y)", "y = ArgMax<axis=1, keepdims=0>(x)"
    )
    Image.fromarray(RGB).save("in.png")
    succeeds("run net.onnx in.png --scale 2 --region 10,20,30,40 -o out.png")
    assert_array_equal(pixels_of("out.png"), RGB.argmax(2)[10:40, 20:60].repeat(2, 0).repeat(2, 1))


@LIMITS
@pytest.mark.parametrize(
    ("steps", "part"),
    [
        ("padded.onnx", np.s_[3:33, 50:75]),
        ("padded.onnx --labels --zscore", np.s_[3:33, 50:75]),
        ("padded.onnx --then double.onnx", np.s_[6:66, 100:150]),
        ("padded.onnx --scale 0.5", np.s_[1:17, 25:38]),
        ("valid.onnx -q", np.s_[2:32, 49:74]),
    ],
)
def test_a_region_is_that_part_of_the_whole_in_its_place(enlarger, steps, part, limit):
    save_map("in.tif", np.float32(np.where(HOLE, -1, BANDS)), nodata=-1)
    save_convolution("padded.onnx", noise(3, 3, 3, 3), pads=[1] * 4)
    save_convolution("valid.onnx", noise(3, 3, 3, 3))
    model, _, options = steps.partition(" ")
    warning = "middle" if model == "valid.onnx" else None
    succeeds(f"run {model} in.tif {options} -o whole.tif", warning)
    succeeds(f"run {model} in.tif {options} -o part.tif --region 3,50,30,25 {limit}", warning)
    with rasterio.open("whole.tif") as whole, rasterio.open("part.tif") as file:
        assert_array_equal(file.read(), whole.read()[:, *part])
        assert_allclose(file.xy(0, 0), whole.xy(part[0].start, part[1].start))
        assert file.res == whole.res


def test_a_region_of_a_picture_with_alpha(enlarger):
    pixels = levels(70, 90, 4)
    pixels[20:50, :40] = 0
    Image.fromarray(pixels).save("in.png")
    for model, n in ("same3", 1), ("double", 2):
        succeeds(f"run {model}.onnx in.png -o whole.png")
        succeeds(f"run {model}.onnx in.png -o part.png --region 10,30,25,25")
        expected = pixels_of("whole.png")[10 * n : 35 * n, 30 * n : 55 * n]
        assert_array_equal(pixels_of("part.png"), expected)


@pytest.mark.parametrize("model", ["blur.onnx", "same1.onnx --labels", "identity.onnx"])
def test_a_region_reads_about_its_part(monkeypatch, model):
    save_convolution("blur.onnx", noise(2, 1, 3, 3), pads=[1] * 4)
    save_mixer("same1.onnx", [[1], [2]])
    save_model("identity.onnx", [make_node("Identity", ["x"], ["y"])], {"x": [1, 1, "h", "w"]})
    np.lib.format.open_memmap("in.npy", "w+", np.uint8, (20_000, 20_000))
    read, sizes = raw._Stored.read, []
    monkeypatch.setattr(raw._Stored, "read", lambda *at: (v := read(*at), sizes.append(v.size))[0])
    succeeds(f"run {model} in.npy --white 255 -o out.npy --region 9000,9000,200,300")
    assert 200 * 300 <= sum(sizes) < 2 * 200 * 300


def test_a_file_for_each_band():
    for index, band in enumerate(BANDS):
        save_map(f"B{index}.tif", band[None])
    fails("run same3.onnx B2.tif B1.tif B0.tif -o out.tif", "--stack", status=2)
    succeeds("run same3.onnx B2.tif B1.tif B0.tif --stack -o out.tif")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.read(), BANDS[::-1])
        assert file.transform == PLACE["transform"]
    fails("run same3.onnx B2.tif B1.tif B0.tif --stack -o B1.tif", "--overwrite", status=2)


def test_a_class_map_gives_a_one_channel_model_its_codes():
    save_map("in.tif", codes := np.uint8(BANDS[:1] % 5), photometric="palette")
    with rasterio.open("in.tif", "r+") as file:
        file.write_colormap(1, {code: (50 * code, 9, 200) for code in range(5)})
    succeeds("run same1.onnx in.tif --white 1 -o out.npy")
    assert_array_equal(np.load("out.npy")[0], codes)


def test_the_model_is_run_on_data_that_lies_under_a_tag_of_alpha():
    markers = levels(70, 90, 4, dtype=np.uint16) // 4
    markers[..., 3], markers[20:30, 20:30, 3] = 0, 65535
    tifffile.imwrite("in.tif", markers, photometric="rgb", extrasamples=["unassalpha"])
    save_mixer("twice.onnx", 2 * np.eye(3))
    succeeds("run twice.onnx in.tif -o out.tif")
    assert_array_equal(tifffile.imread("out.tif")[..., :3], 2 * markers[..., :3])


def test_steps_on_a_cluster(enlarger):
    zarr.save_array("in.zarr", x := noise(3, 40, 50))
    succeeds("run same3.onnx in.zarr --std 2 --then double.onnx --sigmoid -o out.zarr --workers 1")
    expected = scipy.special.expit(x / 2).repeat(2, 1).repeat(2, 2)
    assert_allclose(zarr.open_array("out.zarr")[:], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "words", "status"),
    [
        ("--scores p.tif", "--labels", 2),
        ("--labels --scores p.png", "floats", 2),
        ("--labels --scores out.tif", "twice", 2),
        ("--labels --scores in.tif", "--overwrite", 2),
        ("--labels --threshold 1", "not allowed", 2),
        ("--sigmoid --threshold 50", "0 to 1", 2),
        ("--percentiles 99,1", "LOW,HIGH", 2),
        ("--percentiles 1,99 --zscore", "not allowed", 2),
        ("--region 0,0,0,5", "TOP,LEFT", 2),
        ("--region 60,0,20,5", "70 rows", 1),
        ("--then same2.onnx", "takes 2", 1),
        ("--then gray.onnx --softmax", "--sigmoid", 1),
        ("--then gray.onnx --labels", "--threshold", 1),
    ],
)
def test_steps_that_make_no_sense(options, words, status):
    tifffile.imwrite("in.tif", RGB)
    save_mixer("gray.onnx", [[1, 0, 0]])
    fails(f"run same3.onnx in.tif -o out.tif {options}", words, status=status)


def test_a_checkpoint_is_converted_once(folder, monkeypatch):
    save_enlarger("double.onnx")
    conversions, line = [], "run net.pth in.png -o out.png"
    data = (folder / "double.onnx").read_bytes()
    made = Exported(data, True, "", None, None)
    monkeypatch.setattr(checkpoints, "converted", lambda path: (conversions.append(path), made)[1])
    monkeypatch.setitem(sys.modules, "torch", None)
    Image.fromarray(RGB).save("in.png")
    (folder / "net.pth").write_text("weights")
    succeeds(f"{line} --dry-run")
    assert not os.path.exists("cache")
    succeeds(line), succeeds(line)
    assert len(conversions) == 2 and pixels_of("out.png").shape == (140, 180, 3)
    (cached,) = folder.glob("cache/rowband/*")
    cached.write_bytes(data[:20])
    succeeds(line), succeeds(line)
    assert len(conversions) == 3
    (folder / "net.pth").write_text("trained")
    succeeds(line)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "in.png"))
    succeeds(line)
    assert len(conversions) == 5


def test_a_profile_is_printed_beside_the_result():
    np.save("in.npy", x := noise(1, 1, 9, 9))
    assert "measured" in succeeds("run same1.onnx in.npy -o out.npy --profile")
    assert_array_equal(np.load("out.npy"), x)
