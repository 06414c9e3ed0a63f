"""Dask arrays in and out. Scheduling, transport and retries are all Dask's."""

import sys
from collections.abc import Iterable
from typing import Any

# Under query planning these hold different classes, and Dask hands out arrays of both.
_HOMES = ("dask.array", "dask.array.core")


def is_dask(value: Any) -> bool:
    """Imports nothing: whoever holds a Dask array has imported Dask."""
    return any(isinstance(value, getattr(sys.modules.get(name), "Array", ())) for name in _HOMES)


def holds_dask(values: Iterable[Any]) -> bool:
    return any(map(is_dask, values))
