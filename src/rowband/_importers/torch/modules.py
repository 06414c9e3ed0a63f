"""From a torch module to an ONNX model with open sizes, which is checked against the module.

Tracing is quick, but keeps whatever Python decided for the example. So an export is trusted only
once it agrees with the module at other sizes, and torch's slower exporter is tried if it does not.
"""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from rowband._graph.values import Array
from rowband._importers.onnx.file import onnx_package
from rowband._importers.onnx.protos import read_onnx
from rowband._requests import Options
from rowband._session.compiler import Compiler
from rowband._session.session import Session
from rowband.machine.errors import GeometryError, RowbandError, UnsupportedError, import_extra

_OPSET = 20

# Of a result's largest value. Rounding stays well under it, and a frozen size goes well over it.
_TOLERANCE = 2e-3

# What is added to each open size in turn: amounts that leave remainders, and then multiples.
_RAGGED = ((3, 5, 7),)
_ALIGNED = ((32, 64, 32), (64, 128, 64), (56, 112, 56), (48, 96, 48), (32, 32, 32))

_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def torch_package() -> Any:
    return import_extra("torch", "torch", "Reading a torch model")


def first_line(error: BaseException) -> str:
    return next(filter(None, map(str.strip, str(error).splitlines())), type(error).__name__)[:300]


class _Sample(NamedTuple):
    inputs: tuple[Any, ...]
    outputs: list[Array]

    def __str__(self) -> str:
        return " and ".join("x".join(map(str, x.shape)) for x in self.inputs)


def _tensors(result: Any) -> list[Any]:
    """In the order in which the exporters list them."""
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [tensor for each in result for tensor in _tensors(each)]
    return [result] if torch_package().is_tensor(result) else []


def _sample(module: Any, inputs: Sequence[Any]) -> _Sample:
    outputs = _tensors(module(*(x.clone() for x in inputs)))
    return _Sample(tuple(inputs), [_as_array(y) for y in outputs])


def _as_array(tensor: Any) -> Array:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    array: Array = (tensor.float() if is_narrow else tensor).detach().cpu().numpy()
    return array


def _like(x: Any, sizes: Mapping[int, int]) -> Any:
    """Noise in the example's range, or the example's own integers over again."""
    torch = torch_package()
    if not x.is_floating_point():
        for axis, size in sizes.items():
            x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
        return x
    low, high = (x.min().item(), x.max().item()) if x.min() < x.max() else (0, 1)
    shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    return torch.from_numpy(np.random.default_rng(0).uniform(low, high, shape)).to(x)


def _layouts(inputs: Sequence[Any]) -> Iterator[list[range]]:
    """For each input, the axes that may be spatial: after the channels, before them, or none."""
    yield [range(2, x.ndim) for x in inputs]
    yield [range(1, x.ndim - (x.ndim > 2)) for x in inputs]
    yield [range(0)] * len(inputs)


def _resized(
    module: Any, inputs: Sequence[Any], layout: Sequence[range], steps: Sequence[Any], more: int
) -> _Sample | None:
    """At the first other size that the module takes, with `more` in the batch. A step of None
    doubles each size, which suits inputs of different scales."""
    for step in steps:
        grown = []
        for x, axes in zip(inputs, layout, strict=True):
            added = step or [x.shape[axis] for axis in axes]
            sizes = {axis: x.shape[axis] + n for axis, n in zip(axes, added, strict=False)}
            grown.append(_like(x, sizes | ({0: len(x) + more} if x.ndim else {})))
        with contextlib.suppress(Exception):  # whatever the module raises for a size it refuses
            return _sample(module, grown)
    return None


def _other_sizes(module: Any, inputs: Sequence[Any]) -> tuple[list[dict[int, str]], list[_Sample]]:
    """The names of the axes that the module leaves open, and samples in which those differ."""
    for layout in _layouts(inputs):
        for more in (1, 0) if any(layout) else (1,):
            kinds = [(*_ALIGNED, None), _RAGGED] if any(layout) else [_RAGGED]
            found = (_resized(module, inputs, layout, steps, more) for steps in kinds)
            if samples := list(filter(None, found)):
                names = [
                    dict(zip(axes, _NAMES.get(len(axes), ()), strict=False))
                    | ({0: "batch"} if more and x.ndim else {})
                    for x, axes in zip(inputs, layout, strict=True)
                ]
                return names, samples
    return [{} for _ in inputs], []


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{number}" for number in range(1, count + 1)]


def _export(module: Any, sample: _Sample, axes: Sequence[dict[int, str]], dynamo: bool) -> bytes:
    torch, inputs = torch_package(), tuple(x.clone() for x in sample.inputs)
    names = _numbered("input", len(inputs))
    outputs = _numbered("output", len(sample.outputs))
    options = {"input_names": names, "output_names": outputs, "opset_version": _OPSET}
    if dynamo:
        import_extra("onnxscript", "onnxscript", "This exporter")
        shapes = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes]
        program = torch.onnx.export(module, inputs, dynamic_shapes=shapes, verbose=False, **options)
        model = program.model_proto
    else:
        file, dynamic = io.BytesIO(), dict(zip(names, axes, strict=True))
        # When it fails, it prints the whole graph from C++, and has no setting against that.
        with mock.patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True):
            torch.onnx.export(module, inputs, file, dynamo=False, dynamic_axes=dynamic, **options)
        model = onnx_package().load_from_string(file.getvalue())
    for port in model.graph.input:
        for axis, name in axes[names.index(port.name)].items() if port.name in names else ():
            if (size := port.type.tensor_type.shape.dim[axis]).dim_param:
                size.dim_param = name
    # The outputs' sizes are often those of the example, though they hold for no other.
    for port in model.graph.output if any(axes) else ():
        for axis, size in enumerate(port.type.tensor_type.shape.dim):
            if size.dim_value and any(axis in each for each in axes):
                size.dim_param = f"{port.name}_{axis}"
    data: bytes = model.SerializeToString()
    return data


def _faults(data: bytes, samples: Sequence[_Sample]) -> tuple[list[str], list[str]]:
    """For the samples that give a wrong result, and for those that are refused."""
    session, wrong, refused = Session(Compiler(read_onnx(data))), [], []
    for sample in samples:
        given = dict(zip(_numbered("input", len(sample.inputs)), sample.inputs, strict=True))
        try:
            feed = {name: _as_array(given[name]) for name in session.input_names}
            results = session.call(None, feed, Options(precision="float32"))
        except GeometryError as error:
            refused.append(f"at {sample}, {first_line(error)}")
            continue
        if [y.shape for y in results] != [y.shape for y in sample.outputs]:
            wrong.append(f"at {sample} its results have other shapes than the module's")
            continue
        for ours, theirs in zip(results, sample.outputs, strict=True):
            scale = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
            differs = ~np.isclose(ours, theirs, 0, _TOLERANCE * scale, equal_nan=True)
            # Labels may differ where two scores are within rounding of each other.
            if differs.sum() > (theirs.dtype.kind != "f") * _TOLERANCE * differs.size:
                wrong.append(f"at {sample}, {differs.mean():.1%} of a result is not the module's")
    return wrong, refused


@contextlib.contextmanager
def _for_inference(module: Any) -> Iterator[None]:
    """The module is left in the modes that it had, and the exporters' chatter is held back."""
    modes, logger = [(each, each.training) for each in module.modules()], logging.getLogger("torch")
    level = logger.level
    try:
        module.eval()
        logger.setLevel(logging.ERROR)
        with torch_package().no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
        for each, mode in modes:
            each.training = mode


def _checked_export(module: Any, inputs: Sequence[Any]) -> bytes:
    try:
        first = _sample(module, inputs)
    except Exception as error:
        raise GeometryError(f"the module refuses the example: {first_line(error)}") from error
    if not first.outputs:
        raise TypeError("the module must return a tensor, or a list, tuple or dict of tensors")
    axes, others = _other_sizes(module, inputs)
    samples, usable = [first, *others], None
    problems: dict[str, str] = {}
    attempts = [
        (first, False),
        *((each, False) for each in others[::-1]),
        ((*others, first)[0], True),
    ]
    for sample, dynamo in attempts:
        if dynamo and usable:
            break
        way = "torch.export" if dynamo else "tracing"
        if problems.get(way, "").startswith("it failed"):
            continue
        try:
            data = _export(module, sample, axes, dynamo)
            wrong, refused = _faults(data, samples)
        except Exception as error:  # the exporters raise errors of many kinds
            text = " ".join(str(error).split()) if isinstance(error, RowbandError) else ""
            problems[way] = f"it failed: {text[:300] or first_line(error.__cause__ or error)}"
            continue
        if not wrong and not refused:
            return data
        # One that takes only aligned sizes will do, since it refuses the rest.
        if not wrong and len(others) == 2 and refused[0].startswith(f"at {others[1]},"):
            usable = usable or data
        problems.setdefault(way, (wrong or refused)[0])
    if usable:
        return usable
    reasons = "; ".join(f"by {way}, {problem}" for way, problem in problems.items())
    raise UnsupportedError(f"{type(module).__name__} cannot be exported with open sizes: {reasons}")


def exported(module: Any, example: Any) -> bytes:
    """An ONNX file's bytes. The example is a tensor or an array, or a tuple of those."""
    torch = torch_package()
    onnx_package()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    given = example if isinstance(example, tuple | list) else [example]
    if not given or not all(isinstance(x, np.ndarray) or torch.is_tensor(x) for x in given):
        raise TypeError("example must be a tensor or an array, or a tuple of them")
    inputs = [torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x.detach() for x in given]
    if not all(x.numel() for x in inputs):
        raise GeometryError("example must not be empty")
    with _for_inference(module):
        return _checked_export(module, inputs)
