"""EXIF in a TIFF, where it is part of the file's own directories. Pillow converts the two forms."""

import struct
from collections.abc import Callable, Mapping
from typing import IO, Any

from rowband._io.image import warn
from rowband.machine.errors import import_extra

# Of the first directory, those that describe the photograph and not its storage: the description,
# the make, the model, the time, the artist and the copyright.
_DESCRIPTION = 270
_TEXT_TAGS = (_DESCRIPTION, 271, 272, 306, 315, 33432)
_DIRECTORIES = {34665: "ExifTag", 34853: "GPSTag"}
_FIRST_OFFSET = 8  # the lowest that tifffile takes for a pointer
_STALE_TAGS = (40962, 40963, 40965)  # the picture's size, and a pointer into the old file


def _exif() -> Any:
    return import_extra("PIL.Image", "pillow", "keeping EXIF").Exif()


def _stored_text(value: object) -> bytes:
    """Pillow reads any bytes as Latin-1, and would write what is not ASCII as question marks."""
    return value if isinstance(value, bytes) else str(value).encode("latin-1", "replace")


def _portable(path: str, load: Callable[[Any], None]) -> bytes | None:
    """The tags that hold in another file. Cameras and editors often break EXIF's rules."""
    stored, kept = _exif(), _exif()
    try:
        load(stored)
        kept.update({code: _stored_text(stored[code]) for code in _TEXT_TAGS if code in stored})
        for code in _DIRECTORIES.keys() & set(stored):
            kept[code] = {k: v for k, v in stored.get_ifd(code).items() if k not in _STALE_TAGS}
        return bytes(kept.tobytes())
    except (SyntaxError, ValueError, TypeError, struct.error) as error:
        warn(f"{path}: the EXIF is malformed, and is left out: {error}")
        return None


def read_exif(page: Any, file: IO[bytes], has_caption: bool) -> bytes | None:
    def load(exif: Any) -> None:
        exif.bigtiff, exif.endian = page.parent.is_bigtiff, page.parent.byteorder
        exif.load_from_fp(file, page.offset)
        if not has_caption:
            exif.pop(_DESCRIPTION, None)

    is_tagged = any(code in page.tags for code in (*_TEXT_TAGS[not has_caption :], *_DIRECTORIES))
    return _portable(file.name, load) if is_tagged else None


def for_tiff(data: bytes | None, path: str) -> bytes | None:
    """What the functions below take."""
    return data and _portable(path, lambda exif: exif.load(data))


def with_texts(
    data: bytes | None, texts: Mapping[str, str], codes: Mapping[str, int], path: str
) -> bytes | None:
    """With the texts whose keyword has a tag in `codes`, unless it holds that tag already."""
    if not (tags := {code: texts[key] for key, code in codes.items() if key in texts}):
        return data

    def load(exif: Any) -> None:
        exif.load(data or b"")
        exif.update({code: text.encode() for code, text in tags.items() if code not in exif})

    return _portable(path, load)


def _parsed(data: bytes) -> Any:
    exif = _exif()
    exif.load(data)
    return exif


def has_directories(data: bytes) -> bool:
    """Whether there is more than the texts that any TIFF may have."""
    return any(map(_parsed(data).get_ifd, _DIRECTORIES))


def texts_of(data: bytes) -> dict[int, bytes]:
    exif = _parsed(data)
    return {code: _stored_text(exif[code]) for code in _TEXT_TAGS if code in exif}


def exif_tags(data: bytes) -> list[tuple[Any, ...]]:
    """For tifffile to write. The pointers among them are set by `append_directories`."""
    exif, texts = _parsed(data), texts_of(data)
    pointers = [
        (name, "I", 1, _FIRST_OFFSET, True)
        for code, name in _DIRECTORIES.items()
        if exif.get_ifd(code)
    ]
    return [(code, "s", 0, text, True) for code, text in texts.items()] + pointers


def append_directories(output: IO[bytes], data: bytes) -> None:
    tifffile = import_extra("tifffile", "tifffile", "writing TIFF")
    plugin, exif = import_extra("PIL.TiffImagePlugin", "pillow", "keeping EXIF"), _parsed(data)
    output.seek(0)
    with tifffile.TiffFile(output, mode="r+b", name="output.tif") as tiff:
        file, tags = tiff.filehandle, tiff.pages[0].tags
        file.seek(0)
        header = file.read(16 if tiff.is_bigtiff else 8)
        for code in filter(exif.get_ifd, _DIRECTORIES):
            directory = plugin.ImageFileDirectory_v2(header, group=code)
            directory.update(exif.get_ifd(code))
            file.seek(0, 2)
            file.write(b"\0" * (file.tell() % 2))
            offset = file.tell()
            file.write(directory.tobytes(offset))
            file.seek(tags[code].offset + (12 if tiff.is_bigtiff else 8))
            file.write(offset.to_bytes(8 if tiff.is_bigtiff else 4, "little"))
