cimport cython

from rowband.planner.integers cimport ceil_div, i64
from rowband.planner.kernels.algorithms cimport Network
from rowband.planner.kernels.networks cimport Pattern
from rowband.planner.kernels.prices cimport Prices
from rowband.planner.kernels.steps cimport Step
from rowband.planner.schedule.buffers cimport StoredImage, place_images
from rowband.planner.schedule.pricing cimport Setting, StageModel
from rowband.planner.schedule.stages cimport Section
from rowband.planner.schedule.tuning cimport Stage, Tuner, score


cdef class Outcome:
    cdef readonly list sections
    cdef public list stages, tops
    cdef public dict stored
    cdef public i64 scratch_bytes
    cdef readonly i64 pass_images, images, size_bytes
    cdef readonly double seconds

    @cython.locals(image=StoredImage, stage=Stage, top=i64)
    cpdef bint resize(self, Network network, list slots, i64 images)

    cpdef tuple in_file(self, Section section)


@cython.final
cdef class Search:
    cdef readonly Network network
    cdef readonly object request
    cdef readonly Prices prices
    cdef i64 images, threads
    cdef double _array_bytes
    cdef dict _tuners
    cdef readonly bint lacked_disk

    @cython.locals(tuner=Tuner)
    cpdef Tuner tuner(self, Outcome outcome, Section section)

    @cython.locals(step=Step, pattern=Pattern)
    cdef list _least_seconds(self)

    @cython.locals(section=Section, image=StoredImage)
    cdef Outcome _outline(self, list sections, i64 pass_images, double budget)

    @cython.locals(section=Section, image=StoredImage, step=Step, writer=Stage)
    cpdef dict arriving(self, Outcome outcome, i64 number)

    @cython.locals(stage=Stage, top=i64)
    cdef Outcome _summed(self, Outcome outcome)

    @cython.locals(section=Section, top=i64)
    cpdef Outcome tuned(self, Outcome outcome, double limit, bint quickly)
