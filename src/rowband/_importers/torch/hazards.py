"""What a traced export would get wrong on some inputs, and so pass its checks."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from rowband._importers.torch.hoisting import example_of
from rowband._importers.torch.samples import intercepting, tensors_in, torch_package
from rowband.machine.errors import UnsupportedError

_EXACT_RATIOS = 1, 2, 3, 4, 8
_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod")}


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


def _writes(name: str, keywords: Any) -> bool:
    """Other than by a copy into a slice, which tracing follows."""
    is_method = name.endswith("_") and not name.endswith("__")
    is_other = name not in ("copy_", "requires_grad_", "detach_", "squeeze_", "unsqueeze_")
    return (is_method and is_other) or name in _AUGMENTED or bool(keywords.get("inplace"))


def run_without_lost_writes(function: Any, arguments: Sequence[Any], watched: Sequence[Any]) -> Any:
    """Its results. Tracing loses a write that is read through another view, as the results and the
    `watched` tensors are."""
    torch, lost = torch_package(), list[str]()
    known = weakref.WeakValueDictionary({id(x): x for x in tensors_in(arguments)})
    stale, written = (weakref.WeakValueDictionary[int, Any]() for _ in range(2))

    def call(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        operands = tensors_in([arguments, keywords])
        if name == "__setitem__" and arguments[2] is written.get(id(arguments[2])):
            stale.pop(id(arguments[0]), None)  # the end of `y[0] += 1`
        elif tensors_in(result) and any(id(x) in stale for x in operands):
            lost.append(name)
        seen = *operands, *tensors_in(result)
        known.update({id(x): x for x in seen if x.layout == torch.strided})
        if operands and id(operands[0]) in known and _writes(name, keywords):
            own = written[id(operands[0])] = operands[0]
            memory = own.untyped_storage()
            sharing = (x for x in known.values() if x.untyped_storage() is memory)
            stale.update({id(x): x for x in sharing if x is not own})
        return result

    with intercepting(call):
        results = function(*arguments)
    if lost or any(id(x) in stale for x in tensors_in([results, watched])):
        raise UnsupportedError("it writes in place through a view")
    return results
