"""The tensors of a graph under construction, and the operations on them that need no layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._calls.arguments import whole
from rowband._calls.arrays import per_channel
from rowband._graph.bodies import Port
from rowband._graph.images import NO_PARAMETERS, affine_op
from rowband._graph.values import Value
from rowband.engine.weights import Floats, Parameters
from rowband.machine.errors import GeometryError
from rowband.planner.ops.base import BandOp, Source
from rowband.planner.ops.channels import Concat
from rowband.planner.ops.convolution import Filter
from rowband.planner.ops.elementwise import Arithmetic
from rowband.planner.ops.padding import CropLike

_ONE = np.ones(1, np.float32)
_NOTHING = np.array([-0.0], np.float32)  # adding it changes no value, not even a zero's sign


class Composite(NamedTuple):
    """What takes several of the graph's operators: some layers, and a model from a file."""

    build: Callable[..., Sequence[Value]]  # as a body's
    channels: Callable[[Sequence[int]], int | None] = lambda _: None
    place: int = 0  # among the results
    ports: Sequence[Port] = ()  # of a model's inputs


class Tensor:
    """An image in a graph. It has a channel count, if that is known yet, and no size or data."""

    # NumPy then leaves `array * tensor` to __rmul__.
    __array_ufunc__ = None

    def __init__(
        self,
        name: str,
        op: BandOp | Composite,
        inputs: Sequence["Tensor"],
        parameters: Parameters | None = None,
        layer: Any = None,
    ) -> None:
        self.name = name
        self._op, self._inputs, self._layer = op, tuple(inputs), layer
        self._parameters = parameters or NO_PARAMETERS
        self._spatial_axes: int | None = getattr(layer, "_spatial_axes", None)
        known = [tensor.channels for tensor in inputs if tensor.channels is not None]
        self.channels: int | None = op.out_channels if isinstance(op, Filter) else None
        if inputs and len(known) == len(inputs):
            try:
                self.channels = op.channels(known)
            except GeometryError as error:
                raise GeometryError(f"{name}: {error}") from None

    def _combine(self, mode: str, other: Any) -> "Tensor":
        if isinstance(other, Tensor):
            return Tensor(mode, Arithmetic(mode), (self, other))
        values = per_channel(other, f"{mode}: the constant")
        if mode == "multiply":
            return affine(mode, self, values, _NOTHING)
        return affine(mode, self, _ONE, values if mode == "add" else -values)

    def __add__(self, other: Any) -> "Tensor":
        return self._combine("add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self._combine("subtract", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self._combine("multiply", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Any) -> "Tensor":
        return affine("subtract", self, -_ONE, per_channel(other, "subtract: the constant"))

    def __neg__(self) -> "Tensor":
        return affine("negate", self, -_ONE, _NOTHING)

    def __truediv__(self, other: Any) -> "Tensor":
        if isinstance(other, Tensor):
            return self._combine("divide", other)
        return affine(
            "divide", self, np.reciprocal(per_channel(other, "divide: the constant")), _NOTHING
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, channels={self.channels}>"


class Input(Tensor):
    """Where an array enters a graph. Without `channels`, the layers that read it decide."""

    def __init__(self, channels: int | None = None, name: str = "input") -> None:
        if not isinstance(name, str):
            raise TypeError(f"Input: name must be text, not {name!r}")
        channels = None if channels is None else whole(channels, "Input: channels")
        super().__init__(name, Source(), ())
        self.channels = channels


def affine(name: str, tensor: Tensor, scale: Floats, shift: Floats) -> Tensor:
    return Tensor(name, affine_op(scale, shift), (tensor,), Parameters(scale, shift))


def as_tensors(values: Any, what: str) -> list[Tensor]:
    tensors = list(values) if isinstance(values, list | tuple) else [values]
    if not tensors:
        raise GeometryError(f"{what} must not be empty")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{what} must be tensors of a graph, not {type(tensor).__name__}")
    return tensors


def concat(*tensors: Tensor | Sequence[Tensor]) -> Tensor:
    """Join images of one size along their channels: `concat([a, b])` or `concat(a, b)`."""
    given = tensors[0] if len(tensors) == 1 else tensors
    return Tensor("concat", Concat(), as_tensors(given, "concat: its inputs"))


def maximum(a: Tensor, b: Tensor) -> Tensor:
    """The larger of two images at each place. One of them may be a single pixel."""
    return Tensor("maximum", Arithmetic("maximum"), as_tensors([a, b], "maximum: its inputs"))


def minimum(a: Tensor, b: Tensor) -> Tensor:
    """The smaller of two images at each place. One of them may be a single pixel."""
    return Tensor("minimum", Arithmetic("minimum"), as_tensors([a, b], "minimum: its inputs"))


def crop_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The middle of `tensor` at the size of `like`. An odd excess is cut from the end."""
    return Tensor("crop", CropLike(), as_tensors([tensor, like], "crop_like: its inputs"))
