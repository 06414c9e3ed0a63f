"""From protocol buffers to nodes. Everything that is unsupported is gathered into one error."""

from collections.abc import Iterable
from typing import Any

from rowband._graph.values import Array
from rowband._importers.onnx.file import File, as_text, element_name, onnx_package
from rowband._importers.onnx.functions import DOMAINS, FlatGraph, FlatNode, flattened, opset_of
from rowband._importers.onnx.nodes import ELEMENTS, Declared, Node, Source, Subgraph
from rowband._importers.onnx.operators import OPERATORS
from rowband._importers.onnx.translator import OnnxBody, simplified
from rowband.machine.documents import FilePath
from rowband.machine.errors import FormatError, RowbandError, UnsupportedError
from rowband.planner.report.text import printable

OLDEST_OPSET = 11

_QUANTISED = ("quantize", "qlinear", "integer", "nbits", "qgemm", "qattention")

# The least that these attributes may hold, in every operator that has them.
_LEAST = {
    **dict.fromkeys(("kernel_shape", "strides", "dilations", "group", "num_groups"), 1),
    **dict.fromkeys(("blocksize", "size", "num_outputs"), 1),
    **dict.fromkeys(("pads", "output_padding", "batch_dims"), 0),
}


def _check_ranges(node: Node) -> None:
    for key, value in node.attributes.items():
        numbers = value if isinstance(value, tuple) else (value,)
        if key in _LEAST and min(numbers, default=1) < _LEAST[key]:
            raise FormatError(f"node {node}: {key}={value} must be at least {_LEAST[key]}")
        if key == "perm" and len({axis % len(value) for axis in value}) < len(value):
            raise FormatError(f"node {node}: perm={value} is not an order of axes")


def _needed(graph: FlatGraph) -> set[str]:
    """The tensors that its outputs depend on."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed |= node.reads
    return needed


class _Conversion:
    def __init__(self, file: File, opset: int) -> None:
        self.file, self.opset, self.onnx = file, opset, onnx_package()
        self.problems: dict[str, list[str]] = {}

    def _refuse(self, problem: str, place: str) -> None:
        self.problems.setdefault(printable(problem), []).append(printable(place))

    def _attribute(self, attribute: Any) -> Any:
        value = self.onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.TENSOR:
            return self.file.array(value)
        if isinstance(value, list):
            return tuple(map(as_text, value))
        return as_text(value)

    def _schema(self, flat: FlatNode) -> Any:
        name, op, opset = flat.name, flat.op, flat.opset
        if flat.domain not in DOMAINS or op not in OPERATORS:
            quantised = any(word in op.lower() for word in _QUANTISED)
            kind = "quantised operator" if quantised else "operator"
            self._refuse(f"{kind} {flat.domain}{'.' * bool(flat.domain)}{op}", name)
            return None
        defs = self.onnx.defs
        try:
            schema = defs.get_schema(op, opset)
        except defs.SchemaError:
            self._refuse(f"operator {op} in opset {opset}", name)
            return None
        if schema.since_version != defs.get_schema(op, max(opset, OLDEST_OPSET)).since_version:
            self._refuse(f"opset {opset}, which is older than {OLDEST_OPSET}", name)
            return None
        return schema

    def _attributes(self, flat: FlatNode, schema: Any, scope: set[str]) -> dict[str, Any]:
        name, op, given = flat.name, flat.op, flat.attributes
        operator, attributes = OPERATORS[op], dict[str, Any]()
        if "opset" in operator.attributes and flat.opset != self.opset:
            attributes["opset"] = flat.opset
        for key in given.keys() - (operator.attributes & schema.attributes.keys()):
            self._refuse(f"{op} with the attribute {key}", name)
        for key, described in schema.attributes.items():
            attribute = given.get(key, described.default_value)
            if (key in given or described.required) and attribute.type != int(described.type):
                raise FormatError(f"node {name!r} ({op}) lacks a valid attribute {key}")
            if key in flat.graphs:
                attributes[key] = self.body(flat.graphs[key], scope)
            elif attribute.type and key in operator.attributes:
                try:
                    attributes[key] = self._attribute(attribute)
                except UnsupportedError as error:
                    self._refuse(str(error), name)
        for key, choices in operator.choices.items():
            if key in attributes and attributes[key] not in choices:
                shown = element_name(attributes[key]) if key == "to" else attributes[key]
                self._refuse(f"{op} with {key}={shown}", name)
        return attributes

    def _node(
        self, flat: FlatNode, scope: set[str], constants: dict[str, Array], needed: set[str]
    ) -> Node | None:
        name, inputs, outputs = flat.name, flat.inputs, flat.outputs
        if missing := [each for each in inputs if each and each not in scope]:
            raise FormatError(f"node {name!r} reads {missing[0]!r}, which no earlier node can make")
        if (schema := self._schema(flat)) is None:
            return None
        op = schema.name
        if (
            not schema.min_input <= len(inputs) <= schema.max_input
            or not schema.min_output <= len(outputs) <= schema.max_output
            or not all(inputs[: schema.min_input])
        ):
            raise FormatError(f"node {name!r} ({op}) has the wrong number of inputs or outputs")
        attributes = self._attributes(flat, schema, scope)
        if op in ("Conv", "ConvTranspose"):
            weight = constants.get(inputs[1])
            axes = max(len(attributes.get(key, ())) for key in ("kernel_shape", "strides"))
            axes = max(axes, 0 if weight is None else weight.ndim - 2)
            if axes > 2:
                self._refuse(f"{op} in {axes}-D", name)
        if op == "BatchNormalization" and flat.opset < 14 and any(outputs[1:]):
            attributes["training_mode"] = 1  # which these outputs stood for, before the attribute
            if needed.intersection(outputs[3:]):
                self._refuse("BatchNormalization with saved_mean or saved_var", name)
        if op == "MaxPool" and needed.intersection(outputs[1:]):
            self._refuse("MaxPool with the output Indices", name)
        if op == "If" and {len(each.outputs) for each in flat.graphs.values()} != {len(outputs)}:
            raise FormatError(f"node {name!r} (If) and its branches differ in number of outputs")
        kept = tuple(each if each in needed else "" for each in outputs)
        node = Node(name, op, inputs, kept, attributes)
        _check_ranges(node)
        return node

    def body(self, graph: FlatGraph, outer: Iterable[str]) -> Subgraph:
        constants, nodes, scope, needed = {}, [], {*outer, *graph.tensors}, _needed(graph)
        for name, tensor in graph.tensors.items():
            try:
                if isinstance(tensor, self.onnx.SparseTensorProto):
                    raise UnsupportedError("sparse tensors")
                constants[name] = self.file.array(tensor)
            except UnsupportedError as error:
                if name in needed:
                    self._refuse(str(error), name)
        for flat in graph.nodes:
            node = self._node(flat, scope, constants, needed)
            scope.update(flat.outputs)
            if node is not None:
                nodes.append(node)
        if missing := [each for each in graph.outputs if not each or each not in scope]:
            raise FormatError(f"no node makes the output {missing[0]!r}")
        return Subgraph(tuple(nodes), constants, graph.outputs)

    def declared(self, port: Any) -> Declared:
        kind, tensor = port.type.WhichOneof("value"), port.type.tensor_type
        element = tensor.elem_type or 1
        if kind not in (None, "tensor_type"):
            self._refuse(f"inputs and outputs of {kind.replace('_', ' ')}", as_text(port.name))
        elif element not in ELEMENTS:
            self._refuse(f"tensors of type {element_name(element)}", as_text(port.name))
        sizes = (
            dim.dim_value if dim.dim_value > 0 else as_text(dim.dim_param) or None
            for dim in tensor.shape.dim
        )
        return Declared(as_text(port.name), tuple(sizes), element)

    def refusal(self) -> UnsupportedError:
        lines = [f"{what}: {', '.join(places)}" for what, places in sorted(self.problems.items())]
        if any(line.startswith("quantised") for line in lines):
            lines.append("The model is quantised (quantized); use its float32 or float16 original.")
        if any(line.startswith("opset") for line in lines):
            lines.append("Export it again, or convert it with onnx.version_converter.")
        return UnsupportedError(
            "\n  ".join([f"{self.file.label} uses what is not supported:", *lines])
        )


def _convert(file: File) -> Source:
    graph, proto = flattened(file.model), file.model.graph
    conversion = _Conversion(file, opset_of(file.model))
    required = (port for port in proto.input if port.name not in graph.tensors)
    inputs = tuple(map(conversion.declared, required))
    if len({port.name for port in inputs}) < len(inputs):
        raise FormatError("two inputs have the same name")
    body = conversion.body(graph, (port.name for port in inputs))
    outputs = tuple(map(conversion.declared, proto.output))
    optional = tuple(conversion.declared(p) for p in proto.input if p.name in body.constants)
    if conversion.problems:
        raise conversion.refusal()
    return Source(body, inputs, outputs, conversion.opset, optional)


def read_onnx(source: FilePath | bytes) -> OnnxBody:
    file = File(source)
    try:
        return OnnxBody(simplified(_convert(file)))
    except RowbandError as error:
        if file.path is not None and not str(error).startswith(file.label):
            error.args = (f"{file.label}: {error}",)
        raise
