# A plan as the kernels and the executor see it. Arrays of two or three are indexed by Y, X and Z.
#
# Each row and column of an image holds a line of pixels along Z, which is never cut: a volume's
# last axis, or else one pixel. A row's pixels are numbered through its lines, so a kernel that
# treats each pixel alone sees a volume as a wide picture.
#
# Every step makes one image, which shares its index. An image is zero outside its extent: rows
# there resolve to a row of zeros, and columns there are zeroed margins of the band buffer.
from libc.stdint cimport int64_t

ctypedef int64_t i64

cdef enum:
    Y = 0
    X = 1
    Z = 2
    CACHE_LINE = 64
    WHOLE = 1 << 28  # of a job, where its shares are measured

cdef enum ActivationKind:
    CLIP
    LEAKY_RELU
    PRELU
    SIGMOID
    TANH
    SILU
    GELU
    GELU_TANH
    HARD_SIGMOID
    HARD_SWISH
    MISH
    ELU
    EXP
    ABS
    SQUARE
    RECIPROCAL
    SQRT
    QUOTIENT  # by the slope
    NEAREST  # the integer in [low, high] that is nearest, with ties to even; low for NaN
    QUANTISE  # the last two in turn, for a slope that `is_plain_divisor`
    REQUANTISE  # times the slopes, and then NEAREST
    NUMPY_FUNCTION
    C_FUNCTION  # this and those after it take a pass of their own
    SIN
    COS
    LOG
    ERF
    SOFTPLUS
    POWER
    FLOOR
    CEIL
    ROUND
    TRUNCATE

cdef enum Element:
    FLOAT16
    FLOAT32
    FLOAT64
    LONG_DOUBLE
    BOOL
    INT8
    INT16
    INT32
    INT64
    UINT8
    UINT16
    UINT32
    UINT64
    EXACT_SUM

cdef enum Arithmetic:
    # Of a convolution's products; kernels/shorts.pxd explains all but the first.
    FLOATS
    ROUNDED
    INTEGERS
    BYTES

cdef enum Mode:
    PLAIN
    AFFINE
    CONSTANT
    REFLECT
    REPLICATE
    ADD
    SUBTRACT
    MULTIPLY
    DIVIDE
    MAXIMUM
    MINIMUM
    SUM
    MEAN_WITH_PADDING
    MEAN_OF_PIXELS
    HALF_PIXEL
    ALIGN_CORNERS
    SOFTMAX
    LOG_SOFTMAX
    STANDARDISE
    ARGMAX
    LESS
    LESS_EQUAL
    EQUAL


cdef struct Reach:
    # Output [a, b) reads input [(a*num + low) // den, ((b-1)*num + high) // den + 1).
    i64 num, den, low, high


cdef struct Axis:
    i64 extent
    i64 period, phase  # computed in whole tiles that start at phase + k*period
    i64 share_num, share_den  # a store's position per position of its stage


cdef struct Operand:
    i64 step
    Reach reach[2]


cdef struct Window:
    i64 size, stride, dilation, before, after


cdef struct Activation:
    ActivationKind kind
    float low, high  # CLIP; TRUNCATE wraps round into [low, high) if that is finite
    float slope, offset  # LEAKY_RELU, HARD_SIGMOID; the slope is also ELU's factor and POWER's
    float scale, shift  # of the result, for the kinds in `_is_scaled`
    const float* slopes
    float (*function)(float) noexcept nogil


cdef struct Buffer:
    # Offsets are bytes into a team's memory; strides are floats.
    i64 pixel_stride, channel_stride, row_stride, columns
    i64 band_offset, band_rows  # rows that die with the band, in a slot that steps share
    i64 slot_rows
    i64 ring_offset, ring_rows  # rows carried to later bands
    i64 table_offset


cdef struct Array:
    # A whole image or a window of one. Strides are bytes.
    char* data
    i64 origin  # from data to where element (0, 0, 0, 0) would be
    i64 image_stride, channel_stride, row_stride, line_stride, pixel_stride
    Element element
    bint swapped
    bint plain  # aligned native float32
    bint padded  # pixels are whole vectors long
    i64 height, width, length  # of a stored image; the width is in pixels
    # Set if it lies in the scratch file and not at `data`. A failure puts minus its errno there.
    i64* stopped
    int file


cdef struct Span:
    i64 low, high  # what the consumers read, margins included
    i64 start, end  # what is computed


cdef struct View:
    # The rows of one image that a team holds now, and where it stands in computing them.
    float** rows
    float* zeros
    i64 first_row, row_count, left  # the last is a pixel
    i64 length  # of a line
    i64 pixel_stride, channel_stride
    Span span[2]
    i64 done, goal, keep, ring_slot
    bint in_place  # the rows are those of its backing array


cdef struct Job

ctypedef void (*Kernel)(const Job* job) noexcept nogil


cdef struct Step:
    Kernel kernel
    Operand* inputs
    i64 input_count
    i64 channels, input_channels, groups
    i64 depth  # of attention's queries and keys
    i64 first_channels[3]  # at which an elementwise step or attention reads its operands
    Axis axis[3]
    Window window[3]
    int last_axis  # along which its pixels are neighbours: Z in a volume, and else X
    Buffer buffer
    bint planar, is_load, is_store, by_channels, has_residual
    Mode mode
    Arithmetic arithmetic
    float fill
    i64 array  # the slot of the array read or written, or -1
    i64 backing  # the slot of an array that may serve as this image's rows, or -1
    i64 tile[3]  # Winograd's outputs, or 0
    i64 taps[3]  # of each of its parts
    i64 panel_channels, block_sites, block_terms, fold
    const float* coherence  # of its weights: see kernels/tolerance.pxd
    const float* weights
    const float* raw_weights
    const float* bias
    # For each channel of an exact integer step, or NULL: see kernels/shorts.pxd.
    const float* shifts
    const float* totals
    const float* offsets
    bint takes_scale  # of the grid that it looks up
    # Before its residual is added, a direct integer step may round, and scale the residual.
    Activation rounding
    float residual_scale
    Activation activation
    i64* nanoseconds  # to which its time is added, or NULL


cdef struct Job:
    # Compute this part of rows [top, bottom) and pixels [left, right) of one step.
    const Step* steps
    const View* views
    const Step* step
    const View* out
    const Array* array
    i64 image, top, bottom, left, right
    i64 first_column, last_column  # whose lines those pixels are
    i64 parts
    i64 cuts[2]  # between which this part lies
    double* done  # receives the fraction that they came to
    char* scratch


cdef struct Box:
    i64 top, bottom, left, right, first_channel, last_channel


cdef inline i64 floor_div(i64 a, i64 b) noexcept nogil:
    if b == 1:
        return a
    return a // b if a >= 0 else -((b - 1 - a) // b)


cdef inline i64 ceil_div(i64 a, i64 b) noexcept nogil:
    """For a >= 0."""
    return (a + b - 1) // b


cdef inline i64 round_up(i64 a, i64 b) noexcept nogil:
    return ceil_div(a, b) * b


cdef inline i64 tile_start(const Axis* axis, i64 position) noexcept nogil:
    return floor_div(position - axis.phase, axis.period) * axis.period + axis.phase


cdef inline i64 tile_end(const Axis* axis, i64 position) noexcept nogil:
    return tile_start(axis, position + axis.period - 1)


cdef inline float* pixel(const View* view, i64 y, i64 x) noexcept nogil:
    cdef i64 row = y - view.first_row
    cdef float* start = view.rows[row] if <size_t>row < <size_t>view.row_count else view.zeros
    return start + (x - view.left) * view.pixel_stride


cdef inline float* voxel(const View* view, i64 y, i64 x, i64 z) noexcept nogil:
    """A line has no margins, so what lies beyond its ends is taken from the row of zeros."""
    if <size_t>z < <size_t>view.length:
        return pixel(view, y, x * view.length + z)
    return view.zeros + (x * view.length - view.left) * view.pixel_stride


cdef inline i64 line_pitch(const View* view) noexcept nogil:
    return view.length * view.pixel_stride


cdef inline i64 kernel_rows(const Step* step) noexcept nogil:
    """The runs of taps along X that a window has. Z is the inner of their two axes."""
    return step.window[Y].size * step.window[Z].size


cdef inline i64 window_taps(const Step* step) noexcept nogil:
    return kernel_rows(step) * step.window[X].size


cdef inline i64 window_start(const Window* window, i64 output) noexcept nogil:
    return output * window.stride - window.before


cdef inline const View* input_view(const Job* job, i64 index) noexcept nogil:
    return &job.views[job.step.inputs[index].step]


cdef inline const Step* input_step(const Job* job, i64 index) noexcept nogil:
    return &job.steps[job.step.inputs[index].step]


cdef inline bint has_flat_rows(const Array* array, i64 length) noexcept nogil:
    """Whether its lines follow one another, as `offset_of` takes them to."""
    return array.line_stride == length * array.pixel_stride


cdef inline i64 offset_of(const Array* array, i64 image, i64 c, i64 y, i64 x) noexcept nogil:
    return (
        array.origin + image * array.image_stride + c * array.channel_stride
        + y * array.row_stride + x * array.pixel_stride
    )


cdef inline char* element_at(const Array* array, i64 image, i64 c, i64 y, i64 x) noexcept nogil:
    return array.data + offset_of(array, image, c, y, x)
