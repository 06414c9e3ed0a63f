# Winograd's planes of inputs as 16-bit integers. A row is one plane of one tile; see shorts.pxd.
from libc.float cimport FLT_MIN
from libc.stdint cimport int16_t

from rowband.engine.kernels.plane_gemm cimport Planes
from rowband.engine.kernels.shorts cimport row_factors, row_scales, sum_each
from rowband.engine.simd cimport (
    LANES, any_nan, any_reaches, at_least, fmadd, inlined, load, load_first, outlined, splat,
    store, store_shorts, vec,
)
from rowband.engine.structs cimport i64


cdef inline inlined _find_scales(
    const Planes* p, const float* plane, const float* balance, float* scales
) noexcept nogil:
    """For a vector of tiles. A row that is too small or too large to scale gets NaN."""
    cdef vec squares[16]
    cdef vec x, factors
    cdef i64 _part, c
    cdef int i
    for i in range(LANES):
        squares[i] = splat(0)
    for _part in range(p.parts):
        c = 0
        while c < p.depth:
            factors = load(balance + c)
            for i in range(LANES):
                x = load_first(plane + i * LANES, min(LANES, p.depth - c)) * factors
                squares[i] = fmadd(x, x, squares[i])
            plane, c = plane + p.tiles * LANES, c + LANES
    store(scales, row_scales(sum_each(squares)))


cdef inline bint _is_zero(const Planes* p, const float* row) noexcept nogil:
    cdef vec total = splat(0), x
    cdef i64 _part, c
    for _part in range(p.parts):
        c = 0
        while c < p.depth:
            x = load_first(row, min(LANES, p.depth - c))
            total, row, c = total + at_least(x, -x), row + p.tiles * LANES, c + LANES
    return not any_reaches(total, splat(FLT_MIN))


cdef inline outlined round_planes(const Planes* p, const float* balance) noexcept nogil:
    """Turn the planes of inputs into 16-bit integers, in place."""
    cdef float factors[80]
    cdef float* plane
    cdef float* scales
    cdef int16_t* target
    cdef vec x, weights
    cdef i64 number, tiles = p.tiles, first, tile, c, _part
    for number in range(p.first, p.last):
        plane = <float*>p.spread + number * p.spread_pitch
        first, target = 0, <int16_t*>plane
        while first < tiles:
            scales = p.scales + number * p.scale_pitch
            _find_scales(p, plane + first * LANES, balance, scales + first)
            store(factors + first, row_factors(load(scales + first)))
            if any_nan(load_first(scales + first, min(LANES, tiles - first))):
                for tile in range(first, min(first + LANES, tiles)):
                    if not scales[tile] > 0 and _is_zero(p, plane + tile * LANES):
                        scales[tile] = 0
            first += LANES
        for _part in range(p.parts):
            c = 0
            while c < p.depth:
                weights = load(balance + c)
                for tile in range(tiles):
                    x = load(plane + tile * LANES) * weights * splat(factors[tile])
                    store_shorts(target + tile * LANES, x)
                plane, target, c = plane + tiles * LANES, target + tiles * LANES, c + LANES
