# Moving bands between arrays and buffers, and between the two layouts of a buffer.
#
# A planar row is [channel][pixel]; an interleaved row is [pixel][channel], padded to whole vectors.
from libc.stdlib cimport llabs

from rowband.engine.kernels.elements cimport Run, convert
from rowband.engine.kernels.exact_sum cimport add_exactly, round_sum
from rowband.engine.kernels.scratch cimport CHUNK_BYTES, move_bytes
from rowband.engine.kernels.shares cimport share_box, share_pixels
from rowband.engine.simd cimport (
    LANES, bump, inlined, load, load_first, outlined, prefetch_far, splat, store, store_first,
    transpose, vec,
)
from rowband.engine.structs cimport (
    EXACT_SUM, Array, Box, Job, View, element_at, has_flat_rows, i64, input_view, offset_of, pixel,
)


cdef enum:
    RUN_PIXELS = 256


cdef struct Patch:
    # Some channels of some pixels of one row. Strides are floats.
    float* data
    i64 pixel_stride, channel_stride


cdef inline inlined copy_floats(float* target, const float* source, i64 count) noexcept nogil:
    cdef i64 i = 0
    while i + LANES <= count:
        store(target + i, load(source + i))
        i += LANES
    if i < count:
        store_first(target + i, load_first(source + i, count - i), count - i)


cdef inline inlined _transpose_block(
    float* target, i64 target_pitch, const float* source, i64 source_pitch, i64 lines, i64 length
) noexcept nogil:
    cdef vec v[16]
    cdef int i
    for i in range(LANES):
        v[i] = splat(0)
        if i < lines:
            v[i] = load(source) if length == LANES else load_first(source, length)
            source = bump(source, source_pitch)
    transpose(v)
    for i in range(LANES):
        if i < length:
            if lines == LANES:
                store(target, v[i])
            else:
                store_first(target, v[i], lines)
            target = bump(target, target_pitch)


cdef inline outlined _transpose(
    float* target, i64 target_pitch, const float* source, i64 source_pitch, i64 lines, i64 length
) noexcept nogil:
    """`lines` lines of `length` floats become `length` lines of `lines` floats."""
    cdef i64 line = 0, i
    cdef float* to
    cdef const float* start
    while line < lines:
        i = 0
        while i < length:
            to, start = target + i * target_pitch + line, source + line * source_pitch + i
            if lines - line >= LANES and length - i >= LANES:
                _transpose_block(to, target_pitch, start, source_pitch, LANES, LANES)
            else:
                _transpose_block(
                    to, target_pitch, start, source_pitch,
                    min(LANES, lines - line), min(LANES, length - i),
                )
            i += LANES
        line += LANES


cdef inline inlined copy_patch(Patch target, Patch source, i64 pixels, i64 channels) noexcept nogil:
    """Each side has a stride of 1 along pixels or along channels."""
    cdef i64 i
    if target.pixel_stride == 1 and source.pixel_stride == 1:
        for i in range(channels):
            copy_floats(
                target.data + i * target.channel_stride, source.data + i * source.channel_stride,
                pixels,
            )
    elif target.channel_stride == 1 and source.channel_stride == 1:
        for i in range(pixels):
            copy_floats(
                target.data + i * target.pixel_stride, source.data + i * source.pixel_stride,
                channels,
            )
    elif source.pixel_stride == 1 and target.channel_stride == 1:
        _transpose(
            target.data, target.pixel_stride, source.data, source.channel_stride, channels, pixels
        )
    else:
        _transpose(
            target.data, target.channel_stride, source.data, source.pixel_stride, pixels, channels
        )


cdef inline Patch patch_of(const View* view, i64 y, i64 x, i64 channel) noexcept nogil:
    cdef Patch patch
    patch.data = pixel(view, y, x) + channel * view.channel_stride
    patch.pixel_stride, patch.channel_stride = view.pixel_stride, view.channel_stride
    return patch


cdef inline inlined _fetch_planes(
    const float* row, i64 pitch, i64 pixels, i64 planes
) noexcept nogil:
    """Start on the rows of the next planes, unless they are long enough for the hardware to."""
    cdef i64 plane, x
    if pixels > 256:
        return
    for plane in range(planes):
        for x in range(0, pixels, 16):
            prefetch_far(row + plane * pitch + x)


cdef inline inlined _move_floats(
    const Job* job, const View* view, const Box* box, bint writing
) noexcept nogil:
    # Few planes at a time, so that the array is a few long streams for the hardware to prefetch.
    cdef const Array* array = job.array
    cdef i64 c = box.first_channel, pixels = box.right - box.left, channels, y
    cdef i64 together = box.last_channel - c if array.pixel_stride != 4 else LANES
    cdef Patch outer, inner
    outer.pixel_stride, outer.channel_stride = array.pixel_stride // 4, array.channel_stride // 4
    while c < box.last_channel:
        channels = min(together, box.last_channel - c)
        for y in range(box.top, box.bottom):
            outer.data = <float*>element_at(array, job.image, c, y, box.left)
            inner = patch_of(view, y, box.left, c)
            if c + together < box.last_channel:
                _fetch_planes(
                    outer.data + together * outer.channel_stride, outer.channel_stride, pixels,
                    min(together, box.last_channel - c - together),
                )
            if writing:
                copy_patch(outer, inner, pixels, channels)
            else:
                copy_patch(inner, outer, pixels, channels)
        c += channels


cdef inline inlined _transpose_pixels(
    float* planes, i64 pitch, float** pixels, i64 c, i64 channels, i64 count, bint writing
) noexcept nogil:
    cdef vec v[16]
    cdef int i
    for i in range(LANES):
        v[i] = splat(0)
        if writing and i < count:
            v[i] = load(pixels[i] + c)
        elif not writing and i < channels:
            v[i] = load_first(planes, count)
            planes = bump(planes, pitch)
    transpose(v)
    for i in range(LANES):
        if writing and i < channels:
            store_first(planes, v[i], count)
            planes = bump(planes, pitch)
        elif not writing and i < count:
            store(pixels[i] + c, v[i])


cdef inline inlined _move_across_rows(
    const Job* job, const View* view, const Box* box, bint writing
) noexcept nogil:
    """The box is one run in each plane of the array, so short rows need not leave vectors idle."""
    cdef float* pixels[RUN_PIXELS]
    cdef float* planes
    cdef i64 pitch = job.array.channel_stride // 4, width = box.right - box.left
    cdef i64 done = 0, total = width * (box.bottom - box.top), y = box.top, x = box.left
    cdef i64 count, c, channels, i
    while done < total:
        count, c = min(total - done, <i64>RUN_PIXELS), box.first_channel
        for i in range(count):
            pixels[i] = pixel(view, y, x)
            x += 1
            if x == box.right:
                y, x = y + 1, box.left
        while c < box.last_channel:
            planes = <float*>element_at(job.array, job.image, c, box.top, box.left) + done
            channels, i = min(box.last_channel - c, LANES), 0
            _fetch_planes(
                planes + LANES * pitch, pitch, count, min(box.last_channel - c - LANES, LANES)
            )
            while i < count:
                if channels == LANES and count - i >= LANES:
                    _transpose_pixels(planes + i, pitch, pixels + i, c, LANES, LANES, writing)
                else:
                    _transpose_pixels(
                        planes + i, pitch, pixels + i, c, channels, min(count - i, LANES), writing
                    )
                i += LANES
            c += LANES
        done += count


cdef inline void _move_converting(
    const Job* job, const View* view, const Box* box, bint writing
) noexcept nogil:
    cdef const Array* array = job.array
    cdef i64 channels = box.last_channel - box.first_channel, pixels = box.right - box.left
    cdef i64 y, _line
    cdef bint along_channels = (
        channels >= 16 and llabs(array.channel_stride) < llabs(array.pixel_stride)
    )
    cdef Run run
    run.count = channels if along_channels else pixels
    run.element_stride = array.channel_stride if along_channels else array.pixel_stride
    run.float_stride = view.channel_stride if along_channels else view.pixel_stride
    for y in range(box.top, box.bottom):
        run.elements = element_at(array, job.image, box.first_channel, y, box.left)
        run.floats = patch_of(view, y, box.left, box.first_channel).data
        for _line in range(pixels if along_channels else channels):
            convert(array, writing, run)
            run.elements += array.pixel_stride if along_channels else array.channel_stride
            run.floats += view.pixel_stride if along_channels else view.channel_stride


cdef inline void _move_sums(
    const Job* job, const View* view, const Box* box, bint writing
) noexcept nogil:
    """An array of exact sums has one pixel per image, which all pixels stored are added to."""
    cdef i64 y, x, c
    cdef i64* total
    cdef float* value
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            for c in range(box.first_channel, box.last_channel):
                total = <i64*>element_at(job.array, job.image, c, 0, 0)
                value = patch_of(view, y, x, c).data
                if writing:
                    add_exactly(total, value[0])
                else:
                    value[0] = round_sum(total)


cdef inline outlined _move_in_file(const Job* job, const View* view, bint writing) noexcept nogil:
    """Through the thread's scratch memory. Whole pixels are moved, whatever the step's split."""
    cdef const Array* array = job.array
    cdef Box box = share_pixels(job)
    cdef i64 channels = job.step.channels, most = max(1, CHUNK_BYTES // array.pixel_stride)
    cdef i64 y, x, count, offset
    cdef Patch chunk
    chunk.data, chunk.pixel_stride, chunk.channel_stride = <float*>job.scratch, channels, 1
    for y in range(box.top, box.bottom):
        x = box.left
        while x < box.right:
            count, offset = min(most, box.right - x), offset_of(array, job.image, 0, y, x)
            if writing:
                copy_patch(chunk, patch_of(view, y, x, 0), count, channels)
            move_bytes(array, job.scratch, count * array.pixel_stride, offset, writing)
            if not writing:
                copy_patch(patch_of(view, y, x, 0), chunk, count, channels)
            x += count


cdef inline inlined _move_box(
    const Job* job, const View* view, const Box* box, bint writing
) noexcept nogil:
    cdef const Array* array = job.array
    cdef i64 width = box.right - box.left
    cdef bint short_rows = width < 4 * LANES and array.row_stride == 4 * width
    cdef bint padded = view.pixel_stride > 1 and not view.in_place  # to whole vectors of channels
    if array.element == EXACT_SUM:
        _move_sums(job, view, box, writing)
    elif short_rows and array.plain and array.pixel_stride == 4 and padded:
        _move_across_rows(job, view, box, writing)
    elif array.plain and (array.pixel_stride == 4 or array.channel_stride == 4):
        _move_floats(job, view, box, writing)
    else:
        _move_converting(job, view, box, writing)


cdef inline inlined _move(const Job* whole, const View* view, bint writing) noexcept nogil:
    """Lines that do not follow one another are moved singly, each from an origin of its own."""
    cdef Job job = whole[0]
    cdef Array array = whole.array[0]
    cdef i64 gap = array.line_stride - view.length * array.pixel_stride, right, line
    cdef Box box
    if array.stopped != NULL:
        _move_in_file(whole, view, writing)
        return
    box, job.array = share_box(whole), &array
    right = box.right
    while box.left < right:
        if not has_flat_rows(&array, view.length):
            line = box.left // view.length
            array.origin = whole.array.origin + line * gap
            box.right = min((line + 1) * view.length, right)
        _move_box(&job, view, &box, writing)
        box.left = box.right


cdef inline outlined load_band(const Job* job) noexcept nogil:
    _move(job, job.out, False)


cdef inline outlined store_band(const Job* job) noexcept nogil:
    """job.out is the image to store."""
    _move(job, job.out, True)


cdef inline outlined change_layout(const Job* job) noexcept nogil:
    cdef Box box = share_box(job)
    cdef i64 y
    for y in range(box.top, box.bottom):
        copy_patch(
            patch_of(job.out, y, box.left, box.first_channel),
            patch_of(input_view(job, 0), y, box.left, box.first_channel),
            box.right - box.left, box.last_channel - box.first_channel,
        )
