# The activations that are straight on either side of zero, which the GEMM and Winograd kernels
# apply, with the residual, before they store. The bits are those that `finish` would give.
from rowband.engine cimport structs as s
from rowband.engine.kernels.activations cimport clip, leaky_relu
from rowband.engine.simd cimport load, splat, vec
from rowband.engine.structs cimport Step, i64


cdef inline bint is_ramp(const Step* step) noexcept nogil:
    return step.activation.kind in (s.CLIP, s.LEAKY_RELU, s.PRELU)


cdef inline vec ramp_slopes(const Step* step, i64 channel) noexcept nogil:
    if step.activation.kind == s.PRELU:
        return load(step.activation.slopes + channel)
    return splat(1 if step.activation.kind == s.CLIP else step.activation.slope)


cdef inline vec ramp(vec x, vec slopes, vec low, vec high) noexcept nogil:
    return clip(leaky_relu(x, slopes), low, high)
