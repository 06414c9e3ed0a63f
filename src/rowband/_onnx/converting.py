"""From protocol buffers to nodes. Everything that is unsupported is gathered into one error."""

from collections.abc import Iterable
from typing import Any

from rowband._onnx.nodes import ELEMENTS, Array, Body, Declared, Node, Source
from rowband._onnx.operators import OPERATORS
from rowband._onnx.reading import File, element_name, onnx_package
from rowband.machine.errors import CapacityError, FormatError, UnsupportedError, import_extra
from rowband.planner.report import printable

OLDEST_OPSET = 11
MOST_NODES = 100_000
MOST_DEPTH = 16

_DOMAINS = ("", "ai.onnx")
_QUANTISED = ("quantize", "qlinear", "integer", "nbits", "qgemm", "qattention")


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _check_size(graph: Any) -> None:
    nodes, pending = 0, [(graph, 0)]
    while pending:
        graph, depth = pending.pop()
        nodes += len(graph.node)
        if nodes > MOST_NODES:
            raise CapacityError(f"the model has more nodes than the limit, {MOST_NODES:,}")
        if depth > MOST_DEPTH:
            raise CapacityError(f"the model's subgraphs pass the limit on depth, {MOST_DEPTH}")
        attributes = (attribute for node in graph.node for attribute in node.attribute)
        pending += [(each.g, depth + 1) for each in attributes if each.HasField("g")]


class _Conversion:
    def __init__(self, file: File, opset: int) -> None:
        self.file, self.opset, self.onnx = file, opset, onnx_package()
        self.problems: dict[str, list[str]] = {}

    def _refuse(self, problem: str, place: str) -> None:
        self.problems.setdefault(printable(problem), []).append(printable(place))

    def _attribute(self, attribute: Any, scope: set[str]) -> Any:
        value = self.onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.GRAPH:
            return self.body(value, scope)
        if attribute.type == attribute.TENSOR:
            return self.file.array(value)
        if isinstance(value, list):
            return tuple(map(_text, value))
        return _text(value)

    def _schema(self, proto: Any, name: str) -> Any:
        op = _text(proto.op_type)
        if proto.domain not in _DOMAINS or op not in OPERATORS:
            quantised = any(word in op.lower() for word in _QUANTISED)
            kind = "quantised operator" if quantised else "operator"
            self._refuse(f"{kind} {_text(proto.domain)}{'.' * bool(proto.domain)}{op}", name)
            return None
        defs = self.onnx.defs
        try:
            schema = defs.get_schema(op, self.opset)
        except defs.SchemaError:
            self._refuse(f"operator {op} in opset {self.opset}", name)
            return None
        if schema.since_version != defs.get_schema(op, max(self.opset, OLDEST_OPSET)).since_version:
            self._refuse(f"opset {self.opset}, which is older than {OLDEST_OPSET}", name)
            return None
        return schema

    def _attributes(self, proto: Any, name: str, schema: Any, scope: set[str]) -> dict[str, Any]:
        op, given = schema.name, {_text(each.name): each for each in proto.attribute}
        operator, attributes = OPERATORS[op], {}
        for key in given.keys() - (operator.attributes & schema.attributes.keys()):
            self._refuse(f"{op} with the attribute {key}", name)
        for key, described in schema.attributes.items():
            attribute = given.get(key, described.default_value)
            if (key in given or described.required) and attribute.type != int(described.type):
                raise FormatError(f"node {name!r} ({op}) lacks a valid attribute {key}")
            if attribute.type and key in operator.attributes:
                try:
                    attributes[key] = self._attribute(attribute, scope)
                except UnsupportedError as error:
                    self._refuse(str(error), name)
        for key, choices in operator.choices.items():
            if key in attributes and attributes[key] not in choices:
                shown = element_name(attributes[key]) if key == "to" else attributes[key]
                self._refuse(f"{op} with {key}={shown}", name)
        return attributes

    def _node(self, proto: Any, scope: set[str], constants: dict[str, Array]) -> Node | None:
        inputs, outputs = tuple(map(_text, proto.input)), tuple(map(_text, proto.output))
        name = _text(proto.name) or next(filter(None, outputs), _text(proto.op_type))
        if missing := [each for each in inputs if each and each not in scope]:
            raise FormatError(f"node {name!r} reads {missing[0]!r}, which no earlier node makes")
        if (schema := self._schema(proto, name)) is None:
            return None
        op = schema.name
        if (
            not schema.min_input <= len(inputs) <= schema.max_input
            or not schema.min_output <= len(outputs) <= schema.max_output
            or not all(inputs[: schema.min_input])
        ):
            raise FormatError(f"node {name!r} ({op}) has the wrong number of inputs or outputs")
        attributes = self._attributes(proto, name, schema, scope)
        if op in ("Conv", "ConvTranspose"):
            weight = constants.get(inputs[1])
            axes = max(len(attributes.get(key, ())) for key in ("kernel_shape", "strides"))
            axes = max(axes, 0 if weight is None else weight.ndim - 2)
            if axes > 2:
                self._refuse(f"{op} in {axes}-D", name)
        if op == "MaxPool" and any(outputs[1:]):
            self._refuse("MaxPool with the output Indices", name)
        return Node(name, op, inputs, outputs, attributes)

    def body(self, graph: Any, outer: Iterable[str]) -> Body:
        constants, nodes, scope = {}, [], set(outer)
        for tensor in graph.initializer:
            scope.add(name := _text(tensor.name))
            try:
                constants[name] = self.file.array(tensor)
            except UnsupportedError as error:
                self._refuse(str(error), name)
        for sparse in graph.sparse_initializer:
            scope.add(name := _text(sparse.values.name))
            self._refuse("sparse tensors", name)
        for proto in graph.node:
            node = self._node(proto, scope, constants)
            scope.update(map(_text, proto.output))
            if node is not None:
                nodes.append(node)
        outputs = tuple(_text(output.name) for output in graph.output)
        if missing := [each for each in outputs if not each or each not in scope]:
            raise FormatError(f"no node makes the output {missing[0]!r}")
        return Body(tuple(nodes), constants, outputs)

    def declared(self, port: Any) -> Declared:
        kind, tensor = port.type.WhichOneof("value"), port.type.tensor_type
        element = tensor.elem_type or 1
        if kind not in (None, "tensor_type"):
            self._refuse(f"inputs and outputs of {kind.replace('_', ' ')}", _text(port.name))
        elif element not in ELEMENTS:
            self._refuse(f"tensors of type {element_name(element)}", _text(port.name))
        sizes = (
            dim.dim_value if dim.dim_value > 0 else _text(dim.dim_param) or None
            for dim in tensor.shape.dim
        )
        return Declared(_text(port.name), tuple(sizes), element)

    def refusal(self) -> UnsupportedError:
        lines = [f"{what}: {', '.join(places)}" for what, places in sorted(self.problems.items())]
        if any(line.startswith("quantised") for line in lines):
            lines.append("The model is quantised (quantized); use its float32 or float16 original.")
        if any(line.startswith("opset") for line in lines):
            lines.append("Export it again, or convert it with onnx.version_converter.")
        return UnsupportedError(
            "\n  ".join([f"{self.file.label} uses what is not supported:", *lines])
        )


def _opset(model: Any) -> int:
    versions = [each.version for each in model.opset_import if each.domain in _DOMAINS]
    newest = onnx_package().defs.onnx_opset_version()
    if not all(0 < version <= newest for version in versions):
        raise UnsupportedError(
            f"the model has opset {versions[0]}, but the installed onnx package knows opsets up "
            f"to {newest}; upgrade it"
        )
    return int(max(versions, default=newest))


def _inlined(model: Any) -> Any:
    """Without local functions. A call can expand to many, so the nodes are counted first."""
    bodies = {(each.domain, each.name): each.node for each in model.functions}
    count, pending = 0, [model.graph.node]
    while pending:
        for node in pending.pop():
            if (count := count + 1) > MOST_NODES:
                raise CapacityError(f"the model has more nodes than the limit, {MOST_NODES:,}")
            pending += [bodies.get((node.domain, node.op_type), ())]
            pending += [each.g.node for each in node.attribute if each.HasField("g")]
    inliner = import_extra("onnx.inliner", "onnx", "Reading ONNX models")
    return inliner.inline_local_functions(model)


def convert(file: File) -> Source:
    model = _inlined(file.model) if file.model.functions else file.model
    graph = model.graph
    _check_size(graph)
    conversion = _Conversion(file, _opset(model))
    weights = {tensor.name for tensor in graph.initializer}
    inputs = tuple(conversion.declared(port) for port in graph.input if port.name not in weights)
    body = conversion.body(graph, (port.name for port in inputs))
    outputs = tuple({port.name: conversion.declared(port) for port in graph.output}.values())
    if conversion.problems:
        raise conversion.refusal()
    body = body._replace(outputs=tuple(port.name for port in outputs))
    return Source(body, inputs, outputs, conversion.opset)
