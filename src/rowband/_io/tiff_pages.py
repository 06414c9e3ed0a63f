"""One page of a TIFF: its samples, which stay in the file, and what they mean."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rowband._io.alpha import as_data_unless_opacity, as_data_unless_outline
from rowband._io.arrays import arranged, chosen, tiled
from rowband._io.choice import Choice
from rowband._io.colours import from_cmyk, from_palette, inverted, is_gray, unmultiplied
from rowband._io.image import Raster, full_scale
from rowband._io.metadata import Metadata, valid_dpi
from rowband._io.raw import check_length, in_file
from rowband.engine._files import read_at
from rowband.machine.errors import FormatError, UnsupportedError, import_extra

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_BASE_SAMPLES = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _PALETTE: 1, CMYK: 4, _YCBCR: 3}
_UNCOMPRESSED, _JPEGS = 1, (6, 7, 33003, 33005, 34712)
_MULTIPLIED_ALPHA, _ALPHA = 1, 2
_INCHES = {2: 1.0, 3: 1 / 2.54}  # in each unit of resolution
_PLANAR_JPEG = 7, 2, _RGB  # the compression, the planar configuration and the colours
ICC_TAG, XMP_TAG, IPTC_TAG = 34675, 700, 33723


class _Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def strictly(path: str) -> Iterator[None]:
    """tifffile only logs a broken chain of pages, among remarks that a user need not see."""
    complaints, logger = _Complaints(), logging.getLogger("tifffile")
    logger.addHandler(complaints)
    try:
        yield
    finally:
        logger.removeHandler(complaints)
    if lost := [message for message in complaints.messages if "TiffPages" in message]:
        raise FormatError(f"{path} is damaged: {lost[0]}")


def is_for_gdal(page: Any) -> bool:
    """tifffile misreads the planar JPEG that GDAL writes, and leaves other YCbCr unconverted."""
    if page.photometric == _YCBCR:
        return page.compression not in _JPEGS and (page.planarconfig, page.bitspersample) == (1, 8)
    return (page.compression, page.planarconfig, page.photometric) == _PLANAR_JPEG


def check_page(page: Any, path: str, by_gdal: bool = False) -> None:
    if "PhotometricInterpretation" not in page.tags:
        raise FormatError(f"{path} is damaged: it does not say whether 0 is black or white")
    colour_model = getattr(page.photometric, "name", page.photometric)
    becomes_rgb = is_for_gdal(page) and by_gdal
    becomes_rgb = becomes_rgb or (page.compression in _JPEGS and page.planarconfig == 1)
    if page.photometric not in _BASE_SAMPLES or (page.photometric == _YCBCR and not becomes_rgb):
        raise UnsupportedError(f"{path} holds {colour_model} samples; save it as gray or RGB")
    bits = page.bitspersample
    if page.dtype is None or page.dtype.kind not in "fiub" or not isinstance(bits, int):
        raise UnsupportedError(f"{path}: its samples are not real numbers of one size")
    if not {"StripOffsets", "TileOffsets", "JPEGInterchangeFormat"} & {t.name for t in page.tags}:
        raise FormatError(f"{path} is damaged: it lists no strips or tiles")
    if page.compression != _UNCOMPRESSED and not by_gdal:
        import_extra("imagecodecs", "imagecodecs", f"reading {path}, which is compressed,")
        if page.compression not in import_extra("tifffile", "tifffile", path).TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise UnsupportedError(f"{path} has the compression {name}, which imagecodecs lacks")


def check_whole(page: Any, file: IO[bytes]) -> None:
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    check_length(file, max(ends, default=0))


def samples_of(frame: Any, file: IO[bytes]) -> Any:
    """As NCHW. A frame is a page that may share its description with an earlier one."""
    check_whole(frame, file)
    page = frame.keyframe
    planes, _, height, width, samples = page.shaped
    shape, axes = (planes, height, width, samples), "CHWN" if planes > 1 else "NHWC"
    dtype = np.dtype(np.uint8) if page.dtype.kind == "b" else page.dtype
    stored = dtype.newbyteorder(page.parent.byteorder)
    coding = page.compression, page.predictor, page.fillorder, page.bitspersample
    is_plain = coding == (_UNCOMPRESSED, 1, 1, 8 * dtype.itemsize)
    sides = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
    tile_shape = 1, *sides, samples
    grid = [-(-size // side) for size, side in zip(shape, tile_shape, strict=True)]
    if is_plain and frame.is_contiguous:
        whole = in_file(file, frame.dataoffsets[0], shape, stored)
        return arranged(tiled(shape, dtype, shape, lambda _: whole), axes, "NCHW")
    if len(frame.dataoffsets) < math.prod(grid):
        raise FormatError(f"{file.name} is damaged: it lists too few strips or tiles")

    def tile(place: tuple[int, ...]) -> Any:
        index = int(np.ravel_multi_index(place, grid))
        offset, count = frame.dataoffsets[index], frame.databytecounts[index]
        if not count:
            return np.broadcast_to(np.array(page.nodata, dtype), tile_shape)
        if is_plain:
            return in_file(file, offset, tile_shape, stored)
        data = read_at(file, count, offset)
        return page.decode(data, index, jpegtables=frame.jpegtables, jpegheader=page.jpegheader)[0]

    chunks = None if is_plain else tuple(map(min, tile_shape, shape))
    return arranged(tiled(shape, dtype, tile_shape, tile, chunks), axes, "NCHW")


def pixels_per_unit(page: Any) -> tuple[float, float] | None:
    ratios = [page.tags.valueof(name) for name in ("XResolution", "YResolution")]
    if not all(isinstance(r, tuple) and len(r) == 2 and r[1] for r in ratios):
        return None
    return valid_dpi(*(count / length for count, length in ratios))


def _iptc(page: Any) -> bytes | None:
    """Photoshop declares the bytes to be 32-bit numbers, so they are taken as they lie."""
    if (tag := page.tags.get(IPTC_TAG)) is None:
        return None
    with open(page.parent.filehandle.path, "rb") as file:
        return read_at(file, tag.valuebytecount, tag.valueoffset)


def describe(page: Any, dtype: np.dtype[Any]) -> Metadata:
    inches, density = _INCHES.get(page.tags.valueof("ResolutionUnit", 2)), pixels_per_unit(page)
    bits, xmp = page.bitspersample, page.tags.valueof(XMP_TAG)
    return Metadata(
        2**bits - 1 if dtype.kind == "u" and bits <= 16 else full_scale(dtype),
        has_alpha=bool({_MULTIPLIED_ALPHA, _ALPHA} & set(page.extrasamples)),
        compressed=page.compression != _UNCOMPRESSED,
        dpi=(density[0] / inches, density[1] / inches) if inches and density else None,
        icc=page.tags.valueof(ICC_TAG),
        xmp=xmp.encode() if isinstance(xmp, str) else xmp,
        iptc=_iptc(page),
    )


def _with_true_alpha(page: Any, raster: Raster, choice: Choice) -> Raster:
    if raster.metadata.georeference:
        return as_data_unless_outline(raster, is_outline_if_empty=True)
    if not page.parent.flags & {"shaped", "ome", "imagej"}:
        return raster
    # A picture's samples are interleaved, and its colours are not run one by one.
    if page.planarconfig != 1 or 0 < len(choice.bands) < raster.colours:
        return as_data_unless_outline(raster, is_outline_if_empty=False)
    return as_data_unless_opacity(raster)


def interpreted(page: Any, raster: Raster, choice: Choice, path: str) -> Raster:
    base, count = _BASE_SAMPLES[page.photometric], raster.pixels.shape[1]
    extras = tuple(page.extrasamples)[: max(count - base, 0)]
    alphas = [base + i for i, extra in enumerate(extras) if extra in (_MULTIPLIED_ALPHA, _ALPHA)]
    # A map's bands keep their numbers, so there an alpha before other bands is a band like them.
    if raster.metadata.georeference and alphas != [count - 1]:
        alphas = []
    order = [*(i for i in range(count) if i not in alphas[:1]), *alphas[:1]]
    raster = raster.changed(chosen(raster.pixels, order), has_alpha=bool(alphas))
    if _MULTIPLIED_ALPHA not in extras and page.photometric in (_BLACK_IS_ZERO, _RGB):
        raster = _with_true_alpha(page, raster, choice)
    white = raster.metadata.white
    if page.photometric == _PALETTE and raster.colours > 1:
        return raster  # bands of data, of which the first has a legend
    if page.photometric in (_WHITE_IS_ZERO, _PALETTE, CMYK) and (
        raster.colours != base or white is None or page.tags.valueof("InkSet", 1) != 1
    ):
        raise UnsupportedError(
            f"{path} is {page.photometric.name} with {count} samples of {page.dtype}; save it as "
            "gray or RGB"
        )
    if alphas and _MULTIPLIED_ALPHA in extras:
        raster = unmultiplied(raster)
    if page.photometric == _PALETTE:
        entries = np.asarray(page.colormap)
        is_legend = raster.metadata.georeference is not None or not is_gray(entries)
        return from_palette(raster, entries, choice.codes and is_legend)
    if page.photometric == CMYK:
        return from_cmyk(raster, path)
    return inverted(raster) if page.photometric == _WHITE_IS_ZERO else raster
