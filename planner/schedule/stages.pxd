cimport cython

from rowband.planner.integers cimport ceil_div, i64
from rowband.planner.kernels.algorithms cimport Network
from rowband.planner.kernels.networks cimport Pattern, Transfers
from rowband.planner.kernels.steps cimport Step


cdef class Section:
    cdef readonly list computed, stored, outputs, reads
    cdef readonly tuple key


cdef object _root(dict group, index)


@cython.locals(step=Step)
cdef list _components(Network network, list computed)


@cython.locals(step=Step, pattern=Pattern, computed=set, stored=set)
cpdef list sections_between(
    Network network, i64 start, i64 end, set wanted, double most_elements, set cheap
)


@cython.final
cdef class _Assembly:
    cdef Network network
    cdef Transfers transfers
    cdef bint planar_arrays
    cdef list steps
    cdef dict made

    cdef i64 _add(self, i64 index, Step step)

    @cython.locals(source=Step, other=Step)
    cdef i64 _rows_of(self, i64 index, bint planar)

    @cython.locals(source=Step, pattern=Pattern)
    cdef void _store(self, i64 index, i64 image, bint planar)

    @cython.locals(step=Step, pattern=Pattern, sources=list)
    cdef void add_section(self, Section section)


@cython.locals(step=Step)
cpdef list stage_steps(Network network, Section section, bint planar_arrays, tuple in_file)
