"""The images of one level as an ordinary model, and the views by which arrays meet it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rowband._model import Model
from rowband._network import Network
from rowband._onnx.axes import NCHW, image_shape
from rowband._onnx.images import Door, Image
from rowband._onnx.nodes import Array
from rowband._onnx.values import Value
from rowband._tensors import Input, Tensor
from rowband._tracing import distinct
from rowband.engine.streaming import chunks_of, computed
from rowband.planner import ops

_Shared = TypeVar("_Shared")


def same_array(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(a, b)


class Store:
    """Holders of packed weights by layer, so that every input size uses the same ones."""

    def __init__(self) -> None:
        self._held: dict[Any, tuple[Sequence[Any], Any]] = {}

    def shared(self, key: Any, arrays: Sequence[Any], make: Callable[[], _Shared]) -> _Shared:
        held = self._held.get(key)
        if held is None or len(held[0]) != len(arrays) or not all(map(same_array, held[0], arrays)):
            held = self._held[key] = arrays, make()
        holder: _Shared = held[1]
        return holder


class ImageModel(Model):
    """Its sizes are fixed. It pickles as `recipe`, a function and the arguments that make it."""

    recipe: tuple[Callable[..., Any], tuple[Any, ...]]

    def __init__(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], store: Store
    ) -> None:
        super().__init__(inputs, outputs)
        network: Network = self._network
        for index, (node, own) in enumerate(
            zip(network.graph.nodes, network.parameters, strict=True)
        ):
            if isinstance(node.op, ops.Filter):
                # The windows' padding varies with the size, and changes no weight.
                shape = [window[:3] for window in node.op.windows]
                arrays = own.weight, own.bias, node.op.groups, shape
                key = node.name, type(node.op)
                network.parameters[index] = store.shared(key, arrays, lambda own=own: own)  # type: ignore[misc]

    def __reduce__(self) -> Any:
        return self.recipe


class Pipeline:
    def __init__(
        self,
        images: Sequence[Image],
        exits: Mapping[Door, Image],
        names: Mapping[Value, str],
        store: Store,
    ) -> None:
        """The images are in order. `names` has the model's inputs and outputs, in their order."""
        rank = {value: place for place, value in enumerate(names)}
        entries = {image.entry: image for image in images if image.entry}
        self.entries, self.exits = (
            sorted(doors, key=lambda door: rank.get(door.value, len(rank)))
            for doors in (entries, exits)
        )
        self.entry_names, self.exit_names = (
            distinct(names.get(door.value, door.value.name) for door in doors)
            for doors in (self.entries, self.exits)
        )
        tensors: dict[Image, Tensor] = {}
        for image in images:
            inputs = [tensors[each] for each in image.inputs]
            tensors[image] = (
                Input(image.shape[1])
                if image.entry
                else Tensor(image.name, image.op, inputs, image.parameters)
            )
        self.model = ImageModel(
            {n: tensors[entries[d]] for n, d in zip(self.entry_names, self.entries, strict=True)},
            {n: tensors[exits[d]] for n, d in zip(self.exit_names, self.exits, strict=True)},
            store,
        )
        self.reads = [door.value for door in self.entries]
        self.writes = [door.value for door in self.exits]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = (image_shape(axes, value.shape) for value, axes in self.entries)
        return dict(zip(self.entry_names, shapes, strict=True))


def viewer(door: Door) -> Callable[[Array], Array]:
    """From the array to its view as NCHW. Only axes of size 1 are reshaped, so none is copied."""
    value, axes = door
    shape = image_shape(axes, value.shape)
    order = sorted(range(value.rank), key=lambda place: axes[place] or 0)
    used = [axis for axis in axes if axis is not None]
    if used != sorted(used):
        return lambda array: array.transpose(order).reshape(shape)
    return lambda array: array.reshape(shape)


class SlicedView:
    """An array-like as NCHW, for reading and writing by slices."""

    def __init__(self, array: Any, door: Door) -> None:
        self._array, self._axes = array, door.axes
        self.shape, self.dtype = image_shape(door.axes, door.value.shape), array.dtype
        missing = (axis for axis in NCHW if axis not in door.axes)
        self._order = [*(axis for axis in door.axes if axis is not None), *missing]
        self.chunks, self.shards = (
            (own := chunks_of(array, writes)) and image_shape(door.axes, own)
            for writes in (False, True)
        )

    def _own(self, key: tuple[slice, ...]) -> tuple[tuple[slice, ...], list[int]]:
        slices = tuple(slice(0, 1) if axis is None else key[axis] for axis in self._axes)
        return slices, [each.stop - each.start for each in slices]

    def __getitem__(self, key: tuple[slice, ...]) -> Any:
        sizes = [key[axis].stop - key[axis].start for axis in self._order]
        values = np.asanyarray(computed(self._array[self._own(key)[0]]))
        return values.reshape(sizes).transpose(np.argsort(self._order))

    def __setitem__(self, key: tuple[slice, ...], values: Array) -> None:
        slices, sizes = self._own(key)
        self._array[slices] = values.transpose(self._order).reshape(sizes)
