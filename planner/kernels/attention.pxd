from rowband.planner.integers cimport ceil_div, i64, round_up
from rowband.planner.kernels.prices cimport Prices
from rowband.planner.kernels.steps cimport Effort, Method, Step


cdef class Attention(Method):
    cdef i64 _heads, _panel

    cdef Effort effort(self, Step step, Prices prices)
