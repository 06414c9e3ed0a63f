# Steps that read anywhere in a stored image or a constant: by tables, or where a grid says.
from libc.math cimport fabs, floor, fmod, rintf
from libc.stdint cimport int32_t
from libc.string cimport memset

from rowband.engine cimport structs as s
from rowband.engine.kernels.scratch cimport Reader, fetch, open_reader
from rowband.engine.kernels.shares cimport share_box, share_pixels
from rowband.engine.kernels.transfer cimport Patch, copy_patch, patch_of
from rowband.engine.simd cimport (
    LANES, fmadd, inlined, load, load_first, outlined, splat, store_first, vec,
)
from rowband.engine.structs cimport Array, Box, Job, Step, X, Y, i64, input_view, pixel


cdef inline Array _constant(const Step* step) noexcept nogil:
    """`bias` holds it as [row][pixel][channel], and the window's stride is its width."""
    cdef Array array
    memset(&array, 0, sizeof(array))
    array.data = <char*>step.bias
    array.width, array.channel_stride = step.window[X].stride, 4
    array.pixel_stride = 4 * step.channels
    array.row_stride = array.width * array.pixel_stride
    return array


cdef inline inlined _fill_planes(Patch target, Patch source, i64 pixels, i64 count) noexcept nogil:
    cdef i64 c, x
    for c in range(count):
        for x in range(pixels):
            target.data[c * target.channel_stride + x] = source.data[c * source.channel_stride]


cdef inline outlined remap(const Job* job) noexcept nogil:
    """`weights` has a table of int32 for the rows and one for the columns. Each repeats, and is as
    long as the window's dilation."""
    cdef const Step* step = job.step
    cdef Array constant = _constant(step)
    cdef Reader reader = open_reader(job, job.array if job.array != NULL else &constant)
    cdef i64 down = step.window[Y].dilation, across = step.window[X].dilation
    cdef const int32_t* rows = <const int32_t*>step.weights
    cdef const int32_t* columns = rows + down
    cdef Box box = share_box(job)
    cdef i64 c = box.first_channel, channels = box.last_channel - c, y, x, i, run, most
    cdef Patch source, target
    source.pixel_stride = reader.array.pixel_stride // 4
    source.channel_stride = reader.array.channel_stride // 4
    for y in range(box.top, box.bottom):
        x, i = box.left, box.left % across
        while x < box.right:
            source.data = <float*>fetch(&reader, rows[y % down], columns[i], &most)
            source.data += c * source.channel_stride
            target, most, run = patch_of(job.out, y, x, c), min(most, box.right - x, across - i), 1
            while run < most and columns[i + run] == columns[i] + run:
                run += 1
            if step.planar and run == 1:
                run = box.right - x if across == 1 else 1
                _fill_planes(target, source, run, channels)
            else:
                copy_patch(target, source, run, channels)
            x, i = x + run, i + run if i + run < across else 0


cdef struct Taps:
    i64 places[4]
    double factors[4]


cdef inline double _mirrored(double place, i64 size, double edge) noexcept nogil:
    cdef double span = size - 1 + 2 * edge
    if span == 0:
        return 0 * place
    return span - edge - fabs(fmod(fabs(place + edge), 2 * span) - span)


cdef inline double _cubic(double gap) noexcept nogil:
    if gap <= 1:
        return (1.25 * gap - 2.25) * gap * gap + 1
    return -0.75 * (((gap - 5) * gap + 8) * gap - 4)


cdef inline inlined _find_taps(
    Taps* taps, int count, const Step* step, float coordinate, i64 size
) noexcept nogil:
    """`fill` is how far beyond the outer pixels' centres the grid's -1 and 1 lie: 0 or 0.5."""
    cdef float edge = step.fill, span = size - 1 + 2 * edge
    cdef double centre = (<double>coordinate + 1) / 2 * (size - 1 + 2.0 * edge) - edge, place, gap
    cdef int tap
    if count == 1:
        # The grid's own precision says whether a point lies halfway between two pixels.
        centre = rintf((coordinate + <float>1) * <float>0.5 * span - edge)
    if step.mode == s.REFLECT:
        centre = _mirrored(centre, size, edge)
    if step.mode != s.CONSTANT and count < 4:
        centre = 0 if centre < 0 else size - 1 if centre > size - 1 else centre
    for tap in range(count):
        place = centre if count == 1 else floor(centre) + (1 - count // 2 + tap)
        gap = fabs(place - centre)
        taps.factors[tap] = _cubic(gap) if count == 4 else 1 - gap
        if step.mode == s.CONSTANT:
            taps.factors[tap] *= 0 <= place < size
        elif step.mode == s.REFLECT:
            place = _mirrored(place, size, edge)
        taps.places[tap] = <i64>min(place, size - 1.0) if place > 0 else 0


cdef inline inlined _sample_pixel(
    int count, const Step* step, const Reader* reader, const float* grid, float* target
) noexcept nogil:
    cdef const Array* array = reader.array
    cdef i64 channels = step.channels // step.groups, pitch = array.channel_stride // 4
    cdef i64 group, c, n, run
    cdef const float* source
    cdef float lanes[16]
    cdef Taps rows, columns
    cdef vec total, value
    cdef int tap, i
    for group in range(step.groups):
        _find_taps(&columns, count, step, grid[2 * group], array.width)
        _find_taps(&rows, count, step, grid[2 * group + 1], array.height)
        c = group * channels
        while c < (group + 1) * channels:
            total, n = splat(0), min(LANES, (group + 1) * channels - c)
            for tap in range(count * count):
                source = fetch(reader, rows.places[tap // count], columns.places[tap % count], &run)
                if pitch == 1:
                    value = load_first(source + c, n)
                else:
                    for i in range(LANES):
                        lanes[i] = source[(c + i) * pitch] if i < n else 0
                    value = load(lanes)
                total = fmadd(
                    value, splat(rows.factors[tap // count] * columns.factors[tap % count]), total
                )
            store_first(target + c, total, n)
            c += LANES


cdef inline outlined sample_grid(const Job* job) noexcept nogil:
    """The input has x and y, from -1 to 1, for each group of channels. The window has the taps."""
    cdef const Step* step = job.step
    cdef Reader reader = open_reader(job, job.array)
    cdef Box box = share_pixels(job)
    cdef const float* grid
    cdef i64 y, x
    for y in range(box.top, box.bottom):
        for x in range(box.left, box.right):
            grid = pixel(input_view(job, 0), y, x)
            if step.window[X].size == 2:
                _sample_pixel(2, step, &reader, grid, pixel(job.out, y, x))
            else:
                _sample_pixel(step.window[X].size, step, &reader, grid, pixel(job.out, y, x))
