# Products of 16-bit integers with exact 32-bit sums: twice the terms of float32 in a vector.
#
# With ROUNDED arithmetic, each row of inputs and each column of weights is scaled to a known
# Euclidean norm and rounded. By Cauchy and Schwarz no sum can then overflow. With INTEGERS, both
# are small whole numbers already. Their sums begin with the bias, which is int32, and are then
# multiplied by their column's scale and moved by its `shift`.
#
# With BYTES, a word holds four terms. The inputs fit uint8 once their zero point is added: the
# step's `fill`, or that of the grid that it looks up. A column of weights fits int8 once its
# `offset` is taken off, and then has the sum `total`. Those two put the sums right again.
#
# A network may well hold a channel that is a thousand times the others, with weights as much
# smaller. So each input channel is first multiplied by its `balance`: its share of a filter's
# total magnitude, summed over the filters.
#
# A step's weights are a header, each group's balance, and then matrices: for each panel, one, or
# one for each Winograd plane. A matrix is its columns' scales and then [word][column]. Each run
# of input channels is padded to whole words.
from libc.math cimport NAN

from rowband.engine.simd cimport (
    LANES, at_least, dot_quads, fmadd, from_integers, load, load_first, splat, splat_bits,
    square_root, store, sum_of_lanes, transpose, vec, where_less, with_field,
)
from rowband.engine.structs cimport BYTES, ROUNDED, Arithmetic, ceil_div, i64, round_up

cdef enum:
    # With room for the rounding of up to 8192 terms, their product is under 2^31.
    ROW_NORM = 32700
    COLUMN_NORM = 65000
    MOST_SHORT = 32766
    HEADER = 16  # floats. The first is the largest total magnitude, or NaN if it is out of range.


cdef inline i64 word_terms(Arithmetic arithmetic) noexcept nogil:
    return 4 if arithmetic == BYTES else 2


cdef inline float* balance_of(const float* packed, i64 group, i64 inputs) noexcept nogil:
    """The matrices follow that of the last group."""
    return <float*>packed + HEADER + group * round_up(inputs, 16)


cdef inline vec sum_each(vec* totals) noexcept nogil:
    """A lane for the sum of each vector's lanes."""
    cdef int i
    transpose(totals)
    for i in range(LANES // 2):
        totals[i] = totals[i] + totals[i + LANES // 2]
    for i in range(1, LANES // 2):
        totals[0] = totals[0] + totals[i]
    return totals[0]


cdef inline int total_of_bytes(const float* words, i64 count, int zero) noexcept nogil:
    """Of their distances from the zero point, for a row of up to 65,536 bytes."""
    cdef int ones = 0x01010101
    cdef vec total = splat(0), weights = splat_bits(<const float*>&ones)
    cdef i64 word = 0
    while word < count:
        total = dot_quads(load_first(words + word, min(LANES, count - word)), weights, total)
        word += LANES
    return <int>sum_of_lanes(from_integers(total)) - 4 * count * zero


cdef inline vec row_scales(vec squares) noexcept nogil:
    """NaN where a sum of squares may have underflowed or overflowed."""
    cdef vec scales = square_root(squares) * splat(1.0 / ROW_NORM)
    scales = where_less(splat(1e-30), squares, scales, splat(NAN))
    return where_less(squares, splat(1e30), scales, splat(NAN))


cdef inline vec row_factors(vec scales) noexcept nogil:
    return where_less(splat(0), scales, splat(1) / scales, splat(0))


cdef inline float _total_magnitude(const float* values, i64 count) noexcept nogil:
    """NaN if one is not finite."""
    cdef float lanes[16]
    cdef vec total = splat(0), x
    cdef i64 term = 0
    while term < count:
        x = load_first(values + term, min(LANES, count - term))
        total, term = total + at_least(x, -x) + (x - x), term + LANES
    store(lanes, total)
    for term in range(1, LANES):
        lanes[0] += lanes[term]
    return lanes[0]


cdef inline void find_balance(
    const float* weights, i64 groups, i64 outputs, i64 inputs, i64 taps, float* packed
) noexcept nogil:
    """From OIHW weights, with the header."""
    cdef i64 terms = taps * inputs, width = round_up(inputs, 16), group, first, rows, row, term, c
    cdef float inverses[32]
    cdef float lanes[16]
    cdef float top = 0, check = 0, most = 0, total
    cdef float* balance = balance_of(packed, 0, inputs)
    cdef const float* filters
    cdef vec shares, x
    cdef int i
    for c in range(groups * width):
        balance[c] = 0
    for group in range(groups):
        for first in range(0, outputs, 32):  # so many rows stay in cache
            rows, filters = min(32, outputs - first), weights + (group * outputs + first) * terms
            for row in range(rows):
                total = _total_magnitude(filters + row * terms, terms)
                top, check = max(top, total), check + total * 0
                inverses[row] = 1 / total if total > 1e-30 else 0
            term = 0
            while term < terms:
                shares = splat(0)
                for row in range(rows):
                    x = load_first(filters + row * terms + term, min(LANES, terms - term))
                    shares = fmadd(at_least(x, -x), splat(inverses[row]), shares)
                store(lanes, shares)
                for i in range(min(LANES, terms - term)):
                    c = group * width + (term + i) // taps
                    balance[c] += lanes[i]
                    most = max(most, balance[c])
                term += LANES
    packed[0] = top + check if 1e-15 < top < 1e15 else NAN
    for c in range(groups * width):
        balance[c] = max(balance[c] / most, 1e-12) if balance[c] and packed[0] > 0 else 0


cdef struct Rounding:
    # Of a matrix of floats, [run][input][column].
    Arithmetic arithmetic
    i64 runs, inputs, width
    i64 columns  # those of the width that are in use
    const float* balance
    float top


cdef inline vec _balanced(const Rounding* r, const float* run, i64 c) noexcept nogil:
    if c >= r.inputs or r.arithmetic == ROUNDED and not r.balance[c]:
        return splat(0)
    cdef float factor = 1 / (r.balance[c] * r.top) if r.arithmetic == ROUNDED else 1
    return load(run + c * r.width) * splat(factor)


cdef inline vec _column_scales(const Rounding* r, const float* columns) noexcept nogil:
    cdef vec squares = splat(0), peak = splat(1e-15), x
    cdef i64 run, c
    for run in range(r.runs):
        for c in range(r.inputs):
            x = _balanced(r, columns + run * r.inputs * r.width, c)
            squares, peak = fmadd(x, x, squares), at_least(peak, at_least(x, -x))
    return at_least(square_root(squares) / splat(COLUMN_NORM), peak / splat(MOST_SHORT))


cdef inline float* round_matrix(
    const Rounding* r, const float* matrix, const float* factors, float* target
) noexcept nogil:
    """Returns its end. The sums of whole numbers are to be multiplied by the `factors`."""
    cdef i64 terms = word_terms(r.arithmetic), words = ceil_div(r.inputs, terms)
    cdef i64 column = 0, run, word
    cdef const float* source
    cdef vec scales, inverse = splat(1), words_made, x
    cdef int width = 32 // terms, k
    while column < r.columns:
        if r.arithmetic != ROUNDED:
            store(target + column, load(factors + column))
        else:
            scales = _column_scales(r, matrix + column)
            inverse = splat(1) / scales
            store(target + column, scales * splat(r.top))
        for run in range(r.runs):
            source = matrix + run * r.inputs * r.width + column
            for word in range(words):
                words_made = splat(0)
                for k in range(terms):
                    x = _balanced(r, source, terms * word + k) * inverse
                    words_made = with_field(words_made, x, k, width)
                store(target + (1 + run * words + word) * r.width + column, words_made)
        column += LANES
    return target + (1 + r.runs * words) * r.width
