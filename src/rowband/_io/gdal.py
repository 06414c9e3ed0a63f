"""GDAL through rasterio, set up to hold few blocks, and its datasets as arrays."""

import contextlib
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rowband._io.arrays import Array, Lazy, Window, extents
from rowband.machine.errors import import_extra
from rowband.machine.system import system

# GDAL's cache is 5% of the machine's memory by default, and windows come in whole blocks anyway.
_CACHE_BYTES = 4 << 20

# The settings are the whole process's, and a dataset serves one thread at a time.
_LOCK = threading.RLock()
system.at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


@contextlib.contextmanager
def gdal(cache_bytes: int = _CACHE_BYTES) -> Iterator[Any]:
    """Gives rasterio. Within a user's own environment, it would not restore the cache's size."""
    rasterio = import_extra("rasterio", "rasterio", "a map")
    with _LOCK:
        before = rasterio.env.get_gdal_config("GDAL_CACHEMAX")
        try:
            with rasterio.Env(GDAL_CACHEMAX=cache_bytes, GDAL_TIFF_INTERNAL_MASK=True):
                yield rasterio
        finally:
            rasterio.env.set_gdal_config("GDAL_CACHEMAX", before)


@contextlib.contextmanager
def quiet_gdal() -> Iterator[Any]:
    """As `gdal`, without rasterio's warnings of no place, and of no-data beside an alpha."""
    with gdal() as rasterio, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        warnings.simplefilter("ignore", rasterio.errors.NodataShadowWarning)
        yield rasterio


@contextlib.contextmanager
def open_dataset(name: str, mode: str = "r", **options: Any) -> Iterator[Any]:
    """A path must be absolute, or it could be taken for an address. Reading takes many drivers."""
    with quiet_gdal() as rasterio:
        if mode == "r":
            dataset = rasterio.io.DatasetReader(name, **options)
        else:
            dataset = rasterio.open(name, mode, **options)
    try:
        yield dataset
    finally:
        # An image that was left open ends as Python does, when nothing can be imported.
        with _LOCK if mode == "r" else gdal():
            dataset.close()


def _span(window: Window) -> dict[str, Any]:
    bands = list(range(window[1].start + 1, window[1].stop + 1))
    return {"indexes": bands, "window": tuple((s.start, s.stop) for s in window[2:])}


def _chunks(dataset: Any, count: int, block: Sequence[int] | None) -> tuple[int, ...]:
    return 1, count, *map(min, block or dataset.block_shapes[0], dataset.shape)


def pixels_of(dataset: Any, block: Sequence[int] | None = None) -> Lazy:
    """As NCHW. `block` is the rows and columns that are decoded together, if not the dataset's."""
    types = {name.removesuffix("_int16") for name in dataset.dtypes}  # NumPy has no such complex
    dtype, chunks = np.result_type(*types), _chunks(dataset, dataset.count, block)
    # Other drivers than the TIFF's decode a block anew for each band that has left the cache.
    block_bytes = 0 if dataset.driver == "GTiff" else math.prod(chunks) * dtype.itemsize
    cache_bytes = max(_CACHE_BYTES, block_bytes * 9 // 8)

    def read(window: Window) -> Array:
        span = _span(window)
        with gdal(cache_bytes):
            if len(types) == 1:
                return np.asarray(dataset.read(**span)[None])
            values = np.empty(extents(window), dtype)
            for plane, band in zip(values[0], span["indexes"], strict=True):
                plane[...] = dataset.read(band, window=span["window"])
            return values

    def write(window: Window, values: Array) -> None:
        with gdal():
            dataset.write(values[0], **_span(window))

    shape = 1, dataset.count, *dataset.shape
    return Lazy(shape, dtype, read, write, chunks)


def masks_of(dataset: Any, count: int, block: Sequence[int] | None = None) -> Lazy:
    """Of the first bands, as NCHW: true where GDAL sees data."""

    with gdal():
        is_shadowed = dataset.colorinterp[-1].name == "alpha"

    def read(window: Window) -> Array:
        # Filters are the whole process's, so they are left alone where rasterio has no warning.
        with quiet_gdal() if is_shadowed else gdal():
            return np.asarray(dataset.read_masks(**_span(window))[None] > 0)

    return Lazy((1, count, *dataset.shape), bool, read, chunks=_chunks(dataset, count, block))
