# Direct convolution of interleaved rows in integers: see shorts.pxd.
#
#   for each block of sites: unfold their windows into rows of words
#       for each panel of output channels: for each block of terms: tiles
#
# A ROUNDED window is one row. Its scale follows from itself, so a pixel gets the same bits in any
# job. If float32 cannot hold its norm, it is summed from the OIHW weights instead. Whole numbers
# need no scale, so each kernel row is a row of words, which neighbouring sites share.
from libc.stdint cimport int16_t, int32_t, uint8_t

from rowband.engine.kernels.repair cimport filter_sums
from rowband.engine.kernels.shares cimport Range, share
from rowband.engine.kernels.shorts cimport (
    balance_of, row_factors, row_scales, sum_each, total_of_bytes, word_terms,
)
from rowband.engine.kernels.site_blocks cimport MOST_SITES, SiteBlock
from rowband.engine.kernels.site_tiles cimport integer_tiles
from rowband.engine.kernels.sites cimport (
    Sites, finish_sites, finishes_later, lay_out_sites, next_block, point_at, sites_bytes,
)
from rowband.engine.simd cimport (
    BYTE_OFFSET, LANES, any_nan, fmadd, inlined, load, load_first, outlined, splat, store,
    store_bytes, store_first, store_shorts, subtract_integers, times_integer, vec,
)
from rowband.engine.structs cimport (
    BYTES, INTEGERS, ROUNDED, Arithmetic, Job, Step, Window, X, ceil_div, element_at, i64,
    input_view, kernel_rows, line_pitch, round_up, window_taps,
)


cdef struct Rows:
    # The unfolded windows of one group, for a block of sites.
    const Job* job
    const Sites* sites
    const float* balance
    i64 count, inputs, first_input, column_step, pitch
    i64 rows, row_words  # of a site
    const float** starts  # [row][site]
    float* words
    float* scales
    float* extreme  # [site]: 1 if it is summed from the OIHW weights
    float* field  # room for one window
    bint has_extreme
    int zero  # the byte that stands for 0
    float scale  # of the inputs' grid, if the step takes it
    int32_t* totals  # [site]: of its inputs, if the weights have offsets


cdef inline i64 _words(const Step* step) noexcept nogil:
    cdef i64 inputs = step.input_channels // step.groups
    return window_taps(step) * ceil_div(inputs, word_terms(step.arithmetic))


cdef inline i64 _row_pitch(const Step* step) noexcept nogil:
    """With room for a last vector, and an odd number of cache lines."""
    return (ceil_div(_words(step) + LANES - 1, 16) | 1) * 16


cdef inline i64 _table_bytes(const Step* step) noexcept nogil:
    return round_up(8 * kernel_rows(step) * (step.block_sites + MOST_SITES), 64)


cdef inline i64 unfolded_scratch_bytes(const Step* step) noexcept nogil:
    cdef i64 field = window_taps(step) * step.input_channels // step.groups
    cdef i64 floats = round_up(step.block_sites, 16) * (_row_pitch(step) + 2) + field
    return sites_bytes(step) + _table_bytes(step) + 4 * floats


cdef inline const float* _tap(const Rows* r, i64 site, i64 row, i64 column) noexcept nogil:
    return r.sites.sources[row * r.sites.pitch + site] + r.first_input + column * r.column_step


cdef inline inlined _take_vector(
    bint writing, i64 lanes, const float** sources, const float* balance, i64 c, float** targets,
    i64 term, const float* factors, vec* totals,
) noexcept nogil:
    cdef vec x
    cdef int i
    for i in range(4):
        x = load_first(sources[i] + c, lanes) * load(balance + c)
        if writing:
            store_shorts(<int16_t*>targets[i] + term + c, x * splat(factors[i]))
        else:
            totals[i] = fmadd(x, x, totals[i])


cdef inline inlined _walk_windows(
    bint writing, const Rows* r, i64 site, const float* scales, vec* results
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
        factors[i] = scales[i] if writing else 0
    for row in range(kernel_rows(step)):
        for column in range(step.window[X].size):
            for i in range(4):
                sources[i] = _tap(r, min(site + i, r.count - 1), row, column)
            c = 0
            while c + LANES <= inputs:
                _take_vector(writing, LANES, sources, balance, c, targets, term, factors, totals)
                c += LANES
            if c < inputs:
                _take_vector(
                    writing, inputs - c, sources, balance, c, targets, term, factors, totals
                )
            term += round_up(inputs, 2)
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


cdef inline outlined _round_windows(Rows* r) noexcept nogil:
    cdef vec totals[16]
    cdef float lanes[16]
    cdef vec scales
    cdef i64 first = 0, i
    r.has_extreme = False
    while first < r.count:
        for i in range(0, LANES, 4):
            totals[i] = totals[i + 1] = totals[i + 2] = totals[i + 3] = splat(1)
            if first + i < r.count:
                _walk_windows(False, r, first + i, lanes, totals + i)
        store(lanes, sum_each(totals))
        scales = row_scales(load(lanes))
        store(r.scales + first, scales)
        store(r.extreme + first, splat(0))
        if any_nan(scales + splat(r.job.step.weights[0])):
            _sort_out(r, first, lanes)
        store(lanes, row_factors(scales))
        for i in range(0, LANES, 4):
            if first + i < r.count:
                _walk_windows(True, r, first + i, lanes + i, totals)
        first += LANES


cdef inline inlined _narrow_vector(
    Arithmetic arithmetic, float* words, i64 c, vec x, float zero
) noexcept nogil:
    if arithmetic == BYTES:
        store_bytes(<uint8_t*>words + c, x, zero)
    else:
        store_shorts(<int16_t*>words + c, x)


cdef inline inlined _narrow_rows(
    Arithmetic arithmetic, bint is_short, const Rows* r
) noexcept nogil:
    """A pixel `is_short` if it has at most a vector of inputs."""
    cdef Window window = r.job.step.window[X]
    cdef i64 inputs = r.inputs, pixel_words = ceil_div(inputs, word_terms(arithmetic))
    cdef i64 shared = max(window.size - window.stride, 0) if window.dilation == 1 else 0
    cdef i64 whole = 0 if is_short else inputs - inputs % LANES, rest = inputs - whole
    cdef i64 step = r.column_step, count = r.count, first = r.first_input, row, site, tap, c
    cdef float zero = r.zero
    cdef float* end = r.words
    cdef const float** sources
    cdef const float** starts
    cdef const float* source
    cdef const float* neighbour
    for row in range(r.rows):
        sources, starts = r.sites.sources + row * r.sites.pitch, r.starts + row * r.sites.pitch
        neighbour = NULL
        for site in range(count):
            tap = shared if sources[site] == neighbour else 0
            source, neighbour = sources[site] + first, sources[site] + window.stride * step
            starts[site], source = end - tap * pixel_words, source + tap * step
            while tap < window.size:
                c = 0
                while c < whole:
                    _narrow_vector(arithmetic, end, c, load(source + c), zero)
                    c += LANES
                if is_short or rest:
                    _narrow_vector(arithmetic, end, c, load_first(source + c, rest), zero)
                source, end, tap = source + step, end + pixel_words, tap + 1


cdef inline outlined _narrow_windows(const Rows* r) noexcept nogil:
    cdef i64 site, row
    if r.job.step.arithmetic == INTEGERS:
        _narrow_rows(INTEGERS, False, r)
    elif r.inputs <= LANES:
        _narrow_rows(BYTES, True, r)
    else:
        _narrow_rows(BYTES, False, r)
    for site in range(0 if r.totals == NULL else r.count):
        r.totals[site] = 0
        for row in range(r.rows):
            r.totals[site] += total_of_bytes(
                r.starts[row * r.sites.pitch + site], r.row_words, r.zero
            )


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
    """A block of terms is some whole rows, or a piece of one."""
    cdef const Step* step = r.job.step
    cdef float starts[64]
    cdef float scales[64]
    cdef i64 width = round_up(b.channels, LANES), words = r.row_words, row = 0, word = 0, c, j
    cdef i64 most = ceil_div(words, ceil_div(words, step.block_terms))
    cdef i64 most_rows = max(1, step.block_terms // words)
    cdef vec start
    b.start, b.bias, b.column_scales = b.zeros, step.bias + b.target_offset, matrix
    if step.arithmetic != ROUNDED:
        b.start, b.bias, b.column_scales = starts, step.shifts + b.target_offset, scales
        for j in range(width // LANES):
            c = b.target_offset + j * LANES
            start = load(step.bias + c)
            if step.arithmetic == BYTES:
                start = subtract_integers(start, times_integer(load(step.totals + c), r.zero))
            store(starts + j * LANES, start)
            store(scales + j * LANES, splat(r.scale) * load(matrix + j * LANES))
    b.weights, b.first = matrix + width, True
    while row < r.rows:
        b.kernel_rows, b.terms = min(most_rows, r.rows - row), min(most, words - word)
        b.sources, b.group_offset = r.starts + row * b.pitch, word
        word += b.terms
        if word == words:
            row, word = row + b.kernel_rows, 0
        b.last = row == r.rows
        integer_tiles(b, step.arithmetic == BYTES)
        b.weights, b.first = b.weights + b.kernel_rows * b.terms * width, False


cdef inline Rows _lay_out_rows(const Job* job, const Sites* s, SiteBlock* b) noexcept nogil:
    cdef const Step* step = job.step
    cdef i64 room = round_up(step.block_sites, 16), site
    cdef const float* grid
    cdef Rows r
    r.job, r.sites, r.inputs = job, s, step.input_channels // step.groups
    r.column_step = step.window[X].dilation * line_pitch(input_view(job, 0))
    r.rows = 1 if step.arithmetic == ROUNDED else kernel_rows(step)
    r.starts, r.row_words = <const float**>s.rest, _words(step) // r.rows
    r.words, r.pitch = <float*>(s.rest + _table_bytes(step)), _row_pitch(step)
    r.scales = r.words + room * r.pitch
    r.extreme, r.field, r.has_extreme = r.scales + room, r.scales + 2 * room, False
    r.totals = NULL if step.offsets == NULL else <int32_t*>r.extreme
    r.zero, r.scale = <int>step.fill - BYTE_OFFSET, 1
    if job.array != NULL:
        grid = <const float*>element_at(job.array, job.image, 0, 0, 0)
        r.zero, r.scale = <int>grid[1] - BYTE_OFFSET, grid[0] if step.takes_scale else 1
    for site in range(step.block_sites if step.arithmetic == ROUNDED else 0):
        r.starts[site] = r.words + site * r.pitch
    b.row_scales, b.row_totals = r.scales, r.totals
    return r


cdef inline void convolve_unfolded(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef SiteBlock b
    cdef vec sums[MOST_SITES][4]
    cdef Sites s = lay_out_sites(job, &b, sums)
    cdef Rows r = _lay_out_rows(job, &s, &b)
    cdef i64 outputs = step.channels // step.groups
    cdef i64 group_panels = ceil_div(outputs, step.panel_channels)
    cdef Range panels = share(job, step.groups * group_panels, step.by_channels)
    cdef Range sites = share(job, (job.bottom - job.top) * s.per_row, not step.by_channels)
    cdef i64 first = sites.first, panel, group, within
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
                if step.arithmetic == ROUNDED:
                    _round_windows(&r)
                else:
                    _narrow_windows(&r)
            b.channels = min(step.panel_channels, outputs - within)
            b.target_offset = group * outputs + within
            within += group * round_up(outputs, LANES)
            _sum_panel(&r, &b, matrices + within * (1 + _words(step)))
            if r.has_extreme:
                _sum_extreme(&r, first, b.target_offset, b.channels)
            if finishes_later(step):
                finish_sites(job, &s, first, first + b.sites, b.target_offset, b.channels)
        first += b.sites
