"""The description of a machine that the planner works from."""

import dataclasses
import functools
import sys
from typing import Any

from rowband.machine.documents import FilePath, fields_of, read_document, write_document
from rowband.machine.errors import FormatError, GeometryError
from rowband.machine.isa import Isa, choose_isa, describe_isa, isa_names, this_architecture
from rowband.machine.sizes import format_bytes
from rowband.machine.system import system

_FORMAT = "rowband-machine"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Machine:
    """The hardware limits that a plan must respect. `dataclasses.replace` makes a variant."""

    isa: str
    cores: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    memory_bytes: int
    architecture: str = "x86_64"
    max_index: int = 2**63 - 1

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if type(value) is not field.type or (isinstance(value, int) and not 0 < value < 2**64):
                wanted = "text" if field.type is str else "a positive whole number"
                raise GeometryError(f"machine {field.name}={value!r} must be {wanted}")
        if describe_isa(self.architecture, self.isa) is None:
            known = isa_names(self.architecture) or "none: use x86_64 or aarch64"
            raise GeometryError(
                f"machine isa={self.isa!r} is unknown; {self.architecture!r} has {known}"
            )

    @property
    def vectors(self) -> Isa:
        isa = describe_isa(self.architecture, self.isa)
        assert isa is not None
        return isa

    @classmethod
    def detect(cls) -> "Machine":
        """This machine, as it is now."""
        return cls(
            loaded_isa(),
            system.usable_cores(),
            *system.cache_bytes(),
            system.available_memory(),
            this_architecture(),
            sys.maxsize,
        )

    def to_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, document: object) -> "Machine":
        fields = dataclasses.fields(cls)
        required = [field.name for field in fields if field.default is dataclasses.MISSING]
        known = [field.name for field in fields]
        given = fields_of(document, _FORMAT, _VERSION, known, required)
        # JSON has one kind of number, so 2.0 and 64e9 are whole.
        given |= {k: int(v) for k, v in given.items() if isinstance(v, float) and v.is_integer()}
        try:
            return cls(**given)
        except GeometryError as error:
            raise FormatError(str(error)) from None

    def save(self, path: FilePath) -> None:
        write_document(path, self.to_dict())

    @classmethod
    def load(cls, path: FilePath) -> "Machine":
        return cls.from_dict(read_document(path))

    def __str__(self) -> str:
        caches = " / ".join(map(format_bytes, (self.l1_bytes, self.l2_bytes, self.l3_bytes)))
        return (
            f"{self.architecture} {self.isa}, {self.cores} core{'s' * (self.cores > 1)}, "
            f"caches {caches}, {format_bytes(self.memory_bytes)} available"
        )


@functools.cache
def loaded_isa() -> str:
    """The process's kernel set, which is fixed by the first call."""
    return choose_isa()


def this_isa() -> Isa:
    isa = describe_isa(this_architecture(), loaded_isa())
    assert isa is not None
    return isa


@functools.cache
def this_machine() -> Machine:
    """Detected once in each process, so that calls read no system files."""
    return Machine.detect()


system.at_fork(after_in_child=this_machine.cache_clear)
