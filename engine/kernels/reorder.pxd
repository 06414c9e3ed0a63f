# Weights from OIHW into the order in which a kernel reads them.
#
# Output channels are cut into panels, and a panel's weights are [plane or tap][input][channel]. A
# plane is a point of the Winograd tile, in the order of plane_gemm.pxd.
# Its inputs are those of each part in turn. Depthwise weights are panels of one vector with one
# input. A folded panel is [tap][pair of inputs][channel][input of the pair].
from libc.string cimport memcpy

from rowband.engine.kernels.parts cimport MOST_POINTS, Side
from rowband.engine.kernels.shorts cimport Rounding, balance_of, find_balance, round_matrix
from rowband.engine.kernels.transforms cimport point
from rowband.engine.simd cimport (
    LANES, fmadd, inlined, load, load_first, outlined, splat, store, transpose, vec,
)
from rowband.engine.structs cimport FLOATS, INTEGERS, ROUNDED, Arithmetic, X, Y, Z, i64, round_up


cdef enum:
    MOST_TAPS = 5  # of a part, along an axis


cdef struct Filters:
    const float* weights
    bint is_matrix  # they are [input][output], and neither rounded nor transformed
    float* packed
    i64 groups, outputs, inputs  # channels are per group
    i64 taps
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
    cdef i64 taps = f.taps, terms = taps * f.inputs, first = 0, count, c, i, tap, source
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
    cdef i64 taps = f.taps, terms = taps * f.inputs, fold = f.fold, tap, i, c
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


cdef inline vec _weighed(const float* factors, const vec* terms, int count, int gap) noexcept nogil:
    cdef vec total = splat(0)
    cdef int k
    for k in range(count):
        total = fmadd(splat(factors[k]), terms[k * gap], total)
    return total


cdef inline inlined _transform_slice(
    int rows, int columns, const Filters* f, const float* left, const float* right,
    const vec* taps, float* packed, i64 plane,
) noexcept nogil:
    cdef vec half[MOST_TAPS]
    cdef i64 down = f.sides[Y].points, i, j
    for i in range(down):
        for j in range(columns):
            half[j] = _weighed(left + i * rows, taps + j, rows, columns)
        for j in range(f.sides[X].points):
            store(packed + (j * down + i) * plane, _weighed(right + j * columns, half, columns, 1))


cdef inline inlined _transform_part(
    int rows, int columns, int deep, const Filters* f, const float* weights, i64 channels,
    i64 width, const int* places, float* packed,
) noexcept nogil:
    """`places` has each tap's in a filter, or -1."""
    cdef float matrices[3][MOST_POINTS * MOST_TAPS]
    cdef float lanes[MOST_TAPS * MOST_TAPS * MOST_TAPS][16]
    cdef vec taps[MOST_TAPS * MOST_TAPS]
    cdef vec line[MOST_TAPS]
    cdef const float* source
    cdef i64 plane = f.sides[Y].parts * f.sides[X].parts * f.sides[Z].parts * f.inputs * width
    cdef i64 slices = f.sides[Z].points, depth, first, lane
    cdef int i, j, k
    for k in range(3):
        _filter_matrix(f.sides[k].points, f.arithmetic == INTEGERS, f.sides[k].taps, matrices[k])
    for depth in range(f.inputs):
        first = 0
        while first < width:
            for lane in range(LANES):
                source = weights + f.taps * (min(first + lane, channels - 1) * f.inputs + depth)
                for k in range(rows * columns * deep):
                    lanes[k][lane] = (
                        source[places[k]] if first + lane < channels and places[k] >= 0 else 0
                    )
            for k in range(slices):
                for i in range(rows * columns):
                    for j in range(deep):
                        line[j] = load(lanes[i * deep + j])
                    taps[i] = _weighed(matrices[Z] + k * deep, line, deep, 1) if deep > 1 else line[0]
                _transform_slice(
                    rows, columns, f, matrices[Y], matrices[X], taps,
                    packed + k * plane + depth * width + first, slices * plane,
                )
            first += LANES


cdef inline int _place_of(const Filters* f, i64 part, i64 tap) noexcept nogil:
    """In a filter, or -1. Both are numbered through the three axes."""
    cdef const Side* side
    cdef i64 place = 0, spacing = 1, own, step
    cdef int axis
    for axis in range(Z, Y - 1, -1):
        side = &f.sides[axis]
        own, step = part % side.parts, tap % side.taps
        if step >= side.own_taps[own]:
            return -1
        place += (side.first_tap[own] + step * side.window.stride) * spacing
        part, tap, spacing = part // side.parts, tap // side.taps, spacing * side.window.size
    return place


cdef inline void _transform_panel(
    const Filters* f, i64 parts, const float* weights, i64 channels, i64 width, float* packed
) noexcept nogil:
    cdef int places[MOST_TAPS * MOST_TAPS * MOST_TAPS]
    cdef int rows = f.sides[Y].taps, columns = f.sides[X].taps, deep = f.sides[Z].taps
    cdef i64 part, tap
    for part in range(parts):
        for tap in range(rows * columns * deep):
            places[tap] = _place_of(f, part, tap)
        if rows == columns == 3 and deep == 1:
            _transform_part(3, 3, 1, f, weights, channels, width, places, packed)
        elif rows == columns == deep == 3:
            _transform_part(3, 3, 3, f, weights, channels, width, places, packed)
        else:
            _transform_part(rows, columns, deep, f, weights, channels, width, places, packed)
        packed += f.inputs * width


cdef inline outlined reorder_filters(const Filters* f) noexcept nogil:
    cdef i64 taps = f.taps, planes = 1, group, first, channels, plane
    cdef const float* weights = f.weights
    cdef float* packed = f.packed
    cdef float* floats
    cdef Rounding r
    r.arithmetic, r.inputs, r.runs = f.arithmetic, f.inputs, taps
    if f.sides != NULL:
        planes = f.sides[Y].points * f.sides[X].points * f.sides[Z].points
        r.runs = f.sides[Y].parts * f.sides[X].parts * f.sides[Z].parts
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
                _transform_panel(f, r.runs, weights, channels, r.width, floats)
            if f.arithmetic == FLOATS:
                packed += planes * r.runs * f.inputs // f.fold * r.width
            for plane in range(0 if f.arithmetic == FLOATS else planes):
                packed = round_matrix(
                    &r, floats + plane * r.runs * f.inputs * r.width,
                    f.factors + group * f.outputs + first, packed,
                )
            weights += channels if f.is_matrix else channels * f.inputs * taps
            first += channels
