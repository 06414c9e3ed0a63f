"""From a model's values to the samples of a picture."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rowband._cli.inputs import Conversion, luma, swap_red_and_blue
from rowband._cli.tally import Tally
from rowband._io.arrays import Array
from rowband.machine.errors import GeometryError

DEPTHS: dict[str, np.dtype[Any]] = {
    "8": np.dtype(np.uint8),
    "16": np.dtype(np.uint16),
    "float": np.dtype(np.float32),
}
_DEPTHS_OF = {"JPEG": ("8",), "WebP": ("8",), "PNG": ("8", "16"), "AVIF": ("8", "16")}


@dataclasses.dataclass(frozen=True)
class Rendering:
    """The options that stand between a model's values and a picture's."""

    range: tuple[float, float]
    has_own_range: bool  # from --output-range
    denormalise: bool
    depth: str | None
    drop_alpha: bool
    keep_gray: bool
    labels: bool
    encoding: Mapping[str, Any]  # for create_image


def depths_of(kind: str, rendering: Rendering) -> tuple[str, ...]:
    """Of a format."""
    is_jpeg = (kind, rendering.encoding["compression"]) == ("TIFF", "jpeg")
    return _DEPTHS_OF.get("JPEG" if is_jpeg else kind, tuple(DEPTHS))


class Integers:
    """Classes, counts and the like, which are written as they are."""

    def __init__(self, path: str, dtype: np.dtype[Any], takes_labels: bool) -> None:
        self.path, self.dtype, self.takes_labels = path, dtype, takes_labels

    def __call__(self, values: Array, valid: Any) -> Array:
        if self.takes_labels:
            if (np.isnan(values).any(1, keepdims=True) & valid).any():
                raise GeometryError(
                    f"some pixels have a score of NaN, and so no class for {self.path}"
                )
            values = values.argmax(1, keepdims=True)
        values = np.where(valid, values, 0)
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
        conversion: Conversion,
        rendering: Rendering,
    ) -> None:
        self.dtype, self.grays, self.conversion, self.rendering = (
            dtype,
            grays,
            conversion,
            rendering,
        )
        self.gain = white / (rendering.range[1] - rendering.range[0])
        self.tally = Tally(white, math.inf if dtype.kind == "f" else np.iinfo(dtype).max)

    @property
    def changes_values(self) -> bool:
        return self.dtype.kind != "f" or (self.gain, self.rendering.range[0]) != (1, 0)

    def spelled(self, low: float, high: float) -> str:
        """Two levels, as the model's values."""
        values = sorted(level / self.gain + self.rendering.range[0] for level in (low, high))
        return "{:.4g} to {:.4g}".format(*values)

    @np.errstate(over="ignore", invalid="ignore")
    def __call__(self, values: Array, valid: Any) -> Array:
        """`valid` is true, or is true for the pixels that have data."""
        values = values.astype(np.float32, copy=False)
        if self.rendering.denormalise:
            mean, std = self.conversion.statistics(values.shape[1])
            values = values * std + mean
        levels = values - np.float32(self.rendering.range[0])
        levels *= np.float32(self.gain)
        if self.conversion.bgr and levels.shape[1] in (3, 4):
            levels = swap_red_and_blue(levels)
        if self.grays:
            levels = np.concatenate([luma(levels), levels[:, 3:]], axis=1, dtype=np.float32)
        if self.changes_values:
            self.tally.add(levels, valid)
        if self.dtype.kind == "f":
            return levels
        np.fmin(np.fmax(levels, 0, out=levels), self.tally.top, out=levels)
        return np.asarray(np.rint(levels, out=levels).astype(self.dtype))
