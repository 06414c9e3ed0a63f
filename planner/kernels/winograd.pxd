from rowband.planner.integers cimport ceil_div, i64, round_up
from rowband.planner.kernels.convolutions cimport Convolution
from rowband.planner.kernels.prices cimport Prices, overflow
from rowband.planner.kernels.steps cimport Effort, Step

cdef i64 _tiles(i64 extent, i64 period, i64 phase, i64 outputs)


cdef class Winograd(Convolution):
    cdef i64 _parts, _products, _slices, _tile_rows, _tile_length, _line_period

    cdef bint suits(self, Step step)
    cdef i64 _plane_floats(self, i64 channels, i64 sites)
    cdef i64 _scratch_bytes(self, Step step, i64 sites)
    cdef Effort effort(self, Step step, Prices prices)
