"""Dask arrays in and out. Scheduling, transport and retries are all Dask's."""

import sys
from collections.abc import Iterable
from typing import Any


def is_dask(value: Any) -> bool:
    """Imports nothing: whoever holds a Dask array has imported Dask."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def holds_dask(values: Iterable[Any]) -> bool:
    return any(map(is_dask, values))
