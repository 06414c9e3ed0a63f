# Depthwise convolution on interleaved rows: each lane is a channel, and nothing crosses lanes.
# Weights are [channel vector][kernel row][kernel column][lane].
from rowband.engine.kernels.activations cimport clip
from rowband.engine.kernels.epilogue cimport Bounds, activated, finish, has_slopes, register_clip
from rowband.engine.kernels.shares cimport share_columns
from rowband.engine.simd cimport (
    LANES, bump, fmadd, inlined, load, outlined, settled, splat, store, vec,
)
from rowband.engine.structs cimport (
    CACHE_LINE, CLIP, HARD_SWISH, REQUANTISE, SILU, Activation, ActivationKind, Box, Job, Step,
    View, Window, X, Y, Z, ceil_div, i64, input_view, kernel_rows, line_pitch, voxel, window_start,
)

cdef enum:
    TILE_PIXELS = 8
    MOST_KERNEL_ROWS = 64
    BLOCK_BYTES = 24 << 10


cdef struct Slide:
    # Along one row of a tile's inputs, of which there are up to 20. Clang would leave loops rolled.
    int pixels, columns, stride
    i64 pitch
    const float* source


cdef inline inlined _take_input(Slide* s, int place, const vec* taps, vec* sums) noexcept nogil:
    cdef int i
    if place >= (s.pixels - 1) * s.stride + s.columns:
        return
    cdef vec value = load(s.source)
    s.source = bump(s.source, s.pitch)
    for i in range(TILE_PIXELS):
        if i < s.pixels and 0 <= place - i * s.stride < s.columns:
            sums[i] = settled(fmadd(value, taps[place - i * s.stride], sums[i]))


cdef inline inlined _take_four(Slide* s, int place, const vec* taps, vec* sums) noexcept nogil:
    _take_input(s, place, taps, sums)
    _take_input(s, place + 1, taps, sums)
    _take_input(s, place + 2, taps, sums)
    _take_input(s, place + 3, taps, sums)


cdef inline ActivationKind _kind_in_registers(const Step* step) noexcept nogil:
    """The activation that a tile applies beside its clip, or else CLIP."""
    cdef ActivationKind kind = step.activation.kind
    return kind if kind in (HARD_SWISH, SILU, REQUANTISE) and not step.has_residual else CLIP


cdef inline inlined _activate(
    ActivationKind kind, int pixels, const Activation* a, i64 channel, vec* sums
) noexcept nogil:
    cdef vec slope = load(a.slopes + channel) if has_slopes(kind) else splat(a.slope)
    cdef int i
    for i in range(pixels):
        sums[i] = activated(kind, a, sums[i], slope)


cdef inline inlined _depthwise_tile(
    int pixels, bint sliding, i64 columns, i64 stride, const Job* job, const Box* box, i64 y, i64 x,
    i64 z,
) noexcept nogil:
    """Sliding needs constant columns and stride, and no dilation: each input is loaded once."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef const float* rows[MOST_KERNEL_ROWS]
    cdef vec sums[TILE_PIXELS]
    cdef Bounds bounds = register_clip(step)
    cdef vec w, low = splat(bounds.low), high = splat(bounds.high)
    cdef i64 row_count = kernel_rows(step), c = box.first_channel, last = box.last_channel
    cdef i64 pitch = line_pitch(source), target_pitch = line_pitch(job.out), row, column, tap
    cdef const float* weights = step.weights + c * row_count * columns
    cdef const float* bias = step.bias
    cdef const float* start
    cdef float* target = voxel(job.out, y, x, z)
    cdef float* to
    cdef vec taps[7]
    cdef i64 dilation = step.window[X].dilation
    cdef Slide slide
    cdef ActivationKind kind = _kind_in_registers(step)
    cdef int i
    for row in range(step.window[Y].size):
        for tap in range(step.window[Z].size):
            rows[row * step.window[Z].size + tap] = voxel(
                source, window_start(&step.window[Y], y) + row * step.window[Y].dilation,
                x * stride - step.window[X].before,
                window_start(&step.window[Z], z) + tap * step.window[Z].dilation,
            )
    while c < last:
        for i in range(pixels):
            sums[i] = load(bias + c)
        for row in range(row_count):
            start = rows[row] + c
            if sliding:
                for column in range(columns):
                    taps[column] = load(weights + column * LANES)
                slide = Slide(pixels, columns, stride, pitch, start)
                _take_four(&slide, 0, taps, sums)
                _take_four(&slide, 4, taps, sums)
                _take_four(&slide, 8, taps, sums)
                _take_four(&slide, 12, taps, sums)
                _take_four(&slide, 16, taps, sums)
            else:
                for column in range(columns):
                    w = load(weights + column * LANES)
                    start = rows[row] + c + column * dilation * pitch
                    for i in range(pixels):
                        sums[i] = fmadd(load(start), w, sums[i])
                        start = bump(start, stride * pitch)
            weights += columns * LANES
        if kind == HARD_SWISH:
            _activate(HARD_SWISH, pixels, &step.activation, c, sums)
        elif kind == SILU:
            _activate(SILU, pixels, &step.activation, c, sums)
        elif kind == REQUANTISE:
            _activate(REQUANTISE, pixels, &step.activation, c, sums)
        to = target + c
        for i in range(pixels):
            store(to, clip(sums[i], low, high))
            to = bump(to, target_pitch)
        c += LANES


cdef inline i64 _block_channels(const Job* job, const Box* box) noexcept nogil:
    """As many as keep their weights and a tile's inputs in the first-level cache."""
    cdef const Window* down = &job.step.window[Y]
    cdef const Window* across = &job.step.window[X]
    cdef i64 inputs = (down.size + down.stride) * (TILE_PIXELS * across.stride + across.size)
    cdef i64 held = (inputs + down.size * across.size) * job.step.window[Z].size
    cdef i64 most = max(BLOCK_BYTES // (4 * LANES * max(held, 1)), 1)  # a phase may have no taps
    cdef i64 vectors = ceil_div(box.last_channel - box.first_channel, LANES)
    return LANES * ceil_div(vectors, max(ceil_div(vectors, max(most, CACHE_LINE // 4 // LANES)), 1))


cdef inline inlined _depthwise_box(
    bint sliding, i64 columns, i64 stride, const Job* job, const Box* box
) noexcept nogil:
    # Going down a narrow column, the rows that outputs share are still in the first-level cache.
    # A narrow tile would wait on its few sums, so the last one overlaps its neighbour instead.
    cdef Box part = box[0], made
    cdef i64 width = box.right - box.left, block = _block_channels(job, box), x, y, z
    cdef i64 pixels = 1 if width < 4 else 4 if width < 7 else TILE_PIXELS
    if pixels == TILE_PIXELS and 7 * ceil_div(width, TILE_PIXELS) >= width:
        pixels = 7
    while part.left < box.right:
        part.right = part.left + pixels
        if part.right < box.right:
            part.right = min(part.right, box.right - pixels)
        part.first_channel = box.first_channel
        while part.first_channel < box.last_channel:
            part.last_channel = min(part.first_channel + block, box.last_channel)
            made, x = part, part.left
            for y in range(box.top, box.bottom):
                for z in range(job.out.length):
                    if pixels == TILE_PIXELS:
                        _depthwise_tile(TILE_PIXELS, sliding, columns, stride, job, &part, y, x, z)
                    elif pixels == 7:
                        _depthwise_tile(7, sliding, columns, stride, job, &part, y, x, z)
                    elif pixels == 4:
                        _depthwise_tile(4, sliding, columns, stride, job, &part, y, x, z)
                    else:
                        _depthwise_tile(1, sliding, columns, stride, job, &part, y, x, z)
            made.left, made.right = x * job.out.length, part.right * job.out.length
            if _kind_in_registers(job.step) == CLIP:
                finish(job, &made)
            part.first_channel = part.last_channel
        part.left = part.right


cdef inline outlined convolve_depthwise(const Job* job) noexcept nogil:
    cdef Box box = share_columns(job, False)
    cdef i64 columns = job.step.window[X].size, stride = job.step.window[X].stride
    cdef i64 sliding_stride = stride if job.step.window[X].dilation == 1 else 0
    if columns == 3 and sliding_stride == 1:
        _depthwise_box(True, 3, 1, job, &box)
    elif columns == 3 and sliding_stride == 2:
        _depthwise_box(True, 3, 2, job, &box)
    elif columns == 5 and sliding_stride == 1:
        _depthwise_box(True, 5, 1, job, &box)
    elif columns == 5 and sliding_stride == 2:
        _depthwise_box(True, 5, 2, job, &box)
    elif columns == 7 and sliding_stride == 1:
        _depthwise_box(True, 7, 1, job, &box)
    else:
        _depthwise_box(False, columns, stride, job, &box)
