"""Which values are computed on bands, and by which images. The others are computed whole.

Convolutions, pools, products with weights and functions across an axis need their input to lie in
a certain way. That wish is passed back through the primitives before them, so that a pipeline
starts as early as it can. After them, whatever has a form on bands stays there.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowband._allocation import FLOAT32
from rowband._onnx import images
from rowband._onnx.arithmetic import BINARY, padded
from rowband._onnx.axes import (
    NCHW,
    Axes,
    C,
    H,
    N,
    W,
    completed,
    holds_channels,
    image_shape,
    reshaped,
    trimmed,
    with_channels,
)
from rowband._onnx.images import Door, Image
from rowband._onnx.movement import expand
from rowband._onnx.nodes import Array
from rowband._onnx.pipelines import Store
from rowband._onnx.values import Value, in_order, scalar
from rowband.engine.weights import Parameters, UserActivation
from rowband.planner import ops
from rowband.planner.geometry import Window

_SAME_RANK = ("activate", "prelu", "expand", "slice", "take", "pad", "concat", "reduce", "resample")

# Below this, an activation that stands alone is quicker in NumPy than in a pipeline of its own.
_LEAST_LONE_ELEMENTS = 2048

# A pixel's channels are never split over bands.
_MOST_CHANNELS_ACROSS = 1 << 16


class Placed(NamedTuple):
    image: Image
    axes: Axes


def _channel_axis(value: Value) -> int | None:
    """The axis of its first input that a product or a function across an axis needs as channels."""
    if value.op == "product" and value.inputs[1].rank == 2 and value.inputs[1].data is not None:
        return value.rank - 1
    if value.op == "across" and value.shape[value.details[1]] <= _MOST_CHANNELS_ACROSS:
        return int(value.details[1])
    return None


def _spanning(value: Value, axes: Axes) -> Axes | None:
    """Axes that serve a value and its inputs, from those of one of them."""
    shapes = (padded(each.shape, value.rank) for each in (value, *value.inputs))
    hull = tuple(map(max, zip(*shapes, strict=True)))
    return completed(axes, hull, (C, W, H) if value.op == "concat" else (W, H, C, N))


def _wishes(order: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, Axes]:
    ends = (value.inputs[0] if value.op == "layout" else value for value in outputs)
    wishes = {value: trimmed(NCHW, value.shape) for value in ends if value.rank == 4}
    for value in reversed(order):
        if not value.inputs or value.dtype != FLOAT32:
            continue
        x, own, axes = value.inputs[0], wishes.get(value), None
        lone = own is None and value.op == "activate" and value.size >= _LEAST_LONE_ELEMENTS
        if lone and (own := completed((), value.shape)) is not None:
            wishes[value] = own
        if value.op == "layer":
            wishes[x] = trimmed(NCHW, x.shape)
        elif (place := _channel_axis(value)) is not None:
            keeps = own is not None and holds_channels(own, place) and own[place] is not None
            axes = own if keeps else with_channels(x.shape, place)
        elif own is None:
            continue
        elif value.op == "reshape":
            axes = reshaped(own, value.shape, x.shape)
        elif value.op == "transpose":
            axes = tuple(own[value.details.index(axis)] for axis in range(value.rank))
        elif value.op in _SAME_RANK or value.op in BINARY:
            axes = _spanning(value, own)
        for each in (
            value.inputs[: 1 if value.op == "product" else None] if axes is not None else ()
        ):
            assert axes is not None
            wishes.setdefault(each, trimmed(axes, each.shape))
    return wishes


def _per_channel(value: Value, axes: Axes) -> Array | None:
    if value.data is None or not set(trimmed(axes, value.shape)) <= {None, C}:
        return None
    return value.data.ravel()


class Banding:
    def __init__(self, outputs: Sequence[Value], store: Store) -> None:
        self._store = store
        order = in_order(outputs, lambda value: value.inputs)
        self.placed: dict[Value, Placed] = {}
        self._uses = Counter([*outputs, *(each for value in order for each in value.inputs)])
        self._wishes = _wishes(order, outputs)
        self._levels: dict[Value, int] = {}
        self._entries: dict[Door, Image] = {}
        self._spills: dict[Image, Value] = {}
        for value in order:
            with np.errstate(all="ignore"):
                placed = self._place(value) if value.inputs and value.dtype == FLOAT32 else None
            if placed is not None:
                self.placed[value] = Placed(placed.image, trimmed(placed.axes, value.shape))
            self.level(value)

    def made_by(self, value: Value) -> Image | None:
        """The image to store, if the whole value is needed. A view of an array needs none."""
        placed = self.placed.get(value)
        return None if placed is None or placed.image.entry else placed.image

    def level(self, value: Value) -> int:
        """The first whose pipelines can read the whole value."""
        if value not in self._levels:
            image = self.made_by(value)
            levels = [image.level + 1] if image else map(self.level, value.inputs)
            self._levels[value] = max(levels, default=0)
        return self._levels[value]

    def _image(self, value: Value, axes: Axes) -> Image:
        axes, placed = trimmed(axes, value.shape), self.placed.get(value)
        if placed is not None and placed.axes == axes:
            return placed.image
        # The engine reads any real type.
        door = Door(value.inputs[0] if value.op == "cast" else value, axes)
        if door.value.op == "layout":
            order = door.value.details
            door = Door(door.value.inputs[0], tuple(axes[i] for i in np.argsort(order)))
        if door not in self._entries:
            shape, level = image_shape(axes, value.shape), self.level(value)
            op = ops.Source(shape[C])
            self._entries[door] = Image(door.value.name, shape, level, op, entry=door)
        return self._entries[door]

    def _spilled(self, image: Image) -> Image:
        """The image as a later level reads it."""
        if image not in self._spills:
            value = self._spills[image] = Value("spill", (), image.shape, FLOAT32, name=image.name)
            self._levels[value] = image.level + 1
            self._image(value, NCHW)
            self.placed[value] = Placed(image, trimmed(NCHW, image.shape))
        value = self._spills[image]
        return self._entries[Door(value, self.placed[value].axes)]

    def _join(self, name: str, op: ops.Op, inputs: Sequence[Image]) -> Image:
        level = max(image.level for image in inputs)
        inputs = [i if i.entry or i.level == level else self._spilled(i) for i in inputs]
        return images.joined(name, op, inputs)

    def _operand(self, x: Value, result: Value, axes: Axes) -> Image:
        """With the result's batch."""
        if N in axes and N not in trimmed(axes, x.shape):
            sizes = (
                size if axis == N else 1 for size, axis in zip(result.shape, axes, strict=True)
            )
            x = expand(x, tuple(sizes))
            x.name = x.name or result.name
        return self._image(x, axes)

    def _with_constant(self, value: Value, axes: Axes) -> Image | None:
        mode, name, (a, b) = value.op, value.name, value.inputs
        x, other = (a, b) if a.data is None else (b, a)
        numbers, bound = _per_channel(other, axes), scalar(other)
        if numbers is None or not np.isfinite(numbers).all():
            return None
        image = images.spread(name, self._operand(x, value, axes), image_shape(axes, value.shape))
        if mode in ("maximum", "minimum"):
            side = "low" if mode == "maximum" else "high"
            return None if bound is None else images.activated(name, image, "clip", **{side: bound})
        if mode == "divide" and x is b:
            image = images.activated(name, image, "reciprocal")
        elif mode == "divide":
            numbers = 1 / numbers
            if not (np.isfinite(numbers) & (abs(numbers) >= np.finfo(FLOAT32).tiny)).all():
                return None
        scale, shift = {
            "add": (1.0, numbers),
            "subtract": (1.0, -numbers) if x is a else (-1.0, numbers),
        }.get(mode, (numbers, -0.0))
        return images.scaled(name, image, scale, shift, self._uses[x] == 1)

    def _binary(self, value: Value, axes: Axes) -> Image:
        shape = image_shape(axes, value.shape)
        pair = [self._operand(x, value, axes) for x in value.inputs]
        # The engine itself spreads one pixel over an image.
        a, b = (
            images.spread(value.name, x, (*shape[:H], 1, 1) if x.shape[H:] == (1, 1) else shape)
            for x in pair
        )
        return self._join(value.name, ops.Arithmetic(value.op), [a, b])

    def _same_rank(self, value: Value, axes: Axes) -> Image | None:
        name, details, x = value.name, value.details, value.inputs[0]
        if value.op in BINARY:
            return self._with_constant(value, axes) or self._binary(value, axes)
        if value.op == "concat":
            parts = [self._image(each, axes) for each in value.inputs]
            return self._join(name, ops.Concat(), parts) if axes[details] == C else None
        image = self._operand(x, value, axes) if value.op == "expand" else self._image(x, axes)
        match value.op:
            case "activate":
                return image.then(name, ops.Activate(details))
            case "prelu" if (slopes := _per_channel(value.inputs[1], axes)) is not None:
                parameters = Parameters(activation=UserActivation(slopes))
                return image.then(name, ops.Activate(ops.Activation("prelu", "prelu")), parameters)
            case "expand":
                return images.spread(name, image, image_shape(axes, value.shape))
            case "slice":
                return images.cut(name, image, dict(zip(axes, details, strict=True)))
            case "take" if axes[details[1]] == C:
                return images.selected(name, image, details[0])
            case "pad":
                return images.padded(
                    name, image, dict(zip(axes, details[0], strict=True)), *details[1:]
                )
            case "reduce":
                return images.reduced(name, image, details[0], [axes[i] for i in details[1]])
            case "resample":
                tables = {axes[i]: table for i, table in details.items()}
                return None if None in tables else images.resampled(name, image, tables)
        return None

    def _across(self, value: Value, place: int) -> Placed | None:
        x = value.inputs[0]
        held = (self.placed[x].axes if x in self.placed else None, self._wishes.get(x))
        fitting = (axes for axes in held if axes is not None and holds_channels(axes, place))
        if (axes := next(fitting, with_channels(x.shape, place))) is None:
            return None
        image, axes = self._image(x, axes), (*axes[:place], C, *axes[place + 1 :])
        if value.op == "across":
            return Placed(image.then(value.name, ops.Across(*value.details[::2])), axes)
        matrix = value.inputs[1].data
        assert matrix is not None
        depth, columns = matrix.shape
        op = ops.Conv(depth, columns, 1, (Window(), Window()), None, "auto", False, "zeros")
        weight = self._store.shared(value.name, [matrix], lambda: np.ascontiguousarray(matrix.T))
        return Placed(image.then(value.name, op, Parameters(weight[:, :, None, None])), axes)

    def _place(self, value: Value) -> Placed | None:
        x = value.inputs[0]
        if value.op == "layer":
            return Placed(self._image(x, NCHW).then(value.name, *value.details), NCHW)
        if value.op == "layout":
            own = self.placed.get(x)
            return own and Placed(own.image, tuple(own.axes[i] for i in value.details))
        if (place := _channel_axis(value)) is not None:
            return self._across(value, place)
        held = [each for each in value.inputs if each in self.placed]
        lead = max(held, key=lambda each: each.size, default=None)
        axes = self.placed[lead].axes if lead else self._wishes.get(value)
        if axes is None:
            return None
        if value.op in ("reshape", "transpose"):
            if (axes := axes if lead else self._wishes.get(x)) is None:
                return None
            if value.op == "transpose":
                return Placed(self._image(x, axes), tuple(axes[i] for i in value.details))
            moved = reshaped(axes, x.shape, value.shape)
            return None if moved is None else Placed(self._image(x, axes), moved)
        known = value.op in _SAME_RANK or value.op in BINARY
        if not known or (axes := _spanning(value, axes)) is None:
            return None
        image = self._same_rank(value, axes)
        return None if image is None else Placed(image, axes)
