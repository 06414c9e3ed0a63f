"""The tensors of a graph under construction, and the operations on them that need no layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowband._arguments import whole
from rowband._arrays import per_channel
from rowband.engine.weights import Floats, Parameters
from rowband.machine.errors import GeometryError
from rowband.planner import ops
from rowband.planner.graph import Node, node_channels

_ONE = np.ones(1, np.float32)
_NOTHING = np.array([-0.0], np.float32)  # adding it changes no value, not even a zero's sign


class Tensor:
    """An image in a graph. It has a channel count, if that is known yet, and no size or data."""

    # NumPy then leaves `array * tensor` to __rmul__.
    __array_ufunc__ = None

    def __init__(
        self,
        name: str,
        op: ops.Op,
        inputs: Sequence["Tensor"],
        parameters: Parameters | None = None,
        layer: Any = None,
    ) -> None:
        self.name = name
        self._op, self._inputs, self._layer = op, tuple(inputs), layer
        self._parameters = parameters or Parameters()
        known = [tensor.channels for tensor in inputs if tensor.channels is not None]
        self.channels: int | None = op.out_channels if isinstance(op, ops.Filter) else None
        if inputs and len(known) == len(inputs):
            self.channels = node_channels(Node(name, op, ()), known)

    def _combine(self, mode: str, other: Any) -> "Tensor":
        if isinstance(other, Tensor):
            return Tensor(mode, ops.Arithmetic(mode), (self, other))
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
            return NotImplemented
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
        super().__init__(name, ops.Source(channels), ())
        self.channels = channels


def affine_op(scale: Floats, shift: Floats) -> ops.Affine:
    length = max(scale.size, shift.size)
    return ops.Affine(length if length > 1 else None)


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
    return Tensor("concat", ops.Concat(), as_tensors(given, "concat: its inputs"))


def crop_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The middle of `tensor` at the size of `like`. An odd excess is cut from the end."""
    return Tensor("crop", ops.CropLike(), as_tensors([tensor, like], "crop_like: its inputs"))
