"""Whether a result is a picture on its input's scale. A model does not say, so its values must.

Each test is of totals over the whole result, so that no limit or order of work changes the answer.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rowband._io.arrays import Array
from rowband._io.statistics import Moments

# Denoisers and upscalers ring at edges. It is more than that if clipping takes this share of the
# sum of all magnitudes, and some levels from the average value...
_MOST_CLIPPED_SHARE, _NOISE_LEVELS = 0.25, 2
# ...or if so many of the values lie this share of the scale beyond it.
_MOST_STRAYS, _STRAY_SHARE = 0.1, 0.25
# But a denoiser's error may be most of a night picture. It stays within this share of white.
_ERROR_SHARE = 0.05

# A result this much darker than its input is lost in rounding if it keeps to a few levels or,
# where a level is a whole unit of the model's, to some tens of them.
_DARKER, _FEW_LEVELS, _FEW_UNITS = 4, 8, 64
_BRIGHTER = 1.5  # on average, than both white and the input

# float32 is closer to a level of 16 bits than this, and than this share of the largest.
_WHOLE, _WHOLE_SHARE = 0.05, 1e-4


class Tally:
    """Of levels that belong between 0 and `top`, in which `white` is white."""

    def __init__(self, white: float, top: float) -> None:
        self.white, self.top = white, top
        self.lowest, self.highest = math.inf, -math.inf
        self.has_nan = self._has_grays = False
        self._count = self._strays = 0
        self._sum = self._below = self._above = self._rounding = 0.0

    def add(self, levels: Array, valid: Any) -> None:
        levels = levels if valid is True else levels[np.broadcast_to(valid, levels.shape)]
        if levels.size and np.isnan(levels.min()):
            self.has_nan, levels = True, levels[~np.isnan(levels)]
        if not levels.size:
            return
        lowest, highest, top = float(levels.min()), float(levels.max()), self.top
        self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
        self._count += levels.size
        self._sum += float(levels.sum())
        if lowest < 0:
            self._below -= float(np.minimum(levels, 0).sum())
            self._strays += int(np.count_nonzero(levels < -_STRAY_SHARE * top))
        if highest > top:
            self._above += float(np.maximum(levels - top, 0).sum())
            self._strays += int(np.count_nonzero(levels > (1 + _STRAY_SHARE) * top))
        if self.may_be_whole:
            self._rounding = float(np.maximum(self._rounding, abs(levels - np.rint(levels)).max()))
            self._has_grays |= bool(((levels > 0.5) & (levels < self.white - 0.5)).any())

    @property
    def may_be_whole(self) -> bool:
        return self._rounding < _WHOLE

    @property
    def _is_whole(self) -> bool:
        return self.may_be_whole and self._rounding <= _WHOLE_SHARE * max(self.highest, 0)

    @property
    def is_far_out(self) -> bool:
        """Once it is true, further values cannot make it false."""
        return self.lowest < -self.top or self.highest > 2 * self.top

    @property
    def is_copy(self) -> bool:
        """Whether the values are the input's own levels, as when a model only chooses bands."""
        fits = self.lowest > -_WHOLE and self.highest < self.top + _WHOLE
        return fits and self._is_whole and self._has_grays and not self.has_nan

    def _is_much(self, lost: float) -> bool:
        return lost > _MOST_CLIPPED_SHARE * (self._sum + 2 * self._below)

    @property
    def _mean_clipped(self) -> float:
        """In levels, if that is much of the result, and otherwise 0."""
        clipped = self._below + self._above
        is_much = self._is_much(clipped) and clipped > _NOISE_LEVELS * self._count
        return clipped / self._count if is_much else 0

    @property
    def overshoots(self) -> bool:
        strays = self._strays > _MOST_STRAYS * self._count
        return self.is_far_out or strays or self._mean_clipped > _ERROR_SHARE * self.top

    def is_unlike(
        self, given: Callable[[], Moments], given_white: float, gain: float, holds_floats: bool
    ) -> bool:
        """`given` reads the input, if need be. `gain` is the levels in a unit of the model's."""
        size = (self._sum + 2 * self._below) / max(self._count, 1)
        is_rounded = math.isfinite(self.top)
        is_faint = size < _FEW_UNITS if abs(gain) <= 1 else self.highest < _FEW_LEVELS
        is_faint = is_faint and is_rounded and not self._is_whole
        is_negative = self._mean_clipped > 0 if is_rounded else self._is_much(self._below)
        # Dim data of 16 bits is no night picture: all of it may lie within that share of white.
        if is_negative and holds_floats and 255 < self.top < math.inf:
            return True
        if not (is_faint or is_negative or size > _BRIGHTER * self.white):
            return False
        own = given()
        if not (known := ~np.isnan(own.mean)).any():
            return False
        mean, deviation, lowest = (each[known] * self.white / given_white for each in own)
        # The root of the mean square, for an input whose values have both signs.
        sizes = np.where(lowest < 0, np.hypot(mean, deviation), mean)
        error = _ERROR_SHARE * self.white
        is_moved = abs(self._sum / self._count - mean.mean()) > error
        return bool(
            (is_faint and sizes.mean() > max(size * _DARKER, min(_FEW_LEVELS, error)))
            or (is_negative and (is_moved if is_rounded else lowest.min() >= 0))
            or size > _BRIGHTER * max(sizes.max(), self.white)
        )
