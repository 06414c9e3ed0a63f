# The gates of each cell, forward and backward, for one vector of units in one row.
#
# `x` and `r` point at the input and the recurrent sums, a vector for each gate. `saved` is the
# units' place in the reserve.
from rowband.engine.kernels.activations cimport clip, sigmoid_within, tanh, tanh_within
from rowband.engine.recurrent cimport layout
from rowband.engine.recurrent.layout cimport Cell
from rowband.engine.simd cimport (
    LANES, at_least, fmadd, inlined, load, load_first, splat, store, vec, where_less,
)
from rowband.engine.structs cimport i64


cdef inline int saved_vectors(Cell cell) noexcept nogil:
    return 6 if cell == layout.LSTM else 4 if cell == layout.GRU else 1


cdef inline vec _sum(const float* x, const float* r, int gate) noexcept nogil:
    return load(x + gate * LANES) + load(r + gate * LANES)


cdef inline vec plain_cell(
    Cell cell, const float* x, const float* r, vec limit, float* saved
) noexcept nogil:
    cdef vec h = _sum(x, r, 0)
    h = tanh_within(h, limit) if cell == layout.TANH else clip(h, -limit, limit)
    if cell == layout.RELU:
        h = at_least(h, splat(0))
    if saved != NULL:
        store(saved, h)
    return h


cdef inline vec lstm_cell(
    const float* x, const float* r, vec limit, const float* peepholes, float* cells, float* saved
) noexcept nogil:
    cdef vec before = load(cells)
    cdef vec i = _sum(x, r, 0), f = _sum(x, r, 1), g = _sum(x, r, 2), o = _sum(x, r, 3)
    cdef vec after, squashed
    if peepholes != NULL:
        i, f = fmadd(load(peepholes), before, i), fmadd(load(peepholes + LANES), before, f)
    i, f, g = sigmoid_within(i, limit), sigmoid_within(f, limit), tanh_within(g, limit)
    after = fmadd(f, before, i * g)
    store(cells, after)
    if peepholes != NULL:
        o = fmadd(load(peepholes + 2 * LANES), after, o)
    o, squashed = sigmoid_within(o, limit), tanh(after)
    if saved != NULL:
        store(saved, i)
        store(saved + LANES, f)
        store(saved + 2 * LANES, g)
        store(saved + 3 * LANES, o)
        store(saved + 4 * LANES, before)
        store(saved + 5 * LANES, squashed)
    return o * squashed


cdef inline vec gru_gate(const float* x, const float* r, int gate, vec limit) noexcept nogil:
    return sigmoid_within(_sum(x, r, gate), limit)


cdef inline vec gru_blend(vec candidate_sum, vec update, vec h, vec limit, vec* n) noexcept nogil:
    n[0] = tanh_within(candidate_sum, limit)
    return fmadd(update, h, (splat(1) - update) * n[0])


cdef inline vec gru_cell(
    const float* x, const float* r, vec limit, vec h, float* saved
) noexcept nogil:
    cdef vec reset = gru_gate(x, r, 0, limit), update = gru_gate(x, r, 1, limit)
    cdef vec recurrent = load(r + 2 * LANES), n
    h = gru_blend(fmadd(reset, recurrent, load(x + 2 * LANES)), update, h, limit, &n)
    if saved != NULL:
        store(saved, reset)
        store(saved + LANES, update)
        store(saved + 2 * LANES, n)
        store(saved + 3 * LANES, recurrent)
    return h


# Backward. Only the first `lanes` units are real: the others get gradients of zero.

cdef inline vec _sigmoid_slope(vec y) noexcept nogil:
    return y * (splat(1) - y)


cdef inline vec _tanh_slope(vec y) noexcept nogil:
    return fmadd(-y, y, splat(1))


cdef inline inlined plain_gradient(
    Cell cell, const float* saved, i64 lanes, vec dh, float* dx
) noexcept nogil:
    cdef vec h = load_first(saved, lanes)
    if cell == layout.TANH:
        dh = dh * _tanh_slope(h)
    elif cell == layout.RELU:
        dh = where_less(splat(0), h, dh, splat(0))
    store(dx, dh)


cdef inline inlined lstm_gradient(
    const float* saved, i64 lanes, vec dh, float* dcells, float* dx
) noexcept nogil:
    cdef vec i = load_first(saved, lanes), f = load_first(saved + LANES, lanes)
    cdef vec g = load_first(saved + 2 * LANES, lanes), o = load_first(saved + 3 * LANES, lanes)
    cdef vec before = load_first(saved + 4 * LANES, lanes)
    cdef vec squashed = load_first(saved + 5 * LANES, lanes)
    cdef vec dc = fmadd(dh * o, _tanh_slope(squashed), load(dcells))
    store(dx, dc * g * _sigmoid_slope(i))
    store(dx + LANES, dc * before * _sigmoid_slope(f))
    store(dx + 2 * LANES, dc * i * _tanh_slope(g))
    store(dx + 3 * LANES, dh * squashed * _sigmoid_slope(o))
    store(dcells, dc * f)


cdef inline vec gru_gradient(
    const float* saved, i64 lanes, vec dh, vec h, float* dx, float* dr
) noexcept nogil:
    """Returns the part of dh that passes straight to the state before."""
    cdef vec reset = load_first(saved, lanes), update = load_first(saved + LANES, lanes)
    cdef vec n = load_first(saved + 2 * LANES, lanes)
    cdef vec dn = dh * (splat(1) - update) * _tanh_slope(n)
    cdef vec dreset = dn * load_first(saved + 3 * LANES, lanes) * _sigmoid_slope(reset)
    cdef vec dupdate = dh * (h - n) * _sigmoid_slope(update)
    store(dx, dreset)
    store(dr, dreset)
    store(dx + LANES, dupdate)
    store(dr + LANES, dupdate)
    store(dx + 2 * LANES, dn)
    store(dr + 2 * LANES, dn * reset)
    return dh * update
