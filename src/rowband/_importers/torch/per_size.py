"""A torch module that is exported for each size that its first export does not take."""

import contextlib
import contextvars
import copy
import hashlib
import pickle
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from rowband._graph.axes import Sizes
from rowband._graph.bodies import Body, Port
from rowband._graph.passes.folding import Builder
from rowband._graph.values import INPUT, Array, Value
from rowband._importers.onnx.protos import read_onnx
from rowband._importers.onnx.translator import OnnxBody
from rowband._importers.torch.exports import exporting, first_line, numbered
from rowband._importers.torch.modules import Exported, exported_for
from rowband._importers.torch.samples import as_array, like, tensors_in, torch_package
from rowband.machine.caching import LRU, CachedProperty
from rowband.machine.errors import GeometryError, UnsupportedError

_MOST_SIZES = 8


class _Recipe(NamedTuple):
    """Its fields are those of a pickle."""

    module: Any  # a copy, in eval mode
    example: Sequence[Any]
    ports: Sequence[Sequence[Any]]  # the inputs and the outputs, as plain tuples
    is_open: bool  # whether the first export is of use without the module


class PerSizeBody(OnnxBody):
    """Whatever reads its nodes sees the first export's. Any number of threads may use it."""

    def __init__(self, first: OnnxBody, recipe: _Recipe) -> None:
        super().__init__(first._source)
        self._first, self._recipe = first, recipe
        self.inputs, self.outputs = (list(map(Port._make, side)) for side in recipe.ports)
        self._exports = LRU[Hashable, OnnxBody](_MOST_SIZES)
        self._constants = weakref.WeakValueDictionary[Hashable, Array]()
        self._share_constants(first)

    def _share_constants(self, export: OnnxBody) -> OnnxBody:
        constants = export._source.body.constants
        for name, data in constants.items():
            key = data.dtype, data.shape, hashlib.sha256(data.tobytes()).digest()
            constants[name] = self._constants.setdefault(key, data)
        return export

    def _export_for(self, shapes: tuple[Sizes, ...]) -> OnnxBody:
        module, example, *_ = self._recipe
        for port, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(port.shape) or 0 in shape:
                raise GeometryError(
                    f"{port.name} has shape {shape}, but the model takes {port.shape}"
                )
        with exporting():
            if export := self._exports.find(shapes):  # another thread's
                return export
            inputs = [like(x, dict(enumerate(own))) for x, own in zip(example, shapes, strict=True)]
            export = read_onnx(exported_for(module, inputs))
            if len(export.outputs) != len(self.outputs):
                raise GeometryError(f"at {shapes}, the module has another number of results")
            return self._exports.keep(shapes, self._share_constants(export))

    def _shapes_made(self, shapes: tuple[Sizes, ...]) -> list[Sizes]:
        """From tensors without data, since `pad_to_fit` tries many sizes, and huge ones."""
        torch, example, module = torch_package(), self._recipe.example, self._stand_in
        try:
            with exporting(), torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
                inputs = [
                    torch.empty(n, dtype=x.dtype) for x, n in zip(example, shapes, strict=True)
                ]
                return [tuple(map(int, y.shape)) for y in tensors_in(module(*inputs))]
        except Exception as error:  # whatever the module raises for a size it refuses
            raise GeometryError(f"the module refuses {shapes}: {first_line(error)}") from error

    @CachedProperty
    def _stand_in(self) -> Any:
        """A copy with the same tensors, since a module may keep what it has worked out."""
        module = self._recipe.module
        return copy.deepcopy(module, {id(x): x for x in (*module.parameters(), *module.buffers())})

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        """An export leaves out the inputs that it does not read, if only at its own size."""
        given = {port.name: x for port, x in zip(self.inputs, inputs, strict=True)}

        def built(export: OnnxBody, path: str) -> list[Value]:
            return export.build([given[port.name] for port in export.inputs], builder, path)

        own_path = path + "\2"  # so that a fork goes on in the export that it was met in
        if own_path not in builder.frames and self._is_first(given):
            with contextlib.suppress(GeometryError):
                return built(self._first, path)
        shapes = tuple(tuple(map(int, x.shape)) for x in inputs)  # which pins them
        if builder.only_shapes:
            made = zip(self._shapes_made(shapes), self.outputs, strict=True)
            return [Value(INPUT, (), shape, port.dtype, name=port.name) for shape, port in made]
        # Its checks are calls of their own, and no part of this trace.
        export = self._exports.find(shapes) or contextvars.Context().run(self._export_for, shapes)
        return built(export, own_path)

    def _is_first(self, given: dict[str, Value]) -> bool:
        """Whether they have the sizes that the first export holds fixed."""
        declared = {port.name: port.shape for port in self._first.inputs}
        for (name, x), example in zip(given.items(), self._recipe.example, strict=True):
            sizes = zip(declared.get(name, example.shape), x.shape, strict=False)
            if x.rank != example.ndim or any(isinstance(n, int) and n != own for n, own in sizes):
                return False
        return True

    def record(self) -> dict[str, Any]:
        if self._recipe.is_open and len(self._first.inputs) == len(self.inputs):
            try:
                pickle.dumps(self._recipe.module)
            except Exception:  # such as for a class that a function defines
                return super().record()
        return super().record() | self._recipe._asdict()

    @classmethod
    def from_record(cls, first: OnnxBody, record: dict[str, Any]) -> Body:
        return cls(first, _Recipe._make(record[field] for field in _Recipe._fields))

    def __repr__(self) -> str:
        return "torch, exported for each size"


def _ports(export: Exported, first: OnnxBody) -> list[list[Any]]:
    """An axis of a result is fixed if it is the same in every sample."""
    example, found = export.example, export.survey
    inputs, outputs = [], []
    for place, name in enumerate(numbered("input", len(example.inputs))):
        x = as_array(example.inputs[place])
        shape = [found.labels.get((place, axis), size) for axis, size in enumerate(x.shape)]
        inputs.append((name, shape, f"tensor({'float' if x.dtype.kind == 'f' else x.dtype})"))
    samples = [*found.others, *(each for group in found.optional.values() for each in group)]
    for place, (port, y) in enumerate(zip(first.outputs, example.outputs, strict=True)):
        seen = [z.shape for each in samples for z in each.outputs[place : place + 1]]
        shape = [
            n if all(each[axis : axis + 1] == (n,) for each in seen) else f"{port.name}_{axis}"
            for axis, n in enumerate(y.shape)
        ]
        outputs.append((port.name, shape, port.type))
    return [inputs, outputs]


def body_of(export: Exported) -> Body:
    first = read_onnx(export.data)
    if not export.gap:
        return first
    example, _, module = export.example
    name = type(module).__name__
    try:
        module = copy.deepcopy(module).eval()
    except Exception as error:  # whatever its attributes raise
        if export.is_open:
            return first
        raise UnsupportedError(
            f"{name} cannot be exported with open sizes ({export.gap}), nor copied to be exported "
            f"for each: {first_line(error)}"
        ) from error
    warnings.warn(
        f"{name} is exported again for {'some' if export.is_open else 'all'} new sizes, which runs "
        f"it in torch, outside any memory limit. With open sizes, {export.gap}",
        stacklevel=3,
    )
    return PerSizeBody(first, _Recipe(module, example, _ports(export, first), export.is_open))
