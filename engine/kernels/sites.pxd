# The tables through which the direct kernels reach a block of sites: where each reads, writes and
# finds its residual. A job's sites are numbered in reading order.
from libc.math cimport INFINITY
from libc.string cimport memset

from rowband.engine.kernels.epilogue cimport finish_lattice, needs_finish, register_clip
from rowband.engine.kernels.ramp cimport is_ramp
from rowband.engine.kernels.site_blocks cimport MOST_SITES, SiteBlock, finish_of
from rowband.engine.simd cimport LANES, splat, store, vec
from rowband.engine.structs cimport (
    CACHE_LINE, CLIP, NUMPY_FUNCTION, Box, Job, Step, View, Window, X, Y, Z, ceil_div, i64,
    input_view, kernel_rows, pixel, round_up, window_start,
)


cdef struct Sites:
    i64 pixels, pitch
    i64 per_run, per_row  # a run is a row, or else a line that has a window along it
    i64 run_pixels
    bint by_lines
    const float** sources  # [kernel row][site]
    float** targets
    const float** residuals  # NULL unless the tiles add them
    i64* widths
    float* masks  # as in a block
    float* partial
    char* rest  # of the scratch


cdef inline bint _tiles_finish(const Step* step) noexcept nogil:
    return not step.planar and step.activation.kind < NUMPY_FUNCTION


cdef inline bint finishes_later(const Step* step) noexcept nogil:
    return needs_finish(step) and not _tiles_finish(step)


cdef inline i64 _partial_floats(const Step* step) noexcept nogil:
    cdef i64 per_site = step.panel_channels * (LANES if step.planar else step.fold)
    return round_up((step.block_sites + MOST_SITES) * per_site, CACHE_LINE // 4)


cdef inline i64 _mask_floats(const Step* step) noexcept nogil:
    if not step.planar or step.last_axis == X:
        return 0
    return round_up(step.window[Z].size * (step.block_sites + MOST_SITES) * LANES, CACHE_LINE // 4)


cdef inline i64 sites_bytes(const Step* step) noexcept nogil:
    cdef i64 pointers = (kernel_rows(step) + 3) * (step.block_sites + MOST_SITES)
    return 4 * (_partial_floats(step) + _mask_floats(step)) + round_up(8 * pointers, CACHE_LINE)


cdef inline bint _walks_lines(const Job* job) noexcept nogil:
    """Unless its pixels are those of its input, when a row of lines is as good as one run."""
    cdef const Window* across = &job.step.window[X]
    cdef const Window* along = &job.step.window[Z]
    if job.step.last_axis == X:
        return False
    if across.before or along.before or input_view(job, 0).length != job.out.length:
        return True
    return across.size * across.stride != 1 or along.size * along.stride != 1


cdef inline Sites lay_out_sites(const Job* job, SiteBlock* b, vec[4]* sums) noexcept nogil:
    """Also gives the block what holds for the whole job. `sums` is room for a tile's."""
    cdef const Step* step = job.step
    cdef Sites s
    s.pixels = LANES if step.planar else 1
    s.by_lines = _walks_lines(job)
    s.run_pixels = job.out.length if s.by_lines else job.right - job.left
    s.per_run = ceil_div(s.run_pixels, s.pixels)
    s.per_row = s.per_run * (job.last_column - job.first_column if s.by_lines else 1)
    s.pitch = step.block_sites + MOST_SITES
    s.partial, s.rest = <float*>job.scratch, job.scratch + sites_bytes(step)
    s.masks = s.partial + _partial_floats(step) if step.planar and s.by_lines else NULL
    s.targets = <float**>(s.partial + _partial_floats(step) + _mask_floats(step))
    s.widths = <i64*>(s.targets + s.pitch)
    s.sources = <const float**>(s.widths + 2 * s.pitch)
    s.residuals = NULL
    if step.has_residual and _tiles_finish(step):
        s.residuals = s.sources - s.pitch
    b.pitch, b.partial, b.targets, b.widths = s.pitch, s.partial, s.targets, s.widths
    b.masks, b.line_taps = s.masks, max(step.window[Z].size, 1)
    memset(b.zeros, 0, sizeof(b.zeros))
    b.channel_stride, b.in_fours = job.out.channel_stride, False
    b.bounds, b.residuals, b.leaky = register_clip(step), s.residuals, NULL
    b.step, b.sums, b.finish = step, sums, finish_of(step)
    b.leaves_sums = _tiles_finish(step) and not is_ramp(step)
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


cdef inline void _point_along_line(
    const Job* job, const Sites* s, i64 site, i64 y, i64 x, i64 run
) noexcept nogil:
    """A planar site's vector may overhang the line, and is then masked."""
    cdef const Window* windows = &job.step.window[0]
    cdef const View* source = input_view(job, 0)
    cdef const float** sources = s.sources + site
    cdef i64 first = window_start(&windows[X], x // job.out.length) * source.length
    cdef i64 front = window_start(&windows[Z], x % job.out.length), row, tap, i, z, lane
    cdef i64 stride = windows[Z].stride * s.pixels, floats = source.pixel_stride
    cdef i64 overhang = s.pixels - 1, length = source.length
    cdef const float* zeros = source.zeros
    cdef const float* line
    cdef float* mask
    for row in range(windows[Y].size):
        line = pixel(source, window_start(&windows[Y], y) + row * windows[Y].dilation, first)
        for tap in range(windows[Z].size):
            z = front + tap * windows[Z].dilation
            for i in range(run):
                sources[i] = line + z * floats if -overhang <= z < length else zeros
                z += stride
            sources += s.pitch
    for tap in range(windows[Z].size if s.masks != NULL else 0):
        for i in range(run):
            z = front + tap * windows[Z].dilation + i * stride
            mask = s.masks + (tap * s.pitch + site + i) * LANES
            store(mask, splat(1))
            for lane in range(LANES if z < 0 or z + LANES > length else 0):
                mask[lane] = 0 <= z + lane < length


cdef inline i64 _pixel_of(const Job* job, const Sites* s, i64 column) noexcept nogil:
    """The first of a row's site."""
    if not s.by_lines:
        return job.left + column * s.pixels
    return job.left + column // s.per_run * s.run_pixels + column % s.per_run * s.pixels


cdef inline void point_at(const Job* job, const Sites* s, i64 first, i64 count) noexcept nogil:
    """Fill the tables for `count` sites, then repeat the last as sites that store nothing."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef i64 y = job.top + first // s.per_row, column = first % s.per_row, site = 0, run, x, row, i
    cdef i64 source_step = s.pixels * step.window[X].stride * source.pixel_stride
    cdef i64 pixels = s.pixels, target_step = pixels * job.out.pixel_stride, within
    cdef const View* added = input_view(job, step.input_count - 1)
    cdef float* start
    while site < count:
        within = column % s.per_run if s.by_lines else column
        run, x = min(count - site, s.per_run - within), _pixel_of(job, s, column)
        start = pixel(job.out, y, x)
        for i in range(run):
            s.targets[site + i] = start + i * target_step
            s.widths[site + i] = min(pixels, s.run_pixels - (within + i) * pixels)
        if s.residuals != NULL:
            start = pixel(added, y, x)
            for i in range(run):
                s.residuals[site + i] = start + i * added.pixel_stride
        if s.by_lines:
            _point_along_line(job, s, site, y, x, run)
        for row in range(0 if s.by_lines else step.window[Y].size):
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
            for row in range(kernel_rows(step)):
                s.sources[row * s.pitch + site] = s.sources[row * s.pitch + count - 1]


cdef inline void finish_sites(
    const Job* job, const Sites* s, i64 first, i64 last, i64 channel, i64 channels
) noexcept nogil:
    cdef Box box
    cdef i64 run, column
    box.first_channel, box.last_channel = channel, channel + channels
    while first < last:
        box.top, column = job.top + first // s.per_row, first % s.per_row
        run = min(last - first, s.per_row - column)
        box.bottom = box.top + 1
        box.left, box.right = _pixel_of(job, s, column), _pixel_of(job, s, column + run)
        box.right = min(box.right, job.right)
        finish_lattice(job, &box, 1, 1)
        first += run
