cdef class BlockCache


cdef class Block:
    cdef char* data
    cdef readonly Py_ssize_t size
    cdef Py_ssize_t capacity
    cdef BlockCache cache


cdef class BlockCache:
    cdef char* spares[4]
    cdef Py_ssize_t capacities[4]
    cdef Py_ssize_t count, most_bytes
    cdef bint snug

    cpdef Block take(self, Py_ssize_t size)
    cdef Py_ssize_t capacity_for(self, Py_ssize_t size) noexcept
    cdef Py_ssize_t find(self, Py_ssize_t capacity) noexcept
    cdef void put(self, char* data, Py_ssize_t capacity) noexcept
    cdef char* remove(self, Py_ssize_t index) noexcept
