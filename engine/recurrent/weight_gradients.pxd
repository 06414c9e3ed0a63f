# A weight's gradient: the gradients of its sums, transposed, times its inputs, over all rows.
#
# Threads share out the weight's rows, so each sum runs over the batch's rows in their one order.
from rowband.engine._pool cimport run_parts
from rowband.engine.recurrent.layout cimport (
    GRADIENT_BLOCK, Pass, gradient_at, layer_inputs, record_at, thread_count,
)
from rowband.engine.recurrent.product cimport (
    Packed, Product, multiply, pack, panel_columns, product,
)
from rowband.engine.recurrent.watch cimport is_stopped
from rowband.engine.simd cimport (
    LANES, load, load_first, prefetch_far, splat, store, store_first, vec,
)
from rowband.engine.structs cimport ceil_div, i64


cdef struct Targets:
    # The gradients of one direction of one layer, contiguous. NULL where there is no such weight.
    float* weight_ih
    float* weight_hh
    float* bias_ih
    float* bias_hh
    float* weight_hr


cdef struct Outer:
    Pass* work
    const float* sums  # rows of [unit vector][gate][lane]
    const float* inputs
    i64 input_pitch, columns, gates, size  # the weight has gates * size rows
    float* weight
    float* bias


cdef inline vec _gather_sums(const float* sums, i64 pitch, i64 rows, float* out) noexcept nogil:
    """Copy one vector from each of some rows, and return their total."""
    cdef vec total = splat(0)
    cdef i64 row
    for row in range(rows):
        prefetch_far(sums + row * pitch + LANES)
        store(out + row * LANES, load(sums + row * pitch))
        total = total + load(sums + row * pitch)
    return total


cdef inline void _block(
    const Outer* o, i64 first, i64 last, i64 top, i64 left, float* scratch
) noexcept nogil:
    cdef i64 pitch = o.work.pitch.gradient, vector, unit, weight_row, lanes
    cdef Packed inputs
    cdef Product p
    cdef vec total
    inputs.first, inputs.pitch = 0, GRADIENT_BLOCK * panel_columns() + 16
    inputs.depth = min(o.work.rows - top, GRADIENT_BLOCK)
    inputs.data, inputs.columns = scratch + inputs.pitch, min(o.columns - left, GRADIENT_BLOCK)
    pack(o.inputs + top * o.input_pitch + left, o.input_pitch, 1, inputs)
    for vector in range(first, last):
        unit = vector // o.gates * LANES
        weight_row, lanes = vector % o.gates * o.size + unit, min(o.size - unit, LANES)
        total = _gather_sums(o.sums + top * pitch + vector * LANES, pitch, inputs.depth, scratch)
        if o.bias != NULL and left == 0:
            total = total + load_first(o.bias + weight_row, lanes if top else 0)
            store_first(o.bias + weight_row, total, lanes)
        p = product(scratch, 1, lanes, inputs, o.weight + weight_row * o.columns + left, o.columns)
        p.term_stride = LANES
        if top:
            p.start, p.start_stride = p.out, p.out_stride
        multiply(&p)


cdef inline void _outer_part(void* context, i64 part, bint on_caller) noexcept nogil:
    cdef const Outer* o = <const Outer*>context
    cdef Pass* work = o.work
    cdef i64 vectors = ceil_div(o.size, LANES) * o.gates, parts = thread_count(work), top, left
    for left in range(ceil_div(max(o.columns, 1), GRADIENT_BLOCK)):
        for top in range(ceil_div(work.rows, GRADIENT_BLOCK)):
            if is_stopped(work.watch, on_caller):
                return
            _block(
                o, vectors * part // parts, vectors * (part + 1) // parts,
                top * GRADIENT_BLOCK, left * GRADIENT_BLOCK,
                work.workspace + work.at.blocks + part * work.at.block_floats,
            )


cdef inline void _pause_outer(void* context) noexcept nogil:
    is_stopped((<Outer*>context).work.watch, True)


cdef inline void run_weight_gradients(Pass* work, i64 direction, const Targets* to) noexcept nogil:
    """Of the layer in hand. The batch must have a row."""
    cdef const float* record = record_at(work, direction, 0)
    cdef const float* gradient = gradient_at(work, direction, 0)
    cdef Outer o
    o.work, o.gates, o.size = work, work.net.gates, work.net.hidden
    o.sums, o.weight, o.bias = gradient, to.weight_ih, to.bias_ih
    o.inputs, o.input_pitch = work.reserve + work.layer * work.at.sequence_floats, work.pitch.inputs
    o.columns = layer_inputs(work) if to.weight_ih != NULL else 0
    run_parts(_outer_part, _pause_outer, &o, thread_count(work))

    o.sums, o.weight, o.bias = gradient + work.pitch.gradient_recurrent, to.weight_hh, to.bias_hh
    o.inputs, o.input_pitch = record + work.pitch.record_previous, work.pitch.record
    o.columns = work.net.state
    run_parts(_outer_part, _pause_outer, &o, thread_count(work))

    if to.weight_hr != NULL:
        o.gates, o.size, o.columns = 1, work.net.state, work.net.hidden
        o.sums, o.weight, o.bias = gradient + work.pitch.gradient_state, to.weight_hr, NULL
        o.inputs = record + work.pitch.record_unprojected
        run_parts(_outer_part, _pause_outer, &o, thread_count(work))
