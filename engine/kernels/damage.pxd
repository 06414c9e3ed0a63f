# Which outputs of a Winograd tile its transforms cannot give.
#
# Those are the outputs that see a NaN or a value that might overflow, and those whose window is
# weaker than the tile's floor (tolerance.pxd). Where most are weak, the tile is transformed again
# with zeros for its inputs above a `cap`, and it is the outputs that see those that go without.
# All this follows from the tile's own inputs, so it is the same in any job.
#
# A set of a tile's outputs has a word for each slice along Z, with a byte for each row and a bit
# for each column.
from libc.math cimport INFINITY, NAN
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memset

from rowband.engine.kernels.parts cimport MOST_POINTS, Side, point_position, tap_position
from rowband.engine.kernels.tolerance cimport floor_share, peak_of
from rowband.engine.simd cimport (
    LANES, any_nan, any_reaches, largest_lane, load, load_first, splat, vec,
)
from rowband.engine.structs cimport (
    Job, View, Window, X, Y, Z, i64, input_step, input_view, line_pitch, voxel,
)


cdef struct Corner:
    i64 y, x, z


cdef struct Tile:
    # Of one group, and one panel of its output channels.
    const Job* job
    const Side* sides
    Corner corner  # of its outputs
    i64 first_input, first_output, outputs


cdef struct Damage:
    bint is_spoilt  # the rest holds only then
    uint64_t outputs[MOST_POINTS]  # all that need repair
    uint64_t lost[MOST_POINTS]  # those that see a NaN
    uint64_t blank[MOST_POINTS]  # those that see only zeros
    bint is_total  # no output in the image is left to the transforms
    bint uniform  # all the tile's pixels are equal, as inside a region with no data


cdef struct Survey:
    float peaks[MOST_POINTS][MOST_POINTS][MOST_POINTS]  # of each output's window, by slice
    uint64_t inside[MOST_POINTS]  # the outputs in the image


cdef struct Slice:
    # Of one part of a tile's inputs.
    i64 down, across  # the part's numbers along Y and X
    i64 z
    i64 first, last  # the slices of the outputs that see it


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
    cdef i64 rows[MOST_POINTS]
    cdef i64 columns[MOST_POINTS]
    cdef i64 slices[MOST_POINTS]
    cdef i64 down = _probes(t.job, &t.sides[Y], Y, t.corner.y, rows), deep = 1, i, j, k
    cdef i64 across = _probes(t.job, &t.sides[X], X, t.corner.x, columns)
    if not 1e-30 < floor_squared < 1e30:  # squares may have underflowed or overflowed
        return False
    slices[0] = 0
    if t.job.step.last_axis == Z:
        deep = _probes(t.job, &t.sides[Z], Z, t.corner.z, slices)
    for k in range(deep):
        for i in range(down):
            start = t.first_input + voxel(source, rows[i], columns[0], slices[k])
            for j in range(across):
                if not _reaches(
                    start + (columns[j] - columns[0]) * line_pitch(source), depth,
                    splat(floor_squared),
                ):
                    return False
    return True


cdef inline i64 _slice_count(const Tile* t) noexcept nogil:
    return t.sides[Y].parts * t.sides[X].parts * t.sides[Z].parts * t.sides[Z].points


cdef inline Slice _slice_of(const Tile* t, i64 number) noexcept nogil:
    """No output sees one that only repeats the last of its part."""
    cdef const Side* side = &t.sides[Z]
    cdef i64 point = number % side.points, part = number // side.points % side.parts
    cdef Slice s
    number //= side.points * side.parts
    s.down, s.across = number // t.sides[X].parts, number % t.sides[X].parts
    s.z = point_position(side, t.corner.z, part, point)
    s.first, s.last = max(point + 1 - side.own_taps[part], 0), min(point + 1, side.outputs)
    return s


cdef inline const float* _input_at(
    const Tile* t, const Slice* s, i64 row, i64 column
) noexcept nogil:
    return t.first_input + voxel(
        input_view(t.job, 0), point_position(&t.sides[Y], t.corner.y, s.down, row),
        point_position(&t.sides[X], t.corner.x, s.across, column), s.z,
    )


cdef inline i64 _point_pitch(const Tile* t) noexcept nogil:
    cdef Window window = t.sides[X].window
    return line_pitch(input_view(t.job, 0)) * window.stride * window.dilation


cdef inline bint _is_inside(const Tile* t, int axis, i64 corner, i64 output) noexcept nogil:
    return 0 <= corner + output * t.sides[axis].spacing < t.job.step.axis[axis].extent


cdef inline void _find_inside(const Tile* t, uint64_t* inside) noexcept nogil:
    """The outputs in the image."""
    cdef uint64_t row = 0, found = 0
    cdef i64 i
    for i in range(t.sides[X].outputs):
        row |= member(0, i) if _is_inside(t, X, t.corner.x, i) else 0
    for i in range(t.sides[Y].outputs):
        found |= row << 8 * i if _is_inside(t, Y, t.corner.y, i) else 0
    for i in range(t.sides[Z].outputs):
        inside[i] = found if _is_inside(t, Z, t.corner.z, i) else 0


cdef inline uint64_t _union(const uint64_t* words, i64 first, i64 last) noexcept nogil:
    cdef uint64_t found = 0
    cdef i64 k
    for k in range(first, last):
        found |= words[k]
    return found


cdef inline uint64_t _reached(const Tile* t, const Slice* s, vec squared) noexcept nogil:
    """The rows and columns of the outputs that see a value as large as the floor in a slice."""
    cdef const float* start
    cdef i64 depth = _depth(t.job), pitch = _point_pitch(t), i, j
    cdef i64 rows = t.sides[Y].own_taps[s.down], columns = t.sides[X].own_taps[s.across]
    cdef uint64_t strong, row, found = 0
    for i in range(t.sides[Y].outputs + rows - 1):
        start, strong, row = _input_at(t, s, i, 0), 0, 0
        for j in range(t.sides[X].outputs + columns - 1):
            strong |= member(0, j) if _reaches(start + j * pitch, depth, squared) else 0
        for j in range(columns):
            row |= strong >> j
        for j in range(min(rows, i + 1)):
            found |= row << 8 * (i - j)
    return found


cdef inline bint is_sound(const Tile* t, float floor_squared) noexcept nogil:
    """As `is_plainly_sound`, but from every pixel. With few channels, a single one is often dim."""
    cdef uint64_t wanting[MOST_POINTS]
    cdef uint64_t reached
    cdef Slice s
    cdef i64 number, k
    _find_inside(t, wanting)
    for number in range(_slice_count(t)):
        s = _slice_of(t, number)
        if _union(wanting, s.first, s.last):
            reached = _reached(t, &s, splat(floor_squared))
            for k in range(s.first, s.last):
                wanting[k] &= ~reached
            if not _union(wanting, 0, t.sides[Z].outputs):
                return True
    return False


cdef inline const float* _first_input(const Tile* t) noexcept nogil:
    cdef Slice s = _slice_of(t, 0)
    return _input_at(t, &s, 0, 0)


cdef inline bint is_uniform(const Tile* t) noexcept nogil:
    cdef const float* first = _first_input(t)
    cdef i64 size = 4 * _depth(t.job), number, i, j
    cdef Slice s
    for number in range(_slice_count(t)):
        s = _slice_of(t, number)
        for i in range(t.sides[Y].points):
            for j in range(t.sides[X].points):
                if memcmp(_input_at(t, &s, i, j), first, size):
                    return False
    return True


cdef inline bint is_blank(const Tile* t) noexcept nogil:
    cdef vec peak = peak_of(_first_input(t), _depth(t.job))
    return not any_nan(peak) and largest_lane(peak) == 0 and is_uniform(t)


cdef inline float _larger(float a, float b) noexcept nogil:
    """Or NaN, if either is."""
    return a if a >= b or a != a else b


cdef inline void _survey_slice(const Tile* t, const Slice* s, Survey* found) noexcept nogil:
    cdef float pixels[MOST_POINTS]
    cdef float peak
    cdef vec lanes
    cdef const float* start
    cdef i64 depth = _depth(t.job), pitch = _point_pitch(t), i, j, k, row
    cdef i64 rows = t.sides[Y].own_taps[s.down], columns = t.sides[X].own_taps[s.across]
    for i in range(t.sides[Y].outputs + rows - 1):
        start = _input_at(t, s, i, 0)
        for j in range(t.sides[X].outputs + columns - 1):
            lanes = peak_of(start + j * pitch, depth)
            pixels[j] = NAN if any_nan(lanes) else largest_lane(lanes)
        for j in range(t.sides[X].outputs):
            peak = pixels[j]
            for k in range(1, columns):
                peak = _larger(peak, pixels[j + k])
            for k in range(s.first, s.last):
                for row in range(max(i - rows + 1, 0), min(i + 1, t.sides[Y].outputs)):
                    found.peaks[k][row][j] = _larger(found.peaks[k][row][j], peak)


cdef inline void survey(const Tile* t, Survey* found, Damage* damage) noexcept nogil:
    """It also gives the damage its lost and blank outputs."""
    cdef Slice s
    cdef float peak
    cdef i64 i, j, k
    _find_inside(t, found.inside)
    memset(found.peaks, 0, t.sides[Z].outputs * sizeof(found.peaks[0]))
    for i in range(_slice_count(t)):
        s = _slice_of(t, i)
        _survey_slice(t, &s, found)
    for k in range(t.sides[Z].outputs):
        damage.lost[k] = damage.blank[k] = 0
        for i in range(t.sides[Y].outputs):
            for j in range(t.sides[X].outputs):
                if found.inside[k] & member(i, j):
                    peak = found.peaks[k][i][j]
                    damage.lost[k] |= member(i, j) if peak != peak else 0
                    damage.blank[k] |= member(i, j) if peak == 0 else 0


cdef struct Division:
    # Of the outputs that see numbers up to a cap, and not only zeros.
    uint64_t sound[MOST_POINTS]
    i64 sound_count, weak_count
    float strongest_weak  # of the weak ones' peaks


cdef inline Division divide(
    const Tile* t, const Survey* s, float cap, float floor
) noexcept nogil:
    cdef Division d
    cdef float peak, share
    cdef i64 i, j, k
    memset(&d, 0, sizeof(d))
    for k in range(t.sides[Z].outputs):
        for i in range(t.sides[Y].outputs):
            for j in range(t.sides[X].outputs):
                peak = s.peaks[k][i][j]
                if not s.inside[k] & member(i, j) or not 0 < peak <= cap:
                    continue
                share = floor_share(i, t.sides[Y].outputs) * floor_share(j, t.sides[X].outputs)
                if peak >= floor * share * floor_share(k, t.sides[Z].outputs):
                    d.sound[k], d.sound_count = d.sound[k] | member(i, j), d.sound_count + 1
                else:
                    d.weak_count, d.strongest_weak = d.weak_count + 1, max(d.strongest_weak, peak)
    return d


cdef inline float highest_cap(const Tile* t, const Survey* s) noexcept nogil:
    """The largest peak that the transforms can take without overflow, or else 0."""
    return divide(t, s, 1e30, INFINITY).strongest_weak


cdef inline void conclude(
    const Tile* t, const Survey* s, const Division* d, Damage* damage
) noexcept nogil:
    cdef i64 slices = t.sides[Z].outputs, k
    for k in range(slices):
        damage.outputs[k] = s.inside[k] & ~d.sound[k]
    damage.is_spoilt, damage.is_total = _union(damage.outputs, 0, slices) != 0, not d.sound_count
    damage.uniform = damage.is_total and not _union(damage.lost, 0, slices) and is_uniform(t)
