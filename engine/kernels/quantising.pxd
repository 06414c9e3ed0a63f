# Dynamic quantisation of interleaved rows: to the 256 steps that span an image's values and 0.
from rowband.engine.kernels.activations cimport is_plain_divisor, nearest, nearest_quotient
from rowband.engine.kernels.shares cimport share_box, share_pixels
from rowband.engine.simd cimport (
    LANES, inlined, largest_lane, load, load_first, lowered_to, outlined, raised_to, splat, store,
    vec,
)
from rowband.engine.structs cimport (
    Box, Job, Step, View, X, Y, Z, element_at, i64, input_step, input_view, pixel, voxel,
)

cdef enum:
    SPAN = 255


cdef struct Grid:
    float scale, zero


cdef inline inlined widen(vec* ends, const float* values, i64 count) noexcept nogil:
    """The least and the greatest so far, lane by lane. NaN is passed over."""
    cdef vec low = splat(0), high = splat(0), each
    cdef i64 c = 0
    while c + LANES <= count:
        each = load(values + c)
        low, high, c = lowered_to(each, low), raised_to(each, high), c + LANES
    each = load_first(values + c, count - c)
    ends[0] = lowered_to(lowered_to(each, low), ends[0])
    ends[1] = raised_to(raised_to(each, high), ends[1])


cdef inline Grid grid_of(const vec* ends) noexcept nogil:
    """As in ONNX Runtime, zeros have the scale 1."""
    cdef float below = largest_lane(-ends[0]), span = largest_lane(ends[1]) + below
    cdef float scale = span / <float>SPAN if span else <float>1
    return Grid(scale, largest_lane(nearest(splat(below / scale), splat(0), splat(SPAN))))


cdef inline vec steps_on(Grid grid, vec x) noexcept nogil:
    """Its distance from the zero point."""
    cdef vec low = splat(-grid.zero), high = splat(SPAN - grid.zero)
    if is_plain_divisor(grid.scale):
        return nearest_quotient(x, splat(grid.scale), low, high)
    return nearest(x / splat(grid.scale), low, high)


cdef inline inlined _find_range(const Job* job, i64 y, i64 x, vec* ends) noexcept nogil:
    """Of 0 and all the values of a window."""
    cdef const Step* given = input_step(job, 0)
    cdef i64 start[3]
    cdef i64 end[3]
    cdef i64 axis, row, column, z
    start[Y], start[X], start[Z] = y, x // job.out.length, x % job.out.length
    for axis in range(3):
        start[axis] *= job.step.window[axis].size
        end[axis] = min(start[axis] + job.step.window[axis].size, given.axis[axis].extent)
    ends[0] = ends[1] = splat(0)
    for row in range(start[Y], end[Y]):
        for column in range(start[X], end[X]):
            for z in range(start[Z], end[Z]):
                widen(ends, voxel(input_view(job, 0), row, column, z), given.channels)


cdef inline outlined ranges(const Job* job) noexcept nogil:
    cdef Box box = share_pixels(job)
    cdef vec ends[2]
    cdef float* target
    cdef i64 y, x
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            _find_range(job, y, x, ends)
            target = pixel(job.out, y, x)
            target[0], target[1] = -largest_lane(-ends[0]), largest_lane(ends[1])


cdef inline outlined find_grid(const Job* job) noexcept nogil:
    """One pixel: the scale and the zero point."""
    cdef Box box = share_pixels(job)
    cdef vec ends[2]
    if box.top < box.bottom and box.left < box.right:
        _find_range(job, 0, 0, ends)
        (<Grid*>pixel(job.out, 0, 0))[0] = grid_of(ends)


cdef inline outlined to_grid(const Job* job) noexcept nogil:
    """Each value's distance from the zero point of the stored grid."""
    cdef Grid grid = (<const Grid*>element_at(job.array, job.image, 0, 0, 0))[0]
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_box(job)
    cdef const float* values
    cdef float* target
    cdef i64 y, x, c
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            values, target, c = pixel(source, y, x), pixel(job.out, y, x), box.first_channel
            while c < box.last_channel:
                store(target + c, steps_on(grid, load(values + c)))
                c += LANES
