cimport cython

from rowband.planner.integers cimport i64
from rowband.planner.kernels.steps cimport Footprint, Link, Method, Step

cdef Footprint _footprint(list numbers)


@cython.final
cdef class Pattern:
    cdef readonly list methods, needs
    cdef readonly bint is_total
    cdef public bint is_output, is_looked_up
    cdef public i64 first_reader, last_reader
    cdef readonly double raw_weight_bytes
    cdef readonly Step _step
    cdef i64 _channels, _height, _width
    cdef bint _fill_varies
    cdef list _geometry

    cpdef Step at(self, list slots)


@cython.final
cdef class Transfers:
    cdef readonly list loads, relayouts, stores

    @cython.locals(step=Step)
    cdef Step of(self, list kind, Step image, bint planar_input, bint planar)


cdef class NetworkSpec:
    cdef readonly i64 input_count, lanes
    cdef readonly tuple outputs
    cdef readonly list patterns, forced_cuts
    cdef readonly Transfers transfers

    @cython.locals(pattern=Pattern)
    cpdef list steps_at(self, slots)
