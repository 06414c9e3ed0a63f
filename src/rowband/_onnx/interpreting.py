"""From nodes to values, for given input shapes. What is constant is folded on the way."""

import contextlib
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence

import numpy as np

from rowband._onnx.fusing import fused
from rowband._onnx.movement import VIEWS
from rowband._onnx.nodes import Array, Body, Node, Source
from rowband._onnx.operators import OPERATORS
from rowband._onnx.values import UnknownValueError, Value, constant, in_order
from rowband.machine.errors import CapacityError, GeometryError, RowbandError
from rowband.machine.sizes import format_bytes

# A constant that outgrows its inputs and this is not kept: each call makes it, in its workspace.
MOST_GROWN_BYTES = 16 << 20
MOST_FOLDED_BYTES = 1 << 30

Scope = MutableMapping[str, Value]


class Interpreter:
    def __init__(self, opset: int, pinned: Mapping[str, Array]) -> None:
        """`pinned` gives the data of some tensors, by their keys."""
        self.opset, self.pinned, self.folded_bytes = opset, pinned, 0

    def _fold(self, value: Value) -> None:
        if not value.size:
            value.become(constant(np.empty(value.shape, value.dtype)))
        if value.function is None or any(each.data is None for each in value.inputs):
            return
        given = sum(each.size_bytes for each in value.inputs)
        cost = 0 if value.op in VIEWS else value.size_bytes
        small = value.size_bytes <= max(MOST_GROWN_BYTES, 2 * given)
        if small and self.folded_bytes + cost <= MOST_FOLDED_BYTES:
            self.folded_bytes += cost
            value.become(constant(value.function(*(v.data for v in value.inputs)), value.dtype))

    def settle(self, values: Iterable[Value], name: str) -> None:
        """Name, fold and fuse those that are new."""
        for value in in_order(values, lambda value: () if value.name else value.inputs):
            if value.name:
                continue
            value.name = name or "unnamed"
            self._fold(value)
            if (better := fused(value)) is not None:
                self.settle(better.inputs, name)
                value.become(better)

    def bind(self, scope: Scope, name: str, value: Value, path: str = "") -> None:
        value.key = value.key or path + name
        if value.key in self.pinned:
            value.become(constant(self.pinned[value.key]))
        scope[name] = value

    def _call(self, node: Node, scope: Scope) -> Sequence[Value] | Body:
        operator = OPERATORS[node.op]
        extras = {"opset": self.opset, "outputs": len(node.outputs)}
        keywords = {key: extras[key] for key in extras.keys() & operator.attributes}
        inputs = [scope[name] if name else None for name in node.inputs]
        try:
            with np.errstate(all="ignore"):
                result = operator.function(*inputs, **keywords | node.attributes)
                if isinstance(result, Body):
                    return result
                values = [result] if isinstance(result, Value) else result[: len(node.outputs)]
                self.settle(values, node.name)
        except RowbandError as error:
            raise type(error)(f"{node}: {error}") from None
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            shapes = ", ".join(str(each.shape) for each in inputs if each)
            raise GeometryError(
                f"{node}: inputs of shapes {shapes} do not suit it: {error}"
            ) from error
        return list(values)

    def apply(self, node: Node, scope: Scope, path: str = "") -> None:
        values = self._call(node, scope)
        if isinstance(values, Body):
            values = self.run(values, scope, f"{path}{max(node.outputs)}\0")
        if any(node.outputs[len(values) :]):
            raise GeometryError(f"{node}: it cannot make {len(node.outputs)} outputs")
        for name, value in zip(node.outputs, values, strict=False):
            if name:
                self.bind(scope, name, value, path)

    def run(self, body: Body, outer: Scope, path: str = "") -> list[Value]:
        scope = ChainMap({name: constant(data) for name, data in body.constants.items()}, outer)
        for node in body.nodes:
            self.apply(node, scope, path)
        return [scope[name] for name in body.outputs]


def _names_read(body: Body) -> set[str]:
    return {*body.outputs, *(name for node in body.nodes for name in _inputs_of(node))}


def _inputs_of(node: Node) -> set[str]:
    branches = (each for each in node.attributes.values() if isinstance(each, Body))
    return set(node.inputs).union(*map(_names_read, branches))


def _folded(body: Body, outer: Scope, interpreter: Interpreter) -> Body:
    scope = ChainMap({name: constant(data) for name, data in body.constants.items()}, outer)
    needed, live, kept = set(body.outputs), [], []
    for node in reversed(body.nodes):
        if needed.intersection(filter(None, node.outputs)):
            needed |= _inputs_of(node)
            live.append(node)
    for node in reversed(live):
        if node.op == "If":
            branches = {k: _folded(each, scope, interpreter) for k, each in node.attributes.items()}
            node = node._replace(attributes=branches)
        elif all(name in scope for name in node.inputs if name):
            # Such a node is kept, and met again if a call takes its branch.
            with contextlib.suppress(UnknownValueError, GeometryError):
                interpreter.apply(node, scope)
        made = [scope[name] for name in node.outputs if name in scope]
        if (size := max((value.size_bytes for value in made), default=0)) > MOST_FOLDED_BYTES:
            raise CapacityError(
                f"{node}: its constant takes {format_bytes(size)}, over the limit on folded "
                f"constants, {format_bytes(MOST_FOLDED_BYTES)}"
            )
        if not made or any(value.data is None for value in made):
            kept.append(node)
    read = _names_read(body._replace(nodes=tuple(kept)))
    own = scope.maps[0].items()
    constants = {name: v.data for name, v in own if name in read and v.data is not None}
    return Body(tuple(kept), constants, body.outputs)


def _check_dropout(node: Node, constants: Mapping[str, Array]) -> None:
    """Whether it is random does not depend on its data, so that is found out before any call."""
    settings = [name for name in node.inputs[1:] if name]
    if node.op == "Dropout" and all(name in constants for name in settings):
        scope = {name: constant(constants[name]) for name in settings}
        Interpreter(0, {}).apply(node, {node.inputs[0]: constant(0.0), **scope})


def simplified(source: Source) -> Source:
    """Without dead nodes, and with what depends on no input folded."""
    defaults = {port.name: source.body.constants[port.name] for port in source.optional}
    body = _folded(source.feeding(defaults).body, {}, Interpreter(source.opset, {}))
    for node in body.nodes:
        _check_dropout(node, body.constants)
    return source._replace(body=body._replace(constants=body.constants | defaults))
