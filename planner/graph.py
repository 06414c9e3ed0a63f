"""A network without its weights, and the shapes that flow through it."""

from collections.abc import Sequence
from typing import NamedTuple

from rowband.machine.errors import GeometryError
from rowband.planner import ops
from rowband.planner.geometry import AXES, AXIS_NAMES, Shape

_FARTHEST_SUGGESTION = 1024


class Node(NamedTuple):
    name: str
    op: ops.Op
    inputs: tuple[int, ...]


class Graph(NamedTuple):
    """The first nodes are the sources, and each node comes after its inputs."""

    nodes: tuple[Node, ...]
    input_names: tuple[str, ...]
    outputs: tuple[int, ...]
    output_names: tuple[str, ...]


def node_channels(node: Node, inputs: Sequence[int]) -> int:
    try:
        return node.op.channels(inputs)
    except GeometryError as error:
        raise GeometryError(f"{node.name}: {error}") from None


def _channels(graph: Graph, given: Sequence[int]) -> list[int]:
    channels = list(given)
    for index, node in enumerate(graph.nodes):
        if not isinstance(node.op, ops.Source):
            channels.append(node_channels(node, [channels[i] for i in node.inputs]))
        elif node.op.expected_channels not in (None, given[index]):
            raise GeometryError(
                f"{node.name}: the array has {given[index]} channels, but this input takes "
                f"{node.op.expected_channels}"
            )
    return channels


def _extents(graph: Graph, axis: int, given: Sequence[int]) -> list[int]:
    extents = list(given)
    for node in graph.nodes[len(given) :]:
        try:
            extents.append(node.op.extent(axis, [extents[i] for i in node.inputs]))
        except GeometryError as error:
            raise GeometryError(f"{node.name}: {error}") from None
    return extents


def _nearest_extents(graph: Graph, axis: int, given: Sequence[int]) -> list[int]:
    """The nearest extents below and above the first input's that the graph takes."""
    found = []
    for direction in (-1, 1):
        for distance in range(1, _FARTHEST_SUGGESTION + 1):
            extent = given[0] + direction * distance
            if extent < 1:
                break
            # Other images keep their ratio to the first; single pixels stay as they are.
            others = [1 if other == 1 else other * extent // given[0] for other in given[1:]]
            try:
                _extents(graph, axis, [extent, *others])
            except GeometryError:
                continue
            found.append(extent)
            break
    return found


def infer_shapes(graph: Graph, inputs: Sequence[Shape]) -> list[Shape]:
    """The shape of every node's image, or a GeometryError that says which sizes would work."""
    channels = _channels(graph, [shape.channels for shape in inputs])
    extents, problems, suggestions = [], [], []
    for axis in AXES:
        given = [shape.extents[axis] for shape in inputs]
        try:
            extents.append(_extents(graph, axis, given))
        except GeometryError as error:
            problems.append(str(error))
            if nearest := _nearest_extents(graph, axis, given):
                sizes = " or ".join(map(str, nearest))
                suggestions.append(f"{AXIS_NAMES[axis]} {sizes} (not {given[0]})")
    if problems:
        advice = f". Nearest input sizes that work: {', '.join(suggestions)}" if suggestions else ""
        raise GeometryError(problems[0] + advice)
    shapes = [Shape(*each) for each in zip(channels, *extents, strict=True)]
    for node, shape in zip(graph.nodes, shapes, strict=True):
        if isinstance(node.op, ops.Arithmetic):
            first, second = (shapes[i] for i in node.inputs)
            if not {first.extents, second.extents} <= {shape.extents, (1, 1)}:
                raise GeometryError(
                    f"{node.name}: its inputs are {first} and {second}; they must be equal, "
                    "or one must be a single pixel"
                )
    return shapes
