# Outliers: inputs that are NaN, infinite or huge, as markers of missing data are.
#
# A Winograd tile would spread an outlier, or its rounding error, over outputs that never see it. So
# the tile is transformed with zeros in their places, and the outputs that do see one are repaired:
# set to NaN, or summed directly from the OIHW weights. All this follows from the tile's own inputs,
# so it is the same in any job.
#
# A set of a tile's inputs or outputs is a word, with a byte for each row and a bit for each column.
from libc.math cimport INFINITY, NAN
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy

from rowband.engine.kernels.parts cimport Side, point_position, tap_position
from rowband.engine.simd cimport (
    LANES, any_nan, at_least, fmadd, load, load_first, maximum, outlined, splat, store, transpose,
    vec, where_less,
)
from rowband.engine.structs cimport Job, Step, X, Y, i64, input_view, pixel, round_up

cdef enum:
    HUGE = 1 << 23  # far above 16-bit data, and under markers such as -9999999 and -2^31
    EVEN_RATIO = 16  # of a tile's peak to a window's, up to which the window's error is as usual


cdef struct Corner:
    i64 y, x


cdef struct Damage:
    uint64_t lost  # the outputs that see a NaN
    uint64_t skewed  # those that see other outliers only
    bint uniform  # all the tile's pixels are equal, as inside a region with no data


cdef struct Tile:
    # Of one group, and one panel of its output channels.
    const Job* job
    const Side* sides
    Corner corner  # of its outputs
    i64 first_input, first_output, outputs


cdef inline vec _magnitude(vec v) noexcept nogil:
    return at_least(v, -v)


cdef inline bint reaches(vec magnitudes, float bound) noexcept nogil:
    """Whether any lane is NaN, or at least the bound."""
    return any_nan(where_less(magnitudes, splat(bound), magnitudes, splat(NAN))) != 0


cdef inline bint may_hold_outlier(vec sum_of_squares) noexcept nogil:
    return reaches(sum_of_squares, <float>HUGE * <float>HUGE)


cdef inline vec without_outliers(vec v) noexcept nogil:
    return where_less(_magnitude(v), splat(HUGE), v, splat(0))


cdef inline uint64_t _rectangle(i64 rows, i64 columns) noexcept nogil:
    return (<uint64_t>0x0101010101010101 >> 8 * (8 - rows)) * ((1 << columns) - 1)


cdef inline bint _has(uint64_t members, i64 row, i64 column) noexcept nogil:
    return (members >> (8 * row + column)) & 1


cdef inline uint64_t _all_outputs(const Side* sides) noexcept nogil:
    return _rectangle(sides[Y].outputs, sides[X].outputs)


cdef inline uint64_t _seeing(const Tile* t, i64 part, uint64_t inputs) noexcept nogil:
    """The outputs whose window holds one of some inputs of a part."""
    cdef uint64_t across = 0, down = 0
    cdef i64 tap
    for tap in range(t.sides[X].own_taps[part % t.sides[X].parts]):
        across |= inputs >> tap
    for tap in range(t.sides[Y].own_taps[part // t.sides[X].parts]):
        down |= across >> 8 * tap
    return down & _all_outputs(t.sides)


cdef inline const float* _input_at(
    const Tile* t, i64 down, i64 across, i64 row, i64 column
) noexcept nogil:
    """A point of the part with these numbers along the two axes."""
    return t.first_input + pixel(
        input_view(t.job, 0),
        point_position(&t.sides[Y], t.corner.y, down, row),
        point_position(&t.sides[X], t.corner.x, across, column),
    )


cdef inline vec _peak(const float* values, i64 count) noexcept nogil:
    cdef vec peak = splat(0)
    cdef i64 c = 0
    while c + LANES <= count:
        peak = maximum(peak, _magnitude(load(values + c)))
        c += LANES
    if c < count:
        peak = maximum(peak, _magnitude(load_first(values + c, count - c)))
    return peak


cdef struct Survey:
    # Of all a tile's inputs. The sets are of the outputs that see one.
    uint64_t nans, reaching
    vec peak


cdef inline Survey _survey(const Tile* t, float bound) noexcept nogil:
    cdef i64 depth = t.job.step.input_channels // t.job.step.groups, part = 0, down, across, i, j
    cdef uint64_t nans, reaching
    cdef vec peak
    cdef Survey found
    found.nans, found.reaching, found.peak = 0, 0, splat(0)
    for down in range(t.sides[Y].parts):
        for across in range(t.sides[X].parts):
            nans = reaching = 0
            for i in range(t.sides[Y].points):
                for j in range(t.sides[X].points):
                    peak = _peak(_input_at(t, down, across, i, j), depth)
                    nans |= <uint64_t>(any_nan(peak) != 0) << (8 * i + j)
                    reaching |= <uint64_t>reaches(peak, bound) << (8 * i + j)
                    found.peak = at_least(found.peak, peak)
            found.nans |= _seeing(t, part, nans)
            found.reaching |= _seeing(t, part, reaching)
            part += 1
    return found


cdef inline bint _is_even(const Tile* t, vec peak) noexcept nogil:
    """Whether huge inputs are merely the data's scale: every window in the image has its share."""
    cdef const Step* step = t.job.step
    cdef float lanes[16]
    cdef float top = 0
    cdef uint64_t outside = 0
    cdef i64 i
    store(lanes, peak)
    for i in range(LANES):
        top = max(top, lanes[i])
    if top > 1e30:  # the transforms might overflow
        return False
    for i in range(t.sides[Y].outputs):
        if not 0 <= t.corner.y + i * t.sides[Y].spacing < step.axis[Y].extent:
            outside |= _rectangle(1, t.sides[X].outputs) << 8 * i
    for i in range(t.sides[X].outputs):
        if not 0 <= t.corner.x + i * t.sides[X].spacing < step.axis[X].extent:
            outside |= _rectangle(t.sides[Y].outputs, 1) << i
    return (_survey(t, top / EVEN_RATIO).reaching | outside) == _all_outputs(t.sides)


cdef inline bint _is_uniform(const Tile* t) noexcept nogil:
    cdef i64 size = 4 * (t.job.step.input_channels // t.job.step.groups), down, across, i, j
    for down in range(t.sides[Y].parts):
        for across in range(t.sides[X].parts):
            for i in range(t.sides[Y].points):
                for j in range(t.sides[X].points):
                    if memcmp(_input_at(t, down, across, i, j), _input_at(t, 0, 0, 0, 0), size):
                        return False
    return True


cdef inline outlined find_damage(const Tile* t, Damage* damage) noexcept nogil:
    cdef Survey found = _survey(t, HUGE)
    damage.lost, damage.skewed = found.nans, found.reaching & ~found.nans
    if damage.skewed and not damage.lost and _is_even(t, found.peak):
        damage.skewed = 0
    damage.uniform = damage.skewed != 0 and _is_uniform(t)


cdef inline bint needs_transform(const Side* sides, const Damage* damage) noexcept nogil:
    return (damage.lost | damage.skewed) != _all_outputs(sides)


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
    cdef i64 first, term, i
    for first in range(LANES // 4):
        for i in range(4):
            four[i], filters[i] = splat(0), weights + min(4 * first + i, channels - 1) * terms
        term = 0
        while term + LANES <= terms:
            x = load(field + term)
            for i in range(4):
                four[i] = fmadd(x, load(filters[i] + term), four[i])
            term += LANES
        x = load_first(field + term, terms - term)
        for i in range(4):
            sums[4 * first + i] = fmadd(x, load_first(filters[i] + term, terms - term), four[i])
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
        if reaches(_magnitude(old), trusted):
            if not copied:
                _copy_field(t, y, x, field)
                copied = True
            new = filter_sums(field, step.raw_weights + channel * terms, terms, t.outputs - c)
            new = new + load(step.bias + channel)
            store(values + c, where_less(_magnitude(old), splat(trusted), old, new))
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
            if _has(damage.lost, row, column):
                for c in range(width // LANES):
                    store(values + c * LANES, splat(NAN))
            elif same != NULL:
                memcpy(values, same, 4 * width)
            elif _has(damage.skewed, row, column):
                _sum_again(t, y, x, values, 0, field)
                if damage.uniform:
                    same = values
            elif overflowed:
                _sum_again(t, y, x, values, INFINITY, field)
