"""From nodes to the values of the graph."""

import contextlib
import zlib
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from rowband._graph.bodies import Body, Port
from rowband._graph.ops.random import Stream
from rowband._graph.passes.folding import MOST_FOLDED_BYTES, Builder, Frame
from rowband._graph.values import Array, UnknownValueError, Value, constant, in_order
from rowband._importers.onnx.exported_sizes import ExportedSizes
from rowband._importers.onnx.nodes import ELEMENTS, Declared, Node, Source, Subgraph, to_record
from rowband._importers.onnx.operators import OPERATORS
from rowband._importers.onnx.registry import Deferred
from rowband.machine.errors import CapacityError, GeometryError, RowbandError
from rowband.machine.sizes import format_bytes

Scope = MutableMapping[str, Value]


def _blame(unknown: UnknownValueError, inputs: Sequence[Value | None]) -> None:
    """Data can be given to a later trace only in place of a value that it will meet again."""
    if unknown.value not in inputs:
        sources = in_order([unknown.value], lambda value: () if value in inputs else value.inputs)
        unknown.value = next(each for each in sources if each in inputs and not each.is_fixed)


class _Translator:
    def __init__(
        self, body: "OnnxBody", builder: Builder, exported: ExportedSizes | None = None
    ) -> None:
        self.body, self.builder, self.exported = body, builder, exported

    def _extra(self, key: str, node: Node, path: str) -> Any:
        if key == "stream":
            return self.body.stream(path + max(node.outputs), node.attributes.get("seed"))
        return {"opset": self.body.opset, "outputs": len(node.outputs)}.get(key, self.body.inner)

    def _result(self, node: Node, inputs: list[Any], path: str) -> Any:
        frames, own = self.builder.frames, f"{path}{max(node.outputs)}\1"
        if own in frames:
            _, made, finish = frames.pop(own)
            result = Deferred(finish, list(made.values()))
        else:
            if self.exported:
                self.exported.check(node, inputs)
            function, _, _, extras = OPERATORS[node.op]
            keywords = node.attributes
            if extras:
                keywords = {key: self._extra(key, node, path) for key in extras} | keywords
            result = function(*inputs, **keywords)
        if type(result) is not Deferred:
            return result
        self.builder.settle(result.values, node.name)
        try:
            return result.finish(*result.values)
        except UnknownValueError:
            inputs += result.values
            frames[own] = Frame(0, {str(i): x for i, x in enumerate(result.values)}, result.finish)
            raise

    def _call(self, node: Node, scope: Scope, path: str) -> Sequence[Value] | Subgraph:
        inputs = [scope[name] if name else None for name in node.inputs]
        try:
            result = self._result(node, inputs, path)
            if type(result) is Subgraph:
                return result
            values = [result] if type(result) is Value else result[: len(node.outputs)]
            self.builder.settle(values, node.name)
        except UnknownValueError as unknown:
            _blame(unknown, inputs)
            raise
        except RowbandError as error:
            raise type(error)(f"{node}: {error}") from None
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            shapes = ", ".join(str(each.shape) for each in inputs if each)
            raise GeometryError(
                f"{node}: inputs of shapes {shapes} do not suit it: {error}"
            ) from error
        return list(values)

    def _enter(self, graph: Subgraph, node: Node, scope: Scope, path: str) -> list[Value]:
        """A branch sees the scope around it, and a function only its inputs."""
        path = f"{path}{max(node.outputs)}\0"
        if not graph.inputs:
            return self.run(graph, scope, path)
        pairs = zip(graph.inputs, filter(None, node.inputs), strict=True)
        try:
            given = self.run(graph, {own: scope[name] for own, name in pairs}, path)
        except GeometryError as error:
            raise type(error)(f"{node}: {error}") from None
        made = iter(given)
        return [next(made) if name else given[0] for name in node.outputs]

    def apply(self, node: Node, scope: Scope, path: str = "") -> None:
        values = self._call(node, scope, path)
        if isinstance(values, Subgraph):
            values = self._enter(values, node, scope, path)
        if any(node.outputs[len(values) :]):
            raise GeometryError(f"{node}: it cannot make {len(node.outputs)} outputs")
        for name, value in zip(node.outputs, values, strict=False):
            if name:
                scope[name] = value

    def run(self, graph: Subgraph, outer: Scope, path: str) -> list[Value]:
        """From where the last trace stopped, if it got this far."""
        frames, nodes = self.builder.frames, graph.nodes
        if path in frames:
            start, scope, _ = frames.pop(path)
        else:
            own = {name: constant(data) for name, data in graph.constants.items()}
            start, scope = 0, {**outer, **own}
        for position in range(start, len(nodes)):
            try:
                self.apply(nodes[position], scope, path)
            except UnknownValueError:
                read = _names_read(graph._replace(nodes=nodes[position:]))
                live = {name: value for name, value in scope.items() if name in read}
                frames[path] = Frame(position, live, self.exported)
                raise
        return [scope[name] for name in graph.outputs]


def _port(declared: Declared) -> Port:
    return Port(declared.name, list(declared.shape), f"tensor({ELEMENTS[declared.element][0]})")


class OnnxBody(Body):
    def __init__(self, source: Source) -> None:
        self._source, self.output_names, self.opset = source, source.output_names, source.opset
        self.inputs, self.outputs = (
            list(map(_port, source.inputs)),
            list(map(_port, source.outputs)),
        )
        self.optional = {port.name: _port(port) for port in source.optional}
        self.metadata: dict[str, Any] = {}  # of the file
        self.external_paths: Sequence[str] = ()  # of the files that held its weights
        self.seed: int | None = None  # for the random operators that have none of their own
        self._streams: dict[str, Stream] = {}

    def stream(self, path: str, seed: float | None) -> Stream:
        words = None
        if seed is not None:
            words = [int(np.float32(seed).view(np.uint32))]
        elif self.seed is not None:
            words = [self.seed % 2**64, zlib.crc32(path.encode())]
        return self._streams.setdefault(path, Stream(words))

    def _like(self, source: Source) -> "OnnxBody":
        body = OnnxBody(source)
        body.seed, body._streams = self.seed, self._streams
        return body

    def inner(self, graph: Subgraph, inputs: Sequence[Declared]) -> Body:
        outputs = tuple(Declared(name, (), 1) for name in graph.outputs)
        return self._like(Source(graph, tuple(inputs), outputs, self.opset))

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        graph, scope = self._source.body, dict[str, Value]()
        if path in builder.frames:
            exported = builder.frames[path].state
            exported = exported and exported.continued(builder.earlier)
        else:
            for port, x in zip(self.inputs, inputs, strict=True):
                scope[port.name] = constant(np.empty(x.shape, x.dtype)) if x.is_empty else x
            exported = ExportedSizes(self.inputs, list(scope.values()), builder.earlier)
            exported = exported if exported.axes else None
        with np.errstate(all="ignore"):
            outputs = _Translator(self, builder, exported).run(graph, scope, path)
        # For a fork in a model that follows this one.
        made = dict(zip(graph.outputs, outputs, strict=True))
        builder.frames[path] = Frame(len(graph.nodes), made)
        return outputs

    def feeding(self, names: Collection[str]) -> Body:
        return self._like(self._source.feeding(names))

    def record(self) -> dict[str, Any]:
        return {"source": to_record(self._source)}

    def __repr__(self) -> str:
        return "ONNX"


def _names_read(body: Subgraph) -> set[str]:
    return {*body.outputs, *(name for node in body.nodes for name in _inputs_of(node))}


def _inputs_of(node: Node) -> Collection[str]:
    if node.op != "If":
        return node.inputs
    return set(node.inputs).union(*map(_names_read, node.attributes.values()))


def _folded(body: Subgraph, outer: Scope, translator: _Translator) -> Subgraph:
    own = {name: constant(data) for name, data in body.constants.items()}
    scope: Scope = ChainMap(own, outer) if outer else own
    needed, live, kept = set(body.outputs), [], []
    for node in reversed(body.nodes):
        if not needed.isdisjoint(filter(None, node.outputs)):
            needed.update(_inputs_of(node))
            live.append(node)
    searches: dict[tuple[str, ...], tuple[str, ...]] = {}
    for node in reversed(live):
        # Each search is a fork, and torch writes one for each use of a mask.
        if node.op == "NonZero" and searches.setdefault(node.inputs, node.outputs) != node.outputs:
            node = node._replace(op="Identity", inputs=searches[node.inputs], attributes={})
        if node.op == "If":
            branches = {k: _folded(each, scope, translator) for k, each in node.attributes.items()}
            node = node._replace(attributes=branches)
        elif (
            not all(map(scope.__contains__, filter(None, node.inputs)))
            or OPERATORS[node.op].extras & {"stream", "as_body"}
            or node.op.endswith("DequantizeLinear")  # its reader may want the integers
        ):
            kept.append(node)
            continue
        else:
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
    constants = {name: v.data for name, v in own.items() if name in read and v.data is not None}
    return body._replace(nodes=tuple(kept), constants=constants)


def _check_dropout(node: Node, constants: Mapping[str, Array], translator: _Translator) -> None:
    """Whether it is random does not depend on its data, so that is found out before any call."""
    settings = [name for name in node.inputs[1:] if name]
    if all(name in constants for name in settings):
        scope = {name: constant(constants[name]) for name in settings}
        translator.apply(node, {node.inputs[0]: constant(0.0), **scope})


def simplified(source: Source) -> Source:
    """Without dead nodes, and with what depends on no input folded."""
    defaults = {port.name: source.body.constants[port.name] for port in source.optional}
    translator = _Translator(OnnxBody(source), Builder())
    body = _folded(source.feeding(defaults).body, {}, translator)
    for node in body.nodes:
        if node.op == "Dropout":
            _check_dropout(node, body.constants, translator)
    return source._replace(body=body._replace(constants=body.constants | defaults))
