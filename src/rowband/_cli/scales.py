"""The scale of a picture that is written: levels like its input's, or the model's own values.

A first guess is made from the model and the options. If the values belie it, the file is made anew.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rowband._cli.conversion import Conversion
from rowband._cli.inputs import Feed
from rowband._cli.levels import DEPTHS, Levels, Rendering, depths_of
from rowband._io.arrays import Array, Box, Window, in_plane, nearest
from rowband._io.image import full_scale
from rowband._io.statistics import Moments, moments
from rowband._io.volumes import Depth
from rowband.machine.errors import GeometryError


class MisjudgedError(Exception):
    def __init__(self, path: str, is_picture: bool) -> None:
        self.path, self.is_picture = path, is_picture


@dataclasses.dataclass
class Scale:
    path: str
    kind: str  # the format
    feed: Feed
    conversion: Conversion
    rendering: Rendering
    channels: int  # of each image that the model gives
    region: Box | None  # of the input, if only that is used
    last_step: str | None
    is_picture: bool | None  # if an earlier attempt has shown it
    slices: Depth | None  # among the result's planes, if it is of volumes

    def __post_init__(self) -> None:
        rendering, source = self.rendering, self.feed.picture
        self.notes = list[str]()
        self._holds_floats = "float" in depths_of(self.kind, rendering)
        self._is_chosen = rendering.has_own_range or rendering.depth in ("8", "16")
        self.has_probabilities = self._has_probabilities()
        is_picture = self.is_picture
        if is_picture is None:
            is_picture = self._is_chosen or rendering.denormalise or not self._holds_floats
            is_other = self.has_probabilities or self.conversion.stretches
            is_other |= self._is_scan and not (self.conversion.white or rendering.keep_gray)
            is_picture = is_picture or (self._is_like_input and not is_other)
        self.keeps_values = not is_picture and not rendering.denormalise
        if rendering.denormalise:
            self.conversion.statistics(self.channels)
            if self.feed.stretch and self.channels != self.feed.shape[1]:
                raise GeometryError("--denormalise needs a result with the input's channels")
        if self.has_probabilities and is_picture and not (self._is_chosen or self._is_usual):
            raise self._refusal("holds probabilities", "--depth 8 for a picture of them")
        depth = DEPTHS["float"] if rendering.denormalise and not is_picture else self._depth()
        self.depth = DEPTHS["float"] if self.keeps_values else depth
        self.grays = rendering.keep_gray and is_picture and not self.has_probabilities
        self.grays &= self.channels - self.feed.takes_alpha == 3 and source is not None
        self.grays = self.grays and source is not None and source.looks_gray
        conversion, white = self.conversion, self._white(depth)
        if self.has_probabilities:
            conversion, white = Conversion(), full_scale(depth) or 1
            rendering = dataclasses.replace(rendering, range=conversion.range)
        self.keeps_units = white == self.feed.white and rendering.range == self.conversion.range
        self.keeps_units &= rendering.denormalise or not self.conversion.stretches
        self._levels = Levels(
            depth, white, self.grays, self.feed, conversion, rendering, self.slices
        )

    @property
    def _is_scan(self) -> bool:
        """Its values have no white, unless one is given."""
        return self.feed.picture is not None and self.feed.picture.metadata.is_scan

    @property
    def _is_measured(self) -> bool:
        said = self.feed.picture and self.feed.picture.metadata
        return bool(said and (said.georeference or said.stack))

    @property
    def _is_like_input(self) -> bool:
        """Whether it has the input's channels, or is a photograph in colour."""
        if self.feed.model_axes is None:
            return True
        given = self.feed.shape[1]
        is_colour = self.channels == 3 and given <= 4 and not self._is_measured
        return is_colour or self.channels in (given, given - self.feed.takes_alpha)

    @property
    def _is_usual(self) -> bool:
        """Whether 0 is black and 1 is white."""
        usual = (None, full_scale(np.dtype(self.feed.stored.dtype))) if self.feed.picture else ()
        is_full = not usual or self.conversion.white in usual
        return is_full and self.conversion.range == Conversion.range

    def _has_probabilities(self) -> bool:
        if self.rendering.has_own_range or self.rendering.denormalise:
            return False
        # Some models of photographs end in a sigmoid too.
        is_photo = self.channels >= 3 and self._is_like_input and not self._is_measured
        if self.last_step == "Sigmoid":
            return not (is_photo and self._is_usual)
        return self.last_step in ("Softmax", "--softmax", "--sigmoid")

    def _depth(self) -> np.dtype[Any]:
        """The input's, as far as the format has it."""
        source, name = self.feed.picture, self.rendering.depth
        if name is None:
            name = next((key for key in DEPTHS if source and DEPTHS[key] == source.dtype), "float")
            if name not in (depths := depths_of(self.kind, self.rendering)):
                name = depths[-1] if source else "8"
                if source:
                    note = f"{self.path} has {name} bits, but {self.feed.path} has {source.dtype}"
                    self.notes.append(note)
        return DEPTHS[name]

    def _white(self, depth: np.dtype[Any]) -> float:
        source, given = self.feed.picture, self.feed.white
        if depth.kind == "f":
            return 1 if source and source.dtype.kind == "u" and source.dtype.itemsize < 4 else given
        is_rescaled = self.conversion.stretches and not self.rendering.denormalise
        if self._is_scan and given == 1 and not (is_rescaled or self.rendering.has_own_range):
            return 1
        # 12 bits keep their values, but a fax's one bit is stretched.
        is_kept = self.conversion.white or given > 255 or (source and source.metadata.georeference)
        if self.rendering.has_own_range and given == 1:  # which would leave that range two levels
            is_kept = False
        return given if source and depth == source.dtype and is_kept else np.iinfo(depth).max

    def _refusal(self, fault: str, option: str) -> GeometryError:
        return GeometryError(
            f"the result {fault}, and {self.path} cannot hold floats; write .tif or .npy, or give "
            f"{option}"
        )

    def _reject(self) -> None:
        """Its values are those of no picture."""
        tally = self._levels.tally
        if self._holds_floats and not self._is_chosen:
            raise MisjudgedError(self.path, False)
        if tally.has_nan:
            raise GeometryError(
                f"the result has NaN, which {self.path} cannot hold as {self.depth}; write .npy, "
                "or a .tif with --depth float"
            )
        span = self._levels.spelled(tally.lowest, tally.highest)
        own = self.conversion
        is_normalised = own.stretches or (own.mean, own.std) != (Conversion.mean, Conversion.std)
        undoes = is_normalised and not self.rendering.denormalise
        raise self._refusal(
            f"has values from {span}, so it is no picture on the input's scale",
            "--denormalise or " * undoes + "--output-range BLACK WHITE for a picture of it",
        )

    def __call__(self, window: Window, values: Array, valid: Any) -> Array:
        tally = self._levels.tally
        if self.keeps_values:
            if self.is_picture is None and tally.may_be_whole and not self.has_probabilities:
                self._levels(window, values, valid)
            return values.astype(np.float32)
        samples = self._levels(window, values, valid)
        if self.depth.kind != "f" and (tally.has_nan or (tally.is_far_out and not self._is_chosen)):
            self._reject()
        return samples

    def _given(self) -> Moments:
        image, mask = self.feed.stored, self.feed.mask
        if box := self.region and in_plane(self.region):
            size = math.ceil(box[2]), math.ceil(box[3])
            image, mask = nearest(image, size, box), mask and nearest(mask, size, box)
        return moments(image, mask)

    def review(self) -> Iterator[str]:
        levels, tally, feed = self._levels, self._levels.tally, self.feed
        clips = self.depth.kind != "f" and tally.overshoots
        if self._is_chosen and clips:
            yield (
                f"the result spans {levels.spelled(tally.lowest, tally.highest)}, and {self.path} "
                f"clips it to {levels.spelled(0, tally.top)}"
            )
        if self._is_chosen or self.is_picture is not None or self.has_probabilities:
            return
        if self.keeps_values:
            if tally.is_copy and not feed.stretch:
                raise MisjudgedError(self.path, True)
            return
        is_compared = feed.stored is not None and not (self.rendering.denormalise or feed.stretch)
        said = self._given, feed.white, levels.gain, self._holds_floats
        if clips or (is_compared and tally.is_unlike(*said)):
            self._reject()
