# Winograd convolution of interleaved rows. parts.pxd makes any window a sum of short filters.
#
#   for each block of tiles:
#       transform the inputs into planes, one per point of the tile
#       for each panel of output channels: multiply every plane, and transform the products back
#
# Tiles lie on the step's grid in image coordinates, so a pixel gets the same bits whichever job
# computes it. With dilation d, d tiles interleave in each period of the grid. The outputs that a
# tile would spoil are summed directly: see damage.pxd.
from rowband.engine.kernels.damage cimport Damage
from rowband.engine.kernels.lookahead cimport Lookahead, clear, expect
from rowband.engine.kernels.parts cimport Side, tap_position
from rowband.engine.kernels.plane_gemm cimport hides_fetching, multiply_planes
from rowband.engine.kernels.plane_rounding cimport round_planes
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.shorts cimport balance_of
from rowband.engine.kernels.tile_blocks cimport (
    MOST_BLOCK_TILES, Block, is_one_panel, lay_out_block,
)
from rowband.engine.kernels.tile_inputs cimport spread_block
from rowband.engine.kernels.tile_outputs cimport finish_block, gather_block
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport (
    FLOATS, Job, Step, View, X, Y, ceil_div, i64, input_view, pixel, tile_start,
)


cdef inline i64 winograd_scratch_bytes(const Step* step) noexcept nogil:
    cdef Block b
    return lay_out_block(step, NULL, &b)


cdef inline i64 _tile_count(const Side* side, i64 length) noexcept nogil:
    cdef i64 period = side.outputs * side.spacing
    return length // period * side.spacing + min(side.spacing, length % period)


cdef inline i64 _tile_offset(const Side* side, i64 index) noexcept nogil:
    if side.spacing == 1:
        return index * side.outputs
    return index // side.spacing * side.spacing * side.outputs + index % side.spacing


cdef inline void _expect_rows(
    Lookahead* ahead, const Block* b, bint inputs, i64 first, i64 last
) noexcept nogil:
    """The rows that tiles [first, last) of the job read, or write. Dilated tiles go without."""
    cdef const Job* job = b.job
    cdef const Step* step = job.step
    cdef const View* view = input_view(job, 0) if inputs else job.out
    cdef i64 top = tile_start(&step.axis[Y], job.top), left = tile_start(&step.axis[X], job.left)
    cdef i64 per_row = _tile_count(&b.sides[X], job.right - left), run, y, x, rows, columns, row
    if step.window[Y].dilation != 1 or step.window[X].dilation != 1:
        return
    while first < last:
        run = min(last - first, per_row - first % per_row)
        y, x = top + first // per_row * step.tile[Y], left + first % per_row * step.tile[X]
        rows, columns = step.tile[Y], run * step.tile[X]
        if inputs:
            y, x = tap_position(&b.sides[Y], y, 0), tap_position(&b.sides[X], x, 0)
            rows = (rows - 1) * step.window[Y].stride + step.window[Y].size
            columns = (columns - 1) * step.window[X].stride + step.window[X].size
        for row in range(rows):
            expect(ahead, pixel(view, y + row, x), columns * view.pixel_stride)
        first += run


cdef inline const float* _panel_weights(const Block* b) noexcept nogil:
    cdef const Step* step = b.job.step
    cdef i64 columns = b.first_output * b.planes.count
    if step.arithmetic == FLOATS:
        return step.weights + columns * b.planes.parts * b.planes.depth
    columns *= 1 + b.planes.parts * ceil_div(b.planes.depth, 2)
    return balance_of(step.weights, step.groups, b.planes.depth) + columns


cdef inline void convolve_winograd(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef Block b
    b.job = job
    lay_out_block(step, job.scratch, &b)
    cdef i64 top = tile_start(&step.axis[Y], job.top), left = tile_start(&step.axis[X], job.left)
    cdef i64 per_row = _tile_count(&b.sides[X], job.right - left)
    cdef i64 outputs = step.channels // step.groups
    cdef i64 group_panels = ceil_div(outputs, step.panel_channels)
    cdef Range panels = share(job, step.groups * group_panels, step.by_channels)
    cdef Range tiles = share(
        job, _tile_count(&b.sides[Y], job.bottom - top) * per_row, not step.by_channels
    )
    cdef i64 block_tiles = min(step.block_sites, MOST_BLOCK_TILES)
    cdef i64 blocks = ceil_div(tiles.last - tiles.first, block_tiles), remaining
    cdef i64 row = tiles.first // per_row, column = tiles.first % per_row
    cdef i64 block, tile, panel, group, within, done, first_channel = 0
    cdef Lookahead ahead
    cdef Damage damage[MOST_BLOCK_TILES]
    b.planes.rows_ahead, b.damage = &ahead, damage
    remaining = tiles.last - tiles.first
    for block in range(blocks):
        b.planes.tiles = block_tiles if block < blocks - 2 else remaining // (blocks - block)
        remaining -= b.planes.tiles
        for tile in range(b.planes.tiles):
            b.corners[tile].y = top + _tile_offset(&b.sides[Y], row)
            b.corners[tile].x = left + _tile_offset(&b.sides[X], column)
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
                spread_block(&b)
                if step.arithmetic != FLOATS:
                    round_planes(&b.planes, balance_of(step.weights, group, b.planes.depth))
            b.planes.vectors = ceil_div(b.outputs, LANES)
            b.planes.weights = _panel_weights(&b)
            clear(&ahead)
            if panel == panels.last - 1 and hides_fetching(&b.planes):
                done = tiles.last - remaining
                if is_one_panel(step):
                    _expect_rows(&ahead, &b, False, done - b.planes.tiles, done)
                _expect_rows(&ahead, &b, True, done, min(done + block_tiles, tiles.last))
            multiply_planes(&b.planes)
            gather_block(&b)
            if panel == panels.first:
                first_channel = b.first_output
            if panel == panels.last - 1:
                finish_block(&b, first_channel)
