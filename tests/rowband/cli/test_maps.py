"""Maps, made and read back with rasterio."""

import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from commands import (
    STREAMED,
    fails,
    save_convolution,
    save_enlarger,
    save_mixer,
    succeeds,
)
from gis import BANDS, BYTES, HOLE, PLACE, save_map
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@`"
)


def doubled(values):
    return values.repeat(2, -1).repeat(2, -2)


@pytest.mark.parametrize("result", ["out.tif", f"out.tif {STREAMED}", "out.png"])
@pytest.mark.parametrize("turn", [0, 30])
def test_the_crs_and_the_corners_survive_enlarging(enlarger, result, turn):
    transform = PLACE["transform"] @ rasterio.Affine.rotation(turn)
    save_map("in.tif", BANDS, {**PLACE, "transform": transform}, compress="lzw")
    succeeds(f"run double.onnx in.tif -o {result}")
    with rasterio.open("in.tif") as source, rasterio.open(result.split()[0]) as file:
        assert file.crs == source.crs and file.res == pytest.approx((5, 5))
        assert_allclose(file.bounds, source.bounds, rtol=1e-12)
        assert_array_equal(file.read(), doubled(BANDS))


def test_a_lost_border_and_a_stride_keep_the_pixels_in_place():
    save_map("in.tif", BANDS[:1])
    save_convolution("crop.onnx", np.pad([[[[1]]]], [(0, 0), (0, 0), (2, 2), (2, 2)]))
    succeeds("run crop.onnx in.tif -o out.tif", warning="middle")
    with rasterio.open("out.tif") as file:
        assert file.transform == PLACE["transform"] @ rasterio.Affine.translation(2, 2)
    save_convolution("half.onnx", np.full((1, 1, 2, 2), 0.25), strides=[2, 2])
    succeeds("run half.onnx in.tif -o out.tif")
    with rasterio.open("out.tif") as file:
        assert file.transform == PLACE["transform"] @ rasterio.Affine.scale(2)


def test_orientation_4_leaves_each_pixel_on_its_ground(enlarger):
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 5e6, 0)), (274, "H", 1, 4)]
    tifffile.imwrite("in.tif", BANDS.transpose(1, 2, 0), extratags=tags)
    succeeds("run double.onnx in.tif -o out.tif")
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as file:
        assert file.bounds == source.bounds
        assert_array_equal(file.read(), doubled(source.read()))


def test_rpcs_and_control_points_follow_the_size(enlarger):
    one, rows, columns = ([float(i == term) for i in range(20)] for term in (0, 2, 1))
    rpcs = RPC(0, 100, 48, 0.1, one, rows, 20, 20, 11, 0.1, one, columns, 25, 25)
    points = [GroundControlPoint(row, col, col, -row) for row, col in [(0, 0), (4, 50), (40, 6)]]
    save_map("in.tif", BANDS, {"rpcs": rpcs, "gcps": points, "crs": "EPSG:4326"})
    for name in "out.tif", "out.png":
        succeeds(f"run double.onnx in.tif -o {name}")
        with rasterio.open(name) as file, RPCTransformer(rpcs) as old:
            assert [(p.row, p.col, p.x) for p in file.gcps[0]] == [
                (0, 0, 0),
                (8, 100, 50),
                (80, 12, 6),
            ]
            with RPCTransformer(file.rpcs) as new:
                before, after = (each.rowcol(11.03, 48.02, op=float) for each in (old, new))
        assert_allclose(after, 2 * np.array(before))


@pytest.mark.parametrize(
    ("name", "world", "options"),
    [
        ("in.png", "out.pgw", {"worldfile": "YES"}),
        ("in.jpg", "out.jgw", {"worldfile": "YES"}),
        ("in.tif", "out.tfw", {"tfw": "YES", "profile": "BASELINE"}),
    ],
)
def test_a_world_file_is_rescaled_and_never_goes_stale(enlarger, name, world, options):
    save_map(name, BYTES, **options)
    result = name.replace("in", "out")
    succeeds(f"run double.onnx {name} -o {result}")
    assert list(map(float, Path(world).read_text().split())) == [5, 0, 0, -5, 500002.5, 4999997.5]
    with rasterio.open(result) as file:
        assert file.crs == PLACE["crs"]
    tifffile.imwrite("plain.tif", BYTES.transpose(1, 2, 0))
    succeeds(f"run double.onnx plain.tif -o {result}")
    assert [each for each in os.listdir() if each.startswith("out")] == [result]


@pytest.mark.parametrize("options", ["", STREAMED])
@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [
        ("uint8", 0),
        ("uint16", 65535),
        ("int16", -9999),
        ("float32", -3.4028235e38),
        ("float32", np.nan),
    ],
)
def test_no_data_stays_no_data_and_does_not_spread(dtype, nodata, options):
    bands = np.where(HOLE, nodata, np.full((3, 40, 50), 90)).astype(dtype)
    save_map("in.tif", bands, nodata=float(bands[0][HOLE][0]), compress="deflate")
    save_convolution("blur.onnx", np.full((3, 3, 3, 3), 1 / 27), pads=[1] * 4)
    succeeds(f"run blur.onnx in.tif -o out.tif --white 100 {options}")
    with rasterio.open("out.tif") as file:
        result = file.read(masked=True)
        assert_array_equal(file.nodata, bands[0][HOLE][0])
    assert (result.mask == HOLE).all() and result.min() >= 20 and result.max() < 90.01


def test_data_never_becomes_no_data():
    bands = np.where(HOLE, 0, BYTES)
    bands[1:, 0, 0] = 0  # pure red
    save_map("in.tif", bands, nodata=0)
    succeeds("run same3.onnx in.tif -o out.tif")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.read(), bands)
    save_mixer("dark.onnx", np.zeros((3, 3)))
    succeeds("run dark.onnx in.tif -o out.tif", warning="moved by one step")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.read_masks(1) == 0, HOLE)


@pytest.mark.parametrize("options", ["", "--page all", "--compression jpeg"])
@pytest.mark.parametrize("inside", [True, False])
def test_a_mask_is_kept_and_is_no_page(enlarger, inside, options):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=inside):
        save_map("in.tif", BYTES, mask=~HOLE)
        with rasterio.open("in.tif", "r+") as file:
            file.build_overviews([2])
    succeeds(f"run double.onnx in.tif -o out.tif {options}")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.dataset_mask() == 0, doubled(HOLE))


def test_no_data_in_a_palette():
    save_map(
        "in.tif", np.where(HOLE, 0, BYTES[:1]), nodata=0, compress="lzw", photometric="palette"
    )
    with rasterio.open("in.tif", "r+") as file:
        file.write_colormap(1, {i: (i, 255 - i, 7) for i in range(256)})
    succeeds("run same3.onnx in.tif -o out.tif")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.dataset_mask() == 0, HOLE)
        assert_array_equal(file.read(2)[~HOLE], 255 - BYTES[0][~HOLE])


def test_bands_are_chosen_with_their_names_and_scales():
    names = "blue", "<green> & ü", "red", "nir"
    said = {"descriptions": names, "scales": (1, 2, 3, 4), "offsets": (5, 6, 7, 8)}
    save_map("in.tif", BANDS[[0, 1, 2, 0]], said=said, interleave="band")
    for name in "out.tif", "out.png":
        succeeds(f"run same3.onnx in.tif -o {name} --bands 3,2,1")
        with rasterio.open(name) as file:
            assert (file.descriptions, file.scales, file.offsets) == (
                names[2::-1],
                (3, 2, 1),
                (7, 6, 5),
            )
            assert_array_equal(file.read(), BANDS[::-1])
    save_mixer("mean.onnx", np.full((1, 4), 0.25))
    for line in "mean.onnx in.tif", "same4.onnx in.tif --depth 8", "same4.onnx in.tif --labels":
        succeeds(f"run {line} -o out.tif")
        with rasterio.open("out.tif") as file:
            assert set(file.scales) == {1} and set(file.offsets) == {0}
            assert ColorInterp.alpha not in file.colorinterp
    fails("run same3.onnx in.tif -o out.tif", "--bands")
    fails("run same3.onnx in.tif -o out.tif --bands 1,2,5", "no band 5", "in.tif has 4")
    fails("run same3.onnx in.tif -o out.tif --bands 0,1,2", "at least 1", status=2)


@pytest.mark.parametrize("options", ["", STREAMED])
def test_labels_keep_class_0_apart_from_no_data(options):
    save_map("in.tif", np.where(HOLE, 0, BANDS), nodata=0)
    succeeds(f"run same3.onnx in.tif -o out.tif --bands 3,2,1 --labels {options}")
    with rasterio.open("out.tif") as file:
        labels = file.read(1, masked=True)
        assert (file.count, file.dtypes[0], file.crs) == (1, "uint8", PLACE["crs"])
    assert_array_equal(labels.mask, HOLE)
    assert_array_equal(labels[~HOLE], BANDS[::-1].argmax(0)[~HOLE])


def test_an_alpha_band_stays_one_and_masks_labels(enlarger):
    save_map(
        "in.tif",
        np.concatenate([BYTES, np.uint8(255) * ~HOLE[None]]),
        photometric="rgb",
        alpha="yes",
    )
    succeeds("run same3.onnx in.tif -o out.tif")
    succeeds("run same3.onnx in.tif -o labels.tif --labels")
    for name in "out.tif", "labels.tif":
        with rasterio.open(name) as file:
            assert_array_equal(file.dataset_mask() == 0, HOLE)


@pytest.mark.parametrize(
    ("stored", "options", "compression", "tile", "overviews"),
    [
        ("none", "", None, None, []),
        ("lzw", "", "deflate", 256, []),
        ("jpeg", "", "deflate", 256, []),
        ("lerc", "--compression ZSTD --tile 32 --overviews", "zstd", 32, [2]),
        ("zstd", "--compression lzw --tile 0", "lzw", None, []),
        ("packbits", "--compression none", None, None, []),
    ],
)
def test_the_result_s_layout(stored, options, compression, tile, overviews):
    save_map("in.tif", BYTES, compress=stored)
    succeeds(f"run same3.onnx in.tif -o out.tif {options}")
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as file:
        assert (file.profile.get("compress"), file.overviews(1)) == (compression, overviews)
        assert_array_equal(file.read(), source.read())
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.pages[0].tilewidth == (tile or 0)


@pytest.mark.parametrize("place", [PLACE, {}], ids=["map", "plain"])
@pytest.mark.parametrize("compress", ["none", "lzw"])
def test_12_bits_keep_their_values(place, compress):
    save_map("in.tif", BANDS % 4096, place, nbits=12, compress=compress)
    succeeds("run same3.onnx in.tif -o out.tif")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.read(), BANDS % 4096)


def test_an_overview_can_be_run():
    save_map("in.tif", BANDS[:1], driver="COG", blocksize=128, overview_count=1)
    save_enlarger("double.onnx", 1)
    succeeds("run double.onnx in.tif -o out.tif --level 1")
    with rasterio.open("in.tif", overview_level=0) as source, rasterio.open("out.tif") as file:
        assert file.transform == PLACE["transform"]
        assert_array_equal(file.read(), doubled(source.read()))


def test_each_page_has_its_own_place():
    with tifffile.TiffWriter("in.tif") as tiff:
        for east in 100, 200:
            tags = [(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, east, 0, 0))]
            tiff.write(BANDS[0] + east, extratags=tags, metadata=None)
    succeeds("run same1.onnx in.tif -o out.tif --page 2")
    with rasterio.open("out.tif") as file:
        assert file.bounds.left == 200
        assert_array_equal(file.read(1), BANDS[0] + 200)


def test_a_damaged_tile_is_named():
    save_map("in.tif", BANDS, compress="deflate", tiled=True, blockxsize=16, blockysize=16)
    with tifffile.TiffFile("in.tif") as tiff:
        place = tiff.pages[0].dataoffsets[5]
    with open("in.tif", "r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 99)
    fails(f"run same3.onnx in.tif -o out.tif {STREAMED}", "in.tif is damaged")
    assert not [name for name in os.listdir() if "out" in name]


def test_a_world_file_that_gdal_cannot_read_is_mentioned():
    tifffile.imwrite("in.tif", BANDS[0])
    Path("in.TFW").write_text("0,5\r\n0\r\n0\r\n-0,5\r\n100,25\r\n199,75\r\n")
    succeeds("run same1.onnx in.tif -o out.tif")
    with rasterio.open("out.tif") as file:
        assert file.transform == rasterio.Affine(0.5, 0, 100, 0, -0.5, 200)
    Path("in.TFW").write_text("0.5 0 0 -0.5 100.25 199.75", "utf-16")
    succeeds("run same1.onnx in.tif -o out.tif", warning="world file")


def test_planar_jpeg_without_a_place():
    save_map("in.tif", BYTES, {}, compress="jpeg", interleave="band")
    succeeds("run same3.onnx in.tif -o out.tif")
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as file:
        assert_array_equal(file.read(), source.read())
