# Whole matrix products, shared among threads by rows, by columns or by the matrices of a stack.
from rowband.engine.recurrent.product cimport BLOCK_TERMS, Packed, Product, some_vectors
from rowband.engine.recurrent.watch cimport (
    Watch, effort_of, is_stopped, multiply_watched, pack_watched, stops_after,
)
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport ceil_div, i64

cdef enum:
    BLOCK_FLOATS = 65536  # of the left matrix, which stay in the second-level cache
    FEWEST_BLOCK_ROWS = 96


cdef struct Whole:
    Product p
    i64 parts
    Watch* watch
    # A stack: `count` left matrices, each with a right one that is packed into scratch first.
    i64 count
    const i64* left_offsets
    const i64* right_offsets
    const float* rights
    i64 right_term_stride, right_column_stride, scratch_floats


cdef inline void pause_whole(void* context) noexcept nogil:
    is_stopped((<const Whole*>context).watch, True)


cdef inline void _multiply_rows(
    Product p, i64 top, i64 bottom, Watch* watch, bint on_caller
) noexcept nogil:
    cdef i64 most = max(BLOCK_FLOATS // min(p.right.depth + 1, BLOCK_TERMS), FEWEST_BLOCK_ROWS)
    cdef i64 unwatched = 0
    p.left += top * p.row_stride
    if p.rounded_rows != NULL:
        p.rounded_rows += top * p.rounded_pitch
    p.out += top * p.out_stride
    while top < bottom:
        p.rows = ceil_div(bottom - top, ceil_div(bottom - top, most))
        multiply_watched(&p, watch, on_caller)
        p.left += p.rows * p.row_stride
        if p.rounded_rows != NULL:
            p.rounded_rows += p.rows * p.rounded_pitch
        p.out += p.rows * p.out_stride
        top += p.rows
        if top < bottom and stops_after(effort_of(p.rows, &p.right), &unwatched, watch, on_caller):
            return


cdef inline void dense_part(void* context, i64 part, bint on_caller) noexcept nogil:
    cdef const Whole* whole = <const Whole*>context
    cdef Product p = whole.p
    cdef i64 vectors = ceil_div(p.right.columns, LANES), first
    if p.rows >= p.right.columns or vectors < whole.parts:
        first = p.rows * part // whole.parts
        _multiply_rows(p, first, p.rows * (part + 1) // whole.parts, whole.watch, on_caller)
        return
    first = vectors * part // whole.parts
    p.right = some_vectors(p.right, first, vectors * (part + 1) // whole.parts)
    p.out += first * LANES
    if p.start != NULL:
        p.start += first * LANES
    _multiply_rows(p, 0, p.rows, whole.watch, on_caller)


cdef inline void stack_part(void* context, i64 part, bint on_caller) noexcept nogil:
    cdef const Whole* whole = <const Whole*>context
    cdef Product p = whole.p
    cdef Packed right = p.right
    cdef i64 effort = effort_of(p.rows, &right), unwatched = 0, index
    right.data += part * whole.scratch_floats
    p.right, p.next_right = right, right.data
    for index in range(whole.count * part // whole.parts, whole.count * (part + 1) // whole.parts):
        pack_watched(
            whole.rights + whole.right_offsets[index],
            whole.right_term_stride, whole.right_column_stride, right, whole.watch, on_caller,
        )
        p.left = whole.p.left + whole.left_offsets[index]
        p.out = whole.p.out + index * p.rows * p.out_stride
        _multiply_rows(p, 0, p.rows, whole.watch, on_caller)
        if stops_after(effort, &unwatched, whole.watch, on_caller):
            return
