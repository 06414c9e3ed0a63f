"""Dataclasses that are quick to define, since every program's start defines dozens."""

import dataclasses
from typing import TypeVar, dataclass_transform

_Class = TypeVar("_Class", bound=type)


def _shown(self: object) -> str:
    return f"{type(self).__name__}({vars(self)})"


@dataclass_transform(eq_default=False)
def record(cls: _Class) -> _Class:
    """Only its constructor is compiled, which takes a third of the time.
    Its fields must not change."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or else one is made from its signature
    cls.__repr__ = _shown  # type: ignore[assignment]
    return dataclasses.dataclass(cls, eq=False, repr=False)  # type: ignore[return-value]
