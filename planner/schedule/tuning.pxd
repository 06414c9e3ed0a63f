cimport cython

from rowband.planner.integers cimport ceil_div, i64
from rowband.planner.schedule.buffers cimport TeamMemory
from rowband.planner.schedule.pricing cimport Price, StageModel
from rowband.planner.schedule.tilings cimport Tiling, TilingSpace

cdef double _WORTH_OF_DOUBLING, _WORTH_OF_LARGE_DOUBLING, _LARGE_BYTES
cdef double _LONGEST_STEP_SECONDS, _REPAYING_STEP_SECONDS


@cython.locals(doublings=double, large=double)
cpdef double score(double seconds, double size_bytes)


@cython.final
cdef class Stage:
    cdef readonly StageModel model
    cdef readonly Tiling tiling
    cdef readonly TeamMemory memory
    cdef readonly Price price
    cdef readonly object region
    cdef readonly str split, arriving_split
    cdef readonly i64 moved_bytes, size_bytes
    cdef readonly double moving_seconds, seconds

    cdef bint resize(self, i64 images)

    @cython.locals(longest=double)
    cpdef double rank(self)


@cython.final
cdef class Tuner:
    cdef readonly StageModel model
    cdef i64 threads
    cdef object piece
    cdef TilingSpace space
    cdef list regions, _tilings
    cdef dict _sizes, _least_ranks, _memories, _prices
    cdef set _chosen

    cpdef list tilings(self)

    cdef TeamMemory _memory(self, Tiling tiling)
    cdef _forget_losers(self)
    cpdef i64 size_bytes(self, Tiling tiling)

    @cython.locals(seconds=double, size=i64, most=i64, moved=i64)
    cpdef Stage stage(self, Tiling tiling, region, dict arriving)

    @cython.locals(floor=double, best_rank=double, tiling=Tiling, best=Stage)
    cpdef Stage choose(self, double budget, dict arriving, str split=*)

    @cython.locals(tiling=Tiling, best=Stage)
    cpdef Stage choose_quickly(self, double budget, dict arriving)
