"""IPTC records and texts, in the wrappings that PNG and JPEG give them."""

import struct
from collections.abc import Iterator
from typing import IO, Any

from rowband._io.image import warn
from rowband._io.metadata import Metadata
from rowband.engine._files import read_at
from rowband.machine.errors import import_extra

_PNG_SIGNATURE_BYTES = 8
_TEXT_CHUNKS = b"tEXt", b"zTXt", b"iTXt"
_PROFILE = "Raw profile type "  # ImageMagick's and ExifTool's way to keep bytes in a PNG's text
_IPTC_RESOURCE = 0x0404  # among Photoshop's
_PHOTOSHOP, _RESOURCE = b"Photoshop 3.0\0", b"8BIM"
_SEGMENT_BYTES = 65533


def png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """The name of each, and the place and the length of its data."""
    place = _PNG_SIGNATURE_BYTES
    while len(start := read_at(file, 8, place)) == 8 and start[4:] != b"IEND":
        yield start[4:], place + 8, (length := int.from_bytes(start[:4]))
        place += 12 + length


def _iptc_in(data: bytes) -> bytes | None:
    """The records themselves, which may lie among Photoshop's resources."""
    data = data.removeprefix(_PHOTOSHOP)
    while data.startswith(_RESOURCE) and len(data) >= 12:
        start = 12 + data[6] // 2 * 2  # after a name, which is padded to an even length
        length = int.from_bytes(data[start - 4 : start])
        if int.from_bytes(data[4:6]) == _IPTC_RESOURCE:
            return data[start : start + length]
        data = data[start + length + length % 2 :]
    return data if data.startswith(b"\x1c") else None


def _as_resource(iptc: bytes) -> bytes:
    return _RESOURCE + struct.pack(">H2xI", _IPTC_RESOURCE, len(iptc)) + iptc + bytes(len(iptc) % 2)


def of_png(file: IO[bytes], path: str) -> dict[str, Any]:
    """As fields of `Metadata`. Text may come after the pixels, where libvips does not look."""
    texts: dict[str, str] = {}
    iptc = None
    for name, place, length in png_chunks(file):
        if name in _TEXT_CHUNKS:
            stream = import_extra("PIL.PngImagePlugin", "pillow", "keeping text").PngStream(file)
            file.seek(place)
            try:
                stream.call(name, place, length)
                for key, text in stream.im_text.items():
                    if key in (f"{_PROFILE}iptc", f"{_PROFILE}8bim"):
                        iptc = _iptc_in(bytes.fromhex(text.split(maxsplit=2)[-1])) or iptc
                    elif not key.startswith((_PROFILE, "XML:com.adobe.xmp")):
                        texts[key] = str(text)
            except (ValueError, SyntaxError, OSError) as error:
                warn(f"{path}: one of its texts cannot be read, and is left out: {error}")
    return {"texts": texts, "iptc": iptc}


def for_png(metadata: Metadata) -> list[bytes]:
    """Each chunk's name and data."""
    texts = dict(metadata.texts)
    if metadata.iptc:
        data = _as_resource(metadata.iptc)
        texts[f"{_PROFILE}iptc"] = f"\niptc\n{len(data):8}\n{data.hex(chr(10), -36)}\n"
    if not texts:
        return []
    info = import_extra("PIL.PngImagePlugin", "pillow", "keeping text").PngInfo()
    for key, text in texts.items():
        info.add_text(key, text)
    return [name + data for name, data, *_ in info.chunks]


def of_jpeg(file: IO[bytes]) -> dict[str, Any]:
    """As fields of `Metadata`. libvips keeps no comment, and only one segment of Photoshop's."""
    segments: dict[bytes, bytes] = {b"\xff\xed": b"", b"\xff\xfe": b""}
    place = 2
    while (start := read_at(file, 4, place))[:1] == b"\xff" and start[1:2] != b"\xda":
        length = max(int.from_bytes(start[2:]), 2)
        if start[:2] in segments:
            data = read_at(file, length - 2, place + 4)
            segments[start[:2]] += data.removeprefix(_PHOTOSHOP)
        place += 2 + length
    resources, comment = segments.values()
    text = comment.rstrip(b"\0").decode(errors="replace")
    return {"iptc": _iptc_in(resources), "texts": {"Comment": text} if text else {}}


def for_jpeg(metadata: Metadata) -> bytes:
    def segments(marker: int, prefix: bytes, data: bytes) -> Iterator[bytes]:
        for start in range(0, len(data), room := _SEGMENT_BYTES - len(prefix)):
            body = prefix + data[start : start + room]
            yield struct.pack(">HH", marker, len(body) + 2) + body

    iptc = _as_resource(metadata.iptc) if metadata.iptc else b""
    comment = metadata.texts.get("Comment", "").encode()
    return b"".join([*segments(0xFFED, _PHOTOSHOP, iptc), *segments(0xFFFE, b"", comment)])
