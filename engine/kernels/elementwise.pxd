# Arithmetic on images, followed by the epilogue. The mode gives the operation; the second operand
# is another image, or else one value per channel from an array. With mode PLAIN the step is a
# per-channel scale and shift if it has weights, and otherwise its activation alone.
from rowband.engine cimport structs as s
from rowband.engine.kernels.activations cimport clip
from rowband.engine.kernels.epilogue cimport Bounds, finish, register_clip
from rowband.engine.kernels.ramp cimport is_ramp, ramp, ramp_slopes
from rowband.engine.kernels.shares cimport share_box
from rowband.engine.simd cimport (
    LANES, fmadd, inlined, load, load_first, maximum, outlined, prefetch_far, splat, store,
    store_first, vec, where_equal, where_less,
)
from rowband.engine.structs cimport (
    Box, Job, Mode, Step, View, element_at, i64, input_view, pixel,
)

cdef enum:
    CACHED_FLOATS = 4096  # of a long row, that are finished while they are in the first-level cache


cdef inline bint next_stretch(const Job* job, const Box* box, Box* part) noexcept nogil:
    """Of one row. To begin, `part` is the box with a bottom at its top."""
    cdef i64 pixels = max(CACHED_FLOATS // max(box.last_channel - box.first_channel, 1), 1)
    if part.bottom == part.top or part.right == box.right:
        part.top, part.bottom, part.right = part.bottom, part.bottom + 1, box.left
    part.left = part.right
    part.right = box.right if job.step.planar else min(part.left + pixels, box.right)
    return part.top < box.bottom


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


cdef struct Run:
    # Values that follow one another. The operands of a planar run may be one number each.
    const float* a
    const float* b
    const float* shift
    float* target
    i64 count


cdef inline inlined _combine_vector(
    Mode mode, bint single, const Run* run, i64 i, i64 lanes, vec low, vec high
) noexcept nogil:
    cdef vec x = load_first(run.a + i, lanes), other
    if mode != s.PLAIN:
        other = splat(run.b[0]) if single else load_first(run.b + i, lanes)
    if mode == s.AFFINE:
        x = fmadd(x, other, splat(run.shift[0]) if single else load(run.shift + i))
    elif mode != s.PLAIN:
        x = _operate(mode, x, other)
    store_first(run.target + i, clip(x, low, high), lanes)


cdef inline inlined _combine_row(
    Mode mode, bint single, const Job* job, const Box* box, const View* first, i64 first_channel
) noexcept nogil:
    cdef const Step* step = job.step
    cdef const View* second = input_view(job, step.input_count - 1)
    cdef i64 c = box.first_channel, channels = box.last_channel - c, columns = box.right - box.left
    cdef bint planar = step.planar
    cdef i64 a_pitch = first.channel_stride if planar else first.pixel_stride
    cdef i64 b_pitch = second.channel_stride if planar else second.pixel_stride
    cdef i64 pitch = job.out.channel_stride if planar else job.out.pixel_stride
    cdef i64 runs = channels if planar else columns, i, _run
    cdef Bounds bounds = register_clip(step)
    cdef vec low = splat(bounds.low), high = splat(bounds.high)
    cdef Run run
    run.a = pixel(first, box.top, box.left) + (c + first_channel) * first.channel_stride
    run.b = pixel(second, box.top, box.left) + (c + step.first_channels[1]) * second.channel_stride
    run.shift = run.b
    run.target = pixel(job.out, box.top, box.left) + c * job.out.channel_stride
    run.count = columns if planar else channels
    if mode == s.AFFINE:
        run.b, run.shift, b_pitch = step.weights + c, step.bias + c, planar
    elif job.array != NULL:
        run.b, b_pitch = <const float*>element_at(job.array, job.image, c, 0, 0), planar
    elif run.count == pitch == a_pitch == b_pitch:
        run.count, runs = run.count * runs, min(runs, 1)
    for _run in range(runs):
        i = 0
        while i + LANES <= run.count:
            _combine_vector(mode, single, &run, i, LANES, low, high)
            i += LANES
        if i < run.count:
            _combine_vector(mode, single, &run, i, run.count - i, low, high)
        run.a, run.b, run.target = run.a + a_pitch, run.b + b_pitch, run.target + pitch
        run.shift += single


cdef inline inlined _combine_as(Mode mode, const Job* job, const Box* row) noexcept nogil:
    cdef const View* first = input_view(job, 0)
    if job.step.planar and job.array != NULL and mode != s.PLAIN:
        _combine_row(mode, True, job, row, first, job.step.first_channels[0])
    else:
        _combine_row(mode, False, job, row, first, job.step.first_channels[0])


cdef inline outlined scale_row(
    const Job* job, const Box* row, const View* source, i64 first_channel
) noexcept nogil:
    """Channel c is made from the source's channel `first_channel` + c."""
    if job.step.planar:
        _combine_row(s.AFFINE, True, job, row, source, first_channel)
    else:
        _combine_row(s.AFFINE, False, job, row, source, first_channel)


cdef inline outlined combine(const Job* job) noexcept nogil:
    cdef Box box = share_box(job), row = box
    cdef Mode mode = job.step.mode
    row.bottom = row.top
    while next_stretch(job, &box, &row):
        if mode == s.PLAIN and job.step.weights != NULL:
            scale_row(job, &row, input_view(job, 0), job.step.first_channels[0])
        elif mode == s.PLAIN:
            _combine_as(s.PLAIN, job, &row)
        elif mode == s.ADD:
            _combine_as(s.ADD, job, &row)
        elif mode == s.MULTIPLY:
            _combine_as(s.MULTIPLY, job, &row)
        elif mode == s.SUBTRACT:
            _combine_as(s.SUBTRACT, job, &row)
        elif mode == s.DIVIDE:
            _combine_as(s.DIVIDE, job, &row)
        else:
            _combine_as(mode, job, &row)
        finish(job, &row)


cdef inline inlined _normalise_stretch(bint ramped, const Job* job, const Box* part) noexcept nogil:
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef const float* means = <const float*>element_at(job.array, job.image, 0, 0, 0)
    cdef const float* given = pixel(source, part.top, part.left)
    cdef float* target = pixel(job.out, part.top, part.left)
    cdef i64 pitch = source.pixel_stride, target_pitch = job.out.pixel_stride, c, x
    cdef vec low = splat(step.activation.low), high = splat(step.activation.high)
    cdef vec mean, scale, shift, slopes, value
    c = part.first_channel
    while c < part.last_channel:
        mean, scale, shift = load(means + c), load(means + step.channels + c), splat(-0.0)
        if step.weights != NULL:
            scale, shift = scale * load(step.weights + c), load(step.bias + c)
        slopes = ramp_slopes(step, c)
        for x in range(part.right - part.left):
            prefetch_far(given + x * pitch + c + CACHED_FLOATS)
            value = fmadd(load(given + x * pitch + c) - mean, scale, shift)
            value = ramp(value, slopes, low, high) if ramped else value
            store(target + x * target_pitch + c, value)
        c += LANES


cdef inline outlined normalise(const Job* job) noexcept nogil:
    """Of interleaved rows. The array is a pixel with each channel's mean, and then its factor. If
    the step has weights, they are a further scale and a shift."""
    cdef Box box = share_box(job), part = box
    part.bottom = part.top
    while next_stretch(job, &box, &part):
        if is_ramp(job.step):
            _normalise_stretch(True, job, &part)
        else:
            _normalise_stretch(False, job, &part)
            finish(job, &part)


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
