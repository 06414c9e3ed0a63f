"""Arrays that are read and written by slices."""

from typing import Any

import numpy as np


def computed(values: Any) -> Any:
    """A lazy array's values. NumPy cannot convert those of Dask's query planning by itself."""
    return values.compute() if hasattr(values, "__dask_graph__") else values


def chunks_of(array: Any, writes: bool) -> tuple[int, ...] | None:
    """The shape that a store decodes or encodes whole. zarr writes by shards, if it has them."""
    chunks = (writes and getattr(array, "shards", None)) or getattr(array, "chunks", None)
    if not isinstance(chunks, tuple | list) or len(chunks) != len(array.shape):
        return None
    regular = all(isinstance(side, int | np.integer) and side > 0 for side in chunks)
    return tuple(map(int, chunks)) if regular else None
