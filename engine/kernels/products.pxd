# Products of two computed images, in groups of channels. Rows are interleaved.
#
# `mix` multiplies each pixel by a matrix that the pixels of its window share. `gram` sums outer
# products over each window. Attention, within windows or across channels, is made of these.
# Every sum takes its terms in order, so no tile or band changes a bit.
from rowband.engine.kernels.shares cimport share_pixels
from rowband.engine.simd cimport (
    LANES, REGISTERS, fmadd, inlined, load, outlined, splat, store_first, vec,
)
from rowband.engine.structs cimport (
    Box, Job, Step, View, X, Y, ceil_div, element_at, i64, input_step, input_view, pixel,
)

cdef enum:
    MOST_ROWS = 8
    MOST_VECTORS = 3


cdef struct Tile:
    # Some rows of a product: the sum over terms of `left[row][term] * right[term][column]`.
    # The terms come in `lines` runs of `terms`, which for `gram` are the rows of a window.
    const float* left[8]
    float* target[8]
    const float* right
    i64 rows, columns, terms, left_step, right_step
    const View* left_view
    const View* right_view
    i64 top, lines


cdef inline int _tile_rows() noexcept nogil:
    return MOST_ROWS if REGISTERS == 32 else 4


cdef inline i64 _line_offset(const View* view, i64 top, i64 line) noexcept nogil:
    return pixel(view, top + line, view.left) - pixel(view, top, view.left) if line else 0


cdef inline inlined _multiply_vectors(int vectors, const Tile* tile, i64 column) noexcept nogil:
    cdef vec sums[8][3]
    cdef vec right[3]
    cdef vec factor
    cdef const float* source
    cdef i64 line, at, _term
    cdef int row, v
    for row in range(_tile_rows()):
        for v in range(vectors):
            sums[row][v] = splat(0)
    for line in range(tile.lines):
        at = _line_offset(tile.left_view, tile.top, line)
        source = tile.right + column + _line_offset(tile.right_view, tile.top, line)
        for _term in range(tile.terms):
            for v in range(vectors):
                right[v] = load(source + v * LANES)
            for row in range(_tile_rows()):
                factor = splat(tile.left[row][at])
                for v in range(vectors):
                    sums[row][v] = fmadd(factor, right[v], sums[row][v])
            at, source = at + tile.left_step, source + tile.right_step
    for row in range(_tile_rows()):
        for v in range(vectors):
            if row < tile.rows:
                at = column + v * LANES
                store_first(tile.target[row] + at, sums[row][v], min(LANES, tile.columns - at))


cdef inline outlined _multiply(Tile* tile) noexcept nogil:
    cdef i64 column = 0, rest, vectors
    cdef int row
    for row in range(tile.rows, _tile_rows()):
        tile.left[row] = tile.left[0]
    while column < tile.columns:
        rest = ceil_div(tile.columns - column, LANES)
        vectors = 2 if rest == 4 else min(rest, <i64>MOST_VECTORS)
        if vectors == 3:
            _multiply_vectors(3, tile, column)
        elif vectors == 2:
            _multiply_vectors(2, tile, column)
        else:
            _multiply_vectors(1, tile, column)
        column += vectors * LANES


cdef inline void _mix_window(const Job* job, const Box* window, const float* matrix) noexcept nogil:
    cdef const View* source = input_view(job, 0)
    cdef i64 group, y, x
    cdef Tile tile
    tile.columns = tile.right_step = job.step.channels // job.step.groups
    tile.terms = input_step(job, 0).channels // job.step.groups
    tile.left_step, tile.top, tile.lines, tile.rows = 1, 0, 1, 0
    tile.left_view = tile.right_view = source
    for group in range(job.step.groups):
        tile.right = matrix + group * tile.terms * tile.columns
        for y in range(window.top, window.bottom):
            for x in range(window.left, window.right):
                tile.left[tile.rows] = pixel(source, y, x) + group * tile.terms
                tile.target[tile.rows] = pixel(job.out, y, x) + group * tile.columns
                tile.rows += 1
                if tile.rows == _tile_rows() or (y + 1 == window.bottom and x + 1 == window.right):
                    _multiply(&tile)
                    tile.rows = 0


cdef inline outlined mix(const Job* job) noexcept nogil:
    """The matrices are [group][term][column]: in the channels of the second input, which has a
    pixel for each window, or else of a stored pixel that serves the whole image."""
    cdef Box box = share_pixels(job), window = box
    cdef i64 down = job.step.window[Y].stride, across = job.step.window[X].stride
    if job.array != NULL:
        for window.top in range(box.top, box.bottom):
            window.bottom = window.top + 1
            _mix_window(job, &window, <const float*>element_at(job.array, job.image, 0, 0, 0))
        return
    while window.top < box.bottom:
        window.bottom, window.left = min((window.top // down + 1) * down, box.bottom), box.left
        while window.left < box.right:
            window.right = min((window.left // across + 1) * across, box.right)
            _mix_window(
                job, &window, pixel(input_view(job, 1), window.top // down, window.left // across)
            )
            window.left = window.right
        window.top = window.bottom


cdef inline outlined gram(const Job* job) noexcept nogil:
    """A pixel of the result is [group][channel of the first input][channel of the second]."""
    cdef const Step* step = job.step
    cdef const Step* first = input_step(job, 0)
    cdef Box box = share_pixels(job)
    cdef i64 down = step.window[Y].size, across = step.window[X].size
    cdef i64 rows = first.channels // step.groups, y, x, group, row
    cdef Tile tile
    tile.left_view, tile.right_view = input_view(job, 0), input_view(job, 1)
    tile.left_step, tile.right_step = tile.left_view.pixel_stride, tile.right_view.pixel_stride
    tile.columns, tile.rows = input_step(job, 1).channels // step.groups, 0
    for y in range(box.top, box.bottom):
        tile.top, tile.lines = y * down, min(down, first.axis[Y].extent - y * down)
        for x in range(box.left, box.right):
            tile.terms = min(across, first.axis[X].extent - x * across)
            for group in range(step.groups):
                tile.right = pixel(tile.right_view, tile.top, x * across) + group * tile.columns
                for row in range(group * rows, (group + 1) * rows):
                    tile.left[tile.rows] = pixel(tile.left_view, tile.top, x * across) + row
                    tile.target[tile.rows] = pixel(job.out, y, x) + row * tile.columns
                    tile.rows += 1
                    if tile.rows == _tile_rows() or row + 1 == (group + 1) * rows:
                        _multiply(&tile)
                        tile.rows = 0
