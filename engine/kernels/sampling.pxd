# Pooling, moments, resizing and remapping of interleaved rows.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from rowband.engine cimport structs as s
from rowband.engine.kernels.shares cimport Range, Runs, in_run, share_box, share_pixels, share_runs
from rowband.engine.kernels.taps cimport Sampler, Taps, factor_of, place_of, weighed_taps
from rowband.engine.simd cimport (
    LANES, fmadd, inlined, load, maximum, outlined, splat, store, store_first, vec,
)
from rowband.engine.structs cimport (
    Axis, Box, Job, Step, View, Window, X, Y, Z, ceil_div, element_at, floor_div, i64, input_step,
    input_view, pixel, window_start,
)

cdef enum:
    LISTED_TAPS = 512  # of a row, that `resize` works out at a time
    CELL_RUNS = 8  # of a window of `moments`, as in planner/ops/pooling.py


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


cdef inline Range _taps_inside(const Job* job, int axis, i64 output) noexcept nogil:
    return _taps_within(&job.step.window[axis], output, 0, input_step(job, 0).axis[axis].extent)


cdef inline const float* _pooled_run(
    const Job* job, const Runs* r, i64 y, i64 line, i64 x, i64 row, i64 tap
) noexcept nogil:
    """The first of an output's taps along the last axis, for one tap on each of the others."""
    cdef const Window* windows = &job.step.window[0]
    return in_run(
        input_view(job, 0), window_start(&windows[Y], y) + row * windows[Y].dilation,
        window_start(&windows[r.middle], line) + tap * windows[r.middle].dilation,
        window_start(&windows[r.along], x),
    )


cdef inline inlined _max_inside(
    int runs, int size, const Job* job, const Runs* r, i64 y, i64 line, i64 left, i64 right
) noexcept nogil:
    """Some pixels of one run, whose windows lie wholly in the image."""
    cdef const Window* across = &job.step.window[r.along]
    cdef const View* source = input_view(job, 0)
    cdef const float* rows[4]
    cdef float* target = in_run(job.out, y, line, left)
    cdef i64 pitch = across.dilation * source.pixel_stride, target_pitch = job.out.pixel_stride
    cdef i64 stride = across.stride * source.pixel_stride, x, c
    cdef i64 first = r.box.first_channel, last = r.box.last_channel
    cdef i64 taps = job.step.window[r.middle].size
    cdef vec value
    cdef int i
    for i in range(runs):
        rows[i] = _pooled_run(job, r, y, line, left, i // taps, i % taps)
    for x in range(right - left):
        c = first
        while c < last:
            value = load(rows[0] + x * stride + c)
            for i in range(1, runs * size):
                value = maximum(value, load(rows[i // size] + x * stride + i % size * pitch + c))
            store(target + x * target_pitch + c, value)
            c += LANES


cdef inline inlined _pool_run(
    bint largest, const Job* job, const Runs* r, i64 y, i64 line
) noexcept nogil:
    cdef const Window* across = &job.step.window[r.along]
    cdef Range rows = _taps_inside(job, Y, y), lines = _taps_inside(job, r.middle, line), columns
    cdef i64 pitch = across.dilation * input_view(job, 0).pixel_stride, x = r.box.left
    cdef i64 c, row, tap, column, runs = job.step.window[Y].size * job.step.window[r.middle].size
    cdef i64 span = (across.size - 1) * across.dilation + 1
    cdef i64 room = input_step(job, 0).axis[r.along].extent + across.before - span
    cdef i64 inside_left = ceil_div(across.before, across.stride)
    cdef i64 inside_right = min(r.box.right, floor_div(room, across.stride) + 1)
    cdef i64 count = _divisor(job, Y, y, rows) * _divisor(job, r.middle, line, lines)
    cdef bint small = largest and (runs == across.size == 3 or across.size == 2 and runs in (2, 4))
    cdef const float* start
    cdef float* target
    cdef vec total, value, divisor = splat(1)
    small = small and (rows.last - rows.first) * (lines.last - lines.first) == runs
    while x < r.box.right:
        if small and inside_left <= x < inside_right:
            if runs == 2:
                _max_inside(2, 2, job, r, y, line, x, inside_right)
            elif runs == 4:
                _max_inside(4, 2, job, r, y, line, x, inside_right)
            else:
                _max_inside(3, 3, job, r, y, line, x, inside_right)
            x = inside_right
            continue
        columns = _taps_inside(job, r.along, x)
        target = in_run(job.out, y, line, x)
        if not largest:
            divisor = splat(count * _divisor(job, r.along, x, columns))
        c = r.box.first_channel
        while c < r.box.last_channel:
            total = splat(-INFINITY if largest else 0)
            for tap in range(lines.first, lines.last):
                for row in range(rows.first, rows.last):
                    start = c + _pooled_run(job, r, y, line, x, row, tap)
                    # Summing run by run keeps the rounding error of a large window small.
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


cdef inline inlined _pool(bint largest, const Job* job) noexcept nogil:
    cdef Runs r = share_runs(job, False)
    cdef i64 y, line
    for y in range(r.box.top, r.box.bottom):
        for line in range(r.first, r.last):
            _pool_run(largest, job, &r, y, line)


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
    """`weights` has a table of int32 for each axis: the input's place for each of the output's."""
    cdef const View* source = input_view(job, 0)
    cdef const int32_t* tables[3]
    cdef Runs r = share_runs(job, False)
    cdef const float* start
    cdef float* target
    cdef i64 y, line, x, c
    tables[Y] = <const int32_t*>job.step.weights
    tables[X] = tables[Y] + job.step.axis[Y].extent
    tables[Z] = tables[X] + job.step.axis[X].extent
    for y in range(r.box.top, r.box.bottom):
        for line in range(r.first, r.last):
            for x in range(r.box.left, r.box.right):
                start = in_run(source, tables[Y][y], tables[r.middle][line], tables[r.along][x])
                target, c = in_run(job.out, y, line, x), r.box.first_channel
                while c < r.box.last_channel:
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


cdef struct Blended:
    # A run of the input that an output's run takes, from its first pixel.
    const float* start
    float factor


cdef inline i64 resize_scratch_bytes(const Step* step) noexcept nogil:
    cdef i64 rows = step.window[Y].size, across = step.window[X].size, along = step.window[Z].size
    cdef i64 runs = rows * step.window[X + Z - step.last_axis].size
    return sizeof(Blended) * runs + sizeof(Tap) * (rows + across + along + <i64>LISTED_TAPS)


cdef inline inlined _blend_run(
    const Job* job, const Box* box, const Blended* runs, i64 count, const Tap* own, i64 taps,
    float* target,
) noexcept nogil:
    """`own` has so many taps for each pixel of the box."""
    cdef i64 pitch = input_view(job, 0).pixel_stride, c, run, tap, _x
    cdef vec total, line
    for _x in range(box.left, box.right):
        c = box.first_channel
        while c < box.last_channel:
            total = splat(-0.0)
            for run in range(count):
                line = splat(-0.0)
                for tap in range(taps):
                    line = fmadd(
                        load(runs[run].start + own[tap].place * pitch + c), splat(own[tap].factor),
                        line,
                    )
                total = fmadd(line, splat(runs[run].factor), total)
            store(target + c, total)
            c += LANES
        target, own = target + job.out.pixel_stride, own + taps


cdef inline outlined resize(const Job* job) noexcept nogil:
    """`weights` has a sampler for each axis. No table outlasts a few pixels of a band's runs."""
    cdef const Sampler* samplers = <const Sampler*>job.step.weights
    cdef Runs r = share_runs(job, False)
    cdef Box box = r.box
    cdef i64 down = samplers[Y].taps, middle = samplers[r.middle].taps
    cdef i64 along = samplers[r.along].taps, count = down * middle, y, line, x, i, j
    cdef Blended* runs = <Blended*>job.scratch
    cdef Tap* rows = <Tap*>(runs + count)
    cdef Tap* lines = rows + down
    cdef Tap* pixels = lines + middle
    cdef float* target
    while box.left < r.box.right and box.top < box.bottom:
        box.right = min(box.left + max(LISTED_TAPS // along, 1), r.box.right)
        for x in range(box.left, box.right):
            _list_taps(&samplers[r.along], x, pixels + (x - box.left) * along)
        for y in range(box.top, box.bottom):
            _list_taps(&samplers[Y], y, rows)
            for line in range(r.first, r.last):
                _list_taps(&samplers[r.middle], line, lines)
                for i in range(down):
                    for j in range(middle):
                        runs[i * middle + j] = Blended(
                            in_run(input_view(job, 0), rows[i].place, lines[j].place, 0),
                            rows[i].factor * lines[j].factor,
                        )
                target = in_run(job.out, y, line, box.left)
                if along == 2 and count == 2:
                    _blend_run(job, &box, runs, 2, pixels, 2, target)
                elif along == 2 and count == 4:
                    _blend_run(job, &box, runs, 4, pixels, 2, target)
                else:
                    _blend_run(job, &box, runs, count, pixels, along, target)
        box.left = box.right


cdef inline vec _cell_sum(
    bint squares, const float** runs, i64 count, i64 pixels, i64 pitch, i64 c, vec centre
) noexcept nogil:
    """Run by run, two at a time, since each addition waits for the last."""
    cdef vec total = splat(0), upper, lower, a, b
    cdef const float* first
    cdef const float* second
    cdef i64 run = 0, x
    while run < count:
        first, second = runs[run] + c, runs[min(run + 1, count - 1)] + c
        upper = lower = splat(0)
        for x in range(pixels):
            a, b = load(first + x * pitch) - centre, load(second + x * pitch) - centre
            upper = fmadd(a, a, upper) if squares else upper + a
            lower = fmadd(b, b, lower) if squares else lower + b
        total = total + (upper + lower if run + 1 < count else upper)
        run += 2
    return total


cdef inline void _moments_of_run(const Job* job, const Runs* r, i64 y, i64 line) noexcept nogil:
    cdef i64 channels = input_step(job, 0).channels, pitch = input_view(job, 0).pixel_stride
    cdef i64 rows = _taps_inside(job, Y, y).last, lines = _taps_inside(job, r.middle, line).last
    cdef i64 count = rows * lines, pixels, x, c, n, i
    cdef const float* runs[CELL_RUNS]
    cdef float* target
    cdef vec size, mean, squares
    cdef const Axis* axes = input_step(job, 0).axis
    cdef double all_pixels = <double>axes[Y].extent * axes[X].extent * axes[Z].extent
    for x in range(r.box.left, r.box.right):
        for i in range(count):
            runs[i] = _pooled_run(job, r, y, line, x, i // lines, i % lines)
        pixels, target = _taps_inside(job, r.along, x).last, in_run(job.out, y, line, x)
        size, c, target[2 * channels] = splat(count * pixels), 0, count * pixels / all_pixels
        while c < channels:
            n = min(LANES, channels - c)
            mean = _cell_sum(False, runs, count, pixels, pitch, c, splat(0)) / size
            squares = _cell_sum(True, runs, count, pixels, pitch, c, mean)
            store_first(target + c, mean, n)
            store_first(target + channels + c, squares / size, n)
            c += LANES


cdef inline outlined moments(const Job* job) noexcept nogil:
    """Of each window, as far as it lies in the image: every channel's mean, then its variance, and
    last the window's share of the image."""
    cdef Runs r = share_runs(job, True)
    cdef i64 y, line
    for y in range(r.box.top, r.box.bottom):
        for line in range(r.first, r.last):
            _moments_of_run(job, &r, y, line)


cdef inline outlined moment_terms(const Job* job) noexcept nogil:
    """What each window of `moments` adds to the image's mean; or, given that, to its variance."""
    cdef Box box = share_pixels(job)
    cdef i64 channels = job.step.channels, y, x, c
    cdef const float* means = NULL
    cdef const float* cell
    cdef vec term
    if job.step.array >= 0:
        means = <const float*>element_at(job.array, job.image, 0, 0, 0)
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            cell, c = pixel(input_view(job, 0), y, x), 0
            while c < channels:
                term = load(cell + c)
                if means != NULL:
                    term = term - load(means + c)
                    term = fmadd(term, term, load(cell + channels + c))
                term = term * splat(cell[2 * channels])
                store_first(pixel(job.out, y, x) + c, term, min(LANES, channels - c))
                c += LANES
