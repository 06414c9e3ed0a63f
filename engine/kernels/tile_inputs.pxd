# The input transform of a block of Winograd tiles, into a plane for each point.
from rowband.engine.kernels.parts cimport Side, point_position
from rowband.engine.kernels.repair cimport (
    Damage, Tile, find_damage, may_hold_outlier, needs_transform, without_outliers,
)
from rowband.engine.kernels.tile_blocks cimport Block, tile_of
from rowband.engine.kernels.transforms cimport spread
from rowband.engine.simd cimport (
    LANES, bump, fmadd, inlined, load, outlined, rolled, splat, store, vec,
)
from rowband.engine.structs cimport INTEGERS, View, X, Y, i64, input_view, pixel, round_up


cdef enum Reading:
    WHOLE  # a window of one part
    SPLIT
    EXACT  # any window of integers
    CLEANING  # any window, without its outliers


cdef inline inlined _spread_part(
    int down, int across, Reading reading, const Block* b, i64 tile, i64 y_part, i64 x_part,
    float* first, vec* sum_of_squares,
) noexcept nogil:
    cdef const View* source = input_view(b.job, 0)
    cdef const Side* side = &b.sides[X]
    cdef const float* rows[8]
    cdef i64 offsets[8]
    cdef vec line[8]
    cdef vec result[8]
    cdef vec half[8][8]
    cdef vec squares = sum_of_squares[0], row_squares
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
        i = 0
        while i < down:
            start = rows[i] + c
            for j in range(across):
                if reading == WHOLE:
                    line[j], start = load(start), bump(start, pitch)
                else:
                    line[j] = load(start + offsets[j])
                if reading == CLEANING:
                    line[j] = without_outliers(line[j])
            row_squares = line[0] * line[0]
            for j in range(1, across):
                row_squares = fmadd(line[j], line[j], row_squares)
            squares = squares + row_squares
            spread(across, reading == EXACT, line, result)
            for j in range(across):
                half[j][i] = result[j]
            i = rolled(i + 1) if down > 1 else 1
        target = first + c * tiles
        i = 0
        while i < across:
            spread(down, reading == EXACT, half[i], result)
            for j in range(down):
                store(target, result[j])
                target = bump(target, plane)
            i = rolled(i + 1) if down > 1 else i + 1
        c += LANES
    sum_of_squares[0] = squares


cdef inline inlined _spread_tile(
    int down, int across, Reading reading, const Block* b, i64 tile, vec* sum_of_squares
) noexcept nogil:
    cdef float* target = <float*>b.planes.spread + tile * LANES
    cdef i64 y_part, x_part
    sum_of_squares[0] = splat(0)
    for y_part in range(1 if reading == WHOLE else b.sides[Y].parts):
        for x_part in range(1 if reading == WHOLE else b.sides[X].parts):
            _spread_part(down, across, reading, b, tile, y_part, x_part, target, sum_of_squares)
            target += round_up(b.planes.depth, LANES) * b.planes.tiles


cdef inline outlined _clean_tile(const Block* b, i64 tile) noexcept nogil:
    """Transform a tile again without its outliers, if it has any and an output needs that."""
    cdef Tile t = tile_of(b, tile)
    cdef Damage* damage = &b.damage[tile]
    cdef i64 points = b.sides[Y].points
    cdef vec unused
    find_damage(&t, damage)
    if not (damage.lost or damage.skewed) or not needs_transform(b.sides, damage):
        return
    if points == 1:
        _spread_tile(1, 8, CLEANING, b, tile, &unused)
    elif points == 4:
        _spread_tile(4, 4, CLEANING, b, tile, &unused)
    elif points == 6:
        _spread_tile(6, 6, CLEANING, b, tile, &unused)
    else:
        _spread_tile(8, 8, CLEANING, b, tile, &unused)


cdef inline inlined _spread_tiles(
    int down, int across, Reading reading, const Block* b
) noexcept nogil:
    cdef vec sum_of_squares
    cdef i64 tile
    for tile in range(b.planes.tiles):
        _spread_tile(down, across, reading, b, tile, &sum_of_squares)
        b.damage[tile].lost = b.damage[tile].skewed = 0
        if reading != EXACT and may_hold_outlier(sum_of_squares):
            _clean_tile(b, tile)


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
