# One direction of a cell that forward.pxd lacks: one with other activations, with coupled gates,
# or whose state is quantised to 8 bits at each step. Gates lie one after another, in ONNX's order.
from libc.math cimport expf, fabsf, log1pf

from rowband.engine._pool cimport run_parts
from rowband.engine.kernels.activations cimport clip, elu, hard_sigmoid, leaky_relu, sigmoid, tanh
from rowband.engine.kernels.quantising cimport Grid
from rowband.engine.recurrent.matrices cimport Whole, dense_part, pause_whole
from rowband.engine.recurrent.product cimport product
from rowband.engine.recurrent.quantised cimport Factor, quantise_rows, scale_sums
from rowband.engine.recurrent.watch cimport Watch, effort_of, stops_after
from rowband.engine.simd cimport (
    LANES, at_least, fmadd, load, load_first, magnitude, outlined, splat, store, store_first, vec,
    where_less,
)
from rowband.engine.structs cimport FLOATS, ceil_div, i64

cdef enum:
    RELU, TANH, SIGMOID, AFFINE, LEAKY_RELU, THRESHOLDED_RELU, SCALED_TANH, HARD_SIGMOID, ELU
    SOFTSIGN, SOFTPLUS


cdef struct Function:
    int kind
    float a, b


cdef struct Stepping:
    i64 gates, hidden, samples
    bint reset_after, couples_gates
    float clip
    Function functions[3]
    Factor inputs, recurrent, candidate  # a GRU's last gate has a matrix of its own
    i64 input_threads, threads
    const float* bias
    const float* candidate_bias
    const float* peepholes
    const i64* lengths  # NULL if every sample has all the steps
    # Each has a row for each sample.
    float* state
    float* cells
    float* sums  # of the state, for all gates
    float* left  # a state that has been reset
    float* words  # room for quantised rows
    Watch* watch


cdef inline vec _apply(const Function* f, vec x) noexcept nogil:
    cdef float lanes[16]
    cdef vec a = splat(f.a), b = splat(f.b)
    cdef int i
    if f.kind == SIGMOID:
        return sigmoid(x)
    if f.kind == TANH:
        return tanh(x)
    if f.kind == RELU:
        return at_least(x, splat(0))
    if f.kind == AFFINE:
        return fmadd(a, x, b)
    if f.kind == LEAKY_RELU:
        return leaky_relu(x, a)
    if f.kind == THRESHOLDED_RELU:
        return where_less(a, x, x, splat(0))
    if f.kind == SCALED_TANH:
        return a * tanh(b * x)
    if f.kind == HARD_SIGMOID:
        return hard_sigmoid(x, a, b)
    if f.kind == ELU:
        return elu(x, a)
    if f.kind == SOFTSIGN:
        return x / (splat(1) + magnitude(x))
    store(lanes, x)
    for i in range(LANES):
        lanes[i] = log1pf(expf(-fabsf(lanes[i])))
    return load(lanes) + at_least(x, splat(0))


cdef inline vec _gate(const Stepping* s, int place, vec x) noexcept nogil:
    return _apply(&s.functions[place], clip(x, splat(-s.clip), splat(s.clip)))


cdef inline void _multiply(
    const Stepping* s, const float* left, i64 rows, const Factor* right, const float* bias,
    float* out, bint backwards,
) noexcept nogil:
    cdef Whole whole
    cdef Grid grid
    whole.p = product(left, right.depth, rows, right.packed, out, s.gates * s.hidden)
    whole.parts, whole.watch = s.input_threads if right == &s.inputs else s.threads, s.watch
    whole.p.arithmetic, whole.p.backwards = right.arithmetic, backwards
    if right.arithmetic == FLOATS:
        whole.p.start = bias
    else:
        quantise_rows(right, left, rows, s.words, &grid)
        whole.p.left, whole.p.row_stride = s.words, right.packed.depth
    run_parts(dense_part, pause_whole, &whole, whole.parts)
    if right.arithmetic != FLOATS:
        scale_sums(right, grid, s.words, rows, bias, out)


cdef struct Units:
    # One vector of one sample's units.
    const float* inputs
    const float* sums
    i64 first, count


cdef inline vec _of_gate(
    const Stepping* s, const Units* u, const float* values, int gate
) noexcept nogil:
    return load_first(values + gate * s.hidden + u.first, u.count)


cdef inline vec _sum(const Stepping* s, const Units* u, int gate) noexcept nogil:
    return _of_gate(s, u, u.inputs, gate) + _of_gate(s, u, u.sums, gate)


cdef inline vec _lstm(const Stepping* s, const Units* u, float* cells) noexcept nogil:
    cdef vec c = load_first(cells, u.count)
    cdef vec i = _sum(s, u, 0), o = _sum(s, u, 1), f = _sum(s, u, 2)
    if s.peepholes != NULL:
        i = fmadd(_of_gate(s, u, s.peepholes, 0), c, i)
        f = fmadd(_of_gate(s, u, s.peepholes, 2), c, f)
    i = _gate(s, 0, i)
    f = splat(1) - i if s.couples_gates else _gate(s, 0, f)
    c = fmadd(f, c, i * _gate(s, 1, _sum(s, u, 3)))
    store_first(cells, c, u.count)
    if s.peepholes != NULL:
        o = fmadd(_of_gate(s, u, s.peepholes, 1), c, o)
    return _gate(s, 0, o) * _apply(&s.functions[2], c)


cdef inline vec _gru(const Stepping* s, const Units* u, vec h) noexcept nogil:
    cdef vec kept = _gate(s, 0, _sum(s, u, 0)), past = _of_gate(s, u, u.sums, 2)
    if s.reset_after:
        past = past * _gate(s, 0, _sum(s, u, 1))
    return fmadd(kept, h, (splat(1) - kept) * _gate(s, 1, _of_gate(s, u, u.inputs, 2) + past))


cdef inline outlined _gates(
    const Stepping* s, i64 step, const float* inputs, float* y, i64 y_stride
) noexcept nogil:
    """With no `y`, it only resets a GRU's state for its candidate."""
    cdef i64 sample, vector, first, at, width = s.gates * s.hidden
    cdef Units u
    cdef vec h
    for sample in range(s.samples):
        u.inputs, u.sums = inputs + sample * width, s.sums + sample * width
        for vector in range(ceil_div(s.hidden, LANES)):
            first = vector * LANES
            u.first, u.count, at = first, min(s.hidden - first, LANES), sample * s.hidden + first
            h = load_first(s.state + at, u.count)
            if y == NULL:
                store_first(s.left + at, h * _gate(s, 0, _sum(s, &u, 1)), u.count)
                continue
            if s.lengths != NULL and step >= s.lengths[sample]:
                h = splat(0)
            else:
                if s.gates == 4:
                    h = _lstm(s, &u, s.cells + at)
                else:
                    h = _gru(s, &u, h) if s.gates == 3 else _gate(s, 0, _sum(s, &u, 0))
                store_first(s.state + at, h, u.count)
            store_first(y + sample * y_stride + first, h, u.count)


cdef inline void run_steps(
    const Stepping* s, const float* x, float* inputs, i64 steps, bint reverse, float* y,
    i64 y_stride,
) noexcept nogil:
    """`inputs` is room for their sums, as [step][sample][gate][unit]. `y_stride` is a sample's."""
    cdef i64 effort = effort_of(s.samples, &s.recurrent.packed), unwatched = 0, turn, step
    cdef const float* own
    _multiply(s, x, steps * s.samples, &s.inputs, s.bias, inputs, False)
    for turn in range(steps):
        if stops_after(effort, &unwatched, s.watch, True):
            return
        step = steps - 1 - turn if reverse else turn
        own = inputs + step * s.samples * s.gates * s.hidden
        # Alternate steps begin with the weights that are still cached.
        _multiply(s, s.state, s.samples, &s.recurrent, NULL, s.sums, turn % 2)
        if s.gates == 3:
            if not s.reset_after:
                _gates(s, step, own, NULL, 0)
            _multiply(
                s, s.state if s.reset_after else s.left, s.samples, &s.candidate, s.candidate_bias,
                s.sums + 2 * s.hidden, False,
            )
        _gates(s, step, own, y + step * s.samples * y_stride, y_stride)
