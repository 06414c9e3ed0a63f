# How weak an output's window may be beside its Winograd tile.
#
# A tile's rounding error follows all of its inputs, whichever outputs see them. Yet an output may
# err by only a thousandth of its filter's norm times its own window's peak. So each tile has a
# `floor`: the least peak for which its transforms are good enough.
#
# A channel's energy is its sum of squares over the tile. Terms of random sign sum to about the root
# of the largest energy, times the filter's norm. Terms of one sign add up to the root of all the
# energies. A layer's `coherence` is the weight of that second kind. The error is their sum's
# rounding, which grows with the root of the number of terms.
from libc.math cimport INFINITY, powf

from rowband.engine.simd cimport (
    LANES, fmadd, largest_lane, load, load_first, magnitude, maximum, splat, sum_of_lanes, vec,
    where_equal,
)
from rowband.engine.structs cimport ROUNDED, Step, i64


cdef struct Energies:
    # Lane by lane, over a tile's channels and parts.
    vec largest, total


cdef struct Tolerance:
    # The floor's square, for each unit of these energies.
    float largest, total


cdef inline vec peak_of(const float* values, i64 count) noexcept nogil:
    """Lane by lane. It keeps a NaN."""
    cdef vec peak = splat(0)
    cdef i64 c = 0
    while c + LANES <= count:
        peak = maximum(peak, magnitude(load(values + c)))
        c += LANES
    if c < count:
        peak = maximum(peak, magnitude(load_first(values + c, count - c)))
    return peak


cdef inline float _filter_coherence(const float* weights, i64 inputs, i64 taps) noexcept nogil:
    cdef float peak = largest_lane(peak_of(weights, inputs * taps)), shared
    cdef vec squares = splat(0), repeats = splat(0), means = splat(0), scale, total, last, x
    cdef i64 first = 0, c, lanes
    if not 0 < peak < INFINITY or inputs < 2:
        return 0
    scale = splat(1 / peak)
    while first < taps:
        lanes = min(LANES, taps - first)
        total = last = splat(0)
        for c in range(inputs):
            x = load_first(weights + c * taps + first, lanes) * scale
            total, squares = total + x, fmadd(x, x, squares)
            repeats = fmadd(where_equal(x, last, x, splat(0)), x, repeats)
            last = where_equal(x, splat(0), last, x)
        means, first = fmadd(total, total, means), first + LANES
    # Equal terms all round the same way, so their error grows with their number, not its root.
    # Those that are nearly equal begin to.
    if sum_of_lanes(repeats) * inputs > 0.7 * (inputs - 1) * sum_of_lanes(squares):
        return inputs
    shared = sum_of_lanes(means) / (inputs * sum_of_lanes(squares))
    return 0.4 * shared + inputs * powf(shared, 32)


cdef inline float coherence_of(
    const float* weights, i64 outputs, i64 inputs, i64 taps
) noexcept nogil:
    """Of OIHW weights: under 1, unless a filter repeats itself from channel to channel."""
    cdef float most = 0
    cdef i64 output
    for output in range(outputs):
        most = max(most, _filter_coherence(weights + output * inputs * taps, inputs, taps))
    return most


cdef inline Tolerance tolerance_of(
    const Step* step, i64 planes, i64 slices, i64 terms
) noexcept nogil:
    """The ratios are those of a lone channel's root energy to the floor. In float32 they are two
    thirds of what the worst of many thousand tiles allows. `planes` are those of one slice."""
    cdef float ratio
    cdef Tolerance found
    if step.arithmetic == ROUNDED:
        # Rounding to 16 bits errs by more than the bound on any data. So these ratios are as low as
        # they can be while ordinary data stays in the transforms.
        ratio = 10 if planes == 8 else 14 if planes == 36 else 20
        ratio *= 1 if slices == 1 else 1.5
        found.largest = 1 / (ratio * ratio)
        found.total = found.largest * step.coherence[0] if step.coherence[0] >= 1 else 0
        return found
    ratio = 900 if planes == 8 else 7000 if planes == 16 else 1200 if planes == 36 else 380
    if planes == 8:
        ratio *= 1 if slices <= 4 else 0.7 if slices == 6 else 0.42
    else:
        ratio *= 1 if slices == 1 else 0.6 if slices == 4 else 0.27
    found.largest = (terms + 10) / (ratio * ratio)
    # Inputs may also follow the signs of a filter that has no coherence of its own.
    found.total = found.largest * max(step.coherence[0], min(0.02, 5.0 / terms))
    return found


cdef inline float floor_squared(const Tolerance* t, const Energies* e) noexcept nogil:
    """NaN if an input is."""
    return t.largest * largest_lane(e.largest) + t.total * sum_of_lanes(e.total)


cdef inline float floor_share(i64 output, i64 outputs) noexcept nogil:
    """Along each axis, a tile's inner outputs have under half the error of its first and last."""
    return 0.5 if 0 < output < outputs - 1 else 1
