cimport cython

from rowband.planner.integers cimport ceil_div, i64, round_up
from rowband.planner.kernels.prices cimport Prices, overflow
from rowband.planner.kernels.steps cimport Effort, Method, Step
from rowband.planner.schedule.bands cimport Axis, Carry, Share
from rowband.planner.schedule.buffers cimport Buffer, TeamMemory, file_buffer_bytes
from rowband.planner.schedule.tilings cimport Tiling

cdef i64 _SHARED_BYTES
cdef double _SLOWEST_OF_TEAM, _FOREIGN_LINES, _TOGETHER


@cython.locals(whole=i64)
cdef i64 _ceil(double number)


cdef class Setting:
    cdef readonly Prices prices
    cdef readonly i64 images, weight_bytes
    cdef readonly double array_bytes


cdef class StepModel:
    cdef readonly Step step
    cdef readonly Effort effort
    cdef readonly double area, pixel_bytes, pixel_seconds
    cdef readonly i64 readers, last_reader, store, readers_in_store, backing, slot
    cdef bint read_in_place, buffered, is_skipped


cdef class Price:
    cdef readonly double seconds, cycle_l2, cycle_l3, cold_l2, cold_l3, band_l3
    cdef readonly list step_seconds, by_channels


@cython.final
cdef class StageModel:
    cdef readonly list steps, models
    cdef readonly Setting setting
    cdef readonly Prices prices
    cdef readonly Axis rows, columns
    cdef readonly i64 weight_bytes, _scratch_bytes, _slot_count
    cdef readonly double array_bytes
    cdef readonly bint _starts_grouped, calls_python

    @cython.locals(step=Step)
    cdef void resize(self)

    @cython.locals(model=StepModel)
    cdef void _measure_steps(self)

    @cython.locals(step=Step, source=StepModel)
    cdef void _model_steps(self)

    cdef bint _may_share_store(self, StepModel model)

    @cython.locals(model=StepModel, array=StepModel)
    cdef void _find_backings(self)

    @cython.locals(model=StepModel, best=i64, until=i64, held=double)
    cdef void _share_slots(self)

    cpdef TeamMemory memory(self, Tiling tiling)

    @cython.locals(
        model=StepModel, buffer=Buffer, rows=Share, columns=Share, carry=Carry, carries=list
    )
    cdef void lay_out(self, TeamMemory memory, Tiling tiling)

    cdef double _rounds(self, Tiling tiling)

    @cython.locals(model=StepModel, rows=Share, columns=Share)
    cpdef double work_seconds(self, i64 piece_rows, i64 piece_columns)

    cpdef double arithmetic_seconds(self, Tiling tiling)
    cdef double _array_seconds(self, Step step, double rows, double columns)
    cdef Price _cache_misses(self, Tiling tiling, TeamMemory memory)
    cdef double _weight_seconds(
        self, Effort effort, double size, double sites, double calls, Price misses
    )
    cdef double _grouping_seconds(self, StepModel model, double rows, double columns, bint shared)
    cpdef Price price(self, Tiling tiling, TeamMemory memory, list splits)

    @cython.locals(
        model=StepModel, buffer=Buffer, high=Share, wide=Share, size=double, arriving=bint,
        first=bint, last=bint, by_channels=bint, channels=i64, shared=bint, shares_planes=bint,
    )
    cdef Price _price(self, Tiling tiling, TeamMemory memory, list splits, bint loads_by_channels)
