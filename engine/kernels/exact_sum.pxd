# A sum of float32 values with no rounding, so that the order of its terms cannot matter and any
# thread may add to it at any time.
#
# Every float32 is a 24-bit integer times 2^(e - 149), with e in 0..253. Limb k counts units of
# 2^(8k - 149). A term adds under 2^31 to one limb, which leaves room for 2^32 terms.
from libc.math cimport INFINITY, NAN, ldexp
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from rowband.engine.atomics cimport atomic_add
from rowband.engine.structs cimport i64

cdef enum:
    LIMBS = 32
    POSITIVE_INFINITIES = 32  # a NaN counts as one of each
    NEGATIVE_INFINITIES = 33


cdef inline void add_exactly(i64* total, float x) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &x, 4)
    cdef i64 exponent = (bits >> 23) & 0xff, digits = bits & 0x7fffff
    cdef bint negative = bits >> 31
    if exponent == 0xff:
        atomic_add(total + POSITIVE_INFINITIES, digits != 0 or not negative)
        atomic_add(total + NEGATIVE_INFINITIES, digits != 0 or negative)
    elif exponent > 0:
        digits = (digits | 0x800000) << ((exponent - 1) % 8)
        atomic_add(total + (exponent - 1) // 8, -digits if negative else digits)


cdef inline float round_sum(const i64* total) noexcept nogil:
    cdef double value = 0
    cdef int limb, top = LIMBS - 1, bottom = 0
    if total[POSITIVE_INFINITIES]:
        return NAN if total[NEGATIVE_INFINITIES] else INFINITY
    if total[NEGATIVE_INFINITIES]:
        return -INFINITY
    # Few limbs are in use, and each step of the sum waits for the last.
    while top > 3 and not total[top] | total[top - 1] | total[top - 2] | total[top - 3]:
        top -= 4
    while bottom + 4 < top and not (
        total[bottom] | total[bottom + 1] | total[bottom + 2] | total[bottom + 3]
    ):
        bottom += 4
    for limb in range(top, bottom - 1, -1):
        value = value * 256 + total[limb]
    return <float>ldexp(value, 8 * bottom - 149)
