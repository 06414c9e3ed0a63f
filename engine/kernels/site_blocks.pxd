# A block of sites as the register tiles see it, and the epilogue of the sums that a tile leaves.
from libc.stdint cimport int32_t

from rowband.engine cimport structs as s
from rowband.engine.kernels.epilogue cimport Bounds, activated, has_slopes
from rowband.engine.simd cimport (
    LANES, add_integers, fmadd, from_integers, inlined, load, outlined, splat, store_first,
    times_integer, vec,
)
from rowband.engine.structs cimport Activation, ActivationKind, Arithmetic, Step, i64

cdef enum:
    MOST_SITES = 8  # in a tile: each needs a general register for its pointer


cdef struct SiteBlock

ctypedef void (*Finish)(const SiteBlock* b, i64 site, i64 sites) noexcept nogil


cdef struct SiteBlock:
    # Some terms of the sums for one panel of output channels, over a block of sites.
    const float** sources  # [kernel row][site], `pitch` apart
    i64 pitch, sites, kernel_rows
    const i64* offsets  # from a source to each term of a kernel row
    i64 terms, group_offset
    bint in_fours  # each four terms from the first are neighbours
    const float* weights  # [kernel row][term][channel]
    float* partial  # the sums so far, when they take several blocks of terms
    bint first, last
    float** targets  # [site]
    const i64* widths  # [site]: pixels in a planar site
    # For planar lines: [tap along Z][site][lane], with 0 beyond a line's ends. Otherwise NULL.
    const float* masks
    i64 line_taps, first_row
    i64 target_offset, channel_stride, channels
    const float* bias
    Bounds bounds
    bint has_low, has_high
    const Step* leaky  # a step with slopes to apply, or NULL
    const float** residuals  # [site], or NULL
    const float* start  # what the sums begin with
    # A tile that cannot apply the epilogue in its registers leaves its sums for `finish`.
    const Step* step
    Finish finish
    bint leaves_sums
    vec[4]* sums  # [site][vector]
    # For integers, whose terms are words of several, and whose sources are unfolded rows.
    const float* row_scales
    const float* column_scales
    const int32_t* row_totals  # NULL unless the weights have offsets
    float zeros[64]


cdef inline inlined _finish_as(
    Arithmetic arithmetic, bint adds, ActivationKind kind, const SiteBlock* b, i64 site, i64 sites
) noexcept nogil:
    cdef Activation a = b.step.activation, rounding = b.step.rounding
    cdef vec x, scale = splat(1), bias = splat(0), slope = splat(a.slope)
    cdef vec residual_scale = splat(b.step.residual_scale)
    cdef const vec* sums = b.sums[0]
    cdef const float* row_scales = b.row_scales + site
    cdef float** targets = b.targets + site
    cdef const float** residuals = b.residuals + site
    cdef i64 first = b.target_offset, end = first + b.channels, c = first, lanes, i
    while c < end:
        lanes = min(LANES, end - c)
        if arithmetic != s.FLOATS:
            scale, bias = load(b.column_scales + c - first), load(b.bias + c - first)
        if has_slopes(kind):
            slope = load(a.slopes + c)
        for i in range(sites):
            x = sums[4 * i]
            if arithmetic == s.ROUNDED:
                x = fmadd(from_integers(x) * scale, splat(row_scales[i]), bias)
            elif arithmetic == s.INTEGERS:
                x = fmadd(from_integers(x), scale, bias)
            if adds and arithmetic == s.INTEGERS and rounding.kind == s.NEAREST:
                x = activated(s.NEAREST, &rounding, x, slope)
                x = x + load(residuals[i] + c) * residual_scale
            elif adds:
                x = x + load(residuals[i] + c)
            store_first(targets[i] + c, activated(kind, &a, x, slope), lanes)
        sums, c = sums + 1, c + LANES


cdef inline inlined _finish_kind(
    Arithmetic arithmetic, bint adds, const SiteBlock* b, i64 site, i64 sites
) noexcept nogil:
    """A kind that takes a pass of its own does nothing here."""
    cdef ActivationKind kind = b.step.activation.kind
    if kind == s.CLIP and arithmetic != s.FLOATS:
        _finish_as(arithmetic, adds, s.CLIP, b, site, sites)
    elif kind == s.NEAREST and arithmetic == s.INTEGERS:
        _finish_as(arithmetic, adds, s.NEAREST, b, site, sites)
    elif kind == s.QUANTISE and arithmetic != s.ROUNDED:
        _finish_as(arithmetic, adds, s.QUANTISE, b, site, sites)
    elif kind == s.HARD_SWISH and not adds:
        _finish_as(arithmetic, adds, s.HARD_SWISH, b, site, sites)
    elif kind == s.SILU:
        _finish_as(arithmetic, adds, s.SILU, b, site, sites)
    elif kind == s.GELU and not adds:
        _finish_as(arithmetic, adds, s.GELU, b, site, sites)
    elif kind == s.SIGMOID and not adds:
        _finish_as(arithmetic, adds, s.SIGMOID, b, site, sites)
    elif kind == s.GELU_TANH and not adds:
        _finish_as(arithmetic, adds, s.GELU_TANH, b, site, sites)
    elif kind == s.REQUANTISE and arithmetic == s.FLOATS and not adds:
        _finish_as(arithmetic, adds, s.REQUANTISE, b, site, sites)
    else:
        _finish_as(arithmetic, adds, kind, b, site, sites)


cdef inline void _add_offsets(const SiteBlock* b, i64 site, i64 sites) noexcept nogil:
    cdef vec offsets
    cdef i64 i, j
    for j in range(s.ceil_div(b.channels, LANES)):
        offsets = load(b.step.offsets + b.target_offset + j * LANES)
        for i in range(sites):
            b.sums[i][j] = add_integers(
                b.sums[i][j], times_integer(offsets, b.row_totals[site + i])
            )


cdef inline inlined _finish_sums(
    Arithmetic arithmetic, const SiteBlock* b, i64 site, i64 sites
) noexcept nogil:
    if b.residuals != NULL:
        _finish_kind(arithmetic, True, b, site, sites)
    else:
        _finish_kind(arithmetic, False, b, site, sites)


cdef inline outlined _finish_floats(const SiteBlock* b, i64 site, i64 sites) noexcept nogil:
    _finish_sums(s.FLOATS, b, site, sites)


cdef inline outlined _finish_rounded(const SiteBlock* b, i64 site, i64 sites) noexcept nogil:
    _finish_sums(s.ROUNDED, b, site, sites)


cdef inline outlined _finish_exact(const SiteBlock* b, i64 site, i64 sites) noexcept nogil:
    if b.row_totals != NULL:
        _add_offsets(b, site, sites)
    _finish_sums(s.INTEGERS, b, site, sites)


cdef inline Finish finish_of(const Step* step) noexcept nogil:
    if step.arithmetic == s.FLOATS:
        return <Finish>_finish_floats
    return <Finish>_finish_rounded if step.arithmetic == s.ROUNDED else <Finish>_finish_exact
