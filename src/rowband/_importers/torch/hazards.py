"""What an export of dynamo's graph would get wrong on some inputs, and so pass its checks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rowband._importers.torch.hoisting import example_of
from rowband._importers.torch.samples import tensors_in, torch_package
from rowband.machine.errors import UnsupportedError

_EXACT_RATIOS = 1, 2, 3, 4, 8


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)) if "call" in node.op else ""


def reads_values(graph: Any) -> bool:
    """An assertion on a tensor counts, since an export leaves it out."""
    return any(
        _name(node) in ("item", "tolist") or _name(node).startswith("_assert_async")
        for node in graph.graph.nodes
    )


def rounds_by_size(graph: Any) -> bool:
    """Torch finds a nearest pixel in float32, and at some sizes not the one that rowband does."""
    for node in graph.graph.nodes:
        modes = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, str)]
        is_resize = _name(node).startswith(("interpolate", "upsample"))
        if is_resize and all(mode.startswith("nearest") for mode in modes):
            shapes = (example_of(each).shape[2:] for each in (node.all_input_nodes[0], node))
            for old, new in zip(*shapes, strict=True):
                if all(str(new - ratio * old) != "0" for ratio in _EXACT_RATIOS):
                    return True
    return False


@contextlib.contextmanager
def no_random_numbers() -> Iterator[None]:
    """The generator alone does not tell, since other threads draw from it. Nor do the operators,
    since attention is marked as drawing even without dropout."""
    torch, drawn = torch_package(), []

    def call(_: Any, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in function.tags:
            return function(*arguments, **keywords or {})
        before, result = torch.get_rng_state(), function(*arguments, **keywords or {})
        if not torch.equal(before, torch.get_rng_state()):
            drawn.append(before)
        return result

    base = torch.utils._python_dispatch.TorchDispatchMode
    try:
        with type("Watch", (base,), {"__torch_dispatch__": call})():
            yield
    finally:
        if drawn:
            torch.set_rng_state(drawn[0])
    if drawn:
        raise UnsupportedError("it draws random numbers; is the module in eval mode?")


def run_without_shared_writes(graph: Any, arguments: Sequence[Any]) -> Any:
    """The graph's results. Tracing loses a write that is read through another view."""
    interpreter = torch_package().fx.Interpreter(graph)
    interpreter.extra_traceback, run_node = False, interpreter.run_node

    def run_watched(node: Any) -> Any:
        operands = tensors_in([interpreter.env[each] for each in node.all_input_nodes])
        versions, result = [x._version for x in operands], run_node(node)
        for x in (x for x, old in zip(operands, versions, strict=True) if x._version != old):
            # The interpreter drops each value after its last use.
            for other in tensors_in([*arguments, *interpreter.env.values()]):
                if other is not x and other.untyped_storage() is x.untyped_storage():
                    raise UnsupportedError("it writes in place through a view")
        return result

    interpreter.run_node = run_watched
    return interpreter.run(*arguments)
