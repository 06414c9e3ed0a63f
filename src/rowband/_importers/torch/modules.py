"""From a torch module to an ONNX model with open sizes, which is checked against the module.

Tracing is quick, but keeps whatever Python decided for the example. So an export is trusted only
once it agrees with the module at other sizes, and torch's slower exporter is tried if it does not.
An axis that has not been seen to agree at another size is held to the example's.
"""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from rowband._calls.requests import Options
from rowband._importers.onnx.file import onnx_package
from rowband._importers.onnx.protos import read_onnx
from rowband._importers.torch.hazards import run_without_lost_writes
from rowband._importers.torch.reading import reading_of_values
from rowband._importers.torch.samples import (
    Axis,
    Sample,
    Survey,
    as_array,
    sample_of,
    survey,
    torch_package,
)
from rowband._importers.torch.substitutes import substitutes
from rowband._session.compiler import Compiler
from rowband._session.session import Session
from rowband.machine.errors import GeometryError, RowbandError, UnsupportedError, import_extra

_OPSET = 20

# Of a result's largest value. Rounding stays well under it, and a frozen size goes well over it.
_TOLERANCE = 2e-3

# The exported graph reads each input under this ending, once its fixed sizes are checked.
_CHECKED = "_checked"


def first_line(error: BaseException) -> str:
    return next(filter(None, map(str.strip, str(error).splitlines())), type(error).__name__)[:300]


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{number}" for number in range(1, count + 1)]


def export_at(module: Any, sample: Sample, found: Survey, dynamo: bool) -> Any:
    """With every axis open that the module lets change, as far as the exporter can leave it so."""
    torch, inputs = torch_package(), tuple(x.clone() for x in sample.inputs)
    names = [name + _CHECKED for name in _numbered("input", len(inputs))]
    outputs = _numbered("output", len(sample.outputs))
    options: dict[str, Any] = {
        "input_names": names,
        "output_names": outputs,
        "opset_version": _OPSET,
    }
    labels = {
        axis: f"size_{number}" for number, group in enumerate(found.optional, 1) for axis in group
    }
    axes: list[dict[int, str]] = [{} for _ in inputs]
    for (place, axis), label in (labels | found.names).items():
        axes[place][axis] = label
    if dynamo:
        import_extra("onnxscript", "onnxscript", "This exporter")
        kinds = torch.export.Dim.AUTO, torch.export.Dim.DYNAMIC
        shapes = [
            {axis: kinds[(place, axis) in found.names] for axis in each}
            for place, each in enumerate(axes)
        ]
        options |= {"dynamo": True, "dynamic_shapes": shapes, "verbose": False}
        model = torch.onnx.export(module, inputs, **options).model_proto
    else:
        file, dynamic = io.BytesIO(), dict(zip(names, axes, strict=True))
        # When it fails, it prints the whole graph from C++, and has no setting against that.
        quiet = mock.patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True)
        with quiet, substitutes(any(axes)):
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
    return model


def held_to_sizes(exported: Any, inputs: Sequence[Any], closed: Collection[Axis] = ()) -> bytes:
    """A file that refuses another size for any axis that is not open, or that is to be `closed`.

    A model may run beyond its declared size if its graph does not depend on that, but what Python
    decided is not in the graph. So each input is first reshaped to its own fixed sizes.
    """
    onnx, model = onnx_package(), copy.deepcopy(exported)
    graph, names = model.graph, _numbered("input", len(inputs))
    for port in graph.input:
        if (name := port.name.removesuffix(_CHECKED)) not in names:
            continue
        place, sizes = names.index(name), port.type.tensor_type.shape.dim
        for axis, size in enumerate(sizes):
            if (place, axis) in closed:
                size.dim_value = inputs[place].shape[axis]
        shape = np.array([size.dim_value for size in sizes], np.int64)  # 0 leaves an axis as it is
        graph.initializer.append(onnx.numpy_helper.from_array(shape, f"{name}_sizes"))
        node = onnx.helper.make_node("Reshape", [name, f"{name}_sizes"], [port.name], name)
        graph.node.insert(0, node)
        port.name = name
    data: bytes = model.SerializeToString()
    return data


def feed_of(session: Session, inputs: Sequence[Any]) -> dict[str, Any]:
    """An export leaves out the inputs that it does not read."""
    given = dict(zip(_numbered("input", len(inputs)), inputs, strict=True))
    return {name: as_array(given[name]) for name in session.input_names}


def faults(session: Session, samples: Sequence[Sample]) -> tuple[list[str], list[str]]:
    """For the samples that give a wrong result, and for those that are refused."""
    wrong, refused = [], []
    for sample in samples:
        try:
            results = session.call(feed_of(session, sample.inputs), Options(precision="float32"))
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
def exporting() -> Iterator[None]:
    """Without gradients, and with the exporters' chatter held back."""
    level = (logger := logging.getLogger("torch")).level
    try:
        logger.setLevel(logging.ERROR)
        with torch_package().no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    """The module is left in the modes that it had."""
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for each, mode in modes:
            each.training = mode


class _Verdict(NamedTuple):
    data: bytes
    problem: str  # the first, if it is not to be used
    takes_ragged: bool
    has_closed: bool  # an axis that the module lets change


def _judged(model: Any, first: Sample, found: Survey) -> _Verdict:
    data, others = held_to_sizes(model, first.inputs), found.others
    session = Session(Compiler(read_onnx(data)))
    wrong, refused = faults(session, [first, *others])
    wrong = wrong or faults(session, found.further)[0]
    # One that takes only aligned sizes will do, since it refuses the rest.
    is_aligned = bool(refused) and len(others) == 2 and refused[0].startswith(f"at {others[1]},")
    if wrong or (refused and not is_aligned):
        return _Verdict(b"", (wrong or refused)[0], False, False)
    closed: set[Axis] = set()
    for group, samples in found.optional.items():
        wrong, untried = faults(session, samples)
        if wrong or len(untried) == len(samples):
            closed.update(group)
    data = held_to_sizes(model, first.inputs, closed) if closed else data
    return _Verdict(data, "", not refused, bool(closed))


def _checked_export(module: Any, inputs: Sequence[Any]) -> bytes:
    try:
        first = sample_of(module, inputs)
    except Exception as error:
        raise GeometryError(f"the module refuses the example: {first_line(error)}") from error
    if not first.outputs:
        raise TypeError("the module must return a tensor, or a list, tuple or dict of tensors")
    found, usable = survey(module, inputs), list[_Verdict]()
    problems: dict[str, str] = {}
    if function := reading_of_values(module, inputs):
        problems["tracing"] = (
            f"it failed: Python reads the input's values, by Tensor.{function}, and would keep "
            "the example's; leave them in tensors, as torch.where does"
        )
    try:
        run_without_lost_writes(module, [x.clone() for x in inputs], [])
    except UnsupportedError as error:
        problems.setdefault("tracing", f"it failed: {error}")
    attempts = [
        (first, False),
        *((each, False) for each in found.others[::-1]),
        ((*found.others, first)[0], True),
    ]
    for sample, dynamo in attempts:
        way = "torch.export" if dynamo else "tracing"
        is_needless = any(not each.has_closed if dynamo else each.takes_ragged for each in usable)
        if is_needless or problems.get(way, "").startswith("it failed"):
            continue
        try:
            verdict = _judged(export_at(module, sample, found, dynamo), first, found)
        except Exception as error:  # the exporters raise errors of many kinds
            text = " ".join(str(error).split()) if isinstance(error, RowbandError) else ""
            problems[way] = f"it failed: {text[:300] or first_line(error.__cause__ or error)}"
            continue
        if verdict.problem:
            problems.setdefault(way, verdict.problem)
        else:
            usable.append(verdict)
    if usable:
        return max(usable, key=lambda each: (each.takes_ragged, not each.has_closed)).data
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
    with _in_eval_mode(module), exporting():
        return _checked_export(module, inputs)
