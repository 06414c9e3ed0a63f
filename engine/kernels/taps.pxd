# Resizing along one axis: the inputs that an output takes, and their factors.
# The names are those of ONNX's Resize.
from libc.math cimport ceil, fabs, floor, rint

from rowband.engine.structs cimport i64


cdef enum Blend:
    NEAREST
    LINEAR
    CUBIC

cdef enum Placing:
    HALF_PIXEL
    HALF_PIXEL_SYMMETRIC
    PYTORCH_HALF_PIXEL
    ALIGN_CORNERS
    ASYMMETRIC
    TF_HALF_PIXEL_FOR_NN
    TF_CROP_AND_RESIZE

cdef enum Rounding:
    ROUND_PREFER_FLOOR
    ROUND_PREFER_CEIL
    FLOOR
    CEIL


cdef struct Sampler:
    Blend blend
    Placing placing
    Rounding rounding
    bint exclude_outside
    bint by_sizes  # the result's size was given, and not a scale
    bint side_by_side  # the taps have been gathered: each output's lie after those of the last
    i64 given, made, taps
    double scale, stretch, cubic_a
    double roi[2]


cdef inline double _held(double x, bint single) noexcept nogil:
    return <float>x if single else x


cdef inline double centre_of(const Sampler* s, i64 output) noexcept nogil:
    """Where it lies in the input. A nearest pixel's scale is stored in float32, and means what it
    gives there: 1 / 0.2 is 5, not just under. Sizes give an exact ratio."""
    cdef bint single = s.blend == NEAREST and not s.by_sizes
    cdef double index = _held(output, single), scale = _held(s.scale, single), share
    if s.placing == ASYMMETRIC:
        return _held(index / scale, single)
    if s.placing == ALIGN_CORNERS:
        return <double>(output * (s.given - 1)) / (s.made - 1) if s.made > 1 else 0
    if s.placing == TF_CROP_AND_RESIZE:
        share = <double>output / (s.made - 1) if s.made > 1 else 0.5
        # A region's edges are float32, in which 0.2 of 20 is 4.
        return <float>((s.roi[0] + share * (s.roi[1] - s.roi[0])) * (s.given - 1))
    if s.placing == PYTORCH_HALF_PIXEL and s.made == 1:
        return 0
    if s.placing == HALF_PIXEL_SYMMETRIC:
        share = _held(1 - _held(s.made / _held(scale * s.given, single), single), single)
        return _held(_held(s.given / 2.0 * share, single) + (output + 0.5) / scale - 0.5, single)
    share = _held(_held(index + 0.5, single) / scale, single)
    return share if s.placing == TF_HALF_PIXEL_FOR_NN else _held(share - 0.5, single)


cdef inline double _nearest(const Sampler* s, i64 output) noexcept nogil:
    cdef double centre = centre_of(s, output), half = floor(centre) + 0.5, divided, multiplied
    if s.by_sizes and s.placing == ASYMMETRIC and s.rounding == FLOOR:
        # This is torch's own mode. It multiplies in float32, and ONNX Runtime divides. Where both
        # round to the same pixel, that is the one that the model was trained and tested with.
        divided = <float>output / <float>s.scale
        multiplied = <float>output * <float>(1 / s.scale)
        centre = max(min(divided, multiplied), min(max(divided, multiplied), centre))
    elif s.rounding <= ROUND_PREFER_CEIL and fabs(centre - half) <= 1e-6:
        centre = half  # it lies there, but for rounding
    centre = rint(centre * 1e8) / 1e8
    if s.rounding <= ROUND_PREFER_CEIL:
        return ceil(centre - 0.5) if s.rounding == ROUND_PREFER_FLOOR else floor(centre + 0.5)
    return floor(centre) if s.rounding == FLOOR else ceil(centre)


cdef struct Taps:
    # Of one output. They are consecutive, and may lie beyond the image.
    double first, centre, total


cdef inline Taps taps_of(const Sampler* s, i64 output) noexcept nogil:
    """Without their total."""
    cdef Taps taps
    taps.centre, taps.total = 0 if s.blend == NEAREST else centre_of(s, output), 1
    taps.first = _nearest(s, output) if s.blend == NEAREST else floor(taps.centre) + 1 - s.taps // 2
    return taps


cdef inline i64 place_of(const Sampler* s, const Taps* taps, i64 tap) noexcept nogil:
    cdef double place = taps.first + tap
    return <i64>min(place, s.given - 1) if place > 0 else 0


cdef inline double factor_of(const Sampler* s, const Taps* taps, i64 tap) noexcept nogil:
    cdef double place = taps.first + tap, a = s.cubic_a, factor
    cdef double gap = fabs(place - taps.centre) / s.stretch
    if s.blend == NEAREST:
        return 1
    if s.blend == LINEAR:
        factor = max(1 - gap, 0.0)
    elif gap <= 1:
        factor = ((a + 2) * gap - a - 3) * (gap * gap) + 1
    else:
        factor = a * (((gap - 5) * gap + 8) * gap - 4) if gap < 2 else 0
    return 0 if s.exclude_outside and not 0 <= place < s.given else factor / taps.total


cdef inline Taps weighed_taps(const Sampler* s, i64 output) noexcept nogil:
    """Their factors add up to 1."""
    cdef Taps taps = taps_of(s, output)
    cdef double total = 0
    cdef i64 tap
    for tap in range(s.taps):
        total += factor_of(s, &taps, tap)
    taps.total = total if total else 1
    return taps
