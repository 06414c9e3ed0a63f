"""From tensors to a network: order the nodes, name them, and fold scales into convolutions."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from rowband._network import Network
from rowband._tensors import Input, Tensor
from rowband.engine.weights import Parameters
from rowband.machine.errors import GeometryError
from rowband.planner import ops
from rowband.planner.graph import Graph, Node


def in_order(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs, then every tensor that the outputs need, each after those that it reads."""
    ordered = dict.fromkeys(inputs)
    pending = [(tensor, False) for tensor in reversed(outputs)]
    while pending:
        tensor, expanded = pending.pop()
        if tensor in ordered:
            continue
        if isinstance(tensor, Input):
            raise GeometryError(f"the outputs need {tensor!r}, which is not among the inputs")
        if expanded:
            ordered[tensor] = None
        else:
            # An image is enlarged just before it is read, so that a cut stores the small one.
            small = (s._inputs[0] if isinstance(s._op, ops.Upsample) else s for s in tensor._inputs)
            sources = reversed([*small, *tensor._inputs])
            pending += [(tensor, True), *((source, False) for source in sources)]
    return list(ordered)


def distinct(names: Iterable[str]) -> list[str]:
    """Names that repeat are numbered from 1."""
    names = list(names)
    counts, numbers, taken = Counter(names), Counter[str](), set(names)
    for index, name in enumerate(names):
        while counts[name] > 1 and names[index] in taken:
            numbers[name] += 1
            names[index] = f"{name}_{numbers[name]}"
        taken.add(names[index])
    return names


def _folded(op: ops.Filter, conv: Parameters, affine: Parameters) -> Parameters | None:
    """The convolution followed by a scale and shift, unless float32 cannot hold the products."""
    assert conv.weight is not None and affine.weight is not None and affine.bias is not None
    scale = np.broadcast_to(affine.weight, op.out_channels)
    with np.errstate(all="ignore"):
        if isinstance(op, ops.ConvTranspose):
            grouped = conv.weight.reshape(op.groups, -1, *conv.weight.shape[1:])
            weight = (grouped * scale.reshape(op.groups, 1, -1, 1, 1)).reshape(conv.weight.shape)
        else:
            weight = conv.weight * scale.reshape(-1, 1, 1, 1)
        bias = (0.0 if conv.bias is None else conv.bias) * scale.astype(np.float64) + affine.bias
    if not np.isfinite(weight).all() or not scale.all():
        return None
    return Parameters(weight, bias.astype(np.float32))


def trace(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> Network:
    tensors = in_order(inputs, outputs)
    uses = Counter([*outputs, *(source for tensor in tensors for source in tensor._inputs)])
    nodes: list[Node] = []
    parameters: list[Parameters] = []
    index_of: dict[Tensor, int] = {}
    for tensor in tensors:
        sources = tuple(index_of[source] for source in tensor._inputs)
        if isinstance(tensor._op, ops.Affine) and uses[tensor._inputs[0]] == 1:
            host = nodes[sources[0]].op
            if isinstance(host, ops.Filter) and host.activation is None:
                folded = _folded(host, parameters[sources[0]], tensor._parameters)
                if folded is not None:
                    index_of[tensor], parameters[sources[0]] = sources[0], folded
                    continue
        index_of[tensor] = len(nodes)
        nodes.append(Node(tensor.name, tensor._op, sources))
        parameters.append(tensor._parameters)
    names = [*input_names, *distinct(node.name for node in nodes[len(inputs) :])]
    graph = Graph(
        tuple(node._replace(name=name) for node, name in zip(nodes, names, strict=True)),
        tuple(input_names),
        tuple(index_of[tensor] for tensor in outputs),
        tuple(output_names),
    )
    return Network(graph, parameters)
