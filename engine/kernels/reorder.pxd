# Weights from OIHW into the order in which a kernel reads them.
#
# Output channels are cut into panels, and a panel's weights are [plane or tap][input][channel]. A
# plane is a point of the Winograd tile, column by column.
# Depthwise weights are panels of one vector with one input. A folded panel is
# [tap][pair of inputs][channel][input of the pair].
from rowband.engine.kernels.transforms cimport point
from rowband.engine.simd cimport LANES, fmadd, inlined, load, outlined, splat, store, vec
from rowband.engine.structs cimport i64, round_up


cdef struct Filters:
    const float* weights
    float* packed
    i64 groups, outputs, inputs  # channels are per group
    i64 rows, columns
    i64 panel_channels, multiple  # a panel is padded with zeros to a multiple of channels
    i64 tile  # Winograd's outputs per side, or 0
    i64 fold


cdef inline void _copy_panel(
    const Filters* f, const float* weights, i64 channels, i64 width, float* packed
) noexcept nogil:
    cdef i64 taps = f.rows * f.columns, terms = taps * f.inputs, fold = f.fold, tap, i, c
    cdef float* target
    for i in range(f.inputs):
        for tap in range(taps):
            target = packed + (tap * f.inputs + i) // fold * width + i % fold
            for c in range(channels):
                target[c * fold] = weights[c * terms + i * taps + tap]
            for c in range(channels, width // fold):
                target[c * fold] = 0


cdef inline void _filter_matrix(int points, int size, float* matrix) noexcept nogil:
    """Row i evaluates the filter at point i, over that point's distances from the others."""
    cdef double places[7]
    cdef double value
    cdef int i, k
    places[0] = 0
    for i in range(points // 2 - 1):
        places[1 + 2 * i], places[2 + 2 * i] = point(points, i), -point(points, i)
    for i in range(points - 1):
        value = 1
        for k in range(points - 1):
            if k != i:
                value /= places[i] - places[k]
        for k in range(size):
            matrix[i * size + k] = value
            value *= places[i]
    for k in range(size):
        matrix[(points - 1) * size + k] = k == size - 1


cdef inline inlined _transform_panel(
    int size, const Filters* f, const float* weights, i64 channels, i64 width, float* packed
) noexcept nogil:
    cdef int points = f.tile + size - 1, i, j, k
    cdef float matrix[8 * 5]
    cdef float taps[5 * 5][16]
    cdef vec half[5]
    cdef vec total
    cdef const float* source
    cdef i64 depth, first, lane
    _filter_matrix(points, size, matrix)
    for depth in range(f.inputs):
        first = 0
        while first < width:
            for lane in range(LANES):
                source = weights + size * size * (
                    min(first + lane, channels - 1) * f.inputs + depth
                )
                for k in range(size * size):
                    taps[k][lane] = source[k] if first + lane < channels else 0
            for i in range(points):
                for j in range(size):
                    half[j] = splat(0)
                    for k in range(size):
                        half[j] = fmadd(
                            splat(matrix[i * size + k]), load(taps[k * size + j]), half[j]
                        )
                for j in range(points):
                    total = splat(0)
                    for k in range(size):
                        total = fmadd(splat(matrix[j * size + k]), half[k], total)
                    store(packed + ((j * points + i) * f.inputs + depth) * width + first, total)
            first += LANES


cdef inline outlined reorder_filters(const Filters* f) noexcept nogil:
    cdef i64 taps = f.rows * f.columns, points = f.tile + f.rows - 1
    cdef i64 planes = points * points if f.tile else taps, _group, first, channels, width
    cdef const float* weights = f.weights
    cdef float* packed = f.packed
    for _group in range(f.groups):
        first = 0
        while first < f.outputs:
            channels = min(f.panel_channels, f.outputs - first)
            width = round_up(channels * f.fold, f.multiple)
            if f.tile == 0:
                _copy_panel(f, weights, channels, width, packed)
            elif f.rows == 3:
                _transform_panel(3, f, weights, channels, width, packed)
            else:
                _transform_panel(5, f, weights, channels, width, packed)
            weights += channels * f.inputs * taps
            packed += width * f.inputs // f.fold * planes
            first += channels
