"""`create_image`: what is carried over from another image, and which writer a file goes to."""

import contextlib
import math
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rowband._io.arrays import Array, Box, Lazy, Window, arranged_shape, blocks, chunks_of, within
from rowband._io.carrying import carried, fitted, warn_of_losses
from rowband._io.image import Encoding, Image, Raster, warn
from rowband._io.map_writer import create_map
from rowband._io.metadata import SCAN_FORMATS, Metadata
from rowband._io.missing import has_data
from rowband._io.photo_writer import check_photo, create_photo
from rowband._io.raw import create_npy
from rowband._io.scan_writer import create_scan
from rowband._io.sidecars import sidecar_paths, sidecar_texts
from rowband._io.staging import Staged
from rowband._io.suffixes import FORMATS, split_suffix
from rowband._io.tiff_writer import create_tiff
from rowband._io.zarrs import create_ome_zarr, create_zarr
from rowband.machine.documents import FilePath
from rowband.machine.errors import GeometryError

COMPRESSIONS = ("none", "deflate", "lzw", "zstd", "jpeg")
_TILE_SIDE, _TILE_UNIT = 256, 16
_WITHOUT_SIDECARS = "npy", "zarr", "OME-Zarr", *SCAN_FORMATS


def format_of(path: str, like: Metadata | None = None) -> str:
    """By the suffix. A .zarr is an OME-Zarr if it is named so, or if it is made from a stack."""
    stem, suffix = split_suffix(os.path.normpath(path).lower())
    if suffix not in FORMATS:
        raise GeometryError(f"the output {path!r} must end in one of {', '.join(FORMATS)}")
    stack = like.stack if like else None
    is_ome = stem.endswith(".ome") or (stack is not None and stack.format != "TIFF")
    return "OME-Zarr" if suffix == ".zarr" and is_ome else FORMATS[suffix]


def output_files(path: FilePath) -> tuple[str, ...]:
    """The absolute paths of all that `create_image` may write or remove for a path."""
    path = os.path.abspath(path)
    return (path,) if format_of(path) in _WITHOUT_SIDECARS else (path, *sidecar_paths(path))


def _settled(encoding: Encoding, metadata: Metadata, dtype: np.dtype[Any]) -> Encoding:
    """With a TIFF's compression and tile filled in."""
    compression, tile = encoding.compression, encoding.tile
    if compression is None:
        is_imagej = metadata.stack and metadata.stack.format == "ImageJ"
        compression = "deflate" if metadata.compressed and not is_imagej else "none"
    if compression not in COMPRESSIONS:
        raise GeometryError(f"the compression {compression!r} is not one of {COMPRESSIONS}")
    if compression == "jpeg" and dtype != np.uint8:
        raise GeometryError(f"the compression jpeg holds 8 bits, and not {dtype}")
    if tile is None:
        tile = _TILE_SIDE if compression != "none" or encoding.overviews else 0
    return encoding._replace(compression=compression, tile=tile)


def _needs_gdal(shape: tuple[int, ...], metadata: Metadata, encoding: Encoding) -> bool:
    """tifffile takes compressed strips only a whole page at a time."""
    has_coded_strips = encoding.compression != "none" and not encoding.tile
    is_plain = metadata.stack is None or (has_coded_strips and metadata.stack.format == "TIFF")
    is_single = shape[0] == 1 and is_plain
    if has_coded_strips and not is_single:
        raise GeometryError("compressed strips are for a TIFF of one plain page")
    return is_single and bool(has_coded_strips or encoding.overviews or metadata.georeference)


class Target(Image):
    """An image being written. It is put in place when its block ends well, or by `close`."""

    def __init__(
        self,
        staged: Staged,
        content: Raster | Lazy,
        axes: str,
        writer: contextlib.ExitStack,
        sidecars: dict[str, str | None],
    ) -> None:
        written = [name for name, text in sidecars.items() if text is not None]
        super().__init__(staged.path, content, axes, writer, [staged.path, *written])
        self._staged, self._sidecars, self._write = staged, sidecars, self._store
        self._finished = self._closed = False
        if (own := self.planes) is not None:
            self.planes = Lazy(own.shape, own.dtype, own.__getitem__, self._store, chunks_of(own))
            self._write = self._shaped(self.planes).__setitem__

    def _fitted(self, values: Array) -> Array:
        """As a network stores them: rounded and saturated, and 0 for NaN."""
        if np.can_cast(values.dtype, self.dtype) or self.dtype.kind not in "iu":
            return values.astype(self.dtype, copy=False)
        limits = np.iinfo(self.dtype)
        whole = np.rint(values) if values.dtype.kind == "f" else values
        fits = (whole >= limits.min) & (whole <= limits.max)
        if not fits.all():
            warn(f"{self.path} holds {limits.min} to {limits.max}, and other values were clipped")
        samples = np.where(fits, whole, 0).astype(self.dtype)
        samples[whole < limits.min], samples[whole > limits.max] = limits.min, limits.max
        return samples

    def _marked(self, result: Raster, block: Window, values: Array) -> Array:
        """With the no-data value where the source has no data."""
        nodata, count = result.metadata.nodata, result.colours - block[1].start
        if result.mask is None or nodata is None or count <= 0:
            return self._fitted(values)
        valid = result.mask[block[0], :, *block[2:]]
        samples = self._fitted(np.where(valid, values, values.dtype.type(0)))
        samples[:, count:] = self._fitted(values[:, count:])
        if not math.isnan(nodata) and (valid > has_data(samples[:, :count], nodata)).any():
            warn(f"some values are {nodata:g}, which {self.path} takes for no-data")
        np.copyto(samples[:, :count], self.dtype.type(nodata), where=~valid)
        return samples

    def _store(self, window: Window, values: Array) -> None:
        if self._finished:
            raise ValueError(f"{self.path} is closed")
        content = self._content
        with self._staged.writing():
            if not isinstance(content, Raster):
                content[window] = self._fitted(values)
                return
            for block in blocks(content.pixels, window):
                content.pixels[block] = self._marked(content, block, values[within(block, window)])

    def finish(self) -> None:
        """Completes the file, still under its hidden name, so that several can appear together."""
        if not self._finished:
            self._finished = True
            try:
                with self._staged.writing():
                    self._opened.close()
                self._staged.flush()
            except BaseException as error:
                self.__exit__(type(error), error, error.__traceback__)
                raise

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __exit__(self, *failure: Any) -> None:
        if self._closed:
            return
        with self._staged:
            if failure[0] is not None:
                self._closed = self._finished = True
                # What a writer says as it is abandoned would hide the cause.
                with contextlib.suppress(Exception):
                    self._opened.__exit__(*failure)
                return
            self.finish()
            self._closed = True
            self._staged.commit(self._sidecars)


def _picture(
    staged: Staged,
    kind: str,
    form: Lazy,
    result: Raster,
    encoding: Encoding,
    writer: contextlib.ExitStack,
) -> tuple[Raster, dict[str, str | None]]:
    """Opens the format's writer. `form` has the NCHW shape and the type. Gives the sidecars too."""
    path, shape, dtype = staged.path, form.shape, form.dtype
    metadata = fitted(result, form, path, kind, encoding)
    if encoding.overviews and kind not in ("TIFF", "OME-Zarr"):
        warn(f"{path} cannot hold overviews; a .tif or an .ome.zarr can")
    result, by_gdal = Raster(None, metadata, result.mask), False
    writing: contextlib.AbstractContextManager[Any]
    if kind == "OME-Zarr":
        writing = create_ome_zarr(staged.temporary, shape, dtype, metadata, encoding)
    elif kind in SCAN_FORMATS:
        assert metadata.stack is not None
        writing = create_scan(staged, kind, form, metadata.stack, encoding)
    elif kind != "TIFF":
        check_photo(path, kind, shape, dtype, metadata.has_alpha)
        writing = create_photo(staged, shape, dtype, metadata, kind, encoding.quality)
    elif dtype.kind == "b":
        raise GeometryError("a TIFF is not written as bool; use uint8")
    elif by_gdal := _needs_gdal(shape, metadata, encoding := _settled(encoding, metadata, dtype)):
        writing = create_map(staged.temporary, shape, dtype, result, encoding)
    else:
        writing = create_tiff(staged, shape, dtype, metadata, encoding)
    pixels = writer.enter_context(writing)
    warn_of_losses(path, kind, metadata, by_gdal)
    beside = {} if kind in _WITHOUT_SIDECARS else sidecar_texts(path, metadata, shape[1], by_gdal)
    return result.changed(pixels), beside


def create_image(
    path: FilePath,
    shape: Sequence[int],
    dtype: DTypeLike,
    like: Image | None = None,
    *,
    box: Box | None = None,
    volume: bool | None = None,
    axes: str | None = None,
    quality: int = 95,
    compression: str | None = None,
    tile: int | None = None,
    overviews: bool | str = False,
    **metadata: Any,
) -> Target:
    """A file to fill by slices, in the format of its suffix. It appears when its block ends well.

    `shape` is HW, CHW or NCHW; a .npy or plain .zarr takes any, and `axes` names them for chunking.
    What still holds of `like` is carried over, and its missing pixels stay missing. The new image
    covers all of it, or `box`: top, left, height and width in its pixels. Further keywords set
    fields of `Metadata`. `compression` is a TIFF's; `tile` and `overviews` are an OME-Zarr's too.

    With `volume`, which is the default if `like` is one, `shape` is DHW, CDHW or NCDHW, and `box`
    is front, top, left, depth, height and width.
    """
    path, shape, dtype = os.fspath(path), tuple(map(operator.index, shape)), np.dtype(dtype)
    if like is not None and not isinstance(like, Image):
        raise TypeError(f"like must come from open_image, not be {type(like).__name__}")
    if dtype.kind not in "fiub":
        raise TypeError(f"{path} would have dtype {dtype}; it must hold real numbers")
    if not 1 <= quality <= 100:
        raise GeometryError(f"quality is {quality}, but must be from 1 to 100")
    if tile and (tile < 0 or tile % _TILE_UNIT):
        raise GeometryError(f"the tile is {tile}, but must be a multiple of 16, or 0 for strips")
    volume = like is not None and "D" in like.axes if volume is None else volume
    every, rank = ("NCDHW", 3) if volume else ("NCHW", 2)
    if box is not None and not (len(box) == 2 * rank and all(0 < n < math.inf for n in box[rank:])):
        parts = "a front, a top, a left, a depth," if volume else "a top, a left,"
        raise GeometryError(f"box is {box}, but must be {parts} a height and a width")
    kind = format_of(path, None if like is None else like.metadata)
    is_array, dtype = kind in ("npy", "zarr"), dtype.newbyteorder("=")
    is_image = rank <= len(shape) <= len(every)
    if min(shape, default=1) < (not is_array) or not (is_array or is_image):
        forms = "a volume is DHW, CDHW or NCDHW" if volume else "a picture is HW, CHW or NCHW"
        raise GeometryError(f"{path} cannot have shape {shape}; {forms}")
    staged, own_axes = Staged(path, "zarr" in kind.lower()), every[-len(shape) :]
    with contextlib.ExitStack() as failing, staged.writing():
        failing.push(staged)
        writer = failing.enter_context(contextlib.ExitStack())
        content: Raster | Lazy
        beside: dict[str, str | None] = {}
        if kind == "npy":
            content = create_npy(staged.unnamed(), shape, dtype)
        elif kind == "zarr":
            axes = axes or (own_axes if is_image else None)
            content = create_zarr(staged.temporary, shape, dtype, axes, tile)
        else:
            count, channels, *size = arranged_shape(shape, own_axes, every)
            form = Lazy((count * math.prod(size[:-2]), channels, *size[-2:]), dtype)
            result = carried(like, form, size, box, path, kind).changed(None, **metadata)
            usual = "nearest" if len(result.metadata.palette) else "average"
            way = usual if overviews is True else overviews or None
            encoding = Encoding(quality, compression, tile, way)
            content, beside = _picture(staged, kind, form, result, encoding, writer)
        target = Target(staged, content, own_axes, writer, beside)
        failing.pop_all()
    return target
