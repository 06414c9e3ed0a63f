# Dynamic quantisation of interleaved rows: to the 256 steps that span an image's values and 0.
from rowband.engine.kernels.activations cimport nearest
from rowband.engine.kernels.shares cimport share_box, share_pixels
from rowband.engine.simd cimport LANES, load, load_first, outlined, splat, store, vec, where_less
from rowband.engine.structs cimport (
    Box, Job, View, X, Y, element_at, i64, input_step, input_view, pixel,
)

cdef enum:
    SPAN = 255


cdef inline void _find_range(const Job* job, i64 y, i64 x, float* ends) noexcept nogil:
    """The least and the greatest of 0 and all the values of a window. NaN is passed over."""
    cdef const View* source = input_view(job, 0)
    cdef i64 down = job.step.window[Y].size, across = job.step.window[X].size, row, column, c
    cdef i64 channels = input_step(job, 0).channels
    cdef const float* values
    cdef float lows[16]
    cdef float highs[16]
    cdef vec low = splat(0), high = splat(0), each
    for row in range(y * down, min((y + 1) * down, input_step(job, 0).axis[Y].extent)):
        for column in range(x * across, min((x + 1) * across, input_step(job, 0).axis[X].extent)):
            values, c = pixel(source, row, column), 0
            while c < channels:
                each = load_first(values + c, min(LANES, channels - c))
                low = where_less(each, low, each, low)
                high, c = where_less(high, each, each, high), c + LANES
    store(lows, low)
    store(highs, high)
    ends[0] = ends[1] = 0
    for c in range(LANES):
        ends[0], ends[1] = min(ends[0], lows[c]), max(ends[1], highs[c])


cdef inline outlined ranges(const Job* job) noexcept nogil:
    cdef Box box = share_pixels(job)
    cdef i64 y, x
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            _find_range(job, y, x, pixel(job.out, y, x))


cdef inline outlined find_grid(const Job* job) noexcept nogil:
    """One pixel: the scale and the zero point. As in ONNX Runtime, zeros have the scale 1."""
    cdef Box box = share_pixels(job)
    cdef float ends[2]
    cdef float lanes[16]
    cdef float* grid = pixel(job.out, 0, 0)
    if box.top == box.bottom or box.left == box.right:
        return
    _find_range(job, 0, 0, ends)
    grid[0] = (ends[1] - ends[0]) / <float>SPAN if ends[1] != ends[0] else <float>1
    store(lanes, nearest(splat(-ends[0] / grid[0]), splat(0), splat(SPAN)))
    grid[1] = lanes[0]


cdef inline outlined to_grid(const Job* job) noexcept nogil:
    """Each value's distance from the zero point of the stored grid."""
    cdef const float* grid = <const float*>element_at(job.array, job.image, 0, 0, 0)
    cdef const View* source = input_view(job, 0)
    cdef vec scale = splat(grid[0]), low = splat(-grid[1]), high = splat(SPAN - grid[1])
    cdef Box box = share_box(job)
    cdef const float* values
    cdef float* target
    cdef i64 y, x, c
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            values, target, c = pixel(source, y, x), pixel(job.out, y, x), box.first_channel
            while c < box.last_channel:
                store(target + c, nearest(load(values + c) / scale, low, high))
                c += LANES
