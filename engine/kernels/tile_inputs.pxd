# The input transform of a block of Winograd tiles, into a plane for each point.
from libc.math cimport sqrtf

from rowband.engine.kernels.damage cimport (
    Damage, Division, Survey, Tile, divide, highest_cap, is_blank, is_plainly_sound, is_sound,
    is_uniform, survey,
)
from rowband.engine.kernels.parts cimport Side, point_position
from rowband.engine.kernels.tile_blocks cimport Block, tile_of
from rowband.engine.kernels.tolerance cimport Energies, floor_squared
from rowband.engine.kernels.transforms cimport spread
from rowband.engine.simd cimport (
    LANES, at_least, bump, first_of, fmadd, inlined, load, magnitude, outlined, rolled, splat,
    store, vec, where_equal, where_less,
)
from rowband.engine.structs cimport INTEGERS, View, X, Y, i64, input_view, pixel, round_up


cdef enum Reading:
    WHOLE  # a window of one part
    SPLIT
    EXACT  # any window of integers
    CAPPED  # any window, with zeros for what is above a cap, and energies in units of that


cdef inline vec _capped(vec x, vec cap) noexcept nogil:
    return where_less(magnitude(x), cap, x, where_equal(magnitude(x), cap, x, splat(0)))


cdef inline inlined _spread_part(
    int down, int across, Reading reading, const Block* b, i64 tile, i64 y_part, i64 x_part,
    float* first, float cap, Energies* energies,
) noexcept nogil:
    cdef const View* source = input_view(b.job, 0)
    cdef const Side* side = &b.sides[X]
    cdef const float* rows[8]
    cdef i64 offsets[8]
    cdef vec line[8]
    cdef vec result[8]
    cdef vec half[8][8]
    cdef vec squares, row_squares, term
    cdef i64 pitch = source.pixel_stride * side.window.dilation * side.window.stride
    cdef i64 plane = b.planes.spread_pitch, tiles = b.planes.tiles, depth = b.planes.depth, c = 0
    cdef i64 x = point_position(side, b.corners[tile].x, x_part, 0), i, j
    cdef const float* start
    cdef float* target
    for i in range(down):
        j = point_position(&b.sides[Y], b.corners[tile].y, y_part, i)
        rows[i] = b.first_input + pixel(source, j, x)
    for j in range(0 if reading == WHOLE else across):
        offsets[j] = min(j, side.outputs + side.own_taps[x_part] - 2) * pitch
    while c < depth:
        i, squares = 0, splat(0)
        while i < down:
            start = rows[i] + c
            for j in range(across):
                if reading == WHOLE:
                    line[j], start = load(start), bump(start, pitch)
                else:
                    line[j] = load(start + offsets[j])
                if reading == CAPPED:
                    line[j] = _capped(line[j], splat(cap))
            for j in range(across):
                term = line[j] * splat(1 / cap) if reading == CAPPED else line[j]
                row_squares = fmadd(term, term, row_squares) if j else term * term
            squares = squares + row_squares
            spread(across, reading == EXACT, line, result)
            for j in range(across):
                half[j][i] = result[j]
            i = rolled(i + 1) if down > 1 else 1
        if depth - c < LANES:
            squares = first_of(squares, depth - c)
        energies.largest = at_least(energies.largest, squares)
        energies.total = energies.total + squares
        target = first + c * tiles
        i = 0
        while i < across:
            spread(down, reading == EXACT, half[i], result)
            for j in range(down):
                store(target, result[j])
                target = bump(target, plane)
            i = rolled(i + 1) if down > 1 else i + 1
        c += LANES


cdef inline inlined _spread_tile(
    int down, int across, Reading reading, const Block* b, i64 tile, float cap, Energies* energies
) noexcept nogil:
    cdef float* target = <float*>b.planes.spread + tile * LANES
    cdef i64 y_part, x_part
    energies.largest = energies.total = splat(0)
    for y_part in range(1 if reading == WHOLE else b.sides[Y].parts):
        for x_part in range(1 if reading == WHOLE else b.sides[X].parts):
            _spread_part(down, across, reading, b, tile, y_part, x_part, target, cap, energies)
            target += round_up(b.planes.depth, LANES) * b.planes.tiles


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
    survey(&t, &s)
    cdef float cap = highest_cap(&t, &s), floor = sqrtf(squared)
    d.sound = 0
    while cap > 0:
        d = divide(&t, &s, cap, floor if is_spread else _spread_capped(b, tile, cap))
        # Where even the strongest window is weak, a lower cap would do no better.
        if d.weak_count <= d.sound_count or d.strongest_weak == cap:
            break
        cap, is_spread = d.strongest_weak, False
    damage.outputs, damage.is_total = s.inside & ~d.sound, not d.sound
    damage.lost, damage.blank = s.lost, s.blank
    damage.uniform = damage.is_total and not s.lost and is_uniform(&t)


cdef inline inlined _spread_tiles(
    int down, int across, Reading reading, const Block* b
) noexcept nogil:
    cdef Energies energies
    cdef Tile t
    cdef float squared
    cdef i64 tile
    for tile in range(b.planes.tiles):
        _spread_tile(down, across, reading, b, tile, 0, &energies)
        b.damage[tile].outputs = 0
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
    elif b.planes.parts == 1 and b.sides[Y].points > 1 and not b.planes.narrow_parts:
        _spread_whole(b)
    else:
        _spread_split(b)
