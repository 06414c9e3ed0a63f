# The matrix product of the recurrent engine: out = start + left * right.
#
# The right matrix is packed in panels of [term][column], each as wide as the usual register tile.
# A tile may start at any vector, though. Every sum adds its terms one by one in order, whatever the
# tile, so no bit depends on how rows or columns are shared out.
from rowband.engine.simd cimport (
    LANES, QUADS, REGISTERS, SINGLE, VNNI, Form, add_fours_6x2, bump, dot_pairs, dot_quads, fmadd,
    from_integers, inlined, load, load_first, outlined, prefetch_far, settled, splat, splat_bits,
    store, store_first, transpose, vec,
)
from rowband.engine.structs cimport CACHE_LINE, FLOATS, Arithmetic, ceil_div, i64

cdef enum:
    TILE_ROWS = 6
    WIDEST = 8
    ROW_HEADER = 2  # floats before the words of a rounded row
    BLOCK_TERMS = 1024  # the weights of a tile's column then stay in the second-level cache


cdef struct Packed:
    const float* data  # NULL for no matrix
    i64 pitch, depth  # of a panel
    i64 first, columns  # the vector at which the columns start
    const float* rounded  # its form in 16-bit integers, or NULL: see rounded.pxd


cdef struct Product:
    # Strides count floats.
    const float* left
    i64 row_stride, term_stride, rows
    Packed right
    const float* start  # NULL for zeros; a stride of 0 makes it a bias
    i64 start_stride
    float* out
    i64 out_stride
    const float* next_right  # the panel that the caller will need next
    const float* rounded_rows  # the left matrix for a rounded right one, or NULL
    i64 rounded_pitch
    # With INTEGERS or BYTES, the terms of both matrices are words, and the sums are int32.
    Arithmetic arithmetic
    bint backwards  # such a product begins with the last columns


cdef struct Tile:
    i64 row, column, last_lanes
    const float* right
    i64 offsets[WIDEST]  # from `right` to each further vector
    i64 passes, fewest_rows, longer_passes  # how the rows are shared among tiles
    const char* ahead
    i64 ahead_step


cdef inline i64 panel_vectors() noexcept nogil:
    return REGISTERS // 8


cdef inline i64 panel_columns() noexcept nogil:
    return panel_vectors() * LANES


cdef inline float* vector_at(const Packed* matrix, i64 vector) noexcept nogil:
    """The first term of a vector of columns."""
    cdef size_t place = matrix.first + vector, width = panel_vectors()
    return <float*>matrix.data + place // width * matrix.pitch + place % width * LANES


cdef inline inlined _tile(
    Form form, int rows, int vectors, const Product* p, const Tile* t
) noexcept nogil:
    cdef vec sums[TILE_ROWS][WIDEST]
    cdef vec w[WIDEST]
    cdef vec x
    cdef const float* left = p.left + t.row * p.row_stride
    cdef const float* right = t.right
    cdef const float* end = right + p.right.depth * panel_columns()
    cdef const float* fours_end = right
    cdef const char* ahead = t.ahead
    cdef const float* start
    cdef float* out
    cdef i64 row_stride = p.row_stride, term_stride = p.term_stride
    cdef i64 ahead_step = t.ahead_step
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i][j] = splat(0)
    if p.start != NULL and form == SINGLE:
        for i in range(rows):
            start = p.start + (t.row + i) * p.start_stride + t.column
            for j in range(vectors - 1):
                sums[i][j] = load(start + j * LANES)
            sums[i][vectors - 1] = load_first(start + (vectors - 1) * LANES, t.last_lanes)
    if LANES == 8 and form == SINGLE and vectors == 2 and rows > 2:
        # In fours, the loop's own instructions hardly count, even beside another hardware thread.
        if term_stride == 1 and t.offsets[1] == LANES:
            fours_end = right + (p.right.depth & -4) * panel_columns()
        while right != fours_end:
            prefetch_far(ahead)
            if ahead_step > CACHE_LINE // 4:
                prefetch_far(ahead + 2 * ahead_step)
                if ahead_step > CACHE_LINE // 2:
                    prefetch_far(ahead + CACHE_LINE)
                    prefetch_far(ahead + 3 * CACHE_LINE)
            add_fours_6x2(rows, left, row_stride, right, sums)
            left, right, ahead = left + 4, right + 8 * LANES, ahead + 4 * ahead_step
    while right != end:
        if rows > 2:
            prefetch_far(ahead)
            ahead += ahead_step
        for j in range(vectors):
            w[j] = load(right + t.offsets[j] if j else right)
        for i in range(rows):
            x = splat(left[i * row_stride]) if form == SINGLE else splat_bits(left + i * row_stride)
            for j in range(vectors):
                if form == SINGLE:
                    sums[i][j] = fmadd(x, w[j], sums[i][j])
                elif form == QUADS:
                    sums[i][j] = settled(dot_quads(x, w[j], sums[i][j]))
                else:
                    sums[i][j] = settled(dot_pairs(form == VNNI, x, w[j], sums[i][j]))
        left += term_stride
        right += panel_columns()
    for i in range(0 if form == SINGLE or form == QUADS or p.arithmetic != FLOATS else rows):
        x = splat(p.left[(t.row + i) * row_stride - ROW_HEADER])
        for j in range(vectors):
            w[j] = load(t.right + (t.offsets[j] if j else 0) - panel_columns())
            sums[i][j] = from_integers(sums[i][j]) * w[j] * x
            if p.start != NULL:
                start = p.start + (t.row + i) * p.start_stride + t.column + j * LANES
                sums[i][j] += load_first(start, t.last_lanes if j == vectors - 1 else LANES)
    for i in range(rows):
        out = p.out + (t.row + i) * p.out_stride + t.column
        for j in range(vectors - 1):
            store(out + j * LANES, sums[i][j])
        store_first(out + (vectors - 1) * LANES, sums[i][vectors - 1], t.last_lanes)


cdef inline inlined tiles_down(Form form, int vectors, const Product* p, Tile* t) noexcept nogil:
    # Only for tiles that stand in a loop does GCC keep the sums out of memory.
    cdef int most = (REGISTERS - 1) // vectors - 1
    cdef i64 each, rows
    t.row = 0
    for each in range(t.passes):
        rows = t.fewest_rows + (each < t.longer_passes)
        if rows == 6 and most >= 6:
            _tile(form, 6, vectors, p, t)
        elif rows == 5 and most >= 5:
            _tile(form, 5, vectors, p, t)
        elif rows == 4 and most >= 4:
            _tile(form, 4, vectors, p, t)
        elif rows == 3 and most >= 3:
            _tile(form, 3, vectors, p, t)
        elif rows == 2 and most >= 2:
            _tile(form, 2, vectors, p, t)
        else:
            _tile(form, 1, vectors, p, t)
        t.ahead += t.ahead_step * p.right.depth
        t.row += rows


# The common widths have functions of their own, since registers are allocated better in those.
cdef inline outlined _panel_down(const Product* p, Tile* t) noexcept nogil:
    tiles_down(SINGLE, panel_vectors(), p, t)


cdef inline outlined _widest_down(const Product* p, Tile* t) noexcept nogil:
    tiles_down(SINGLE, WIDEST, p, t)


cdef inline outlined _other_down(i64 vectors, const Product* p, Tile* t) noexcept nogil:
    if vectors == 6:
        tiles_down(SINGLE, 6, p, t)
    elif vectors == 3:
        tiles_down(SINGLE, 3, p, t)
    elif vectors == 1:
        tiles_down(SINGLE, 1, p, t)
    else:
        tiles_down(SINGLE, 2 if panel_vectors() == 4 else 4, p, t)


cdef inline i64 _tile_width(i64 rows, i64 remaining) noexcept nogil:
    """Few rows need a wide tile, to have enough sums in flight."""
    cdef i64 widest = panel_vectors()
    if rows <= REGISTERS // 16:
        widest = WIDEST
    elif rows == 2:
        widest = 4
    if remaining >= widest:
        return widest
    return 4 if remaining == 5 or remaining == 7 else remaining


cdef inline Tile first_tile(const Product* p) noexcept nogil:
    cdef Tile t
    t.passes = ceil_div(p.rows, TILE_ROWS)
    t.fewest_rows, t.longer_passes = p.rows // t.passes, p.rows % t.passes
    return t


cdef inline inlined place_tile(const Product* p, Tile* t, i64 first, i64 width) noexcept nogil:
    """On so many vectors of columns."""
    cdef i64 j
    t.column, t.right = first * LANES, vector_at(&p.right, first)
    for j in range(1, width):  # `bump` keeps this short loop from being vectorised
        t.offsets[j] = bump(vector_at(&p.right, first + j), 0) - t.right
    t.last_lanes = min(p.right.columns - (first + width - 1) * LANES, LANES)
    # Between them the passes over these columns fetch the next ones.
    t.ahead = <const char*>p.next_right
    if (first + width) * LANES < p.right.columns:
        t.ahead = <const char*>vector_at(&p.right, first + width)
    t.ahead_step = min(64, ceil_div(width * LANES * 4, t.passes))


cdef inline void _multiply_block(const Product* p) noexcept nogil:
    cdef i64 vectors = ceil_div(p.right.columns, LANES), first = 0, width
    cdef Tile t = first_tile(p)
    while first < vectors:
        width = _tile_width(p.rows, vectors - first)
        place_tile(p, &t, first, width)
        if width == panel_vectors():
            _panel_down(p, &t)
        elif width == WIDEST:
            _widest_down(p, &t)
        else:
            _other_down(width, p, &t)
        first += width


cdef inline void multiply(const Product* whole) noexcept nogil:
    cdef Product p
    cdef i64 depth = whole.right.depth, blocks, block, done = 0
    if whole.rows <= 0:
        return
    if depth <= BLOCK_TERMS or whole.rows <= TILE_ROWS:
        _multiply_block(whole)
        return
    p, blocks = whole[0], ceil_div(depth, BLOCK_TERMS)
    for block in range(blocks):
        p.right.depth = (depth - done) // (blocks - block)
        _multiply_block(&p)
        done += p.right.depth
        p.left += p.right.depth * p.term_stride
        p.right.data += p.right.depth * panel_columns()
        p.start, p.start_stride = p.out, p.out_stride


cdef inline Product product(
    const float* left, i64 row_stride, i64 rows, Packed right, float* out, i64 out_stride
) noexcept nogil:
    cdef Product p
    p.left, p.row_stride, p.term_stride, p.rows = left, row_stride, 1, rows
    p.right, p.next_right = right, vector_at(&right, 0)
    p.start, p.start_stride, p.out, p.out_stride = NULL, 0, out, out_stride
    p.rounded_rows, p.rounded_pitch, p.arithmetic, p.backwards = NULL, 0, FLOATS, False
    return p


cdef inline Packed some_vectors(Packed matrix, i64 first, i64 last) noexcept nogil:
    """The columns of vectors [first, last)."""
    matrix.first += first
    matrix.columns = min(matrix.columns, last * LANES) - first * LANES
    return matrix


cdef inline void pack(
    const float* source, i64 term_stride, i64 column_stride, Packed target
) noexcept nogil:
    """Lanes past the last column become zeros."""
    cdef vec block[16]
    cdef const float* columns
    cdef float* stream
    cdef i64 width = panel_columns(), vector, count, terms, term, lane
    for vector in range(ceil_div(target.columns, LANES)):
        count = min(target.columns - vector * LANES, LANES)
        columns = source + vector * LANES * column_stride
        stream = vector_at(&target, vector)
        if column_stride == 1:
            for term in range(target.depth):
                store(stream + term * width, load_first(columns + term * term_stride, count))
        elif term_stride == 1:
            term = 0
            while term < target.depth:
                terms = min(target.depth - term, LANES)
                for lane in range(LANES):
                    block[lane] = load_first(
                        columns + lane * column_stride + term, terms if lane < count else 0
                    )
                transpose(block)
                for lane in range(terms):
                    store(stream + (term + lane) * width, block[lane])
                term += LANES
        else:
            for term in range(target.depth):
                store(stream + term * width, splat(0))
                for lane in range(count):
                    stream[term * width + lane] = columns[term * term_stride + lane * column_stride]
