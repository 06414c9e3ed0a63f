"""Splits a graph of dynamo's into what follows from the weights alone, and the rest.

Modules fold their branches, look up their biases and even assign their weights at every call. That
stays in torch, and the rest sees its results as weights.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

from rowband._importers.torch.samples import torch_package


def example_of(node: Any) -> Any:
    return node.meta.get("example_value")


def is_weight(node: Any) -> bool:
    """Dynamo passes a Python float that it has seen change as a float64 tensor with no axes."""
    torch, x = torch_package(), example_of(node)
    is_float = torch.is_tensor(x) and x.dtype == torch.float64 and not x.ndim
    is_own = "_parameters_" in node.name or "_buffers_" in node.name
    return is_float or is_own or isinstance(x, torch.nn.Parameter)


def _memory(node: Any) -> Hashable:
    x = example_of(node)
    return x.untyped_storage()._cdata if torch_package().is_tensor(x) else node  # type: ignore[no-any-return]


def _part(whole: Any, given: Sequence[Any], nodes: Collection[Any], results: Any) -> Any:
    fx = torch_package().fx
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in given}
    for node, copy in copies.items():
        copy.meta["example_value"] = example_of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(tuple(results), copies.__getitem__))
    return fx.GraphModule(whole, graph)


def split(whole: Any) -> tuple[Any, list[Any], Any]:
    """The first part, the nodes whose values it hands on, and the second part.

    Any node may write to its operands. So none is moved before another that shares their memory.
    """
    *nodes, end = whole.graph.nodes
    given = whole.graph.find_nodes(op="placeholder")
    early, later, touched = dict.fromkeys(filter(is_weight, given)), [], set[Hashable]()
    for node in (each for each in nodes if each.op != "placeholder"):
        operands = node.all_input_nodes
        if operands and all(x in early and _memory(x) not in touched for x in operands):
            early[node] = None
        else:
            later.append(node)
            touched.update(map(_memory, operands))
    hoisted = [node for node in early if node.op != "placeholder"]
    read = {x for node in (*later, end) for x in node.all_input_nodes}
    handed = [node for node in (*given, *hoisted) if node in read]
    return _part(whole, given, hoisted, handed), handed, _part(whole, handed, later, end.args[0])
