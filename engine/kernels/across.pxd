# Functions of a line, which is one group of a pixel's channels: its sum, maximum, softmax and
# standardisation, and the place of its maximum.
#
# Lines are taken a vector's worth at a time, and a statistic has a lane for each. In planar rows
# they are neighbouring pixels. In interleaved rows each is summed along the vector, and one
# transpose then finishes them all.
from libc.math cimport INFINITY, logf

from rowband.engine cimport structs as s
from rowband.engine.kernels.activations cimport exponential
from rowband.engine.kernels.shares cimport share_pixels
from rowband.engine.simd cimport (
    LANES, any_reaches, first_of, fmadd, inlined, load, load_first, maximum, outlined, splat,
    square_root, store, store_first, transpose, vec, where_less,
)
from rowband.engine.structs cimport Box, Job, Mode, Step, View, i64, input_step, input_view, pixel


cdef struct Lines:
    # Planar rows use only the first source and target. Strides are floats, between channels.
    const float* sources[16]
    float* targets[16]
    i64 count, length, source_stride, target_stride


cdef enum Term:
    LARGEST
    VALUES  # which take no centre
    DISTANCES
    SQUARES
    EXPONENTIALS
    KEPT_EXPONENTIALS  # which are also written to the target


cdef inline vec _term(Term term, vec x) noexcept nogil:
    return x * x if term == SQUARES else exponential(x) if term >= EXPONENTIALS else x


cdef inline vec _join(Term term, vec a, vec b) noexcept nogil:
    return maximum(a, b) if term == LARGEST else a + b


cdef inline vec _nothing(Term term) noexcept nogil:
    return splat(-INFINITY if term == LARGEST else 0)


cdef inline vec _reduce_planar(Term term, const Lines* lines, vec centre) noexcept nogil:
    cdef vec total = _nothing(term), x
    cdef i64 c
    for c in range(lines.length):
        x = _term(term, load(lines.sources[0] + c * lines.source_stride) - centre)
        if term == KEPT_EXPONENTIALS:
            store_first(lines.targets[0] + c * lines.target_stride, x, lines.count)
        total = _join(term, total, x)
    return total


cdef inline vec _reduce(bint planar, Term term, const Lines* lines, vec centre) noexcept nogil:
    """Over each line, less its centre."""
    if planar:
        return _reduce_planar(term, lines, centre)
    cdef float centres[16]
    cdef vec totals[16]
    cdef i64 whole = lines.length - lines.length % LANES, rest = lines.length - whole, start = 0, c
    cdef vec x, total, numbers
    cdef int i
    for i in range(LANES):
        centres[i], totals[i] = i, _nothing(term)
    numbers = load(centres)
    store(centres, centre)
    # Side by side, short lines spend less on their loops and wait less for their sums.
    while start < whole and lines.count == LANES and (term == VALUES or term == SQUARES):
        for i in range(LANES):
            x = load(lines.sources[i] + start)
            totals[i] = totals[i] + (x if term == VALUES else _term(term, x - splat(centres[i])))
        start += LANES
    for i in range(lines.count if start < lines.length else 0):
        total, c = totals[i], start
        while c < whole:
            x = _term(term, load(lines.sources[i] + c) - splat(centres[i]))
            if term == KEPT_EXPONENTIALS:
                store(lines.targets[i] + c, x)
            total, c = _join(term, total, x), c + LANES
        if rest:
            x = _term(term, load_first(lines.sources[i] + c, rest) - splat(centres[i]))
            if term == KEPT_EXPONENTIALS:
                store_first(lines.targets[i] + c, x, rest)
            total = _join(term, total, where_less(numbers, splat(rest), x, _nothing(term)))
        totals[i] = total
    transpose(totals)
    total = _nothing(term)
    for i in range(LANES):
        total = _join(term, total, totals[i])
    return total


cdef inline vec _logarithm(vec x) noexcept nogil:
    cdef float lanes[16]
    cdef int i
    store(lanes, x)
    for i in range(LANES):
        lanes[i] = logf(lanes[i])
    return load(lanes)


cdef inline vec _finished(Mode mode, vec x, vec centre, vec factor) noexcept nogil:
    return x * factor if mode == s.SOFTMAX else x - centre - factor


cdef inline inlined _finish(
    bint planar, Mode mode, const Lines* lines, vec centre, vec factor
) noexcept nogil:
    """A softmax goes on from the exponentials in its target."""
    cdef float centres[16]
    cdef float factors[16]
    cdef const float* source
    cdef float* target
    cdef i64 c, n, pitch = lines.target_stride if mode == s.SOFTMAX else lines.source_stride
    cdef int i
    store(centres, centre)
    store(factors, factor)
    for i in range(1 if planar else lines.count):
        target, c = lines.targets[i], 0
        source = <const float*>target if mode == s.SOFTMAX else lines.sources[i]
        if not planar:
            centre, factor = splat(centres[i]), splat(factors[i])
        while c < lines.length:
            n = lines.count if planar else min(LANES, lines.length - c)
            store_first(
                target + c * lines.target_stride,
                _finished(mode, load_first(source + c * pitch, n), centre, factor), n,
            )
            c += 1 if planar else LANES


cdef struct Moments:
    vec centre, rest  # the mean is their sum
    vec variance


cdef inline vec _offset_ratio(const Moments* m, float epsilon) noexcept nogil:
    """From 1 on, the mean is so far beyond the spread that its rounding shows in the result."""
    return m.centre * m.centre / (splat(4) * (m.variance + splat(epsilon)))


cdef inline outlined _refine(
    bint planar, const Lines* lines, float epsilon, Moments* m
) noexcept nogil:
    """Only the lines that need it change, so that none has its bits from its neighbours."""
    cdef vec length = splat(lines.length), ratio = _offset_ratio(m, epsilon), rest, centre
    rest = _reduce(planar, DISTANCES, lines, m.centre) / length
    rest = where_less(ratio, splat(1), splat(0), rest)
    centre = m.centre + rest
    m.centre, m.rest = centre, m.centre - centre + rest
    m.variance = _reduce(planar, SQUARES, lines, centre) / length - m.rest * m.rest


cdef inline inlined _standardise(
    bint planar, bint scaled, const Step* step, const Lines* lines, const Moments* m
) noexcept nogil:
    """If it is `scaled`, the step has a scale and a shift for each channel."""
    cdef float centres[16]
    cdef float factors[16]
    cdef float rests[16]
    cdef vec centre = m.centre, factor = splat(1) / square_root(m.variance + splat(step.fill))
    cdef vec rest = -m.rest * factor, scale = splat(1), shift = splat(0), x
    cdef i64 c = 0, n
    cdef int i
    store(centres, centre)
    store(factors, factor)
    store(rests, rest)
    while c < lines.length and planar:
        x = fmadd(load(lines.sources[0] + c * lines.source_stride) - centre, factor, rest)
        if scaled:
            x = fmadd(x, splat(step.weights[c]), splat(step.bias[c]))
        store_first(lines.targets[0] + c * lines.target_stride, x, lines.count)
        c += 1
    while c < lines.length:
        if scaled:
            scale, shift = load(step.weights + c), load(step.bias + c)
        n = min(LANES, lines.length - c)
        for i in range(lines.count):
            x = load_first(lines.sources[i] + c, n) - splat(centres[i])
            x = fmadd(x, splat(factors[i]), splat(rests[i]))
            store_first(lines.targets[i] + c, fmadd(x, scale, shift) if scaled else x, n)
        c += LANES


cdef inline float _place_of_largest(const float* line, i64 length, i64 stride) noexcept nogil:
    """The first such, and NaN counts as the largest."""
    cdef float best = line[0]
    cdef i64 c, place = 0
    cdef bint better
    for c in range(1, length):
        better = (best == best) & (not line[c * stride] <= best)
        place, best = c if better else place, line[c * stride] if better else best
    return place


cdef inline inlined _compute(bint planar, const Step* step, const Lines* lines) noexcept nogil:
    cdef float results[16]
    cdef vec centre, spread, length = splat(lines.length)
    cdef Moments m
    cdef int i
    if step.mode == s.ARGMAX:
        for i in range(lines.count):
            (lines.targets[0] + i if planar else lines.targets[i])[0] = _place_of_largest(
                lines.sources[0] + i if planar else lines.sources[i], lines.length,
                lines.source_stride,
            )
        return
    if step.mode == s.SUM or step.mode == s.STANDARDISE:
        centre = _reduce(planar, VALUES, lines, splat(0))
    else:
        centre = _reduce(planar, LARGEST, lines, splat(0))
    if step.mode == s.STANDARDISE:
        m.centre, m.rest = centre / length, splat(0)
        m.variance = _reduce(planar, SQUARES, lines, m.centre) / length
        if any_reaches(first_of(_offset_ratio(&m, step.fill), lines.count), splat(1)):
            _refine(planar, lines, step.fill, &m)
        if step.weights != NULL:
            _standardise(planar, True, step, lines, &m)
        else:
            _standardise(planar, False, step, lines, &m)
    elif step.mode == s.SOFTMAX:
        spread = _reduce(planar, KEPT_EXPONENTIALS, lines, centre)
        _finish(planar, s.SOFTMAX, lines, centre, splat(1) / spread)
    elif step.mode == s.LOG_SOFTMAX:
        spread = _reduce(planar, EXPONENTIALS, lines, centre)
        _finish(planar, s.LOG_SOFTMAX, lines, centre, _logarithm(spread))
    elif planar:
        store_first(lines.targets[0], centre, lines.count)
    else:
        store(results, centre)
        for i in range(min(lines.count, LANES)):
            lines.targets[i][0] = results[i]


cdef inline outlined _compute_interleaved(const Step* step, Lines* lines) noexcept nogil:
    _compute(False, step, lines)
    lines.count = 0


cdef inline outlined across_channels(const Job* job) noexcept nogil:
    cdef const Step* step = job.step
    cdef const View* source = input_view(job, 0)
    cdef Box box = share_pixels(job)
    cdef Lines lines
    cdef i64 made = step.channels // step.groups * job.out.channel_stride, y, x, group, i
    lines.count, lines.length = 0, input_step(job, 0).channels // step.groups
    lines.source_stride, lines.target_stride = source.channel_stride, job.out.channel_stride
    for y in range(box.top, box.bottom):
        x = box.left
        while x < box.right:
            for group in range(step.groups):
                i = 0 if step.planar else lines.count
                lines.sources[i] = pixel(source, y, x) + group * lines.length * lines.source_stride
                lines.targets[i] = pixel(job.out, y, x) + group * made
                lines.count = min(LANES, box.right - x) if step.planar else i + 1
                if step.planar:
                    _compute(True, step, &lines)
                elif lines.count == LANES:
                    _compute_interleaved(step, &lines)
            x += LANES if step.planar else 1
    if lines.count and not step.planar:
        _compute_interleaved(step, &lines)
