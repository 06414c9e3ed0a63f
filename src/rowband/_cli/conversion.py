"""The options that scale an input, and what they make of one image's values."""

import dataclasses
from typing import Any

import numpy as np

from rowband._io.arrays import Array, blocks
from rowband._io.statistics import moments, percentiles
from rowband.machine.errors import GeometryError

_FAR = 4  # times the largest value that a model can be given
_COUNTS = 100  # a --range this wide is in counts


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The options that stand between stored values and a model's."""

    range: tuple[float, float] = (0.0, 1.0)
    white: float | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    gray: str | None = None
    channels_last: bool = False
    percentiles: tuple[float, float] | None = None
    zscore: bool = False
    clip: tuple[float, float] | None = None  # in the file's units

    @property
    def stretches(self) -> bool:
        """Whether each image's own statistics take the place of black and white."""
        return self.zscore or self.percentiles is not None

    @property
    def changes_values(self) -> bool:
        return self != Conversion(channels_last=self.channels_last)

    def statistics(self, channels: int) -> tuple[Array, Array]:
        """The mean and the deviation, ready to broadcast over NCHW."""
        for name, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (1, channels):
                raise GeometryError(
                    f"{name} has {len(values)} values; give one, or one for each of the "
                    f"{channels} channels"
                )
        mean, std = (np.array(v, np.float32).reshape(-1, 1, 1) for v in (self.mean, self.std))
        return mean, std


def check_statistics(image: Any, white: float, conversion: Conversion) -> None:
    """Published statistics are often in a file's counts, and would flatten values from 0 to 1."""
    (low, high), dtype = conversion.range, np.dtype(image.dtype)
    span, scale = abs(high - low), "--range {:g} {:g}".format(*conversion.range)
    if span >= _COUNTS and max(conversion.std) < 1:
        raise GeometryError(
            f"--std {max(conversion.std):g} is for values from 0 to 1, and not for {scale}; "
            "leave out --range"
        )
    named = {"--mean": max(conversion.mean, key=abs), "--std": max(conversion.std)}
    option, value = max(named.items(), key=lambda pair: abs(pair[1]))
    if abs(value) <= _FAR * max(abs(low), abs(high), 1):
        return
    if conversion.stretches:
        peak = white
    elif dtype.kind == "f":  # its type does not say how far it goes
        peak = 0.0
        for block in blocks(image):
            peak = np.fmax(peak, np.fmax.reduce(abs(image[block]), axis=None))
            if peak > _FAR * white:
                return
    else:
        peak = np.iinfo(dtype).max if dtype.kind in "iu" else 1
    if peak and abs(value) > _FAR * (abs(low) + peak / white * span):
        raise GeometryError(
            f"{option} {value:g} lies far outside {scale}, the scale on which it is applied. For "
            f"statistics in the file's own counts give --white 1, or else give --range, as 0 255"
        )


def stretch_of(image: Any, mask: Any, conversion: Conversion) -> tuple[Array, Array]:
    """As NC11, of pictures or volumes. A channel that is flat, or has no data, is only shifted."""
    if conversion.percentiles:
        offset, top = percentiles(image, conversion.percentiles, mask)
        spread = top - offset
    else:
        offset, spread, _ = moments(image, mask)
    offset, spread = (each[..., None, None].astype(np.float32) for each in (offset, spread))
    return np.nan_to_num(offset), np.where(spread > 0, spread, np.float32(1))
