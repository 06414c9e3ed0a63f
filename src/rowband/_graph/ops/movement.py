"""The operators that only move values. A function that would change nothing returns its input."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rowband._graph import images, layouts
from rowband._graph.axes import SPATIAL, Axes, C, H, N, Sizes, W, Z, reshaped
from rowband._graph.layouts import Factor, Layout, fitted, layout_of, lies_in, size_of, whole_axis
from rowband._graph.ops.elementwise import broadcast, cast
from rowband._graph.ops.same_rank import SameRank
from rowband._graph.rearranging import Places, joined, remapped, taken
from rowband._graph.tables import LONGEST_TABLE, check_tables
from rowband._graph.values import Array, Bands, Op, Placed, Value, constant
from rowband.machine.errors import GeometryError
from rowband.machine.records import record
from rowband.planner.geometry import Pair, Window
from rowband.planner.ops import padding
from rowband.planner.ops.pooling import Pool
from rowband.planner.sizes import always_equal, derived

_Each = TypeVar("_Each")


class Move(Op):
    is_quiet = is_exact = True

    def on_sizes(self, *arrays: Array) -> Any:
        return self.compute(*arrays)


class _Relabelling(Move):
    """On bands it moves no data: the same image is seen through other axes."""

    is_view = True

    def forward(self, value: Value, layout: Layout) -> Layout | None:
        raise NotImplementedError

    def backward(self, value: Value, layout: Layout) -> Layout | None:
        raise NotImplementedError

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        (x,) = value.inputs
        if x in bands.placed:
            image, layout = bands.placed[x]
        elif x in bands.wanted and value in bands.wanted:
            image = bands.image(x, layout := layout_of(bands.wanted[x], x.shape))
        else:
            return None
        moved = self.forward(value, layout)
        return None if moved is None else Placed(image, moved)

    def on_demand(self, value: Value, layout: Layout, bands: Bands) -> Placed | None:
        moved = self.backward(value, layout)
        return None if moved is None else Placed(bands.image(value.inputs[0], moved), layout)


@record
class Reshape(_Relabelling):
    shape: Sizes

    def compute(self, *arrays: Any) -> Any:
        return arrays[0].reshape(self.shape)

    def function(self, plan: Any, threads: int) -> Callable[..., Any]:
        return operator.methodcaller("reshape", self.shape)

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        axes = None if own is None else reshaped(own, value.shape, value.inputs[0].shape)
        return () if axes is None else [(value.inputs[0], axes)]

    def forward(self, value: Value, layout: Layout) -> Layout | None:
        return layouts.reshaped(layout, value.shape)

    def backward(self, value: Value, layout: Layout) -> Layout | None:
        return layouts.reshaped(layout, value.inputs[0].shape)

    def read_through(self, value: Value, axes: Axes) -> tuple[Value, Axes]:
        (x,) = value.inputs
        own = reshaped(axes, value.shape, x.shape)
        return (value, axes) if own is None else (x, own)


def reshape(x: Value, sizes: Iterable[int]) -> Value:
    shape = tuple(sizes)
    if math.prod(shape) != x.size or any(size < 0 for size in shape):
        raise GeometryError(f"the shape {x.shape} cannot be reshaped to {shape}")
    if isinstance(x.op, Reshape):
        x = x.inputs[0]
    same = len(shape) == x.rank and shape == x.shape
    return x if same else Value(Reshape(shape), (x,), shape, x.dtype)


def squeeze(x: Value, axes: Iterable[int]) -> Value:
    dropped = set(map(x.axis, axes))
    return reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in sorted(x.axis(axis, len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


@record
class Transpose(_Relabelling):
    order: Sizes

    def compute(self, *arrays: Any) -> Any:
        return arrays[0].transpose(self.order)

    def function(self, plan: Any, threads: int) -> Callable[..., Any]:
        return operator.methodcaller("transpose", self.order)

    def forward(self, value: Value, layout: Layout) -> Layout:
        return tuple([layout[axis] for axis in self.order])

    def backward(self, value: Value, layout: tuple[_Each, ...]) -> tuple[_Each, ...]:
        return tuple([layout[self.order.index(axis)] for axis in range(len(layout))])

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        return () if own is None else [(value.inputs[0], self.backward(value, own))]


def transpose(x: Value, axes: Iterable[int]) -> Value:
    order = tuple(map(x.axis, axes))
    if sorted(order) != list(range(x.rank)):
        raise GeometryError(f"{order} is not an order for the axes of {x.shape}")
    if isinstance(x.op, Transpose) and not isinstance(x.op, ChannelOrder):
        order, x = tuple(x.op.order[axis] for axis in order), x.inputs[0]
    if order == tuple(range(x.rank)):
        return x
    return Value(Transpose(order), (x,), tuple(x.shape[axis] for axis in order), x.dtype)


class ChannelOrder(Transpose):
    """The transpose between the caller's channels_last and the model's own order.

    It merges with no other, and has no say in what runs on bands, so it changes no bit.
    """

    @property
    def label(self) -> str:
        return "transpose"

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        return ()

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        own = bands.placed.get(value.inputs[0])
        return own and Placed(own.image, self.forward(value, own.layout))

    def read_through(self, value: Value, axes: Axes) -> tuple[Value, Axes]:
        return value.inputs[0], self.backward(value, axes)


def reorder_channels(x: Value, order: Sizes) -> Value:
    return Value(ChannelOrder(order), (x,), tuple(x.shape[axis] for axis in order), x.dtype)


class Span(NamedTuple):
    """A range whose numbers may be symbolic."""

    start: int
    length: int
    step: int = 1

    def is_all_of(self, size: int) -> bool:
        """At every size."""
        return always_equal(self.start, 0) and always_equal(self.length, size) and self.step == 1


def _places(*spans: Span) -> Array:
    return np.concatenate([start + step * np.arange(length) for start, length, step in spans])


def _joining_channels(layout: Layout, places: Iterable[int]) -> Layout:
    """Each of some axes as a single factor, if it has only factors of the channels."""
    found = list(layout)
    for place in places:
        if (own := layout[place])[1:] and lies_in(own, C):
            found[place] = (own[0]._replace(size=size_of(own)),)
    return tuple(found)


@record
class Slice(Move, SameRank):
    spans: tuple[Span, ...]
    is_view = True

    def key(self) -> tuple[slice, ...]:
        ends = ((start, start + length * step, step) for start, length, step in self.spans)
        return tuple(slice(start, end if end >= 0 else None, step) for start, end, step in ends)

    def compute(self, *arrays: Any) -> Any:
        return arrays[0][self.key()]

    def function(self, plan: Any, threads: int) -> Callable[..., Any]:
        return operator.itemgetter(self.key())

    def _cut(self, value: Value) -> dict[int, Span]:
        pairs = enumerate(zip(self.spans, value.inputs[0].shape, strict=True))
        return {
            place: span._replace(step=1) if span.length == 1 else span
            for place, (span, size) in pairs
            if not (span.is_all_of(size) or size == 1)
        }

    def adjusted(self, value: Value, layout: Layout) -> Layout:
        return _joining_channels(layout, self._cut(value))

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        (source,), cut, name = value.inputs, self._cut(value), value.name
        layout = fitted(layout, source.shape)
        for place in [place for place in cut if layout[place][1:] or layout[place][0].axis == N]:
            if cut.pop(place) != Span(0, source.shape[place]):
                return None
        x = bands.image(source, layout)
        crops = {axis: ((0, 0), 1) for axis in range(H, x.rank)}
        for place, (start, length, step) in list(cut.items()):
            if (axis := whole_axis(layout, place)) in crops and step > 0:
                crops[axis] = (-start, start + (length - 1) * step + 1 - source.shape[place]), step
                del cut[place]
        amounts, steps = zip(*crops.values(), strict=True)
        if not all(always_equal(amount, 0) for pair in amounts for amount in pair):
            x = images.applied(padding.Pad(amounts), x, name=name)
        if max(steps) > 1:
            x = images.applied(Pool("max", tuple(Window(stride=n) for n in steps)), x, name=name)
        for place, span in cut.items():
            check_tables(span.length)
            x = taken(name, x, layout, layout[place][0], derived(_places, span), span.length)
            shorter = layout[place][0]._replace(size=span.length)
            layout = *layout[:place], (shorter,), *layout[place + 1 :]
        return x


def sliced(x: Value, kept: Mapping[int, Span]) -> Value:
    spans = tuple(kept.get(axis, Span(0, size)) for axis, size in enumerate(x.shape))
    if all(
        span.is_all_of(size) or size == span.length == 1
        for span, size in zip(spans, x.shape, strict=True)
    ):
        return x
    return Value(Slice(spans), (x,), tuple(span.length for span in spans), x.dtype)


@record
class Take(Move, SameRank):
    places: Array  # or a symbol of them
    axis: int

    def compute(self, *arrays: Any) -> Any:
        return arrays[0].take(self.places, self.axis)

    def scratch_bytes(self, value: Value) -> int:
        return value.inputs[0].size_bytes

    def adjusted(self, value: Value, layout: Layout) -> Layout:
        return _joining_channels(layout, [self.axis])

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        (x,), own = value.inputs, layout[self.axis]
        if len(own) != 1 or own[0].axis == N or x.shape[self.axis] == 1:
            return None
        image, count = bands.image(x, layout), value.shape[self.axis]
        return taken(value.name, image, fitted(layout, x.shape), own[0], self.places, count)


def take(x: Value, places: Array, axis: int) -> Value:
    """`places` has one axis, and none is negative."""
    steps = np.diff(places)
    if places.size and (steps == steps[:1]).all() and (steps[:1] > 0).all():
        step = int(steps[0]) if steps.size else 1
        return sliced(x, {axis: Span(int(places[0]), places.size, step)})
    return Value(Take(places, axis), (x,), x.resized({axis: places.size}), x.dtype)


@record
class Expand(Move, SameRank):
    shape: Sizes
    is_view = True

    def compute(self, *arrays: Any) -> Any:
        return np.broadcast_to(arrays[0], self.shape)

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value:
        return bands.operand(value.inputs[0], value.name, layout)


def expand(x: Value, sizes: Sizes) -> Value:
    shape = broadcast([x.shape, sizes])
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    return Value(Expand(shape), (x,), shape, x.dtype)


def tile(x: Value, counts: Sizes) -> Value:
    pairs = list(zip(counts, x.shape, strict=True))
    if all(1 in pair for pair in pairs):
        return expand(x, tuple(count * size for count, size in pairs))
    spaced = reshape(x, (n for size in x.shape for n in (1, size)))
    copies = expand(spaced, tuple(n for pair in pairs for n in pair))
    return reshape(copies, (count * size for count, size in pairs))


@record
class Concat(Move, SameRank):
    axis: int
    spare_axes = C, W, H

    def compute(self, *arrays: Any) -> Any:
        return np.concatenate(arrays, self.axis)

    def _spans(self, value: Value) -> list[Span]:
        """Those of its parts, if all are slices of one tensor along its axis, as in a roll."""
        source, spans = value.inputs[0].inputs[:1], []
        for part in value.inputs:
            if not isinstance(part.op, Slice) or part.inputs != source:
                return []
            pairs = enumerate(zip(part.op.spans, source[0].shape, strict=True))
            if not all(place == self.axis or span.is_all_of(size) for place, (span, size) in pairs):
                return []
            spans.append(part.op.spans[self.axis])
        return spans

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        if (spans := self._spans(value)) and value.shape[self.axis] <= LONGEST_TABLE:
            op, source = Take(derived(_places, *spans), self.axis), value.inputs[0].inputs
            if placed := bands.like(value, Value(op, source, value.shape, value.dtype)):
                return placed
        return super().on_bands(value, bands)

    def adjusted(self, value: Value, layout: Layout) -> Layout:
        if not lies_in(layout[self.axis], C):
            return layout
        outermost = Factor(C, (-math.inf,), value.shape[self.axis])
        return *layout[: self.axis], (outermost,), *layout[self.axis + 1 :]

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        if not lies_in(layout[self.axis], C):
            return None
        parts = bands.on_one_level([bands.image(each, layout) for each in value.inputs])
        return joined(value.name, parts)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    axis, dtype = parts[0].axis(axis), parts[0].dtype
    if len({part.rank for part in parts}) == 1:
        # As in ONNX Runtime, the other sizes of a part that adds nothing do not matter.
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if any(part.resized({axis: 0}) != parts[0].resized({axis: 0}) for part in parts):
        shapes = " and ".join(str(part.shape) for part in parts)
        raise GeometryError(f"the shapes {shapes} must be equal except on axis {axis}")
    parts = [cast(part, dtype) for part in parts]
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].resized({axis: sum(part.shape[axis] for part in parts)})
    return Value(Concat(axis), tuple(parts), shape, dtype)


def _adds_nothing(amounts: Pair) -> bool:
    """At every size. A guard on each of a U-Net's pads would need a trace for each parity."""
    return all(always_equal(side, 0) for side in amounts)


@record
class Pad(SameRank):
    amounts: tuple[Pair, ...]
    mode: str  # NumPy's
    fill: Any
    is_quiet = True

    def compute(self, *arrays: Any) -> Any:
        options: Any = {"constant_values": self.fill} if self.mode == "constant" else {}
        return np.pad(arrays[0], self.amounts, self.mode, **options)  # type: ignore[call-overload]

    def on_bands(self, value: Value, bands: Bands) -> Placed | None:
        """Channels of a constant are joined on, as in the shortcuts of some residual networks."""
        x = value.inputs[0]
        padded = [i for i, pair in enumerate(self.amounts) if not _adds_nothing(pair)]
        if self.mode != "constant" or padded != [C] or x not in bands.placed:
            return super().on_bands(value, bands)
        fill = constant(self.fill, x.dtype)
        before, after = (expand(fill, x.resized({C: count})) for count in self.amounts[C])
        return bands.like(value, concatenate([before, x, after], C)) or super().on_bands(
            value, bands
        )

    def image(self, value: Value, layout: Layout, bands: Bands) -> Value | None:
        sides: dict[int | None, Pair] = dict.fromkeys(SPATIAL, (0, 0))
        for place, pair in enumerate(self.amounts):
            if (axis := whole_axis(layout, place)) in sides:
                sides[axis] = pair
            elif any(pair):
                return None
        x = bands.image(value.inputs[0], layout)
        given = images.extents(x, 3 if layouts.along(layout, Z) else x.rank - H)
        pairs = list(zip(given, sides.values(), strict=False))
        reaching = (side >= n for n, pair in pairs for side in pair)
        if self.mode == "wrap" or (self.mode == "reflect" and any(reaching)):
            check_tables(*(n + sum(pair) for n, pair in pairs))
            places = (
                Places(derived(_padded_places, n, pair, self.mode), n + sum(pair), n + sum(pair))
                for n, pair in pairs
            )
            return remapped(value.name, x, places)
        mode = "replicate" if self.mode == "edge" else self.mode
        op = padding.Pad(tuple(pair for _, pair in pairs), mode, float(self.fill))
        return images.applied(op, x, name=value.name)


def _padded_places(size: int, amounts: Pair, mode: Any) -> Any:
    return np.pad(np.arange(size), amounts, mode)


def pad(x: Value, amounts: Sequence[Pair], mode: str, fill: Any = 0) -> Value:
    """Negative amounts crop."""
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True))
    cuts = [tuple(-side if side < 0 else 0 for side in pair) for pair in amounts]
    kept = [Span(cut[0], size - sum(cut)) for size, cut in zip(x.shape, cuts, strict=True)]
    if any(span.length <= 0 for span in kept):
        if min(shape) == 0 or (min(shape) > 0 and mode == "constant"):
            return expand(constant(fill, x.dtype), shape)
        raise GeometryError(f"the pads {list(amounts)} leave nothing of {x.shape}")
    x = sliced(x, dict(enumerate(kept)))
    added = tuple((a + cut[0], b + cut[1]) for (a, b), cut in zip(amounts, cuts, strict=True))
    if all(map(_adds_nothing, added)):
        return x
    return Value(Pad(added, mode, fill), (x,), shape, x.dtype)


@record
class Item(Move):
    """One of several results."""

    place: int
    is_view = True

    def compute(self, *arrays: Any) -> Any:
        return arrays[0][self.place]


class Copy(Move):
    def compute(self, *arrays: Any) -> Any:
        return np.array(arrays[0], order="C")
