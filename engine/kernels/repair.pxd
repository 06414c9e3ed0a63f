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

from rowband.engine.simd cimport (
    LANES, any_nan, at_least, fmadd, load, load_first, maximum, outlined, splat, store, transpose,
    vec, where_less,
)
from rowband.engine.structs cimport Job, Step, View, X, Y, i64, input_view, pixel, round_up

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


cdef inline uint64_t _seeing(const Step* step, uint64_t inputs) noexcept nogil:
    """The outputs whose window holds one of some inputs."""
    cdef uint64_t across = 0, down = 0
    cdef i64 tap
    for tap in range(step.window[X].size):
        across |= inputs >> tap
    for tap in range(step.window[Y].size):
        down |= across >> 8 * tap
    return down & _rectangle(step.tile, step.tile)


cdef inline const float* _input_at(const Tile* t, i64 row, i64 column) noexcept nogil:
    cdef const Step* step = t.job.step
    return t.first_input + pixel(
        input_view(t.job, 0),
        t.corner.y - step.window[Y].before + row * step.window[Y].dilation,
        t.corner.x - step.window[X].before + column * step.window[X].dilation,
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


cdef inline bint _is_even(const Tile* t, const vec* peaks, i64 points) noexcept nogil:
    """Whether huge inputs are merely the data's scale: every window in the image has its share."""
    cdef const Step* step = t.job.step
    cdef vec peak = splat(0)
    cdef float lanes[16]
    cdef float top = 0
    cdef uint64_t large = 0, outside = 0
    cdef i64 i, j
    for i in range(points * points):
        peak = at_least(peak, peaks[i])
    store(lanes, peak)
    for i in range(LANES):
        top = max(top, lanes[i])
    if top > 1e30:  # the transforms might overflow
        return False
    for i in range(points):
        for j in range(points):
            large |= <uint64_t>reaches(peaks[i * points + j], top / EVEN_RATIO) << (8 * i + j)
    for i in range(step.tile):
        if not 0 <= t.corner.y + i * step.window[Y].dilation < step.axis[Y].extent:
            outside |= _rectangle(1, step.tile) << 8 * i
        if not 0 <= t.corner.x + i * step.window[X].dilation < step.axis[X].extent:
            outside |= _rectangle(step.tile, 1) << i
    return (_seeing(step, large) | outside) == _rectangle(step.tile, step.tile)


cdef inline bint _is_uniform(const Tile* t, i64 points, i64 depth) noexcept nogil:
    cdef i64 i, j
    for i in range(points):
        for j in range(points):
            if memcmp(_input_at(t, i, j), _input_at(t, 0, 0), 4 * depth):
                return False
    return True


cdef inline outlined find_damage(const Tile* t, Damage* damage) noexcept nogil:
    cdef const Step* step = t.job.step
    cdef i64 points = step.tile + step.window[Y].size - 1, i, j
    cdef i64 depth = step.input_channels // step.groups
    cdef i64 pitch = input_view(t.job, 0).pixel_stride * step.window[X].dilation
    cdef const float* row
    cdef vec peaks[64]
    cdef vec peak
    cdef uint64_t nans = 0, outliers = 0
    for i in range(points):
        row = _input_at(t, i, 0)
        for j in range(points):
            peaks[i * points + j] = peak = _peak(row + j * pitch, depth)
            nans |= <uint64_t>(any_nan(peak) != 0) << (8 * i + j)
            outliers |= <uint64_t>reaches(peak, HUGE) << (8 * i + j)
    if outliers and not nans and _is_even(t, peaks, points):
        outliers = 0
    damage.lost = _seeing(step, nans)
    damage.skewed = _seeing(step, outliers) & ~damage.lost
    damage.uniform = damage.skewed != 0 and _is_uniform(t, points, depth)


cdef inline bint needs_transform(const Step* step, const Damage* damage) noexcept nogil:
    return (damage.lost | damage.skewed) != _rectangle(step.tile, step.tile)


cdef inline void _copy_field(const Tile* t, i64 row, i64 column, float* field) noexcept nogil:
    """Copy what one output sees, in the weights' order."""
    cdef const Step* step = t.job.step
    cdef i64 size = step.window[Y].size, depth = step.input_channels // step.groups, i, j, c
    cdef const float* values
    for i in range(size):
        for j in range(size):
            values = _input_at(t, row + i, column + j)
            for c in range(depth):
                field[(c * size + i) * size + j] = values[c]


cdef inline vec _sums(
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
    const Tile* t, i64 row, i64 column, float* values, float trusted, float* field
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
                _copy_field(t, row, column, field)
                copied = True
            new = _sums(field, step.raw_weights + channel * terms, terms, t.outputs - c)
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
    for row in range(job.step.tile):
        y = t.corner.y + row * job.step.window[Y].dilation
        for column in range(job.step.tile if job.top <= y < job.bottom else 0):
            x = t.corner.x + column * job.step.window[X].dilation
            if not job.left <= x < job.right:
                continue
            values = pixel(job.out, y, x) + t.first_output
            if _has(damage.lost, row, column):
                for c in range(width // LANES):
                    store(values + c * LANES, splat(NAN))
            elif same != NULL:
                memcpy(values, same, 4 * width)
            elif _has(damage.skewed, row, column):
                _sum_again(t, row, column, values, 0, field)
                if damage.uniform:
                    same = values
            elif overflowed:
                _sum_again(t, row, column, values, INFINITY, field)
