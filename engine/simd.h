/* One vector type and the few operations that C cannot spell portably.
 * Everything follows from the compiler's instruction-set macros. */
#ifndef ROWBAND_SIMD_H
#define ROWBAND_SIMD_H

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#define X86(name) _mm256_##name
#elif defined(__x86_64__)
#define LANES 4
#define REGISTERS 16
#define X86(name) _mm_##name
#elif defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#else
#error "rowband supports x86-64 and AArch64"
#endif

#ifdef X86
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

/* Return types that steer inlining. A function with constant tile sizes must be inlined for its
 * loops to unroll; the function that holds the unrolled loops needs all the registers to itself. */
#define inlined __attribute__((always_inline)) void
#define outlined __attribute__((noinline, flatten)) void
#define HELPER static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef float loose_vec __attribute__((vector_size(LANES * 4), aligned(4)));
typedef int32_t mask __attribute__((vector_size(LANES * 4)));
typedef uint32_t bits __attribute__((vector_size(LANES * 4)));

HELPER vec splat(float x) { return x - (vec){0}; }
HELPER vec load(const float *p) { return *(const loose_vec *)p; }
HELPER void store(float *p, vec v) { *(loose_vec *)p = v; }
/* p[0] in the even lanes and p[1] in the odd ones. */
HELPER vec splat_pair(const float *p) {
    typedef uint64_t pairs __attribute__((vector_size(LANES * 4)));
    uint64_t both;
    memcpy(&both, p, 8);
    return (vec)(both + (pairs){0});
}
HELPER void prefetch_far(const void *p) { __builtin_prefetch(p, 0, 2); }

/* p + n, hidden from the optimiser. In an unrolled loop it would otherwise work out every address
 * beforehand and spill them all, which costs more than the additions. */
HELPER float *bump(const float *p, int64_t n) {
    p += n;
    __asm__ volatile("" : "+r"(p));
    return (float *)p;
}

/* i, as the counter of a loop with a long body. Unrolled on 16 registers, that loop would spill. */
HELPER int64_t rolled(int64_t i) {
    if (REGISTERS == 16) __asm__("" : "+r"(i));
    return i;
}

/* v, computed here. The optimiser may otherwise put off a chain of sums, and spill its terms. */
HELPER vec settled(vec v) {
#if REGISTERS == 16
    __asm__ volatile("" : "+x"(v));
#endif
    return v;
}

/* a < b ? yes : no, lane by lane. */
HELPER vec where_less(vec a, vec b, vec yes, vec no) {
    mask less = a < b;
    return (vec)((less & (mask)yes) | (~less & (mask)no));
}

HELPER vec where_equal(vec a, vec b, vec yes, vec no) {
    mask equal = a == b;
    return (vec)((equal & (mask)yes) | (~equal & (mask)no));
}

/* 2^n, where `biased` is n + 1.5 * 2^23 and n is an integer in [-127, 128]. */
HELPER vec power_of_two(vec biased) { return (vec)(((bits)biased + 127) << 23); }

/* at_least and at_most keep a NaN in v. */
#ifdef X86
HELPER vec at_least(vec v, vec low) { return X86(max_ps)(low, v); }
HELPER vec at_most(vec v, vec high) { return X86(min_ps)(high, v); }
#else
HELPER vec at_least(vec v, vec low) { return vmaxq_f32(v, low); }
HELPER vec at_most(vec v, vec high) { return vminq_f32(v, high); }
#endif

/* These two give the bound for a NaN in v. */
#ifdef X86
HELPER vec raised_to(vec v, vec low) { return X86(max_ps)(v, low); }
HELPER vec lowered_to(vec v, vec high) { return X86(min_ps)(v, high); }
#else
HELPER vec raised_to(vec v, vec low) { return where_less(low, v, v, low); }
HELPER vec lowered_to(vec v, vec high) { return where_less(v, high, v, high); }
#endif

HELPER vec magnitude(vec v) { return (vec)((bits)v & 0x7fffffff); }

/* The larger, or NaN if either is. */
HELPER vec maximum(vec a, vec b) { return (vec)((mask)at_least(a, b) | (b != b)); }

HELPER int within_lanes(int64_t n) { return n < 0 ? 0 : n > LANES ? LANES : (int)n; }

/* load_first and store_first touch the first n <= LANES floats, and load_lanes those of a range.
 * No other byte is touched, and lanes that are not loaded are zero. */
#if LANES == 16
typedef __mmask16 lane_range;
HELPER lane_range lanes_between(int64_t first, int64_t last) {
    return ((1 << within_lanes(last)) - 1) & -(1 << within_lanes(first));
}
HELPER vec load_lanes(const float *p, lane_range r) { return _mm512_maskz_loadu_ps(r, p); }
HELPER vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
HELPER int any_nan(vec v) { return _mm512_cmp_ps_mask(v, v, _CMP_UNORD_Q) != 0; }
HELPER vec load_first(const float *p, int64_t n) { return _mm512_maskz_loadu_ps((1 << n) - 1, p); }
HELPER void store_first(float *p, vec v, int64_t n) { _mm512_mask_storeu_ps(p, (1 << n) - 1, v); }
HELPER vec even_lanes(vec a, vec b) {
    mask even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (__m512i)even, b);
}
HELPER vec odd_lanes(vec a, vec b) {
    mask odd = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return _mm512_permutex2var_ps(a, (__m512i)odd, b);
}
#elif LANES == 8
HELPER __m256i first_lanes(int64_t n) { return (__m256i)((mask){0, 1, 2, 3, 4, 5, 6, 7} < (int)n); }
typedef __m256i lane_range;
HELPER lane_range lanes_between(int64_t first, int64_t last) {
    return first_lanes(within_lanes(last)) & ~first_lanes(within_lanes(first));
}
/* A range that is known to be whole when this is compiled takes a plain load. */
HELPER vec load_lanes(const float *p, lane_range r) {
    int64_t all = r[0] & r[1] & r[2] & r[3];
    return __builtin_constant_p(all) && all == -1 ? load(p) : (vec)_mm256_maskload_ps(p, r);
}
HELPER vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
HELPER int any_nan(vec v) { return _mm256_movemask_ps((vec)(v != v)); }
HELPER vec load_first(const float *p, int64_t n) {
    return n == LANES ? load(p) : (vec)_mm256_maskload_ps(p, first_lanes(n));
}
/* In pieces, since a masked store takes a dozen cycles or more on AMD's cores. */
HELPER void store_first(float *p, vec v, int64_t n) {
    if (__builtin_expect(n == LANES, 1)) { store(p, v); return; }
    __m128 rest = _mm256_castps256_ps128(v);
    if (n & 4) _mm_storeu_ps(p, rest), rest = _mm256_extractf128_ps(v, 1), p += 4;
    if (n & 2) _mm_storel_pi((__m64 *)p, rest), rest = _mm_movehl_ps(rest, rest), p += 2;
    if (n & 1) _mm_store_ss(p, rest);
}
HELPER vec even_lanes(vec a, vec b) { return _mm256_shuffle_ps(a, b, 0x88); }
HELPER vec odd_lanes(vec a, vec b) { return _mm256_shuffle_ps(a, b, 0xdd); }
#else
#ifdef X86
HELPER vec fmadd(vec a, vec b, vec c) { return a * b + c; }
HELPER int any_nan(vec v) { return _mm_movemask_ps((vec)(v != v)); }
#else
HELPER vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
HELPER int any_nan(vec v) { return vmaxvq_u32((uint32x4_t)(v != v)) != 0; }
#endif
typedef int lane_range;
HELPER lane_range lanes_between(int64_t first, int64_t last) {
    return ((1 << within_lanes(last)) - 1) & -(1 << within_lanes(first));
}
HELPER vec load_lanes(const float *p, lane_range r) {
    if (__builtin_expect(r == 15, 1)) return load(p);
    return (vec){r & 1 ? p[0] : 0, r & 2 ? p[1] : 0, r & 4 ? p[2] : 0, r & 8 ? p[3] : 0};
}
HELPER vec load_first(const float *p, int64_t n) { return load_lanes(p, (1 << n) - 1); }
HELPER void store_first(float *p, vec v, int64_t n) {
    if (n == LANES) { store(p, v); return; }
    if (n > 0) p[0] = v[0];
    if (n > 1) p[1] = v[1];
    if (n > 2) p[2] = v[2];
}
HELPER vec even_lanes(vec a, vec b) { return (vec){a[0], a[2], b[0], b[2]}; }
HELPER vec odd_lanes(vec a, vec b) { return (vec){a[1], a[3], b[1], b[3]}; }
#endif

/* Whether a lane of a is NaN, or at least that of b. */
HELPER int any_reaches(vec a, vec b) {
#if LANES == 16
    return _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ) != 0;
#else
    return any_nan((vec)~(a < b));
#endif
}

/* With zeros from lane n on. */
HELPER vec first_of(vec v, int64_t n) {
    static const float numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return where_less(load(numbers), splat(n), v, splat(0));
}

/* Four terms in turn, for the two tiles of 12 sums. On AVX2, compilers spill those once they are
 * unrolled, so they are spelled out. The address sanitizer cannot see into that, and goes without.
 */
#if LANES == 8 && !defined(__SANITIZE_ADDRESS__)
#define TILE_SPELLED
#define TILE_WEIGHT(width, j, k) "vmovups 32*(" #width "*" #k "+" #j ")(%[w]), %%ymm1" #j "\n"
#define TILE_SUM(i, j) "vfmadd231ps %%ymm1" #j ", %%ymm15, %[s" #i #j "]\n"
#define TILE_ROW(i, k, row) "vbroadcastss 4*" #k row ", %%ymm15\n" TILE_SUM(i, 0) TILE_SUM(i, 1)
#define TILE_SUMS(i) [s##i##0] "+x"(sums[i][0]), [s##i##1] "+x"(sums[i][1])
#endif

/* Four rows, from `first` on in each, by three vectors. */
HELPER void add_fours_4x3(const float **rows, int64_t first, const float *w, vec (*sums)[4]) {
#ifdef TILE_SPELLED
#define WIDE_ROW(i, k) TILE_ROW(i, k, "(%[r" #i "],%[first],4)") TILE_SUM(i, 2)
#define WIDE_TERM(k) TILE_WEIGHT(3, 0, k) TILE_WEIGHT(3, 1, k) TILE_WEIGHT(3, 2, k) \
    WIDE_ROW(0, k) WIDE_ROW(1, k) WIDE_ROW(2, k) WIDE_ROW(3, k)
#define WIDE_SUMS(i) TILE_SUMS(i), [s##i##2] "+x"(sums[i][2])
    __asm__ volatile(WIDE_TERM(0) WIDE_TERM(1) WIDE_TERM(2) WIDE_TERM(3)
        : WIDE_SUMS(0), WIDE_SUMS(1), WIDE_SUMS(2), WIDE_SUMS(3)
        : [r0] "r"(rows[0]), [r1] "r"(rows[1]), [r2] "r"(rows[2]), [r3] "r"(rows[3]),
          [first] "r"(first), [w] "r"(w)
        : "xmm10", "xmm11", "xmm12", "xmm15", "memory");
#else
    for (int k = 0; k < 4; k++, w += 3 * LANES)
        for (int i = 0; i < 4; i++)
            for (int j = 0; j < 3; j++)
                sums[i][j] = fmadd(splat(rows[i][first + k]), load(w + j * LANES), sums[i][j]);
#endif
}

/* Up to six rows, `pitch` floats apart, by two vectors. */
HELPER void add_fours_6x2(int rows, const float *x, int64_t pitch, const float *w, vec (*sums)[8]) {
#ifdef TILE_SPELLED
#define TALL_TERM(k) TILE_WEIGHT(2, 0, k) TILE_WEIGHT(2, 1, k) \
    TILE_ROW(0, k, "(%[x])") TILE_ROW(1, k, "(%[x],%[n],4)") TILE_ROW(2, k, "(%[x],%[n],8)") \
    TILE_ROW(3, k, "(%[y])") TILE_ROW(4, k, "(%[y],%[n],4)") TILE_ROW(5, k, "(%[y],%[n],8)")
    if (rows == 6) {
        __asm__ volatile(TALL_TERM(0) TALL_TERM(1) TALL_TERM(2) TALL_TERM(3)
            : TILE_SUMS(0), TILE_SUMS(1), TILE_SUMS(2), TILE_SUMS(3), TILE_SUMS(4), TILE_SUMS(5)
            : [x] "r"(x), [y] "r"(x + 3 * pitch), [n] "r"(pitch), [w] "r"(w)
            : "xmm10", "xmm11", "xmm15", "memory");
        return;
    }
#endif
    for (int k = 0; k < 4; k++, w += 2 * LANES) {
        vec low = settled(load(w)), high = settled(load(w + LANES));
        for (int i = 0; i < rows; i++) {
            sums[i][0] = settled(fmadd(splat(x[i * pitch + k]), low, sums[i][0]));
            sums[i][1] = settled(fmadd(splat(x[i * pitch + k]), high, sums[i][1]));
        }
    }
}

/* even_lanes and odd_lanes leave their lanes in the order that is cheapest. This puts them right,
 * and may wait until the lane-wise arithmetic on them is done. */
HELPER vec in_order(vec v) {
#if LANES == 8
    return (vec)_mm256_permute4x64_pd((__m256d)v, 0xd8);
#else
    return v;
#endif
}

/* Transpose LANES vectors: 4x4 blocks within each 128 bits, then the blocks themselves. */
HELPER void transpose(vec *v) {
    _Pragma("GCC unroll 4") for (int i = 0; i < LANES; i += 4) {
#ifdef X86
        vec a = X86(unpacklo_ps)(v[i], v[i + 1]), b = X86(unpacklo_ps)(v[i + 2], v[i + 3]);
        vec c = X86(unpackhi_ps)(v[i], v[i + 1]), d = X86(unpackhi_ps)(v[i + 2], v[i + 3]);
        v[i] = X86(shuffle_ps)(a, b, 0x44), v[i + 1] = X86(shuffle_ps)(a, b, 0xee);
        v[i + 2] = X86(shuffle_ps)(c, d, 0x44), v[i + 3] = X86(shuffle_ps)(c, d, 0xee);
#else
        vec a = vzip1q_f32(v[0], v[2]), b = vzip1q_f32(v[1], v[3]);
        vec c = vzip2q_f32(v[0], v[2]), d = vzip2q_f32(v[1], v[3]);
        v[0] = vzip1q_f32(a, b), v[1] = vzip2q_f32(a, b);
        v[2] = vzip1q_f32(c, d), v[3] = vzip2q_f32(c, d);
#endif
    }
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) {
#if LANES == 16
        vec a = _mm512_shuffle_f32x4(v[i], v[i + 4], 0x88);
        vec b = _mm512_shuffle_f32x4(v[i + 8], v[i + 12], 0x88);
        vec c = _mm512_shuffle_f32x4(v[i], v[i + 4], 0xdd);
        vec d = _mm512_shuffle_f32x4(v[i + 8], v[i + 12], 0xdd);
        v[i] = _mm512_shuffle_f32x4(a, b, 0x88), v[i + 8] = _mm512_shuffle_f32x4(a, b, 0xdd);
        v[i + 4] = _mm512_shuffle_f32x4(c, d, 0x88), v[i + 12] = _mm512_shuffle_f32x4(c, d, 0xdd);
#elif LANES == 8
        vec a = _mm256_permute2f128_ps(v[i], v[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(v[i], v[i + 4], 0x31), v[i] = a;
#endif
    }
}

/* The largest lane, which may pass over a NaN; or the sum of the lanes. */
HELPER float join_lanes(int largest, vec v) {
#define JOIN(other) v = largest ? at_least(v, other) : v + (other)
#if LANES == 16
    JOIN(_mm512_shuffle_f32x4(v, v, 0x4e));
    JOIN(_mm512_shuffle_f32x4(v, v, 0xb1));
#elif LANES == 8
    JOIN(_mm256_permute2f128_ps(v, v, 1));
#endif
#ifdef X86
    JOIN(X86(shuffle_ps)(v, v, 0x4e));
    JOIN(X86(shuffle_ps)(v, v, 0xb1));
#else
    JOIN(vextq_f32(v, v, 2));
    JOIN(vrev64q_f32(v));
#endif
    return v[0];
}
HELPER float largest_lane(vec v) { return join_lanes(1, v); }
HELPER float sum_of_lanes(vec v) { return join_lanes(0, v); }

HELPER vec square_root(vec v) {
#ifdef X86
    return X86(sqrt_ps)(v);
#else
    return vsqrtq_f32(v);
#endif
}

/* Integer products. Here a vec only carries the bits: of one int32, or two int16, in each lane. */
HELPER vec add_integers(vec a, vec b) { return (vec)((bits)a + (bits)b); }
HELPER vec subtract_integers(vec a, vec b) { return (vec)((bits)a - (bits)b); }
HELPER vec times_integer(vec a, int32_t n) { return (vec)((bits)a * (uint32_t)n); }
HELPER vec shifted_right(vec a, int n) { return (vec)((mask)a >> n); }
HELPER vec from_integers(vec v) { return __builtin_convertvector((mask)v, vec); }
HELPER vec splat_bits(const float *p) {
    int32_t word;
    memcpy(&word, p, 4);
    return (vec)(word + (mask){0});
}

/* A word whose field number `place`, of so many bits, was empty and has v's nearest integer. */
HELPER vec with_field(vec word, vec v, int place, int width) {
    return (vec)((bits)word | ((bits)(v + 12582912.0f) & ((1u << width) - 1)) << place * width);
}

/* Writes LANES int16, rounded to the nearest. */
HELPER void store_shorts(int16_t *p, vec v) {
#if LANES == 16
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(v)));
#elif LANES == 8
    __m256i whole = _mm256_cvtps_epi32(v);
    __m128i high = _mm256_extracti128_si256(whole, 1);
    _mm_storeu_si128((__m128i *)p, _mm_packs_epi32(_mm256_castsi256_si128(whole), high));
#elif defined(X86)
    _mm_storel_epi64((__m128i *)p, _mm_packs_epi32(_mm_cvtps_epi32(v), _mm_setzero_si128()));
#else
    vst1_s16(p, vqmovn_s32(vcvtnq_s32_f32(v)));
#endif
}

/* An instruction of VNNI. It is spelled out, since the module must also run on CPUs that lack it.
 * GNU's assembler knows the short forms only from 2.36 on, so it is given their bytes. */
#if defined(VNNI_SUM)
#elif LANES == 16
#define VNNI_SUM(name, code, sum, a, b) __asm__(#name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif LANES == 8 && defined(__clang__)
#define VNNI_SUM(name, code, sum, a, b) __asm__("%{vex%} " #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#elif LANES == 8
__asm__(".macro number_of symbol, register\n"
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
        ".ifc \\register, %ymm\\n\n.set \\symbol, \\n\n.endif\n.endr\n.endm\n"
        ".macro vex_0f38 code, b, a, sum\n"
        "number_of .Lb, \\b\nnumber_of .La, \\a\nnumber_of .Lsum, \\sum\n"
        ".byte 0xc4, 0xe2 - (.Lsum & 8) * 16 - (.Lb & 8) * 4, 0x7d - .La * 8\n"
        ".byte \\code, 0xc0 + (.Lsum & 7) * 8 + (.Lb & 7)\n.endm");
#define VNNI_SUM(name, code, sum, a, b) __asm__("vex_0f38 " #code ", %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

/* sum + a[0] * b[0] + a[1] * b[1], in each lane. With `vnni`, a constant, it is one instruction. */
HELPER vec dot_pairs(int vnni, vec a, vec b, vec sum) {
#if LANES == 16
    if (!vnni) return add_integers(sum, (vec)_mm512_madd_epi16((__m512i)a, (__m512i)b));
    VNNI_SUM(vpdpwssd, 0x52, sum, a, b);
#elif LANES == 8
    if (!vnni) return add_integers(sum, (vec)_mm256_madd_epi16((__m256i)a, (__m256i)b));
    VNNI_SUM(vpdpwssd, 0x52, sum, a, b);
#elif defined(X86)
    sum = add_integers(sum, (vec)_mm_madd_epi16((__m128i)a, (__m128i)b));
#else
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    sum = add_integers(sum, (vec)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b)));
#endif
    return sum;
}

/* x86 multiplies unsigned bytes by signed ones. NEON takes two signed ones, so this comes off. */
#ifdef X86
#define BYTE_OFFSET 0
#else
#define BYTE_OFFSET 128
#endif

/* Writes LANES bytes: the whole numbers in v, each with `shift` added. They are for dot_quads. */
HELPER void store_bytes(uint8_t *p, vec v, float shift) {
    v += shift + 12582912.0f; /* now each is its lane's lowest byte */
#if LANES == 16
    _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8((__m512i)v));
#elif LANES == 8
    __m256i fours = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    __m128i high = _mm256_extracti128_si256(fours, 1);
    _mm_storel_epi64((__m128i *)p, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), high));
#elif defined(X86)
    __builtin_trap();
#else
    uint16x4_t halves = vmovn_u32((uint32x4_t)v);
    uint32_t word = vget_lane_u32((uint32x2_t)vmovn_u16(vcombine_u16(halves, halves)), 0);
    memcpy(p, &word, 4);
#endif
}

/* The same as dot_pairs for four such bytes times four int8. It needs VNNI, or NEON's sdot. */
HELPER vec dot_quads(vec a, vec b, vec sum) {
#if LANES > 4
    VNNI_SUM(vpdpbusd, 0x50, sum, a, b);
#elif defined(X86)
    __builtin_trap();
#elif defined(__ARM_FEATURE_DOTPROD)
    sum = (vec)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
    __asm__(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#endif
    return sum;
}

static int has_vnni __attribute__((unused));

/* The vector unit's mode. KERNEL_MODE rounds to nearest, traps nothing and flushes denormals. */
#ifdef X86
#define KERNEL_MODE 0x9fc0
HELPER uint64_t get_mode(void) { return _mm_getcsr(); }
HELPER void set_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
HELPER void spin_pause(void) { _mm_pause(); }
#else
#define KERNEL_MODE (1 << 24)
HELPER uint64_t get_mode(void) { uint64_t m; __asm__ volatile("mrs %0, fpcr" : "=r"(m)); return m; }
HELPER void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
HELPER void spin_pause(void) { __asm__ volatile("yield"); }
#endif

#endif
