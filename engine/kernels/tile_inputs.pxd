# The input transform of a block of Winograd tiles, into a plane for each point.
from libc.math cimport sqrtf
from libc.stdint cimport int16_t

from rowband.engine.kernels.damage cimport (
    Damage, Division, Survey, Tile, conclude, divide, highest_cap, is_blank, is_plainly_sound,
    is_sound, survey,
)
from rowband.engine.kernels.parts cimport MOST_POINTS, Side, point_position
from rowband.engine.kernels.tile_blocks cimport Block, tile_of
from rowband.engine.kernels.tolerance cimport Energies, floor_squared
from rowband.engine.kernels.transforms cimport spread
from rowband.engine.simd cimport (
    LANES, at_least, bump, first_of, fmadd, inlined, load, magnitude, outlined, prefetch_far,
    rolled, splat, store, store_shorts, vec, where_equal, where_less,
)
from rowband.engine.structs cimport (
    INTEGERS, View, X, Y, Z, i64, input_view, line_pitch, round_up, voxel,
)


cdef enum Reading:
    WHOLE  # a window of one part
    SPLIT
    EXACT  # any window of integers, whose points are stored as int16
    CAPPED  # any window, with zeros for what is above a cap, and energies in units of that


cdef inline vec _capped(vec x, vec cap) noexcept nogil:
    return where_less(magnitude(x), cap, x, where_equal(magnitude(x), cap, x, splat(0)))


cdef struct Points:
    # Where one part of a tile is read.
    const float* rows[MOST_POINTS][MOST_POINTS]  # by slice
    i64 offsets[MOST_POINTS]  # of the columns, unless the window is whole
    i64 pitch  # of them, if it is
    i64 ahead  # to the same point of a volume's next tile, or 0


cdef inline inlined _spread_slice(
    int down, int across, Reading reading, const Points* p, i64 k, i64 c, float cap, float* target,
    i64 plane, vec* squares,
) noexcept nogil:
    """One vector of channels."""
    cdef vec line[MOST_POINTS]
    cdef vec result[MOST_POINTS]
    cdef vec half[MOST_POINTS][MOST_POINTS]
    cdef vec row_squares, term
    cdef const float* start
    cdef i64 i = 0, j, pitch = p.pitch
    while i < down:
        start = p.rows[k][i] + c
        for j in range(across if p.ahead else 0):
            prefetch_far(start + p.ahead + (j * pitch if reading == WHOLE else p.offsets[j]))
        for j in range(across):
            if reading == WHOLE:
                line[j], start = load(start), bump(start, pitch)
            else:
                line[j] = load(start + p.offsets[j])
            if reading == CAPPED:
                line[j] = _capped(line[j], splat(cap))
        for j in range(across):
            term = line[j] * splat(1 / cap) if reading == CAPPED else line[j]
            row_squares = fmadd(term, term, row_squares) if j else term * term
        squares[0] = squares[0] + row_squares
        spread(across, reading == EXACT, line, result)
        for j in range(across):
            half[j][i] = result[j]
        i = rolled(i + 1) if down > 1 else 1
    i = 0
    while i < across:
        spread(down, reading == EXACT, half[i], result)
        for j in range(down):
            if reading == EXACT:
                store_shorts(<int16_t*>target, result[j])
            else:
                store(target, result[j])
            target = bump(target, plane)
        i = rolled(i + 1) if down > 1 else i + 1


cdef inline inlined _spread_part(
    int down, int across, Reading reading, const Block* b, i64 tile, const i64* part, i64 first,
    float cap, Energies* energies,
) noexcept nogil:
    """`part` has its number along each axis, and `first` is its place among a plane's points."""
    cdef const View* source = input_view(b.job, 0)
    cdef const Side* side = &b.sides[X]
    cdef Points p
    cdef vec squares
    cdef i64 plane = b.planes.spread_pitch, tiles = b.planes.tiles, depth = b.planes.depth, c = 0
    cdef i64 x = point_position(side, b.corners[tile].x, part[X], 0), i, k, y, z
    cdef i64 slices = b.planes.slices
    cdef float* target
    p.pitch = line_pitch(source) * side.window.dilation * side.window.stride
    p.ahead = b.sides[Z].outputs * b.sides[Z].window.stride * source.pixel_stride * (slices > 1)
    for k in range(slices):
        z = point_position(&b.sides[Z], b.corners[tile].z, part[Z], k)
        for i in range(down):
            y = point_position(&b.sides[Y], b.corners[tile].y, part[Y], i)
            p.rows[k][i] = b.first_input + voxel(source, y, x, z)
    for i in range(0 if reading == WHOLE else across):
        p.offsets[i] = min(i, side.outputs + side.own_taps[part[X]] - 2) * p.pitch
    while c < depth:
        squares = splat(0)
        target = <float*>b.planes.spread + (first + c * tiles) // (2 if reading == EXACT else 1)
        for k in range(slices):
            _spread_slice(
                down, across, reading, &p, k, c, cap, target + k * plane, slices * plane, &squares
            )
        if depth - c < LANES:
            squares = first_of(squares, depth - c)
        energies.largest = at_least(energies.largest, squares)
        energies.total = energies.total + squares
        c += LANES


cdef inline inlined _spread_tile(
    int down, int across, Reading reading, const Block* b, i64 tile, float cap, Energies* energies
) noexcept nogil:
    cdef i64 part[3]
    cdef i64 first = tile * LANES, y_part, x_part, z_part
    energies.largest = energies.total = splat(0)
    for y_part in range(1 if reading == WHOLE else b.sides[Y].parts):
        for x_part in range(1 if reading == WHOLE else b.sides[X].parts):
            for z_part in range(1 if reading == WHOLE else b.sides[Z].parts):
                part[Y], part[X], part[Z] = y_part, x_part, z_part
                _spread_part(down, across, reading, b, tile, part, first, cap, energies)
                first += round_up(b.planes.depth, LANES) * b.planes.tiles


cdef inline float _spread_capped(const Block* b, i64 tile, float cap) noexcept nogil:
    """Returns the floor of what is left."""
    cdef i64 points = b.sides[Y].points
    cdef Energies energies
    if points == 1:
        _spread_tile(1, 8, CAPPED, b, tile, cap, &energies)
    elif points == 4:
        _spread_tile(4, 4, CAPPED, b, tile, cap, &energies)
    elif points == 6:
        _spread_tile(6, 6, CAPPED, b, tile, cap, &energies)
    else:
        _spread_tile(8, 8, CAPPED, b, tile, cap, &energies)
    return cap * sqrtf(floor_squared(&b.tolerance, &energies))


cdef inline outlined _find_damage(const Block* b, i64 tile, float squared) noexcept nogil:
    """Lower the tile's cap until most outputs under it are sound. `squared` is its first floor."""
    cdef Tile t = tile_of(b, tile)
    cdef Damage* damage = &b.damage[tile]
    cdef Survey s
    cdef Division d
    if squared == 0 and is_blank(&t):
        return  # zeros give zeros
    cdef bint is_spread = 1e-30 < squared < 1e30
    if is_spread and is_sound(&t, squared):
        return
    survey(&t, &s, damage)
    cdef float cap = highest_cap(&t, &s), floor = sqrtf(squared)
    d = divide(&t, &s, 0, 0)
    while cap > 0:
        d = divide(&t, &s, cap, floor if is_spread else _spread_capped(b, tile, cap))
        # Where even the strongest window is weak, a lower cap would do no better.
        if d.weak_count <= d.sound_count or d.strongest_weak == cap:
            break
        cap, is_spread = d.strongest_weak, False
    conclude(&t, &s, &d, damage)


cdef inline inlined _spread_tiles(
    int down, int across, Reading reading, const Block* b
) noexcept nogil:
    cdef Energies energies
    cdef Tile t
    cdef float squared
    cdef i64 tile
    for tile in range(b.planes.tiles):
        _spread_tile(down, across, reading, b, tile, 0, &energies)
        b.damage[tile].is_spoilt = False
        if reading != EXACT:
            t, squared = tile_of(b, tile), floor_squared(&b.tolerance, &energies)
            if not is_plainly_sound(&t, b.planes.depth, squared):
                _find_damage(b, tile, squared)


cdef inline inlined _spread_squares(Reading reading, const Block* b) noexcept nogil:
    if b.sides[Y].points == 4:
        _spread_tiles(4, 4, reading, b)
    elif b.sides[Y].points == 6:
        _spread_tiles(6, 6, reading, b)
    else:
        _spread_tiles(8, 8, reading, b)


cdef inline outlined _spread_whole(const Block* b) noexcept nogil:
    _spread_squares(WHOLE, b)


cdef inline outlined _spread_split(const Block* b) noexcept nogil:
    if b.sides[Y].points == 1:
        _spread_tiles(1, 8, SPLIT, b)
    else:
        _spread_squares(SPLIT, b)


cdef inline outlined _spread_exact(const Block* b) noexcept nogil:
    if b.sides[Y].points == 4:
        _spread_tiles(4, 4, EXACT, b)
    else:
        _spread_tiles(6, 6, EXACT, b)


cdef inline void spread_block(const Block* b) noexcept nogil:
    if b.planes.arithmetic == INTEGERS:
        _spread_exact(b)
    elif b.planes.parts == 1 and b.sides[Y].points > 1 and not b.planes.idle_parts[X]:
        _spread_whole(b)
    else:
        _spread_split(b)
