"""One export of a torch module to ONNX, and its comparison with the module."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from rowband._calls.requests import Options
from rowband._graph.values import Array
from rowband._importers.onnx.file import onnx_package
from rowband._importers.torch.samples import (
    Axis,
    Sample,
    Survey,
    as_array,
    torch_package,
)
from rowband._importers.torch.substitutes import dynamo_substitutes, substitutes
from rowband._importers.torch.ties import with_ties_upset
from rowband._session.session import Session
from rowband.machine.errors import GeometryError, import_extra

_OPSET = 20

# Of a result's largest value. Rounding stays well under it, and a frozen size goes well over it.
_TOLERANCE = 2e-3

# The exported graph reads each input under this ending, once its fixed sizes are checked.
_CHECKED = "_checked"


def first_line(error: BaseException) -> str:
    return next(filter(None, map(str.strip, str(error).splitlines())), type(error).__name__)[:300]


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{number}" for number in range(1, count + 1)]


def export_at(module: Any, sample: Sample, found: Survey, dynamo: bool) -> Any:
    """With every axis open that the module lets change, as far as the exporter can leave it so."""
    torch, inputs = torch_package(), tuple(x.clone() for x in sample.inputs)
    names = [name + _CHECKED for name in numbered("input", len(inputs))]
    outputs = numbered("output", len(sample.outputs))
    options: dict[str, Any] = {
        "input_names": names,
        "output_names": outputs,
        "opset_version": _OPSET,
    }
    axes: list[dict[int, str]] = [{} for _ in inputs]
    for (place, axis), label in found.labels.items():
        axes[place][axis] = label
    if dynamo:
        import_extra("onnxscript", "onnxscript", "This exporter")
        kinds = torch.export.Dim.AUTO, torch.export.Dim.DYNAMIC
        shapes = [
            {axis: kinds[(place, axis) in found.names] for axis in each}
            for place, each in enumerate(axes)
        ]
        options |= {"dynamo": True, "dynamic_shapes": shapes, "verbose": False}
        with dynamo_substitutes(), contextlib.redirect_stderr(io.StringIO()):  # a graph, on failure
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
    graph, names = model.graph, numbered("input", len(inputs))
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
    given = dict(zip(numbered("input", len(inputs)), inputs, strict=True))
    return {name: as_array(given[name]) for name in session.input_names}


def _differs(ours: Array, theirs: Array) -> Array:
    scale = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
    tolerance = _TOLERANCE * scale * (theirs.dtype.kind == "f")
    return np.asarray(~np.isclose(ours, theirs, 0, tolerance, equal_nan=True))


def share_wrong(results: Sequence[Array], sample: Sample) -> float:
    """A value is excused if the module's own changes with the way that a near-tie falls."""
    masks, others = list(map(_differs, results, sample.outputs)), with_ties_upset(sample)
    # Labels may differ where two scores are within rounding of each other.
    allowed = [(y.dtype.kind != "f") * _TOLERANCE * y.size for y in sample.outputs]
    while wrong := [m.mean() for m, most in zip(masks, allowed, strict=True) if m.sum() > most]:
        if (other := next(others, None)) is None:
            return float(wrong[0])
        excused = map(_differs, other, sample.outputs)
        masks = [mask & ~each for mask, each in zip(masks, excused, strict=True)]
    return 0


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
        elif share := share_wrong(results, sample):
            wrong.append(f"at {sample}, {share:.1%} of a result is not the module's")
    return wrong, refused


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Without gradients, and with the exporters' chatter held back. An export changes the process's
    state, as dynamo does under this lock."""
    torch, logger = torch_package(), logging.getLogger("torch")
    with torch._dynamo.convert_frame.compile_lock, torch.inference_mode(False), torch.no_grad():
        level = logger.level
        try:
            logger.setLevel(logging.CRITICAL)
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            logger.setLevel(level)
