from rowband.planner.integers cimport ceil_div, i64, round_up
from rowband.planner.kernels.prices cimport Prices
from rowband.planner.kernels.steps cimport Effort, Method, Step


cdef class Attention(Method):
    cdef i64 _heads, _panel

    cdef i64 period(self, Step step, bint down)
    cdef Effort effort(self, Step step, Prices prices)
