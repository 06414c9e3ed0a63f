from rowband.planner.integers cimport ceil_div, i64, round_up
from rowband.planner.kernels.prices cimport Prices
from rowband.planner.kernels.steps cimport Effort, Footprint, Method, Step

cdef i64 _MOST_DIRECT_SITES
cdef double _PLANE_WALK, _REPEATED_WALK

cdef bint _is_pointwise(Footprint along)


cdef class Convolution(Method):
    cdef i64 registers, groups, inputs, outputs, planes, tile_sites
    cdef double _share

    cdef double _fma_seconds(self, i64 sites, Prices prices)
    cdef bint _is_streamed(self, Prices prices)
    cdef i64 _block_sites(self, Prices prices)
    cdef Effort _direct_effort(self, Step step, Prices prices, i64 sites, i64 sums)


cdef class Gemm(Convolution):
    cdef bint _walks_planes(self)
    cdef bint suits(self, Step step)
    cdef bint reads_in_place(self, Step step)
    cdef Effort effort(self, Step step, Prices prices)


cdef class Unfolded(Convolution):
    cdef i64 _words

    cdef bint reads_in_place(self, Step step)
    cdef i64 _block_sites(self, Prices prices)
    cdef Effort effort(self, Step step, Prices prices)


cdef class Planar(Convolution):
    cdef Effort effort(self, Step step, Prices prices)


cdef class Depthwise(Convolution):
    cdef Effort effort(self, Step step, Prices prices)


cdef class Stencil(Convolution):
    cdef bint reads_in_place(self, Step step)
    cdef Effort effort(self, Step step, Prices prices)
