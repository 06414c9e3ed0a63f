cimport cython

from rowband.planner.integers cimport i64
from rowband.planner.kernels.prices cimport Prices
from rowband.planner.kernels.steps cimport Footprint, Link, Method, Step


@cython.locals(top=i64)
cdef i64 _typical(i64 size)

cdef Footprint _footprint(list numbers)
cdef Footprint _typical_window(Footprint along)


@cython.locals(method=Method, prices=Prices)
cdef list _summing_alike(list methods, Step step)


@cython.final
cdef class Pattern:
    cdef readonly list methods, needs, priced
    cdef readonly bint is_total
    cdef public bint is_output, is_looked_up
    cdef public i64 first_reader, last_reader
    cdef readonly double raw_weight_bytes
    cdef readonly Step _step
    cdef i64 _channels, _height, _width, _length, _margins, _crowded
    cdef bint _fill_varies
    cdef list _geometry, _lines

    cdef void fit(self, Step step, list slots)
    cpdef Step at(self, list slots)
    cdef Step typical(self, list slots)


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
    cdef list _priced

    @cython.locals(pattern=Pattern, channels=double, height=double, width=double, length=double)
    cpdef bint is_well_within(self, list slots, double side, double size_bytes)

    cpdef tuple size_class(self, list slots)

    @cython.locals(pattern=Pattern)
    cpdef list steps_at(self, list slots)

    @cython.locals(pattern=Pattern)
    cpdef list typical_steps(self, list slots)
