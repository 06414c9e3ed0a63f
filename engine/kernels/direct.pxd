# Direct convolution through row pointers, with no unfolded copy: the loops around site_tiles.
#
#   for each block of sites: for each panel of output channels: for each block of terms: tiles
#
# A sum is taken in blocks of at most `block_terms` terms, in the order (kernel row, kernel column,
# input channel). That keeps a block's weights in cache and the rounding error of long sums small.
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.site_tiles cimport SiteBlock, gemm_tiles, planar_tiles
from rowband.engine.kernels.sites cimport (
    FINISHED_CHANNELS, Sites, finish_sites, finishes_later, lay_out_sites, next_block, point_at,
    sites_bytes,
)
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport Job, Step, View, X, Y, ceil_div, i64, input_view, round_up


cdef inline i64 _row_terms(const Step* step) noexcept nogil:
    return step.window[X].size * (step.input_channels // step.groups // step.fold)


cdef inline i64 direct_scratch_bytes(const Step* step) noexcept nogil:
    return sites_bytes(step) + 8 * _row_terms(step)


cdef inline void _find_offsets(const Job* job, i64* offsets) noexcept nogil:
    """From a source to each term of a kernel row."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef i64 channels = step.input_channels // step.groups // step.fold, column, c
    cdef i64 column_step = step.window[X].dilation * source.pixel_stride
    cdef i64 channel_step = step.fold * source.channel_stride
    for column in range(step.window[X].size):
        for c in range(channels):
            offsets[column * channels + c] = column * column_step + c * channel_step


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
        b.offsets = <const i64*>s.rest + term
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


cdef inline void convolve_direct(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef SiteBlock b
    cdef Sites s = lay_out_sites(job, &b)
    cdef i64 outputs = step.channels // step.groups, inputs = step.input_channels // step.groups
    cdef i64 packed_outputs = outputs if step.planar else round_up(outputs * step.fold, LANES)
    cdef i64 terms = step.window[Y].size * _row_terms(step)
    cdef i64 group_panels = ceil_div(outputs, step.panel_channels)
    cdef Range panels = share(job, step.groups * group_panels, step.by_channels)
    cdef Range sites = share(job, (job.bottom - job.top) * s.per_row, not step.by_channels)
    cdef i64 first = sites.first, panel, group, within, channel, waiting = 0
    _find_offsets(job, <i64*>s.rest)
    while first < sites.last:
        b.sites = next_block(step, sites.last - first)
        point_at(job, &s, first, b.sites)
        for panel in range(panels.first, panels.last):
            group = panel // group_panels
            within = panel % group_panels * step.panel_channels
            channel = group * outputs + within
            b.channels = min(step.panel_channels, outputs - within)
            b.weights = step.weights + (group * packed_outputs + within * step.fold) * terms
            b.start = b.bias = step.bias + channel
            b.group_offset = group * inputs * input_view(job, 0).channel_stride
            b.target_offset = channel * b.channel_stride
            _sum_panel(step, &s, &b)
            waiting += b.channels * finishes_later(step)
            if waiting >= (1 if step.planar or panel + 1 == panels.last else FINISHED_CHANNELS):
                channel += b.channels - waiting
                finish_sites(job, &s, first, first + b.sites, channel, waiting)
                waiting = 0
        first += b.sites
