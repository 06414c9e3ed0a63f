"""A persistent pool of threads that survives fork.

A caller takes a slot for its task, and recruits workers that no other caller has. Its i-th worker
takes part i first, which keeps its data in its own cache from one step to the next, and then any
part that nobody has begun. So a call never waits for a thread to wake or to exist. Callers and
their workers together keep to the cores, so under a full load each caller does its own parts.
"""
from libc.string cimport memset

from rowband.engine cimport system
from rowband.engine.atomics cimport atomic_add, atomic_claim, atomic_get, atomic_set, atomic_swap
from rowband.engine.simd cimport KERNEL_MODE, prefetch_far, set_mode, spin_pause
from rowband.engine.structs cimport CACHE_LINE
from rowband.engine.system cimport current_core, leave_core, nanoseconds


cdef extern from *:
    """
    /* Exported, because threadpoolctl knows a library by its file name and by a symbol. */
    EXPORTED int64_t rowband_thread_limit;
    static __thread int rowband_counted, rowband_sharing;
    static __thread void *rowband_own_slot;
    """
    # Each thread's own: whether it is among the running; and whether it is in a task that threads
    # share, inside which it shares no other.
    bint counted "rowband_counted"
    bint sharing "rowband_sharing"
    void* own_slot "rowband_own_slot"
    i64 limit "rowband_thread_limit"  # 0 for none; unlike the pool, it outlasts a fork

cdef enum:
    MOST_THREADS = 256
    MOST_SLOTS = 64
    CONTEXT_LINES = 4
    # Waking a thread takes tens of microseconds, so threads spin through short gaps.
    PAUSE_NANOSECONDS = 20_000  # then each turn offers the core to other threads
    IDLE_NANOSECONDS = 150_000  # then a thread sleeps, if no parts are running
    BUSY_NANOSECONDS = 2_000_000  # then a thread sleeps in any case
    NAP_NANOSECONDS = 100_000


cdef struct Worker:
    i64 calls, sleeping
    bint started  # only its owner looks
    i64 post  # its slot's number times MOST_THREADS, plus its first part
    i64 context  # the address of that slot's, only to be prefetched
    system.Bell bell
    char apart[128]


cdef struct Flag:
    i64 unclaimed
    char apart[120]


cdef struct Slot:
    i64 busy, parts, callers_core
    i64 wanted, recruited  # workers
    Task task
    void* context
    char apart[128]
    i64 unfinished
    char also_apart[128]
    Flag flags[MOST_THREADS]  # of each part


cdef struct Pool:
    i64 running  # callers, and the workers that they have
    i64 owners[MOST_THREADS]  # of each worker: 1 more than its slot's number, or 0
    char apart[128]
    Worker workers[MOST_THREADS]
    Slot slots[MOST_SLOTS]


cdef Pool pool
cdef i64 cores = 1


cdef void take_parts(Slot* slot, i64 first, bint on_caller) noexcept nogil:
    # The task is read only once a part is claimed: until then it may be the next call's.
    cdef i64 parts = atomic_get(&slot.parts), turn
    cdef i64* unclaimed
    if first > atomic_get(&slot.wanted):
        return
    for turn in range(parts):
        unclaimed = &slot.flags[(first + turn) % parts].unclaimed
        if (turn == 0 and not on_caller or atomic_get(unclaimed)) and atomic_swap(unclaimed, 0):
            slot.task(slot.context, (first + turn) % parts, on_caller)
            atomic_add(&slot.unfinished, -1)


cdef inline void spin(i64 waited) noexcept nogil:
    if waited < PAUSE_NANOSECONDS:
        spin_pause()
    else:
        system.yield_core()


cdef void await_call(Worker* worker, Slot* slot, i64 seen) noexcept nogil:
    cdef i64 started = nanoseconds(), active = started, now
    while atomic_get(&worker.calls) == seen:
        now = nanoseconds()
        if now - started > PAUSE_NANOSECONDS and atomic_get(&slot.busy):
            active = now
        if now - active < IDLE_NANOSECONDS and now - started < BUSY_NANOSECONDS:
            spin(now - started)
            continue
        system.lock_bell(&worker.bell)
        atomic_swap(&worker.sleeping, 1)
        while atomic_get(&worker.calls) == seen:
            system.await_bell(&worker.bell)
        atomic_swap(&worker.sleeping, 0)
        system.unlock_bell(&worker.bell)


cdef void* work(void* number) noexcept nogil:
    cdef Worker* worker = &pool.workers[<size_t>number]
    cdef i64 seen, post, line
    cdef int core
    cdef Slot* slot
    global sharing
    sharing = True
    set_mode(KERNEL_MODE)
    while True:
        seen, post = atomic_get(&worker.calls), atomic_get(&worker.post)
        slot, core = &pool.slots[post // MOST_THREADS], current_core()
        # Each of these lines may have to come from a far core, so they are asked for together.
        prefetch_far(&slot.flags[post % MOST_THREADS])
        for line in range(CONTEXT_LINES):
            prefetch_far(<char*>atomic_get(&worker.context) + line * CACHE_LINE)
        if core == atomic_get(&slot.callers_core):
            leave_core(core)
        take_parts(slot, post % MOST_THREADS, False)
        await_call(worker, slot, seen)


cdef bint start_worker(i64 number) noexcept nogil:
    """If the system allows."""
    cdef Worker* worker = &pool.workers[number]
    system.init_bell(&worker.bell)
    worker.started = system.start_thread(work, <void*><size_t>number)
    return worker.started


cdef void call(Worker* worker) noexcept nogil:
    atomic_add(&worker.calls, 1)
    if atomic_get(&worker.sleeping):
        system.lock_bell(&worker.bell)
        system.unlock_bell(&worker.bell)
        system.ring_bell(&worker.bell)


cdef void recruit(Slot* slot) noexcept nogil:
    """Free workers, while there are cores for them. A lone caller gets all that it asks."""
    cdef i64 number, owner = 1 + slot - pool.slots, room = max(atomic_get(&cores), slot.wanted + 1)
    for number in range(MOST_THREADS):
        if slot.recruited == slot.wanted or atomic_get(&pool.running) >= room:
            return
        if not atomic_claim(&pool.owners[number], owner):
            continue
        slot.recruited += 1
        atomic_add(&pool.running, 1)
        atomic_set(&pool.workers[number].post, (owner - 1) * MOST_THREADS + slot.recruited)
        atomic_set(&pool.workers[number].context, <i64>slot.context)
        if not pool.workers[number].started and not start_worker(number):
            slot.wanted = slot.recruited
            return
        call(&pool.workers[number])


cdef void dismiss(Slot* slot) noexcept nogil:
    cdef i64 number = 0, owner = 1 + slot - pool.slots
    atomic_add(&pool.running, -slot.recruited)
    while slot.recruited:
        if atomic_get(&pool.owners[number]) == owner:
            atomic_set(&pool.owners[number], 0)
            slot.recruited -= 1
        number += 1
    atomic_set(&slot.busy, 0)


cdef void recruit_again() noexcept nogil:
    """From a long task on its caller, which may have begun while the cores were taken."""
    if own_slot != NULL:
        recruit(<Slot*>own_slot)


cdef void await_parts(Slot* slot, Waiting waiting, void* context) noexcept nogil:
    cdef i64 started = nanoseconds(), waited
    while atomic_get(&slot.unfinished):
        waited = nanoseconds() - started
        if waited < BUSY_NANOSECONDS:
            spin(waited)
        else:
            system.nap(NAP_NANOSECONDS)
            if waiting != NULL:
                waiting(context)


cdef Slot* take_slot() noexcept nogil:
    cdef i64 number
    for number in range(MOST_SLOTS):
        if atomic_claim(&pool.slots[number].busy, 1):
            return &pool.slots[number]
    return NULL


cdef void share_parts(
    Slot* slot, Task task, Waiting waiting, void* context, i64 parts, i64 workers
) noexcept nogil:
    cdef i64 part
    global own_slot, sharing
    own_slot, sharing = slot, True
    slot.task, slot.context = task, context
    atomic_set(&slot.callers_core, current_core())
    atomic_set(&slot.parts, parts)
    atomic_set(&slot.wanted, workers)
    atomic_set(&slot.unfinished, parts - 1)
    for part in range(1, parts):
        atomic_set(&slot.flags[part].unclaimed, 1)
    recruit(slot)
    task(context, 0, True)
    take_parts(slot, 0, True)
    own_slot = NULL
    await_parts(slot, waiting, context)
    sharing = False
    dismiss(slot)


cdef void run_parts(Task task, Waiting waiting, void* context, i64 parts) noexcept nogil:
    """Run every part once. While the caller waits long for others, it calls `waiting`."""
    cdef i64 part, threads = min(parts, atomic_get(&limit) or parts)
    cdef bint arriving = not counted and not sharing
    cdef Slot* slot = NULL
    global counted
    if arriving:
        counted = True
        atomic_add(&pool.running, 1)
    if 1 < threads and parts <= MOST_THREADS and not sharing:
        slot = take_slot()
    if slot != NULL:
        share_parts(slot, task, waiting, context, parts, threads - 1)
    else:
        for part in range(parts):
            task(context, part, True)
    if arriving:
        counted = False
        atomic_add(&pool.running, -1)


cdef void forget_threads() noexcept nogil:
    """Only the slots that were used are touched, so that the others take no memory."""
    cdef i64 number
    memset(&pool, 0, <char*>pool.slots - <char*>&pool)
    pool.running = counted
    for number in range(MOST_SLOTS):
        if pool.slots[number].parts:
            memset(&pool.slots[number], 0, sizeof(Slot))


def use_cores(i64 count):
    atomic_set(&cores, count)


def thread_limit():
    return atomic_get(&limit)


def limit_threads(count):
    """Let no more than `count` threads take the parts of a call, or any number if it is 0."""
    atomic_swap(&limit, min(count, MOST_THREADS))


system.after_fork(forget_threads)

most_threads = MOST_THREADS
