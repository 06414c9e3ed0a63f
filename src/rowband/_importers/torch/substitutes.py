"""Other forms of the functions that the tracing exporter refuses or gets wrong."""

import warnings
from typing import Any

from rowband._importers.torch.samples import intercepting, torch_package

_AXES = {"adaptive_avg_pool1d": 1, "adaptive_avg_pool2d": 2}
_FLOOR_DIVISIONS = "__floordiv__", "__rfloordiv__", "__ifloordiv__", "floor_divide", "floor_divide_"
_MOST_WINDOWS = 32  # along an axis, since each is two nodes


def _pooled(x: Any, axis: int, count: int) -> Any:
    """ONNX has no adaptive pool. It is the means of slices, whose ends follow from the size."""
    size, before = x.shape[axis], [slice(None)] * axis
    windows = [
        slice(i * size // count, ((i + 1) * size + count - 1) // count) for i in range(count)
    ]
    return torch_package().cat([x[*before, each].mean(axis, True) for each in windows], axis)


def _adaptive_pool(axes: int, input: Any, output_size: Any) -> Any:
    counts = list(output_size) if isinstance(output_size, tuple | list) else [output_size] * axes
    are_few = all(n is None or (isinstance(n, int) and 0 < n <= _MOST_WINDOWS) for n in counts)
    if not are_few or counts == [1] * axes:
        return None
    for axis, count in enumerate(counts, input.dim() - axes):
        input = _pooled(input, axis, count) if count else input
    return input


def _floor_division(name: str, a: Any, b: Any) -> Any:
    """The exporter rounds towards zero, which is left to it for positive sizes."""
    torch = torch_package()
    with warnings.catch_warnings(action="ignore"):
        if all(map(_is_size, (a, b))):
            return None
        if name == "__rfloordiv__":
            a, b = b, a
        a = a if torch.is_tensor(a) else torch.tensor(a)
    divide = a.div_ if name in ("__ifloordiv__", "floor_divide_") else a.div
    return divide(b, rounding_mode="floor")


def _is_size(x: Any) -> bool:
    """Or a constant. A single integer that the trace has from an input's values is neither."""
    torch = torch_package()
    if not torch.is_tensor(x):
        return isinstance(x, int) and x > 0
    if x.dim() or x.dtype != torch.int64 or int(x) < 0:
        return False
    pending, seen = [torch._C._get_value_trace(x).node()], set()
    while pending:
        if (kind := (node := pending.pop()).kind()) == "prim::Param":
            return False
        for value in () if kind == "aten::size" else node.inputs():
            if value.unique() not in seen:
                seen.add(value.unique())
                pending.append(value.node())
    return True


def substitutes(has_open_sizes: bool) -> Any:
    """A context for tracing."""
    torch = torch_package()

    def call(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        result = None
        if name in _AXES and has_open_sizes:
            result = _adaptive_pool(_AXES[name], *arguments, **keywords)
        elif name in _FLOOR_DIVISIONS and len(arguments) == 2 and torch.jit.is_tracing():
            result = _floor_division(name, *arguments)
        return function(*arguments, **keywords) if result is None else result

    return intercepting(call)
