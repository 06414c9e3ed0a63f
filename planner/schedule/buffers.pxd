cimport cython

from rowband.planner.integers cimport i64, round_up
from rowband.planner.kernels.steps cimport Step

cdef i64 _CACHE_LINE, _OVERREAD_BYTES, _SUM_BYTES, _CHUNK_BYTES, _BLOCK_BYTES, _BLOCKS

cpdef i64 file_buffer_bytes(Step step)
cdef i64 _staggered(i64 floats)


@cython.final
cdef class Buffer:
    cdef readonly i64 pixel_stride, channel_stride, row_stride, columns
    cdef readonly i64 band_offset, band_rows, ring_offset, ring_rows, table_offset, slot, slot_rows

    cdef void hold(self, Step step, i64 columns)


@cython.final
cdef class TeamMemory:
    cdef readonly list buffers
    cdef readonly i64 zeros_offset, zeros_bytes, ring_bytes, band_bytes
    cdef readonly i64 scratch_offset, scratch_bytes, total_bytes

    @cython.locals(buffer=Buffer, table=i64, size=i64, row=i64)
    cdef void lay_out(self, i64 slot_count, i64 scratch_bytes, i64 team_size)


@cython.final
cdef class StoredImage:
    cdef readonly object name
    cdef public bint is_sum, in_file
    cdef public i64 first, last, accesses, offset, size_bytes
    cdef readonly i64 height, width, length
    cdef readonly i64 image_stride, channel_stride, row_stride, pixel_stride

    cdef void hold(self, Step step, i64 images)


@cython.locals(image=StoredImage, other=StoredImage, offset=i64, size=i64, stage=i64)
cpdef list place_images(list images, i64 stage_count)
