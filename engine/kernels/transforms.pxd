# Winograd's one-dimensional transforms, for tiles of 4, 6 and 8 points, or 1 for no transform.
#
# The points are 0, then pairs +p and -p, then infinity. A tile of n points yields n - r + 1 outputs
# of an r-tap filter, and the input transform does not depend on r. The filter transform, in
# reorder.pxd, takes its points from `point` and carries all the divisions.
from rowband.engine.simd cimport add_integers, fmadd, inlined, splat, subtract_integers, vec


cdef inline double point(int points, int pair) noexcept nogil:
    """Points near 1 round less than 1 and 2 do; these have powers that float32 holds exactly."""
    if points == 6:
        return 0.625 if pair == 0 else 1.5
    return 1.0 if pair == 0 else 2.0 if pair == 1 else 0.5


cdef inline vec _times_plus(double factor, vec x, vec y) noexcept nogil:
    return y + x if factor == 1 else y - x if factor == -1 else fmadd(splat(factor), x, y)


cdef inline inlined spread(int points, const vec* d, vec* t) noexcept nogil:
    """Input transform: t[i] applies to d the polynomial whose roots are all the other points."""
    cdef double a = point(points, 0) * point(points, 0), b = point(points, 1) * point(points, 1)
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
            t[1 + 2 * pair] = _times_plus(point(6, pair), odd, even)
            t[2 + 2 * pair] = _times_plus(-point(6, pair), odd, even)
    else:
        # The squares 1, 4 and 1/4 have product 1, and both their other symmetric sums are 5.25.
        t[0] = _times_plus(5.25, d[2] - d[4], d[6] - d[0])
        t[7] = _times_plus(5.25, d[3] - d[5], d[7] - d[1])
        for pair in range(3):
            total = 5.25 - point(8, pair) * point(8, pair)
            product = 1 / (point(8, pair) * point(8, pair))
            even = _times_plus(product, d[2], _times_plus(-total, d[4], d[6]))
            odd = _times_plus(product, d[1], _times_plus(-total, d[3], d[5]))
            t[1 + 2 * pair] = _times_plus(point(8, pair), odd, even)
            t[2 + 2 * pair] = _times_plus(-point(8, pair), odd, even)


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
            power *= point(points, pair)


cdef inline inlined gather_integers(int outputs, const vec* m, vec* y) noexcept nogil:
    """The same for 4 points, on int32. Sums on the way may wrap round."""
    cdef vec even = add_integers(m[1], m[2]), odd = subtract_integers(m[1], m[2])
    y[0], y[1] = add_integers(m[0], even), odd
    y[outputs - 1] = add_integers(odd if outputs == 2 else even, m[3])
