"""Other forms of the functions that an exporter refuses or gets wrong."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from rowband._importers.torch.samples import intercepting, torch_package
from rowband.machine.errors import UnsupportedError

_AXES = {f"adaptive_avg_pool{axes}d": axes for axes in (1, 2, 3)}
_FLOOR_DIVISIONS = "__floordiv__", "__rfloordiv__", "__ifloordiv__", "floor_divide", "floor_divide_"
_FILTERS = {"bilinear": "linear", "bicubic": "cubic"}
_STACKS = {"hstack": 1, "dstack": 2}  # their own forms need sequences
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


def _antialiased(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Tracing has no form for it, and the other exporter's forgets the factor that was given."""
    torch, given = (
        torch_package(),
        inspect.signature(function).bind(*arguments, **keywords).arguments,
    )
    x, mode, is_sized = given["input"], given.get("mode"), given.get("size") is not None
    is_other = given.get("align_corners") or given.get("recompute_scale_factor")
    if not given.get("antialias") or is_other or mode not in _FILTERS:
        return None
    pair = given["size" if is_sized else "scale_factor"]
    pair = pair if isinstance(pair, tuple | list) else [pair] * 2
    dtype, leading = (torch.int64, x.shape[:2]) if is_sized else (torch.float32, (1, 1))
    numbers = [n if torch.is_tensor(n) else torch.tensor(n) for n in (*leading, *pair)]

    def symbolic(graph: Any, x: Any, target: Any) -> Any:
        absent = [graph.op("prim::Constant") for _ in range(1 + is_sized)]
        for each in absent:
            each.setType(torch._C.OptionalType.ofTensor())
        options = {"antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}
        return graph.op("Resize", x, *absent, target, mode_s=_FILTERS[mode], **options)

    def forward(_: Any, x: Any, target: Any) -> Any:
        own = {"size" if is_sized else "scale_factor": target[2:].tolist()}
        return function(x, mode=mode, antialias=True, **own)

    methods = {"forward": staticmethod(forward), "symbolic": staticmethod(symbolic)}
    resize: Any = type("Resize", (torch.autograd.Function,), methods)
    return resize.apply(x, torch.stack([n.to(dtype) for n in numbers]))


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


def _keeping_the_trace(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
    """An operator that raises ends the trace, and torch crashes if the module carries on. Put back,
    the trace only fails. Modules fall back from one padding to another, so that is tried first."""
    compiled = torch_package()._C
    if not (trace := compiled._get_tracing_state()):
        return function(*arguments, **keywords)
    try:
        if name == "pad":
            compiled._set_tracing_state(None)
            function(*arguments, **keywords)
            compiled._set_tracing_state(trace)
        return function(*arguments, **keywords)
    except Exception:
        compiled._set_tracing_state(trace)
        raise


@contextlib.contextmanager
def substitutes(has_open_sizes: bool) -> Iterator[None]:
    """A context for tracing."""
    torch, raised = torch_package(), list[str]()

    def call(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        result = None
        if name in _AXES and has_open_sizes:
            result = _adaptive_pool(_AXES[name], *arguments, **keywords)
        elif name in _FLOOR_DIVISIONS and len(arguments) == 2 and torch.jit.is_tracing():
            result = _floor_division(name, *arguments)
        elif name == "interpolate" and torch.jit.is_tracing():
            result = _antialiased(function, *arguments, **keywords)
        elif name in _STACKS and arguments and all(x.dim() > _STACKS[name] for x in arguments[0]):
            result = torch.cat(arguments[0], _STACKS[name])
        elif name == "__get__" and function.__self__ is torch.Tensor.data:
            result = arguments[0].detach()  # the trace would take it for a constant
        elif name in ("sort", "argsort"):  # ONNX's is always stable
            keywords = {key: value for key, value in keywords.items() if key != "stable"}
        try:
            if result is None:
                return _keeping_the_trace(name, function, arguments, keywords)
        except RuntimeError:
            raised.append(name)
            raise
        return result

    with intercepting(call):
        yield
    if raised and has_open_sizes:
        raise UnsupportedError(
            f"it catches an error of {raised[0]}, which other sizes may not raise"
        )


def _batch_norm(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
    if name != "batch_norm" or keywords.get("training", True):
        return function(*arguments, **keywords)
    (x, mean, variance), weight, bias = arguments, keywords["weight"], keywords["bias"]
    scale = (variance + keywords["eps"]).rsqrt() * (1 if weight is None else weight)
    shift, shape = (0 if bias is None else bias) - mean * scale, [-1] + [1] * (x.ndim - 2)
    return x * scale.view(shape) + shift.view(shape)


def dynamo_substitutes() -> Any:
    """A context for the slower exporter, which fails on batch norms before torch 2.7."""
    is_old = torch_package().__version__ < "2.7"
    return intercepting(_batch_norm) if is_old else contextlib.nullcontext()
