"""A torch module's own results, at the example's size and at the other sizes that it takes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rowband._graph.values import Array
from rowband.machine.errors import import_extra

Axis: TypeAlias = tuple[int, int]  # an input's place, and one of its axes

# What is added to each open size in turn: amounts that leave remainders, and then multiples.
_RAGGED = ((3, 5, 7),)
_ALIGNED = ((32, 64, 32), (64, 128, 64), (56, 112, 56), (48, 96, 48), (32, 32, 32))

# From this size on, those amounts may change a result too little to show what tracing has frozen.
_LONG = 128

_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def torch_package() -> Any:
    return import_extra("torch", "torch", "Reading a torch model")


class Sample(NamedTuple):
    inputs: tuple[Any, ...]
    outputs: list[Array]
    module: Any = None

    def __str__(self) -> str:
        return " and ".join("x".join(map(str, x.shape)) for x in self.inputs)


class Survey(NamedTuple):
    """Each axis that is named here has another size in some sample."""

    names: dict[Axis, str]  # of the batch and the spatial axes, which an export must leave open
    others: list[Sample]  # with all of those changed: to aligned sizes, and then to ragged ones
    further: list[Sample]  # at which an export may be refused, but not be wrong
    optional: dict[tuple[Axis, ...], list[Sample]]  # the other axes that change, alone or together

    @property
    def labels(self) -> dict[Axis, str]:
        numbered = enumerate(self.optional, 1)
        return {axis: f"size_{number}" for number, group in numbered for axis in group} | self.names


def tensors_in(result: Any) -> list[Any]:
    """In the order in which the exporters list them."""
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [tensor for each in result for tensor in tensors_in(each)]
    return [result] if torch_package().is_tensor(result) else []


def intercepting(handler: Callable[[str, Any, Any, Any], Any]) -> Any:
    """A context in which a handler makes each call of torch's. It is given the function's name, the
    function, its arguments and its keywords."""

    def call(_: Any, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return handler(getattr(function, "__name__", ""), function, arguments, keywords or {})

    base = torch_package().overrides.TorchFunctionMode
    return type("Intercepting", (base,), {"__torch_function__": call})()


def sorting_stably() -> Any:
    """A context. ONNX keeps the order of equal values, which torch leaves to the device."""

    def call(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        if name not in ("sort", "argsort"):
            return function(*arguments, **keywords)
        named = dict(zip(("dim", "descending"), arguments[1:], strict=False))
        return function(*arguments[:1], **named | keywords | {"stable": True})

    return intercepting(call)


def sample_of(module: Any, inputs: Sequence[Any]) -> Sample:
    with sorting_stably():
        outputs = tensors_in(module(*(x.clone() for x in inputs)))
    return Sample(tuple(inputs), [as_array(y) for y in outputs], module)


def as_array(tensor: Any) -> Array:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    array: Array = (tensor.float() if is_narrow else tensor).detach().cpu().numpy()
    return array


def like(x: Any, sizes: Mapping[int, int], seed: int = 0) -> Any:
    """Noise in the example's range, or the example's own integers over again."""
    torch = torch_package()
    if not x.is_floating_point():
        for axis, size in sizes.items():
            x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
        return x
    low, high = (x.min().item(), x.max().item()) if x.min() < x.max() else (0, 1)
    shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    return torch.from_numpy(np.random.default_rng(seed).uniform(low, high, shape)).to(x)


def _layouts(inputs: Sequence[Any]) -> Iterator[list[range]]:
    """For each input, the axes that may be spatial: after the channels, before them, or none."""
    for layout in (
        [range(2, x.ndim) for x in inputs],
        [range(1, x.ndim - 1) for x in inputs],
    ):
        if any(layout) and all(len(axes) <= max(_NAMES) for axes in layout):
            yield layout
    yield [range(0)] * len(inputs)


class _Surveyor(NamedTuple):
    module: Any
    inputs: Sequence[Any]
    holds_batch: bool

    def _size(self, axis: Axis) -> int:
        return int(self.inputs[axis[0]].shape[axis[1]])

    def _first_taken(self, offers: Iterable[Mapping[Axis, int]]) -> list[Sample]:
        """At the first sizes that the module takes, if there are any."""
        for sizes in offers:
            resized = [
                like(x, {axis: size for (own, axis), size in sizes.items() if own == place})
                for place, x in enumerate(self.inputs)
            ]
            with contextlib.suppress(Exception):  # whatever the module raises for a size it refuses
                return [sample_of(self.module, resized)]
        return []

    def _changed(self, axes: Iterable[Axis], *changes: Callable[[int], int]) -> list[Sample]:
        sizes = {axis: self._size(axis) for axis in axes}
        return self._first_taken({axis: new(n) for axis, n in sizes.items()} for new in changes)

    def _far(self, axes: Sequence[Axis]) -> list[Sample]:
        """At much another size. A long axis is halved, since that is quicker."""
        doubling = (lambda n: 2 * n), (lambda n: n + 32), (lambda n: n + 64)
        is_long = all(self._size(axis) >= _LONG for axis in axes)
        return self._changed(axes, *[lambda n: n // 2] * is_long, *doubling)

    def _grown(self, layout: Sequence[range], step: Any, more: int) -> dict[Axis, int]:
        """A step of None doubles each size, which suits inputs of different scales."""
        sizes: dict[Axis, int] = {}
        for place, (x, axes) in enumerate(zip(self.inputs, layout, strict=True)):
            added = step or [x.shape[axis] for axis in axes]
            sizes |= {(place, i): x.shape[i] + n for i, n in zip(axes, added, strict=False)}
            sizes |= {(place, 0): len(x) + more} if x.ndim else {}
        return sizes

    def _usual(self) -> tuple[dict[Axis, str], list[Sample]]:
        for layout in _layouts(self.inputs):
            for more in ((1, 0) if any(layout) else (1,))[self.holds_batch :]:
                others = []
                for steps in [(*_ALIGNED, None), _RAGGED] if any(layout) else [_RAGGED]:
                    others += self._first_taken(self._grown(layout, step, more) for step in steps)
                if not others:
                    continue
                names: dict[Axis, str] = {}
                for place, (x, axes) in enumerate(zip(self.inputs, layout, strict=True)):
                    pairs = zip(axes, _NAMES.get(len(axes), ()), strict=True)
                    names |= {(place, axis): name for axis, name in pairs}
                    names |= {(place, 0): "batch"} if more and x.ndim else {}
                return names, others
        return {}, []

    def _further(self, names: Mapping[Axis, str]) -> list[Sample]:
        """Long axes far from their size, a batch of one, and each input's axes on their own."""
        found, batches = [], [axis for axis, name in names.items() if name == "batch"]
        spatial = [axis for axis in names if axis not in batches]
        for axes in (spatial, batches):
            if any(self._size(axis) >= _LONG for axis in axes):
                found += self._far(axes)
        if any(self._size(axis) > 1 for axis in batches):
            found += self._changed(batches, lambda _: 1)
        for axis in names if len(self.inputs) > 1 else ():
            found += self._far([axis])
        return found

    def _optional(self, rest: Sequence[Axis]) -> dict[tuple[Axis, ...], list[Sample]]:
        """Axes of one size may have to change together: those in the same place, or all."""
        found: dict[tuple[Axis, ...], list[Sample]] = {}
        tried = set[tuple[Axis, ...]]()
        for axis in rest:
            alike = tuple(each for each in rest if self._size(each) == self._size(axis))
            for group in ((axis,), tuple(each for each in alike if each[1] == axis[1]), alike):
                if group in tried or any(axis in each for each in found):
                    continue
                tried.add(group)
                if samples := self._far(group) + self._changed(group, lambda n: n + 3):
                    is_batch = axis[1] == 0 and self._size(axis) > 1
                    found[group] = samples + (self._changed(group, lambda _: 1) if is_batch else [])
        return found

    def survey(self) -> Survey:
        names, others = self._usual()
        axes = [(place, axis) for place, x in enumerate(self.inputs) for axis in range(x.ndim)]
        optional = self._optional([axis for axis in axes if axis not in names])
        return Survey(names, others, self._further(names), optional)


def survey(module: Any, inputs: Sequence[Any], holds_batch: bool = False) -> Survey:
    """A batch that is held counts among the optional axes."""
    return _Surveyor(module, inputs, holds_batch).survey()
