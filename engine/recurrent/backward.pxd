# The backward pass through the data: step by step the gradients of the gate sums, which stay in the
# reserve, and from them the gradient of each layer's input as one product.
from libc.string cimport memset

from rowband.engine._pool cimport run_parts
from rowband.engine.recurrent cimport cells, layout
from rowband.engine.recurrent.layout cimport (
    Cell, Cursor, Pass, Sequence, Slice, active_rows, advance, copy_sequence, first_step,
    gradient_at, layer_inputs, load_states, own_sequence, pause_pass, record_at, row_at, sample_of,
    span_all_steps, state_vectors, store_states, take_slice, thread_count,
)
from rowband.engine.recurrent.product cimport Packed, Product, product, some_vectors
from rowband.engine.recurrent.watch cimport effort_of, is_stopped, multiply_watched, stops_after
from rowband.engine.simd cimport LANES, load, load_first, splat, store, store_first, vec
from rowband.engine.structs cimport ceil_div, i64

cdef enum:
    BLOCK_ROWS = 96


cdef struct Backward:
    Slice s
    Cursor at, last  # this step, and the one just done
    i64 rows, last_rows
    bint second_phase
    bint on_caller  # whether the slice's team is


cdef inline void _differentiate_gates(const Backward* b, i64 first, i64 last) noexcept nogil:
    cdef const Pass* work = b.s.work
    cdef Cell cell = work.net.cell
    cdef float* dh = b.s.memory + (work.at.between if work.net.projected else work.at.state)
    cdef const float* record
    cdef const float* saved
    cdef float* dx
    cdef vec incoming, passed
    cdef i64 row, unit, at, lanes, packed_row
    for row in range(b.rows):
        packed_row = b.at.offset + sample_of(&b.s, row)
        record = record_at(work, b.s.direction, packed_row)
        for unit in range(first, last):
            at, lanes = row * work.pitch.state + unit * LANES, min(
                work.net.hidden - unit * LANES, LANES
            )
            saved = record + unit * cells.saved_vectors(cell) * LANES
            dx = gradient_at(work, b.s.direction, packed_row) + unit * work.net.gates * LANES
            incoming = load_first(dh + at, lanes)
            if cell == layout.LSTM:
                cells.lstm_gradient(saved, lanes, incoming, b.s.memory + work.at.cells + at, dx)
            elif cell == layout.GRU:
                passed = cells.gru_gradient(
                    saved, lanes, incoming,
                    load_first(record + work.pitch.record_previous + unit * LANES, lanes),
                    dx, dx + work.pitch.gradient_recurrent,
                )
                store(dh + at, passed)
            else:
                cells.plain_gradient(cell, saved, lanes, incoming, dx)


cdef inline void _update_state(
    const Backward* b, i64 first, i64 last, bint on_caller
) noexcept nogil:
    """Some vectors of dh: what the last step's gates hand back, plus this step's dy."""
    cdef const Pass* work = b.s.work
    cdef float* dh = b.s.memory + work.at.state
    cdef const float* dy
    cdef float* kept
    cdef vec total
    cdef i64 row, sample, column, vector
    cdef Product p = product(
        gradient_at(work, b.s.direction, b.last.offset + b.s.first) + work.pitch.gradient_recurrent,
        work.split.slices * work.pitch.gradient, b.last_rows,
        some_vectors(b.s.weights.recurrent, first, last), dh + first * LANES, work.pitch.state,
    )
    if work.net.cell == layout.GRU:
        p.start, p.start_stride = p.out, p.out_stride
    multiply_watched(&p, work.watch, on_caller)
    for row in range(b.rows):
        sample = sample_of(&b.s, row)
        dy = <float*>row_at(work, &work.source, &b.at, sample) + b.s.direction * work.net.state
        kept = gradient_at(work, b.s.direction, b.at.offset + sample) + work.pitch.gradient_state
        for vector in range(first, last):
            column = vector * LANES
            total = load(dh + column) + load_first(dy + column, min(work.net.state - column, LANES))
            store(dh + column, total)
            if work.net.projected:
                store(kept + column, total)
        dh += work.pitch.state


cdef inline void _step_back(void* context, i64 part, bint on_caller) noexcept nogil:
    cdef const Backward* b = <const Backward*>context
    cdef const Pass* work = b.s.work
    cdef i64 count = work.net.units if b.second_phase else state_vectors(work)
    cdef i64 first = count * part // work.split.step_team
    cdef i64 last = count * (part + 1) // work.split.step_team
    cdef Product p
    if b.second_phase:
        p = product(
            b.s.memory + work.at.state, work.pitch.state, b.rows,
            some_vectors(b.s.weights.second, first, last),
            b.s.memory + work.at.between + first * LANES, work.pitch.state,
        )
        multiply_watched(&p, work.watch, b.on_caller and on_caller)
    else:
        _update_state(b, first, last, b.on_caller and on_caller)
    if b.second_phase or not work.net.projected:
        _differentiate_gates(b, first, last)


cdef inline void _run_slice_back(Slice s, bint on_caller) noexcept nogil:
    cdef Pass* work = s.work
    cdef Backward b
    cdef i64 effort = effort_of(s.samples, &s.weights.recurrent), unwatched = 0, taken
    b.s, b.last_rows, b.on_caller = s, 0, on_caller
    load_states(&s, work.first_state, s.memory + work.at.state, work.net.state)
    load_states(&s, work.first_cells, s.memory + work.at.cells, work.net.hidden)
    b.at = b.last = first_step(work, s.steps, s.descending)
    # A last turn with no rows of its own gives the gradient of the initial state.
    for taken in range(s.steps + 1):
        b.rows, b.second_phase = active_rows(&s, &b.at) if taken < s.steps else 0, False
        run_parts(_step_back, NULL, &b, work.split.step_team)
        if work.net.projected:
            b.second_phase = True
            run_parts(_step_back, NULL, &b, work.split.step_team)
        b.last, b.last_rows = b.at, b.rows
        advance(work, &b.at, s.descending)
        if stops_after(effort, &unwatched, work.watch, on_caller):
            return
    store_states(&s, s.memory + work.at.state, work.last_state, work.net.state)
    if work.net.cell == layout.LSTM:
        store_states(&s, s.memory + work.at.cells, work.last_cells, work.net.hidden)


cdef inline void _drive_team_back(void* context, i64 team, bint on_caller) noexcept nogil:
    cdef Pass* work = <Pass*>context
    cdef i64 job = team
    while job < work.split.slices * work.net.directions and not is_stopped(work.watch, on_caller):
        _run_slice_back(take_slice(work, job, team, True), on_caller)
        job += work.split.teams


cdef inline void _add_gates(const Pass* work, const float* sums, float* dx) noexcept nogil:
    """A skipped input went to every gate."""
    cdef i64 unit, gate, lanes
    cdef vec total
    for unit in range(work.net.units):
        lanes = min(work.net.hidden - unit * LANES, LANES)
        total = splat(0)
        for gate in range(work.net.gates):
            total = total + load(sums + (unit * work.net.gates + gate) * LANES)
        store_first(dx + unit * LANES, load_first(dx + unit * LANES, lanes) + total, lanes)


cdef inline void _differentiate_input(void* context, i64 part, bint on_caller) noexcept nogil:
    """Threads share out the rows or, when those are one block, the columns."""
    cdef Pass* work = <Pass*>context
    cdef const layout.Weights* weights = &work.weights[work.layer * work.net.directions]
    cdef i64 parts = thread_count(work), pitch = work.pitch.inputs, direction, row, rows
    cdef i64 top = 0, bottom = work.rows, first = 0, last = ceil_div(layer_inputs(work), LANES)
    cdef float* dx
    cdef Packed matrix
    cdef Product p
    if work.rows > BLOCK_ROWS or weights.inputs.data == NULL:
        top, bottom = work.rows * part // parts, work.rows * (part + 1) // parts
    else:
        first, last = last * part // parts, last * (part + 1) // parts
    while top < bottom and not is_stopped(work.watch, on_caller):
        rows = ceil_div(bottom - top, ceil_div(bottom - top, BLOCK_ROWS))
        dx = <float*>work.target.array.data + top * pitch + first * LANES
        for direction in range(work.net.directions):
            if weights.inputs.data == NULL:
                if direction == 0:
                    memset(dx, 0, 4 * rows * pitch)
                for row in range(rows):
                    _add_gates(work, gradient_at(work, direction, top + row), dx + row * pitch)
                continue
            matrix = some_vectors(weights[direction].inputs, first, last)
            p = product(
                gradient_at(work, direction, top), work.pitch.gradient, rows, matrix, dx, pitch
            )
            if direction:
                p.start, p.start_stride = dx, pitch
            multiply_watched(&p, work.watch, on_caller)
        top += rows


cdef inline void run_backward(Pass* work, Sequence dy, Sequence dx) noexcept nogil:
    cdef float* sequences = work.workspace + work.at.sequences
    cdef i64 layer
    span_all_steps(work)
    work.source = own_sequence(work, sequences)
    work.target = own_sequence(work, sequences + work.at.sequence_floats)
    copy_sequence(work, &dy, &work.source, work.net.directions * work.net.state)
    for layer in range(work.net.layers - 1, -1, -1):
        work.layer = layer
        run_parts(_drive_team_back, pause_pass, work, work.split.teams)
        run_parts(_differentiate_input, pause_pass, work, thread_count(work))
        work.source, work.target = work.target, work.source
    copy_sequence(work, &work.source, &dx, work.net.inputs)
