# Activation functions on one vector. Each keeps a NaN, and is within a few float32 roundings of
# torch's definition.
from rowband.engine.simd cimport (
    at_least, at_most, fmadd, power_of_two, splat, vec, where_less,
)


cdef inline vec clip(vec x, vec low, vec high) noexcept nogil:
    return at_most(at_least(x, low), high)


cdef inline vec split_exp(vec x, vec* scale) noexcept nogil:
    """Returns p with exp(x) = scale * (1 + p). The scale is 0 below -87.7, infinite above 88.4."""
    cdef vec rounder = splat(12582912.0)
    cdef vec bounded = clip(x, splat(-88.0), splat(89.0))
    cdef vec biased = fmadd(bounded, splat(1.4426950408889634), rounder)
    cdef vec n = biased - rounder
    # ln 2 in two parts, the first short enough for its product with n to be exact.
    cdef vec r = fmadd(n, splat(-0.693359375), bounded)
    r = fmadd(n, splat(2.1219444005469057e-4), r)
    cdef vec p = fmadd(splat(1.0 / 5040), r, splat(1.0 / 720))
    p = fmadd(p, r, splat(1.0 / 120))
    p = fmadd(p, r, splat(1.0 / 24))
    p = fmadd(p, r, splat(1.0 / 6))
    p = fmadd(p, r, splat(0.5))
    scale[0] = power_of_two(biased)
    return fmadd(p, r * r, r)


cdef inline vec exponential(vec x) noexcept nogil:
    cdef vec scale
    cdef vec p = split_exp(x, &scale)
    return scale * (p + splat(1))


cdef inline vec sigmoid(vec x) noexcept nogil:
    return splat(1) / (splat(1) + exponential(-x))


cdef inline vec tanh(vec x) noexcept nogil:
    # Through exp(2x) - 1, which keeps its relative accuracy near zero.
    cdef vec scale
    cdef vec p = split_exp(clip(x + x, splat(-20), splat(20)), &scale)
    cdef vec grown = fmadd(scale, p, scale - splat(1))
    return grown / (grown + splat(2))


cdef inline vec gelu(vec x) noexcept nogil:
    # The normal tail by Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8.
    cdef vec t = splat(1) / fmadd(at_least(x, -x), splat(0.2316419), splat(1))
    cdef vec p = fmadd(splat(1.330274429), t, splat(-1.821255978))
    p = fmadd(p, t, splat(1.781477937))
    p = fmadd(p, t, splat(-0.356563782))
    p = fmadd(p, t, splat(0.319381530))
    cdef vec tail = p * t * splat(0.3989422804014327) * exponential(x * x * splat(-0.5))
    return x * where_less(x, splat(0), tail, splat(1) - tail)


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
    return x * n / (n + splat(2))


cdef inline vec elu(vec x, vec factor) noexcept nogil:
    cdef vec scale
    cdef vec p = split_exp(at_most(x, splat(0)), &scale)
    return where_less(x, splat(0), factor * fmadd(scale, p, scale - splat(1)), x)
