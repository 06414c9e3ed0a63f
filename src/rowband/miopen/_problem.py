"""What recurrent and convolutional problems share."""

import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

PASSES = ("fwd", "bwd_data", "bwd_weights")


class DataType(NamedTuple):
    code: int  # miopenDataType_t
    suffix: str  # of the driver's operation
    size_bytes: int


DATA_TYPES = {
    "float32": DataType(1, "", 4),
    "float16": DataType(0, "fp16", 2),
    "bfloat16": DataType(5, "bfp16", 2),
    "int8": DataType(3, "int8", 1),
    "float8": DataType(7, "fp8", 1),
    "bfloat8": DataType(8, "bfp8", 1),
}


class Sizes(NamedTuple):
    """Bytes, or None where they are not known."""

    weights: int | None = None
    workspace: int | None = None
    reserve: int | None = None


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """One logged call. A field is None where the log does not tell it.

    Problems are equal, and hash alike, if they ask for the same computation, wherever and however
    they were logged.
    """

    dtype: str | None
    passes: tuple[str, ...]

    line: int = field(default=0, compare=False)
    call: str = field(default="", compare=False)
    logged_bytes: Sizes = field(default=Sizes(), compare=False)
    ignored_flags: tuple[str, ...] = field(default=(), compare=False)
    contradictions: tuple[str, ...] = field(default=(), compare=False)
    # How doubtful parts of the log were read. `notes` adds what is unknown.
    remarks: tuple[str, ...] = field(default=(), compare=False)

    @property
    @abstractmethod
    def kind(self) -> str:
        """One of "rnn", "conv" and "conv3d"."""

    @property
    @abstractmethod
    def miopen_bytes(self) -> Sizes:
        """What MIOpen needs, as far as its formulas and the log tell."""

    @abstractmethod
    def completed(self) -> Self:
        """The problem that the driver command and a replay use: see `notes` for what it assumes."""

    @abstractmethod
    def _words(self) -> tuple[str, list[tuple[str, object]]]:
        """The driver's operation and flags for a completed problem."""

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def _with_command(self, command: "Problem") -> "Problem | None":
        """What this block and a logged command tell together, if they can be the same call."""

    def _unknowns(self) -> list[str]:
        return [] if self.dtype else ["the log does not tell the data type; float32 is assumed"]

    @property
    def notes(self) -> tuple[str, ...]:
        """What was inferred, what the log cannot tell, and what is assumed in its place."""
        return (*self.remarks, *self._unknowns())

    @property
    def is_query(self) -> bool:
        """Whether the call only asked for a size, or searched for or compiled a kernel."""
        return any(word in self.call for word in ("Get", "Find", "Compile"))

    def driver_command(self) -> str:
        """The MIOpenDriver line for a POSIX shell. Decoding it gives `completed()`."""
        operation, flags = self.completed()._words()
        mask = sum(1 << PASSES.index(name) for name in self.passes)
        words = [str(word) for pair in (*flags, ("-F", mask % 7)) for word in pair]
        suffix = DATA_TYPES[self.dtype or "float32"].suffix
        return shlex.join(["MIOpenDriver", operation + suffix, *words])

    def to_dict(self) -> dict[str, Any]:
        """The problem in JSON's types, without its place in the log."""
        return {
            "kind": self.kind,
            "dtype": self.dtype,
            **self._fields(),
            "passes": list(self.passes),
            "miopen_bytes": self.miopen_bytes._asdict(),
            "logged_bytes": self.logged_bytes._asdict(),
            "driver_command": self.driver_command(),
            "notes": list(self.notes),
            "contradictions": list(self.contradictions),
        }
