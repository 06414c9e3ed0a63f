# A block of Winograd tiles, and how its planes lie in a thread's scratch memory.
from rowband.engine.kernels.damage cimport Corner, Damage, Tile
from rowband.engine.kernels.parts cimport Side, cut_window
from rowband.engine.kernels.plane_gemm cimport Planes
from rowband.engine.kernels.tolerance cimport Tolerance, tolerance_of
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport (
    CACHE_LINE, ROUNDED, Job, Step, X, Y, Z, ceil_div, i64, round_up, window_taps,
)

cdef enum:
    MOST_BLOCK_TILES = 64


cdef struct Block:
    const Job* job
    Side sides[3]
    Corner* corners  # of each tile's outputs
    Damage* damage  # of each tile
    float* field  # room for the inputs of one pixel
    Planes planes
    Tolerance tolerance
    i64 first_input, first_output, outputs


cdef inline Tile tile_of(const Block* b, i64 tile) noexcept nogil:
    cdef Tile t
    t.sides = &b.sides[0]
    t.job, t.corner, t.first_input = b.job, b.corners[tile], b.first_input
    t.first_output, t.outputs = b.first_output, b.outputs
    return t


cdef inline bint is_one_panel(const Step* step) noexcept nogil:
    return step.channels // step.groups <= step.panel_channels


cdef inline i64 _plane_pitch(const Step* step, i64 channels) noexcept nogil:
    """An odd number of cache lines, so that the planes of a tile fall in different sets."""
    return (ceil_div(step.block_sites * channels, CACHE_LINE // 4) | 1) * 16


cdef inline void _find_idle_parts(Block* b) noexcept nogil:
    cdef Planes* p = &b.planes
    cdef const Side* side
    cdef i64 part, rest
    cdef int axis
    p.parts = b.sides[Y].parts * b.sides[X].parts * b.sides[Z].parts
    p.idle_parts = [0, 0, 0]
    for part in range(p.parts):
        rest = part
        for axis in range(Z, Y - 1, -1):
            side = &b.sides[axis]
            p.idle_parts[axis] |= <size_t>(side.own_taps[rest % side.parts] < side.taps) << part
            rest //= side.parts


cdef inline i64 lay_out_block(const Step* step, char* scratch, Block* b) noexcept nogil:
    """Returns the bytes that it takes."""
    cdef Planes* p = &b.planes
    cdef i64 inputs, spread, end, axis
    for axis in range(3):
        cut_window(&b.sides[axis], step.window[axis], step.tile[axis], step.taps[axis])
    _find_idle_parts(b)
    p.rows, p.slices = b.sides[Y].points, b.sides[Z].points
    p.count = p.rows * b.sides[X].points * p.slices
    p.depth, p.arithmetic = step.input_channels // step.groups, step.arithmetic
    b.tolerance = tolerance_of(step, p.count // p.slices, p.slices, p.parts * p.depth)
    inputs = p.parts * round_up(p.depth, LANES)
    if is_one_panel(step):
        # Each plane of products replaces the plane of inputs before it, which is spent.
        p.product_pitch = p.spread_pitch = _plane_pitch(step, max(inputs, step.panel_channels))
        spread = p.product_pitch
    else:
        p.product_pitch = _plane_pitch(step, step.panel_channels)
        p.spread_pitch, spread = _plane_pitch(step, inputs), p.count * p.product_pitch
    end = spread + p.count * p.spread_pitch
    p.scale_pitch = round_up(step.block_sites, 16) if step.arithmetic == ROUNDED else 0
    if scratch != NULL:
        p.products, p.spread = <float*>scratch, <float*>scratch + spread
        p.scales = p.products + end if p.scale_pitch else NULL
        b.corners = <Corner*>(p.products + end + p.count * p.scale_pitch)
        b.field = <float*>(b.corners + step.block_sites)
    if p.scale_pitch:
        end += LANES * LANES  # that a last vector of tiles may read
    end += p.count * p.scale_pitch + window_taps(step) * p.depth
    return 4 * end + sizeof(Corner) * step.block_sites
