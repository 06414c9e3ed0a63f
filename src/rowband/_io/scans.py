"""Reading NIfTI and MGH. nibabel knows their headers, and the voxels follow as a plain array."""

import functools
import gzip
import logging
import math
import threading
from typing import IO, Any

import numpy as np

from rowband._io.arrays import Array, Lazy, Window, arranged, extents, per_pixel
from rowband._io.choice import Choice, pick
from rowband._io.image import Raster
from rowband._io.metadata import SCAN_AXES, Metadata, Stack
from rowband._io.raw import check_length, in_file
from rowband._io.scan_headers import is_mgh, spacing_in
from rowband._io.spools import Spooler
from rowband._io.volumes import Depth, as_volumes, copy_turned, from_planes
from rowband.machine.errors import FormatError, UnsupportedError, import_extra

_GZIP = b"\x1f\x8b"
# By the version: the header's length, which it begins with, and where its magic lies.
_NIFTI = {1: (348, slice(344, 348)), 2: (540, slice(4, 8))}
_MGH_SUFFIXES = ".mgh", ".mgz", ".mgh.gz"


def _header(stream: Any, path: str) -> Any:
    """None if the file is of another format."""
    start = stream.read(_NIFTI[2][0])
    # All that marks an MGH file is its version, 1.
    if path.lower().endswith(_MGH_SUFFIXES) and start[:4] == (1).to_bytes(4):
        stream.seek(0)
        mgh = import_extra("nibabel.freesurfer.mghformat", "nibabel", f"reading {path}")
        return mgh.MGHHeader.from_fileobj(stream)
    for version, (length, magic) in _NIFTI.items():
        if length not in (int.from_bytes(start[:4], "big"), int.from_bytes(start[:4], "little")):
            continue
        if start[magic] == b"ni%d\0" % version:
            raise UnsupportedError(f"{path} is the header of a NIfTI pair; convert it to .nii")
        if start[magic] == b"n+%d\0" % version:
            nibabel = import_extra("nibabel", "nibabel", f"reading {path}")
            header = getattr(nibabel, f"Nifti{version}Header")(start[:length], check=False)
            # It would print what it mends, such as a voxel size of 0.
            header.check_fix(logging.Logger("nibabel", logging.CRITICAL))
            return header
    return None


def _unzipped(stream: Any, offset: int, form: Lazy, path: str) -> Lazy:
    """Planes that are to be read in order."""
    end = offset + math.prod(form.shape) * form.dtype.itemsize

    def read(window: Window) -> Array:
        first = int(np.ravel_multi_index([span.start for span in window], form.shape))
        size_bytes = math.prod(extents(window)) * form.dtype.itemsize
        stream.seek(offset + first * form.dtype.itemsize)
        if len(data := stream.read(size_bytes)) < size_bytes:
            raise FormatError(f"{path} is truncated: it holds {stream.tell():,} bytes of {end:,}")
        while stream.tell() >= end and stream.read(1 << 20):  # the checksum comes last
            pass
        return np.frombuffer(data, form.dtype).reshape(extents(window))

    return Lazy(form.shape, form.dtype, read)


def _turned(planes: Any, depth: int, axes: str, spooler: Spooler) -> Lazy:
    """The planes of the same volumes with their sides in another order. They are copied once."""
    source = from_planes(planes, "NDHW", Depth(depth))
    count, slices, *sides = arranged(source, f"N{SCAN_AXES}", f"N{axes}").shape
    room, lock = spooler.room((count * slices, 1, *sides), planes.dtype, True), threading.Lock()

    @functools.cache
    def fill() -> None:
        copy_turned(source, SCAN_AXES, from_planes(room, "NDHW", Depth(slices)), axes)

    def read(window: Window) -> Array:
        with lock:
            fill()
        return np.array(room[window])

    return Lazy(room.shape, room.dtype, read)


def _scaled(pixels: Any, header: Any) -> Lazy:
    """In this machine's byte order. A slope or an intercept makes floats."""
    (slope, intercept), dtype = header.get_slope_inter(), pixels.dtype.newbyteorder("=")
    if slope is None or (slope, intercept) == (1, 0) or dtype.kind not in "fiu":
        return per_pixel(pixels, pixels.shape[1], dtype, lambda values: values)
    dtype = np.result_type(dtype, np.float32)
    return per_pixel(pixels, pixels.shape[1], dtype, lambda v: v * np.float64(slope) + intercept)


def open_scan(file: IO[bytes], choice: Choice, spooler: Spooler) -> Raster | None:
    """None if the file is of another format."""
    path, axes = spooler.path, choice.voxel_order or SCAN_AXES
    file.seek(0)
    is_zipped = file.read(len(_GZIP)) == _GZIP
    file.seek(0)
    stream = spooler.files.enter_context(gzip.GzipFile(fileobj=file)) if is_zipped else file
    if (header := _header(stream, path)) is None:
        return None
    choice.pick_series([header], path)
    pick([header], choice.level, "level", path)
    shape = tuple(map(int, header.get_data_shape()))
    if min(shape, default=0) < 1:
        raise FormatError(f"{path} is damaged: its header gives the shape {shape}")
    width, height, depth, times, channels, *others = *shape, 1, 1, 1, 1
    if math.prod(others) > 1:
        raise UnsupportedError(
            f"{path} has shape {shape}; only x, y, z, time and channels are read"
        )
    offset = max(header.get_data_offset(), 0 if is_mgh(header) else header.single_vox_offset)
    form = Lazy((channels * times * depth, 1, height, width), header.get_data_dtype())
    if is_zipped:
        planes = spooler.spooled(_unzipped(stream, offset, form, path))
    else:
        check_length(file, offset + math.prod(form.shape) * form.dtype.itemsize)
        planes = in_file(file, offset, form.shape, form.dtype)
    planes = planes if axes == SCAN_AXES else _turned(planes, depth, axes, spooler)
    if choice.page == "channels" and times > channels == 1:
        times, channels, choice = 1, times, choice._replace(page=None)
    count = planes.shape[0] // channels
    pixels = arranged(as_volumes(planes, Depth(count)), "C_NHW", "NCHW")
    sizes = {axis: n for axis, n in {"T": times, "Z": count // times}.items() if n > 1}
    order = "T" * (times > 1) + "C" * (channels > 1) + "Z" * ("Z" in sizes) + "YX"
    stack = Stack(order, sizes, spacing_in(header, axes, path), header=header, voxel_order=axes)
    metadata = Metadata(white=1, compressed=is_zipped, stack=stack)
    return choice.pick_planes(Raster(_scaled(pixels, header), metadata), path)
