"""The tables that resizing comes down to: for each output of an axis, its inputs and factors."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.values import FLOAT32, Array
from rowband.engine.weights import Parameters

# A centre this near to the middle of two pixels lies on it, but for rounding.
_TIE_TOLERANCE = 1e-6

_MOST_DRIFT = 8
_SHORT_PERIOD = 4
MOST_PHASES = 64

# Tables are made while a model is traced, where no memory limit counts them.
LONGEST_TABLE = 1 << 23

PLACINGS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class LongTableError(Exception):
    """A form on bands would need too long a table. The operator is then computed on whole arrays,
    which the plan counts, and refuses if they do not fit."""


def check_tables(*lengths: int) -> None:
    """It comes before they are made, so that its guards come before their formulas."""
    if any(length > LONGEST_TABLE for length in lengths):
        raise LongTableError


class Table(NamedTuple):
    """Both are [outputs, taps]."""

    places: Array
    factors: Array


def repeating(size: int, times: int = 1) -> Table:
    return Table((np.arange(size * times) // times)[:, None], np.ones((size * times, 1), FLOAT32))


def repeats(table: Table, given: int) -> int:
    """How often a table gives each input, if that is all that it does; otherwise 0."""
    times = len(table.places) // given
    return times if times and all(map(np.array_equal, table, repeating(given, times))) else 0


def narrowest_reach(table: Table, given: int) -> tuple[int, int, int, int]:
    """The fields of a reach that covers a table.

    Its ratio is a simple one, if that drifts by only a few positions over the whole axis. Bands
    then have a short period, and the ratio is that of the strides which it undoes.
    """
    places, made = table.places, len(table.places)
    ratio = Fraction(given, made)
    whole = Fraction(round(ratio)) if ratio >= 1 else Fraction(1, round(1 / ratio))
    if max(ratio.numerator, ratio.denominator) > _MOST_DRIFT:
        close = abs(whole - ratio) * made <= _MOST_DRIFT
        ratio = whole if close or whole * MOST_PHASES < 1 else ratio.limit_denominator(MOST_PHASES)
    ends, ratios = (places.min(1), places.max(1)), [ratio]
    if ratio.denominator > _SHORT_PERIOD:
        # Padding hides the ratio of overlapping windows: 264 rows give 384, yet it is 2 to 3.
        ratios += filter(None, map(ratio.limit_denominator, range(2, _SHORT_PERIOD + 1)))
    reaches = (_reach(*ends, *each.as_integer_ratio()) for each in dict.fromkeys(ratios))
    return min(reaches, key=lambda reach: (reach[3] - reach[2]) / reach[1] + 2 * sum(reach[:2]))


def _reach(firsts: Array, lasts: Array, num: int, den: int) -> tuple[int, int, int, int]:
    line = np.arange(len(firsts)) * num
    high = int((lasts * den - line).max())
    return num, den, min(int((firsts * den + den - 1 - line).min()), high), high


def table_parameters(rows: Table, columns: Table) -> Parameters:
    places, factors = (np.concatenate(each, None) for each in zip(rows, columns, strict=True))
    return Parameters(factors, places=places.astype(np.int32))


def _centres(placing: str, given: int, made: int, scale: Any, roi: Any) -> Any:
    """Where each output lies in the input, in the precision of the scale."""
    index, exact = np.arange(made, dtype=type(scale)), scale * given
    if placing == "asymmetric":
        return index / scale
    if placing == "tf_half_pixel_for_nn":
        return (index + 0.5) / scale
    if placing == "align_corners":
        return np.arange(made) * (given - 1) / (made - 1) if made > 1 else index
    if placing == "tf_crop_and_resize":
        start, end = roi
        shares = np.arange(made) / (made - 1) if made > 1 else np.array([0.5])
        # A region's edges are float32, in which 0.2 of 20 is 4.
        return ((start + shares * (end - start)) * (given - 1)).astype(FLOAT32).astype(float)
    if placing == "pytorch_half_pixel" and made == 1:
        return index
    if placing == "half_pixel_symmetric":
        offset = given / 2 * (1 - made / exact)
        return (offset + (np.arange(made) + 0.5) / scale - 0.5).astype(index.dtype)
    return (index + 0.5) / scale - 0.5


def _nearest(
    placing: str, rounding: str, given: int, made: int, scale: float, roi: Any, by_sizes: bool
) -> Table:
    """A scale is stored in float32, and means what it gives there: 1 / 0.2 is 5, not just under.
    Sizes give an exact ratio."""
    single = np.float32(scale)
    centres = _centres(placing, given, made, scale if by_sizes else single, roi).astype(float)
    if by_sizes and placing == "asymmetric" and rounding == "floor":
        # This is torch's own mode. It multiplies in float32, and ONNX Runtime divides. Where both
        # round to the same pixel, that is the one that the model was trained and tested with.
        index = np.arange(made, dtype=FLOAT32)
        centres = np.median([centres, index / single, index * np.float32(1 / scale)], 0)
    elif rounding.startswith("round"):
        halves = np.floor(centres) + 0.5
        centres = np.where(abs(centres - halves) <= _TIE_TOLERANCE, halves, centres)
    places = ROUNDINGS[rounding](centres.round(8)).clip(0, given - 1)
    return Table(places.astype(np.int64)[:, None], np.ones((made, 1), FLOAT32))


def cubic_factors(gap: Array, a: float) -> Any:
    near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    return np.where(gap <= 1, near, far * (gap < 2))


def _blending(
    centres: Array, given: int, cubic: float | None, stretch: float, exclude_outside: bool
) -> Table:
    half = math.ceil((1 if cubic is None else 2) * stretch)
    places = np.floor(centres)[:, None] + np.arange(1 - half, half + 1)
    gap = abs(places - centres[:, None]) / stretch
    factors = np.maximum(1 - gap, 0) if cubic is None else cubic_factors(gap, cubic)
    if exclude_outside:
        factors *= (places >= 0) & (places < given)
    totals = factors.sum(1, keepdims=True)
    factors /= np.where(totals, totals, 1)
    return Table(places.clip(0, given - 1).astype(np.int64), factors)


class Sampling(NamedTuple):
    """How outputs are taken from inputs. The names are those of ONNX's Resize."""

    mode: str  # "nearest", "linear" or "cubic"
    placing: str = "half_pixel"
    rounding: str = "floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    by_sizes: bool = False  # the result's size was given, and not a scale

    def table(self, given: int, made: int, scale: float | None, roi: Any) -> Table:
        """Without a scale, it is that of the sizes."""
        scale = made / given if scale is None else scale
        if self.mode == "nearest":
            return _nearest(self.placing, self.rounding, given, made, scale, roi, self.by_sizes)
        centres = _centres(self.placing, given, made, scale, roi)
        stretch = max(1 / scale, 1) if self.antialias else 1
        cubic = self.cubic_a if self.mode == "cubic" else None
        return _blending(centres, given, cubic, stretch, self.exclude_outside)

    def outside(self, given: int, made: int, roi: Any) -> Array:
        """Which outputs of a region lie beyond the input."""
        centres = _centres(self.placing, given, made, made / given, roi)
        return np.asarray((centres < 0) | (centres > given - 1))
