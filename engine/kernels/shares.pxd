# Which part of a job one thread of a team computes. The shares of all parts tile the job exactly.
from rowband.engine.simd cimport LANES
from rowband.engine.structs cimport WHOLE, Box, Job, ceil_div, i64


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


cdef inline Box _share_box(const Job* job, bint by_pixels) noexcept nogil:
    """A share by whole vectors of channels, by rows if they divide well, or else by columns."""
    cdef i64 rows = job.bottom - job.top, columns = job.right - job.left
    cdef bint by_rows = rows % job.parts == 0 or rows >= min(columns, 4 * job.parts)
    cdef Range y = share(job, rows, by_pixels and by_rows)
    cdef Range x = share(job, columns, by_pixels and not by_rows)
    cdef Range vectors = share(job, ceil_div(job.step.channels, LANES), not by_pixels)
    cdef Box box
    box.top, box.bottom = job.top + y.first, job.top + y.last
    box.left, box.right = job.left + x.first, job.left + x.last
    box.first_channel = min(vectors.first * LANES, job.step.channels)
    box.last_channel = min(vectors.last * LANES, job.step.channels)
    return box


cdef inline Box share_box(const Job* job) noexcept nogil:
    return _share_box(job, not job.step.by_channels)


cdef inline Box share_pixels(const Job* job) noexcept nogil:
    """For a kernel that makes all of a pixel's channels together."""
    return _share_box(job, True)
