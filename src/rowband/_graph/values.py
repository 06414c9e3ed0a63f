"""The values of a graph, and what an operator must say of itself."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from rowband._graph.axes import FLAT, Axes, N, Sizes
from rowband._graph.layouts import Layout
from rowband._graph.weights import Store
from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.requests import Conditions
from rowband.planner.sizes import (
    Symbol,
    active_trace,
    always_equal,
    derived,
    exact_quotient,
    greatest,
    pinned,
)
from rowband.planner.wholes import WholePlan

Array: TypeAlias = NDArray[Any]
_Item = TypeVar("_Item")

FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)

# From here on a tensor is worth keeping on bands by any means, though they be slow or tie the trace
# to its size. This is no matter of the memory limit, which must not change the bits.
LARGE_ELEMENTS = 1 << 21


class Placed(NamedTuple):
    """A value on bands: the image that holds it, and how it lies in that."""

    image: "Value"
    layout: Layout


class Bands(Protocol):
    """What an operator may ask while it is put on bands. passes/banding.py explains each."""

    store: Store
    placed: dict["Value", Placed]
    wanted: dict["Value", Axes]
    uses: "Counter[Value]"
    strict: set["Value"]
    data: set["Value"]

    def image(self, value: "Value", layout: Layout) -> "Value": ...
    def upright(self, value: "Value") -> "Value": ...
    def operand(self, x: "Value", name: str, layout: Layout, keep_pixel: bool = ...) -> "Value": ...
    def shared(self, x: "Value", name: str, layout: Layout) -> "Value": ...
    def moved(self, value: "Value", layout: Layout, anywhere: bool = ...) -> "Value | None": ...
    def like(self, value: "Value", other: "Value") -> Placed | None: ...
    def on_one_level(self, inputs: Sequence["Value"]) -> list["Value"]: ...


@record
class Op:
    """Its fields may hold symbolic sizes, which get their values before it is planned or run."""

    is_view: ClassVar[bool] = False  # its result may share its input's memory
    is_quiet: ClassVar[bool] = False  # it raises no floating-point warning
    in_numpy: ClassVar[bool] = True  # or else only on our kernels, and so is never folded
    is_exact: ClassVar[bool] = False  # on bands it also serves truths and small integers

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def compute(self, *arrays: Any) -> Any:
        raise NotImplementedError

    def on_sizes(self, *arrays: Array) -> Any:
        """The same on arrays of symbolic integers, or None if that takes more than algebra."""
        return None

    def scratch_bytes(self, value: "Value") -> int:
        """What it needs on whole arrays beside its result."""
        return 0

    def traversed(self, value: "Value") -> Sequence["Value"]:
        """The whole arrays that it passes over from end to end."""
        return value, *value.inputs

    def with_weights(self, store: Store) -> "Op":
        """Ready to run on whole arrays."""
        return self

    def plan(self, plan: WholePlan, shapes: Sequence[Sizes], under: Conditions) -> WholePlan:
        """From the plan of a NumPy function with inputs of these shapes."""
        return plan

    def function(self, plan: WholePlan, threads: int) -> Callable[..., Any]:
        return self.compute

    def wanted_axes(self, value: "Value", own: Axes | None) -> Iterable[tuple["Value", Axes]]:
        """How its inputs had better lie in images, given how its readers want it to, if they do."""
        return ()

    def on_bands(self, value: "Value", bands: Bands) -> Placed | None:
        return None

    def on_demand(self, value: "Value", layout: Layout, bands: Bands) -> Placed | None:
        """For a value that follows from the sizes alone: in its reader's layout, or close to it."""
        return None

    def read_through(self, value: "Value", axes: Axes) -> tuple["Value", Axes]:
        """An input that the engine may read in place of the value, and its axes; or the value."""
        return value, axes


class Input(Op):
    pass


class Constant(Op):
    pass


INPUT, CONSTANT = Input(), Constant()


@dataclass(eq=False, repr=False, slots=True)
class Value:
    op: Op
    inputs: tuple["Value", ...]
    shape: Sizes
    dtype: np.dtype[Any]
    data: Array | None = None  # of a constant
    # Of a constant that follows from the inputs' sizes: an array of `Size`s, or a symbol of one.
    formula: Array | Symbol | None = None
    name: str = ""  # of the layer or node that made it
    key: str = ""  # by which its data can be given to a trace, if it has one
    # Of a constant that was dequantised from bytes or int32: its distances from the zero point,
    # and its scales.
    grid: tuple[Array, Array] | None = None
    nearest: "Value | None" = None  # of integer sums: a quicker way to them in float32
    zero_point: int | None = None  # if it is known to hold whole numbers that this makes uint8

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def image_size(self) -> int:
        """Its size for one image of the batch. Only that may choose how it is computed."""
        batch = active_trace().batch
        if self.rank < 2 or type(batch) is int or exact_quotient(self.shape[0], batch) is None:
            return self.size
        size: int = exact_quotient(self.size, batch)
        return size

    @property
    def batch_axes(self) -> Sequence[int]:
        """The image axes that its first axis may be, if that is the batch."""
        trace = active_trace()
        if (
            self.rank < 2
            or type(trace.batch) is int
            or not always_equal(self.shape[0], trace.batch)
        ):
            return ()
        return FLAT if trace.is_flat or self.rank == 2 else (N,)

    @property
    def is_large(self) -> bool:
        return self.image_size >= LARGE_ELEMENTS

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_fixed(self) -> bool:
        """Whether it is known before any array is seen."""
        return self.op is CONSTANT

    @property
    def contents(self) -> Any:
        """Of a constant: an array, or a symbol of one."""
        if isinstance(self.formula, np.ndarray):
            return derived(_packed, self.shape, self.dtype, *self.formula.flat)
        return self.formula if self.data is None else self.data

    def become(self, other: "Value") -> None:
        self.op, self.inputs = other.op, other.inputs
        self.data, self.formula = other.data, other.formula

    def axis(self, axis: int, extra: int = 0) -> int:
        """Counted from the front."""
        if not -self.rank - extra <= axis < self.rank + extra:
            raise GeometryError(f"axis {axis} does not exist in the shape {self.shape}")
        return int(axis % (self.rank + extra))

    def resized(self, sizes: dict[int, int]) -> Sizes:
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape))


def _packed(shape: Sizes, dtype: np.dtype[Any], *numbers: int) -> Array:
    return np.array(numbers, INT64).astype(dtype, copy=False).reshape(shape)


class UnknownValueError(Exception):
    """A shape, a branch or a kernel's weights depend on this value, so it must be found first."""

    def __init__(self, value: Value, is_condition: bool = False) -> None:
        self.value, self.is_condition = value, is_condition


class OffBandsError(GeometryError):
    """A form on bands would need too long a table, or takes no volume. The operator is then
    computed on whole arrays, which the plan counts, and refuses if they do not fit."""


def constant(data: Any, dtype: Any = None) -> Value:
    array = np.asarray(data, dtype)
    return Value(CONSTANT, (), array.shape, array.dtype, array)


def empty_constant(shape: Sizes, dtype: np.dtype[Any]) -> Value:
    """Its other sizes may be symbolic."""
    made: Any = derived(np.empty, shape, dtype)
    return (
        Value(CONSTANT, (), shape, dtype, formula=made) if type(made) is Symbol else constant(made)
    )


def sizes_constant(sizes: Any, dtype: np.dtype[Any] = INT64) -> Value:
    """Of integers, any of which may be symbolic."""
    array = np.asarray(sizes, object)
    if all(type(size) is int for size in array.flat):
        return constant(_packed(array.shape, dtype, *array.flat))
    return Value(CONSTANT, (), array.shape, dtype, formula=array)


def _same_array(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=True)


def known(value: Value) -> Array:
    """One that depends on the sizes ties the trace to the sizes that give the same."""
    if not value.is_fixed:
        raise UnknownValueError(value)
    data: Array = pinned(value.contents, _same_array)
    return data


def _item(array: Array, place: int) -> int:
    return int(array.flat[place])


def integers(given: Value | Iterable[int] | None) -> Sizes:
    """Of an input or an attribute. Sizes stay symbolic; -1, 0 and 1 have meanings of their own."""
    if not isinstance(given, Value):
        return tuple(map(operator.index, given or ()))
    if isinstance(given.formula, np.ndarray):
        return tuple(given.formula.flat)
    if given.formula is None:
        return tuple(map(int, known(given).ravel().tolist()))
    found = (derived(_item, given.formula, place) for place in range(given.size))
    return tuple(int(size) if -1 <= size <= 1 else size for size in found)


def scalar(value: Value) -> float | None:
    if value.data is not None:
        return float(value.data.item()) if value.data.size == 1 else None
    if not value.is_fixed or any(size != 1 for size in value.shape):
        return None
    return float(known(value).item())


@record
class Function(Op):
    """One that has no form on bands. It is given its inputs' arrays, and then its `arguments`."""

    name: str
    call: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    temporaries: int = 2  # each as large as its largest array
    extra_bytes: int = 0
    picks: bool = False  # of its first input it reads only what the result holds

    @property
    def label(self) -> str:
        return self.name

    def compute(self, *arrays: Any) -> Any:
        return self.call(*arrays, *self.arguments)

    def traversed(self, value: Value) -> Sequence[Value]:
        return value, *value.inputs[self.picks :]

    def scratch_bytes(self, value: Value) -> int:
        if not self.temporaries:
            return self.extra_bytes
        largest = greatest(0, *(each.size_bytes for each in self.traversed(value)))
        return self.temporaries * largest + self.extra_bytes


def computed_by(
    name: str,
    call: Callable[..., Any],
    inputs: Sequence[Value],
    shape: Iterable[int],
    dtype: Any,
    **fields: Any,
) -> Value:
    return Value(Function(name, call, **fields), tuple(inputs), tuple(shape), np.dtype(dtype))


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
