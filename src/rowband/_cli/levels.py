"""From a model's values to the samples of a picture."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rowband._cli.conversion import Conversion
from rowband._cli.inputs import Feed, luma, swap_red_and_blue
from rowband._cli.tally import Tally
from rowband._io.arrays import Array, Window
from rowband._io.volumes import Depth
from rowband.machine.errors import GeometryError

DEPTHS: dict[str, np.dtype[Any]] = {
    "8": np.dtype(np.uint8),
    "16": np.dtype(np.uint16),
    "float": np.dtype(np.float32),
}
_DEPTHS_OF = {"JPEG": ("8",), "WebP": ("8",), "PNG": ("8", "16"), "AVIF": ("8", "16")}
WITHOUT_FLOATS = tuple(_DEPTHS_OF)


@dataclasses.dataclass(frozen=True)
class Rendering:
    """The options that stand between a model's values and a picture's."""

    range: tuple[float, float]
    has_own_range: bool  # from --output-range
    denormalise: bool
    depth: str | None
    drop_alpha: bool
    keep_gray: bool
    encoding: Mapping[str, Any]  # for create_image


def depths_of(kind: str, rendering: Rendering) -> tuple[str, ...]:
    """Of a format."""
    is_jpeg = (kind, rendering.encoding["compression"]) == ("TIFF", "jpeg")
    return _DEPTHS_OF.get("JPEG" if is_jpeg else kind, tuple(DEPTHS))


class Integers:
    """Classes, counts and the like, which are written as they are. `marker` stands for NaN."""

    def __init__(self, path: str, dtype: np.dtype[Any], marker: float | None) -> None:
        self.path, self.dtype, self.marker = path, dtype, marker

    def __call__(self, _window: Window, values: Array, valid: Any) -> Array:
        values = np.where(valid, values, 0)
        if values.dtype.kind == "f" and (unknown := np.isnan(values)).any():
            if self.marker is None:
                raise GeometryError(
                    f"some pixels have a score of NaN, and so no class for {self.path}"
                )
            samples = self(_window, values, ~unknown)
            return np.where(unknown, self.dtype.type(self.marker), samples)
        samples = values.astype(self.dtype)
        if (wrong := samples != values).any():
            raise GeometryError(
                f"the result has the value {values[wrong][0]}, which {self.path} cannot hold as "
                f"{self.dtype}; write .npy, or a .tif without --depth"
            )
        return samples


class Levels:
    """Values on the model's scale, as levels from 0 to `white`. They are tallied on the way."""

    def __init__(
        self,
        dtype: np.dtype[Any],
        white: float,
        grays: bool,
        feed: Feed,
        conversion: Conversion,
        rendering: Rendering,
        slices: Depth | None,
    ) -> None:
        self.dtype, self.grays, self.conversion, self.rendering = (
            dtype,
            grays,
            conversion,
            rendering,
        )
        self.feed, self._slices = feed, slices
        self.gain = white / (rendering.range[1] - rendering.range[0])
        self.tally = Tally(white, math.inf if dtype.kind == "f" else np.iinfo(dtype).max)

    @property
    def _is_judged(self) -> bool:
        """Floats that are not scaled stay the same either way, unless they are taken for bands."""
        said = self.feed.picture and self.feed.picture.metadata
        has_bands = said and (any(said.names) or (said.georeference and self.feed.shape[1] > 1))
        is_plain = self.dtype.kind == "f" and (self.gain, self.rendering.range[0]) == (1, 0)
        return bool(not is_plain or has_bands or self.conversion.bgr)

    def spelled(self, low: float, high: float) -> str:
        """Two levels, as the model's values."""
        values = sorted(level / self.gain + self.rendering.range[0] for level in (low, high))
        return "{:.4g} to {:.4g}".format(*values)

    @np.errstate(over="ignore", invalid="ignore")
    def __call__(self, window: Window, values: Array, valid: Any) -> Array:
        """`valid` is true, or is true for the pixels that have data."""
        values = values.astype(np.float32, copy=False)
        if self.rendering.denormalise:
            mean, std = self.conversion.statistics(values.shape[1])
            values = values * std + mean
        levels = values - np.float32(self.rendering.range[0])
        levels *= np.float32(self.gain)
        if self.rendering.denormalise and self.feed.stretch:
            images = self._slices.volume_of(window[0]) if self._slices else window[0]
            offset, spread = (
                each[images, window[1]] / self.feed.white for each in self.feed.stretch()
            )
            levels = levels * spread + offset * np.float32(self.tally.white)
        if self.conversion.bgr and levels.shape[1] in (3, 4):
            levels = swap_red_and_blue(levels)
        if self.grays:
            levels = np.concatenate([luma(levels), levels[:, 3:]], axis=1, dtype=np.float32)
        if self._is_judged:
            self.tally.add(levels, valid)
        if self.dtype.kind == "f":
            return levels
        np.fmin(np.fmax(levels, 0, out=levels), self.tally.top, out=levels)
        return np.asarray(np.rint(levels, out=levels).astype(self.dtype))
