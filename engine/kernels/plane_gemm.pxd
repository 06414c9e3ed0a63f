# The matrix product of one Winograd plane: [tile, input channel] times [input channel, panel].
#
# The left matrix is stored [channel vector][tile][lane], as the input transform writes it, so a
# register tile reads it at constant offsets from one pointer.
from rowband.engine.kernels.lookahead cimport Lookahead, fetch, fetch_lines
from rowband.engine.simd cimport (
    LANES, REGISTERS, fmadd, inlined, load, outlined, prefetch_far, splat, store, vec,
)
from rowband.engine.structs cimport CACHE_LINE, ceil_div, i64, round_up

cdef enum:
    MOST_TILES = 12
    LONG_PRODUCT = 96  # multiply-adds per tile and plane


cdef struct Planes:
    # Products for `count` planes, whose weights follow one another.
    const float* spread
    const float* weights
    float* products  # [tile][panel channel] in each plane
    i64 count, spread_pitch, product_pitch
    i64 tiles, depth, vectors
    Lookahead* rows_ahead


cdef inline bint hides_fetching(const Planes* p) noexcept nogil:
    return p.depth * p.vectors >= LONG_PRODUCT


cdef inline inlined _plane_tile(
    int tiles, int vectors, const float* left, i64 left_pitch, const float* weights, i64 depth,
    float* products, const char* ahead, i64 ahead_step,
) noexcept nogil:
    cdef vec sums[MOST_TILES][4]
    cdef vec w[4]
    cdef vec x
    cdef const float* term
    cdef const float* end
    cdef int i, j, k
    for i in range(tiles):
        for j in range(vectors):
            sums[i][j] = splat(0)
    # A tile of 16 registers has no time to prefetch and count at every term.
    while REGISTERS < 32 and depth >= LANES:
        fetch_lines(ahead, ahead_step // CACHE_LINE)
        ahead += ahead_step
        for k in range(LANES):
            for j in range(vectors):
                w[j] = load(weights + (k * vectors + j) * LANES)
            for i in range(tiles):
                x = splat(left[i * LANES + k])
                for j in range(vectors):
                    sums[i][j] = fmadd(x, w[j], sums[i][j])
        weights += LANES * vectors * LANES
        left += left_pitch
        depth -= LANES
    while depth > 0:
        term = left
        end = left + min(depth, LANES)
        while True:
            # A tile one vector wide is bound by its loads, and its weights are few.
            if vectors > 1 and REGISTERS == 32:
                prefetch_far(ahead)
                ahead += ahead_step
            for j in range(vectors):
                w[j] = load(weights + j * LANES)
            weights += vectors * LANES
            for i in range(tiles):
                x = splat(term[i * LANES])
                for j in range(vectors):
                    sums[i][j] = fmadd(x, w[j], sums[i][j])
            term += 1
            if term == end:
                break
        left += left_pitch
        depth -= LANES
    for i in range(tiles):
        for j in range(vectors):
            store(products + (i * vectors + j) * LANES, sums[i][j])


cdef inline inlined _plane_tile_of(
    i64 tiles, int most, int vectors, const float* left, i64 pitch, const float* weights,
    i64 depth, float* products, const char* ahead, i64 step,
) noexcept nogil:
    if tiles == most:
        _plane_tile(most, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 11 and most > 11:
        _plane_tile(11, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 10 and most > 10:
        _plane_tile(10, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 9 and most > 9:
        _plane_tile(9, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 8 and most > 8:
        _plane_tile(8, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 7 and most > 7:
        _plane_tile(7, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 6 and most > 6:
        _plane_tile(6, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 5 and most > 5:
        _plane_tile(5, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 4 and most > 4:
        _plane_tile(4, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 3:
        _plane_tile(3, vectors, left, pitch, weights, depth, products, ahead, step)
    elif tiles == 2:
        _plane_tile(2, vectors, left, pitch, weights, depth, products, ahead, step)
    else:
        _plane_tile(1, vectors, left, pitch, weights, depth, products, ahead, step)


cdef inline inlined _multiply_planes(int vectors, const Planes* p) noexcept nogil:
    cdef int most = min(<int>MOST_TILES, (REGISTERS - 1 - vectors) // vectors)
    cdef i64 passes = ceil_div(p.tiles, most), plane, each, tile, tiles
    cdef i64 fewest = p.tiles // passes, longer = p.tiles % passes
    cdef i64 depth = p.depth, plane_floats = depth * vectors * LANES
    # Between them the passes over one plane fetch the weights of the next: `step` bytes for each
    # term, or on 16 registers for each vector of terms.
    cdef i64 step = min(64, ceil_div(vectors * LANES * 4, passes))
    cdef i64 span = depth * step
    if REGISTERS < 32:
        step = round_up(vectors * LANES * LANES * 4 // passes, CACHE_LINE) * hides_fetching(p)
        span = depth // LANES * step
    cdef const float* weights = p.weights
    cdef i64 lines = ceil_div(p.rows_ahead.lines, max(p.count * passes - p.rows_ahead.count, 1))
    for plane in range(p.count):
        tile = 0
        for each in range(passes):
            tiles = fewest + (each < longer)
            fetch(p.rows_ahead, lines)
            _plane_tile_of(
                tiles, most, vectors,
                p.spread + plane * p.spread_pitch + tile * LANES, p.tiles * LANES, weights, depth,
                p.products + plane * p.product_pitch + tile * vectors * LANES,
                <const char*>(weights + plane_floats) + each * span, step,
            )
            tile += tiles
        weights += plane_floats


cdef inline outlined multiply_planes(const Planes* p) noexcept nogil:
    if p.vectors == 1:
        _multiply_planes(1, p)
    elif p.vectors == 2:
        _multiply_planes(2, p)
    elif p.vectors == 3 or REGISTERS < 32:
        _multiply_planes(3, p)
    else:
        _multiply_planes(4, p)
