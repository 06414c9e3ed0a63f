"""A model as it is held and pickled: plain tuples and arrays, with nothing of the onnx package."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.values import Array
from rowband.planner.wording import printable

# By ONNX's number for each type: its name, and the type that we compute it in.
ELEMENTS: dict[int, tuple[str, np.dtype[Any]]] = {
    number: (name, np.dtype("float32" if "float" in name else name))
    for number, name in {
        1: "float", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
        9: "bool", 10: "float16", 11: "double", 12: "uint32", 13: "uint64", 16: "bfloat16",
    }.items()
}  # fmt: skip


class Node(NamedTuple):
    """An input or output that is left out has the empty name."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # with the schema's defaults; a subgraph is a Subgraph

    def __str__(self) -> str:
        return f"{printable(self.name)} ({self.op})"


class Subgraph(NamedTuple):
    """The main graph, a branch or a body. Each node comes after those that it reads."""

    nodes: tuple[Node, ...]
    constants: dict[str, Array]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()  # of a loop or a function, which reads nothing else from outside


class Declared(NamedTuple):
    """An input or output as the file describes it. Its shape is only a hint."""

    name: str
    shape: tuple[int | str | None, ...]
    element: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return ELEMENTS[self.element][1]


class Source(NamedTuple):
    body: Subgraph
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    opset: int
    optional: tuple[Declared, ...] = ()  # inputs that have a default among the body's constants

    @property
    def output_names(self) -> list[str]:
        """A tensor that is listed again gets another name."""
        names: dict[str, None] = {}
        declared = {port.name for port in self.outputs}
        for place, (name, *_) in enumerate(self.outputs):
            if name in names:
                others = (f"{name}_{number}" for number in itertools.count(place))
                name = next(each for each in others if each not in declared and each not in names)
            names[name] = None
        return list(names)

    def feeding(self, names: Collection[str]) -> "Source":
        """With those of its optional inputs made required."""
        constants = {k: data for k, data in self.body.constants.items() if k not in names}
        inputs = *self.inputs, *(port for port in self.optional if port.name in names)
        return Source(self.body._replace(constants=constants), inputs, self.outputs, self.opset)


def _body_record(body: Subgraph) -> dict[str, Any]:
    nodes = [
        (
            *node[:4],
            {
                k: _body_record(v) if isinstance(v, Subgraph) else v
                for k, v in node.attributes.items()
            },
        )
        for node in body.nodes
    ]
    return body._asdict() | {"nodes": nodes}


def _body_from(record: dict[str, Any]) -> Subgraph:
    nodes = (
        Node._make(
            [*fields, {k: _body_from(v) if isinstance(v, dict) else v for k, v in given.items()}]
        )
        for *fields, given in record["nodes"]
    )
    return Subgraph(tuple(nodes), record["constants"], record["outputs"], record.get("inputs", ()))


def to_record(source: Source) -> tuple[Any, ...]:
    """In Python's own types and arrays, which outlast these classes."""
    sides = ([tuple(port) for port in side] for side in (source.inputs, source.outputs))
    return _body_record(source.body), *sides, source.opset, *map(tuple, source.optional)


def from_record(record: tuple[Any, ...]) -> Source:
    body, inputs, outputs, opset, *optional = record
    sides = [tuple(map(Declared._make, side)) for side in (inputs, outputs, optional)]
    return Source(_body_from(body), sides[0], sides[1], opset, sides[2])
