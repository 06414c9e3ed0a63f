"""From a model's results to files: arrays take the values as they are, pictures are rendered."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._cli import writing
from rowband._cli.failures import UsageError
from rowband._cli.feeding import Conversion, Feed, swap_red_and_blue
from rowband._cli.lazy import (
    ALL,
    Array,
    Lazy,
    Window,
    arranged,
    arranged_shape,
    channels_as_images,
    row_blocks,
)
from rowband._cli.outline import Probe, result_axes
from rowband._cli.picture import Picture
from rowband.machine.errors import GeometryError

_KINDS = {
    ".npy": "npy",
    ".zarr": "zarr",
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".tif": "TIFF",
    ".tiff": "TIFF",
}
ARRAY_KINDS = ("npy", "zarr")
DEPTHS: dict[str, np.dtype[Any]] = {
    "8": np.dtype(np.uint8),
    "16": np.dtype(np.uint16),
    "float": np.dtype(np.float32),
}
_DEPTHS_OF = {"JPEG": ("8",), "PNG": ("8", "16"), "TIFF": tuple(DEPTHS)}

# Most models overshoot black and white a little. Beyond this share of the range, it is wrong.
_USUAL_OVERSHOOT = 0.25


@dataclasses.dataclass(frozen=True)
class Rendering:
    """The options that stand between a model's values and a picture's."""

    range: tuple[float, float]
    denormalise: bool
    depth: str | None
    drop_alpha: bool
    quality: int


def kind_of(path: str, depth: str | None) -> str:
    kind = _KINDS.get(os.path.splitext(path.rstrip("/"))[1].lower())
    if kind is None:
        raise UsageError(f"the output {path!r} must end in one of {', '.join(_KINDS)}")
    if depth and kind in _DEPTHS_OF and depth not in _DEPTHS_OF[kind]:
        raise UsageError(f"{kind} has no --depth {depth}; write .tif")
    return kind


def _scale_between(before: tuple[int, ...], after: tuple[int, ...]) -> float | None:
    """The whole factor by which a model enlarges or shrinks a picture, as against cropping it."""
    up, down = round(after[0] / before[0]), round(max(before) / max(after))
    if after == tuple(up * size for size in before):
        return up
    if down > 1 and all(abs(a * down - b) < down for a, b in zip(after, before, strict=True)):
        return 1 / down
    return None


def _resampled(plane: Any, window: Window, scale: float, width: int) -> Array:
    """Rows of the last channel at another size, by linear interpolation between pixel centres."""

    def taps(start: int, stop: int, size: int) -> tuple[Array, Array, Array]:
        places = ((np.arange(start, stop) + 0.5) / scale - 0.5).clip(0, size - 1)
        first = places.astype(np.intp)
        return first, np.minimum(first + 1, size - 1), (places - first).astype(np.float32)

    above, below, down = taps(window[2].start, window[2].stop, plane.shape[2])
    left, right, across = taps(0, width, plane.shape[3])
    top = int(above[0])
    values = plane[window[0], slice(-1, None), slice(top, int(below[-1]) + 1), ALL]
    values = values.astype(np.float32)
    upper = values[:, :, above - top]
    values = upper + (values[:, :, below - top] - upper) * down[:, None]
    return np.asarray(values[..., left] + (values[..., right] - values[..., left]) * across)


class Output:
    """One result on its way to one file. Making it checks everything, and writes nothing."""

    def __init__(
        self,
        path: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        feed: Feed,
        conversion: Conversion,
        rendering: Rendering,
        probe: Probe,
    ) -> None:
        self.path, self.dtype, self.feed = path, dtype, feed
        self.conversion, self.rendering = conversion, rendering
        self.kind = kind_of(path, rendering.depth)
        self.notes: list[str] = []
        self._lowest, self._highest, self._not_numbers = math.inf, -math.inf, 0
        self.stored: Any = None  # an array file's own array, once it is open
        self.axes = "NCHW" if len(shape) == 4 else None
        if feed.model_axes and (len(shape) == 4 or self.kind not in ARRAY_KINDS):
            self.axes = result_axes(shape, feed.shape, feed.model_axes, probe)
        self.shape = arranged_shape(shape, self.axes, "NCHW") if self.axes else shape
        self._joined = feed.split > 1 and self.axes and self.shape[:2] == (feed.shape[0], 1)
        if self._joined:
            self.shape = (self.shape[0] // feed.split, feed.split, *self.shape[2:])
        if self.kind not in ARRAY_KINDS:
            self._describe_picture(shape)
        elif self._alpha_is_left_over() and not rendering.drop_alpha:
            self.notes.append(
                f"{path} lacks the alpha of {feed.path}, which the model does not take"
            )

    def __str__(self) -> str:
        if self.kind in ARRAY_KINDS:
            return f"{self.path} ({self.dtype}, shape {self.stored.shape})"
        return f"{self.path} ({self.shape[3]}x{self.shape[2]}, {self.picture.depth})"

    def _alpha_is_left_over(self) -> bool:
        picture = self.feed.picture
        return picture is not None and not self.feed.takes_alpha and picture.is_transparent()

    def _describe_picture(self, shape: tuple[int, ...]) -> None:
        source, feed = self.feed.picture, self.feed
        if self.axes is None or 0 in shape:
            raise GeometryError(f"a result of shape {shape} is not a picture; write .npy")
        images, channels, *size = self.shape
        self._gives_alpha = feed.takes_alpha and channels == feed.shape[1] and channels > 1
        colours = channels - self._gives_alpha
        if self.kind != "TIFF" and (images > 1 or colours not in (1, 3)):
            raise GeometryError(
                f"a result of shape {shape} does not fit {self.kind}, which holds one gray or RGB "
                "picture; write .npy or .tif"
            )
        if self.rendering.denormalise:
            self.conversion.statistics(shape[self.axes.index("C")] if "C" in self.axes else 1)
        self._scale = _scale_between(source.pixels.shape[2:], tuple(size)) if source else None
        depth, white = self._choose_depth()
        self.picture = Picture(None, depth, white, self._keeps_alpha())
        if source is None:
            return
        # A crop keeps the size of a pixel, and so the resolution.
        scale, same = self._scale or 1, self._scale == 1 and self.kind == "TIFF"
        self.picture = dataclasses.replace(
            self.picture,
            profile=source.profile_for(colours),
            dpi=source.dpi and (source.dpi[0] * scale, source.dpi[1] * scale),
            georeference=source.georeference if same else (),
        )
        if source.georeference and not same:
            self.notes.append(f"{self.path} lacks the GeoTIFF coordinates of {feed.path}")

    def _choose_depth(self) -> tuple[np.dtype[Any], float]:
        """The input's depth and white, as far as the format has them."""
        source, name = self.feed.picture, self.rendering.depth
        own = None if source is None else source.depth
        if name is None:
            name = next(
                (key for key, dtype in DEPTHS.items() if own is not None and dtype == own), "float"
            )
            if name not in _DEPTHS_OF[self.kind]:
                name = "8" if source is None else _DEPTHS_OF[self.kind][-1]
                if source is not None:
                    self.notes.append(
                        f"{self.path} has {name} bits, but {self.feed.path} has {own}"
                    )
        depth, white = DEPTHS[name], self.conversion.white
        if depth.kind == "f":
            from_levels = own is not None and own.kind == "u" and own.itemsize < 4
            return depth, 1 if from_levels else white or 1
        return depth, white if white and own is not None and depth == own else np.iinfo(depth).max

    def _keeps_alpha(self) -> bool:
        source = self.feed.picture
        if source is None or not source.has_alpha or self.rendering.drop_alpha:
            return False
        if self.feed.takes_alpha and not self._gives_alpha:
            return False
        aligned = self._scale is not None and self.shape[0] == source.pixels.shape[0]
        if self.kind != "JPEG" and (self._gives_alpha or aligned):
            return True
        if self._gives_alpha or source.is_transparent():
            reason = "JPEG has none" if self.kind == "JPEG" else "the result has another outline"
            raise GeometryError(
                f"{self.feed.path} has transparency, and {reason}; --drop-alpha leaves it out"
            )
        return False

    @contextlib.contextmanager
    def open(self, temporary: str) -> Iterator[Any]:
        """Gives an array of the result's shape. The file is complete when the block ends."""
        opener = self._open_array if self.kind in ARRAY_KINDS else self._open_picture
        with opener(temporary) as array:
            yield array

    def _as_result(self, image: Any) -> Any:
        image = channels_as_images(image) if self._joined else image
        return arranged(image, "NCHW", self.axes or "NCHW")

    @contextlib.contextmanager
    def _open_array(self, temporary: str) -> Iterator[Any]:
        axes, shape = None, self.shape
        if self.axes:
            axes = self.feed.file_axes
            if self.axes != (self.feed.model_axes or "NCHW") and not self.conversion.channels_last:
                # A model that changes the order of the axes is meant to.
                axes = "".join(axis for axis in self.axes if axis in axes)
            if "C" not in axes and shape[1] > 1:
                last = self.conversion.channels_last or self.axes == "NHWC" != self.feed.model_axes
                axes = "HWC" if last else "CHW"
            if "N" not in axes and shape[0] != 1:
                axes = f"N{axes}"
            shape = arranged_shape(shape, "NCHW", axes)
        with (
            writing.npy_file(temporary, shape, self.dtype)
            if self.kind == "npy"
            else writing.zarr_folder(temporary, shape, self.dtype, axes)
        ) as array:
            self.stored = array
            plain = axes is None or (axes == self.axes and not self._joined)
            yield array if plain else self._as_result(arranged(array, axes or "", "NCHW"))

    @contextlib.contextmanager
    def _open_picture(self, temporary: str) -> Iterator[Any]:
        picture, (images, channels, height, width) = self.picture, self.shape
        shape = images, channels - self._gives_alpha + picture.has_alpha, height, width
        with (
            writing.tiff_file(temporary, shape, picture)
            if self.kind == "TIFF"
            else writing.compressed_file(
                temporary, shape, picture, self.kind, self.rendering.quality
            )
        ) as pixels:
            yield self._as_result(
                Lazy(self.shape, np.float32, write=lambda *part: self._paint(pixels, *part))
            )
            if picture.has_alpha and not self._gives_alpha:
                self._copy_alpha(pixels)

    def _paint(self, pixels: Any, window: Window, values: Array) -> None:
        levels = np.empty(values.shape, self.picture.depth)
        for block in row_blocks(values.shape):
            levels[block] = self._levels(values[block])
        kept = slice(window[1].start, min(window[1].stop, pixels.shape[1]))
        pixels[window[0], kept, window[2], window[3]] = levels[:, : kept.stop - kept.start]

    def _levels(self, values: Array) -> Array:
        (low, high), depth = self.rendering.range, self.picture.depth
        values = values.astype(np.float32, copy=False)
        if depth.kind != "f":
            self._not_numbers += int(np.count_nonzero(np.isnan(values)))
        with np.errstate(over="ignore"):
            if self.rendering.denormalise:
                mean, std = self.conversion.statistics(values.shape[1])
                values = values * std + mean
            levels = (values - np.float32(low)) * np.float32(
                (self.picture.white or 1) / (high - low)
            )
        if depth.kind != "f":
            self._lowest = np.fmin(self._lowest, np.fmin.reduce(values, axis=None))
            self._highest = np.fmax(self._highest, np.fmax.reduce(values, axis=None))
            levels = np.rint(np.fmin(np.fmax(levels, 0), np.iinfo(depth).max))
        is_bgr = self.conversion.bgr and levels.shape[1] == 3 + self._gives_alpha
        return swap_red_and_blue(levels) if is_bgr else levels

    def _copy_alpha(self, pixels: Any) -> None:
        source, depth = self.feed.picture, self.picture.depth
        assert source is not None and self._scale is not None
        opaque = 1 if depth.kind == "f" else np.iinfo(depth).max
        factor = np.float32(opaque / (source.white or self.conversion.white or 1))
        for window in row_blocks(pixels.shape):
            alpha = _resampled(source.pixels, window, self._scale, pixels.shape[3]) * factor
            levels = alpha if depth.kind == "f" else np.rint(alpha).clip(0, opaque).astype(depth)
            pixels[window[0], slice(-1, None), window[2], ALL] = levels

    def losses(self) -> Iterator[str]:
        """Once it is written, what a picture could not hold of the values."""
        low, high = sorted(self.rendering.range)
        margin = _USUAL_OVERSHOOT * (high - low)
        if self._lowest < low - margin or self._highest > high + margin:
            yield (
                f"the result spans {self._lowest:.4g} to {self._highest:.4g}, and {self.path} "
                f"clips it to {low:g} to {high:g}; give --output-range, or write .npy"
            )
        if self._not_numbers:
            yield f"{self._not_numbers:,} values are NaN, and are black in {self.path}"
