# Winograd's one-dimensional transforms, for tiles of 4, 6 and 8 points, or 1 for no transform.
#
# The points are 0, then pairs +p and -p, then infinity. A tile of n points yields n - r + 1 outputs
# of an r-tap filter, and the input transform does not depend on r. The filter transform, in
# reorder.pxd, takes its points from `point` and carries all the divisions.
#
# An `exact` tile is of integers. Its points are whole, so that inputs and filters of 9 bits stay
# within 16. The output transform carries the divisions, times their common multiple, modulo 2^32.
from rowband.engine.simd cimport (
    add_integers, fmadd, inlined, shifted_right, splat, subtract_integers, times_integer, vec,
)


cdef inline double point(int points, bint exact, int pair) noexcept nogil:
    """Points near 1 round less than 1 and 2 do; these have powers that float32 holds exactly."""
    if points == 6 and not exact:
        return 0.625 if pair == 0 else 1.5
    return 1.0 if pair == 0 else 2.0 if pair == 1 else 0.5


cdef inline vec _times_plus(double factor, vec x, vec y) noexcept nogil:
    return y + x if factor == 1 else y - x if factor == -1 else fmadd(splat(factor), x, y)


cdef inline inlined spread(int points, bint exact, const vec* d, vec* t) noexcept nogil:
    """Input transform: t[i] applies to d the polynomial whose roots are all the other points."""
    cdef double a = point(points, exact, 0) * point(points, exact, 0)
    cdef double b = point(points, exact, 1) * point(points, exact, 1)
    cdef double total, product
    cdef vec even, odd
    cdef int pair
    if points == 1:
        t[0] = d[0]
    elif points == 4:
        t[0] = d[2] - d[0]
        t[1] = d[2] + d[1]
        t[2] = d[2] - d[1]
        t[3] = d[3] - d[1]
    elif points == 6:
        t[0] = _times_plus(a * b, d[0], _times_plus(-a - b, d[2], d[4]))
        t[5] = _times_plus(a * b, d[1], _times_plus(-a - b, d[3], d[5]))
        for pair in range(2):
            even = _times_plus(-b if pair == 0 else -a, d[2], d[4])
            odd = _times_plus(-b if pair == 0 else -a, d[1], d[3])
            t[1 + 2 * pair] = _times_plus(point(6, exact, pair), odd, even)
            t[2 + 2 * pair] = _times_plus(-point(6, exact, pair), odd, even)
    else:
        # The squares 1, 4 and 1/4 have product 1, and both their other symmetric sums are 5.25.
        t[0] = _times_plus(5.25, d[2] - d[4], d[6] - d[0])
        t[7] = _times_plus(5.25, d[3] - d[5], d[7] - d[1])
        for pair in range(3):
            total = 5.25 - point(8, False, pair) * point(8, False, pair)
            product = 1 / (point(8, False, pair) * point(8, False, pair))
            even = _times_plus(product, d[2], _times_plus(-total, d[4], d[6]))
            odd = _times_plus(product, d[1], _times_plus(-total, d[3], d[5]))
            t[1 + 2 * pair] = _times_plus(point(8, False, pair), odd, even)
            t[2 + 2 * pair] = _times_plus(-point(8, False, pair), odd, even)


cdef inline inlined gather(int points, int outputs, const vec* m, vec* y) noexcept nogil:
    """Output transform: y[k] is the sum of p^k m[p] over the points."""
    cdef vec even, odd
    cdef double power
    cdef int pair, k
    y[0] = m[0]
    y[outputs - 1] = m[points - 1]
    for pair in range(points // 2 - 1):
        even = m[1 + 2 * pair] + m[2 + 2 * pair]
        odd = m[1 + 2 * pair] - m[2 + 2 * pair]
        power = 1
        for k in range(outputs):
            if pair == 0 and 0 < k < outputs - 1:
                y[k] = odd if k % 2 else even
                if power != 1:
                    y[k] = y[k] * splat(power)
            else:
                y[k] = _times_plus(power, odd if k % 2 else even, y[k])
            power *= point(points, False, pair)


cdef inline inlined gather_integers(int points, int outputs, const vec* m, vec* y) noexcept nogil:
    """The same on int32: times 2 for 4 points, and times 24 for 6."""
    cdef vec ones[2]
    cdef vec twos[2]
    cdef int k
    ones[0], ones[1] = add_integers(m[1], m[2]), subtract_integers(m[1], m[2])
    if points == 6:
        twos[0], twos[1] = add_integers(m[3], m[4]), subtract_integers(m[3], m[4])
    for k in range(outputs):
        y[k] = ones[k % 2]
        if points == 6:
            y[k] = subtract_integers(times_integer(twos[k % 2], 1 << k), times_integer(y[k], 4))
    y[0] = add_integers(y[0], times_integer(m[0], 6 if points == 6 else -2))
    k = outputs - 1
    y[k] = add_integers(y[k], times_integer(m[points - 1], 24 if points == 6 else 2))


cdef inline vec whole_sums(int points, vec gathered) noexcept nogil:
    """Without the factors of both axes. That needs sums of 29 bits for 4 points, and 25 for 6."""
    if points == 4:
        return shifted_right(gathered, 2)
    return shifted_right(times_integer(gathered, 0x38e38e39), 6)  # the inverse of 9
