"""From a model's values to the samples of a picture, keeping count of what they cannot hold."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rowband._cli.inputs import Conversion, luma, swap_red_and_blue
from rowband._io.arrays import Array
from rowband.machine.errors import GeometryError

DEPTHS: dict[str, np.dtype[Any]] = {
    "8": np.dtype(np.uint8),
    "16": np.dtype(np.uint16),
    "float": np.dtype(np.float32),
}

# Most models overshoot black and white a little. As shares of the result's own span, this is too
# much for its farthest value, and for its average one.
_USUAL_OVERSHOOT, _USUAL_MEAN_OVERSHOOT = 0.2, 0.01


@dataclasses.dataclass(frozen=True)
class Rendering:
    """The options that stand between a model's values and a picture's."""

    range: tuple[float, float]
    rescales: bool  # an option says that even integers are to be scaled
    denormalise: bool
    depth: str | None
    drop_alpha: bool
    keep_gray: bool
    labels: bool
    encoding: Mapping[str, Any]  # for create_image


class Integers:
    """Classes, counts and the like, which are written as they are."""

    def __init__(self, path: str, dtype: np.dtype[Any], takes_labels: bool) -> None:
        self.path, self.dtype, self.takes_labels, self._not_numbers = path, dtype, takes_labels, 0

    def __call__(self, values: Array, valid: Any) -> Array:
        if self.takes_labels:
            self._not_numbers += int((np.isnan(values).any(1, keepdims=True) & valid).sum())
            values = values.argmax(1, keepdims=True)
        values = np.where(valid, values, 0)
        samples = values.astype(self.dtype)
        if (wrong := samples != values).any():
            raise GeometryError(
                f"the result has the value {values[wrong][0]}, which {self.path} cannot hold as "
                f"{self.dtype}; write .npy, or a .tif without --depth"
            )
        return samples

    def losses(self) -> Iterator[str]:
        if self._not_numbers:
            yield f"{self._not_numbers:,} pixels have a score of NaN, so their labels mean nothing"


class Levels:
    """Values on the model's scale, as levels from 0 to `white`."""

    def __init__(
        self,
        path: str,
        dtype: np.dtype[Any],
        white: float,
        grays: bool,
        conversion: Conversion,
        rendering: Rendering,
    ) -> None:
        self.path, self.dtype, self.grays = path, dtype, grays
        self.conversion, self.rendering = conversion, rendering
        self._gain = white / (rendering.range[1] - rendering.range[0])
        self._top = math.inf if dtype.kind == "f" else np.iinfo(dtype).max
        self._lowest, self._highest, self._clipped = math.inf, -math.inf, 0.0
        self._count = self._not_numbers = 0

    def _rounded(self, levels: Array, valid: Any) -> Array:
        counted = levels if valid is True else levels[np.broadcast_to(valid, levels.shape)]
        if counted.size:
            lowest, highest = counted.min(), counted.max()
            if np.isnan(lowest):
                self._not_numbers += int(np.isnan(counted).sum())
                lowest, highest = (way.reduce(counted, axis=None) for way in (np.fmin, np.fmax))
            self._lowest = np.fmin(self._lowest, lowest)
            self._highest = np.fmax(self._highest, highest)
            self._count += counted.size
            if lowest < 0 or highest > self._top:
                self._clipped += float(np.nansum(abs(counted - counted.clip(0, self._top))))
        np.fmin(np.fmax(levels, 0, out=levels), self._top, out=levels)
        return np.asarray(np.rint(levels, out=levels).astype(self.dtype))

    @np.errstate(over="ignore", invalid="ignore")
    def __call__(self, values: Array, valid: Any) -> Array:
        """`valid` is true, or is true for the pixels that have data."""
        values = values.astype(np.float32, copy=False)
        if self.rendering.denormalise:
            mean, std = self.conversion.statistics(values.shape[1])
            values = values * std + mean
        levels = values - np.float32(self.rendering.range[0])
        levels *= np.float32(self._gain)
        if self.conversion.bgr and levels.shape[1] in (3, 4):
            levels = swap_red_and_blue(levels)
        if self.grays:
            levels = np.concatenate([luma(levels), levels[:, 3:]], axis=1, dtype=np.float32)
        return levels if self.dtype.kind == "f" else self._rounded(levels, valid)

    def losses(self) -> Iterator[str]:
        span = min(self._highest - self._lowest, self._top)
        beyond = max(-self._lowest, self._highest - self._top)
        mean = self._clipped / max(self._count, 1)
        if beyond > 0.5 and (
            beyond > _USUAL_OVERSHOOT * span or mean > _USUAL_MEAN_OVERSHOOT * span
        ):
            levels = (self._lowest, self._highest), (0, self._top)
            (lowest, highest), (low, high) = (
                sorted(level / self._gain + self.rendering.range[0] for level in pair)
                for pair in levels
            )
            yield (
                f"the result spans {lowest:.4g} to {highest:.4g}, and {self.path} clips it to "
                f"{low:g} to {high:g}; give --output-range, or write .npy or --depth float"
            )
        if self._not_numbers:
            yield f"{self._not_numbers:,} values are NaN, and are black in {self.path}"
