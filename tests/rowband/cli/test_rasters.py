"""The rasters that only GDAL reads, and images that lie in several files."""

import os
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from commands import STREAMED, fails, succeeds
from gis import BANDS, BYTES, HOLE, PLACE, save_map
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scaffold import run_python

import rowband as rb
from rowband.io import create_image, open_image, output_files

pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@`"
)


def save_vrt(path, *bands):
    """Each band is its source's name, its type and its no-data value."""
    texts = (
        f'<VRTRasterBand dataType="{kind}" band="{number}"><NoDataValue>{nodata}</NoDataValue>'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename></SimpleSource>'
        "</VRTRasterBand>"
        for number, (name, kind, nodata) in enumerate(bands, 1)
    )
    place = "<SRS>EPSG:32633</SRS><GeoTransform>5e5,10,0,5e6,0,-10</GeoTransform>"
    text = f'<VRTDataset rasterXSize="50" rasterYSize="40">{place}{"".join(texts)}</VRTDataset>'
    Path(path).write_text(text)


def names(paths):
    return {os.path.relpath(path).replace(os.sep, "/") for path in paths}


@pytest.mark.parametrize("options", ["", STREAMED])
@pytest.mark.parametrize(
    ("name", "driver", "settings"),
    [
        ("in.vrt", "VRT", {}),
        ("in.jp2", "JP2OpenJPEG", {"reversible": "YES", "quality": 100}),
        ("in.img", "HFA", {}),
        ("in.dat", "ENVI", {}),
        ("in.bil", "EHdr", {}),
        ("in.asc", "AAIGrid", {}),
        ("in.nc", "netCDF", {}),
        ("in.gpkg", "GPKG", {}),
    ],
)
def test_a_format_of_gdal_s(name, driver, settings, options):
    save_map("first.tif", np.where(HOLE, 65535, BANDS[:1]), nodata=65535)
    rasterio.shutil.copy("first.tif", name, driver=driver, **settings)
    succeeds(f"run same1.onnx {name} -o out.tif --white 10000 {options}")
    with rasterio.open(name) as source, rasterio.open("out.tif") as file:
        assert file.crs.to_epsg() == 32633 and file.transform == PLACE["transform"]
        assert_array_equal(file.dataset_mask() == 0, HOLE)
        assert_allclose(file.read(1)[~HOLE], source.read(1)[~HOLE], rtol=1e-6)


@pytest.mark.parametrize("name", ["in.jp2", "in.ppm", "in.tga"])
def test_a_photograph_that_only_gdal_reads_is_no_map(name):
    pixels = BYTES.transpose(1, 2, 0)
    Image.fromarray(pixels).save(name)
    succeeds(f"run same3.onnx {name} -o out.png")
    assert [each for each in os.listdir() if "out" in each] == ["out.png"]
    with Image.open("out.png") as image:
        assert_array_equal(image, pixels)


def test_12_bits_of_jpeg_2000_and_its_levels():
    values = np.tile(BANDS[0] % 4096, (8, 8))
    Path("in.jp2").write_bytes(imagecodecs.jpeg2k_encode(values, level=0, bitspersample=12))
    with open_image("in.jp2") as image, open_image("in.jp2", level=1) as half:
        assert image.metadata.white == 4095 and half.shape == (1, 160, 200)
        assert_array_equal(image[0], values)


def test_a_vrt_of_unlike_bands_and_its_files():
    os.mkdir("parts")
    save_map("parts/a.png", BYTES[:1], worldfile="YES")
    save_map("parts/b.tif", np.where(HOLE, -9999, BANDS[:1] / 2).astype("f4"))
    save_vrt("parts/inner.vrt", ("b.tif", "Float32", -9999))
    save_vrt("in.vrt", ("parts/a.png", "Byte", 0), ("parts/inner.vrt", "Float32", -9999))
    with open_image("in.vrt") as image:
        assert_array_equal(image[:, 0], [BYTES[0, 0], BANDS[0, 0] / 2])
        assert_array_equal(image.mask[0], ~HOLE)
        assert names(image.files) == {"in.vrt", *(f"parts/{n}" for n in os.listdir("parts"))}
    os.unlink("parts/b.tif")
    fails("run same2.onnx in.vrt -o out.tif", "b.tif", "missing", without="damaged")


@pytest.mark.parametrize("name", ["/vsicurl/file:///a.tif", "/vsimem/a.tif", "file:///a.tif"])
def test_a_vrt_draws_only_on_files(name):
    save_vrt("inner.vrt", (name, "Byte", 0))
    save_vrt("in.vrt", ("inner.vrt", "Byte", 0))
    fails("run same1.onnx in.vrt -o out.tif", name, "no local file")


def test_a_short_envi_file_is_not_filled_with_zeros():
    save_map("in.dat", BANDS, driver="ENVI")
    os.truncate("in.dat", 9000)
    fails("run same3.onnx in.dat -o out.tif", "in.dat is truncated")


@pytest.mark.resident
def test_a_large_raster_is_not_read_to_tell_its_format():
    save_map("in.img", np.ones((1, 8000, 8000), np.uint8))
    save_map("small.img", BYTES)
    code = """
        from rowband.io import open_image
        open_image("small.img").close()
        print(peak_growth(lambda: open_image("in.img").close()))
    """
    assert int(run_python(code)) < 16 << 20


def test_subdatasets_are_series():
    save_map("first.tif", BANDS)
    rasterio.shutil.copy("first.tif", "in.nc", driver="netCDF")
    fails("run same1.onnx in.nc -o out.tif", "3 series", "2 is Band2", "--series")
    succeeds("run same1.onnx in.nc -o out.tif --series 2")
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.read(1), BANDS[1])


def test_a_file_for_each_band():
    values = np.where(HOLE, 0, BANDS)
    values[1, 30:] = 0
    for name, band in zip(("B04.tif", "B03.tif", "B02.bil"), values, strict=True):
        save_map(name, band[None], nodata=0, said={"scales": (len(name) / 8,)})
    paths = ["B04.tif", Path("B03.tif"), "B02.bil"]
    with open_image(paths) as image, create_image("out.tif", image.shape, "u2", image) as target:
        assert names(image.files) >= set(map(str, paths))
        assert_array_equal(image.mask[0], ~HOLE)
        target[...] = image[...]
    with rasterio.open("out.tif") as file:
        assert_array_equal(file.read(), values)
        assert file.descriptions == ("B04", "B03", "B02") and file.scales == (0.875,) * 3
        assert (file.nodata, file.transform) == (0, PLACE["transform"])
    with open_image(paths, bands=[3, 1]) as image:
        assert_array_equal(image, values[[2, 0]])


def test_colours_and_heights_from_two_files():
    alpha = np.full((1, 40, 50), 255, np.uint8)
    alpha[:, :2] = 0
    save_map("colours.tif", np.concatenate([BYTES, alpha]))
    save_map("heights.tif", np.where(HOLE, np.nan, BANDS[:1]).astype("f4"), nodata=np.nan)
    with open_image(["colours.tif", "heights.tif"]) as image:
        assert_array_equal(image[:, 3], np.float32([*BYTES[:, 3], BANDS[0, 3]]), strict=True)
        assert_array_equal(image.mask[0], ~HOLE & (alpha[0] > 0))
        assert image.metadata.white is None


@pytest.mark.parametrize(
    ("values", "place", "words"),
    [
        (BANDS[:1, ::2, ::2], PLACE, "size, 50x40 and 25x20"),
        (BANDS[:1], PLACE | {"crs": "EPSG:32634"}, "CRS"),
        (BANDS[:1], PLACE | {"transform": rasterio.Affine(10, 0, 5e5 + 5, 0, -10, 5e6)}, "place"),
        (BANDS[:1], PLACE | {"transform": rasterio.Affine(20, 0, 5e5, 0, -20, 5e6)}, "place"),
        (BANDS[:1], {}, "CRS"),
    ],
)
def test_bands_must_lie_on_one_grid(values, place, words):
    save_map("a.tif", BANDS[:1])
    save_map("b.tif", values, place)
    with pytest.raises(rb.GeometryError, match=f"a.tif and b.tif differ in their {words}"):
        open_image(["a.tif", "b.tif"])


def test_a_microscope_s_file_for_each_channel():
    for name, plane in zip("ab", BANDS, strict=False):
        said = {"axes": "ZYX", "PhysicalSizeX": 2, "PhysicalSizeY": 2}
        tifffile.imwrite(f"{name}.ome.tif", [plane, plane + 1], metadata=said)
    with open_image(["a.ome.tif", "b.ome.tif"]) as image:
        assert_array_equal(image, [BANDS[:2], BANDS[:2] + 1])
        with create_image("out.ome.tif", image.shape, image.dtype, image) as target:
            target[...] = image[...]
    with tifffile.TiffFile("out.ome.tif") as tiff:
        assert tiff.series[0].axes == "ZCYX" and 'Name="b"' in tiff.ome_metadata


def test_the_files_that_are_read_and_written():
    save_map("in.png", BYTES, worldfile="YES")
    with open_image("in.png") as image, create_image("out.jpg", image.shape, "u1", image) as target:
        assert names(image.files) == {"in.png", "in.wld", "in.png.aux.xml"}
    written = {name for name in os.listdir() if name.startswith("out")}
    assert names(target.files) == written < names(output_files("out.jpg"))
