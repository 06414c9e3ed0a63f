# Rows that a kernel will need soon, fetched a few cache lines at a time while it multiplies. A
# transform that met them in the last-level cache would do little but wait.
from rowband.engine.simd cimport inlined, prefetch_far
from rowband.engine.structs cimport CACHE_LINE, ceil_div, i64

cdef enum:
    MOST_RUNS = 96
    MOST_LINES = 8192  # more would push out of the second-level cache what is in use


cdef struct Lookahead:
    const char* starts[MOST_RUNS]
    const char* ends[MOST_RUNS]
    i64 count, current, lines


cdef inline void clear(Lookahead* ahead) noexcept nogil:
    ahead.count = ahead.current = ahead.lines = 0


cdef inline void expect(Lookahead* ahead, const float* start, i64 floats) noexcept nogil:
    if ahead.count < MOST_RUNS and ahead.lines < MOST_LINES:
        ahead.starts[ahead.count] = <const char*>start
        ahead.ends[ahead.count] = <const char*>(start + floats)
        ahead.count += 1
        ahead.lines += ceil_div(4 * floats, CACHE_LINE)


cdef inline inlined _fetch_run(const char* line, const char* end) noexcept nogil:
    while line < end:
        prefetch_far(line)
        line += CACHE_LINE


cdef inline inlined fetch_lines(const char* line, i64 lines) noexcept nogil:
    _fetch_run(line, line + lines * CACHE_LINE)


cdef inline inlined fetch(Lookahead* ahead, i64 lines) noexcept nogil:
    cdef const char* line
    cdef const char* end
    if ahead.current == ahead.count:
        return
    line = ahead.starts[ahead.current]
    end = line + lines * CACHE_LINE
    ahead.starts[ahead.current] = end
    if end >= ahead.ends[ahead.current]:
        end = ahead.ends[ahead.current]
        ahead.current += 1
    _fetch_run(line, end)
