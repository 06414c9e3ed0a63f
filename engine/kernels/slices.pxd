# The transforms along Z of a block of Winograd tiles. Their slices have been transformed like the
# tiles of a picture, so this is the same sum of whole planes for every channel of every tile.
from rowband.engine.kernels.parts cimport MOST_POINTS
from rowband.engine.kernels.plane_gemm cimport Planes
from rowband.engine.kernels.transforms cimport gather, spread
from rowband.engine.simd cimport LANES, inlined, load, outlined, store, vec
from rowband.engine.structs cimport i64, round_up


cdef inline inlined _transform(
    int points, int outputs, const Planes* p, float* planes, i64 pitch, i64 floats
) noexcept nogil:
    """In place. With no outputs it is the input transform."""
    cdef vec line[MOST_POINTS]
    cdef vec result[MOST_POINTS]
    cdef float* start
    cdef i64 first = p.first, i
    cdef int k
    while first < p.last:
        start, i = planes + first * pitch, 0
        while i < floats:
            for k in range(points):
                line[k] = load(start + k * pitch + i)
            if outputs:
                gather(points, outputs, line, result)
            else:
                spread(points, False, line, result)
            for k in range(outputs or points):
                store(start + k * pitch + i, result[k])
            i += LANES
        first += points


cdef inline outlined spread_slices(const Planes* p) noexcept nogil:
    cdef i64 floats = p.parts * round_up(p.depth, LANES) * p.tiles
    if p.slices == 4:
        _transform(4, 0, p, <float*>p.spread, p.spread_pitch, floats)
    elif p.slices == 6:
        _transform(6, 0, p, <float*>p.spread, p.spread_pitch, floats)
    else:
        _transform(8, 0, p, <float*>p.spread, p.spread_pitch, floats)


cdef inline outlined gather_slices(const Planes* p, i64 outputs) noexcept nogil:
    """The outputs' slices take the place of the first planes of each run."""
    cdef i64 floats = p.vectors * LANES * p.tiles
    if p.slices == 4 and outputs == 2:
        _transform(4, 2, p, p.products, p.product_pitch, floats)
    elif p.slices == 4:
        _transform(4, 3, p, p.products, p.product_pitch, floats)
    elif p.slices == 6 and outputs == 4:
        _transform(6, 4, p, p.products, p.product_pitch, floats)
    elif p.slices == 6:
        _transform(6, 5, p, p.products, p.product_pitch, floats)
    else:
        _transform(8, 6, p, p.products, p.product_pitch, floats)
