"""Layers that stand between a file's values and a network's."""

import numpy as np
from numpy.typing import ArrayLike

from rowband._calls.arguments import real
from rowband._calls.arrays import per_channel
from rowband._graph import images
from rowband._graph.values import Value
from rowband._layers.layer import Layer
from rowband.machine.errors import GeometryError


class Normalize(Layer):
    """(x - mean) / std, as torchvision's. Each is a number, or a value for each channel."""

    _kind = "normalize"

    def __init__(self, mean: ArrayLike, std: ArrayLike, *, name: str | None = None) -> None:
        label = self._label(name)
        shift, spread = per_channel(mean, f"{label}: mean"), per_channel(std, f"{label}: std")
        if not (np.isfinite(shift).all() and np.isfinite(spread).all() and spread.all()):
            raise GeometryError(f"{label}: mean and std must be finite, and std must not be 0")
        if len(lengths := {shift.size, spread.size} - {1}) > 1:
            raise GeometryError(f"{label}: mean and std differ in length: {sorted(lengths)}")

        def build(x: Value) -> Value:
            x = images.scaled("", x, 1.0, -shift, False)
            if spread.size > 1:
                return images.scaled("", x, 1 / spread.astype(float), -0.0, False)
            # A true division, so that white becomes exactly 1.
            return x if spread == 1 else images.activated("", x, "quotient", slope=spread.item())

        self._compose(build, name, mean=shift, std=spread)


class GreaterThan(Layer):
    """A mask: 1 where x is over the threshold, and 0 elsewhere. NaN stays NaN."""

    _kind = "greater_than"

    def __init__(self, threshold: float, *, name: str | None = None) -> None:
        threshold = real(threshold, f"{self._label(name)}: threshold")
        if not abs(threshold) <= float(np.finfo(np.float32).max):
            raise GeometryError(f"{self._label(name)}: threshold={threshold} must be finite")
        bound = float(np.float32(threshold))

        def build(x: Value) -> Value:
            # The clip keeps the subtraction out of earlier arithmetic, which would round otherwise.
            excess = images.scaled("", images.activated("", x, "clip", low=bound), 1, -bound, False)
            return images.activated("", images.activated("", excess, "clip", high=1.0), "ceil")

        self._compose(build, name, threshold=threshold)
