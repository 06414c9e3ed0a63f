"""Pixels in an unnamed file, between a codec that goes from top to bottom and windows in any order.

The codec has a thread of its own, so it works while a network computes.
"""

import contextlib
import math
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import IO, Any

import numpy as np

from rowband._io.arrays import (
    Array,
    Lazy,
    Window,
    arranged,
    arranged_shape,
    blocks,
    cells,
    chunks_of,
    extents,
    within,
)
from rowband._io.image import SMALL_BYTES, check_held, decoding
from rowband._io.raw import in_file, reserve
from rowband.engine.scratch import free_bytes
from rowband.machine.errors import CapacityError
from rowband.machine.sizes import format_bytes

_LARGEST_CHUNK_BYTES = 4 << 20


def _interleaved(file: IO[bytes], offset: int, shape: Sequence[int], dtype: Any) -> Any:
    stored = in_file(file, offset, arranged_shape(shape, "NCHW", "NHWC"), dtype)
    return arranged(stored, "NHWC", "NCHW")


def _rows_to_end(window: Window, height: int) -> int:
    """Rows count on through the images of a batch."""
    return int((window[0].stop - 1) * height + window[2].stop)


class _Progress:
    """How many rows are ready."""

    def __init__(self) -> None:
        self.rows, self.stopped, self._changed = 0, False, threading.Condition()

    def reach(self, rows: int) -> None:
        with self._changed:
            self.rows = rows
            self._changed.notify_all()

    def stop(self, *_: object) -> None:
        self.stopped = True
        self.reach(self.rows)

    def wait(self, rows: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.rows >= rows or self.stopped)
            return self.rows >= rows


class Spooler:
    """Makes the spools of one opened file. `files` stops their threads and closes them.

    `sources` collects the paths of all that is read for it.
    """

    def __init__(self, path: str, folder: str | None, files: contextlib.ExitStack) -> None:
        self.path, self.folder, self.files = path, folder, files
        self.sources = [path]

    def room(self, shape: Sequence[int], dtype: np.dtype[Any], is_filled: bool) -> Any:
        """An NCHW array to fill: in memory if it is small."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes <= SMALL_BYTES:
            return arranged(np.empty(arranged_shape(shape, "NCHW", "NHWC"), dtype), "NHWC", "NCHW")
        folder = self.folder or tempfile.gettempdir()
        if is_filled and size_bytes > (free := free_bytes(folder)):
            raise CapacityError(
                f"{self.path}, of {shape[3]}x{shape[2]} pixels, is streamed through "
                f"{format_bytes(size_bytes)} of disk, but {folder} has {format_bytes(free)} free"
            )
        file = self.files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        return _interleaved(file, 0, shape, dtype)

    def kept(self, image: Any) -> Lazy:
        """An NCHW image of which each part is read once, when it is first needed."""
        stored, lock = self.room(image.shape, np.dtype(image.dtype), False), threading.Lock()
        done: set[tuple[int, ...]] = set()

        def read(window: Window) -> Array:
            with lock, decoding(self.path):
                for cell in cells(image, window):
                    if (corner := tuple(span.start for span in cell)) not in done:
                        values = image[cell]
                        for block in blocks(stored, cell):  # a cell may be one large chunk
                            stored[block] = values[within(block, cell)]
                        done.add(corner)
            return np.array(stored[window])

        return Lazy(image.shape, image.dtype, read)

    def in_small_chunks(self, image: Any, count: int = 1) -> Any:
        """Under a low limit, every region would decode a large strip anew.

        `count` is how many such images are read side by side.
        """
        chunk_bytes = math.prod(chunks_of(image)) * image.dtype.itemsize
        if count * chunk_bytes <= _LARGEST_CHUNK_BYTES:
            return image
        if chunk_bytes > SMALL_BYTES:
            check_held(f"a strip or tile of {self.path}", 2 * chunk_bytes)
        return self.kept(image)

    def spooled(self, image: Any) -> Lazy:
        """An NCHW image that is read once, from top to bottom, however its spool is read."""
        stored, progress = self.room(image.shape, np.dtype(image.dtype), True), _Progress()
        thread, jobs = ThreadPoolExecutor(1, "rowband-decode"), list[Future[None]]()
        self.files.callback(thread.shutdown)
        self.files.callback(progress.stop)
        starting = threading.Lock()

        def decode() -> None:
            with decoding(self.path):
                for block in blocks(image):
                    if progress.stopped:
                        break
                    stored[block] = image[block]
                    if block[3].stop == image.shape[3]:
                        progress.reach(_rows_to_end(block, image.shape[2]))

        def read(window: Window) -> Array:
            with starting:
                if not jobs and not progress.stopped:
                    jobs.append(thread.submit(decode))
                    jobs[0].add_done_callback(progress.stop)
            if not progress.wait(_rows_to_end(window, image.shape[2])):
                for job in jobs:
                    job.result()
                raise ValueError(f"{self.path} is closed")
            return np.array(stored[window])

        return Lazy(image.shape, image.dtype, read)


class Rows:
    """What an encoder is given: the spool's file, its pixels, and a way to wait for them."""

    def __init__(self, file: IO[bytes], offset: int, pixels: Any) -> None:
        self.file, self.offset, self.pixels, self.progress = file, offset, pixels, _Progress()

    def wait(self, rows: int) -> bool:
        """False if the encoding is abandoned."""
        return self.progress.wait(rows) and not self.progress.stopped

    def read(self, window: Window) -> Array:
        if not self.wait(_rows_to_end(window, self.pixels.shape[2])):
            raise CancelledError
        return np.asarray(self.pixels[window])


@contextlib.contextmanager
def encoded(
    folder: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    encode: Callable[[Rows], None],
    write_header: Callable[[IO[bytes]], int] = lambda file: 0,
) -> Iterator[Lazy]:
    """An NCHW image whose rows are encoded as they are completed.

    If a row is written again after that, the encoding is abandoned, and done anew at the end.
    """
    images, channels, height, width = shape
    size_bytes = math.prod(shape) * dtype.itemsize
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        offset = write_header(file)
        reserve(file, offset + size_bytes)
        pixels = _interleaved(file, offset, shape, dtype)
        rows, missing = Rows(file, offset, pixels), np.full((images, height), channels * width)
        thread = stack.enter_context(ThreadPoolExecutor(1, "rowband-encode"))
        stack.callback(lambda: rows.progress.stop())
        job = thread.submit(encode, rows)

        def write(window: Window, values: Array) -> None:
            progress = rows.progress
            if window[0].start * height + window[2].start < progress.rows:
                progress.stop()
            if job.done() and not progress.stopped:
                job.result()
            for block in blocks(values):
                sides = zip(window, block, strict=True)
                pixels[tuple(slice(w.start + b.start, w.start + b.stop) for w, b in sides)] = (
                    values[block]
                )
            missing[window[0], window[2]] -= math.prod(extents(window)[1::2])
            ready = progress.rows
            while ready < missing.size and missing.flat[ready] <= 0:
                ready += 1
            progress.reach(ready)

        yield Lazy(shape, dtype, pixels.__getitem__, write)
        if rows.progress.stopped:
            rows = Rows(file, offset, pixels)
            job = thread.submit(encode, rows)
        rows.progress.reach(missing.size)
        job.result()
