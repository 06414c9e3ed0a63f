# How long products and passes hear of Ctrl-C. Only the calling thread pauses to look for a signal;
# the others see `stopped`, and leave the rest of their work undone.
from rowband.engine.atomics cimport atomic_get
from rowband.engine.recurrent.product cimport (
    BLOCK_TERMS, WIDEST, Packed, Product, pack, panel_columns, some_vectors,
)
from rowband.engine.recurrent.rounded cimport multiply_either
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport FLOATS, ceil_div, i64

cdef enum:
    # Effort counts multiply-adds.
    LEAST_EFFORT = 1 << 20  # between two looks at the clock, which then cost nothing
    MOST_EFFORT = 1 << 29  # between two looks: a tenth of a second on the slowest kernels
    READING_EFFORT = 16  # of fetching one float from memory
    PACKING_EFFORT = 256  # of moving one float, by strides, to a fresh page


cdef struct Watch:
    i64 stopped
    void (*pause)(Watch* watch) noexcept nogil


cdef inline bint is_stopped(Watch* watch, bint on_caller) noexcept nogil:
    if on_caller:
        watch.pause(watch)
    return atomic_get(&watch.stopped)


cdef inline bint stops_after(
    i64 effort, i64* unwatched, Watch* watch, bint on_caller
) noexcept nogil:
    """For small pieces of work, whose effort adds up in `unwatched`."""
    unwatched[0] += effort
    if unwatched[0] < LEAST_EFFORT:
        return False
    unwatched[0] = 0
    return is_stopped(watch, on_caller)


cdef inline i64 effort_of(i64 rows, const Packed* right) noexcept nogil:
    return (rows + READING_EFFORT) * (right.depth + 1) * (right.columns + LANES)


cdef inline void multiply_watched(
    const Product* whole, Watch* watch, bint on_caller
) noexcept nogil:
    """As `multiply`, with the same bits, for up to some hundreds of rows."""
    if effort_of(whole.rows, &whole.right) <= MOST_EFFORT:
        multiply_either(whole)
        return
    cdef i64 depth = whole.right.depth, vectors = ceil_div(whole.right.columns, LANES)
    cdef bint in_floats = whole.rounded_rows == NULL and whole.arithmetic == FLOATS
    cdef i64 terms = BLOCK_TERMS if in_floats else depth + 1
    cdef i64 blocks = max(ceil_div(depth, terms), 1), block, done, first
    cdef i64 tile_effort = (whole.rows + READING_EFFORT) * terms * WIDEST * LANES
    cdef i64 width = ceil_div(MOST_EFFORT, tile_effort) * WIDEST
    cdef Product p = whole[0]
    for block in range(blocks):
        done, first = block * terms, 0
        while first < vectors:
            p.right = some_vectors(whole.right, first, first + width)
            p.right.depth = min(depth - done, terms)
            p.right.data += done * panel_columns()
            p.left, p.out = whole.left + done * p.term_stride, whole.out + first * LANES
            if block:
                p.start, p.start_stride = p.out, p.out_stride
            elif whole.start != NULL:
                p.start = whole.start + first * LANES
            multiply_either(&p)
            if is_stopped(watch, on_caller):
                return
            first += width


cdef inline void pack_watched(
    const float* source, i64 term_stride, i64 column_stride, Packed whole, Watch* watch,
    bint on_caller,
) noexcept nogil:
    """As `pack`."""
    cdef i64 most_floats = MOST_EFFORT // PACKING_EFFORT, vectors = ceil_div(whole.columns, LANES)
    if whole.depth * vectors * LANES <= most_floats:
        pack(source, term_stride, column_stride, whole)
        return
    cdef i64 terms = min(whole.depth, most_floats // (WIDEST * LANES)), done, first = 0
    cdef i64 width = most_floats // (WIDEST * LANES) // terms * WIDEST
    cdef Packed block
    while first < vectors:
        done = 0
        while done < whole.depth:
            block = some_vectors(whole, first, first + width)
            block.depth = min(whole.depth - done, terms)
            block.data += done * panel_columns()
            pack(
                source + done * term_stride + first * LANES * column_stride,
                term_stride, column_stride, block,
            )
            if is_stopped(watch, on_caller):
                return
            done += terms
        first += width
