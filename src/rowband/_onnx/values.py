"""The graph that nodes are interpreted into. Every shape is known, and no data but constants'."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rowband._onnx.nodes import Array
from rowband.machine.errors import GeometryError

Sizes: TypeAlias = tuple[int, ...]
_Item = TypeVar("_Item")

INT64 = np.dtype(np.int64)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """The result of a primitive. `function` computes it in NumPy, unless only our kernels can."""

    op: str
    inputs: tuple["Value", ...]
    shape: Sizes
    dtype: np.dtype[Any]
    function: Callable[..., Any] | None = None
    details: Any = None
    scratch_bytes: int = 0  # what the function needs beside its result
    data: Array | None = None
    name: str = ""  # of the node that made it
    key: str = ""  # of the ONNX tensor that it is, if any

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def become(self, other: "Value") -> None:
        self.op, self.inputs, self.function = other.op, other.inputs, other.function
        self.details, self.scratch_bytes, self.data = other.details, other.scratch_bytes, other.data

    def axis(self, axis: int, extra: int = 0) -> int:
        """Counted from the front."""
        if not -self.rank - extra <= axis < self.rank + extra:
            raise GeometryError(f"axis {axis} does not exist in the shape {self.shape}")
        return axis % (self.rank + extra)

    def resized(self, sizes: dict[int, int]) -> Sizes:
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape))


class UnknownValueError(Exception):
    """A shape, a branch or a kernel's weights depend on this value, so it must be found first."""

    def __init__(self, value: Value, is_condition: bool = False) -> None:
        self.value, self.is_condition = value, is_condition


def constant(data: Any, dtype: Any = None) -> Value:
    array = np.asarray(data, dtype)
    return Value("constant", (), array.shape, array.dtype, data=array)


def known(value: Value) -> Array:
    if value.data is None:
        raise UnknownValueError(value)
    return value.data


def integers(given: Value | Iterable[int] | None) -> Sizes:
    """Of an input or an attribute."""
    if isinstance(given, Value):
        given = known(given).ravel().tolist()
    return tuple(map(int, given or ()))


def scalar(value: Value) -> float | None:
    return None if value.data is None or value.size != 1 else float(value.data.item())


def whole(
    op: str, function: Callable[..., Any], inputs: Sequence[Value], shape: Iterable[int], dtype: Any
) -> Value:
    """A function that has no form on bands, with room for its temporaries."""
    value = Value(op, tuple(inputs), tuple(shape), np.dtype(dtype), function)
    value.scratch_bytes = 2 * max(each.size_bytes for each in (value, *inputs))
    return value


def in_order(outputs: Iterable[_Item], needs: Callable[[_Item], Sequence[_Item]]) -> list[_Item]:
    """The outputs and all that they need, each after its own needs."""
    ordered: dict[_Item, None] = {}
    pending = [(item, False) for item in reversed(list(outputs))]
    while pending:
        item, expanded = pending.pop()
        if expanded:
            ordered[item] = None
        elif item not in ordered:
            pending += [(item, True), *((source, False) for source in reversed(needs(item)))]
    return list(ordered)
