cimport cython

from rowband.planner.integers cimport ceil_div, i64, round_up
from rowband.planner.schedule.bands cimport Axis

cdef i64 _TALLEST_BAND, _MOST_EVEN_STRIPS


cdef class Tiling:
    cdef readonly str split
    cdef readonly i64 teams, team_size, threads, piece_rows, strip_columns, band_rows
    cdef readonly i64 nominal_columns, nominal_rows


@cython.final
cdef class TilingSpace:
    cdef Axis rows, columns
    cdef public i64 images, height, width, fewest_down
    cdef public bint single_team, even_strips, is_volume

    cdef i64 _even_size(self, Axis axis, i64 extent, i64 count)

    @cython.locals(down=i64, across=i64)
    cdef Tiling tiling(self, str split, i64 threads, i64 columns, i64 rows)

    cdef list few(self, i64 threads)
    cdef list _splits(self, i64 threads)

    @cython.locals(last=i64)
    cdef void _add_bands(self, list tilings, Tiling whole, i64 threads)

    @cython.locals(tiling=Tiling)
    cdef list candidates(self, i64 threads)
