# Which part of a job one thread of a team computes. The shares of all parts tile the job exactly.
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport WHOLE, Box, Job, View, X, Z, ceil_div, i64, pixel


cdef struct Range:
    i64 first, last


cdef inline Range share(const Job* job, i64 count, bint divided) noexcept nogil:
    """This part's run of `count` units, or all of them if another axis is the divided one."""
    cdef Range units
    units.first = 0
    units.last = count
    if divided and job.parts > 1 and count:
        units.first = (count * job.cuts[0] + WHOLE // 2) // WHOLE
        units.last = (count * job.cuts[1] + WHOLE // 2) // WHOLE
        job.done[0] += <double>(units.last - units.first) / count
    return units


cdef inline Box _share_box(const Job* job, bint by_pixels, i64 left, i64 right) noexcept nogil:
    """A share by whole vectors of channels, by rows if they divide well, or else by columns."""
    cdef i64 rows = job.bottom - job.top, columns = right - left
    cdef bint by_rows = rows % job.parts == 0 or rows >= min(columns, 4 * job.parts)
    cdef Range y = share(job, rows, by_pixels and by_rows)
    cdef Range x = share(job, columns, by_pixels and not by_rows)
    cdef Range vectors = share(job, ceil_div(job.step.channels, LANES), not by_pixels)
    cdef Box box
    box.top, box.bottom = job.top + y.first, job.top + y.last
    box.left, box.right = left + x.first, left + x.last
    box.first_channel = min(vectors.first * LANES, job.step.channels)
    box.last_channel = min(vectors.last * LANES, job.step.channels)
    return box


cdef inline Box share_box(const Job* job) noexcept nogil:
    return _share_box(job, not job.step.by_channels, job.left, job.right)


cdef inline Box share_pixels(const Job* job) noexcept nogil:
    """For a kernel that makes all of a pixel's channels together."""
    return _share_box(job, True, job.left, job.right)


cdef inline Box share_columns(const Job* job, bint whole_pixels) noexcept nogil:
    """Its left and right count columns, and not pixels."""
    whole_pixels = whole_pixels or not job.step.by_channels
    return _share_box(job, whole_pixels, job.first_column, job.last_column)


cdef struct Runs:
    # A share as runs of neighbouring pixels, along the step's last axis. That is `along`, and the
    # box's left and right lie on it. A row has a run for each of [first, last) on the other axis,
    # `middle`: a volume's lines, or the one run of a picture.
    Box box
    i64 first, last
    int middle, along


cdef inline Runs share_runs(const Job* job, bint whole_pixels) noexcept nogil:
    cdef Runs r
    r.box, r.first, r.last = share_columns(job, whole_pixels), 0, 1
    r.along, r.middle = job.step.last_axis, X + Z - job.step.last_axis
    if r.along == Z:
        r.first, r.last = r.box.left, r.box.right
        r.box.left, r.box.right = 0, job.step.axis[Z].extent
    return r


cdef inline float* in_run(const View* view, i64 y, i64 run, i64 x) noexcept nogil:
    return pixel(view, y, run * view.length + x)
