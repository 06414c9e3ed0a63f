# Weights from OIHW into the order in which a kernel reads them.
#
# Output channels are cut into panels, and a panel's weights are [plane or tap][input][channel]. A
# plane is a point of the Winograd tile, column by column.
# Its inputs are those of each part in turn. Depthwise weights are panels of one vector with one
# input. A folded panel is [tap][pair of inputs][channel][input of the pair].
from libc.string cimport memcpy

from rowband.engine.kernels.parts cimport Side
from rowband.engine.kernels.shorts cimport Rounding, balance_of, find_balance, round_matrix
from rowband.engine.kernels.transforms cimport point
from rowband.engine.simd cimport (
    LANES, fmadd, inlined, load, load_first, outlined, splat, store, transpose, vec,
)
from rowband.engine.structs cimport FLOATS, INTEGERS, ROUNDED, Arithmetic, X, Y, i64, round_up


cdef struct Filters:
    const float* weights
    bint is_matrix  # they are [input][output], and neither rounded nor transformed
    float* packed
    i64 groups, outputs, inputs  # channels are per group
    i64 rows, columns
    i64 panel_channels, multiple  # a panel is padded with zeros to a multiple of channels
    Side* sides  # of Winograd's tile, or NULL
    i64 fold
    Arithmetic arithmetic
    float* spare  # room for a panel of floats, if it is to be rounded
    const float* factors  # for the sums of whole numbers


cdef inline void _transpose_panel(
    const Filters* f, const float* weights, i64 channels, i64 width, float* packed
) noexcept nogil:
    """Whole vectors wide, and not folded."""
    cdef i64 taps = f.rows * f.columns, terms = taps * f.inputs, first = 0, count, c, i, tap, source
    cdef vec block[16]
    cdef int k
    while first < terms:
        count, c = min(LANES, terms - first), 0
        while c < width:
            for k in range(LANES):
                source = min(c + k, channels - 1) * terms + first
                block[k] = load_first(weights + source, count) if c + k < channels else splat(0)
            transpose(block)
            i, tap = first // taps, first % taps
            for k in range(count):
                store(packed + (tap * f.inputs + i) * width + c, block[k])
                tap += 1
                if tap == taps:
                    i, tap = i + 1, 0
            c += LANES
        first += LANES


cdef inline void _copy_panel(
    const Filters* f, const float* weights, i64 channels, i64 width, float* packed
) noexcept nogil:
    cdef i64 taps = f.rows * f.columns, terms = taps * f.inputs, fold = f.fold, tap, i, c
    cdef float* target
    if fold == 1 and width % LANES == 0 and not f.is_matrix:
        _transpose_panel(f, weights, channels, width, packed)
        return
    for i in range(f.inputs):
        for tap in range(taps):
            target = packed + (tap * f.inputs + i) // fold * width + i % fold
            if f.is_matrix and fold == 1:
                memcpy(target, weights + i * f.outputs, 4 * channels)
            elif f.is_matrix:
                for c in range(channels):
                    target[c * fold] = weights[i * f.outputs + c]
            else:
                for c in range(channels):
                    target[c * fold] = weights[c * terms + i * taps + tap]
            for c in range(channels, width // fold):
                target[c * fold] = 0


cdef inline void _filter_matrix(int points, bint exact, int size, float* matrix) noexcept nogil:
    """Row i evaluates the filter at point i: unless it is to be `exact`, over that point's
    distances from the others."""
    cdef double places[7]
    cdef double value
    cdef int i, k
    places[0] = 0
    for i in range(points // 2 - 1):
        places[1 + 2 * i], places[2 + 2 * i] = point(points, exact, i), -point(points, exact, i)
    for i in range(points - 1):
        value = 1
        for k in range(points - 1):
            if k != i and not exact:
                value /= places[i] - places[k]
        for k in range(size):
            matrix[i * size + k] = value
            value *= places[i]
    for k in range(size):
        matrix[(points - 1) * size + k] = k == size - 1


cdef inline inlined _transform_part(
    int rows, int columns, const Filters* f, const float* weights, i64 channels, i64 width,
    const int* places, float* packed,
) noexcept nogil:
    """`places` has each tap's in a filter, or -1."""
    cdef const Side* down = &f.sides[Y]
    cdef const Side* across = &f.sides[X]
    cdef float left[8 * 5]
    cdef float right[8 * 5]
    cdef float taps[5 * 5][16]
    cdef vec half[5]
    cdef vec total
    cdef const float* source
    cdef i64 plane = down.parts * across.parts * f.inputs * width, depth, first, lane
    cdef int i, j, k
    _filter_matrix(down.points, f.arithmetic == INTEGERS, rows, left)
    _filter_matrix(across.points, f.arithmetic == INTEGERS, columns, right)
    for depth in range(f.inputs):
        first = 0
        while first < width:
            for lane in range(LANES):
                source = weights + f.rows * f.columns * (
                    min(first + lane, channels - 1) * f.inputs + depth
                )
                for k in range(rows * columns):
                    taps[k][lane] = (
                        source[places[k]] if first + lane < channels and places[k] >= 0 else 0
                    )
            for i in range(down.points):
                for j in range(columns):
                    half[j] = splat(0)
                    for k in range(rows):
                        half[j] = fmadd(
                            splat(left[i * rows + k]), load(taps[k * columns + j]), half[j]
                        )
                for j in range(across.points):
                    total = splat(0)
                    for k in range(columns):
                        total = fmadd(splat(right[j * columns + k]), half[k], total)
                    store(packed + (j * down.points + i) * plane + depth * width + first, total)
            first += LANES


cdef inline void _transform_panel(
    const Filters* f, const float* weights, i64 channels, i64 width, float* packed
) noexcept nogil:
    cdef const Side* down = &f.sides[Y]
    cdef const Side* across = &f.sides[X]
    cdef int places[5 * 5]
    cdef i64 y, x, i, j
    for y in range(down.parts):
        for x in range(across.parts):
            for i in range(down.taps):
                for j in range(across.taps):
                    places[i * across.taps + j] = (
                        (down.first_tap[y] + i * down.window.stride) * f.columns
                        + across.first_tap[x] + j * across.window.stride
                        if i < down.own_taps[y] and j < across.own_taps[x] else -1
                    )
            if down.taps == across.taps == 3:
                _transform_part(3, 3, f, weights, channels, width, places, packed)
            else:
                _transform_part(down.taps, across.taps, f, weights, channels, width, places, packed)
            packed += f.inputs * width


cdef inline outlined reorder_filters(const Filters* f) noexcept nogil:
    cdef i64 taps = f.rows * f.columns, planes = 1, group, first, channels, plane
    cdef const float* weights = f.weights
    cdef float* packed = f.packed
    cdef float* floats
    cdef Rounding r
    r.arithmetic, r.inputs, r.runs = f.arithmetic, f.inputs, taps
    if f.sides != NULL:
        planes = f.sides[Y].points * f.sides[X].points
        r.runs = f.sides[Y].parts * f.sides[X].parts
    if f.arithmetic != FLOATS:
        packed[0] = 1
        if f.arithmetic == ROUNDED:
            find_balance(weights, f.groups, f.outputs, f.inputs, taps, packed)
        r.top, packed = packed[0], balance_of(packed, f.groups, f.inputs)
    for group in range(f.groups):
        first, r.balance = 0, balance_of(f.packed, group, f.inputs)
        while first < f.outputs:
            channels = min(f.panel_channels, f.outputs - first)
            r.columns = r.width = round_up(channels * f.fold, f.multiple)
            floats = packed if f.arithmetic == FLOATS else f.spare
            if f.sides == NULL:
                _copy_panel(f, weights, channels, r.width, floats)
            else:
                _transform_panel(f, weights, channels, r.width, floats)
            if f.arithmetic == FLOATS:
                packed += planes * r.runs * f.inputs // f.fold * r.width
            for plane in range(0 if f.arithmetic == FLOATS else planes):
                packed = round_matrix(
                    &r, floats + plane * r.runs * f.inputs * r.width,
                    f.factors + group * f.outputs + first, packed,
                )
            weights += channels if f.is_matrix else channels * f.inputs * taps
            first += channels
