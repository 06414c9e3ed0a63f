# The forward pass: for each band of steps the input product, then step by step the recurrent
# product and the gates, a chunk of units at a time while its sums are in the first-level cache.
#
# A one-way stack takes a span of steps through all its layers before the next span, so that only
# a span lies between layers. A layer's state waits in `last_state` meanwhile.
from libc.string cimport memcpy

from rowband.engine._pool cimport run_parts
from rowband.engine.atomics cimport atomic_get
from rowband.engine.recurrent cimport cells, layout
from rowband.engine.recurrent.layout cimport (
    CHUNK_VECTORS, Cell, Cursor, Pass, Sequence, Slice, active_rows, advance, copy_sequence,
    first_step, layer_inputs, length_of, load_states, own_sequence, pause_pass, read_row,
    record_at, row_at, sample_of, span_all_steps, state_offset, state_vectors, store_states,
    take_slice,
)
from rowband.engine.recurrent.product cimport Packed, Product, product, some_vectors, vector_at
from rowband.engine.recurrent.rounded cimport multiply_either, round_rows
from rowband.engine.recurrent.watch cimport (
    MOST_EFFORT, effort_of, is_stopped, multiply_watched, stops_after,
)
from rowband.engine.simd cimport (
    LANES, inlined, load, load_first, outlined, splat, store, store_first, vec,
)
from rowband.engine.structs cimport ceil_div, i64


cdef struct Forward:
    Slice s
    Cursor at
    i64 rows  # of the band, and then of the step
    i64 taken  # steps so far, in this span
    i64 steps  # of the slice, in this span
    bint second_phase
    bint from_zeros  # the state before the first of those steps
    bint on_caller  # whether the slice's team is
    bint long_steps  # a step is too long to wait for
    const float* sums  # of the inputs, from the step's first row
    float* state
    float* next_state
    const float* rounded  # the rows of the product in hand, if its matrix is in 16-bit integers


cdef inline void _round_for(
    Forward* f, const Packed* matrix, const float* rows, i64 stride
) noexcept nogil:
    cdef float* target = f.s.memory + f.s.work.at.rounded
    f.rounded = NULL if matrix.rounded == NULL else target
    if f.rounded != NULL:
        round_rows(matrix, rows, stride, f.rows, target, f.s.work.pitch.rounded)


cdef inline void _multiply_inputs(void* context, i64 part, bint on_caller) noexcept nogil:
    cdef const Forward* f = <const Forward*>context
    cdef const Pass* work = f.s.work
    cdef i64 gates = work.net.gates, row, vector, unit
    cdef i64 first = work.net.units * part // work.split.band_team * gates
    cdef i64 last = work.net.units * (part + 1) // work.split.band_team * gates
    cdef const float* inputs = f.s.memory + work.at.band_inputs
    cdef const float* bias = f.s.weights.input_bias
    cdef float* sums = f.s.memory + work.at.band_sums
    cdef Product p
    if f.s.weights.inputs.data != NULL:
        p = product(
            inputs, work.pitch.inputs, f.rows, some_vectors(f.s.weights.inputs, first, last),
            sums + first * LANES, work.pitch.sums,
        )
        p.start = bias + first * LANES
        p.rounded_rows, p.rounded_pitch = f.rounded, work.pitch.rounded
        multiply_watched(&p, work.watch, f.on_caller and on_caller)
        return
    for row in range(f.rows):
        for vector in range(first, last):
            unit = vector // gates * LANES
            store(
                sums + row * work.pitch.sums + vector * LANES,
                load(bias + vector * LANES) + load_first(
                    inputs + row * work.pitch.inputs + unit, min(work.net.hidden - unit, LANES)
                ),
            )


cdef inline float* _output_at(const Forward* f, i64 row) noexcept nogil:
    cdef const Pass* work = f.s.work
    cdef char* start = row_at(work, &work.target, &f.at, sample_of(&f.s, row))
    return <float*>start + f.s.direction * work.net.state


cdef inline inlined _gates_of(
    Cell cell, const Forward* f, const float* chunk, i64 first, i64 last
) noexcept nogil:
    cdef const Pass* work = f.s.work
    cdef const float* peepholes = f.s.weights.peepholes
    cdef float* memories = f.s.memory + work.at.cells
    cdef float* between = f.s.memory + work.at.between
    cdef float* out = between if work.net.projected else f.next_state
    cdef float* record = NULL
    cdef float* saved = NULL
    cdef float* y
    cdef const float* x
    cdef const float* r
    cdef vec limit = splat(work.net.clip), h, n
    cdef i64 row, unit, at, gates = work.net.gates, hidden = work.net.hidden
    cdef bint is_output = f.second_phase or f.s.weights.second.data == NULL
    for row in range(f.rows):
        y = _output_at(f, row)
        x = f.sums + row * work.pitch.sums + first * gates * LANES
        r = chunk + row * CHUNK_VECTORS * LANES
        if work.reserve != NULL:
            record = record_at(work, f.s.direction, f.at.offset + sample_of(&f.s, row))
        for unit in range(first, last):
            at = row * work.pitch.state + unit * LANES
            if record != NULL:
                saved = record + unit * cells.saved_vectors(cell) * LANES
            if cell == layout.LSTM:
                h = cells.lstm_cell(
                    x, r, limit, peepholes + 3 * unit * LANES if peepholes != NULL else NULL,
                    memories + at, saved,
                )
            elif cell == layout.GRU:
                h = cells.gru_cell(x, r, limit, load(f.state + at), saved)
            elif cell != layout.GRU_RESET_BEFORE:
                h = cells.plain_cell(cell, x, r, limit, saved)
            elif f.second_phase:
                n = load(x + 2 * LANES) + load(r)
                h = cells.gru_blend(n, load(memories + at), load(f.state + at), limit, &n)
                r -= 2 * LANES
            else:
                h = load(f.state + at)
                store(between + at, cells.gru_gate(x, r, 0, limit) * h)
                store(memories + at, cells.gru_gate(x, r, 1, limit))
                r -= LANES
            store(out + at, h)
            if is_output:
                store_first(y + unit * LANES, h, min(hidden - unit * LANES, LANES))
            x += gates * LANES
            r += gates * LANES


cdef inline outlined _gates(
    const Forward* f, const float* chunk, i64 first, i64 last
) noexcept nogil:
    cdef Cell cell = f.s.work.net.cell
    if cell == layout.LSTM:
        _gates_of(layout.LSTM, f, chunk, first, last)
    elif cell == layout.GRU:
        _gates_of(layout.GRU, f, chunk, first, last)
    elif cell == layout.TANH:
        _gates_of(layout.TANH, f, chunk, first, last)
    else:
        _gates_of(cell, f, chunk, first, last)


cdef inline void _step_units(
    const Forward* f, i64 part, i64 first, i64 last, bint on_caller
) noexcept nogil:
    cdef const Pass* work = f.s.work
    cdef float* chunk = f.s.memory + work.at.chunks + part * work.at.chunk_floats
    cdef Packed matrix = f.s.weights.second if f.second_phase else f.s.weights.recurrent
    cdef const float* bias = (
        f.s.weights.second_bias if f.second_phase else f.s.weights.recurrent_bias
    )
    cdef const float* left = f.s.memory + work.at.between if f.second_phase else f.state
    cdef i64 gates = matrix.columns // (work.net.units * LANES)
    cdef i64 size = 4 if gates == 3 else 8 // gates, chunks = ceil_div(last - first, size)
    cdef i64 turn, start, end, heading = -1 if f.taken & 1 else 1
    cdef Product p
    if f.taken == 0 and f.from_zeros:
        matrix.depth = 0
    # Back and forth, so that a step starts on the weights that the last one left in the cache.
    for turn in range(chunks):
        start = first + (turn if heading > 0 else chunks - 1 - turn) * size
        end = min(start + size, last)
        p = product(
            left, work.pitch.state, f.rows, some_vectors(matrix, start * gates, end * gates),
            chunk, CHUNK_VECTORS * LANES,
        )
        p.start = bias + start * gates * LANES
        p.rounded_rows, p.rounded_pitch = f.rounded, work.pitch.rounded
        if turn + 1 < chunks:
            p.next_right = vector_at(&matrix, (start + heading * size) * gates)
        multiply_either(&p)
        _gates(f, chunk, start, end)
        if f.long_steps and is_stopped(work.watch, on_caller):
            return


cdef inline void _publish(const Forward* f, i64 first, i64 last) noexcept nogil:
    """Copy some vectors of a projected state to the output, and of the old state to the reserve."""
    cdef const Pass* work = f.s.work
    cdef i64 start = first * LANES, count = min(last * LANES, work.net.state) - start
    cdef i64 row, sample, at
    for row in range(f.rows if count > 0 else 0):
        sample, at = sample_of(&f.s, row), row * work.pitch.state + start
        if work.net.projected:
            memcpy(_output_at(f, row) + start, f.next_state + at, 4 * count)
        if work.reserve != NULL:
            memcpy(
                record_at(work, f.s.direction, f.at.offset + sample)
                + work.pitch.record_previous + start,
                f.state + at, 4 * count,
            )


cdef inline void _step_part(void* context, i64 part, bint on_caller) noexcept nogil:
    cdef const Forward* f = <const Forward*>context
    cdef const Pass* work = f.s.work
    cdef bint projecting = f.second_phase and work.net.projected
    cdef i64 count = state_vectors(work) if projecting else work.net.units, row
    cdef i64 first = count * part // work.split.step_team
    cdef i64 last = count * (part + 1) // work.split.step_team
    cdef const float* between = f.s.memory + work.at.between
    cdef Product p
    if projecting:
        p = product(
            between, work.pitch.state, f.rows, some_vectors(f.s.weights.second, first, last),
            f.next_state + first * LANES, work.pitch.state,
        )
        p.rounded_rows, p.rounded_pitch = f.rounded, work.pitch.rounded
        multiply_watched(&p, work.watch, f.on_caller and on_caller)
    else:
        _step_units(f, part, first, last, f.on_caller and on_caller)
    if f.second_phase or f.s.weights.second.data == NULL:
        _publish(f, first, last)
    elif work.reserve != NULL:
        for row in range(f.rows):
            memcpy(
                record_at(work, f.s.direction, f.at.offset + sample_of(&f.s, row))
                + work.pitch.record_unprojected + first * LANES,
                between + row * work.pitch.state + first * LANES, 4 * (last - first) * LANES,
            )


cdef inline i64 _gather_band(Forward* f) noexcept nogil:
    """Copy the inputs of as many steps as fit a band, and return their number."""
    cdef const Pass* work = f.s.work
    cdef Cursor at = f.at
    cdef i64 steps = 0, rows, row
    f.rows = 0
    while f.taken + steps < f.steps:
        rows = active_rows(&f.s, &at)
        if f.rows + rows > work.split.band_rows:
            break
        for row in range(rows):
            read_row(
                &work.source.array, row_at(work, &work.source, &at, sample_of(&f.s, row)),
                f.s.memory + work.at.band_inputs + (f.rows + row) * work.pitch.inputs,
                layer_inputs(work),
            )
        f.rows += rows
        steps += 1
        advance(work, &at, f.s.descending)
    return steps


cdef inline void _run_slice(Slice s, bint on_caller) noexcept nogil:
    cdef Pass* work = s.work
    cdef Forward f
    cdef i64 row, turns, _step, unwatched = 0
    cdef i64 effort = effort_of(s.samples, &s.weights.recurrent)
    cdef bint resumed = work.high.step < s.steps if s.descending else work.low.step > 0
    cdef const float* first_state = work.first_state
    cdef const float* first_cells = work.first_cells
    if resumed:
        first_state, first_cells = work.last_state, work.last_cells
    f.s, f.taken, f.steps = s, 0, min(s.steps, work.high.step) - work.low.step
    # A slice with no steps at all still has its state to pass on, in the span that starts at 0.
    if f.steps <= 0 and work.low.step > 0:
        return
    f.from_zeros, f.on_caller, f.long_steps = first_state == NULL, on_caller, effort > MOST_EFFORT
    f.state, f.next_state = s.memory + work.at.state, s.memory + work.at.next_state
    # The two buffers swap at each step. A sample that joins late finds its state in either.
    load_states(&s, first_state, f.state, work.net.state)
    load_states(&s, first_state, f.next_state, work.net.state)
    if work.net.cell == layout.LSTM:
        load_states(&s, first_cells, s.memory + work.at.cells, work.net.hidden)
    f.at = first_step(work, s.steps, s.descending)
    while f.taken < f.steps:
        turns = _gather_band(&f)
        _round_for(&f, &s.weights.inputs, s.memory + work.at.band_inputs, work.pitch.inputs)
        run_parts(_multiply_inputs, NULL, &f, work.split.band_team)
        f.sums = s.memory + work.at.band_sums
        for _step in range(turns):
            f.rows, f.second_phase = active_rows(&s, &f.at), False
            _round_for(&f, &s.weights.recurrent, f.state, work.pitch.state)
            run_parts(_step_part, NULL, &f, work.split.step_team)
            if s.weights.second.data != NULL:
                f.second_phase = True
                _round_for(&f, &s.weights.second, s.memory + work.at.between, work.pitch.state)
                run_parts(_step_part, NULL, &f, work.split.step_team)
            f.sums += f.rows * work.pitch.sums
            f.state, f.next_state = f.next_state, f.state
            f.taken += 1
            advance(work, &f.at, s.descending)
            if stops_after(effort, &unwatched, work.watch, on_caller):
                return
        if is_stopped(work.watch, on_caller):
            return
    for row in range(s.samples):
        turns = f.steps
        if not s.descending:
            turns = min(turns, max(length_of(work, sample_of(&s, row)) - work.low.step, 0))
        memcpy(
            work.last_state + state_offset(&s, row, work.net.state),
            s.memory + row * work.pitch.state
            + (work.at.next_state if turns & 1 else work.at.state),
            4 * work.net.state,
        )
    if work.net.cell == layout.LSTM:
        store_states(&s, s.memory + work.at.cells, work.last_cells, work.net.hidden)


cdef inline void _drive_team(void* context, i64 team, bint on_caller) noexcept nogil:
    cdef Pass* work = <Pass*>context
    cdef i64 job = team
    while job < work.split.slices * work.net.directions and not atomic_get(&work.watch.stopped):
        _run_slice(take_slice(work, job, team, False), on_caller)
        job += work.split.teams


cdef inline void _run_span(Pass* work, const Sequence* x, const Sequence* y) noexcept nogil:
    cdef i64 layer, floats = work.at.sequence_floats
    work.target = x[0]
    for layer in range(work.net.layers):
        work.layer, work.source = layer, work.target
        if layer == work.net.layers - 1:
            work.target = y[0]
        elif work.reserve != NULL:
            work.target = own_sequence(work, work.reserve + (layer + 1) * floats)
        else:
            work.target = own_sequence(
                work, work.workspace + work.at.sequences + layer % 2 * floats
            )
            work.target.first_row = work.low.offset
        run_parts(_drive_team, pause_pass, work, work.split.teams)


cdef inline void run_forward(Pass* work, Sequence x, Sequence y) noexcept nogil:
    cdef Sequence given = x
    cdef i64 remaining = work.steps, steps, _step
    cdef bint descending = work.net.reverse
    cdef Cursor* behind = &work.high if descending else &work.low
    cdef Cursor* ahead = &work.low if descending else &work.high
    span_all_steps(work)
    if work.reserve != NULL:
        x = own_sequence(work, work.reserve)
        copy_sequence(work, &given, &x, work.net.inputs)
    if work.split.span_steps == 0:
        _run_span(work, &x, &y)
        return
    while remaining and not atomic_get(&work.watch.stopped):
        steps = min(remaining, work.split.span_steps)
        ahead[0] = behind[0]
        for _step in range(steps):
            advance(work, ahead, descending)
        _run_span(work, &x, &y)
        behind[0] = ahead[0]
        remaining -= steps
