"""What a map's bands mean: missing data, alpha, codes, colours and tags, as GDAL has them."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from commands import STREAMED, levels, succeeds
from gis import BANDS, BYTES, HOLE, PLACE, save_map
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.enums import ColorInterp
from rasterio.env import get_gdal_config

import rowband as rb
from rowband.io import create_image, open_image

pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@`"
)

CODES = BYTES[:1] % 5
LEGEND = {code: (50 * code, 200 - 40 * code, 9 * code, 255) for code in range(5)}


def mask_of(path, **choice):
    with open_image(path, **choice) as image:
        return np.ones(image.shape[-2:], bool) if image.mask is None else image.mask[0]


def copy(source, result, **options):
    with open_image(source, bands=options.pop("bands", None)) as image:
        values = image[...]
        with create_image(result, values.shape, values.dtype, image, **options) as target:
            target[...] = values


@pytest.mark.parametrize("nodata", [-3.40282e38, -3.4028230607370965e38, -3.402823e38])
def test_a_rounded_no_data_tag(nodata):
    save_map("in.tif", np.where(HOLE, np.finfo("f4").min, BANDS).astype("f4"), nodata=nodata)
    succeeds("run same3.onnx in.tif -o out.tif")
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as file:
        assert_array_equal(source.dataset_mask() == 0, HOLE)
        assert_array_equal(file.dataset_mask() == 0, HOLE)
        assert np.isfinite(file.read()).all()


def test_no_data_as_one_colour():
    bands = np.where(HOLE, np.uint8([1, 2, 3])[:, None, None], BYTES)
    bands[:, 0, 0] = 1, 2, 4
    save_map("in.tif", bands, tags={0: {"NODATA_VALUES": "1 2 3"}})
    succeeds("run same3.onnx in.tif -o out.tif --bands 3,2,1")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.dataset_mask() == 0, HOLE)
        assert "NODATA_VALUES" not in file.tags()


@pytest.mark.parametrize("bands", [None, [3], [1, 2]])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_0_in_one_band_is_data(dtype, bands):
    values = np.where(HOLE, 0, BANDS).astype(dtype)
    values[2, 30:] = 0
    save_map("in.tif", values, nodata=0)
    assert_array_equal(mask_of("in.tif", bands=bands), ~HOLE)


@pytest.mark.parametrize("nodata", [-9999, np.nan])
def test_another_marker_spoils_a_pixel_if_its_band_is_used(nodata):
    values = BANDS.astype("f4")
    values[2, HOLE] = nodata
    save_map("in.tif", values, nodata=nodata)
    assert_array_equal(mask_of("in.tif"), ~HOLE)
    assert mask_of("in.tif", bands=[1, 2]).all()


@pytest.mark.parametrize("is_external", [False, True])
def test_an_overview_has_its_own_missing_pixels(is_external):
    save_map("in.tif", np.where(HOLE, -9999, BANDS.astype("i2")), nodata=-9999)
    with rasterio.Env(TIFF_USE_OVR=is_external), rasterio.open("in.tif", "r+") as file:
        file.build_overviews([2])
    with rasterio.open("in.tif", overview_level=0) as file, open_image("in.tif", level=1) as image:
        assert_array_equal(image, file.read())
        assert_array_equal(image.mask[0], file.dataset_mask() > 0)
        assert image.metadata.georeference.transform == file.transform


@pytest.mark.parametrize("bands", [None, [1, 2, 3], [4, 1, 2]])
def test_infrared_that_is_tagged_as_alpha_masks_no_water(bands):
    infrared = np.where(HOLE, 0, BYTES[:1])
    infrared[0, 30:33] = 255
    save_map("in.tif", np.concatenate([BYTES, infrared]))
    with rasterio.open("in.tif") as file:
        assert file.colorinterp[3] == ColorInterp.alpha
    with open_image("in.tif", bands=bands) as image:
        assert image.mask is None and not image.metadata.has_alpha
    copy("in.tif", "out.tif", bands=bands)
    with rasterio.open("out.tif") as file:
        assert file.dataset_mask().all()


@pytest.mark.parametrize(("dtype", "opaque"), [("uint8", 255), ("uint16", 65535), ("uint16", 255)])
def test_an_alpha_with_a_soft_edge_is_one(dtype, opaque):
    alpha = np.where(HOLE, 0, opaque)
    alpha[4] //= 2
    bands = np.concatenate([BYTES, [alpha]]).astype(dtype)
    save_map("in.tif", bands, photometric="rgb", alpha="yes")
    assert_array_equal(mask_of("in.tif", bands=[1, 2, 3]), ~HOLE)


@pytest.mark.parametrize("name", ["in.tif", "in.png", "in.gif", "in.img"])
def test_band_1_of_a_class_map_is_its_codes(name):
    save_map(name, CODES, legend=LEGEND, nodata=4)
    with open_image(name) as image:
        assert image.metadata.indexed
        assert_array_equal(image[:3, 0, 0], LEGEND[CODES[0, 0, 0]][:3])
    copy(name, "out.tif", bands=[1], overviews=True)
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.read(), CODES)
        assert_array_equal(file.read_masks() == 0, CODES == 4)
        assert file.colormap(1)[3] == LEGEND[3] and file.crs == PLACE["crs"]
        assert np.isin(file.read(out_shape=(1, 20, 25)), CODES).all()


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ome.tif"])
@pytest.mark.parametrize("options", [{}, {"compression": "deflate"}, {"nodata": 255}], ids=str)
def test_a_palette_is_written_beside_the_codes(name, options):
    with create_image(name, CODES.shape, "uint8", palette=[*LEGEND.values()], **options) as target:
        target[...] = CODES
    with Image.open(name) as image:
        assert image.mode == "P" and image.getpalette()[9:12] == list(LEGEND[3][:3])
        assert_array_equal(image, CODES[0])
    with open_image(name, bands=[1]) as image:
        assert_array_equal(image, CODES)
        assert image.metadata.palette[3][:3] == LEGEND[3][:3]


@pytest.mark.parametrize("name", ["in.png", "in.tif", "in.bmp"])
def test_band_1_of_a_gray_photograph_with_a_palette_is_its_gray(name):
    image = Image.fromarray(CODES[0])
    image.putpalette(np.repeat([9, 200, 30, 70, 1], 3).tolist())
    image.save(name)
    with open_image(name, bands=[1]) as opened:
        assert_array_equal(opened[0], image.convert("L"))


@pytest.mark.parametrize("level", [0, 1])
def test_a_cmyk_map_is_converted_once(level):
    inks = np.broadcast_to(np.uint8([255, 51, 0, 0]), (40, 50, 4))
    with tifffile.TiffWriter("in.tif") as tiff:
        for flag, each in enumerate([inks, inks[::2, ::2]]):
            tiff.write(each, photometric="separated", subfiletype=flag, metadata=None)
    Path("in.tfw").write_text("10\n0\n0\n-10\n5\n-5\n")
    with pytest.warns(UserWarning, match="CMYK"), open_image("in.tif", level=level) as image:
        assert image[:, 3, 3].tolist() == [0, 204, 255]
        assert image.metadata.georeference.transform.a == 10 << level


def test_a_palette_is_checked():
    with pytest.raises(rb.GeometryError, match="palette"):
        create_image("a.png", CODES.shape, "uint8", palette=[(0, 0, 256)])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_palette_of_16_bits(dtype):
    indices = levels(20, 30, dtype=dtype)
    palette = levels(3, np.iinfo(dtype).max + 1, dtype=np.uint16)
    tifffile.imwrite("in.tif", indices, photometric="palette", colormap=palette)
    with open_image("in.tif") as image:
        assert_array_equal(image, palette[:, indices], strict=True)


@pytest.mark.parametrize(
    "kinds",
    ["blue green red", "gray undefined undefined", "blue green red nir", "red green blue nir"],
)
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_band_colours_and_tags_are_kept(kinds, dtype):
    kinds = tuple(ColorInterp[name] for name in kinds.split())
    tags = {band: {"nm": str(400 + band), "STATISTICS_MEAN": "7"} for band in range(1, 4)}
    values = BYTES[[0, 1, 2, 0][: len(kinds)]].astype(dtype)
    save_map("in.tif", values, said={"colorinterp": kinds}, tags=tags, photometric="minisblack")
    succeeds(f"run same{len(kinds)}.onnx in.tif -o out.tif")
    with rasterio.open("out.tif") as file:
        assert file.colorinterp == kinds and file.tags(2) == {"nm": "402"}
    for name in "out.tif", "out.png":
        succeeds(f"run same3.onnx in.tif -o {name} --bands 3,2,1")
        with rasterio.open(name) as file:
            assert file.tags(1) == {"nm": "403"}
    with rasterio.open("out.tif") as file:
        assert kinds[0] == ColorInterp.gray or file.colorinterp == kinds[2::-1]


@pytest.mark.parametrize("model", ["same3", "double"])
def test_control_points_under_pixel_is_point(enlarger, model):
    points = [0, 0, 0, 10, 50, 0, 29, 0, 0, 11, 50, 0, 0, 19, 0, 10, 49, 0]
    keys = [1, 1, 0, 3, 1024, 0, 1, 2, 1025, 0, 1, 2, 2048, 0, 1, 4326]
    tags = [(33922, "d", len(points), points), (34735, "H", len(keys), keys)]
    tifffile.imwrite("in.tif", BYTES.transpose(1, 2, 0), extratags=tags)
    succeeds(f"run {model}.onnx in.tif -o out.tif")
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as file:
        before, after = ([(p.row, p.col) for p in each.gcps[0]] for each in (source, file))
        assert_allclose(after, np.multiply(before, file.width / source.width))
        assert "TIFFTAG_IMAGEDESCRIPTION" not in file.tags()  # which gave tifffile the old shape


@pytest.mark.parametrize("meaning", ["Area", "Point"])
def test_a_box_lies_on_its_ground(meaning):
    save_map("in.tif", np.where(HOLE, 0, BANDS), nodata=0, tags={0: {"AREA_OR_POINT": meaning}})
    with (
        open_image("in.tif") as like,
        create_image("out.tif", (1, 20, 40), "uint16", like, box=(3, 25, 10, 20)) as target,
    ):
        target[...] = 1
    with rasterio.open("out.tif") as file:
        assert file.transform == rasterio.Affine(5, 0, 5e5 + 250, 0, -5, 5e6 - 30)
        assert_array_equal(file.read_masks(1)[::2, ::2] == 0, HOLE[3:13, 25:45])


def test_a_mask_is_read_only_where_it_is_asked_for(monkeypatch):
    save_map("in.tif", np.ones((1, 4096, 4096), "uint8"), nodata=0, tiled=True, compress="zstd")
    sizes, read = [], rasterio.io.DatasetReader.read_masks

    def counted(*arguments, **options):
        sizes.append((values := read(*arguments, **options)).size)
        return values

    monkeypatch.setattr(rasterio.io.DatasetReader, "read_masks", counted)
    with open_image("in.tif") as image:
        assert image.mask[:, 4000:, 4000:].all() and image.mask[:, 4010:, 4000:].all()
    assert 0 < sum(sizes) <= 4096**2 / 32


@pytest.mark.parametrize("settings", [{}, {"GDAL_CACHEMAX": 77 << 20}], ids=str)
def test_the_user_s_gdal_cache_keeps_its_size(settings):
    save_map("in.tif", BANDS)
    with rasterio.Env(**settings), rasterio.open("in.tif"):
        before = get_gdal_config("GDAL_CACHEMAX")
        copy("in.tif", "out.tif", overviews=True)
        assert get_gdal_config("GDAL_CACHEMAX") == before


@pytest.mark.parametrize("place", [PLACE, None], ids=["map", "plain"])
@pytest.mark.parametrize("options", ["", "--tile 0", STREAMED])
def test_jpeg_tiles_keep_the_colour_of_the_last_row_and_column(place, options):
    blue = np.broadcast_to(np.uint8([0, 0, 255])[:, None, None], (3, 61, 43))
    save_map("in.tif", blue, place or {})
    succeeds(f"run same3.onnx in.tif -o out.tif --compression jpeg {options}")
    with rasterio.open("out.tif") as file:
        assert_allclose(file.read().astype(int), blue, atol=4)
