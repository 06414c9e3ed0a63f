"""Aligned memory that is used again, since the first touch of a fresh page costs as much as a
light kernel's work on it. The GIL guards the caches."""
cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memset

from rowband.engine cimport system
from rowband.engine.system cimport HUGE_PAGE

from rowband.machine.errors import CapacityError


cdef extern from *:
    """
    #ifdef __SANITIZE_ADDRESS__
    #define SANITIZED 1
    #else
    #define SANITIZED 0
    #endif
    """
    # Under AddressSanitizer a block is new, full of NaN, and ends where the size asked for does.
    const bint SANITIZED

cdef enum:
    MOST_SPARES = 4
    MAPPED_BYTES = 512 << 10  # blocks from here up are whole huge pages of their own


cdef char* allocate(Py_ssize_t capacity) noexcept:
    if SANITIZED or capacity < MAPPED_BYTES:
        return <char*>system.allocate_lines(capacity)
    return <char*>system.map_pages(capacity)


cdef void release(char* data, Py_ssize_t capacity) noexcept:
    if SANITIZED or capacity < MAPPED_BYTES:
        system.free_lines(data)
    else:
        system.unmap_pages(data, capacity)


@cython.no_gc
cdef class Block:
    """Bytes with the buffer protocol, which go back to their cache with the last reference."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, 0, flags)

    @property
    def address(self):
        return <size_t>self.data

    def __dealloc__(self):
        if self.data != NULL:
            self.cache.put(self.data, self.capacity)


cdef class BlockCache:
    """Keeps up to four spare blocks and `most_bytes`, dropping the oldest first.

    A `snug` cache is for blocks that may live long, so it wastes little: it gives out no spare
    much larger than was asked for, and does not round up to a huge page. Any other cache empties
    itself when no spare is large enough, so it holds about what its largest request needed. It also
    keeps a single block of over `most_bytes`, which the system may take back.
    """

    def __init__(self, Py_ssize_t most_bytes, bint snug):
        self.most_bytes = most_bytes
        self.snug = snug

    cdef Py_ssize_t capacity_for(self, Py_ssize_t size) noexcept:
        cdef Py_ssize_t unit = 64
        if size >= MAPPED_BYTES:
            unit = 64 << 10 if self.snug else HUGE_PAGE
        return size if SANITIZED else (max(size, 1) + unit - 1) // unit * unit

    cdef Py_ssize_t find(self, Py_ssize_t capacity) noexcept:
        """The newest spare that will do, or -1."""
        cdef Py_ssize_t index
        for index in range(self.count - 1, -1, -1):
            if self.capacities[index] < capacity:
                continue
            if self.snug and self.capacities[index] > capacity + capacity // 8:
                continue
            if self.capacities[index] <= max(self.most_bytes, 4 * capacity):
                return index
        return -1

    cpdef Block take(self, Py_ssize_t size):
        cdef Block block = Block.__new__(Block)
        block.cache, block.size, block.capacity = self, size, self.capacity_for(size)
        cdef Py_ssize_t index = self.find(block.capacity)
        if index >= 0:
            block.capacity = self.capacities[index]
            block.data = self.remove(index)
            return block
        if not self.snug:
            self.clear()
        block.data = allocate(block.capacity)
        if block.data == NULL:
            raise CapacityError(f"the system refused {size:,} bytes of memory")
        if SANITIZED:
            memset(block.data, 0xff, size)
        return block

    cdef void put(self, char* data, Py_ssize_t capacity) noexcept:
        cdef Py_ssize_t held = capacity, index, oldest
        cdef bint is_large = capacity > self.most_bytes
        if SANITIZED or is_large and (self.snug or not system.offer_back(data, capacity)):
            release(data, capacity)
            return
        for index in range(self.count):
            held += self.capacities[index]
        while self.count == MOST_SPARES or self.count and held > self.most_bytes:
            oldest = self.capacities[0]
            held -= oldest
            release(self.remove(0), oldest)
        self.spares[self.count], self.capacities[self.count] = data, capacity
        self.count += 1

    cdef char* remove(self, Py_ssize_t index) noexcept:
        cdef char* data = self.spares[index]
        cdef Py_ssize_t i
        self.count -= 1
        for i in range(index, self.count):
            self.spares[i], self.capacities[i] = self.spares[i + 1], self.capacities[i + 1]
        return data

    def trim(self, Py_ssize_t most_bytes, wanted):
        """Drop spares until at most `most_bytes` would lie idle once blocks of the `wanted` sizes
        are taken, and return how many would."""
        cdef Py_ssize_t idle = 0, index, size, capacity
        cdef list kept = []
        for size in wanted:
            index = self.find(self.capacity_for(size))
            if index >= 0 and idle + self.capacities[index] - size <= most_bytes:
                idle += self.capacities[index] - size
                kept.append(self.take(size))
        for index in range(self.count - 1, -1, -1):
            capacity = self.capacities[index]
            if idle + capacity <= most_bytes:
                idle += capacity
            else:
                release(self.remove(index), capacity)
        kept.clear()
        return idle

    def clear(self):
        while self.count:
            self.count -= 1
            release(self.spares[self.count], self.capacities[self.count])


def address_of(array):
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    address = <size_t>view.buf
    PyBuffer_Release(&view)
    return address


workspaces = BlockCache(128 << 20, snug=False)
results = BlockCache(64 << 20, snug=True)
weights = BlockCache(0, snug=True)
