"""From a model and its inputs' shapes to its parts.

Where a shape, a branch or a kernel's weights depend on data, the result is a fork instead: it finds
that data on each call, and keeps the parts for each value that it has seen.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._onnx.arithmetic import cast
from rowband._onnx.interpreting import Interpreter
from rowband._onnx.movement import layout, squeeze, unsqueeze
from rowband._onnx.nodes import ELEMENTS, Array, Declared, Source
from rowband._onnx.parting import Parts
from rowband._onnx.pipelines import Store
from rowband._onnx.values import Sizes, UnknownValueError, Value, constant, in_order, whole
from rowband.machine.errors import GeometryError

# What depends only on integer inputs of at most this size is told apart by those inputs.
_MOST_KEY_ELEMENTS = 64

_SUGGESTED_MULTIPLES = (2, 4, 8, 16, 32, 64)


class Signature(NamedTuple):
    shapes: tuple[Sizes, ...]
    dtypes: tuple[np.dtype[Any], ...]
    channels_last: bool


class Fork(NamedTuple):
    """It depends on the inputs numbered in `reads`: directly, or through the output of `probe`."""

    reads: tuple[int, ...]
    probe: Parts | None
    needed: Value
    is_condition: bool
    keys: tuple[str, ...]
    pinning: Callable[[Mapping[str, Array]], "Parts | Fork"]
    branches: dict[Hashable, "Parts | Fork"]


def _as_declared(x: Value, port: Declared) -> Value:
    dtype = port.dtype
    if dtype.kind == "f" or np.can_cast(x.dtype, dtype):
        return cast(x, dtype)
    if x.dtype.kind == "f":
        raise TypeError(
            f"{port.name} has dtype {x.dtype}, but the model takes {ELEMENTS[port.element][0]}"
        )

    def narrow(x: Array) -> Array:
        if not np.array_equal(y := x.astype(dtype), x):
            raise GeometryError(f"{port.name} holds values that {dtype} cannot")
        return y

    return whole("narrowing", narrow, [x], x.shape, dtype)


class Specialiser:
    def __init__(self, source: Source, store: Store, signature: Signature) -> None:
        self.source, self.store, self.signature = source, store, signature

    def _inputs(self, shapes: Sequence[Sizes]) -> dict[str, Value]:
        given = zip(self.source.inputs, shapes, self.signature.dtypes, strict=True)
        return {
            port.name: Value(
                "input", (), shape, dtype, name=port.name or "input", key=f"\0{port.name}"
            )
            for port, shape, dtype in given
        }

    def _outputs(
        self, inputs: Mapping[str, Value], pinned: Mapping[str, Array], unbatched: bool
    ) -> dict[str, Value]:
        source, last = self.source, self.signature.channels_last
        interpreter, scope = Interpreter(source.opset, pinned), dict[str, Value]()
        for port, x in zip(source.inputs, inputs.values(), strict=True):
            if x.key in pinned or not x.size:
                x = constant(pinned[x.key] if x.size else np.empty(x.shape, x.dtype))
            bare = unbatched and x.rank == 3 and len(port.shape) == 4
            if last and x.rank + bare == 4:
                x = layout(x, (2, 0, 1) if bare else (0, 3, 1, 2))
            x = _as_declared(x, port)
            x = unsqueeze(x, [0]) if bare else x
            interpreter.settle([x], port.name)
            interpreter.bind(scope, port.name, x)
        outputs = {}
        for name, y in zip(source.output_names, interpreter.run(source.body, scope), strict=True):
            is_image = y.rank == 4
            y = squeeze(y, [0]) if unbatched and y.shape[:1] == (1,) else y
            if last and is_image:
                y = layout(y, (1, 2, 0) if y.rank == 3 else (0, 2, 3, 1))
            interpreter.settle([y], name)
            outputs[name] = y
        return outputs

    def _interpret(
        self, inputs: Mapping[str, Value], pinned: Mapping[str, Array]
    ) -> dict[str, Value]:
        """An image may come without its batch axis, unless the declared rank is what is wrong."""
        pairs = zip(self.source.inputs, inputs.values(), strict=True)
        if {x.rank for port, x in pairs if len(port.shape) == 4} != {3}:
            return self._outputs(inputs, pinned, False)
        try:
            return self._outputs(inputs, pinned, True)
        except GeometryError as error:
            try:
                return self._outputs(inputs, pinned, False)
            except GeometryError:
                raise error from None

    def _advice(self, pinned: Mapping[str, Array]) -> str:
        """A size near the first input's that the model takes."""
        first, *others = self.signature.shapes or [()]
        start = len(first) - 2 - self.signature.channels_last
        if len(first) not in (3, 4) or len(self.source.inputs[0].shape) != 4:
            return ""
        given, declared = first[start : start + 2], self.source.inputs[0].shape[2:]
        rounded = (tuple(-(-size // n) * n for size in given) for n in _SUGGESTED_MULTIPLES)
        for sizes in dict.fromkeys([*rounded, declared]):
            if sizes == given or not all(isinstance(size, int) for size in sizes):
                continue
            shape: Any = *first[:start], *sizes, *first[start + 2 :]
            try:
                self._interpret(self._inputs([shape, *others]), pinned)
            except (GeometryError, UnknownValueError):
                continue
            return f". An input of height {sizes[0]} and width {sizes[1]} works"
        return ""

    def _fork(
        self, inputs: Mapping[str, Value], pinned: Mapping[str, Array], unknown: UnknownValueError
    ) -> Fork:
        needed, probe = unknown.value, None
        sources = [v for v in in_order([needed], lambda v: v.inputs) if v.op == "input"]
        reads = tuple(map(list(inputs.values()).index, sources))
        small = (
            v is needed or (v.dtype.kind != "f" and v.size <= _MOST_KEY_ELEMENTS) for v in sources
        )
        if not sources or not all(small):
            sources = [needed]
            probe = Parts(inputs, {needed.name: needed}, self.store, False)
        keys = tuple(value.key for value in sources)
        return Fork(
            reads,
            probe,
            needed,
            unknown.is_condition,
            keys,
            lambda more: self.parts({**pinned, **more}),
            {},
        )

    def parts(self, pinned: Mapping[str, Array]) -> Parts | Fork:
        inputs = self._inputs(self.signature.shapes)
        try:
            outputs = self._interpret(inputs, pinned)
        except UnknownValueError as unknown:
            return self._fork(inputs, pinned, unknown)
        except GeometryError as error:
            raise GeometryError(f"{error}{self._advice(pinned)}") from None
        return Parts(inputs, outputs, self.store, self.signature.channels_last)
