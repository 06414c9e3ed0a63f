# simd.h as Cython sees it. `vec` is declared a float, so that + - * / reach C unchanged.
from libc.stdint cimport int16_t, int64_t, uint8_t, uint64_t


cdef extern from "simd.h" nogil:
    ctypedef float vec
    ctypedef int lane_range
    ctypedef void inlined
    ctypedef void outlined

    const int LANES
    const int REGISTERS
    const int BYTE_OFFSET
    const uint64_t KERNEL_MODE

    vec splat(float x)
    vec splat_pair(const float* p)
    vec load(const float* p)
    vec load_first(const float* p, int64_t n)
    lane_range lanes_between(int64_t first, int64_t last)
    vec load_lanes(const float* p, lane_range lanes)
    void store(float* p, vec v)
    void store_first(float* p, vec v, int64_t n)
    float* bump(const float* p, int64_t n)
    int64_t rolled(int64_t i)
    vec settled(vec v)
    void prefetch_far(const void* p)

    vec fmadd(vec a, vec b, vec c)
    void add_fours_4x3(const float** rows, int64_t first, const float* w, vec[4]* sums)
    void add_fours_6x2(int rows, const float* x, int64_t pitch, const float* w, vec[8]* sums)
    vec at_least(vec v, vec low)
    vec at_most(vec v, vec high)
    vec raised_to(vec v, vec low)
    vec lowered_to(vec v, vec high)
    vec magnitude(vec v)
    vec maximum(vec a, vec b)
    vec where_less(vec a, vec b, vec yes, vec no)
    vec where_equal(vec a, vec b, vec yes, vec no)
    vec power_of_two(vec biased)
    vec even_lanes(vec a, vec b)
    vec odd_lanes(vec a, vec b)
    vec in_order(vec v)
    bint any_nan(vec v)
    bint any_reaches(vec a, vec b)
    vec first_of(vec v, int64_t n)
    float largest_lane(vec v)
    float sum_of_lanes(vec v)
    void transpose(vec* v)
    vec square_root(vec v)

    vec add_integers(vec a, vec b)
    vec subtract_integers(vec a, vec b)
    vec times_integer(vec a, int n)
    vec shifted_right(vec a, int n)
    vec from_integers(vec v)
    vec splat_bits(const float* p)
    vec with_field(vec word, vec v, int place, int width)
    void store_shorts(int16_t* p, vec v)
    vec dot_pairs(bint vnni, vec a, vec b, vec sum)
    void store_bytes(uint8_t* p, vec v, float shift)
    vec dot_quads(vec a, vec b, vec sum)
    bint has_vnni

    uint64_t get_mode()
    void set_mode(uint64_t mode)
    void spin_pause()


cdef enum Form:
    # Of a register tile's inner loop. SHORTS and VNNI multiply 16-bit integers, and QUADS bytes.
    SINGLE
    FOLDED
    SHORTS
    VNNI
    QUADS


cdef inline bint takes_fours(Form form, int rows, int vectors) noexcept nogil:
    """Whether `add_fours_4x3` is the tile's inner loop."""
    return LANES == 8 and form == SINGLE and rows == 4 and vectors == 3
