"""A model's result as a picture: its depth, its alpha and its marker of missing data."""

import colorsys
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._cli import alpha
from rowband._cli.failures import UsageError
from rowband._cli.levels import DEPTHS, Integers, Rendering, depths_of
from rowband._cli.network import spelled_size
from rowband._cli.outputs import Output
from rowband._cli.scales import Scale
from rowband._io.arrays import ALL, Array, Box, Window
from rowband._io.metadata import PER_BAND, SCAN_FORMATS, STACK_FORMATS
from rowband._io.missing import can_hold, is_ordinary
from rowband._io.photo_writer import check_photo
from rowband._io.scan_writer import check_encoding, spools_of
from rowband._layers.fitting import is_scaled
from rowband.io import create_image, format_of
from rowband.machine.errors import GeometryError

LOSSY = ("JPEG", "AVIF")  # whatever the quality
_NO_UNITS: dict[str, Any] = {"scales": (), "offsets": (), "units": ()}
_DECIDING = "ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
_GOLDEN = (math.sqrt(5) - 1) / 2
_MOST_GUESSED_CLASSES = 256  # of a model that takes the labels itself


def check_format(path: str, rendering: Rendering | None = None) -> None:
    try:
        kind = format_of(path)
    except GeometryError as error:
        raise UsageError(str(error)) from None
    if rendering and rendering.depth and rendering.depth not in depths_of(kind, rendering):
        raise UsageError(f"{kind} has no --depth {rendering.depth}; write .tif")


def _legend(classes: int, depth: np.dtype[Any]) -> list[tuple[int, ...]]:
    """Class 0 is mostly the background. Hues that step by the golden ratio stay far apart."""
    colours = (
        colorsys.hsv_to_rgb((n - 1) * _GOLDEN % 1, (0.85, 0.55)[n // 8 % 2], (1, 0.7)[n // 4 % 2])
        for n in range(1, min(classes, np.iinfo(depth).max + 1))
    )
    return [(0, 0, 0), *(tuple(round(255 * share) for share in colour) for colour in colours)]


class PictureOutput(Output):
    _is_array = False
    _samples: Scale | Integers
    _nodata: float | None = None  # that levels are kept apart from
    _moved = 0

    def __init__(self, *arguments: Any, is_picture: bool | None = None) -> None:
        self._is_picture = is_picture
        super().__init__(*arguments)

    def __str__(self) -> str:
        return f"{self.path} ({spelled_size(self.image_shape[2:])}, {self._depth})"

    def _describe(self) -> None:
        source, feed, rendering = self.source, self.feed, self.rendering
        self.kind = format_of(self.path, source.metadata if source else None)
        result, channels = self.result, self.shape[1]
        self._is_decided = result.is_labels or result.classes is not None
        self._gives_alpha = feed.takes_alpha and channels == feed.shape[1] and channels > 1
        # A model may also give a picture in integers, which options then say how to render.
        is_rendered = (rendering.has_own_range or rendering.denormalise) or (
            channels - self._gives_alpha == 3 and (self.conversion.bgr or rendering.keep_gray)
        )
        scale = None
        self._gives_alpha &= not self._is_decided
        if not self._is_decided and (self.dtype.kind == "f" or is_rendered):
            region = self._covered() if result.whole_size else None
            said = 1 if self._joined else channels, region, result.last_step, self._is_picture
            scale = Scale(
                self.path, self.kind, feed, self.conversion, rendering, *said, self._slices
            )
            self._gives_alpha &= not (scale.keeps_values or scale.has_probabilities)
        self._has_alpha = self._keeps_alpha()
        colours = 1 if scale and scale.grays else channels - self._gives_alpha
        self._channels = colours + self._has_alpha
        self._settings: dict[str, Any] = {**rendering.encoding, "has_alpha": self._has_alpha}
        if self.kind == "OME-Zarr":
            self._settings["tile"] = self._zarr_tile
        if scale:
            self._describe_scale(scale)
        else:
            self._describe_integers()
        self._keeps_size = source is not None and self._size == source.pixels.shape[2:]
        self._keeps_form = source is not None and (
            self._keeps_size and (self._depth, self._channels) == (source.dtype, source.channels)
        )
        is_map = source is not None and source.metadata.georeference is not None
        # An alpha that the model takes is left to it, unless it resizes. A map's may be data.
        is_left = self._gives_alpha and (self._keeps_size or is_map)
        self.shows_outlines = self._has_alpha and not is_left
        if self._box and is_map:
            self.notes.append(
                f"the model loses a border, so {self.path} is placed on the middle of {feed.path}"
            )

    @property
    def _other_bands(self) -> dict[str, Any]:
        """The settings for channels that are not the input's: nothing said of those holds."""
        roles = ("gray", *["undefined"] * (self._channels - self._has_alpha - 1))
        return dict.fromkeys((*PER_BAND, "palette"), ()) | {
            "interpretations": (*roles, *["alpha"] * self._has_alpha),
            "icc": None,
            "colour_chunks": {},
        }

    def _integer_depth(self) -> np.dtype[Any]:
        own = self._label_type if self.result.classes else self.dtype
        stack = self.source and self.source.metadata.stack
        if self.rendering.depth:
            return DEPTHS[self.rendering.depth]
        if own.itemsize == 1 and own.kind != "i":
            return DEPTHS["8"]
        if self.kind == "MGH" and own != np.int16:  # the other type that all its readers know
            return np.dtype(np.int32)
        depths = depths_of(self.kind, self.rendering)
        if "float" not in depths or (
            stack and stack.format == "ImageJ" and self.kind not in SCAN_FORMATS
        ):
            return DEPTHS["16" if "16" in depths else "8"]
        return np.dtype(np.int32) if own.itemsize == 8 else own  # few programs open 64 bits

    def _describe_integers(self) -> None:
        settings, depth = self._settings, self._integer_depth()
        is_lossy = self.kind in LOSSY or settings["compression"] == "jpeg"
        is_gray = self._channels - self._has_alpha == 1
        # Bytes may be a picture, but wider integers in one channel are classes or counts.
        is_counted = self.dtype != np.uint8 or self.result.last_step in _DECIDING
        if is_lossy and (self._is_decided or (is_gray and is_counted)):
            raise GeometryError(f"{self.path} is lossy, which would mix the labels; write .png")
        settings |= {**_NO_UNITS, "names": ()}
        if is_gray or self._is_decided:
            settings |= {**self._other_bands, "quality": 100}
            settings["overviews"] = settings["overviews"] and "nearest"
        if self.result.is_labels and self._channels == 1 and depth.kind == "u":
            settings["palette"] = _legend(self.result.classes or _MOST_GUESSED_CLASSES, depth)
        source, classes, nodata = self.source, self.result.classes, None
        # Where a map of floats has NaN, its scores have, and then there is no class.
        may_lack = classes and source and source.metadata.georeference and source.dtype.kind == "f"
        if source and (self._mask is not None or may_lack):
            nodata = source.metadata.nodata
            # The input's marker may well be a class.
            if (
                nodata is None
                or 0 <= nodata < max(classes or 0, 255)
                or not can_hold(depth, nodata)
            ):
                is_spare = classes or depth.itemsize > 1
                nodata = np.nan if depth.kind == "f" else np.iinfo(depth).max if is_spare else None
            settings |= {"nodata": nodata} | ({"masked": True} if nodata is None else {})
        self._depth, self._samples = depth, Integers(self.path, depth, nodata)

    def _describe_scale(self, scale: Scale) -> None:
        source, self._depth, self._samples = self.source, scale.depth, scale
        if scale.keeps_values or scale.has_probabilities:
            # The input's marker may well be among the values.
            self._settings |= self._other_bands
            if source and source.mask is not None:
                marks = (
                    {"nodata": np.nan} if scale.keeps_values else {"nodata": None, "masked": True}
                )
                self._settings |= marks
            return
        self.notes += scale.notes
        self._settings |= {} if scale.keeps_units else _NO_UNITS
        nodata = source.metadata.nodata if source else None
        self._nodata = nodata if nodata is not None and can_hold(scale.depth, nodata) else None

    def _keeps_alpha(self) -> bool:
        source = self.source
        if source is None or not source.has_alpha or self.rendering.drop_alpha:
            return False
        if self.feed.takes_alpha and not self._gives_alpha:
            return False
        before = source.pixels.shape
        covers = is_scaled(before[2:], self._size) or (not self._box and min(self._size) > 1)
        if self.kind != "JPEG" and (self._gives_alpha or (covers and self.shape[0] == before[0])):
            return True
        if self._gives_alpha or source.is_transparent():
            reason = "JPEG has none" if self.kind == "JPEG" else "the result has another outline"
            reason += ", without --full-size" * (self.kind != "JPEG" and self._box is not None)
            raise GeometryError(
                f"{self.feed.path} has transparency, and {reason}; --drop-alpha leaves it out"
            )
        return False

    @property
    def _file_shape(self) -> tuple[int, ...]:
        return self.shape[0], self._channels, *self.shape[2:]

    @property
    def file_bytes(self) -> int:
        return math.prod(self._file_shape) * self._depth.itemsize

    @property
    def spool_bytes(self) -> int:
        said, asked = self.source and self.source.metadata, self._settings["compression"]
        if self.kind in SCAN_FORMATS:
            return self.file_bytes * spools_of(self.path, said.stack if said else None)
        is_compressed = asked != "none" and (asked or (said and said.compressed))
        is_spooled = self.kind == "TIFF" and is_compressed and not (said and said.georeference)
        return self.file_bytes * bool(is_spooled or self.kind not in ("TIFF", "OME-Zarr"))

    def check(self) -> None:
        if self.kind in SCAN_FORMATS:
            check_encoding(self.path, self._settings["compression"], self._settings["tile"])
        elif self.kind not in STACK_FORMATS:
            check_photo(self.path, self.kind, self._file_shape, self._depth, self._has_alpha)

    def _covered(self) -> Box | None:
        """The part of the input that the file covers."""
        if not (self.source and self.result.whole_size):
            return self._box
        rank, whole = len(self.result.whole_size), self.result.whole_size
        box = self._box or (*[0] * rank, *self.feed.shape[2:])
        steps = np.divide(box[rank:], whole)
        starts, lengths = steps * self.result.corner + box[:rank], steps * self.image_shape[2:]
        return *starts.tolist(), *lengths.tolist()

    def open(self, files: contextlib.ExitStack) -> Any:
        like, box = self.source.image if self.source else None, self._covered()
        shape = self.image_shape[0], self._channels, *self.image_shape[2:]
        settings = {**self._settings, "volume": self._slices is not None}
        self.target = files.enter_context(
            create_image(self.path, shape, self._depth, like, box=box, **settings)
        )
        return self._as_result(self._converting(self.target.planes))

    def _stored(self, window: Window, channels: int) -> Array:
        """The input's own samples, if the result has its form."""
        assert self.source is not None
        own = slice(window[1].start, window[1].start + channels)
        return np.asarray(self.source.pixels[window[0], own, *window[2:]])

    def _avoid_nodata(self, window: Window, colours: Array, valid: Any) -> None:
        """As gdalwarp does, a value that would turn into no-data is moved by one step."""
        assert self._nodata is not None
        marker = self._depth.type(self._nodata)
        same = (colours == marker) & valid
        if self._keeps_form and is_ordinary(self._nodata, self._depth) and same.any():
            same &= self._stored(window, colours.shape[1]) != marker
        self._moved += int(np.count_nonzero(same))
        if self._depth.kind == "f":
            colours[same] = np.nextafter(marker, 0 * marker) if marker else np.finfo(marker).tiny
        else:
            colours[same] = marker - 1 if marker else 1

    def _converted(self, window: Window, values: Array, valid: Any) -> Array:
        source, depth, samples = self.source, self._depth, self._samples(window, values, valid)
        if self._nodata is not None:
            self._avoid_nodata(window, samples[:, : self._channels - self._has_alpha], valid)
        if self._gives_alpha:
            return samples[:, : self._channels]
        if source is None or not self._has_alpha:
            return samples
        cover = alpha.resampled(source.alpha, window, self._size)
        is_picture = isinstance(self._samples, Scale) and not self._samples.has_probabilities
        if self._keeps_form and is_picture and alpha.near_edge(source.alpha, window):
            # Where the model was given colours that were spread, the ground is put back.
            every = window[0], ALL, *window[2:]
            is_spread = alpha.bled(source.pixels, source.alpha)[every] != source.pixels[every]
            ground = self._stored(window, samples.shape[1])
            samples = np.where(is_spread.any(1, keepdims=True), ground, samples)
        if window[1].stop < self.shape[1]:
            return samples
        opaque = 1 if depth.kind == "f" else np.iinfo(depth).max
        cover *= np.float32(opaque / (source.metadata.white or self.conversion.white or 1))
        cover = cover if depth.kind == "f" else np.rint(cover).clip(0, opaque)
        return np.concatenate([samples, cover.astype(depth)], axis=1)

    def review(self) -> Iterator[str]:
        if isinstance(self._samples, Scale):
            yield from self._samples.review()
        if self._moved:
            yield (
                f"{self._moved:,} values were {self._nodata:g}, the no-data value of {self.path}, "
                "and were moved by one step"
            )
