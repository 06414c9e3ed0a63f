# Attention in one step: softmax(scale * queries . keys + addends) . values, on interleaved rows.
#
#   for each window and head: pack its keys and values
#       for each block of queries: scores, softmax, product
#
# Only one block's scores exist at a time. The keys are the pixels of a window of the second input,
# and the values those of the third; or both are all the pixels of a stored image. Any further
# inputs are added to the scores, with a channel for each key, or for each head and key. So is the
# constant in `bias`, which `weights` maps onto the image as for `remap`.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from rowband.engine.kernels.activations cimport quick_exp
from rowband.engine.kernels.scratch cimport move_bytes
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.shorts cimport sum_each
from rowband.engine.kernels.transfer cimport Patch, copy_floats, copy_patch, patch_of
from rowband.engine.recurrent.product cimport (
    Packed, Product, multiply, pack, panel_columns, product,
)
from rowband.engine.simd cimport (
    LANES, at_least, fmadd, inlined, load, load_first, outlined, splat, store, store_first,
    transpose, vec,
)
from rowband.engine.structs cimport (
    Array, Box, Job, Step, X, Y, ceil_div, element_at, i64, input_step, input_view, offset_of,
    pixel, round_up,
)

cdef enum:
    MOST_QUERIES = 48  # in a block
    MOST_ADDENDS = 3


cdef struct Head:
    const Job* job
    Box window  # the part of it that the job computes
    i64 number, keys, width  # of the values
    i64 pitch, score_pitch
    Packed packed_keys, packed_values
    float* lines  # [key or query][channel], `pitch` apart
    float* scores


cdef inline i64 _lay_out(const Step* step, float* scratch, Head* h) noexcept nogil:
    """Returns the floats that it takes."""
    h.keys, h.width = step.window[Y].size * step.window[X].size, step.channels // step.groups
    h.pitch, h.score_pitch = round_up(max(step.depth, h.width), 16), (ceil_div(h.keys, 16) | 1) * 16
    h.packed_keys.depth, h.packed_keys.columns = step.depth, h.keys
    h.packed_values.depth, h.packed_values.columns = h.keys, h.width
    h.packed_keys.pitch = step.depth * panel_columns()
    h.packed_values.pitch = h.keys * panel_columns()
    h.packed_keys.first = h.packed_values.first = 0
    cdef i64 keys = step.depth * round_up(h.keys, panel_columns())
    cdef i64 values = h.keys * round_up(h.width, panel_columns())
    cdef i64 lines = max(h.keys, step.block_sites) * h.pitch
    if scratch != NULL:
        h.lines, h.packed_keys.data = scratch, scratch + lines
        h.packed_values.data, h.scores = scratch + lines + keys, scratch + lines + keys + values
    return lines + keys + values + step.block_sites * h.score_pitch


cdef inline i64 attention_scratch_bytes(const Step* step) noexcept nogil:
    cdef Head h
    return 4 * _lay_out(step, NULL, &h)


cdef inline void _gather_keys(const Head* h, i64 operand, i64 channels) noexcept nogil:
    """Or the values, into the lines."""
    cdef const Job* job = h.job
    cdef const Array* array = job.array
    cdef i64 rows = job.step.window[Y].size, columns = job.step.window[X].size, y, x
    cdef i64 c = job.step.first_channels[operand] + h.number * channels
    cdef i64 top = h.window.top // job.step.window[Y].stride * rows
    cdef i64 left = h.window.left // job.step.window[X].stride * columns
    cdef Patch source, target
    target.pixel_stride, target.channel_stride = h.pitch, 1
    for y in range(rows):
        target.data = h.lines + y * columns * h.pitch
        if array == NULL:
            source = patch_of(input_view(job, operand), top + y, left, c)
        elif array.stopped == NULL:
            source.data = <float*>element_at(array, job.image, c, y, 0)
            source.pixel_stride = array.pixel_stride // 4
            source.channel_stride = array.channel_stride // 4
        else:
            for x in range(columns):
                move_bytes(
                    array, <char*>(target.data + x * h.pitch), 4 * channels,
                    offset_of(array, job.image, c, y, x), False,
                )
            continue
        copy_patch(target, source, columns, channels)


cdef inline outlined _pack_head(const Head* h) noexcept nogil:
    _gather_keys(h, 1, h.job.step.depth)
    pack(h.lines, 1, h.pitch, h.packed_keys)
    _gather_keys(h, 2, h.width)
    pack(h.lines, h.pitch, 1, h.packed_values)


cdef inline i64 _find_addends(const Head* h, i64 y, i64 x, const float** addends) noexcept nogil:
    cdef const Job* job = h.job
    cdef const Step* step = job.step
    cdef const int32_t* places = <const int32_t*>step.weights
    cdef i64 down = step.window[Y].dilation, count = 0, index, own = h.number * h.keys, place
    if places != NULL:
        place = places[y % down] * step.window[X].after + places[down + x % step.window[X].dilation]
        addends[0], count = step.bias + place * step.groups * h.keys + own, 1
    for index in range(3 if job.array == NULL else 1, step.input_count):
        addends[count] = pixel(input_view(job, index), y, x)
        addends[count] += own if input_step(job, index).channels > h.keys else 0
        count += 1
    return count


cdef inline vec _score(
    i64 count, const float** addends, const float* row, i64 key, i64 lanes, vec scale
) noexcept nogil:
    cdef vec x = load(row + key)
    cdef i64 i
    x = fmadd(x, scale, load_first(addends[0] + key, lanes)) if count else x * scale
    for i in range(1, count):
        x = x + load_first(addends[i] + key, lanes)
    return x


cdef inline inlined _add_to_row(
    i64 count, const float** addends, const Head* h, float* row, vec* largest
) noexcept nogil:
    """The lanes after the last key become minus infinity."""
    cdef vec scale = splat(h.job.step.fill), top = splat(-INFINITY), x
    cdef i64 key = 0, rest = h.keys % LANES, end = h.keys - rest
    while key < end:
        x = _score(count, addends, row, key, LANES, scale)
        store(row + key, x)
        top, key = at_least(top, x), key + LANES
    if rest:
        x = _score(count, addends, row, key, rest, scale)
        store(row + key, splat(-INFINITY))
        store_first(row + key, x, rest)
        top = at_least(top, load(row + key))
    largest[0] = top


cdef inline outlined _exponentiate(
    const Head* h, const i64* ys, const i64* xs, float* rows, i64 count, float* factors
) noexcept nogil:
    """Up to a vector of rows of scores. The `factors` would bring each to a sum of 1."""
    cdef const float* addends[MOST_ADDENDS]
    cdef vec totals[16]
    cdef vec total, centre, x
    cdef float* row
    cdef i64 i, key, added
    for i in range(LANES):
        totals[i] = splat(1)
    for i in range(count):
        added, row = _find_addends(h, ys[i], xs[i], addends), rows + i * h.score_pitch
        if added == 0:
            _add_to_row(0, addends, h, row, totals + i)
        elif added == 1:
            _add_to_row(1, addends, h, row, totals + i)
        elif added == 2:
            _add_to_row(2, addends, h, row, totals + i)
        else:
            _add_to_row(3, addends, h, row, totals + i)
    transpose(totals)
    for i in range(1, LANES):
        totals[0] = at_least(totals[0], totals[i])
    store(factors, totals[0])
    for i in range(count):
        row, centre, total, key = rows + i * h.score_pitch, splat(factors[i]), splat(0), 0
        while key < h.keys:
            x = quick_exp(at_least(load(row + key) - centre, splat(-88)))
            store(row + key, x)
            total, key = total + x, key + LANES
        totals[i] = total
    store(factors, splat(1) / sum_each(totals))


cdef inline outlined _attend_block(const Head* h, i64 first, i64 count) noexcept nogil:
    """Some queries of the window, in reading order."""
    cdef const Job* job = h.job
    cdef i64 ys[MOST_QUERIES]
    cdef i64 xs[MOST_QUERIES]
    cdef float factors[MOST_QUERIES]
    cdef i64 depth = job.step.depth, columns = h.window.right - h.window.left, i, c
    cdef i64 y = h.window.top + first // columns, x = h.window.left + first % columns
    cdef float* target
    cdef Product p = product(h.lines, h.pitch, count, h.packed_keys, h.scores, h.score_pitch)
    c = job.step.first_channels[0] + h.number * depth
    for i in range(count):
        copy_floats(h.lines + i * h.pitch, pixel(input_view(job, 0), y, x) + c, depth)
        ys[i], xs[i], x = y, x, x + 1
        if x == h.window.right:
            y, x = y + 1, h.window.left
    multiply(&p)
    i = 0
    while i < count:
        _exponentiate(
            h, ys + i, xs + i, h.scores + i * h.score_pitch, min(LANES, count - i), factors + i
        )
        i += LANES
    p = product(h.scores, h.score_pitch, count, h.packed_values, h.lines, h.pitch)
    multiply(&p)
    for i in range(count):
        target, c = pixel(job.out, ys[i], xs[i]) + h.number * h.width, 0
        while c < h.width:
            store_first(
                target + c, load(h.lines + i * h.pitch + c) * splat(factors[i]),
                min(LANES, h.width - c),
            )
            c += LANES


cdef inline void attend(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef i64 down = job.bottom, across = job.right
    if job.array == NULL:
        down, across = step.window[Y].stride, step.window[X].stride
    cdef i64 first_row = job.top // down, first_column = job.left // across
    cdef i64 per_row = ceil_div(job.right, across) - first_column
    cdef i64 windows = (ceil_div(job.bottom, down) - first_row) * per_row
    cdef i64 most = min(down, job.bottom - job.top) * min(across, job.right - job.left)
    cdef i64 blocks = ceil_div(most, step.block_sites), unit, y, x, queries, first, last
    cdef Range units = share(job, windows * step.groups * blocks, True)
    cdef Head h
    h.job = job
    _lay_out(step, <float*>job.scratch, &h)
    for unit in range(units.first, units.last):
        if unit % blocks == 0 or unit == units.first:
            h.number = unit // blocks % step.groups
            y = (first_row + unit // blocks // step.groups // per_row) * down
            x = (first_column + unit // blocks // step.groups % per_row) * across
            h.window.top, h.window.bottom = max(y, job.top), min(y + down, job.bottom)
            h.window.left, h.window.right = max(x, job.left), min(x + across, job.right)
            _pack_head(&h)
        queries = (h.window.bottom - h.window.top) * (h.window.right - h.window.left)
        first = unit % blocks * step.block_sites
        last = min(first + step.block_sites, queries)
        if first < last:
            _attend_block(&h, first, last - first)
