# Convolution of one plane at a time: depthwise layers and gray filters on planar rows.
#
# A tile is one vector wide and several rows high, so each load serves a whole kernel column. Loads
# are masked to the image, so the input needs no margins and may be the user's array itself.
# Weights are [channel][kernel row][kernel column].
from rowband.engine.kernels.activations cimport clip
from rowband.engine.kernels.epilogue cimport Bounds, finish, register_clip
from rowband.engine.kernels.shares cimport share_box
from rowband.engine.simd cimport (
    LANES, REGISTERS, bump, even_lanes, fmadd, in_order, inlined, lane_range, lanes_between,
    load_lanes, odd_lanes, outlined, prefetch_far, settled, splat, store_first, vec,
)
from rowband.engine.structs cimport (
    CACHE_LINE, Box, Job, Step, View, Window, X, Y, ceil_div, floor_div, i64, input_view, pixel,
)

cdef enum:
    TILE_ROWS = 8
    MOST_INPUT_ROWS = 64  # of one tile


cdef struct Strip:
    # One tile's rows of one plane, at column 0.
    const float* sources[MOST_INPUT_ROWS]
    float* targets[TILE_ROWS]
    const float* weights
    i64 rows, first_column, last_column
    i64 source_ahead, target_ahead  # floats to the same place in the next tile down
    Window down, across
    float bias
    Bounds bounds


cdef inline vec _read(
    const float* p, int stride, lane_range first, lane_range second
) noexcept nogil:
    if stride == 1:
        return load_lanes(p, first)
    return even_lanes(load_lanes(p, first), load_lanes(p + LANES, second))


cdef inline inlined _add_two_columns(
    int size, const Strip* s, i64 column, i64 place, lane_range first, lane_range second, vec* sums
) noexcept nogil:
    """At stride 2, neighbouring kernel columns read the even and odd lanes of the same loads."""
    cdef const float* const* sources = <const float* const*>bump(<const float*>s.sources, 0)
    cdef vec taps[5][2]
    cdef vec a, b, even, odd
    cdef int row, i, k
    for k in range(size):
        for i in range(2):
            taps[k][i] = splat(s.weights[k * s.across.size + column + i])
    for i in range(TILE_ROWS + size // 2):
        for row in range(2 if i < TILE_ROWS + size // 2 - 1 else 1):
            a = load_lanes(sources[2 * i + row] + place, first)
            b = load_lanes(sources[2 * i + row] + place + LANES, second)
            even, odd = even_lanes(a, b), odd_lanes(a, b)
            for k in range((size + 1 - row) // 2):
                if 0 <= i - k < TILE_ROWS:
                    sums[i - k] = fmadd(even, taps[2 * k + row][0], sums[i - k])
                    sums[i - k] = settled(fmadd(odd, taps[2 * k + row][1], sums[i - k]))


cdef inline inlined _stencil_tile(
    int size, int stride, bint inside, const Strip* s, i64 x, i64 width
) noexcept nogil:
    """`size` is the kernel's height where rows are shared: no dilation, and the same stride on
    both axes. Otherwise it is 0. A tile that is `inside` the image needs no masks."""
    cdef vec sums[TILE_ROWS]
    cdef vec taps[7]
    cdef vec tap, value
    cdef lane_range first, second
    cdef const float* const* sources
    cdef i64 column, place, row, columns = s.across.size
    cdef i64 paired = columns & -2 if s.across.dilation == 1 else 0
    cdef int i, phase, k
    for i in range(TILE_ROWS):
        sums[i] = splat(s.bias)
    for column in range(columns):
        place = x * stride - s.across.before + column * s.across.dilation
        first = lanes_between(s.first_column - place, s.last_column - place)
        second = lanes_between(s.first_column - place - LANES, s.last_column - place - LANES)
        if inside:
            first = second = lanes_between(0, LANES)
        if stride == 2 and 0 < size <= 5 and column < paired:
            if column % 2 == 0:
                _add_two_columns(size, s, column, place, first, second, sums)
            continue
        sources = <const float* const*>bump(<const float*>s.sources, 0)
        if size == 0:
            for row in range(s.down.size):
                tap = splat(s.weights[row * columns + column])
                for i in range(TILE_ROWS):
                    sums[i] = fmadd(
                        _read(sources[i * s.down.size + row] + place, stride, first, second),
                        tap, sums[i],
                    )
            continue
        for k in range(size):
            taps[k] = splat(s.weights[k * columns + column])
        for i in range(TILE_ROWS + (size - 1) // stride):
            for phase in range(min(stride, (TILE_ROWS - 1 - i) * stride + size)):
                value = _read(sources[i * stride + phase] + place, stride, first, second)
                for k in range((size - phase + stride - 1) // stride):
                    if 0 <= i - k < TILE_ROWS:
                        sums[i - k] = settled(fmadd(value, taps[k * stride + phase], sums[i - k]))
    cdef vec low = splat(s.bounds.low), high = splat(s.bounds.high)
    cdef bint new_line = <size_t>(4 * x) % CACHE_LINE < 4 * <size_t>LANES
    # Upwards, so that the last real row overwrites the rows that only fill the tile.
    for i in range(TILE_ROWS):
        k = TILE_ROWS - 1 - i
        if stride == 2:
            sums[k] = in_order(sums[k])
        store_first(s.targets[k] + x, clip(sums[k], low, high), width)
        if new_line:
            prefetch_far(s.targets[k] + x + s.target_ahead)
    if size and (new_line or stride == 2):
        for i in range(TILE_ROWS * stride):
            for k in range(ceil_div(4 * stride * LANES, CACHE_LINE)):
                prefetch_far(s.sources[i + size - stride] + x * stride + k * LANES + s.source_ahead)


cdef inline i64 _row_pitch(const View* view) noexcept nogil:
    """Of the user's array; a buffer is in cache already."""
    return view.rows[1] - view.rows[0] if view.in_place and view.row_count > 1 else 0


cdef inline inlined _stencil_box(
    int size, int stride, const Job* job, const Box* box
) noexcept nogil:
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef Strip s
    cdef Box done = box[0]
    cdef i64 multiplier = step.channels // step.groups, c, y, x, i, row, offset
    s.down, s.across, s.bounds = step.window[Y], step.window[X], register_clip(step)
    s.first_column, s.last_column = source.span[X].start, source.span[X].end
    cdef i64 count = (TILE_ROWS - 1) * stride + size if size else TILE_ROWS * s.down.size
    cdef float* zeros = source.zeros - source.left
    cdef i64 reach = (s.across.size - 1) * s.across.dilation - s.across.before
    cdef i64 inner_left = ceil_div(max(s.first_column + s.across.before, 0), stride)
    cdef i64 inner_right = min(box.right, floor_div(s.last_column - reach, stride)) - LANES
    s.source_ahead = _row_pitch(source) * TILE_ROWS * s.down.stride
    s.target_ahead = _row_pitch(job.out) * TILE_ROWS
    for c in range(box.first_channel, box.last_channel):
        s.weights, s.bias = step.weights + c * s.down.size * s.across.size, step.bias[c]
        offset = c // multiplier * source.channel_stride - source.left
        y = box.top
        while y < box.bottom:
            s.rows = min(<i64>TILE_ROWS, box.bottom - y)
            for i in range(count):
                row = y * s.down.stride - s.down.before - source.first_row + (
                    i if size
                    else i // s.down.size * s.down.stride + i % s.down.size * s.down.dilation
                )
                s.sources[i] = (
                    source.rows[row] + offset if <size_t>row < <size_t>source.row_count else zeros
                )
            for i in range(TILE_ROWS):
                s.targets[i] = pixel(job.out, y + min(i, s.rows - 1), 0)
                s.targets[i] += c * job.out.channel_stride
            x = box.left
            while x < box.right:
                if REGISTERS < 32 and inner_left <= x <= inner_right:
                    _stencil_tile(size, stride, True, &s, x, LANES)
                else:
                    _stencil_tile(size, stride, False, &s, x, min(LANES, box.right - x))
                x += LANES
            done.top, done.bottom, done.first_channel, done.last_channel = y, y + s.rows, c, c + 1
            finish(job, &done)
            y += TILE_ROWS


cdef inline inlined _stencil_at(int stride, const Job* job, const Box* box) noexcept nogil:
    cdef const Window* down = &job.step.window[Y]
    cdef i64 size = down.size if down.dilation == 1 and down.stride == stride else 0
    if size == 3:
        _stencil_box(3, stride, job, box)
    elif size == 5:
        _stencil_box(5, stride, job, box)
    elif size == 7:
        _stencil_box(7, stride, job, box)
    else:
        _stencil_box(0, stride, job, box)


cdef inline outlined convolve_stencil(const Job* job) noexcept nogil:
    cdef Box box = share_box(job)
    if job.step.window[X].stride == 1:
        _stencil_at(1, job, &box)
    else:
        _stencil_at(2, job, &box)
