cimport cython

from rowband.planner.integers cimport ceil_div, i64, round_up, tile_end, tile_start
from rowband.planner.kernels.networks cimport NetworkSpec, Pattern
from rowband.planner.kernels.prices cimport Prices, overflow
from rowband.planner.kernels.steps cimport Effort, Link, Method, Step

cdef i64 _SHIFT_TILES

cdef double _seconds(Step step, Method method, double other_weight_bytes, Prices prices)
cdef i64 _shifted(i64 period, i64 extent, i64 boundary)


@cython.final
cdef class _Notes:
    cdef list seconds
    cdef double change, after_planar, after_interleaved
    cdef i64 start, end
    cdef bint reached

    cdef double after(self, bint planar)


@cython.final
cdef class Network:
    cdef readonly NetworkSpec spec
    cdef readonly list steps
    cdef readonly i64 weight_bytes
    cdef readonly double most_elements, all_elements
    cdef list _notes, _typical
    cdef Prices _prices
    cdef i64 _first_tiled

    @cython.locals(step=Step, pattern=Pattern)
    cpdef void resize(self, list slots)

    @cython.locals(pattern=Pattern, step=Step, notes=_Notes, method=Method, index=i64)
    cdef void _price_methods(self)

    @cython.locals(pattern=Pattern, notes=_Notes, method=Method, least=double, seconds=double)
    cdef double _through(self, i64 reader, bint planar, double change)

    @cython.locals(
        step=Step, source=Step, pattern=Pattern, notes=_Notes, earlier=_Notes, method=Method,
        number=i64, seconds=double,
    )
    cdef double _total_seconds(self, i64 index, i64 place)

    @cython.locals(step=Step, own=Step, pattern=Pattern, least=double)
    cdef void _choose_methods(self)

    @cython.locals(step=Step, notes=_Notes, link=Link, index=i64)
    cdef void _place_grids(self, bint down)
