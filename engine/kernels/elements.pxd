# Runs of any real element type, byte order, stride and alignment, to and from float32.
from libc.math cimport rint
from libc.stdint cimport (
    INT64_MAX, UINT64_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.string cimport memcpy

from rowband.engine cimport structs as s
from rowband.engine.simd cimport inlined, outlined
from rowband.engine.structs cimport Array, Element, i64


cdef union Value:
    char bytes[16]
    float f32
    double f64
    long double wide
    int8_t i8
    int16_t i16
    int32_t i32
    int64_t i64
    uint8_t u8
    uint16_t u16
    uint32_t u32
    uint64_t u64


cdef inline int _size(Element element) noexcept nogil:
    if element == s.BOOL or element == s.INT8 or element == s.UINT8:
        return 1
    if element == s.FLOAT16 or element == s.INT16 or element == s.UINT16:
        return 2
    if element == s.FLOAT32 or element == s.INT32 or element == s.UINT32:
        return 4
    return sizeof(long double) if element == s.LONG_DOUBLE else 8


cdef inline inlined _copy(char* target, const char* source, int size, bint swapped) noexcept nogil:
    cdef int i
    if swapped:
        for i in range(size):
            target[i] = source[size - 1 - i]
    else:
        memcpy(target, source, size)


cdef inline float _from_half(uint32_t half) noexcept nogil:
    cdef uint32_t magnitude = half & 0x7fff
    cdef Value v
    if magnitude < 0x400:
        v.f32 = <float>magnitude / <float>(1 << 24)
    else:
        v.u32 = (magnitude << 13) + ((224 if magnitude >= 0x7c00 else 112) << 23)
    v.u32 |= (half & 0x8000) << 16
    return v.f32


cdef inline uint16_t _to_half(float x) noexcept nogil:
    cdef Value v
    v.f32 = x
    cdef uint32_t sign = (v.u32 >> 16) & 0x8000, magnitude = v.u32 & 0x7fffffff
    v.u32 = magnitude
    if magnitude > 0x7f800000:
        return sign | 0x7e00
    if v.f32 >= 65520:
        return sign | 0x7c00
    if magnitude < (113 << 23):
        return sign | <uint32_t>rint(v.f32 * <float>(1 << 24))
    return sign | ((magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13)


cdef inline float _decode(Element element, const Value* v) noexcept nogil:
    if element == s.FLOAT16:
        return _from_half(v.u16)
    if element == s.FLOAT32:
        return v.f32
    if element == s.FLOAT64:
        return <float>v.f64
    if element == s.LONG_DOUBLE:
        return <float>v.wide
    if element == s.BOOL:
        return v.u8 != 0
    if element == s.INT8:
        return v.i8
    if element == s.INT16:
        return v.i16
    if element == s.INT32:
        return v.i32
    if element == s.INT64:
        return v.i64
    if element == s.UINT8:
        return v.u8
    if element == s.UINT16:
        return v.u16
    if element == s.UINT32:
        return v.u32
    return v.u64


cdef inline int64_t _saturate(float x, double low, double high) noexcept nogil:
    """Round half to even within bounds below 2^51. NaN becomes 0."""
    cdef double bounded = x if x == x else 0
    bounded = min(max(bounded, low), high)
    return <int64_t>((bounded + 6755399441055744.0) - 6755399441055744.0)


cdef inline int32_t _saturate_small(float x, float high) noexcept nogil:
    """The same for [0, high], with high below 2^16, without a branch or a double."""
    cdef float bounded = x if x > 0 else 0
    cdef Value v
    v.f32 = (bounded if bounded < high else high) + <float>12582912.0
    return v.i32 & 0xffff


cdef inline inlined _encode(Element element, float x, Value* v) noexcept nogil:
    cdef double two_63 = 9223372036854775808.0
    if element == s.FLOAT16:
        v.u16 = _to_half(x)
    elif element == s.FLOAT32:
        v.f32 = x
    elif element == s.FLOAT64:
        v.f64 = x
    elif element == s.LONG_DOUBLE:
        v.wide = x
    elif element == s.BOOL:
        v.u8 = _saturate(x, 0, 1)
    elif element == s.INT8:
        v.i8 = _saturate(x, -128, 127)
    elif element == s.INT16:
        v.i16 = _saturate(x, -32768, 32767)
    elif element == s.INT32:
        v.i32 = _saturate(x, -2147483648.0, 2147483647.0)
    elif element == s.UINT8:
        v.u8 = _saturate_small(x, 255)
    elif element == s.UINT16:
        v.u16 = _saturate_small(x, 65535)
    elif element == s.UINT32:
        v.u32 = _saturate(x, 0, 4294967295.0)
    elif element == s.INT64:
        v.i64 = INT64_MAX if x >= two_63 else <int64_t>rint(max(x, -two_63)) if x == x else 0
    else:
        v.u64 = UINT64_MAX if x >= 2 * two_63 else <uint64_t>rint(x) if x > 0 else 0


cdef struct Run:
    char* elements
    i64 element_stride  # bytes
    float* floats
    i64 float_stride, count


cdef inline inlined _convert_as(
    Element element, bint swapped, bint writing, Run run
) noexcept nogil:
    cdef Value v
    cdef i64 i
    if writing:
        for i in range(run.count):
            _encode(element, run.floats[i * run.float_stride], &v)
            _copy(run.elements + i * run.element_stride, v.bytes, _size(element), swapped)
    else:
        for i in range(run.count):
            _copy(v.bytes, run.elements + i * run.element_stride, _size(element), swapped)
            run.floats[i * run.float_stride] = _decode(element, &v)


cdef inline outlined convert(const Array* array, bint writing, Run run) noexcept nogil:
    """The types that images come in get loops of their own."""
    cdef Element element = array.element
    if array.swapped:
        _convert_as(element, True, writing, run)
    elif element == s.FLOAT32:
        _convert_as(s.FLOAT32, False, writing, run)
    elif element == s.FLOAT64:
        _convert_as(s.FLOAT64, False, writing, run)
    elif element == s.UINT8:
        _convert_as(s.UINT8, False, writing, run)
    elif element == s.UINT16:
        _convert_as(s.UINT16, False, writing, run)
    else:
        _convert_as(element, False, writing, run)
