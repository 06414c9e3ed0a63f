# The recurrent engine's products in integers: see kernels/shorts.pxd.
#
# A rounded row is its scale, a flag, and then its words. A flagged row has values that cannot be
# scaled, and is multiplied in float32.
from libc.float cimport FLT_MIN
from libc.stdint cimport int16_t

from rowband.engine.kernels.shorts cimport (
    Rounding, balance_of, find_balance, round_matrix, row_factors, row_scales,
)
from rowband.engine.recurrent.product cimport (
    ROW_HEADER, WIDEST, Packed, Product, Tile, first_tile, multiply, panel_columns,
    panel_vectors, place_tile, tiles_down,
)
from rowband.engine.simd cimport (
    LANES, QUADS, REGISTERS, SHORTS, VNNI, Form, any_reaches, at_least, fmadd, has_vnni, inlined,
    load, load_first, outlined, splat, store, store_shorts, vec,
)
from rowband.engine.structs cimport BYTES, FLOATS, ROUNDED, ceil_div, i64, round_up


cdef inline i64 rounded_floats(const Packed* matrix) noexcept nogil:
    """Of its rounded form: the balance, and then the panels."""
    cdef i64 panels = ceil_div(matrix.columns, panel_columns())
    return 16 + round_up(matrix.depth, 16) + panels * _panel_floats(matrix)


cdef inline i64 _panel_floats(const Packed* matrix) noexcept nogil:
    return (1 + ceil_div(matrix.depth, 2)) * panel_columns()


cdef inline void round_packed(Packed* matrix, const float* columns, float* target) noexcept nogil:
    """Give it a rounded form. `columns` has it as [column][term], for the balance."""
    cdef Rounding r
    cdef i64 i
    find_balance(columns, 1, matrix.columns, matrix.depth, 1, target)
    r.arithmetic, r.runs, r.inputs, r.width = ROUNDED, 1, matrix.depth, panel_columns()
    r.balance, r.top = balance_of(target, 0, matrix.depth), target[0]
    matrix.rounded = target if target[0] > 0 else NULL
    target = balance_of(target, 1, matrix.depth)
    for i in range(ceil_div(matrix.columns, panel_columns())):
        r.columns = round_up(min(matrix.columns - i * r.width, r.width), LANES)
        target = round_matrix(&r, matrix.data + i * matrix.pitch, NULL, target)


cdef inline float _scale_of(
    const float* row, const float* balance, i64 depth, float* flag
) noexcept nogil:
    cdef float lanes[16]
    cdef vec squares = splat(0), sizes = splat(0), x
    cdef float total = 0
    cdef i64 c = 0
    while c < depth:
        x = load_first(row + c, min(LANES, depth - c))
        sizes, x = sizes + at_least(x, -x), x * load(balance + c)
        squares, c = fmadd(x, x, squares), c + LANES
    store(lanes, squares)
    for c in range(LANES):
        total += lanes[c]
    store(lanes, row_scales(splat(total)))
    flag[0] = not lanes[0] > 0 and any_reaches(sizes, splat(FLT_MIN))
    return lanes[0] if lanes[0] > 0 else 0


cdef inline outlined round_rows(
    const Packed* matrix, const float* rows, i64 stride, i64 count, float* target, i64 pitch
) noexcept nogil:
    """For products with this matrix."""
    cdef const float* balance = balance_of(matrix.rounded, 0, matrix.depth)
    cdef vec factor, x
    cdef i64 _row, c
    for _row in range(count):
        target[0], c = _scale_of(rows, balance, matrix.depth, target + 1), 0
        factor = row_factors(splat(target[0]))
        while c < matrix.depth:
            x = load_first(rows + c, min(LANES, matrix.depth - c)) * load(balance + c) * factor
            store_shorts(<int16_t*>(target + ROW_HEADER) + c, x)
            c += LANES
        rows, target = rows + stride, target + pitch


cdef inline inlined _columns_down(Form form, i64 vectors, const Product* p, Tile* t) noexcept nogil:
    if vectors == panel_vectors():
        tiles_down(form, panel_vectors(), p, t)
    elif vectors == WIDEST and form == QUADS and REGISTERS == 32:
        tiles_down(form, WIDEST, p, t)
    elif vectors == 1:
        tiles_down(form, 1, p, t)
    else:
        tiles_down(form, 2, p, t)


cdef inline outlined _shorts_down(i64 vectors, const Product* p, Tile* t) noexcept nogil:
    _columns_down(SHORTS, vectors, p, t)


cdef inline outlined _vnni_down(i64 vectors, const Product* p, Tile* t) noexcept nogil:
    _columns_down(VNNI, vectors, p, t)


cdef inline outlined _quads_down(i64 vectors, const Product* p, Tile* t) noexcept nogil:
    _columns_down(QUADS, vectors, p, t)


cdef inline void _multiply_words(const Product* p, i64 first, i64 last) noexcept nogil:
    """For some vectors of columns. Few rows take two panels, which memory delivers faster."""
    cdef Tile t = first_tile(p)
    cdef i64 width
    while first < last:
        width = panel_vectors() if last - first >= panel_vectors() else min(last - first, 2)
        if p.arithmetic == BYTES and REGISTERS == 32 and p.rows <= 2 and last - first >= WIDEST:
            width = WIDEST
        place_tile(p, &t, first, width)
        if p.arithmetic == BYTES:
            _quads_down(width, p, &t)
        elif has_vnni and LANES > 4:
            _vnni_down(width, p, &t)
        else:
            _shorts_down(width, p, &t)
        first += width


cdef inline void _multiply_exactly(const Product* p) noexcept nogil:
    cdef i64 vectors = ceil_div(p.right.columns, LANES), chunk, first
    cdef i64 width = round_up(ceil_div(vectors, 8), WIDEST), chunks = ceil_div(vectors, width)
    for chunk in range(chunks if p.rows > 0 else 0):
        first = (chunks - 1 - chunk if p.backwards else chunk) * width
        _multiply_words(p, first, min(first + width, vectors))


cdef inline void multiply_rounded(const Product* whole) noexcept nogil:
    cdef Product p = whole[0]
    cdef i64 row
    if p.rows <= 0:
        return
    p.right.data = balance_of(p.right.rounded, 1, p.right.depth) + panel_columns()
    p.right.pitch, p.right.depth = _panel_floats(&p.right), ceil_div(p.right.depth, 2)
    p.left, p.row_stride, p.term_stride = p.rounded_rows + ROW_HEADER, p.rounded_pitch, 1
    p.next_right = p.right.data
    _multiply_words(&p, 0, ceil_div(p.right.columns, LANES))
    for row in range(whole.rows):
        if whole.rounded_rows[row * whole.rounded_pitch + 1]:
            p = whole[0]
            p.left, p.out, p.rows = p.left + row * p.row_stride, p.out + row * p.out_stride, 1
            if p.start != NULL:
                p.start += row * p.start_stride
            multiply(&p)


cdef inline void multiply_either(const Product* p) noexcept nogil:
    """A product of floats is in 16-bit integers if its rows were rounded, and its matrix too."""
    if p.arithmetic != FLOATS:
        _multiply_exactly(p)
    elif p.rounded_rows != NULL and p.right.rounded != NULL and p.right.depth:
        multiply_rounded(p)
    else:
        multiply(p)
