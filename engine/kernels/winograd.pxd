# Winograd convolution of interleaved rows, for square kernels at stride 1.
#
#   for each block of tiles:
#       transform the inputs into planes, one per point of the tile
#       for each panel of output channels: multiply every plane, and transform the products back
#
# Tiles lie on the step's grid in image coordinates, so a pixel gets the same bits whichever job
# computes it. With dilation d, d tiles interleave in each period of the grid. Inputs that are NaN
# or huge are kept out of the transforms: see repair.pxd.
from libc.math cimport INFINITY

from rowband.engine.kernels.activations cimport clip
from rowband.engine.kernels.epilogue cimport Bounds, finish_lattice, needs_finish, register_clip
from rowband.engine.kernels.lookahead cimport Lookahead, clear, expect
from rowband.engine.kernels.plane_gemm cimport Planes, hides_fetching, multiply_planes
from rowband.engine.kernels.ramp cimport is_ramp, ramp, ramp_slopes
from rowband.engine.kernels.repair cimport (
    Corner, Damage, Tile, find_damage, may_hold_outlier, needs_transform, repair_tile,
    without_outliers,
)
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.transforms cimport gather, spread
from rowband.engine.simd cimport (
    LANES, any_nan, bump, fmadd, inlined, load, outlined, rolled, splat, store, vec,
)
from rowband.engine.structs cimport (
    CACHE_LINE, Box, Job, Step, View, X, Y, ceil_div, i64, input_view, pixel, round_up, tile_start,
)

cdef enum:
    MOST_BLOCK_TILES = 64


cdef struct Block:
    const Job* job
    Corner* corners  # of each tile's outputs
    Damage* damage  # of each tile
    float* field  # room for the inputs of one pixel
    Planes planes
    i64 first_input, first_output, outputs


cdef inline i64 _points(const Step* step) noexcept nogil:
    return step.tile + step.window[Y].size - 1


cdef inline bint _one_panel(const Step* step) noexcept nogil:
    return step.channels // step.groups <= step.panel_channels


cdef inline i64 _plane_pitch(const Step* step, i64 channels) noexcept nogil:
    """An odd number of cache lines, so that the planes of a tile fall in different sets."""
    return (ceil_div(step.block_sites * round_up(channels, LANES), CACHE_LINE // 4) | 1) * 16


cdef inline i64 _plane_floats(const Step* step) noexcept nogil:
    cdef i64 planes = _points(step) * _points(step), inputs = step.input_channels // step.groups
    if _one_panel(step):
        return (planes + 1) * _plane_pitch(step, max(inputs, step.panel_channels))
    return planes * (_plane_pitch(step, inputs) + _plane_pitch(step, step.panel_channels))


cdef inline i64 winograd_scratch_bytes(const Step* step) noexcept nogil:
    cdef i64 field = step.window[Y].size * step.window[X].size * step.input_channels // step.groups
    return 4 * (_plane_floats(step) + field) + 16 * step.block_sites


cdef inline Tile _tile(const Block* b, i64 tile) noexcept nogil:
    cdef Tile t
    t.job, t.corner, t.first_input = b.job, b.corners[tile], b.first_input
    t.first_output, t.outputs = b.first_output, b.outputs
    return t


cdef inline inlined _spread_tile(
    int points, bint cleaning, const Block* b, i64 tile, vec* sum_of_squares
) noexcept nogil:
    cdef const Step* step = b.job.step
    cdef const View* source = input_view(b.job, 0)
    cdef const float* rows[8]
    cdef vec line[8]
    cdef vec result[8]
    cdef vec half[8][8]
    cdef vec squares = splat(0), row_squares
    cdef i64 pitch = source.pixel_stride * step.window[X].dilation, plane = b.planes.spread_pitch
    cdef i64 tiles = b.planes.tiles, depth = b.planes.depth, c = 0
    cdef const float* start
    cdef float* target
    cdef i64 i, j
    for i in range(points):
        rows[i] = b.first_input + pixel(
            source,
            b.corners[tile].y - step.window[Y].before + i * step.window[Y].dilation,
            b.corners[tile].x - step.window[X].before,
        )
    while c < depth:
        i = 0
        while i < points:
            start = rows[i] + c
            for j in range(points):
                line[j] = without_outliers(load(start)) if cleaning else load(start)
                start = bump(start, pitch)
            row_squares = line[0] * line[0]
            for j in range(1, points):
                row_squares = fmadd(line[j], line[j], row_squares)
            squares = squares + row_squares
            spread(points, line, result)
            for j in range(points):
                half[j][i] = result[j]
            i = rolled(i + 1)
        target = <float*>b.planes.spread + c * tiles + tile * LANES
        i = 0
        while i < points:
            spread(points, half[i], result)
            for j in range(points):
                store(target, result[j])
                target = bump(target, plane)
            i = rolled(i + 1)
        c += LANES
    sum_of_squares[0] = squares


cdef inline outlined _clean_tile(const Block* b, i64 tile) noexcept nogil:
    """Transform a tile again without its outliers, if it has any and an output needs that."""
    cdef Tile t = _tile(b, tile)
    cdef Damage* damage = &b.damage[tile]
    cdef i64 points = _points(b.job.step)
    cdef vec unused
    find_damage(&t, damage)
    if not (damage.lost or damage.skewed) or not needs_transform(b.job.step, damage):
        return
    if points == 4:
        _spread_tile(4, True, b, tile, &unused)
    elif points == 6:
        _spread_tile(6, True, b, tile, &unused)
    else:
        _spread_tile(8, True, b, tile, &unused)


cdef inline inlined _spread_tiles(int points, const Block* b) noexcept nogil:
    cdef vec sum_of_squares
    cdef i64 tile
    for tile in range(b.planes.tiles):
        _spread_tile(points, False, b, tile, &sum_of_squares)
        b.damage[tile].lost = b.damage[tile].skewed = 0
        if may_hold_outlier(sum_of_squares):
            _clean_tile(b, tile)


cdef inline outlined _spread_block(const Block* b) noexcept nogil:
    cdef i64 points = _points(b.job.step)
    if points == 4:
        _spread_tiles(4, b)
    elif points == 6:
        _spread_tiles(6, b)
    else:
        _spread_tiles(8, b)


cdef inline inlined _gather_tile(
    int points, int size, bint whole, bint ramped, const Block* b, i64 tile, Bounds bounds,
    vec* total,
) noexcept nogil:
    """Write one tile's outputs. Their sum before the epilogue goes to `total`.

    A whole tile may be `ramped`: it then gets all of its epilogue here.
    """
    cdef const Job* job = b.job
    cdef const float* bias = job.step.bias + b.first_output
    cdef const float* products
    cdef float* rows[6]
    cdef bint row_inside[6]
    cdef bint column_inside[6]
    cdef vec line[8]
    cdef vec result[6]
    cdef vec half[6][8]
    cdef vec low = splat(bounds.low), high = splat(bounds.high), check = splat(0), row_check, shift
    cdef vec slopes = splat(1), nothing = splat(-0.0)
    cdef float* target
    cdef const View* added = input_view(job, job.step.input_count - 1)
    cdef const float* added_rows[6]
    cdef const float* residual
    cdef i64 adding = job.step.has_residual
    cdef i64 dilation = job.step.window[X].dilation, pitch = job.out.pixel_stride * dilation
    cdef i64 plane = b.planes.product_pitch, width = b.planes.vectors * LANES, c = 0, y
    cdef Corner corner = b.corners[tile]
    cdef i64 i, j
    for i in range(size):
        y = corner.y + i * job.step.window[Y].dilation
        rows[i] = pixel(job.out, y, corner.x) + b.first_output
        row_inside[i] = job.top <= y < job.bottom
        column_inside[i] = job.left <= corner.x + i * dilation < job.right
        added_rows[i] = <const float*>&nothing
        if ramped and adding:
            added_rows[i] = pixel(added, y, corner.x) + b.first_output
    cdef i64 added_pitch = adding * added.pixel_stride * dilation
    while c < width:
        products = b.planes.products + tile * width + c
        i = 0
        while i < points:
            for j in range(points):
                line[j] = load(products)
                products = bump(products, plane)
            gather(points, size, line, result)
            for j in range(size):
                half[j][i] = result[j]
            i = rolled(i + 1)
        shift = load(bias + c)
        if ramped:
            slopes = ramp_slopes(job.step, b.first_output + c)
        i = 0
        while i < size:
            gather(points, size, half[i], result)
            row_check, target, residual = result[0], rows[i] + c, added_rows[i] + adding * c
            for j in range(size):
                if j > 0:
                    row_check = row_check + result[j]
                if ramped:
                    store(target, ramp(result[j] + shift + load(residual), slopes, low, high))
                    residual = bump(residual, added_pitch)
                elif whole or row_inside[i] and column_inside[j]:
                    store(target, clip(result[j] + shift, low, high))
                target = bump(target, pitch)
            check = check + row_check
            i = rolled(i + 1)
        c += LANES
    total[0] = check


cdef inline Box _tile_box(const Block* b, i64 tile) noexcept nogil:
    """The tile's outputs within the job, from the first of them."""
    cdef const Job* job = b.job
    cdef i64 row_step = job.step.window[Y].dilation, column_step = job.step.window[X].dilation
    cdef Corner corner = b.corners[tile]
    cdef Box box
    box.top = corner.y + round_up(max(job.top - corner.y, 0), row_step)
    box.left = corner.x + round_up(max(job.left - corner.x, 0), column_step)
    box.bottom = min(job.bottom, corner.y + job.step.tile * row_step)
    box.right = max(box.left, min(job.right, corner.x + job.step.tile * column_step))
    box.first_channel, box.last_channel = b.first_output, b.first_output + b.outputs
    return box


cdef inline inlined _gather_tiles(int points, int size, const Block* b) noexcept nogil:
    cdef const Job* job = b.job
    cdef i64 row_step = job.step.window[Y].dilation, column_step = job.step.window[X].dilation
    cdef i64 last_y = job.bottom - (size - 1) * row_step
    cdef i64 last_x = job.right - (size - 1) * column_step
    cdef bint ramped = needs_finish(job.step) and is_ramp(job.step)
    cdef Bounds bounds
    cdef Corner corner
    cdef Box box
    cdef vec total
    cdef Tile t
    cdef bint whole, spoilt, overflowed
    cdef i64 tile
    for tile in range(b.planes.tiles):
        corner = b.corners[tile]
        whole = job.top <= corner.y < last_y and job.left <= corner.x < last_x
        spoilt = b.damage[tile].lost or b.damage[tile].skewed
        if whole and ramped and not spoilt:
            bounds.low, bounds.high = job.step.activation.low, job.step.activation.high
            _gather_tile(points, size, True, True, b, tile, bounds, &total)
            if not any_nan(total - total):
                continue
        bounds, overflowed = register_clip(job.step), False
        while not spoilt or needs_transform(job.step, &b.damage[tile]):
            if spoilt:
                bounds.low, bounds.high = -INFINITY, INFINITY
            if whole:
                _gather_tile(points, size, True, False, b, tile, bounds, &total)
            else:
                _gather_tile(points, size, False, False, b, tile, bounds, &total)
            overflowed = any_nan(total - total)
            if spoilt or not overflowed:
                break
            # The clip may have hidden an infinity: write the tile again without it.
            spoilt = True
        if spoilt:
            t = _tile(b, tile)
            repair_tile(&t, &b.damage[tile], overflowed, b.field)
        if spoilt or needs_finish(job.step):
            box = _tile_box(b, tile)
            finish_lattice(job, &box, row_step, column_step)


cdef inline outlined _gather_block(const Block* b) noexcept nogil:
    cdef i64 points = _points(b.job.step), size = b.job.step.tile
    if points == 4:
        _gather_tiles(4, 2, b)
    elif points == 6 and size == 4:
        _gather_tiles(6, 4, b)
    elif points == 6:
        _gather_tiles(6, 2, b)
    elif size == 6:
        _gather_tiles(8, 6, b)
    else:
        _gather_tiles(8, 4, b)


cdef inline i64 _tile_count(const Step* step, int axis, i64 origin, i64 end) noexcept nogil:
    cdef i64 period = step.axis[axis].period, dilation = step.window[axis].dilation
    return (end - origin) // period * dilation + min(dilation, (end - origin) % period)


cdef inline i64 _tile_offset(const Step* step, int axis, i64 index) noexcept nogil:
    cdef i64 dilation = step.window[axis].dilation
    if dilation == 1:
        return index * step.tile
    return index // dilation * step.axis[axis].period + index % dilation


cdef inline void _expect_rows(
    Lookahead* ahead, const Job* job, bint inputs, i64 first, i64 last
) noexcept nogil:
    """The rows that tiles [first, last) of the job read, or write. Dilated tiles go without."""
    cdef const Step* step = job.step
    cdef const View* view = input_view(job, 0) if inputs else job.out
    cdef i64 top = tile_start(&step.axis[Y], job.top), left = tile_start(&step.axis[X], job.left)
    cdef i64 per_row = _tile_count(step, X, left, job.right), halo = 0, run, y, x, row
    if step.window[Y].dilation != 1 or step.window[X].dilation != 1:
        return
    if inputs:
        top, left = top - step.window[Y].before, left - step.window[X].before
        halo = step.window[Y].size - 1
    while first < last:
        run = min(last - first, per_row - first % per_row)
        y, x = top + first // per_row * step.tile, left + first % per_row * step.tile
        for row in range(step.tile + halo):
            expect(ahead, pixel(view, y + row, x), (run * step.tile + halo) * view.pixel_stride)
        first += run


cdef inline void _lay_out_planes(const Job* job, Block* b) noexcept nogil:
    cdef const Step* step = job.step
    cdef Planes* p = &b.planes
    p.count = _points(step) * _points(step)
    p.depth = step.input_channels // step.groups
    p.products = <float*>job.scratch
    if _one_panel(step):
        # Each plane of products replaces the plane of inputs before it, which is spent.
        p.product_pitch = p.spread_pitch = _plane_pitch(step, max(p.depth, step.panel_channels))
        p.spread = p.products + p.product_pitch
    else:
        p.product_pitch = _plane_pitch(step, step.panel_channels)
        p.spread_pitch = _plane_pitch(step, p.depth)
        p.spread = p.products + p.count * p.product_pitch
    b.job = job
    b.corners = <Corner*>(p.products + _plane_floats(step))
    b.field = <float*>(b.corners + step.block_sites)


cdef inline void convolve_winograd(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef i64 top = tile_start(&step.axis[Y], job.top), left = tile_start(&step.axis[X], job.left)
    cdef i64 per_row = _tile_count(step, X, left, job.right)
    cdef i64 outputs = step.channels // step.groups
    cdef i64 group_panels = ceil_div(outputs, step.panel_channels)
    cdef Range panels = share(job, step.groups * group_panels, step.by_channels)
    cdef Range tiles = share(
        job, _tile_count(step, Y, top, job.bottom) * per_row, not step.by_channels
    )
    cdef i64 block_tiles = min(step.block_sites, MOST_BLOCK_TILES)
    cdef i64 blocks = ceil_div(tiles.last - tiles.first, block_tiles), remaining
    cdef i64 row = tiles.first // per_row, column = tiles.first % per_row
    cdef i64 block, tile, panel, group, within, done
    cdef Block b
    cdef Lookahead ahead
    cdef Damage damage[MOST_BLOCK_TILES]
    _lay_out_planes(job, &b)
    b.planes.rows_ahead, b.damage = &ahead, damage
    remaining = tiles.last - tiles.first
    for block in range(blocks):
        b.planes.tiles = block_tiles if block < blocks - 2 else remaining // (blocks - block)
        remaining -= b.planes.tiles
        for tile in range(b.planes.tiles):
            b.corners[tile].y = top + _tile_offset(step, Y, row)
            b.corners[tile].x = left + _tile_offset(step, X, column)
            column += 1
            if column == per_row:
                row, column = row + 1, 0
        for panel in range(panels.first, panels.last):
            group = panel // group_panels
            within = panel % group_panels * step.panel_channels
            b.first_output = group * outputs + within
            b.outputs = min(step.panel_channels, outputs - within)
            if within == 0 or panel == panels.first:
                b.first_input = group * b.planes.depth
                _spread_block(&b)
            b.planes.vectors = ceil_div(b.outputs, LANES)
            b.planes.weights = step.weights + b.first_output * b.planes.depth * b.planes.count
            clear(&ahead)
            if panel == panels.last - 1 and hides_fetching(&b.planes):
                done = tiles.last - remaining
                if _one_panel(step):
                    _expect_rows(&ahead, job, False, done - b.planes.tiles, done)
                _expect_rows(&ahead, job, True, done, min(done + block_tiles, tiles.last))
            multiply_planes(&b.planes)
            _gather_block(&b)
