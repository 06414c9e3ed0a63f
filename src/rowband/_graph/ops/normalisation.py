"""Normalisations of an image, in operators that stay on bands."""

import numpy as np

from rowband._graph.filters import FAR_MEAN
from rowband._graph.ops.movement import Reshape, reshape
from rowband._graph.ops.reductions import standardise_image
from rowband._graph.ops.windows import convolved
from rowband._graph.values import FLOAT32, Array, Value
from rowband.planner.geometry import Window


def is_far(mean: Array, variance: Array) -> bool:
    """Whether a mean would cost digits if it were scaled, and not subtracted first."""
    return bool((np.square(mean, dtype=float) > FAR_MEAN**2 * variance).any())


def standardise_groups(x: Value, groups: int, epsilon: float) -> Value:
    """A group's mean is that of its channels' means."""
    channels = int(x.shape[1])
    size = channels // groups
    axes = max(x.rank - 2, 2)
    averaging = np.full((channels, size, *(1,) * axes), 1 / size, FLOAT32)

    def pooled(statistic: Value) -> Value:
        return convolved(statistic, averaging, (Window(),) * axes)

    return standardise_image(x, epsilon, pooled)[0]


def standardise_instances(x: Value, epsilon: float) -> Value:
    """Over all but the first two axes. Exporters spell a group norm so, on a reshaped image."""
    image = x.inputs[0] if isinstance(x.op, Reshape) and x.rank == 3 else x
    is_image = image is not x and image.rank in (4, 5) and x.dtype == FLOAT32 and not x.is_empty
    if is_image and image.shape[0] == x.shape[0] and not image.shape[1] % int(x.shape[1]):
        return reshape(standardise_groups(image, int(x.shape[1]), epsilon), x.shape)
    return standardise_image(x, epsilon)[0]
