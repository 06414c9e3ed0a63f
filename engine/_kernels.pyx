"""The kernels of one instruction set. This source is compiled once for each."""
cimport cython
from libc.stdint cimport uint64_t

from rowband.engine.kernels cimport (
    lookup, probe, products, quantising, rearrange, sampling, transfer,
)
from rowband.engine.kernels.across cimport across_channels
from rowband.engine.kernels.attention cimport attend, attention_scratch_bytes
from rowband.engine.kernels.depthwise cimport convolve_depthwise
from rowband.engine.kernels.direct cimport convolve_direct, direct_scratch_bytes
from rowband.engine.kernels.elementwise cimport choose, combine, normalise
from rowband.engine.kernels.parts cimport Side, cut_window
from rowband.engine.kernels.reorder cimport Filters, reorder_filters
from rowband.engine.kernels.stencil cimport convolve_stencil
from rowband.engine.kernels.tolerance cimport coherence_of
from rowband.engine.kernels.unfolded cimport convolve_unfolded, unfolded_scratch_bytes
from rowband.engine.kernels.winograd cimport convolve_winograd, winograd_scratch_bytes
from rowband.engine.simd cimport KERNEL_MODE, LANES, REGISTERS, get_mode, has_vnni, set_mode
from rowband.engine.structs cimport FLOATS, INTEGERS, Step, Window, X, i64

import math

from rowband.machine.limits import this_isa

has_vnni = this_isa().has_dot_products
lanes = LANES
registers = REGISTERS

addresses = {
    "load": <size_t>&transfer.load_band,
    "store": <size_t>&transfer.store_band,
    "relayout": <size_t>&transfer.change_layout,
    "winograd": <size_t>&convolve_winograd,
    "gemm": <size_t>&convolve_direct,
    "planar": <size_t>&convolve_direct,
    "unfolded": <size_t>&convolve_unfolded,
    "depthwise": <size_t>&convolve_depthwise,
    "stencil": <size_t>&convolve_stencil,
    "elementwise": <size_t>&combine,
    "normalise": <size_t>&normalise,
    "max_pool": <size_t>&sampling.max_pool,
    "avg_pool": <size_t>&sampling.average_pool,
    "moments": <size_t>&sampling.moments,
    "moment_terms": <size_t>&sampling.moment_terms,
    "bilinear": <size_t>&sampling.upsample_bilinear,
    "nearest": <size_t>&rearrange.upsample_nearest,
    "shuffle": <size_t>&rearrange.shuffle_pixels,
    "interleave": <size_t>&rearrange.interleave_phases,
    "pad": <size_t>&rearrange.pad_band,
    "concat": <size_t>&rearrange.concatenate,
    "select": <size_t>&rearrange.select_channels,
    "resample": <size_t>&sampling.resize,
    "copy_places": <size_t>&sampling.copy_places,
    "across": <size_t>&across_channels,
    "where": <size_t>&choose,
    "space_to_depth": <size_t>&rearrange.space_to_depth,
    "depth_to_space": <size_t>&rearrange.depth_to_space,
    "remap": <size_t>&lookup.remap,
    "grid_sample": <size_t>&lookup.sample_grid,
    "mix": <size_t>&products.mix,
    "gram": <size_t>&products.gram,
    "ranges": <size_t>&quantising.ranges,
    "find_grid": <size_t>&quantising.find_grid,
    "to_grid": <size_t>&quantising.to_grid,
    "attention": <size_t>&attend,
}


def fma_seconds():
    return probe.fma_seconds()


cdef i64 _scratch_bytes(const Step* step) noexcept nogil:
    """What the kernel of a lowered step needs for each thread."""
    if step.depth:
        return attention_scratch_bytes(step)
    if step.tile[X]:
        return winograd_scratch_bytes(step)
    if step.arithmetic != FLOATS:
        return unfolded_scratch_bytes(step)
    if step.kernel == &sampling.resize:
        return sampling.resize_scratch_bytes(step)
    return direct_scratch_bytes(step) if step.block_terms else 0


scratch_bytes = <size_t>&_scratch_bytes


@cython.final
cdef class Reordering:
    """Of OIHW weights of the given shape; see kernels/reorder.pxd. It does its work whenever it is
    called with their address, and the rest of the memory must last until then."""

    cdef Filters f
    cdef Side sides[3]
    cdef float coherence

    def __init__(self, bint is_matrix, size_t packed, size_t spare, size_t factors, shape, step):
        cdef Filters* f = &self.f
        cdef Window window
        method = step.method
        f.is_matrix, f.packed = is_matrix, <float*>packed
        f.spare, f.factors = <float*>spare, <const float*>factors
        f.groups = 1 if method.name == "depthwise" else step.spec.groups
        f.outputs, f.inputs, f.taps = shape[0] // f.groups, shape[1], math.prod(shape[2:])
        f.panel_channels, f.fold = method.panel_channels, method.fold
        f.arithmetic, f.multiple, f.sides = method.arithmetic, 1 if method.planar else LANES, NULL
        if method.tile:
            f.sides, window.dilation, window.before, window.after = self.sides, 1, 0, 0
            for axis, along in enumerate((step.rows, step.columns, step.lines)):
                window.size, window.stride = along.size, along.stride
                cut_window(&self.sides[axis], window, method.tiles[axis], method.taps[axis])

    @property
    def address(self):
        """Of the weights' coherence, which is found if the step has a use for it."""
        return <size_t>&self.coherence

    def __call__(self, size_t weights):
        cdef Filters* f = &self.f
        cdef uint64_t mode
        f.weights = <const float*>weights
        with nogil:
            mode = get_mode()
            set_mode(KERNEL_MODE)
            reorder_filters(f)
            if f.sides != NULL and f.arithmetic != INTEGERS:
                self.coherence = coherence_of(f.weights, f.groups * f.outputs, f.inputs, f.taps)
            set_mode(mode)
