# Arithmetic on images, followed by the epilogue. The mode gives the operation; the second operand
# is another image, or else one value per channel from an array. With mode PLAIN the step is a
# per-channel scale and shift if it has weights, and otherwise its activation alone.
from rowband.engine cimport structs as s
from rowband.engine.kernels.activations cimport clip
from rowband.engine.kernels.epilogue cimport Bounds, finish, register_clip
from rowband.engine.kernels.shares cimport share_box
from rowband.engine.simd cimport (
    LANES, fmadd, inlined, load, maximum, outlined, splat, store_first, vec, where_equal,
    where_less,
)
from rowband.engine.structs cimport (
    Box, Job, Mode, Step, View, element_at, i64, input_view, pixel,
)


cdef inline vec _per_channel(const float* values, bint planar, i64 run, i64 i) noexcept nogil:
    return splat(values[run]) if planar else load(values + i)


cdef inline vec _operate(Mode mode, vec a, vec b) noexcept nogil:
    if mode == s.ADD:
        return a + b
    if mode == s.MULTIPLY:
        return a * b
    if mode == s.SUBTRACT:
        return a - b
    if mode == s.DIVIDE:
        return a / b
    if mode == s.LESS:
        return where_less(a, b, splat(1), splat(0))
    if mode == s.LESS_EQUAL:
        return where_less(a, b, splat(1), where_equal(a, b, splat(1), splat(0)))
    if mode == s.EQUAL:
        return where_equal(a, b, splat(1), splat(0))
    return maximum(a, b) if mode == s.MAXIMUM else -maximum(-a, -b)


cdef inline inlined _combine_row(
    Mode mode, bint planar, const Job* job, const Box* box
) noexcept nogil:
    cdef const Step* step = job.step
    cdef const View* first = input_view(job, 0)
    cdef const View* second = input_view(job, step.input_count - 1)
    cdef i64 c = box.first_channel, channels = box.last_channel - c, columns = box.right - box.left
    cdef i64 count = columns if planar else channels, run, i
    cdef const float* vector = NULL
    cdef const float* scale = NULL
    cdef const float* a = pixel(first, box.top, box.left) + c * first.channel_stride
    cdef const float* b = pixel(second, box.top, box.left) + c * second.channel_stride
    cdef float* target = pixel(job.out, box.top, box.left) + c * job.out.channel_stride
    cdef Bounds bounds = register_clip(step)
    cdef vec x, other, low = splat(bounds.low), high = splat(bounds.high)
    if step.weights != NULL:
        scale = step.weights + c
    if job.array != NULL:
        vector = <const float*>element_at(job.array, job.image, c, 0, 0)
    for run in range(channels if planar else columns):
        i = 0
        while i < count:
            x = load(a + i)
            if mode != s.PLAIN:
                other = load(b + i) if vector == NULL else _per_channel(vector, planar, run, i)
                x = _operate(mode, x, other)
            elif scale != NULL:
                x = fmadd(
                    x, _per_channel(scale, planar, run, i),
                    _per_channel(step.bias + c, planar, run, i),
                )
            store_first(target + i, clip(x, low, high), min(LANES, count - i))
            i += LANES
        a += first.channel_stride if planar else first.pixel_stride
        b += second.channel_stride if planar else second.pixel_stride
        target += job.out.channel_stride if planar else job.out.pixel_stride


cdef inline outlined combine(const Job* job) noexcept nogil:
    cdef Box box = share_box(job), row = box
    cdef i64 y
    for y in range(box.top, box.bottom):
        row.top, row.bottom = y, y + 1
        if job.step.planar:
            _combine_row(job.step.mode, True, job, &row)
        elif job.step.mode == s.ADD:
            _combine_row(s.ADD, False, job, &row)
        elif job.step.mode == s.MULTIPLY:
            _combine_row(s.MULTIPLY, False, job, &row)
        else:
            _combine_row(job.step.mode, False, job, &row)
        finish(job, &row)


cdef inline outlined choose(const Job* job) noexcept nogil:
    """The second input where the first is not zero, and the third elsewhere."""
    cdef Box box = share_box(job)
    cdef bint planar = job.step.planar
    cdef i64 channels = box.last_channel - box.first_channel, columns = box.right - box.left
    cdef i64 count = columns if planar else channels, y, run, x, c, i
    cdef const float* lines[3]
    cdef float* target
    for y in range(box.top, box.bottom):
        for run in range(channels if planar else columns):
            x, c = box.left + (0 if planar else run), box.first_channel + (run if planar else 0)
            for i in range(3):
                lines[i] = pixel(input_view(job, i), y, x) + c * input_view(job, i).channel_stride
            target, i = pixel(job.out, y, x) + c * job.out.channel_stride, 0
            while i < count:
                store_first(target + i, where_equal(
                    load(lines[0] + i), splat(0), load(lines[2] + i), load(lines[1] + i)
                ), min(LANES, count - i))
                i += LANES
