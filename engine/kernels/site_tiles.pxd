# The register tiles of direct convolution.
#
# A site is what one accumulator row covers: one pixel when vectors run along the output channels
# (`gemm_tiles`), or one vector of neighbouring pixels when they run along the width
# (`planar_tiles`). Sites are reached through pointers, so a tile may span several rows.
#
# A folded tile gives each output channel two lanes, which take the even and the odd terms. So
# channels that fill only half of their last vector waste no arithmetic.
from rowband.engine.kernels.activations cimport clip, leaky_relu
from rowband.engine.kernels.lookahead cimport fetch_lines
from rowband.engine.kernels.ramp cimport ramp_slopes
from rowband.engine.kernels.site_blocks cimport MOST_SITES, SiteBlock
from rowband.engine.simd cimport (
    FOLDED, LANES, QUADS, REGISTERS, SHORTS, SINGLE, VNNI, Form, add_fours_4x3, add_integers,
    at_least, at_most, bump, dot_pairs, dot_quads, even_lanes, fmadd, has_vnni,
    in_order, inlined, load, odd_lanes, outlined, prefetch_far, rolled, settled, splat, splat_bits,
    splat_pair, store, store_first, takes_fours, vec, where_less,
)
from rowband.engine.structs cimport CACHE_LINE, ceil_div, i64

cdef enum:
    FEWEST_BURST_LINES = 5  # weights that few are cached, or are left to the hardware
    MOST_BURST_LINES = 32


cdef struct Ahead:
    # The weights that a tile fetches for the next block: how far on they start, and how many
    # bytes go with each four terms. That is 0 if it is to take its terms singly.
    i64 floats, step


cdef inline inlined _write_sites(
    int sites, int vectors, const SiteBlock* b, i64 site, vec[4]* sums
) noexcept nogil:
    cdef vec w[4]
    cdef i64 last_lanes = b.channels - (vectors - 1) * LANES, offset = b.target_offset
    cdef float** targets = b.targets + site
    cdef int i, j
    if b.residuals != NULL:
        for i in range(sites):
            for j in range(vectors):
                sums[i][j] = sums[i][j] + load(b.residuals[site + i] + b.target_offset + j * LANES)
    if b.leaky != NULL:
        for j in range(vectors):
            w[j] = ramp_slopes(b.leaky, b.target_offset + j * LANES)
            for i in range(sites):
                sums[i][j] = leaky_relu(sums[i][j], w[j])
    if b.has_low:
        for i in range(sites):
            for j in range(vectors):
                sums[i][j] = at_least(sums[i][j], splat(b.bounds.low))
    if b.has_high:
        for i in range(sites):
            for j in range(vectors):
                sums[i][j] = at_most(sums[i][j], splat(b.bounds.high))
    if last_lanes == LANES:
        for i in range(sites):
            for j in range(vectors):
                store(targets[i] + offset + j * LANES, sums[i][j])
        return
    for i in range(sites):
        for j in range(vectors - 1):
            store(targets[i] + offset + j * LANES, sums[i][j])
        store_first(targets[i] + offset + (vectors - 1) * LANES, sums[i][vectors - 1], last_lanes)


cdef inline inlined _add_terms(
    Form form, int sites, int vectors, const SiteBlock* b, i64 site, Ahead ahead, vec[4]* sums
) noexcept nogil:
    cdef const float* sources[MOST_SITES]
    cdef const float* weights = b.weights
    cdef const char* line = <const char*>(weights + ahead.floats)
    cdef const i64* term
    cdef const i64* end = b.offsets + b.terms
    cdef const i64* fours_end = b.offsets + (b.terms & -4 if ahead.step else 0)
    cdef i64 row, offset
    cdef vec w[4]
    cdef vec x
    cdef int i, j
    for row in range(b.kernel_rows):
        for i in range(sites):
            sources[i] = bump(b.sources[row * b.pitch + site + i], b.group_offset)
        term = b.offsets
        while takes_fours(form, sites, vectors) and term != fours_end:
            prefetch_far(line)
            line += ahead.step
            add_fours_4x3(sources, term[0], weights, sums)
            term += 4
            weights += 4 * vectors * LANES
        while term != end:
            offset = term[0]
            term += 1
            if vectors > 1 and REGISTERS == 32:
                prefetch_far(weights + ahead.floats)
            for j in range(vectors):
                w[j] = load(weights + j * LANES)
            weights += vectors * LANES
            for i in range(sites):
                x = splat(sources[i][offset]) if form == SINGLE else splat_pair(sources[i] + offset)
                for j in range(vectors):
                    sums[i][j] = fmadd(x, w[j], sums[i][j])


cdef inline inlined _add_words(
    Form form, int sites, int vectors, const SiteBlock* b, i64 site, i64 ahead, vec[4]* sums
) noexcept nogil:
    cdef const float* rows[MOST_SITES]
    cdef const float* weights = b.weights
    cdef vec w[4]
    cdef vec x
    cdef i64 _row, k
    cdef int i, j
    cdef const float** sources = b.sources + site
    for _row in range(b.kernel_rows):
        for i in range(sites):
            rows[i] = bump(sources[i], b.group_offset + b.terms)
        k, sources = -b.terms, sources + b.pitch
        while k:
            if vectors > 1 and REGISTERS == 32:
                prefetch_far(weights + ahead)
            for j in range(vectors):
                w[j] = settled(load(weights + j * LANES))
            weights += vectors * LANES
            for i in range(sites):
                x = splat_bits(rows[i] + k)
                for j in range(vectors):
                    if form == QUADS:
                        sums[i][j] = dot_quads(x, w[j], sums[i][j])
                    else:
                        sums[i][j] = settled(dot_pairs(form == VNNI, x, w[j], sums[i][j]))
            k = rolled(k + 1)


cdef inline inlined _gemm_tile(
    Form form, int sites, int vectors, const SiteBlock* b, i64 site, Ahead ahead
) noexcept nogil:
    cdef vec sums[MOST_SITES][4]
    cdef vec a, other
    cdef int i, j, fold = 2 if form == FOLDED else 1
    cdef const float* start = b.start if b.first else b.zeros
    for i in range(sites):
        for j in range(vectors):
            sums[i][j] = splat(0) if form == FOLDED else load(start + j * LANES)
    if b.last and b.residuals != NULL:
        for i in range(sites):
            for j in range(vectors):
                prefetch_far(b.residuals[site + i] + b.target_offset + j * LANES)
    if form <= FOLDED:
        _add_terms(form, sites, vectors, b, site, ahead, sums)
    else:
        _add_words(form, sites, vectors, b, site, ahead.floats, sums)

    cdef float* partial = b.partial + site * vectors * LANES
    if not b.first:
        for i in range(sites):
            for j in range(vectors):
                a, other = sums[i][j], load(partial + (i * vectors + j) * LANES)
                sums[i][j] = add_integers(a, other) if form >= SHORTS else a + other
    if not b.last:
        for i in range(sites):
            for j in range(vectors):
                store(partial + (i * vectors + j) * LANES, sums[i][j])
        return
    if form == FOLDED:
        for i in range(sites):
            for j in range((vectors + 1) // 2):
                a, other = sums[i][2 * j], sums[i][min(2 * j + 1, vectors - 1)]
                sums[i][j] = in_order(even_lanes(a, other) + odd_lanes(a, other))
                sums[i][j] = sums[i][j] + load(b.bias + j * LANES)
    cdef int made = (vectors + fold - 1) // fold
    if form < SHORTS and not b.leaves_sums:
        _write_sites(sites, made, b, site, sums)
        return
    cdef vec[4]* left = b.sums
    for i in range(sites):
        for j in range(made):
            left[i][j] = sums[i][j]
    b.finish(b, site, sites)


cdef inline inlined _gemm_panel(Form form, int vectors, const SiteBlock* b) noexcept nogil:
    cdef int most = min(<int>MOST_SITES, (REGISTERS - 1 - (form >= SHORTS) - vectors) // vectors)
    cdef i64 tiles = ceil_div(b.sites, most), site = 0, tile, sites
    cdef i64 fewest = b.sites // tiles, longer = b.sites % tiles
    # Between them the tiles fetch the weights that follow, which the next block will read. A tile
    # of 16 registers has no time for that at every term. It asks for its share beforehand, unless
    # it takes its terms in fours and a line for each four is enough.
    cdef i64 floats = b.kernel_rows * b.terms * vectors * LANES
    cdef i64 lines = min(ceil_div(4 * floats, CACHE_LINE * tiles), <i64>MOST_BURST_LINES)
    cdef i64 step = ceil_div(16 * vectors * LANES, tiles)
    cdef bint in_fours = takes_fours(form, most, vectors) and b.in_fours and step <= CACHE_LINE
    cdef Ahead ahead
    for tile in range(tiles):
        sites = fewest + (tile < longer)
        ahead.floats, ahead.step = floats + tile % vectors * LANES, 0
        if in_fours and sites == most:
            ahead.floats, ahead.step = floats + tile * lines * CACHE_LINE // 4, step
        elif REGISTERS < 32 and lines >= FEWEST_BURST_LINES:
            fetch_lines(<const char*>(b.weights + floats) + tile * lines * CACHE_LINE, lines)
        if sites == most:
            _gemm_tile(form, most, vectors, b, site, ahead)
        elif sites == most - 1:
            _gemm_tile(form, most - 1, vectors, b, site, ahead)
        elif sites == 6 and most > 7:
            _gemm_tile(form, 6, vectors, b, site, ahead)
        elif sites == 5 and most > 6:
            _gemm_tile(form, 5, vectors, b, site, ahead)
        elif sites == 4 and most > 5:
            _gemm_tile(form, 4, vectors, b, site, ahead)
        elif sites == 3 and most > 4:
            _gemm_tile(form, 3, vectors, b, site, ahead)
        elif sites == 2:
            _gemm_tile(form, 2, vectors, b, site, ahead)
        else:
            _gemm_tile(form, 1, vectors, b, site, ahead)
        site += sites


# A function for each width, since the register allocator does badly in a larger one.
cdef inline outlined _gemm_1(const SiteBlock* b) noexcept nogil:
    _gemm_panel(SINGLE, 1, b)


cdef inline outlined _gemm_2(const SiteBlock* b) noexcept nogil:
    _gemm_panel(SINGLE, 2, b)


cdef inline outlined _gemm_3(const SiteBlock* b) noexcept nogil:
    _gemm_panel(SINGLE, 3, b)


cdef inline outlined _gemm_4(const SiteBlock* b) noexcept nogil:
    _gemm_panel(SINGLE, 4, b)


cdef inline outlined _folded_1(const SiteBlock* b) noexcept nogil:
    _gemm_panel(FOLDED, 1, b)


cdef inline outlined _folded_2(const SiteBlock* b) noexcept nogil:
    _gemm_panel(FOLDED, 2, b)


cdef inline outlined _folded_3(const SiteBlock* b) noexcept nogil:
    _gemm_panel(FOLDED, 3, b)


cdef inline void gemm_tiles(const SiteBlock* b, int fold) noexcept nogil:
    if fold == 2:
        if 2 * b.channels <= LANES:
            _folded_1(b)
        elif b.channels <= LANES or REGISTERS < 32:
            _folded_2(b)
        else:
            _folded_3(b)
    elif b.channels <= LANES:
        _gemm_1(b)
    elif b.channels <= 2 * LANES:
        _gemm_2(b)
    elif b.channels <= 3 * LANES or REGISTERS < 32:
        _gemm_3(b)
    else:
        _gemm_4(b)


cdef inline inlined _narrow_panel(Form form, const SiteBlock* b) noexcept nogil:
    if b.channels <= LANES or REGISTERS < 32:
        _gemm_panel(form, 1, b)
    elif b.channels <= 2 * LANES:
        _gemm_panel(form, 2, b)
    else:
        _gemm_panel(form, 3, b)


cdef inline outlined _wide_shorts(const SiteBlock* b) noexcept nogil:
    _gemm_panel(SHORTS, REGISTERS // 8, b)


cdef inline outlined _narrow_shorts(const SiteBlock* b) noexcept nogil:
    _narrow_panel(SHORTS, b)


cdef inline outlined _wide_vnni(const SiteBlock* b) noexcept nogil:
    _gemm_panel(VNNI, REGISTERS // 8, b)


cdef inline outlined _narrow_vnni(const SiteBlock* b) noexcept nogil:
    _narrow_panel(VNNI, b)


cdef inline outlined _wide_quads(const SiteBlock* b) noexcept nogil:
    _gemm_panel(QUADS, REGISTERS // 8, b)


cdef inline outlined _narrow_quads(const SiteBlock* b) noexcept nogil:
    _narrow_panel(QUADS, b)


cdef inline void integer_tiles(const SiteBlock* b, bint of_bytes) noexcept nogil:
    cdef bint wide = b.channels > (REGISTERS // 8 - 1) * LANES
    cdef bint vnni = has_vnni and LANES > 4
    if of_bytes and wide:
        _wide_quads(b)
    elif of_bytes:
        _narrow_quads(b)
    elif vnni and wide:
        _wide_vnni(b)
    elif vnni:
        _narrow_vnni(b)
    elif wide:
        _wide_shorts(b)
    else:
        _narrow_shorts(b)


cdef inline inlined _planar_tile(
    int sites, int channels, int stride, bint masked, const SiteBlock* b, i64 site
) noexcept nogil:
    cdef vec sums[8][MOST_SITES]
    cdef vec masks[MOST_SITES]
    cdef vec x[MOST_SITES]
    cdef const float* sources[MOST_SITES]
    cdef const float* weights = b.weights
    cdef const i64* term
    cdef const i64* end = b.offsets + b.terms
    cdef vec w
    cdef i64 row, offset, tap = b.first_row % b.line_taps if masked else 0
    cdef int i, c
    for c in range(channels):
        for i in range(sites):
            sums[c][i] = splat(0)
    for row in range(b.kernel_rows):
        for i in range(sites):
            sources[i] = bump(b.sources[row * b.pitch + site + i], b.group_offset)
            if masked:
                masks[i] = load(b.masks + (tap * b.pitch + site + i) * LANES)
        term, tap = b.offsets, tap + 1 if masked and tap + 1 < b.line_taps else 0
        while term != end:
            offset = term[0]
            term += 1
            for i in range(sites):
                x[i] = load(sources[i] + offset)
                if masked:
                    x[i] = where_less(splat(0), masks[i], x[i], splat(0))
                if stride == 2:
                    x[i] = even_lanes(x[i], load(sources[i] + offset + LANES))
            for c in range(channels):
                w = splat(weights[c])
                for i in range(sites):
                    sums[c][i] = fmadd(x[i], w, sums[c][i])
            weights += channels

    cdef float* partial = b.partial + site * channels * LANES
    if not b.first:
        for c in range(channels):
            for i in range(sites):
                sums[c][i] = sums[c][i] + load(partial + (c * sites + i) * LANES)
    if not b.last:
        for c in range(channels):
            for i in range(sites):
                store(partial + (c * sites + i) * LANES, sums[c][i])
        return
    cdef vec low = splat(b.bounds.low), high = splat(b.bounds.high)
    cdef i64 channel_stride = b.channel_stride, width
    cdef const float* bias = b.bias
    cdef float* target
    for i in range(sites):
        target = b.targets[site + i] + b.target_offset
        width = b.widths[site + i]
        for c in range(channels):
            if stride == 2:
                sums[c][i] = in_order(sums[c][i])
            store_first(target, clip(sums[c][i] + splat(bias[c]), low, high), width)
            target = bump(target, channel_stride)


cdef inline inlined _planar_panel(int channels, int stride, const SiteBlock* b) noexcept nogil:
    # The block ends in enough sites of width zero to fill the last tile.
    cdef int sites = min(<int>MOST_SITES, (REGISTERS - 1) // (channels + 1))
    cdef i64 site = 0
    while site < b.sites:
        if b.masks != NULL:
            _planar_tile(sites, channels, 1, True, b, site)
        elif stride == 1:
            _planar_tile(sites, channels, 1, False, b, site)
        else:
            _planar_tile(sites, channels, 2, False, b, site)
        site += sites


cdef inline outlined planar_tiles(const SiteBlock* b, int stride) noexcept nogil:
    if b.channels == 1:
        _planar_panel(1, stride, b)
    elif b.channels == 2:
        _planar_panel(2, stride, b)
    elif b.channels == 3:
        _planar_panel(3, stride, b)
    elif b.channels == 4:
        _planar_panel(4, stride, b)
    elif b.channels == 5:
        _planar_panel(5, stride, b)
    elif b.channels == 6 or REGISTERS < 32:
        _planar_panel(6, stride, b)
    elif b.channels == 7:
        _planar_panel(7, stride, b)
    else:
        _planar_panel(8, stride, b)
