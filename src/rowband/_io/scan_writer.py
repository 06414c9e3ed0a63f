"""Writing NIfTI and MGH. The voxels are stored in any order, and are compressed at the end."""

import contextlib
import gzip
import math
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from rowband._io.arrays import Lazy, arranged_shape, stacked
from rowband._io.image import DEFLATE_LEVEL, Encoding
from rowband._io.metadata import SCAN_AXES, Stack
from rowband._io.raw import in_file, reserve
from rowband._io.scan_headers import new_header
from rowband._io.staging import Staged
from rowband._io.volumes import copy_turned
from rowband.machine.errors import GeometryError


def _is_zipped(path: str) -> bool:
    return path.lower().endswith((".gz", ".mgz"))


def spools_of(path: str, stack: Stack | None) -> int:
    """Through how many copies of its voxels a file is written."""
    return _is_zipped(path) + (stack is not None and stack.voxel_order != SCAN_AXES)


def check_encoding(path: str, compression: str | None, tile: int | None) -> None:
    if compression is not None or tile:
        raise GeometryError(f"{path} has no tiles, and its suffix says whether it is compressed")


@contextlib.contextmanager
def create_scan(
    staged: Staged, kind: str, form: Lazy, stack: Stack, encoding: Encoding
) -> Iterator[Lazy]:
    """All the axes of planes but the depth count as time."""
    check_encoding(staged.path, encoding.compression, encoding.tile)
    (count, channels, height, width), order = form.shape, stack.voxel_order
    times = {axis: size for axis, size in stack.planes.items() if axis != stack.depth_axis}
    frames = math.prod(times.values())
    sides = count // frames, height, width
    shape = *arranged_shape(sides, order, "xyz"), frames, channels
    header = new_header(staged.path, kind, shape, form.dtype, stack)
    dtype, offset = np.dtype(header.get_data_dtype()), header.get_data_offset()
    size_bytes = math.prod(shape) * dtype.itemsize
    with contextlib.ExitStack() as files:

        def spool() -> IO[bytes]:
            return files.enter_context(tempfile.TemporaryFile(dir=staged.folder))

        file = spool() if _is_zipped(staged.path) else staged.unnamed()
        reserve(file, offset + size_bytes)
        for write in (
            (header.writehdr_to, header.writeftr_to) if kind == "MGH" else [header.write_to]
        ):
            write(file)
        file.flush()
        filled = file if order == SCAN_AXES else spool()
        if filled is not file:
            reserve(filled, offset + size_bytes)
        voxels = in_file(filled, offset, (channels, *times.values(), *sides), dtype)
        axes = "C" + "".join(times) + (stack.depth_axis or "Z") + "YX"
        planes = stacked(voxels, axes, stack.plane_axes or None)
        yield Lazy(
            form.shape, form.dtype, lambda at: planes[at].astype(form.dtype), planes.__setitem__
        )
        if filled is not file:
            source = in_file(filled, offset, (channels * frames, *sides), dtype)
            target = in_file(file, offset, (channels * frames, *shape[2::-1]), dtype)
            copy_turned(source, order, target, SCAN_AXES)
        if _is_zipped(staged.path):
            file.seek(0)
            with gzip.GzipFile("", "wb", DEFLATE_LEVEL, staged.unnamed(), mtime=0) as zipped:
                shutil.copyfileobj(file, zipped)
