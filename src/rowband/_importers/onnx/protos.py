"""From protocol buffers to nodes. Everything that is unsupported is gathered into one error."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from rowband._graph.values import Array, Value
from rowband._importers.onnx.file import File, as_text, element_name, messages
from rowband._importers.onnx.functions import FlatGraph, FlatNode, flattened, opset_of
from rowband._importers.onnx.nodes import ELEMENTS, Declared, Node, Source, Subgraph, from_record
from rowband._importers.onnx.operators import OPERATORS, add_rare_operators
from rowband._importers.onnx.operators.defined import DEFINED, model_calling
from rowband._importers.onnx.operators.elementwise import HALVES
from rowband._importers.onnx.registry import operator
from rowband._importers.onnx.schemas import schema_of
from rowband._importers.onnx.standard import Schema, plain_value
from rowband._importers.onnx.translator import OnnxBody, simplified
from rowband._importers.onnx.upgrades import UPGRADES
from rowband.machine.documents import FilePath
from rowband.machine.errors import FormatError, RowbandError, UnsupportedError
from rowband.planner.wording import printable

_TENSOR = 4  # the number of that type of attribute
_ELEMENT_KEYS = ("to", "dtype", "output_dtype", "output_datatype")

# The input that holds the weight.
_CONVOLUTIONS = {
    "Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3, "com.microsoft.FusedConv": 1
}  # fmt: skip

# The least that these attributes may hold, in every operator that has them.
_LEAST = {
    **dict.fromkeys(("kernel_shape", "strides", "dilations", "group", "num_groups"), 1),
    **dict.fromkeys(("blocksize", "size", "num_outputs"), 1),
    **dict.fromkeys(("pads", "output_padding", "batch_dims"), 0),
}


def _check_ranges(node: Node) -> None:
    for key, value in node.attributes.items():
        if key in _LEAST:
            numbers = value if isinstance(value, tuple) else (value,)
            if not all(type(number) is int and number >= _LEAST[key] for number in numbers):
                raise FormatError(f"node {node}: {key}={value} must be at least {_LEAST[key]}")
        elif key == "perm" and len({axis % len(value) for axis in value}) < len(value):
            raise FormatError(f"node {node}: perm={value} is not an order of axes")


def _needed(graph: FlatGraph) -> set[str]:
    """The tensors that its outputs depend on."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
    return needed


def _numbered(letter: str, names: Sequence[str]) -> list[str]:
    return [name and f"{letter}{place}" for place, name in enumerate(names)]


class _Conversion:
    def __init__(self, file: File, opset: int) -> None:
        self.file, self.opset = file, opset
        self.problems: dict[str, list[str]] = {}

    def _refuse(self, problem: str, place: str) -> None:
        self.problems.setdefault(printable(problem), []).append(printable(place))

    def _attributes(self, flat: FlatNode, schema: Schema, scope: set[str]) -> dict[str, Any]:
        name, given, attributes = flat.name, flat.attributes, dict(schema.defaults)
        invalid = schema.required and schema.required - given.keys()
        for key, attribute in given.items():
            if key not in schema.types:
                self._refuse(f"{flat.op} with the attribute {key}", name)
            elif schema.types[key] not in (0, attribute.type):
                invalid = frozenset([key])
            elif key in flat.graphs:
                inner = flat.graphs[key]
                attributes[key] = self.body(inner, scope.union(inner.inputs))
            elif attribute.type != _TENSOR:
                attributes[key] = plain_value(attribute)
            else:
                try:
                    attributes[key] = self.file.array(attribute.t)
                except UnsupportedError as error:
                    self._refuse(str(error), name)
        if invalid:
            raise FormatError(f"node {name!r} ({flat.op}) lacks a valid attribute {min(invalid)}")
        return attributes

    def _supported(self, node: Node, flat: FlatNode) -> Node:
        """With only the attributes that its operator takes."""
        entry, attributes = OPERATORS[node.op], node.attributes
        if "opset" in entry.extras and flat.opset != self.opset:
            attributes.setdefault("opset", flat.opset)
        if not entry.attributes.issuperset(attributes):
            for key in attributes.keys() - entry.attributes:
                del attributes[key]
                if key in flat.attributes:
                    self._refuse(f"{flat.op} with the attribute {key}", node.name)
        for key, choices in entry.choices.items():
            if key in attributes and attributes[key] not in choices:
                shown = element_name(attributes[key]) if key in _ELEMENT_KEYS else attributes[key]
                self._refuse(f"{flat.op} with {key}={shown}", node.name)
        _check_ranges(node)
        return node

    def _defined(self, node: Node, flat: FlatNode) -> Node:
        """It keeps its protocol buffer, from which the standard makes its body."""
        inputs, outputs = _numbered("x", node.inputs), _numbered("y", node.outputs)
        proto = messages().NodeProto(op_type=node.op, input=inputs, output=outputs)
        for key, attribute in flat.attributes.items():
            proto.attribute.append(attribute)
            proto.attribute[-1].name = key
        return node._replace(attributes={"node": proto.SerializeToString(), "opset": flat.opset})

    def _closed(self, node: Node, graph: FlatGraph) -> Node:
        """What a loop's body reads from outside becomes further inputs."""
        captured, attributes = tuple(sorted(graph.captured)), node.attributes
        scanned = attributes.get("num_scan_inputs", 2)
        controls = node.op == "Loop"
        if (
            len(graph.inputs) != max(len(node.inputs), 2 * controls)
            or not 0 < scanned <= len(graph.inputs)
            or not len(graph.inputs) - scanned <= len(graph.outputs) - controls >= len(node.outputs)
            or not all(node.inputs[2 * controls :])
        ):
            raise FormatError(f"node {node} and its body differ in number of inputs or outputs")
        attributes["body"] = attributes["body"]._replace(inputs=graph.inputs + captured)
        ports = [tuple(self.declared(port))[1:] for port in graph.ports]
        attributes |= {"captured": len(captured), "ports": tuple(ports)}
        return node._replace(inputs=(*node.inputs, "", "")[: len(graph.inputs)] + captured)

    def _check_special(self, node: Node, flat: FlatNode, constants: dict[str, Array]) -> None:
        op, attributes = node.op, node.attributes
        if op in _CONVOLUTIONS:
            weight = constants.get(node.inputs[_CONVOLUTIONS[op]])
            axes = max(len(attributes.get("kernel_shape", ())), len(attributes.get("strides", ())))
            axes = max(axes, 0 if weight is None else weight.ndim - 2)
            if axes > 3:
                self._refuse(f"{flat.op} in {axes}-D", node.name)
        elif op == "BatchNormalization" and flat.opset < 14 and any(flat.outputs[1:]):
            attributes["training_mode"] = 1  # which these outputs stood for, before the attribute
            if any(node.outputs[3:]):
                self._refuse("BatchNormalization with saved_mean or saved_var", node.name)
        elif op == "If" and {len(g.outputs) for g in flat.graphs.values()} != {len(node.outputs)}:
            raise FormatError(
                f"node {node.name!r} (If) and its branches differ in number of outputs"
            )

    def _node(
        self, flat: FlatNode, scope: set[str], constants: dict[str, Array], needed: set[str]
    ) -> Node | None:
        name, inputs, outputs = flat.name, flat.inputs, flat.outputs
        if not scope.issuperset(filter(None, inputs)):
            missing = next(each for each in inputs if each and each not in scope)
            raise FormatError(f"node {name!r} reads {missing!r}, which no earlier node can make")
        schema = schema_of(flat.domain, flat.op, flat.opset)
        if isinstance(schema, str):
            self._refuse(schema, name)
            return None
        op, least = schema.name, schema.inputs.start
        if op == "Loop" or not schema.since:
            least = 0 if op == "Loop" else 1  # the others may be left out by name
        if (
            len(inputs) not in schema.inputs
            or len(outputs) not in schema.outputs
            or not all(inputs[:least])
        ):
            raise FormatError(f"node {name!r} ({op}) has the wrong number of inputs or outputs")
        attributes = self._attributes(flat, schema, scope)
        if op == "Constant" and len(attributes) == 1 and attributes.get("value") is not None:
            constants[outputs[0]] = attributes["value"]
            return None
        if op in UPGRADES and schema.since < UPGRADES[op][0]:
            op, given, attributes = UPGRADES[op][1](inputs, attributes)
            inputs = tuple(
                each if isinstance(each, str) else f"{outputs[0]}\1{place}"
                for place, each in enumerate(given)
            )
            constants |= {
                k: v for k, v in zip(inputs, given, strict=True) if not isinstance(v, str)
            }
        kept = tuple([each if each in needed else "" for each in outputs])
        node = Node(name, op, inputs, kept, attributes)
        if op in DEFINED:
            return self._defined(node, flat)
        self._check_special(self._supported(node, flat), flat, constants)
        return self._closed(node, flat.graphs["body"]) if "body" in flat.graphs else node

    def body(self, graph: FlatGraph, outer: Iterable[str]) -> Subgraph:
        constants, nodes, scope, needed = {}, [], {*outer, *graph.tensors}, _needed(graph)
        for name, tensor in graph.tensors.items():
            try:
                if isinstance(tensor, messages().SparseTensorProto):
                    raise UnsupportedError("sparse tensors")
                constants[name] = self.file.array(tensor)
            except UnsupportedError as error:
                if name in needed:
                    self._refuse(str(error), name)
        halves: dict[str, int] = {}  # the results of casts to a half type
        for flat in graph.nodes:
            node = self._node(flat, scope, constants, needed)
            scope.update(flat.outputs)
            if node is not None and node.op == "Cast":
                if through := halves.get(node.inputs[0]):
                    node = node._replace(attributes={**node.attributes, "through": through})
                if node.attributes.get("to") in HALVES:
                    halves[node.outputs[0]] = node.attributes["to"]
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
        if any("com.microsoft.nchwc" in line for line in lines):
            lines.append("ONNX Runtime saved it for one CPU; use the original, or a lower level.")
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


@functools.lru_cache(256)
def _definition(node: bytes, opset: int, forms: tuple[Any, ...]) -> Subgraph:
    model = model_calling(node, opset, forms)
    conversion, graph = _Conversion(File(model.SerializeToString()), 0), flattened(model)
    body = conversion.body(graph, graph.inputs)
    if conversion.problems:
        raise UnsupportedError(f"its definition needs {', '.join(conversion.problems)}")
    return simplified(Source(body._replace(inputs=graph.inputs), (), (), 0)).body


@operator(*DEFINED)
def _by_definition(*inputs: Value | None, node: bytes, opset: int) -> Subgraph:
    forms = (
        (x.dtype, tuple(size if type(size) is int else None for size in x.shape)) if x else b""
        for x in inputs
    )
    return _definition(node, opset, tuple(forms))


def _metadata(model: Any) -> dict[str, Any]:
    """By ONNX Runtime's names."""
    properties = {as_text(each.key): as_text(each.value) for each in model.metadata_props}
    return {
        "custom_metadata_map": properties,
        "description": as_text(model.doc_string),
        "domain": as_text(model.domain),
        "graph_description": as_text(model.graph.doc_string),
        "graph_name": as_text(model.graph.name),
        "producer_name": as_text(model.producer_name),
        "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
    }


def read_onnx(source: FilePath | bytes) -> OnnxBody:
    return body_of(File(source))


def body_from_record(record: tuple[Any, ...]) -> OnnxBody:
    add_rare_operators()
    return OnnxBody(from_record(record))


def body_of(file: File) -> OnnxBody:
    try:
        body = OnnxBody(simplified(_convert(file)))
        body.metadata, body.external_paths = _metadata(file.model), sorted(file.external_paths)
        return body
    except RowbandError as error:
        if file.path is not None and not str(error).startswith(file.label):
            error.args = (f"{file.label}: {error}",)
        raise
