"""An opened image, and what the readers and writers of all formats share."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from rowband._io.arrays import Lazy, chunks_of
from rowband._io.metadata import Metadata
from rowband._io.volumes import from_planes
from rowband.machine.errors import (
    CapacityError,
    FormatError,
    RowbandError,
    UnsupportedError,
)
from rowband.machine.sizes import format_bytes
from rowband.machine.system import system

# Pixels of up to this size are held in memory without a word.
SMALL_BYTES = 16 << 20

# Of a TIFF. After the predictor, the usual level takes twice as long to save some 4%.
DEFLATE_LEVEL = 1

# How decoders word a valid feature that they were built without.
_LACKING = re.compile(r"unsupported|not (supported|implemented)|missing codec|omitted", re.I)


class ImageWarning(UserWarning):
    """Something of a file was changed or left out."""


class StreamingWarning(ImageWarning):
    """A file's format holds it whole in memory, beyond any memory limit."""


def warn(message: str, category: type[ImageWarning] = ImageWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def check_held(what: str, size_bytes: int) -> None:
    advice = "tiled TIFF, plain PNG, baseline JPEG, .npy and .zarr are streamed"
    if size_bytes <= SMALL_BYTES:
        return
    need = f"{what} cannot stream: it is held whole in memory, about {format_bytes(size_bytes)}"
    if size_bytes > (available := system.available_memory()):
        raise CapacityError(f"{need}, but {format_bytes(available)} is available; {advice}")
    warn(f"{need} beyond the limit; {advice}", StreamingWarning)


@contextlib.contextmanager
def decoding(path: str) -> Iterator[None]:
    """Decoders report damage with exceptions of many kinds, none of which names the file."""
    try:
        yield
    except (RowbandError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, error.filename or path) from error
        reason = " ".join(str(error.__cause__ or error).split())
        if isinstance(error, NotImplementedError | UnicodeEncodeError) or _LACKING.search(reason):
            raise UnsupportedError(f"{path} uses what its decoder lacks: {reason}") from error
        raise FormatError(f"{path} is damaged or truncated: {reason}") from error


def full_scale(dtype: np.dtype[Any]) -> float | None:
    """White in a type, if there is a convention."""
    if dtype.kind in "fb":
        return 1
    return int(np.iinfo(dtype).max) if dtype.kind == "u" and dtype.itemsize <= 2 else None


class Marks(NamedTuple):
    """Where each band holds its no-data value."""

    valid: Any  # NCHW, true where it does not
    spoils: tuple[bool | None, ...]  # whether the band alone makes a pixel missing; None: no value


@dataclasses.dataclass(frozen=True)
class Raster:
    pixels: Any  # NCHW: gray, RGB or other bands, then alpha if there is one; 0 is black
    metadata: Metadata
    mask: Any = None  # N1HW, true where a pixel has data
    alpha: Any = None  # N1HW, if it is worth having apart from the pixels
    marks: Marks | None = None  # not yet counted in the mask

    @property
    def colours(self) -> int:
        return int(self.pixels.shape[1]) - self.metadata.has_alpha

    def changed(self, pixels: Any, **fields: Any) -> "Raster":
        metadata = dataclasses.replace(self.metadata, **fields)
        return dataclasses.replace(self, pixels=pixels, metadata=metadata)


class Encoding(NamedTuple):
    """As `create_image` takes it."""

    quality: int
    compression: str | None
    tile: int | None
    overviews: str | None  # the resampling


class Image(Lazy):
    """An array-like in a file, made by `open_image` or `create_image`. Use it in a `with` block.

    A picture is CHW, or NCHW if it has several planes, and a volume is CDHW or NCDHW. They have
    `metadata` and `axes`, and `planes` is either as NCHW. `mask`, if the file marks missing data,
    has one channel that is true where there is data. `alpha` is the last channel of a file with
    transparency, quick to read in any order. An array file has none of these.
    `files` are the absolute paths of all the files and folders that make up the image.
    """

    def __init__(
        self,
        path: str,
        content: Raster | Lazy,
        axes: str,
        opened: contextlib.ExitStack,
        files: Iterable[str],
    ) -> None:
        self.path, self._opened, self._content = path, opened, content
        self.files = tuple(dict.fromkeys(map(os.path.abspath, files)))
        self.metadata: Metadata | None = None
        self.mask: Lazy | None = None
        self.alpha: Lazy | None = None
        self.planes: Any = None
        self.axes = axes if isinstance(content, Raster) else ""
        array: Any = content
        if isinstance(content, Raster):
            self.metadata, self.planes = content.metadata, content.pixels
            array = self._shaped(content.pixels)
            self.mask, self.alpha = (
                each and self._shaped(each) for each in (content.mask, content.alpha)
            )
        super().__init__(array.shape, array.dtype, array.__getitem__, chunks=chunks_of(array))

    def _shaped(self, planes: Any) -> Any:
        assert self.metadata is not None
        depth = self.metadata.depth(planes.shape[0]) if "D" in self.axes else None
        return from_planes(planes, self.axes, depth)

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._opened.__exit__(*failure)

    def __repr__(self) -> str:
        return f"<Image {self.path!r}: {self.dtype}, shape {self.shape}>"
