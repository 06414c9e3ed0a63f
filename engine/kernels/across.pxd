# Functions of all the channels of a pixel: their sum, maximum, softmax and standardisation.
#
# Interleaved rows take one pixel at a time, with channels along the vector. Planar rows take a
# vector of pixels. A thread that owns only some channels still reads them all, in the same order.
from libc.math cimport INFINITY, logf, sqrtf

from rowband.engine cimport structs as s
from rowband.engine.kernels.activations cimport exponential
from rowband.engine.kernels.shares cimport share_box
from rowband.engine.simd cimport (
    LANES, inlined, load, load_first, maximum, outlined, splat, store, store_first, vec, where_less,
)
from rowband.engine.structs cimport Box, Job, Mode, View, i64, input_step, input_view, pixel


cdef struct Line:
    # The channels of one pixel or, if planar, of `pixels` neighbours. Strides are floats.
    const float* source
    float* target
    i64 channels, first, last  # those in [first, last) are written
    i64 pixels, source_stride, target_stride


cdef enum Term:
    LARGEST
    VALUES
    SQUARES
    EXPONENTIALS


cdef inline vec _read(bint planar, const Line* line, i64 c, i64 end) noexcept nogil:
    if planar:
        return load(line.source + c * line.source_stride)
    return load(line.source + c) if c + LANES <= end else load_first(line.source + c, end - c)


cdef inline vec _join(Term term, vec a, vec b) noexcept nogil:
    return maximum(a, b) if term == LARGEST else a + b


cdef inline vec _reduce(bint planar, Term term, const Line* line, vec centre) noexcept nogil:
    """Over the channels, less the centre. Each lane holds the result for its pixel."""
    cdef float lanes[16]
    cdef vec nothing = splat(-INFINITY if term == LARGEST else 0), total = nothing, x
    cdef i64 c = 0, i
    while c < line.channels:
        x = _read(planar, line, c, line.channels) - centre
        x = x * x if term == SQUARES else exponential(x) if term == EXPONENTIALS else x
        if not planar and c + LANES > line.channels:
            for i in range(LANES):
                lanes[i] = i
            x = where_less(load(lanes), splat(line.channels - c), x, nothing)
        total = _join(term, total, x)
        c += 1 if planar else LANES
    if planar:
        return total
    store(lanes, total)
    for i in range(min(LANES, line.channels)):
        nothing = _join(term, nothing, splat(lanes[i]))
    return nothing


cdef inline vec _root_or_log(bint planar, bint root, vec x) noexcept nogil:
    cdef float lanes[16]
    cdef int i
    store(lanes, x)
    for i in range(LANES if planar else 1):
        lanes[i] = sqrtf(lanes[i]) if root else logf(lanes[i])
    return load(lanes) if planar else splat(lanes[0])


cdef inline inlined _compute_line(
    bint planar, Mode mode, const Line* line, float epsilon
) noexcept nogil:
    cdef vec centre, scale = splat(1), shift = splat(0), x
    cdef i64 c = line.first
    if mode == s.SUM or mode == s.STANDARDISE:
        centre = _reduce(planar, VALUES, line, splat(0))
    else:
        centre = _reduce(planar, LARGEST, line, splat(0))
    if mode == s.SUM or mode == s.MAXIMUM:
        store_first(line.target, centre, line.pixels)
        return
    if mode == s.STANDARDISE:
        centre = centre / splat(line.channels)
        x = _reduce(planar, SQUARES, line, centre) / splat(line.channels) + splat(epsilon)
        scale = splat(1) / _root_or_log(planar, True, x)
    elif mode == s.SOFTMAX:
        scale = splat(1) / _reduce(planar, EXPONENTIALS, line, centre)
    else:
        shift = _root_or_log(planar, False, _reduce(planar, EXPONENTIALS, line, centre))
    while c < line.last:
        x = _read(planar, line, c, line.last) - centre
        x = (exponential(x) if mode == s.SOFTMAX else x - shift) * scale
        store_first(
            line.target + c * line.target_stride, x,
            line.pixels if planar else min(LANES, line.last - c),
        )
        c += 1 if planar else LANES


cdef inline outlined across_channels(const Job* job) noexcept nogil:
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_box(job)
    cdef Line line
    cdef i64 y, x
    if box.first_channel == box.last_channel:
        return
    line.channels = input_step(job, 0).channels
    line.first, line.last = box.first_channel, box.last_channel
    line.source_stride, line.target_stride = source.channel_stride, job.out.channel_stride
    for y in range(box.top, box.bottom):
        x = box.left
        while x < box.right:
            line.source, line.target = pixel(source, y, x), pixel(job.out, y, x)
            line.pixels = min(LANES, box.right - x) if job.step.planar else 1
            if job.step.planar:
                _compute_line(True, job.step.mode, &line, job.step.fill)
            else:
                _compute_line(False, job.step.mode, &line, job.step.fill)
            x += line.pixels
