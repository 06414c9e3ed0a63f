# How the threads of a team divide each step. Cores differ in speed, by design or because they are
# shared, so the shares follow the speeds that earlier steps have shown. No bit depends on a share.
from libc.math cimport fabs

from rowband.engine.structs cimport WHOLE, i64


cdef extern from *:
    """
    static __thread float rowband_leads[256];
    """
    # By how much each part is faster than their mean. A calling thread keeps its own.
    float leads "rowband_leads"[256]

cdef enum:
    MOST_PARTS = 256
    SHORTEST_NANOSECONDS = 10_000  # a quicker step shows only overheads
    MEMORY_NANOSECONDS = 1_500_000  # after which an old speed has faded


cdef struct Balance:
    i64 parts
    i64 cuts[MOST_PARTS + 1]  # out of WHOLE


cdef struct Report:
    # Of one part of one step.
    double done  # its fraction of the step, or 0 if that says nothing of its thread
    i64 nanoseconds
    char apart[48]


cdef inline void _move_cuts(Balance* balance) noexcept nogil:
    """Data changes cores with a cut, so one moves only for a clear difference."""
    cdef i64 parts = balance.parts, part
    cdef double total = 0, before = 0, most = 0, held
    for part in range(parts):
        total += 1 + leads[part]
    for part in range(parts):
        held = <double>(balance.cuts[part + 1] - balance.cuts[part]) / WHOLE
        most = max(most, fabs(1 + leads[part] - held * total))
    for part in range(1, parts if most > 0.03 else 0):
        before += 1 + leads[part - 1]
        balance.cuts[part] = <i64>(WHOLE * before / total)


cdef inline void begin_balance(Balance* balance, i64 parts) noexcept nogil:
    cdef i64 part
    balance.parts = parts
    for part in range(parts + 1):
        balance.cuts[part] = WHOLE * part // parts
    _move_cuts(balance)


cdef inline void learn(Balance* balance, const Report* reports) noexcept nogil:
    """A thread that the system held up counts for little, since each step's say is bounded."""
    cdef i64 parts = balance.parts, least = reports[0].nanoseconds, part
    cdef double mean = 0, weight, speed
    for part in range(parts):
        least = min(least, reports[part].nanoseconds)
        if least < SHORTEST_NANOSECONDS or not reports[part].done:
            return
        mean += reports[part].done / reports[part].nanoseconds / parts
    weight = min(<double>least / MEMORY_NANOSECONDS, 0.25)
    for part in range(parts):
        speed = min(max(reports[part].done / reports[part].nanoseconds / mean, 0.6), 1.4)
        leads[part] += <float>(weight * (speed - 1 - leads[part]))
    _move_cuts(balance)
