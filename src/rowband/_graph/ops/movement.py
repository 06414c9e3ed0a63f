"""The operators that only move values. A function that would change nothing returns its input."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rowband._graph import images
from rowband._graph.axes import Axes, C, H, N, Sizes, W, image_shape, reshaped
from rowband._graph.ops.elementwise import broadcast, cast
from rowband._graph.ops.same_rank import SameRank
from rowband._graph.values import Array, Op, Placed, Value, constant
from rowband.machine.errors import GeometryError
from rowband.planner.geometry import Pair, Window
from rowband.planner.ops import channels, padding
from rowband.planner.ops.pooling import Pool
from rowband.planner.sizes import always_equal

if TYPE_CHECKING:
    from rowband._graph.passes.banding import Banding


class Move(Op):
    is_quiet = True

    def on_sizes(self, *arrays: Array) -> Any:
        return self.compute(*arrays)


class _Relabelling(Move):
    """On bands it moves no data: the same image is seen through other axes."""

    is_view = True

    def forward(self, value: Value, axes: Axes) -> Axes | None:
        raise NotImplementedError

    def on_bands(self, value: Value, bands: "Banding") -> Placed | None:
        (x,) = value.inputs
        axes = bands.placed[x].axes if x in bands.placed else bands.wanted.get(x)
        if axes is None or (x not in bands.placed and value not in bands.wanted):
            return None
        moved = self.forward(value, axes)
        return None if moved is None else Placed(bands.image(x, axes), moved)


@dataclass(frozen=True, eq=False)
class Reshape(_Relabelling):
    shape: Sizes

    def compute(self, *arrays: Any) -> Any:
        return arrays[0].reshape(self.shape)

    def function(self, plan: Any, threads: int) -> Callable[..., Any]:
        return operator.methodcaller("reshape", self.shape)

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        axes = None if own is None else reshaped(own, value.shape, value.inputs[0].shape)
        return () if axes is None else [(value.inputs[0], axes)]

    def forward(self, value: Value, axes: Axes) -> Axes | None:
        return reshaped(axes, value.inputs[0].shape, value.shape)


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


@dataclass(frozen=True, eq=False)
class Transpose(_Relabelling):
    order: Sizes

    def compute(self, *arrays: Any) -> Any:
        return arrays[0].transpose(self.order)

    def function(self, plan: Any, threads: int) -> Callable[..., Any]:
        return operator.methodcaller("transpose", self.order)

    def backward(self, axes: Axes) -> Axes:
        return tuple(axes[self.order.index(axis)] for axis in range(len(axes)))

    def forward(self, value: Value, axes: Axes) -> Axes:
        return tuple(axes[axis] for axis in self.order)

    def wanted_axes(self, value: Value, own: Axes | None) -> Iterable[tuple[Value, Axes]]:
        return () if own is None else [(value.inputs[0], self.backward(own))]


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

    def on_bands(self, value: Value, bands: "Banding") -> Placed | None:
        own = bands.placed.get(value.inputs[0])
        return own and Placed(own.image, self.forward(value, own.axes))

    def read_through(self, value: Value, axes: Axes) -> tuple[Value, Axes]:
        return value.inputs[0], self.backward(axes)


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


@dataclass(frozen=True, eq=False)
class Slice(Move, SameRank):
    spans: tuple[Span, ...]
    is_view = True

    def _key(self) -> tuple[slice, ...]:
        ends = ((start, start + length * step, step) for start, length, step in self.spans)
        return tuple(slice(start, end if end >= 0 else None, step) for start, end, step in ends)

    def compute(self, *arrays: Any) -> Any:
        return arrays[0][self._key()]

    def function(self, plan: Any, threads: int) -> Callable[..., Any]:
        return operator.itemgetter(self._key())

    def image(self, value: Value, axes: Axes, bands: "Banding") -> Value | None:
        x, name = bands.image(value.inputs[0], axes), value.name
        kept = dict(zip(axes, self.spans, strict=True))
        spans = [kept.get(axis, Span(0, size)) for axis, size in enumerate(x.shape)]
        spans = [span._replace(step=1) if span.length == 1 else span for span in spans]
        if spans[N] != Span(0, x.shape[N]) or spans[H].step < 0 or spans[W].step < 0:
            return None
        rows, columns = (
            (-start, start + (length - 1) * step + 1 - size)
            for (start, length, step), size in zip(spans[H:], x.shape[H:], strict=True)
        )
        if not all(always_equal(amount, 0) for amount in rows + columns):
            x = images.applied(padding.Pad((rows, columns)), x, name=name)
        if spans[H].step > 1 or spans[W].step > 1:
            windows = Window(stride=spans[H].step), Window(stride=spans[W].step)
            x = images.applied(Pool("max", windows), x, name=name)
        if spans[C].is_all_of(x.shape[C]):
            return x
        start, length, step = spans[C]
        return images.selected(name, x, range(start, start + length * step, step))


def sliced(x: Value, kept: Mapping[int, Span]) -> Value:
    spans = tuple(kept.get(axis, Span(0, size)) for axis, size in enumerate(x.shape))
    if all(
        span.is_all_of(size) or size == span.length == 1
        for span, size in zip(spans, x.shape, strict=True)
    ):
        return x
    return Value(Slice(spans), (x,), tuple(span.length for span in spans), x.dtype)


@dataclass(frozen=True, eq=False)
class Take(Move, SameRank):
    places: Array
    axis: int

    def compute(self, *arrays: Any) -> Any:
        return arrays[0].take(self.places, self.axis)

    def scratch_bytes(self, value: Value) -> int:
        return value.inputs[0].size_bytes

    def image(self, value: Value, axes: Axes, bands: "Banding") -> Value | None:
        if axes[self.axis] != C:
            return None
        return images.selected(value.name, bands.image(value.inputs[0], axes), self.places)


def take(x: Value, places: Array, axis: int) -> Value:
    """`places` has one axis, and none is negative."""
    steps = np.diff(places)
    if places.size and (steps == steps[:1]).all() and (steps[:1] > 0).all():
        step = int(steps[0]) if steps.size else 1
        return sliced(x, {axis: Span(int(places[0]), places.size, step)})
    return Value(Take(places, axis), (x,), x.resized({axis: places.size}), x.dtype)


@dataclass(frozen=True, eq=False)
class Expand(Move, SameRank):
    shape: Sizes
    is_view = True

    def compute(self, *arrays: Any) -> Any:
        return np.broadcast_to(arrays[0], self.shape)

    def image(self, value: Value, axes: Axes, bands: "Banding") -> Value:
        x = bands.operand(value.inputs[0], value, axes)
        return images.spread(value.name, x, image_shape(axes, value.shape))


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


@dataclass(frozen=True, eq=False)
class Concat(Move, SameRank):
    axis: int
    spare_axes = C, W, H

    def compute(self, *arrays: Any) -> Any:
        return np.concatenate(arrays, self.axis)

    def image(self, value: Value, axes: Axes, bands: "Banding") -> Value | None:
        if axes[self.axis] != C:
            return None
        parts = bands.on_one_level([bands.image(each, axes) for each in value.inputs])
        return images.applied(channels.Concat(), *parts, name=value.name)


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


@dataclass(frozen=True, eq=False)
class Pad(SameRank):
    amounts: tuple[Pair, ...]
    mode: str  # NumPy's
    fill: Any
    is_quiet = True

    def compute(self, *arrays: Any) -> Any:
        options: Any = {"constant_values": self.fill} if self.mode == "constant" else {}
        return np.pad(arrays[0], self.amounts, self.mode, **options)  # type: ignore[call-overload]

    def image(self, value: Value, axes: Axes, bands: "Banding") -> Value | None:
        x, amounts = bands.image(value.inputs[0], axes), dict(zip(axes, self.amounts, strict=True))
        sides = [amounts.get(axis, (0, 0)) for axis in (N, C, H, W)]
        reaching = (side >= x.shape[axis] for axis in (H, W) for side in sides[axis])
        if (
            any(sides[N] + sides[C])
            or self.mode == "wrap"
            or (self.mode == "reflect" and any(reaching))
        ):
            return None
        mode = "replicate" if self.mode == "edge" else self.mode
        op = padding.Pad((sides[H], sides[W]), mode, float(self.fill))
        return images.applied(op, x, name=value.name)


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
    if all(always_equal(side, 0) for pair in added for side in pair):
        return x
    return Value(Pad(added, mode, fill), (x,), shape, x.dtype)


@dataclass(frozen=True, eq=False)
class Item(Move):
    """One of several results."""

    place: int
    is_view = True

    def compute(self, *arrays: Any) -> Any:
        return arrays[0][self.place]


class Copy(Move):
    def compute(self, *arrays: Any) -> Any:
        return np.array(arrays[0], order="C")
