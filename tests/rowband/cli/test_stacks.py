"""A microscope's images, made and read back with their formats' own libraries."""

import numpy as np
import ome_types
import pytest
import tifffile
import zarr
from commands import STREAMED, fails, levels, save_enlarger, save_mixer, save_model, succeeds
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr.format import FormatV04, FormatV05
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr.writer import write_multiscale
from onnx.helper import make_node

TCZYX = levels(2, 3, 4, 18, 22, dtype=np.uint16)
NAMES = ["DAPI", "<GFP> & µ", "RFP"]
SIZES = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 2.0, "TimeIncrement": 3.0}


def doubled(values):
    return values.repeat(2, -1).repeat(2, -2)


def save_ome_tiff(axes="TCZYX", **options):
    values = TCZYX.transpose(["TCZYX".index(axis) for axis in axes])
    said = {"axes": axes, **SIZES, "Channel": {"Name": NAMES}}
    with tifffile.TiffWriter("in.ome.tif") as tiff:
        tiff.write(values, photometric="minisblack", metadata=said, subifds=1, **options)
        tiff.write(values[..., ::2, ::2], photometric="minisblack", subfiletype=1, **options)
    return values


def save_ome_zarr(version):
    units = {"t": ("time", "second"), "c": ("channel",)} | dict.fromkeys(
        "zyx", ("space", "micrometer")
    )
    axes = [dict(zip(("name", "type", "unit"), (k, *v), strict=False)) for k, v in units.items()]
    steps = [[{"type": "scale", "scale": [3, 1, 2, 0.25 * n, 0.5 * n]}] for n in (1, 2)]
    group = zarr.create_group("in.zarr", zarr_format=version.zarr_format)
    pyramid = [TCZYX, TCZYX[..., ::2, ::2]]
    write_multiscale(pyramid, group, fmt=version, axes=axes, coordinate_transformations=steps)


def read_ome_zarr(path):
    """The values, the axes and the scale."""
    node = next(iter(Reader(parse_url(path))()))
    said = node.metadata
    return np.asarray(node.data[0]), said["axes"], said["coordinateTransformations"][0][0]["scale"]


@pytest.mark.parametrize(
    ("axes", "stored", "options"),
    [
        ("TCZYX", {}, ""),
        ("TZCYX", {"compression": "zlib"}, STREAMED),
        ("CZTYX", {"compression": "lzw", "tile": (16, 16)}, ""),
        ("ZTCYX", {}, STREAMED),
    ],
)
def test_an_ome_tiff_keeps_its_axes_and_pixel_size(enlarger, axes, stored, options):
    values = save_ome_tiff(axes, **stored)
    succeeds(f"run double.onnx in.ome.tif -o out.ome.tif {options}")
    with tifffile.TiffFile("out.ome.tif") as tiff:
        assert tiff.series[0].axes == axes
        assert_array_equal(tiff.asarray(), doubled(values))
    said = ome_types.from_tiff("out.ome.tif").images[0].pixels
    sizes = said.physical_size_x, said.physical_size_y, said.physical_size_z, said.time_increment
    assert sizes == (0.25, 0.125, 2, 3) and said.physical_size_x_unit.value == "µm"
    assert [channel.name for channel in said.channels] == NAMES


def test_channels_go_to_the_model_and_planes_do_not_mix():
    save_ome_tiff()
    nodes = [make_node("ReduceMax", ["x"], ["m"], axes=[0, 1]), make_node("Sub", ["m", "x"], ["y"])]
    save_model("one.onnx", nodes, {"x": [1, 3, "h", "w"]})
    succeeds("run one.onnx in.ome.tif -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), TCZYX.max(1, keepdims=True) - TCZYX)
    succeeds("run same3.onnx in.ome.tif -o out.tif --labels")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.series[0].axes == "TZYX"
        assert_array_equal(tiff.asarray(), TCZYX.argmax(1))


@pytest.mark.parametrize("options", ["", STREAMED])
def test_a_model_of_one_fixed_size_runs_on_every_plane(options):
    save_ome_tiff()
    save_model("fixed.onnx", [make_node("Relu", ["x"], ["y"])], {"x": [1, 1, 18, 22]})
    succeeds(f"run fixed.onnx in.ome.tif -o out.ome.tif --gray each {options}")
    assert_array_equal(tifffile.imread("out.ome.tif"), TCZYX)
    succeeds(f"run fixed.onnx in.ome.tif -o out.npy --bands 2 {options}")
    assert_allclose(np.load("out.npy"), TCZYX[:, 1:2] / 65535, rtol=1e-6)


def test_a_level_has_its_own_pixel_size():
    save_ome_tiff(compression="zlib")
    succeeds("run same3.onnx in.ome.tif -o out.ome.tif --level 1")
    assert_array_equal(tifffile.imread("out.ome.tif"), TCZYX[..., ::2, ::2])
    assert ome_types.from_tiff("out.ome.tif").images[0].pixels.physical_size_x == 1
    fails("run same3.onnx in.ome.tif -o out.ome.tif --level 2", "no level 2")


def test_a_series_must_be_chosen():
    with tifffile.TiffWriter("in.ome.tif") as tiff:
        tiff.write(TCZYX[0, 0, 0], metadata={"axes": "YX", "PhysicalSizeX": 7})
        tiff.write(levels(9, 8, 3), photometric="rgb", metadata={"axes": "YXS", "PhysicalSizeX": 9})
    fails("run same3.onnx in.ome.tif -o out.ome.tif", "2 series", "--series")
    succeeds("run same3.onnx in.ome.tif -o out.ome.tif --series 2")
    assert_array_equal(tifffile.imread("out.ome.tif"), levels(9, 8, 3))
    assert ome_types.from_tiff("out.ome.tif").images[0].pixels.physical_size_x == 9


@pytest.mark.parametrize(
    "stored", [{}, {"byteorder": ">"}, {"truncate": True}, {"compression": "zlib"}]
)
def test_an_imagej_hyperstack(enlarger, stored):
    values, said = TCZYX.swapaxes(1, 2), {"spacing": 2.0, "unit": "um", "finterval": 3.0}
    said_too = {"axes": "TZCYX", "mode": "composite", **said}
    tifffile.imwrite("in.tif", values, imagej=True, resolution=(2, 4), metadata=said_too, **stored)
    succeeds("run double.onnx in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.series[0].axes == "TZCYX" and tiff.pages[0].resolution == (4, 8)
        assert said.items() <= tiff.imagej_metadata.items()
        assert_array_equal(tiff.asarray(), doubled(values))


@pytest.mark.parametrize("version", [FormatV04(), FormatV05()], ids=["0.4", "0.5"])
def test_ome_zarr_keeps_its_version_axes_and_scale(enlarger, version):
    save_ome_zarr(version)
    succeeds("run double.onnx in.zarr -o out.zarr")
    values, axes, scale = read_ome_zarr("out.zarr")
    assert_array_equal(values, doubled(TCZYX))
    assert axes == read_ome_zarr("in.zarr")[1] and scale == [3, 1, 2, 0.125, 0.25]
    assert zarr.open_group("out.zarr").metadata.zarr_format == version.zarr_format
    save_mixer("last.onnx", [[0, 0, 1]])
    succeeds("run last.onnx in.zarr -o out.zarr --level 1")
    values, _, scale = read_ome_zarr("out.zarr")
    assert_array_equal(values, TCZYX[:, 2:, :, ::2, ::2])
    assert scale == [3, 1, 2, 0.5, 1]


def test_from_one_format_to_the_other():
    save_ome_tiff("TZCYX")
    succeeds("run same3.onnx in.ome.tif -o between.ome.zarr")
    values, axes, scale = read_ome_zarr("between.ome.zarr")
    assert_array_equal(values, TCZYX)
    assert scale == [3, 1, 2, 0.25, 0.5] and axes[-1]["unit"] == "micrometer"
    save_enlarger("double.onnx")
    succeeds("run double.onnx between.ome.zarr -o out.ome.tif")
    assert_array_equal(tifffile.imread("out.ome.tif"), doubled(TCZYX))
    said = ome_types.from_tiff("out.ome.tif").images[0].pixels
    assert said.physical_size_x == 0.25 and [each.name for each in said.channels] == NAMES


def test_a_group_that_is_no_image_lists_its_members():
    zarr.create_group("in.zarr").create_array("raw", data=TCZYX[0, 0])
    fails("run same3.onnx in.zarr -o out.zarr", "raw", without="damaged")
