"""IPTC records and texts, made and read back with Pillow."""

import itertools
import struct
import zlib
from pathlib import Path

import pytest
import tifffile
from commands import levels, succeeds
from PIL import Image, IptcImagePlugin, PngImagePlugin

RGB = levels(21, 34, 3)
CAPTION = "Zoë <&> 東京".encode()
IPTC = b"\x1c\x02\x78" + struct.pack(">H", len(CAPTION)) + CAPTION


def save_with_iptc(name):
    if name.endswith("tif"):  # as Photoshop does, in 32-bit numbers
        numbers = struct.unpack(f"<{-(-len(IPTC) // 4)}I", IPTC + bytes(-len(IPTC) % 4))
        tifffile.imwrite(name, RGB, extratags=[(33723, "I", len(numbers), numbers)], byteorder="<")
        return
    thumbnail = b"8BIM\x04\x0c\x03old\0\0\0\x03abc\0"
    block = b"Photoshop 3.0\0" + thumbnail + b"8BIM\4\4\0\0" + struct.pack(">I", len(IPTC)) + IPTC
    Image.fromarray(RGB).save(name, extra=b"\xff\xed" + struct.pack(">H", len(block) + 2) + block)


@pytest.mark.parametrize(
    "chain", ["a.jpg b.jpg", "a.jpg b.tif", "a.tif b.tif", "a.tif b.jpg", "a.jpg b.png c.jpg"]
)
def test_iptc_is_kept(chain):
    save_with_iptc((names := chain.split())[0])
    for source, result in itertools.pairwise(names):
        succeeds(f"run same3.onnx {source} -o {result}")
    with Image.open(names[-1]) as image:
        assert IptcImagePlugin.getiptcinfo(image)[2, 120] == CAPTION
    succeeds(f"run same3.onnx {names[0]} -o out.webp", warning="IPTC")


def test_png_text_is_kept_wherever_it_stands():
    info = PngImagePlugin.PngInfo()
    info.add_text("Copyright", "© Zoë", zip=True)
    info.add_itxt("parameters", "東京\nsteps: 20")
    Image.fromarray(RGB).save("in.png", pnginfo=info)
    data, late = Path("in.png").read_bytes(), b"tEXtComment\0late"
    chunk = struct.pack(">I", len(late) - 4) + late + struct.pack(">I", zlib.crc32(late))
    Path("in.png").write_bytes(data[:-12] + chunk + data[-12:])
    succeeds("run same3.onnx in.png -o out.png")
    with Image.open("out.png") as image:
        assert image.text == {
            "Copyright": "© Zoë",
            "parameters": "東京\nsteps: 20",
            "Comment": "late",
        }
    for name in "out.jpg", "out.tif":
        succeeds(f"run same3.onnx in.png -o {name}", warning="the text parameters")
        assert "© Zoë".encode() in Path(name).read_bytes()
    succeeds("run same3.onnx out.jpg -o again.jpg")
    with Image.open("again.jpg") as image:
        assert image.info["comment"] == b"late"
    assert "© Zoë".encode() in Path("again.jpg").read_bytes()


def test_a_tiff_s_description_is_kept_if_it_is_a_caption(enlarger):
    Image.fromarray(RGB).save("in.tif", description="A harbour")
    succeeds("run double.onnx in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.pages[0].description == "A harbour"
    tifffile.imwrite("in.tif", RGB, extratags=[(315, "s", 0, "Zoe")])
    succeeds("run double.onnx in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.pages[0].description, tiff.pages[0].tags[315].value) == ("", "Zoe")
