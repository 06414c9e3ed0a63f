# The tables through which the direct kernels reach a block of sites: where each reads, writes and
# finds its residual. A job's sites are numbered in reading order.
from libc.math cimport INFINITY
from libc.string cimport memset

from rowband.engine.kernels.epilogue cimport finish_lattice, needs_finish, register_clip
from rowband.engine.kernels.ramp cimport is_ramp
from rowband.engine.kernels.site_tiles cimport MOST_SITES, SiteBlock
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport (
    CACHE_LINE, CLIP, Box, Job, Step, View, Window, X, Y, Z, ceil_div, i64, input_view, kernel_rows,
    pixel, round_up, window_start,
)

cdef enum:
    # An activation is slow on short runs. It waits for this many channels, and this many values.
    FINISHED_CHANNELS = 96
    FINISHED_VALUES = 32768


cdef struct Sites:
    i64 pixels, per_row, pitch
    const float** sources  # [kernel row][site]
    float** targets
    const float** residuals  # NULL unless the tiles add them
    i64* widths
    float* partial
    char* rest  # of the scratch


cdef inline bint _tiles_finish(const Step* step) noexcept nogil:
    return not step.planar and is_ramp(step)


cdef inline bint finishes_later(const Step* step) noexcept nogil:
    return needs_finish(step) and not _tiles_finish(step)


cdef inline bint is_due(i64 channels, i64 sites) noexcept nogil:
    """Whether so much of a block has waited long enough for `finish_sites`."""
    return channels >= FINISHED_CHANNELS and channels * sites >= FINISHED_VALUES


cdef inline i64 _partial_floats(const Step* step) noexcept nogil:
    cdef i64 per_site = step.panel_channels * (LANES if step.planar else step.fold)
    return round_up((step.block_sites + MOST_SITES) * per_site, CACHE_LINE // 4)


cdef inline i64 sites_bytes(const Step* step) noexcept nogil:
    cdef i64 pointers = (kernel_rows(step) + 3) * (step.block_sites + MOST_SITES)
    return 4 * _partial_floats(step) + round_up(8 * pointers, CACHE_LINE)


cdef inline Sites lay_out_sites(const Job* job, SiteBlock* b) noexcept nogil:
    """Also gives the block what holds for the whole job."""
    cdef const Step* step = job.step
    cdef Sites s
    s.pixels = LANES if step.planar else 1
    s.per_row = ceil_div(job.right - job.left, s.pixels)
    s.pitch = step.block_sites + MOST_SITES
    s.partial, s.rest = <float*>job.scratch, job.scratch + sites_bytes(step)
    s.targets = <float**>(s.partial + _partial_floats(step))
    s.widths = <i64*>(s.targets + s.pitch)
    s.sources = <const float**>(s.widths + 2 * s.pitch)
    s.residuals = NULL
    if step.has_residual and _tiles_finish(step):
        s.residuals = s.sources - s.pitch
    b.pitch, b.partial, b.targets, b.widths = s.pitch, s.partial, s.targets, s.widths
    memset(b.zeros, 0, sizeof(b.zeros))
    b.channel_stride, b.in_fours = job.out.channel_stride, False
    b.bounds, b.residuals, b.leaky = register_clip(step), s.residuals, NULL
    if _tiles_finish(step):
        b.bounds.low, b.bounds.high = step.activation.low, step.activation.high
        if step.activation.kind != CLIP:
            b.leaky = step
    b.has_low, b.has_high = b.bounds.low != -INFINITY, b.bounds.high != INFINITY
    return s


cdef inline i64 next_block(const Step* step, i64 remaining) noexcept nogil:
    """How many sites it has. The last two are even, so that neither is short."""
    if remaining <= step.block_sites:
        return remaining
    return step.block_sites if remaining > 2 * step.block_sites else remaining // 2


cdef inline bint _walks_lines(const Job* job) noexcept nogil:
    """Unless its pixels are those of its input, when a row of lines is as good as one run."""
    cdef const Window* across = &job.step.window[X]
    cdef const Window* along = &job.step.window[Z]
    if job.step.last_axis == X:
        return False
    if across.before or along.before or input_view(job, 0).length != job.out.length:
        return True
    return across.size * across.stride != 1 or along.size * along.stride != 1


cdef inline void _point_along_line(
    const Job* job, const float** sources, i64 pitch, i64 y, i64 x, i64 run
) noexcept nogil:
    cdef const Window* windows = &job.step.window[0]
    cdef const View* source = input_view(job, 0)
    cdef i64 first = window_start(&windows[X], x // job.out.length) * source.length
    cdef i64 top = window_start(&windows[Y], y), front = window_start(&windows[Z], x % job.out.length)
    cdef i64 stride = windows[Z].stride, length = source.length, floats = source.pixel_stride
    cdef i64 row, tap, i, z
    cdef const float* zeros = source.zeros
    cdef const float* line
    for row in range(windows[Y].size):
        line = pixel(source, top + row * windows[Y].dilation, first)
        for tap in range(windows[Z].size):
            z = front + tap * windows[Z].dilation
            for i in range(run):
                sources[i] = line + z * floats if <size_t>z < <size_t>length else zeros
                z += stride
            sources += pitch


cdef inline void point_at(const Job* job, const Sites* s, i64 first, i64 count) noexcept nogil:
    """Fill the tables for `count` sites, then repeat the last as sites that store nothing."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef i64 y = job.top + first // s.per_row, column = first % s.per_row, site = 0, run, x, row, i
    cdef i64 source_step = s.pixels * step.window[X].stride * source.pixel_stride
    cdef i64 pixels = s.pixels, target_step = pixels * job.out.pixel_stride
    cdef const View* added = input_view(job, step.input_count - 1)
    cdef bint by_lines = _walks_lines(job)
    cdef float* start
    while site < count:
        run = min(count - site, s.per_row - column)
        x = job.left + column * pixels
        if by_lines:
            run = min(run, job.out.length - x % job.out.length)
            _point_along_line(job, s.sources + site, s.pitch, y, x, run)
        start = pixel(job.out, y, x)
        for i in range(run):
            s.targets[site + i] = start + i * target_step
            s.widths[site + i] = min(pixels, job.right - x - i * pixels)
        if s.residuals != NULL:
            start = pixel(added, y, x)
            for i in range(run):
                s.residuals[site + i] = start + i * added.pixel_stride
        for row in range(0 if by_lines else step.window[Y].size):
            start = pixel(
                source, window_start(&step.window[Y], y) + row * step.window[Y].dilation,
                window_start(&step.window[X], x),
            )
            for i in range(run):
                s.sources[row * s.pitch + site + i] = start + i * source_step
        site, column = site + run, column + run
        if column == s.per_row:
            y, column = y + 1, 0
    if step.planar:
        for site in range(count, count + MOST_SITES):
            s.targets[site] = s.targets[count - 1]
            s.widths[site] = 0
            for row in range(step.window[Y].size):
                s.sources[row * s.pitch + site] = s.sources[row * s.pitch + count - 1]


cdef inline void finish_sites(
    const Job* job, const Sites* s, i64 first, i64 last, i64 channel, i64 channels
) noexcept nogil:
    cdef Box box
    cdef i64 run
    box.first_channel, box.last_channel = channel, channel + channels
    while first < last:
        run = min(last - first, s.per_row - first % s.per_row)
        box.top = job.top + first // s.per_row
        box.bottom = box.top + 1
        box.left = job.left + first % s.per_row * s.pixels
        box.right = min(job.right, box.left + run * s.pixels)
        finish_lattice(job, &box, 1, 1)
        first += run
