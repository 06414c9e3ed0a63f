# Activation functions on one vector. Each keeps a NaN, and is within a few float32 roundings of
# torch's definition.
from rowband.engine.simd cimport (
    LANES, at_least, at_most, fmadd, magnitude, power_of_two, raised_to, splat, vec, where_less,
)


cdef inline vec clip(vec x, vec low, vec high) noexcept nogil:
    return at_most(at_least(x, low), high)


cdef inline vec nearest(vec x, vec low, vec high) noexcept nogil:
    """For bounds within 2^22."""
    return at_most(raised_to(x, low), high) + splat(12582912.0) - splat(12582912.0)


cdef inline bint is_plain_divisor(float scale) noexcept nogil:
    return 1e-20 < scale < 1e20


cdef inline vec nearest_quotient(vec x, vec scale, vec low, vec high) noexcept nogil:
    """By a plain divisor. A product with the reciprocal, corrected once by its exact remainder, has
    the bits of a division (Brisebarre, Muller and Raina, 2004), and on wide vectors it is quicker.
    """
    if LANES < 16:
        return nearest(x / scale, low, high)
    x = at_most(raised_to(x, low * scale), high * scale)
    cdef vec inverse = splat(1) / scale, guess = x * inverse
    return fmadd(fmadd(-guess, scale, x), inverse, guess) + splat(12582912.0) - splat(12582912.0)


cdef inline vec split_exp(vec x, vec* scale) noexcept nogil:
    """Returns p with exp(x) = scale * (1 + p), for x in [-88, 89].

    The scale is 0 below -87.7, and infinite above 88.4. The polynomial is a minimax fit.
    """
    cdef vec rounder = splat(12582912.0)
    cdef vec biased = fmadd(x, splat(1.4426950408889634), rounder)
    cdef vec n = biased - rounder
    # ln 2 in two parts, the first short enough for its product with n to be exact.
    cdef vec r = fmadd(n, splat(-0.693359375), x)
    r = fmadd(n, splat(2.1219444005469057e-4), r)
    cdef vec p = fmadd(splat(0.00831252), r, splat(0.04189029))
    p = fmadd(p, r, splat(0.16667115))
    p = fmadd(p, r, splat(0.49999231))
    scale[0] = power_of_two(biased)
    return fmadd(p, r * r, r)


cdef inline vec exponential(vec x) noexcept nogil:
    cdef vec scale
    cdef vec p = split_exp(clip(x, splat(-88), splat(89)), &scale)
    return scale * (p + splat(1))


cdef inline vec _two_to(vec fraction) noexcept nogil:
    """A minimax fit on [-1/2, 1/2]."""
    cdef vec p = fmadd(splat(0.0013264739), fraction, splat(0.0096715167))
    p = fmadd(p, fraction, splat(0.0555073375))
    p = fmadd(p, fraction, splat(0.2402224202))
    p = fmadd(p, fraction, splat(0.6931469776))
    return fmadd(p, fraction, splat(1))


cdef inline vec _split_power(vec x, double rate, vec* scale) noexcept nogil:
    """Returns f in [-1/2, 1/2] with 2^(rate x) = scale * 2^f, for an exponent in [-127, 128.4].

    It is quicker than `split_exp`, and errs by up to 2e-8 |x| more, from the rate's rounding.
    """
    cdef vec rounder = splat(12582912.0), biased = fmadd(x, splat(rate), rounder)
    scale[0] = power_of_two(biased)
    return fmadd(x, splat(rate), rounder - biased)


cdef inline vec quick_exp(vec x) noexcept nogil:
    """For x in [-88, 88]."""
    cdef vec scale
    cdef vec fraction = _split_power(x, 1.4426950408889634, &scale)
    return scale * _two_to(fraction)


cdef inline vec sigmoid_within(vec x, vec limit) noexcept nogil:
    """Of x held within a limit. 2^f is p(f) / p(-f) to 5e-7, so one division serves both."""
    cdef vec scale, most = at_most(limit, splat(89))
    cdef vec f = _split_power(clip(x, -most, at_most(most, splat(88))), -1.4426950408889634, &scale)
    cdef vec above = fmadd(f, f + splat(8.67783884), splat(25.0391067))
    cdef vec below = fmadd(f, f - splat(8.67783884), splat(25.0391067))
    return below / fmadd(scale, above, below)


cdef inline vec tanh_within(vec x, vec limit) noexcept nogil:
    # Through exp(2x) - 1, which keeps its relative accuracy near zero.
    cdef vec scale, most = at_most(limit + limit, splat(20))
    cdef vec p = split_exp(clip(x + x, -most, most), &scale)
    cdef vec grown = fmadd(scale, p, scale - splat(1))
    return grown / (grown + splat(2))


cdef inline vec sigmoid(vec x) noexcept nogil:
    return sigmoid_within(x, splat(89))


cdef inline vec tanh(vec x) noexcept nogil:
    return tanh_within(x, splat(10))


cdef inline vec gelu(vec x) noexcept nogil:
    # max(x, 0) less |x| times the normal tail. A minimax fit gives the tail's base-2 logarithm.
    cdef vec rounder = splat(12582912.0), size = at_most(magnitude(x), splat(12))
    cdef vec power = fmadd(splat(2.3861434853e-05), size, splat(-6.8933975984e-04))
    power = fmadd(power, size, splat(7.8234988075e-03))
    power = fmadd(power, size, splat(-5.3027657347e-02))
    power = fmadd(power, size, splat(-4.5904152161e-01))
    power = fmadd(power, size, splat(-1.1511218445))
    power = fmadd(power, size, splat(-1))
    cdef vec biased = power + rounder
    cdef vec p = _two_to(power - (biased - rounder))
    return fmadd(-size * power_of_two(biased), p, at_least(x, splat(0)))


cdef inline vec gelu_tanh(vec x) noexcept nogil:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return x * sigmoid(x * fmadd(x * x, splat(0.07135481627260025), splat(1.5957691216057308)))


cdef inline vec leaky_relu(vec x, vec slope) noexcept nogil:
    return where_less(x, splat(0), x * slope, x)


cdef inline vec hard_sigmoid(vec x, vec slope, vec offset) noexcept nogil:
    return clip(fmadd(x, slope, offset), splat(0), splat(1))


cdef inline vec mish(vec x) noexcept nogil:
    # tanh(log(1 + e)) is n / (n + 2), with n = e * (e + 2).
    cdef vec e = exponential(at_most(x, splat(20)))
    cdef vec n = e * (e + splat(2))
    return where_less(splat(1e20), x, x, x * n / (n + splat(2)))  # x * n may overflow


cdef inline vec elu(vec x, vec factor) noexcept nogil:
    cdef vec scale
    cdef vec p = split_exp(clip(x, splat(-88), splat(0)), &scale)
    return where_less(x, splat(0), factor * fmadd(scale, p, scale - splat(1)), x)


cdef inline vec sine(vec x, bint cosine) noexcept nogil:
    """Or the cosine. For |x| up to 10,000: then each part of pi but the last is short enough for
    its product with the half turns to be exact."""
    cdef vec rounder = splat(12582912.0), half = splat(0.5 if cosine else 0)
    cdef vec whole = fmadd(x, splat(0.3183098861837907), -half) + rounder - rounder
    cdef vec odd = magnitude(fmadd(fmadd(whole, splat(0.5), rounder) - rounder, splat(-2), whole))
    cdef vec turns = whole + half, r = fmadd(turns, splat(-3.140625), x)
    r = fmadd(turns, splat(-9.670257568359375e-4), r)
    r = fmadd(turns, splat(-6.277114152908325e-7), r)
    r = fmadd(turns, splat(-1.2154201013012384e-10), r)
    cdef vec square = r * r
    cdef vec p = fmadd(splat(1.0 / 6227020800.0), square, splat(-1.0 / 39916800))
    p = fmadd(fmadd(p, square, splat(1.0 / 362880)), square, splat(-1.0 / 5040))
    p = fmadd(fmadd(p, square, splat(1.0 / 120)), square, splat(-1.0 / 6))
    p = r * fmadd(p, square, splat(1)) * fmadd(odd, splat(-2), splat(1))
    return clip(-p if cosine else p, splat(-1), splat(1))
