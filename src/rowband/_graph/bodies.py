"""What a model is made of, whether it was built from layers or read from a file."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.axes import Sizes
from rowband._graph.ops.elementwise import cast, mapped
from rowband._graph.passes.folding import Builder
from rowband._graph.values import Array, Value
from rowband.machine.errors import GeometryError


class Port(NamedTuple):
    """An input or output, described as onnxruntime does. Free sizes are names or None."""

    name: str
    shape: list[int | str | None]
    type: str = "tensor(float)"

    @property
    def element(self) -> str:
        return self.type.removeprefix("tensor(").removesuffix(")")

    @property
    def dtype(self) -> np.dtype[Any]:
        """That in which it is computed."""
        return np.dtype("float32" if "float" in self.element else self.element)


def as_declared(x: Value, port: Port) -> Value:
    dtype = port.dtype
    if dtype.kind == "f" or np.can_cast(x.dtype, dtype):
        return cast(x, dtype)
    if x.dtype.kind == "f":
        raise TypeError(f"{port.name} has dtype {x.dtype}, but the model takes {port.element}")

    def narrow(x: Array) -> Array:
        if not np.array_equal(y := x.astype(dtype), x):
            raise GeometryError(f"{port.name} holds values that {dtype} cannot")
        return y

    return mapped("narrowing", narrow, x, dtype=dtype)


class FixedSizeError(GeometryError):
    """The model holds for one size only, which the message gives."""


class Body:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    output_names: Sequence[str]
    optional: Mapping[str, Port] = MappingProxyType({})  # inputs that have a default

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        """Add its values to a graph. The paths of its frames start with `path`."""
        raise NotImplementedError

    def check(self, shapes: Sequence[Sizes], channels_last: bool) -> None:
        """What can be said against a caller's shapes without a graph."""

    def image_rank(self, shapes: Sequence[Sizes]) -> int:
        """Of its images with their batch: 5 if it is given volumes and no picture."""
        ranks = {
            max(len(port.shape), len(shape))
            for port, shape in zip(self.inputs, shapes, strict=False)
        }
        return 5 if 5 in ranks and 4 not in ranks else 4

    def nearest_sizes(self, images: Sequence[Sizes]) -> str | None:
        """Advice for images (their spatial sizes) that do not fit, if it can work that out."""
        return None

    def feeding(self, names: Collection[str]) -> "Body":
        """With those of its optional inputs made required."""
        raise NotImplementedError

    def record(self) -> dict[str, Any]:
        """What is pickled, in terms that outlast these classes."""
        raise NotImplementedError
