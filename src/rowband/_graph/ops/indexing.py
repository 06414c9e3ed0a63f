"""Looking values up by their places, and assigning them."""

from typing import Any

import numpy as np

from rowband._graph.ops.movement import Span, reshape, sliced, take
from rowband._graph.values import INT64, Value, computed_by, known
from rowband.machine.errors import GeometryError

SCATTERS = {"none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def gather(x: Value, indices: Value, axis: int) -> Value:
    axis = x.axis(axis)
    size, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if not indices.is_fixed:
        return computed_by("gather", lambda x, i: x.take(i, axis), (x, indices), shape, x.dtype)
    places = known(indices).ravel().astype(INT64)
    low, high = (int(places.min()), int(places.max())) if places.size else (0, -1)
    if low < -size or high >= size:
        place = low if low < -size else high
        raise GeometryError(f"index {place} is outside axis {axis} of {x.shape}")
    if places.size == 1:
        return reshape(sliced(x, {axis: Span(low + size * (low < 0), 1)}), shape)
    return reshape(take(x, places % int(size) if low < 0 else places, axis), shape)


def scatter(x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    """As ONNX's ScatterND."""

    def function(x: Any, indices: Any, updates: Any) -> Any:
        y, key = np.array(x), tuple(np.moveaxis(indices, -1, 0))
        if reduction == "mean":
            totals, counts = x.astype(np.longdouble), np.ones(x.shape, INT64)
            np.add.at(totals, key, updates)
            np.add.at(counts, key, 1)
            y[...] = totals / counts if x.dtype.kind == "f" else totals // counts
        elif (combine := SCATTERS[reduction]) is None:
            y[key] = updates
        else:
            combine.at(y, key, updates)
        return y

    extra = 40 * x.size * (reduction == "mean")
    return computed_by(
        "scatter", function, (x, indices, updates), x.shape, x.dtype, extra_bytes=extra
    )
