cimport cython

from rowband.planner.integers cimport ceil_div, floor_div, i64
from rowband.planner.kernels.prices cimport Prices


@cython.final
cdef class Link:
    cdef readonly i64 num, den, low, high

    cpdef i64 first(self, i64 start)
    cpdef i64 end(self, i64 end)


cdef class Footprint:
    cdef readonly i64 size, stride, dilation, before, after
    cdef readonly list links


cdef class Effort:
    cdef readonly double seconds, input_seconds, call_seconds
    cdef readonly i64 sites, panels, block_sites, scratch_bytes


cdef class Step


cdef class Method:
    cdef readonly object name, label, tiles, taps
    cdef readonly bint planar_input, planar, is_load, is_store, transposes, reads_window, scatters
    cdef readonly bint is_convolution, is_transfer, hides_traffic, calls_python, takes_lines
    cdef readonly i64 lanes, reads, row_period, column_period, tile, panel_channels, block_terms
    cdef readonly i64 weight_bytes, row_group, fold, arithmetic
    cdef readonly i64 spare_floats, depth
    cdef bint _calls_function, _exponential, _whole_pixels, _finds_taps, _lists_taps
    cdef i64 _pools_channels
    cdef double _epilogue_moves, _single_moves, _terms

    cdef i64 period(self, Step step, bint down)
    cdef bint suits(self, Step step)
    cdef bint reads_in_place(self, Step step)
    cdef bint reads_stored(self, Step step, i64 position)
    cdef double _epilogue_seconds(self, Step step, Prices prices)
    cdef double _moving_seconds(self, Step step, Prices prices)
    cdef Effort effort(self, Step step, Prices prices)


@cython.final
cdef class Step:
    cdef readonly object spec, name
    cdef readonly Method method
    cdef readonly list sources
    cdef readonly Footprint rows, columns, lines
    cdef readonly i64 channels, height, width, row_phase, column_phase, lookup, image, margins
    cdef readonly i64 length, row_pixels
    cdef readonly double elements, fill
    cdef readonly bint in_file, is_stored, is_crowded, has_lines
    cdef Step origin

    cdef Step copy(self)

    @cython.locals(origin=Step)
    cdef void take_sizes(self)

    cpdef void follow(self, Step other)
    cdef void resize(self, i64 channels, i64 height, i64 width, i64 length)
    cpdef bint is_vector(self)
    cdef i64 kernel_rows(self)
    cdef double vectors(self, bint planar, i64 lanes)
    cdef double transpose_seconds(self, i64 lanes, Prices prices)
