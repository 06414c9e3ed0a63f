# Which rows and columns of each image a piece needs, and where each band puts them.
#
# Demand flows backwards from the stores through each operand's Reach, rounded out to whole tiles.
# Bands lie on a lattice in the stage's coordinates that a piece only clips, so the bounds that
# planner/bands.py derives from the same arithmetic hold for any rectangle.
from libc.stdint cimport INT64_MAX, INT64_MIN
from libc.string cimport memmove, memset

from rowband.engine.structs cimport (
    Array, Axis, Buffer, Operand, Reach, Span, Step, View, X, Y, Z, element_at, floor_div,
    has_flat_rows, i64, tile_end, tile_start,
)


cdef struct Stage:
    Step* steps
    i64 step_count
    i64 extent[2]
    i64 piece[2]
    i64 band_rows  # 0: each piece is one band
    i64 teams, team_size  # teams take pieces, each in its own memory; its threads share each step
    i64 offset, team_bytes  # in the workspace
    i64 zeros_offset, zeros_bytes, scratch_offset, scratch_bytes  # in a team's memory


cdef inline i64 _first_read(const Reach* reach, i64 start) noexcept nogil:
    return floor_div(start * reach.num + reach.low, reach.den)


cdef inline i64 _end_read(const Reach* reach, i64 end) noexcept nogil:
    return floor_div((end - 1) * reach.num + reach.high, reach.den) + 1


cdef inline i64 _store_position(const Axis* axis, i64 position) noexcept nogil:
    return floor_div(position * axis.share_num, axis.share_den)


cdef inline void find_spans(
    const Stage* stage, View* views, int axis, i64 start, i64 end
) noexcept nogil:
    """Along one axis, what each step computes for [start, end) of the stage."""
    cdef const Step* step
    cdef const Axis* along
    cdef const Operand* operand
    cdef Span* span
    cdef Span* source
    cdef i64 index, i
    for index in range(stage.step_count):
        views[index].span[axis].low, views[index].span[axis].high = INT64_MAX, INT64_MIN
    for index in range(stage.step_count - 1, -1, -1):
        step, span = &stage.steps[index], &views[index].span[axis]
        along = &step.axis[axis]
        if step.is_store:
            span.low, span.high = _store_position(along, start), _store_position(along, end)
        if span.low >= span.high:
            span.low = span.high = 0
        span.start, span.end = max(span.low, 0), min(span.high, along.extent)
        if span.start >= span.end:
            span.start = span.end = 0
            continue
        if not views[index].in_place:
            span.start = max(tile_start(along, span.start), 0)
            span.end = min(tile_end(along, span.end), along.extent)
            span.low, span.high = min(span.low, span.start), max(span.high, span.end)
        for i in range(step.input_count):
            operand = &step.inputs[i]
            source = &views[operand.step].span[axis]
            source.low = min(
                source.low, _first_read(&operand.reach[axis], tile_start(along, span.start))
            )
            source.high = max(
                source.high, _end_read(&operand.reach[axis], tile_end(along, span.end))
            )


cdef inline bint set_goals(const Stage* stage, View* views, i64 band_end) noexcept nogil:
    """How far each step gets in the band that ends at this row of the stage, and which of its rows
    later bands still read. Returns whether any step has begun by then."""
    cdef const Step* step
    cdef const Operand* operand
    cdef View* view
    cdef View* source
    cdef i64 index, i, reached
    cdef bint begun = False
    for index in range(stage.step_count):
        views[index].goal, views[index].keep = INT64_MIN, INT64_MAX
    for index in range(stage.step_count - 1, -1, -1):
        step, view = &stage.steps[index], &views[index]
        if stage.band_rows == 0:
            view.goal = view.span[Y].end
            continue
        if step.is_store:
            reached = _store_position(&step.axis[Y], band_end)
        else:
            reached = tile_end(&step.axis[Y], view.goal)
        view.goal = min(max(reached, view.span[Y].start), view.span[Y].end)
        begun = begun or view.goal > view.span[Y].start
        for i in range(step.input_count):
            operand = &step.inputs[i]
            source = &views[operand.step]
            source.goal = max(source.goal, _end_read(&operand.reach[Y], reached))
            if view.goal < view.span[Y].end:
                source.keep = min(
                    source.keep, _first_read(
                        &operand.reach[Y], tile_start(&step.axis[Y], view.goal)
                    )
                )
    return begun


cdef inline bint fits_in_place(const Step* step, const Array* array, i64 lanes) noexcept nogil:
    """Whether a step's rows can be the array's own. Kernels write interleaved rows in vectors."""
    if array.stopped != NULL or not has_flat_rows(array, step.axis[Z].extent):
        return False
    if step.planar:
        # Lines a multiple of 1 KiB apart crowd a few cache sets, which a copy avoids.
        if step.is_load and array.row_stride % 1024 == 0:
            return False
        return array.plain and array.pixel_stride == 4
    cdef bint whole_vectors = array.padded or step.channels % lanes == 0
    return array.plain and array.channel_stride == 4 and (whole_vectors or step.is_load)


cdef inline bint withdraw_overlaps(const Stage* stage, View* views) noexcept nogil:
    """A step whose other readers need more than the piece's store cannot work in the array, where
    the rest is another piece's. Returns whether any could not, which changes the spans."""
    cdef View* made
    cdef const Span* stored
    cdef i64 index
    cdef int axis
    cdef bint found = False
    for index in range(stage.step_count):
        for axis in range(2 * stage.steps[index].is_store):
            made, stored = &views[stage.steps[index].inputs[0].step], &views[index].span[axis]
            if made.in_place and not stage.steps[stage.steps[index].inputs[0].step].is_load:
                if made.span[axis].start != stored.start or made.span[axis].end != stored.end:
                    made.in_place, found = False, True
    return found


cdef inline bint open_view(
    const Stage* stage, const Step* step, View* view, char* memory, const Array* array
) noexcept nogil:
    """Start a piece. Returns False if its columns exceed the plan's bound."""
    view.rows = <float**>(memory + step.buffer.table_offset)
    view.zeros = <float*>(memory + stage.zeros_offset)
    view.first_row = view.done = view.span[Y].start
    view.row_count = view.ring_slot = 0
    view.length = step.axis[Z].extent
    view.left = view.span[X].low * view.length
    view.pixel_stride, view.channel_stride = step.buffer.pixel_stride, step.buffer.channel_stride
    if view.in_place:
        view.pixel_stride, view.channel_stride = array.pixel_stride // 4, array.channel_stride // 4
    return step.is_store or view.span[X].high - view.span[X].low <= step.buffer.columns


cdef inline bint place_rows(
    const Step* step, View* view, char* memory, const Array* array, i64 image, i64 parts
) noexcept nogil:
    """Give rows [done, goal) their memory. Returns False if they exceed the plan's bounds.

    A row that a later band reads is written straight into the step's ring, so none is ever copied.
    Each thread's rows go to its own part of the slot, whose lines are then already in its cache.
    """
    cdef const Buffer* buffer = &step.buffer
    cdef i64 first_carried = min(max(view.keep, view.done), view.goal), y, place
    cdef i64 count = view.goal - view.done, spare = buffer.slot_rows - (first_carried - view.done)
    cdef float* row
    if first_carried - view.done > buffer.band_rows:
        return False
    if view.row_count + view.goal - first_carried > buffer.ring_rows and not view.in_place:
        return False
    for y in range(view.done, view.goal):
        if view.in_place:
            row = <float*>element_at(array, image, 0, y, view.left)
        elif y < first_carried:
            place = y - view.done
            if parts > 1 and not step.by_channels:
                place += spare * ((2 * place + 1) * parts // (2 * count)) // parts
            row = <float*>(memory + buffer.band_offset) + place * buffer.row_stride
        else:
            row = <float*>(memory + buffer.ring_offset) + view.ring_slot * buffer.row_stride
            view.ring_slot = view.ring_slot + 1 if view.ring_slot + 1 < buffer.ring_rows else 0
        view.rows[view.row_count] = row
        view.row_count += 1
    return True


cdef inline void drop_rows(View* view) noexcept nogil:
    """End a band: forget the rows that no later band reads."""
    cdef i64 dropped = min(max(min(view.keep, view.done) - view.first_row, 0), view.row_count)
    view.first_row += dropped
    view.row_count -= dropped
    if view.row_count:
        memmove(view.rows, view.rows + dropped, view.row_count * sizeof(float*))


cdef inline void _zero_columns(
    const Step* step, const View* view, float* row, i64 left, i64 right
) noexcept nogil:
    cdef i64 c, x
    if left >= right:
        return
    left, right = left * view.length, right * view.length
    row += (left - view.left) * view.pixel_stride
    if step.planar:
        for x in range(right - left):
            for c in range(step.channels):
                row[c * view.channel_stride + x] = 0
    else:
        memset(row, 0, (right - left) * view.pixel_stride * sizeof(float))


cdef inline void zero_margins(
    const Step* step, const View* view, i64 top, i64 bottom
) noexcept nogil:
    cdef const Span* span = &view.span[X]
    cdef i64 y
    for y in range(top - view.first_row, bottom - view.first_row):
        _zero_columns(step, view, view.rows[y], span.low, min(span.high, 0))
        _zero_columns(step, view, view.rows[y], max(span.low, step.axis[X].extent), span.high)
