/* Included first, this lets the kernels for AVX-512 and VNNI be built for a CPU with only AVX2.
 * It has the intrinsics that simd.h uses, each as Intel's guide defines it. */
#define _GNU_SOURCE 1 /* as Python.h, which comes later, would */
#include <immintrin.h>
#include <stdint.h>

#define EMULATED static __attribute__((noinline, unused))
#define EACH(type, lane) type r; for (int i = 0; i < 16; i++) r[i] = (lane); return r

EMULATED void vpdpwssd(int lanes, uint32_t *sum, const int16_t *a, const int16_t *b) {
    for (int i = 0; i < 2 * lanes; i++) sum[i / 2] += a[i] * b[i];
}
EMULATED void vpdpbusd(int lanes, uint32_t *sum, const uint8_t *a, const int8_t *b) {
    for (int i = 0; i < 4 * lanes; i++) sum[i / 4] += a[i] * b[i];
}
#define VNNI_SUM(name, code, sum, a, b) name(LANES, (void *)&sum, (void *)&a, (void *)&b)

#ifdef WITH_16_LANES
#define __AVX512F__
typedef float floats __attribute__((vector_size(64)));
typedef int32_t ints __attribute__((vector_size(64)));
typedef int16_t shorts __attribute__((vector_size(32)));
typedef int8_t bytes __attribute__((vector_size(16)));

EMULATED floats greater(floats a, floats b) { EACH(floats, a[i] > b[i] ? a[i] : b[i]); }
EMULATED floats lesser(floats a, floats b) { EACH(floats, a[i] < b[i] ? a[i] : b[i]); }
EMULATED floats fused(floats a, floats b, floats c) { EACH(floats, __builtin_fmaf(a[i], b[i], c[i])); }
EMULATED floats roots(floats a) { EACH(floats, __builtin_sqrtf(a[i])); }
EMULATED floats masked_load(int m, const float *p) { EACH(floats, m >> i & 1 ? p[i] : 0); }
EMULATED void masked_store(float *p, int m, floats a) {
    for (int i = 0; i < 16; i++) if (m >> i & 1) p[i] = a[i];
}
EMULATED int compared(floats a, floats b, int how) {
    int m = 0;
    if (how != _CMP_UNORD_Q && how != _CMP_NLT_UQ) __builtin_trap();
    for (int i = 0; i < 16; i++)
        m |= (how == _CMP_UNORD_Q ? __builtin_isunordered(a[i], b[i]) : !(a[i] < b[i])) << i;
    return m;
}
EMULATED floats permuted(floats a, ints at, floats b) { EACH(floats, (at[i] & 16 ? b : a)[at[i] & 15]); }
EMULATED floats unpacked(floats a, floats b, int half) {
    EACH(floats, (i & 1 ? b : a)[(i & 12) + half + i % 4 / 2]);
}
EMULATED floats shuffled(floats a, floats b, int by) {
    EACH(floats, (i & 2 ? b : a)[(i & 12) + (by >> i % 4 * 2 & 3)]);
}
EMULATED floats shuffled_fours(floats a, floats b, int by) {
    EACH(floats, (i & 8 ? b : a)[(by >> i / 4 * 2 & 3) * 4 + i % 4]);
}
EMULATED ints rounded(floats a) { EACH(ints, _mm_cvtss_si32(_mm_set_ss(a[i]))); }
EMULATED shorts narrowed(ints a) { EACH(shorts, a[i] < -32768 ? -32768 : a[i] > 32767 ? 32767 : a[i]); }
EMULATED bytes truncated(ints a) { EACH(bytes, a[i]); }
EMULATED ints paired(__m512i a, __m512i b) {
    ints r = {0};
    vpdpwssd(16, (void *)&r, (void *)&a, (void *)&b);
    return r;
}

#define _mm512_max_ps greater
#define _mm512_min_ps lesser
#define _mm512_fmadd_ps fused
#define _mm512_sqrt_ps roots
#define _mm512_maskz_loadu_ps masked_load
#define _mm512_mask_storeu_ps masked_store
#define _mm512_cmp_ps_mask compared
#define _mm512_permutex2var_ps(a, at, b) permuted(a, (ints)(at), b)
#define _mm512_unpacklo_ps(a, b) unpacked(a, b, 0)
#define _mm512_unpackhi_ps(a, b) unpacked(a, b, 2)
#define _mm512_shuffle_ps shuffled
#define _mm512_shuffle_f32x4 shuffled_fours
#define _mm512_cvtps_epi32 rounded
#define _mm512_cvtsepi32_epi16(a) ((__m256i)narrowed(a))
#define _mm512_cvtepi32_epi8(a) ((__m128i)truncated((ints)(a)))
#define _mm512_madd_epi16 paired
#endif
