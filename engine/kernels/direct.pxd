# Direct convolution through row pointers, with no unfolded copy: the loops around site_tiles.
#
#   for each block of sites: for each panel of output channels: for each block of terms: tiles
#
# A sum is taken in blocks of at most `block_terms` terms, in the order (kernel row, kernel column,
# input channel). That keeps a block's weights in cache and the rounding error of long sums small.
from rowband.engine.kernels.epilogue cimport finish, needs_finish, register_clip
from rowband.engine.kernels.ramp cimport is_ramp
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.site_tiles cimport MOST_SITES, SiteBlock, gemm_tiles, planar_tiles
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport (
    CACHE_LINE, CLIP, Box, Job, Step, View, X, Y, ceil_div, i64, input_view, pixel, round_up,
)


cdef struct Sites:
    # The job's sites in reading order, and the tables for one block of them.
    i64 pixels, per_row, pitch
    const float** sources
    float** targets
    const float** residuals  # NULL unless the tiles add them
    i64* widths
    i64* offsets
    float* partial


cdef inline i64 _row_terms(const Step* step) noexcept nogil:
    return step.window[X].size * (step.input_channels // step.groups // step.fold)


cdef inline bint _tiles_finish(const Step* step) noexcept nogil:
    return not step.planar and is_ramp(step)


cdef inline i64 _partial_floats(const Step* step) noexcept nogil:
    cdef i64 per_site = step.panel_channels * (LANES if step.planar else step.fold)
    return round_up((step.block_sites + MOST_SITES) * per_site, CACHE_LINE // 4)


cdef inline i64 direct_scratch_bytes(const Step* step) noexcept nogil:
    cdef i64 pointers = (step.window[Y].size + 3) * (step.block_sites + MOST_SITES)
    return 4 * _partial_floats(step) + 8 * (pointers + _row_terms(step))


cdef inline Sites _lay_out(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef i64 channels = step.input_channels // step.groups // step.fold, column, c
    cdef i64 column_step = step.window[X].dilation * source.pixel_stride
    cdef i64 channel_step = step.fold * source.channel_stride
    cdef Sites s
    s.pixels = LANES if step.planar else 1
    s.per_row = ceil_div(job.right - job.left, s.pixels)
    s.pitch = step.block_sites + MOST_SITES
    s.partial = <float*>job.scratch
    s.targets = <float**>(s.partial + _partial_floats(step))
    s.widths = <i64*>(s.targets + s.pitch)
    s.sources = <const float**>(s.widths + 2 * s.pitch)
    s.residuals = NULL
    if step.has_residual and _tiles_finish(step):
        s.residuals = s.sources - s.pitch
    s.offsets = <i64*>(s.sources + s.pitch * step.window[Y].size)
    for column in range(step.window[X].size):
        for c in range(channels):
            s.offsets[column * channels + c] = column * column_step + c * channel_step
    return s


cdef inline void _point(const Job* job, const Sites* s, i64 first, i64 count) noexcept nogil:
    """Fill the tables for `count` sites, then repeat the last as sites that store nothing."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef i64 y = job.top + first // s.per_row, column = first % s.per_row, site = 0, run, x, row, i
    cdef i64 source_step = s.pixels * step.window[X].stride * source.pixel_stride
    cdef i64 pixels = s.pixels, target_step = pixels * job.out.pixel_stride
    cdef const View* added = input_view(job, step.input_count - 1)
    cdef float* start
    while site < count:
        run = min(count - site, s.per_row - column)
        x = job.left + column * pixels
        start = pixel(job.out, y, x)
        for i in range(run):
            s.targets[site + i] = start + i * target_step
            s.widths[site + i] = min(pixels, job.right - x - i * pixels)
        if s.residuals != NULL:
            start = pixel(added, y, x)
            for i in range(run):
                s.residuals[site + i] = start + i * added.pixel_stride
        for row in range(step.window[Y].size):
            start = pixel(
                source,
                y * step.window[Y].stride - step.window[Y].before + row * step.window[Y].dilation,
                x * step.window[X].stride - step.window[X].before,
            )
            for i in range(run):
                s.sources[row * s.pitch + site + i] = start + i * source_step
        site += run
        column = 0
        y += 1
    if step.planar:
        for site in range(count, count + MOST_SITES):
            s.targets[site] = s.targets[count - 1]
            s.widths[site] = 0
            for row in range(step.window[Y].size):
                s.sources[row * s.pitch + site] = s.sources[row * s.pitch + count - 1]


cdef inline void _sum_panel(const Step* step, const Sites* s, SiteBlock* b) noexcept nogil:
    """A block of terms is some whole kernel rows, or a piece of one. No terms leave the bias."""
    cdef i64 rows = step.window[Y].size, terms = _row_terms(step), row = 0, term = 0
    cdef i64 width = b.channels if step.planar else round_up(b.channels * step.fold, LANES)
    cdef i64 most_rows = max(1, step.block_terms // max(terms, 1))
    b.first = True
    while True:
        b.kernel_rows = min(most_rows, rows - row)
        b.terms = min(step.block_terms, terms - term)
        b.sources = s.sources + row * s.pitch
        b.offsets = s.offsets + term
        term += b.terms
        if term == terms:
            row += b.kernel_rows
            term = 0
        b.last = row == rows
        if step.planar:
            planar_tiles(b, step.window[X].stride)
        else:
            gemm_tiles(b, step.fold)
        if b.last:
            return
        b.weights += b.kernel_rows * b.terms * width
        b.first = False


cdef inline void _finish_sites(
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
        finish(job, &box)
        first += run


cdef inline void convolve_direct(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef Sites s = _lay_out(job)
    cdef i64 outputs = step.channels // step.groups, inputs = step.input_channels // step.groups
    cdef i64 packed_outputs = outputs if step.planar else round_up(outputs * step.fold, LANES)
    cdef i64 terms = step.window[Y].size * _row_terms(step)
    cdef i64 group_panels = ceil_div(outputs, step.panel_channels)
    cdef Range panels = share(job, step.groups * group_panels, step.by_channels)
    cdef Range sites = share(job, (job.bottom - job.top) * s.per_row, not step.by_channels)
    cdef i64 blocks = ceil_div(sites.last - sites.first, step.block_sites)
    cdef i64 first = sites.first, block, panel, group, within, channel
    cdef SiteBlock b
    b.pitch, b.partial, b.targets, b.widths = s.pitch, s.partial, s.targets, s.widths
    b.channel_stride = job.out.channel_stride
    b.bounds, b.residuals, b.leaky = register_clip(step), s.residuals, NULL
    if _tiles_finish(step):
        b.bounds.low, b.bounds.high = step.activation.low, step.activation.high
        if step.activation.kind != CLIP:
            b.leaky = step
    for block in range(blocks):
        b.sites = step.block_sites
        if block >= blocks - 2:
            b.sites = (sites.last - first) // (blocks - block)
        _point(job, &s, first, b.sites)
        for panel in range(panels.first, panels.last):
            group = panel // group_panels
            within = panel % group_panels * step.panel_channels
            channel = group * outputs + within
            b.channels = min(step.panel_channels, outputs - within)
            b.weights = step.weights + (group * packed_outputs + within * step.fold) * terms
            b.bias = step.bias + channel
            b.group_offset = group * inputs * input_view(job, 0).channel_stride
            b.target_offset = channel * b.channel_stride
            _sum_panel(step, &s, &b)
            if needs_finish(step) and not _tiles_finish(step):
                _finish_sites(job, &s, first, first + b.sites, channel, b.channels)
        first += b.sites
