"""What NumPy does not tell of the CPU."""

cdef extern from *:
    """
    #ifdef __x86_64__
    #include <cpuid.h>
    static int rowband_has_avx_vnni(void) {
        unsigned a, b, c, d;
        return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1
            && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
    }
    #else
    #define rowband_has_avx_vnni() 0
    #endif
    """
    bint _has_avx_vnni "rowband_has_avx_vnni"()

has_avx_vnni = _has_avx_vnni()
