# Products with a matrix of 8-bit weights, whose rows are quantised to fit first. Their sums are
# exact: see kernels/shorts.pxd.
from libc.stdint cimport int16_t, uint8_t

from rowband.engine.kernels.quantising cimport Grid, grid_of, steps_on, widen
from rowband.engine.kernels.shorts cimport total_of_bytes
from rowband.engine.recurrent.product cimport Packed
from rowband.engine.simd cimport (
    BYTE_OFFSET, LANES, add_integers, from_integers, load, load_first, outlined, splat,
    store_bytes, store_first, store_shorts, subtract_integers, times_integer, vec,
)
from rowband.engine.structs cimport BYTES, Arithmetic, i64


cdef struct Factor:
    # The right side of a product. Unless its arithmetic is FLOATS, its terms are words.
    Packed packed
    Arithmetic arithmetic
    i64 depth
    # For each column, with room for a last vector.
    const float* scales
    const float* totals
    const float* offsets  # or NULL


cdef inline outlined quantise_rows(
    const Factor* f, const float* values, i64 rows, float* words, Grid* found
) noexcept nogil:
    """All on one grid. The words need room for a vector more."""
    cdef vec ends[2]
    cdef vec steps
    cdef i64 depth = f.depth, _row, c
    ends[0] = ends[1] = splat(0)
    widen(ends, values, rows * depth)
    cdef Grid grid = grid_of(ends)
    for _row in range(rows):
        c = 0
        while c < depth:
            steps = steps_on(grid, load_first(values + c, min(LANES, depth - c)))
            if f.arithmetic == BYTES:
                store_bytes(<uint8_t*>words + c, steps, grid.zero - BYTE_OFFSET)
            else:
                store_shorts(<int16_t*>words + c, steps)
            c += LANES
        values, words = values + depth, words + f.packed.depth
    found[0] = grid


cdef inline outlined scale_sums(
    const Factor* f, Grid grid, const float* words, i64 rows, const float* bias, float* sums
) noexcept nogil:
    """From int32 to floats, in place."""
    cdef int zero = <int>grid.zero - BYTE_OFFSET, total = 0
    cdef i64 columns = f.packed.columns, _row, c, lanes
    cdef vec x
    for _row in range(rows):
        if f.offsets != NULL:
            total = total_of_bytes(words, f.packed.depth, zero)
        c = 0
        while c < columns:
            lanes = min(LANES, columns - c)
            x = load_first(sums + c, lanes)
            if f.arithmetic == BYTES:
                x = subtract_integers(x, times_integer(load(f.totals + c), zero))
            if f.offsets != NULL:
                x = add_integers(x, times_integer(load(f.offsets + c), total))
            x = from_integers(x) * (splat(grid.scale) * load(f.scales + c))
            store_first(sums + c, x if bias == NULL else x + load_first(bias + c, lanes), lanes)
            c += LANES
        words, sums = words + f.packed.depth, sums + columns
