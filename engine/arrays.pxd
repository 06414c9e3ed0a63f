# From the buffer protocol to an Array.
from cpython.buffer cimport (
    PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer,
)

from rowband.engine cimport structs as s
from rowband.engine.structs cimport Array, Element, i64


cdef struct Form:
    bint channels_last, is_volume


cdef inline Element _element(char code, i64 size) noexcept:
    cdef int width = 0 if size == 1 else 1 if size == 2 else 2 if size == 4 else 3
    if code in b"bhilq":
        return <Element>(<int>s.INT8 + width)
    if code in b"BHILQ":
        return <Element>(<int>s.UINT8 + width)
    if code == b"?":
        return s.BOOL
    return s.LONG_DOUBLE if size > 8 else <Element>(<int>s.FLOAT16 + width - 1)


cdef inline Array _describe(const Py_buffer* buffer, Form form) noexcept:
    """The buffer holds real numbers, with or without a batch. Supported CPUs are little-endian."""
    cdef const char* code = buffer.format
    cdef int axes = 2 + form.is_volume, first = buffer.ndim - 1 - axes
    cdef const Py_ssize_t* strides = buffer.strides + first + (not form.channels_last)
    cdef Array a
    a.data, a.origin, a.padded, a.stopped = <char*>buffer.buf, 0, False, NULL
    a.swapped = code[0] in b">!"
    if code[0] in b"@=<>!^":
        code += 1
    a.element = _element(code[0], buffer.itemsize)
    a.image_stride = buffer.strides[0] if first else 0
    a.channel_stride = strides[axes if form.channels_last else -1]
    a.row_stride, a.line_stride, a.pixel_stride = strides[0], strides[1], strides[axes - 1]
    if form.is_volume and buffer.shape[buffer.ndim - 1 - form.channels_last] == 1:
        a.pixel_stride = a.line_stride
    a.plain = a.element == s.FLOAT32 and not a.swapped and (
        <i64><size_t>a.data | a.image_stride | a.channel_stride | a.row_stride | a.line_stride
        | a.pixel_stride
    ) & 3 == 0
    return a


cdef inline Array acquire(array, Py_buffer* buffer, bint writable, Form form) except *:
    """The caller releases the buffer."""
    cdef int flags = PyBUF_RECORDS if writable else PyBUF_RECORDS_RO
    cdef Array a
    try:
        PyObject_GetBuffer(array, buffer, flags)
    except ValueError:
        # NumPy exports long doubles only if their byte order is spelt as native.
        PyObject_GetBuffer(array.view(array.dtype.newbyteorder("=")), buffer, flags)
        a = _describe(buffer, form)
        a.swapped = not array.dtype.isnative
        return a
    return _describe(buffer, form)


cdef inline void* address_of(array) except? NULL:
    """Of a NumPy array's first element, for as long as the caller holds it; NULL for None."""
    cdef Py_buffer buffer
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    cdef void* address = buffer.buf
    PyBuffer_Release(&buffer)
    return address
