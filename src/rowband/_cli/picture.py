"""A picture as it is meant to be seen, whatever file it came from, and the ways to get there."""

import dataclasses
import io
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rowband._cli.lazy import ALL, Array, arranged, flipped, per_pixel, row_blocks
from rowband.machine.errors import CapacityError, FormatError, import_extra
from rowband.machine.sizes import format_bytes
from rowband.machine.system import available_memory

# By EXIF orientation: whether rows and columns swap, then the NCHW axes that are reversed.
_ORIENTATIONS = {
    2: (False, (3,)),
    3: (False, (2, 3)),
    4: (False, (2,)),
    5: (True, ()),
    6: (True, (3,)),
    7: (True, (2, 3)),
    8: (True, (2,)),
}

_ICC_SPACE = slice(16, 20)


@dataclasses.dataclass(frozen=True)
class Picture:
    pixels: Any  # NCHW: gray, RGB or other bands, then alpha if there is one; 0 is black
    depth: np.dtype[Any]  # of the samples in the file
    white: float | None  # the value of white and of opaque, unless the file leaves it open
    has_alpha: bool = False
    profile: bytes | None = None  # ICC
    dpi: tuple[float, float] | None = None  # across, down
    georeference: tuple[Any, ...] = ()  # GeoTIFF's tags, in the form that tifffile writes
    notes: tuple[str, ...] = ()  # what the user should know about the way it was read

    @property
    def colours(self) -> int:
        return int(self.pixels.shape[1]) - self.has_alpha

    def profile_for(self, colours: int) -> bytes | None:
        """The profile, if it describes a picture with that many colours."""
        space = {1: b"GRAY", 3: b"RGB "}.get(colours)
        return self.profile if self.profile and self.profile[_ICC_SPACE] == space else None

    def is_transparent(self) -> bool:
        return self.has_alpha and any(
            (self.pixels[images, slice(-1, None), rows, ALL] != self.white).any()
            for images, _, rows, _ in row_blocks(self.pixels.shape)
        )

    def looks_gray(self) -> bool:
        blocks = (self.pixels[block] for block in row_blocks(self.pixels.shape))
        return all((values[:, 1 : self.colours] == values[:, :1]).all() for values in blocks)


def check_fits(what: str, size_bytes: int) -> None:
    if size_bytes > (available := available_memory()):
        raise CapacityError(
            f"{what} needs {format_bytes(size_bytes)} as a whole, but {format_bytes(available)} is "
            "available; .npy, .zarr and uncompressed TIFF are streamed instead"
        )


def valid_dpi(across: float, down: float) -> tuple[float, float] | None:
    return (across, down) if all(0 < value < math.inf for value in (across, down)) else None


def upright(picture: Picture, orientation: object) -> Picture:
    """As viewers do, this leaves alone a picture whose orientation is not a known one."""
    if not isinstance(orientation, int) or orientation not in _ORIENTATIONS:
        return picture
    swaps, reversed_axes = _ORIENTATIONS[orientation]
    pixels, dpi = picture.pixels, picture.dpi
    if swaps:
        pixels, dpi = arranged(pixels, "NCWH", "NCHW"), dpi and dpi[::-1]
    for axis in reversed_axes:
        pixels = flipped(pixels, axis)
    return dataclasses.replace(picture, pixels=pixels, dpi=dpi)


def _converted(picture: Picture, colours: int, dtype: DTypeLike, convert: Any) -> Picture:
    """`convert` takes the colours and the alpha, which may have no channel, and gives colours."""

    def pixel(values: Array) -> Array:
        alpha = values[:, picture.colours :]
        return np.concatenate([convert(values[:, : picture.colours], alpha), alpha], axis=1)

    pixels = per_pixel(picture.pixels, colours + picture.has_alpha, dtype, pixel)
    return dataclasses.replace(picture, pixels=pixels)


def inverted(picture: Picture) -> Picture:
    return _converted(picture, picture.colours, np.float32, lambda ink, _: picture.white - ink)


def unmultiplied(picture: Picture) -> Picture:
    """From colours that are stored multiplied by their alpha."""

    def divide(colours: Array, alpha: Array) -> Array:
        return colours / np.where(alpha > 0, alpha / np.float32(picture.white or 1), np.inf)

    return _converted(picture, picture.colours, np.float32, divide)


def from_palette(picture: Picture, palette: Array) -> Picture:
    """`palette` is (3, entries), in the units of `picture.white`."""
    rows = palette[:1] if (palette == palette[0]).all() else palette

    def look_up(indices: Array, _: Array) -> Array:
        return rows[:, indices[:, 0].astype(np.intp)].swapaxes(0, 1)

    return _converted(picture, len(rows), np.float32, look_up)


def from_cmyk(picture: Picture, path: str) -> Picture:
    white = np.float32(picture.white or 1)
    if not picture.profile or picture.profile[_ICC_SPACE] != b"CMYK":
        way = "to RGB by the plain formula, since it has no CMYK profile"

        def convert(inks: Array, _: Array) -> Array:
            return (white - inks[:, :3]) * (1 - inks[:, 3:] / white)

    else:
        way = "to 8-bit sRGB through its profile"
        images = import_extra("PIL.Image", "pillow", "converting CMYK")
        cms = import_extra("PIL.ImageCms", "pillow", "converting CMYK")
        try:
            profiles = io.BytesIO(picture.profile), cms.createProfile("sRGB")
            transform = cms.buildTransform(*profiles, "CMYK", "RGB")
        except cms.PyCMSError as error:
            raise FormatError(f"{path}: its CMYK profile cannot be used: {error}") from error

        def convert(inks: Array, _: Array) -> Array:
            levels = np.rint(inks[0].transpose(1, 2, 0) * (255 / white)).clip(0, 255)
            image = images.frombytes("CMYK", levels.shape[1::-1], levels.astype(np.uint8).tobytes())
            colours: Array = np.asarray(transform.apply(image)) * (white / 255)
            return colours.transpose(2, 0, 1)[None]

    notes = (*picture.notes, f"{path} is CMYK; it was converted {way}")
    return dataclasses.replace(
        _converted(picture, 3, np.float32, convert), profile=None, notes=notes
    )
