"""The taps of a resized axis, as the kernel finds them, for tracing and for whole arrays."""
cimport cython
from libc.stdint cimport INT64_MAX, INT64_MIN

from rowband.engine.kernels.taps cimport (
    CUBIC, NEAREST, TF_CROP_AND_RESIZE, Sampler, Taps, centre_of, factor_of, place_of, taps_of,
    weighed_taps,
)
from rowband.engine.structs cimport i64

import math

import numpy as np

from rowband.engine._memory import address_of

# In the order of kernels/taps.pxd.
MODES = "nearest", "linear", "cubic"
PLACINGS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"

cdef enum:
    SCANNED = 1 << 15  # outputs at each end of an axis, from which the rest is bounded


@cython.final
cdef class ResizedAxis:
    """Without a scale, it is that of the sizes."""

    cdef Sampler s

    def __init__(self, sampling, i64 given, i64 made, scale, roi):
        cdef Sampler* s = &self.s
        s.blend, s.placing = MODES.index(sampling.mode), PLACINGS.index(sampling.placing)
        s.exclude_outside, s.by_sizes = sampling.exclude_outside, sampling.by_sizes
        s.given, s.made, s.scale = given, made, <double>made / given if scale is None else scale
        s.stretch, s.cubic_a = max(1 / s.scale, 1.0) if sampling.antialias else 1, sampling.cubic_a
        s.roi[0], s.roi[1] = roi
        if s.blend == NEAREST:
            s.taps, s.rounding = 1, ROUNDINGS.index(sampling.rounding)
        else:
            s.taps = 2 * math.ceil((2 if s.blend == CUBIC else 1) * s.stretch)

    @property
    def taps(self):
        return self.s.taps

    def for_kernel(self, bint side_by_side):
        cdef Sampler s = self.s
        s.side_by_side = side_by_side
        return (<char*>&s)[:sizeof(Sampler)]

    def table(self, i64 first, i64 last):
        """The places and the factors of some outputs. Both are [outputs, taps]."""
        cdef const Sampler* s = &self.s
        places, factors = (np.empty((last - first, s.taps), t) for t in (np.int64, np.float64))
        cdef i64* place = <i64*><size_t>address_of(places)
        cdef double* factor = <double*><size_t>address_of(factors)
        cdef i64 i, tap
        cdef Taps taps
        for i in range(last - first):
            taps = weighed_taps(s, first + i)
            for tap in range(s.taps):
                place[i * s.taps + tap] = place_of(s, &taps, tap)
                factor[i * s.taps + tap] = factor_of(s, &taps, tap)
        return places, factors

    def outside(self):
        """Which outputs lie beyond the input."""
        cdef i64 i
        return np.array([not 0 <= centre_of(&self.s, i) <= self.s.given - 1
                         for i in range(self.s.made)])

    def repeats(self):
        """How often it gives each input, if that is all that it does; otherwise 0."""
        cdef const Sampler* s = &self.s
        cdef i64 times = s.made // s.given, i
        cdef Taps taps
        if s.taps > 1 or times * s.given != s.made:
            return 0
        for i in range(s.made):
            taps = taps_of(s, i)
            if place_of(s, &taps, 0) != i // times:
                return 0
        return times

    def offsets(self, i64 num, i64 den):
        """The least and the most of place * den - output * num.

        Centres lie on a line, but for float32's rounding. So the middle of a long axis is bounded
        by its ends, unless a region puts those far outside the image.
        """
        cdef const Sampler* s = &self.s
        cdef i64 least = INT64_MAX, most = INT64_MIN, slack = 0, i = 0
        cdef Taps taps
        while i < s.made:
            taps = taps_of(s, i)
            least = min(least, place_of(s, &taps, 0) * den - i * num)
            most = max(most, place_of(s, &taps, s.taps - 1) * den - i * num)
            i += 1
            if i == SCANNED < s.made - SCANNED and s.placing != TF_CROP_AND_RESIZE:
                i, slack = s.made - SCANNED, (2 + s.taps + (s.given >> 20)) * den
        return least - slack, most + slack
