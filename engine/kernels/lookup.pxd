# Steps that read anywhere in a stored image or a constant: by tables, or where a grid says.
from libc.math cimport fabs, floor, fmod, rintf
from libc.stdint cimport int32_t
from libc.string cimport memset

from rowband.engine cimport structs as s
from rowband.engine.kernels.scratch cimport Reader, fetch, open_reader
from rowband.engine.kernels.shares cimport Runs, share_pixels, share_runs
from rowband.engine.kernels.transfer cimport Patch, copy_patch, patch_of
from rowband.engine.simd cimport (
    LANES, fmadd, inlined, load, load_first, outlined, splat, store_first, vec,
)
from rowband.engine.structs cimport Array, Box, Job, Step, X, Y, Z, i64, input_view, pixel


cdef inline Array _constant(const Step* step) noexcept nogil:
    """`bias` holds it as [row][pixel][channel], and the windows' strides are its extents."""
    cdef Array array
    memset(&array, 0, sizeof(array))
    array.data = <char*>step.bias
    array.length, array.channel_stride = step.window[Z].stride, 4
    array.width = step.window[X].stride * array.length
    array.pixel_stride = 4 * step.channels
    array.row_stride = array.width * array.pixel_stride
    return array


cdef inline inlined _fill_planes(Patch target, Patch source, i64 pixels, i64 count) noexcept nogil:
    cdef i64 c, x
    for c in range(count):
        for x in range(pixels):
            target.data[c * target.channel_stride + x] = source.data[c * source.channel_stride]


cdef inline inlined _remap_run(
    const Job* job, const Reader* reader, const Runs* r, const int32_t** tables, i64 y, i64 line
) noexcept nogil:
    cdef const Step* step = job.step
    cdef const int32_t* places = tables[r.along]
    cdef i64 row = tables[Y][y % step.window[Y].dilation], period = step.window[r.along].dilation
    cdef i64 first = tables[r.middle][line % step.window[r.middle].dilation]
    cdef i64 spacing = reader.array.length if r.along == X else 1
    cdef i64 c = r.box.first_channel, channels = r.box.last_channel - c, run, most
    cdef i64 x = r.box.left, i = x % period, right = r.box.right
    cdef Patch source, target
    source.pixel_stride = reader.array.pixel_stride // 4
    source.channel_stride = reader.array.channel_stride // 4
    first *= 1 if r.along == X else reader.array.length
    while x < right:
        source.data = <float*>fetch(reader, row, first + places[i] * spacing, &most)
        source.data += c * source.channel_stride
        target = patch_of(job.out, y, line * job.out.length + x, c)
        most, run = min(most, right - x, period - i) if spacing == 1 else 1, 1
        while run < most and places[i + run] == places[i] + run:
            run += 1
        if step.planar and run == 1:
            run = right - x if period == 1 else 1
            _fill_planes(target, source, run, channels)
        else:
            copy_patch(target, source, run, channels)
        x, i = x + run, i + run if i + run < period else 0


cdef inline outlined remap(const Job* job) noexcept nogil:
    """`weights` has a table of int32 for each axis. It repeats, and is as long as the window's
    dilation."""
    cdef Array constant = _constant(job.step)
    cdef Reader reader = open_reader(job, job.array if job.array != NULL else &constant)
    cdef Runs r = share_runs(job, False)
    cdef const int32_t* tables[3]
    cdef i64 y, line
    tables[Y] = <const int32_t*>job.step.weights
    tables[X] = tables[Y] + job.step.window[Y].dilation
    tables[Z] = tables[X] + job.step.window[X].dilation
    for y in range(r.box.top, r.box.bottom):
        for line in range(r.first, r.last):
            _remap_run(job, &reader, &r, tables, y, line)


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
