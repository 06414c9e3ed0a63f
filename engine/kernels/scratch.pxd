# Stored images in the scratch file, where each is [row][pixel][channel] with no padding.
#
# The file is read and written, never mapped. So none of it counts as the process's memory, and a
# full disk is an error that stops the run, not a signal.
from libc.errno cimport EIO
from libc.string cimport memset

from rowband.engine.atomics cimport atomic_swap
from rowband.engine.structs cimport Array, Job, element_at, i64, offset_of
from rowband.engine.system cimport handle_of, move_at

# planner/schedule/buffers.py sizes each thread's scratch memory by these.
cdef enum:
    CHUNK_BYTES = 128 << 10  # moved by one call of a load or a store
    BLOCK_BYTES = 8 << 10  # of a reader's cache
    BLOCK_BITS = 7
    BLOCKS = 1 << BLOCK_BITS


cdef inline void move_bytes(
    const Array* array, char* data, i64 size, i64 offset, bint writing
) noexcept nogil:
    cdef i64 done = move_at(handle_of(array.file), data, size, offset, writing)
    if done < size:
        atomic_swap(array.stopped, done if done < 0 else -EIO)


cdef struct Reader:
    # For a step that reads anywhere in a stored image. A file's rows are cached in blocks.
    const Array* array
    i64 image, block_pixels
    i64* tags
    char* blocks


cdef inline Reader open_reader(const Job* job, const Array* array) noexcept nogil:
    cdef Reader reader
    reader.array, reader.image, reader.block_pixels = array, job.image, array.width
    reader.tags, reader.blocks = NULL, NULL
    if array.stopped != NULL:
        reader.block_pixels = max(1, BLOCK_BYTES // array.pixel_stride)
        reader.tags, reader.blocks = <i64*>job.scratch, job.scratch + BLOCKS * sizeof(i64)
        memset(reader.tags, 0, BLOCKS * sizeof(i64))
    return reader


cdef inline const float* fetch(const Reader* reader, i64 y, i64 x, i64* run) noexcept nogil:
    """A pixel, and in `run` how many lie in a row from it. They last until the next fetch."""
    cdef const Array* array = reader.array
    if reader.tags == NULL:
        run[0] = array.width - x
        return <const float*>element_at(array, reader.image, 0, y, x)
    cdef i64 first = x - x % reader.block_pixels, tag = y * array.width + first + 1
    cdef i64 count = min(reader.block_pixels, array.width - first)
    cdef i64 slot = <size_t>tag * 0x9e3779b97f4a7c15ULL >> (64 - BLOCK_BITS)
    cdef char* block = reader.blocks + slot * reader.block_pixels * array.pixel_stride
    if reader.tags[slot] != tag:
        reader.tags[slot] = tag
        move_bytes(
            array, block, count * array.pixel_stride, offset_of(array, reader.image, 0, y, first),
            False,
        )
    run[0] = first + count - x
    return <const float*>(block + (x - first) * array.pixel_stride)
