"""A file's graph with its local functions expanded, and its nodes in an order that can be run."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rowband._importers.onnx.file import as_text
from rowband._importers.onnx.standard import newest_opset
from rowband.machine.errors import CapacityError, FormatError, UnsupportedError

MOST_NODES = 100_000
MOST_GRAPH_DEPTH = 16
MOST_CALL_DEPTH = 100

DOMAINS = ("", "ai.onnx")


class FlatNode(NamedTuple):
    name: str
    domain: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # protocol buffers
    graphs: dict[str, "FlatGraph"]  # for those attributes that hold one
    opset: int

    @property
    def reads(self) -> Iterable[str]:
        """With what its subgraphs take from outside them."""
        if not self.graphs:
            return filter(None, self.inputs)
        return set(self.inputs).union(*(graph.captured for graph in self.graphs.values())) - {""}


class FlatGraph(NamedTuple):
    nodes: list[FlatNode]
    tensors: dict[str, Any]  # the initializers, dense or sparse
    outputs: tuple[str, ...]
    captured: set[str]
    inputs: tuple[str, ...]  # those that have no initializer
    ports: Sequence[Any]  # the protocol buffers of those inputs, and then of the outputs


class _Frame(NamedTuple):
    """The main graph, or one call of a function."""

    opset: int
    number: int = 0
    label: str = ""
    arguments: Mapping[str, str] = {}
    attributes: Mapping[str, tuple[Any, "_Frame"]] = {}  # each with the frame that wrote it

    def rename(self, given: str | bytes) -> str:
        name: str = as_text(given)
        if not name or not self.number:
            return name
        return self.arguments.get(name, f"{self.number}\1{name}")

    def renamed(self, given: Iterable[Any]) -> tuple[str, ...]:
        names = tuple(given)
        if self.number or bytes in map(type, names):
            return tuple(map(self.rename, names))
        return names

    def resolved(self, node: Any) -> dict[str, tuple[Any, "_Frame"]]:
        """A reference to an attribute that was not given, and has no default, is left out."""
        found = {}
        for attribute in node.attribute[:]:
            reference = as_text(attribute.ref_attr_name)
            if reference and not self.number:
                raise FormatError(f"the attribute {reference!r} is referred to outside a function")
            if not reference or reference in self.attributes:
                found[as_text(attribute.name)] = self.attributes.get(reference, (attribute, self))
        return found


def opset_of(holder: Any, default: int = 0) -> int:
    """Of a model or a function."""
    versions = [int(each.version) for each in holder.opset_import if each.domain in DOMAINS]
    newest = newest_opset(max(versions, default=0))
    if unknown := [version for version in versions if not 0 < version <= newest]:
        raise UnsupportedError(
            f"the model has opset {unknown[0]}, but the installed onnx package knows opsets up "
            f"to {newest}; upgrade it"
        )
    return max(versions, default=default or newest)


def _ordered(nodes: Sequence[FlatNode], given: Iterable[str]) -> list[FlatNode]:
    """In the file's order, but that a node waits for those that it reads. A cycle comes last."""
    taken, made = set(given), set[str]()
    for name in (name for node in nodes for name in node.outputs if name):
        if name in made or name in taken:
            raise FormatError(f"the tensor {name!r} is defined twice")
        made.add(name)
    pending = set(made)
    for node in nodes:
        if not pending.isdisjoint(node.reads):
            break
        pending.difference_update(node.outputs)
    else:
        return list(nodes)
    awaited = [made.intersection(node.reads) for node in nodes]
    readers = defaultdict(list)
    for place, names in enumerate(awaited):
        for name in names:
            readers[name].append(place)
    ready, ordered = [place for place, names in enumerate(awaited) if not names], []
    while ready:
        ordered.append(node := nodes[heapq.heappop(ready)])
        for name in node.outputs:
            for place in readers[name]:
                awaited[place].remove(name)
                if not awaited[place]:
                    heapq.heappush(ready, place)
    return ordered + [node for node, names in zip(nodes, awaited, strict=True) if names]


class _Expansion:
    def __init__(self, model: Any) -> None:
        self.functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.count = 0

    def _call(
        self, function: Any, node: FlatNode, given: dict[str, Any], depths: tuple[int, int]
    ) -> Iterator[FlatNode]:
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise FormatError(f"node {node.name!r} ({node.op}) has too many inputs or outputs")
        formal = [as_text(name) for name in function.input]
        arguments = dict.fromkeys(formal, "") | dict(zip(formal, node.inputs, strict=False))
        opset, label = opset_of(function, node.opset), f"{node.op}_{self.count}/"
        frame = _Frame(opset, self.count, label, arguments)
        defaults = {as_text(each.name): (each, frame) for each in function.attribute_proto}
        frame = frame._replace(attributes=defaults | given)
        yield from self._nodes(function.node, frame, depths)
        for own, name in zip(function.output, node.outputs, strict=False):
            if name:
                made = (frame.rename(own),)
                yield FlatNode(node.name, "", "Identity", made, (name,), {}, {}, opset)

    def _nodes(self, protos: Any, frame: _Frame, depths: tuple[int, int]) -> Iterator[FlatNode]:
        graph_depth, call_depth = depths
        for proto in protos:
            self.count += 1
            if self.count > MOST_NODES:
                raise CapacityError(f"the model has more nodes than the limit, {MOST_NODES:,}")
            name = as_text(proto.name or next(filter(None, proto.output), proto.op_type))
            given = frame.resolved(proto)
            node = FlatNode(
                frame.label + name,
                as_text(proto.domain),
                as_text(proto.op_type),
                frame.renamed(proto.input[:]),
                frame.renamed(proto.output[:]),
                {key: attribute for key, (attribute, _) in given.items()},
                {},
                frame.opset,
            )
            function = self.functions and self.functions.get((*node[1:3], proto.overload))
            if not function:
                for key, (attribute, owner) in given.items():
                    if attribute.type == attribute.GRAPH:
                        deeper = graph_depth + 1, call_depth
                        node.graphs[key] = self.graph(attribute.g, owner, deeper)
                yield node
            elif call_depth < MOST_CALL_DEPTH:
                yield from self._call(function, node, given, (graph_depth, call_depth + 1))
            else:
                raise CapacityError(
                    f"the model's functions pass the limit on depth, {MOST_CALL_DEPTH}; one that "
                    "calls itself would make ever more nodes"
                )

    def graph(self, proto: Any, frame: _Frame, depths: tuple[int, int]) -> FlatGraph:
        """`depths` counts the subgraphs and the calls that it lies in."""
        if depths[0] > MOST_GRAPH_DEPTH:
            raise CapacityError(
                f"the model's subgraphs pass the limit on depth, {MOST_GRAPH_DEPTH}"
            )
        tensors = {frame.rename(each.name): each for each in proto.initializer}
        tensors |= {frame.rename(each.values.name): each for each in proto.sparse_initializer}
        given = {*tensors, *(frame.rename(port.name) for port in proto.input)}
        nodes = _ordered(list(self._nodes(proto.node, frame, depths)), given)
        outputs = tuple(frame.rename(port.name) for port in proto.output)
        read = set(outputs).union(*(node.reads for node in nodes))
        captured = read.difference(given, *(node.outputs for node in nodes))
        ports = [port for port in proto.input if frame.rename(port.name) not in tensors]
        inputs = frame.renamed(port.name for port in ports)
        return FlatGraph(nodes, tensors, outputs, captured, inputs, [*ports, *proto.output])


def flattened(model: Any) -> FlatGraph:
    return _Expansion(model).graph(model.graph, _Frame(opset_of(model)), (0, 0))
