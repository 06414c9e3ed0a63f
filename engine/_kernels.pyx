"""The kernels of one instruction set. This source is compiled once for each."""
from libc.stdint cimport uint64_t

from rowband.engine.kernels cimport lookup, products, rearrange, sampling, transfer
from rowband.engine.kernels.across cimport across_channels
from rowband.engine.kernels.depthwise cimport convolve_depthwise
from rowband.engine.kernels.direct cimport convolve_direct, direct_scratch_bytes
from rowband.engine.kernels.elementwise cimport choose, combine
from rowband.engine.kernels.reorder cimport Filters, reorder_filters
from rowband.engine.kernels.stencil cimport convolve_stencil
from rowband.engine.kernels.winograd cimport convolve_winograd, winograd_scratch_bytes
from rowband.engine.simd cimport KERNEL_MODE, LANES, REGISTERS, get_mode, set_mode
from rowband.engine.structs cimport Step

lanes = LANES
registers = REGISTERS

addresses = {
    "load": <size_t>&transfer.load_band,
    "store": <size_t>&transfer.store_band,
    "relayout": <size_t>&transfer.change_layout,
    "winograd": <size_t>&convolve_winograd,
    "gemm": <size_t>&convolve_direct,
    "planar": <size_t>&convolve_direct,
    "depthwise": <size_t>&convolve_depthwise,
    "stencil": <size_t>&convolve_stencil,
    "elementwise": <size_t>&combine,
    "max_pool": <size_t>&sampling.max_pool,
    "avg_pool": <size_t>&sampling.average_pool,
    "moments": <size_t>&sampling.moments,
    "bilinear": <size_t>&sampling.upsample_bilinear,
    "nearest": <size_t>&rearrange.upsample_nearest,
    "shuffle": <size_t>&rearrange.shuffle_pixels,
    "interleave": <size_t>&rearrange.interleave_phases,
    "pad": <size_t>&rearrange.pad_band,
    "concat": <size_t>&rearrange.concatenate,
    "select": <size_t>&rearrange.select_channels,
    "resample": <size_t>&sampling.resample,
    "across": <size_t>&across_channels,
    "where": <size_t>&choose,
    "space_to_depth": <size_t>&rearrange.space_to_depth,
    "depth_to_space": <size_t>&rearrange.depth_to_space,
    "remap": <size_t>&lookup.remap,
    "grid_sample": <size_t>&lookup.sample_grid,
    "mix": <size_t>&products.mix,
    "gram": <size_t>&products.gram,
}


def scratch_bytes(size_t step_address):
    """What the kernel of a lowered step needs for each thread."""
    cdef const Step* step = <const Step*>step_address
    if step.tile:
        return winograd_scratch_bytes(step)
    return direct_scratch_bytes(step) if step.block_terms else 0


def reorder(size_t weights, size_t packed, shape, groups, panel_channels, multiple, tile, fold):
    """Reorder contiguous OIHW weights of the given shape; see kernels/reorder.pxd."""
    cdef Filters f
    cdef uint64_t mode
    f.weights, f.packed = <const float*>weights, <float*>packed
    f.groups, f.outputs, f.inputs = groups, shape[0] // groups, shape[1]
    f.rows, f.columns = shape[2], shape[3]
    f.panel_channels, f.multiple, f.tile, f.fold = panel_channels, multiple, tile, fold
    with nogil:
        mode = get_mode()
        set_mode(KERNEL_MODE)
        reorder_filters(&f)
        set_mode(mode)
