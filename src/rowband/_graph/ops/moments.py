"""The mean and the variance of a large image, in one pass over it.

That pass leaves the mean and the variance of each cell. The variance about any centre is then the
cells' own, plus that of their means, so no sum of squares has to cancel.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from rowband._graph import images
from rowband._graph.axes import C, H
from rowband._graph.ops.elementwise import activate, add, multiply, subtract
from rowband._graph.ops.movement import Span, sliced
from rowband._graph.values import CONSTANT, FLOAT32, Array, Value, constant
from rowband.planner.ops.pooling import MEAN_CELLS, Moments, Total
from rowband.planner.sizes import Symbol, derived


def _fullness(extent: int, cell: int, axis: int, rank: int) -> Array:
    shares = np.minimum(extent - np.arange(0, extent, cell), cell) / cell
    return shares.astype(FLOAT32).reshape([-1 if i == axis else 1 for i in range(rank)])


def moments(x: Value, pooled: Callable[[Value], Value]) -> tuple[Value, Value]:
    """Of each channel of an image. `pooled` may average a statistic over some channels."""
    cell = MEAN_CELLS[x.rank - H]
    cells, channels = images.applied(Moments(cell), x), x.shape[C]
    factor = derived(operator.truediv, math.prod(cell), math.prod(x.shape[H:]))

    def mean_of(values: Value) -> Value:
        for axis, side in enumerate(cell, H):
            shares = derived(_fullness, x.shape[axis], side, axis, x.rank)
            shape = tuple(size if i == axis else 1 for i, size in enumerate(cells.shape))
            varying = Value(CONSTANT, (), shape, FLOAT32, formula=shares)
            values = multiply(values, varying if isinstance(shares, Symbol) else constant(shares))
        return pooled(images.applied(Total(factor), values))

    means, variances = (sliced(cells, {C: Span(first, channels)}) for first in (0, channels))
    mean = mean_of(means)
    return mean, mean_of(add(variances, activate(subtract(means, mean), "square")))
