"""A persistent pool of threads that survives fork.

The caller is thread 0. Thread i takes part i first, which keeps its data in its own cache from one
step to the next, and then any part that nobody has begun. So a call never waits for a thread to
wake or to exist, and a caller that finds the pool busy simply does all of its parts itself.
"""
from libc.string cimport memset
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec

from rowband.engine.atomics cimport atomic_add, atomic_get, atomic_swap
from rowband.engine.placement cimport current_core, leave_core
from rowband.engine.simd cimport KERNEL_MODE, set_mode, spin_pause


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t)
    int pthread_atfork(void*, void*, void (*)() noexcept nogil)
    int pthread_sigmask(int, const sigset_t*, sigset_t*)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_signal(pthread_cond_t*)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from *:
    """
    /* Exported, because threadpoolctl knows a library by its file name and by a symbol. */
    __attribute__((visibility("default"))) int64_t rowband_thread_limit;
    """
    i64 limit "rowband_thread_limit"  # 0 for none; unlike the pool, it outlasts a fork

cdef enum:
    MOST_THREADS = 256
    # Waking a thread takes tens of microseconds, so threads spin through short gaps.
    PAUSE_NANOSECONDS = 20_000  # then each turn offers the core to other threads
    IDLE_NANOSECONDS = 150_000  # then a thread sleeps, if no parts are running
    BUSY_NANOSECONDS = 2_000_000  # then a thread sleeps in any case
    NAP_NANOSECONDS = 100_000


cdef struct Worker:
    i64 calls, sleeping
    i64 unclaimed  # the part with this worker's number
    pthread_mutex_t mutex
    pthread_cond_t wake
    char apart[128]


cdef struct Pool:
    i64 busy, threads, parts, workers_in_use, callers_core
    Task task
    void* context
    char apart[128]
    i64 unfinished
    char also_apart[128]
    Worker workers[MOST_THREADS]


cdef Pool pool


cdef i64 nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <i64>now.tv_sec * 1_000_000_000 + now.tv_nsec


cdef void take_parts(i64 worker) noexcept nogil:
    # The task is read only once a part is claimed: until then it may be the next call's.
    cdef i64 parts = atomic_get(&pool.parts), turn
    cdef i64* unclaimed
    if worker >= atomic_get(&pool.workers_in_use):
        return
    for turn in range(parts):
        unclaimed = &pool.workers[(worker + turn) % parts].unclaimed
        if atomic_get(unclaimed) and atomic_swap(unclaimed, 0):
            pool.task(pool.context, (worker + turn) % parts, worker == 0)
            atomic_add(&pool.unfinished, -1)


cdef inline void spin(i64 waited) noexcept nogil:
    if waited < PAUSE_NANOSECONDS:
        spin_pause()
    else:
        sched_yield()


cdef void await_call(Worker* worker, i64 seen) noexcept nogil:
    cdef i64 started = nanoseconds(), active = started, now
    while atomic_get(&worker.calls) == seen:
        now = nanoseconds()
        if now - started > PAUSE_NANOSECONDS and atomic_get(&pool.busy):
            active = now
        if now - active < IDLE_NANOSECONDS and now - started < BUSY_NANOSECONDS:
            spin(now - started)
            continue
        pthread_mutex_lock(&worker.mutex)
        atomic_swap(&worker.sleeping, 1)
        while atomic_get(&worker.calls) == seen:
            pthread_cond_wait(&worker.wake, &worker.mutex)
        atomic_swap(&worker.sleeping, 0)
        pthread_mutex_unlock(&worker.mutex)


cdef void* work(void* number) noexcept nogil:
    cdef Worker* worker = &pool.workers[<size_t>number]
    cdef i64 seen
    cdef int core
    set_mode(KERNEL_MODE)
    while True:
        seen = atomic_get(&worker.calls)
        core = current_core()
        if core == atomic_get(&pool.callers_core):
            leave_core(core)
        take_parts(<size_t>number)
        await_call(worker, seen)


cdef void start_threads(i64 wanted) noexcept nogil:
    """As many as the system allows. They block signals, which are the interpreter's to handle."""
    cdef sigset_t everything, before
    cdef pthread_t thread
    cdef Worker* worker
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &before)
    while pool.threads < wanted:
        worker = &pool.workers[pool.threads + 1]
        pthread_mutex_init(&worker.mutex, NULL)
        pthread_cond_init(&worker.wake, NULL)
        if pthread_create(&thread, NULL, work, <void*><size_t>(pool.threads + 1)) != 0:
            break
        pthread_detach(thread)
        pool.threads += 1
    pthread_sigmask(SIG_SETMASK, &before, NULL)


cdef void call(Worker* worker) noexcept nogil:
    atomic_add(&worker.calls, 1)
    if atomic_get(&worker.sleeping):
        pthread_mutex_lock(&worker.mutex)
        pthread_mutex_unlock(&worker.mutex)
        pthread_cond_signal(&worker.wake)


cdef void await_parts(Waiting waiting, void* context) noexcept nogil:
    cdef i64 started = nanoseconds(), waited
    cdef timespec nap
    nap.tv_sec, nap.tv_nsec = 0, NAP_NANOSECONDS
    while atomic_get(&pool.unfinished):
        waited = nanoseconds() - started
        if waited < BUSY_NANOSECONDS:
            spin(waited)
        else:
            nanosleep(&nap, NULL)
            if waiting != NULL:
                waiting(context)


cdef void run_parts(Task task, Waiting waiting, void* context, i64 parts) noexcept nogil:
    """Run every part once. While the caller waits long for others, it calls `waiting`."""
    cdef i64 part, workers = min(parts, atomic_get(&limit) or parts)
    if workers == 1 or parts > MOST_THREADS or atomic_swap(&pool.busy, 1):
        for part in range(parts):
            task(context, part, True)
        return
    atomic_swap(&pool.callers_core, current_core())
    if pool.threads < workers - 1:
        start_threads(workers - 1)
    pool.task, pool.context = task, context
    atomic_swap(&pool.parts, parts)
    if pool.workers_in_use != workers:
        atomic_swap(&pool.workers_in_use, workers)
    atomic_swap(&pool.unfinished, parts)
    for part in range(1, parts):
        atomic_swap(&pool.workers[part].unclaimed, 1)
    for part in range(1, min(workers, pool.threads + 1)):
        call(&pool.workers[part])
    task(context, 0, True)
    atomic_add(&pool.unfinished, -1)
    take_parts(0)
    await_parts(waiting, context)
    atomic_swap(&pool.busy, 0)


cdef void forget_threads() noexcept nogil:
    memset(&pool, 0, sizeof(pool))


def thread_limit():
    return atomic_get(&limit)


def limit_threads(count):
    """Let no more than `count` threads take the parts of a call, or any number if it is 0."""
    atomic_swap(&limit, min(count, MOST_THREADS))


pthread_atfork(NULL, NULL, forget_threads)

most_threads = MOST_THREADS
