"""The cost configuration: what each unit of work costs, in seconds."""

import dataclasses
import math
from typing import Any

from rowband.machine.documents import FilePath, fields_of, read_document, write_document
from rowband.machine.errors import FormatError, GeometryError
from rowband.machine.isa import Isa

_FORMAT = "rowband-costs"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Costs:
    """Prices in seconds per unit. A vector is one register of the machine's instruction set.

    The fields' defaults are rounded from `rowband.calibrate()` on an AMD EPYC (Zen 5) with AVX-512.
    A predicted time is linear in the prices, which is what lets calibration fit them.
    """

    fma: float = 1.3e-10  # vector multiply-add in a register tile
    planar_load: float = 1.1e-10  # unaligned vector load of the planar kernel
    stencil_load: float = 2.7e-10  # masked vector load of the stencil kernel
    depthwise_fma: float = 1.5e-10  # vector multiply-add of the depthwise kernel
    tile_vector: float = 1.1e-10  # vector of sums started and written by a register tile
    site: float = 5.4e-10  # pointer set up for a register tile
    transform: float = 1.1e-9  # vector of a Winograd plane, transformed in or out
    move_vector: float = 1.4e-9  # vector copied, pooled or combined
    transpose_vector: float = 1.3e-9  # vector moved between planar and interleaved rows
    move_element: float = 5.0e-10  # value moved on its own
    activation_vector: float = 1.5e-9  # vector through an exponential activation
    function_element: float = 1.5e-9  # value through the user's activation
    plane_byte: float = 1.0e-12  # Winograd plane byte that overflows the second-level cache
    l3_byte: float = 4.0e-12  # band byte that overflows the second-level cache
    hidden_byte: float = 4.8e-12  # the same in a kernel with arithmetic to do meanwhile
    memory_byte: float = 1.7e-11  # band or array byte that overflows the last-level cache
    weight_l3_byte: float = 3.9e-12  # weight byte waited for from the last-level cache
    weight_memory_byte: float = 3.4e-11  # weight byte waited for from memory
    stream_l2_byte: float = 5.0e-12  # matrix byte that few rows read from the second-level cache
    stream_l3_byte: float = 1.1e-11  # the same from the last-level cache
    stream_memory_byte: float = 2.5e-11  # the same from memory
    array_byte: float = 1.4e-12  # byte of an input, output or stored image
    array_run: float = 1.7e-9  # contiguous run of such bytes
    step: float = 1.3e-7  # one step of one band
    barrier: float = 5.7e-7  # threads meeting after a shared step
    wake: float = 4.0e-6  # bringing threads into a stage
    # Byte that moves between threads as the split changes. This is for cores that share no cache.
    # Those that do take a tenth of it, but lose nothing by the plans that it leads to.
    repartition_byte: float = 2.0e-10
    network_byte: float = 8.0e-10  # byte that a worker receives: 10 Gbit/s, never calibrated
    region: float = 1.0e-3  # region read from or written to an array-like
    call: float = 2.0e-6  # one call
    # These three are those of a file that the system caches, and are never calibrated.
    scratch_write_byte: float = 6.0e-10  # byte written to the scratch file
    scratch_read_byte: float = 2.5e-10  # byte read from it
    scratch_run: float = 1.5e-6  # contiguous run of such bytes

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            is_number = isinstance(price, int | float) and not isinstance(price, bool)
            if not is_number or not 0 <= price < 1e9:
                raise GeometryError(f"cost {name}={price!r} must be seconds, zero or more")

    def to_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, document: object) -> "Costs":
        """Prices that the document leaves out keep their defaults."""
        try:
            return cls(**fields_of(document, _FORMAT, _VERSION, PRICE_NAMES, ()))
        except GeometryError as error:
            raise FormatError(str(error)) from None

    def save(self, path: FilePath) -> None:
        write_document(path, self.to_dict())

    @classmethod
    def load(cls, path: FilePath) -> "Costs":
        return cls.from_dict(read_document(path))


PRICE_NAMES = tuple(field.name for field in dataclasses.fields(Costs))

# For vectors of up to 256 bits, from an AMD EPYC (Zen 3). The prices left out are the same.
_NARROW = Costs(
    fma=1.75e-10, planar_load=8e-11, stencil_load=1.6e-10, depthwise_fma=1.2e-10, site=1.0e-9,
    transform=1.2e-9, move_vector=7e-10, transpose_vector=1.9e-9, move_element=9e-10,
    activation_vector=3.5e-9, plane_byte=1.3e-12, l3_byte=6e-12, hidden_byte=8e-12,
    memory_byte=3e-11, weight_memory_byte=6e-11, stream_l2_byte=8e-12, stream_l3_byte=1.5e-11,
    stream_memory_byte=4e-11, array_byte=2.6e-12, array_run=2.4e-9, step=9e-8, barrier=1e-6,
    wake=8e-6,
)  # fmt: skip

# The price of a multiply-add in a register tile, over its time in a loop of nothing else.
_TILE_OVER_PEAK = 1.06


def pace(region_price: float) -> float:
    """A machine's overall slowness, by which alone that price moves."""
    return region_price / Costs.region


def typical_costs(isa: Isa, peak_seconds: float | None = None) -> Costs:
    """For a machine with these vectors, and with that time for a multiply-add if it is known.

    All prices move together, so the time changes a plan's prediction but seldom its choices. It is
    rounded to a tenth of an octave, so that most processes agree on it.
    """
    costs = Costs() if isa.lanes > 8 else _NARROW
    if peak_seconds is None:
        return costs
    factor = 2 ** round(math.log2(_TILE_OVER_PEAK * peak_seconds / costs.fma), 1)
    return Costs(*(factor * price for price in dataclasses.astuple(costs)))
