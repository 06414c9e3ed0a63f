# Direct convolution of interleaved rows in integers: see shorts.pxd.
#
#   for each block of sites: unfold and round their windows into rows
#       for each panel of output channels: for each block of terms: tiles
#
# A row's scale follows from its own window, so a pixel gets the same bits in any job. A window
# whose norm float32 cannot hold is summed from the OIHW weights instead.
from libc.stdint cimport int16_t, uint8_t

from rowband.engine.kernels.repair cimport filter_sums
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.shorts cimport balance_of, row_factors, row_scales, sum_each, word_terms
from rowband.engine.kernels.site_tiles cimport SiteBlock, integer_tiles
from rowband.engine.kernels.sites cimport (
    Sites, finish_sites, finishes_later, is_due, lay_out_sites, next_block, point_at,
    sites_bytes,
)
from rowband.engine.simd cimport (
    LANES, any_nan, fmadd, inlined, load, load_first, outlined, splat, store, store_first,
    store_bytes, store_shorts, vec,
)
from rowband.engine.structs cimport (
    BYTES, INTEGERS, ROUNDED, Arithmetic, Job, Step, X, ceil_div, i64, input_view, kernel_rows,
    line_pitch, round_up, window_taps,
)


cdef struct Rows:
    # The unfolded windows of one group, for a block of sites.
    const Job* job
    const Sites* sites
    const float* balance
    i64 count, inputs, first_input, column_step, pitch
    float* words
    float* scales
    float* extreme  # [site]: 1 if it is summed from the OIHW weights
    float* field  # room for one window
    bint has_extreme


cdef inline i64 _words(const Step* step) noexcept nogil:
    cdef i64 inputs = step.input_channels // step.groups
    return window_taps(step) * ceil_div(inputs, word_terms(step.arithmetic))


cdef inline i64 _row_pitch(const Step* step) noexcept nogil:
    """With room for a last vector, and an odd number of cache lines."""
    return (ceil_div(_words(step) + LANES - 1, 16) | 1) * 16


cdef inline i64 unfolded_scratch_bytes(const Step* step) noexcept nogil:
    cdef i64 field = window_taps(step) * step.input_channels // step.groups
    return sites_bytes(step) + 4 * (round_up(step.block_sites, 16) * (_row_pitch(step) + 2) + field)


cdef inline const float* _tap(const Rows* r, i64 site, i64 row, i64 column) noexcept nogil:
    return r.sites.sources[row * r.sites.pitch + site] + r.first_input + column * r.column_step


cdef inline inlined _take_vector(
    Arithmetic arithmetic, bint writing, i64 lanes, const float** sources, const float* balance,
    i64 c, float** targets, i64 term, const float* factors, vec* totals,
) noexcept nogil:
    cdef vec x
    cdef int i
    for i in range(4):
        x = load_first(sources[i] + c, lanes)
        if arithmetic == ROUNDED:
            x = x * load(balance + c)
        if not writing:
            totals[i] = fmadd(x, x, totals[i])
        elif arithmetic == BYTES:
            store_bytes(<uint8_t*>targets[i] + term + c, x + splat(factors[i]))
        else:
            x = x * splat(factors[i]) if arithmetic == ROUNDED else x
            store_shorts(<int16_t*>targets[i] + term + c, x)


cdef inline inlined _walk_windows(
    Arithmetic arithmetic, bint writing, const Rows* r, i64 site, const float* scales, vec* results
) noexcept nogil:
    """Sum the squares of four windows; or write their rows."""
    cdef const Step* step = r.job.step
    cdef const float* sources[4]
    cdef const float* balance = r.balance
    cdef float* targets[4]
    cdef float factors[4]
    cdef vec totals[4]
    cdef i64 inputs = r.inputs, term = 0, row, column, c
    cdef int i
    for i in range(4):
        totals[i], targets[i] = splat(0), r.words + (site + i) * r.pitch
        factors[i] = scales[i] if writing and arithmetic == ROUNDED else step.fill
    for row in range(kernel_rows(step)):
        for column in range(step.window[X].size):
            for i in range(4):
                sources[i] = _tap(r, min(site + i, r.count - 1), row, column)
            c = 0
            while c + LANES <= inputs:
                _take_vector(
                    arithmetic, writing, LANES, sources, balance, c, targets, term, factors, totals
                )
                c += LANES
            if c < inputs:
                _take_vector(
                    arithmetic, writing, inputs - c, sources, balance, c, targets, term, factors,
                    totals,
                )
            term += round_up(inputs, word_terms(arithmetic))
    for i in range(0 if writing else 4):
        results[i] = totals[i]


cdef inline bint _copy_window(const Rows* r, i64 site) noexcept nogil:
    """Into the field, in the OIHW weights' order. Returns whether it holds anything but zeros."""
    cdef i64 rows = kernel_rows(r.job.step), columns = r.job.step.window[X].size, row, column, c
    cdef const float* values
    cdef int found = 0
    for row in range(rows):
        for column in range(columns):
            values = _tap(r, site, row, column)
            for c in range(r.inputs):
                r.field[(c * rows + row) * columns + column] = values[c]
                found |= values[c] != 0
    return found


cdef inline outlined _sort_out(Rows* r, i64 first, const float* squares) noexcept nogil:
    """Of the windows that have no scale, one with a NaN keeps that, and one of zeros gets 0."""
    cdef bint usable = r.job.step.weights[0] > 0
    cdef i64 site
    cdef float total
    for site in range(first, min(first + LANES, r.count)):
        total = squares[site - first]
        if usable and (r.scales[site] > 0 or total != total):
            continue
        r.scales[site] = 0
        if not usable or total > 1 or _copy_window(r, site):
            r.extreme[site], r.has_extreme = 1, True


cdef inline inlined _unfold_as(Arithmetic arithmetic, Rows* r) noexcept nogil:
    cdef vec totals[16]
    cdef float lanes[16]
    cdef vec scales = splat(1)
    cdef i64 first = 0, i
    r.has_extreme = False
    while first < r.count:
        if arithmetic == ROUNDED:
            for i in range(0, LANES, 4):
                totals[i] = totals[i + 1] = totals[i + 2] = totals[i + 3] = splat(1)
                if first + i < r.count:
                    _walk_windows(ROUNDED, False, r, first + i, lanes, totals + i)
            store(lanes, sum_each(totals))
            scales = row_scales(load(lanes))
        store(r.scales + first, scales)
        if arithmetic == ROUNDED:
            store(r.extreme + first, splat(0))
            if any_nan(scales + splat(r.job.step.weights[0])):
                _sort_out(r, first, lanes)
            store(lanes, row_factors(scales))
        for i in range(0, LANES, 4):
            if first + i < r.count:
                _walk_windows(arithmetic, True, r, first + i, lanes + i, totals)
        first += LANES


cdef inline outlined _unfold(Rows* r) noexcept nogil:
    if r.job.step.arithmetic == ROUNDED:
        _unfold_as(ROUNDED, r)
    elif r.job.step.arithmetic == INTEGERS:
        _unfold_as(INTEGERS, r)
    else:
        _unfold_as(BYTES, r)


cdef inline outlined _sum_extreme(
    const Rows* r, i64 first, i64 channel, i64 channels
) noexcept nogil:
    """Write those sites again, as the tiles would have left them."""
    cdef const Step* step = r.job.step
    cdef i64 terms = window_taps(step) * r.inputs, site, c
    cdef vec sums
    for site in range(r.count):
        if not r.extreme[site]:
            continue
        _copy_window(r, site)
        c = channel
        while c < channel + channels:
            sums = filter_sums(r.field, step.raw_weights + c * terms, terms, channel + channels - c)
            store_first(
                r.sites.targets[site] + c, sums + load(step.bias + c),
                min(LANES, channel + channels - c),
            )
            c += LANES
        if not finishes_later(step):
            finish_sites(r.job, r.sites, first + site, first + site + 1, channel, channels)


cdef inline void _sum_panel(const Rows* r, SiteBlock* b, const float* matrix) noexcept nogil:
    cdef const Step* step = r.job.step
    cdef i64 words = _words(step), word = 0, width = round_up(b.channels, LANES)
    cdef i64 most = ceil_div(words, ceil_div(words, step.block_terms))
    b.start, b.bias = b.zeros, step.bias + b.target_offset
    if step.arithmetic != ROUNDED:  # then the bias is one too
        b.start, b.bias = b.bias, b.start
    b.column_scales, b.weights = matrix, matrix + width
    while word < words:
        b.terms, b.rows = min(most, words - word), r.words + word
        b.first, b.last = word == 0, word + b.terms == words
        integer_tiles(b, step.arithmetic == BYTES)
        b.weights += b.terms * width
        word += b.terms


cdef inline Rows _lay_out_rows(const Job* job, const Sites* s, SiteBlock* b) noexcept nogil:
    cdef const Step* step = job.step
    cdef i64 room = round_up(step.block_sites, 16)
    cdef Rows r
    r.job, r.sites, r.inputs = job, s, step.input_channels // step.groups
    r.column_step = step.window[X].dilation * line_pitch(input_view(job, 0))
    r.words, r.pitch = <float*>s.rest, _row_pitch(step)
    r.scales = r.words + room * r.pitch
    r.extreme, r.field = r.scales + room, r.scales + 2 * room
    b.kernel_rows, b.row_pitch, b.row_scales = 1, r.pitch, r.scales
    return r


cdef inline void convolve_unfolded(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef SiteBlock b
    cdef Sites s = lay_out_sites(job, &b)
    cdef Rows r = _lay_out_rows(job, &s, &b)
    cdef i64 outputs = step.channels // step.groups
    cdef i64 group_panels = ceil_div(outputs, step.panel_channels)
    cdef Range panels = share(job, step.groups * group_panels, step.by_channels)
    cdef Range sites = share(job, (job.bottom - job.top) * s.per_row, not step.by_channels)
    cdef i64 first = sites.first, panel, group, within, waiting = 0
    cdef const float* matrices = balance_of(step.weights, step.groups, r.inputs)
    while first < sites.last:
        r.count = b.sites = next_block(step, sites.last - first)
        point_at(job, &s, first, b.sites)
        for panel in range(panels.first, panels.last):
            group = panel // group_panels
            within = panel % group_panels * step.panel_channels
            if within == 0 or panel == panels.first:
                r.balance = balance_of(step.weights, group, r.inputs)
                r.first_input = group * r.inputs
                _unfold(&r)
            b.channels = min(step.panel_channels, outputs - within)
            b.target_offset = group * outputs + within
            within += group * round_up(outputs, LANES)
            _sum_panel(&r, &b, matrices + within * (1 + _words(step)))
            if r.has_extreme:
                _sum_extreme(&r, first, b.target_offset, b.channels)
            waiting += b.channels * finishes_later(step)
            if waiting and (panel + 1 == panels.last or is_due(waiting, b.sites)):
                within = b.target_offset + b.channels - waiting
                finish_sites(job, &s, first, first + b.sites, within, waiting)
                waiting = 0
        first += b.sites
