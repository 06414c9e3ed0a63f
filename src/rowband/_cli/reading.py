"""Opening an input, whose kind is told from its content: an array, or a picture."""

import contextlib
import dataclasses
import os
import string
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rowband._cli import pillow_files, tiff_files
from rowband._cli.lazy import arranged, in_file, in_zarr, tiled
from rowband._cli.picture import Picture
from rowband.machine.errors import FormatError, GeometryError, RowbandError, import_extra

_NPY_MAGIC = b"\x93NUMPY"
_EXPLAINED = {
    b"PK\x03\x04": "a zip archive, such as .npz; save each array as .npy",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with 'git lfs pull'",
}


@contextlib.contextmanager
def _decoding(path: str) -> Iterator[None]:
    """Decoders report damage with exceptions of many kinds, none of which names the file."""
    try:
        yield
    except (RowbandError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise FormatError(f"{path} is damaged or truncated: {error}") from error


def is_zarr_array(path: str) -> bool:
    zarr = import_extra("zarr", "zarr", f"opening {path}")
    try:
        zarr.open_array(path, mode="r")
    except (ValueError, KeyError, FileNotFoundError):
        return False
    return True


def _open_zarr(path: str) -> Any:
    if not any(os.path.exists(os.path.join(path, n)) for n in ("zarr.json", ".zarray", ".zgroup")):
        raise FormatError(f"{path} is a folder, and not a zarr array; name a file")
    # Absolute, since a cluster's workers have their own working folders.
    opened = import_extra("zarr", "zarr", f"reading {path}").open(os.path.abspath(path), mode="r")
    if not hasattr(opened, "shape"):
        raise FormatError(
            f"{path} is a zarr group with {sorted(opened.keys())}; name one array, as {path}/NAME"
        )
    return in_zarr(opened, path)


def _open_npy(path: str, file: IO[bytes]) -> Any:
    first = np.lib.format.read_magic(file) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = header(file)
    if dtype.kind in "fiub":
        end = file.tell() + dtype.itemsize * int(np.prod(shape, dtype=object))
        if (size := os.fstat(file.fileno()).st_size) < end:
            raise FormatError(f"{path} is truncated: it has {size:,} bytes of {end:,}")
    if not fortran_order:
        return in_file(file, file.tell(), shape, dtype)
    axes = string.printable[: len(shape)]
    return arranged(in_file(file, file.tell(), shape[::-1], dtype), axes[::-1], axes)


def _stack(pages: list[Picture], path: str, page: str) -> Picture:
    first = pages[0]
    forms = {(p.pixels.shape, p.pixels.dtype, p.white, p.has_alpha) for p in pages}
    if len(forms) > 1:
        raise GeometryError(f"the pages of {path} differ in size or type; choose one with --page N")
    if page == "channels" and first.pixels.shape[1] > 1:
        raise GeometryError(f"--page channels needs gray pages, which {path} does not have")
    axis, shape = int(page == "channels"), list(first.pixels.shape)
    shape[axis] = len(pages)
    pixels = tiled(shape, first.pixels.dtype, first.pixels.shape, lambda at: pages[at[axis]].pixels)
    return dataclasses.replace(first, pixels=pixels)


def _chosen(
    path: str, count: int, read: Callable[[int], Picture], page: int | str | None
) -> Picture:
    if isinstance(page, str):
        return _stack([read(index) for index in range(count)], path, page)
    if page is None and count > 1:
        raise GeometryError(
            f"{path} has {count} pages; choose one with --page N, run each with --page all, or "
            "take them as one image with --page channels"
        )
    if page is not None and page > count:
        raise GeometryError(f"--page {page}, but {path} has {count}")
    return read((page or 1) - 1)


def open_input(path: str, page: int | str | None, files: contextlib.ExitStack) -> Any:
    """A Picture, or an array that is read by slices. `files` closes what must stay open."""
    if os.path.isdir(path):
        with _decoding(path):
            return _checked(_open_zarr(path), path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise FormatError(f"{path} is a pipe or a device; inputs are read out of order, so save it")
    file = files.enter_context(open(path, "rb"))  # noqa: SIM115
    start = os.pread(file.fileno(), 64, 0)
    for magic, explanation in _EXPLAINED.items():
        if start.startswith(magic):
            raise FormatError(f"{path} is {explanation}")
    if not start:
        raise FormatError(f"{path} is empty")
    with _decoding(path):
        if start.startswith(_NPY_MAGIC):
            return _checked(_open_npy(path, file), path)
        if not start.startswith(tiff_files.MAGIC):
            count = pillow_files.count_pages(path)
            return _chosen(path, count, lambda index: pillow_files.read_page(path, index), page)
        with tiff_files.opened(path) as tiff:
            pages = tiff_files.list_pages(tiff, path)
            return _chosen(
                path, len(pages), lambda index: tiff_files.read_page(pages[index], file, path), page
            )


def _checked(array: Any, path: str) -> Any:
    if np.dtype(array.dtype).kind not in "fiub":
        raise FormatError(f"{path} has dtype {array.dtype}; it must hold real numbers")
    return array
