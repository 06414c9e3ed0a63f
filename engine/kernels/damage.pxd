# Which outputs of a Winograd tile its transforms cannot give.
#
# Those are the outputs that see a NaN or a value that might overflow, and those whose window is
# weaker than the tile's floor (tolerance.pxd). Where most are weak, the tile is transformed again
# with zeros for its inputs above a `cap`, and it is the outputs that see those that go without.
# All this follows from the tile's own inputs, so it is the same in any job.
#
# A set of a tile's outputs is a word, with a byte for each row and a bit for each column.
from libc.math cimport INFINITY, NAN
from libc.stdint cimport uint64_t
from libc.string cimport memcmp

from rowband.engine.kernels.parts cimport Side, point_position, tap_position
from rowband.engine.kernels.tolerance cimport floor_share, peak_of
from rowband.engine.simd cimport (
    LANES, any_nan, any_reaches, largest_lane, load, load_first, splat, vec,
)
from rowband.engine.structs cimport Job, View, Window, X, Y, i64, input_step, input_view, pixel


cdef struct Corner:
    i64 y, x


cdef struct Tile:
    # Of one group, and one panel of its output channels.
    const Job* job
    const Side* sides
    Corner corner  # of its outputs
    i64 first_input, first_output, outputs


cdef struct Damage:
    uint64_t outputs  # all that need repair. The rest of this holds only if there are some.
    uint64_t lost  # those that see a NaN
    uint64_t blank  # those that see only zeros
    bint is_total  # no output in the image is left to the transforms
    bint uniform  # all the tile's pixels are equal, as inside a region with no data


cdef struct Survey:
    float peaks[8][8]  # of each output's window
    uint64_t inside  # the outputs in the image
    uint64_t lost, blank


cdef inline uint64_t member(i64 row, i64 column) noexcept nogil:
    return <uint64_t>1 << (8 * row + column)


cdef inline i64 _depth(const Job* job) noexcept nogil:
    return job.step.input_channels // job.step.groups


cdef inline i64 _probes(
    const Job* job, const Side* side, int axis, i64 corner, i64* positions
) noexcept nogil:
    """A few places along an axis, one of which is in the window of each output in the image."""
    cdef i64 end = min(corner + side.outputs * side.spacing, job.step.axis[axis].extent)
    cdef i64 extent = input_step(job, 0).axis[axis].extent, count = 0, tap, sharing
    while corner < 0:
        corner += side.spacing
    while corner < end:
        tap, sharing = side.window.size - 1, side.sharing
        while tap and tap_position(side, corner, tap) >= extent:
            tap -= 1
            sharing -= (sharing - 1) * side.window.stride > tap
        positions[count] = tap_position(side, corner, tap)
        corner, count = corner + sharing * side.spacing, count + 1
    return count


cdef inline bint _reaches(const float* values, i64 count, vec squared) noexcept nogil:
    cdef vec x
    while count > LANES:
        x = load(values)
        if any_reaches(x * x, squared):
            return True
        values, count = values + LANES, count - LANES
    x = load_first(values, count)
    return any_reaches(x * x, squared)


cdef inline bint is_plainly_sound(const Tile* t, i64 depth, float floor_squared) noexcept nogil:
    """A quick test, which nearly every tile of ordinary data passes."""
    cdef const View* source = input_view(t.job, 0)
    cdef const float* start
    cdef i64 rows[8]
    cdef i64 columns[8]
    cdef i64 down = _probes(t.job, &t.sides[Y], Y, t.corner.y, rows), i, j
    cdef i64 across = _probes(t.job, &t.sides[X], X, t.corner.x, columns)
    if not 1e-30 < floor_squared < 1e30:  # squares may have underflowed or overflowed
        return False
    for i in range(down):
        start = t.first_input + pixel(source, rows[i], source.left)
        for j in range(across):
            if not _reaches(
                start + (columns[j] - source.left) * source.pixel_stride, depth,
                splat(floor_squared),
            ):
                return False
    return True


cdef inline const float* _input_at(
    const Tile* t, i64 down, i64 across, i64 row, i64 column
) noexcept nogil:
    """A point of the part with these numbers along the two axes."""
    return t.first_input + pixel(
        input_view(t.job, 0),
        point_position(&t.sides[Y], t.corner.y, down, row),
        point_position(&t.sides[X], t.corner.x, across, column),
    )


cdef inline i64 _point_pitch(const Tile* t) noexcept nogil:
    cdef Window window = t.sides[X].window
    return input_view(t.job, 0).pixel_stride * window.stride * window.dilation


cdef inline bint _is_inside(const Tile* t, int axis, i64 corner, i64 output) noexcept nogil:
    return 0 <= corner + output * t.sides[axis].spacing < t.job.step.axis[axis].extent


cdef inline uint64_t _inside(const Tile* t) noexcept nogil:
    """The outputs in the image."""
    cdef uint64_t row = 0, found = 0
    cdef i64 i
    for i in range(t.sides[X].outputs):
        row |= member(0, i) if _is_inside(t, X, t.corner.x, i) else 0
    for i in range(t.sides[Y].outputs):
        found |= row << 8 * i if _is_inside(t, Y, t.corner.y, i) else 0
    return found


cdef inline uint64_t _reached(const Tile* t, i64 down, i64 across, vec squared) noexcept nogil:
    """The outputs that see a value as large as the floor, in one part."""
    cdef const float* start
    cdef i64 depth = _depth(t.job), pitch = _point_pitch(t), i, j
    cdef i64 rows = t.sides[Y].own_taps[down], columns = t.sides[X].own_taps[across]
    cdef uint64_t strong, row, found = 0
    for i in range(t.sides[Y].outputs + rows - 1):
        start, strong, row = _input_at(t, down, across, i, 0), 0, 0
        for j in range(t.sides[X].outputs + columns - 1):
            strong |= member(0, j) if _reaches(start + j * pitch, depth, squared) else 0
        for j in range(columns):
            row |= strong >> j
        for j in range(min(rows, i + 1)):
            found |= row << 8 * (i - j)
    return found


cdef inline bint is_sound(const Tile* t, float floor_squared) noexcept nogil:
    """As `is_plainly_sound`, but from every pixel. With few channels, a single one is often dim."""
    cdef uint64_t wanting = _inside(t)
    cdef i64 down, across
    for down in range(t.sides[Y].parts):
        for across in range(t.sides[X].parts):
            wanting &= ~_reached(t, down, across, splat(floor_squared))
            if not wanting:
                return True
    return False


cdef inline bint is_uniform(const Tile* t) noexcept nogil:
    cdef const float* first = _input_at(t, 0, 0, 0, 0)
    cdef i64 size = 4 * _depth(t.job), down, across, i, j
    for down in range(t.sides[Y].parts):
        for across in range(t.sides[X].parts):
            for i in range(t.sides[Y].points):
                for j in range(t.sides[X].points):
                    if memcmp(_input_at(t, down, across, i, j), first, size):
                        return False
    return True


cdef inline bint is_blank(const Tile* t) noexcept nogil:
    cdef vec peak = peak_of(_input_at(t, 0, 0, 0, 0), _depth(t.job))
    return not any_nan(peak) and largest_lane(peak) == 0 and is_uniform(t)


cdef inline float _larger(float a, float b) noexcept nogil:
    """Or NaN, if either is."""
    return a if a >= b or a != a else b


cdef inline void _survey_part(const Tile* t, i64 down, i64 across, Survey* s) noexcept nogil:
    cdef float pixels[8]
    cdef float peak
    cdef vec lanes
    cdef const float* start
    cdef i64 depth = _depth(t.job), pitch = _point_pitch(t), i, j, k
    cdef i64 rows = t.sides[Y].own_taps[down], columns = t.sides[X].own_taps[across]
    for i in range(t.sides[Y].outputs + rows - 1):
        start = _input_at(t, down, across, i, 0)
        for j in range(t.sides[X].outputs + columns - 1):
            lanes = peak_of(start + j * pitch, depth)
            pixels[j] = NAN if any_nan(lanes) else largest_lane(lanes)
        for j in range(t.sides[X].outputs):
            peak = pixels[j]
            for k in range(1, columns):
                peak = _larger(peak, pixels[j + k])
            for k in range(max(i - rows + 1, 0), min(i + 1, t.sides[Y].outputs)):
                s.peaks[k][j] = _larger(s.peaks[k][j], peak)


cdef inline void survey(const Tile* t, Survey* s) noexcept nogil:
    cdef i64 i, j
    s.inside, s.lost, s.blank = _inside(t), 0, 0
    for i in range(8):
        for j in range(8):
            s.peaks[i][j] = 0
    for i in range(t.sides[Y].parts):
        for j in range(t.sides[X].parts):
            _survey_part(t, i, j, s)
    for i in range(t.sides[Y].outputs):
        for j in range(t.sides[X].outputs):
            if s.inside & member(i, j):
                s.lost |= member(i, j) if s.peaks[i][j] != s.peaks[i][j] else 0
                s.blank |= member(i, j) if s.peaks[i][j] == 0 else 0


cdef struct Division:
    # Of the outputs that see numbers up to a cap, and not only zeros.
    uint64_t sound
    i64 sound_count, weak_count
    float strongest_weak  # of the weak ones' peaks


cdef inline Division divide(
    const Tile* t, const Survey* s, float cap, float floor
) noexcept nogil:
    cdef Division d
    cdef float peak, share
    cdef i64 i, j
    d.sound = d.sound_count = d.weak_count = 0
    d.strongest_weak = 0
    for i in range(t.sides[Y].outputs):
        for j in range(t.sides[X].outputs):
            peak = s.peaks[i][j]
            if not s.inside & member(i, j) or not 0 < peak <= cap:
                continue
            share = floor_share(i, t.sides[Y].outputs) * floor_share(j, t.sides[X].outputs)
            if peak >= floor * share:
                d.sound, d.sound_count = d.sound | member(i, j), d.sound_count + 1
            else:
                d.weak_count, d.strongest_weak = d.weak_count + 1, max(d.strongest_weak, peak)
    return d


cdef inline float highest_cap(const Tile* t, const Survey* s) noexcept nogil:
    """The largest peak that the transforms can take without overflow, or else 0."""
    return divide(t, s, 1e30, INFINITY).strongest_weak
