# A recurrent pass as the engine sees it. planner/recurrent/memory.py explains the figures.
from libc.string cimport memcpy, memset

from rowband.engine.kernels.elements cimport Run, convert
from rowband.engine.recurrent.product cimport Packed
from rowband.engine.recurrent.watch cimport READING_EFFORT, Watch, is_stopped, stops_after
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport Array, ceil_div, i64

cdef enum:
    CHUNK_VECTORS = 12
    GRADIENT_BLOCK = 256

cdef enum Cell:
    TANH
    RELU
    IDENTITY
    LSTM
    GRU
    GRU_RESET_BEFORE


cdef struct Sizes:
    Cell cell
    i64 gates, layers, directions, inputs, hidden, state
    i64 units  # vectors of hidden units
    bint projected, reverse
    float clip


cdef struct Split:
    i64 slices, band_rows, teams, band_team, step_team, span_steps


cdef struct Pitches:
    i64 inputs, sums, state, rounded
    i64 record, record_previous, record_unprojected
    i64 gradient, gradient_recurrent, gradient_state


cdef struct Offsets:
    i64 state, next_state, cells, between, band_inputs, band_sums, rounded
    i64 chunks, chunk_floats, team_floats
    i64 sequences, sequence_floats, blocks, block_floats, workspace_floats
    i64 records, reserve_floats, gradient_floats


cdef struct Weights:
    # Of one direction of one layer. The backward pass has the same matrices transposed.
    Packed inputs, recurrent
    Packed second  # the projection, or the candidate's matrix of a reset-before GRU
    const float* input_bias
    const float* recurrent_bias
    const float* second_bias
    const float* peepholes  # [unit vector][i, f, o][lane], or NULL


cdef struct Sequence:
    # A row for each step of each sample. `array` gives steps as rows, and features as pixels.
    Array array
    bint packed  # rows follow one another, step after step, and only the sample stride counts
    i64 first_row  # of those that are packed, the one at which the array starts


cdef struct Cursor:
    # A step, the samples that reach it, and the rows of all steps before it.
    i64 step, active, offset


cdef struct Pass:
    Sizes net
    Split split
    Pitches pitch
    Offsets at
    i64 steps, samples, rows
    const i64* lengths  # falling; NULL if all are `steps`
    const i64* order  # the user's number of each sample; NULL if the same
    float* workspace
    float* reserve  # NULL for inference
    float* gradients
    # States are [layer * directions + direction][user's sample][unit]. A NULL one is zeros.
    const float* first_state
    const float* first_cells
    float* last_state
    float* last_cells
    # The layer in hand.
    i64 layer
    const Weights* weights
    Sequence source, target
    Cursor low, high  # the span in hand: steps [low.step, high.step)
    Watch* watch


cdef struct Slice:
    # One direction of some samples, and the memory of the team that runs it.
    Pass* work
    const Weights* weights
    i64 direction, first, samples, steps
    bint descending
    float* memory


cdef inline void pause_pass(void* context) noexcept nogil:
    is_stopped((<const Pass*>context).watch, True)


cdef inline i64 length_of(const Pass* work, i64 sample) noexcept nogil:
    return work.steps if work.lengths == NULL else work.lengths[sample]


cdef inline void advance(const Pass* work, Cursor* at, bint descending) noexcept nogil:
    if descending:
        at.step -= 1
        while at.active < work.samples and length_of(work, at.active) > at.step:
            at.active += 1
        at.offset -= at.active
    else:
        at.step += 1
        at.offset += at.active
        while at.active > 0 and length_of(work, at.active - 1) <= at.step:
            at.active -= 1


cdef inline void span_all_steps(Pass* work) noexcept nogil:
    work.high.step, work.high.active, work.high.offset = work.steps, 0, work.rows
    work.low.step, work.low.active, work.low.offset = -1, work.samples, -work.samples
    advance(work, &work.low, False)


cdef inline Cursor first_step(const Pass* work, i64 end, bint descending) noexcept nogil:
    """Of a walk over the steps of the span that come before `end`."""
    cdef Cursor at = work.high if descending else work.low
    while descending and at.step >= min(end, work.high.step):
        advance(work, &at, True)
    return at


cdef inline Slice take_slice(Pass* work, i64 job, i64 team, bint backward) noexcept nogil:
    cdef Slice s
    s.work, s.memory = work, work.workspace + team * work.at.team_floats
    s.first, s.direction = job // work.net.directions, job % work.net.directions
    s.samples = ceil_div(work.samples - s.first, work.split.slices)
    s.steps = length_of(work, s.first)
    s.weights = &work.weights[work.layer * work.net.directions + s.direction]
    s.descending = (s.direction == 1 or work.net.reverse) != backward
    return s


cdef inline i64 active_rows(const Slice* s, const Cursor* at) noexcept nogil:
    if s.work.split.slices == 1:
        return at.active
    return ceil_div(max(at.active - s.first, 0), s.work.split.slices)


cdef inline i64 sample_of(const Slice* s, i64 row) noexcept nogil:
    return s.first + row * s.work.split.slices


cdef inline i64 compound_row(const Pass* work, i64 direction, i64 row) noexcept nogil:
    """A row's number among the records, or the gradients, of all layers and directions."""
    return (work.layer * work.net.directions + direction) * work.rows + row


cdef inline float* record_at(const Pass* work, i64 direction, i64 row) noexcept nogil:
    return work.reserve + work.at.records + compound_row(work, direction, row) * work.pitch.record


cdef inline float* gradient_at(const Pass* work, i64 direction, i64 row) noexcept nogil:
    return work.gradients + compound_row(work, direction, row) * work.pitch.gradient


cdef inline char* row_at(
    const Pass* work, const Sequence* rows, const Cursor* at, i64 sample
) noexcept nogil:
    if rows.packed:
        return rows.array.data + (at.offset + sample - rows.first_row) * rows.array.channel_stride
    if work.order != NULL:
        sample = work.order[sample]
    return rows.array.data + at.step * rows.array.row_stride + sample * rows.array.channel_stride


cdef inline void read_row(const Array* array, char* row, float* out, i64 count) noexcept nogil:
    cdef Run run
    if array.plain and array.pixel_stride == 4:
        memcpy(out, row, 4 * count)
        return
    run.elements, run.element_stride = row, array.pixel_stride
    run.floats, run.float_stride, run.count = out, 1, count
    convert(array, False, run)


cdef inline Sequence own_sequence(const Pass* work, float* data) noexcept nogil:
    cdef Sequence rows
    memset(&rows, 0, sizeof(rows))
    rows.packed, rows.array.plain, rows.array.data = True, True, <char*>data
    rows.array.channel_stride, rows.array.pixel_stride = 4 * work.pitch.inputs, 4
    return rows


cdef inline void copy_sequence(
    const Pass* work, const Sequence* source, const Sequence* target, i64 count
) noexcept nogil:
    """On the calling thread, with all steps in the span."""
    cdef Cursor at = work.low
    cdef i64 unwatched = 0, sample
    while at.active:
        for sample in range(at.active):
            read_row(
                &source.array, row_at(work, source, &at, sample),
                <float*>row_at(work, target, &at, sample), count,
            )
            if stops_after(READING_EFFORT * count, &unwatched, work.watch, True):
                return
        advance(work, &at, False)


cdef inline i64 state_offset(const Slice* s, i64 row, i64 size) noexcept nogil:
    cdef const Pass* work = s.work
    cdef i64 sample = sample_of(s, row)
    if work.order != NULL:
        sample = work.order[sample]
    return ((work.layer * work.net.directions + s.direction) * work.samples + sample) * size


cdef inline void load_states(
    const Slice* s, const float* given, float* rows, i64 size
) noexcept nogil:
    cdef i64 row
    memset(rows, 0, 4 * s.samples * s.work.pitch.state)
    if given != NULL:
        for row in range(s.samples):
            memcpy(rows + row * s.work.pitch.state, given + state_offset(s, row, size), 4 * size)


cdef inline void store_states(
    const Slice* s, const float* rows, float* out, i64 size
) noexcept nogil:
    cdef i64 row
    for row in range(s.samples):
        memcpy(out + state_offset(s, row, size), rows + row * s.work.pitch.state, 4 * size)


cdef inline i64 layer_inputs(const Pass* work) noexcept nogil:
    return work.net.directions * work.net.state if work.layer else work.net.inputs


cdef inline i64 state_vectors(const Pass* work) noexcept nogil:
    return ceil_div(work.net.state, LANES)


cdef inline i64 thread_count(const Pass* work) noexcept nogil:
    return max(work.split.teams, work.split.band_team)
