"""From nodes to the values of the graph."""

import contextlib
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from rowband._graph.bodies import Body, Port
from rowband._graph.passes.folding import MOST_FOLDED_BYTES, Builder
from rowband._graph.values import Array, UnknownValueError, Value, constant
from rowband._importers.onnx.exported_sizes import ExportedSizes
from rowband._importers.onnx.nodes import ELEMENTS, Declared, Node, Source, Subgraph, to_record
from rowband._importers.onnx.operators import OPERATORS
from rowband.machine.errors import CapacityError, GeometryError, RowbandError
from rowband.machine.sizes import format_bytes

Scope = MutableMapping[str, Value]


class _Translator:
    def __init__(self, opset: int, builder: Builder, exported: ExportedSizes | None = None) -> None:
        self.opset, self.builder, self.exported = opset, builder, exported

    def _call(self, node: Node, scope: Scope) -> Sequence[Value] | Subgraph:
        operator = OPERATORS[node.op]
        extras = {"opset": self.opset, "outputs": len(node.outputs)}
        keywords = {key: extras[key] for key in extras.keys() & operator.attributes}
        inputs = [scope[name] if name else None for name in node.inputs]
        try:
            if self.exported:
                self.exported.check(node, inputs)
            result = operator.function(*inputs, **keywords | node.attributes)
            if isinstance(result, Subgraph):
                return result
            values = [result] if isinstance(result, Value) else result[: len(node.outputs)]
            self.builder.settle(values, node.name)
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
        if isinstance(values, Subgraph):
            values = self.run(values, scope, f"{path}{max(node.outputs)}\0")
        if any(node.outputs[len(values) :]):
            raise GeometryError(f"{node}: it cannot make {len(node.outputs)} outputs")
        for name, value in zip(node.outputs, values, strict=False):
            if name:
                self.builder.identify(value, path + name)
                scope[name] = value

    def run(self, graph: Subgraph, outer: Scope, path: str) -> list[Value]:
        scope = {**outer, **{name: constant(data) for name, data in graph.constants.items()}}
        for node in graph.nodes:
            self.apply(node, scope, path)
        return [scope[name] for name in graph.outputs]


def _port(declared: Declared) -> Port:
    return Port(declared.name, list(declared.shape), f"tensor({ELEMENTS[declared.element][0]})")


class OnnxBody(Body):
    def __init__(self, source: Source) -> None:
        self._source, self.output_names = source, source.output_names
        self.inputs, self.outputs = (
            list(map(_port, source.inputs)),
            list(map(_port, source.outputs)),
        )
        self.optional = [port.name for port in source.optional]

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        scope: Scope = {}
        for port, x in zip(self.inputs, inputs, strict=True):
            scope[port.name] = constant(np.empty(x.shape, x.dtype)) if x.is_empty else x
            builder.identify(scope[port.name], path + port.name)
        exported = ExportedSizes(self.inputs, list(scope.values()))
        translator = _Translator(self._source.opset, builder, exported if exported.axes else None)
        with np.errstate(all="ignore"):
            return translator.run(self._source.body, scope, path)

    def feeding(self, names: Collection[str]) -> Body:
        return OnnxBody(self._source.feeding(names))

    def record(self) -> dict[str, Any]:
        return {"source": to_record(self._source)}

    def __repr__(self) -> str:
        return "ONNX"


def _names_read(body: Subgraph) -> set[str]:
    return {*body.outputs, *(name for node in body.nodes for name in _inputs_of(node))}


def _inputs_of(node: Node) -> set[str]:
    branches = (each for each in node.attributes.values() if isinstance(each, Subgraph))
    return set(node.inputs).union(*map(_names_read, branches))


def _folded(body: Subgraph, outer: Scope, translator: _Translator) -> Subgraph:
    scope = ChainMap({name: constant(data) for name, data in body.constants.items()}, outer)
    needed, live, kept = set(body.outputs), [], []
    for node in reversed(body.nodes):
        if needed.intersection(filter(None, node.outputs)):
            needed |= _inputs_of(node)
            live.append(node)
    for node in reversed(live):
        if node.op == "If":
            branches = {k: _folded(each, scope, translator) for k, each in node.attributes.items()}
            node = node._replace(attributes=branches)
        elif all(name in scope for name in node.inputs if name):
            # Such a node is kept, and met again if a call takes its branch.
            with contextlib.suppress(UnknownValueError, GeometryError), np.errstate(all="ignore"):
                translator.apply(node, scope)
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
    return Subgraph(tuple(kept), constants, body.outputs)


def _check_dropout(node: Node, constants: Mapping[str, Array]) -> None:
    """Whether it is random does not depend on its data, so that is found out before any call."""
    settings = [name for name in node.inputs[1:] if name]
    if node.op == "Dropout" and all(name in constants for name in settings):
        scope = {name: constant(constants[name]) for name in settings}
        _Translator(0, Builder({})).apply(node, {node.inputs[0]: constant(0.0), **scope})


def simplified(source: Source) -> Source:
    """Without dead nodes, and with what depends on no input folded."""
    defaults = {port.name: source.body.constants[port.name] for port in source.optional}
    body = _folded(source.feeding(defaults).body, {}, _Translator(source.opset, Builder({})))
    for node in body.nodes:
        _check_dropout(node, body.constants)
    return source._replace(body=body._replace(constants=body.constants | defaults))
