/* What the engine asks of the operating system: threads, clocks, memory and files.
 * system.pxd says what each function does. */
#ifndef ROWBAND_SYSTEM_H
#define ROWBAND_SYSTEM_H

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>

#define HUGE_PAGE (2 << 20)
/* macOS refuses to move 2 GiB in one call, and Windows counts in 32 bits. */
#define MOST_MOVED (1 << 30)

typedef void *(*ThreadMain)(void *);

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#define NOGDI
#define NOMINMAX
#include <io.h>
#include <malloc.h>
#include <windows.h>
#undef far
#undef near

#define EXPORTED __declspec(dllexport)

typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE ring;
} Bell;

static inline void init_bell(Bell *b) { *b = (Bell){SRWLOCK_INIT, CONDITION_VARIABLE_INIT}; }
static inline void lock_bell(Bell *b) { AcquireSRWLockExclusive(&b->lock); }
static inline void unlock_bell(Bell *b) { ReleaseSRWLockExclusive(&b->lock); }
static inline void await_bell(Bell *b) { SleepConditionVariableSRW(&b->ring, &b->lock, INFINITE, 0); }
static inline void ring_bell(Bell *b) { WakeConditionVariable(&b->ring); }

/* On 64 bits the two kinds of function are called alike. */
static inline int start_thread(ThreadMain run, void *argument) {
    HANDLE thread = CreateThread(NULL, 0, (LPTHREAD_START_ROUTINE)(void *)run, argument, 0, NULL);
    return thread && CloseHandle(thread);
}

static inline void after_fork(void (*in_child)(void)) {}
static inline void yield_core(void) { SwitchToThread(); }

static inline int64_t nanoseconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    int64_t seconds = now.QuadPart / rate.QuadPart, rest = now.QuadPart % rate.QuadPart;
    return seconds * 1000000000 + rest * 1000000000 / rate.QuadPart;
}

/* Sleep() would last until the next tick of the clock, 16 ms away. */
static inline void nap(int64_t duration) {
    LARGE_INTEGER due = {.QuadPart = -duration / 100};
    DWORD precise = 2; /* CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, from Windows 10 1803 on */
    HANDLE timer = CreateWaitableTimerExW(NULL, NULL, precise, TIMER_ALL_ACCESS);
    if (timer && SetWaitableTimer(timer, &due, 0, NULL, NULL, 0)) WaitForSingleObject(timer, INFINITE);
    else yield_core();
    if (timer) CloseHandle(timer);
}

static inline void *allocate_lines(size_t size) { return _aligned_malloc(size, 64); }
static inline void free_lines(void *data) { _aligned_free(data); }
static inline void *map_pages(size_t size) {
    return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}
static inline void unmap_pages(void *data, size_t size) { VirtualFree(data, 0, MEM_RELEASE); }
/* Pages that are offered still count against the commit limit, so they are better freed. */
static inline int offer_back(void *data, size_t size) { return 0; }
/* Unlocking pages that are not locked takes them out of the working set. */
static inline void drop_pages(void *data, size_t size) { VirtualUnlock(data, size); }

static inline int last_errno(void) {
    switch (GetLastError()) {
    case ERROR_DISK_FULL: case ERROR_HANDLE_DISK_FULL: case ERROR_DISK_QUOTA_EXCEEDED: return ENOSPC;
    case ERROR_FILE_TOO_LARGE: return EFBIG;
    case ERROR_ACCESS_DENIED: case ERROR_LOCK_VIOLATION: case ERROR_SHARING_VIOLATION: return EACCES;
    default: return EIO;
    }
}

static inline intptr_t handle_of(int file) { return _get_osfhandle(file); }

static inline intptr_t borrow_file(int file, int writing) {
    DWORD shared = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    HANDLE own = ReOpenFile((HANDLE)handle_of(file), writing ? GENERIC_WRITE : GENERIC_READ, shared, 0);
    return own == INVALID_HANDLE_VALUE ? -last_errno() : (intptr_t)own;
}
static inline void return_file(intptr_t handle) { CloseHandle((HANDLE)handle); }

static inline int64_t move_some(intptr_t handle, char *data, int64_t size, int64_t at, int writing) {
    OVERLAPPED place = {.Offset = (DWORD)at, .OffsetHigh = (DWORD)(at >> 32)};
    DWORD done;
    if (writing ? WriteFile((HANDLE)handle, data, size, &done, &place)
                : ReadFile((HANDLE)handle, data, size, &done, &place)) return done;
    return GetLastError() == ERROR_HANDLE_EOF ? 0 : -last_errno();
}

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t ring;
} Bell;

static inline void init_bell(Bell *b) {
    pthread_mutex_init(&b->lock, NULL);
    pthread_cond_init(&b->ring, NULL);
}
static inline void lock_bell(Bell *b) { pthread_mutex_lock(&b->lock); }
static inline void unlock_bell(Bell *b) { pthread_mutex_unlock(&b->lock); }
static inline void await_bell(Bell *b) { pthread_cond_wait(&b->ring, &b->lock); }
static inline void ring_bell(Bell *b) { pthread_cond_signal(&b->ring); }

/* The thread blocks signals, which are the interpreter's to handle. */
static inline int start_thread(ThreadMain run, void *argument) {
    sigset_t everything, before;
    pthread_t thread;
    sigfillset(&everything);
    pthread_sigmask(SIG_SETMASK, &everything, &before);
    int started = pthread_create(&thread, NULL, run, argument) == 0;
    if (started) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static inline void after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }
static inline void yield_core(void) { sched_yield(); }

static inline int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void nap(int64_t duration) { nanosleep(&(struct timespec){0, duration}, NULL); }

static inline void *allocate_lines(size_t size) {
    void *data;
    return posix_memalign(&data, 64, size) == 0 ? data : NULL;
}
static inline void free_lines(void *data) { free(data); }

static inline void *map_pages(size_t size) {
    char *data = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (data == MAP_FAILED) return NULL;
    size_t skipped = -(size_t)data % HUGE_PAGE;
    if (skipped) munmap(data, skipped);
    munmap(data + skipped + size, HUGE_PAGE - skipped);
#ifdef MADV_HUGEPAGE
    madvise(data + skipped, size, MADV_HUGEPAGE);
#endif
    return data + skipped;
}
static inline void unmap_pages(void *data, size_t size) { munmap(data, size); }

#ifndef MADV_FREE
#define MADV_FREE 8 /* Linux's from 4.5 on, which the headers of an old glibc lack */
#endif
static inline int offer_back(void *data, size_t size) { return madvise(data, size, MADV_FREE) == 0; }
static inline void drop_pages(void *data, size_t size) { madvise(data, size, MADV_DONTNEED); }

static inline intptr_t handle_of(int file) { return file; }
static inline intptr_t borrow_file(int file, int writing) { return file < 0 ? -EBADF : file; }
static inline void return_file(intptr_t handle) {}

static inline int64_t move_some(intptr_t handle, char *data, int64_t size, int64_t at, int writing) {
    int64_t done = writing ? pwrite(handle, data, size, at) : pread(handle, data, size, at);
    return done < 0 ? -errno : done;
}

#endif

static inline int64_t move_at(intptr_t handle, char *data, int64_t size, int64_t at, int writing) {
    int64_t moved = 0;
    while (moved < size) {
        int64_t wanted = size - moved < MOST_MOVED ? size - moved : MOST_MOVED;
        int64_t done = move_some(handle, data + moved, wanted, at + moved, writing);
        if (done == 0) return writing ? -EIO : moved;
        if (done > 0) moved += done;
        else if (done != -EINTR) return done;
    }
    return moved;
}

#ifdef __linux__
static inline int current_core(void) { return sched_getcpu(); }
static inline void leave_core(int core) {
    cpu_set_t allowed, others;
    if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    others = allowed;
    CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static inline int current_core(void) { return -1; }
static inline void leave_core(int core) {}
#endif

#endif
