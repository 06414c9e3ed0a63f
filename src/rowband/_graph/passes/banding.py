"""Which values are computed on bands, and by which images. The others are computed whole.

Convolutions, pools, products with weights and functions across an axis need their input to lie in
a certain way. That is passed back through the operators before them, so that a pipeline starts as
early as it can. After them, whatever has a form on bands stays there.

Whole arrays enter the bands and leave them. An image's level counts how often that has happened
before it: the images of one level and batch size make one pipeline.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rowband._graph.axes import NCHW, Axes, N, image_shape, trimmed
from rowband._graph.ops.movement import ChannelOrder, expand
from rowband._graph.values import FLOAT32, Op, Placed, Value, in_order
from rowband._graph.weights import Store


class ImageView(NamedTuple):
    """A whole array, seen as images."""

    value: Value
    axes: Axes


@dataclass(frozen=True, eq=False)
class Entry(Op):
    """Of an image that is read from a whole array."""

    view: ImageView


class _Spill(Op):
    """Of an image that is kept whole for a later level."""


class Banding:
    def __init__(self, outputs: Sequence[Value], store: Store) -> None:
        order = in_order(outputs, lambda value: value.inputs)
        self.store = store
        self.uses = Counter([*outputs, *(each for value in order for each in value.inputs)])
        self.placed: dict[Value, Placed] = {}
        ends = (y.inputs[0] if isinstance(y.op, ChannelOrder) else y for y in outputs)
        self.wanted = {value: trimmed(NCHW, value.shape) for value in ends if value.rank == 4}
        self._levels: dict[Value, int] = {}
        self._entries: dict[ImageView, Value] = {}
        self._spills: dict[Value, Value] = {}
        floats = [value for value in order if value.inputs and value.dtype == FLOAT32]
        for value in reversed(floats):
            for each, axes in value.op.wanted_axes(value, self.wanted.get(value)):
                if each not in self.wanted:
                    self.wanted[each] = trimmed(axes, each.shape)
        with np.errstate(all="ignore"):
            for value in order:
                computes = value.inputs and value.dtype == FLOAT32
                if computes and (placed := value.op.on_bands(value, self)) is not None:
                    self.placed[value] = Placed(placed.image, trimmed(placed.axes, value.shape))
                self.level(value)

    def made_by(self, value: Value) -> Value | None:
        """The image to store, if the whole value is needed. A view of an array needs none."""
        placed = self.placed.get(value)
        return None if placed is None or isinstance(placed.image.op, Entry) else placed.image

    def level(self, value: Value) -> int:
        """Of an image; or, for a whole value, the first whose pipelines can read it."""
        if value not in self._levels:
            image = self.made_by(value)
            levels = [self.level(image) + 1] if image else map(self.level, value.inputs)
            self._levels[value] = max(levels, default=0)
        return self._levels[value]

    def image(self, value: Value, axes: Axes) -> Value:
        axes, placed = trimmed(axes, value.shape), self.placed.get(value)
        if placed is not None and placed.axes == axes:
            return placed.image
        view = ImageView(*value.op.read_through(value, axes))
        if view not in self._entries:
            shape, name = image_shape(axes, value.shape), view.value.name
            self._entries[view] = entry = Value(Entry(view), (), shape, FLOAT32, name=name)
            self._levels[entry] = self.level(value)
        return self._entries[view]

    def operand(self, x: Value, result: Value, axes: Axes) -> Value:
        """The image of an input, with the result's batch."""
        if N in axes and N not in trimmed(axes, x.shape):
            sizes = zip(result.shape, axes, strict=True)
            x = expand(x, tuple(size if axis == N else 1 for size, axis in sizes))
            x.name = x.name or result.name
        return self.image(x, axes)

    def _spilled(self, image: Value) -> Value:
        if image not in self._spills:
            value = Value(_Spill(), (), image.shape, FLOAT32, name=image.name)
            self._levels[value] = self.level(image) + 1
            self._spills[image] = self.image(value, NCHW)
            self.placed[value] = Placed(image, trimmed(NCHW, image.shape))
        return self._spills[image]

    def on_one_level(self, inputs: Sequence[Value]) -> list[Value]:
        """Images as the operator that joins them reads them."""
        level = max(map(self.level, inputs))
        return [
            each if isinstance(each.op, Entry) or self.level(each) == level else self._spilled(each)
            for each in inputs
        ]
