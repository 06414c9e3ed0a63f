"""The cost configuration: what each unit of work costs, in seconds."""

import dataclasses
from typing import Any

from rowband.machine.documents import FilePath, fields_of, read_document, write_document
from rowband.machine.errors import FormatError, GeometryError

_FORMAT = "rowband-costs"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Costs:
    """Prices in seconds per unit. A vector is one register of the machine's instruction set.

    The defaults are rounded from `rowband.calibrate()` on an AMD EPYC (Zen 5) with AVX-512. A
    predicted time is linear in the prices, which is what lets calibration fit them.
    """

    fma: float = 1.65e-10  # vector multiply-add in a register tile
    planar_load: float = 1.5e-10  # unaligned vector load of the planar kernel
    depthwise_fma: float = 2.5e-10  # vector multiply-add of the depthwise kernel
    tile_vector: float = 4.0e-10  # vector of sums started and written by a register tile
    site: float = 1.0e-9  # pointer set up for a register tile
    transform: float = 9.0e-10  # vector of a Winograd plane, transformed in or out
    move_vector: float = 5.0e-10  # vector copied, pooled or combined
    transpose_vector: float = 1.2e-9  # vector moved between planar and interleaved rows
    move_element: float = 5.0e-10  # value moved on its own
    activation_vector: float = 3.0e-9  # vector through an exponential activation
    function_element: float = 3.0e-9  # value through the user's activation
    l2_byte: float = 3.0e-12  # Winograd plane byte that overflows the first-level cache
    l3_byte: float = 1.0e-11  # band byte that overflows the second-level cache
    memory_byte: float = 3.0e-11  # band or array byte that overflows the last-level cache
    weight_l3_byte: float = 8.0e-12  # weight byte waited for from the last-level cache
    weight_memory_byte: float = 2.0e-11  # weight byte waited for from memory
    array_byte: float = 1.0e-11  # byte of an input, output or stored image
    array_run: float = 1.0e-8  # contiguous run of such bytes
    step: float = 2.0e-7  # one step of one band
    barrier: float = 1.0e-6  # threads meeting after a shared step
    wake: float = 1.0e-5  # bringing threads into a stage
    repartition_byte: float = 1.0e-11  # byte that moves between threads as the split changes
    region: float = 1.0e-3  # region read from or written to an array-like
    call: float = 2.5e-6  # one call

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
