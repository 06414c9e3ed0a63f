"""Reading TIFF with tifffile. Uncompressed pixels stay in the file; others are decoded whole."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rowband._cli import pillow_files
from rowband._cli.lazy import arranged, in_file, per_pixel, tiled
from rowband._cli.picture import (
    Picture,
    check_fits,
    from_cmyk,
    from_palette,
    inverted,
    unmultiplied,
    upright,
    valid_dpi,
)
from rowband.machine.errors import FormatError, UnsupportedError, import_extra

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ICC_TAG = 34675

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_BASE_SAMPLES = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3}
_UNCOMPRESSED, _JPEG = 1, 7
_MULTIPLIED_ALPHA, _ALPHA = 1, 2
_INCHES = {2: 1.0, 3: 1 / 2.54}  # in each unit of resolution
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_NO_DATA_TAG = 42113


class _Complaints(logging.Handler):
    """tifffile logs what is broken, such as the chain of pages, and carries on without it."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def opened(path: str) -> Iterator[Any]:
    tifffile = import_extra("tifffile", "tifffile", f"reading {path}")
    complaints, logger = _Complaints(), logging.getLogger("tifffile")
    logger.addHandler(complaints)
    try:
        with tifffile.TiffFile(path) as tiff:
            yield tiff
    finally:
        logger.removeHandler(complaints)
    if lost := [message for message in complaints.messages if "page" in message]:
        raise FormatError(f"{path} is damaged: {lost[0]}")


def list_pages(tiff: Any, path: str) -> list[Any]:
    """The pages that are pictures of their own, unlike thumbnails and the levels of a pyramid."""
    every = [page.aspage() for page in tiff.pages]
    pages = [page for page in every if not page.is_reduced] or every[:1]
    if not pages:
        raise FormatError(f"{path} is damaged: it holds no picture")
    if pages[0].imagedepth > 1 or (len(every) == 1 and tiff.series[0].size > pages[0].size):
        raise UnsupportedError(
            f"{path} holds a volume of shape {tiff.series[0].shape} in one page; save it with a "
            "page for each slice, or as .npy"
        )
    return pages


def _left_in_file(page: Any, file: IO[bytes]) -> Any:
    """The samples as (planes, rows, columns, samples), read from the file when they are needed."""
    planes, _, height, width, samples = page.shaped
    shape, dtype = (planes, height, width, samples), page.dtype.newbyteorder(page.parent.byteorder)
    if page.is_contiguous:
        return in_file(file, page.dataoffsets[0], shape, dtype)
    sides = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
    tile_shape = 1, *sides, samples
    grid = [-(-size // side) for size, side in zip(shape, tile_shape, strict=True)]
    if len(page.dataoffsets) < math.prod(grid):
        raise FormatError(f"{file.name} is damaged: it lists too few strips or tiles")

    def tile(place: tuple[int, ...]) -> Any:
        index = np.ravel_multi_index(place, grid)
        if not page.databytecounts[index]:
            return np.broadcast_to(np.array(page.nodata, dtype), tile_shape)
        return in_file(file, page.dataoffsets[index], tile_shape, dtype)

    return tiled(shape, dtype, tile_shape, tile)


def _decoded(page: Any) -> Any:
    """The same from a compressed page, or None if tifffile lacks the codec."""
    try:
        return page.asarray(squeeze=False)[:, 0]
    except (ValueError, ImportError, NotImplementedError) as error:
        if "imagecodecs" in str(error) or isinstance(error, ImportError):
            return None
        raise


def _through_pillow(page: Any, path: str) -> Picture:
    """Pillow has more codecs, but is trusted only with layouts that it reads without loss."""
    bits, extras = page.bitspersample, tuple(page.extrasamples)
    plain = page.photometric in (_BLACK_IS_ZERO, _RGB) and page.planarconfig == 1
    kind = page.dtype.kind
    deep = plain and (
        (kind, bits) == ("u", 16) or (kind, bits, page.parent.byteorder) == ("f", 32, "<")
    )
    complete = page.samplesperpixel == _BASE_SAMPLES[page.photometric] + len(extras)
    if ((kind in "ub" and bits <= 8) or deep) and extras in ((), (_ALPHA,)) and complete:
        with contextlib.suppress(FormatError):
            return pillow_files.read_page(path, page.index)
    raise ImportError(
        f"{path}, with compression {getattr(page.compression, 'name', page.compression)} and "
        f"{bits}-bit samples, needs imagecodecs: pip install imagecodecs"
    )


def _interpreted(page: Any, samples: Any, path: str) -> Picture:
    separate = samples.shape[0] > 1
    pixels = arranged(samples, "CHWN" if separate else "NHWC", "NCHW")
    kind, bits = page.dtype.kind, page.bitspersample
    white = 1 if kind == "f" else 2**bits - 1 if kind in "ub" and bits <= 16 else None
    base, count = _BASE_SAMPLES[page.photometric], pixels.shape[1]
    extras = tuple(page.extrasamples)[: count - base]
    alphas = [base + i for i, extra in enumerate(extras) if extra in (_MULTIPLIED_ALPHA, _ALPHA)]
    if alphas and alphas[0] != count - 1:
        order = [*(i for i in range(count) if i != alphas[0]), alphas[0]]
        pixels = per_pixel(pixels, count, pixels.dtype, lambda values: values[:, order])
    depth = np.dtype(np.uint8) if kind == "b" else page.dtype
    picture = Picture(pixels, depth, white, bool(alphas), page.tags.valueof(ICC_TAG))
    if page.photometric in (_WHITE_IS_ZERO, _PALETTE, _CMYK) and (
        picture.colours != base or white is None or page.tags.valueof("InkSet", 1) != 1
    ):
        raise UnsupportedError(
            f"{path} is {page.photometric.name} with {count} samples of {page.dtype}; save it as "
            "gray or RGB"
        )
    if _MULTIPLIED_ALPHA in extras:
        picture = unmultiplied(picture)
    if page.photometric == _PALETTE:
        # Entries have 16 bits, which most writers fill from 8: as 257 v, as 256 v or as v itself.
        entries = np.asarray(page.colormap)
        unit = next((u for u in (257, 256) if not (entries % u).any()), 257)
        levels = entries / (1 if entries.max() < 256 else unit)
        deep = bool((levels % 1).any())
        picture = dataclasses.replace(
            picture, white=255, depth=np.dtype(np.uint16 if deep else np.uint8)
        )
        if picture.has_alpha and white != 255:
            raise UnsupportedError(f"{path} has a {bits}-bit palette with alpha; save it as RGBA")
        return from_palette(picture, levels)
    if page.photometric == _CMYK:
        return from_cmyk(picture, path)
    return inverted(picture) if page.photometric == _WHITE_IS_ZERO else picture


def _dpi(page: Any) -> tuple[float, float] | None:
    inches = _INCHES.get(page.tags.valueof("ResolutionUnit", 2))
    ratios = [page.tags.valueof(name) for name in ("XResolution", "YResolution")]
    if not inches or not all(isinstance(r, tuple) and len(r) == 2 and r[1] for r in ratios):
        return None
    return valid_dpi(*(count / length / inches for count, length in ratios))


def read_page(page: Any, file: IO[bytes], path: str) -> Picture:
    if "PhotometricInterpretation" not in page.tags:
        raise FormatError(f"{path} is damaged: it does not say whether 0 is black or white")
    colour_model = getattr(page.photometric, "name", page.photometric)
    if page.photometric not in _BASE_SAMPLES or (
        page.photometric == _YCBCR and (page.compression != _JPEG or page.planarconfig != 1)
    ):
        raise UnsupportedError(f"{path} holds {colour_model} samples; save it as gray or RGB")
    if (
        page.dtype is None
        or page.dtype.kind not in "fiub"
        or not isinstance(page.bitspersample, int)
    ):
        raise UnsupportedError(f"{path}: its samples are not real numbers of one size")
    end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)), default=0)
    if not end:
        raise FormatError(f"{path} is damaged: it lists no strips or tiles")
    if end > (size := os.fstat(file.fileno()).st_size):
        raise FormatError(f"{path} is truncated: it has {size:,} bytes of {end:,}")
    whole_bytes = page.bitspersample == 8 * page.dtype.itemsize
    if whole_bytes and (page.compression, page.predictor, page.fillorder) == (_UNCOMPRESSED, 1, 1):
        samples = _left_in_file(page, file)
    else:
        check_fits(f"{path}, which is compressed,", page.nbytes)
        samples = _decoded(page)
    if samples is None:
        picture = dataclasses.replace(_through_pillow(page, path), dpi=_dpi(page))
        if page.tags.valueof("Orientation") in range(5, 9) and picture.dpi:
            picture = dataclasses.replace(picture, dpi=picture.dpi[::-1])
    else:
        picture = dataclasses.replace(_interpreted(page, samples, path), dpi=_dpi(page))
        picture = upright(picture, page.tags.valueof("Orientation"))
    notes = picture.notes
    if (marker := page.tags.valueof(_NO_DATA_TAG)) is not None:
        notes += (f"{path} marks missing data as {marker}, which the model takes as a value",)
    tags = (page.tags[code] for code in _GEOTIFF_TAGS if code in page.tags)
    georeference = tuple((tag.code, tag.dtype, tag.count, tag.value, True) for tag in tags)
    return dataclasses.replace(picture, georeference=georeference, notes=notes)
