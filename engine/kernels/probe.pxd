# The time of one vector multiply-add on this core, from which the default prices follow.
from rowband.engine.simd cimport fmadd, outlined, rolled, splat, store, vec
from rowband.engine.structs cimport i64
from rowband.engine.system cimport nanoseconds

cdef enum:
    SUMS = 12  # enough to hide the latency on two units
    ROUNDS = 8000
    BURSTS = 24  # the first ones may wake the vector unit


cdef inline outlined _burst(float* data) noexcept nogil:
    cdef vec sums[SUMS]
    cdef vec factor = splat(data[0]), term = splat(data[1])
    cdef i64 done = 0
    cdef int i
    for i in range(SUMS):
        sums[i] = splat(data[i])
    while done < ROUNDS:
        for i in range(SUMS):
            sums[i] = fmadd(sums[i], factor, term)
        done = rolled(done + 1)
    for i in range(SUMS):
        store(data + 16 * i, sums[i])


cdef inline double fma_seconds() noexcept nogil:
    cdef float data[16 * SUMS]
    cdef i64 least = 1 << 62, started, _each, i
    for _each in range(BURSTS):
        for i in range(SUMS):
            data[i] = 0.5
        started = nanoseconds()
        _burst(data)
        least = min(least, nanoseconds() - started)
    return 1e-9 * max(least, 1000) / (SUMS * ROUNDS)
