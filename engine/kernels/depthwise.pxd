# Depthwise convolution on interleaved rows: each lane is a channel, and nothing crosses lanes.
# Weights are [channel vector][kernel row][kernel column][lane].
from rowband.engine.kernels.activations cimport clip
from rowband.engine.kernels.epilogue cimport Bounds, finish, register_clip
from rowband.engine.kernels.shares cimport share_box
from rowband.engine.simd cimport LANES, fmadd, inlined, load, outlined, splat, store, vec
from rowband.engine.structs cimport Box, Job, Step, View, X, Y, i64, input_view, pixel

cdef enum:
    TILE_PIXELS = 8
    MOST_KERNEL_ROWS = 32


cdef inline inlined _depthwise_tile(
    int pixels, i64 columns, i64 stride, i64 dilation, const Job* job, const Box* box, i64 y, i64 x
) noexcept nogil:
    """With constant columns, stride and dilation, neighbouring pixels share their loads."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef const float* rows[MOST_KERNEL_ROWS]
    cdef vec sums[TILE_PIXELS]
    cdef Bounds bounds = register_clip(step)
    cdef vec w, low = splat(bounds.low), high = splat(bounds.high)
    cdef i64 row_count = step.window[Y].size, c = box.first_channel, last = box.last_channel
    cdef i64 pitch = source.pixel_stride, target_pitch = job.out.pixel_stride, row, column
    cdef const float* weights = step.weights + c * row_count * columns
    cdef const float* bias = step.bias
    cdef const float* start
    cdef float* target = pixel(job.out, y, x)
    cdef int i
    for row in range(row_count):
        rows[row] = pixel(
            source,
            y * step.window[Y].stride - step.window[Y].before + row * step.window[Y].dilation,
            x * stride - step.window[X].before,
        )
    while c < last:
        for i in range(pixels):
            sums[i] = load(bias + c)
        for row in range(row_count):
            start = rows[row] + c
            for column in range(columns):
                w = load(weights)
                weights += LANES
                for i in range(pixels):
                    sums[i] = fmadd(load(start + (i * stride + column * dilation) * pitch), w, sums[i])
        for i in range(pixels):
            store(target + i * target_pitch + c, clip(sums[i], low, high))
        c += LANES


cdef inline inlined _depthwise_box(
    i64 columns, i64 stride, i64 dilation, const Job* job, const Box* box
) noexcept nogil:
    # Going down a narrow column, the rows that outputs share are still in the first-level cache.
    cdef Box part = box[0]
    cdef i64 y, pixels
    while part.left < box.right:
        pixels = box.right - part.left
        pixels = TILE_PIXELS if pixels >= TILE_PIXELS else 3 if pixels >= 3 else 1
        for y in range(box.top, box.bottom):
            if pixels == TILE_PIXELS:
                _depthwise_tile(TILE_PIXELS, columns, stride, dilation, job, box, y, part.left)
            elif pixels == 3:
                _depthwise_tile(3, columns, stride, dilation, job, box, y, part.left)
            else:
                _depthwise_tile(1, columns, stride, dilation, job, box, y, part.left)
        part.right = part.left + pixels
        finish(job, &part)
        part.left = part.right


cdef inline outlined convolve_depthwise(const Job* job) noexcept nogil:
    cdef Box box = share_box(job)
    cdef i64 columns = job.step.window[X].size, stride = job.step.window[X].stride
    cdef i64 dilation = job.step.window[X].dilation
    if dilation == 1 and columns == 3 and stride == 1:
        _depthwise_box(3, 1, 1, job, &box)
    elif dilation == 1 and columns == 5 and stride == 1:
        _depthwise_box(5, 1, 1, job, &box)
    else:
        _depthwise_box(columns, stride, dilation, job, &box)
