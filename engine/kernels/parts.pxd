# A window as a sum of parts, each a short filter at stride 1 that Winograd's transforms can take.
#
# A stride gives a part for each of its phases, and a long window one for each stretch of `taps`.
# The parts are added as further input channels. One with fewer taps than the others has zeros for
# the rest, and repeats its last input where it would read beyond the window.
from rowband.engine.structs cimport Window, ceil_div, i64

cdef enum:
    MOST_PARTS = 24  # along an axis
    MOST_POINTS = 8


cdef struct Side:
    # Of a tile, along one axis.
    Window window
    i64 outputs, taps, points, parts
    i64 spacing  # of its outputs; that many tiles interleave
    i64 sharing  # outputs in a row whose windows hold the last tap of the first
    int first_tap[MOST_PARTS]  # of each part
    int own_taps[MOST_PARTS]


cdef inline void cut_window(Side* side, Window window, i64 outputs, i64 taps) noexcept nogil:
    cdef i64 first = 0, phase
    side.window, side.outputs, side.taps, side.points = window, outputs, taps, outputs + taps - 1
    side.spacing, side.parts = window.dilation if outputs > 1 else 1, 0
    side.sharing = (window.size - 1) // window.stride + 1
    while first < window.size:
        for phase in range(first, min(first + window.stride, window.size)):
            side.first_tap[side.parts] = phase
            side.own_taps[side.parts] = min(taps, ceil_div(window.size - phase, window.stride))
            side.parts += 1
        first += window.stride * taps


cdef inline i64 tap_position(const Side* side, i64 output, i64 tap) noexcept nogil:
    return output * side.window.stride - side.window.before + tap * side.window.dilation


cdef inline i64 point_position(const Side* side, i64 corner, i64 part, i64 point) noexcept nogil:
    point = min(point, side.outputs + side.own_taps[part] - 2)
    return tap_position(side, corner, side.first_tap[part] + point * side.window.stride)
