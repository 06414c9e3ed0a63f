"""Tables of the inputs that each position along an axis takes, and the reach that covers one."""

import functools
import math
from collections.abc import Callable

import numpy as np

from rowband._graph.values import Array, OffBandsError

_MOST_DRIFT = 8
_SHORT_PERIOD = 4
MOST_PHASES = 64

# Tables are made for a size before its plan counts them.
LONGEST_TABLE = 1 << 23


def check_tables(*lengths: int) -> None:
    """It comes before they are made, so that its guards come before their formulas."""
    if any(length > LONGEST_TABLE for length in lengths):
        raise OffBandsError("an axis is too long for its table")


def _nearest_ratio(num: int, den: int, most: int) -> tuple[int, int]:
    """With a denominator of at most so much."""
    best = min(range(1, most + 1), key=lambda d: min(num * d % den, -num * d % den) / d)
    return (2 * num * best + den) // (2 * den), best


@functools.lru_cache(256)
def _ratios(given: int, made: int) -> list[tuple[int, int]]:
    """A simple one serves if it drifts by only a few positions over the whole axis. Bands then
    have a short period, and the ratio is that of the strides which it undoes."""
    common = math.gcd(given, made)
    num, den = given // common, made // common
    if max(num, den) > _MOST_DRIFT:
        num, den = (round(given / made), 1) if given >= made else (1, round(made / given))
        if abs(num * made - given * den) > _MOST_DRIFT * den and den <= MOST_PHASES:
            num, den = _nearest_ratio(given, made, MOST_PHASES)
    # Padding hides the ratio of overlapping windows: 264 rows give 384, yet it is 2 to 3.
    periods = range(2, _SHORT_PERIOD + 1) if den > _SHORT_PERIOD else ()
    ratios = (num, den), *(_nearest_ratio(num, den, period) for period in periods)
    return [ratio for ratio in dict.fromkeys(ratios) if ratio[0]]


def narrowest_reach(
    given: int, made: int, offsets: Callable[[int, int], tuple[int, int]]
) -> tuple[int, int, int, int]:
    """The fields of a reach. `offsets` gives the least and the most of place * den - output * num,
    over all the places that outputs take."""
    reaches = []
    for num, den in _ratios(given, made):
        least, most = offsets(num, den)
        reaches.append((num, den, min(least + den - 1, most), most))
    return min(reaches, key=lambda reach: (reach[3] - reach[2]) / reach[1] + 2 * sum(reach[:2]))


def table_offsets(table: Array, num: int, den: int) -> tuple[int, int]:
    offsets = table.astype(np.int64) * den - np.arange(len(table)) * num
    return int(offsets.min()), int(offsets.max())
