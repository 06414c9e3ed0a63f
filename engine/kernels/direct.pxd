# Direct convolution through row pointers, with no unfolded copy: the loops around site_tiles.
#
#   for each block of sites: for each panel of output channels: for each block of terms: tiles
#
# A sum is taken in blocks of at most `block_terms` terms, in the order (kernel row, kernel column,
# input channel). That keeps a block's weights in cache and the rounding error of long sums small.
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.site_blocks cimport MOST_SITES, SiteBlock
from rowband.engine.kernels.site_tiles cimport gemm_tiles, planar_tiles
from rowband.engine.kernels.sites cimport (
    Sites, finish_sites, finishes_later, lay_out_sites, next_block, point_at, sites_bytes,
)
from rowband.engine.simd cimport LANES, REGISTERS, fmadd, load, outlined, splat, store, vec
from rowband.engine.structs cimport (
    Job, Step, View, X, ceil_div, i64, input_view, kernel_rows, line_pitch, round_up,
)

cdef enum:
    MOST_STREAMS = 4


cdef inline int _widest_panel() noexcept nogil:
    return 3 if LANES == 8 else REGISTERS // 8


cdef inline i64 _row_terms(const Step* step) noexcept nogil:
    return step.window[X].size * (step.input_channels // step.groups // step.fold)


cdef inline i64 direct_scratch_bytes(const Step* step) noexcept nogil:
    return sites_bytes(step) + 8 * _row_terms(step)


cdef inline void _find_offsets(const Job* job, i64* offsets) noexcept nogil:
    """From a source to each term of a kernel row."""
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef i64 channels = step.input_channels // step.groups // step.fold, column, c
    cdef i64 column_step = step.window[X].dilation * line_pitch(source)
    cdef i64 channel_step = step.fold * source.channel_stride
    for column in range(step.window[X].size):
        for c in range(channels):
            offsets[column * channels + c] = column * column_step + c * channel_step


cdef inline outlined _sum_abreast(
    const Step* step, const float* source, SiteBlock* b, i64 blocks
) noexcept nogil:
    """Some whole blocks of terms for a lone site, which does little but wait for its weights.
    Memory delivers several streams faster than one."""
    cdef int vectors = _widest_panel(), i, j
    cdef vec sums[MOST_STREAMS][4]
    cdef i64 starts[MOST_STREAMS]
    cdef i64 term
    for i in range(MOST_STREAMS):
        starts[i] = min(i, blocks - 1) * step.block_terms
        for j in range(vectors):
            sums[i][j] = load(b.start + j * LANES) if b.first and i == 0 else splat(0)
    for term in range(step.block_terms):
        for i in range(MOST_STREAMS):
            for j in range(vectors):
                sums[i][j] = fmadd(
                    splat(source[starts[i] + term]),
                    load(b.weights + ((starts[i] + term) * vectors + j) * LANES), sums[i][j],
                )
    for i in range(MOST_STREAMS):
        for j in range(vectors if i < blocks else 0):
            if i or not b.first:
                sums[i][j] = sums[i][j] + load(b.partial + j * LANES)
            store(b.partial + j * LANES, sums[i][j])
    b.first, b.weights = False, b.weights + blocks * step.block_terms * vectors * LANES


cdef inline void _sum_panel(const Step* step, const Sites* s, SiteBlock* b) noexcept nogil:
    """A block of terms is some whole kernel rows, or a piece of one. No terms leave the bias."""
    cdef i64 rows = kernel_rows(step), terms = _row_terms(step), row = 0, term = 0
    cdef i64 width = b.channels if step.planar else round_up(b.channels * step.fold, LANES)
    cdef i64 most_rows = max(1, step.block_terms // max(terms, 1))
    cdef i64 blocks
    cdef bint is_lone = b.sites == rows == step.window[X].size == step.fold == 1 and b.in_fours
    b.first = True
    while is_lone and not step.planar and width == _widest_panel() * LANES:
        blocks = min((terms - term - 1) // step.block_terms, <i64>MOST_STREAMS)
        if blocks < 2:
            break
        _sum_abreast(step, s.sources[0] + b.group_offset + term, b, blocks)
        term += blocks * step.block_terms
    while True:
        b.kernel_rows = min(most_rows, rows - row)
        b.terms = min(step.block_terms, terms - term)
        b.sources, b.first_row = s.sources + row * s.pitch, row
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
    cdef vec sums[MOST_SITES][4]
    cdef Sites s = lay_out_sites(job, &b, sums)
    cdef i64 outputs = step.channels // step.groups, inputs = step.input_channels // step.groups
    cdef i64 packed_outputs = outputs if step.planar else round_up(outputs * step.fold, LANES)
    cdef i64 terms = kernel_rows(step) * _row_terms(step)
    cdef i64 group_panels = ceil_div(outputs, step.panel_channels)
    cdef Range panels = share(job, step.groups * group_panels, step.by_channels)
    cdef Range sites = share(job, (job.bottom - job.top) * s.per_row, not step.by_channels)
    cdef i64 first = sites.first, panel, group, within, channel
    _find_offsets(job, <i64*>s.rest)
    if input_view(job, 0).channel_stride == 1:
        b.in_fours = inputs % 4 == 0 or step.window[X].size == 1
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
            if finishes_later(step):
                finish_sites(job, &s, first, first + b.sites, channel, b.channels)
        first += b.sites
