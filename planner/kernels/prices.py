"""The costs and the cache sizes, in the form that the compiled modules read quickly."""

from dataclasses import replace

from rowband.machine.limits import Machine
from rowband.planner.costs import Costs, typical_costs


def overflow(size_bytes: float, cache_bytes: float) -> float:
    """The share of a working set that misses a cache: none up to half its size, all at double."""
    share = (size_bytes / cache_bytes - 0.5) / 1.5
    return 0.0 if share < 0 else 1.0 if share > 1 else share


class Prices:
    def __init__(self, costs: Costs, machine: Machine) -> None:
        self.l2_bytes, self.l3_bytes = machine.l2_bytes, machine.l3_bytes
        self.fma, self.depthwise_fma = costs.fma, costs.depthwise_fma
        self.planar_load, self.stencil_load = costs.planar_load, costs.stencil_load
        self.tile_vector, self.site, self.transform = costs.tile_vector, costs.site, costs.transform
        self.move_vector, self.move_element = costs.move_vector, costs.move_element
        self.transpose_vector = costs.transpose_vector
        self.activation_vector = costs.activation_vector
        self.function_element = costs.function_element
        self.plane_byte, self.l3_byte = costs.plane_byte, costs.l3_byte
        self.hidden_byte, self.memory_byte = costs.hidden_byte, costs.memory_byte
        self.weight_l3_byte = costs.weight_l3_byte
        self.weight_memory_byte = costs.weight_memory_byte
        self.array_byte, self.array_run = costs.array_byte, costs.array_run
        self.step, self.barrier, self.wake = costs.step, costs.barrier, costs.wake
        self.repartition_byte = costs.repartition_byte
        self.region, self.call, self.scratch_run = costs.region, costs.call, costs.scratch_run
        self.scratch_write_byte = costs.scratch_write_byte
        self.scratch_read_byte = costs.scratch_read_byte

    def weight_seconds(self, size: float, sites: float, l2_miss: float, l3_miss: float) -> float:
        """One pass over weights for a block of sites. The longer, the more prefetch hides."""
        waited = l2_miss * self.weight_l3_byte * (0.5 + 8 / (8 + sites))
        return size * (waited + l3_miss * self.weight_memory_byte * 24 / (24 + sites))


_AVX512 = Machine("avx512", 1, 48 << 10, 1 << 20, 32 << 20, 1)
_AVX2 = Machine("avx2", 1, 32 << 10, 512 << 10, 32 << 20, 1)
# A Xeon waits over ten times as long as an EPYC for weights from the last cache. This lies between.
_WIDE = Prices(replace(typical_costs(_AVX512.vectors), weight_l3_byte=2e-11), _AVX512)
_NARROW = Prices(typical_costs(_AVX2.vectors), _AVX2)


def built_in_prices(lanes: int) -> Prices:
    """For the choices that fix a result's bits, which no machine or configuration may change."""
    return _WIDE if lanes > 8 else _NARROW
