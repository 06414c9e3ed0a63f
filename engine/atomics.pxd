# Sequentially consistent operations on 64-bit counters, from the compiler's builtins.
from libc.stdint cimport int64_t


cdef extern from * nogil:
    const int _ORDER "__ATOMIC_SEQ_CST"
    const int _RELEASE "__ATOMIC_RELEASE"
    void _store "__atomic_store_n"(int64_t* p, int64_t value, int order)
    bint _swap_if "__sync_bool_compare_and_swap"(int64_t* p, int64_t old, int64_t value)
    int64_t _load "__atomic_load_n"(int64_t* p, int order)
    int64_t _exchange "__atomic_exchange_n"(int64_t* p, int64_t value, int order)
    int64_t _fetch_add "__atomic_fetch_add"(int64_t* p, int64_t value, int order)


cdef inline int64_t atomic_get(int64_t* p) noexcept nogil:
    return _load(p, _ORDER)


cdef inline void atomic_set(int64_t* p, int64_t value) noexcept nogil:
    """Only this is weaker: a thread that sees it also sees all that was written before."""
    _store(p, value, _RELEASE)


cdef inline bint atomic_claim(int64_t* p, int64_t value) noexcept nogil:
    """If it is zero."""
    return not atomic_get(p) and _swap_if(p, 0, value)


cdef inline int64_t atomic_swap(int64_t* p, int64_t value) noexcept nogil:
    return _exchange(p, value, _ORDER)


cdef inline int64_t atomic_add(int64_t* p, int64_t value) noexcept nogil:
    """Returns the value before the addition."""
    return _fetch_add(p, value, _ORDER)
