# A Winograd tile spreads one NaN or infinity over outputs that never see it, and turns
# infinities into NaN. Here such outputs are computed again, directly from the OIHW weights.
from libc.math cimport NAN, isfinite, isnan

from rowband.engine.simd cimport LANES, fmadd, load_first, outlined, splat, store, vec
from rowband.engine.structs cimport Job, Step, View, X, Y, i64, input_view, pixel


cdef inline bint _copy_field(const Job* job, i64 y, i64 x, i64 group, float* field) noexcept nogil:
    """Copy what one pixel sees, in the weights' order. Stops and returns False at a NaN."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef i64 size = step.window[Y].size, inputs = step.input_channels // step.groups, row, column, c
    cdef const float* values
    for row in range(size):
        for column in range(size):
            values = group * inputs + pixel(
                source,
                y - step.window[Y].before + row * step.window[Y].dilation,
                x - step.window[X].before + column * step.window[X].dilation,
            )
            for c in range(inputs):
                if isnan(values[c]):
                    return False
                field[(c * size + row) * size + column] = values[c]
    return True


cdef inline float _dot(const float* a, const float* b, i64 count) noexcept nogil:
    cdef vec sums = splat(0)
    cdef float lanes[16]
    cdef float total = 0
    cdef i64 i = 0, n
    while i < count:
        n = min(LANES, count - i)
        sums = fmadd(load_first(a + i, n), load_first(b + i, n), sums)
        i += LANES
    store(lanes, sums)
    for i in range(LANES):
        total += lanes[i]
    return total


cdef inline outlined repair_pixel(
    const Job* job, i64 y, i64 x, i64 first_channel, i64 channels, float* field
) noexcept nogil:
    """Recompute the non-finite values among some channels of one group."""
    cdef const Step* step = job.step
    cdef float* values = pixel(job.out, y, x)
    cdef i64 terms = step.window[Y].size * step.window[X].size * step.input_channels // step.groups
    cdef bint copied = False, usable = False
    cdef i64 c
    for c in range(first_channel, first_channel + channels):
        if isfinite(values[c]):
            continue
        if not copied:
            usable = _copy_field(job, y, x, c // (step.channels // step.groups), field)
            copied = True
        values[c] = NAN
        if usable:
            values[c] = _dot(field, step.raw_weights + c * terms, terms) + step.bias[c]
