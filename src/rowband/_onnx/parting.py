"""A graph of values as a list of parts: pipelines, and values that are computed whole."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rowband._onnx.axes import NCHW, C, H, N, W, reshaped, trimmed
from rowband._onnx.banding import Banding
from rowband._onnx.images import Door, Image
from rowband._onnx.movement import VIEWS
from rowband._onnx.pipelines import Pipeline, Store
from rowband._onnx.values import Value, in_order

Part: TypeAlias = Pipeline | Value

# The arrays that a model of the ordinary kind takes, and whether their channels are last.
_FORMS = {NCHW: False, (C, H, W): False, (N, H, W, C): True, (H, W, C): True}


def reads_of(part: Part) -> Sequence[Value]:
    return part.reads if isinstance(part, Pipeline) else part.inputs


def writes_of(part: Part) -> Sequence[Value]:
    return part.writes if isinstance(part, Pipeline) else [part]


def _copy(value: Value) -> Value:
    return Value(
        "copy",
        (value,),
        value.shape,
        value.dtype,
        lambda x: np.array(x, order="C"),
        name=value.name,
    )


class Parts:
    """A model for one set of input shapes. `shortcuts` holds its compiled calls."""

    def __init__(
        self,
        inputs: Mapping[str, Value],
        outputs: Mapping[str, Value],
        store: Store,
        transposed: bool,
    ) -> None:
        """`transposed` is the caller's channels_last."""
        self.transposed = transposed
        self._banding = banding = Banding(list(outputs.values()), store)
        self.inputs, self.outputs, self.store = dict(inputs), dict(outputs), store
        for place, (name, value) in enumerate(outputs.items()):
            # No result shares its memory with an input, a constant or another result.
            fresh = banding.made_by(value) or (value.inputs and value.op not in VIEWS)
            if not fresh or value in list(outputs.values())[:place]:
                self.outputs[name] = _copy(value)
        self.parts = self._divide()
        self.shortcuts: dict[Hashable, Any] = {}
        self.programs: dict[Hashable, Any] = {}
        self.channels_last = self._plain_form()
        only = None if self.channels_last is None else self.parts[0]
        self.pipeline = only if isinstance(only, Pipeline) else None
        del self._banding

    def _needs(self, item: Value | Image) -> Sequence[Value | Image]:
        if isinstance(item, Image):
            return [item.entry.value] if item.entry else item.inputs
        image = self._banding.made_by(item)
        return [image] if image else item.inputs

    def _divide(self) -> list[Part]:
        banding = self._banding
        wholes: dict[int, list[Part]] = defaultdict(list)
        exits: dict[tuple[int, int], dict[Door, Image]] = defaultdict(dict)
        outputs: list[Value | Image] = [*self.outputs.values()]
        for item in in_order(outputs, self._needs):
            if isinstance(item, Image):
                continue
            if image := banding.made_by(item):
                exits[image.level, image.shape[N]][Door(item, banding.placed[item].axes)] = image
            elif item.op not in ("constant", "input"):
                wholes[banding.level(item)].append(item)
        names = {
            value: name for side in (self.inputs, self.outputs) for name, value in side.items()
        }
        for (level, _), doors in exits.items():
            images = in_order(doors.values(), lambda image: image.inputs)
            wholes[level].append(Pipeline(images, doors, names, self.store))
        return [part for level in sorted(wholes) for part in wholes[level]]

    def _plain_form(self) -> bool | None:
        """If it is all one pipeline of ordinary images, whether their channels are last."""
        if len(self.parts) != 1 or not isinstance(part := self.parts[0], Pipeline):
            return None
        if [part.reads, part.writes] != [list(s.values()) for s in (self.inputs, self.outputs)]:
            return None
        doors = [*part.entries, *part.exits]
        for form, last in _FORMS.items():
            if all(v.rank == len(form) and axes == trimmed(form, v.shape) for v, axes in doors):
                return last
        return None

    def held_bytes(self, streamed: bool, copied_out: bool) -> list[int]:
        """For each part, the whole arrays that are alive beside the caller's."""
        end, made = len(self.parts), set[Value]()
        lives: dict[Value, list[int]] = {}
        owners: dict[Value, list[Value]] = defaultdict(list)
        if streamed:
            lives = {value: [0, end] for value in self.read_whole()}
        for number, part in enumerate(self.parts):
            for value in (owner for each in reads_of(part) for owner in owners[each]):
                lives[value][1] = number
            for value in writes_of(part):
                is_view = isinstance(part, Value) and part.op in VIEWS
                if is_view:
                    owners[value] += owners[value.inputs[0]]
                if not is_view or (value.op == "reshape" and _may_copy(value, made)):
                    lives[value] = [number, number]
                    owners[value].append(value)
            made.update(part.writes if isinstance(part, Pipeline) else ())
        direct = self.written_directly()
        for value in self.outputs.values():
            lives[value][1] = end if copied_out and value not in direct else -1
        changes = [0] * (end + 2)
        for value, (first, last) in lives.items():
            if first <= last:
                changes[first] += value.size_bytes
                changes[last + 1] -= value.size_bytes
        return list(itertools.accumulate(changes[:end]))

    def read_whole(self) -> set[Value]:
        """The inputs that cannot be streamed."""
        wholes = (part for part in self.parts if isinstance(part, Value))
        return {each for part in wholes for each in part.inputs if each.op == "input"}

    def written_directly(self) -> set[Value]:
        """The outputs that a pipeline writes, and no later part reads."""
        pipelines = (part for part in self.parts if isinstance(part, Pipeline))
        read = {value for part in self.parts for value in reads_of(part)}
        return {value for part in pipelines for value in part.writes} - read


def _may_copy(value: Value, contiguous: set[Value]) -> bool:
    (x,) = value.inputs
    return (
        x not in contiguous
        and reshaped(trimmed([0] * x.rank, x.shape), x.shape, value.shape) is None
    )
