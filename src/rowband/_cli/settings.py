"""The options of `rowband run`, sorted by what they act on and checked against one another."""

import argparse
from typing import NamedTuple

from rowband._cli.conversion import Conversion
from rowband._cli.failures import UsageError
from rowband._cli.levels import Rendering
from rowband._io.zarrs import CHUNK_SIDE


class Finishing(NamedTuple):
    """The steps after the models, in their order."""

    scale: float | None
    activation: str | None  # "softmax" or "sigmoid"
    keeps_scores: bool
    labels: bool
    threshold: float | None
    region: tuple[int, ...] | None

    @property
    def decides(self) -> bool:
        return self.labels or self.threshold is not None


class Settings(NamedTuple):
    conversion: Conversion
    finishing: Finishing
    rendering: Rendering


def _conversion(options: argparse.Namespace) -> Conversion:
    return Conversion(
        tuple(options.range),
        options.white,
        options.mean,
        options.std,
        options.bgr,
        options.gray,
        options.channels_last,
        options.percentiles,
        options.zscore,
        options.clip and tuple(options.clip),
    )


def _rendering(options: argparse.Namespace) -> Rendering:
    keys = "quality", "compression", "tile", "overviews"
    encoding = {key: getattr(options, key) for key in keys}
    if options.workers or options.scheduler:
        encoding["tile"] = options.tile or CHUNK_SIDE
    return Rendering(
        tuple(options.output_range or options.range),
        options.output_range is not None,
        options.denormalise,
        options.depth,
        options.drop_alpha,
        options.keep_gray,
        encoding,
    )


def settings_of(options: argparse.Namespace) -> Settings:
    for name, pair in ("--range", options.range), ("--output-range", options.output_range):
        if pair and pair[0] == pair[1]:
            raise UsageError(f"{name} {pair[0]:g} {pair[1]:g}: black and white must differ")
    if options.clip and options.clip[0] >= options.clip[1]:
        raise UsageError("--clip {:g} {:g}: the lower bound comes first".format(*options.clip))
    if (options.tile or 0) % 16:
        raise UsageError(f"--tile {options.tile} must be a multiple of 16, or 0 for strips")
    finishing = Finishing(
        options.scale,
        options.activation,
        options.scores is not None,
        options.labels,
        options.threshold,
        options.region,
    )
    if finishing.keeps_scores and not finishing.decides:
        raise UsageError("--scores goes with --labels or --threshold; else -o has the scores")
    if finishing.activation and not 0 <= (finishing.threshold or 0) < 1:
        raise UsageError(
            f"--{finishing.activation} gives values from 0 to 1, and --threshold "
            f"{finishing.threshold:g} does not divide those"
        )
    return Settings(_conversion(options), finishing, _rendering(options))
