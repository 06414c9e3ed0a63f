# The matrix product of one Winograd plane: [tile, input channel] times [input channel, panel].
#
# The left matrix is stored [part][channel vector][tile][lane], as the input transform writes it, so
# a register tile reads it at constant offsets from one pointer. Rounded to 16-bit integers, a
# vector of channels is half as long.
from libc.stdint cimport uint64_t

from rowband.engine.kernels.lookahead cimport Lookahead, fetch, fetch_lines
from rowband.engine.simd cimport (
    LANES, REGISTERS, SHORTS, SINGLE, VNNI, Form, add_fours_4x3, dot_pairs, fmadd, from_integers,
    has_vnni, inlined, load, outlined, prefetch_far, settled, splat, splat_bits, store, takes_fours,
    vec,
)
from rowband.engine.structs cimport CACHE_LINE, FLOATS, Arithmetic, X, Y, Z, ceil_div, i64, round_up

cdef enum:
    MOST_TILES = 12
    LONG_PRODUCT = 96  # multiply-adds per tile and plane


cdef struct Planes:
    # Products for `count` planes, whose weights follow one another.
    const float* spread
    const float* weights
    float* products  # [tile][panel channel] in each plane
    i64 count, spread_pitch, product_pitch
    i64 tiles, parts, depth, vectors  # the depth is that of one part
    # Planes are [column][row][slice]. At a tile's last point along each axis, the weights of these
    # parts are zeros.
    i64 rows, slices
    uint64_t idle_parts[3]
    i64 first, last  # the planes in hand: whole runs of slices
    Arithmetic arithmetic
    float* scales  # of ROUNDED rows, [plane][tile]; otherwise NULL
    i64 scale_pitch
    Lookahead* rows_ahead


cdef struct Pass:
    # Of one register tile over a plane.
    const float* left
    const float* weights
    float* products
    const float* scales
    uint64_t idle_parts
    const char* ahead
    i64 ahead_step


cdef inline bint hides_fetching(const Planes* p) noexcept nogil:
    return p.parts * p.depth * p.vectors >= LONG_PRODUCT


cdef inline inlined _add_term(
    Form form, int tiles, int vectors, const float* left, const float* weights, vec[4]* sums
) noexcept nogil:
    cdef vec w[4]
    cdef vec x
    cdef int i, j
    for j in range(vectors):
        w[j] = load(weights + j * LANES)
        w[j] = w[j] if form == SINGLE else settled(w[j])
    for i in range(tiles):
        x = splat(left[i * LANES]) if form == SINGLE else splat_bits(left + i * LANES // 2)
        for j in range(vectors):
            if form == SINGLE:
                sums[i][j] = fmadd(x, w[j], sums[i][j])
            else:
                sums[i][j] = settled(dot_pairs(form == VNNI, x, w[j], sums[i][j]))


cdef inline inlined _plane_tile(
    Form form, bint split, int tiles, int vectors, const Planes* p, Pass one
) noexcept nogil:
    cdef vec sums[MOST_TILES][4]
    cdef int run = LANES if form == SINGLE else LANES // 2, i, j, k
    cdef i64 terms = p.depth if form == SINGLE else (p.depth + 1) // 2
    cdef i64 left_pitch = p.tiles * run, depth, part
    cdef const float* left = one.left
    cdef const float* weights = one.weights + (0 if form == SINGLE else vectors * LANES)
    cdef const char* ahead = one.ahead
    cdef const float* term
    cdef const float* end
    cdef const float* rows[4]
    for i in range(4):
        rows[i] = left + i * LANES
    for i in range(tiles):
        for j in range(vectors):
            sums[i][j] = splat(0)
    for part in range(p.parts if split else 1):
        depth = terms
        if split and one.idle_parts >> part & 1:
            left += ceil_div(terms, run) * left_pitch
            weights += terms * vectors * LANES
            continue
        # A tile of 16 registers has no time to prefetch and count at every term.
        while REGISTERS < 32 and depth >= run:
            fetch_lines(ahead, one.ahead_step // CACHE_LINE)
            ahead += one.ahead_step
            if takes_fours(form, tiles, vectors):
                add_fours_4x3(rows, left - one.left, weights, sums)
                add_fours_4x3(rows, left - one.left + 4, weights + 12 * LANES, sums)
            for k in range(0 if takes_fours(form, tiles, vectors) else run):
                _add_term(form, tiles, vectors, left + k, weights + k * vectors * LANES, sums)
            weights += run * vectors * LANES
            left += left_pitch
            depth -= run
        while depth > 0:
            term = left
            end = left + min(depth, run)
            while True:
                # A tile one vector wide is bound by its loads, and its weights are few.
                if vectors > 1 and REGISTERS == 32:
                    prefetch_far(ahead)
                    ahead += one.ahead_step
                _add_term(form, tiles, vectors, term, weights, sums)
                weights += vectors * LANES
                term += 1
                if term == end:
                    break
            left += left_pitch
            depth -= run
    if form != SINGLE and one.scales != NULL:
        for i in range(tiles):
            for j in range(vectors):
                sums[i][j] = from_integers(sums[i][j]) * load(one.weights + j * LANES)
                sums[i][j] = settled(sums[i][j] * splat(one.scales[i]))
    for i in range(tiles):
        for j in range(vectors):
            store(one.products + (i * vectors + j) * LANES, sums[i][j])


cdef inline inlined _plane_tile_of(
    Form form, bint split, i64 tiles, int most, int vectors, const Planes* p, Pass one
) noexcept nogil:
    if tiles == most:
        _plane_tile(form, split, most, vectors, p, one)
    elif tiles == 11 and most > 11:
        _plane_tile(form, split, 11, vectors, p, one)
    elif tiles == 10 and most > 10:
        _plane_tile(form, split, 10, vectors, p, one)
    elif tiles == 9 and most > 9:
        _plane_tile(form, split, 9, vectors, p, one)
    elif tiles == 8 and most > 8:
        _plane_tile(form, split, 8, vectors, p, one)
    elif tiles == 7 and most > 7:
        _plane_tile(form, split, 7, vectors, p, one)
    elif tiles == 6 and most > 6:
        _plane_tile(form, split, 6, vectors, p, one)
    elif tiles == 5 and most > 5:
        _plane_tile(form, split, 5, vectors, p, one)
    elif tiles == 4 and most > 4:
        _plane_tile(form, split, 4, vectors, p, one)
    elif tiles == 3 and most > 3:
        _plane_tile(form, split, 3, vectors, p, one)
    elif tiles == 2:
        _plane_tile(form, split, 2, vectors, p, one)
    else:
        _plane_tile(form, split, 1, vectors, p, one)


cdef inline inlined _multiply_planes(
    Form form, bint split, int vectors, const Planes* p
) noexcept nogil:
    cdef int most = min(<int>MOST_TILES, (REGISTERS - 1 - (form != SINGLE) - vectors) // vectors)
    cdef int run = LANES if form == SINGLE else LANES // 2
    cdef i64 passes = ceil_div(p.tiles, most), plane, each, tile, tiles
    cdef i64 row = p.first // p.slices % p.rows, deep = 0
    cdef i64 fewest = p.tiles // passes, longer = p.tiles % passes
    cdef i64 depth = p.parts * (p.depth if form == SINGLE else (p.depth + 1) // 2)
    cdef i64 plane_floats = (depth + (form != SINGLE)) * vectors * LANES
    # Between them the passes over one plane fetch the weights of the next: `step` bytes for each
    # term, or on 16 registers for each vector of terms.
    cdef i64 step = min(64, ceil_div(vectors * LANES * 4, passes))
    cdef i64 span = depth * step
    if REGISTERS < 32:
        step = round_up(vectors * LANES * run * 4 // passes, CACHE_LINE) * hides_fetching(p)
        span = depth // run * step
    cdef i64 lines = ceil_div(p.rows_ahead.lines, max(p.count * passes - p.rows_ahead.count, 1))
    cdef Pass one
    one.weights, one.ahead_step, one.scales = p.weights + p.first * plane_floats, step, NULL
    for plane in range(p.first, p.last):
        tile, deep = 0, deep + 1
        one.idle_parts = p.idle_parts[Y] if row + 1 == p.rows else 0
        one.idle_parts |= p.idle_parts[X] if plane >= p.count - p.rows * p.slices else 0
        if deep == p.slices:
            one.idle_parts |= p.idle_parts[Z]
            deep, row = 0, row + 1 if row + 1 < p.rows else 0
        for each in range(passes):
            tiles = fewest + (each < longer)
            fetch(p.rows_ahead, lines)
            one.left = p.spread + plane * p.spread_pitch + tile * run
            one.products = p.products + plane * p.product_pitch + tile * vectors * LANES
            one.ahead = <const char*>(one.weights + plane_floats) + each * span
            if form != SINGLE and p.scales != NULL:
                one.scales = p.scales + plane * p.scale_pitch + tile
            _plane_tile_of(form, split, tiles, most, vectors, p, one)
            tile += tiles
        one.weights += plane_floats


cdef inline inlined _multiply_panel(Form form, bint split, const Planes* p) noexcept nogil:
    if p.vectors == 1:
        _multiply_planes(form, split, 1, p)
    elif p.vectors == 2 or REGISTERS < 32 and form != SINGLE:
        _multiply_planes(form, split, 2, p)
    elif p.vectors == 3 or REGISTERS < 32:
        _multiply_planes(form, split, 3, p)
    else:
        _multiply_planes(form, split, 4, p)


cdef inline outlined _multiply_whole(const Planes* p) noexcept nogil:
    _multiply_panel(SINGLE, False, p)


cdef inline outlined _multiply_parts(const Planes* p) noexcept nogil:
    _multiply_panel(SINGLE, True, p)


cdef inline outlined _multiply_shorts(const Planes* p) noexcept nogil:
    _multiply_panel(SHORTS, True, p)


cdef inline outlined _multiply_vnni(const Planes* p) noexcept nogil:
    _multiply_panel(VNNI, True, p)


cdef inline void multiply_planes(const Planes* p) noexcept nogil:
    if p.arithmetic == FLOATS and p.parts == 1:
        _multiply_whole(p)
    elif p.arithmetic == FLOATS:
        _multiply_parts(p)
    elif has_vnni and LANES > 4:
        _multiply_vnni(p)
    else:
        _multiply_shorts(p)
