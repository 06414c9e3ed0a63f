# Which core a thread runs on, where the system tells. Linux may wake a thread on its waker's core
# while others are idle, as it often does in a virtual machine, and leave it there for a long time.
cdef extern from * nogil:
    """
    #include <sched.h>
    #ifdef __linux__
    #define rowband_core sched_getcpu
    static inline void rowband_leave_core(int core) {
        cpu_set_t allowed, others;
        if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
        others = allowed;
        CPU_CLR(core, &others);
        if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof others, &others) == 0)
            sched_setaffinity(0, sizeof allowed, &allowed);
    }
    #else
    #define rowband_core() (-1)
    #define rowband_leave_core(core)
    #endif
    """
    int current_core "rowband_core"()
    # Moves to another core of the thread's affinity mask, which is then as it was.
    void leave_core "rowband_leave_core"(int core)
