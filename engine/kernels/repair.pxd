# The outputs that a Winograd tile cannot give (damage.pxd), summed from the OIHW weights.
from libc.math cimport INFINITY, NAN
from libc.string cimport memcpy

from rowband.engine.kernels.damage cimport Damage, Tile, member
from rowband.engine.kernels.parts cimport tap_position
from rowband.engine.simd cimport (
    LANES, any_reaches, fmadd, load, load_first, magnitude, outlined, splat, store, transpose, vec,
    where_less,
)
from rowband.engine.structs cimport Job, Step, X, Y, i64, input_view, pixel, round_up

cdef enum:
    RUN = 64  # terms of a lane that are summed apart, so that their roundings do not pile up


cdef inline void _copy_field(const Tile* t, i64 y, i64 x, float* field) noexcept nogil:
    """Copy what one output sees, in the weights' order."""
    cdef const Step* step = t.job.step
    cdef i64 rows = step.window[Y].size, columns = step.window[X].size, i, j, c
    cdef const float* values
    for i in range(rows):
        for j in range(columns):
            values = t.first_input + pixel(
                input_view(t.job, 0), tap_position(&t.sides[Y], y, i),
                tap_position(&t.sides[X], x, j),
            )
            for c in range(step.input_channels // step.groups):
                field[(c * rows + i) * columns + j] = values[c]


cdef inline vec filter_sums(
    const float* field, const float* weights, i64 terms, i64 channels
) noexcept nogil:
    """The field times the filters of up to a vector of channels. The last fills spare lanes."""
    cdef vec sums[16]
    cdef vec four[4]
    cdef const float* filters[4]
    cdef vec x
    cdef i64 first, term, end, i
    for first in range(0, LANES, 4):
        end = terms - terms % LANES
        x = load_first(field + end, terms - end)
        for i in range(4):
            filters[i] = weights + min(first + i, channels - 1) * terms
            sums[first + i] = x * load_first(filters[i] + end, terms - end)
        term = 0
        while term + LANES <= terms:
            end = min(term + RUN * LANES, terms)
            for i in range(4):
                four[i] = splat(0)
            while term + LANES <= end:
                x = load(field + term)
                for i in range(4):
                    four[i] = fmadd(x, load(filters[i] + term), four[i])
                term += LANES
            for i in range(4):
                sums[first + i] = sums[first + i] + four[i]
    transpose(sums)
    for i in range(1, LANES):
        sums[0] = sums[0] + sums[i]
    return sums[0]


cdef inline void _sum_again(
    const Tile* t, i64 y, i64 x, float* values, float trusted, float* field
) noexcept nogil:
    """Those channels of one output whose magnitude is not under `trusted`."""
    cdef const Step* step = t.job.step
    cdef i64 terms = step.window[Y].size * step.window[X].size * step.input_channels // step.groups
    cdef i64 c = 0, channel
    cdef bint copied = False
    cdef vec old, new
    while c < t.outputs:
        old, channel = load(values + c), t.first_output + c
        if any_reaches(magnitude(old), splat(trusted)):
            if not copied:
                _copy_field(t, y, x, field)
                copied = True
            new = filter_sums(field, step.raw_weights + channel * terms, terms, t.outputs - c)
            new = new + load(step.bias + channel)
            store(values + c, where_less(magnitude(old), splat(trusted), old, new))
        c += LANES


cdef inline outlined repair_tile(
    const Tile* t, const Damage* damage, bint overflowed, float* field
) noexcept nogil:
    """The tile's outputs within the job, before their epilogue. `field` has room for a window.

    If the tile `overflowed`, any other output that is not finite is summed again too.
    """
    cdef const Job* job = t.job
    cdef const float* same = NULL
    cdef float* values
    cdef i64 width = round_up(t.outputs, LANES), row, column, y, x, c
    for row in range(t.sides[Y].outputs):
        y = t.corner.y + row * t.sides[Y].spacing
        for column in range(t.sides[X].outputs if job.top <= y < job.bottom else 0):
            x = t.corner.x + column * t.sides[X].spacing
            if not job.left <= x < job.right:
                continue
            values = pixel(job.out, y, x) + t.first_output
            if not damage.outputs & member(row, column):
                if overflowed:
                    _sum_again(t, y, x, values, INFINITY, field)
            elif damage.lost & member(row, column):
                for c in range(width // LANES):
                    store(values + c * LANES, splat(NAN))
            elif damage.blank & member(row, column):
                for c in range(width // LANES):
                    store(values + c * LANES, load(job.step.bias + t.first_output + c * LANES))
            elif same != NULL:
                memcpy(values, same, 4 * width)
            else:
                _sum_again(t, y, x, values, 0, field)
                if damage.uniform:
                    same = values
