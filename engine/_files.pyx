"""Reading and writing at given offsets. A file's own position stays, so threads may share it."""
from cpython.buffer cimport (
    PyBUF_SIMPLE, PyBUF_WRITABLE, PyBUF_WRITE, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, intptr_t

from rowband.engine cimport system

import os


cdef int64_t move_runs(int descriptor, values, offsets, bint writing) except -1:
    cdef Py_buffer view
    cdef int64_t size, offset, moved = 0, done = 0
    cdef intptr_t handle
    PyObject_GetBuffer(values, &view, PyBUF_SIMPLE if writing else PyBUF_WRITABLE)
    handle = system.borrow_file(descriptor, writing)
    try:
        size = view.len // max(len(offsets), 1)
        for offset in offsets if handle >= 0 else ():
            with nogil:
                done = system.move_at(handle, <char*>view.buf + moved, size, offset, writing)
            moved += done
            if done < size:
                break
    finally:
        PyBuffer_Release(&view)
        if handle >= 0:
            system.return_file(handle)
    if min(handle, done) < 0:
        raise OSError(-min(handle, done), os.strerror(-min(handle, done)))
    return moved


def read_runs(int descriptor, values, offsets):
    """Fills a buffer with equal runs from the offsets. Returns the bytes before the file ended."""
    return move_runs(descriptor, values, offsets, False)


def write_runs(int descriptor, values, offsets):
    return move_runs(descriptor, values, offsets, True)


def read_at(file, size, offset):
    """Fewer bytes, where the file ends."""
    data = PyBytes_FromStringAndSize(NULL, max(size, 0))
    values = PyMemoryView_FromMemory(data, len(data), PyBUF_WRITE)
    return data[:move_runs(file.fileno(), values, [offset], False)]


def drop_pages(mapping):
    """Takes a shared mapping's pages out of the process's resident memory, without loss."""
    cdef Py_buffer view
    PyObject_GetBuffer(mapping, &view, PyBUF_SIMPLE)
    system.drop_pages(view.buf, view.len)
    PyBuffer_Release(&view)
