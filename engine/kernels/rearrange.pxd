# Steps that only move values: pad and crop, nearest upsampling, concat, choosing channels, trading
# channels for pixels, and the interleaving of a transposed convolution's phases.
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from rowband.engine cimport structs as s
from rowband.engine.kernels.elementwise cimport next_stretch, scale_row
from rowband.engine.kernels.epilogue cimport finish
from rowband.engine.kernels.shares cimport Runs, share_box, share_pixels, share_runs
from rowband.engine.kernels.transfer cimport Patch, copy_floats, copy_patch, patch_of
from rowband.engine.simd cimport inlined, outlined
from rowband.engine.structs cimport (
    Box, Job, Mode, Step, View, X, Y, Z, ceil_div, floor_div, i64, input_step, input_view, pixel,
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


cdef inline i64 _padded_place(const Job* job, int axis, i64 output) noexcept nogil:
    cdef i64 extent = input_step(job, 0).axis[axis].extent
    return _fold(job.step.mode, output - job.step.window[axis].before, extent)


cdef inline void _pad_run(const Job* job, const Runs* r, i64 y, i64 line) noexcept nogil:
    cdef const View* source = input_view(job, 0)
    cdef i64 row = _padded_place(job, Y, y), own = _padded_place(job, r.middle, line)
    cdef i64 c = r.box.first_channel, channels = r.box.last_channel - c, x = r.box.left
    cdef i64 width = input_step(job, 0).axis[r.along].extent, place, run, i
    cdef Patch target
    while x < r.box.right:
        target = patch_of(job.out, y, line * job.out.length + x, c)
        place, run = _padded_place(job, r.along, x), 1
        if row < 0 or own < 0 or place < 0:
            for i in range(channels):
                target.data[i * target.channel_stride] = job.step.fill
        else:
            if place == x - job.step.window[r.along].before:
                run = min(r.box.right - x, width - place)
            copy_patch(target, patch_of(source, row, own * source.length + place, c), run, channels)
        x += run


cdef inline outlined pad_band(const Job* job) noexcept nogil:
    """Negative padding crops."""
    cdef Runs r = share_runs(job, False)
    cdef i64 y, line
    for y in range(r.box.top, r.box.bottom):
        for line in range(r.first, r.last):
            _pad_run(job, &r, y, line)


cdef enum Origin:
    REPEAT  # every phase is the input
    FROM_CHANNELS  # phase p of channel c is input channel c * phases + p
    FROM_BLOCKS  # phase p of channel c is input channel p * channels + c
    FROM_INPUTS  # phase p is input p


cdef struct Target:
    # One run of the output: see shares.pxd.
    const Job* job
    const Box* box
    i64 y, line
    i64 period  # of the phases along it


cdef inline Patch _target_at(const Target* t, i64 x, i64 c) noexcept nogil:
    return patch_of(t.job.out, t.y, t.line * t.job.out.length + x, c)


cdef inline Patch _phase_of(Origin origin, const Target* t, i64 x, i64 c) noexcept nogil:
    """Along each axis, output i is pixel i // stride of phase i % stride."""
    cdef const Step* step = t.job.step
    cdef i64 rows = step.window[Y].stride, lines = step.window[X + Z - step.last_axis].stride
    cdef i64 line = floor_div(t.line, lines), phases = rows * lines * t.period
    cdef i64 phase = (t.y % rows * lines + t.line - line * lines) * t.period + x % t.period
    cdef const View* view = input_view(t.job, phase if origin == FROM_INPUTS else 0)
    cdef Patch source = patch_of(
        view, t.y // rows, line * view.length + x // t.period,
        c * phases + phase if origin == FROM_CHANNELS else c,
    )
    if origin == FROM_CHANNELS:
        source.channel_stride *= phases
    if origin == FROM_BLOCKS:
        source.data += phase * step.channels * source.channel_stride
    return source


cdef inline inlined _interleave_pixels(
    Origin origin, const Target* t, i64 left, i64 right
) noexcept nogil:
    cdef i64 c = t.box.first_channel, x
    for x in range(left, min(right, left + t.period)):
        _copy_spaced(
            _target_at(t, x, c), t.period, _phase_of(origin, t, x, c),
            ceil_div(right - x, t.period), t.box.last_channel - c,
        )


cdef inline inlined _interleave_planes(
    Origin origin, int period, const Target* t, i64 left, i64 count
) noexcept nogil:
    """`count` whole periods of a planar run, in loops that the compiler turns into shuffles."""
    cdef const float* phases[4]
    cdef Patch sources[4]
    cdef float* target
    cdef i64 c, i, pitch
    cdef int p
    for p in range(period):
        sources[p] = _phase_of(origin, t, left + p, 0)
    pitch = sources[0].pixel_stride
    for c in range(t.box.first_channel, t.box.last_channel):
        target = _target_at(t, left, c).data
        for p in range(period):
            phases[p] = sources[p].data + c * sources[p].channel_stride
        if pitch == 1:
            for i in range(count):
                for p in range(period):
                    target[i * period + p] = phases[0 if origin == REPEAT else p][i]
        else:
            # Only a pixel shuffle reads interleaved rows, where the phases are neighbours.
            for i in range(count):
                memcpy(target + i * period, phases[0] + i * pitch, 4 * period)


cdef inline inlined _interleave(Origin origin, const Job* job) noexcept nogil:
    cdef Runs r = share_runs(job, False)
    cdef Target t = Target(job, &r.box, 0, 0, job.step.window[r.along].stride)
    cdef i64 left = min(ceil_div(r.box.left, t.period) * t.period, r.box.right), y, line
    cdef i64 count = (r.box.right - left) // t.period
    for y in range(r.box.top, r.box.bottom):
        for line in range(r.first, r.last):
            t.y, t.line = y, line
            if origin == FROM_BLOCKS or not (job.step.planar and count and 2 <= t.period <= 4):
                _interleave_pixels(origin, &t, r.box.left, r.box.right)
                continue
            _interleave_pixels(origin, &t, r.box.left, left)
            if t.period == 2:
                _interleave_planes(origin, 2, &t, left, count)
            elif t.period == 3:
                _interleave_planes(origin, 3, &t, left, count)
            else:
                _interleave_planes(origin, 4, &t, left, count)
            _interleave_pixels(origin, &t, left + count * t.period, r.box.right)


cdef inline outlined upsample_nearest(const Job* job) noexcept nogil:
    _interleave(REPEAT, job)


cdef inline outlined shuffle_pixels(const Job* job) noexcept nogil:
    _interleave(FROM_CHANNELS, job)


cdef inline outlined interleave_phases(const Job* job) noexcept nogil:
    _interleave(FROM_INPUTS, job)


cdef inline outlined depth_to_space(const Job* job) noexcept nogil:
    _interleave(FROM_BLOCKS, job)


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
    """If it has weights, with a scale and shift for each channel. The epilogue follows."""
    cdef Box box = share_box(job), stretch = box, own
    cdef i64 start, index, first, last
    stretch.bottom = stretch.top
    while next_stretch(job, &box, &stretch):
        own, start = stretch, 0
        for index in range(job.step.input_count):
            own.first_channel = first = max(start, box.first_channel)
            own.last_channel = last = min(start + input_step(job, index).channels, box.last_channel)
            if first < last and job.step.weights != NULL:
                scale_row(job, &own, input_view(job, index), -start)
            elif first < last:
                copy_patch(
                    patch_of(job.out, own.top, own.left, first),
                    patch_of(input_view(job, index), own.top, own.left, first - start),
                    own.right - own.left, last - first,
                )
            start += input_step(job, index).channels
        finish(job, &stretch)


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
