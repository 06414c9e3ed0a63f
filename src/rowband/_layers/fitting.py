"""Padding a picture to a size that a model takes, and cropping the result to match.

A model does not say what sizes it takes, so they are tried on its graph alone. A trace holds for
all the sizes that its guards allow, whether it ends well or not, so few are made.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from rowband._graph.axes import Sizes
from rowband._graph.bodies import Body
from rowband._graph.image_ports import axes_of, sides_of
from rowband._graph.ops.movement import Span, pad, sliced
from rowband._graph.passes.folding import Builder
from rowband._graph.values import INPUT, UnknownValueError, Value
from rowband.machine.errors import GeometryError, RowbandError
from rowband.planner.geometry import Pair
from rowband.planner.sizes import Trace, Traces, derived, items, resolved, size_in, slots_in

PAD_MODES = {"reflect": "reflect", "replicate": "edge", "zeros": "constant"}

_MOST_PADDING = 256
_MOST_TRACES = 256
# A model that takes one size takes one that is larger by this multiple of the usual windows.
_GROWTH = 256 * 3 * 7


class _Output(NamedTuple):
    axes: Sizes  # its spatial ones
    extents: Sizes


class Fit(NamedTuple):
    """Along each spatial axis."""

    padding: tuple[Pair, ...]
    border: Sizes  # what the model loses on both sides together, in pixels of its input


class _Survey:
    """What a model makes of pictures of any size. Other inputs and axes keep their sizes."""

    def __init__(self, body: Body, forms: Sequence[tuple[tuple[int | str, ...], Any]]) -> None:
        """`forms` has each input's shape, with letters for the image's sides, and its dtype."""
        self._body, self._forms = body, forms
        self._traces = Traces[list[Sizes] | None](_MOST_TRACES)

    def _trace(self, size: Sizes) -> tuple[list[Sizes] | None, Trace]:
        with Trace(size) as trace:
            sides = {side: size_in(i) for i, side in enumerate("DHW"[-len(size) :])}
            inputs = [
                Value(INPUT, (), tuple(sides.get(n, n) for n in shape), dtype, name=port.name)  # type: ignore[arg-type]
                for port, (shape, dtype) in zip(self._body.inputs, self._forms, strict=True)
            ]
            builder = Builder()
            builder.only_shapes = True
            with contextlib.suppress(RowbandError, UnknownValueError):
                return [y.shape for y in self._body.build(inputs, builder)], trace
        return None, trace

    def outputs(self, size: Sizes) -> list[_Output | None] | None:
        """None if the model does not take the size, or for an output that is no image."""
        shapes, slots = self._traces.find(None, size, lambda: self._trace(size))
        if shapes is None:
            return None
        return [_as_image(shape, resolved(shape, slots), size) for shape in shapes]

    def _first_image(self, size: Sizes) -> _Output | None:
        return next(filter(None, self.outputs(size) or ()), None)

    def scales(self, size: Sizes) -> list[tuple[Fraction, ...] | None]:
        """Of each output, from a size that the model takes."""
        small, large = (self.outputs(tuple(side + n for side in size)) for n in (0, _GROWTH))
        assert small is not None
        if large is None:
            return [own and tuple(map(Fraction, own.extents, size)) for own in small]
        return [
            own
            and other
            and tuple(Fraction(b - a, _GROWTH) for a, b in zip(own[1], other[1], strict=True))
            for own, other in zip(small, large, strict=True)
        ]

    def _candidates(self, size: Sizes) -> list[Sizes]:
        declared = zip(self._body.inputs[0].shape, self._forms[0][0], strict=False)
        fixed = [n for n, side in declared if isinstance(side, str)]
        sizes: list[Any] = [
            (n,) * len(size) for n in range(max(size), max(size) + _MOST_PADDING + 1)
        ]
        holds = all(isinstance(n, int) and n >= own for n, own in zip(fixed, size, strict=False))
        return sizes + [tuple(fixed)] * (len(fixed) == len(size) and holds)

    def fit(self, size: Sizes, full_size: bool) -> Fit:
        """The least padding after which the model loses no more than it must."""
        own, unpadded = self._first_image(size), Fit(((0, 0),) * len(size), (0,) * len(size))
        if is_scaled(size, own.extents) if own else self.outputs(size) is not None:
            return unpadded
        taken = (each for each in self._candidates(size) if self._first_image(each))
        if (anchor := next(taken, None)) is None:
            return unpadded
        scales = next(filter(None, self.scales(anchor)), None)
        if scales is None or not all(scales):
            return unpadded

        def lost(size: Sizes) -> list[Any]:
            image = self._first_image(size)
            pairs = zip(
                scales, size, image.extents if image else (-math.inf,) * len(size), strict=True
            )
            return [
                max(math.floor(scale * n) - made, 0) if image else math.inf
                for scale, n, made in pairs
            ]

        for other in taken if any(lost(anchor)) else ():
            anchor = min(anchor, other, key=lambda each: sum(lost(each)))
            if not any(lost(anchor)):
                break
        least = lost(anchor)
        border = tuple(math.ceil(n / scale) for n, scale in zip(least, scales, strict=True))
        before = [math.ceil(n / 2) * full_size for n in border]
        wanted = [n + 2 * side for n, side in zip(size, before, strict=True)]

        def shortest(axis: int) -> int:
            sides = range(wanted[axis], max(wanted[axis] + _MOST_PADDING, *anchor) + 1)
            return next(
                (n for n in sides if lost((*anchor[:axis], n, *anchor[axis + 1 :])) == least), 0
            )

        padded = tuple(map(shortest, range(len(size))))
        if not all(padded) or lost(padded) != least:
            return unpadded._replace(border=border)
        sides = zip(before, padded, size, strict=True)
        return Fit(tuple((first, n - own - first) for first, n, own in sides), border)


def _as_image(formula: Sizes, shape: Sizes, size: Sizes) -> _Output | None:
    """Its sides are the axes that follow from the input's, or else are in proportion to those."""
    varying, count = tuple(axis for axis, n in enumerate(formula) if slots_in(n)), len(size)
    similar = (
        tuple(range(axis, axis + count))
        for axis in reversed(range(len(shape) + 1 - count))
        if len(set(map(Fraction, shape[axis:], size))) == 1 and shape[axis] > 1
    )
    axes = varying or next(similar, ())
    return _Output(axes, tuple(shape[axis] for axis in axes)) if len(axes) == count else None


def is_scaled(before: Sizes, after: Sizes) -> bool:
    """Whether a model enlarges or shrinks a picture by a whole factor."""
    up, down = round(after[0] / before[0]), round(max(before) / max(after))
    pairs = list(zip(after, before, strict=True))
    enlarges = all(a == up * b for a, b in pairs)
    return enlarges or (down > 1 and all(abs(a * down - b) < down for a, b in pairs))


class FittedBody(Body):
    """A body between a padding and a crop. With `full_size`, it also pads for a lost border."""

    def __init__(self, body: Body, mode: str, full_size: bool = False) -> None:
        self._body, self._mode, self._full_size = body, mode, full_size
        self.inputs, self.outputs, self.output_names = body.inputs, body.outputs, body.output_names
        self.optional, self.check = body.optional, body.check  # type: ignore[method-assign]
        self._survey = functools.lru_cache(8)(functools.partial(_Survey, body))

    def feeding(self, names: Collection[str]) -> Body:
        return FittedBody(self._body.feeding(names), self._mode, self._full_size)

    def _forms(self, shapes: Sequence[Sizes], dtypes: Sequence[Any]) -> tuple[Any, Sizes]:
        """The picture is the first image, with any others of its size."""
        forms, size, rank = [], None, self._body.image_rank(shapes)
        for port, shape, dtype in zip(self._body.inputs, shapes, dtypes, strict=True):
            axes = axes_of(port) if len(port.shape) == 5 or rank == 4 else "NCDHW"
            axes = axes if len(shape) == len(axes) == rank else ""
            sides = tuple(n for n, axis in zip(shape, axes, strict=False) if axis in sides_of(axes))
            size = size or sides
            if sides and port.shape[:1] == [1]:
                shape = 1, *shape[1:]  # the batch does not matter, and may be run one by one
            axes = axes if sides and sides == size else " " * len(shape)
            forms.append(
                (
                    tuple(a if a in "DHW" else int(n) for n, a in zip(shape, axes, strict=True)),
                    dtype,
                )
            )
        if not size:
            raise GeometryError("pad_to_fit is for a model that takes an image")
        return tuple(forms), size

    def fit(self, shapes: Sequence[Sizes]) -> Fit:
        forms, size = self._forms(shapes, [port.dtype for port in self.inputs])
        return self._survey(forms).fit(size, self._full_size)

    def _numbers(self, forms: Any, *size: int) -> tuple[int, ...]:
        """The padding; then for each output the axis, start and length of each of its sides."""
        survey = self._survey(forms)
        padding, _ = survey.fit(size, self._full_size)
        numbers = [side for pair in padding for side in pair]
        if not any(numbers):
            return (0,) * len(size) * (2 + 3 * len(self.outputs))
        padded = tuple(n + sum(pair) for n, pair in zip(size, padding, strict=True))
        for own, scales in zip(survey.outputs(padded) or (), survey.scales(padded), strict=True):
            if own is None or scales is None:
                numbers += [0] * 3 * len(size)
                continue
            for axis, made, scale, n, (before, after) in zip(
                *own, scales, size, padding, strict=True
            ):
                lost = max(scale * (before + n + after) - made, Fraction(0))
                start = max(math.floor(scale * before - lost / 2), 0)
                length = math.ceil(scale * n - (0 if self._full_size else lost))
                numbers += [axis, start, min(length, made - start)]
        return tuple(numbers)

    def build(self, inputs: Sequence[Value], builder: Builder, path: str = "") -> list[Value]:
        forms, size = self._forms([x.shape for x in inputs], [x.dtype for x in inputs])
        count = len(size)
        numbers = iter(
            items(derived(self._numbers, forms, *size), count * (2 + 3 * len(self.outputs)))
        )
        sides: Any = {side: (next(numbers), next(numbers)) for side in "DHW"[-count:]}
        if not sum(map(sum, sides.values())):
            return self._body.build(inputs, builder, path)
        padded = [
            pad(x, [sides.get(side, (0, 0)) for side in shape], PAD_MODES[self._mode])
            for x, (shape, _) in zip(inputs, forms, strict=True)
        ]
        builder.settle(padded, "pad_to_fit")
        outputs = []
        for y in self._body.build(padded, builder, path):
            kept = {int(next(numbers)): Span(next(numbers), next(numbers)) for _ in size}
            outputs.append(sliced(y, kept) if len(kept) == count else y)
        builder.settle(outputs, "crop_to_fit")
        return outputs

    def __repr__(self) -> str:
        return f"{self._body!r}, padded to fit"
