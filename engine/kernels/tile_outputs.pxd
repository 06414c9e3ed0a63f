# The output transform of a block of Winograd tiles, with their epilogue.
from libc.math cimport INFINITY

from rowband.engine.kernels.activations cimport clip
from rowband.engine.kernels.damage cimport Corner, Damage, Tile
from rowband.engine.kernels.epilogue cimport (
    Bounds, activated, finish_lattice, needs_finish, register_clip,
)
from rowband.engine.kernels.parts cimport Side
from rowband.engine.kernels.ramp cimport is_ramp, ramp, ramp_slopes
from rowband.engine.kernels.repair cimport repair_slice
from rowband.engine.kernels.tile_blocks cimport Block, tile_of
from rowband.engine.kernels.transforms cimport gather, gather_integers, whole_sums
from rowband.engine.simd cimport (
    LANES, add_integers, any_nan, bump, fmadd, from_integers, inlined, load, outlined, rolled,
    splat, store, vec,
)
from rowband.engine.structs cimport (
    INTEGERS, NEAREST, Activation, Box, Job, Step, View, X, Y, Z, ceil_div, i64, input_view,
    line_pitch, round_up, voxel,
)


cdef struct Shape:
    # Constants. A slice's points are a square, or else one row. `exact` products are int32.
    int points, height, size
    bint flat, exact


cdef inline inlined _gather_line(Shape s, int outputs, const vec* line, vec* result) noexcept nogil:
    if s.exact:
        gather_integers(s.points, outputs, line, result)
    else:
        gather(s.points, outputs, line, result)


cdef inline bint _rounds_at_once(const Step* step) noexcept nogil:
    return step.arithmetic == INTEGERS and step.activation.kind == NEAREST and not step.has_residual


cdef inline inlined _gather_slice(
    Shape s, bint whole, bint ramped, const Block* b, i64 tile, i64 k, Bounds bounds, vec* total
) noexcept nogil:
    """Write slice k of a tile's outputs. Their sum before the epilogue goes to `total`.

    A whole tile may be `ramped`: it then gets all of its epilogue here.
    """
    cdef const Job* job = b.job
    cdef int points = s.points, size = s.size, height = s.height
    cdef const float* bias = job.step.bias + b.first_output
    cdef const float* products
    cdef float* rows[6]
    cdef bint row_inside[6]
    cdef bint column_inside[7]
    cdef vec line[8]
    cdef vec result[7]
    cdef vec half[6][8]
    cdef vec low = splat(bounds.low), high = splat(bounds.high), check = splat(0), row_check, shift
    cdef vec slopes = splat(1), nothing = splat(-0.0), factors = splat(1), shifts = splat(0)
    cdef Activation rounding = job.step.activation
    cdef bint rounds = s.exact and _rounds_at_once(job.step)
    cdef float* target
    cdef const View* added = input_view(job, job.step.input_count - 1)
    cdef const float* added_rows[6]
    cdef const float* residual
    cdef i64 adding = job.step.has_residual
    cdef i64 dilation = job.step.window[X].dilation, pitch = line_pitch(job.out) * dilation
    cdef i64 plane = b.planes.product_pitch * b.planes.slices
    cdef i64 width = b.planes.vectors * LANES, c = 0, y
    cdef Corner corner = b.corners[tile]
    cdef i64 z = corner.z + k * b.sides[Z].spacing, i, j
    for i in range(size):
        column_inside[i] = job.first_column <= corner.x + i * dilation < job.last_column
    for i in range(height):
        y = corner.y + i * job.step.window[Y].dilation
        rows[i] = voxel(job.out, y, corner.x, z) + b.first_output
        row_inside[i] = job.top <= y < job.bottom
        added_rows[i] = <const float*>&nothing
        if ramped and adding:
            added_rows[i] = voxel(added, y, corner.x, z) + b.first_output
    cdef i64 added_pitch = adding * line_pitch(added) * dilation
    while c < width:
        products = b.planes.products + k * b.planes.product_pitch + tile * width + c
        for j in range(points if s.flat else 0):
            half[0][j], products = load(products), bump(products, plane)
        i = 0
        while i < points and not s.flat:
            for j in range(points):
                line[j] = load(products)
                products = bump(products, plane)
            _gather_line(s, height, line, result)
            for j in range(height):
                half[j][i] = result[j]
            i = rolled(i + 1)
        shift = load(bias + c)
        if s.exact:
            factors = load(b.planes.weights + c)
            shifts = load(job.step.shifts + b.first_output + c)
        if ramped:
            slopes = ramp_slopes(job.step, b.first_output + c)
        i = 0
        while i < height:
            _gather_line(s, size, half[i], result)
            for j in range(size if s.exact else 0):
                result[j] = add_integers(whole_sums(points, result[j]), shift)
                result[j] = fmadd(from_integers(result[j]), factors, shifts)
            row_check, target, residual = result[0], rows[i] + c, added_rows[i] + adding * c
            for j in range(size):
                if j > 0:
                    row_check = row_check + result[j]
                if not s.exact:
                    result[j] = result[j] + shift
                if ramped:
                    store(target, ramp(result[j] + load(residual), slopes, low, high))
                    residual = bump(residual, added_pitch)
                elif whole or row_inside[i] and column_inside[j]:
                    store(
                        target, activated(NEAREST, &rounding, result[j], slopes) if rounds
                        else clip(result[j], low, high),
                    )
                target = bump(target, pitch)
            check = check + row_check
            i = 1 if s.flat else rolled(i + 1)
        c += LANES
    total[0] = splat(0) if s.exact else check


cdef inline i64 _slices_inside(const Block* b, i64 tile) noexcept nogil:
    cdef const Side* side = &b.sides[Z]
    if side.outputs == 1:
        return 1
    return min(side.outputs, ceil_div(b.job.out.length - b.corners[tile].z, side.spacing))


cdef inline void _finish_slice(const Block* b, i64 tile, i64 k, i64 first_channel) noexcept nogil:
    """Its outputs within the job, up to the last channel of the panel."""
    cdef const Job* job = b.job
    cdef i64 row_step = b.sides[Y].spacing, column_step = b.sides[X].spacing
    cdef Corner corner = b.corners[tile]
    cdef i64 left = corner.x + round_up(max(job.first_column - corner.x, 0), column_step)
    cdef i64 right = min(job.last_column, corner.x + job.step.tile[X] * column_step)
    cdef Box box
    box.top = corner.y + round_up(max(job.top - corner.y, 0), row_step)
    box.bottom = min(job.bottom, corner.y + job.step.tile[Y] * row_step)
    box.left = left * job.out.length + corner.z + k * b.sides[Z].spacing
    box.right = max(box.left, right * job.out.length)
    box.first_channel, box.last_channel = first_channel, b.first_output + b.outputs
    finish_lattice(job, &box, row_step, column_step * job.out.length)


cdef inline inlined _write_slice(
    Shape s, bint whole, const Block* b, i64 tile, i64 k
) noexcept nogil:
    cdef const Step* step = b.job.step
    cdef const Damage* damage = &b.damage[tile]
    cdef bint ramped = needs_finish(step) and is_ramp(step), overflowed = False
    cdef bint spoilt = damage.is_spoilt and damage.outputs[k] != 0
    cdef Bounds bounds
    cdef vec total
    cdef Tile t
    if whole and ramped and not spoilt:
        bounds.low, bounds.high = step.activation.low, step.activation.high
        _gather_slice(s, True, True, b, tile, k, bounds, &total)
        if not any_nan(total - total):
            return
    bounds = register_clip(step)
    while not (damage.is_spoilt and damage.is_total):
        if spoilt:
            bounds.low, bounds.high = -INFINITY, INFINITY
        if whole:
            _gather_slice(s, True, False, b, tile, k, bounds, &total)
        else:
            _gather_slice(s, False, False, b, tile, k, bounds, &total)
        overflowed = any_nan(total - total)
        if spoilt or not overflowed:
            break
        # The clip may have hidden an infinity: write the slice again without it.
        spoilt = True
    if spoilt:
        t = tile_of(b, tile)
        repair_slice(&t, damage, k, overflowed, b.field)
    if (spoilt or ramped) and is_ramp(step):
        _finish_slice(b, tile, k, b.first_output)


cdef inline inlined _gather_tiles(
    int points, int height, int size, bint exact, const Block* b
) noexcept nogil:
    cdef const Job* job = b.job
    cdef Shape s
    s.points, s.height, s.size, s.flat, s.exact = points, height, size, height == 1, exact
    cdef i64 last_y = job.bottom - (height - 1) * b.sides[Y].spacing
    cdef i64 last_x = job.last_column - (size - 1) * b.sides[X].spacing, tile, k
    cdef Corner corner
    cdef bint whole
    for tile in range(b.planes.tiles):
        corner = b.corners[tile]
        whole = job.top <= corner.y < last_y and job.first_column <= corner.x < last_x
        for k in range(_slices_inside(b, tile)):
            _write_slice(s, whole, b, tile, k)


cdef inline void finish_block(const Block* b, i64 first_channel) noexcept nogil:
    """Any activation but a ramp waits for all the panels, since it is slow on short runs."""
    cdef i64 tile, k
    for tile in range(0 if is_ramp(b.job.step) or _rounds_at_once(b.job.step) else b.planes.tiles):
        for k in range(_slices_inside(b, tile)):
            _finish_slice(b, tile, k, first_channel)


cdef inline outlined _gather_odd(const Block* b) noexcept nogil:
    """Tiles of 3 and of 5 taps."""
    cdef i64 points = b.sides[X].points, size = b.sides[X].outputs
    if points == 4:
        _gather_tiles(4, 2, 2, False, b)
    elif points == 6 and size == 4:
        _gather_tiles(6, 4, 4, False, b)
    elif points == 6:
        _gather_tiles(6, 2, 2, False, b)
    elif size == 6:
        _gather_tiles(8, 6, 6, False, b)
    else:
        _gather_tiles(8, 4, 4, False, b)


cdef inline outlined _gather_exact(const Block* b) noexcept nogil:
    cdef i64 size = b.sides[X].outputs
    if size == 2:
        _gather_tiles(4, 2, 2, True, b)
    elif size == 3:
        _gather_tiles(4, 3, 3, True, b)
    elif size == 4:
        _gather_tiles(6, 4, 4, True, b)
    else:
        _gather_tiles(6, 5, 5, True, b)


cdef inline outlined _gather_even(const Block* b) noexcept nogil:
    """Tiles of 2 and of 4 taps."""
    cdef i64 points = b.sides[X].points
    if points == 4:
        _gather_tiles(4, 3, 3, False, b)
    elif points == 6:
        _gather_tiles(6, 5, 5, False, b)
    else:
        _gather_tiles(8, 5, 5, False, b)


cdef inline outlined _gather_flat(const Block* b) noexcept nogil:
    cdef i64 size = b.sides[X].outputs
    if size == 4:
        _gather_tiles(8, 1, 4, False, b)
    elif size == 5:
        _gather_tiles(8, 1, 5, False, b)
    elif size == 6:
        _gather_tiles(8, 1, 6, False, b)
    else:
        _gather_tiles(8, 1, 7, False, b)


cdef inline outlined _gather_oblong(const Block* b) noexcept nogil:
    """Of 3 taps down, and 2 across."""
    _gather_tiles(6, 4, 5, False, b)


cdef inline void gather_block(const Block* b) noexcept nogil:
    if b.sides[Y].points == 1:
        _gather_flat(b)
    elif b.job.step.arithmetic == INTEGERS:
        _gather_exact(b)
    elif b.sides[Y].taps != b.sides[X].taps:
        _gather_oblong(b)
    elif b.sides[X].taps % 2:
        _gather_odd(b)
    else:
        _gather_even(b)
