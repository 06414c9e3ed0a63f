# Winograd convolution of interleaved rows. parts.pxd makes any window a sum of short filters.
#
#   for each block of tiles:
#       transform the inputs into planes, one per point of the tile
#       for each panel of output channels: multiply every plane, and transform the products back
#
# A volume's tile is a stack of slices along Z, which slices.pxd transforms as they are multiplied.
#
# Tiles lie on the step's grid in image coordinates, so a pixel gets the same bits whichever job
# computes it. With dilation d, d tiles interleave in each period of the grid. The outputs that a
# tile would spoil are summed directly: see damage.pxd.
from rowband.engine.kernels.damage cimport Corner, Damage
from rowband.engine.kernels.lookahead cimport Lookahead, clear, expect
from rowband.engine.kernels.parts cimport Side, tap_position
from rowband.engine.kernels.plane_gemm cimport Planes, hides_fetching, multiply_planes
from rowband.engine.kernels.plane_rounding cimport round_planes
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.shorts cimport balance_of
from rowband.engine.kernels.slices cimport gather_slices, spread_slices
from rowband.engine.kernels.tile_blocks cimport (
    MOST_BLOCK_TILES, Block, is_one_panel, lay_out_block,
)
from rowband.engine.kernels.tile_inputs cimport spread_block
from rowband.engine.kernels.tile_outputs cimport finish_block, gather_block
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport (
    FLOATS, ROUNDED, Job, Step, View, X, Y, Z, ceil_div, i64, input_view, pixel, tile_start,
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


cdef struct Grid:
    # The tiles of a job, numbered with Z as the innermost axis.
    i64 start[3]
    i64 count[3]


cdef inline Grid _grid_of(const Block* b) noexcept nogil:
    cdef const Job* job = b.job
    cdef Grid g
    g.start[Y], g.start[Z] = tile_start(&job.step.axis[Y], job.top), 0
    g.start[X] = tile_start(&job.step.axis[X], job.first_column)
    g.count[Y] = _tile_count(&b.sides[Y], job.bottom - g.start[Y])
    g.count[X] = _tile_count(&b.sides[X], job.last_column - g.start[X])
    g.count[Z] = _tile_count(&b.sides[Z], job.out.length)
    return g


cdef inline void _find_place(const Grid* g, i64 tile, i64* place) noexcept nogil:
    cdef i64 line = tile // g.count[Z]
    place[Y], place[X], place[Z] = line // g.count[X], line % g.count[X], tile % g.count[Z]


cdef inline Corner _next_corner(const Block* b, const Grid* g, i64* place) noexcept nogil:
    cdef Corner corner = Corner(
        g.start[Y] + _tile_offset(&b.sides[Y], place[Y]),
        g.start[X] + _tile_offset(&b.sides[X], place[X]), _tile_offset(&b.sides[Z], place[Z]),
    )
    place[Z] += 1
    if place[Z] == g.count[Z]:
        place[X], place[Z] = place[X] + 1, 0
    if place[X] == g.count[X]:
        place[Y], place[X] = place[Y] + 1, 0
    return corner


cdef inline void _expect_rows(
    Lookahead* ahead, const Block* b, const Grid* g, bint inputs, i64 first, i64 last
) noexcept nogil:
    """The rows that tiles [first, last) of the job read, or write. Dilated tiles go without."""
    cdef const Step* step = b.job.step
    cdef const View* view = input_view(b.job, 0) if inputs else b.job.out
    cdef int along = step.last_axis, middle = X + Z - along, axis
    cdef i64 place[3]
    cdef i64 start[3]
    cdef i64 size[3]
    cdef i64 run, row, line
    if step.window[Y].dilation * step.window[X].dilation * step.window[Z].dilation != 1:
        return
    while first < last:
        _find_place(g, first, place)
        run = min(last - first, g.count[along] - place[along])
        for axis in range(3):
            start[axis] = g.start[axis] + place[axis] * step.tile[axis]
            size[axis] = step.tile[axis] * (run if axis == along else 1)
            if inputs:
                start[axis] = tap_position(&b.sides[axis], start[axis], 0)
                size[axis] = (size[axis] - 1) * step.window[axis].stride + step.window[axis].size
        for row in range(start[Y], start[Y] + size[Y]):
            for line in range(start[middle], start[middle] + size[middle]):
                expect(
                    ahead, pixel(view, row, line * view.length + start[along]),
                    size[along] * view.pixel_stride,
                )
        first += run


cdef inline const float* _panel_weights(const Block* b) noexcept nogil:
    cdef const Step* step = b.job.step
    cdef i64 columns = b.first_output * b.planes.count
    if step.arithmetic == FLOATS:
        return step.weights + columns * b.planes.parts * b.planes.depth
    columns *= 1 + b.planes.parts * ceil_div(b.planes.depth, 2)
    return balance_of(step.weights, step.groups, b.planes.depth) + columns


cdef inline void _multiply(Block* b, bint is_new, i64 group) noexcept nogil:
    """A volume's planes go a run of slices at a time, which then stays in the first-level cache.
    Those of `new` inputs still lack their transform along Z, and their rounding."""
    cdef Planes* p = &b.planes
    p.last = 0
    while p.last < p.count:
        p.first, p.last = p.last, p.count if p.slices == 1 else p.last + p.slices
        if is_new and p.slices > 1:
            spread_slices(p)
        if is_new and p.arithmetic == ROUNDED:
            round_planes(p, balance_of(b.job.step.weights, group, p.depth))
        multiply_planes(p)
        if p.slices > 1:
            gather_slices(p, b.sides[Z].outputs)


cdef inline void convolve_winograd(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef Block b
    b.job = job
    lay_out_block(step, job.scratch, &b)
    cdef Grid grid = _grid_of(&b)
    cdef i64 outputs = step.channels // step.groups
    cdef i64 group_panels = ceil_div(outputs, step.panel_channels)
    cdef Range panels = share(job, step.groups * group_panels, step.by_channels)
    cdef Range tiles = share(
        job, grid.count[Y] * grid.count[X] * grid.count[Z], not step.by_channels
    )
    cdef i64 block_tiles = min(step.block_sites, MOST_BLOCK_TILES)
    cdef i64 blocks = ceil_div(tiles.last - tiles.first, block_tiles), remaining
    cdef i64 block, tile, panel, group, within, done, first_channel = 0
    cdef i64 place[3]
    cdef bint is_new
    cdef Lookahead ahead
    cdef Damage damage[MOST_BLOCK_TILES]
    b.planes.rows_ahead, b.damage = &ahead, damage
    remaining = tiles.last - tiles.first
    _find_place(&grid, tiles.first, place)
    for block in range(blocks):
        b.planes.tiles = block_tiles if block < blocks - 2 else remaining // (blocks - block)
        remaining -= b.planes.tiles
        for tile in range(b.planes.tiles):
            b.corners[tile] = _next_corner(&b, &grid, place)
        for panel in range(panels.first, panels.last):
            group = panel // group_panels
            within = panel % group_panels * step.panel_channels
            b.first_output = group * outputs + within
            b.outputs = min(step.panel_channels, outputs - within)
            is_new = within == 0 or panel == panels.first
            if is_new:
                b.first_input = group * b.planes.depth
                spread_block(&b)
            b.planes.vectors = ceil_div(b.outputs, LANES)
            b.planes.weights = _panel_weights(&b)
            clear(&ahead)
            if panel == panels.last - 1 and hides_fetching(&b.planes):
                done = tiles.last - remaining
                if is_one_panel(step):
                    _expect_rows(&ahead, &b, &grid, False, done - b.planes.tiles, done)
                _expect_rows(&ahead, &b, &grid, True, done, min(done + block_tiles, tiles.last))
            _multiply(&b, is_new, group)
            gather_block(&b)
            if panel == panels.first:
                first_channel = b.first_output
            if panel == panels.last - 1:
                finish_block(&b, first_channel)
