from rowband.engine.structs cimport i64

# `on_caller` says whether this is the thread that called run_parts.
ctypedef void (*Task)(void* context, i64 part, bint on_caller) noexcept nogil
ctypedef void (*Waiting)(void* context) noexcept nogil

cdef void run_parts(Task task, Waiting waiting, void* context, i64 parts) noexcept nogil
cdef void recruit_again() noexcept nogil
