# Steps that only move values: pad and crop, nearest upsampling, concat, choosing channels, trading
# channels for pixels, and the interleaving of a transposed convolution's phases.
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from rowband.engine cimport structs as s
from rowband.engine.kernels.elementwise cimport scale_row
from rowband.engine.kernels.epilogue cimport finish
from rowband.engine.kernels.shares cimport share_box, share_pixels
from rowband.engine.kernels.transfer cimport Patch, copy_floats, copy_patch, patch_of
from rowband.engine.simd cimport inlined, outlined
from rowband.engine.structs cimport (
    Box, Job, Mode, Step, View, X, Y, ceil_div, i64, input_step, input_view, pixel,
)

cdef enum:
    MOST_SELECTED_INPUTS = 8  # as in planner/ops/channels.py


cdef inline inlined _copy_spaced(
    Patch target, i64 target_step, Patch source, i64 pixels, i64 channels
) noexcept nogil:
    """Copy a run of pixels to every target_step-th pixel, for any strides."""
    cdef i64 to = target.pixel_stride * target_step, start = source.pixel_stride, i, c
    if target.channel_stride == 1 and source.channel_stride == 1:
        for i in range(pixels):
            copy_floats(target.data + i * to, source.data + i * start, channels)
    else:
        for c in range(channels):
            for i in range(pixels):
                target.data[c * target.channel_stride + i * to] = (
                    source.data[c * source.channel_stride + i * start]
                )


cdef inline i64 _fold(Mode mode, i64 position, i64 extent) noexcept nogil:
    """Where a position takes its value from, or -1 for the constant."""
    if 0 <= position < extent:
        return position
    if mode == s.REFLECT:
        return -position if position < 0 else 2 * extent - 2 - position
    if mode == s.REPLICATE:
        return 0 if position < 0 else extent - 1
    return -1


cdef inline outlined pad_band(const Job* job) noexcept nogil:
    """Negative padding crops."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_box(job)
    cdef i64 height = input_step(job, 0).axis[Y].extent, width = input_step(job, 0).axis[X].extent
    cdef i64 c = box.first_channel, channels = box.last_channel - c, y, x, row, column, run, i
    cdef Patch target
    for y in range(box.top, box.bottom):
        row = _fold(step.mode, y - step.window[Y].before, height)
        x = box.left
        while x < box.right:
            target = patch_of(job.out, y, x, c)
            column = _fold(step.mode, x - step.window[X].before, width)
            run = 1
            if row < 0 or column < 0:
                for i in range(channels):
                    target.data[i * target.channel_stride] = step.fill
            else:
                if column == x - step.window[X].before:
                    run = min(box.right - x, width - column)
                copy_patch(target, patch_of(source, row, column, c), run, channels)
            x += run


cdef enum Origin:
    REPEAT  # every phase is the input
    FROM_CHANNELS  # phase p of channel c is input channel c * phases + p
    FROM_BLOCKS  # phase p of channel c is input channel p * channels + c
    FROM_INPUTS  # phase p is input p


cdef inline Patch _phase_of(Origin origin, const Job* job, i64 y, i64 x, i64 c) noexcept nogil:
    """Output (y, x) is pixel (y // rows, x // columns) of phase (y % rows, x % columns)."""
    cdef i64 rows = job.step.window[Y].stride, columns = job.step.window[X].stride
    cdef i64 phase = y % rows * columns + x % columns
    cdef Patch source = patch_of(
        input_view(job, phase if origin == FROM_INPUTS else 0), y // rows, x // columns,
        c * rows * columns + phase if origin == FROM_CHANNELS else c,
    )
    if origin == FROM_CHANNELS:
        source.channel_stride *= rows * columns
    if origin == FROM_BLOCKS:
        source.data += phase * job.step.channels * source.channel_stride
    return source


cdef inline inlined _interleave_pixels(
    Origin origin, const Job* job, const Box* box, i64 y, i64 left, i64 right
) noexcept nogil:
    cdef i64 columns = job.step.window[X].stride, c = box.first_channel, x
    for x in range(left, min(right, left + columns)):
        _copy_spaced(
            patch_of(job.out, y, x, c), columns, _phase_of(origin, job, y, x, c),
            ceil_div(right - x, columns), box.last_channel - c,
        )


cdef inline inlined _interleave_lines(
    Origin origin, int columns, const Job* job, const Box* box, i64 y, i64 left, i64 count
) noexcept nogil:
    """`count` whole periods of a planar row, in loops that the compiler turns into shuffles."""
    cdef const float* phases[4]
    cdef Patch sources[4]
    cdef float* target
    cdef i64 c, i, pitch
    cdef int p
    for p in range(columns):
        sources[p] = _phase_of(origin, job, y, left + p, 0)
    pitch = sources[0].pixel_stride
    for c in range(box.first_channel, box.last_channel):
        target = patch_of(job.out, y, left, c).data
        for p in range(columns):
            phases[p] = sources[p].data + c * sources[p].channel_stride
        if pitch == 1:
            for i in range(count):
                for p in range(columns):
                    target[i * columns + p] = phases[0 if origin == REPEAT else p][i]
        else:
            # Only a pixel shuffle reads interleaved rows, where the phases are neighbours.
            for i in range(count):
                memcpy(target + i * columns, phases[0] + i * pitch, 4 * columns)


cdef inline inlined _interleave(Origin origin, const Job* job) noexcept nogil:
    cdef Box box = share_box(job)
    cdef i64 columns = job.step.window[X].stride, y
    cdef i64 left = min(ceil_div(box.left, columns) * columns, box.right)
    cdef i64 count = (box.right - left) // columns
    for y in range(box.top, box.bottom):
        if not job.step.planar or not count or not 2 <= columns <= 4:
            _interleave_pixels(origin, job, &box, y, box.left, box.right)
            continue
        _interleave_pixels(origin, job, &box, y, box.left, left)
        if columns == 2:
            _interleave_lines(origin, 2, job, &box, y, left, count)
        elif columns == 3:
            _interleave_lines(origin, 3, job, &box, y, left, count)
        else:
            _interleave_lines(origin, 4, job, &box, y, left, count)
        _interleave_pixels(origin, job, &box, y, left + count * columns, box.right)


cdef inline outlined upsample_nearest(const Job* job) noexcept nogil:
    _interleave(REPEAT, job)


cdef inline outlined shuffle_pixels(const Job* job) noexcept nogil:
    _interleave(FROM_CHANNELS, job)


cdef inline outlined interleave_phases(const Job* job) noexcept nogil:
    _interleave(FROM_INPUTS, job)


cdef inline outlined depth_to_space(const Job* job) noexcept nogil:
    cdef Box box = share_box(job)
    cdef i64 y
    for y in range(box.top, box.bottom):
        _interleave_pixels(FROM_BLOCKS, job, &box, y, box.left, box.right)


cdef inline outlined space_to_depth(const Job* job) noexcept nogil:
    """Each window of interleaved pixels becomes one pixel, [row][column][channel]."""
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_pixels(job)
    cdef i64 down = job.step.window[Y].stride, across = job.step.window[X].stride
    cdef i64 channels = input_step(job, 0).channels, y, x, row, column
    cdef float* target
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            target = pixel(job.out, y, x)
            for row in range(y * down, (y + 1) * down):
                for column in range(x * across, (x + 1) * across):
                    copy_floats(target, pixel(source, row, column), channels)
                    target += channels


cdef inline outlined concatenate(const Job* job) noexcept nogil:
    """If it has weights, with a scale and shift for each channel, and then the epilogue."""
    cdef Box box = share_box(job), row = box
    cdef i64 start, index, y, first, last
    for y in range(box.top, box.bottom):
        row.top, row.bottom, start = y, y + 1, 0
        for index in range(job.step.input_count):
            row.first_channel = first = max(start, box.first_channel)
            row.last_channel = last = min(start + input_step(job, index).channels, box.last_channel)
            if first < last and job.step.weights != NULL:
                scale_row(job, &row, input_view(job, index), -start)
                finish(job, &row)
            elif first < last:
                copy_patch(
                    patch_of(job.out, y, box.left, first),
                    patch_of(input_view(job, index), y, box.left, first - start),
                    box.right - box.left, last - first,
                )
            start += input_step(job, index).channels


cdef inline outlined select_channels(const Job* job) noexcept nogil:
    """The weights are three tables of int32. For each channel they give the input that it copies,
    the channel there, and how many from it on are consecutive or, if that is negative, are not."""
    cdef const int32_t* inputs = <const int32_t*>job.step.weights
    cdef const int32_t* table = inputs + job.step.channels
    cdef const int32_t* runs = table + job.step.channels
    cdef Box box = share_box(job)
    cdef i64 first = box.first_channel, last = box.last_channel, y, x, c, end, i
    cdef const float* starts[MOST_SELECTED_INPUTS]
    cdef float* target
    for y in range(box.top, box.bottom):
        if job.step.planar:
            for c in range(first, last):
                copy_floats(
                    patch_of(job.out, y, box.left, c).data,
                    patch_of(input_view(job, inputs[c]), y, box.left, table[c]).data,
                    box.right - box.left,
                )
            continue
        for i in range(job.step.input_count):
            starts[i] = pixel(input_view(job, i), y, box.left)
        for x in range(box.left, box.right):
            target, c = pixel(job.out, y, x), first
            while c < last:
                end = min(c + max(runs[c], -runs[c]), last)
                if runs[c] > 0:
                    copy_floats(target + c, starts[inputs[c]] + table[c], end - c)
                elif job.step.input_count == 1:
                    for i in range(c, end):
                        target[i] = starts[0][table[i]]
                else:
                    for i in range(c, end):
                        target[i] = starts[inputs[i]][table[i]]
                c = end
            for i in range(job.step.input_count):
                starts[i] += input_view(job, i).pixel_stride
