"""Reading PNG, JPEG and the like with Pillow, at their full depth. They are decoded whole."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._cli.lazy import Array
from rowband._cli.picture import Picture, check_fits, from_cmyk, upright, valid_dpi
from rowband.machine.errors import FormatError, import_extra

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP")
_ORIENTATION_TAG = 274

# Pillow's own copy of a pixel, and two of ours while it becomes an array.
_BYTES_PER_PIXEL = 12

# Pillow keeps only the high byte of 16-bit colour. Told that the bytes are in the other order, it
# keeps the low one instead.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@contextlib.contextmanager
def opened(path: str, page: int = 0) -> Iterator[Any]:
    """Pillow's fixed limit on pixels is lifted: `read_page` asks what memory there is instead."""
    images: Any = import_extra("PIL.Image", "pillow", f"reading {path}")
    limit, images.MAX_IMAGE_PIXELS = images.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(), open(path, "rb") as file:
            warnings.filterwarnings("ignore", module="PIL")
            with images.open(file, formats=_FORMATS) as image:
                if page:
                    image.seek(page)
                yield image
    except images.UnidentifiedImageError:
        raise FormatError(
            f"{path} is damaged, or is not a .npy, .zarr, PNG, JPEG, TIFF, BMP, GIF or WebP file"
        ) from None
    finally:
        images.MAX_IMAGE_PIXELS = limit


def count_pages(path: str) -> int:
    with opened(path) as image:
        # The further frames of a camera's JPEG are previews, depth maps and the like.
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def _raw_mode(image: Any) -> str:
    """Pillow's name for the way that the file stores its samples."""
    arguments = image.tile[0][3] if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decoded_as(path: str, page: int, raw_mode: str) -> Array:
    with opened(path, page) as image:
        tiles = []
        for tile in image.tile:
            arguments = (raw_mode, *tile[3][1:]) if isinstance(tile[3], tuple) else raw_mode
            tiles.append(getattr(tile, "_make", tuple)((*tile[:3], arguments)))
        image.tile = tiles
        return np.asarray(image)


def _samples(image: Any, path: str, page: int, raw_mode: str) -> Array:
    """HWC, with a palette looked up."""
    if raw_mode == "LA;16B":
        return _decoded_as(path, page, "RGBA").view(">u2").astype(np.uint16)
    if ";16" in raw_mode and raw_mode.startswith(("RGB", "CMYK")) and image.format != "BMP":
        values = np.asarray(image).astype(np.uint16)
        values <<= 8
        values |= _decoded_as(path, page, raw_mode[:-1] + _OTHER_ORDER[raw_mode[-1]])
        return values
    if image.mode in ("P", "PA"):
        clear = image.mode == "PA" or "transparency" in image.info
        values = np.asarray(image.convert("RGBA" if clear else "RGB"))
        if (values[..., 1:3] == values[..., :1]).all():
            return values[..., [0, 3] if clear else [0]]
        return values
    values = np.atleast_3d(image.convert("L") if image.mode == "1" else image)
    return values.astype(np.uint16) if raw_mode.startswith("I;16") and image.mode == "I" else values


def read_page(path: str, page: int) -> Picture:
    with opened(path, page) as image:
        raw_mode, pixels = _raw_mode(image), image.width * image.height
        size_bytes = pixels * _BYTES_PER_PIXEL * (2 if ";16" in raw_mode else 1)
        check_fits(f"{path}, of {image.width}x{image.height} pixels,", size_bytes)
        values = _samples(image, path, page, raw_mode)
        white = int(np.iinfo(values.dtype).max) if values.dtype.kind == "u" else 1
        key = image.info.get("transparency")
        if key is not None and image.mode in ("1", "L", "I", "I;16", "RGB"):
            # One colour is transparent. Pillow stretches shallow grays to 255, but not that one.
            key = np.multiply(key, {"L;2": 85, "L;4": 17}.get(raw_mode, 1)).clip(0, white)
            alpha = (values != key).any(axis=2, keepdims=True) * values.dtype.type(white)
            values = np.concatenate([values, alpha], axis=2)
        picture = Picture(
            values.transpose(2, 0, 1)[None],
            values.dtype,
            white,
            has_alpha=values.shape[2] in (2, 4) and image.mode != "CMYK",
            profile=image.info.get("icc_profile"),
            dpi=valid_dpi(*map(float, image.info.get("dpi", (0, 0)))),
        )
        if image.mode == "CMYK":
            picture = from_cmyk(picture, path)
        # Pillow turns a TIFF upright as it loads it.
        turned = image.format == "TIFF"
        return picture if turned else upright(picture, image.getexif().get(_ORIENTATION_TAG))
