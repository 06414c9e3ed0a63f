"""A microscope's images, made and read back with their formats' own libraries."""

import os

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

from rowband.io import create_image, open_image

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


@pytest.mark.parametrize("name", ["in.ome.tif", "in.zarr"])
def test_a_page_of_a_stack_is_a_plane_with_its_channels(name):
    save_ome_tiff("TZCYX") if name.endswith("tif") else save_ome_zarr(FormatV04())
    succeeds(f"run same1.onnx {name} -o out.ome.tif --bands 1 --page 6")
    assert_array_equal(tifffile.imread("out.ome.tif"), TCZYX[1, 0, 1])
    said = ome_types.from_tiff("out.ome.tif").images[0].pixels
    assert (said.physical_size_x, said.planes[0].position_z) == (0.5, 2)
    fails(f"run same1.onnx {name} -o out.tif --page 9", "has 8", "--bands")
    fails(f"run same1.onnx {name} -o out.tif --page channels", "channels of its own")


def test_slices_can_be_taken_as_channels():
    tifffile.imwrite("in.tif", TCZYX[0, :, 0], imagej=True, metadata={"axes": "ZYX"})
    succeeds("run same3.onnx in.tif -o out.tif --page channels")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.series[0].axes == "CYX"
        assert_array_equal(tiff.asarray(), TCZYX[0, :, 0])


def placement(path, level=0):
    steps = zarr.open(path).attrs["multiscales"][0]["datasets"][level]["coordinateTransformations"]
    return [step[step["type"]][-2:] for step in steps]


def make_like(source, result, size, box=None):
    with (
        open_image(source) as like,
        create_image(result, (*like.shape[:-2], *size), like.dtype, like, box=box) as target,
    ):
        target[...] = 1


def test_an_ome_zarr_lies_where_its_box_does():
    save_ome_zarr(FormatV04())
    make_like("in.zarr", "crop.zarr", (4, 6), (8, 10, 4, 6))
    assert placement("crop.zarr") == [[0.25, 0.5], [2, 5]]
    make_like("crop.zarr", "large.zarr", (8, 12))
    assert placement("large.zarr") == [[0.125, 0.25], [2 - 0.0625, 5 - 0.125]]
    tifffile.imwrite("plain.tif", TCZYX[0, 0, 0])
    make_like("plain.tif", "plain.ome.zarr", (8, 12), (8, 10, 4, 6))
    assert placement("plain.ome.zarr") == [[0.5, 0.5], [7.75, 9.75]]


def test_an_ome_tiff_lies_where_its_box_does():
    planes = {"PositionX": [1.5] * 3, "PositionXUnit": ["mm"] * 3, "PositionZ": [7, 9, 11]}
    tifffile.imwrite(
        "in.ome.tif",
        TCZYX[0, :, 0],
        photometric="minisblack",
        metadata={"axes": "ZYX", **SIZES, "Plane": planes},
    )
    make_like("in.ome.tif", "out.ome.tif", (8, 12), (8, 10, 4, 6))
    planes = ome_types.from_tiff("out.ome.tif").images[0].pixels.planes
    places = [(each.position_x, each.position_y, each.position_z) for each in planes]
    assert_allclose(places, [(1505, 2, z) for z in (7, 9, 11)])


@pytest.mark.parametrize("name", ["out.ome.zarr", "out.ome.tif"])
@pytest.mark.parametrize("way", ["average", "nearest"])
def test_overviews_of_a_stack(name, way):
    values = levels(2, 2, 516, 600, dtype=np.uint16)
    tifffile.imwrite("in.ome.tif", values, metadata={"axes": "ZCYX", **SIZES})
    with (
        open_image("in.ome.tif") as like,
        create_image(name, like.shape, like.dtype, like, overviews=way) as target,
    ):
        target[...] = values
    means = values.reshape(2, 2, 129, 4, 150, 4).mean((3, 5))
    if name.endswith("zarr"):
        smallest = next(iter(Reader(parse_url(name))())).data[-1].swapaxes(0, 1)
        assert placement(name, 2) == [[1, 2], [0.375, 0.75]]
    else:
        smallest = tifffile.imread(name, level=2)
    assert_allclose(smallest, means if way == "average" else values[..., ::4, ::4], atol=1)


def test_imagej_s_calibration(enlarger):
    said = {"axes": "ZCYX", "unit": "nm", "xorigin": 4, "mode": "composite", "fps": 5}
    said |= {"cf": 0, "c0": -32768, "c1": 1, "vunit": "HU", "Labels": NAMES * 4}
    tables = [np.outer(tint, np.arange(256)).astype(np.uint8) for tint in np.eye(3)[::-1]]
    values = TCZYX[0].swapaxes(0, 1)
    tifffile.imwrite(
        "in.tif", values, imagej=True, resolution=(2, 2), metadata=said | {"LUTs": tables}
    )
    succeeds("run double.onnx in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        del said["axes"]
        assert (said | {"xorigin": 8}).items() <= tiff.imagej_metadata.items()
        assert_array_equal(tiff.imagej_metadata["LUTs"], tables)
    succeeds("run double.onnx in.tif -o out.ome.tif")
    pixels = ome_types.from_tiff("out.ome.tif").images[0].pixels
    assert (pixels.physical_size_z, pixels.physical_size_z_unit.value) == (1, "nm")
    assert pixels.planes[0].position_x == -2
    assert pixels.channels[0].color.as_rgb_tuple() == (0, 0, 255)


@pytest.mark.parametrize(
    ("written", "symbol", "name"),
    [
        ("micron", "µm", "micrometer"),
        ("\\u00B5m", "µm", "micrometer"),
        ("Microns", "µm", "micrometer"),
        ("inch", "in", "inch"),
        ("\\u00C5", "Å", "angstrom"),
        ("km", "km", "kilometer"),
        ("cells", "pixel", None),
    ],
)
def test_units_across_formats(written, symbol, name):
    tifffile.imwrite(
        "in.tif", TCZYX[0, 0, 0], imagej=True, resolution=(4, 4), metadata={"unit": written}
    )
    for source, result in ("in.tif", "a.ome.zarr"), ("a.ome.zarr", "b.ome.tif"):
        succeeds(f"run same1.onnx {source} -o {result}")
    assert read_ome_zarr("a.ome.zarr")[1][-1].get("unit") == name
    pixels = ome_types.from_tiff("b.ome.tif").images[0].pixels
    assert (pixels.physical_size_x, pixels.physical_size_x_unit.value) == (0.25, symbol)


def test_a_channel_s_colour_and_wavelength_follow_it():
    channels = {
        "Name": NAMES,
        "Color": [65535, 16711935, -16776961],
        "EmissionWavelength": [1, 2, 3],
    }
    said = {"axes": "CYX", "Channel": channels}
    tifffile.imwrite("in.ome.tif", TCZYX[0, :, 0], photometric="minisblack", metadata=said)
    for name in "out.ome.tif", "out.ome.zarr":
        succeeds(f"run same2.onnx in.ome.tif -o {name} --bands 3,1")
    first = ome_types.from_tiff("out.ome.tif").images[0].pixels.channels[0]
    assert (first.color.as_rgb_tuple(), first.emission_wavelength) == ((255, 0, 0), 3)
    shown = zarr.open("out.ome.zarr").attrs["omero"]["channels"]
    assert [each["color"] for each in shown] == ["FF0000", "0000FF"]


def test_floats_have_no_predictor_that_bio_formats_lacks():
    save_ome_tiff(compression="zlib")
    succeeds("run same3.onnx in.ome.tif -o out.ome.tif --depth float")
    with tifffile.TiffFile("out.ome.tif") as tiff:
        assert (tiff.pages[0].compression, tiff.pages[0].predictor) == (8, 1)


def test_a_stack_in_several_files():
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0">'
        f'<UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    for z in range(2):
        said = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{z}">'
            '<Image><Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="22" SizeY="18" SizeZ="2" '
            f'SizeC="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"{z}.ome.tif", TCZYX[0, 0, z], description=said, metadata=None)
    with open_image("1.ome.tif") as image:
        assert_array_equal(image[:, 0], TCZYX[0, 0, :2])
        assert sorted(map(os.path.basename, image.files)) == ["0.ome.tif", "1.ome.tif"]
    os.unlink("0.ome.tif")
    fails("run same1.onnx 1.ome.tif -o out.tif", "lacks 1 of its 2 planes")
    succeeds("run same1.onnx 1.ome.tif -o out.tif --page 2")
    assert_array_equal(tifffile.imread("out.tif"), TCZYX[0, 0, 1])
