"""Which values are computed on bands, and by which images. The others are computed whole.

Convolutions, pools, products with weights and functions across an axis need their input to lie in
a certain way. That is passed back through the operators before them, so that a pipeline starts as
early as it can. After them, whatever has a form on bands stays there. What follows from the sizes
alone, as a mask does, is made in whatever layout its reader has.

Whole arrays enter the bands and leave them. An image's level counts how often that has happened
before it: the images of one level and batch size make one pipeline.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph import layouts, rearranging
from rowband._graph.axes import (
    NCHWZ,
    Axes,
    C,
    H,
    N,
    Sizes,
    completed,
    image_shape,
    is_image_rank,
    trimmed,
)
from rowband._graph.images import Band
from rowband._graph.layouts import (
    Layout,
    along,
    axes_of,
    fitted,
    layout_of,
    merged,
    size_of,
    upright,
)
from rowband._graph.ops.indexing import Patches
from rowband._graph.ops.movement import (
    ChannelOrder,
    Concat,
    Expand,
    Move,
    expand,
    reshape,
    transpose,
)
from rowband._graph.ops.products import Product
from rowband._graph.passes.strictness import data_values, strict_values
from rowband._graph.tables import check_tables
from rowband._graph.values import FLOAT32, INPUT, Input, OffBandsError, Op, Placed, Value, in_order
from rowband._graph.weights import Store
from rowband.machine.records import record
from rowband.planner.sizes import active_trace

_ANY_LEVEL = -1  # of an image that is made of constants

# Static values are made by recursion, which takes up to ten frames for each. A longer chain of
# them is made in lengths of this, from its far end.
_DEEPEST_DEMAND = 24


class _TooDeepError(Exception):
    """Its arguments are the value, the layout and the batch that must be made first."""


class ImageView(NamedTuple):
    """A whole array, seen as images."""

    value: Value
    axes: Axes


@record
class Entry(Op):
    """Of an image that is read from a whole array."""

    view: ImageView


class _Spill(Op):
    """Of an image that is kept whole, for a later level or for NumPy."""


@record
class _Reorder(Move):
    """From the images of a layout to the tensor that they hold."""

    factors: Sizes
    order: Sizes
    shape: Sizes

    def moved(self, array: Any) -> Any:
        return array.reshape(self.factors).transpose(self.order)

    def compute(self, *arrays: Any) -> Any:
        return np.array(self.moved(arrays[0]), order="C").reshape(self.shape)


@record
class _ReorderedConcat(Move):
    """With each part that needs it reordered straight into its place."""

    axis: int
    shape: Sizes
    reorders: tuple[_Reorder | None, ...]
    label = "concat"

    def compute(self, *arrays: Any) -> Any:
        result, end = np.empty(self.shape, arrays[0].dtype), 0
        for array, reorder in zip(arrays, self.reorders, strict=True):
            start, end = end, end + (reorder or array).shape[self.axis]
            part = reorder.moved(array) if reorder else array
            # Axes are only split, so this is a view.
            result[(*[slice(None)] * self.axis, slice(start, end))].reshape(part.shape)[...] = part
        return result


def _flattened(layout: Layout) -> Layout:
    """With an axis for each factor."""
    return tuple((factor,) for own in layout for factor in own)


def _image_order(layout: Layout, axes: Sequence[int] = NCHWZ) -> list[int]:
    factors = [(axes.index(factor.axis), factor.rank) for own in layout for factor in own]
    return sorted(range(len(factors)), key=factors.__getitem__)


def _channels_in_order(layout: Layout) -> Layout:
    return tuple(
        tuple(f._replace(rank=(place, i)) if f.axis == C else f for i, f in enumerate(own))
        for place, own in enumerate(layout)
    )


class Banding:
    def __init__(self, outputs: Sequence[Value], store: Store) -> None:
        order = in_order(outputs, lambda value: value.inputs)
        self.store, kinds = store, {type(value.op) for value in order}
        active_trace().is_flat = Product in kinds and Band not in kinds
        # With no operator that could tell, the inputs do.
        telling = Band if {Band, Product} & kinds else Input
        active_trace().has_volumes = any(isinstance(x.op, telling) and x.rank == 5 for x in order)
        self.uses = Counter([*outputs, *(each for value in order for each in value.inputs)])
        self.strict, self.data = strict_values(order), data_values(order)
        self.placed: dict[Value, Placed] = {}
        ends = (y.inputs[0] if isinstance(y.op, ChannelOrder) else y for y in outputs)
        self.wanted = {y: trimmed(NCHWZ[: y.rank], y.shape) for y in ends if is_image_rank(y.rank)}
        self._levels: dict[Value, int] = {}
        self._entries: dict[ImageView, Value] = {}
        self._spills: dict[Value, Value] = {}
        self._static: set[Value] = set()  # those that follow from the sizes alone
        self._images: dict[Value, list[tuple[Layout, Value]]] = {}
        self._shared: dict[Value, list[tuple[Layout, Value]]] = {}
        self._demanded: dict[Value, list[tuple[Layout, int, Value | None]]] = {}  # of static ones
        self._depth = 0  # of the static values that are being made
        self._batch = 1  # of the reader for which a static value is being made
        self.makers: dict[Value, Value] = {}  # what stands in for those that `exit` cannot store
        self._repeated: set[Value] = set()  # those that a view repeats into a large tensor
        floats = [value for value in order if value.inputs and value.dtype == FLOAT32]
        for value in reversed(floats):
            is_wide = isinstance(value.op, Expand) and value.is_large
            if is_wide or (value.op.is_view and value in self._repeated):
                self._repeated.add(value.inputs[0])
            for each, axes in value.op.wanted_axes(value, self.wanted.get(value)):
                if each not in self.wanted:
                    self.wanted[each] = trimmed(axes, each.shape)
        with np.errstate(all="ignore"):
            for value in order:
                self._place(value)

    def _place(self, value: Value) -> None:
        inputs, op = value.inputs, value.op
        if op is not INPUT and op.in_numpy and self._static.issuperset(inputs):
            self._static.add(value)
        elif inputs and self._may_compute(value):
            with contextlib.suppress(OffBandsError):
                if (placed := self._on_bands(value)) is not None:
                    layout = merged(fitted(placed.layout, value.shape))
                    self.placed[value] = Placed(placed.image, layout)
        self.level(value)

    def _on_bands(self, value: Value) -> Placed | None:
        placed, x = value.op.on_bands(value, self), value.inputs[0]
        if placed is None and (axes := self._large_input_axes(value)) is not None:
            self.wanted[x] = axes
            entry = self.image(x, layout := layout_of(axes, x.shape))
            self.placed[x] = Placed(entry, fitted(layout, x.shape))
            placed = value.op.on_bands(value, self)
        return placed

    def _large_input_axes(self, value: Value) -> Axes | None:
        """An image that is or becomes large enters the bands, though no reader has asked."""
        x = value.inputs[0]
        if x in self.placed or x in self._static or not self.is_exact(x):
            return None
        if not is_image_rank(x.rank):
            return None
        return completed((), x.shape) if x in self._repeated or x.is_large else None

    def is_exact(self, value: Value) -> bool:
        """Whether float32 is known to hold it."""
        if value.dtype == FLOAT32 or value.dtype.itemsize <= 2 or value in self.placed:
            return True
        return value.data is not None and bool((value.data.astype(FLOAT32) == value.data).all())

    def _may_compute(self, value: Value) -> bool:
        if value.dtype != FLOAT32 and not value.op.is_exact:
            return False
        if value.dtype != FLOAT32 and not any(each in self.placed for each in value.inputs):
            return value in self._static and all(map(self.is_exact, value.inputs))
        return all(map(self.is_exact, value.inputs))

    def like(self, value: Value, other: Value) -> Placed | None:
        """Of a value, by a new one that is the same, and is made of simpler operators."""
        for each in in_order([other], lambda each: () if each in self._levels else each.inputs):
            if each not in self._levels:
                each.name = each.name or value.name
                self._place(each)
        return self.placed.get(other)

    def _image_of(self, value: Value) -> Value | None:
        placed = self.placed.get(value)
        return None if placed is None or isinstance(placed.image.op, Entry) else placed.image

    def level(self, value: Value) -> int:
        """Of an image; or, for a whole value, the first whose pipelines can read it."""
        if value not in self._levels:
            if image := self._image_of(value):
                self._levels[value] = max(self.level(image), 0) + 1
            else:
                least = 0 if value.op.in_numpy else _ANY_LEVEL
                self._levels[value] = max([least, *map(self.level, value.inputs)])
        return self._levels[value]

    def _spill(self, image: Value, layout: Layout, like: Value) -> Value:
        shape = tuple(map(size_of, layout))
        value = Value(_Spill(), (), shape, like.dtype, name=like.name)
        self.placed[value] = Placed(image, merged(fitted(layout, shape)))
        return value

    def _join_reorders(self, value: Value, axis: int) -> None:
        parts: list[tuple[_Reorder | None, Value]] = []
        for x in value.inputs:
            maker = self.makers.get(x, x) if x in self.placed and not self.exit(x) else x
            parts.append(
                (maker.op, maker.inputs[0]) if isinstance(maker.op, _Reorder) else (None, x)
            )
        reorders, inputs = zip(*parts, strict=True)
        if any(reorders):
            op = _ReorderedConcat(axis, value.shape, reorders)
            self.makers[value] = Value(op, inputs, value.shape, value.dtype)

    def exit(self, value: Value) -> Placed | None:
        """For a value that is needed whole: the image that is stored into it, if one is.

        One in a layout that no array has becomes a function of an array that does.
        """
        image = self._image_of(value)
        if isinstance(value.op, Concat) and image is None and value not in self.makers:
            self._join_reorders(value, value.op.axis)
        if image is None or value in self.makers:
            return None
        layout = self.placed[value].layout
        if axes_of(layout) is not None:
            return self.placed[value]
        if axes_of(flat := _flattened(layout)) is not None:
            whole = reshape(self._spill(image, flat, value), value.shape)
        elif isinstance(value.op, ChannelOrder):
            # It leaves as its source would: other steps could sway the kernels, and so the bits.
            if self.exit(value.inputs[0]) and (placed := value.op.on_bands(value, self)):
                self.placed[value] = placed
                return placed
            whole = Value(value.op, value.inputs, value.shape, value.dtype)
        else:
            if is_image_rank(value.rank):
                plain = fitted(upright(value.shape), value.shape)
                if moved := self.moved(value, plain):
                    self.placed[value] = Placed(moved, plain)
                    return self.placed[value]
            axes = NCHWZ[: image.rank]
            if flat[-1][0].axis == C:  # then NumPy copies runs of channels
                layout = _channels_in_order(layout)
                image = self.moved(value, layout) or image
                axes = N, *range(H, image.rank), C
            order = _image_order(layout, axes)
            factors = tuple(flat[place][0].size for place in order)
            op = _Reorder(factors, tuple(map(order.index, range(len(order)))), value.shape)
            spill = self._spill(image, layout_of(axes, tuple(image.shape[i] for i in axes)), value)
            whole = Value(op, (spill,), value.shape, value.dtype)
        self.makers[value] = whole
        return None

    def _entry(self, value: Value, layout: Layout, batch: int) -> Value:
        level, name, axes = self.level(value), value.name, axes_of(layout)
        if axes is None and (axes := axes_of(flat := _flattened(layout))) is not None:
            value = reshape(value, map(size_of, flat))
        elif axes is None:
            moved = transpose(reshape(value, map(size_of, flat)), _image_order(layout))
            value = reshape(moved, layouts.image_shape(layout))
            axes = trimmed(NCHWZ[: value.rank], value.shape)
        if N not in axes and batch != 1:
            value, axes = (
                expand(reshape(value, (1, *value.shape)), (batch, *value.shape)),
                (N, *axes),
            )
        for each in in_order([value], lambda each: () if each.name else each.inputs):
            each.name = each.name or name
            self._levels.setdefault(each, level)
        view = ImageView(value, axes)
        while (source := view.value.op.read_through(*view))[0] is not view.value:
            view = ImageView(*source)
        if view not in self._entries:
            shape, name = image_shape(axes, value.shape), view.value.name
            self._entries[view] = entry = Value(Entry(view), (), shape, FLOAT32, name=name)
            self._levels[entry] = level
        return self._entries[view]

    def moved(self, value: Value, layout: Layout, anywhere: bool = False) -> Value | None:
        """The image of a value that is on bands, in another layout, if it can stay on them."""
        placed, layout = self.placed.get(value), merged(fitted(layout, value.shape))
        if placed is None or placed.layout == layout:
            return placed and placed.image
        for own, image in self._images.get(value, ()):
            if own == layout:
                return image
        if (
            isinstance(placed.image.op, Entry)
            and axes_of(layout) is not None
            and not value.is_large
        ):
            return None  # another view of the array costs nothing
        try:
            moved = rearranging.rearranged(value.name, *placed, layout, anywhere)
        except OffBandsError:
            return None
        if moved is not None:
            self._images.setdefault(value, []).append((layout, moved))
        return moved

    def _on_demand(self, value: Value, layout: Layout, batch: int) -> Value | None:
        if self._depth:
            return self._demand(value, layout, batch)
        pending: list[Any] = [(value, layout, batch)]
        while pending:
            try:
                image = self._demand(*pending[-1])
                pending.pop()
            except _TooDeepError as first:
                pending.append(first.args)
        return image

    def _demand(self, value: Value, layout: Layout, batch: int) -> Value | None:
        for own, its_batch, image in self._demanded.get(value, ()):
            if own == layout and its_batch == batch:
                return image
        if not value.inputs or not self._may_compute(value):
            return None
        if self._depth == _DEEPEST_DEMAND:
            raise _TooDeepError(value, layout, batch)
        image, outer = None, (self._batch, self._depth)
        self._batch, self._depth = batch, self._depth + 1
        try:
            with contextlib.suppress(OffBandsError):
                if (placed := value.op.on_demand(value, layout, self)) is not None:
                    own = merged(fitted(placed.layout, value.shape))
                    image = rearranging.rearranged(value.name, placed.image, own, layout, False)
        finally:
            self._batch, self._depth = outer
        if image is not None:
            self.level(image)  # now, while those before it are known, and it needs no recursion
        self._demanded.setdefault(value, []).append((layout, batch, image))
        return image

    def _constant(self, value: Value, own: Layout, layout: Layout, batch: int) -> Value | None:
        contents = value.op.patchwork if isinstance(value.op, Patches) else None
        contents = value.contents if value.is_fixed else contents
        if contents is None or along(own, N):
            return None
        try:
            if value.is_fixed and len(along(own, C)) < len(along(layout, C)):
                # It would be written out again for each channel that it lacks.
                check_tables(value.size // size_of(along(own, C)) * size_of(along(layout, C)))
            return rearranging.constant_image(value.name, contents, own, layout, batch)
        except OffBandsError:
            return None

    def _batch_of(self, layout: Layout) -> int:
        return size_of(factors) if (factors := along(layout, N)) else self._batch

    def image(self, value: Value, layout: Layout) -> Value:
        """By any means. The layout is that of a reader, with which the value may broadcast."""
        batch, own = self._batch_of(layout), merged(fitted(layout, value.shape))
        image = None
        if value in self._static:
            image = self._constant(value, own, own, batch) or self._on_demand(value, own, batch)
        elif along(own, N) or batch == 1:
            image = self.moved(value, own)
            if image is None and value in self.placed and value.is_large:
                image = self.moved(value, own, anywhere=True)
        return image or self._entry(value, own, batch)

    def upright(self, value: Value) -> Value:
        return self.image(value, upright(value.shape))

    def operand(self, x: Value, name: str, layout: Layout, keep_pixel: bool = False) -> Value:
        """The image of an input, broadcast to a result's layout: unless, with `keep_pixel`, it is a
        single pixel that is computed."""
        own = fitted(layout, x.shape)
        if 0 < len(along(own, N)) < len(along(layout, N)):
            x, own = expand(x, tuple(map(size_of, layout))), layout
            x.name = x.name or name
        constant = self._constant(x, own, layout, self._batch_of(layout))
        return constant or rearranging.spread(name, self.image(x, layout), own, layout, keep_pixel)

    def shared(self, x: Value, name: str, layout: Layout) -> Value:
        """An operand that is made once for all the readers that ask so, as a mask is."""
        made = self._shared.setdefault(x, [])
        if (image := next((image for own, image in made if own == layout), None)) is None:
            made.append((layout, image := self.operand(x, name, layout)))
        return image

    def _spilled(self, image: Value) -> Value:
        if image not in self._spills:
            layout = upright(image.shape)
            value = self._spill(image, layout, image)
            self._spills[image] = self._entry(value, fitted(layout, image.shape), image.shape[N])
        return self._spills[image]

    def on_one_level(self, inputs: Sequence[Value]) -> list[Value]:
        """Images as the operator that joins them reads them."""
        levels = _ANY_LEVEL, max(map(self.level, inputs))
        return [
            each
            if isinstance(each.op, Entry) or self.level(each) in levels
            else self._spilled(each)
            for each in inputs
        ]
