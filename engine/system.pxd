# The operating system, as system.h gives it.
from libc.stdint cimport int64_t, intptr_t


cdef extern from "system.h" nogil:
    # What a thread sleeps on. It holds the lock when it begins to wait, and again when it wakes.
    ctypedef struct Bell:
        pass
    void init_bell(Bell* bell)
    void lock_bell(Bell* bell)
    void unlock_bell(Bell* bell)
    void await_bell(Bell* bell)
    void ring_bell(Bell* bell)

    # Whether the system allowed it. Nobody joins the thread.
    bint start_thread(void* (*run)(void*) noexcept nogil, void* argument)
    void after_fork(void (*in_child)() noexcept nogil)
    void yield_core()
    # The thread's core, or -1. Linux may wake a thread on its waker's core while others are idle,
    # as it often does in a virtual machine, and leave it there for a long time.
    int current_core()
    # Moves to another core of the thread's affinity mask, which is then as it was.
    void leave_core(int core)

    int64_t nanoseconds()
    void nap(int64_t nanoseconds)  # under a second

    # Both kinds of memory are NULL if refused. Lines are those of the cache.
    const int HUGE_PAGE
    void* allocate_lines(size_t size)
    void free_lines(void* data)
    void* map_pages(size_t size)  # a multiple of 64 KiB, on huge pages where the system has them
    void unmap_pages(void* data, size_t size)
    # Whether the system may now take the pages when it is short of memory, until they are written.
    bint offer_back(void* data, size_t size)
    # Those of a shared mapping stay in the file cache, but leave the process's resident memory.
    void drop_pages(void* data, size_t size)

    # On Windows, a transfer moves its handle's position. A borrowed handle has its own, and is
    # minus an errno if it cannot be had.
    intptr_t handle_of(int descriptor)
    intptr_t borrow_file(int descriptor, bint writing)
    void return_file(intptr_t handle)
    # The bytes moved, which fall short only where a read meets the end; or minus an errno.
    int64_t move_at(intptr_t handle, char* data, int64_t size, int64_t offset, bint writing)
