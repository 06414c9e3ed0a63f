# Pooling, moments, resizing and remapping of interleaved rows.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from rowband.engine cimport structs as s
from rowband.engine.kernels.shares cimport Range, share_box, share_pixels
from rowband.engine.kernels.taps cimport Sampler, Taps, factor_of, place_of, weighed_taps
from rowband.engine.simd cimport (
    LANES, fmadd, inlined, load, maximum, outlined, splat, store, store_first, vec,
)
from rowband.engine.structs cimport (
    Box, Job, Step, View, Window, X, Y, ceil_div, floor_div, i64, input_step, input_view, pixel,
)

cdef enum:
    LISTED_TAPS = 512  # of a row, that `resize` works out at a time


cdef inline Range _taps_within(const Window* w, i64 output, i64 low, i64 high) noexcept nogil:
    """The taps of one output that fall in [low, high)."""
    cdef i64 start = output * w.stride - w.before
    cdef Range taps
    taps.first, taps.last = 0, w.size
    if start < low:
        taps.first = ceil_div(low - start, w.dilation)
    if start + (w.size - 1) * w.dilation >= high:
        taps.last = ceil_div(max(high - start, 0), w.dilation)
    return taps


cdef inline i64 _divisor(const Job* job, int axis, i64 output, Range inside) noexcept nogil:
    cdef const Window* w = &job.step.window[axis]
    if job.step.mode == s.MEAN_WITH_PADDING:
        inside = _taps_within(w, output, -w.before, input_step(job, 0).axis[axis].extent + w.after)
    return 1 if job.step.mode == s.SUM else inside.last - inside.first


cdef inline inlined _max_inside(
    int size, const Job* job, const Box* box, i64 y, i64 left, i64 right
) noexcept nogil:
    """Some pixels of one row, whose square windows lie wholly in the image."""
    cdef const Window* down = &job.step.window[Y]
    cdef const Window* across = &job.step.window[X]
    cdef const View* source = input_view(job, 0)
    cdef const float* rows[3]
    cdef float* target = pixel(job.out, y, left)
    cdef i64 pitch = across.dilation * source.pixel_stride, target_pitch = job.out.pixel_stride
    cdef i64 stride = across.stride * source.pixel_stride, x, c
    cdef i64 first = box.first_channel, last = box.last_channel
    cdef vec value
    cdef int i
    for i in range(size):
        rows[i] = pixel(
            source, y * down.stride - down.before + i * down.dilation,
            left * across.stride - across.before,
        )
    for x in range(right - left):
        c = first
        while c < last:
            value = load(rows[0] + x * stride + c)
            for i in range(1, size * size):
                value = maximum(value, load(rows[i // size] + x * stride + i % size * pitch + c))
            store(target + x * target_pitch + c, value)
            c += LANES


cdef inline inlined _pool(bint largest, const Job* job) noexcept nogil:
    cdef const Window* down = &job.step.window[Y]
    cdef const Window* across = &job.step.window[X]
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_box(job)
    cdef i64 height = input_step(job, 0).axis[Y].extent, width = input_step(job, 0).axis[X].extent
    cdef i64 pitch = across.dilation * source.pixel_stride, y, x, c, row, column
    cdef Range rows, columns
    cdef const float* start
    cdef float* target
    cdef vec total, value, divisor = splat(1)
    cdef bint small = largest and down.size == across.size and 2 <= down.size <= 3
    cdef i64 span = (across.size - 1) * across.dilation + 1
    cdef i64 inside_left = max(box.left, ceil_div(across.before, across.stride))
    cdef i64 inside_right = min(
        box.right, floor_div(width + across.before - span, across.stride) + 1
    )
    for y in range(box.top, box.bottom):
        rows = _taps_within(down, y, 0, height)
        x = box.left
        while x < box.right:
            if small and inside_left <= x < inside_right and rows.last - rows.first == down.size:
                if down.size == 2:
                    _max_inside(2, job, &box, y, x, inside_right)
                else:
                    _max_inside(3, job, &box, y, x, inside_right)
                x = inside_right
                continue
            columns = _taps_within(across, x, 0, width)
            target = pixel(job.out, y, x)
            if not largest:
                divisor = splat(_divisor(job, Y, y, rows) * _divisor(job, X, x, columns))
            c = box.first_channel
            while c < box.last_channel:
                total = splat(-INFINITY if largest else 0)
                for row in range(rows.first, rows.last):
                    start = c + pixel(
                        source, y * down.stride - down.before + row * down.dilation,
                        x * across.stride - across.before,
                    )
                    # Summing row by row keeps the rounding error of a large window small.
                    value = total if largest else splat(0)
                    for column in range(columns.first, columns.last):
                        if largest:
                            value = maximum(value, load(start + column * pitch))
                        else:
                            value = value + load(start + column * pitch)
                    total = value if largest else total + value
                store(target + c, total if largest else total / divisor)
                c += LANES
            x += 1


cdef inline outlined max_pool(const Job* job) noexcept nogil:
    _pool(True, job)


cdef inline outlined average_pool(const Job* job) noexcept nogil:
    _pool(False, job)


cdef struct Between:
    i64 before, after
    float weight  # of `after`


cdef inline Between _locate(const Job* job, int axis, i64 output) noexcept nogil:
    """In integers, so that a position far into a large image is as exact as one near its edge."""
    cdef const Step* step = job.step
    cdef i64 extent = input_step(job, 0).axis[axis].extent, scale = step.window[axis].stride
    cdef i64 numerator = max(2 * output + 1 - scale, 0), denominator = 2 * scale
    cdef Between place
    if step.mode == s.ALIGN_CORNERS:
        numerator, denominator = output * (extent - 1), max(step.axis[axis].extent - 1, 1)
    place.before = numerator // denominator
    place.after = min(place.before + 1, extent - 1)
    place.weight = <double>(numerator % denominator) / denominator
    return place


cdef inline vec _blend(vec before, vec after, float weight) noexcept nogil:
    return fmadd(after, splat(weight), before * splat(1 - weight))


cdef inline outlined upsample_bilinear(const Job* job) noexcept nogil:
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_box(job)
    cdef Between row, column
    cdef const float* upper
    cdef const float* lower
    cdef float* target
    cdef i64 y, x, c, right
    for y in range(box.top, box.bottom):
        row = _locate(job, Y, y)
        for x in range(box.left, box.right):
            column = _locate(job, X, x)
            upper = pixel(source, row.before, column.before)
            lower = pixel(source, row.after, column.before)
            right = (column.after - column.before) * source.pixel_stride
            target = pixel(job.out, y, x)
            c = box.first_channel
            while c < box.last_channel:
                store(target + c, _blend(
                    _blend(load(upper + c), load(upper + right + c), column.weight),
                    _blend(load(lower + c), load(lower + right + c), column.weight),
                    row.weight,
                ))
                c += LANES


cdef inline outlined copy_places(const Job* job) noexcept nogil:
    """`weights` is a table of int32: the input's row for each row, and then its column for each."""
    cdef const View* source = input_view(job, 0)
    cdef const int32_t* rows = <const int32_t*>job.step.weights
    cdef const int32_t* columns = rows + job.step.axis[Y].extent
    cdef Box box = share_box(job)
    cdef const float* start
    cdef float* target
    cdef i64 y, x, c
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            start, target = pixel(source, rows[y], columns[x]), pixel(job.out, y, x)
            c = box.first_channel
            while c < box.last_channel:
                store(target + c, load(start + c))
                c += LANES


cdef struct Tap:
    int32_t place
    float factor


cdef inline void _list_taps(const Sampler* sampler, i64 output, Tap* listed) noexcept nogil:
    cdef Taps taps = weighed_taps(sampler, output)
    cdef i64 tap
    for tap in range(sampler.taps):
        listed[tap].place = place_of(sampler, &taps, tap)
        if sampler.side_by_side:
            listed[tap].place = output * sampler.taps + tap
        listed[tap].factor = factor_of(sampler, &taps, tap)


cdef inline i64 resize_scratch_bytes(const Step* step) noexcept nogil:
    return sizeof(Tap) * (step.window[Y].size + max(step.window[X].size, <i64>LISTED_TAPS))


cdef inline outlined resize(const Job* job) noexcept nogil:
    """`weights` has a sampler for each axis. No table outlasts a few columns of a band."""
    cdef const Sampler* samplers = <const Sampler*>job.step.weights
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_box(job)
    cdef i64 down = samplers[Y].taps, across = samplers[X].taps, left = box.left
    cdef i64 right, y, x, c, row, tap
    cdef Tap* rows = <Tap*>job.scratch
    cdef Tap* columns = rows + down
    cdef const Tap* own
    cdef const float* start
    cdef float* target
    cdef vec total, line
    while left < box.right and box.top < box.bottom:
        right = min(left + max(LISTED_TAPS // across, 1), box.right)
        for x in range(left, right):
            _list_taps(&samplers[X], x, columns + (x - left) * across)
        for y in range(box.top, box.bottom):
            _list_taps(&samplers[Y], y, rows)
            for x in range(left, right):
                target, own = pixel(job.out, y, x), columns + (x - left) * across
                c = box.first_channel
                while c < box.last_channel:
                    total = splat(-0.0)
                    for row in range(down):
                        start, line = pixel(source, rows[row].place, source.left) + c, splat(-0.0)
                        for tap in range(across):
                            line = fmadd(
                                load(start + (own[tap].place - source.left) * source.pixel_stride),
                                splat(own[tap].factor), line,
                            )
                        total = fmadd(line, splat(rows[row].factor), total)
                    store(target + c, total)
                    c += LANES
        left = right


cdef inline vec _cell_sum(
    bint squares, const View* source, const Box* cell, i64 c, vec centre
) noexcept nogil:
    """Row by row, two at a time, since each addition waits for the last."""
    cdef vec total = splat(0), upper, lower, a, b
    cdef const float* first
    cdef const float* second
    cdef i64 y = cell.top, x
    while y < cell.bottom:
        first = pixel(source, y, cell.left) + c
        second = pixel(source, min(y + 1, cell.bottom - 1), cell.left) + c
        upper = lower = splat(0)
        for x in range(cell.right - cell.left):
            a, b = load(first + x * source.pixel_stride), load(second + x * source.pixel_stride)
            a, b = a - centre, b - centre
            upper = fmadd(a, a, upper) if squares else upper + a
            lower = fmadd(b, b, lower) if squares else lower + b
        total = total + (upper + lower if y + 1 < cell.bottom else upper)
        y += 2
    return total


cdef inline outlined moments(const Job* job) noexcept nogil:
    """Of each window, as far as it lies in the image: every channel's mean, then its variance."""
    cdef const Step* read = input_step(job, 0)
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_pixels(job), cell = box
    cdef i64 down = job.step.window[Y].size, across = job.step.window[X].size, y, x, c, n
    cdef vec count, mean
    for y in range(box.top, box.bottom):
        cell.top, cell.bottom = y * down, min((y + 1) * down, read.axis[Y].extent)
        for x in range(box.left, box.right):
            cell.left, cell.right = x * across, min((x + 1) * across, read.axis[X].extent)
            count, c = splat((cell.bottom - cell.top) * (cell.right - cell.left)), 0
            while c < read.channels:
                n = min(LANES, read.channels - c)
                mean = _cell_sum(False, source, &cell, c, splat(0)) / count
                store_first(pixel(job.out, y, x) + c, mean, n)
                store_first(
                    pixel(job.out, y, x) + read.channels + c,
                    _cell_sum(True, source, &cell, c, mean) / count, n,
                )
                c += LANES
