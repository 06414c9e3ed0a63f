# The outputs that a Winograd tile cannot give (damage.pxd), summed from the OIHW weights.
from libc.math cimport INFINITY, NAN
from libc.string cimport memcpy

from rowband.engine.kernels.damage cimport Corner, Damage, Tile, member
from rowband.engine.kernels.parts cimport tap_position
from rowband.engine.simd cimport (
    LANES, any_reaches, fmadd, load, load_first, magnitude, outlined, splat, store, transpose, vec,
    where_less,
)
from rowband.engine.structs cimport Job, Step, X, Y, Z, i64, input_view, round_up, voxel, window_taps

cdef enum:
    RUN = 64  # terms of a lane that are summed apart, so that their roundings do not pile up


cdef inline void _copy_field(const Tile* t, Corner output, float* field) noexcept nogil:
    """Copy what one output sees, in the weights' order."""
    cdef const Step* step = t.job.step
    cdef i64 taps = window_taps(step), i, j, k, c
    cdef const float* values
    for i in range(step.window[Y].size):
        for j in range(step.window[X].size):
            for k in range(step.window[Z].size):
                values = t.first_input + voxel(
                    input_view(t.job, 0), tap_position(&t.sides[Y], output.y, i),
                    tap_position(&t.sides[X], output.x, j), tap_position(&t.sides[Z], output.z, k),
                )
                for c in range(step.input_channels // step.groups):
                    field[c * taps] = values[c]
                field += 1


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
    const Tile* t, Corner output, float* values, float trusted, float* field
) noexcept nogil:
    """Those channels of one output whose magnitude is not under `trusted`."""
    cdef const Step* step = t.job.step
    cdef i64 terms = window_taps(step) * step.input_channels // step.groups
    cdef i64 c = 0, channel
    cdef bint copied = False
    cdef vec old, new
    while c < t.outputs:
        old, channel = load(values + c), t.first_output + c
        if any_reaches(magnitude(old), splat(trusted)):
            if not copied:
                _copy_field(t, output, field)
                copied = True
            new = filter_sums(field, step.raw_weights + channel * terms, terms, t.outputs - c)
            new = new + load(step.bias + channel)
            store(values + c, where_less(magnitude(old), splat(trusted), old, new))
        c += LANES


cdef inline outlined repair_slice(
    const Tile* t, const Damage* damage, i64 k, bint overflowed, float* field
) noexcept nogil:
    """Slice k of a tile's outputs within the job, before their epilogue. `field` has room for a
    window.

    If the slice `overflowed`, any other output that is not finite is summed again too.
    """
    cdef const Job* job = t.job
    cdef const float* same = NULL
    cdef float* values
    cdef i64 width = round_up(t.outputs, LANES), row, column, y, x, c
    cdef i64 z = t.corner.z + k * t.sides[Z].spacing
    for row in range(t.sides[Y].outputs):
        y = t.corner.y + row * t.sides[Y].spacing
        for column in range(t.sides[X].outputs if job.top <= y < job.bottom else 0):
            x = t.corner.x + column * t.sides[X].spacing
            if not job.first_column <= x < job.last_column:
                continue
            values = voxel(job.out, y, x, z) + t.first_output
            if not damage.is_spoilt or not damage.outputs[k] & member(row, column):
                if overflowed:
                    _sum_again(t, Corner(y, x, z), values, INFINITY, field)
            elif damage.lost[k] & member(row, column):
                for c in range(width // LANES):
                    store(values + c * LANES, splat(NAN))
            elif damage.blank[k] & member(row, column):
                for c in range(width // LANES):
                    store(values + c * LANES, load(job.step.bias + t.first_output + c * LANES))
            elif same != NULL:
                memcpy(values, same, 4 * width)
            else:
                _sum_again(t, Corner(y, x, z), values, 0, field)
                if damage.uniform:
                    same = values
