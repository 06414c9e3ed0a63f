"""Scanners' slides, and the other kinds of TIFF whose axes tifffile knows."""

import json
import struct
from pathlib import Path

import numpy as np
import ome_types
import pytest
import tifffile
import zarr
from commands import fails, levels, succeeds
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from rowband.io import create_image, open_image

RGB = levels(64, 96, 3)
MARKERS = levels(4, 64, 96, dtype=np.uint16) // 16


def pixels_said(path):
    return ome_types.from_tiff(path).images[0].pixels


def save_leica(*views):
    """Each view is its width on the glass in nanometres, with an image of two levels."""
    images = "".join(
        f'<image name="scan{i}"><pixels sizeX="96" sizeY="64">'
        f'<dimension r="0" sizeX="96" sizeY="64" ifd="{2 * i}"/>'
        f'<dimension r="1" sizeX="48" sizeY="32" ifd="{2 * i + 1}"/></pixels>'
        f'<view sizeX="{width}" sizeY="{width * 2 // 3}" offsetX="0" offsetY="0"/></image>'
        for i, width in enumerate(views)
    )
    said = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="960000" sizeY="640000">{images}</collection></scn>'
    )
    with tifffile.TiffWriter("in.scn") as tiff:
        for i in range(len(views)):
            for step in 1, 2:
                tiff.write(RGB[::step, ::step] + i, tile=(16, 16), description=said, metadata=None)


def test_a_leica_slide_is_its_scan_and_not_the_overview_of_the_glass():
    save_leica(960000, 48000)
    succeeds("run same3.onnx in.scn -o out.ome.tif --level 1")
    assert_array_equal(tifffile.imread("out.ome.tif"), RGB[::2, ::2] + 1)
    assert pixels_said("out.ome.tif").physical_size_x == pytest.approx(1)
    save_leica(960000, 48000, 24000)
    fails("run same3.onnx in.scn -o out.tif", "3 series", "2 is scan1", "--series")
    succeeds("run same3.onnx in.scn -o out.tif --series 3")
    assert_array_equal(tifffile.imread("out.tif"), RGB + 2)


def test_a_qptiff_has_all_its_markers():
    tags = {"software": "PerkinElmer-QPI", "metadata": None, "resolutionunit": "centimeter"}
    said = '<?xml version="1.0" encoding="utf-16"?><Q><Name>M{}</Name><Color>0,9,255</Color></Q>'
    with tifffile.TiffWriter("in.qptiff") as tiff:
        for i, plane in enumerate(MARKERS):
            own = {"description": said.format(i), "resolution": (2e4, 2e4)}
            tiff.write(plane, tile=(32, 32), compression="lzw", **own, **tags)
        tiff.write(RGB[::8, ::8], subfiletype=1, **tags)
        for plane in MARKERS:
            tiff.write(plane[::2, ::2], tile=(16, 16), subfiletype=1, **tags)
    for level in 0, 1:
        succeeds(f"run same4.onnx in.qptiff -o out.tif --level {level} --memory-limit 64KiB")
        assert_array_equal(tifffile.imread("out.tif"), MARKERS[:, :: 1 + level, :: 1 + level])
        pixels = pixels_said("out.tif")
        assert pixels.physical_size_x == pytest.approx(0.5 + level / 2)
    assert [channel.name for channel in pixels.channels] == ["M0", "M1", "M2", "M3"]
    assert pixels.channels[0].color.as_rgb_tuple() == (0, 9, 255)


def test_a_slide_s_pixel_size_reaches_every_format(enlarger):
    said = "Aperio Image Library v10\n96x64 (32x32) JPEG/RGB Q=90|AppMag = 20|MPP = 0.5"
    tifffile.imwrite("in.svs", RGB, tile=(32, 32), description=said, metadata=None)
    for name in "out.tif", "out.png", "out.jpg", "levels.tif --overviews", "out.ome.tif":
        succeeds(f"run double.onnx in.svs -o {name}")
        with Image.open(name.split()[0]) as image:
            assert_allclose(np.array(image.info["dpi"], float), 25400 / 0.25, rtol=1e-4)
    assert pixels_said("out.ome.tif").physical_size_x == pytest.approx(0.25)
    succeeds("run double.onnx in.svs -o out.ome.zarr")
    pyramid = zarr.open("out.ome.zarr").attrs["multiscales"][0]
    assert pyramid["axes"][-1]["unit"] == "micrometer"
    assert_allclose(pyramid["datasets"][0]["coordinateTransformations"][0]["scale"][1:], 0.25)


def test_a_philips_slide_s_pixel_size():
    level = '<DataObject ObjectType="PixelDataRepresentation">{}</DataObject>'
    step = '<Attribute Name="DICOM_PIXEL_SPACING">"{0}" "{0}"</Attribute>'
    steps = "".join(level.format(step.format(each)) for each in (0.00025, 0.0005))
    said = {"description": f"<DataObject><A>{steps}</A></DataObject>", "software": "Philips DP v1"}
    with tifffile.TiffWriter("in.tif") as tiff:
        for each in RGB, RGB[::2, ::2]:
            tiff.write(each, tile=(16, 16), metadata=None, **said)
    succeeds("run same3.onnx in.tif -o out.ome.tif --level 1")
    assert pixels_said("out.ome.tif").physical_size_x == pytest.approx(0.5)


def test_a_zeiss_stack():
    stack, said = levels(3, 4, 20, 30), np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    said["MagicNumber"], said["StructureSize"] = 67127628, said.nbytes
    for axis, size in zip(("Z", "Channels", "Y", "X", "Time"), (*stack.shape, 1), strict=True):
        said[f"Dimension{axis}"] = size
    said["VoxelSizeX"], said["VoxelSizeY"], said["VoxelSizeZ"] = 2e-7, 2e-7, 1e-6
    form = {"planarconfig": "separate", "photometric": "minisblack", "metadata": None}
    with tifffile.TiffWriter("in.lsm", byteorder="<") as tiff:
        for plane in stack:
            tiff.write(plane, extratags=[(34412, "B", said.nbytes, said.tobytes())], **form)
            tiff.write(levels(3, 4, 6), subfiletype=1, **form)
    succeeds("run same4.onnx in.lsm -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), stack)
    pixels = pixels_said("out.tif")
    assert_allclose((pixels.physical_size_x, pixels.physical_size_z), (0.2, 1))


def test_a_metamorph_stack():
    """Its planes follow the only page, and its tags give offsets for fractions and texts."""
    values = struct.pack("<3I", 1, 4, 3) + b"um\0\0" + struct.pack("<6I", *[2, 1] * 3) * 4
    values += struct.pack("<8I", 3, 1, 4, 8, 5, 8, 6, 16)
    start, size = 8 + len(values), MARKERS[0].nbytes
    tags = [(256, 4, 1, 96), (257, 4, 1, 64), (258, 3, 1, 16), (262, 3, 1, 1), (273, 4, 1, start)]
    tags += [(278, 3, 1, 64), (279, 4, 1, size), (33628, 4, 4, start - 32), (33629, 5, 4, 24)]
    page = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
    header = b"II*\0" + struct.pack("<I", start + MARKERS.nbytes)
    Path("in.stk").write_bytes(header + values + MARKERS.tobytes() + page + bytes(4))
    succeeds("run same1.onnx in.stk -o out.tif")
    assert_array_equal(tifffile.imread("out.tif"), MARKERS)
    pixels = pixels_said("out.tif")
    assert (pixels.size_z, pixels.physical_size_x, pixels.physical_size_z) == (4, 0.25, 2)


def save_micro_manager(stack):
    """Its multipage layout: a header of offsets, a summary, the pages, and an index of them."""
    times, channels, height, width = stack.shape
    said = {"Frames": times, "Channels": channels, "PixelSize_um": 0.65, "ChNames": ["a", "b"]}
    summary = json.dumps({"MicroManagerVersion": "2.0", **said}).encode().ljust(200)
    data, index, size = bytearray(40) + summary, [], stack[0, 0].nbytes
    for time, channel in np.ndindex(times, channels):
        index.append((channel, 0, time, 0, len(data)))
        start = len(data) + 162
        end = start + size
        tags = [(256, 4, 1, width), (257, 4, 1, height), (258, 3, 1, 16), (259, 3, 1, 1)]
        tags += [(262, 3, 1, 1), (273, 4, 1, start), (277, 3, 1, 1), (278, 3, 1, height)]
        tags += [(279, 4, 1, size), (282, 5, 1, end), (283, 5, 1, end), (296, 3, 1, 3)]
        tags += [(51123, 2, 10, end + 8)]
        data += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *t) for t in tags)
        data += struct.pack("<I", (len(index) < times * channels) * (end + 18))
        data += stack[time, channel].tobytes() + struct.pack("<2I", 15385, 1) + b'{"a": 1} \0'
    offsets = 54773648, len(data), 0, 0, 0, 0, 2355492, len(summary)
    data[:40] = b"II" + struct.pack("<H9I", 42, index[0][-1], *offsets)
    data += struct.pack("<II", 3453623, len(index)) + np.array(index, "<u4").tobytes()
    Path("a_MMStack.tif").write_bytes(data)


def test_micro_manager_s_axes():
    stack = levels(3, 2, 16, 24, dtype=np.uint16)
    save_micro_manager(stack)
    succeeds("run same2.onnx a_MMStack.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.series[0].axes == "TCYX"
        assert_array_equal(tiff.asarray(), stack)
    pixels = pixels_said("out.tif")
    assert pixels.physical_size_x == 0.65 and pixels.channels[1].name == "b"


@pytest.mark.parametrize("stored", [{}, {"compression": "zlib"}], ids=str)
@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ("CYX", (2, 20, 30)),
        ("CYX", (4, 20, 30)),
        ("ZYX", (3, 20, 30)),
        ("YXC", (20, 30, 2)),
        ("YXC", (20, 30, 4)),
        ("TCYX", (5, 3, 20, 30)),
        ("CZYX", (2, 4, 20, 30)),
        ("TZCYX", (2, 1, 2, 20, 30)),
        ("TYXS", (2, 20, 30, 3)),
        ("ZYXC", (5, 20, 30, 2)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*stored as RGB:DeprecationWarning")
def test_tifffile_s_own_named_axes(axes, shape, stored):
    values = levels(*shape, dtype=np.uint16)
    tifffile.imwrite("in.tif", values, metadata={"axes": axes}, **stored)
    place = axes.replace("S", "C").find("C")
    planes = np.moveaxis(values, place, -3) if place >= 0 else values[:, None]
    with open_image("in.tif") as image:
        assert_array_equal(image[...].reshape(planes.shape), planes)
        assert image.shape[-3] == planes.shape[-3] and not image.metadata.has_alpha
    succeeds(f"run same{planes.shape[-3]}.onnx in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.series[0].axes == axes.replace("TZ", "T")
        assert_array_equal(tiff.asarray(), values.squeeze())
    succeeds(f"run same{planes.shape[-3]}.onnx in.tif -o out.ome.tif")
    with open_image("out.ome.tif") as image:
        assert_array_equal(image[...].reshape(planes.shape), planes)


@pytest.mark.parametrize("name", ["in.tif", "in.ome.tif"])
@pytest.mark.parametrize("layout", ["separate", "contig"])
@pytest.mark.parametrize("bands", [None, [1]])
def test_a_fourth_marker_is_no_alpha(name, layout, bands):
    markers = MARKERS.copy()
    markers[3, 5:] = 0
    stored = markers if layout == "separate" else markers.transpose(1, 2, 0)
    tifffile.imwrite(name, stored, photometric="rgb", planarconfig=layout)
    with open_image(name, bands=bands) as image:
        assert not image.metadata.has_alpha
        assert_array_equal(image, markers[:1] if bands else markers)


def test_a_page_that_was_saved_with_the_description_of_its_stack():
    for shape in [5, 64, 96], [7, 9]:
        said = json.dumps({"shape": shape, "axes": "ZYX"[-len(shape) :]})
        Image.fromarray(MARKERS[0]).save("in.tif", description=said)
        with open_image("in.tif") as image:
            assert_array_equal(image, MARKERS[:1])


def test_a_page_of_half_the_size_is_a_level_only_if_it_is_tiled():
    for tile in None, (16, 16):
        with tifffile.TiffWriter("in.tif") as tiff:
            for step in 1, 2:
                tiff.write(RGB[::step, ::step], tile=tile, metadata=None)
        succeeds(f"run same3.onnx in.tif -o out.tif {'--level 1' if tile else '--page 2'}")
        assert_array_equal(tifffile.imread("out.tif"), RGB[::2, ::2])


@pytest.mark.parametrize("stored", [{"truncate": True}, {"volumetric": True}], ids=str)
def test_a_volume_in_one_page(stored):
    tifffile.imwrite("in.tif", MARKERS, photometric="minisblack", **stored)
    succeeds("run same1.onnx in.tif -o out.tif --page all")
    assert_array_equal(tifffile.imread("out.tif"), MARKERS)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("compression", ["none", "lzw"])
@pytest.mark.parametrize("axes", ["ZYX", "QYX"])
def test_planes_that_are_one_pixel_wide(name, compression, axes):
    values = levels(5, 1, 7, 1)
    tifffile.imwrite("in.tif", np.tile(values[:, 0], 2), metadata={"axes": axes})
    with (
        open_image("in.tif", page="all") as like,
        create_image(name, values.shape, "uint8", like, compression=compression) as target,
    ):
        target[...] = values
    with open_image(name, page="all") as image:
        assert_array_equal(image, values, strict=True)
