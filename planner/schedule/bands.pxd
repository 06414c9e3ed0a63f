cimport cython

from rowband.planner.integers cimport ceil_div, floor_div, gcd, i64, round_up, tile_end, tile_start
from rowband.planner.kernels.steps cimport Link, Step

cdef i64 _MOST_PHASES, _EXACT_PIECES, _LONGEST


@cython.final
cdef class Track:
    cdef readonly i64 extent, period, phase, num, den
    cdef bint is_store
    cdef list sources, links

    cdef void scale(self, i64 num, i64 den)
    cdef i64 place(self, i64 position)


cdef class Span:
    cdef readonly i64 low, high, start, end
    cdef bint needed


cdef class Share:
    cdef readonly i64 held, computed
    cdef readonly double total


cdef class Carry:
    cdef readonly i64 fresh, carried, ring


@cython.locals(span=Span)
cdef list _cleared(list spans)


@cython.final
cdef class Axis:
    cdef readonly list tracks
    cdef readonly i64 extent, period
    cdef i64 _finest_num, _finest_den
    cdef dict _pieces, _bands
    cdef list _steps, _spans, _earlier
    cdef bint _down, _has_scales

    cpdef void forget(self)

    @cython.locals(step=Step, track=Track, keeps_scales=bint)
    cdef void lay_tracks(self)

    @cython.locals(link=Link, source=Track)
    cdef i64 _pass_scale(self, Track track)

    @cython.locals(track=Track, backwards=bint, found=i64)
    cdef bint _find_scales(self)

    @cython.locals(track=Track, num=i64, den=i64)
    cdef bint _measure(self)

    cdef list _new_spans(self)
    cpdef list spans(self, i64 start, i64 end, bint clip=*)

    @cython.locals(track=Track, span=Span, source=Span, link=Link, index=i64)
    cdef list _find_spans(self, list spans, i64 start, i64 end, bint clip)

    cdef i64 from_finest(self, i64 size)
    cpdef i64 lattice_size(self, i64 size)
    cdef i64 _phases(self, i64 size)

    @cython.locals(track=Track, span=Span, share=Share, whole=Share, shares=list, exact=bint)
    cpdef list pieces(self, i64 size)

    @cython.locals(track=Track, span=Span, source=Span, link=Link, index=i64)
    cdef list _edge(self, list spans, i64 position)

    @cython.locals(carry=Carry, before=Span, after=Span, carries=list, earlier=list)
    cpdef list bands(self, i64 size)
