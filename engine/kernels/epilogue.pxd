# What follows every sum: the residual, then the activation.
#
# A kernel applies `register_clip` before it stores. That is the whole epilogue when the activation
# is a clip (none, relu, relu6) and there is no residual. Otherwise the clip does nothing, and the
# kernel calls `finish` on each block that it has just written, while the block is in cache.
from libc.math cimport (
    INFINITY, ceilf, cosf, erff, expf, fabsf, floorf, log1pf, logf, powf, rintf, signbit, sinf,
    truncf,
)

from rowband.engine cimport structs as s
from rowband.engine.kernels cimport activations as f
from rowband.engine.simd cimport (
    LANES, any_reaches, fmadd, inlined, load, load_first, magnitude, outlined, splat, square_root,
    store, store_first, vec,
)
from rowband.engine.structs cimport (
    Activation, ActivationKind, Box, Job, Step, View, i64, input_view, pixel,
)


cdef struct Bounds:
    float low, high


cdef inline bint needs_finish(const Step* step) noexcept nogil:
    return step.has_residual or step.activation.kind != s.CLIP


cdef inline Bounds register_clip(const Step* step) noexcept nogil:
    cdef Bounds bounds
    bounds.low = -INFINITY if needs_finish(step) else step.activation.low
    bounds.high = INFINITY if needs_finish(step) else step.activation.high
    return bounds


cdef inline vec _function(
    ActivationKind kind, const Activation* a, vec x, vec slope
) noexcept nogil:
    if kind == s.CLIP:
        return f.clip(x, splat(a.low), splat(a.high))
    if kind == s.LEAKY_RELU or kind == s.PRELU:
        return f.leaky_relu(x, slope)
    if kind == s.SIGMOID:
        return f.sigmoid(x)
    if kind == s.TANH:
        return f.tanh(x)
    if kind == s.SILU:
        return x * f.sigmoid(x)
    if kind == s.GELU:
        return f.gelu(x)
    if kind == s.GELU_TANH:
        return f.gelu_tanh(x)
    if kind == s.HARD_SIGMOID:
        return f.hard_sigmoid(x, slope, splat(a.offset))
    if kind == s.HARD_SWISH:
        return x * f.hard_sigmoid(x, slope, splat(a.offset))
    if kind == s.MISH:
        return f.mish(x)
    if kind == s.ELU:
        return f.elu(x, slope)
    if kind == s.EXP:
        return f.exponential(x)
    if kind == s.ABS:
        return magnitude(x)
    if kind == s.SQUARE:
        return x * x
    if kind == s.RECIPROCAL:
        return splat(1) / x
    if kind == s.SQRT:
        return square_root(x)
    if kind == s.QUOTIENT:
        return x / slope
    if kind == s.NEAREST or kind == s.REQUANTISE:
        return f.nearest(x if kind == s.NEAREST else x * slope, splat(a.low), splat(a.high))
    if kind == s.QUANTISE:
        return f.nearest_quotient(x, slope, splat(a.low), splat(a.high))
    return x


cdef inline bint _is_scaled(ActivationKind kind) noexcept nogil:
    return kind in (s.HARD_SWISH, s.SILU, s.SIGMOID, s.NEAREST, s.QUANTISE, s.REQUANTISE)


cdef inline bint has_slopes(ActivationKind kind) noexcept nogil:
    return kind == s.PRELU or kind == s.REQUANTISE


cdef inline bint _is_unscaled(const Activation* a) noexcept nogil:
    """Only a shift of -0 leaves every bit as it is."""
    return a.scale == 1 and a.shift == 0 and signbit(a.shift)


cdef inline vec activated(
    ActivationKind kind, const Activation* a, vec x, vec slope
) noexcept nogil:
    x = _function(kind, a, x, slope)
    return fmadd(x, splat(a.scale), splat(a.shift)) if _is_scaled(kind) else x


cdef inline float _truncated(float x, float low, float period) noexcept nogil:
    """As a cast to an integer type and back, which has no negative zero."""
    x = truncf(x) + <float>0
    if period == INFINITY or low <= x < low + period:
        return x
    x -= floorf(x / period) * period
    return x - period if x >= low + period else x if x == x else 0


cdef inline inlined _sines(bint cosine, float* values, i64 count) noexcept nogil:
    cdef float given[16]
    cdef i64 first = 0, i, n
    cdef vec x
    while first < count:
        n = min(LANES, count - first)
        if n == LANES:
            x = load(values + first)
            store(values + first, f.sine(x, cosine))
        else:
            x = load_first(values + first, n)
            store_first(values + first, f.sine(x, cosine), n)
        if any_reaches(magnitude(x), splat(1e4)):
            store(given, x)
            for i in range(n):
                if fabsf(given[i]) >= 1e4:
                    values[first + i] = cosf(given[i]) if cosine else sinf(given[i])
        first += LANES


cdef inline outlined _activate_singly(const Activation* a, float* values, i64 count) noexcept nogil:
    cdef i64 i
    cdef float x
    if a.kind == s.SIN or a.kind == s.COS:
        _sines(a.kind == s.COS, values, count)
        return
    for i in range(count):
        x = values[i]
        if a.kind == s.LOG:
            values[i] = logf(x)
        elif a.kind == s.ERF:
            values[i] = erff(x)
        elif a.kind == s.SOFTPLUS:
            values[i] = log1pf(expf(-fabsf(x))) + (x if x > 0 else <float>0)
        elif a.kind == s.POWER:
            values[i] = powf(x, a.slope)
        elif a.kind == s.FLOOR:
            values[i] = floorf(x)
        elif a.kind == s.CEIL:
            values[i] = ceilf(x)
        elif a.kind == s.ROUND:
            values[i] = rintf(x)
        elif a.kind == s.TRUNCATE:
            values[i] = _truncated(x, a.low, a.high - a.low)
        else:
            values[i] = a.function(x)


cdef inline inlined _finish_run(
    ActivationKind kind, const Activation* a, float* values, const float* residual, i64 count,
    vec slope, const float* slopes,
) noexcept nogil:
    cdef i64 i = 0
    cdef vec x, y
    if residual == NULL and kind in (s.SILU, s.GELU, s.HARD_SWISH) and _is_unscaled(a):
        while i + 2 * LANES <= count:
            x, y = load(values + i), load(values + i + LANES)
            store(values + i, _function(kind, a, x, slope))
            store(values + i + LANES, _function(kind, a, y, slope))
            i += 2 * LANES
    while i + LANES <= count:
        x = load(values + i)
        if residual != NULL:
            x = x + load(residual + i)
        if has_slopes(kind) and slopes != NULL:
            slope = load(slopes + i)
        store(values + i, activated(kind, a, x, slope))
        i += LANES
    if i < count:
        x = load_first(values + i, count - i)
        if residual != NULL:
            x = x + load(residual + i)
        if has_slopes(kind) and slopes != NULL:
            slope = load(slopes + i)
        store_first(values + i, activated(kind, a, x, slope), count - i)
    if kind >= s.C_FUNCTION:
        _activate_singly(a, values, count)


cdef inline inlined _finish_as(
    ActivationKind kind, const Job* job, const Box* box, i64 row_step, i64 column_step
) noexcept nogil:
    cdef const Step* step = job.step
    cdef Activation a = step.activation
    cdef const View* added = input_view(job, step.input_count - 1) if step.has_residual else NULL
    cdef i64 c = box.first_channel, channels = box.last_channel - c, columns = box.right - box.left
    cdef i64 runs = channels if step.planar else s.ceil_div(columns, column_step)
    cdef i64 pitch = job.out.channel_stride if step.planar else job.out.pixel_stride * column_step
    cdef i64 added_pitch = 0, run, y = box.top
    cdef float* values
    cdef const float* residual = NULL
    cdef const float* slopes = NULL
    if has_slopes(kind) and not step.planar:
        slopes = a.slopes + c
    if added != NULL:
        added_pitch = added.channel_stride if step.planar else added.pixel_stride * column_step
    cdef i64 count = columns if step.planar else channels
    if count == pitch and (added == NULL or added_pitch == pitch) and not has_slopes(kind):
        count, runs = count * runs, min(runs, 1)
    while y < box.bottom:
        values = pixel(job.out, y, box.left) + c * job.out.channel_stride
        if added != NULL:
            residual = pixel(added, y, box.left) + c * added.channel_stride
        for run in range(runs):
            _finish_run(
                kind, &a, values + run * pitch, residual, count,
                splat(a.slopes[c + run] if has_slopes(kind) and step.planar else a.slope),
                slopes,
            )
            if added != NULL:
                residual += added_pitch
        y += row_step


cdef inline outlined finish_lattice(
    const Job* job, const Box* box, i64 row_step, i64 column_step
) noexcept nogil:
    """Finish every row_step-th row and column_step-th column of a box. Planar needs all columns."""
    cdef ActivationKind kind = job.step.activation.kind
    if kind == s.CLIP:
        _finish_as(s.CLIP, job, box, row_step, column_step)
    elif kind == s.LEAKY_RELU:
        _finish_as(s.LEAKY_RELU, job, box, row_step, column_step)
    elif kind == s.PRELU:
        _finish_as(s.PRELU, job, box, row_step, column_step)
    elif kind == s.GELU:
        _finish_as(s.GELU, job, box, row_step, column_step)
    elif kind == s.HARD_SWISH:
        _finish_as(s.HARD_SWISH, job, box, row_step, column_step)
    elif kind == s.SILU:
        _finish_as(s.SILU, job, box, row_step, column_step)
    elif kind == s.SIGMOID:
        _finish_as(s.SIGMOID, job, box, row_step, column_step)
    elif kind == s.NEAREST:
        _finish_as(s.NEAREST, job, box, row_step, column_step)
    elif kind == s.QUANTISE:
        _finish_as(s.QUANTISE, job, box, row_step, column_step)
    elif kind == s.REQUANTISE:
        _finish_as(s.REQUANTISE, job, box, row_step, column_step)
    elif kind == s.SQUARE:
        _finish_as(s.SQUARE, job, box, row_step, column_step)
    else:
        # The rest are rare, or cost far more than the test of their kind in the inner loop.
        _finish_as(kind, job, box, row_step, column_step)


cdef inline void finish(const Job* job, const Box* box) noexcept nogil:
    if needs_finish(job.step):
        finish_lattice(job, box, 1, 1)
